//! A member that floods or lies, against a real core. Each test counts what the core has let it have.

mod lanes;
mod memory;
mod room;
mod steps;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use waypost_mcl::access::{Holder, Lineage};
use waypost_mcl::protocol::{Answer, Batch, Request, RequestId, Session, VERSION};
use waypost_mcl::{Content, LinkPolicy, Options, Priority, wire};
use waypost_routing::{Epoch, SiteName};

use super::frame::Frame;
use super::parcel::{Journey, Kind, Label, LaneId, Letter, Mailbox, Messages, Probe, Signed, Standing};
use super::relay::{Slot, Transfer};
use super::store::Table;
use super::{
    ClientId, Core, Input, LinkId, Member, Output, Peer, Purpose, Settings, Statement, StoreError, Tables,
    Trust,
};
use crate::memory::MemoryDisk;

const ROOM: u64 = 1 << 20;
const FRESH: Standing = Standing { floor: 0, follows: None };
const PROBE: Probe =
    Probe { number: 1, end: 0, standing: FRESH, forgotten: false, abandoned: false, releases: false };

fn member(name: &str) -> Member {
    let (name, key): (SiteName, [u8; 32]) = (name.parse().unwrap(), blake3::hash(name.as_bytes()).into());
    let holder = Holder { name: name.clone(), key, generation: 0, id: *key.first_chunk().unwrap() };
    Member { name, lineage: Lineage { issuers: [].into(), holder }, leaf: false }
}

/// A signature is the name of its signer, and every revocation is the mesh key's.
struct ByName(Member);

impl Trust for ByName {
    fn member(&self) -> &Member {
        &self.0
    }
    fn sign(&self, _: Purpose, _: &[u8]) -> Bytes {
        self.0.name.to_string().into()
    }
    fn verify(&mut self, _: Purpose, _: &[u8], signature: &[u8]) -> Option<Member> {
        str::from_utf8(signature).ok().map(member)
    }
    fn read(&self, paper: &[u8]) -> Option<Statement> {
        wire::decode_known(paper).ok().map(|revocation| Statement::Revocation(revocation, Vec::new()))
    }
    fn seal(&self, _: Option<&Holder>, _: &[u8]) -> Bytes {
        unreachable!("no test here has a stick")
    }
    fn unseal(&self, _: &[u8]) -> Option<Bytes> {
        unreachable!("no test here has a stick")
    }
}

/// A disk that counts the rows that it is asked for.
struct Counted(MemoryDisk, Rc<Cell<u64>>);

impl Tables for Counted {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.1.update(|reads| reads + 1);
        self.0.get(key)
    }
    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        self.0.scan(from, to, limit)
    }
}

fn lane(index: u64) -> LaneId {
    LaneId { epoch: Epoch::from_bits(7), index }
}

/// A label of `liar`, for `QUEUE@SITE`.
fn label(to: &str, index: u64, kind: Kind) -> Label {
    let (queue, site) = to.split_once('@').unwrap();
    let (from, to) = ("liar".parse().unwrap(), site.parse().unwrap());
    let mailbox = Mailbox::Queue(queue.parse().unwrap());
    Label { from, to, lane: lane(index), mailbox, priority: Priority::Normal, kind, given_up: 0..0 }
}

fn letter(size: usize) -> Letter {
    Letter { content: Content::new(vec![0; size]), ..Letter::default() }
}

/// The body that holds these letters, and what a label would say of it.
fn pack(first: u64, letters: &[Letter]) -> (Messages, Bytes) {
    let body = Bytes::from(Letter::write_all(letters));
    let (count, hash) = (letters.len() as u32, blake3::hash(&body).into());
    (
        Messages {
            first,
            count,
            hash,
            ttl: None,
            edition: None,
            span: None,
            awaited: false,
            standing: FRESH,
        },
        body,
    )
}

/// The same label, of an honest member.
fn honest(label: Label) -> Label {
    Label { from: "honest".parse().unwrap(), ..label }
}

fn signed(label: &Label) -> Signed {
    Signed { data: wire::encode(label), signature: label.from.to_string().into() }
}

