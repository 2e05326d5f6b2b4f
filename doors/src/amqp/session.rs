//! The state of one AMQP session and its links: windows, credit, delivery ids, and messages that span several frames. This
//! module does no I/O, and does not know what the links lead to.
//!
//! The broker begins no session and attaches no link by itself, so it uses the peer's numbers for channels and handles.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};
use fe2o3_amqp_types::definitions::{AmqpError, Handle, LinkError, Role, SessionError};
use fe2o3_amqp_types::messaging::DeliveryState;
use fe2o3_amqp_types::performatives::{Attach, Begin, Detach, Disposition, Flow, Transfer};

use super::encoding::{Error, Result, error, unsupported};
use super::frames::{Layer, Writer};

/// The highest handle of a link.
const HIGHEST_HANDLE: u32 = 4095;

/// The messages that a producer may have on their way or unanswered.
const CREDIT: u32 = 2000;

/// The most deliveries to a session's consumers that are not settled.
const UNSETTLED: usize = 65_536;

/// The frames of transfers that the peer may send at a time. Credit counts only messages, so this is what bounds their bytes.
const WINDOW: u32 = 512;

/// The broker sets no bound of its own on the frames that it sends.
const OUTGOING_WINDOW: u32 = i32::MAX as u32;

/// The bytes of a frame that are kept for its header and its transfer.
const TRANSFER_BYTES: usize = 64;

/// Identifies a transfer that has arrived, for its answer.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub(super) handle: u32,
    /// The number of the link within the session, since a handle can be used again.
    serial: u64,
    id: u32,
    /// Whether the peer has settled the transfer, and so expects no answer.
    pub(super) is_settled: bool,
}

/// A whole message from the peer.
pub(super) struct Arrival {
    pub(super) receipt: Receipt,
    pub(super) state: Option<DeliveryState>,
    pub(super) payload: Bytes,
}

#[derive(Default)]
struct Link {
    serial: u64,
    /// Whether the peer is the link's sender.
    is_incoming: bool,
    /// Whether the broker has detached the link, and waits for the peer to do so.
    is_detached: bool,
    delivery_count: u32,
    credit: u32,
    drain: bool,
    /// How many of the peer's messages have had no answer.
    unanswered: u32,
    /// The message whose frames are arriving, and its bytes so far.
    partial: Option<(Arrival, BytesMut)>,
}

/// A session. `D` is what each unsettled delivery to the peer stands for.
pub(super) struct Session<D> {
    channel: u16,
    links: BTreeMap<u32, Link>,
    links_so_far: u64,
    next_incoming_id: u32,
    /// How many more frames of transfers the peer may send.
    window: u32,
    next_outgoing_id: u32,
    /// How many more frames of transfers the peer takes.
    peer_window: u32,
    next_delivery_id: u32,
    /// The deliveries by their ids, each with its link's handle.
    unsettled: BTreeMap<u32, (u32, D)>,
    /// The handle and the remaining bytes of a delivery that the peer's window has interrupted.
    unfinished: Option<(u32, Bytes)>,
}

fn link(links: &mut BTreeMap<u32, Link>, handle: u32) -> Result<&mut Link> {
    links
        .get_mut(&handle)
        .ok_or_else(|| error(SessionError::UnattachedHandle, format!("no link has the handle {handle}")))
}

fn transfer(handle: u32) -> Transfer {
    let (delivery_id, delivery_tag, message_format, settled, rcv_settle_mode, state) = Default::default();
    let (more, resume, aborted, batchable) = Default::default();
    let handle = Handle(handle);
    Transfer {
        handle,
        delivery_id,
        delivery_tag,
        message_format,
        settled,
        more,
        rcv_settle_mode,
        state,
        resume,
        aborted,
        batchable,
    }
}

impl<D> Session<D> {
    /// Answers the peer's `begin`.
    pub(super) fn begin(channel: u16, begin: &Begin, out: &mut Writer) -> Result<Self> {
        let answer = Begin {
            remote_channel: Some(channel),
            next_outgoing_id: 0,
            incoming_window: WINDOW,
            outgoing_window: OUTGOING_WINDOW,
            handle_max: Handle(HIGHEST_HANDLE),
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        };
        out.send(channel, &answer)?;
        Ok(Self {
            channel,
            links: BTreeMap::new(),
            links_so_far: 0,
            next_incoming_id: begin.next_outgoing_id,
            window: WINDOW,
            next_outgoing_id: 0,
            peer_window: begin.incoming_window,
            next_delivery_id: 0,
            unsettled: BTreeMap::new(),
            unfinished: None,
        })
    }

