//! Ways round the shares of the room.

use waypost_mcl::{Failure, MessageId, Outcome, Subscription};

use super::*;
use crate::core::editions::{Retained, Stamp};
use crate::core::parcel::{Receipt, Span};
use crate::core::replies::Replies;
use crate::core::shares::Held;
use crate::core::{QueueSettings, Sites};

const PARCEL: usize = 16 << 10;

/// Enough of them to fill the room and its reserve twice.
const FLOOD: u64 = 160;

/// Offers the flood, and checks that room is left for others.
#[track_caller]
fn leaves_room(mut victim: Victim, mut parcel: impl FnMut(&mut Victim, u64) -> (Label, Bytes)) -> Victim {
    for index in 0..FLOOD {
        let (label, body) = parcel(&mut victim, index);
        victim.offer(&label, &body);
        victim.now += Duration::from_millis(10);
    }
    let (run, body) = pack(0, &[letter(1)]);
    assert!(victim.core.cx.room.left() >= ROOM / 10, "{} bytes are used", victim.core.cx.room.used());
    assert!(victim.offer(&honest(label("mine@victim", 0, Kind::Messages(run))), &body));
    assert!(victim.accepts("ours"));
    victim
}

#[test]
fn no_choice_of_lanes_numbers_queues_or_priority_uses_up_the_reserve() {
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
        leaves_room(Victim::new(|_| {}), |_, index| {
            let (to, lane, first, priority) = flood(index);
            let (run, body) = pack(first, &[letter(PARCEL)]);
            (Label { priority, ..label(&to, lane, Kind::Messages(run)) }, body)
        });
    }
}

#[test]
fn an_origin_that_has_its_share_of_a_full_site_can_still_fill_its_gap() {
    let mut victim = Victim::new(|_| {});
    let mut offer = |from: &str, queue: u64, first| {
        let (run, body) = pack(first, &[letter(PARCEL)]);
        let label = label(&format!("q{queue}@victim"), queue, Kind::Messages(run));
        victim.offer(&Label { from: from.parse().unwrap(), priority: Priority::VeryHigh, ..label }, &body)
    };
    for (from, queue) in [("honest", 0), ("honest", 1), ("honest", 2), ("other", 3)] {
        assert!((1..FLOOD).any(|first| !offer(from, queue, first)));
    }
    assert!(offer("honest", 0, 0));
    assert_eq!((victim.core.cx.room.free(), victim.core.status().queues[0].ready), (0, 1));
}

#[test]
fn parcels_behind_gaps_do_not_keep_out_those_that_would_fill_them() {
    for to in ["q@victim", "q@nowhere"] {
        let mut victim = Victim::new(|_| {});
        let mut offer = |lane, first| {
            let (run, body) = pack(first, &[letter(PARCEL)]);
            victim.offer(&label(to, lane, Kind::Messages(run)), &body)
        };
        assert!((0..FLOOD).any(|lane| !offer(lane, 1)));
        assert!(offer(0, 0), "{to}");
    }
}

#[test]
fn a_body_for_many_sites_is_lent_once() {
    let (mut victim, (run, body)) = (Victim::new(|_| {}), pack(0, &[letter(PARCEL)]));
    let lent = |victim: &Victim| {
        let (shares, origin) = (&victim.core.cx.room.shares, "liar".parse().unwrap());
        shares.get(&origin, Held::Overdraft) + shares.get(&origin, Held::Reserve)
    };
    victim.core.cx.room.resize(0);
    let each = |lane| label(&format!("q@away{lane}"), lane, Kind::Messages(run.clone()));
    let transfer = Transfer { track: Default::default(), slot: Slot::At(0) };
    let labels = (0..20).map(|lane| (transfer, signed(&each(lane)), Journey::default())).collect();
    victim.hear(&Frame::Parcels { labels, body: body.clone() });
    victim.settle();
    assert_eq!((victim.rows(Table::Tickets), lent(&victim)), (20, body.len() as u64 + 20 * 512));
    let abandoned = Kind::Probe(Probe { abandoned: true, ..PROBE });
    for lane in 0..20 {
        assert!(lent(&victim) > PARCEL as u64);
        victim.offer(&Label { kind: abandoned.clone(), ..each(lane) }, &Bytes::new());
    }
    assert_eq!(lent(&victim), 0);
}

#[test]
fn large_bodies_that_never_come_leave_a_tenth_of_the_room() {
    let sizes = || (0..12).flat_map(|halvings| [ROOM >> halvings; 2]).zip(0..);
    let (mut announced, mut uploaded) = (Victim::new(|_| {}), Victim::new(|_| {}));
    for (size, index) in sizes() {
        let (run, body) = pack(1, &[letter(1)]);
        let span = Some(Span { first: 0, parts: 8, size });
        announced.offer(&label("q@victim", index, Kind::Messages(Messages { span, ..run })), &body);
        uploaded.ask(Request::Upload { upload: index, size: Some(size), index: 0, data: "x".into() });
    }
    for mut victim in [announced, uploaded] {
        assert!((ROOM / 12..ROOM / 8).contains(&victim.core.cx.room.free()));
        assert!(victim.accepts("ours@elsewhere"));
    }
}

