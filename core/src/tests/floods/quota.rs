//! Attempts by one origin to get more space than its quota.

use waypost_config::settings::{QueueSettings, Sites};
use waypost_mcl::{Failure, MessageId, Outcome, Subscription};

use super::*;
use crate::mailboxes::Replies;
use crate::model::{Receipt, Retained, Span, Version};
use crate::quota::Usage;

/// The size of the message in each parcel of a flood.
const PARCEL: usize = 16 << 10;

/// The number of parcels in a flood: enough to fill the site and its reserve twice.
const FLOOD: u64 = 160;

/// Offers a flood of parcels, and checks that space is left for another member and for a local client.
#[track_caller]
fn assert_leaves_space(
    mut victim: Victim,
    mut parcel: impl FnMut(&mut Victim, u64) -> (ParcelHeader, Bytes),
) -> Victim {
    for index in 0..FLOOD {
        let (header, body) = parcel(&mut victim, index);
        victim.offer(&header, &body);
        victim.now += Duration::from_millis(10);
    }
    let (run, body) = pack(0, &[message(1)]);
    assert!(victim.core.tx.quota.left() >= MAX_BYTES / 10, "{} bytes are used", victim.core.tx.quota.used());
    assert!(victim.offer(&honest(header("mine@victim", 0, Kind::Messages(run))), &body));
    assert!(victim.accepts("ours"));
    victim
}

#[test]
fn no_flood_pattern_uses_up_the_reserve() {
    let new_lanes = |to: &str, first, index| (to.to_owned(), index, first, Priority::Normal);
    let floods: [&dyn Fn(u64) -> _; 6] = [
        &|index| new_lanes("q@nowhere", 0, index),
        &|index| new_lanes("q@victim", 1, index),
        &|index| new_lanes(&format!("q{index}@victim"), 0, index),
        &|index| new_lanes("q@nowhere", FLOOD - index, 0),
        &|index| new_lanes("q@victim", FLOOD - index, 0),
        &|index| (format!("q@nowhere{index}"), index, 0, Priority::VeryHigh),
    ];
    for flood in floods {
        assert_leaves_space(Victim::new(|_| {}), |_, index| {
            let (to, lane, first, priority) = flood(index);
            let (run, body) = pack(first, &[message(PARCEL)]);
            (ParcelHeader { priority, ..header(&to, lane, Kind::Messages(run)) }, body)
        });
    }
}

#[test]
fn origin_at_its_quota_can_still_fill_a_gap() {
    let mut victim = Victim::new(|_| {});
    let mut offer = |from: &str, queue: u64, first| {
        let (run, body) = pack(first, &[message(PARCEL)]);
        let header = header(&format!("q{queue}@victim"), queue, Kind::Messages(run));
        victim.offer(
            &ParcelHeader { from: from.parse().unwrap(), priority: Priority::VeryHigh, ..header },
            &body,
        )
    };
    for (from, queue) in [("honest", 0), ("honest", 1), ("honest", 2), ("other", 3)] {
        assert!((1..FLOOD).any(|first| !offer(from, queue, first)));
    }
    assert!(offer("honest", 0, 0));
    assert_eq!((victim.core.tx.quota.free(), victim.core.status().queues[0].ready), (0, 1));
}

#[test]
fn early_parcels_do_not_block_the_missing_one() {
    for to in ["q@victim", "q@nowhere"] {
        let mut victim = Victim::new(|_| {});
        let mut offer = |lane, first| {
            let (run, body) = pack(first, &[message(PARCEL)]);
            victim.offer(&header(to, lane, Kind::Messages(run)), &body)
        };
        assert!((0..FLOOD).any(|lane| !offer(lane, 1)));
        assert!(offer(0, 0), "{to}");
    }
}

#[test]
fn shared_body_is_lent_once() {
    let (mut victim, (run, body)) = (Victim::new(|_| {}), pack(0, &[message(PARCEL)]));
    let lent = |victim: &Victim| {
        let (origins, origin) = (&victim.core.tx.quota.origins, "liar".parse().unwrap());
        origins.get(&origin, Usage::Overdraft) + origins.get(&origin, Usage::Reserve)
    };
    victim.core.tx.quota.resize(0);
    let each = |lane| header(&format!("q@away{lane}"), lane, Kind::Messages(run.clone()));
    let transfer = Transfer { queue: Default::default(), slot: Slot::At(0) };
    let headers = (0..20).map(|lane| (transfer, signed(&each(lane)), HopHeader::default())).collect();
    victim.hear(&Frame::Parcels { headers, body: body.clone() });
    victim.settle();
    assert_eq!((victim.rows(Table::Custody), lent(&victim)), (20, body.len() as u64 + 20 * 512));
    let abandoned = Kind::Probe(Probe { abandoned: true, ..PROBE });
    for lane in 0..20 {
        assert!(lent(&victim) > PARCEL as u64);
        victim.offer(&ParcelHeader { kind: abandoned.clone(), ..each(lane) }, &Bytes::new());
    }
    assert_eq!(lent(&victim), 0);
}

#[test]
fn unfinished_large_bodies_leave_a_tenth_free() {
    let sizes = || (0..12).flat_map(|halvings| [MAX_BYTES >> halvings; 2]).zip(0..);
    let (mut announced, mut uploaded) = (Victim::new(|_| {}), Victim::new(|_| {}));
    for (size, index) in sizes() {
        let (run, body) = pack(1, &[message(1)]);
        let span = Some(Span { first: 0, parts: 8, size });
        announced.offer(&header("q@victim", index, Kind::Messages(MessageRun { span, ..run })), &body);
        uploaded.ask(Request::Upload { upload: index, size: Some(size), index: 0, data: "x".into() });
    }
    for mut victim in [announced, uploaded] {
        assert!((MAX_BYTES / 12..MAX_BYTES / 8).contains(&victim.core.tx.quota.free()));
        assert!(victim.accepts("ours@elsewhere"));
    }
}

