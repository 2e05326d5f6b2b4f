//! Signs and verifies certificates and revocations. A *paper* is either of the two, in its encoded form.
//!
//! A paper is a chain of encoded [`Claims`], each followed by its [`Restrictions`] and a signature over all before it.
//! The mesh key signs the first entry, and the key in each entry signs the next. Papers contain no dates, so trust does
//! not depend on clocks.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Digest, PublicKey, SecretKey};
use crate::access::{CertificateId, Holder, ISSUERS, Limit, Lineage, Revocation, ceiling};
use crate::administration::MemberRole;
use crate::{SiteName, wire};

/// What the holder of a key may do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// Link to other sites, relay for them, and sign records and parcels.
    Site,
    /// As `Site`, but without relaying for other sites.
    Leaf,
    /// As `Site`, and also issue certificates and revocations.
    Inviter,
    /// Connect to agents as a remote client, with these permissions.
    Client(Option<Limit>),
    /// Link to other sites and relay for them, but have no messages of its own.
    RelayOnly,
}

impl From<&Role> for MemberRole {
    fn from(role: &Role) -> Self {
        match role {
            Role::Site => Self::Site,
            Role::Leaf => Self::Leaf,
            Role::Inviter => Self::Inviter,
            Role::Client(_) => Self::Client,
            Role::RelayOnly => Self::RelayOnly,
        }
    }
}

/// What an entry takes away from the role in its claims. Release 0.1.0 knows no [`Role::RelayOnly`], and must still be able
/// to link to such a site, so that role is written as `Site` with a restriction, which that release ignores.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Restrictions {
    is_relay_only: bool,
}

/// The signed part of one entry of a paper.
#[derive(Serialize, Deserialize)]
struct Entry {
    claims: Claims,
    #[serde(with = "wire::in_spare")]
    restrictions: Restrictions,
}

impl Entry {
    fn of(mut claims: Claims) -> Self {
        let mut restrictions = Restrictions::default();
        if let Claims::Certificate { role: role @ Role::RelayOnly, .. } = &mut claims {
            (*role, restrictions.is_relay_only) = (Role::Site, true);
        }
        Self { claims, restrictions }
    }

    fn into_claims(mut self) -> Claims {
        if let Claims::Certificate { role: role @ Role::Site, .. } = &mut self.claims
            && self.restrictions.is_relay_only
        {
            *role = Role::RelayOnly;
        }
        self.claims
    }
}

/// The statement that an issuer signs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Claims {
    Certificate { name: SiteName, key: PublicKey, generation: u64, role: Role },
    Revocation(Revocation),
}

impl Claims {
    /// Signs the claims, and returns the paper. `certificate` is the signing inviter's own, or empty for the mesh key.
    pub fn sign(&self, key: &SecretKey, certificate: &[u8]) -> Bytes {
        let mut paper = certificate.to_vec();
        wire::encode_into(&mut paper, &Entry::of(self.clone()));
        paper.extend(key.sign(&digest(&paper)));
        paper.into()
    }
}

fn digest(signed: &[u8]) -> Digest {
    Digest::new("waypost 1 certificate", &[signed])
}

fn id(certificate: &[u8]) -> CertificateId {
    *blake3::hash(certificate).as_bytes().first_chunk().expect("a hash has 32 bytes")
}

/// A certificate whose chain has been verified up to the mesh key. It may still be revoked, which only an agent knows.
#[derive(Clone, Debug)]
pub struct Certified {
    pub lineage: Lineage,
    pub role: Role,
}

impl Certified {
    pub fn check(mesh: &PublicKey, certificate: &[u8]) -> Option<Self> {
        if let Paper::Certificate(certified) = Paper::check(mesh, certificate)? {
            Some(certified)
        } else {
            None
        }
    }

    pub fn name(&self) -> &SiteName {
        &self.lineage.holder.name
    }

    pub fn key(&self) -> PublicKey {
        self.lineage.holder.key.into()
    }

    pub fn is_client(&self) -> bool {
        matches!(self.role, Role::Client(_))
    }
}

/// A certificate or revocation whose signatures have been verified.
pub enum Paper {
    Certificate(Certified),
    /// A revocation, with the chain of the site that signed it. The chain is empty if the mesh key signed it.
    Revocation(Revocation, Vec<Holder>),
}

