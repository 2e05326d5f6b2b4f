//! The flows of QoS 0, 1 and 2 in both directions, at either end of a connection. This module does no I/O.
//!
//! Nothing is answered before its commit. The driver asks for a [`Plan`], commits it, and reports the result. A plan has
//! the publications that have arrived, the deliveries that the other end has confirmed with PUBREC, and the packet ids
//! that are unfinished afterwards. They share one commit, which is what makes QoS 2 exact through a crash.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZeroU16;

use rmqtt_codec::v5::{PublishAck, PublishAck2, PublishAck2Reason};
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::{BATCH, BODY};

use super::codec::{Packet, QoS, is_refusal};
use super::publication::{Publication, Refused};

#[cfg(test)]
mod tests;

/// The most publications of QoS 1 and 2 that the other end may have unanswered, and the most that this end has.
pub(super) const RECEIVE_MAXIMUM: NonZeroU16 = NonZeroU16::new(BATCH as u16).unwrap();

/// The steps, and their bytes, beyond which no more packets are read.
const WAITING_STEPS: usize = 2 * BATCH;
const WAITING_BYTES: usize = 2 << 20;

/// Those limits are so many times higher while this end awaits answers. The answers come behind the waiting packets, and
/// may be what frees the space for them.
const WHILE_AWAITING: usize = 16;

/// The ids of the flows of QoS 2 that are half done. This is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Unfinished {
    /// The publications that are stored here, and that the other end has not released. A repeat is not stored again.
    received: BTreeSet<NonZeroU16>,
    /// The publications that the other end has received and not completed, oldest first.
    released: Vec<NonZeroU16>,
}

/// A packet from the other end that waits for a commit.
enum Step {
    /// A publication, with its packet id and QoS if it needs an answer.
    Publish(Option<(NonZeroU16, QoS)>, Result<Publication, Refused>),
    Release(NonZeroU16),
}

impl Step {
    fn publication(&self) -> Option<&Publication> {
        if let Self::Publish(_, Ok(publication)) = self { Some(publication) } else { None }
    }

    /// The bytes that the step takes in a commit, roughly.
    fn size(&self) -> usize {
        self.publication().map_or(0, |it| it.content.size() + it.topic.ascii().len())
    }

    /// Applies the step to the unfinished ids. Returns `false` if it repeats an earlier step.
    fn apply(&self, unfinished: &mut Unfinished) -> bool {
        match self {
            Self::Publish(Some((id, QoS::ExactlyOnce)), Ok(_)) => unfinished.received.insert(*id),
            Self::Publish(..) => true,
            Self::Release(id) => unfinished.received.remove(id),
        }
    }
}

/// What one commit must do.
pub(super) struct Plan<'a, D> {
    /// How many of the waiting steps the commit covers.
    pub(super) steps: usize,
    pub(super) publications: Vec<&'a Publication>,
    /// The deliveries to acknowledge.
    pub(super) deliveries: Vec<&'a D>,
    /// The unfinished ids, if they change.
    pub(super) unfinished: Option<Unfinished>,
}

/// The flows of one session. `D` is the delivery from the agent that a sent publication stands for.
pub(super) struct Flows<D> {
    unfinished: Unfinished,
    waiting: VecDeque<Step>,
    waiting_bytes: usize,
    /// The most steps in the next commit. It halves at each refusal, until the publication at fault is alone.
    batch: usize,
    /// The ids of the other end's publications that have had no final answer on this connection.
    unanswered: BTreeSet<NonZeroU16>,
    /// This end's publications that have had no answer.
    sent: BTreeMap<NonZeroU16, (QoS, D)>,
    /// This end's publications whose PUBREC waits for a commit, and those whose PUBCOMP does.
    received: Vec<(NonZeroU16, D)>,
    completed: BTreeSet<NonZeroU16>,
    /// Whether a refusal closes the connection, as in MQTT 3. What follows it must not be stored, since it will be repeated.
    pub(super) stops_at_refusal: bool,
    /// The packets to send.
    pub(super) output: Vec<Packet>,
    /// The reasons for the publications that were refused, for the driver to record.
    pub(super) refusals: Vec<String>,
}

impl<D> Flows<D> {
    pub(super) fn new(unfinished: Unfinished) -> Self {
        let (waiting, unanswered, sent, received, completed, output, refusals) = Default::default();
        Self {
            unfinished,
            waiting,
            waiting_bytes: 0,
            batch: BATCH,
            stops_at_refusal: false,
            unanswered,
            sent,
            received,
            completed,
            output,
            refusals,
        }
    }

