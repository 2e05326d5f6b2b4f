//! What neighbours tell each other about the mesh: the router's digests and records, and between a leaf and its relay
//! the exchange of interests.
//!
//! The links take the frames from here, in an order on which the exchange relies: an answer follows the records that it
//! covers, and a leaf's interests follow its digest, so that the relay does not send what the leaf has.

use std::collections::BTreeSet;

use waypost_routing::{AdvertisementChange, Digest, Gossip, SiteName, Time};

use super::{Advertisement, Mesh};
use crate::model::{Frame, InterestSync, Violation};
use crate::txn::Txn;

impl Mesh {
    /// The neighbours for which there may be new [`gossip`](Self::gossip) since the last call.
    pub(crate) fn take_listeners(&mut self) -> BTreeSet<SiteName> {
        let mut listeners = self.router.take_listeners();
        listeners.extend(std::mem::take(&mut self.askers.listeners));
        listeners.extend(self.interests.listeners().cloned());
        listeners
    }

    /// The next frame for a neighbour. Call this only when the link can send, so that records are as new as possible.
    pub(crate) fn gossip(&mut self, now: Time, site: &SiteName) -> Option<Frame> {
        if let Some(step) = self.interests.next_before_digest(site).or_else(|| self.askers.next_summary(site))
        {
            return Some(Frame::Interests(step));
        }
        match self.router.gossip(now, site) {
            Some(Gossip::Digest(digest)) => Some(Frame::Digest(digest)),
            Some(Gossip::SignedRecord(record)) => {
                Some(Frame::Record { signed: record.bytes.clone(), age: now.since(record.born) })
            }
            None => {
                self.interests.next_ask(site).or_else(|| self.askers.next_answer(site)).map(Frame::Interests)
            }
        }
    }

    /// Handles the digest of a neighbour, which is a leaf if `is_leaf`.
    pub(crate) fn receive_digest(&mut self, now: Time, from: &SiteName, is_leaf: bool, digest: &Digest) {
        self.router.receive_digest(now, from, digest);
        match (self.is_leaf(), is_leaf, digest.is_selective()) {
            (false, true, true) => self.askers.open(&mut self.router, &self.directory, from),
            (true, false, false) => self.interests.relay_pushes_all(from),
            _ => {}
        }
    }

    /// Handles a step of the exchange of interests with a neighbour, which is a leaf if `is_leaf`.
    pub(crate) fn receive_interests(
        &mut self,
        tx: &mut Txn,
        from: &SiteName,
        is_leaf: bool,
        step: InterestSync,
    ) -> Result<(), Violation> {
        let (is_from_relay, is_from_leaf) = (self.is_leaf() && !is_leaf, !self.is_leaf() && is_leaf);
        match step {
            InterestSync::Summary(summary) if is_from_relay => {
                self.interests.receive_summary(&mut tx.store, from, summary)
            }
            InterestSync::Answer(serial) if is_from_relay => self.interests.receive_answer(from, serial),
            InterestSync::Ask { serial, interests } if is_from_leaf => {
                self.askers.receive_ask(&mut self.router, &self.directory, from, serial, interests)
            }
            InterestSync::Forget if is_from_leaf => {
                self.askers.close(from);
                self.router.unfollow_all(from);
            }
            _ => return Err(Violation::WrongRole),
        }
        Ok(())
    }

    /// Applies a change to another site's advertisements, and passes it on to the leaves that it concerns. Returns the
    /// advertisement if it is new.
    pub(crate) fn apply_change(&mut self, change: AdvertisementChange) -> Option<(SiteName, Advertisement)> {
        let (site, advertisement) = self.directory.apply_change(change)?;
        if self.router.is_leaf(&site) {
            self.askers.advertised(&mut self.router, &self.directory, &site, &advertisement);
        }
        Some((site, advertisement))
    }

    /// Repeats the gossip with a neighbour, because some of it may have been lost with another link.
    pub(crate) fn compare_with(&mut self, site: &SiteName) {
        self.router.compare_with(site);
        self.interests.repeat_to(site);
        self.askers.repeat_to(site);
    }

    /// Ends the exchange of interests with a neighbour whose last connection has ended.
    pub(crate) fn disconnected(&mut self, site: &SiteName) {
        self.interests.disconnected(site);
        self.askers.close(site);
    }
}
