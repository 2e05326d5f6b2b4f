//! Tests of expiry and delays across stops, reboots and wrong clocks.
//!
//! An agent counts the time for which it was off only as far as that time is certain, so nothing expires or falls due
//! early.

use std::time::Duration;

use waypost_mcl::{Due, Options};
use waypost_sim::ledger::Serial;
use waypost_sim::world::{Line, Node, World};

use crate::mesh::{Mesh, secs};

const DAY: u64 = 24 * 3600;
const YEAR: i64 = 365 * DAY as i64;

/// A mesh with one message, which waits in a stalled queue at its origin, `a`.
fn waiting(synchronised: bool, adjust: impl Fn(&mut Options)) -> (Mesh, Serial) {
    let mut mesh = Mesh::with("a-b", |site| site.synchronised = synchronised);
    mesh.consume("a", "orders", 0);
    let message = mesh.send_with("a", "orders@a", 1, adjust)[0];
    mesh.world.run_for(secs(1));
    (mesh, message)
}

fn lives(seconds: u64) -> impl Fn(&mut Options) {
    move |options| options.ttl = Some(secs(seconds))
}

/// Halts both sites, steps their clocks together, and starts them again after `off` seconds.
fn interrupt(mesh: &mut Mesh, halt: fn(&mut World, Node), off: u64, step: i64) {
    let nodes = ["a", "b"].map(|site| mesh.node(site));
    for node in nodes {
        halt(&mut mesh.world, node);
        mesh.world.step_clock(node, step);
    }
    mesh.world.run_for(secs(off));
    nodes.into_iter().for_each(|node| mesh.world.start(node));
    mesh.world.run_for(secs(2));
}

/// Restarts the consumer at `a`, and returns whether the message is delivered. If it is not, it must be a dead letter.
#[track_caller]
fn arrives(mut mesh: Mesh, message: Serial) -> bool {
    mesh.consume("a", "orders", 1);
    mesh.settles_within(10);
    mesh.delivered(&[message]) == 1
}

#[test]
fn downtime_within_one_boot_counts_exactly() {
    for halt in [World::stop, World::kill] {
        for step in [0, YEAR, -YEAR] {
            // The message is 23 seconds old when the consumer restarts.
            for (ttl, is_alive) in [(22, false), (24, true)] {
                let (mut mesh, message) = waiting(false, lives(ttl));
                interrupt(&mut mesh, halt, 20, step);
                assert_eq!(arrives(mesh, message), is_alive, "a step of {step} s, and {ttl} s to live");
            }
        }
    }
}

#[test]
fn downtime_across_boots_needs_synchronised_clock() {
    // A simulated machine never reports a wrong clock as synchronised.
    for (synchronised, step, is_alive) in [(true, 0, false), (true, YEAR, true), (false, 0, true)] {
        let (mut mesh, message) = waiting(synchronised, lives(3600));
        interrupt(&mut mesh, World::crash, DAY, step);
        assert_eq!(arrives(mesh, message), is_alive, "synchronised: {synchronised}, a step of {step} s");
    }
}

#[test]
fn wrong_date_before_reboot_adds_no_age() {
    let mut mesh = Mesh::with("a-b", |site| site.synchronised = true);
    ["a", "b"].into_iter().for_each(|site| mesh.world.step_clock(mesh.node(site), -YEAR));
    mesh.consume("a", "orders", 0);
    let message = mesh.send_with("a", "orders@a", 1, lives(30 * DAY))[0];
    mesh.world.run_for(secs(1));
    interrupt(&mut mesh, World::crash, 20, YEAR);
    assert!(arrives(mesh, message));
}

#[test]
fn shared_clock_jump_expires_nothing() {
    for synchronised in [false, true] {
        let (mut mesh, message) = waiting(synchronised, lives(30 * DAY));
        interrupt(&mut mesh, World::crash, 20, YEAR);
        mesh.world.run_for(secs(60));
        assert!(mesh.status("a").peers[0].up);
        assert!(arrives(mesh, message));
    }
}

#[test]
fn downtime_is_not_counted_twice() {
    let (mut mesh, message) = waiting(true, lives(1500));
    interrupt(&mut mesh, World::stop, 1000, 0);
    assert!(arrives(mesh, message));
}

#[test]
fn relay_downtime_adds_to_message_age() {
    for (synchronised, is_power_lost, delivered) in [(false, false, 0), (true, true, 0), (false, true, 1)] {
        let mut mesh = Mesh::with("a-b b-c", |site| site.synchronised = synchronised);
        mesh.cut("b-c");
        let message = mesh.send_with("a", "orders@c", 1, lives(3600));
        mesh.world.run_for(secs(1));
        interrupt(&mut mesh, if is_power_lost { World::crash } else { World::kill }, DAY, 0);
        mesh.open("b-c", Line::default());
        mesh.settles_within(30);
        assert_eq!(
            mesh.delivered(&message),
            delivered,
            "synchronised: {synchronised}, reboot: {is_power_lost}"
        );
    }
}

#[test]
fn delay_runs_during_stop_and_ignores_date() {
    let (mut mesh, message) = waiting(false, |options| options.due = Some(Due::After(secs(100))));
    mesh.consume("a", "orders", 1);
    interrupt(&mut mesh, World::stop, 60, YEAR);
    mesh.settles_within(60);
    let entry = mesh.world.ledger().entry(message);
    let late = entry.delivered.unwrap() - entry.submitted - secs(100);
    assert!(late < Duration::from_millis(10), "{late:?}");
}

#[test]
fn due_date_uses_destination_clock() {
    for (step, waits) in [(0, 600), (500, 100), (-300, 900)] {
        let mut mesh = Mesh::of("a-b");
        let date = mesh.world.true_date() + secs(600);
        let message = mesh.send_with("a", "orders@b", 1, |options| options.due = Some(Due::At(date)))[0];
        mesh.world.run_for(secs(10));
        mesh.world.step_clock(mesh.node("b"), step);
        mesh.settles_within(1000);
        let entry = mesh.world.ledger().entry(message);
        assert_eq!((entry.delivered.unwrap() - entry.submitted).as_secs(), waits);
    }
}
