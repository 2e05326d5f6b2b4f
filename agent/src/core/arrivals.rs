//! What neighbours send: checking each frame, and taking or refusing each parcel.

use std::collections::BTreeMap;

use bytes::Bytes;
use rangemap::RangeSet;
use waypost_mcl::{Address, Failure, wire};

use super::context::Context;
use super::dead::Postmark;
use super::frame::{self, Frame, Violation};
use super::inquiry::Report;
use super::io::LinkId;
use super::links::Links;
use super::parcel::{Journey, Kind, Label, Letter, Mailbox, Messages, Parcel, Signed, Source};
use super::post::Post;
use super::relay::{Sender, Slot, TrackNo, Transfer};
use super::roll::{self, Unwelcome};
use super::store::{Result, StoreError, Table};

/// The most tracks that one neighbour may have been refused at once. More close the link.
const REFUSED_TRACKS: usize = 100_000;

/// Why a frame was not acted on.
pub(crate) enum Fault {
    Peer(Violation),
    Store(StoreError),
}

impl From<Violation> for Fault {
    fn from(violation: Violation) -> Self {
        Self::Peer(violation)
    }
}

impl From<StoreError> for Fault {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

#[derive(Default)]
pub(crate) struct Arrivals {
    /// The lowest parcel that was refused of each neighbour's tracks. It is told when that one would fit.
    refused: BTreeMap<LinkId, BTreeMap<TrackNo, (Label, Journey)>>,
    /// The answers that have come to this site's own questions.
    pub(crate) reports: Vec<Report>,
}

impl Arrivals {
    pub(crate) fn frame(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        post: &mut Post,
        link: LinkId,
        bytes: &Bytes,
    ) -> std::result::Result<(), Fault> {
        let Some(site) = links.site(link).cloned() else { return Ok(()) };
        let decode = |bytes: &Bytes| wire::sharing(bytes, wire::decode).map_err(Violation::from);
        // A few bytes may ask for many, and the driver would see the answers only after many more such frames.
        if links.is_unread(link) {
            return Err(Violation::Unread.into());
        }
        let (mut frame, mut frame_bytes) = (decode(bytes)?, bytes.len());
        let priority = match frame {
            Frame::Piece { number, .. } => links.joiner.priority(link, number),
            _ => frame.priority(),
        };
        links.received(link, bytes.len(), priority);
        if let Frame::Piece { number, offset, bytes } = &frame {
            let Some(whole) = links.joiner.piece(link, *number, *offset, bytes)? else { return Ok(()) };
            (frame, frame_bytes) = (decode(&whole)?, whole.len());
        }
        let mut answered =
            |transfer| links.answered(link, transfer).then_some(transfer).ok_or(Violation::Unasked);
        match frame {
            Frame::Begin(number, outline) => match links.joiner.begin(link, &site, number, outline)? {
                0 => {}
                held => cx.emit(links.frame(link, &Frame::Skip(number, held))),
            },
            Frame::Piece { .. } => return Err(Violation::StrayPiece.into()),
            Frame::Skip(number, held) => links.skip((link, number), held),
            Frame::Digest(digest) => cx.router.receive_digest(cx.now, &site, &digest),
            Frame::Record { sealed, age } => {
                let advert = frame::open_record(cx, sealed, cx.now - age)?;
                advert.into_iter().for_each(|advert| cx.router.receive(cx.now, &site, advert));
            }
            Frame::Parcels { labels, body } => {
                let body = hashed(body);
                let open =
                    |(transfer, label, journey)| Ok((transfer, open(cx, label, journey, &body, false)?));
                let parcels: Vec<_> =
                    labels.into_iter().map(open).collect::<std::result::Result<_, Violation>>()?;
                let shared =
                    (parcels.len() > 1).then(|| cx.provisionally(|cx| cx.bodies.add(&mut cx.store, &body.0)));
                let taken = parcels.into_iter().try_for_each(|(transfer, parcel)| {
                    self.parcel(cx, links, post, Sender(link, transfer), Parcel { shared, ..parcel })
                });
                shared
                    .map_or(Ok(()), |body| cx.provisionally(|cx| cx.bodies.release(&mut cx.store, body)))?;
                taken?;
            }
            Frame::Taken(transfer) => {
                let transfer = answered(transfer)?;
                post.relay.taken(cx, links, transfer)?
            }
            Frame::NoRoom(transfer) => post.relay.refused(link, &site, answered(transfer)?),
            Frame::Room(track) => post.relay.room(link, track),
            Frame::Fleeting { labels, body } => {
                // A slice would keep the whole frame in memory while it waits, and only the body is charged for.
                let is_padded = frame_bytes > 2 * body.len() + 1024;
                let body = hashed(if is_padded { Bytes::copy_from_slice(&body) } else { body });
                let mut onward = Vec::new();
                for (label, journey) in labels {
                    match open(cx, label, journey, &body, true)? {
                        Parcel { unwelcome: Some(_), .. } => {}
                        parcel if has_arrived(cx, &parcel.label, &parcel.journey) => {
                            arrive(cx, post, parcel)?
                        }
                        parcel => onward.push(parcel),
                    }
                }
                post.relay.carry_fleeting(cx, onward);
            }
            Frame::Roll(word) => roll::hear(cx, links, link, word)?,
            Frame::Cloned => cx.note_own_clone(),
            Frame::Compare => {
                cx.router.compare_with(&site);
                roll::greet(&cx.roll).into_iter().for_each(|frame| cx.emit(links.frame(link, &frame)));
            }
            Frame::Date(date) => links.heard_date(cx, link, date),
            Frame::Question(question) => drop(question.consider(cx, links, post)?.pass_back(cx, links)),
            Frame::Report(report) => self.reports.extend(report.pass_back(cx, links)),
        }
        Ok(())
    }

