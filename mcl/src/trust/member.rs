//! The [`Trust`] trait, through which the core signs and verifies without handling keys. The site crate
//! implements it with real keys, and the simulator has its own implementation.

use std::rc::Rc;

use bytes::Bytes;
use waypost_routing::SiteName;

use super::Cipher;
use crate::access::{Holder, Lineage, Revocation};
use crate::administration::MemberRole;

/// A site whose certificate has been verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The site's name.
    pub name: SiteName,
    /// The site's key, and the chain of its issuers.
    pub lineage: Lineage,
    /// The site's role, which is never that of a client.
    pub role: MemberRole,
}

impl Member {
    /// Whether the site is a leaf, which does not relay for other sites.
    pub fn is_leaf(&self) -> bool {
        self.role == MemberRole::Leaf
    }

    /// Whether the site may only relay for other sites, and has no messages of its own.
    pub fn is_relay_only(&self) -> bool {
        self.role == MemberRole::RelayOnly
    }
}

/// The content of a certificate or revocation that has been verified up to the mesh key.
pub enum Statement {
    /// A certificate, which binds a key to a name.
    Certificate(Lineage, MemberRole),
    /// A revocation, with the chain of the site that signed it. The chain is empty if the mesh key signed it.
    Revocation(Revocation, Vec<Holder>),
}

/// What a signature is for. A signature made for one purpose does not verify for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A routing record.
    Record,
    /// The header of a parcel.
    ParcelHeader,
    /// The name of the site that a stick is for.
    Stick,
}

/// The most bytes in a signature, including its certificate.
pub const MAX_SIGNATURE: usize = 2048;

/// Signs for this site, and verifies what other sites send.
pub trait Trust {
    /// This site's own identity.
    fn member(&self) -> &Member;

    /// Signs `data`. The signature includes this site's certificate, because a parcel may reach a site that has never
    /// heard of its origin.
    fn sign(&self, purpose: Purpose, data: &[u8]) -> Bytes;

    /// The member that signed `data`, or `None` if `signature` is not valid.
    fn verify(&mut self, purpose: Purpose, data: &[u8], signature: &[u8]) -> Option<Member>;

    /// Verifies a certificate or a revocation.
    fn read(&self, paper: &[u8]) -> Option<Statement>;

    /// Makes a cipher with this site's key.
    fn cipher(&self) -> Rc<dyn Cipher>;
}
