//! The simulated network: links, and the connections that open and close on them.
//!
//! This module takes the place of the driver's dialling and transport. A connection carries frames in order, as a QUIC
//! stream does, and takes two round trips to set up. A lost packet is resent, which delays the frames behind it by a
//! round trip. Congestion control is not modelled.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rand::RngExt;
use waypost_core::{CloseReason, Dial, Input, LinkId, Peer, describe_frame, has_plain_body};
use waypost_mcl::LinkPolicy;
use waypost_routing::{Epoch, Timetable};

use super::{Event, Node, World};
use crate::ledger::Hop;

/// The longest that a dialler waits between attempts.
const REDIAL: Duration = Duration::from_millis(500);

/// How long an end takes to notice a silent peer, unless three round trips take longer.
const SILENCE: Duration = Duration::from_secs(7);

/// The payload bytes in a packet. `PACKET_OVERHEAD` is what IP, UDP and QUIC add to each packet.
const PACKET_BYTES: usize = 1200;
const PACKET_OVERHEAD: usize = 62;

/// One direction of a link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    /// The one-way propagation delay.
    pub delay: Duration,
    /// The rate in bytes a second.
    pub rate: f64,
    /// The fraction of packets that are lost. It must be below 1.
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
    /// The routing cost.
    pub cost: u32,
    /// The times at which the link may be used, which the dialler follows by its own clock.
    pub timetable: Option<Arc<Timetable>>,
    /// The link's name, and the limits on what may cross it.
    pub policy: LinkPolicy,
}

impl LinkSpec {
    /// A link that may be used at any time.
    pub fn new(ends: [Node; 2], cost: u32) -> Self {
        Self { ends, cost, timetable: None, policy: LinkPolicy::default() }
    }
}

/// Identifies a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkNo(usize);

/// How a link goes down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Both ends notice at once.
    Announced,
    /// Packets are dropped in both directions, and each end notices only when it times out.
    Silent,
    /// Packets toward one end (0 is the dialler) are dropped. The other end keeps receiving for a while.
    Toward(usize),
}

/// Counts the bytes that one end has put on the line. A frame counts bit by bit, as the line takes it.
#[derive(Clone, Copy, Default)]
struct Meter {
    /// The bytes of all frames, including those that are still being sent.
    bytes: u64,
    /// When the last frame will have been sent, and at what rate.
    until: Duration,
    rate: f64,
}

impl Meter {
    fn read(self, now: Duration) -> u64 {
        self.bytes.saturating_sub((self.until.saturating_sub(now).as_secs_f64() * self.rate) as u64)
    }

    /// Leaves out what has not been sent by now.
    fn stop(&mut self, now: Duration) {
        (self.bytes, self.until) = (self.read(now), now);
    }
}

pub(super) struct Link {
    spec: LinkSpec,
    /// The line from the dialler and the line to it, or `None` while the link is down.
    lines: Option<[Line; 2]>,
    /// The indexes of the connections that at least one end has not closed.
    connections: Vec<usize>,
    /// The number of the current dial, so that the answer to an abandoned dial is ignored.
    attempt: u64,
    dialling: bool,
    waits_until: Option<Duration>,
    /// The bytes that the dialler and the listener sent on the connections that have closed.
    carried: [u64; 2],
    connected_spans: Vec<(Duration, Option<Duration>)>,
}

/// The state of one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EndState {
    Connecting,
    Open,
    Closed,
}

/// One connection on a link. Every array is indexed by side, where 0 is the dialler.
pub(super) struct Connection {
    link: LinkNo,
    lines: [Line; 2],
    epochs: [Epoch; 2],
    state: [EndState; 2],
    /// Whether packets still reach each side.
    receives: [bool; 2],
    sending_until: [Duration; 2],
    last_arrival: [Duration; 2],
    meters: [Meter; 2],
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
    /// Adds a link. The link is down until [`open`](Self::open) is called.
    pub fn add_link(&mut self, spec: LinkSpec) -> LinkNo {
        let link = LinkNo(self.links.len());
        spec.ends.iter().for_each(|node| self.sites[node.0].links.push(link));
        let dial = self.dial_of(&spec);
        self.sites[spec.ends[0].0].spec.settings.dials.push(dial);
        self.ledger.link_added(spec.policy.min_priority);

        self.links.push(Link {
            spec,
            lines: None,
            connections: Vec::new(),
            attempt: 0,
            dialling: false,
            waits_until: None,
            carried: [0; 2],
            connected_spans: Vec::new(),
        });
        link
    }