    /// Takes or refuses a parcel.
    fn parcel(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        post: &mut Post,
        sender @ Sender(link, transfer): Sender,
        parcel: Parcel,
    ) -> std::result::Result<(), Fault> {
        let is_receipt = matches!(parcel.label.kind, Kind::Receipt(_));
        match sort(cx, post, parcel)? {
            Sorted::NoRoom(parcel) => {
                self.refuse(link, transfer, parcel)?;
                cx.emit(links.frame(link, &Frame::NoRoom(transfer)));
            }
            Sorted::Onward(parcel) => post.relay.take_over(cx, links, sender, parcel)?,
            // A receipt is not worth a sync: if a crash undoes it, a probe draws another.
            Sorted::Done if is_receipt => cx.emit(links.frame(link, &Frame::Taken(transfer))),
            // A duplicate waits like its first copy, whose commit may still fail.
            Sorted::Done => cx.after_commit(links.frame(link, &Frame::Taken(transfer))),
        }
        Ok(())
    }

    fn refuse(
        &mut self,
        link: LinkId,
        transfer: Transfer,
        parcel: Parcel,
    ) -> std::result::Result<(), Violation> {
        let refused = self.refused.entry(link).or_default();
        let lowest = refused.get(&transfer.track).map(|(label, _)| Slot::of(&label.kind));
        if lowest.is_none_or(|lowest| Slot::of(&parcel.label.kind) < lowest) {
            refused.insert(transfer.track, (parcel.label, parcel.journey));
        }
        (refused.len() <= REFUSED_TRACKS).then_some(()).ok_or(Violation::OutOfRange)
    }

