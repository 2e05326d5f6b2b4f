//! Links that are slow, brief or costly.

use std::time::Duration;

use waypost_mcl::{Options, Priority};
use waypost_sim::ledger::Serial;
use waypost_sim::world::{Line, Order};

use crate::mesh::{Mesh, secs};

fn kbits(rate: u32) -> Line {
    Line { rate: f64::from(rate) * 125.0, ..Line::default() }
}

/// Sends messages from "a".
fn send(mesh: &mut Mesh, to: &str, priority: Priority, count: usize, size: usize) -> Vec<Serial> {
    let mut options = Options::default();
    options.priority = Some(priority);
    let order = Order { to: to.parse().unwrap(), options, count, size, reply_size: 8, dedup: false };
    mesh.world.send(mesh.node("a"), &order)
}

fn bytes(mesh: &Mesh, link: &str) -> u64 {
    mesh.world.usage(mesh.link(link)).bytes.iter().sum()
}

#[test]
fn small_messages_overtake_a_parcel_in_mid_flight() {
    let mut mesh = Mesh::of("a-b");
    mesh.open("a-b", kbits(50));
    ["bulk", "small"].into_iter().for_each(|queue| mesh.consume("b", queue, 10));
    let bulk = send(&mut mesh, "bulk@b", Priority::Normal, 1, 500_000);
    mesh.world.run_for(secs(5));
    for priority in [Priority::VeryHigh, Priority::Normal] {
        let small = send(&mut mesh, "small@b", priority, 1, 100);
        mesh.world.run_for(secs(1));
        assert_eq!((mesh.delivered(&small), mesh.delivered(&bulk)), (1, 0));
    }
    // The line takes 80 s for the body alone.
    mesh.settles_within(85);
}

#[test]
fn a_receipt_overtakes_bulk_that_goes_its_way() {
    let mut mesh = Mesh::of("a-b");
    mesh.open("a-b", kbits(50));
    send(&mut mesh, "bulk@b", Priority::Normal, 1, 500_000);
    mesh.world.run_for(secs(5));
    mesh.send("b", "q@a", 1);
    mesh.world.run_for(secs(2));
    assert_eq!(mesh.status("b").outbox, 0);
}

#[test]
fn many_large_parcels_leave_room_for_a_small_one_and_all_arrive() {
    let mut mesh = Mesh::of("a-b");
    mesh.open("a-b", kbits(256));
    for queue in 0..30 {
        mesh.consume("b", &format!("q{queue}"), 10);
        send(&mut mesh, &format!("q{queue}@b"), Priority::Normal, 2, 60_000);
    }
    mesh.consume("b", "small", 10);
    mesh.world.run_for(secs(3));
    let small = send(&mut mesh, "small@b", Priority::Normal, 1, 100);
    mesh.world.run_for(secs(1));
    assert_eq!(mesh.delivered(&small), 1);
    mesh.settles_within(130);
}

#[test]
fn a_link_that_is_never_up_long_enough_for_one_parcel_still_moves_it() {
    let mut mesh = Mesh::of("a-b");
    mesh.cut("a-b");
    mesh.consume("b", "q", 10);
    let message = send(&mut mesh, "q@b", Priority::Normal, 1, 300_000);
    for _ in 0..8 {
        mesh.open("a-b", kbits(256));
        mesh.world.run_for(Duration::from_millis(2500));
        mesh.cut("a-b");
        mesh.world.run_for(secs(30));
    }
    assert_eq!(mesh.delivered(&message), 1);
    assert!(bytes(&mesh, "a-b") < 400_000, "{} bytes", bytes(&mesh, "a-b"));
}
