//! Rebuilds the outbox from the intact rows of a damaged store.
//!
//! Lanes keep their numbers, so that no message enters its queue twice. A parcel whose row is lost is rebuilt from its
//! custody record, if it was still waiting to leave. Otherwise it leaves a hole in its lane, and the floor jumps over the
//! hole when it gets there.

use std::collections::BTreeMap;

use rangemap::RangeSet;
use waypost_mcl::wire;
use waypost_routing::Router;

use super::lane::{KeptParcel, Lane};
use super::parts;
use crate::forward::{CarriedBody, salvaged_drafts, salvaged_policy};
use crate::model::{
    Kind, LaneId, LaneKey, LaneState, Life, Mailbox, ParcelHeader, Result, SendOptions, Signed,
};
use crate::quota;
use crate::state::Gaps;
use crate::store::{DamagedStore, Table};
use crate::txn::Salvage;

/// A lane that is being rebuilt.
struct Rebuilt {
    lane: Lane,
    /// Whether the lane's own row was intact. Without it, nobody knows how many messages were lost.
    has_row: bool,
    /// The numbers of the intact parcels.
    saved: RangeSet<u64>,
}

impl Rebuilt {
    fn new(mut lane: Lane, has_row: bool) -> Self {
        (lane.cost, lane.history.overdue) = Default::default();
        Self { lane, has_row, saved: RangeSet::new() }
    }
}

type Lanes = BTreeMap<LaneId, Rebuilt>;

/// Copies the intact lanes and parcels to the new store. Returns, for each lane, the unconfirmed numbers that it lacks.
pub(crate) fn salvage(salvage: &mut Salvage<'_>, router: &Router) -> Result<Gaps> {
    let rows = salvage.old.rows::<Lane>(Table::Lanes.key());
    let mut lanes: Lanes = rows.map(|(_, lane)| (lane.id, Rebuilt::new(lane, true))).collect();
    for (_, kept) in salvage.old.rows::<KeptParcel>(Table::KeptParcels.key()) {
        save_parcel(salvage, router, &mut lanes, &kept)?;
    }
    for draft in salvaged_drafts(salvage) {
        if let Some(kept) = from_draft(&salvage.old, &lanes, draft) {
            save_parcel(salvage, router, &mut lanes, &kept)?;
        }
    }
    Ok(lanes.into_iter().map(|(id, rebuilt)| (id, finish(salvage, rebuilt))).collect())
}

fn is_saved(lanes: &Lanes, lane: LaneId, number: u64) -> bool {
    lanes.get(&lane).is_some_and(|rebuilt| rebuilt.saved.contains(&number))
}

/// Adds a parcel to its lane, if its header and body are intact.
fn save_parcel(
    salvage: &mut Salvage<'_>,
    router: &Router,
    lanes: &mut Lanes,
    kept: &KeptParcel,
) -> Result<()> {
    let Ok(header) = wire::decode::<ParcelHeader>(&kept.header.data) else { return Ok(()) };
    if is_saved(lanes, header.lane, kept.first) {
        return Ok(());
    }
    let Some(messages) = salvage.messages_of(kept.body)? else { return Ok(()) };
    salvage.advance_clock(kept.born);
    if !lanes.contains_key(&header.lane) {
        lanes.insert(header.lane, Rebuilt::new(infer_lane(salvage, lanes, &header, kept), false));
    }
    let Rebuilt { lane, saved, .. } = lanes.get_mut(&header.lane).expect("a missing lane was just added");
    saved.insert(kept.numbers());
    lane.end = lane.end.max(kept.end());
    let non_messages = kept.message_numbers().zip(messages.iter()).filter(|(_, message)| message.blank);
    lane.non_messages.extend(non_messages.map(|(number, _)| number..number + 1));
    lane.non_messages.extend(kept.span.map(|_| kept.message_numbers().end..kept.end()));
    lane.insert(&mut salvage.tx, router, kept)?;
    parts::salvage(salvage, (lane.id, kept.first));
    salvage.pace()
}

/// Makes the origin's copy of a parcel from its custody record, if the copy's own row is lost. That cannot be done for a
/// large message.
fn from_draft(
    old: &DamagedStore,
    lanes: &Lanes,
    (header, life, carried): (Signed, Life, CarriedBody),
) -> Option<KeptParcel> {
    let ParcelHeader { kind: Kind::Messages(run), lane, priority, .. } = wire::decode(&header.data).ok()?
    else {
        return None;
    };
    if run.span.is_some() || is_saved(lanes, lane, run.first) {
        return None;
    }
    let CarriedBody { body, shared, topic_version, .. } = carried;
    let size = old.bytes(&body.key(Table::Bodies))?.len();
    Some(KeptParcel {
        first: run.first,
        count: run.count,
        header,
        body,
        cost: quota::cost(size as u64),
        shared,
        superseded: false,
        span: None,
        blob: None,
        options: SendOptions {
            ttl: life.ttl,
            awaited: run.awaited,
            topic_version,
            ..SendOptions::plain(priority)
        },
        born: life.born,
        superseded_hash: None,
        deadline: None,
    })
}

/// Stores a rebuilt lane and counts its messages for the report. Returns the unconfirmed numbers that it lacks.
fn finish(salvage: &mut Salvage<'_>, Rebuilt { mut lane, has_row, saved }: Rebuilt) -> RangeSet<u64> {
    let unconfirmed = |lane: &Lane| lane.messages_in(&(lane.confirmed..lane.end));
    let before = has_row.then_some(unconfirmed(&lane));
    let gaps = RangeSet::from_iter(saved.gaps(&(lane.confirmed..u64::MAX)));
    lane.end = saved.last().map_or(lane.floor, |last| last.end);
    lane.confirmed = lane.confirmed.min(lane.end);
    lane.non_messages.extend(gaps.iter().filter(|gap| gap.end <= lane.end).cloned());
    lane.save(&mut salvage.tx.store);
    salvage.count(format!("in the outbox for {}", lane.key.address()), unconfirmed(&lane), before);
    gaps
}

/// Infers a lane whose own row is lost from its lowest intact parcel.
fn infer_lane(salvage: &Salvage<'_>, others: &Lanes, header: &ParcelHeader, kept: &KeptParcel) -> Lane {
    let constraints = salvaged_policy(salvage, header.lane).unwrap_or_default();
    let key = LaneKey::new(header.to.clone(), header.mailbox.clone(), header.priority);
    let large = kept.span.is_some() && key.mailbox == Mailbox::Replies;
    let key = LaneKey { constraints, anywhere: key.is_unbound(), large, ..key };
    let LaneState { floor, follows } =
        if let Kind::Messages(run) = &header.kind { run.lane_state } else { LaneState::default() };
    let rank = follows.map_or(0, |before| 1 + others.get(&before.lane).map_or(0, |other| other.lane.rank));
    Lane { follows, rank, floor, confirmed: floor, ..Lane::new(header.lane, key, kept.born) }
}
