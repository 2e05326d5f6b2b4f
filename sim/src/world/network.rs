//! Links, and the connections that come and go on them.
//!
//! A connection carries frames in order, as a QUIC stream does. It takes two round trips to set up. A lost
//! packet is sent again and holds up what is behind it for a round trip; congestion control is not modelled.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rand::RngExt;
use waypost_agent::core::{CloseReason, Dial, Input, LinkId, Peer, describe_frame};
use waypost_mcl::LinkPolicy;
use waypost_routing::{Epoch, Timetable};

use super::{Event, Node, World};
use crate::ledger::Hop;

/// The longest that a dialler waits between attempts.
const REDIAL: Duration = Duration::from_millis(500);

/// How long a silent peer goes unnoticed, unless the round trip is long.
const SILENCE: Duration = Duration::from_secs(7);

/// The payload of a packet, and what IP, UDP and QUIC add to it.
const PACKET_BYTES: usize = 1200;
const PACKET_OVERHEAD: usize = 62;

/// One direction of a link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    /// How long a bit takes to cross.
    pub delay: Duration,
    /// In bytes a second.
    pub rate: f64,
    /// The share of packets that are lost: below 1.
    pub loss: f64,
}

impl Default for Line {
    /// 10 ms and 100 Mbit/s, with no loss.
    fn default() -> Self {
        Self { delay: Duration::from_millis(10), rate: 12.5e6, loss: 0.0 }
    }
}

/// How a link is set up.
#[derive(Clone, Debug)]
pub struct LinkSpec {
    /// The machine that dials, and the one that listens.
    pub ends: [Node; 2],
    /// Its cost, for routing.
    pub cost: u32,
    /// The times to which the dialler keeps it, by its own clock.
    pub timetable: Option<Arc<Timetable>>,
    /// Its name, and what may cross it.
    pub policy: LinkPolicy,
}

impl LinkSpec {
    /// A link that may be used at any time.
    pub fn new(ends: [Node; 2], cost: u32) -> Self {
        Self { ends, cost, timetable: None, policy: LinkPolicy::default() }
    }
}

/// Names a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkNo(usize);

/// How a link goes down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Both ends know at once.
    Announced,
    /// Packets are dropped, and each end finds out by its time-out.
    Silent,
    /// The same, but only toward one end (0 is the dialler's), so the other hears on for a while.
    Toward(usize),
}

/// What a link has carried.
#[derive(Clone, Debug, Default)]
pub struct LinkUse {
    /// The bytes sent by the dialler and by the listener, with the headers of their packets.
    pub bytes: [u64; 2],
    /// When the dialler had a connection: from, and until unless it still has.
    pub connected: Vec<(Duration, Option<Duration>)>,
}

pub(super) struct Link {
    spec: LinkSpec,
    /// From the dialler, and to it; unless the link is down.
    lines: Option<[Line; 2]>,
    /// The connections of which an end still lives.
    connections: Vec<usize>,
    /// Counts the dials, so that the answer to one that was given up is ignored.
    attempt: u64,
    dialling: bool,
    waits_until: Option<Duration>,
    usage: LinkUse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    Unborn,
    Alive,
    Over,
}

/// Everything here is indexed by side: 0 is the dialler's.
pub(super) struct Connection {
    link: LinkNo,
    lines: [Line; 2],
    epochs: [Epoch; 2],
    life: [Life; 2],
    /// Whether packets still reach that side.
    hears: [bool; 2],
    sending_until: [Duration; 2],
    last_arrival: [Duration; 2],
}

/// One end of a connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct End {
    connection: usize,
    side: usize,
}

impl End {
    fn other(self) -> Self {
        Self { side: 1 - self.side, ..self }
    }

    fn id(self) -> LinkId {
        LinkId::new(self.connection as u64)
    }
}

impl World {
    /// Adds a link, which is down.
    pub fn add_link(&mut self, spec: LinkSpec) -> LinkNo {
        let link = LinkNo(self.links.len());
        spec.ends.iter().for_each(|node| self.sites[node.0].links.push(link));
        let dial = self.dial_of(&spec);
        self.sites[spec.ends[0].0].spec.settings.dials.push(dial);
        let usage = LinkUse::default();
        self.links.push(Link {
            spec,
            lines: None,
            connections: Vec::new(),
            attempt: 0,
            dialling: false,
            waits_until: None,
            usage,
        });
        link
    }

    /// What a link has carried.
    pub fn usage(&self, link: LinkNo) -> &LinkUse {
        &self.links[link.0].usage
    }

