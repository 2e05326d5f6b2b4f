//! Which sites can decrypt. Release 0.1.0 cannot, so it is sent plain bodies, and every other site encrypted ones.
//!
//! Everything that a later release signs says that it can decrypt, and once a key has said so, that is final. An old site
//! is recognised by a signature without that statement, but a relay could replay one from before the site was upgraded.
//! So the site must confirm that it is old, on a link or by answering a [`Challenge`]. A confirmation lapses, since a relay
//! could also withhold the news of an upgrade.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_routing::{Epoch, SiteName, Time};

use super::{KeyStatus, Membership, Pin};
use crate::store::Store;

/// How long a site's confirmation that it is old lasts. From half this time on, it is asked to confirm again.
const CONFIRMED_FOR: Duration = Duration::from_hours(7 * 24);

/// What is known about the release that the holder of a key runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Release {
    /// Only the key's certificate has been seen.
    Unheard,
    /// The key has signed something as release 0.1.0, which may have been long ago.
    PerhapsOld,
    /// The site confirmed at this time that it runs release 0.1.0.
    Old(Time),
    /// The key has signed something as a release that can decrypt.
    Current,
}

/// The epoch and the number of a probe. The pair is never used twice, so a receipt that echoes it was made afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Challenge {
    pub(crate) epoch: Epoch,
    pub(crate) number: u64,
}

impl Pin {
    pub(super) fn release(&self) -> Release {
        self.release.unwrap_or(Release::Unheard)
    }

    fn needs_confirming(&self, now: Time) -> bool {
        let is_ageing =
            matches!(self.release(), Release::Old(since) if now.since(since) >= CONFIRMED_FOR / 2);
        self.status == KeyStatus::Valid && (is_ageing || self.release() == Release::PerhapsOld)
    }
}

impl Membership {
    /// What is known about the site that has a name, if this site knows a valid key for it.
    pub(crate) fn release(&self, name: &SiteName) -> Option<Release> {
        self.pins.get(name).filter(|pin| pin.status == KeyStatus::Valid).map(Pin::release)
    }

    fn set_release(&mut self, store: &mut Store, name: &SiteName, release: Release) {
        if let Some(pin) = self.pins.get_mut(name) {
            (pin.release, pin.challenge) = (Some(release), None);
            pin.save(store);
            self.key_changes.insert(name.clone());
        }
    }

    /// Records whether something that the key of a name has signed says that the site can decrypt.
    pub(crate) fn record_release(&mut self, store: &mut Store, name: &SiteName, can_decrypt: bool) {
        self.pins.get_mut(name).into_iter().for_each(|pin| pin.last_spoke_as_old = !can_decrypt);
        match (self.release(name), can_decrypt) {
            (Some(Release::Unheard), false) => self.set_release(store, name, Release::PerhapsOld),
            (Some(Release::Current), _) | (_, false) => {}
            (_, true) => self.set_release(store, name, Release::Current),
        }
    }

    /// Records that a site runs release 0.1.0 at this moment, unless its key has ever said otherwise.
    pub(crate) fn confirm_old(&mut self, store: &mut Store, name: &SiteName, now: Time) {
        if self.release(name).is_some_and(|release| release != Release::Current) {
            self.set_release(store, name, Release::Old(now));
        }
    }

    /// The challenge to send to a site, if it has to confirm that it is old. An open one is repeated until it is answered,
    /// since the answer may take longer than an epoch.
    pub(crate) fn challenge(
        &mut self,
        store: &mut Store,
        name: &SiteName,
        epoch: Epoch,
        now: Time,
    ) -> Option<Challenge> {
        let pin = self.pins.get_mut(name).filter(|pin| pin.needs_confirming(now))?;
        if pin.challenge.is_none() {
            self.challenges += 1;
            pin.challenge = Some(Challenge { epoch, number: self.challenges });
            pin.save(store);
        }
        pin.challenge
    }

    /// Whether a site has been sent this challenge, and has not answered it before.
    pub(crate) fn is_open(&self, name: &SiteName, challenge: Challenge) -> bool {
        self.pins.get(name).is_some_and(|pin| pin.challenge == Some(challenge))
    }

    /// Ends the confirmations that are too old, or all of them if the store has been rolled back. Has a challenge sent to
    /// each site that owes one.
    pub(crate) fn review_releases(&mut self, store: &mut Store, now: Time, is_rolled_back: bool) {
        for (name, pin) in &mut self.pins {
            if matches!(pin.release(), Release::Old(since) if is_rolled_back || now.since(since) >= CONFIRMED_FOR)
            {
                pin.release = Some(Release::PerhapsOld);
                pin.save(store);
            }
            if pin.needs_confirming(now) {
                self.key_changes.insert(name.clone());
            }
        }
    }

    /// The sites that run release 0.1.0, or seem to.
    pub(crate) fn old_sites(&self) -> impl Iterator<Item = &SiteName> {
        self.pins
            .keys()
            .filter(|name| matches!(self.release(name), Some(Release::PerhapsOld | Release::Old(_))))
    }

    /// Whether a site that could once decrypt seems to run release 0.1.0 again, with the same key.
    pub(crate) fn has_gone_back(&self, name: &SiteName) -> bool {
        self.pins.get(name).is_some_and(|pin| pin.release() == Release::Current && pin.last_spoke_as_old)
    }

    /// Fills in the releases that a store of format 1 lacks. `records` gives the site and generation of each stored
    /// record, and whether it says that the site can decrypt. This site has been sending plain bodies until now, so an
    /// old record counts as a confirmation.
    pub(crate) fn migrate_releases(
        &mut self,
        store: &mut Store,
        now: Time,
        records: impl Iterator<Item = (SiteName, u64, bool)>,
    ) {
        let lacking = self.pins.iter().filter(|(_, pin)| pin.release.is_none());
        let lacking =
            Vec::from_iter(lacking.map(|(name, pin)| (name.clone(), pin.lineage.holder.generation)));
        if lacking.is_empty() {
            return;
        }
        lacking.iter().for_each(|(name, _)| self.set_release(store, name, Release::Unheard));
        for (name, generation, can_decrypt) in records {
            match lacking.binary_search(&(name.clone(), generation)) {
                Ok(_) if can_decrypt => self.record_release(store, &name, true),
                Ok(_) => self.confirm_old(store, &name, now),
                Err(_) => {}
            }
        }
    }
}
