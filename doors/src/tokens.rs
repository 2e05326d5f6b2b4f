//! Reads a site's tokens for the doors that take them, whenever their files have changed.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use waypost_mcl::SiteName;
use waypost_mcl::access::Grant;
use waypost_site::{HTTP_TOKEN, Site, SiteError, TOKENS, Tokens, read_secret};

/// How often a door checks the files, which bounds how long a connection can outlast its revoked token.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Tokens are looked up by their hashes, so that the time which a lookup takes reveals nothing about a token.
pub(crate) type TokenHash = [u8; 32];

/// A file's inode, ctime and length, which together show whether it has changed.
type FileVersion = Option<(u64, i64, i64, u64)>;

/// The hash of the token that a client has given as its password.
pub(crate) fn hash_of(password: &[u8]) -> TokenHash {
    blake3::hash(password.trim_ascii()).into()
}

/// The name of the token that has this grant, if a named token has it.
pub(crate) fn name_in(who: &str) -> Option<&str> {
    who.strip_prefix("token ")
}

/// Whether a user name, in any spelling, is that of the token with this grant.
pub(crate) fn is_named(grant: &Grant, user: &str) -> bool {
    user.parse().is_ok_and(|name: SiteName| name_in(&grant.who) == Some(name.as_str()))
}

pub(crate) struct TokenFiles {
    dir: PathBuf,
    has_http_token: bool,
    versions: Option<[FileVersion; 2]>,
}

impl TokenFiles {
    /// The tokens from `waypost token create`.
    pub(crate) fn named(site: &Site) -> Self {
        Self { dir: site.dir().to_owned(), has_http_token: false, versions: None }
    }

    /// Those, and the HTTP API's own token.
    pub(crate) fn with_http_token(site: &Site) -> Self {
        Self { has_http_token: true, ..Self::named(site) }
    }

    /// All the tokens, unless no file has changed since the last call. An unreadable file has none.
    pub(crate) fn read_if_changed(&mut self) -> Option<HashMap<TokenHash, Grant>> {
        let version = |name| {
            self.dir.join(name).metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec(), it.len()))
        };
        let versions = [HTTP_TOKEN, TOKENS].map(version);
        if self.versions.replace(versions) == Some(versions) {
            return None;
        }
        let warn = |error: SiteError| tracing::warn!("{error}");
        let own =
            self.has_http_token.then(|| read_secret(&self.dir.join(HTTP_TOKEN)).map_err(warn).ok()).flatten();
        let own = own.map(|text| {
            (blake3::hash(text.as_bytes()).into(), Grant { who: HTTP_TOKEN.into(), limit: None })
        });
        let named = Tokens::load(&self.dir).map_err(warn).unwrap_or_default().0.into_iter();
        let named = named
            .map(|(name, token)| (token.hash, Grant { who: format!("token {name}"), limit: token.limit }));
        Some(named.chain(own).collect())
    }
}