    /// Brings a link up, with its lines from the dialler and to it. If it is up, they change.
    pub fn open(&mut self, link: LinkNo, lines: [Line; 2]) {
        let [a, b] = self.links[link.0].spec.ends;
        if self.links[link.0].lines.replace(lines).is_none() {
            self.note(a, |world| format!("its link to {} opens", world.name(b)));
        }
        for &connection in &self.links[link.0].connections {
            self.connections[connection].lines = lines;
        }
        for connection in self.links[link.0].connections.clone() {
            (0..2).for_each(|side| self.tell_pace(End { connection, side }));
        }
        self.dial_soon(link);
    }

    fn tell_pace(&mut self, end: End) {
        if self.is_alive(end) {
            let rate = self.connections[end.connection].lines[end.side].rate;
            self.input(self.node(end), Input::Pace(end.id(), rate as u64));
        }
    }

    /// Connects the ends of a link that is down, for no time at all. Each then has it on its map.
    pub(crate) fn introduce(&mut self, link: LinkNo) {
        self.links[link.0].lines = Some([Line::default(); 2]);
        self.answered(link, self.links[link.0].attempt);
        self.connected(End { connection: self.connections.len() - 1, side: 0 });
        self.cut(link, Cut::Announced);
    }

    /// Takes a link down. What is on its way is lost.
    pub fn cut(&mut self, link: LinkNo, cut: Cut) {
        let [a, b] = self.links[link.0].spec.ends;
        if self.links[link.0].lines.take().is_some() {
            self.note(a, |world| format!("its link to {} is cut: {cut:?}", world.name(b)));
        }
        self.give_up_dialling(link);
        for connection in self.links[link.0].connections.clone() {
            for end in [End { connection, side: 0 }, End { connection, side: 1 }] {
                match cut {
                    Cut::Announced => self.deafen(end, Duration::ZERO),
                    Cut::Toward(side) if side != end.side => {}
                    Cut::Silent | Cut::Toward(_) => self.deafen(end, self.silence(end)),
                }
            }
        }
    }

    fn node(&self, end: End) -> Node {
        self.links[self.connections[end.connection].link.0].spec.ends[end.side]
    }

    /// The end that a machine has of a connection.
    fn end(&self, node: Node, id: LinkId) -> End {
        let dialler = End { connection: id.number() as usize, side: 0 };
        if self.node(dialler) == node { dialler } else { dialler.other() }
    }

    fn is_alive(&self, end: End) -> bool {
        self.connections[end.connection].life[end.side] == Life::Alive
    }

    pub(super) fn has_frames_in_flight(&self) -> bool {
        let mut connections =
            self.links.iter().flat_map(|link| &link.connections).map(|&index| &self.connections[index]);
        connections.any(|connection| {
            (0..2).any(|side| connection.life[side] != Life::Over && connection.last_arrival[side] > self.now)
        })
    }

    fn silence(&self, end: End) -> Duration {
        let [there, back] = self.connections[end.connection].lines;
        SILENCE.max(3 * (there.delay + back.delay))
    }

    fn deafen(&mut self, end: End, noticed_after: Duration) {
        self.connections[end.connection].hears[end.side] = false;
        self.schedule(self.now + noticed_after, Event::Lost(end));
    }

    fn give_up_dialling(&mut self, link: LinkNo) {
        let link = &mut self.links[link.0];
        (link.dialling, link.attempt) = (false, link.attempt + 1);
    }

    /// Has every link of a machine that wants a connection dial.
    pub(super) fn redial(&mut self, node: Node) {
        for link in self.sites[node.0].links.clone() {
            self.dial_soon(link);
        }
    }

    fn dial_soon(&mut self, link: LinkNo) {
        if self.wants_connection(link) {
            let pause = self.rng.random_range(Duration::ZERO..REDIAL);
            self.schedule(self.now + pause, Event::Dial(link));
        }
    }

    fn wants_connection(&self, link: LinkNo) -> bool {
        let link = &self.links[link.0];
        let [dialler, listener] = link.spec.ends.map(|node| &self.sites[node.0]);
        let (Some(here), Some(there)) = (&dialler.core, &listener.core) else { return false };
        link.lines.is_some()
            && !link.dialling
            && link.connections.iter().all(|&connection| self.connections[connection].life[0] == Life::Over)
            && !here.is_linked(&(listener.spec.name.clone(), link.spec.policy.name.clone()))
            && !here.holds().bars(&self.dial_of(&link.spec))
            && here.holds().objection(&self.peer(&link.spec, 0, there.epoch())).is_none()
            // A real dialler is refused in the hello, and tries again now and then.
            && there.holds().refusal(&listener.spec.name, &self.peer(&link.spec, 1, here.epoch())).is_none()
    }

