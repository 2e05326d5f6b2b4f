//! The simulated application on each machine.
//!
//! The application speaks the client protocol directly to the core. Like the real client, it survives a restart of its
//! agent, and repeats its unanswered requests on the new connection. This module owns the connection and passes each
//! answer to the ledger; the sibling modules add consumers, large bodies and operator commands.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rand::RngExt;
use waypost_core::{ClientId, Input};
use waypost_mcl::protocol::{Answer, Batch, Request, RequestId, Session, VERSION};
use waypost_mcl::{Address, DeadLetter, Notice, Outcome, Qos, QueueName, Recipients, Refusal, ReplyTo};

use super::SendSpec;
use super::consumers::{Consumer, Decided};
use super::large::Upload;
use super::site::Site;
use super::{Behaviour, Command, Node, StickNo, World};
use crate::ledger::{Parts, Serial};

/// An application makes no further bodies while it has this many bytes in unanswered requests, so that a site which is off or
/// full for long costs no more memory than that.
const UNANSWERED_BYTES: usize = 64 << 20;

/// Why the application made a request, which decides how the answer is handled.
pub(super) enum Purpose {
    Send(Vec<Serial>),
    Settle(Vec<Decided>),
    Poll(Serial),
    /// A transaction: the consumer's decisions, and the message that is sent with them.
    Commit(Vec<Decided>, Serial),
    Command(Command),
    /// A listed dead letter, and whether to retry it once the agent has shown its message.
    ShowDead(DeadLetter, bool),
    /// The ledger entry of a dead letter, and when its retry was first requested.
    Retry(Serial, Duration),
    Upload(Upload),
    /// A large body, and the index of a part.
    Download(Parts, u32),
    Stick(StickNo),
    List,
}

/// The client state of one application.
pub(super) struct App {
    session: Session,
    connections: u64,
    connected: bool,
    requests: u64,
    pub(super) unanswered: BTreeMap<RequestId, (Request, Purpose)>,
    pub(super) consumers: BTreeMap<QueueName, Consumer>,
    /// The sends that the application made invalid on purpose or withdrew, so that the agent is right to refuse them.
    pub(super) provoked: BTreeSet<RequestId>,
    /// The sends that follow a refused send in a pipeline. A client does not repeat them on a new connection.
    pub(super) abandoned: BTreeSet<RequestId>,
    /// The unanswered sends that the agent has reported as duplicates.
    duplicates: BTreeSet<RequestId>,
    /// The upload that each unanswered send or verdict refers to.
    pub(super) uploads: BTreeMap<RequestId, u64>,
    /// The uploads that have been discarded. A `Discard` gets no answer, so it is repeated on each new connection.
    discarded: Vec<u64>,
    outgoing: Vec<Input>,
    /// The batches of messages that have not been submitted yet, because of [`UNANSWERED_BYTES`].
    unsent: VecDeque<Vec<Serial>>,
    /// The bytes of the bodies in `unanswered`.
    unanswered_bytes: usize,
}

impl App {
    pub(super) fn new(session: [u8; 16]) -> Self {
        Self {
            session: Session(session),
            connections: 0,
            connected: false,
            requests: 0,
            unanswered: BTreeMap::new(),
            consumers: BTreeMap::new(),
            provoked: BTreeSet::new(),
            abandoned: BTreeSet::new(),
            duplicates: BTreeSet::new(),
            uploads: BTreeMap::new(),
            discarded: Vec::new(),
            outgoing: Vec::new(),
            unsent: VecDeque::new(),
            unanswered_bytes: 0,
        }
    }

    /// The requests that wait for an answer. Polls are left out, because the ledger checks which requests are owed an
    /// outcome.
    pub(super) fn waiting(&self) -> impl Iterator<Item = &Request> {
        self.unanswered.values().map(|(request, _)| request).filter(|it| !matches!(it, Request::Poll { .. }))
    }

    pub(super) fn stop_polling(&mut self) {
        let polls: Vec<_> =
            self.unanswered.extract_if(.., |_, (_, purpose)| matches!(purpose, Purpose::Poll(_))).collect();
        polls.into_iter().for_each(|(id, _)| self.enqueue(id, Request::Withdraw));
    }

    pub(super) fn disconnect(&mut self) {
        self.connected = false;
        self.outgoing.clear();
    }

    fn client(&self) -> ClientId {
        ClientId::new(self.connections)
    }

    pub(super) fn next_id(&mut self) -> RequestId {
        self.requests += 1;
        RequestId(self.requests)
    }

    /// Queues a request for the agent, without waiting for an answer. It is dropped if there is no connection.
    pub(super) fn enqueue(&mut self, id: RequestId, request: Request) {
        if self.connected {
            self.outgoing.push(Input::Request(self.client(), id, request));
        }
    }

