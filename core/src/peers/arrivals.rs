//! Acts on the frames that neighbours send, and takes or refuses each parcel in them.
//!
//! The core gives every frame to [`Arrivals::frame`], and closes the link if the frame is a violation. A parcel that
//! has been checked goes through [`receive`], whether it came on a link or on a stick. A neighbour whose parcel is
//! refused for lack of space is told when there is space again.

use std::collections::BTreeMap;

use bytes::Bytes;
use rangemap::RangeSet;
use waypost_mcl::administration::Heading;
use waypost_mcl::{Failure, wire};

use super::revocations;
use crate::forward::Sender;
use crate::links::Links;
use crate::mesh::{HashedBody, Mesh, checksum_frame, open_parcel, open_record};
use crate::model::{
    Effect, Ended, ForwardQueueId, Frame, HopHeader, Kind, LinkId, Mailbox, MessageRun, Parcel, ParcelHeader,
    Rejection, Result, RetryInfo, Slot, Source, StoreError, Violation,
};
use crate::send::Broker;
use crate::state::Admission;
use crate::store::Table;
use crate::txn::Txn;

/// The most forward queues of one link that may wait for space at once. One more closes the link.
const MAX_REFUSED_QUEUES: usize = 100_000;

/// Why a frame was not acted on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error(transparent)]
    Peer(#[from] Violation),
    #[error(transparent)]
    Store(#[from] StoreError),
}

#[derive(Default)]
pub(crate) struct Arrivals {
    /// The lowest refused parcel of each forward queue on each link. The neighbour is told when that parcel would fit.
    refused: BTreeMap<LinkId, BTreeMap<ForwardQueueId, (ParcelHeader, HopHeader)>>,
}

impl Arrivals {
    /// Acts on one frame from a link.
    pub(crate) fn frame(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        links: &mut Links,
        broker: &mut Broker,
        link: LinkId,
        bytes: &Bytes,
    ) -> Result<(), Fault> {
        let Some(site) = links.site(link).cloned() else { return Ok(()) };
        let decode = |bytes: &Bytes| wire::sharing(bytes, wire::decode).map_err(Violation::from);
        // A small frame may ask for a large answer, so a neighbour that reads no answers could fill this site's memory.
        if links.has_too_much_unread(link) {
            return Err(Violation::Unread.into());
        }
        let (mut frame, mut frame_bytes) = (decode(bytes)?, bytes.len());
        let priority = match frame {
            Frame::Piece { number, .. } => links.reassembler.priority(link, number),
            _ => frame.priority(),
        };
        links.received(link, bytes.len(), priority);
        if let Frame::Piece { number, offset, bytes } = &frame {
            let Some((whole, began)) = links.reassembler.piece(link, *number, *offset, bytes)? else {
                return Ok(());
            };
            (frame, frame_bytes) = (decode(&whole)?, whole.len());
            // The sender wrote the ages before the first piece, and the last may have come minutes later.
            frame.add_age(tx.now.since(began));
        }
        match frame {
            Frame::Begin(number, outline) => {
                match links.reassembler.begin(tx.now, link, &site, number, outline)? {
                    0 => {}
                    received => tx.emit(links.frame(link, &Frame::Skip(number, received))),
                }
            }
            Frame::Piece { .. } => return Err(Violation::StrayPiece.into()),
            Frame::Skip(number, received) => links.skip((link, number), received),
            Frame::Digest(digest) => mesh.receive_digest(tx.now, &site, links.is_to_leaf(link), &digest),
            Frame::Interests(step) => mesh.receive_interests(&site, links.is_to_leaf(link), step)?,
            Frame::Record { signed, age } => {
                let record = open_record(&mut tx.store, mesh, signed, tx.now - age)?;
                record.into_iter().for_each(|record| mesh.router.receive(tx.now, &site, record));
            }
            Frame::Parcels { headers, body } => {
                let (body, mut parcels) = (HashedBody::new(body), Vec::new());
                for (transfer, header, hop_header) in headers {
                    parcels.push((transfer, open_parcel(tx, mesh, header, hop_header, &body, false)?));
                }
                // Several parcels share one stored body, or two if those for this site add its key. The frame owns
                // each until all the parcels have had their turn, even if one fails.
                let (is_shared, mut stored) = (parcels.len() > 1, [None; 2]);
                let result = parcels.into_iter().try_for_each(|(transfer, parcel)| {
                    let store = || tx.provisionally(|tx| tx.store.add_copy_of(&parcel));
                    let copy = &mut stored[usize::from(parcel.ciphertext.is_some())];
                    let shared = is_shared.then(|| *copy.get_or_insert_with(store));
                    self.parcel(tx, mesh, links, broker, Sender(link, transfer), Parcel { shared, ..parcel })
                });
                stored
                    .into_iter()
                    .flatten()
                    .try_for_each(|body| tx.provisionally(|tx| tx.store.release_body(body)))?;
                result?;
            }
            // The guard also tells the link that the parcel has had its answer.
            Frame::Taken(transfer) | Frame::NoSpace(transfer) if !links.answered(link, transfer) => {
                return Err(Violation::Unasked.into());
            }
            Frame::Taken(transfer) => broker.forwarder.taken(tx, links, &site, transfer)?,
            Frame::NoSpace(transfer) => broker.forwarder.refused(link, &site, transfer),
            Frame::Space(queue) => broker.forwarder.space_freed(link, queue),
            Frame::BestEffort { headers, body } => {
                // The body is a slice of the frame, and would keep all of it in memory. Only the body is charged for.
                let is_padded = frame_bytes > 2 * body.len() + 1024;
                let body = HashedBody::new(if is_padded { Bytes::copy_from_slice(&body) } else { body });
                let mut onward = Vec::new();
                for (header, hop_header) in headers {
                    let parcel = open_parcel(tx, mesh, header, hop_header, &body, true)?;
                    match (&parcel.rejection, parcel.ends_at(&tx.site)) {
                        (Some(_), _) => {}
                        (None, true) if parcel.is_unreadable => {}
                        (None, true) => deliver(tx, mesh, broker, parcel)?,
                        (None, false) => onward.push(parcel),
                    }
                }
                broker.forwarder.carry_best_effort(tx, &mut mesh.router, onward);
            }
            Frame::Membership(sync) => revocations::sync(tx, mesh, links, link, sync)?,
            Frame::Cloned => mesh.note_own_clone(),
            Frame::Compare => {
                mesh.compare_with(&site);
                tx.emit(links.frame(link, &checksum_frame(&mesh.membership)));
            }
            Frame::Date(date) => links.set_peer_date(tx, link, date),
            // A neighbour must name itself as the last site that the query has passed, and a leaf relays for nobody.
            Frame::Query(query) if query.passed.last() != Some(&site) => {}
            Frame::Query(query) if links.is_to_leaf(link) && query.passed.len() > 1 => {}
            Frame::Query(query) => tx.raise(Effect::Query(Box::new(query))),
            Frame::Report(report) => tx.raise(Effect::Report(Box::new(report))),
        }
        Ok(())
    }

    /// Takes or refuses a parcel from a link, and answers the neighbour.
    fn parcel(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        links: &mut Links,
        broker: &mut Broker,
        sender @ Sender(link, transfer): Sender,
        parcel: Parcel,
    ) -> Result<(), Fault> {
        let is_receipt = matches!(parcel.header.kind, Kind::Receipt(_));
        match receive(tx, mesh, broker, parcel)? {
            Verdict::NoSpace(parcel) => {
                self.note_refusal(sender, parcel)?;
                tx.emit(links.frame(link, &Frame::NoSpace(transfer)));
            }
            Verdict::Onward(parcel) => {
                broker.forwarder.take_custody(tx, &mut mesh.router, links, sender, parcel)?
            }
            // A receipt need not wait for a commit: if a crash undoes it, a probe fetches another.
            Verdict::Done if is_receipt => tx.emit(links.frame(link, &Frame::Taken(transfer))),
            // Even a duplicate waits, because the commit of its first copy may still fail.
            Verdict::Done => tx.after_commit(links.frame(link, &Frame::Taken(transfer))),
        }
        Ok(())
    }

    fn note_refusal(&mut self, Sender(link, transfer): Sender, parcel: Parcel) -> Result<(), Violation> {
        let refused = self.refused.entry(link).or_default();
        let lowest = refused.get(&transfer.queue).map(|(header, _)| Slot::of(&header.kind));
        if lowest.is_none_or(|lowest| Slot::of(&parcel.header.kind) < lowest) {
            refused.insert(transfer.queue, (parcel.header, parcel.hop_header));
        }
        (refused.len() <= MAX_REFUSED_QUEUES).then_some(()).ok_or(Violation::OutOfRange)
    }

    /// Tells neighbours which of their refused parcels would fit now. Returns how many parcels it has looked at.
    pub(crate) fn offer_space(
        &mut self,
        tx: &mut Txn,
        mesh: &Mesh,
        links: &mut Links,
        broker: &mut Broker,
    ) -> Result<usize> {
        let mut looked_at = 0;
        for (&link, refused) in &mut self.refused {
            looked_at += refused.len();
            for (queue, (header, hop_header)) in std::mem::take(refused) {
                if has_space(tx, mesh, broker, &header, &hop_header)? {
                    tx.emit(links.frame(link, &Frame::Space(queue)));
                } else {
                    refused.insert(queue, (header, hop_header));
                }
            }
        }
        self.refused.retain(|_, refused| !refused.is_empty());
        Ok(looked_at)
    }

    pub(crate) fn link_lost(&mut self, link: LinkId) {
        self.refused.remove(&link);
    }
}

/// What is left to do with a parcel after [`receive`].
pub(super) enum Verdict {
    /// The parcel is refused, and its sender must keep it.
    NoSpace(Parcel),
    /// The parcel is for another site, and there is space for the caller to take custody of it.
    Onward(Parcel),
    /// The parcel has been delivered, quarantined or discarded.
    Done,
}

/// Decides what becomes of a checked parcel, and delivers it if its route ends here.
pub(super) fn receive(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, parcel: Parcel) -> Result<Verdict> {
    let Parcel { header, hop_header, .. } = &parcel;
    let ends_here = parcel.ends_at(&tx.site);
    if parcel.is_unreadable {
        // The origin's next probe finds the parcel missing, and the receipt tells the origin this site's key.
        if tx.may_warn() {
            tracing::info!(origin = %header.from, "dropping a parcel that was encrypted for another key; its origin will send it again");
        }
        return Ok(Verdict::Done);
    }
    match (&parcel.rejection, &header.kind) {
        (None, _) => {}
        // The messages may have been sent in good faith before the key was stolen, and only a person can tell. So
        // relays carry them as usual, and their destination makes them dead letters.
        (Some(Rejection::Revoked(_)), Kind::Messages(run)) if !hop_header.tombstone && run.span.is_none() => {
            if ends_here {
                let is_taken = quarantine(tx, mesh, broker, &parcel, run)?;
                return Ok(if is_taken { Verdict::Done } else { Verdict::NoSpace(parcel) });
            }
        }
        (Some(why), _) => {
            tx.audit_refusal(&header.from, format!("a parcel for {}: {why}", header.to));
            return Ok(Verdict::Done);
        }
    }
    // A parcel may be routed back to its origin. If the origin has released it meanwhile, nothing would end its custody.
    if let Kind::Messages(run) = &header.kind
        && header.from == tx.site
        && broker.outbox.has_released(&tx.store, header, run.first)?
    {
        return Ok(Verdict::Done);
    }
    if !has_space(tx, mesh, broker, header, hop_header)? {
        Ok(Verdict::NoSpace(parcel))
    } else if ends_here {
        deliver(tx, mesh, broker, parcel).map(|()| Verdict::Done)
    } else {
        broker.forwarder.answer_key_request(tx, mesh, header)?;
        Ok(Verdict::Onward(parcel))
    }
}

/// Makes dead letters of the messages that a revoked key has signed, unless they have arrived before. Returns `false`
/// if there is no space for them.
fn quarantine(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    parcel: &Parcel,
    run: &MessageRun,
) -> Result<bool> {
    let ParcelHeader { from, lane, mailbox, priority, .. } = &parcel.header;
    let key = Table::Quarantined.key().name(from.ascii()).lane(*lane);
    let mut quarantined: RangeSet<u64> = tx.store.get(&key)?.unwrap_or_default();
    if quarantined.overlaps(&run.numbers()) || broker.inbox.is_duplicate(&tx.store, &parcel.header, run)? {
        return Ok(true);
    }
    // The origin may be a thief, so it gets none of the reserve.
    if !tx.quota.admits_local(mailbox, *priority) {
        tracing::debug!("there is no space to quarantine the messages of a revoked key");
        return Ok(false);
    }
    let noun = if run.count == 1 { "message" } else { "messages" };
    tx.audit_refusal(from, format!("{} {noun}: the site's key has been revoked", run.count));
    let Mailbox::Queue(queue) = mailbox else { return Ok(true) };
    let mut messages = tx.store.open_body(&parcel.body, run).unwrap_or_default().to_vec();
    let admission = Admission::of(tx, mesh, mailbox, from)?;
    messages.retain(|message| !message.blank && admission.allows(message));
    if !messages.is_empty() {
        quarantined.insert(run.numbers());
        tx.store.put(key, &quarantined);
    }
    let source = Source { late: true, ..source_of(parcel) };
    for message in messages.iter().map(|message| message.to_message(&source, *priority)) {
        let retry = RetryInfo::local(&tx.site, queue, None);
        broker.end(tx, mesh, Ended::new(message, retry, Err(Failure::Revoked)))?;
    }
    Ok(true)
}

fn source_of(Parcel { header, hop_header, .. }: &Parcel) -> Source {
    Source { hops: hop_header.hops, ..Source::local(&header.from, header.lane.epoch) }
}

/// Whether there is space for a parcel. Probes and receipts are always taken, since they are small and free space.
fn has_space(
    tx: &Txn,
    mesh: &Mesh,
    Broker { inbox, forwarder, mailboxes, .. }: &mut Broker,
    header: &ParcelHeader,
    hop_header: &HopHeader,
) -> Result<bool> {
    match (&header.kind, header.ends_at(&tx.site, hop_header)) {
        (Kind::Messages(run), true) => inbox.admits(tx, mesh, mailboxes, header, run, hop_header.tombstone),
        (Kind::Messages(run), false) => forwarder.admits(tx, &mesh.router, header, hop_header, run.first),
        (Kind::Recall(recall), true) => inbox.admits_recall(tx, header, recall),
        (Kind::Recall(recall), false) => {
            forwarder.admits(tx, &mesh.router, header, hop_header, recall.number)
        }
        (Kind::Probe(_) | Kind::Receipt(_) | Kind::BestEffort(_), _) => Ok(true),
    }
}

/// Applies the appointment that an order carries, since an order may overtake the news that its sender is an admin site.
fn note_appointment(tx: &mut Txn, mesh: &mut Mesh, Parcel { header, body, .. }: &Parcel) {
    if let (Kind::Messages(run), Mailbox::Queue(queue)) = (&header.kind, &header.mailbox)
        && queue.is_for_admins()
        && mesh.membership.appointment(&header.from).is_none()
        && let Some(order) = tx.store.open_body(body, run).unwrap_or_default().iter().find(|it| !it.blank)
        && let Ok(Heading { appointment, .. }) = wire::decode_known(&order.content.body)
    {
        mesh.enrol(&mut tx.store, &appointment);
    }
}

/// Gives a parcel whose route ends here to the part that acts on its kind.
fn deliver(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, parcel: Parcel) -> Result<()> {
    note_appointment(tx, mesh, &parcel);
    let Broker { inbox, outbox, forwarder, mailboxes, .. } = broker;
    let header @ ParcelHeader { from, mailbox, priority, .. } = &parcel.header;
    match &header.kind {
        Kind::Messages(run) => inbox.arrive(tx, mesh, mailboxes, &parcel, run)?,
        Kind::Probe(probe) if probe.releases => forwarder.apply_release(tx, header, probe)?,
        Kind::Probe(probe) => inbox.probed(tx, &mut mesh.router, &parcel, probe)?,
        Kind::Receipt(receipt) => outbox.receipt(tx, mesh, forwarder, &parcel, receipt)?,
        Kind::Recall(recall) => inbox.recalled(tx, &parcel, recall)?,
        Kind::BestEffort(_) if mailboxes.queues.is_kept_for_clients(&tx.settings, mailbox) => {}
        Kind::BestEffort(run) => {
            let mut messages = tx.store.open_body(&parcel.body, run).unwrap_or_default();
            let (count, admission) = (messages.len(), Admission::of(tx, mesh, mailbox, from)?);
            if admission.leading(&messages) != Ok(count) {
                let allowed = messages.iter().filter(|message| admission.allows(message));
                messages = Vec::from_iter(allowed.cloned()).into();
                tx.audit_not_allowed(mailbox, from, count - messages.len());
            }
            let life = parcel.life(tx.now);
            mailboxes.enter_best_effort(tx, mailbox, &source_of(&parcel), *priority, life, &messages)?;
        }
    }
    // The messages enter their queue at once, so that the next parcel is judged by the space that they leave.
    inbox.advance(tx, mesh, mailboxes)
}
