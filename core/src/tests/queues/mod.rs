//! Tests of queues and their consumers, in a real core with a virtual clock. This file has the harness, [`Site`].

mod attempts;
mod bulk;
mod ends;
mod offers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use waypost_config::settings::{QueueSettings, Settings};
use waypost_mcl::limits::BATCH;
use waypost_mcl::protocol::{Admin, Answer, Batch, Request, RequestId, Rest, Session, Verdict, View};
use waypost_mcl::trust::Role;
use waypost_mcl::{Content, Lease, Message, Options, Recipients};
use waypost_site::{Identity, MeshKey, Signer};

use crate::memory::MemoryDisk;
use crate::model::{ClientId, Input, Output};
use crate::state_machine::Core;

const SECOND: Duration = Duration::from_secs(1);

/// The request id of each client's only consumer.
const CONSUMER: RequestId = RequestId(0);

/// The client that sends messages and makes administrative requests.
fn operator() -> ClientId {
    ClientId::new(0)
}

/// The work on the store, in rows and kilobytes that are read or written.
#[derive(Clone, Copy, Debug, Default)]
struct Work {
    total: u64,
    /// The most work that one call to the core did.
    longest_step: u64,
}

/// A site with no links.
struct Site {
    core: Core,
    disk: MemoryDisk,
    identity: Arc<Identity>,
    now: Duration,
    numbers: u64,
    answers: BTreeMap<ClientId, Vec<Answer>>,
    work: Work,
}

impl Site {
    /// A site whose queue `q` has these settings.
    fn new(q: QueueSettings) -> Self {
        let mut settings = Settings::with_max_bytes(4 << 30);
        settings.queues.insert("q".parse().unwrap(), q);
        let keys = MeshKey::generate().enrol("hq".parse().unwrap(), Role::Site);
        let identity = Arc::new(Identity::try_from((keys, [7; 32].into())).unwrap());
        Self::start(settings, MemoryDisk::new(), identity, 0)
    }

    fn start(settings: Settings, disk: MemoryDisk, identity: Arc<Identity>, numbers: u64) -> Self {
        let (now, trust) = (Duration::ZERO, Box::new(Signer::new(identity.clone())));
        let core = Core::recover(now, settings, numbers, Box::new(disk.clone()), trust).unwrap();
        let mut site =
            Self { core, disk, identity, now, numbers, answers: BTreeMap::new(), work: Work::default() };
        site.greet(operator());
        site
    }

    /// Kills the agent, and starts it again.
    fn crash(&mut self) {
        *self = Self::start(
            self.core.tx.settings.clone(),
            self.disk.clone(),
            self.identity.clone(),
            self.number(),
        );
    }

    fn number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    fn step<T>(&mut self, call: impl FnOnce(&mut Core, Duration) -> T) -> T {
        let before = self.core.tx.store.work();
        self.now += Duration::from_micros(1);
        let result = call(&mut self.core, self.now);
        let work = self.core.tx.store.work() - before;
        self.work = Work { total: self.work.total + work, longest_step: self.work.longest_step.max(work) };
        result
    }

    fn give(&mut self, input: Input) {
        self.step(|core, now| core.handle(now, input)).unwrap();
    }

    /// Gives the core an input, and lets it do and commit all the work that follows.
    fn feed(&mut self, input: Input) {
        self.give(input);
        self.core.flush();
        self.wait(Duration::ZERO);
    }

