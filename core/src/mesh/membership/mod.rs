//! The membership of the mesh: which key has each name, and which keys have been revoked.
//!
//! A signature shows only that its key was once certified. So each name is *pinned* to the first certificate that this
//! site sees for it, and only that certificate's issuer, or an issuer above it, may give the name to another key. An
//! inviter can therefore speak for the sites that it invited, and for no others. Every link, record, parcel, stick and
//! remote client is checked with [`Membership::admit`].

mod releases;
mod revocations;
mod statuses;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::access::{Enrolment, Holder, Lineage};
use waypost_mcl::administration::MemberRole;
use waypost_mcl::trust::{Statement, Trust};
use waypost_mcl::wire;
use waypost_routing::{SiteName, Time};

use crate::model::{
    Frame, LISTED_REVOCATIONS, Rejection, ReleaseNumber, Result, RevocationId, RevocationSync,
};
use crate::store::{Store, Table};
pub(crate) use releases::{Challenge, Release};
pub(crate) use revocations::KeyStatus;
use revocations::{Revocations, SignedRevocation, short_hash};

/// The most names that inviters can add to the membership. The mesh key itself may certify any number.
const MAX_NAMES: usize = 65_536;

/// The certificate that has a name.
#[derive(Serialize, Deserialize)]
struct Pin {
    lineage: Lineage,
    /// The role in the certificate. A pin of format 1 lacks it until the certificate is seen again.
    #[serde(deserialize_with = "wire::or_default")]
    role: Option<MemberRole>,
    /// This is `None` only in a row of format 1.
    #[serde(deserialize_with = "wire::or_default")]
    release: Option<Release>,
    /// The challenge that the site has been sent, and has not answered.
    #[serde(deserialize_with = "wire::or_default")]
    challenge: Option<Challenge>,
    /// The release that the site's last link-state record named.
    #[serde(deserialize_with = "wire::or_default")]
    version: Option<ReleaseNumber>,
    /// About when the member last connected to this site, if it is a remote client.
    #[serde(deserialize_with = "wire::or_default")]
    last_connected: Option<Time>,
    /// Whether the last signature by the key, in this epoch, was that of release 0.1.0.
    #[serde(skip)]
    last_spoke_as_old: bool,
    #[serde(skip)]
    status: KeyStatus,
    /// The signed certificate, if it is among this site's papers. It is given to sites that ask for the key.
    #[serde(skip)]
    certificate: Option<Bytes>,
}

impl Pin {
    fn save(&self, store: &mut Store) {
        store.put(Table::Membership.key().name(self.lineage.holder.name.ascii()), self);
    }
}

#[derive(Default)]
pub(crate) struct Membership {
    pins: BTreeMap<SiteName, Pin>,
    revocations: Revocations,
    /// How many pins are orphaned. They do not count toward [`MAX_NAMES`].
    orphans: usize,
    /// How many of the other pins come from each top inviter, which is one that the mesh key has certified.
    invited: BTreeMap<SiteName, usize>,
    /// How many challenges have been made in this epoch.
    challenges: u64,
    /// The names whose key or status has changed, until `peers::revocations` acts on them. Each comes with what became
    /// of the name's earlier key, or with `Valid` if the change only made the name usable.
    pub(crate) changed: BTreeMap<SiteName, KeyStatus>,
    /// The names of whose key or release more has become known, until the outbox and the forwarder act on them.
    pub(crate) key_changes: BTreeSet<SiteName>,
    /// The new revocations, until `peers::revocations` sends them to the neighbours.
    pub(crate) unsent: Vec<Bytes>,
}

impl Membership {
    pub(super) fn recover(store: &Store) -> Result<Self> {
        let mut membership = Self { revocations: Revocations::recover(store)?, ..Self::default() };
        for pin in store.all::<Pin>(Table::Membership)? {
            let status = membership.revocations.status(&pin.lineage);

            membership.pins.insert(pin.lineage.holder.name.clone(), Pin { status, ..pin });
        }
        membership.update_pins();
        Ok(membership)
    }

    /// Whether a top inviter, with the inviters below it, may add a name. It may have as many as are still free, so one
    /// inviter cannot use up the names of the others.
    fn has_space_under(&self, top: &Holder) -> bool {
        self.invited.get(&top.name).unwrap_or(&0) + self.pins.len() - self.orphans < MAX_NAMES
    }

    /// Checks that a certified key may use its name, and if so pins the name to that key.
    pub(super) fn admit(&mut self, store: &mut Store, lineage: &Lineage) -> Result<(), Rejection> {
        let Holder { name, id, generation, .. } = &lineage.holder;
        let revoked = || Err(Rejection::Revoked(name.clone()));
        let taken = || Err(Rejection::NameTaken(name.clone()));
        let same_depth = |pin: &Pin| pin.lineage.issuers.len() == lineage.issuers.len();
        match self.pins.get(name) {
            Some(pin) if pin.lineage.holder.id == *id && pin.status == KeyStatus::Valid => return Ok(()),
            Some(pin) if pin.lineage.holder.id == *id => return revoked(),
            // The thief of an inviter's key must not keep a name from others by having used it.
            Some(pin) if pin.status == KeyStatus::Orphaned => {}
            Some(pin) if pin.lineage.below(&lineage.issuers).is_none() => return taken(),
            // The pinned key's own issuer can replace it only with a later generation.
            Some(pin) if same_depth(pin) && pin.lineage.holder.generation == *generation => return taken(),
            Some(pin) if same_depth(pin) && pin.lineage.holder.generation > *generation => return revoked(),
            None if lineage.issuers.first().is_some_and(|top| !self.has_space_under(top)) => return taken(),
            _ => {}
        }
        if self.revocations.status(lineage) != KeyStatus::Valid {
            return revoked();
        }
        let pin = Pin {
            lineage: lineage.clone(),
            role: None,
            version: None,
            last_connected: None,
            release: Some(Release::Unheard),
            challenge: None,
            last_spoke_as_old: false,
            status: KeyStatus::Valid,
            certificate: None,
        };
        pin.save(store);
        self.key_changes.insert(name.clone());
        let old = self.pins.insert(name.clone(), pin);
        let is_counted = old.as_ref().is_some_and(|old| old.status != KeyStatus::Orphaned);
        if !is_counted && let Some(top) = lineage.issuers.first() {
            *self.invited.entry(top.name.clone()).or_default() += 1;
        }
        if let Some(old) = old {
            self.orphans -= usize::from(old.status == KeyStatus::Orphaned);
            // A later key replaces a valid one, even though no revocation says so.
            let change = if old.status == KeyStatus::Valid { KeyStatus::Replaced } else { KeyStatus::Valid };
            self.changed.entry(name.clone()).or_insert(change);
        }
        Ok(())
    }

