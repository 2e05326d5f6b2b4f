//! What consumers decide about the messages that they hold.

use std::time::Duration;

use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Content, Failure, Lease, Message, QueueName};

use super::run::{Run, State};
use super::{Hold, Queues};
use crate::core::context::Context;
use crate::core::deadlines::Backoff;
use crate::core::io::ClientId;
use crate::core::parcel::Mailbox;
use crate::core::store::Result;

/// The pauses before the third and later attempts. The second comes at once.
const RETRYING: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(60) };

/// A message that has left its queue and needs more done: a request, or one that failed.
pub(crate) struct Ended {
    pub(crate) queue: QueueName,
    pub(crate) message: Message,
    pub(crate) result: std::result::Result<Content, Failure>,
}

/// The run that the last lease pointed to. Leases come in runs too, so each row is read and written once.
type Cached = Option<(QueueName, Run)>;

impl Queues {
    /// Carries out verdicts. Returns the indexes of those whose lease is no longer good, and what has ended.
    pub(crate) fn settle(
        &mut self,
        cx: &mut Context,
        verdicts: Vec<(Lease, Verdict)>,
    ) -> Result<(Vec<u32>, Vec<Ended>)> {
        self.expire(cx)?;
        let (mut lapsed, mut ended, mut cached) = (Vec::new(), Vec::new(), None);
        for (index, (lease, verdict)) in (0..).zip(verdicts) {
            match self.find(cx, &mut cached, &lease)? {
                Some(run) => ended.extend(self.carry_out(cx, run, &lease, verdict)?),
                None => lapsed.push(index),
            }
        }
        self.put_back(cx, cached)?;
        Ok((lapsed, ended))
    }

    /// Gives a client that has come back those of its leases that are still good.
    pub(crate) fn reclaim(&mut self, cx: &mut Context, client: ClientId, leases: &[Lease]) -> Result<()> {
        let mut cached = None;
        for lease in leases {
            let place = lease.place();
            let is_good = self.find(cx, &mut cached, lease)?.is_some();
            if is_good && self.level(place).is_some_and(|level| !level.holds.contains_key(&place.offset)) {
                self.set_hold(cx, place, Some(Hold::Client(client)));
            }
        }
        self.put_back(cx, cached)
    }

    /// The run of a lease that is the last one given for its message, and has not ended.
    fn find<'a>(
        &mut self,
        cx: &mut Context,
        cached: &'a mut Cached,
        lease: &Lease,
    ) -> Result<Option<&'a mut Run>> {
        let place = lease.place();
        if !cached.as_ref().is_some_and(|(queue, run)| run.holds(place) && *queue == place.queue) {
            self.put_back(cx, cached.take())?;
            let run = Run::at_or_above(&cx.store, &place.queue, place.priority, place.offset)?;
            *cached = run.filter(|run| run.holds(place)).map(|run| (place.queue.clone(), run));
        }
        let Some((_, run)) = cached else { return Ok(None) };
        let progress = *run.progress(place.offset);
        let good = run.entered == lease.entered()
            && progress.state == State::Leased
            && progress.attempts == lease.attempt();
        Ok(good.then_some(run))
    }

    fn put_back(&mut self, cx: &mut Context, cached: Cached) -> Result<()> {
        let Some((name, run)) = cached else { return Ok(()) };
        let queue = self.queues.get_mut(&name).expect("a queue outlives its runs");
        if run.is_done() {
            queue.totals.cost -= run.cost;
            cx.room.refund(&cx.local(Mailbox::Queue(name.clone())), run.cost);
            cx.bodies.release(&mut cx.store, run.body)?;
            cx.store.delete(run.key(&name));
        } else {
            cx.store.put(run.key(&name), &run);
        }
        queue.save(&mut cx.store);
        self.stirred.insert(name);
        Ok(())
    }

    fn carry_out(
        &mut self,
        cx: &mut Context,
        run: &mut Run,
        lease: &Lease,
        verdict: Verdict,
    ) -> Result<Option<Ended>> {
        let place = lease.place();
        let progress = run.progress(place.offset);
        let hold = match verdict {
            Verdict::Ack => return self.finish(cx, run, lease, Ok(Content::default())),
            Verdict::Reply(content) => return self.finish(cx, run, lease, Ok(content)),
            Verdict::Reject(reason) => return self.finish(cx, run, lease, Err(Failure::Rejected(reason))),
            Verdict::Extend(time) => Some(cx.now + time),
            Verdict::Nack => {
                progress.state = State::Ready;
                progress.attempts.checked_sub(2).map(|repeats| cx.now + RETRYING.after(repeats))
            }
            Verdict::Release => {
                progress.state = State::Ready;
                progress.attempts -= 1;
                None
            }
        };
        self.set_hold(cx, place, hold.map(Hold::Until));
        Ok(None)
    }

    fn finish(
        &mut self,
        cx: &mut Context,
        run: &mut Run,
        lease: &Lease,
        result: std::result::Result<Content, Failure>,
    ) -> Result<Option<Ended>> {
        let place = lease.place();
        run.progress(place.offset).state = State::Done;
        self.drop_hold(cx, place);
        let (size, is_request) =
            run.read(cx, place.offset, |letter| (letter.content.size(), letter.reply_to.is_some()))?;
        let totals = &mut self.queues.get_mut(&place.queue).expect("a queue outlives its runs").totals;
        totals.messages -= 1;
        totals.bytes -= size as u64;
        cx.room.freed = true;
        if !is_request && result.is_ok() {
            return Ok(None);
        }
        Ok(Some(Ended { queue: place.queue.clone(), message: run.message(cx, place.offset)?, result }))
    }
}