    /// Lets time pass, and then lets any bulk work finish.
    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while let Some(output) = self.step(Core::poll_output).unwrap() {
                match output {
                    Output::Write(batch) => {
                        self.disk.apply(&batch);
                        self.give(Input::Committed);
                    }
                    Output::Answer(client, _, answer) => self.answers.entry(client).or_default().push(answer),
                    Output::Drain(client) => self.give(Input::Drained(client)),
                    _ => {}
                }
            }
            let next = self.core.next_wakeup();
            if next > end.max(self.now + SECOND / 1000) {
                self.now = self.now.max(end);
                return;
            }
            self.now = self.now.max(next);
        }
    }

    fn ask(&mut self, client: ClientId, request: Request) {
        let id = RequestId(self.number());
        self.feed(Input::Request(client, id, request));
    }

    /// Sends a request that concerns a client's consumer.
    fn tell(&mut self, client: ClientId, request: Request) {
        self.feed(Input::Request(client, CONSUMER, request));
    }

    fn answers(&mut self, client: ClientId) -> Vec<Answer> {
        self.answers.remove(&client).unwrap_or_default()
    }

    fn greet(&mut self, client: ClientId) {
        let session = Session(u128::from(self.number()).to_le_bytes());
        self.ask(client, Request::Hello { version: 1, session });
        assert!(matches!(self.answers(client)[..], [Answer::Welcome { .. }]));
    }

    /// Connects a new client, with a consumer that has no credit yet.
    fn join(&mut self, queue: &str, lease: Option<Duration>, holding: Vec<Lease>, view: View) -> ClientId {
        let client = ClientId::new(self.number());
        self.greet(client);
        self.tell(client, Request::Consume { queue: queue.parse().unwrap(), lease, holding, view });
        client
    }

    /// Connects a new client that consumes from `q` with plain credit and no offers, as clients of release 0.1.0 do.
    fn consume(&mut self, messages: u32, lease: Option<Duration>) -> ClientId {
        let client = self.join("q", lease, Vec::new(), View::default());
        self.tell(client, Request::Credit { messages, bytes: u32::MAX });
        client
    }

    /// The messages that a client has been sent since its answers were last taken.
    fn received(&mut self, client: ClientId) -> Vec<(Lease, Message)> {
        let messages = |answer| match answer {
            Answer::Delivered(messages) | Answer::Offered(messages) => messages,
            _ => Vec::new(),
        };
        self.answers(client).into_iter().flat_map(messages).collect()
    }

    fn settle(&mut self, client: ClientId, messages: &[(Lease, Message)], verdict: &Verdict) {
        for messages in messages.chunks(BATCH) {
            self.ask(
                client,
                Request::Settle(messages.iter().map(|it| (it.0.clone(), verdict.clone())).collect()),
            );
        }
    }

    /// Sends each batch as a run of its own.
    fn send<'a>(
        &mut self,
        to: &Recipients,
        options: &Options,
        batches: impl IntoIterator<Item = &'a [Content]>,
    ) {
        for messages in batches {
            let (to, options, messages) = (to.clone(), options.clone(), messages.to_vec());
            let request =
                Request::Send(Batch { to, options, pipeline: None, messages, dedup_ids: Vec::new() });
            let id = RequestId(self.number());
            self.give(Input::Request(operator(), id, request));
            if self.core.is_congested() {
                self.wait(Duration::ZERO);
            }
        }
        self.wait(Duration::ZERO);
        let answers = self.answers(operator());
        assert!(matches!(answers.last(), Some(Answer::Accepted { .. })), "{answers:?}");
    }

    /// Sends the numbers below `count` to `q`, with `in_each_run` of them in each run.
    fn send_numbers(&mut self, count: usize, in_each_run: usize, options: &Options) {
        let messages: Vec<_> = (0..count).map(|number| Content::from(number.to_string())).collect();
        self.send(&"q".parse().unwrap(), options, messages.chunks(in_each_run));
    }

    /// Repeats an administrative request until it is done. Returns how many messages it processed.
    fn admin(&mut self, request: &Admin) -> u64 {
        let mut total = 0;
        loop {
            self.ask(operator(), Request::Admin(request.clone()));
            match self.answers(operator())[..] {
                [Answer::Processed(count, Rest::Done)] => return total + count,
                [Answer::Processed(count, _)] => total += count,
                ref other => panic!("{other:?}"),
            }
        }
    }

    fn ready(&self, queue: &str) -> u64 {
        self.core.broker.mailboxes.queues.ready(&queue.parse().unwrap())
    }

    fn dead(&self) -> u64 {
        self.core.status().dead
    }

    /// The kinds of the findings that `waypost doctor` reports about consumers and their filters.
    fn findings(&mut self) -> Vec<String> {
        self.ask(operator(), Request::Admin(Admin::Checkup));
        let Some(Answer::Checkup(checkup)) = self.answers(operator()).pop() else {
            panic!("there is no checkup")
        };
        let kinds = checkup.health.findings.into_iter().map(|finding| finding.kind);
        kinds.filter(|kind| kind.starts_with("consumer") || kind.starts_with("filter")).collect()
    }
}

fn number((_, message): &(Lease, Message)) -> usize {
    str::from_utf8(message.body()).unwrap().parse().unwrap()
}

fn numbers(messages: &[(Lease, Message)]) -> Vec<usize> {
    messages.iter().map(number).collect()
}