    /// Tells neighbours of the refused parcels that would now be taken. Returns how many were looked at.
    pub(crate) fn offer_room(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        post: &mut Post,
    ) -> Result<usize> {
        let mut looked_at = 0;
        for (&link, refused) in &mut self.refused {
            looked_at += refused.len();
            for (track, (label, journey)) in std::mem::take(refused) {
                if admits(cx, post, &label, &journey)? {
                    cx.emit(links.frame(link, &Frame::Room(track)));
                } else {
                    refused.insert(track, (label, journey));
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

pub(crate) fn hashed(body: Bytes) -> (Bytes, blake3::Hash) {
    let hash = blake3::hash(&body);
    (body, hash)
}

/// Checks a parcel that has just crossed a link, in a frame for best-effort ones or not.
pub(crate) fn open(
    cx: &mut Context,
    label: Signed,
    mut journey: Journey,
    body: &(Bytes, blake3::Hash),
    fleeting: bool,
) -> std::result::Result<Parcel, Violation> {
    journey.hops = journey.hops.saturating_add(1);
    journey.rushed = journey.rushed.saturating_add(1);
    journey.constraints.cross_to(&cx.site);
    let parcel = frame::open_parcel(cx, label, journey, body)?;
    if matches!(parcel.label.kind, Kind::Messages(_) | Kind::Fleeting(_)) {
        cx.calendar.note_use_of_clock();
    }
    (matches!(parcel.label.kind, Kind::Fleeting(_)) == fleeting).then_some(parcel).ok_or(Violation::Altered)
}

/// What is left to do with a parcel, however it came.
pub(crate) enum Sorted {
    NoRoom(Parcel),
    Onward(Parcel),
    Done,
}

/// Takes a parcel in, if it ends here.
pub(crate) fn sort(cx: &mut Context, post: &mut Post, parcel: Parcel) -> Result<Sorted> {
    let Parcel { label, journey, .. } = &parcel;
    match (&parcel.unwelcome, &label.kind) {
        (None, _) => {}
        // Its site may have sent it in good faith, before the theft. Only a person can tell.
        (Some(Unwelcome::Revoked(_)), Kind::Messages(run)) if !journey.tombstone && run.span.is_none() => {
            if has_arrived(cx, label, journey) {
                return Ok(if set_aside(cx, post, &parcel, run)? {
                    Sorted::Done
                } else {
                    Sorted::NoRoom(parcel)
                });
            }
        }
        (Some(why), _) => {
            cx.audit_refusal(&label.from, format!("a parcel for {}: {why}", label.to));
            return Ok(Sorted::Done);
        }
    }
    Ok(if !admits(cx, post, label, journey)? {
        Sorted::NoRoom(parcel)
    } else if has_arrived(cx, label, journey) {
        arrive(cx, post, parcel).map(|()| Sorted::Done)?
    } else {
        Sorted::Onward(parcel)
    })
}

/// Makes dead letters of the messages that a revoked key has signed. Returns whether there was room.
fn set_aside(cx: &mut Context, post: &mut Post, parcel: &Parcel, run: &Messages) -> Result<bool> {
    let Label { from, lane, mailbox, priority, .. } = &parcel.label;
    let key = Table::SetAside.key().name(from.as_str()).lane(*lane);
    let mut aside: RangeSet<u64> = cx.store.get(&key)?.unwrap_or_default();
    if aside.overlaps(&run.numbers()) || post.inbox.has_had(cx, &parcel.label, run)? {
        return Ok(true);
    }
    // Its origin may be a thief, and so gets none of the reserve.
    if !cx.admits(&cx.local(mailbox.clone()), *priority) {
        tracing::debug!("there is no room to set aside the messages of a revoked key");
        return Ok(false);
    }
    cx.audit_refusal(from, format!("{} messages: its key has been revoked", run.count));
    let Mailbox::Queue(queue) = mailbox else { return Ok(true) };
    let source = Source { origin: from.clone(), epoch: lane.epoch, hops: parcel.journey.hops, late: true };
    let to = Address::new(queue.clone(), Some(cx.site.clone()));
    let mut letters = cx.bodies.open(&parcel.body, run).unwrap_or_default().to_vec();
    letters.retain(|it| !it.blank && cx.allowed(mailbox, from, std::slice::from_ref(it)).is_ok());
    if !letters.is_empty() {
        aside.insert(run.numbers());
        cx.store.put(key, &aside);
    }
    for letter in letters {
        let postmark = Postmark { to: to.clone(), constraints: Default::default(), ttl: None };
        post.dead.add(cx, &letter.to_message(&source, *priority), postmark, Failure::Revoked)?;
    }
    Ok(true)
}

/// A parcel that must still pass other sites has not arrived, even at its destination.
fn has_arrived(cx: &Context, label: &Label, journey: &Journey) -> bool {
    label.to == cx.site && journey.constraints.via.is_empty()
}

/// Probes and receipts are always taken. They are small, and room is freed through them.
fn admits(cx: &Context, post: &mut Post, label: &Label, journey: &Journey) -> Result<bool> {
    match (&label.kind, has_arrived(cx, label, journey)) {
        (Kind::Messages(run), true) => post.inbox.admits(cx, &post.mailboxes, label, run, journey.tombstone),
        (Kind::Messages(run), false) => post.relay.admits(cx, label, journey, run.first),
        (Kind::Recall(recall), true) => post.inbox.admits_recall(cx, label, recall),
        (Kind::Recall(recall), false) => post.relay.admits(cx, label, journey, recall.number),
        (Kind::Probe(_) | Kind::Receipt(_) | Kind::Fleeting(_), _) => Ok(true),
    }
}

fn arrive(cx: &mut Context, post: &mut Post, parcel: Parcel) -> Result<()> {
    match &parcel.label.kind {
        Kind::Messages(run) => post.inbox.arrive(cx, &post.mailboxes, &parcel, run)?,
        Kind::Probe(probe) if probe.releases => {
            post.relay.release_below(cx, &parcel.label, probe.standing.floor)?
        }
        Kind::Probe(probe) => post.inbox.probed(cx, &parcel, probe)?,
        Kind::Receipt(receipt) => post.outbox.receipt(cx, &mut post.relay, &parcel, receipt)?,
        Kind::Recall(recall) => post.inbox.recalled(cx, &parcel, recall)?,
        Kind::Fleeting(_) if post.mailboxes.queues.is_kept_for_clients(cx, &parcel.label.mailbox) => {}
        Kind::Fleeting(run) => {
            let Label { from, lane, mailbox, priority, .. } = &parcel.label;
            let source =
                Source { origin: from.clone(), epoch: lane.epoch, hops: parcel.journey.hops, late: false };
            let mut letters = cx.bodies.open(&parcel.body, run).unwrap_or_default();
            let given = letters.len();
            if cx.allowed(mailbox, from, &letters) != Ok(given) {
                let is_allowed = |it: &&Letter| cx.allowed(mailbox, from, std::slice::from_ref(it)).is_ok();
                letters = Vec::from_iter(letters.iter().filter(is_allowed).cloned()).into();
                cx.audit_turning_away(mailbox, from, given - letters.len());
            }
            post.mailboxes.enter_fleeting(cx, mailbox, &source, *priority, parcel.life(cx.now), &letters)?;
        }
    }
    // At once, so that the next parcel is judged by the room that this one leaves.
    post.inbox.advance(cx, &mut post.mailboxes)
}