    /// Starts a new connection. The packets that were never answered are dropped, since the other end repeats them.
    pub(super) fn reconnect(&mut self, is_same_session: bool) {
        self.disconnect();
        self.drop_repeatable();
        self.unanswered.clear();
        self.received.clear();
        if !is_same_session {
            (self.unfinished, self.completed) = Default::default();
        }
        self.output = self.unfinished.released.iter().map(|&id| release(id)).collect();
    }

    fn drop_repeatable(&mut self) {
        self.waiting.retain(|step| matches!(step, Step::Publish(None, _)));
        self.waiting_bytes = self.waiting.iter().map(Step::size).sum();
    }

    fn is_last(&self, step: &Step) -> bool {
        self.stops_at_refusal
            && matches!(step, Step::Publish(Some(_), Err(refused)) if !refused.text.is_empty())
    }

    /// Drops the deliveries that have had no answer.
    pub(super) fn disconnect(&mut self) {
        self.sent.clear();
    }

    pub(super) fn takes_packets(&self) -> bool {
        let factor = if self.in_flight() > 0 { WHILE_AWAITING } else { 1 };
        self.waiting.len() < factor * WAITING_STEPS && self.waiting_bytes < factor * WAITING_BYTES
    }

    /// Whether no step waits for a commit.
    pub(super) fn is_idle(&self) -> bool {
        self.waiting.is_empty()
    }

    /// How many of the other end's publications count against [`RECEIVE_MAXIMUM`].
    pub(super) fn unanswered(&self) -> usize {
        self.unanswered.len()
    }

    /// Takes a publication from the other end, with its packet id and QoS if it needs an answer.
    pub(super) fn publish(
        &mut self,
        id: Option<(NonZeroU16, QoS)>,
        publication: Result<Publication, Refused>,
    ) {
        self.unanswered.extend(id.map(|(id, _)| id));
        let step = Step::Publish(id, publication);
        self.waiting_bytes += step.size();
        self.waiting.push_back(step);
    }

    /// Takes a PUBACK, PUBREC, PUBREL or PUBCOMP. Returns a delivery that has thereby ended with no need for a commit, and
    /// the answer that ended it.
    pub(super) fn acknowledge(&mut self, packet: Packet) -> Option<(D, PublishAck)> {
        let is_sent_with = |qos, id| self.sent.get(id).is_some_and(|(sent, _)| *sent == qos);
        match packet {
            Packet::PublishAck(ack) if is_sent_with(QoS::AtLeastOnce, &ack.packet_id) => {
                return Some((self.sent.remove(&ack.packet_id)?.1, ack));
            }
            Packet::PublishReceived(ack) if is_sent_with(QoS::ExactlyOnce, &ack.packet_id) => {
                let (_, delivery) = self.sent.remove(&ack.packet_id)?;
                if is_refusal(&ack) {
                    return Some((delivery, ack));
                }
                self.received.push((ack.packet_id, delivery));
            }
            // A release for an id whose message is still to be repeated would have the other end take that as new.
            Packet::PublishReceived(ack) if self.unfinished.released.contains(&ack.packet_id) => {
                self.output.push(release(ack.packet_id));
            }
            Packet::PublishRelease(ack) => self.waiting.push_back(Step::Release(ack.packet_id)),
            Packet::PublishComplete(ack) if self.unfinished.released.contains(&ack.packet_id) => {
                self.completed.insert(ack.packet_id);
            }
            _ => {}
        }
        None
    }

    /// How many of this end's publications are unfinished.
    pub(super) fn in_flight(&self) -> usize {
        self.sent.len() + self.received.len() + self.unfinished.released.len()
    }

    /// Whether a packet id can be given to a publication.
    pub(super) fn is_free(&self, id: NonZeroU16) -> bool {
        !self.sent.contains_key(&id)
            && !self.unfinished.released.contains(&id)
            && self.received.iter().all(|(other, _)| *other != id)
    }

    /// Notes that a publication of QoS 1 or 2 has been sent with a free id.
    pub(super) fn note_sent(&mut self, id: NonZeroU16, qos: QoS, delivery: D) {
        self.sent.insert(id, (qos, delivery));
    }

