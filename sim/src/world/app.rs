//! The application at each site. It speaks the client protocol, and outlives its agent as a client does.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::RngExt;
use waypost_agent::core::{ClientId, Input};
use waypost_mcl::protocol::{Answer, Batch, Request, RequestId, Session, VERSION};
use waypost_mcl::{Address, DeadLetter, Notice, Options, Qos, QueueName, Recipients, Refusal, ReplyTo};

use super::consumers::{Consumer, Decided};
use super::large::Upload;
use super::site::Site;
use super::{Errand, Habit, Node, StickNo, World};
use crate::ledger::{Parts, Serial};

/// Messages to send.
#[derive(Clone, Debug)]
pub struct Order {
    /// Where they go. An address names its site.
    pub to: Recipients,
    /// How they go.
    pub options: Options,
    /// How many they are.
    pub count: usize,
    /// The bytes in each. The ledger's mark makes that at least 16.
    pub size: usize,
    /// The bytes in each part, if they are uploaded as large bodies.
    pub part_size: Option<usize>,
    /// The bytes in each reply, if they are requests. A large request's reply of over 256 bytes is large too.
    pub reply_size: usize,
    /// Whether each has a dedup id.
    pub dedup: bool,
}

impl Order {
    /// One small message with the default options.
    pub fn plain(to: Recipients) -> Self {
        Self {
            to,
            options: Options::default(),
            count: 1,
            size: 16,
            part_size: None,
            reply_size: 8,
            dedup: false,
        }
    }
}

/// Why the application has made a request.
pub(super) enum Purpose {
    Send(Vec<Serial>),
    Settle(Vec<Decided>),
    Poll(Serial),
    /// The same as for settling, and the message that is sent with the verdicts.
    Commit(Vec<Decided>, Serial),
    Errand(Errand),
    /// A dead letter that has been listed, and whether to retry it once its message is known.
    ShowDead(DeadLetter, bool),
    /// The entry of a dead letter, and when its retry was first asked for.
    Retry(Serial, Duration),
    Upload(Upload),
    /// A large body, and the index of a part.
    Download(Parts, u32),
    Stick(StickNo),
    List,
}

pub(super) struct App {
    session: Session,
    connections: u64,
    connected: bool,
    requests: u64,
    pub(super) unanswered: BTreeMap<RequestId, (Request, Purpose)>,
    pub(super) consumers: BTreeMap<QueueName, Consumer>,
    /// The sends that it has spoilt or given up on, so that their agent rightly refuses them.
    pub(super) provoked: BTreeSet<RequestId>,
    /// The sends that follow a refused one in its pipeline. A client does not repeat them on a new connection.
    pub(super) abandoned: BTreeSet<RequestId>,
    /// The open sends that their agent has called duplicates.
    duplicates: BTreeSet<RequestId>,
    /// The upload that each open send or verdict names.
    pub(super) uploads: BTreeMap<RequestId, u64>,
    /// No answer says that one is gone, so each connection says it again.
    discarded: Vec<u64>,
    to_say: Vec<Input>,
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
            to_say: Vec::new(),
        }
    }

    /// The requests that wait for an answer. A poll is left out, since the ledger knows whether it is owed one.
    pub(super) fn waiting(&self) -> impl Iterator<Item = &Request> {
        self.unanswered.values().map(|(request, _)| request).filter(|it| !matches!(it, Request::Poll { .. }))
    }

    pub(super) fn stop_polling(&mut self) {
        let polls: Vec<_> =
            self.unanswered.extract_if(.., |_, (_, purpose)| matches!(purpose, Purpose::Poll(_))).collect();
        polls.into_iter().for_each(|(id, _)| self.say(id, Request::Withdraw));
    }

    pub(super) fn disconnect(&mut self) {
        self.connected = false;
        self.to_say.clear();
    }

    fn client(&self) -> ClientId {
        ClientId::new(self.connections)
    }

    pub(super) fn next_id(&mut self) -> RequestId {
        self.requests += 1;
        RequestId(self.requests)
    }

    pub(super) fn say(&mut self, id: RequestId, request: Request) {
        if self.connected {
            self.to_say.push(Input::Request(self.client(), id, request));
        }
    }

    pub(super) fn ask(&mut self, request: Request, purpose: Purpose) -> RequestId {
        let id = self.next_id();
        self.say(id, request.clone());
        self.unanswered.insert(id, (request, purpose));
        id
    }

    /// A request has had its last answer.
    pub(super) fn done(&mut self, id: RequestId) {
        self.unanswered.remove(&id);
        self.forget(id);
    }

    fn forget(&mut self, id: RequestId) {
        self.say(id, Request::Forget(vec![id]));
        self.uploads.remove(&id).into_iter().for_each(|upload| self.discard(upload));
    }

    pub(super) fn discard(&mut self, upload: u64) {
        let id = self.next_id();
        self.say(id, Request::Discard(upload));
        self.discarded.push(upload);
    }
}

