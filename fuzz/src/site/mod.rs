//! The fuzz targets that drive a real core: `peer`, `client`, `stick` and `rows`. The `answers` target decodes what a
//! core sends to its clients.
//!
//! An input of the first four is a script of everything that happens to one site. No script may make the core panic or
//! spin, and only a script that writes rows directly may cause a store error.

mod mutator;
mod seeds;
mod trust;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_config::Config;
use waypost_config::text;
use waypost_core::MemoryDisk;
use waypost_core::{ClientId, Core, Input, LinkId, Output, Peer, Settings, StoreError, salvage};
use waypost_mcl::access::{Grant, Limit};
use waypost_mcl::protocol::{Answer, Request, RequestId, Session, VERSION};
use waypost_mcl::{LinkPolicy, wire};
use waypost_routing::Epoch;
use waypost_sim::world::MONDAY;

pub(crate) use self::mutator::mutate;
pub(crate) use self::seeds::{answers, rows, scripts, sticks, stores};
pub(crate) use self::trust::AcceptAll;

const CONFIG: &str = "
max_bytes = '1MiB'
queue.small = { max_messages = 2, max_attempts = 2 }
queue.latest = { max_messages = 1, when_full = 'drop-oldest' }
queue.log.retention = ['1h', '1KiB']
queue.prices.service = true
contract.gold = { expected = '1s', maximum = '1m' }";

static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let config: Config = text::from_toml(CONFIG).unwrap();
    config.settings(&trust::member(0).name, 0)
});

/// The number of the client that connects remotely, with limited credentials.
const REMOTE_CLIENT: u8 = 1;

/// The maximum number of timers that a wait stops for. Later timers fire late, as on a busy machine.
const WAKEUPS: usize = 8;

/// The number of polls after which the core counts as spinning. No script of this size needs nearly as many.
const TURNS: usize = 50_000;

/// A site's number, and the steps that happen to it.
type Script = (u8, Vec<Step>);

/// What the other end of a link says in its hello: its epoch, and the link's cost and policy.
type Hello = (Epoch, NonZeroU32, LinkPolicy);

/// One step of a script. Neighbours and clients are identified by number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    Link(u8, Bytes),
    Unlink(u8),
    Frame(u8, Bytes),
    /// A request from a client. A client that has no connection opens one first.
    Request(u8, Bytes),
    Leave(u8),
    Import(Bytes),
    /// Lets this many milliseconds pass.
    Wait(u32),
    Restart,
    /// Cuts the power, and writes a key and a value to the disk with a valid checksum. A salvage runs before the next
    /// start, because the core is allowed to assert that the rows it wrote are consistent.
    Row(Bytes, Bytes),
}

impl Step {
    pub(crate) fn is_from_peer(&self) -> bool {
        matches!(self, Self::Link(..) | Self::Frame(..))
    }

    pub(crate) fn is_from_client(&self) -> bool {
        matches!(self, Self::Request(..))
    }

    pub(crate) fn is_from_stick(&self) -> bool {
        matches!(self, Self::Import(_))
    }

    pub(crate) fn is_from_disk(&self) -> bool {
        matches!(self, Self::Row(..))
    }
}

/// Runs a script on a new site. Returns whether it decoded and ran without a store error.
pub(crate) fn play(script: &[u8]) -> bool {
    let Ok((number, steps)) = wire::decode::<Script>(script) else { return false };
    let mut site = Site::new(number);
    // Bad stored data may cause a failure only when it is counted, falls due or is read after a restart.
    let status = Step::Request(0, wire::encode(&(RequestId(0), Request::Status)));
    let played = steps
        .iter()
        .chain(&[status, Step::Wait(u32::MAX), Step::Restart])
        .try_for_each(|step| site.take(step));
    if let Err(error) = &played {
        assert!(steps.iter().any(Step::is_from_disk), "a store error on an undamaged disk: {error}");
    }
    played.is_ok()
}

/// Decodes a frame as a client would, and checks that encoding and decoding it again gives the same bytes.
pub(crate) fn answer(frame: &[u8]) -> bool {
    let decode = |frame: &Bytes| wire::sharing(frame, wire::decode::<(RequestId, Answer)>);
    let Ok(answer) = decode(&Bytes::copy_from_slice(frame)) else { return false };
    let again = wire::encode(&answer);
    assert_eq!(wire::encode(&decode(&again).unwrap()), again);
    true
}

/// A core with a minimal driver, whose disk and links take no time.
#[derive(Default)]
struct Site {
    number: u8,
    core: Option<Core>,
    disk: MemoryDisk,
    is_damaged: bool,
    now: Duration,
    /// A counter for the seed of each start and the id of each connection.
    serial: u64,
    links: BTreeMap<u8, LinkId>,
    clients: BTreeMap<u8, ClientId>,
    frames: Vec<(u8, Bytes)>,
    answers: Vec<(RequestId, Answer)>,
}

impl Site {
    fn new(number: u8) -> Self {
        Self { number, ..Self::default() }
    }

    fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial << 8 | u64::from(self.number)
    }

    fn core(&mut self) -> Result<&mut Core, StoreError> {
        if std::mem::take(&mut self.is_damaged) {
            let (old, new) = (Box::new(std::mem::take(&mut self.disk)), Box::new(self.disk.clone()));
            salvage(old, new, AcceptAll::boxed(self.number), self.serial(), &mut |batch| {
                self.disk.apply(&batch);
                Ok(())
            })?;
        }
        let core = match self.core.take() {
            Some(core) => core,
            None => {
                let (seed, trust) = (self.serial(), AcceptAll::boxed(self.number));
                Core::recover(self.now, SETTINGS.clone(), seed, Box::new(self.disk.clone()), trust)?
            }
        };
        let core = self.core.insert(core);
        core.set_date(self.now, MONDAY + self.now, true);
        Ok(core)
    }

    fn halt(&mut self) {
        (self.core, self.links, self.clients) = Default::default();
    }

    fn handle(&mut self, input: Option<Input>) -> Result<(), StoreError> {
        let now = self.now;
        input.map_or(Ok(()), |input| self.core()?.handle(now, input))
    }

    fn take(&mut self, step: &Step) -> Result<(), StoreError> {
        match step {
            Step::Link(to, hello) => self.link(*to, hello)?,
            Step::Unlink(to) => {
                let link = self.links.remove(to);
                self.handle(link.map(Input::LinkDown))?;
            }
            Step::Frame(from, frame) => {
                self.handle(self.links.get(from).map(|&link| Input::Frame(link, frame.clone())))?;
            }
            Step::Request(client, frame) => {
                if let Ok((id, request)) = wire::sharing(frame, wire::decode) {
                    self.request(*client, id, request)?;
                }
            }
            Step::Leave(client) => {
                let client = self.clients.remove(client);
                self.handle(client.map(Input::ClientGone))?;
            }
            Step::Import(page) => self.request(0, RequestId(0), Request::Import(page.clone()))?,
            Step::Wait(millis) => {
                let end = self.now + Duration::from_millis((*millis).into());
                for _ in 0..WAKEUPS {
                    self.now = self.core()?.next_wakeup().clamp(self.now, end);
                    self.settle()?;
                }
                self.now = end;
            }
            Step::Restart => self.halt(),
            Step::Row(key, value) => {
                self.halt();
                let sum = crc32fast::hash(&[&key[..], value].concat()).to_le_bytes();
                let row = (key.clone(), Some([&value[..], &sum].concat().into()));
                self.disk.apply(&Arc::new([row].into()));
                self.is_damaged = true;
                return Ok(());
            }
        }
        self.settle()
    }

    fn link(&mut self, to: u8, hello: &[u8]) -> Result<(), StoreError> {
        let Ok((epoch, cost, policy)) = wire::decode::<Hello>(hello) else { return Ok(()) };
        let (link, member, cost) = (LinkId::new(self.serial()), trust::member(to), cost.get());
        let dialled = self.number < to;
        let peer = Peer {
            member,
            epoch,
            can_decrypt: true,
            dialled,
            cost,
            timetable: None,
            policy,
            address: None,
            transport: "quic",
        };
        self.links.insert(to, link);
        self.handle(Some(Input::LinkUp(link, peer)))
    }

    fn request(&mut self, number: u8, id: RequestId, request: Request) -> Result<(), StoreError> {
        if !self.clients.contains_key(&number) {
            let client = ClientId::new(self.serial());
            self.clients.insert(number, client);
            if number == REMOTE_CLIENT {
                let limit = Limit { send: vec!["work*".into()], recv: vec!["work*".into()] };
                let grant = Grant { who: "client till".into(), limit: Some(limit) };
                self.handle(Some(Input::RemoteClient(
                    client,
                    grant,
                    trust::lineage("till".parse().unwrap(), 0),
                )))?;
            }
            let hello = Request::Hello { version: VERSION, session: Session([number; 16]) };
            self.handle(Some(Input::Request(client, RequestId(0), hello)))?;
        }
        self.handle(Some(Input::Request(self.clients[&number], id, request)))
    }

    /// Carries out the core's outputs until it has none left and no timer is due.
    fn settle(&mut self) -> Result<(), StoreError> {
        let now = self.now;
        for _ in 0..TURNS {
            let core = self.core()?;
            let reaction = match core.poll_output(now)? {
                None if core.next_wakeup() > now => return Ok(()),
                None | Some(Output::Suspensions(_) | Output::Audit(_)) => None,
                Some(Output::Frame(link, frame)) => {
                    let to = self.links.iter().find(|(_, id)| **id == link);
                    self.frames.extend(to.map(|(&to, _)| (to, frame.clone())));
                    Some(Input::Flushed(link, frame.len()))
                }
                Some(Output::CloseLink(link, _)) => Some(Input::LinkDown(link)),
                Some(Output::Answer(_, id, answer)) => {
                    let read = wire::decode(&wire::encode(&answer));
                    self.answers.push((id, read.expect("a client must be able to decode every answer")));
                    None
                }
                Some(Output::Drain(client)) => Some(Input::Drained(client)),
                Some(Output::CloseClient(client)) => {
                    self.clients.retain(|_, id| *id != client);
                    Some(Input::ClientGone(client))
                }
                Some(Output::DriverTask(client, id, _)) => {
                    Some(Input::Done(client, id, Box::new(Answer::Confirmed)))
                }
                Some(Output::Write(batch)) => {
                    self.disk.apply(&batch);
                    Some(Input::Committed)
                }
            };
            self.handle(reaction)?;
        }
        panic!("the core is in a busy loop")
    }
}