    /// Takes the peer's `attach`, which [`accept`](Self::accept) or [`refuse`](Self::refuse) must then answer.
    pub(super) fn attach(&mut self, attach: &Attach) -> Result<()> {
        let Handle(handle) = attach.handle;
        if handle > HIGHEST_HANDLE || self.links.contains_key(&handle) {
            return Err(error(
                SessionError::HandleInUse,
                format!("the handle {handle} is in use, or above {HIGHEST_HANDLE}"),
            ));
        }
        self.links_so_far += 1;
        let is_incoming = attach.role == Role::Sender;
        let delivery_count = attach.initial_delivery_count.filter(|_| is_incoming).unwrap_or(0);
        self.links.insert(
            handle,
            Link { serial: self.links_so_far, is_incoming, delivery_count, ..Link::default() },
        );
        Ok(())
    }

    /// Answers an `attach`, and gives a producer its credit.
    pub(super) fn accept(&mut self, answer: &Attach, out: &mut Writer) -> Result<()> {
        out.send(self.channel, answer)?;
        self.replenish(answer.handle.0, out)
    }

    /// Answers an `attach` without the broker's terminus, and detaches the link (section 2.6.3).
    pub(super) fn refuse(&mut self, mut answer: Attach, why: Error, out: &mut Writer) -> Result<()> {
        match answer.role {
            Role::Sender => answer.source = None,
            Role::Receiver => answer.target = None,
        }
        out.send(self.channel, &answer)?;
        self.fail(answer.handle.0, why, out)
    }

    /// Detaches a link because of an error. What the peer has sent on it meanwhile is ignored.
    pub(super) fn fail(&mut self, handle: u32, why: Error, out: &mut Writer) -> Result<()> {
        let link = link(&mut self.links, handle)?;
        if std::mem::replace(&mut link.is_detached, true) {
            return Ok(());
        }
        (link.partial, link.credit) = (None, 0);
        self.unfinished.take_if(|(of, _)| *of == handle);
        out.send(self.channel, &Detach { handle: Handle(handle), closed: true, error: Some(why) })
    }

    /// Answers the peer's `detach`, unless that is itself an answer.
    pub(super) fn detach(&mut self, answer: &Detach, out: &mut Writer) -> Result<()> {
        let Handle(handle) = answer.handle;
        let was_detached = link(&mut self.links, handle)?.is_detached;
        self.links.remove(&handle);
        self.unfinished.take_if(|(of, _)| *of == handle);
        if was_detached { Ok(()) } else { out.send(self.channel, answer) }
    }

    pub(super) fn link_count(&self) -> usize {
        self.links.len()
    }

    /// The bytes of the messages that have arrived in part.
    pub(super) fn partial_bytes(&self) -> usize {
        self.links.values().flat_map(|link| &link.partial).map(|(_, bytes)| bytes.len()).sum()
    }

    /// Takes the peer's `flow`. Returns whether it takes back credit from a consumer's link.
    pub(super) fn flow(&mut self, flow: &Flow, out: &mut Writer) -> Result<bool> {
        let frames_on_their_way = self.next_outgoing_id.wrapping_sub(flow.next_incoming_id.unwrap_or(0));
        self.peer_window = flow.incoming_window.saturating_sub(frames_on_their_way);
        let (handle, mut is_reduced) = (flow.handle.as_ref().map(|it| it.0), false);
        if let Some(link) = handle.map(|it| link(&mut self.links, it)).transpose()? {
            if link.is_detached {
                return self.go_on_sending(out).map(|()| false);
            } else if let Some(credit) = flow.link_credit.filter(|_| !link.is_incoming) {
                let credit =
                    credit.saturating_sub(link.delivery_count.wrapping_sub(flow.delivery_count.unwrap_or(0)));
                (is_reduced, link.credit, link.drain) = (credit < link.credit, credit, flow.drain);
            }
        }
        if flow.echo {
            self.send_flow(handle, out)?;
        }
        self.go_on_sending(out).map(|()| is_reduced)
    }

    /// Lets the peer send further frames, once it has used half of the window.
    pub(super) fn open_window(&mut self, out: &mut Writer) -> Result<()> {
        if self.window > WINDOW / 2 {
            return Ok(());
        }
        self.window = WINDOW;
        self.send_flow(None, out)
    }