    /// Queues a request, and remembers it until it is answered so that it can be repeated on a new connection.
    pub(super) fn ask(&mut self, request: Request, purpose: Purpose) -> RequestId {
        let id = self.next_id();
        self.enqueue(id, request.clone());
        self.unanswered_bytes += body_bytes(&request);
        self.unanswered.insert(id, (request, purpose));
        id
    }

    /// Ends a request that has had its last answer.
    pub(super) fn done(&mut self, id: RequestId) {
        self.take_unanswered(id);
        self.forget(id);
    }

    fn take_unanswered(&mut self, id: RequestId) -> Option<(Request, Purpose)> {
        self.unanswered.remove(&id).inspect(|(request, _)| self.unanswered_bytes -= body_bytes(request))
    }

    fn forget(&mut self, id: RequestId) {
        self.enqueue(id, Request::Forget(vec![id]));
        self.uploads.remove(&id).into_iter().for_each(|upload| self.discard(upload));
    }

    pub(super) fn discard(&mut self, upload: u64) {
        let id = self.next_id();
        self.enqueue(id, Request::Discard(upload));
        self.discarded.push(upload);
    }
}

fn body_bytes(request: &Request) -> usize {
    match request {
        Request::Send(batch) => batch.messages.iter().map(|message| message.body.len()).sum(),
        Request::Upload { data, .. } => data.len(),
        _ => 0,
    }
}

impl World {
    /// Has a machine's application send messages, as soon as its agent accepts them.
    ///
    /// Each destination queue that has no consumer is given a default one, unless the queue is temporary.
    pub fn send(&mut self, node: Node, send_spec: &SendSpec) -> Vec<Serial> {
        let serials = self.register(node, send_spec);
        let at_once = (UNANSWERED_BYTES / 4 / send_spec.size.max(1)).clamp(1, waypost_mcl::limits::BATCH);
        self.sites[node.0].app.unsent.extend(serials.chunks(at_once).map(<[_]>::to_vec));
        self.flush_requests(node);
        serials
    }

    /// Records new messages in the ledger, and gives their queues consumers. Nothing is sent yet.
    pub(super) fn register(&mut self, node: Node, send_spec: &SendSpec) -> Vec<Serial> {
        let reply_queue =
            if let Some(ReplyTo::Queue(to)) = &send_spec.options.reply_to { Some(to) } else { None };
        let (queue, sites) = match &send_spec.to {
            Recipients::One(to) => (Some(to.queue()), to.site().into_iter().collect()),
            Recipients::Sites(queue, sites) => (Some(queue), sites.iter().collect()),
            Recipients::All(queue) | Recipients::Any(queue) => (Some(queue), self.machines.keys().collect()),
            // A subscription's queue has its consumer already.
            _ => (None, Vec::new()),
        };
        let at_sites = |queue: &QueueName| {
            sites.iter().map(|&site| Address::new(queue.clone(), Some(site.clone()))).collect()
        };
        let addresses: Vec<_> = queue.map_or(Vec::new(), at_sites);
        for address in addresses.iter().chain(reply_queue) {
            let machines = address.site().and_then(|site| self.machines.get(site));
            for reader in machines.cloned().unwrap_or_default() {
                let Site { spec, app, .. } = &self.sites[reader.0];
                let may_exist =
                    spec.settings.auto_create || spec.settings.queues.contains_key(address.queue());
                let has_consumer =
                    app.consumers.get(address.queue()).is_some_and(|consumer| !consumer.has_left);
                if may_exist && !has_consumer && !address.queue().is_temporary() {
                    self.consume(reader, address.queue(), Behaviour::default());
                }
            }
        }
        let from = self.name(node).clone();
        let serials: Vec<_> =
            (0..send_spec.count).map(|_| self.ledger.submitted(node, &from, send_spec)).collect();
        self.note(node, |_| format!("sends {serials:?} to {} with {:?}", send_spec.to, send_spec.options));
        serials
    }

    /// Builds the batch for messages that were registered together.
    pub(super) fn batch(&mut self, serials: &[Serial]) -> Batch {
        let entry = self.ledger.entry(serials[0]);
        let messages = serials.iter().map(|&serial| self.ledger.entry(serial).content()).collect();
        let dedup_ids = serials.iter().filter(|_| entry.dedup).map(|serial| format!("{serial:?}")).collect();
        let batch = Batch {
            to: entry.recipients.clone(),
            options: entry.options.clone(),
            pipeline: None,
            messages,
            dedup_ids,
        };
        self.indirect(entry.sender, batch)
    }