impl Paper {
    /// Verifies each entry of `paper`, starting from the mesh key. Returns `None` if a signature is wrong, or if an
    /// issuer has exceeded its authority.
    pub fn check(mesh: &PublicKey, paper: &[u8]) -> Option<Self> {
        let (mut issuers, mut signer, mut rest) = (Vec::<Holder>::new(), *mesh, paper);
        while issuers.len() <= ISSUERS {
            let (entry, after) = wire::decode_first::<Entry>(rest).ok()?;
            let (signature, after) = after.split_first_chunk()?;
            let so_far = &paper[..paper.len() - after.len()];
            if !signer.has_signed(&digest(&so_far[..so_far.len() - signature.len()]), signature) {
                return None;
            }
            let (holder, role) = match entry.into_claims() {
                Claims::Revocation(revocation) => {
                    let is_valid = after.is_empty() && revocation.below <= ceiling(issuers.len());
                    return is_valid.then_some(Self::Revocation(revocation, issuers));
                }
                Claims::Certificate { generation, .. } if generation >= ceiling(issuers.len()) => {
                    return None;
                }
                Claims::Certificate { name, .. } if issuers.iter().any(|issuer| issuer.name == name) => {
                    return None;
                }
                Claims::Certificate { name, key, generation, role } => {
                    (Holder { name, key: key.into(), generation, id: id(so_far) }, role)
                }
            };
            if after.is_empty() {
                return Some(Self::Certificate(Certified {
                    lineage: Lineage { issuers: issuers.into(), holder },
                    role,
                }));
            }
            if role != Role::Inviter {
                return None;
            }
            (signer, rest) = (holder.key.into(), after);
            issuers.push(holder);
        }
        None
    }
}

/// A private key, its certificate, and the mesh that they belong to.
#[derive(Serialize, Deserialize)]
pub struct Keyring {
    pub mesh: PublicKey,
    pub certificate: Bytes,
    pub key: SecretKey,
}

impl Keyring {
    /// The verified certificate, if it belongs to this mesh and names this key.
    pub fn certified(&self) -> Option<Certified> {
        Certified::check(&self.mesh, &self.certificate)
            .filter(|certified| certified.key() == self.key.public())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Builds a chain in which each entry signs the next, checks that tampering is detected, and verifies it.
    fn chain(links: &[(&str, Role)]) -> Option<Certified> {
        let key = |place: usize| SecretKey::from([place as u8; 32]);
        let paper = links.iter().enumerate().fold(Bytes::new(), |paper, (place, (name, role))| {
            let (name, role) = (name.parse().unwrap(), role.clone());
            Claims::Certificate { name, key: key(place + 1).public(), generation: 0, role }
                .sign(&key(place), &paper)
        });
        assert!((0..paper.len()).step_by(7).all(|at| {
            let mut changed = paper.to_vec();
            changed[at] ^= 1;
            Paper::check(&key(0).public(), &changed).is_none()
        }));
        Certified::check(&key(0).public(), &paper)
    }

    #[test]
    fn inviter_cannot_issue_a_generation_at_or_above_its_ceiling() {
        let (mesh, north) = (SecretKey::from([0; 32]), SecretKey::from([1; 32]));
        let claims = |name: &str, generation| Claims::Certificate {
            name: name.parse().unwrap(),
            key: north.public(),
            generation,
            role: Role::Inviter,
        };
        let inviter = claims("north", 0).sign(&mesh, &[]);
        let is_valid = |paper: Bytes| Paper::check(&mesh.public(), &paper).is_some();
        assert!(is_valid(claims("oslo", ceiling(1) - 1).sign(&north, &inviter)));
        assert!(!is_valid(claims("oslo", ceiling(1)).sign(&north, &inviter)));
        assert!(is_valid(claims("oslo", ceiling(1) + 1).sign(&mesh, &[])));
    }

    #[test]
    fn chain_needs_inviters_distinct_names_and_a_bounded_length() {
        let branch =
            chain(&[("north", Role::Inviter), ("oslo", Role::Inviter), ("till", Role::Leaf)]).unwrap();
        assert_eq!(
            Vec::from_iter(branch.lineage.chain().map(|it| it.name.as_str())),
            ["north", "oslo", "till"]
        );
        for role in [Role::Site, Role::Leaf, Role::RelayOnly, Role::Client(None)] {
            assert!(chain(&[("till", role), ("relay", Role::Site)]).is_none());
        }
        assert!(chain(&[("north", Role::Inviter), ("north", Role::Site)]).is_none());
        assert!(chain(&["a", "b", "c", "d"].map(|name| (name, Role::Inviter))).is_none());
    }

    #[test]
    fn relay_only_certificate_reads_as_a_sites_in_the_first_format() {
        let (mesh, key) = (SecretKey::from([0; 32]), SecretKey::from([1; 32]).public());
        let (name, role) = ("carrier".parse().unwrap(), Role::RelayOnly);
        let paper = Claims::Certificate { name, key, generation: 0, role }.sign(&mesh, &[]);
        assert_eq!(Certified::check(&mesh.public(), &paper).unwrap().role, Role::RelayOnly);
        let ((claims, wire::Spare), signature) = wire::decode_first(&paper).unwrap();
        assert!(matches!(claims, Claims::Certificate { role: Role::Site, .. }) && signature.len() == 64);
    }

    #[test]
    fn certificate_with_unknown_fields_is_valid() {
        let (mesh, key) = (SecretKey::from([0; 32]), SecretKey::from([1; 32]).public());
        let claims =
            Claims::Certificate { name: "oslo".parse().unwrap(), key, generation: 0, role: Role::Site };
        let signed = wire::encode(&(claims, "\0a later claim"));
        let paper = [&signed[..], &mesh.sign(&digest(&signed))].concat();
        assert!(Certified::check(&mesh.public(), &paper).is_some_and(|it| it.key() == key));
    }
}