    fn dial_of(&self, spec: &LinkSpec) -> Dial {
        Dial {
            address: self.name(spec.ends[1]).to_string(),
            cost: spec.cost,
            policy: spec.policy.clone(),
            timetable: spec.timetable.clone(),
        }
    }

    /// What one side of a link is told of the other.
    fn peer(&self, spec: &LinkSpec, side: usize, epoch: Epoch) -> Peer {
        let (dialled, Dial { address, cost, policy, timetable }) = (side == 0, self.dial_of(spec));
        Peer {
            member: self.sites[spec.ends[1 - side].0].member(),
            epoch,
            dialled,
            cost,
            timetable: timetable.filter(|_| dialled),
            policy,
            address: dialled.then_some(address),
            transport: "simulated",
        }
    }

    pub(super) fn dial(&mut self, number: LinkNo) {
        if self.wants_connection(number) && self.window_is_open(number) {
            let link = &mut self.links[number.0];
            let [there, back] = link.lines.expect("a link that wants a connection is up");
            link.dialling = true;
            let event = Event::Answered { link: number, attempt: link.attempt };
            self.schedule(self.now + 2 * there.delay + back.delay, event);
        }
    }

    /// If it is not, the link is dialled when it opens.
    fn window_is_open(&mut self, number: LinkNo) -> bool {
        let spec = &self.links[number.0].spec;
        let Some(timetable) = &spec.timetable else { return true };
        let date = self.date(spec.ends[0]);
        let Some(contact) = timetable.next(date) else { return false };
        let opens = self.now + contact.from.saturating_sub(date);
        if opens > self.now && self.links[number.0].waits_until.replace(opens) != Some(opens) {
            self.schedule(opens, Event::Dial(number));
        }
        opens == self.now
    }

    /// The dialler's hello has reached the listener.
    pub(super) fn answered(&mut self, number: LinkNo, attempt: u64) {
        let link = &mut self.links[number.0];
        let epochs = link.spec.ends.map(|node| self.sites[node.0].core.as_ref().map(|core| core.epoch()));
        let (true, Some(lines), [Some(a), Some(b)]) = (link.attempt == attempt, link.lines, epochs) else {
            return;
        };
        link.dialling = false;
        link.connections.push(self.connections.len());
        let dialler = End { connection: self.connections.len(), side: 0 };
        let heard_back = self.now + lines[1].delay;
        self.connections.push(Connection {
            link: number,
            lines,
            epochs: [a, b],
            life: [Life::Unborn; 2],
            hears: [true; 2],
            sending_until: [self.now; 2],
            last_arrival: [heard_back, self.now],
        });
        self.schedule(heard_back, Event::Connected(dialler));
        self.connected(dialler.other());
    }

    pub(super) fn connected(&mut self, end: End) {
        let (node, other) = (self.node(end), self.node(end.other()));
        let connection = &mut self.connections[end.connection];
        if connection.life[end.side] != Life::Unborn || !connection.hears[end.side] {
            return;
        }
        connection.life[end.side] = Life::Alive;
        let link = &mut self.links[connection.link.0];
        if end.side == 0 {
            link.usage.connected.push((self.now, None));
        }
        let (epoch, link) = (connection.epochs[1 - end.side], connection.link);
        let peer = self.peer(&self.links[link.0].spec, end.side, epoch);
        self.note(node, |world| format!("is connected to {}", world.name(other)));
        self.ledger.map_changed();
        self.input(node, Input::LinkUp(end.id(), peer));
        self.tell_pace(end);
    }

