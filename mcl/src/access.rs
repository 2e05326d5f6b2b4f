//! Identities and permissions, as plain data: who holds a key, who issued it, and what a client may do.
//!
//! These values are the result of verifying certificates, which the `trust` module does. They involve no cryptography,
//! so the agent's core and the client protocol can use them directly.

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use waypost_routing::{SiteName, at_most};
use wildmatch::WildMatch;

/// The most issuers in a certificate chain, between the mesh key and the holder.
pub const ISSUERS: usize = 2;

/// The exclusive upper bound on the generations that can be issued by a chain of `signers` issuers.
///
/// Each level has a lower bound than the level above it. A higher issuer can therefore always revoke or replace a key
/// that was issued with a stolen lower key.
pub fn ceiling(signers: usize) -> u64 {
    u64::MAX >> (4 * signers)
}

/// The most certificates that one revocation can exempt.
pub const SPARED: usize = 16 << 10;

/// The most patterns in each list of a [`Limit`]. A limit must fit in a certificate.
pub const PATTERNS: usize = 32;
/// The most bytes in all the patterns of a [`Limit`] together.
pub const PATTERN_BYTES: usize = 2048;

/// Identifies a certificate by the first 16 bytes of its hash.
pub type CertificateId = [u8; 16];

/// A name, and the public key that a certificate binds to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub name: SiteName,
    pub key: [u8; 32],
    /// Starts at 0, and is higher for each key that replaces an earlier key of this name.
    pub generation: u64,
    pub id: CertificateId,
}

/// A key's holder, with the chain of issuers that leads to it from the mesh key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    /// The issuers, starting with the one that the mesh key certified.
    pub issuers: Arc<[Holder]>,
    pub holder: Holder,
}

impl Lineage {
    /// The issuers, and then the holder.
    pub fn chain(&self) -> impl Iterator<Item = &Holder> + Clone {
        self.issuers.iter().chain([&self.holder])
    }

    /// The rest of the chain after `signers`, or `None` if the issuers do not start with the signers' names.
    ///
    /// Names are compared instead of keys, so that a machine which replaces an issuer has authority over everything
    /// that was issued under that name.
    pub fn below(&self, signers: &[Holder]) -> Option<impl Iterator<Item = &Holder> + Clone> {
        let is_below = signers.len() <= self.issuers.len()
            && signers.iter().zip(&*self.issuers).all(|(signer, issuer)| signer.name == issuer.name);
        is_below.then(|| self.chain().skip(signers.len()))
    }
}

/// Revokes the earlier keys of a name, and the certificates that those keys issued.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocation {
    pub name: SiteName,
    /// Keys with a generation lower than this are revoked.
    pub below: u64,
    /// Whether another machine takes over the name. If not, the site is removed from the map.
    pub replaced: bool,
    /// Certificates that the revoked keys are known to have issued, and that stay valid. Sorted in ascending order.
    #[serde(deserialize_with = "at_most::<_, _, SPARED>")]
    pub spared: Vec<CertificateId>,
}

impl Revocation {
    /// The statement with which the mesh key makes the holder of one certificate an admin. It has the form of a revocation
    /// that revokes no key, so that every site stores it and passes it on, even a site of release 0.1.0.
    pub fn appointment(holder: &Holder) -> Self {
        Self { name: holder.name.clone(), below: 0, replaced: true, spared: vec![holder.id] }
    }

    /// Whether this is an [appointment](Self::appointment).
    pub fn is_appointment(&self) -> bool {
        self.below == 0
    }
    /// Whether this revocation ends a key. It affects only keys that were issued below `signers`, its signer's chain.
    pub fn ends(&self, signers: &[Holder], lineage: &Lineage) -> bool {
        let Some(mut chain) = lineage.below(signers) else { return false };
        let is_revoked =
            chain.find(|holder| holder.name == self.name).is_some_and(|it| it.generation < self.below);
        // What is left of the chain lies below the revoked key.
        is_revoked && !chain.any(|holder| self.spared.binary_search(&holder.id).is_ok())
    }
}

/// What a site knows about one member of the mesh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    pub lineage: Lineage,
    pub is_revoked: bool,
    /// The highest generation that any certificate or revocation for this name has mentioned.
    pub last_generation: u64,
}