    /// Applies a signed certificate or revocation. Returns whether it belongs to this mesh.
    pub(super) fn apply(&mut self, store: &mut Store, trust: &dyn Trust, statement: &Bytes) -> bool {
        if self.revocations.contains(statement) {
            return true;
        }
        match trust.read(statement) {
            None => return false,
            Some(Statement::Certificate(lineage, role)) => {
                // An outdated certificate changes nothing, and is no error.
                if self.admit(store, &lineage).is_ok() {
                    self.record_role(store, &lineage.holder.name, role);
                    self.pins
                        .entry(lineage.holder.name)
                        .and_modify(|pin| pin.certificate = Some(statement.clone()));
                }
            }
            Some(Statement::Revocation(revocation, signers)) => {
                let name = revocation.name.clone();
                let signed = SignedRevocation { revocation, signers, statement: statement.clone() };
                if self.revocations.add(store, signed) {
                    self.unsent.push(statement.clone());
                    self.update_pins();
                    // Requests may be waiting for a site whose key this site has never seen.
                    if !self.has_seen(&name) && self.is_gone(&name) {
                        self.changed.insert(name, KeyStatus::Revoked);
                    }
                }
            }
        }
        true
    }

    /// Works out the status of every pin from the revocations, and counts the pins again.
    fn update_pins(&mut self) {
        self.orphans = 0;
        self.invited.clear();
        for (name, pin) in &mut self.pins {
            let status = self.revocations.status(&pin.lineage);
            if status == KeyStatus::Orphaned {
                self.orphans += 1;
            } else if let Some(top) = pin.lineage.issuers.first() {
                *self.invited.entry(top.name.clone()).or_default() += 1;
            }
            if std::mem::replace(&mut pin.status, status) != status {
                self.changed.insert(name.clone(), status);
                self.key_changes.insert(name.clone());
            }
        }
    }

    /// The valid key that has a name, if this site knows of one.
    pub(crate) fn holder(&self, name: &SiteName) -> Option<&Holder> {
        self.pins.get(name).filter(|pin| pin.status == KeyStatus::Valid).map(|pin| &pin.lineage.holder)
    }

    /// The signed certificate of the valid key that has a name, if this site has it.
    pub(crate) fn certificate(&self, name: &SiteName) -> Option<&Bytes> {
        self.pins.get(name).filter(|pin| pin.status == KeyStatus::Valid)?.certificate.as_ref()
    }

    /// Whether this site has ever seen a key for the name.
    pub(crate) fn has_seen(&self, name: &SiteName) -> bool {
        self.pins.contains_key(name)
    }

    /// Whether the key of a name has been revoked, and no other machine is known to take its place.
    pub(crate) fn is_gone(&self, name: &SiteName) -> bool {
        let pinned = self.pins.get(name).map(|pin| pin.status >= KeyStatus::Revoked);
        pinned.unwrap_or_else(|| self.revocations.is_ended_by_mesh_key(name))
    }

    /// Every pinned name, as administrators see it.
    pub(crate) fn enrolments(&self) -> Vec<Enrolment> {
        let enrolment = |Pin { lineage, status, .. }: &Pin| Enrolment {
            lineage: lineage.clone(),
            is_revoked: *status != KeyStatus::Valid,
            last_generation: lineage.holder.generation.max(self.revocations.last_generation(lineage)),
        };
        self.pins.values().map(enrolment).collect()
    }

    /// The signed revocation at this index, in the order of their ids.
    pub(crate) fn revocation(&self, index: usize) -> Option<&Bytes> {
        self.revocations.statements.values().nth(index)
    }

    /// The signed revocations that a neighbour's list of ids leaves out.
    pub(crate) fn missing_from(&self, ids: Vec<RevocationId>) -> impl Iterator<Item = Bytes> {
        let ids = BTreeSet::from_iter(ids);
        let missing = self.revocations.statements.iter().filter(move |(id, _)| !ids.contains(*id));
        missing.map(|(_, statement)| statement.clone())
    }

    /// The ids of the revocations, as many as one frame may list.
    pub(crate) fn revocation_ids(&self) -> Vec<RevocationId> {
        self.revocations.statements.keys().copied().take(LISTED_REVOCATIONS).collect()
    }

    /// A hash of the revocations' ids, by which two sites can tell that they have the same revocations.
    pub(crate) fn checksum(&self) -> [u8; 16] {
        short_hash(self.revocation_ids().as_flattened())
    }
}

/// The frame that starts a comparison of revocations with a neighbour.
pub(crate) fn checksum_frame(membership: &Membership) -> Frame {
    Frame::Membership(RevocationSync::Sum(membership.checksum()))
}
