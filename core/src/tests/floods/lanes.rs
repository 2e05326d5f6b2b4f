//! Floods of things that take little or no space: lanes, probes, receipts, recalls and tombstones.

use waypost_config::settings::{QueueSettings, Retention};
use waypost_mcl::ReplyTo;

use super::*;
use crate::model::{Predecessor, Recall, Receipt};

const LANES: usize = 10;

fn victim() -> Victim {
    Victim::new(|settings| (settings.limits.lanes, settings.limits.lane_ranges) = (LANES as u64, LANES))
}

fn receipt(epoch: u64, next: u64) -> Kind {
    Kind::Receipt(Receipt { next, ..Receipt::empty(Epoch::from_bits(epoch), 1) })
}

fn recall(number: u64) -> Kind {
    Kind::Recall(Recall { number, lane_state: FRESH, whole: None })
}

fn tombstone(first: u64) -> Kind {
    Kind::Messages(MessageRun { ttl: Some(Duration::MAX), ..pack(first, &[message(1)]).0 })
}

/// Offers a parcel with no body for each header, and returns how many are taken.
fn taken(victim: &mut Victim, headers: impl Iterator<Item = ParcelHeader>) -> usize {
    headers.filter(|header| victim.offer(header, &Bytes::new())).count()
}

#[test]
fn control_parcels_are_taken_but_only_the_newest_kept() {
    let floods: [&dyn Fn(u64) -> ParcelHeader; 4] = [
        &|index| header("q@nowhere", index, Kind::Probe(PROBE)),
        &|index| header("q@nowhere", index, receipt(0, 0)),
        &|index| header("q@nowhere", 0, receipt(index, 0)),
        // Each of these probes makes the victim send a receipt to an origin that it cannot reach.
        &|index| honest(header("q@victim", index, Kind::Probe(PROBE))),
    ];
    for flood in floods {
        let mut victim = victim();
        assert_eq!(taken(&mut victim, (0..30).map(flood)), 30);
        let mut victim = victim.restart();
        assert_eq!(taken(&mut victim, (30..60).map(flood)), 30);
        assert_eq!(victim.rows(Table::Custody), LANES);
    }
}

#[test]
fn lanes_are_limited_per_origin() {
    for (to, kind) in [("q@nowhere", tombstone(0)), ("q@nowhere", recall(0)), ("q@victim", tombstone(1))] {
        let (mut victim, flood) = (victim(), |index| header(to, index, kind.clone()));
        assert_eq!(taken(&mut victim, (0..30).map(flood)), LANES);
        let mut victim = victim.restart();
        assert_eq!(taken(&mut victim, (30..60).map(flood)), 0);
        assert_eq!(taken(&mut victim, (0..30).map(flood).map(honest)), LANES);
        // Ending one lane lets the origin open one more.
        let lane_state = LaneState { floor: 2, follows: None };
        let end = Kind::Probe(Probe { lane_state, forgotten: true, abandoned: true, ..PROBE });
        assert!(victim.offer(&header(to, 0, end), &Bytes::new()));
        assert_eq!(taken(&mut victim, (30..60).map(flood)), 1);
    }
}

#[test]
fn relayed_tombstones_are_limited_per_origin() {
    let mut victim =
        Victim::new(|settings| (settings.limits.lanes, settings.max_bytes) = (LANES as u64, 5120));
    let flood = |first| header("q@nowhere", 0, tombstone(first));
    assert_eq!(taken(&mut victim, (100..200).map(flood)), 20);
    assert_eq!(taken(&mut victim, (0..100).rev().map(flood)), 20);
}

#[test]
fn tombstones_in_one_lane_do_not_block_another() {
    let mut victim = Victim::new(|settings| settings.limits.lanes = LANES as u64);
    assert_eq!(taken(&mut victim, (0..2100).map(|first| header("q@away", 0, tombstone(first)))), 2058);
    assert_eq!(taken(&mut victim, (0..9).map(|first| header("q@near", 1, tombstone(first)))), 3);
}

#[test]
fn lane_at_its_range_limit_can_still_fill_gaps() {
    let mut victim = victim();
    let even = || (1..50).map(|half| half * 2);
    assert_eq!(taken(&mut victim, even().map(|number| header("q@victim", 0, recall(number)))), LANES);
    let at = |first| header("q@victim", 1, tombstone(first));
    assert_eq!(taken(&mut victim, even().rev().map(at)), LANES);
    assert_eq!(taken(&mut victim, (0..100).map(at)), 100);
    assert_eq!(victim.rows(Table::Arrived), 0);
}

#[test]
fn lanes_with_a_missing_predecessor_cost_others_no_reads() {
    let reads = |followers| {
        let mut victim = Victim::new(|_| {});
        let lane_state = LaneState { floor: 1, follows: Some(Predecessor { lane: lane(u64::MAX), end: 1 }) };
        let (run, body) = pack(0, &[message(1)]);
        for index in 0..followers {
            victim.offer(
                &header("q@victim", 2 * index, Kind::Probe(Probe { lane_state, ..PROBE })),
                &Bytes::new(),
            );
            let waiting = Kind::Messages(MessageRun { lane_state, ..run.clone() });
            victim.offer(&header("q@victim", 2 * index + 1, waiting), &body);
        }
        let before = victim.reads.get();
        victim.offer(&honest(header("q@victim", 0, Kind::Messages(run))), &body);
        victim.reads.get() - before
    };
    assert_eq!(reads(50), reads(1));
}

#[test]
fn lanes_to_reply_addresses_count_against_the_caller() {
    let mut victim = Victim::new(|settings| {
        settings.limits.lanes = LANES as u64;
        let stream = QueueSettings { retention: Some(Retention::default()), ..QueueSettings::default() };
        settings.queues.insert("q".parse().unwrap(), stream);
    });
    for first in 0..30 {
        let reply_to = Some(ReplyTo::Queue(format!("q@nowhere{first}").parse().unwrap()));
        let (run, body) = pack(first, &[StoredMessage { reply_to, ..message(1) }]);
        victim.offer(&header("q@victim", 0, Kind::Messages(run)), &body);
    }
    assert_eq!(victim.rows(Table::Lanes), LANES);
}

#[test]
fn origin_forgets_settled_lanes_beyond_its_limit() {
    let mut victim = victim();
    for index in 1..50 {
        assert!(victim.accepts(&format!("q{index}@liar")));
        let lane = LaneId { epoch: victim.core.epoch(), index };
        victim.offer(&ParcelHeader { lane, ..header("q@victim", 0, receipt(0, 1)) }, &Bytes::new());
        assert!(victim.core.broker.outbox.backlogs().count() <= LANES + 1);
    }
    assert!(victim.accepts("q1@liar"));
    assert_eq!(victim.rows(Table::KeptParcels), 1);
}
