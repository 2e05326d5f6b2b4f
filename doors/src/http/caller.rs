//! Who asks. No handler has a client but through a [`Caller`], and the agent holds that client to its token's limits.

use std::collections::HashMap;
use std::convert::Infallible;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use tokio::sync::OnceCell;
use waypost_mcl::Client;
use waypost_mcl::access::AuditKind;
use waypost_mcl::access::Grant;
use waypost_site::{self as site, AuditLog, HTTP_TOKEN, Site, SiteError, TOKENS, read_secret};

use super::Api;
use crate::web::problem::Problem;

/// How long a stream may outlast its token.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// A token, with the connection that it has had since its first use. Its requests end with this.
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

/// What shows that a file has changed.
type Stamp = Option<(u64, i64, i64, u64)>;

#[derive(Default)]
struct Known {
    stamps: Option<[Stamp; 2]>,
    /// By their hashes, so the time that a search takes tells nothing of a token.
    bearers: HashMap<[u8; 32], Bearer>,
}

/// The tokens that the site's folder holds now.
pub(super) struct Tokens {
    dir: PathBuf,
    files: [PathBuf; 2],
    audit: AuditLog,
    known: Mutex<Known>,
}

impl Tokens {
    pub(super) fn open(site: &Site) -> Result<Self, SiteError> {
        site.secret(HTTP_TOKEN)?;
        let (dir, audit) = (site.dir().to_owned(), site.audit().clone());
        Ok(Self {
            files: [HTTP_TOKEN, TOKENS].map(|name| dir.join(name)),
            dir,
            audit,
            known: Mutex::default(),
        })
    }

    /// The tokens of a file that cannot be read are refused.
    fn current(&self) -> MutexGuard<'_, Known> {
        let stamp =
            |path: &PathBuf| path.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec(), it.len()));
        let (stamps, mut known) = (
            self.files.each_ref().map(stamp),
            self.known.lock().expect("nothing panics while it holds this lock"),
        );
        if known.stamps.replace(stamps) != Some(stamps) {
            let warn = |error: SiteError| tracing::warn!("{error}");
            let first = read_secret(&self.files[0]).map_err(warn).ok();
            let first = first.map(|text| {
                (blake3::hash(text.as_bytes()).into(), Grant { who: HTTP_TOKEN.into(), limit: None })
            });
            let named = site::Tokens::load(&self.dir).map_err(warn).unwrap_or_default().0.into_iter();
            let named = named.map(|(name, token)| {
                (token.hash, Grant { who: format!("token {name}"), limit: token.limit })
            });
            let mut old = std::mem::take(&mut known.bearers);
            let bearer = |(hash, grant)| {
                (hash, old.remove(&hash).unwrap_or_else(|| Bearer { grant, client: Arc::default() }))
            };
            known.bearers = named.chain(first).map(bearer).collect();
        }
        known
    }

    pub(super) async fn watch(&self) -> Infallible {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            drop(self.current());
        }
    }

    async fn client(&self, token: &str) -> Option<Result<Client, Problem>> {
        let hash = blake3::hash(token.as_bytes());
        let (grant, client) = match self.current().bearers.get(hash.as_bytes())? {
            Bearer { client, .. } if client.initialized() => return client.get().cloned().map(Ok),
            Bearer { grant, client } => (grant.clone(), client.clone()),
        };
        let connect = || Client::connect(&self.dir).acting_for(grant).into_future();
        Some(client.get_or_try_init(connect).await.cloned().map_err(|_| waypost_mcl::Error::AgentAway.into()))
    }
}

/// A request with a good token, and no query parameter that its route lacks.
pub(super) struct Caller(pub(super) Client);

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Problem> {
        let given = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let Some(client) = api.tokens.client(token.unwrap_or_default()).await else {
            // Not its query, in which somebody may have put a token.
            let what = format!("{} {}: the token is missing or wrong", parts.method, parts.uri.path());
            api.tokens.audit.write(AuditKind::Refusal, "an HTTP client", &what);
            let detail = "this needs the header `Authorization: Bearer TOKEN`, with the site's http.token or one from `waypost token create`";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail));
        };
        api.description.check_query(parts)?;
        client.map(Self)
    }
}
