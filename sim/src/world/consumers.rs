//! The consumers of each application: how they take messages, and what they decide about them.

use std::time::Duration;

use rand::RngExt;
use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::{Request, RequestId, Verdict, View};
use waypost_mcl::{Address, Lease, Message, QueueName};

use super::app::{App, Purpose};
use super::{Event, Node, Order, World};
use crate::ledger::{Receiver, reason_for};

/// The queue to which transactions send.
pub(crate) const NOTES: &str = "notes";

/// What the consumer of a request does with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// It replies.
    Answer,
    /// It fails the request for good.
    Failure,
}

/// How a consumer behaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Habit {
    /// How many messages it holds at once. With none, it has stalled.
    pub prefetch: u32,
    /// How long it holds each.
    pub work: Duration,
    /// The time that it asks its leases to last, if not for as long as its connection.
    pub lease: Option<Duration>,
    /// The share of deliveries that it nacks, releases or rejects.
    pub failures: f64,
    /// Whether it settles in transactions, each of which also sends a message back.
    pub transacts: bool,
}

impl Default for Habit {
    /// Takes all, and acknowledges at once.
    fn default() -> Self {
        Self { prefetch: 1024, work: Duration::ZERO, lease: None, failures: 0.0, transacts: false }
    }
}

/// What a consumer decides about a delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decision {
    End(Reply),
    Nack,
    Release,
}

/// A delivery, and what its consumer has decided about it.
pub(super) type Decided = (Lease, Message, Decision);

pub(super) struct Consumer {
    pub(super) habit: Habit,
    request: RequestId,
    /// The messages that it holds, and when it is done with each.
    pub(super) working: Vec<(Duration, Lease, Message)>,
    /// Whether it has been withdrawn. It still finishes what it holds.
    pub(super) has_left: bool,
}

impl App {
    pub(super) fn habits(&self) -> Vec<(QueueName, Habit)> {
        let present = self.consumers.iter().filter(|(_, consumer)| !consumer.has_left);
        present.map(|(queue, consumer)| (queue.clone(), consumer.habit)).collect()
    }

    pub(super) fn subscribe(&mut self, queue: &QueueName) {
        let id = self.next_id();
        let consumer = self.consumers.get_mut(queue).expect("the caller added it");
        consumer.request = id;
        let holding: Vec<_> = consumer.working.iter().map(|(_, lease, _)| lease.clone()).collect();
        let credit = consumer.habit.prefetch.saturating_sub(holding.len() as u32);
        let lease = consumer.habit.lease;
        self.say(id, Request::Consume { queue: queue.clone(), lease, holding, view: View::default() });
        self.say(id, Request::Credit { messages: credit, bytes: u32::MAX });
    }
}

impl World {
    /// Gives a queue a consumer, or changes the habit of the one that it has.
    pub fn consume(&mut self, node: Node, queue: &QueueName, habit: Habit) {
        self.note(node, |_| format!("consumes from {queue}: {habit:?}"));
        let site = &mut self.sites[node.0];
        self.ledger.consuming(node, Address::new(queue.clone(), Some(site.spec.name.clone())));
        let app = &mut site.app;
        let old = app.consumers.remove(queue);
        old.iter().filter(|old| !old.has_left).for_each(|old| app.say(old.request, Request::Withdraw));
        let working = old.map(|old| old.working).unwrap_or_default();
        app.consumers
            .insert(queue.clone(), Consumer { habit, request: RequestId(0), working, has_left: false });
        app.subscribe(queue);
        self.speak(node);
    }

    /// Takes a queue's consumer away.
    pub fn withdraw(&mut self, node: Node, queue: &QueueName) {
        self.note(node, |_| format!("stops consuming from {queue}"));
        let site = &mut self.sites[node.0];
        if let Some(consumer) = site.app.consumers.get_mut(queue).filter(|consumer| !consumer.has_left) {
            consumer.has_left = true;
            let request = consumer.request;
            site.app.say(request, Request::Withdraw);
            self.ledger.left(&Address::new(queue.clone(), Some(site.spec.name.clone())));
        }
        self.speak(node);
    }

