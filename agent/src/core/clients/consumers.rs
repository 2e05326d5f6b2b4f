//! Consumers, and how they share a queue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use waypost_mcl::limits::{BATCH, LEASES};
use waypost_mcl::protocol::Answer;
use waypost_mcl::{Lease, Message, QueueName, Refusal};
use waypost_routing::Time;

use super::Asker;
use super::offers::Offers;
use crate::core::context::Context;
use crate::core::deadlines::Deadlines;
use crate::core::io::{AuditKind, ClientId, Output};
use crate::core::queue::{Hold, Holder, Queues, Seat, Turn};
use crate::core::store::Result;

/// The bytes at which one delivery is closed.
const DELIVERY_BYTES: i64 = 256 << 10;

/// For this long after a consumer has asked for messages, it is known to be running.
const JUST_ASKED: Duration = Duration::from_millis(20);

/// How long the answer to a pause may wait for the end of a trial. The client then asks again.
const PAUSE_WAITS: Duration = Duration::from_millis(250);

pub(super) struct Consumer {
    pub(super) seat: Seat,
    /// What the audit log calls its client.
    who: String,
    pub(super) lease: Option<Duration>,
    credit: usize,
    byte_credit: i64,
    /// With `None`, its client takes no offers.
    pub(super) offers: Option<Offers>,
}

impl Consumer {
    fn is_hungry(&self) -> bool {
        self.credit > 0 && self.byte_credit > 0
    }

    /// The kind of lease that it would get now.
    pub(super) fn hold(&self, cx: &Context, asker: Asker) -> Hold {
        self.lease.map_or(Hold::Client(asker.client), |time| Hold::Until(cx.now + time))
    }

    pub(super) fn holder(&self, asker: Asker) -> Holder {
        if self.lease.is_some() { Holder::Consumer(self.seat.id) } else { Holder::Connection(asker.client) }
    }

    /// Whether its next messages are to be offers. A claim would only cost time if the consumer has just asked for them,
    /// and either wants a single message or takes leases that end by themselves.
    fn is_to_be_offered(&self, cx: &Context) -> bool {
        self.offers.as_ref().is_some_and(|offers| {
            let is_waiting =
                offers.unclaimed.is_empty() && cx.running_time().since(offers.asked_at) < JUST_ASKED;
            !(is_waiting && (self.credit == 1 || self.lease.is_some()))
        })
    }

    /// Takes back its offers, and its seat. What it has claimed stays leased.
    fn leave(&mut self, cx: &mut Context, queues: &mut Queues) -> Result<()> {
        queues.leave(cx, &self.seat);
        let Some(offers) = self.offers.as_mut().filter(|offers| !offers.unclaimed.is_empty()) else {
            return Ok(());
        };
        queues.take_back(cx, &self.seat, offers.unclaimed.drain(..))
    }

    /// Gives it one turn, of at most its `share` of the ready messages. Returns the answer for its client, if it got any.
    fn take_turn(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        asker: Asker,
        share: usize,
    ) -> Result<Option<Answer>> {
        // How much there is for one that filters or peeks, nobody knows.
        let messages = if self.seat.is_plain() { self.credit.min(share) } else { self.credit };
        let is_offer = self.is_to_be_offered(cx);
        let hold = if is_offer { Hold::Offered(self.seat.id) } else { self.hold(cx, asker) };
        let bytes = self.byte_credit.min(DELIVERY_BYTES) as usize;
        let turn = Turn::new(cx, messages.min(BATCH), bytes, hold, self.holder(asker));
        let leased = queues.serve(cx, &self.seat, turn)?;
        if leased.is_empty() {
            return Ok(None);
        }
        self.audit(cx, queues, &leased);
        self.credit -= leased.len();
        self.byte_credit -= leased.iter().map(|(_, message)| message.content.size() as i64).sum::<i64>();
        Ok(Some(match self.offers.as_mut().filter(|_| is_offer) {
            Some(offers) => {
                offers.unclaimed.extend(leased.iter().map(|(lease, _)| lease.place().offset));
                Answer::Offered(leased)
            }
            None => Answer::Delivered(leased),
        }))
    }

