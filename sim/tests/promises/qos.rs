//! Tests of priority, expiry, cancellation, best effort and contracts that need hours of virtual time or a slow link.

use waypost_core::{Contract, Level};
use waypost_mcl::{Priority, Qos, ReplyTo, State};
use waypost_sim::world::{Command, Line};

use crate::delivery::SLOW;
use crate::mesh::{Mesh, secs};

const DAY: u64 = 24 * 3600;

#[test]
fn urgent_message_goes_first_after_long_outage() {
    let mut mesh = Mesh::of("a-b");
    mesh.cut("a-b");
    let old = mesh.send_with("a", "orders@b", 1000, |options| options.priority = Some(Priority::Low));
    mesh.world.run_for(secs(DAY));
    let urgent = mesh.send_with("a", "orders@b", 1, |options| options.priority = Some(Priority::High));
    mesh.open("a-b", SLOW);
    mesh.settles_within(60);
    let delivered = |serial| mesh.world.ledger().entry(serial).delivered;
    assert!(delivered(urgent[0]) < delivered(old[0]));
}

#[test]
fn low_priority_does_not_starve_on_a_full_link() {
    let mut mesh = Mesh::of("a-b");
    mesh.open("a-b", SLOW);
    mesh.send_with("a", "alarms@b", 100, |options| options.priority = Some(Priority::VeryHigh));
    let low = mesh.send_with("a", "logs@b", 200, |options| options.priority = Some(Priority::VeryLow));
    for second in 0..300 {
        assert!(
            second > 230 || mesh.delivered(&low) == 0,
            "a very-low message must first gain four levels, at a minute each"
        );
        mesh.send_with("a", "alarms@b", 60, |options| options.priority = Some(Priority::VeryHigh));
        mesh.world.run_for(secs(1));
    }
    assert_eq!(mesh.delivered(&low), 200);
}

#[test]
fn urgent_message_promotes_earlier_one_with_its_key() {
    let mut mesh = Mesh::of("a-b b-c");
    mesh.open("b-c", SLOW);
    let bulk = mesh.send("a", "orders@c", 3000);
    let keyed = [Priority::VeryLow, Priority::High].map(|priority| {
        mesh.send_with("a", "orders@c", 1, |options| {
            (options.priority, options.order_key) = (Some(priority), Some("k".into()))
        })[0]
    });
    mesh.world.run_for(secs(6));
    assert_eq!(mesh.delivered(&keyed), 2);
    assert!(mesh.delivered(&bulk) < 400);
    mesh.settles_within(120);
}

#[test]
fn relay_deletes_expired_request_and_destination_confirms() {
    let mut mesh = Mesh::of("a-b b-c");
    mesh.cut("b-c");
    let request = mesh.send_with("a", "orders@c", 1, |options| {
        (options.ttl, options.reply_to) = (Some(secs(3600)), Some(ReplyTo::Caller))
    })[0];
    let later = mesh.send("a", "orders@c", 1);
    mesh.world.run_for(secs(3590));
    assert_eq!(mesh.status("b").in_transit, 2);
    mesh.world.run_for(secs(3610));
    assert_eq!((mesh.status("b").in_transit, mesh.status("a").dead), (1, 0));
    let trace = mesh.trace("a", request);
    assert_eq!(
        (trace.state, trace.at.as_str(), trace.waiting_s.map(|s| s / 60)),
        (State::InTransit, "b", Some(119))
    );
    assert!(
        trace.why.starts_with("outcome unknown") && trace.why.ends_with("link to c has been down for 2h"),
        "{}",
        trace.why
    );

    mesh.open("b-c", Line::default());
    mesh.settles_within(10);
    assert_eq!((mesh.delivered(&[request]), mesh.delivered(&later), mesh.status("a").dead), (0, 1, 1));
    assert_eq!(mesh.trace("a", request).state, State::Expired);
}

#[test]
fn cancellation_overtakes_its_message() {
    let mut mesh = Mesh::of("a-b b-c");
    mesh.cut("b-c");
    let messages = mesh.send("a", "orders@c", 3);
    mesh.world.run_for(secs(1));
    mesh.world.command(mesh.node("a"), Command::Cancel(messages[1]));
    mesh.world.run_for(secs(1));
    mesh.open("b-c", Line::default());
    mesh.settles_within(10);
    assert_eq!(messages.iter().map(|&message| mesh.delivered(&[message])).collect::<Vec<_>>(), [1, 0, 1]);
    assert_eq!(mesh.trace("a", messages[1]).state, State::Cancelled);
}

#[test]
fn cancelled_messages_for_a_mistyped_site_leave_nothing_behind() {
    let mut mesh = Mesh::of("a-b");
    for _ in 0..3 {
        let message = mesh.send("a", "orders@typo", 1)[0];
        mesh.world.run_for(secs(1));
        mesh.world.command(mesh.node("a"), Command::Cancel(message));
    }
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.status("a").stored_bytes, 0);
}

#[test]
fn best_effort_is_not_stored_and_is_dropped_without_a_route() {
    let mut mesh = Mesh::of("a-b b-c");
    mesh.consume("c", "readings", 0);
    let carried = mesh.send_with("a", "readings@c", 5, |options| options.qos = Some(Qos::BestEffort));
    mesh.world.run_for(secs(1));
    assert_eq!((mesh.status("c").queues[0].ready, mesh.world.stored().len()), (5, 0));
    mesh.cut("b-c");
    let dropped = mesh.send_with("a", "readings@c", 5, |options| options.qos = Some(Qos::BestEffort));
    mesh.world.run_for(secs(1));
    mesh.open("b-c", Line::default());
    mesh.consume("c", "readings", 10);
    mesh.world.run_for(secs(10));
    assert_eq!((mesh.delivered(&carried), mesh.delivered(&dropped)), (5, 0));
}

#[test]
fn contract_benefit_falls_between_expected_and_maximum() {
    let contract = Contract {
        expected: secs(100),
        maximum: secs(300),
        priority: Priority::High,
        level: Level::Guaranteed,
    };
    let mut mesh = Mesh::with("a-b", |site| {
        site.settings.contracts = [("tills".parse().unwrap(), contract.clone())].into()
    });
    // A high-priority message is worth 4. These outages leave all, half and none of that, which adds up to 6.
    for outage in [10, 200, 400] {
        mesh.cut("a-b");
        mesh.send_with("a", "orders@b", 1, |options| {
            (options.qos, options.priority) = (Some("tills".parse().unwrap()), Some(Priority::High))
        });
        mesh.world.run_for(secs(outage));
        mesh.open("a-b", Line::default());
        mesh.settles_within(10);
    }
    let kept = mesh.status("a").contracts.remove(0);
    assert_eq!((kept.on_time, kept.late, kept.degraded, kept.refused), (1, 2, 0, 0));
    assert!((kept.benefit - 6.0).abs() < 0.05, "{}", kept.benefit);
}
