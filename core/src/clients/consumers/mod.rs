//! The connected consumers, and how they share the messages of a queue.
//!
//! A client gives each of its consumers *credit*: the messages and bytes that it is ready to receive. The consumers of
//! a queue that have credit take turns, each getting an equal part of the ready messages. The queue layer owns the
//! leases, and this module decides only whose turn it is. The state machine calls [`Consumers::deliver`] in every
//! round.

mod offers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use waypost_mcl::access::AuditKind;
use waypost_mcl::limits::{BATCH, LEASES};
use waypost_mcl::protocol::Answer;
use waypost_mcl::{QueueName, Refusal};
use waypost_routing::Time;

use super::handle::RequestHandle;
use crate::mailboxes::{Hold, LeaseOwner, Queues, Registration, Turn};
use crate::model::{ClientId, Output, Result};
use crate::time::Deadlines;
use crate::txn::Txn;
use offers::{Mode, Offers};

/// One delivery takes no further message once it holds this many bytes.
const DELIVERY_BYTES: i64 = 256 << 10;

/// For this long after a consumer has asked for messages, it is known to be running.
const JUST_ASKED: Duration = Duration::from_millis(20);

/// How long the answer to a pause may wait for the consumer to finish a trial of suspect messages. The client then asks
/// again.
const PAUSE_WAIT: Duration = Duration::from_millis(250);

struct Consumer {
    handle: RequestHandle,
    registration: Registration,
    /// The client's name in the audit log.
    who: String,
    /// How long each lease lasts. With `None`, leases last as long as the client's connection.
    lease: Option<Duration>,
    credit: Credit,
    offers: Offers,
}

/// What a consumer is ready to receive. A large message may take `bytes` below zero.
#[derive(Clone, Copy, Default)]
struct Credit {
    messages: usize,
    bytes: i64,
}

impl Consumer {
    fn has_credit(&self) -> bool {
        self.credit.messages > 0 && self.credit.bytes > 0
    }

    /// The kind of lease that the consumer would get now.
    fn hold(&self, tx: &Txn) -> Hold {
        self.lease.map_or(Hold::Client(self.handle.client), |time| Hold::Until(tx.now + time))
    }

    fn holder(&self) -> LeaseOwner {
        match self.lease {
            Some(_) => LeaseOwner::Consumer(self.registration.id),
            None => LeaseOwner::Connection(self.handle.client),
        }
    }

    /// Whether the consumer's next messages, at most `share` of them, are to be offers. A claim would only cost time if
    /// the consumer has just asked for messages, and either starts on a single one at once, or takes leases that end by
    /// themselves.
    fn needs_offer(&self, tx: &Txn, share: usize) -> bool {
        let Offers { mode, unclaimed, asked_at, idle_since, .. } = &self.offers;
        let is_recent = |at: Time| unclaimed.is_empty() && tx.running_time().since(at) < JUST_ASKED;
        let can_skip_claim = (is_recent(*asked_at) && (self.credit.messages == 1 || self.lease.is_some()))
            || (idle_since.is_some_and(is_recent) && share == 1);
        *mode != Mode::Direct && !can_skip_claim
    }

    /// Unregisters the consumer from its queue, and takes back its offers. What it has claimed stays leased.
    fn leave(&mut self, tx: &mut Txn, queues: &mut Queues) -> Result<()> {
        queues.leave(tx, &self.registration);
        if self.offers.unclaimed.is_empty() {
            return Ok(());
        }
        queues.take_back(tx, &self.registration, self.offers.unclaimed.drain(..))
    }

    /// Gives the consumer one turn, of at most `share` messages. Returns the answer for its client, if it got any.
    fn take_turn(&mut self, tx: &mut Txn, queues: &mut Queues, share: usize) -> Result<Option<Answer>> {
        // A consumer that filters or peeks has no share, since the number of messages that suit it is unknown.
        let share = if self.registration.is_plain() { share.min(BATCH) } else { BATCH };
        let is_offer = self.needs_offer(tx, share);
        let hold = if is_offer { Hold::Offered(self.registration.id) } else { self.hold(tx) };
        let bytes = self.credit.bytes.min(DELIVERY_BYTES) as usize;
        let turn = Turn::new(&tx.settings, self.credit.messages.min(share), bytes, hold, self.holder());
        let leased = queues.serve(tx, &self.registration, turn)?;
        if leased.is_empty() {
            return Ok(None);
        }
        let queue = &self.registration.queue;
        if queues.is_audited(queue) {
            for (lease, message) in &leased {
                let what = format!("{} from {queue}, attempt {}", message.id, lease.attempt());
                tx.audit(AuditKind::Delivery, &self.who, what);
            }
        }
        self.offers.idle_since = None;
        self.credit.messages -= leased.len();
        self.credit.bytes -= leased.iter().map(|(_, message)| message.content.size() as i64).sum::<i64>();
        if !is_offer {
            return Ok(Some(Answer::Delivered(leased)));
        }
        self.offers.unclaimed.extend(leased.iter().map(|(lease, _)| lease.place().offset));
        Ok(Some(Answer::Offered(leased)))
    }
}