    fn send_flow(&self, handle: Option<u32>, out: &mut Writer) -> Result<()> {
        let link = handle.map(|handle| &self.links[&handle]);
        let flow = Flow {
            next_incoming_id: Some(self.next_incoming_id),
            incoming_window: self.window,
            next_outgoing_id: self.next_outgoing_id,
            outgoing_window: OUTGOING_WINDOW,
            handle: handle.map(Handle),
            delivery_count: link.map(|it| it.delivery_count),
            link_credit: link.map(|it| it.credit),
            available: None,
            drain: link.is_some_and(|it| it.drain),
            echo: false,
            properties: None,
        };
        out.send(self.channel, &flow)
    }

    /// Takes a frame of a transfer, and returns its message once that is whole. A link on which the peer has exceeded
    /// its credit or `largest` fails.
    pub(super) fn transfer(
        &mut self,
        frame: Transfer,
        payload: Bytes,
        largest: usize,
        out: &mut Writer,
    ) -> Result<Option<Arrival>> {
        let violation =
            || error(SessionError::WindowViolation, "a transfer was sent beyond the session's window");
        self.window = self.window.checked_sub(1).ok_or_else(violation)?;
        self.next_incoming_id = self.next_incoming_id.wrapping_add(1);
        let Handle(handle) = frame.handle;
        let link = link(&mut self.links, handle)?;
        if link.is_detached {
            return Ok(None);
        }
        match link.take(frame, payload, largest) {
            Ok(None) => self.replenish(handle, out).map(|()| None),
            Err(why) => self.fail(handle, why, out).map(|()| None),
            whole => whole,
        }
    }

    /// Settles transfers of the peer with one state, and gives their links new credit.
    pub(super) fn answer(
        &mut self,
        receipts: &[Receipt],
        state: &DeliveryState,
        out: &mut Writer,
    ) -> Result<()> {
        let follows = |one: &Receipt, next: &Receipt| {
            one.id.checked_add(1) == Some(next.id) && one.is_settled == next.is_settled
        };
        for run in receipts.chunk_by(follows).filter(|run| !run[0].is_settled) {
            self.settle(Role::Receiver, (run[0].id, run[run.len() - 1].id), Some(state.clone()), out)?;
        }
        for run in receipts.chunk_by(|one, next| one.serial == next.serial) {
            if let Some(link) = self.links.get_mut(&run[0].handle).filter(|link| link.serial == run[0].serial)
            {
                link.unanswered -= run.len() as u32;
                self.replenish(run[0].handle, out)?;
            }
        }
        Ok(())
    }

    /// Whether the link on which a transfer arrived is still there.
    pub(super) fn has_link_of(&self, receipt: &Receipt) -> bool {
        self.links.get(&receipt.handle).is_some_and(|link| link.serial == receipt.serial)
    }

    /// Tops up a producer's credit, once half of it is used. Messages that wait for space keep their part of it.
    fn replenish(&mut self, handle: u32, out: &mut Writer) -> Result<()> {
        let link = link(&mut self.links, handle)?;
        if link.is_incoming && !link.is_detached && link.credit + link.unanswered <= CREDIT / 2 {
            link.credit = CREDIT - link.unanswered;
            self.send_flow(Some(handle), out)?;
        }
        Ok(())
    }

    pub(super) fn settle(
        &self,
        role: Role,
        (first, last): (u32, u32),
        state: Option<DeliveryState>,
        out: &mut Writer,
    ) -> Result<()> {
        let last = (last != first).then_some(last);
        out.send(self.channel, &Disposition { role, first, last, settled: true, state, batchable: false })
    }

    /// How many messages can be sent on a consumer's link now, and whether the peer has asked for a drain. Returns `None`
    /// if the session takes no delivery.
    pub(super) fn credit(&self, handle: u32) -> Option<(u32, bool)> {
        let link = self.links.get(&handle).filter(|link| !link.is_detached && self.unfinished.is_none())?;
        let has_space = self.peer_window > 0 && self.unsettled.len() < UNSETTLED;
        (has_space || link.credit == 0).then_some((link.credit, link.drain))
    }

    /// Ends a drain, which uses up the link's credit.
    pub(super) fn drained(&mut self, handle: u32, out: &mut Writer) -> Result<()> {
        let link = link(&mut self.links, handle)?;
        link.delivery_count = link.delivery_count.wrapping_add(std::mem::take(&mut link.credit));
        self.send_flow(Some(handle), out)?;
        self.links.entry(handle).and_modify(|link| link.drain = false);
        Ok(())
    }

