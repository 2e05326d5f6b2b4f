//! The revocations that are in force, and the status that they give each key.
//!
//! A revocation is void if its signer's own key is revoked, whether that happened before or after it was signed. So
//! sites that have received the same revocations agree, in whatever order they received them.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_mcl::access::{Holder, Lineage, Revocation};
use waypost_routing::SiteName;

use crate::model::{Result, RevocationId};
use crate::store::{Store, Table};

/// The most bytes of revocations that the mesh key may sign.
const MESH_KEY_QUOTA: usize = 4 << 20;

/// The most bytes of revocations that each top inviter may sign, together with the inviters below it. Further ones are
/// ignored, so a stolen key can use up only its own quota.
const INVITER_QUOTA: usize = 1 << 20;

/// The first bytes of the hash of some data. A revocation's id is the short hash of its statement.
pub(super) fn short_hash<const N: usize>(data: &[u8]) -> [u8; N] {
    *blake3::hash(data).as_bytes().first_chunk().expect("a short hash has at most 32 bytes")
}

/// What the revocations say about a key, from the mildest to the most severe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeyStatus {
    #[default]
    Valid,
    /// The key is revoked, and another machine is to have its name.
    Replaced,
    /// The key is revoked, with no replacement.
    Revoked,
    /// One of the key's issuers is revoked, and the revocation does not spare the key.
    Orphaned,
}

/// A revocation whose signature has been checked.
#[derive(Serialize, Deserialize)]
pub(super) struct SignedRevocation {
    pub(super) revocation: Revocation,
    /// The chain of inviters that ends with the signer. It is empty if the mesh key signed.
    pub(super) signers: Vec<Holder>,
    /// The signed bytes, which are passed on to other sites as they are.
    pub(super) statement: Bytes,
}

impl SignedRevocation {
    fn id(&self) -> RevocationId {
        short_hash(&self.statement)
    }

    /// The top inviter whose quota the revocation uses, or `None` for the mesh key.
    fn top_inviter(&self) -> Option<&SiteName> {
        self.signers.first().map(|holder| &holder.name)
    }

    /// The status that this revocation alone gives a key.
    fn status(&self, lineage: &Lineage) -> KeyStatus {
        match &self.revocation {
            revocation if !revocation.ends(&self.signers, lineage) => KeyStatus::Valid,
            Revocation { name, .. } if *name != lineage.holder.name => KeyStatus::Orphaned,
            Revocation { replaced: true, .. } => KeyStatus::Replaced,
            Revocation { replaced: false, .. } => KeyStatus::Revoked,
        }
    }
}

#[derive(Default)]
pub(super) struct Revocations {
    /// The revocations, by the name that they revoke.
    by_name: BTreeMap<SiteName, Vec<SignedRevocation>>,
    /// The signed bytes of the same revocations, by id.
    pub(super) statements: BTreeMap<RevocationId, Bytes>,
    /// The top inviters that have used up their quotas, with `None` for the mesh key. Each is logged once.
    warned_of: BTreeSet<Option<SiteName>>,
}

impl Revocations {
    pub(super) fn recover(store: &Store) -> Result<Self> {
        let mut revocations = Self::default();
        store.all(Table::Revocations)?.into_iter().for_each(|signed| revocations.insert(signed));
        Ok(revocations)
    }

    fn insert(&mut self, signed: SignedRevocation) {
        self.statements.insert(signed.id(), signed.statement.clone());
        self.by_name.entry(signed.revocation.name.clone()).or_default().push(signed);
    }

    pub(super) fn contains(&self, statement: &Bytes) -> bool {
        self.statements.get(&short_hash(statement)) == Some(statement)
    }

    fn of<'a>(&'a self, name: &SiteName) -> impl Iterator<Item = &'a SignedRevocation> + use<'a> {
        self.by_name.get(name).into_iter().flatten()
    }

    /// The most severe status that any revocation gives a key.
    pub(super) fn status(&self, lineage: &Lineage) -> KeyStatus {
        let relevant = lineage.chain().flat_map(|holder| self.of(&holder.name));
        relevant.map(|signed| signed.status(lineage)).max().unwrap_or(KeyStatus::Valid)
    }

    /// Whether the mesh key's latest revocation of a name leaves it with no replacement.
    pub(super) fn is_ended_by_mesh_key(&self, name: &SiteName) -> bool {
        self.latest_of(name).is_some_and(|latest| !latest.replaced)
    }

    fn latest_of(&self, name: &SiteName) -> Option<&Revocation> {
        let by_mesh_key = self.of(name).filter(|it| it.signers.is_empty()).map(|it| &it.revocation);
        by_mesh_key.filter(|it| !it.is_appointment()).max_by_key(|it| (it.below, !it.replaced))
    }

    /// The mesh key's latest revocation of each name that it has revoked.
    pub(super) fn latest_by_mesh_key(&self) -> impl Iterator<Item = &Revocation> {
        self.by_name.keys().filter_map(|name| self.latest_of(name))
    }

    /// The signed appointment of a key as an admin. Only the mesh key can make one.
    pub(super) fn appointment(&self, holder: &Holder) -> Option<&Bytes> {
        let is_it = |it: &&SignedRevocation| {
            it.signers.is_empty() && it.revocation == Revocation::appointment(holder)
        };
        self.of(&holder.name).find(is_it).map(|signed| &signed.statement)
    }

    /// The highest generation that a revocation with authority over a key has mentioned for the key's name.
    pub(super) fn last_generation(&self, lineage: &Lineage) -> u64 {
        let relevant = self.of(&lineage.holder.name).filter(|it| lineage.below(&it.signers).is_some());
        relevant.map(|signed| signed.revocation.below).max().unwrap_or(0)
    }

    /// Whether a revocation was signed by a revoked key, and so perhaps by a thief.
    fn is_void(&self, signed: &SignedRevocation) -> bool {
        let Some((signer, issuers)) = signed.signers.split_last() else { return false };
        self.status(&Lineage { issuers: issuers.into(), holder: signer.clone() }) != KeyStatus::Valid
    }

    /// Stores a revocation, unless it is void or over its signer's quota, and deletes those that it makes void. Returns
    /// whether it was stored.
    pub(super) fn add(&mut self, store: &mut Store, new: SignedRevocation) -> bool {
        if self.is_void(&new) {
            return false;
        }
        let (name, inviter) = (new.revocation.name.clone(), new.top_inviter());
        let quota = if inviter.is_some() { INVITER_QUOTA } else { MESH_KEY_QUOTA };
        let in_quota = self.by_name.values().flatten().filter(|other| other.top_inviter() == inviter);
        if in_quota.chain([&new]).map(|it| it.statement.len()).sum::<usize>() > quota {
            if self.warned_of.insert(inviter.cloned()) {
                warn!(site = %name, "ignoring a revocation: its signer has used up its quota of revocations; revoke with the mesh key instead");
            }
            return false;
        }
        store.put(Table::Revocations.key().fixed(&new.id()), &new);
        self.insert(new);

        let names_signer = |it: &SignedRevocation| it.signers.iter().any(|signer| signer.name == name);
        let void = self.by_name.values().flatten().filter(|it| names_signer(it) && self.is_void(it));
        for (id, name) in Vec::from_iter(void.map(|it| (it.id(), it.revocation.name.clone()))) {
            store.delete(Table::Revocations.key().fixed(&id));
            self.statements.remove(&id);
            self.by_name.entry(name).or_default().retain(|signed| signed.id() != id);
        }
        true
    }
}