    /// Submits registered messages to the agent: large bodies by upload, and small ones as one batch.
    pub(super) fn submit(&mut self, node: Node, serials: &[Serial]) {
        let large: Vec<_> =
            serials.iter().filter_map(|&serial| self.ledger.entry(serial).body_parts()).collect();
        if !large.is_empty() {
            return large.into_iter().for_each(|parts| self.upload(node, parts, None));
        }
        let batch = self.batch(serials);
        self.sites[node.0].app.ask(Request::Send(batch), Purpose::Send(serials.to_vec()));
    }

    /// Breaks the application's connection, and opens a new one. If the application `dies`, its consumers also forget
    /// the messages that they were working on.
    pub fn interrupt_app(&mut self, node: Node, dies: bool) {
        self.note(node, |_| if dies { "its consumers die" } else { "its application reconnects" });
        let app = &mut self.sites[node.0].app;
        if dies {
            app.consumers.values_mut().for_each(|consumer| consumer.working.clear());
        }
        if app.connected {
            // The agent may see the new connection before it notices that the old one has closed.
            let gone = Input::ClientGone(app.client());
            let (before, after) = if self.rng.random() { (Some(gone), None) } else { (None, Some(gone)) };
            app.outgoing.extend(before);
            self.connect_app(node);
            after.into_iter().for_each(|gone| self.input(node, gone));
        }
    }

    /// Opens a new connection to the agent, and restores the consumers and unanswered requests on it.
    pub(super) fn connect_app(&mut self, node: Node) {
        self.ledger.connected(node, &self.sites[node.0].spec.name);
        let app = &mut self.sites[node.0].app;
        app.connections += 1;
        app.connected = true;
        let hello = app.next_id();
        app.enqueue(hello, Request::Hello { version: VERSION, session: app.session });
        // Best-effort sends are not repeated: such a message may be lost, but must not be duplicated.
        let is_best_effort = |request: &Request| match request {
            Request::Send(batch) => batch.options.qos == Some(Qos::BestEffort),
            _ => false,
        };
        // Downloads are not repeated either, because the message may have been settled in the meantime.
        let abandoned = std::mem::take(&mut app.abandoned);
        app.unanswered.retain(|id, (request, _)| {
            !is_best_effort(request) && !matches!(request, Request::Download(..)) && !abandoned.contains(id)
        });
        app.unanswered_bytes = app.unanswered.values().map(|(request, _)| body_bytes(request)).sum();
        std::mem::take(&mut app.discarded).into_iter().for_each(|upload| app.discard(upload));
        let again: Vec<_> = app.unanswered.iter().map(|(&id, (request, _))| (id, request.clone())).collect();
        // A temporary queue exists only while it has a consumer, so those consumers go before the repeated requests.
        let queues = app.behaviours().into_iter().map(|(queue, _)| queue);
        let (temporary, lasting): (Vec<_>, Vec<_>) = queues.partition(QueueName::is_temporary);
        temporary.iter().for_each(|queue| app.subscribe(queue));
        again.into_iter().for_each(|(id, request)| app.enqueue(id, request));
        lasting.iter().for_each(|queue| app.subscribe(queue));
        self.flush_requests(node);
    }

    pub(super) fn client_closed(&mut self, node: Node, client: ClientId) {
        if client == self.sites[node.0].app.client() {
            self.ledger.broken(format!(
                "{} closed the connection of a client that kept to the protocol",
                self.sites[node.0].spec.name
            ));
        }
    }

    /// Gives the agent the requests that the application has queued.
    pub(super) fn flush_requests(&mut self, node: Node) {
        while let App { unanswered_bytes: ..UNANSWERED_BYTES, unsent, .. } = &mut self.sites[node.0].app
            && let Some(serials) = unsent.pop_front()
        {
            self.submit(node, &serials);
        }
        for input in std::mem::take(&mut self.sites[node.0].app.outgoing) {
            #[cfg(test)]
            let input = self.tamper.with_input(input);
            self.input(node, input);
        }
    }