#[test]
fn tombstones_do_not_use_up_the_reserve() {
    let mut victim =
        Victim::new(|settings| (settings.max_bytes, settings.limits.reserve_bytes) = (8192, 8192));
    let run = MessageRun { ttl: Some(Duration::MAX), ..pack(1, &[message(1)]).0 };
    let taken = (0..64).filter(|&index| {
        victim.offer(&header("q@victim", index, Kind::Messages(run.clone())), &Bytes::new())
    });
    assert!(taken.count() < 24 && victim.core.tx.quota.has_reserve());
}

#[test]
fn large_body_from_disallowed_origin_gets_no_space() {
    let closed = QueueSettings { allow_from: Sites(Some(vec!["honest".into()])), ..QueueSettings::default() };
    let mut victim = Victim::new(|settings| drop(settings.queues.insert("q".parse().unwrap(), closed)));
    let (run, body) = pack(1, &[message(1)]);
    let span = Some(Span { first: 0, parts: 4, size: MAX_BYTES / 2 });
    let part = header("q@victim", 0, Kind::Messages(MessageRun { span, ..run }));
    assert!(victim.offer(&part, &body));
    assert_eq!(victim.core.tx.quota.used(), 0);
    assert!(victim.offer(&honest(part), &body) && victim.core.tx.quota.free() < MAX_BYTES / 2);
}

#[test]
fn unawaited_outcomes_have_a_small_quota() {
    let victim = assert_leaves_space(Victim::new(|_| {}), |victim, index| {
        let request = MessageId::new(victim.core.tx.site.clone(), lane(0).epoch, index);
        let (run, body) =
            pack(index, &[StoredMessage { outcome: Some(Outcome::new(request, None)), ..message(PARCEL) }]);
        (ParcelHeader { mailbox: Mailbox::Replies, ..header("q@victim", 0, Kind::Messages(run)) }, body)
    });
    let tx = &victim.core.tx;
    assert!(tx.quota.admits_local(&Mailbox::Replies, Priority::Normal));
}

#[test]
fn awaited_outcomes_do_not_use_the_unawaited_quota() {
    let mut victim = Victim::new(|_| {});
    for index in 0..=30 {
        let request = MessageId::new(victim.core.tx.site.clone(), lane(0).epoch, index);
        if index < 30 {
            Replies::expect(&mut victim.core.tx.store, &request, &"liar".parse().unwrap()).unwrap();
        }
        let (run, body) =
            pack(index, &[StoredMessage { outcome: Some(Outcome::new(request, None)), ..message(PARCEL) }]);
        victim.offer(
            &ParcelHeader { mailbox: Mailbox::Replies, ..header("q@victim", 0, Kind::Messages(run)) },
            &body,
        );
    }
    assert_eq!(victim.rows(Table::Replies), 31);
}

#[test]
fn dead_letters_of_expired_messages_stay_within_max_bytes() {
    let victim = assert_leaves_space(Victim::new(|_| {}), |_, index| {
        let (run, body) = pack(0, &[StoredMessage { counter: index, ..message(PARCEL) }]);
        let run = MessageRun { ttl: Some(Duration::from_millis(5)), ..run };
        (header("q@victim", index, Kind::Messages(run)), body)
    });
    let status = victim.core.status();
    assert!(status.stored_bytes < MAX_BYTES && status.dead > 50);
    assert_eq!(status.dead + status.expired_dropped, FLOOD);
}

#[test]
fn retained_copies_have_a_quota() {
    let everything = Subscription::new("q".parse().unwrap(), "#".parse().unwrap(), None);
    let newest = QueueSettings { max_messages: Some(1), drops_oldest: true, ..QueueSettings::default() };
    let victim = Victim::new(|settings| {
        settings.queues.insert(everything.queue.clone(), newest);
        settings.subscriptions.push(everything);
    });
    let victim = assert_leaves_space(victim, |victim, index| {
        let retained =
            Some(Retained { version: Version::next(&mut victim.core.tx).unwrap(), replayed: false });
        let topic = format!("t{index}").parse().ok();
        let (run, body) = pack(index, &[StoredMessage { topic, retained, ..message(PARCEL) }]);
        (header("q@victim", 0, Kind::Messages(run)), body)
    });
    assert!((30..45).contains(&victim.rows(Table::Retained)));
    assert_eq!(victim.rows(Table::Given), victim.rows(Table::Retained));
}

#[test]
fn receipt_cannot_replace_a_parcel_and_leak_its_body() {
    let (mut victim, (run, body)) = (Victim::new(|_| {}), pack(5, &[message(PARCEL)]));
    victim.offer(&header("q@away", 0, Kind::Messages(run)), &body);
    // A receipt's slot is its epoch, which here equals the number of the parcel.
    let skipped = vec![(0..1, Failure::Expired)];
    let receipt = Receipt { next: 1, skipped, ..Receipt::empty(Epoch::from_bits(5), 1) };
    victim.offer(&header("q@away", 0, Kind::Receipt(receipt)), &Bytes::new());
    assert_eq!(victim.rows(Table::Bodies), 1);
    victim.offer(&header("q@away", 0, Kind::Probe(Probe { abandoned: true, ..PROBE })), &Bytes::new());
    assert_eq!((victim.rows(Table::Bodies), victim.core.tx.quota.used()), (0, 0));
}
