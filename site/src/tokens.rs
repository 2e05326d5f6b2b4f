//! The named tokens for HTTP, MQTT and AMQP. `waypost token` changes them, and those doors check their callers against them.
//!
//! Only each token's hash is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use waypost_mcl::access::{AuditKind, Limit};
use waypost_mcl::trust::armour::{self, Armoured};
use waypost_mcl::trust::random;
use waypost_routing::SiteName;

use crate::audit::limit_flags;
use crate::{Site, SiteError, files, read_armoured};

/// The name of the file that holds the tokens.
pub const TOKENS: &str = "tokens";

/// The name of the file that holds the tokens from a backup, until they are [resumed](Site::resume_token).
pub(crate) const SUSPENDED_TOKENS: &str = "tokens.suspended";

/// The name of the file that lists the tokens which this machine has revoked, if the site may have other machines.
const REVOKED_TOKENS: &str = "tokens.revoked";

/// The most tokens at a site. Each token in use has a connection to the agent.
const MAX_TOKENS: usize = 1000;

/// The largest tokens file, in bytes. This is enough for the most tokens, each with the longest limit.
const FILE_BYTES: u64 = 8 << 20;

/// A stored token.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    /// The BLAKE3 hash of the token's text.
    pub hash: [u8; 32],
    /// What the token is limited to. With `None`, it may use every route.
    pub limit: Option<Limit>,
}

type ByName = BTreeMap<SiteName, Token>;

/// A site's tokens, by name.
#[derive(Default, Serialize, Deserialize)]
pub struct Tokens(pub ByName);

impl Armoured for Tokens {
    const LABEL: &'static str = "TOKENS";
}

impl Tokens {
    /// Reads the tokens of the site in `dir`.
    pub fn load(dir: &Path) -> Result<Self, SiteError> {
        Ok(read_armoured(&dir.join(TOKENS), FILE_BYTES)?.unwrap_or_default())
    }

    pub(crate) fn load_suspended(dir: &Path) -> Result<Self, SiteError> {
        Ok(read_armoured(&dir.join(SUSPENDED_TOKENS), FILE_BYTES)?.unwrap_or_default())
    }

    pub(crate) fn save(&self, path: &Path) -> Result<(), SiteError> {
        let text = armour::write("The hashes of this site's tokens; see `waypost token list`.", self);
        files::replace(path, text.as_bytes()).map_err(SiteError::io("write", path))
    }
}

/// The hashes of revoked tokens.
#[derive(Default, Serialize, Deserialize)]
struct Revoked(BTreeSet<[u8; 32]>);

impl Armoured for Revoked {
    const LABEL: &'static str = "REVOKED TOKENS";
}

impl Site {
    /// Creates a token and returns its text, which is not stored and cannot be recovered.
    pub fn create_token(&self, name: &SiteName, limit: Option<Limit>) -> Result<String, SiteError> {
        let text = hex::encode(random::<32>());
        let action = format!("token create {name}{}", limit_flags(limit.as_ref()));
        self.change_tokens(&action, |valid, suspended| {
            suspended.remove(name);
            match valid.insert(name.clone(), Token { hash: blake3::hash(text.as_bytes()).into(), limit }) {
                Some(_) => Err(SiteError::TokenExists(name.clone())),
                None if valid.len() + suspended.len() > MAX_TOKENS => {
                    Err(SiteError::TooManyTokens(MAX_TOKENS))
                }
                None => Ok(()),
            }
        })?;
        Ok(text)
    }

    /// Revokes a token. A running agent refuses the token from the next request on.
    pub fn revoke_token(&self, name: &SiteName) -> Result<(), SiteError> {
        self.change_tokens(&format!("token revoke {name}"), |valid, suspended| {
            let token = valid.remove(name).or(suspended.remove(name));
            let token = token.ok_or_else(|| SiteError::NoToken(name.clone()))?;
            if self.config.store.is_none() {
                return Ok(());
            }
            let (path, mut revoked) = (self.dir.join(REVOKED_TOKENS), self.revoked_tokens()?);
            revoked.insert(token.hash);
            let text = armour::write(
                "The hashes of the tokens that were revoked on this machine.",
                &Revoked(revoked),
            );
            files::replace(&path, text.as_bytes()).map_err(SiteError::io("write", &path))
        })
    }

    /// The hashes of the tokens that this machine has revoked while the site's store was in a database.
    pub fn revoked_tokens(&self) -> Result<BTreeSet<[u8; 32]>, SiteError> {
        Ok(read_armoured::<Revoked>(&self.dir.join(REVOKED_TOKENS), FILE_BYTES)?.unwrap_or_default().0)
    }

    /// Revokes the tokens that have these hashes.
    pub fn revoke_tokens_among(&self, hashes: &BTreeSet<[u8; 32]>) -> Result<(), SiteError> {
        let Tokens(tokens) = Tokens::load(&self.dir)?;
        tokens
            .iter()
            .filter(|(_, token)| hashes.contains(&token.hash))
            .try_for_each(|(name, _)| self.revoke_token(name))
    }

    /// Changes the valid and the suspended tokens, and writes `action` to the audit log.
    pub(crate) fn change_tokens(
        &self,
        action: &str,
        change: impl FnOnce(&mut ByName, &mut ByName) -> Result<(), SiteError>,
    ) -> Result<(), SiteError> {
        let _lock = files::lock_folder(&self.dir)?;
        let (mut valid, mut suspended) = (Tokens::load(&self.dir)?, Tokens::load_suspended(&self.dir)?);
        let were_suspended = suspended.0.len();
        change(&mut valid.0, &mut suspended.0)?;
        valid.save(&self.dir.join(TOKENS))?;
        if suspended.0.len() != were_suspended {
            suspended.save(&self.dir.join(SUSPENDED_TOKENS))?;
        }
        self.audit.write(AuditKind::Action, &self.actor, action);
        Ok(())
    }
}
