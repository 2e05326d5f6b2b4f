//! Which key has each name, and which keys have been revoked.
//!
//! A signature shows only that its key was once vouched for. The roll keeps the certificate that it first saw for each
//! name, and lets only that certificate's issuer, or one above it, give the name to another key. So a site that may
//! invite can speak for those that it enrolled, and for nobody else.

mod revocations;
mod spreading;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bytes::Bytes;
use waypost_mcl::access::{Enrolment, Holder, Lineage};
use waypost_mcl::trust::{Statement, Trust};
use waypost_routing::{SiteName, Time};

use super::frame;
use super::salvage::Salvage;
use super::store::{Result, Store, Table};
pub(crate) use revocations::Fate;
use revocations::Revocations;
pub(crate) use spreading::{Word, advance, greet, hear};

/// The most names on a roll. Beyond them, a new name counts only if the mesh key itself has signed for it. Each site that
/// it lets invite, with those below that, may give as many as are still free.
const NAMES: usize = 65_536;

/// Why a key that was once vouched for does not count.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unwelcome {
    /// It has been revoked or replaced, or a key that vouched for it has.
    #[error("the key of \"{0}\" has been revoked; a machine that is to have the name needs a new invitation")]
    Revoked(SiteName),
    /// Its issuer has no say over the name.
    #[error(
        "another key has the name \"{0}\"; invite this one under a new name, or with --replace where the other was invited"
    )]
    Taken(SiteName),
}

struct Pin {
    lineage: Lineage,
    fate: Fate,
}

#[derive(Default)]
pub(crate) struct Roll {
    pins: BTreeMap<SiteName, Pin>,
    revocations: Revocations,
    /// How many of the pins are orphaned. They leave room for others.
    orphans: usize,
    /// How many of the others are from under each site that the mesh key lets invite.
    invited: BTreeMap<SiteName, usize>,
    /// The names whose keys have changed or lost their standing, and have yet to be acted on. With each, the worst that
    /// has become of a key of its.
    changed: BTreeMap<SiteName, Fate>,
    /// The revocations that have yet to be passed on.
    news: Vec<Bytes>,
}

impl Roll {
    pub(crate) fn recover(store: &Store) -> Result<Self> {
        let revocations = Revocations::recover(store)?;
        let pin = |lineage: Lineage| {
            (lineage.holder.name.clone(), Pin { fate: revocations.fate(&lineage), lineage })
        };
        let pins: BTreeMap<_, _> = store.all(Table::Roll)?.into_iter().map(pin).collect();
        let mut roll = Self { pins, revocations, ..Self::default() };
        roll.review();
        Ok(roll)
    }

    fn has_room_under(&self, top: &Holder) -> bool {
        self.invited.get(&top.name).unwrap_or(&0) + self.pins.len() - self.orphans < NAMES
    }

    /// Whether a key counts. If so, it has the name from now on.
    pub(crate) fn admit(
        &mut self,
        store: &mut Store,
        lineage: &Lineage,
    ) -> std::result::Result<(), Unwelcome> {
        let Holder { name, id, generation, .. } = &lineage.holder;
        let revoked = || Unwelcome::Revoked(name.clone());
        match self.pins.get(name) {
            Some(pin) if pin.lineage.holder.id == *id => {
                return (pin.fate == Fate::Good).then_some(()).ok_or_else(revoked);
            }
            // A thief must not keep a name from others by having used it.
            Some(Pin { lineage: held, fate }) if *fate != Fate::Orphaned => {
                let is_peer = held.issuers.len() == lineage.issuers.len();
                if held.below(&lineage.issuers).is_none()
                    || (is_peer && held.holder.generation == *generation)
                {
                    return Err(Unwelcome::Taken(name.clone()));
                }
                if is_peer && held.holder.generation > *generation {
                    return Err(revoked());
                }
            }
            None if lineage.issuers.first().is_some_and(|top| !self.has_room_under(top)) => {
                return Err(Unwelcome::Taken(name.clone()));
            }
            _ => {}
        }
        if self.revocations.fate(lineage) != Fate::Good {
            return Err(revoked());
        }
        store.put(Table::Roll.key().name(name.as_str()), lineage);
        let old = self.pins.insert(name.clone(), Pin { lineage: lineage.clone(), fate: Fate::Good });
        if let Some(top) = lineage.issuers.first()
            && old.as_ref().is_none_or(|old| old.fate == Fate::Orphaned)
        {
            *self.invited.entry(top.name.clone()).or_default() += 1;
        }
        if let Some(old) = old {
            self.orphans -= usize::from(old.fate == Fate::Orphaned);
            // A later key ends a good one, though no revocation has said so.
            let fate = if old.fate == Fate::Good { Fate::Replaced } else { Fate::Good };
            self.changed.entry(name.clone()).or_insert(fate);
        }
        Ok(())
    }