    pub(super) fn send_frame(&mut self, node: Node, id: LinkId, frame: Bytes) {
        let end = self.end(node, id);
        if self.checks_links {
            let next = &self.sites[self.node(end.other()).0].spec.name;
            self.ledger.frame_left(node, id, next, &frame);
        }
        if !self.is_alive(end) {
            return;
        }
        let connection = &mut self.connections[end.connection];
        let line = connection.lines[end.side];
        let packets = frame.len().div_ceil(PACKET_BYTES);
        let (mut bytes, mut rounds, mut lost) = (frame.len() + packets * PACKET_OVERHEAD, 0, packets);
        while line.loss > 0.0 && lost > 0 {
            lost = (0..lost).filter(|_| self.rng.random_bool(line.loss)).count();
            bytes += lost * (frame.len() / packets + PACKET_OVERHEAD);
            rounds += u32::from(lost > 0);
        }
        let sent = connection.sending_until[end.side].max(self.now)
            + Duration::from_secs_f64(bytes as f64 / line.rate);
        let round_trip = line.delay + connection.lines[1 - end.side].delay;
        let arrives = (sent + line.delay + rounds * round_trip).max(connection.last_arrival[1 - end.side]);
        connection.sending_until[end.side] = sent;
        connection.last_arrival[1 - end.side] = arrives;
        self.links[connection.link.0].usage.bytes[end.side] += bytes as u64;
        self.frames += 1;
        self.ledger.frame_takes(arrives - self.now);

        self.schedule(sent, Event::Flushed(end, frame.len()));
        self.schedule(arrives, Event::Frame(end.other(), frame));
    }

    pub(super) fn flushed(&mut self, end: End, bytes: usize) {
        if self.is_alive(end) {
            self.input(self.node(end), Input::Flushed(end.id(), bytes));
        }
    }

    pub(super) fn frame_arrives(&mut self, end: End, frame: Bytes) {
        if self.is_alive(end) && self.connections[end.connection].hears[end.side] {
            let (node, from) = (self.node(end), self.node(end.other()));
            self.note(node, |world| format!("  from {}: {}", world.name(from), describe_frame(&frame)));
            let sender = self.name(from).clone();
            if (self.keeps_hops || self.checks_links)
                && let Some(whole) = self.sites[node.0].overheard.overhear(end.id(), &sender, &frame)
            {
                if self.keeps_hops {
                    self.ledger.crossed(&whole, Hop { at: self.now, from, to: node });
                }
                if self.checks_links {
                    self.ledger.frame_arrived(node, &whole);
                }
            }
            self.input(node, Input::Frame(end.id(), frame));
        }
    }

    /// An end finds that its connection is no more.
    pub(super) fn lost(&mut self, end: End) {
        let (node, other) = (self.node(end), self.node(end.other()));
        if self.is_alive(end) {
            self.note(node, |world| format!("has lost its connection to {}", world.name(other)));
            self.input(node, Input::LinkDown(end.id()));
        }
        self.finish(end, false);
    }

    pub(super) fn close_connection(&mut self, node: Node, id: LinkId, reason: &CloseReason) {
        self.note(node, |_| format!("closes a connection: {reason}"));
        if let CloseReason::Violation(_) = reason {
            self.ledger.broken(format!(
                "{} closed a link to an honest site: {reason}",
                self.sites[node.0].spec.name
            ));
        }
        self.finish(self.end(node, id), true);
    }

    /// Ends every connection of a machine whose agent has stopped.
    pub(super) fn hang_up(&mut self, node: Node, cleanly: bool) {
        for link in self.sites[node.0].links.clone() {
            self.give_up_dialling(link);
            for connection in self.links[link.0].connections.clone() {
                self.finish(self.end(node, LinkId::new(connection as u64)), cleanly);
            }
        }
    }

    /// Ends one end. The other is told, or left to find out.
    fn finish(&mut self, end: End, told: bool) {
        let (node, silence) = (self.node(end), self.silence(end));
        let connection = &mut self.connections[end.connection];
        let was = std::mem::replace(&mut connection.life[end.side], Life::Over);
        if was == Life::Over {
            return;
        }
        self.ledger.map_changed();
        self.sites[node.0].overheard.cut(end.id());
        let link = &mut self.links[connection.link.0];
        if connection.life == [Life::Over; 2] {
            link.connections.retain(|&other| other != end.connection);
        }
        if let (0, Life::Alive, Some((_, until))) = (end.side, was, link.usage.connected.last_mut()) {
            *until = Some(self.now);
        }
        let told = told && connection.hears[1 - end.side];
        let after = if told { connection.lines[end.side].delay } else { silence };
        self.schedule(self.now + after, Event::Lost(end.other()));
        // By then the agent has heard of it, and may want any link that leads to the same site.
        let peer = self.name(self.node(end.other())).clone();
        for link in self.sites[node.0].links.clone() {
            let [dialler, listener] = self.links[link.0].spec.ends;
            if dialler == node && *self.name(listener) == peer {
                // As the real dialler does: two dials that kept step could end each other for ever.
                let pause = self.rng.random_range(REDIAL * 7 / 10..REDIAL);
                self.schedule(self.now + pause, Event::Dial(link));
            }
        }
    }
}
