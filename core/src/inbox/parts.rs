//! Gathers the parts of a large message at its destination.
//!
//! Whichever of the message's parcels arrives first reserves the space and holds the numbers for all of them. The
//! message then waits in its lane like any other, until none of its numbers is missing.

use tracing::{debug, warn};
use waypost_mcl::Failure;

use super::lane::{Arrived, Lane};
use crate::mailboxes::Mailboxes;
use crate::mesh::Mesh;
use crate::model::{MessageRun, Parcel, Result, Span};
use crate::quota::{self, Usage};
use crate::state::Admission;
use crate::store::bodies::large;
use crate::store::{Part, TAG};
use crate::txn::Txn;

/// Whether this site can take a large message.
#[derive(PartialEq)]
pub(super) enum Fit {
    Now,
    /// Space may yet be freed, by consumers, on the disk, or by the end of an earlier message.
    Later,
    /// The message fails, because waiting could last for ever: two sites may be full of bodies for each other.
    Never,
    /// The queue accepts nothing from the message's origin.
    NotAllowed,
}

pub(super) fn fit(tx: &Txn, mesh: &Mesh, mailboxes: &Mailboxes, lane: &Lane, span: Span) -> Result<Fit> {
    let (queue, origin) = (lane.mailbox.as_queue(), &lane.name.origin);
    if !Admission::of(tx, mesh, &lane.mailbox, origin)?.may_allow_any() {
        return Ok(Fit::NotAllowed);
    }
    let has_backlog = queue.is_some_and(|queue| !mailboxes.queues.is_empty(tx.settings.resolve(queue)));
    let space = tx.quota.space_for_large(tx.quota.origins.get(origin, Usage::Promised));
    if span.size < space && (!has_backlog || tx.quota.admits_local(&lane.mailbox, lane.priority)) {
        return Ok(Fit::Now);
    }
    let fits_empty_site = span.size < tx.settings.max_bytes - tx.settings.max_bytes / 10;
    let holds_earlier = lane.lowest_held().is_some_and(|lowest| lowest < span.first);
    let may_get_space = has_backlog || tx.quota.is_short_of_disk() || holds_earlier;
    Ok(if fits_empty_site && may_get_space { Fit::Later } else { Fit::Never })
}

/// Stores one parcel of a large message: the message itself, a part of its body, or a tombstone.
pub(super) fn arrive(
    tx: &mut Txn,
    mesh: &Mesh,
    mailboxes: &Mailboxes,
    lane: &mut Lane,
    parcel: &Parcel,
    run: &MessageRun,
    span: Span,
) -> Result<()> {
    let numbers = span.numbers();
    let is_tombstone = parcel.hop_header.tombstone;
    // A tombstone matters even if its own number has arrived, because the missing numbers may never be sent.
    let ends_message = is_tombstone && lane.held.contains(&run.first) && lane.missing.overlaps(&numbers);
    let mut arrived = match ends_message || lane.missing.contains(&run.first) {
        true => lane.arrived(&tx.store, run.first)?,
        false if lane.is_duplicate(&numbers) => return Ok(()),
        false => {
            let fit = (!is_tombstone).then(|| fit(tx, mesh, mailboxes, lane, span)).transpose()?;
            begin(tx, lane, parcel, span, fit)
        }
    };
    // A parcel is ignored if it disagrees with the first one about the message's span.
    let Some((_, blob)) = arrived.large.filter(|&(first_span, _)| first_span == span) else { return Ok(()) };
    lane.missing.remove(run.numbers());
    let mut is_valid = true;
    if is_tombstone {
        lane.mark_skipped(&numbers, &super::cause_of_tombstone(tx, parcel, run));
    } else if lane.skipped.overlaps(&numbers) {
        // The message will not enter, so no more of it is stored.
    } else if let Some(index) = run.part() {
        let part = Part { body: tx.store.add_body_of(parcel)?, hash: run.hash, size: parcel.body.len() };
        let overhead = 1 + if parcel.ciphertext.is_some() { TAG } else { 0 };
        let gathered = large::add_part(&mut tx.store, blob, index, part, part.size.saturating_sub(overhead))?;
        is_valid = gathered <= span.size;
    } else if let Some(messages) = tx.store.open_body(&parcel.body, run) {
        let mut content = messages[0].content.clone();
        match &mut content.large {
            Some(large) => large.handle = blob.0,
            // The origin has put a placeholder in the message's place, and will send no parts.
            None => lane.missing.remove(numbers.clone()),
        }
        arrived.body = Some(tx.store.add_body_for(parcel.body.to_vec(), &content)?);
    } else {
        is_valid = false;
    }
    if !is_valid {
        if tx.may_warn() {
            warn!(origin = %lane.name.origin, "refusing a large message: its body does not match its parcel headers");
        }
        lane.mark_skipped(&numbers, &Failure::TooLarge);
    }
    if lane.skipped.overlaps(&numbers) {
        lane.missing.remove(numbers);
    }
    tx.store.put(lane.arrived_key(&arrived), &arrived);
    Ok(())
}

