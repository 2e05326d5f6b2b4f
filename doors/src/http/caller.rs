//! Authenticates requests to the HTTP API.
//!
//! Each token has its own connection to the agent, and the agent enforces the token's permissions on it. A handler gets
//! that connection only through the [`Caller`] extractor.

use std::collections::HashMap;
use std::convert::Infallible;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use tokio::sync::OnceCell;
use waypost_mcl::Client;
use waypost_mcl::access::AuditKind;
use waypost_mcl::access::Grant;
use waypost_site::{AuditLog, HTTP_TOKEN, Site, SiteError};

use super::Api;
use crate::admin::command::Actor;
use crate::tokens::{POLL_INTERVAL, TokenFiles, TokenHash};
use crate::web::problem::Problem;

/// A token, and the agent connection opened at its first use. Dropping this closes the connection, which ends the
/// token's open requests.
struct Bearer {
    grant: Grant,
    client: Arc<OnceCell<Client>>,
}

impl Drop for Bearer {
    fn drop(&mut self) {
        if let Some((client, runtime)) =
            self.client.get().cloned().zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(client.close());
        }
    }
}

struct Known {
    files: TokenFiles,
    bearers: HashMap<TokenHash, Bearer>,
}

/// The site's tokens, reloaded whenever their files change.
pub(super) struct Tokens {
    dir: PathBuf,
    audit: AuditLog,
    known: Mutex<Known>,
}

impl Tokens {
    pub(super) fn open(site: &Site) -> Result<Self, SiteError> {
        site.secret(HTTP_TOKEN)?;
        let (dir, audit) = (site.dir().to_owned(), site.audit().clone());
        let known = Known { files: TokenFiles::with_http_token(site), bearers: HashMap::new() };
        Ok(Self { dir, audit, known: known.into() })
    }

    /// The current tokens, reloaded if a file has changed. The tokens in an unreadable file are dropped.
    fn current(&self) -> MutexGuard<'_, Known> {
        let mut known = self.known.lock().expect("nothing panics while it holds this lock");
        if let Some(tokens) = known.files.read_if_changed() {
            let mut old = std::mem::take(&mut known.bearers);
            let bearer = |(hash, grant)| {
                (hash, old.remove(&hash).unwrap_or_else(|| Bearer { grant, client: Arc::default() }))
            };
            known.bearers = tokens.into_iter().map(bearer).collect();
        }
        known
    }

    pub(super) async fn watch(&self) -> Infallible {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            drop(self.current());
        }
    }

    async fn client(&self, token: &str) -> Option<Result<Client, Problem>> {
        let hash = blake3::hash(token.as_bytes());
        let (grant, client) = match self.current().bearers.get(hash.as_bytes())? {
            Bearer { client, .. } if client.initialized() => return client.get().cloned().map(Ok),
            Bearer { grant, client } => (grant.clone(), client.clone()),
        };
        let connect = || Client::connect(&self.dir).streaming().acting_for(grant).into_future();
        Some(client.get_or_try_init(connect).await.cloned().map_err(|_| waypost_mcl::Error::AgentAway.into()))
    }
}

/// The extractor for an authenticated request. It also rejects any query parameter that the route does not have.
pub(super) struct Caller(pub(super) Client);

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Problem> {
        let Some(client) = api.tokens.client(token_in(parts)).await else {
            // The query is not logged, because somebody may have put a token in it.
            let what = format!("{} {}: the token is missing or wrong", parts.method, parts.uri.path());
            api.tokens.audit.write(AuditKind::Refusal, "an HTTP client", &what);
            let detail = "the token is missing or wrong; send `Authorization: Bearer TOKEN`, with the site's \
                          http.token or a token from `waypost token create`";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail));
        };
        api.description.check_query(parts)?;
        client.map(Self)
    }
}

fn token_in(parts: &Parts) -> &str {
    let given = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, token)| token.trim())
}

/// As [`Caller`], for a route that needs to know whose token it is.
pub(super) struct Holder(pub(super) Actor);

impl FromRequestParts<Arc<Api>> for Holder {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Problem> {
        Caller::from_request_parts(parts, api).await?;
        let hash = blake3::hash(token_in(parts).as_bytes());
        match api.tokens.current().bearers.get(hash.as_bytes()) {
            Some(Bearer { grant, .. }) if grant.who == HTTP_TOKEN => Ok(Self(Actor::Owner)),
            Some(Bearer { grant, .. }) => Ok(Self(Actor::Token(grant.clone()))),
            None => Err(Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", "the token has been revoked")),
        }
    }
}