/// The site `victim`, with one client, and a link to `liar`, which takes no parcel.
struct Victim {
    core: Core,
    disk: MemoryDisk,
    reads: Rc<Cell<u64>>,
    now: Duration,
    requests: u64,
}

impl Victim {
    const CLIENT: u64 = 1;
    const LINK: u64 = 1;

    fn new(configure: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::with_room(ROOM);
        (settings.limits.reserve_bytes, settings.limits.compresses) = (ROOM / 4, false);
        configure(&mut settings);
        Self::start(settings, MemoryDisk::new(), 0)
    }

    fn start(settings: Settings, disk: MemoryDisk, seed: u64) -> Self {
        let (now, trust) = (Duration::ZERO, Box::new(ByName(member("victim"))));
        let reads = Rc::default();
        let tables = Box::new(Counted(disk.clone(), Rc::clone(&reads)));
        let core = Core::recover(now, settings, seed, tables, trust).unwrap();
        let mut victim = Self { core, disk, reads, now, requests: 0 };
        let peer = Peer {
            member: member("liar"),
            epoch: lane(0).epoch,
            dialled: false,
            cost: 1,
            timetable: None,
            policy: LinkPolicy::default(),
            address: None,
            transport: "test",
        };
        victim.feed(Input::LinkUp(LinkId::new(Self::LINK), peer));
        victim.ask(Request::Hello { version: VERSION, session: Session([seed as u8; 16]) });
        victim
    }

    fn restart(self) -> Self {
        Self::start(self.core.cx.settings.clone(), self.disk, 1)
    }

    fn feed(&mut self, input: Input) {
        self.core.handle(self.now, input).unwrap();
    }

    /// Gives the core a frame, and does not poll it.
    fn hear(&mut self, frame: &Frame) {
        self.feed(Input::Frame(LinkId::new(Self::LINK), wire::encode(frame)));
    }

    /// Lets the core do and commit all that is due. Returns its other outputs.
    fn settle(&mut self) -> Vec<Output> {
        let mut outputs = Vec::new();
        self.core.flush();
        while let Some(output) = self.core.poll_output(self.now).unwrap() {
            if let Output::Write(batch) = output {
                self.disk.apply(&batch);
                self.feed(Input::Committed);
            } else {
                outputs.push(output);
            }
        }
        outputs
    }

    /// Returns whether the parcel is taken. One for messages that has no body is a tombstone.
    fn offer(&mut self, label: &Label, body: &Bytes) -> bool {
        let tombstone = body.is_empty() && matches!(label.kind, Kind::Messages(_));
        let transfer = Transfer { track: Default::default(), slot: Slot::of(&label.kind) };
        let labels = vec![(transfer, signed(label), Journey { tombstone, ..Journey::default() })];
        self.hear(&Frame::Parcels { labels, body: body.clone() });
        let answer = self.settle().into_iter().find_map(|output| match output {
            Output::Frame(_, frame) => match wire::decode(&frame).unwrap() {
                Frame::Taken(_) => Some(true),
                Frame::NoRoom(_) => Some(false),
                _ => None,
            },
            _ => None,
        });
        answer.expect("a parcel is answered")
    }

    /// Returns the last answer that the request has at once.
    fn ask(&mut self, request: Request) -> Option<Answer> {
        self.requests += 1;
        self.feed(Input::Request(ClientId::new(Self::CLIENT), RequestId(self.requests), request));
        let answer = |output| if let Output::Answer(.., answer) = output { Some(answer) } else { None };
        self.settle().into_iter().rev().find_map(answer)
    }

    fn send(&mut self, to: &str, content: Content) -> Option<Answer> {
        let (to, options, messages) = (to.parse().unwrap(), Options::default(), vec![content]);
        self.ask(Request::Send(Batch { to, options, pipeline: None, messages, dedup_ids: Vec::new() }))
    }

    fn accepts(&mut self, to: &str) -> bool {
        matches!(self.send(to, Content::new("an order")), Some(Answer::Accepted { .. }))
    }

    fn rows(&self, table: Table) -> usize {
        self.disk.rows().iter().filter(|(key, _)| key[0] == table as u8).count()
    }
}