    /// Handles an answer from the agent. Answers on an old connection are ignored.
    pub(super) fn answer(&mut self, node: Node, client: ClientId, id: RequestId, answer: Answer) {
        #[cfg(test)]
        let answer = self.tamper.with_answer(answer);
        let site = &mut self.sites[node.0];
        let app = &mut site.app;
        if client != app.client() {
            return;
        }
        match (answer, app.unanswered.get(&id).map(|(_, purpose)| purpose)) {
            (Answer::Notice(Notice::Degraded(unmet, _)), Some(Purpose::Send(serials))) => {
                self.ledger.predicted(serials, unmet.predicted)
            }
            (Answer::Notice(Notice::Waiting(full)), Some(Purpose::Send(serials))) => {
                self.ledger.waiting(serials[0], &full);
                self.observe_full(node);
            }
            (Answer::Notice(Notice::Waiting(_)), _) => self.observe_full(node),
            (Answer::Notice(Notice::Duplicate { .. }), Some(Purpose::Send(_))) => {
                app.duplicates.insert(id);
            }
            (Answer::Welcome { .. } | Answer::Notice(_) | Answer::Withdrawn, _) => {}
            (Answer::Delivered(messages), _) => self.delivered(node, id, messages),
            (Answer::Accepted { offset, count, first }, Some(Purpose::Send(serials))) => {
                let accepted = serials[offset as usize..][..count as usize].to_vec();
                let is_called_duplicate = app.duplicates.remove(&id);
                if let [serial] = serials[..] {
                    self.ledger.check_duplicate(serial, is_called_duplicate);
                }
                if accepted.last() == serials.last() {
                    app.done(id);
                }
                for (places, &serial) in (0..).zip(&accepted) {
                    let request = first.later(places);
                    if self.ledger.accepted(serial, &request) {
                        app.ask(Request::Poll { request, wait: true }, Purpose::Poll(serial));
                    }
                }
                self.note(node, |_| format!("accepts {accepted:?}, from {first:?}"));
            }
            (Answer::Outcome(None), None) => {}
            (answer, _) => match app.take_unanswered(id) {
                Some((request, purpose)) => self.last_answer(node, id, request, purpose, answer),
                None => self.unexpected(node, &answer),
            },
        }
    }

    /// Handles the answer that ends a request.
    fn last_answer(&mut self, node: Node, id: RequestId, request: Request, purpose: Purpose, answer: Answer) {
        let site = &mut self.sites[node.0];
        let has_upload = site.app.uploads.contains_key(&id);
        if !matches!(purpose, Purpose::Poll(_) | Purpose::Download(..)) {
            site.app.forget(id);
        }
        match (purpose, answer) {
            (Purpose::Send(serials), Answer::Refused(refusal)) => {
                self.ledger.refused(&serials, &refusal, site.app.was_provoked(id, &refusal));
                site.app.abandon_pipeline(id, &request);
                self.note(node, |_| format!("refuses {serials:?}: {refusal}"));
            }
            (Purpose::List, Answer::Processed(..)) => {}
            (Purpose::Download(parts, index), Answer::Part(part)) => {
                self.ledger.downloaded(&site.spec.name, parts, index, Some(&part))
            }
            (Purpose::Download(parts, index), Answer::Refused(Refusal::NoSuchBody)) => {
                self.ledger.downloaded(&site.spec.name, parts, index, None)
            }
            (Purpose::Settle(decided), Answer::Settled { lapsed }) => self.settled(node, &decided, &lapsed),
            // The agent no longer has the upload of a large reply, so the consumer sends a small reply instead.
            (Purpose::Settle(decided), Answer::Refused(Refusal::NoSuchBody)) if has_upload => {
                self.settle_leases(node, decided)
            }
            (Purpose::Commit(decided, serial), Answer::Transacted(ids)) => {
                self.settled(node, &decided, &[]);
                self.ledger.accepted(serial, &ids[0]);
            }
            (
                Purpose::Commit(decided, serial),
                Answer::Refused(refusal @ (Refusal::Lapsed | Refusal::Full(_))),
            ) => {
                // A refused transaction has no effect, so the consumer gives its verdicts again without the send.
                self.ledger.transaction_refused(serial, &refusal);
                self.settle_leases(node, decided);
            }
            (Purpose::Poll(serial), Answer::Outcome(Some(mut outcome))) => {
                if let (Some(Outcome { request, .. }), None) = (&outcome.outcome, &outcome.content.large) {
                    site.app.enqueue(id, Request::GotOutcome(request.clone()));
                }
                self.download(node, &mut outcome);
                self.ledger.polled(self.now, serial, &outcome);
                self.note(node, |_| format!("has the outcome of {serial:?}: {:?}", outcome.outcome));
            }
            (Purpose::Poll(serial), Answer::Refused(Refusal::UnknownRequest(_))) => {
                self.ledger.origin_forgot(serial)
            }
            (Purpose::Upload(upload), answer) => self.upload_answered(node, upload, answer),
            (Purpose::Stick(stick), answer) => self.stick_answered(node, stick, answer),
            (Purpose::Command(command), answer) => self.command_answered(node, command, answer),
            (Purpose::ShowDead(letter, retries), answer) => self.dead_shown(node, letter, retries, answer),
            (Purpose::Retry(serial, asked), answer) => self.retry_answered(node, serial, asked, answer),
            (_, answer) => self.unexpected(node, &answer),
        }
    }

    pub(super) fn unexpected(&mut self, node: Node, answer: &Answer) {
        self.ledger.broken(format!(
            "{} gave its application an unexpected answer: {answer:?}",
            self.sites[node.0].spec.name
        ))
    }
}