    /// Takes note of a certificate or a revocation. Returns whether it is one of this mesh.
    pub(crate) fn enter(&mut self, store: &mut Store, trust: &dyn Trust, paper: &Bytes) -> bool {
        if self.revocations.holds(paper) {
            return true;
        }
        match trust.read(paper) {
            None => return false,
            // One that is outdated is no news.
            Some(Statement::Certificate(lineage)) => drop(self.admit(store, &lineage)),
            Some(Statement::Revocation(revocation, signers)) => {
                let name = revocation.name.clone();
                if self.revocations.add(store, paper, revocation, signers) {
                    self.news.push(paper.clone());
                    self.review();
                    // Requests may be waiting for a site whose key this one has never seen.
                    if !self.pins.contains_key(&name) && self.is_gone(&name) {
                        self.changed.insert(name, Fate::Gone);
                    }
                }
            }
        }
        true
    }

    fn review(&mut self) {
        self.orphans = 0;
        self.invited.clear();
        for (name, pin) in &mut self.pins {
            let fate = self.revocations.fate(&pin.lineage);
            match pin.lineage.issuers.first() {
                _ if fate == Fate::Orphaned => self.orphans += 1,
                Some(top) => *self.invited.entry(top.name.clone()).or_default() += 1,
                None => {}
            }
            if std::mem::replace(&mut pin.fate, fate) != fate {
                self.changed.insert(name.clone(), fate);
            }
        }
    }

    /// The key that a name has now.
    pub(crate) fn holder(&self, name: &SiteName) -> Option<&Holder> {
        self.pins.get(name).filter(|pin| pin.fate == Fate::Good).map(|pin| &pin.lineage.holder)
    }

    /// Whether the key of a name has been revoked, and no other machine is known to take its place.
    pub(crate) fn is_gone(&self, name: &SiteName) -> bool {
        self.pins.get(name).map_or_else(|| self.revocations.have_ended(name), |pin| pin.fate >= Fate::Gone)
    }

    pub(crate) fn revocation(&self, index: usize) -> Option<&Bytes> {
        self.revocations.papers().nth(index).map(|(_, paper)| paper)
    }

    pub(crate) fn enrolments(&self) -> Vec<Enrolment> {
        let enrolment = |Pin { lineage, fate }: &Pin| Enrolment {
            lineage: lineage.clone(),
            is_revoked: *fate != Fate::Good,
            last_generation: lineage.holder.generation.max(self.revocations.last_generation(lineage)),
        };
        self.pins.values().map(enrolment).collect()
    }
}

/// A name whose row is lost is held again by the key that signed its record, so that no inviter can claim it.
pub(crate) fn salvage(salvage: &mut Salvage<'_>) -> Result<()> {
    salvage.cx.roll = Roll::recover(&salvage.cx.store)?;
    for (_, (sealed, _)) in salvage.old.rows::<(Bytes, Time)>(Table::Records.key()) {
        let _ = frame::open_record(&mut salvage.cx, sealed, Time::ZERO);
        salvage.pace()?;
    }
    Ok(())
}
