//! The seed scripts for the targets that drive a core.
//!
//! Each workload runs on a mesh of three sites in a line, `a`, `b` and `c`, and the steps at each site are recorded as
//! one seed. Together the workloads use every client feature.

use std::num::{NonZeroU32, NonZeroU64};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use waypost_mcl::access::{Grant, Revocation};
use waypost_mcl::health::FleetTargets;
use waypost_mcl::protocol::{Admin, Answer, Batch, Peek, Request, RequestId, Selection, Verdict, View};
use waypost_mcl::{
    Ack, Budget, Content, Due, LargeBody, Lease, LinkPolicy, Message, MessageId, Offset, Options, Priority,
    Qos, Recipients, ReplyTo, Subscription, wire,
};

use super::{REMOTE_CLIENT, Site, Step, trust};

const A: u8 = 0;
const B: u8 = 1;
const C: u8 = 2;

const MINUTE: Duration = Duration::from_secs(60);

const WORKLOADS: [fn(&mut Mesh); 7] = [calls, outage, topics, large, limits, administration, offline];

struct Mesh {
    sites: [(Site, Vec<Step>); 3],
    requests: u64,
}

fn parse<T: FromStr>(text: &str) -> T {
    text.parse().ok().unwrap()
}

fn batch(to: Recipients, count: usize, set: impl FnOnce(&mut Options)) -> Batch {
    let mut options = Options::default();
    set(&mut options);
    let content = Content::new(r#"{"n":1}"#).with_header("unit", "C");
    Batch { to, options, pipeline: None, messages: vec![content; count], dedup_ids: Vec::new() }
}

impl Mesh {
    fn after(workload: fn(&mut Self)) -> Self {
        let mut mesh = Self { sites: [A, B, C].map(|number| (Site::new(number), Vec::new())), requests: 0 };
        workload(&mut mesh);
        mesh
    }

    fn site(&mut self, number: u8) -> &mut Site {
        &mut self.sites[usize::from(number)].0
    }

    fn record(&mut self, at: u8, step: Step) {
        self.site(at).take(&step).unwrap();
        self.sites[usize::from(at)].1.push(step);
    }

    fn carry(&mut self) {
        while let Some(from) = (A..=C).find(|&from| !self.site(from).frames.is_empty()) {
            for (to, frame) in std::mem::take(&mut self.site(from).frames) {
                self.record(to, Step::Frame(from, frame));
            }
        }
    }

    fn wait(&mut self, millis: u32) {
        (A..=C).for_each(|at| self.record(at, Step::Wait(millis)));
        self.carry();
    }

    fn link(&mut self, end: u8) {
        let budget = Budget { bytes: NonZeroU64::new(1 << 30).unwrap(), period: 60 * MINUTE };
        let metered =
            LinkPolicy { rate: NonZeroU64::new(1 << 20), budget: Some(budget), ..LinkPolicy::default() };
        let policy = if end == C { metered } else { LinkPolicy::default() };
        for (at, to) in [(B, end), (end, B)] {
            let epoch = self.site(to).core().unwrap().epoch();
            self.record(at, Step::Link(to, wire::encode(&(epoch, NonZeroU32::MIN, &policy))));
        }
        self.carry();
        self.wait(1500);
    }

    fn unlink(&mut self, end: u8) {
        self.record(B, Step::Unlink(end));
        self.record(end, Step::Unlink(B));
    }

    fn join(&mut self) {
        self.link(A);
        self.link(C);
    }

    /// Sends a request under the id of the previous one, and returns the latest answer with that id.
    fn add(&mut self, at: u8, client: u8, request: Request) -> Option<Answer> {
        let id = RequestId(self.requests);
        self.record(at, Step::Request(client, wire::encode(&(id, request))));
        self.carry();
        self.site(at).answers.iter().rfind(|answer| answer.0 == id).map(|answer| answer.1.clone())
    }

    fn ask(&mut self, at: u8, request: Request) -> Option<Answer> {
        self.requests += 1;
        self.add(at, 0, request)
    }

    fn admin(&mut self, at: u8, requests: impl IntoIterator<Item = Admin>) {
        requests.into_iter().for_each(|admin| drop(self.ask(at, Request::Admin(admin))));
    }

    #[track_caller]
    fn send(&mut self, at: u8, batch: Batch) -> MessageId {
        match self.ask(at, Request::Send(batch)) {
            Some(Answer::Accepted { first, .. }) => first,
            other => panic!("unexpected answer to a send: {other:?}"),
        }
    }

    #[track_caller]
    fn consume(&mut self, at: u8, queue: &str, view: View) -> Vec<(Lease, Message)> {
        let lease = view.peek.is_none().then_some(MINUTE);
        self.ask(at, Request::Consume { queue: parse(queue), lease, holding: Vec::new(), view });
        match self.add(at, 0, Request::Credit { messages: 4, bytes: 9999 }) {
            Some(Answer::Delivered(messages)) => messages,
            other => panic!("unexpected answer to the consumer of {queue}: {other:?}"),
        }
    }
}

fn calls(mesh: &mut Mesh) {
    mesh.join();
    let call = |to| batch(parse(to), 4, |options| options.reply_to = Some(ReplyTo::Caller));
    let first = mesh.send(A, Batch { pipeline: Some(1), ..call("work@b") });
    mesh.send(B, Batch { dedup_ids: ["1", "2", "3", "1"].map(String::from).into(), ..call("work@c") });
    for priority in [Priority::Low, Priority::High] {
        let set = |it: &mut Options| (it.priority, it.order_key) = (Some(priority), Some("key".into()));
        mesh.send(A, batch(parse("work@c"), 1, set));
    }
    mesh.ask(A, Request::Confirm { first: first.clone(), count: 4, ack: Ack::Delivered });
    mesh.ask(A, Request::Poll { request: first, wait: true });
    mesh.wait(100);
    let leases = mesh.consume(B, "work", View::default()).into_iter().map(|it| it.0);
    let verdicts =
        [Verdict::Reply("done".into()), Verdict::Reject("no".into()), Verdict::Extend(MINUTE), Verdict::Nack];
    mesh.ask(B, Request::Settle(leases.zip(verdicts).collect()));
    let verdicts =
        mesh.consume(C, "work", View::default()).into_iter().map(|it| (it.0, Verdict::Ack)).collect();
    mesh.ask(C, Request::Transaction { verdicts, sends: vec![batch(parse("work@b"), 1, |_| {})] });
    mesh.ask(C, Request::Forget(vec![RequestId(mesh.requests)]));
    mesh.wait(100);
}

fn outage(mesh: &mut Mesh) {
    mesh.join();
    mesh.unlink(C);
    for from in [A, B] {
        let id = mesh.send(
            from,
            batch(parse("work@c"), 2, |it| it.route.via = vec![parse("b"); usize::from(from == A)]),
        );
        mesh.send(from, batch(parse("brief@c"), 2, |it| it.ttl = Some(MINUTE)));
        mesh.send(from, batch(parse("later@b"), 1, |it| it.due = Some(Due::After(60 * MINUTE))));
        for request in [Request::Trace(id.clone(), None), Request::Cancel(id), Request::Ping(parse("c"))] {
            mesh.ask(from, request);
        }
    }
    mesh.send(B, batch(parse("work@nowhere"), 1, |_| {}));
    mesh.wait(70_000);
    mesh.link(C);
    mesh.admin(B, [Admin::ListDead, Admin::RetryDead].map(|admin| admin(Selection::default())));
    mesh.unlink(C);
    mesh.admin(B, [Admin::Redirect { from: parse("nowhere"), to: parse("c") }]);
    mesh.send(A, batch(parse("work@c"), 2, |_| {}));
}

fn topics(mesh: &mut Mesh) {
    mesh.join();
    let subscription = Subscription::new(parse("news"), parse("t.#"), Some("body.n > 0".into()));
    let value =
        || batch(Recipients::Subscribers(parse("t.x")), 1, |it| (it.retain, it.supersede) = (true, true));
    mesh.send(A, value());
    [B, C].into_iter().for_each(|at| mesh.admin(at, [Admin::Subscribe(subscription.clone())]));
    mesh.wait(1500);
    mesh.send(A, value());
    mesh.send(B, value());
    mesh.admin(A, [Admin::SetList(parse("some"), vec![parse("b"), parse("c")]), Admin::Lists]);
    for to in ["work@all", "work@list:some", "work@b,c", "prices@any"] {
        mesh.send(A, batch(parse(to), 1, |_| {}));
    }
    mesh.send(A, batch(parse("work@b,c"), 2, |it| it.qos = Some(Qos::BestEffort)));
    mesh.send(A, batch(parse("work@b"), 1, |it| it.qos = Some(parse("gold"))));
    let retained =
        Admin::Retained { pattern: parse("#"), filter: Some("header.unit = 'C'".into()), after: None };
    mesh.admin(B, [retained, Admin::Unsubscribe(subscription)]);
    mesh.wait(100);
}

fn large(mesh: &mut Mesh) {
    mesh.join();
    for to in ["work@b,c", "work@nowhere"] {
        let (upload, mut handle) = (mesh.requests, 0);
        for index in 0..2 {
            let part = Request::Upload { upload, size: Some(400), index, data: vec![7; 200].into() };
            let Some(Answer::Uploaded(given)) = mesh.ask(A, part) else { panic!("the upload was refused") };
            handle = given;
        }
        let mut content = Content::default();
        content.large =
            Some(Box::new(LargeBody { size: 400, hash: blake3::hash(&[7; 400]).into(), parts: 2, handle }));
        mesh.send(A, Batch { messages: vec![content], ..batch(parse(to), 0, |_| {}) });
    }
    mesh.wait(100);
    let (lease, message) = mesh.consume(B, "work", View::default()).remove(0);
    mesh.ask(B, Request::Download(*message.content.large.unwrap(), 1));
    mesh.admin(B, [Admin::ShowLeased(lease)]);
    mesh.ask(B, Request::Upload { upload: 0, size: None, index: 0, data: "part".into() });
    mesh.ask(B, Request::Discard(0));
    // A body that does not compress crosses a new link in pieces.
    let mut noise = vec![0; 2500];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    mesh.send(A, Batch { messages: vec![Content::new(noise)], ..batch(parse("work@b"), 0, |_| {}) });
}

fn limits(mesh: &mut Mesh) {
    mesh.join();
    for to in ["small@b", "small@b", "small@b", "latest@b", "log@b", "log@b"] {
        mesh.send(A, batch(parse(to), 2, |_| {}));
    }
    mesh.ask(B, Request::Send(batch(parse("small"), 1, |_| {})));
    mesh.add(B, 0, Request::Withdraw);
    let leases = mesh.consume(B, "small", View::default()).into_iter().map(|it| it.0);
    mesh.add(B, 0, Request::Pause);
    mesh.ask(B, Request::Settle(leases.zip([Verdict::Ack, Verdict::Retry]).collect()));
    let open = |offset| Admin::OpenQueue { queue: parse("log~g"), offset: Some(offset) };
    mesh.admin(B, [Offset::Time(SystemTime::UNIX_EPOCH), Offset::At(1)].map(open));
    mesh.consume(B, "log~g", View { filter: Some("body.n = 1".into()), peek: None });
    mesh.consume(
        B,
        "log",
        View { filter: None, peek: Some(Peek { from: Some(Offset::Start), ..Peek::default() }) },
    );
    mesh.record(B, Step::Leave(0));
    mesh.wait(100);
}

fn administration(mesh: &mut Mesh) {
    mesh.join();
    mesh.requests += 1;
    mesh.add(
        B,
        REMOTE_CLIENT,
        Request::Send(batch(parse("work@a"), 1, |it| it.reply_to = Some(ReplyTo::Caller))),
    );
    mesh.add(B, 2, Request::ActFor(Grant { who: "token".into(), limit: None }));
    mesh.admin(
        B,
        [
            Admin::Fleet(FleetTargets::Due),
            Admin::Checkup,
            Admin::Sites,
            Admin::Links,
            Admin::Membership,
            Admin::Reload,
        ],
    );
    mesh.wait(1500);
    mesh.admin(
        B,
        [Admin::ListReplies, Admin::ForgetReplies, Admin::PurgeDead].map(|admin| admin(Selection::default())),
    );
    let revocation = Revocation { name: parse("c"), below: 1, replaced: false, spared: Vec::new() };
    mesh.admin(
        A,
        [
            Admin::PurgeQueue { queue: parse("work"), delete: true },
            Admin::Enrol(vec![wire::encode(&revocation)]),
        ],
    );
    mesh.admin(B, [Admin::Fleet(FleetTargets::Site(parse("a"))), Admin::Drain(true)]);
    mesh.admin(B, [Admin::PauseLink { name: parse("a"), paused: true }]);
    mesh.record(B, Step::Restart);
    mesh.ask(B, Request::Status);
    mesh.ask(B, Request::Routes);
}

fn offline(mesh: &mut Mesh) {
    for (from, to) in [(A, B), (B, A), (A, B)] {
        let site = trust::member(to).name;
        mesh.send(from, batch(parse(&format!("work@{site}")), 2, |it| it.ttl = Some(MINUTE)));
        mesh.wait(100);
        let Some(Answer::Exported { page, .. }) =
            mesh.ask(from, Request::Export { site, from: Bytes::new() })
        else {
            panic!("the export was refused")
        };
        mesh.record(to, Step::Import(page));
    }
    mesh.consume(B, "work", View::default());
}

/// Makes a site read and use everything that it has stored.
fn read_everything(mesh: &mut Mesh, at: u8) {
    mesh.join();
    for queue in ["work", "small", "later", "news", "log~g"] {
        mesh.ask(
            at,
            Request::Consume { queue: parse(queue), lease: None, holding: Vec::new(), view: View::default() },
        );
        mesh.add(at, 0, Request::Credit { messages: 9, bytes: 9999 });
    }
    mesh.ask(at, Request::Status);
    mesh.admin(at, [Admin::ListReplies, Admin::RetryDead].map(|admin| admin(Selection::default())));
    mesh.admin(at, [Admin::Checkup, Admin::Links]);
    mesh.wait(u32::MAX);
}

fn scripts_of(workload: fn(&mut Mesh)) -> [Vec<u8>; 3] {
    Mesh::after(workload).sites.map(|(site, steps)| wire::encode(&(site.number, steps)).into())
}

pub(crate) fn scripts() -> Vec<Vec<u8>> {
    WORKLOADS.into_iter().flat_map(scripts_of).collect()
}

pub(crate) fn sticks() -> Vec<Vec<u8>> {
    scripts_of(offline)[..2].into()
}

pub(crate) fn answers() -> Vec<Vec<u8>> {
    let sites = WORKLOADS.into_iter().flat_map(|workload| Mesh::after(workload).sites);
    sites.flat_map(|(site, _)| site.answers).map(|answer| wire::encode(&answer).into()).collect()
}

/// The rows, with their checksums, that the `limits` workload leaves at site `b`.
pub(crate) fn rows() -> Vec<(Bytes, Bytes)> {
    Mesh::after(limits).site(B).disk.rows()
}

/// Scripts that write the rows which a workload leaves at a site, and then make the site read them all.
pub(crate) fn stores() -> Vec<Vec<u8>> {
    let script = |workload, at: u8| {
        let mut mesh = Mesh::after(workload);
        mesh.wait(1500);
        let rows = mesh.site(at).disk.rows();
        mesh.sites[usize::from(at)] = (Site::new(at), Vec::new());
        rows.into_iter().for_each(|(key, row)| mesh.record(at, Step::Row(key, row.slice(..row.len() - 4))));
        read_everything(&mut mesh, at);
        wire::encode(&(at, &mesh.sites[usize::from(at)].1)).into()
    };
    WORKLOADS.into_iter().flat_map(|workload| [script(workload, A), script(workload, B)]).collect()
}
