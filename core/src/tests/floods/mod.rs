//! Runs a real core against a member that floods it or lies to it. Each test measures what that member can consume.
//!
//! This file is the harness: the site under test, and the parcels that the member sends. All of it runs in memory.

mod compression;
mod keys;
mod lanes;
mod memory;
mod quota;
mod steps;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use waypost_config::settings::Settings;
use waypost_mcl::access::{Holder, Lineage};
use waypost_mcl::protocol::{Answer, Batch, Request, RequestId, Session, VERSION};
use waypost_mcl::trust::{Cipher, Member, Purpose, Statement, Trust};
use waypost_mcl::{Content, LinkPolicy, Options, Priority, wire};
use waypost_routing::{Epoch, SiteName};

use crate::memory::MemoryDisk;
use crate::model::{
    ClientId, Frame, HopHeader, Input, Kind, LaneId, LaneKey, LaneState, LinkId, Mailbox, MessageRun, Output,
    ParcelHeader, Peer, Probe, Result, RevocationSync, Signed, Slot, StoreError, StoredMessage, Tables,
    Transfer,
};
use crate::state_machine::Core;
use crate::store::Table;
use crate::transparent::TransparentCipher;

const MAX_BYTES: u64 = 1 << 20;
/// The state of a lane that has released nothing, and follows no other.
const FRESH: LaneState = LaneState { floor: 0, follows: None };
const PROBE: Probe = Probe {
    number: 1,
    end: 0,
    lane_state: FRESH,
    forgotten: false,
    abandoned: false,
    releases: false,
    wants_key: false,
};

fn member(name: &str) -> Member {
    let (name, key): (SiteName, [u8; 32]) = (name.parse().unwrap(), blake3::hash(name.as_bytes()).into());
    let holder = Holder { name: name.clone(), key, generation: 0, id: *key.first_chunk().unwrap() };
    Member {
        name,
        lineage: Lineage { issuers: [].into(), holder },
        role: waypost_mcl::administration::MemberRole::Site,
    }
}

/// A stand-in for cryptography: a signature is the name of its signer, and every revocation is trusted.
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
    fn read(&self, statement: &[u8]) -> Option<Statement> {
        wire::decode_known(statement).ok().map(|revocation| Statement::Revocation(revocation, Vec::new()))
    }
    fn cipher(&self) -> Rc<dyn Cipher> {
        TransparentCipher::of(self.0.lineage.holder.id)
    }
}

/// A disk that counts how many rows are read from it by key.
struct CountingDisk(MemoryDisk, Rc<Cell<u64>>);

impl Tables for CountingDisk {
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

/// The header of a parcel from `liar`, in its lane `index`. `to` has the form `QUEUE@SITE`.
fn header(to: &str, index: u64, kind: Kind) -> ParcelHeader {
    let (queue, site) = to.split_once('@').unwrap();
    let (from, to) = ("liar".parse().unwrap(), site.parse().unwrap());
    let mailbox = Mailbox::Queue(queue.parse().unwrap());
    LaneKey::new(to, mailbox, Priority::Normal).header(&from, lane(index), kind)
}

fn message(size: usize) -> StoredMessage {
    StoredMessage { content: Content::new(vec![0; size]), ..StoredMessage::default() }
}

/// Encodes messages as a body, and returns the run that describes it with the body.
fn pack(first: u64, messages: &[StoredMessage]) -> (MessageRun, Bytes) {
    let body = Bytes::from(StoredMessage::write_all(messages));
    let (count, hash) = (messages.len() as u32, blake3::hash(&body).into());
    (MessageRun { first, count, hash, ..MessageRun::default() }, body)
}

/// The same header, from the member `honest`.
fn honest(header: ParcelHeader) -> ParcelHeader {
    ParcelHeader { from: "honest".parse().unwrap(), ..header }
}

fn signed(header: &ParcelHeader) -> Signed {
    Signed { data: wire::encode(header), signature: header.from.to_string().into() }
}

/// The site under test, `victim`. It has one client, and a link to `liar`, which never answers a parcel.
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
        let mut settings = Settings::with_max_bytes(MAX_BYTES);
        (settings.limits.reserve_bytes, settings.limits.compresses) = (MAX_BYTES / 4, false);
        configure(&mut settings);
        Self::start(settings, MemoryDisk::new(), 0)
    }

    fn start(settings: Settings, disk: MemoryDisk, seed: u64) -> Self {
        let (now, trust) = (Duration::ZERO, Box::new(ByName(member("victim"))));
        let reads = Rc::default();
        let tables = Box::new(CountingDisk(disk.clone(), Rc::clone(&reads)));
        let core = Core::recover(now, settings, seed, tables, trust).unwrap();
        let mut victim = Self { core, disk, reads, now, requests: 0 };
        let peer = Peer {
            member: member("liar"),
            epoch: lane(0).epoch,
            can_decrypt: true,
            dialled: false,
            cost: 1,
            timetable: None,
            policy: LinkPolicy::default(),
            address: None,
            transport: "test",
        };
        victim.feed(Input::LinkUp(LinkId::new(Self::LINK), peer));
        victim.hear(&Frame::Membership(RevocationSync::Done));
        victim.ask(Request::Hello { version: VERSION, session: Session([seed as u8; 16]) });
        victim
    }

    fn restart(self) -> Self {
        Self::start(self.core.tx.settings.clone(), self.disk, 1)
    }

    fn feed(&mut self, input: Input) {
        self.core.handle(self.now, input).unwrap();
    }

    /// Gives the core a frame from `liar`, without polling for outputs.
    fn hear(&mut self, frame: &Frame) {
        self.feed(Input::Frame(LinkId::new(Self::LINK), wire::encode(frame)));
    }

    /// Runs the core until all that is due is done and committed. Returns its outputs, other than writes.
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

    /// Sends the core a parcel, and returns whether it is taken. Messages with an empty body are sent as a tombstone.
    fn offer(&mut self, header: &ParcelHeader, body: &Bytes) -> bool {
        let tombstone = body.is_empty() && matches!(header.kind, Kind::Messages(_));
        let transfer = Transfer { queue: Default::default(), slot: Slot::of(&header.kind) };
        let headers = vec![(transfer, signed(header), HopHeader { tombstone, ..HopHeader::default() })];
        self.hear(&Frame::Parcels { headers, body: body.clone() });
        let answer = self.settle().into_iter().find_map(|output| match output {
            Output::Frame(_, frame) => match wire::decode(&frame).unwrap() {
                Frame::Taken(_) => Some(true),
                Frame::NoSpace(_) => Some(false),
                _ => None,
            },
            _ => None,
        });
        answer.expect("every parcel is taken or refused")
    }

    /// Makes a request as the client. Returns the last answer that comes without time passing.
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