    /// The bytes that a link has carried from the dialler and from the listener, with the headers of their packets.
    pub fn carried(&self, link: LinkNo) -> [u64; 2] {
        let Link { carried, connections, .. } = &self.links[link.0];
        let meters = || connections.iter().map(|&connection| self.connections[connection].meters);
        [0, 1].map(|side| carried[side] + meters().map(|meters| meters[side].read(self.now)).sum::<u64>())
    }

    /// The start and end of each of the dialler's connections on a link. The end is `None` while the connection is open.
    pub fn connected_spans(&self, link: LinkNo) -> &[(Duration, Option<Duration>)] {
        &self.links[link.0].connected_spans
    }

    /// Brings a link up, given the line from the dialler and the line to it. If the link is up already, its lines are
    /// replaced.
    pub fn open(&mut self, link: LinkNo, lines: [Line; 2]) {
        let [a, b] = self.links[link.0].spec.ends;
        if self.links[link.0].lines.replace(lines).is_none() {
            self.note(a, |world| format!("its link to {} opens", world.name(b)));
        }
        for &connection in &self.links[link.0].connections {
            self.connections[connection].lines = lines;
        }
        for connection in self.links[link.0].connections.clone() {
            (0..2).for_each(|side| self.report_rate(End { connection, side }));
        }
        self.dial_soon(link);
    }

    fn report_rate(&mut self, end: End) {
        if self.is_open(end) {
            let rate = self.connections[end.connection].lines[end.side].rate;
            self.input(self.node(end), Input::Pace(end.id(), rate as u64));
        }
    }

    /// Connects the ends of a link that is down and cuts the link at once, so that both ends have the link on their
    /// maps.
    pub(crate) fn introduce(&mut self, link: LinkNo) {
        self.links[link.0].lines = Some([Line::default(); 2]);
        self.answered(link, self.links[link.0].attempt);
        self.connected(End { connection: self.connections.len() - 1, side: 0 });
        self.cut(link, Cut::Announced);
    }

    /// Takes a link down. The frames in flight are lost.
    pub fn cut(&mut self, link: LinkNo, cut: Cut) {
        let [a, b] = self.links[link.0].spec.ends;
        if self.links[link.0].lines.take().is_some() {
            self.note(a, |world| format!("its link to {} is cut: {cut:?}", world.name(b)));
        }
        self.give_up_dialling(link);
        for connection in self.links[link.0].connections.clone() {
            for end in [End { connection, side: 0 }, End { connection, side: 1 }] {
                match cut {
                    Cut::Announced => self.stop_receiving(end, Duration::ZERO),
                    Cut::Toward(side) if side != end.side => {}
                    Cut::Silent | Cut::Toward(_) => self.stop_receiving(end, self.silence(end)),
                }
            }
        }
    }

    fn node(&self, end: End) -> Node {
        self.links[self.connections[end.connection].link.0].spec.ends[end.side]
    }

    /// A machine's end of a connection.
    fn end(&self, node: Node, id: LinkId) -> End {
        let dialler = End { connection: id.number() as usize, side: 0 };
        if self.node(dialler) == node { dialler } else { dialler.other() }
    }

    fn is_open(&self, end: End) -> bool {
        self.connections[end.connection].state[end.side] == EndState::Open
    }

    pub(super) fn has_frames_in_flight(&self) -> bool {
        let mut connections =
            self.links.iter().flat_map(|link| &link.connections).map(|&index| &self.connections[index]);
        connections.any(|connection| {
            (0..2).any(|side| {
                connection.state[side] != EndState::Closed && connection.last_arrival[side] > self.now
            })
        })
    }

    fn silence(&self, end: End) -> Duration {
        let [there, back] = self.connections[end.connection].lines;
        SILENCE.max(3 * (there.delay + back.delay))
    }

    /// Drops all further packets to one end, which notices after the given time.
    fn stop_receiving(&mut self, end: End, noticed_after: Duration) {
        let connection = &mut self.connections[end.connection];
        connection.receives[end.side] = false;
        connection.meters[1 - end.side].stop(self.now);
        self.schedule(self.now + noticed_after, Event::Lost(end));
    }