/// Holds all the numbers of a large message when the first of its parcels arrives. Space is reserved for the body if it
/// fits, and otherwise the message is skipped. A tombstone has no `fit`.
fn begin(tx: &mut Txn, lane: &mut Lane, parcel: &Parcel, span: Span, fit: Option<Fit>) -> Arrived {
    let cost = quota::cost(if fit == Some(Fit::Now) { span.size } else { 0 });
    let large = Some((span, large::create(&mut tx.store, tx.epoch)));
    let arrived = Arrived { large, ..Arrived::new(tx, lane, parcel, span.numbers(), cost) };
    lane.hold(tx, &arrived);
    lane.missing.insert(span.numbers());
    match fit {
        Some(Fit::NotAllowed) => {
            tx.audit_not_allowed(&lane.mailbox, &lane.name.origin, 1);
            lane.mark_skipped(&span.numbers(), &Failure::NotAllowed);
        }
        Some(Fit::Never | Fit::Later) => lane.mark_skipped(&span.numbers(), &Failure::TooLarge),
        Some(Fit::Now) | None => {}
    }
    arrived
}

/// Whether the held message at `number` can enter or be skipped, which a large one cannot while parts are missing. If
/// any number of a large message is skipped, all are, and its parts are no longer awaited.
pub(super) fn is_ready(tx: &Txn, lane: &mut Lane, number: u64) -> Result<bool> {
    if lane.large_parts == 0 {
        return Ok(true);
    }
    let arrived = lane.arrived(&tx.store, number)?;
    let Some(numbers) = arrived.large.map(|(span, _)| span.numbers()) else { return Ok(true) };
    let cause = lane.skipped.overlapping(&numbers).next().map(|(_, cause)| cause.clone());
    if let Some(cause) = cause.or(arrived.life.is_over(tx.now).then_some(Failure::Expired)) {
        lane.mark_skipped(&numbers, &cause);
        lane.missing.remove(numbers.clone());
    }
    Ok(!lane.missing.overlaps(&numbers))
}

/// Drops the unfinished large messages that start below `number`, since their origin will send no more of them. Returns
/// `number`, or the end of the last dropped message if that is higher.
pub(super) fn abandon(tx: &mut Txn, lane: &mut Lane, number: u64) -> Result<u64> {
    let mut end = number;
    while let Some(missing) = lane.missing.first().map(|range| range.start)
        && let arrived = lane.arrived(&tx.store, missing)?
        && arrived.first < number
    {
        let numbers = arrived.first..arrived.end();
        debug!(origin = %lane.name.origin, "abandoning a large message that has partly arrived");
        lane.missing.remove(numbers.clone());
        lane.held.remove(numbers.clone());
        lane.passed.extend(arrived.late.then_some(numbers.clone()));
        lane.release(tx, &arrived)?;
        end = end.max(numbers.end);
    }
    Ok(end)
}
