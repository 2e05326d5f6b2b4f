//! Who somebody is and what they may do, once that has been proved.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use waypost_routing::{SiteName, at_most};

/// The most sites between the mesh key and a key that it vouches for.
pub const ISSUERS: usize = 2;

/// The generation above all that a signer with so long a chain may give. Each has less room than those above it, so
/// a thief cannot issue a key that they could not outbid.
pub fn ceiling(signers: usize) -> u64 {
    u64::MAX >> (4 * signers)
}

/// The most certificates that one revocation spares.
pub const SPARED: usize = 16 << 10;

/// The most patterns of each kind in one limit, and the most bytes in them all. They must fit in a certificate.
pub const PATTERNS: usize = 32;
pub const PATTERN_BYTES: usize = 2048;

/// Tells a certificate from every other: the start of its hash.
pub type CertificateId = [u8; 16];

/// A name, and the key that has been given it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub name: SiteName,
    pub key: [u8; 32],
    /// From 0. Each key that takes the name over has a higher one.
    pub generation: u64,
    pub id: CertificateId,
}

/// A holder, and the sites through which the mesh key vouches for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    /// From the top.
    pub issuers: Arc<[Holder]>,
    pub holder: Holder,
}

impl Lineage {
    /// The issuers, and then the holder.
    pub fn chain(&self) -> impl Iterator<Item = &Holder> + Clone {
        self.issuers.iter().chain([&self.holder])
    }

    /// What is left of the chain after `signers`, if it starts with their names. Names count and not keys, so that a
    /// machine which replaces an issuer has the say over all that was issued under its name.
    pub fn below(&self, signers: &[Holder]) -> Option<impl Iterator<Item = &Holder> + Clone> {
        let is_below = signers.len() <= self.issuers.len()
            && signers.iter().zip(&*self.issuers).all(|(signer, issuer)| signer.name == issuer.name);
        is_below.then(|| self.chain().skip(signers.len()))
    }
}

/// Ends the keys that a name has had, and those that they vouched for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    pub name: SiteName,
    /// It ends the generations below this one.
    pub below: u64,
    /// Whether another machine is to have the name. If not, the site leaves the map.
    pub replaced: bool,
    /// What those keys are known to have issued, which stays good. In rising order.
    #[serde(deserialize_with = "at_most::<_, _, SPARED>")]
    pub spared: Vec<CertificateId>,
}

/// What a site knows of a name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    pub lineage: Lineage,
    pub is_revoked: bool,
    /// The highest generation that a certificate or revocation has named.
    pub last_generation: u64,
}

/// What a token or a client's credentials are limited to. In a pattern, `*` stands for any text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    /// `QUEUE@SITE`; or with no `@`, queues at any site, and topics.
    #[serde(deserialize_with = "at_most::<_, _, PATTERNS>")]
    pub send: Vec<String>,
    /// Queues of the agent's site, and topics.
    #[serde(deserialize_with = "at_most::<_, _, PATTERNS>")]
    pub recv: Vec<String>,
}

impl Limit {
    /// A limit with no patterns is that of a client which may look at the site, and do nothing else.
    pub fn only_looks(&self) -> bool {
        self.send.is_empty() && self.recv.is_empty()
    }

    pub fn fits(&self) -> bool {
        self.send.len().max(self.recv.len()) <= PATTERNS
            && self.send.iter().chain(&self.recv).map(String::len).sum::<usize>() <= PATTERN_BYTES
    }
}

/// Who uses a connection to an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// What the audit log calls it, such as `token till-3`.
    pub who: String,
    /// With `None`, it may do everything with messages, and look at and tend the site.
    pub limit: Option<Limit>,
}

/// What an audit log records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditKind {
    /// An operator has changed something.
    Action,
    /// Somebody was turned away.
    Refusal,
    /// A consumer was given a message.
    Delivery,
}
