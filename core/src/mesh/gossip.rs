//! What neighbours tell each other about the mesh: the router's digests and records, and between a leaf and its relay
//! the exchange of interests.
//!
//! The links take the frames from here, in an order on which the exchange relies: an answer follows the records that it
//! covers, and a leaf's interests follow its digest, so that the relay does not send what the leaf has.

use std::collections::BTreeSet;

use waypost_routing::{Digest, Feed, Gossip, SiteName, Time};

use super::{Mesh, Release};
use crate::model::{Frame, InterestSync, Violation};

impl Mesh {
    /// The neighbours for which there may be new [`gossip`](Self::gossip) since the last call.
    pub(crate) fn take_listeners(&mut self) -> BTreeSet<SiteName> {
        let mut listeners = self.router.take_listeners();
        listeners.extend(self.unanswered.keys().chain(self.interests.listeners()).cloned());
        listeners
    }

    /// The next frame for a neighbour. Call this only when the link can send, so that records are as new as possible.
    pub(crate) fn gossip(&mut self, now: Time, site: &SiteName) -> Option<Frame> {
        if let Some(step) = self.interests.next_before_digest(site) {
            return Some(Frame::Interests(step));
        }
        match self.router.gossip(now, site) {
            Some(Gossip::Digest(digest)) => Some(Frame::Digest(digest)),
            Some(Gossip::SignedRecord(record)) => {
                Some(Frame::Record { signed: record.bytes.clone(), age: now.since(record.born) })
            }
            None => {
                // A leaf's own record of its links brings its key, and shows whether it has been upgraded.
                let is_known = |site: &SiteName| {
                    self.router.knows(site) && self.membership.release(site) == Some(Release::Current)
                };
                let ask = self.interests.next_ask(site, is_known);
                ask.or_else(|| self.unanswered.remove(site).map(InterestSync::Answer)).map(Frame::Interests)
            }
        }
    }

    /// Handles the digest of a neighbour, which is a leaf if `is_leaf`.
    pub(crate) fn receive_digest(&mut self, now: Time, from: &SiteName, is_leaf: bool, digest: &Digest) {
        self.router.receive_digest(now, from, digest);
        if self.is_leaf() && !is_leaf {
            self.interests.receive_digest(from, digest.is_selective());
        }
    }

    /// Handles a step of the exchange of interests with a neighbour, which is a leaf if `is_leaf`.
    pub(crate) fn receive_interests(
        &mut self,
        from: &SiteName,
        is_leaf: bool,
        step: InterestSync,
    ) -> Result<(), Violation> {
        let (is_from_relay, is_from_leaf) = (self.is_leaf() && !is_leaf, !self.is_leaf() && is_leaf);
        match step {
            InterestSync::Answer(serial) if is_from_relay => self.interests.receive_answer(from, serial),
            InterestSync::Ask { serial, feeds } if is_from_leaf => {
                for (feed, needs_links) in feeds {
                    if let (Feed::Site(site), true) = (&feed, needs_links) {
                        self.router.send_links(from, site);
                    }
                    self.router.follow(from, feed);
                }
                let highest = self.unanswered.entry(from.clone()).or_default();
                *highest = serial.max(*highest);
            }
            InterestSync::Forget if is_from_leaf => self.router.unfollow_all(from),
            _ => return Err(Violation::WrongRole),
        }
        Ok(())
    }

    /// Repeats the gossip with a neighbour, because some of it may have been lost with another link.
    pub(crate) fn compare_with(&mut self, site: &SiteName) {
        self.router.compare_with(site);
        self.interests.repeat_to(site);
    }

    /// Ends the exchange of interests with a neighbour, because its last connection has ended or been replaced.
    pub(crate) fn reset_gossip(&mut self, now: Time, site: &SiteName) {
        self.interests.reset(now, site);
        self.unanswered.remove(site);
    }
}