    fn give_up_dialling(&mut self, link: LinkNo) {
        let link = &mut self.links[link.0];
        (link.dialling, link.attempt) = (false, link.attempt + 1);
    }

    /// Schedules a dial on each of a machine's links that needs a connection.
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
        let is_closed = |&connection: &usize| self.connections[connection].state[0] == EndState::Closed;
        let is_free = link.lines.is_some() && !link.dialling && link.connections.iter().all(is_closed);
        is_free && !here.is_linked(&(listener.spec.name.clone(), link.spec.policy.name.clone()))
            && !here.suspensions().blocks_dial(&self.dial_of(&link.spec))
            && here.suspensions().block_reason(&self.peer(&link.spec, 0, there.epoch())).is_none()
            // A real dialler would be refused in the handshake and keep retrying. Here it does not dial at all.
            && there.suspensions().refusal(&listener.spec.name, &self.peer(&link.spec, 1, here.epoch())).is_none()
    }

    fn dial_of(&self, spec: &LinkSpec) -> Dial {
        Dial {
            address: self.name(spec.ends[1]).to_string(),
            cost: spec.cost,
            policy: spec.policy.clone(),
            timetable: spec.timetable.clone(),
        }
    }

    /// The description of the peer that the agent on `side` is given when the link comes up.
    fn peer(&self, spec: &LinkSpec, side: usize, epoch: Epoch) -> Peer {
        let (dialled, Dial { address, cost, policy, timetable }) = (side == 0, self.dial_of(spec));
        Peer {
            member: self.sites[spec.ends[1 - side].0].member(),
            epoch,
            can_decrypt: true,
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

    /// Whether the link's timetable allows a connection now. If not, schedules a dial for the next window.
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

    /// Creates the connection when the dialler's hello reaches the listener.
    pub(super) fn answered(&mut self, number: LinkNo, attempt: u64) {
        let link = &mut self.links[number.0];
        let epochs = link.spec.ends.map(|node| self.sites[node.0].core.as_ref().map(|core| core.epoch()));
        let (true, Some(lines), [Some(a), Some(b)]) = (link.attempt == attempt, link.lines, epochs) else {
            return;
        };
        link.dialling = false;
        link.connections.push(self.connections.len());
        let dialler = End { connection: self.connections.len(), side: 0 };
        let answered_at = self.now + lines[1].delay;
        self.connections.push(Connection {
            link: number,
            lines,
            epochs: [a, b],
            state: [EndState::Connecting; 2],
            receives: [true; 2],
            sending_until: [self.now; 2],
            last_arrival: [answered_at, self.now],
            meters: Default::default(),
        });
        self.schedule(answered_at, Event::Connected(dialler));
        self.connected(dialler.other());
    }

    pub(super) fn connected(&mut self, end: End) {
        let (node, other) = (self.node(end), self.node(end.other()));
        let connection = &mut self.connections[end.connection];
        if connection.state[end.side] != EndState::Connecting || !connection.receives[end.side] {
            return;
        }
        connection.state[end.side] = EndState::Open;
        let link = &mut self.links[connection.link.0];
        if end.side == 0 {
            link.connected_spans.push((self.now, None));
        }
        let (epoch, link) = (connection.epochs[1 - end.side], connection.link);
        let peer = self.peer(&self.links[link.0].spec, end.side, epoch);
        self.note(node, |world| format!("is connected to {}", world.name(other)));
        self.ledger.map_changed();
        self.observe_connection(node, other, true);
        self.input(node, Input::LinkUp(end.id(), peer));
        self.report_rate(end);
    }

    pub(super) fn send_frame(&mut self, node: Node, id: LinkId, frame: Bytes) {
        let end = self.end(node, id);
        if self.checks_links {
            let next = &self.sites[self.node(end.other()).0].spec.name;
            self.ledger.frame_left(node, id, next, &frame);
        }
        if !self.is_open(end) {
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
        if connection.receives[1 - end.side] {
            let meter = &mut connection.meters[end.side];
            *meter = Meter { bytes: meter.bytes + bytes as u64, until: sent, rate: line.rate };
        }
        self.frames += 1;
        self.ledger.frame_takes(arrives - self.now);

        self.schedule(sent, Event::Flushed(end, frame.len()));
        self.schedule(arrives, Event::Frame(end.other(), frame));
    }

    pub(super) fn flushed(&mut self, end: End, bytes: usize) {
        if self.is_open(end) {
            self.input(self.node(end), Input::Flushed(end.id(), bytes));
        }
    }

    pub(super) fn frame_arrives(&mut self, end: End, frame: Bytes) {
        if self.is_open(end) && self.connections[end.connection].receives[end.side] {
            let (node, from) = (self.node(end), self.node(end.other()));
            self.note(node, |world| format!("  from {}: {}", world.name(from), describe_frame(&frame)));
            let sender = self.name(from).clone();
            if (self.keeps_hops || self.checks_links)
                && let Some(whole) = self.sites[node.0].reassembler.overhear(end.id(), &sender, &frame)
            {
                if self.keeps_hops {
                    self.ledger.crossed(&whole, Hop { at: self.now, from, to: node });
                }
                if self.checks_links {
                    self.ledger.frame_arrived(node, &whole);
                    if has_plain_body(&whole) {
                        self.ledger.broken(format!("{sender} sent a body that is not encrypted"));
                    }
                }
            }
            self.input(node, Input::Frame(end.id(), frame));
        }
    }

    /// Tells one end that its connection has been lost.
    pub(super) fn lost(&mut self, end: End) {
        let (node, other) = (self.node(end), self.node(end.other()));
        if self.is_open(end) {
            self.note(node, |world| format!("has lost its connection to {}", world.name(other)));
            self.input(node, Input::LinkDown(end.id()));
        }
        self.finish(end, false);
    }

    pub(super) fn close_connection(&mut self, node: Node, id: LinkId, reason: &CloseReason) {
        self.note(node, |_| format!("closes a connection: {reason}"));
        if let CloseReason::Violation(_) = reason {
            self.ledger.broken(format!(
                "{} accused a correct neighbour of a protocol violation: {reason}",
                self.sites[node.0].spec.name
            ));
        }
        self.finish(self.end(node, id), true);
    }

    /// Ends every connection of a machine whose agent has stopped.
    pub(super) fn close_all_connections(&mut self, node: Node, cleanly: bool) {
        for link in self.sites[node.0].links.clone() {
            self.give_up_dialling(link);
            for connection in self.links[link.0].connections.clone() {
                self.finish(self.end(node, LinkId::new(connection as u64)), cleanly);
            }
        }
    }

    /// Closes one end of a connection. The other end is `told`, or else is left to time out.
    fn finish(&mut self, end: End, told: bool) {
        let (node, silence) = (self.node(end), self.silence(end));
        let connection = &mut self.connections[end.connection];
        let was = std::mem::replace(&mut connection.state[end.side], EndState::Closed);
        if was == EndState::Closed {
            return;
        }
        self.ledger.map_changed();
        self.sites[node.0].reassembler.cut(end.id());
        let link = &mut self.links[connection.link.0];
        connection.meters[end.side].stop(self.now);
        if connection.state == [EndState::Closed; 2] {
            link.carried = [0, 1].map(|side| link.carried[side] + connection.meters[side].bytes);
            link.connections.retain(|&other| other != end.connection);
        }
        let dialler_was_connected = end.side == 0 && was == EndState::Open;
        if dialler_was_connected && let Some((_, until)) = link.connected_spans.last_mut() {
            *until = Some(self.now);
        }
        let told = told && connection.receives[1 - end.side];
        let after = if told { connection.lines[end.side].delay } else { silence };
        self.schedule(self.now + after, Event::Lost(end.other()));
        let others = &self.links[self.connections[end.connection].link.0].connections;
        let has_another = others.iter().any(|&connection| self.is_open(End { connection, ..end }));
        self.observe_connection(node, self.node(end.other()), has_another);
        // Redial every link to the same site after a pause, by which time the agent knows of the loss.
        let peer = self.name(self.node(end.other())).clone();
        for link in self.sites[node.0].links.clone() {
            let [dialler, listener] = self.links[link.0].spec.ends;
            if dialler == node && *self.name(listener) == peer {
                // The pause is random, as in the real dialler: two sites that dial in step could keep closing each
                // other's connections.
                let pause = self.rng.random_range(REDIAL * 7 / 10..REDIAL);
                self.schedule(self.now + pause, Event::Dial(link));
            }
        }
    }
}