    /// Plans the next commit, unless there is nothing to do. While the site is full, it is planned without `steps`.
    pub(super) fn plan(&self, with_steps: bool) -> Option<Plan<'_, D>> {
        let candidates = self.waiting.iter().take(if with_steps { self.batch } else { 0 });
        if candidates.len() == 0 && self.received.is_empty() && self.completed.is_empty() {
            return None;
        }
        let mut unfinished = self.unfinished.clone();
        self.apply_answers(&mut unfinished.released);
        let (mut steps, mut bytes, mut publications) = (0, 0, Vec::new());
        for step in candidates {
            bytes += step.size();
            if steps > 0 && bytes > BODY {
                break;
            }
            steps += 1;
            let is_new = step.apply(&mut unfinished);
            publications.extend(step.publication().filter(|_| is_new));
            if self.is_last(step) {
                break;
            }
        }
        let deliveries = self.received.iter().map(|(_, delivery)| delivery).collect();
        let unfinished = Some(unfinished).filter(|after| *after != self.unfinished);
        Some(Plan { steps, publications, deliveries, unfinished })
    }

    fn apply_answers(&self, released: &mut Vec<NonZeroU16>) {
        released.retain(|id| !self.completed.contains(id));
        released.extend(self.received.iter().map(|(id, _)| *id));
    }

    /// Answers what the last plan has committed. Returns the deliveries that it has acknowledged.
    pub(super) fn committed(&mut self, steps: usize) -> impl Iterator<Item = D> + use<D> {
        let mut released = std::mem::take(&mut self.unfinished.released);
        self.apply_answers(&mut released);
        self.unfinished.released = released;
        self.completed.clear();
        self.output.extend(self.received.iter().map(|&(id, _)| release(id)));
        for step in Vec::from_iter(self.waiting.drain(..steps)) {
            self.waiting_bytes -= step.size();
            if self.is_last(&step) {
                self.drop_repeatable();
            }
            let is_new = step.apply(&mut self.unfinished);
            self.answer(step, is_new);
        }
        if self.waiting.is_empty() {
            self.waiting = VecDeque::new();
        }
        self.batch = BATCH.min(self.batch * 2);
        std::mem::take(&mut self.received).into_iter().map(|(_, delivery)| delivery)
    }

    fn answer(&mut self, step: Step, is_new: bool) {
        if let Step::Publish(_, Err(refused)) = &step
            && !refused.text.is_empty()
        {
            self.refusals.push(refused.text.clone());
        }
        match step {
            Step::Publish(None, _) => {}
            Step::Publish(Some((packet_id, qos)), publication) => {
                let mut ack = PublishAck { packet_id, ..PublishAck::default() };
                if let Err(Refused { code, text }) = publication {
                    (ack.reason_code, ack.reason_string) = (code, (!text.is_empty()).then(|| text.into()));
                }
                if qos == QoS::AtLeastOnce || is_refusal(&ack) {
                    self.unanswered.remove(&packet_id);
                }
                let packet =
                    if qos == QoS::AtLeastOnce { Packet::PublishAck } else { Packet::PublishReceived };
                self.output.push(packet(ack));
            }
            Step::Release(id) => {
                self.unanswered.remove(&id);
                self.output.push(Packet::PublishComplete(second_ack(id, is_new)));
            }
        }
    }

    /// Makes the next plan smaller than one of so many `steps`, which was refused. Returns `false` if it cannot be.
    pub(super) fn halve(&mut self, steps: usize) -> bool {
        self.batch = (steps / 2).max(1);
        steps > 1
    }

    /// Refuses the first waiting publication for good. The next plan answers it.
    pub(super) fn refuse_first(&mut self, refused: Refused) {
        self.waiting_bytes -= self.waiting.front().map_or(0, Step::size);
        if let Some(Step::Publish(_, publication)) = self.waiting.front_mut() {
            *publication = Err(refused);
        }
    }

    /// Drops the deliveries whose leases have lapsed before their PUBREC could be committed.
    pub(super) fn forget_received(&mut self) {
        self.received.clear();
    }
}

fn second_ack(packet_id: NonZeroU16, is_known: bool) -> PublishAck2 {
    let reason_code = if is_known { PublishAck2Reason::Success } else { PublishAck2Reason::PacketIdNotFound };
    PublishAck2 { packet_id, reason_code, ..PublishAck2::default() }
}

fn release(id: NonZeroU16) -> Packet {
    Packet::PublishRelease(second_ack(id, true))
}
