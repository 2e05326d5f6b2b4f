//! Leases that change hands without a verdict: those of a client that leaves or comes back, and offers.
//!
//! One client may have tens of thousands, so they are dealt with in steps. A queue delivers nothing until they are all
//! back in their places, which keeps its order.

use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Lease, QueueName};

use super::Queues;
use super::holds::{Hold, Holder, SeatId};
use super::log::Queue;
use super::turn::Seat;
use crate::core::context::Context;
use crate::core::io::ClientId;
use crate::core::store::Result;

pub(super) enum Return {
    /// The connection that held this offset is lost. Its client may yet come back and reclaim the lease.
    Lost(u64, ClientId),
    /// This offset was offered to a consumer, which has not claimed it.
    Unseen(u64, SeatId),
    /// A client has come back with this lease.
    Reclaimed(Lease, ClientId),
}

impl Queue {
    fn take_returns(&mut self, cx: &mut Context) -> Result<()> {
        while let Some(next) = self.returns.pop_front() {
            let held_as = |offset, hold| self.holds.get(offset).filter(|held| held.1 == hold);
            match next {
                Return::Lost(offset, client) => {
                    if let Some((spot, _)) = held_as(offset, Hold::Client(client)) {
                        self.set_hold(cx, spot, None);
                        self.offer_again(cx, spot)?;
                    }
                }
                Return::Unseen(offset, seat) => {
                    if let Some((spot, _)) = held_as(offset, Hold::Offered(seat)) {
                        self.settle(cx, spot, Verdict::Release)?;
                    }
                }
                Return::Reclaimed(lease, client) => {
                    if let Some(spot) = self.leased(cx, &lease)?.filter(|it| !self.holds.contains(it.offset))
                    {
                        self.begin_hold(cx, spot, Hold::Client(client), Some(Holder::Connection(client)));
                    }
                }
            }
            if cx.should_pause() {
                break;
            }
        }
        Ok(())
    }
}

impl Queues {
    /// Takes one step through a queue's returns.
    pub(super) fn take_returns(&mut self, cx: &mut Context, name: &QueueName) -> Result<()> {
        self.returning.remove(name);
        if self.with(cx, name, |queue, cx| queue.take_returns(cx).map(|()| !queue.returns.is_empty()))? {
            self.returning.insert(name.clone());
        }
        Ok(())
    }

    /// Gives a client that has come back those of its leases on a queue that are still good.
    pub(crate) fn reclaim(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        client: ClientId,
        leases: Vec<Lease>,
    ) -> Result<()> {
        let Some(queue) = self.queues.get_mut(name) else { return Ok(()) };
        // A queue has only so many leases, and each can be waiting to be both returned and reclaimed.
        let room = (2 * cx.settings.limits.leases).saturating_sub(queue.returns.len());
        let leases = leases.into_iter().filter(|lease| lease.place().queue == *name).take(room);
        queue.returns.extend(leases.map(|lease| Return::Reclaimed(lease, client)));
        self.take_returns(cx, name)
    }

    /// Makes what a connection held ready again.
    pub(crate) fn client_gone(&mut self, cx: &mut Context, name: &QueueName, client: ClientId) -> Result<()> {
        let Some(queue) = self.queues.get_mut(name) else { return Ok(()) };
        queue.returns.retain(|next| !matches!(next, Return::Reclaimed(_, by) if *by == client));
        let held =
            queue.holds.of(Holder::Connection(client)).filter(|(_, hold)| *hold == Hold::Client(client));
        let lost: Vec<_> = held.map(|(spot, _)| spot).collect();
        if let Some(&oldest) = lost.first() {
            queue.blame(cx, oldest)?;
        }
        queue.returns.extend(lost.into_iter().map(|spot| Return::Lost(spot.offset, client)));
        self.take_returns(cx, name)
    }

    /// Takes back the offers at these offsets. No application has seen them, so it is as if they had never been made.
    pub(crate) fn take_back(
        &mut self,
        cx: &mut Context,
        seat: &Seat,
        offsets: impl Iterator<Item = u64>,
    ) -> Result<()> {
        let Some(queue) = self.queues.get_mut(&seat.queue) else { return Ok(()) };
        queue.returns.extend(offsets.map(|offset| Return::Unseen(offset, seat.id)));
        self.take_returns(cx, &seat.queue)
    }

    /// Turns the offers at these offsets into leases of this kind.
    pub(crate) fn claim(&mut self, cx: &mut Context, seat: &Seat, offsets: &[u64], hold: Hold) {
        let Some(queue) = self.queues.get_mut(&seat.queue) else { return };
        if let Hold::Client(client) = hold {
            for span in offsets.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
                queue.holds.claim(span[0]..=span[span.len() - 1], seat.id, client);
            }
            return;
        }
        for &offset in offsets {
            if let Some((spot, _)) = queue.holds.get(offset).filter(|held| held.1 == Hold::Offered(seat.id)) {
                queue.set_hold(cx, spot, Some(hold));
            }
        }
    }
}