    fn audit(&self, cx: &mut Context, queues: &Queues, leased: &[(Lease, Message)]) {
        if queues.is_audited(&self.seat.queue) {
            for (lease, message) in leased {
                let what = format!("{} from {}, attempt {}", message.id, self.seat.queue, lease.attempt());
                cx.audit(AuditKind::Delivery, &self.who, what);
            }
        }
    }
}

#[derive(Default)]
struct Reader {
    consumers: BTreeMap<Asker, Consumer>,
    /// The queues of which it may hold leases.
    queues: BTreeSet<QueueName>,
    unread_bytes: usize,
    draining: bool,
}

#[derive(Default)]
pub(super) struct Consumers {
    readers: BTreeMap<ClientId, Reader>,
    /// For each queue, the consumers that have credit, in the order of their turns.
    hungry: BTreeMap<QueueName, VecDeque<Asker>>,
    /// The consumers that stop after their next turn.
    stopping: BTreeMap<Asker, Stop>,
    /// The queues that the last round had no time for. They go first in the next.
    postponed: VecDeque<QueueName>,
    /// When each consumer that takes offers is to be recalled, on the running time.
    pub(super) recalls: Deadlines<Asker>,
}

enum Stop {
    /// The latest time for the answer.
    Pause(Time),
    Withdraw,
}