/// A client that has, or has had, consumers.
#[derive(Default)]
struct Reader {
    consumers: BTreeMap<RequestHandle, Consumer>,
    /// The queues in which the client may hold leases.
    queues: BTreeSet<QueueName>,
    /// The bytes delivered since the client was last known to have read everything.
    unread_bytes: usize,
    /// Whether deliveries are stopped until the driver reports that the client has read them all.
    is_draining: bool,
}

#[derive(Default)]
pub(crate) struct Consumers {
    readers: BTreeMap<ClientId, Reader>,
    /// For each queue, the consumers that have credit, in the order of their turns.
    turns: BTreeMap<QueueName, VecDeque<RequestHandle>>,
    /// The consumers that stop after their next turn.
    stopping: BTreeMap<RequestHandle, Stop>,
    /// The queues that the last round had no time for. They go first in the next.
    postponed: VecDeque<QueueName>,
    /// When each consumer that takes offers is to be reset, on the running time.
    resets: Deadlines<RequestHandle>,
}

enum Stop {
    /// The consumer loses its credit. The answer is due by this time.
    Pause(Time),
    /// The consumer ends.
    Withdraw,
}

impl Consumers {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.readers.get(&client).map_or(0, |reader| reader.consumers.len())
    }

    pub(super) fn contains(&self, handle: RequestHandle) -> bool {
        self.readers.get(&handle.client).is_some_and(|reader| reader.consumers.contains_key(&handle))
    }

    fn get_mut(&mut self, handle: RequestHandle) -> Option<&mut Consumer> {
        self.readers.get_mut(&handle.client)?.consumers.get_mut(&handle)
    }

    /// Adds a consumer, with no credit.
    pub(super) fn add(
        &mut self,
        handle: RequestHandle,
        registration: Registration,
        lease: Option<Duration>,
        who: String,
    ) {
        let reader = self.readers.entry(handle.client).or_default();
        reader.queues.insert(registration.queue.clone());
        let (credit, offers) = Default::default();
        reader.consumers.insert(handle, Consumer { handle, registration, who, lease, credit, offers });
    }

    /// Adds to a consumer's credit, unless the consumer has a reset that it has not seen.
    pub(super) fn credit(&mut self, queues: &mut Queues, handle: RequestHandle, messages: u32, bytes: u32) {
        let consumer = self.get_mut(handle).filter(|consumer| consumer.offers.mode != Mode::Reset);
        let Some(consumer) = consumer else { return };
        let had_credit = consumer.has_credit();
        let limit = LEASES - consumer.offers.unclaimed.len();
        consumer.credit.messages = consumer.credit.messages.saturating_add(messages as usize).min(limit);
        consumer.credit.bytes = consumer.credit.bytes.saturating_add(bytes.into());
        let queue = consumer.registration.queue.clone();
        if consumer.has_credit() && !had_credit {
            self.turns.entry(queue.clone()).or_default().push_back(handle);
        }
        queues.dirty.insert(queue);
    }

    /// Takes a consumer's credit after its next turn. So if the consumer is sent nothing, it knows that nothing was
    /// ready.
    pub(super) fn pause(&mut self, tx: &Txn, handle: RequestHandle) {
        if self.contains(handle) {
            self.stopping.entry(handle).or_insert(Stop::Pause(tx.now + PAUSE_WAIT));
        }
    }

    /// Ends a consumer after its next turn.
    pub(super) fn withdraw(&mut self, handle: RequestHandle) {
        self.stopping.insert(handle, Stop::Withdraw);
    }

    /// Takes away a consumer's credit, and with it its turn. Returns the consumer, if it still exists.
    fn take_credit(&mut self, handle: RequestHandle) -> Option<&mut Consumer> {
        let consumer = self.readers.get_mut(&handle.client)?.consumers.get_mut(&handle)?;
        consumer.credit = Credit::default();
        if let Some(turns) = self.turns.get_mut(&consumer.registration.queue) {
            turns.retain(|other| *other != handle);
            if turns.is_empty() {
                self.turns.remove(&consumer.registration.queue);
            }
        }
        Some(consumer)
    }

    /// Ends a consumer, and gives its request the `last` answer.
    fn end(&mut self, tx: &mut Txn, queues: &mut Queues, handle: RequestHandle, last: Answer) -> Result<()> {
        let Some(consumer) = self.take_credit(handle) else { return Ok(()) };
        consumer.leave(tx, queues)?;
        self.resets.clear(&handle);
        self.readers.entry(handle.client).and_modify(|reader| drop(reader.consumers.remove(&handle)));
        handle.answer(tx, last);
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = &Consumer> {
        self.readers.values().flat_map(|reader| reader.consumers.values())
    }

    /// Ends the consumers of a queue that has been deleted and will not come back by itself.
    pub(crate) fn end_closed(&mut self, tx: &mut Txn, queues: &mut Queues, name: &QueueName) -> Result<()> {
        let closed = self.all().filter(|it| it.registration.queue == *name).map(|it| it.handle);
        let deleted = || Answer::Refused(Refusal::Deleted(name.clone()));
        Vec::from_iter(closed).into_iter().try_for_each(|handle| self.end(tx, queues, handle, deleted()))
    }

    /// Moves the consumers whose queue names have a different meaning under new settings. They keep their leases.
    pub(crate) fn follow_settings(&mut self, tx: &mut Txn, queues: &mut Queues) -> Result<()> {
        let displaced = |it: &Consumer| Some((it.handle, queues.displaced(&tx.settings, &it.registration)?));
        for (handle, (name, view)) in Vec::from_iter(self.all().filter_map(displaced)) {
            let registration = match queues.join(tx, &name, view) {
                Ok(registration) => registration,
                Err(error) => {
                    self.end(tx, queues, handle, Answer::Refused(error.refusal()?))?;
                    continue;
                }
            };
            self.reset(tx, queues, handle)?;
            let queue = registration.queue.clone();
            let credit = self.get_mut(handle).expect("the consumer was just listed").credit;
            let consumer = self.take_credit(handle).expect("the consumer was just listed");
            consumer.leave(tx, queues)?;
            consumer.registration = registration;
            consumer.credit = credit;
            if consumer.has_credit() {
                self.turns.entry(queue.clone()).or_default().push_back(handle);
            }
            queues.dirty.insert(queue.clone());
            self.readers.entry(handle.client).or_default().queues.insert(queue);
        }
        Ok(())
    }

    /// Resumes deliveries to a client that has read all that it was sent.
    pub(crate) fn drained(&mut self, queues: &mut Queues, client: ClientId) {
        if let Some(reader) = self.readers.get_mut(&client) {
            reader.unread_bytes = 0;
            reader.is_draining = false;
            queues.dirty.extend(reader.queues.iter().cloned());
        }
    }

    /// Ends a client's consumers, and tells their queues, which take care of its leases.
    pub(super) fn client_gone(&mut self, tx: &mut Txn, queues: &mut Queues, client: ClientId) -> Result<()> {
        let reader = self.readers.remove(&client).unwrap_or_default();
        for (handle, mut consumer) in reader.consumers {
            consumer.leave(tx, queues)?;
            self.resets.clear(&handle);
        }
        for queue in reader.queues {
            queues.client_gone(tx, &queue, client)?;
            if let Some(turns) = self.turns.get_mut(&queue) {
                turns.retain(|handle| handle.client != client);
            }
        }
        Ok(())
    }

    pub(super) fn next_wakeup(&self, tx: &Txn) -> Option<Time> {
        let pauses = self.stopping.iter().filter_map(|(handle, stop)| match stop {
            Stop::Pause(latest) if !self.is_draining(*handle) => Some(*latest),
            _ => None,
        });
        pauses.chain(self.resets.next().map(|due| due + tx.calendar.time_off)).min()
    }

    fn is_draining(&self, handle: RequestHandle) -> bool {
        self.readers.get(&handle.client).is_some_and(|reader| reader.is_draining)
    }

    /// Gives ready messages to the consumers that have credit, for one step.
    pub(crate) fn deliver(&mut self, tx: &mut Txn, queues: &mut Queues) -> Result<()> {
        self.reset_overdue(tx, queues)?;
        // A consumer whose client is draining gets no turn, so it cannot stop yet.
        let mut stopping = std::mem::take(&mut self.stopping);
        self.stopping = stopping.extract_if(.., |&handle, _| self.is_draining(handle)).collect();
        let mut first = std::mem::take(&mut self.postponed);
        for name in &first {
            queues.dirty.remove(name);
        }
        let mut has_served = false;
        while let Some(name) = first.pop_front().or_else(|| queues.dirty.pop_first()) {
            if !self.turns.contains_key(&name) {
                continue;
            }
            if has_served && tx.should_pause() {
                queues.postpone(&name);
                self.postponed.push_back(name);
            } else {
                has_served |= self.deliver_from(tx, queues, &name)?;
            }
        }
        stopping.into_iter().try_for_each(|(handle, stop)| self.stop(tx, queues, handle, stop))
    }

    /// Gives turns to the consumers of one queue. Returns whether that took any work on the store.
    fn deliver_from(&mut self, tx: &mut Txn, queues: &mut Queues, name: &QueueName) -> Result<bool> {
        let turns = self.turns.get_mut(name).expect("the caller checked that the queue has consumers");
        let began = tx.store.work();
        // A consumer that can be given nothing now is passed over, and keeps its place at the front.
        let mut passed = 0;
        while let Some(&handle) = turns.get(passed) {
            let reader = self.readers.get_mut(&handle.client).expect("a consumer ends with its client");
            let consumer = reader.consumers.get_mut(&handle).expect("a consumer's turn ends with it");
            if reader.is_draining || queues.is_on_trial(tx, name, consumer.holder()) {
                passed += 1;
                continue;
            }
            let share = (queues.ready(name) as usize).div_ceil(turns.len() - passed);
            let had_offers = !consumer.offers.unclaimed.is_empty();
            let Some(answer) = consumer.take_turn(tx, queues, share)? else {
                // Unless some consumers filter or peek, the others would get nothing either.
                if !queues.has_searches(name) {
                    break;
                }
                passed += 1;
                continue;
            };
            if consumer.offers.mode != Mode::Direct && !had_offers {
                self.resets.set(handle, consumer.offers.deadline(tx));
            }
            turns.remove(passed);
            // A full delivery ends the step too. A message from another queue waits for several rounds on its way to a
            // consumer, so rounds must be short.
            let is_step_over = tx.should_pause() || answer.bulk() >= DELIVERY_BYTES as usize;
            let is_searching = !consumer.registration.is_plain() && queues.is_searching(name);
            if consumer.has_credit() && is_searching && !is_step_over {
                // The consumer keeps its place, and its search continues in the next round.
                turns.push_front(handle);
                passed += 1;
            } else if consumer.has_credit() {
                turns.push_back(handle);
            }
            reader.unread_bytes += answer.bulk();
            handle.answer(tx, answer);
            if reader.unread_bytes >= tx.settings.limits.client_unread_bytes {
                reader.is_draining = true;
                tx.after_commit(Output::Drain(handle.client));
            }
            if is_step_over && !turns.is_empty() {
                queues.postpone(name);
                break;
            }
        }
        if turns.is_empty() {
            self.turns.remove(name);
        }
        Ok(tx.store.work() > began)
    }

    /// Pauses or ends a consumer that has had its last turn.
    fn stop(&mut self, tx: &mut Txn, queues: &mut Queues, handle: RequestHandle, stop: Stop) -> Result<()> {
        let (&Stop::Pause(latest), Some(consumer)) = (&stop, self.get_mut(handle)) else {
            self.end(tx, queues, handle, Answer::Withdrawn)?;
            // The consumer's offers are ready again, but the other consumers have had their turns in this round.
            std::mem::take(&mut queues.dirty).iter().for_each(|name| queues.postpone(name));
            return Ok(());
        };
        let name = &consumer.registration.queue;
        let is_held_back = queues.ready(name) > 0 && queues.is_on_trial(tx, name, consumer.holder());
        if is_held_back && tx.now < latest {
            self.stopping.insert(handle, stop);
            return Ok(());
        }
        let searching = is_held_back || consumer.offers.mode == Mode::Reset || queues.is_searching(name);
        self.take_credit(handle);
        handle.answer(tx, Answer::Paused { searching });
        Ok(())
    }
}