    /// Sends a message on a link that has [`credit`](Self::credit). Without a `delivery`, it is sent settled.
    pub(super) fn send(
        &mut self,
        handle: u32,
        payload: Bytes,
        delivery: Option<D>,
        out: &mut Writer,
    ) -> Result<()> {
        let (link, id) = (link(&mut self.links, handle)?, self.next_delivery_id);
        (link.credit, link.delivery_count) = (link.credit - 1, link.delivery_count.wrapping_add(1));
        self.next_delivery_id = id.wrapping_add(1);
        let first = Transfer {
            delivery_id: Some(id),
            delivery_tag: Some(id.to_be_bytes().to_vec().into()),
            message_format: Some(0),
            settled: Some(delivery.is_none()),
            ..transfer(handle)
        };
        self.unsettled.extend(delivery.map(|delivery| (id, (handle, delivery))));
        self.send_part(first, payload, out)?;
        self.go_on_sending(out)
    }

    fn send_part(&mut self, mut frame: Transfer, mut rest: Bytes, out: &mut Writer) -> Result<()> {
        let part = rest.split_to(rest.len().min(out.largest - TRANSFER_BYTES));
        frame.more = !rest.is_empty();
        self.unfinished = frame.more.then_some((frame.handle.0, rest));
        (self.next_outgoing_id, self.peer_window) =
            (self.next_outgoing_id.wrapping_add(1), self.peer_window - 1);
        out.send_in(Layer::Amqp, self.channel, &frame, part)
    }

    fn go_on_sending(&mut self, out: &mut Writer) -> Result<()> {
        while let Some((handle, rest)) = self.unfinished.take_if(|_| self.peer_window > 0) {
            self.send_part(transfer(handle), rest, out)?;
        }
        Ok(())
    }

    /// Whether a delivery is the oldest of its link that is not settled.
    pub(super) fn is_oldest(&self, id: u32) -> bool {
        self.unsettled
            .get(&id)
            .is_some_and(|(handle, _)| self.unsettled.range(..id).all(|(_, (of, _))| of != handle))
    }

    /// Takes the unsettled deliveries whose ids are in a range, which may wrap around. Each has its link's handle.
    pub(super) fn take_range(&mut self, (first, last): (u32, u32)) -> Vec<(u32, D)> {
        let ranges = if first <= last { vec![first..=last] } else { vec![first..=u32::MAX, 0..=last] };
        let mut taken = Vec::new();
        for range in ranges {
            taken.extend(self.unsettled.extract_if(range, |_, _| true).map(|(_, it)| it));
        }
        taken
    }

    /// Takes the unsettled deliveries of a link.
    pub(super) fn take_of_link(&mut self, handle: u32) -> Vec<D> {
        self.unsettled.extract_if(.., |_, (of, _)| *of == handle).map(|(_, (_, delivery))| delivery).collect()
    }
}

impl Link {
    fn take(&mut self, frame: Transfer, payload: Bytes, largest: usize) -> Result<Option<Arrival>> {
        let (mut arrival, mut bytes) = match self.partial.take() {
            Some(partial) => partial,
            None => (self.start(&frame)?, BytesMut::new()),
        };
        arrival.receipt.is_settled |= frame.settled == Some(true);
        arrival.state = frame.state.or(arrival.state);
        if frame.aborted {
            self.unanswered -= 1;
            return Ok(None);
        } else if bytes.len() + payload.len() > largest {
            return Err(error(
                LinkError::MessageSizeExceeded,
                format!("a message may have {largest} bytes; see max_message"),
            ));
        } else if bytes.is_empty() && !frame.more {
            return Ok(Some(Arrival { payload, ..arrival }));
        }
        bytes.extend_from_slice(&payload);
        if frame.more {
            self.partial = Some((arrival, bytes));
            return Ok(None);
        }
        Ok(Some(Arrival { payload: bytes.freeze(), ..arrival }))
    }

    /// Takes the first frame of a message.
    fn start(&mut self, frame: &Transfer) -> Result<Arrival> {
        let id = frame
            .delivery_id
            .ok_or_else(|| error(AmqpError::InvalidField, "a transfer lacks its delivery id"))?;
        if !self.is_incoming || self.credit == 0 {
            return Err(error(LinkError::TransferLimitExceeded, "a message was sent without credit"));
        } else if frame.resume {
            return Err(unsupported("resuming a delivery"));
        } else if frame.message_format.is_some_and(|format| format != 0) {
            return Err(unsupported("this message format"));
        }
        (self.credit, self.unanswered) = (self.credit - 1, self.unanswered + 1);
        self.delivery_count = self.delivery_count.wrapping_add(1);
        let receipt = Receipt { handle: frame.handle.0, serial: self.serial, id, is_settled: false };
        Ok(Arrival { receipt, state: None, payload: Bytes::new() })
    }
}
