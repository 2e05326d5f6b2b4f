//! Tests of the basic delivery mechanisms: store and forward, resending, rerouting, priority and back-pressure.

use waypost_mcl::{Priority, ReplyTo};
use waypost_sim::world::{Backup, Line};

use crate::mesh::{Mesh, secs};

pub(crate) const SLOW: Line = Line { delay: std::time::Duration::from_millis(50), rate: 50_000.0, loss: 0.0 };

#[test]
fn reply_returns_though_ends_are_never_up_together() {
    let mut mesh = Mesh::of("shop-relay relay-hq");
    mesh.run_only(&["shop"]);
    let request = mesh.send_with("shop", "orders@hq", 1, |options| options.reply_to = Some(ReplyTo::Caller));
    for sites in [["shop", "relay"], ["relay", "hq"], ["shop", "relay"]] {
        assert_eq!(mesh.world.ledger().entry(request[0]).answered, None);
        mesh.run_only(&sites);
    }
    assert!(mesh.world.ledger().entry(request[0]).answered.is_some());
}

#[test]
fn origin_resends_after_relay_wipe_across_restarts() {
    let mut mesh = Mesh::of("shop-relay relay-hq");
    mesh.run_only(&["shop", "relay"]);
    let messages = mesh.send("shop", "orders@hq", 200);
    mesh.world.run_for(secs(1));
    assert_eq!(mesh.status("relay").in_transit, 200);
    mesh.world.restore(mesh.node("relay"), &Backup::default());
    for _ in 0..3 {
        mesh.run_only(&["relay", "hq"]);
        mesh.run_only(&["shop", "relay"]);
    }
    assert_eq!(mesh.delivered(&messages), 200);
}

#[test]
fn backlog_of_destroyed_relay_takes_another_route() {
    let mut mesh = Mesh::of("a-b b-d a-c c-d");
    mesh.open("b-d", Line { rate: 1000.0, ..SLOW });
    let messages = mesh.send("a", "orders@d", 1000);
    mesh.world.run_for(secs(5));
    assert_eq!(mesh.status("b").in_transit, 1000);
    mesh.world.destroy(mesh.node("b"));
    mesh.settles_within(15);
    assert_eq!(mesh.delivered(&messages), 1000);
}

#[test]
fn slow_path_causes_no_resends() {
    let mut mesh = Mesh::of("a-b b-c");
    mesh.open("b-c", Line { rate: 2000.0, ..SLOW });
    mesh.send("a", "orders@c", 1000);
    mesh.settles_within(600);
    let carried = mesh.world.carried(mesh.link("a-b"))[0];
    assert!((1_000_000..1_100_000).contains(&carried), "{carried} bytes");
}

#[test]
fn urgent_message_overtakes_at_every_hop() {
    let mut mesh = Mesh::of("a-b b-c");
    mesh.open("a-b", Line { rate: 100_000.0, ..SLOW });
    mesh.open("b-c", SLOW);
    let bulk = mesh.send("a", "orders@c", 5000);
    mesh.world.run_for(secs(20));
    let urgent = mesh.send_with("a", "orders@c", 1, |options| options.priority = Some(Priority::High));
    mesh.world.run_for(secs(5));
    assert_eq!(mesh.delivered(&urgent), 1);
    assert!(mesh.delivered(&bulk) < 1300);
}

#[test]
fn stalled_queue_blocks_only_its_own_sender() {
    let mut mesh = Mesh::with("a-b b-c", |site| site.settings.max_bytes = 1 << 20);
    mesh.consume("c", "stalled", 0);
    let stalled = mesh.send("a", "stalled@c", 5000);
    mesh.world.run_for(secs(60));
    let accepted =
        stalled.iter().filter(|&&serial| mesh.world.ledger().entry(serial).accepted.is_some()).count();
    assert!((500..2000).contains(&accepted), "{accepted} accepted");

    let moving = mesh.send("a", "moving@c", 5000);
    mesh.world.run_for(secs(30));
    assert_eq!((mesh.delivered(&moving), mesh.delivered(&stalled)), (5000, 0));
    mesh.consume("c", "stalled", 100);
    mesh.settles_within(60);
}

#[test]
fn lost_parcel_is_resent_when_the_path_is_full() {
    let mut mesh = Mesh::with("a-b b-c", |site| {
        site.settings.max_bytes = if site.name.as_str() == "a" { 1 << 30 } else { 200_000 }
    });
    mesh.cut("b-c");
    mesh.send("a", "orders@c", 2000);
    mesh.world.run_for(secs(5));
    mesh.world.restore(mesh.node("b"), &Backup::default());
    mesh.world.start(mesh.node("b"));
    mesh.open("b-c", Line::default());
    mesh.settles_within(60);
}

#[test]
fn gap_forgotten_by_origin_is_skipped() {
    let mut mesh = Mesh::of("a-b b-d a-c c-d");
    mesh.open("b-d", Line { rate: 10.0, ..SLOW });
    let first = mesh.send("a", "orders@d", 1);
    mesh.world.run_for(secs(1));
    mesh.world.crash(mesh.node("b"));
    mesh.cut("a-b");
    let second = mesh.send("a", "orders@d", 1);
    // Wipe the origin before its probe can cause the first message to be resent.
    mesh.world.run_for(secs(1) / 10);
    mesh.world.restore(mesh.node("a"), &Backup::default());
    mesh.world.start(mesh.node("a"));
    mesh.world.run_for(secs(30));
    assert_eq!((mesh.delivered(&first), mesh.delivered(&second)), (0, 1));

    mesh.world.start(mesh.node("b"));
    mesh.open("b-d", Line::default());
    mesh.settles_within(30);
    assert_eq!(mesh.delivered(&first), 1);
}

#[test]
fn read_replies_are_deleted_after_a_day() {
    let mut mesh = Mesh::of("a-b");
    mesh.send_with("a", "orders@b", 600, |options| options.reply_to = Some(ReplyTo::Caller));
    mesh.settles_within(10);
    mesh.world.run_for(secs(23 * 3600));
    assert!(mesh.status("a").stored_bytes > 0);
    mesh.world.run_for(secs(3 * 3600));
    assert_eq!((mesh.status("a").stored_bytes, mesh.status("b").stored_bytes), (0, 0));
}

#[test]
fn restarted_site_agrees_with_neighbours_on_route() {
    let mut mesh = Mesh::of("a-b a-x x-d b-y y-d");
    mesh.cut("y-d");
    mesh.world.run_for(secs(600));
    mesh.open("y-d", Line::default());
    mesh.world.run_for(secs(10));
    mesh.cut("x-d");
    mesh.world.run_for(secs(10));
    mesh.world.crash(mesh.node("b"));
    mesh.world.run_for(secs(5000));
    // To a, the link x-d has been down for a long time. To b, it has only just gone down, and y-d has a history of long
    // outages.
    mesh.cut("y-d");
    mesh.world.start(mesh.node("b"));
    mesh.world.run_for(secs(10));
    mesh.send("a", "orders@d", 1);
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.status("y").in_transit, 1);
}
