//! Which sites can decrypt. Release 0.1.0 cannot, so it is sent plain bodies, and every other site encrypted ones.
//!
//! Everything that a later release signs says that it can decrypt. So an old site is recognised by a signature without
//! that statement, but a relay could replay one from before the site was upgraded. Such a signature therefore counts only
//! if it is known to be fresh. What is known about a key only ever advances, in the order of [`Release`].

use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use super::{KeyStatus, Membership, Pin};
use crate::store::Store;

/// What is known about the release that the holder of a key runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Release {
    /// Only the key's certificate has been seen.
    Unheard,
    /// The key has signed something as release 0.1.0, which may have been long ago. The site is asked to confirm it.
    PerhapsOld,
    /// The site has shown that it runs release 0.1.0: on a link, on a stick, or in a receipt for a current lane.
    Old,
    /// The key has signed something as a release that can decrypt.
    Current,
}

impl Release {
    /// What a signed statement shows, if it may have been replayed.
    pub(crate) fn signed(can_decrypt: bool) -> Self {
        if can_decrypt { Self::Current } else { Self::PerhapsOld }
    }

    /// What a signed statement shows, if no relay can have replayed it.
    pub(crate) fn fresh(can_decrypt: bool) -> Self {
        if can_decrypt { Self::Current } else { Self::Old }
    }
}

impl Membership {
    /// What is known about the site that has a name, if this site knows a valid key for it.
    pub(crate) fn release(&self, name: &SiteName) -> Option<Release> {
        self.pins.get(name).filter(|pin| pin.status == KeyStatus::Valid).map(Pin::release)
    }

    /// Records what the key that has a name has shown, unless more is known already.
    pub(crate) fn record_release(&mut self, store: &mut Store, name: &SiteName, shown: Release) {
        if let Some(pin) = self.pins.get_mut(name).filter(|pin| pin.release < Some(shown)) {
            pin.release = Some(shown);
            pin.save(store);
            self.key_changes.insert(name.clone());
        }
    }

    /// The sites that run release 0.1.0, or seem to.
    pub(crate) fn old_sites(&self) -> impl Iterator<Item = &SiteName> {
        self.pins.keys().filter(|name| matches!(self.release(name), Some(Release::PerhapsOld | Release::Old)))
    }

    /// Fills in the releases that a store of format 1 lacks. `records` gives the site and generation of each stored
    /// record, and whether it says that the site can decrypt. This site has been sending plain bodies until now, so a
    /// replayed record could gain nothing.
    pub(crate) fn migrate_releases(
        &mut self,
        store: &mut Store,
        records: impl Iterator<Item = (SiteName, u64, bool)>,
    ) {
        let lacking = self.pins.iter().filter(|(_, pin)| pin.release.is_none());
        let lacking =
            Vec::from_iter(lacking.map(|(name, pin)| (name.clone(), pin.lineage.holder.generation)));
        if lacking.is_empty() {
            return;
        }
        lacking.iter().for_each(|(name, _)| self.record_release(store, name, Release::Unheard));
        for (name, generation, can_decrypt) in records {
            if lacking.binary_search(&(name.clone(), generation)).is_ok() {
                self.record_release(store, &name, Release::fresh(can_decrypt));
            }
        }
    }
}

impl Pin {
    pub(super) fn release(&self) -> Release {
        self.release.unwrap_or(Release::Unheard)
    }
}