#[test]
fn tombstones_do_not_use_up_the_reserve() {
    let mut victim =
        Victim::new(|settings| (settings.max_bytes, settings.limits.reserve_bytes) = (8192, 8192));
    let run = Messages { ttl: Some(Duration::MAX), ..pack(1, &[letter(1)]).0 };
    let taken = (0..64)
        .filter(|&index| victim.offer(&label("q@victim", index, Kind::Messages(run.clone())), &Bytes::new()));
    assert!(taken.count() < 24 && victim.core.cx.room.has_reserve());
}

#[test]
fn a_large_body_gets_no_room_at_a_queue_that_leaves_its_origin_out() {
    let closed = QueueSettings { allow_from: Sites(Some(vec!["honest".into()])), ..QueueSettings::default() };
    let mut victim = Victim::new(|settings| drop(settings.queues.insert("q".parse().unwrap(), closed)));
    let (run, body) = pack(1, &[letter(1)]);
    let span = Some(Span { first: 0, parts: 4, size: ROOM / 2 });
    let part = label("q@victim", 0, Kind::Messages(Messages { span, ..run }));
    assert!(victim.offer(&part, &body));
    assert_eq!(victim.core.cx.room.used(), 0);
    assert!(victim.offer(&honest(part), &body) && victim.core.cx.room.free() < ROOM / 2);
}

#[test]
fn outcomes_that_nobody_awaits_have_a_small_share() {
    let victim = leaves_room(Victim::new(|_| {}), |victim, index| {
        let request = MessageId::new(victim.core.cx.site.clone(), lane(0).epoch, index);
        let (run, body) =
            pack(index, &[Letter { outcome: Some(Outcome::new(request, None)), ..letter(PARCEL) }]);
        (Label { mailbox: Mailbox::Replies, ..label("q@victim", 0, Kind::Messages(run)) }, body)
    });
    let cx = &victim.core.cx;
    assert!(cx.admits(&cx.local(Mailbox::Replies), Priority::Normal));
}

#[test]
fn awaited_outcomes_do_not_use_up_the_share_of_the_others() {
    let mut victim = Victim::new(|_| {});
    for index in 0..=30 {
        let request = MessageId::new(victim.core.cx.site.clone(), lane(0).epoch, index);
        if index < 30 {
            Replies::expect(&mut victim.core.cx, &request, &"liar".parse().unwrap()).unwrap();
        }
        let (run, body) =
            pack(index, &[Letter { outcome: Some(Outcome::new(request, None)), ..letter(PARCEL) }]);
        victim
            .offer(&Label { mailbox: Mailbox::Replies, ..label("q@victim", 0, Kind::Messages(run)) }, &body);
    }
    assert_eq!(victim.rows(Table::Replies), 31);
}

#[test]
fn the_dead_letters_of_messages_that_expire_in_their_queue_stay_within_the_room() {
    let victim = leaves_room(Victim::new(|_| {}), |_, index| {
        let (run, body) = pack(0, &[Letter { counter: index, ..letter(PARCEL) }]);
        let run = Messages { ttl: Some(Duration::from_millis(5)), ..run };
        (label("q@victim", index, Kind::Messages(run)), body)
    });
    let status = victim.core.status();
    assert!(status.stored_bytes < ROOM && status.dead > 50);
    assert_eq!(status.dead + status.expired_dropped, FLOOD);
}

#[test]
fn copies_of_retained_values_have_a_share() {
    let everything = Subscription::new("q".parse().unwrap(), "#".parse().unwrap(), None);
    let newest = QueueSettings { max_messages: Some(1), drops_oldest: true, ..QueueSettings::default() };
    let victim = Victim::new(|settings| {
        settings.queues.insert(everything.queue.clone(), newest);
        settings.subscriptions.push(everything);
    });
    let victim = leaves_room(victim, |victim, index| {
        let retained = Some(Retained { stamp: Stamp::next(&mut victim.core.cx).unwrap(), replayed: false });
        let topic = format!("t{index}").parse().ok();
        let (run, body) = pack(index, &[Letter { topic, retained, ..letter(PARCEL) }]);
        (label("q@victim", 0, Kind::Messages(run)), body)
    });
    assert!((30..45).contains(&victim.rows(Table::Retained)));
    assert_eq!(victim.rows(Table::Given), victim.rows(Table::Retained));
}

#[test]
fn a_receipt_cannot_take_the_slot_of_a_parcel_and_leak_its_body() {
    let (mut victim, (run, body)) = (Victim::new(|_| {}), pack(5, &[letter(PARCEL)]));
    victim.offer(&label("q@away", 0, Kind::Messages(run)), &body);
    let (epoch, void) = (Epoch::from_bits(5), vec![(0..1, Failure::Expired)]);
    let receipt = Receipt {
        epoch,
        serial: 1,
        next: 1,
        void,
        held: Vec::new(),
        stuck: None,
        echo: None,
        remarks: Default::default(),
    };
    victim.offer(&label("q@away", 0, Kind::Receipt(receipt)), &Bytes::new());
    assert_eq!(victim.rows(Table::Bodies), 1);
    victim.offer(&label("q@away", 0, Kind::Probe(Probe { abandoned: true, ..PROBE })), &Bytes::new());
    assert_eq!((victim.rows(Table::Bodies), victim.core.cx.room.used()), (0, 0));
}