    /// The consumer with the id `request` has been given messages.
    pub(super) fn delivered(&mut self, node: Node, request: RequestId, mut messages: Vec<(Lease, Message)>) {
        let Some(queue) = messages.first().map(|(lease, _)| lease.place().queue.clone()) else { return };
        messages.iter_mut().for_each(|(_, message)| self.download(node, message));
        let date = self.date(node);
        let consumer =
            self.sites[node.0].app.consumers.get_mut(&queue).expect("deliveries follow a consumer");
        // A consumer that has been replaced has a last turn, on its own terms.
        let has_timed_leases = consumer.habit.lease.is_some() || consumer.request != request;
        let serials = self.ledger.delivered(Receiver { node, date, has_timed_leases }, &messages);
        let done = self.now + consumer.habit.work;
        consumer.working.extend(messages.into_iter().map(|(lease, message)| (done, lease, message)));
        self.note(node, |_| format!("delivers {serials:?} from {queue}"));
        self.schedule(done, Event::Work(node));
    }

    /// Has the consumers settle what they are done with.
    pub(super) fn work(&mut self, node: Node) {
        for queue in Vec::from_iter(self.sites[node.0].app.consumers.keys().cloned()) {
            let consumer = self.sites[node.0].app.consumers.get_mut(&queue).expect("it was just listed");
            let (request, habit, has_left) = (consumer.request, consumer.habit, consumer.has_left);
            let done: Vec<_> = consumer.working.extract_if(.., |(at, ..)| *at <= self.now).collect();
            for done in done.chunks(BATCH) {
                let mut decided = Vec::new();
                for (_, lease, message) in done.iter().cloned() {
                    let decision =
                        match self.rng.random_bool(habit.failures).then(|| self.rng.random_range(0..4)) {
                            None => Decision::End(Reply::Answer),
                            Some(0) => Decision::End(Reply::Failure),
                            Some(1) => Decision::Release,
                            Some(_) => Decision::Nack,
                        };
                    self.ledger.deciding(node, &lease, &message, decision);
                    let request =
                        self.ledger.reply_for(&message).filter(|_| decision == Decision::End(Reply::Answer));
                    match request.and_then(|(serial, _)| self.ledger.entry(serial).reply_parts()) {
                        Some(parts) => self.upload(node, parts, Some((lease, message, decision).into())),
                        None => decided.push((lease, message, decision)),
                    }
                }
                match decided.first() {
                    Some(_) if habit.transacts => self.transact(node, decided),
                    Some(_) => self.settle_leases(node, decided),
                    None => {}
                }
                if !has_left {
                    let messages = if habit.prefetch > 0 { done.len() as u32 } else { 0 };
                    self.sites[node.0].app.say(request, Request::Credit { messages, bytes: u32::MAX });
                }
            }
        }
        self.speak(node);
    }

    fn verdicts(&self, decided: &[Decided]) -> Vec<(Lease, Verdict)> {
        let verdict = |message, decision| match decision {
            Decision::End(Reply::Answer) => {
                self.ledger.reply_for(message).map_or(Verdict::Ack, |(_, reply)| Verdict::Reply(reply))
            }
            Decision::End(Reply::Failure) => Verdict::Reject(reason_for(message)),
            Decision::Nack => Verdict::Nack,
            Decision::Release => Verdict::Release,
        };
        decided
            .iter()
            .map(|(lease, message, decision)| (lease.clone(), verdict(message, *decision)))
            .collect()
    }

    pub(super) fn settle_leases(&mut self, node: Node, decided: Vec<Decided>) {
        let request = Request::Settle(self.verdicts(&decided));
        self.sites[node.0].app.ask(request, Purpose::Settle(decided));
    }

    /// Settles in a transaction that also sends a note to the origin of the first message.
    fn transact(&mut self, node: Node, decided: Vec<Decided>) {
        let to = Address::new(NOTES.parse().expect("it is a name"), Some(decided[0].1.id.origin().clone()));
        let serial = self.order(node, &Order::plain(to.into()))[0];
        let request =
            Request::Transaction { verdicts: self.verdicts(&decided), sends: vec![self.batch(&[serial])] };
        self.sites[node.0].app.ask(request, Purpose::Commit(decided, serial));
    }

    /// The agent has committed these decisions, except those with the indexes in `lapsed`.
    pub(super) fn settled(&mut self, node: Node, decided: &[Decided], lapsed: &[u32]) {
        self.note(node, |_| {
            let verdicts =
                Vec::from_iter(decided.iter().map(|(_, message, decision)| (&message.id, decision)));
            format!("  has settled {verdicts:?}, of which {lapsed:?} had lapsed")
        });
        for (index, (lease, message, decision)) in (0..).zip(decided) {
            self.ledger.decided(node, lease, message, (!lapsed.contains(&index)).then_some(*decision));
        }
    }
}
