//! The named tokens of the HTTP API. Only their hashes are kept.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use waypost_mcl::access::AuditKind;
use waypost_mcl::access::Limit;
use waypost_mcl::trust::armour::{self, Armoured};
use waypost_mcl::trust::random;
use waypost_routing::SiteName;

use crate::{Site, SiteError, files, read_armoured};

/// The file.
pub const TOKENS: &str = "tokens";

/// The most tokens at a site. Each that is in use has a connection to the agent.
const MOST: usize = 1000;

/// The largest file, in bytes: room for so many with the longest limits.
const FILE_BYTES: u64 = 8 << 20;

/// One token.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    /// The BLAKE3 hash of its text.
    pub hash: [u8; 32],
    /// With `None`, it may use every route.
    pub limit: Option<Limit>,
}

/// A site's tokens, by name.
#[derive(Default, Serialize, Deserialize)]
pub struct Tokens(pub BTreeMap<SiteName, Token>);

impl Armoured for Tokens {
    const LABEL: &'static str = "TOKENS";
}

impl Tokens {
    /// Reads those of the site in `dir`.
    pub fn load(dir: &std::path::Path) -> Result<Self, SiteError> {
        Ok(read_armoured(&dir.join(TOKENS), FILE_BYTES)?.unwrap_or_default())
    }
}

impl Site {
    /// Returns its text, which cannot be had again.
    pub fn create_token(&self, name: &SiteName, limit: Option<Limit>) -> Result<String, SiteError> {
        let (text, action) = (hex::encode(random::<32>()), format!("token create {name} with {limit:?}"));
        self.change_tokens(&action, |tokens| {
            match tokens.insert(name.clone(), Token { hash: blake3::hash(text.as_bytes()).into(), limit }) {
                Some(_) => Err(SiteError::TokenExists(name.clone())),
                None if tokens.len() > MOST => Err(SiteError::TooManyTokens(MOST)),
                None => Ok(()),
            }
        })?;
        Ok(text)
    }

    /// A running agent refuses it from its next request on.
    pub fn revoke_token(&self, name: &SiteName) -> Result<(), SiteError> {
        self.change_tokens(&format!("token revoke {name}"), |tokens| {
            tokens.remove(name).map(drop).ok_or_else(|| SiteError::NoToken(name.clone()))
        })
    }

    fn change_tokens(
        &self,
        action: &str,
        change: impl FnOnce(&mut BTreeMap<SiteName, Token>) -> Result<(), SiteError>,
    ) -> Result<(), SiteError> {
        let (_lock, mut tokens) = (files::lock_folder(&self.dir)?, Tokens::load(&self.dir)?);
        change(&mut tokens.0)?;
        let (path, text) = (
            self.dir.join(TOKENS),
            armour::write("The hashes of this site's tokens; see `waypost token list`.", &tokens),
        );
        files::replace(&path, text.as_bytes()).map_err(SiteError::io("write", &path))?;
        self.audit.write(AuditKind::Action, "local", action);
        Ok(())
    }
}
