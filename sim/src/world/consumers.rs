//! The consumers of each simulated application.
//!
//! A consumer works on each delivery for a fixed time, and then draws a decision: acknowledge or reply, reject, nack or
//! release. The ledger is told of each delivery, of each decision, and of the agent's answer to it.

use std::time::Duration;

use rand::RngExt;
use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::{Request, RequestId, Verdict, View};
use waypost_mcl::{Address, Lease, Message, QueueName};

use super::app::{App, Purpose};
use super::{Decision, Reply};
use super::{Event, Node, SendSpec, World};
use crate::ledger::{Receiver, reason_for};

/// The queue to which transactions send.
pub(crate) const NOTES: &str = "notes";

/// How a consumer behaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Behaviour {
    /// How many messages the consumer takes at once. Zero makes a stalled consumer.
    pub prefetch: u32,
    /// How long the consumer works on each message.
    pub work: Duration,
    /// The lease time that the consumer asks for. With `None`, leases last as long as the connection.
    pub lease: Option<Duration>,
    /// The fraction of deliveries that the consumer nacks, releases or rejects.
    pub failures: f64,
    /// Whether the consumer settles in transactions, each of which also sends a message back to the origin.
    pub transacts: bool,
}

impl Default for Behaviour {
    /// A consumer with a large prefetch that acknowledges each message at once.
    fn default() -> Self {
        Self { prefetch: 1024, work: Duration::ZERO, lease: None, failures: 0.0, transacts: false }
    }
}

/// A delivery, and what its consumer has decided about it.
pub(super) type Decided = (Lease, Message, Decision);

pub(super) struct Consumer {
    pub(super) behaviour: Behaviour,
    request: RequestId,
    /// The messages that the consumer is working on, each with the time at which it will finish.
    pub(super) working: Vec<(Duration, Lease, Message)>,
    /// Whether the consumer has been withdrawn. A withdrawn consumer still finishes the messages that it has.
    pub(super) has_left: bool,
}

impl App {
    pub(super) fn behaviours(&self) -> Vec<(QueueName, Behaviour)> {
        let present = self.consumers.iter().filter(|(_, consumer)| !consumer.has_left);
        present.map(|(queue, consumer)| (queue.clone(), consumer.behaviour)).collect()
    }

    pub(super) fn subscribe(&mut self, queue: &QueueName) {
        let id = self.next_id();
        let consumer = self.consumers.get_mut(queue).expect("only a queue with a consumer is subscribed to");
        consumer.request = id;
        let holding: Vec<_> = consumer.working.iter().map(|(_, lease, _)| lease.clone()).collect();
        let credit = consumer.behaviour.prefetch.saturating_sub(holding.len() as u32);
        let lease = consumer.behaviour.lease;
        self.enqueue(id, Request::Consume { queue: queue.clone(), lease, holding, view: View::default() });
        self.enqueue(id, Request::Credit { messages: credit, bytes: u32::MAX });
    }
}

impl World {
    /// Gives a queue a consumer. If the queue has one already, the new consumer replaces it and takes over its leases.
    pub fn consume(&mut self, node: Node, queue: &QueueName, behaviour: Behaviour) {
        self.note(node, |_| format!("consumes from {queue}: {behaviour:?}"));
        let site = &mut self.sites[node.0];
        self.ledger.consuming(node, Address::new(queue.clone(), Some(site.spec.name.clone())));
        let app = &mut site.app;
        let old = app.consumers.remove(queue);
        old.iter().filter(|old| !old.has_left).for_each(|old| app.enqueue(old.request, Request::Withdraw));
        let working = old.map(|old| old.working).unwrap_or_default();
        app.consumers
            .insert(queue.clone(), Consumer { behaviour, request: RequestId(0), working, has_left: false });
        app.subscribe(queue);
        self.flush_requests(node);
    }

    /// Withdraws a queue's consumer.
    pub fn withdraw(&mut self, node: Node, queue: &QueueName) {
        self.note(node, |_| format!("stops consuming from {queue}"));
        let site = &mut self.sites[node.0];
        if let Some(consumer) = site.app.consumers.get_mut(queue).filter(|consumer| !consumer.has_left) {
            consumer.has_left = true;
            let request = consumer.request;
            site.app.enqueue(request, Request::Withdraw);
            self.ledger.left(&Address::new(queue.clone(), Some(site.spec.name.clone())));
        }
        self.flush_requests(node);
    }

    /// Handles a delivery to the consumer that was opened by `request`.
    pub(super) fn delivered(&mut self, node: Node, request: RequestId, mut messages: Vec<(Lease, Message)>) {
        let Some(queue) = messages.first().map(|(lease, _)| lease.place().queue.clone()) else { return };
        messages.iter_mut().for_each(|(_, message)| self.download(node, message));
        let date = self.date(node);
        let consumer = self.sites[node.0]
            .app
            .consumers
            .get_mut(&queue)
            .expect("only a queue with a consumer has deliveries");
        // The delivery may be for a consumer that has just been replaced, and whose leases may have been timed.
        let has_timed_leases = consumer.behaviour.lease.is_some() || consumer.request != request;
        let serials = self.ledger.delivered(Receiver { node, date, has_timed_leases }, &messages);
        let done = self.now + consumer.behaviour.work;
        consumer.working.extend(messages.into_iter().map(|(lease, message)| (done, lease, message)));
        self.note(node, |_| format!("delivers {serials:?} from {queue}"));
        self.schedule(done, Event::Work(node));
    }

    /// Has a machine's consumers settle the messages that they have finished.
    pub(super) fn work(&mut self, node: Node) {
        for queue in Vec::from_iter(self.sites[node.0].app.consumers.keys().cloned()) {
            let consumer =
                self.sites[node.0].app.consumers.get_mut(&queue).expect("the queue was just listed");
            let (request, behaviour, has_left) = (consumer.request, consumer.behaviour, consumer.has_left);
            let done: Vec<_> = consumer.working.extract_if(.., |(at, ..)| *at <= self.now).collect();
            for done in done.chunks(BATCH) {
                let mut decided = Vec::new();
                for (_, lease, message) in done.iter().cloned() {
                    let failure =
                        self.rng.random_bool(behaviour.failures).then(|| self.rng.random_range(0..4));
                    let decision = match failure {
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
                    Some(_) if behaviour.transacts => self.transact(node, decided),
                    Some(_) => self.settle_leases(node, decided),
                    None => {}
                }
                if !has_left {
                    let messages = if behaviour.prefetch > 0 { done.len() as u32 } else { 0 };
                    self.sites[node.0].app.enqueue(request, Request::Credit { messages, bytes: u32::MAX });
                }
            }
        }
        self.flush_requests(node);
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
        let to =
            Address::new(NOTES.parse().expect("the name is valid"), Some(decided[0].1.id.origin().clone()));
        let serial = self.register(node, &SendSpec::plain(to.into()))[0];
        self.ledger.transacting(serial);
        let request =
            Request::Transaction { verdicts: self.verdicts(&decided), sends: vec![self.batch(&[serial])] };
        self.sites[node.0].app.ask(request, Purpose::Commit(decided, serial));
    }

    /// Tells the ledger that the agent has committed these decisions, except those whose indexes are in `lapsed`.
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