impl Consumers {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.readers.get(&client).map_or(0, |reader| reader.consumers.len())
    }

    pub(super) fn contains(&self, asker: Asker) -> bool {
        self.readers.get(&asker.client).is_some_and(|reader| reader.consumers.contains_key(&asker))
    }

    pub(super) fn get_mut(&mut self, asker: Asker) -> Option<&mut Consumer> {
        self.readers.get_mut(&asker.client)?.consumers.get_mut(&asker)
    }

    pub(super) fn add(&mut self, asker: Asker, seat: Seat, lease: Option<Duration>, who: String) {
        let reader = self.readers.entry(asker.client).or_default();
        reader.queues.insert(seat.queue.clone());
        reader
            .consumers
            .insert(asker, Consumer { seat, who, lease, credit: 0, byte_credit: 0, offers: None });
    }

    /// Adds to the credit of a consumer whose client takes offers.
    pub(super) fn prefetch(
        &mut self,
        cx: &Context,
        queues: &mut Queues,
        asker: Asker,
        messages: u32,
        bytes: u32,
    ) {
        let Some(consumer) = self.get_mut(asker) else { return };
        let offers = consumer.offers.get_or_insert_default();
        (offers.asked_at, offers.heard_at) = (cx.running_time(), cx.running_time());
        self.credit(queues, asker, messages, bytes);
    }

    pub(super) fn credit(&mut self, queues: &mut Queues, asker: Asker, messages: u32, bytes: u32) {
        let Some(reader) = self.readers.get_mut(&asker.client) else { return };
        let Some(consumer) = reader.consumers.get_mut(&asker) else { return };
        let unclaimed = match &consumer.offers {
            Some(offers) if offers.is_recalled => return,
            offers => offers.as_ref().map_or(0, |offers| offers.unclaimed.len()),
        };
        let was_hungry = consumer.is_hungry();
        consumer.credit = consumer.credit.saturating_add(messages as usize).min(LEASES - unclaimed);
        consumer.byte_credit = consumer.byte_credit.saturating_add(bytes.into());
        if consumer.is_hungry() && !was_hungry {
            self.hungry.entry(consumer.seat.queue.clone()).or_default().push_back(asker);
        }
        queues.stirred.insert(consumer.seat.queue.clone());
    }

    /// Takes a consumer's credit once it has had a turn, so that one that is sent nothing knows that nothing was
    /// ready.
    pub(super) fn pause(&mut self, cx: &Context, asker: Asker) {
        if self.contains(asker) {
            self.stopping.entry(asker).or_insert(Stop::Pause(cx.now + PAUSE_WAITS));
        }
    }

    /// Ends a consumer once it has had a turn.
    pub(super) fn withdraw(&mut self, asker: Asker) {
        self.stopping.insert(asker, Stop::Withdraw);
    }

    /// Returns the consumer, if it is still there.
    pub(super) fn take_credit(&mut self, asker: Asker) -> Option<&mut Consumer> {
        let consumer = self.readers.get_mut(&asker.client)?.consumers.get_mut(&asker)?;
        (consumer.credit, consumer.byte_credit) = (0, 0);
        if let Some(hungry) = self.hungry.get_mut(&consumer.seat.queue) {
            hungry.retain(|other| *other != asker);
            if hungry.is_empty() {
                self.hungry.remove(&consumer.seat.queue);
            }
        }
        Some(consumer)
    }

    fn remove(&mut self, cx: &mut Context, queues: &mut Queues, asker: Asker, answer: Answer) -> Result<()> {
        let Some(consumer) = self.take_credit(asker) else { return Ok(()) };
        consumer.leave(cx, queues)?;
        self.recalls.clear(&asker);
        self.readers.entry(asker.client).and_modify(|reader| drop(reader.consumers.remove(&asker)));
        asker.answer(cx, answer);
        Ok(())
    }

    /// Ends the consumers of what has been deleted and will not come back by itself.
    pub(super) fn end_closed(&mut self, cx: &mut Context, queues: &mut Queues) -> Result<()> {
        for name in std::mem::take(&mut queues.closed) {
            let consumers = self.readers.values().flat_map(|reader| &reader.consumers);
            let askers: Vec<_> =
                consumers.filter(|(_, it)| it.seat.queue == name).map(|(&asker, _)| asker).collect();
            for asker in askers {
                self.remove(cx, queues, asker, Answer::Refused(Refusal::Deleted(name.clone())))?;
            }
        }
        Ok(())
    }

    /// Moves the consumers whose names now stand for something else. They keep their leases.
    pub(super) fn reseat(&mut self, cx: &mut Context, queues: &mut Queues) -> Result<()> {
        let consumers = self.readers.values().flat_map(|reader| &reader.consumers);
        let displaced = consumers.filter_map(|(&asker, it)| Some((asker, queues.displaced(cx, &it.seat)?)));
        for (asker, (name, view)) in displaced.collect::<Vec<_>>() {
            let seat = match queues.join(cx, &name, view)? {
                Ok(seat) => seat,
                Err(refusal) => {
                    self.remove(cx, queues, asker, Answer::Refused(refusal))?;
                    continue;
                }
            };
            self.recall(cx, queues, asker)?;
            let consumer = self.get_mut(asker).expect("it was just listed");
            let (credit, queue) = ((consumer.credit, consumer.byte_credit), seat.queue.clone());
            let consumer = self.take_credit(asker).expect("it was just listed");
            consumer.leave(cx, queues)?;
            (consumer.seat, (consumer.credit, consumer.byte_credit)) = (seat, credit);
            if consumer.is_hungry() {
                self.hungry.entry(queue.clone()).or_default().push_back(asker);
            }
            queues.stirred.insert(queue.clone());
            self.readers.entry(asker.client).or_default().queues.insert(queue);
        }
        Ok(())
    }

    pub(super) fn drained(&mut self, queues: &mut Queues, client: ClientId) {
        if let Some(reader) = self.readers.get_mut(&client) {
            (reader.unread_bytes, reader.draining) = (0, false);
            queues.stirred.extend(reader.queues.iter().cloned());
        }
    }

    pub(super) fn client_gone(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
    ) -> Result<()> {
        let reader = self.readers.remove(&client).unwrap_or_default();
        for (asker, mut consumer) in reader.consumers {
            consumer.leave(cx, queues)?;
            self.recalls.clear(&asker);
        }
        for queue in reader.queues {
            queues.client_gone(cx, &queue, client)?;
            if let Some(hungry) = self.hungry.get_mut(&queue) {
                hungry.retain(|asker| asker.client != client);
            }
        }
        Ok(())
    }

    pub(super) fn next_wakeup(&self, cx: &Context) -> Option<Time> {
        let pauses = self.stopping.iter().filter_map(|(asker, stop)| match stop {
            Stop::Pause(latest) if !self.is_draining(*asker) => Some(*latest),
            _ => None,
        });
        pauses.chain(self.recalls.next().map(|due| due + cx.caught_up)).min()
    }

    fn is_draining(&self, asker: Asker) -> bool {
        self.readers.get(&asker.client).is_some_and(|reader| reader.draining)
    }

    /// Gives ready messages to the consumers that have credit, for one step.
    pub(super) fn deliver(&mut self, cx: &mut Context, queues: &mut Queues) -> Result<()> {
        self.recall_overdue(cx, queues)?;
        let (stopping, waiting) =
            std::mem::take(&mut self.stopping).into_iter().partition(|(asker, _)| !self.is_draining(*asker));
        self.stopping = waiting;
        let mut first = std::mem::take(&mut self.postponed);
        for name in &first {
            queues.stirred.remove(name);
        }
        let mut has_served = false;
        while let Some(name) = first.pop_front().or_else(|| queues.stirred.pop_first()) {
            if !self.hungry.contains_key(&name) {
                continue;
            }
            if has_served && cx.should_pause() {
                queues.postpone(&name);
                self.postponed.push_back(name);
            } else {
                has_served |= self.deliver_from(cx, queues, &name)?;
            }
        }
        self.stop(cx, queues, stopping)
    }

    /// Gives a queue's consumers turns. Returns whether that took any work on the store.
    fn deliver_from(&mut self, cx: &mut Context, queues: &mut Queues, name: &QueueName) -> Result<bool> {
        let hungry = self.hungry.get_mut(name).expect("the caller found it");
        let began = cx.store.work();
        // Those whose clients are not reading, or for whom there is nothing, keep their turns for later.
        let mut passed = 0;
        while let Some(&asker) = hungry.get(passed) {
            let reader = self.readers.get_mut(&asker.client).expect("a consumer ends with its client");
            let consumer = reader.consumers.get_mut(&asker).expect("only consumers are hungry");
            if reader.draining || queues.is_on_trial(cx, name, consumer.holder(asker)) {
                passed += 1;
                continue;
            }
            let share = (queues.ready(name) as usize).div_ceil(hungry.len() - passed);
            let had_offers = consumer.offers.as_ref().is_some_and(|offers| !offers.unclaimed.is_empty());
            let Some(answer) = consumer.take_turn(cx, queues, asker, share)? else {
                if !queues.has_searches(name) {
                    break;
                }
                passed += 1;
                continue;
            };
            if let Some(offers) = consumer.offers.as_ref().filter(|_| !had_offers) {
                self.recalls.set(asker, offers.deadline(cx));
            }
            hungry.remove(passed);
            let is_step_over = cx.should_pause();
            if consumer.is_hungry() && !is_step_over && !consumer.seat.is_plain() && queues.is_searching(name)
            {
                // Its search goes on in the next round.
                hungry.push_front(asker);
                passed += 1;
            } else if consumer.is_hungry() {
                hungry.push_back(asker);
            }
            reader.unread_bytes += answer.bulk();
            asker.answer(cx, answer);
            if reader.unread_bytes >= cx.settings.limits.client_unread_bytes {
                reader.draining = true;
                cx.after_commit(Output::Drain(asker.client));
            }
            if is_step_over && !hungry.is_empty() {
                queues.postpone(name);
                break;
            }
        }
        if hungry.is_empty() {
            self.hungry.remove(name);
        }
        Ok(cx.store.work() > began)
    }

    /// Pauses or ends the consumers that have had their last turn.
    fn stop(&mut self, cx: &mut Context, queues: &mut Queues, stopping: BTreeMap<Asker, Stop>) -> Result<()> {
        for (asker, stop) in stopping {
            let (&Stop::Pause(latest), Some(consumer)) = (&stop, self.get_mut(asker)) else {
                self.remove(cx, queues, asker, Answer::Withdrawn)?;
                // Its offers are back, and other consumers have had their turns.
                std::mem::take(&mut queues.stirred).iter().for_each(|name| queues.postpone(name));
                continue;
            };
            let name = &consumer.seat.queue;
            let is_held_back = queues.ready(name) > 0 && queues.is_on_trial(cx, name, consumer.holder(asker));
            if is_held_back && cx.now < latest {
                self.stopping.insert(asker, stop);
                continue;
            }
            let is_recalled = consumer.offers.as_ref().is_some_and(|offers| offers.is_recalled);
            let searching = is_held_back || is_recalled || queues.is_searching(name);
            self.take_credit(asker);
            asker.answer(cx, Answer::Paused { searching });
        }
        Ok(())
    }
}
