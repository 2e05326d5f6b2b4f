//! What takes little or no room, in great numbers.

use waypost_mcl::ReplyTo;

use super::*;
use crate::core::parcel::{Predecessor, Recall, Receipt};
use crate::core::{QueueSettings, Retention};

const LANES: usize = 10;

fn victim() -> Victim {
    Victim::new(|settings| (settings.limits.lanes, settings.limits.lane_ranges) = (LANES as u64, LANES))
}

fn receipt(epoch: u64, next: u64) -> Kind {
    let (epoch, void, held) = (Epoch::from_bits(epoch), Vec::new(), Vec::new());
    Kind::Receipt(Receipt {
        epoch,
        serial: 1,
        next,
        void,
        held,
        stuck: None,
        echo: None,
        remarks: Default::default(),
    })
}

fn recall(number: u64) -> Kind {
    Kind::Recall(Recall { number, standing: FRESH, whole: None })
}

fn tombstone(first: u64) -> Kind {
    Kind::Messages(Messages { ttl: Some(Duration::MAX), ..pack(first, &[letter(1)]).0 })
}

/// How many of these parcels, which have no body, are taken.
fn taken(victim: &mut Victim, labels: impl Iterator<Item = Label>) -> usize {
    labels.filter(|label| victim.offer(label, &Bytes::new())).count()
}

#[test]
fn probes_and_receipts_are_all_taken_and_only_the_newest_are_kept() {
    let floods: [&dyn Fn(u64) -> Label; 4] = [
        &|index| label("q@nowhere", index, Kind::Probe(PROBE)),
        &|index| label("q@nowhere", index, receipt(0, 0)),
        &|index| label("q@nowhere", 0, receipt(index, 0)),
        // Each draws a receipt, for an origin that is away.
        &|index| honest(label("q@victim", index, Kind::Probe(PROBE))),
    ];
    for flood in floods {
        let mut victim = victim();
        assert_eq!(taken(&mut victim, (0..30).map(flood)), 30);
        let mut victim = victim.restart();
        assert_eq!(taken(&mut victim, (30..60).map(flood)), 30);
        assert_eq!(victim.rows(Table::Tickets), LANES);
    }
}

#[test]
fn an_origin_has_only_so_many_lanes_and_takes_none_of_anothers() {
    for (to, kind) in [("q@nowhere", tombstone(0)), ("q@nowhere", recall(0)), ("q@victim", tombstone(1))] {
        let (mut victim, flood) = (victim(), |index| label(to, index, kind.clone()));
        assert_eq!(taken(&mut victim, (0..30).map(flood)), LANES);
        let mut victim = victim.restart();
        assert_eq!(taken(&mut victim, (30..60).map(flood)), 0);
        assert_eq!(taken(&mut victim, (0..30).map(flood).map(honest)), LANES);
        // One that has ended makes room for one more.
        let standing = Standing { floor: 2, follows: None };
        let end = Kind::Probe(Probe { standing, forgotten: true, abandoned: true, ..PROBE });
        assert!(victim.offer(&label(to, 0, end), &Bytes::new()));
        assert_eq!(taken(&mut victim, (30..60).map(flood)), 1);
    }
}

#[test]
fn an_origin_has_only_so_many_tombstones_carried() {
    let mut victim =
        Victim::new(|settings| (settings.limits.lanes, settings.max_bytes) = (LANES as u64, 5120));
    let flood = |first| label("q@nowhere", 0, tombstone(first));
    assert_eq!(taken(&mut victim, (100..200).map(flood)), 20);
    assert_eq!(taken(&mut victim, (0..100).rev().map(flood)), 20);
}

#[test]
fn tombstones_for_one_site_do_not_slow_an_origins_other_lanes() {
    let mut victim = Victim::new(|settings| settings.limits.lanes = LANES as u64);
    assert_eq!(taken(&mut victim, (0..2100).map(|first| label("q@away", 0, tombstone(first)))), 2058);
    assert_eq!(taken(&mut victim, (0..9).map(|first| label("q@near", 1, tombstone(first)))), 3);
}

#[test]
fn a_lane_has_only_so_many_ranges_and_its_gaps_can_still_be_filled() {
    let mut victim = victim();
    let even = || (1..50).map(|half| half * 2);
    assert_eq!(taken(&mut victim, even().map(|number| label("q@victim", 0, recall(number)))), LANES);
    let at = |first| label("q@victim", 1, tombstone(first));
    assert_eq!(taken(&mut victim, even().rev().map(at)), LANES);
    assert_eq!(taken(&mut victim, (0..100).map(at)), 100);
    assert_eq!(victim.rows(Table::Arrived), 0);
}

#[test]
fn lanes_that_follow_one_that_never_comes_cost_an_honest_queue_no_reads() {
    let reads = |followers| {
        let mut victim = Victim::new(|_| {});
        let standing = Standing { floor: 1, follows: Some(Predecessor { lane: lane(u64::MAX), end: 1 }) };
        let (run, body) = pack(0, &[letter(1)]);
        for index in 0..followers {
            victim.offer(
                &label("q@victim", 2 * index, Kind::Probe(Probe { standing, ..PROBE })),
                &Bytes::new(),
            );
            let waiting = Kind::Messages(Messages { standing, ..run.clone() });
            victim.offer(&label("q@victim", 2 * index + 1, waiting), &body);
        }
        let before = victim.reads.get();
        victim.offer(&honest(label("q@victim", 0, Kind::Messages(run))), &body);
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
        let (run, body) = pack(first, &[Letter { reply_to, ..letter(1) }]);
        victim.offer(&label("q@victim", 0, Kind::Messages(run)), &body);
    }
    assert_eq!(victim.rows(Table::Lanes), LANES);
}

#[test]
fn an_origin_forgets_its_settled_lanes_when_it_has_very_many() {
    let mut victim = victim();
    for index in 1..50 {
        assert!(victim.accepts(&format!("q{index}@liar")));
        let lane = LaneId { epoch: victim.core.epoch(), index };
        victim.offer(&Label { lane, ..label("q@victim", 0, receipt(0, 1)) }, &Bytes::new());
        assert!(victim.core.post.outbox.backlogs().count() <= LANES + 1);
    }
    assert!(victim.accepts("q1@liar"));
    assert_eq!(victim.rows(Table::Kept), 1);
}
