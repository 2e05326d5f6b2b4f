//! Authenticates requests to the HTTP API.
//!
//! Each token has its own connection to the agent, and the agent enforces the token's permissions on it. A handler gets
//! that connection only through the [`Caller`] extractor.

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

/// How often the token files are checked, which bounds how long a stream can outlast its revoked token.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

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

/// A file's inode, ctime and length, which together show whether it has changed.
type FileVersion = Option<(u64, i64, i64, u64)>;

#[derive(Default)]
struct Known {
    versions: Option<[FileVersion; 2]>,
    /// The tokens by their hashes, so that the time a lookup takes reveals nothing about a token.
    bearers: HashMap<[u8; 32], Bearer>,
}

/// The site's tokens, reloaded whenever their files change.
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

    /// The current tokens, reloaded if a file has changed. The tokens in an unreadable file are dropped.
    fn current(&self) -> MutexGuard<'_, Known> {
        let version =
            |path: &PathBuf| path.metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec(), it.len()));
        let (versions, mut known) = (
            self.files.each_ref().map(version),
            self.known.lock().expect("nothing panics while it holds this lock"),
        );
        if known.versions.replace(versions) != Some(versions) {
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
        let connect = || Client::connect(&self.dir).acting_for(grant).into_future();
        Some(client.get_or_try_init(connect).await.cloned().map_err(|_| waypost_mcl::Error::AgentAway.into()))
    }
}

/// The extractor for an authenticated request. It also rejects any query parameter that the route does not have.
pub(super) struct Caller(pub(super) Client);

impl FromRequestParts<Arc<Api>> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Problem> {
        let given = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
        let Some(client) = api.tokens.client(token.unwrap_or_default()).await else {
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
