//! The revocations that count. Sites that have heard the same ones agree, in whatever order they heard them.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_mcl::access::{CertificateId, Holder, Lineage, Revocation};
use waypost_routing::SiteName;

use crate::core::store::{Key, Result, Store, Table};

/// The bytes of the revocations by the mesh key, and of those from under each site that it has let invite. Further
/// ones are ignored, so a thief can use up only his own share.
const BYTES: (usize, usize) = (4 << 20, 1 << 20);

/// Tells a revocation from every other: the start of its hash.
pub(super) type PaperId = [u8; 8];

fn paper_id(paper: &[u8]) -> PaperId {
    *blake3::hash(paper).as_bytes().first_chunk().expect("a hash has 32 bytes")
}

/// What the revocations make of a key, the mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Good,
    /// Another machine is to have its name.
    Replaced,
    Gone,
    /// A key that vouched for it is revoked, and it was not spared.
    Orphaned,
}

#[derive(Serialize, Deserialize)]
struct Row {
    revocation: Revocation,
    signers: Vec<Holder>,
    paper: Bytes,
}

impl Row {
    fn key(&self) -> Key {
        Table::Revocations.key().fixed(&paper_id(&self.paper))
    }

    fn signer(&self) -> Option<Lineage> {
        self.signers
            .split_last()
            .map(|(holder, issuers)| Lineage { issuers: issuers.into(), holder: holder.clone() })
    }

    fn top(&self) -> Option<&SiteName> {
        self.signers.first().map(|holder| &holder.name)
    }

    fn fate(&self, lineage: &Lineage) -> Fate {
        let Revocation { name, below, replaced, spared } = &self.revocation;
        let Some(mut rest) = lineage.below(&self.signers) else { return Fate::Good };
        let is_spared = |id: &CertificateId| spared.binary_search(id).is_ok();
        match rest.find(|holder| holder.name == *name).filter(|holder| holder.generation < *below) {
            None => Fate::Good,
            Some(_) if lineage.holder.name != *name && rest.any(|holder| is_spared(&holder.id)) => Fate::Good,
            Some(_) if lineage.holder.name != *name => Fate::Orphaned,
            Some(_) if *replaced => Fate::Replaced,
            Some(_) => Fate::Gone,
        }
    }
}

#[derive(Default)]
pub(super) struct Revocations {
    by_name: BTreeMap<SiteName, Vec<Row>>,
    papers: BTreeMap<PaperId, Bytes>,
    /// The shares that have been used up. Each is logged once.
    warned_of: BTreeSet<Option<SiteName>>,
}

impl Revocations {
    pub(super) fn recover(store: &Store) -> Result<Self> {
        let mut all = Self::default();
        store.all(Table::Revocations)?.into_iter().for_each(|row| all.insert(row));
        Ok(all)
    }

    fn insert(&mut self, row: Row) {
        self.papers.insert(paper_id(&row.paper), row.paper.clone());
        self.by_name.entry(row.revocation.name.clone()).or_default().push(row);
    }

    pub(super) fn papers(&self) -> impl Iterator<Item = (&PaperId, &Bytes)> {
        self.papers.iter()
    }

    pub(super) fn holds(&self, paper: &Bytes) -> bool {
        self.papers.get(&paper_id(paper)) == Some(paper)
    }

    fn about<'a>(&'a self, name: &SiteName) -> impl Iterator<Item = &'a Row> + use<'a> {
        self.by_name.get(name).into_iter().flatten()
    }

    pub(super) fn fate(&self, lineage: &Lineage) -> Fate {
        let rows = lineage.chain().flat_map(|holder| self.about(&holder.name));
        rows.map(|row| row.fate(lineage)).max().unwrap_or(Fate::Good)
    }

    /// Whether the mesh key's last word on a name is that it has been revoked with no replacement.
    pub(super) fn have_ended(&self, name: &SiteName) -> bool {
        let by_mesh_key = self.about(name).filter(|row| row.signers.is_empty()).map(|row| &row.revocation);
        by_mesh_key.max_by_key(|it| (it.below, !it.replaced)).is_some_and(|last| !last.replaced)
    }

    pub(super) fn last_generation(&self, lineage: &Lineage) -> u64 {
        let rows = self.about(&lineage.holder.name).filter(|row| lineage.below(&row.signers).is_some());
        rows.map(|row| row.revocation.below).max().unwrap_or(0)
    }

    /// What a revoked key has signed is void, for its thief may have.
    fn is_void(&self, row: &Row) -> bool {
        row.signer().is_some_and(|signer| self.fate(&signer) != Fate::Good)
    }

    /// Returns whether it counts.
    pub(super) fn add(
        &mut self,
        store: &mut Store,
        paper: &Bytes,
        revocation: Revocation,
        signers: Vec<Holder>,
    ) -> bool {
        let row = Row { revocation, signers, paper: paper.clone() };
        if self.is_void(&row) {
            return false;
        }
        let siblings = self.by_name.values().flatten().filter(|other| other.top() == row.top());
        if siblings.chain([&row]).map(|it| it.paper.len()).sum::<usize>()
            > if row.signers.is_empty() { BYTES.0 } else { BYTES.1 }
        {
            if self.warned_of.insert(row.top().cloned()) {
                warn!(site = %row.revocation.name, "ignoring a revocation: its signer has used up its share; revoke from above it");
            }
            return false;
        }
        let name = row.revocation.name.clone();
        store.put(row.key(), &row);
        self.insert(row);

        let is_ended = |row: &&Row| row.signers.iter().any(|signer| signer.name == name) && self.is_void(row);
        let void: Vec<_> = self
            .by_name
            .values()
            .flatten()
            .filter(is_ended)
            .map(|row| (row.key(), paper_id(&row.paper), row.revocation.name.clone()))
            .collect();
        for (key, id, name) in void {
            store.delete(key);
            self.papers.remove(&id);
            self.by_name.entry(name).or_default().retain(|row| paper_id(&row.paper) != id);
        }
        true
    }
}
