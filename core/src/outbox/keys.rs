//! What the outbox does when more becomes known about a site's key, and how it has a site confirm that it is old.

use waypost_mcl::Priority;
use waypost_routing::SiteName;

use super::{Egress, Outbox, probing};
use crate::forward::Forwarder;
use crate::mesh::{Challenge, Mesh};
use crate::model::{Kind, LaneId, LaneKey, Mailbox, ParcelHeader, Probe, Receipt, Result, Subject};
use crate::txn::Txn;

/// The index of the lane in which a challenge travels. No lane of messages has it.
const CHALLENGE_LANE: u64 = 0;

impl Outbox {
    /// Probes the lanes to each site whose key has changed, since it may be unable to read what has been sent. A site that
    /// seems to be old is challenged now, so that a later message need not wait for the answer.
    pub(crate) fn follow_keys(&mut self, out: &mut Egress<'_>) -> Result<()> {
        while !out.tx.should_pause()
            && let Some(site) = self.key_changes.pop_first()
        {
            for &id in self.by_site.get(&site).filter(|id| !self.lanes[id].is_settled()) {
                self.probes.bring_forward(id, out.tx.now + probing::AFTER_REROUTE);
            }
            out.challenge(&site)?;
        }
        Ok(())
    }

    /// Whether an unconfirmed message cannot leave until more is known about its destination's key.
    pub(crate) fn awaits_key(
        &self,
        tx: &Txn,
        mesh: &Mesh,
        forwarder: &Forwarder,
        about: &Subject,
    ) -> Result<bool> {
        let lane = &self.lanes[&about.lane];
        let kept = lane.kept(&tx.store, about.number)?;
        Ok(!mesh.can_seal(&lane.draft(&kept)?) && lane.not_forwarded(tx, forwarder, &kept)? > 0)
    }
}

impl Egress<'_> {
    /// Sends a site a challenge, if it has to confirm that it is old. To release 0.1.0, that is an ordinary probe.
    pub(super) fn challenge(&mut self, site: &SiteName) -> Result<()> {
        let Self { tx, mesh, .. } = self;
        if mesh.is_barred(site) {
            return Ok(());
        }
        let Some(Challenge { epoch, number }) =
            mesh.membership.challenge(&mut tx.store, site, tx.epoch, tx.now)
        else {
            return Ok(());
        };
        let key = LaneKey::new(site.clone(), Mailbox::Replies, Priority::default());
        let probe = Kind::Probe(Probe { number, ..Probe::default() });
        let header = key.header(&tx.site, LaneId { epoch, index: CHALLENGE_LANE }, probe);
        self.send_control(&header, key.hop_header())
    }

    /// Records a site's confirmation that it is old, if a receipt is its answer to a challenge.
    pub(super) fn check_answer(&mut self, header: &ParcelHeader, receipt: &Receipt) {
        let (Self { tx, mesh, .. }, LaneId { epoch, index }) = (self, header.lane);
        let echoed = receipt
            .echo
            .filter(|_| index == CHALLENGE_LANE)
            .map(|echo| Challenge { epoch, number: echo.number });
        if echoed.is_some_and(|challenge| mesh.membership.is_open(&header.from, challenge)) {
            mesh.membership.confirm_old(&mut tx.store, &header.from, tx.now);
        }
    }
}