/// The permissions of a token or of a client's credentials. In a pattern, `*` matches any text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    /// Where the client may send. `QUEUE@SITE` matches addresses; a pattern with no `@` matches queues at any site, and
    /// topics.
    #[serde(deserialize_with = "at_most::<_, _, PATTERNS>")]
    pub send: Vec<String>,
    /// The local queues and the topics from which the client may receive.
    #[serde(deserialize_with = "at_most::<_, _, PATTERNS>")]
    pub recv: Vec<String>,
}

impl Limit {
    /// Parses one pattern, in which `#` is the same as `*`. A pattern with slashes is for topics alone, and its
    /// wildcards stand for whole words, as in MQTT.
    pub fn pattern(text: &str) -> Result<String, &'static str> {
        let is_allowed = |c| waypost_routing::is_letter_or_digit(c) || "-_.*#~:".contains(c);
        let is_part = |part: &str| !part.is_empty() && part.chars().all(is_allowed);
        if text.contains('/') && text.parse::<crate::Pattern>().is_ok() {
            Ok(text.to_lowercase())
        } else if text.split('@').all(is_part) && text.matches('@').count() <= 1 {
            Ok(waypost_routing::fold(text).replace('#', "*"))
        } else {
            Err("write one name, with * for any text, as in 'orders-*@hq' or 'sensors/#'")
        }
    }

    /// Whether the client may receive from a queue.
    pub fn may_receive(&self, name: &str) -> bool {
        self.recv.iter().any(|pattern| !pattern.contains('/') && WildMatch::new(pattern).matches(name))
    }

    /// Whether the client may subscribe to a folded topic or pattern. Only a wildcard in the limit covers a wildcard.
    pub fn may_subscribe(&self, folded: &str) -> bool {
        self.may_receive(folded) || self.recv.iter().any(|pattern| covers_words(pattern, folded))
    }

    /// Whether the client may send to a queue at a site, or to a folded topic if `site` is empty.
    pub fn may_send(&self, name: &str, site: &str) -> bool {
        self.send.iter().any(|pattern| match pattern.split_once('@') {
            _ if pattern.contains('/') => site.is_empty() && covers_words(pattern, name),
            Some((names, sites)) => {
                !site.is_empty() && WildMatch::new(names).matches(name) && WildMatch::new(sites).matches(site)
            }
            None => WildMatch::new(pattern).matches(name),
        })
    }
    /// Whether the client may only read the site's status. That is what a limit with no patterns means.
    pub fn is_read_only(&self) -> bool {
        self.send.is_empty() && self.recv.is_empty()
    }

    /// Whether the patterns are within [`PATTERNS`] and [`PATTERN_BYTES`].
    pub fn fits(&self) -> bool {
        self.send.len().max(self.recv.len()) <= PATTERNS
            && self.send.iter().chain(&self.recv).map(String::len).sum::<usize>() <= PATTERN_BYTES
    }
}

/// Whether a limit's pattern has slashes, and covers a folded topic or pattern word by word.
fn covers_words(pattern: &str, folded: &str) -> bool {
    if !pattern.contains('/') {
        return false;
    }
    let mut words = folded.split('.');
    for wanted in pattern.strip_prefix("./").unwrap_or(pattern).split('/') {
        let is_covered =
            |word: &str| word != "#" && (matches!(wanted, "+" | "*") || word == wanted.replace('.', "/"));
        if wanted == "#" {
            return true;
        } else if !words.next().is_some_and(is_covered) {
            return false;
        }
    }
    words.next().is_none()
}

/// The identity and permissions of a client connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The client's name in the audit log, such as `token till-3`.
    pub who: String,
    /// The client's permissions. With `None`, it may use every queue and topic, and inspect and administer the site.
    pub limit: Option<Limit>,
}

/// The kinds of entry in the audit log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditKind {
    /// An operator changed something.
    Action,
    /// A connection or a request was rejected.
    Refusal,
    /// A message was delivered to a consumer.
    Delivery,
    /// This site has accepted a message for an audited queue from a sender.
    Accepted,
    /// A message has entered an audited queue of this site.
    Arrived,
    /// This site has finished with a message for an audited queue.
    Ended,
}

/// What the audit log says about a message. Its origin and its destination write the same, apart from `end`.
#[derive(Clone, Debug, Serialize)]
pub struct AuditedMessage {
    pub id: String,
    /// The address of the queue.
    pub queue: String,
    pub origin: SiteName,
    /// When the origin accepted the message, by its own clock.
    #[serde(skip)]
    pub sent: SystemTime,
    /// The BLAKE3 hash of the body, in hexadecimal.
    pub hash: String,
    /// How the message ended, if it has.
    pub end: Option<String>,
}