impl World {
    /// Has a machine's application send messages, as soon as its agent takes them. Their queue gets a
    /// consumer with the default habit, if it has none and is not temporary.
    pub fn send(&mut self, node: Node, order: &Order) -> Vec<Serial> {
        let serials = self.order(node, order);
        serials.chunks(waypost_mcl::limits::BATCH).for_each(|serials| self.hand_in(node, serials));
        self.speak(node);
        serials
    }

    /// Enters messages in the ledger, and sees that their queues have consumers.
    pub(super) fn order(&mut self, node: Node, order: &Order) -> Vec<Serial> {
        let replies = if let Some(ReplyTo::Queue(to)) = &order.options.reply_to { Some(to) } else { None };
        let (queue, sites) = match &order.to {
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
        for address in addresses.iter().chain(replies) {
            for reader in address.site().and_then(|site| self.machines.get(site)).cloned().unwrap_or_default()
            {
                let Site { spec, app, .. } = &self.sites[reader.0];
                let may_exist =
                    spec.settings.auto_create || spec.settings.queues.contains_key(address.queue());
                let is_read = app.consumers.get(address.queue()).is_some_and(|consumer| !consumer.has_left);
                if may_exist && !is_read && !address.queue().is_temporary() {
                    self.consume(reader, address.queue(), Habit::default());
                }
            }
        }
        let from = self.name(node).clone();
        let serials: Vec<_> = (0..order.count).map(|_| self.ledger.ordered(node, &from, order)).collect();
        self.note(node, |_| format!("sends {serials:?} to {} with {:?}", order.to, order.options));
        serials
    }

    /// The batch of some messages of one order.
    pub(super) fn batch(&mut self, serials: &[Serial]) -> Batch {
        let entry = self.ledger.entry(serials[0]);
        let messages = serials.iter().map(|&serial| self.ledger.entry(serial).content()).collect();
        let dedup_ids = serials.iter().filter(|_| entry.dedup).map(|serial| format!("{serial:?}")).collect();
        let batch = Batch {
            to: entry.ordered_to.clone(),
            options: entry.options.clone(),
            pipeline: None,
            messages,
            dedup_ids,
        };
        self.indirect(entry.sender, batch)
    }

    pub(super) fn hand_in(&mut self, node: Node, serials: &[Serial]) {
        let large: Vec<_> =
            serials.iter().filter_map(|&serial| self.ledger.entry(serial).body_parts()).collect();
        if !large.is_empty() {
            return large.into_iter().for_each(|parts| self.upload(node, parts, None));
        }
        let batch = self.batch(serials);
        self.sites[node.0].app.ask(Request::Send(batch), Purpose::Send(serials.to_vec()));
    }

    /// Breaks the application's connection. If it `dies`, it also forgets the messages that it held.
    pub fn interrupt_app(&mut self, node: Node, dies: bool) {
        self.note(node, |_| if dies { "its consumers die" } else { "its application reconnects" });
        let app = &mut self.sites[node.0].app;
        if dies {
            app.consumers.values_mut().for_each(|consumer| consumer.working.clear());
        }
        if app.connected {
            // The agent may hear of the new connection before it misses the old.
            let gone = Input::ClientGone(app.client());
            let (before, after) = if self.rng.random() { (Some(gone), None) } else { (None, Some(gone)) };
            app.to_say.extend(before);
            self.connect_app(node);
            after.into_iter().for_each(|gone| self.input(node, gone));
        }
    }

    pub(super) fn connect_app(&mut self, node: Node) {
        self.ledger.connected(node, &self.sites[node.0].spec.name);
        let app = &mut self.sites[node.0].app;
        app.connections += 1;
        app.connected = true;
        let hello = app.next_id();
        app.say(hello, Request::Hello { version: VERSION, session: app.session });
        // What is best effort may be dropped, but not doubled.
        let fleeting = |request: &Request| matches!(request, Request::Send(batch) if batch.options.qos == Some(Qos::BestEffort));
        // A message that was being read may have been settled since.
        let abandoned = std::mem::take(&mut app.abandoned);
        app.unanswered.retain(|id, (request, _)| {
            !fleeting(request) && !matches!(request, Request::Download(..)) && !abandoned.contains(id)
        });
        std::mem::take(&mut app.discarded).into_iter().for_each(|upload| app.discard(upload));
        let again: Vec<_> = app.unanswered.iter().map(|(&id, (request, _))| (id, request.clone())).collect();
        // The consumer of a temporary queue was there before any request that needs the queue.
        let queues = app.habits().into_iter().map(|(queue, _)| queue);
        let (temporary, lasting): (Vec<_>, Vec<_>) = queues.partition(QueueName::is_temporary);
        temporary.iter().for_each(|queue| app.subscribe(queue));
        again.into_iter().for_each(|(id, request)| app.say(id, request));
        lasting.iter().for_each(|queue| app.subscribe(queue));
        self.speak(node);
    }

    pub(super) fn client_closed(&mut self, node: Node, client: ClientId) {
        if client == self.sites[node.0].app.client() {
            self.ledger
                .broken(format!("{} closed an honest client's connection", self.sites[node.0].spec.name));
        }
    }

    /// Passes on what the application has to say.
    pub(super) fn speak(&mut self, node: Node) {
        for input in std::mem::take(&mut self.sites[node.0].app.to_say) {
            #[cfg(test)]
            let input = self.tamper.with_input(input);
            self.input(node, input);
        }
    }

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
                self.ledger.waiting(serials[0], &full)
            }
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
            (answer, _) => match app.unanswered.remove(&id) {
                Some((request, purpose)) => self.last_answer(node, id, request, purpose, answer),
                None => self.unexpected(node, &answer),
            },
        }
    }

    /// Takes the answer that ends a request.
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
            (Purpose::List, Answer::Tended(..)) => {}
            (Purpose::Download(parts, index), Answer::Part(part)) => {
                self.ledger.downloaded(&site.spec.name, parts, index, Some(&part))
            }
            (Purpose::Download(parts, index), Answer::Refused(Refusal::NoSuchBody)) => {
                self.ledger.downloaded(&site.spec.name, parts, index, None)
            }
            (Purpose::Settle(decided), Answer::Settled { lapsed }) => self.settled(node, &decided, &lapsed),
            // The upload of a large reply is gone, so the consumer gives a small one.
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
                // None of it was done, so the verdicts are given by themselves.
                self.ledger.transaction_refused(serial, &refusal);
                self.settle_leases(node, decided);
            }
            (Purpose::Poll(serial), Answer::Outcome(Some(mut outcome))) => {
                self.download(node, &mut outcome);
                self.ledger.polled(self.now, serial, &outcome);
                self.note(node, |_| format!("has the outcome of {serial:?}: {:?}", outcome.outcome));
            }
            (Purpose::Poll(serial), Answer::Refused(Refusal::UnknownRequest(_))) => {
                self.ledger.disowned(serial)
            }
            (Purpose::Upload(upload), answer) => self.upload_answered(node, upload, answer),
            (Purpose::Stick(stick), answer) => self.stick_answered(node, stick, answer),
            (Purpose::Errand(errand), answer) => self.errand_answered(node, errand, answer),
            (Purpose::ShowDead(letter, retries), answer) => self.dead_shown(node, letter, retries, answer),
            (Purpose::Retry(serial, asked), answer) => self.retry_answered(node, serial, asked, answer),
            (_, answer) => self.unexpected(node, &answer),
        }
    }

    pub(super) fn unexpected(&mut self, node: Node, answer: &Answer) {
        self.ledger.broken(format!("{} answered its application {answer:?}", self.sites[node.0].spec.name))
    }
}
