//! Signing and sealing, as the core sees it.

use crate::access::{Holder, Lineage, Revocation};
use bytes::Bytes;
use waypost_routing::SiteName;

/// A site, as the mesh's key vouches for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// Its name.
    pub name: SiteName,
    /// Its key, and who has vouched for that.
    pub lineage: Lineage,
    /// Whether it is a leaf, which carries nothing for others.
    pub leaf: bool,
}

/// What a paper says, if its signatures lead back to the mesh key.
pub enum Statement {
    /// This key has been given this name.
    Certificate(Lineage),
    /// With the chain of the site that signed it, which is empty for the mesh key.
    Revocation(Revocation, Vec<Holder>),
}

/// What a signature is for. One that was made for one purpose is worthless for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A page of a site's links.
    Record,
    /// The label of a parcel.
    Label,
    /// The name of the site that a stick is for.
    Stick,
}

/// The most bytes in a signature, with the certificate in it.
pub const MAX_SIGNATURE: usize = 2048;

/// Signs for this site, and checks what others have signed.
pub trait Trust {
    /// This site.
    fn member(&self) -> &Member;

    /// Signs `data`. The signature holds all that another member needs to check it, for a parcel may reach
    /// a site that has never heard of its origin.
    fn sign(&self, purpose: Purpose, data: &[u8]) -> Bytes;

    /// The member that made `signature` for `data`, if one did.
    fn verify(&mut self, purpose: Purpose, data: &[u8], signature: &[u8]) -> Option<Member>;

    /// Checks a certificate or a revocation.
    fn read(&self, paper: &[u8]) -> Option<Statement>;

    /// Encrypts `data` so that only the sites of the mesh can read it, and of those only `reader`, if there is one.
    fn seal(&self, reader: Option<&Holder>, data: &[u8]) -> Bytes;

    /// What was sealed, if this site may read it and it has not been changed.
    fn unseal(&self, sealed: &[u8]) -> Option<Bytes>;
}
