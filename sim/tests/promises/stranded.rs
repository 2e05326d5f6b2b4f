//! Tests of copies that are stranded at a relay: when the relay deletes them, and when it must keep them.

use waypost_sim::world::{Backup, Command, Line};

use crate::mesh::{Mesh, secs};

/// A mesh in which messages for `hq` wait at the relay `near`, and all its links are down. Opening the links of `far`
/// gives the origin a second, costlier route.
fn with_stranded_copies() -> Mesh {
    let mut mesh = Mesh::of("shop-near near-hq shop-far far-hq");
    mesh.consume("hq", "orders", 64);
    ["near-hq", "far-hq", "shop-far"].into_iter().for_each(|link| mesh.cut(link));
    mesh.world.run_for(secs(1));
    mesh.send("shop", "orders@hq", 200);
    mesh.send_file("shop", "orders@hq", 50, |_| {});
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.status("near").in_transit, 201);
    mesh.cut("shop-near");
    mesh
}

#[test]
fn relay_deletes_copies_delivered_by_another_route() {
    let mut mesh = with_stranded_copies();
    ["far-hq", "shop-far"].into_iter().for_each(|link| mesh.open(link, Line::default()));
    mesh.run_only(&["shop", "far", "hq"]);
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.status("shop").outbox, 0);

    mesh.open("shop-near", Line::default());
    mesh.run_only(&["shop", "near"]);
    assert_eq!(mesh.status("near").stored_bytes, 0);
    mesh.assert_promises_kept();
}

#[test]
fn relay_keeps_copies_after_origin_wipe() {
    let mut mesh = with_stranded_copies();
    mesh.world.restore(mesh.node("shop"), &Backup::default());
    mesh.open("shop-near", Line::default());
    mesh.run_only(&["shop", "near"]);
    mesh.world.run_for(secs(7200));
    assert_eq!(mesh.status("near").in_transit, 201);
}

#[test]
fn relay_keeps_parcel_until_all_its_messages_are_cancelled() {
    let mut mesh = Mesh::of("shop-relay relay-hq");
    mesh.consume("hq", "orders", 8);
    mesh.cut("relay-hq");
    let messages = mesh.send("shop", "orders@hq", 3);
    mesh.world.run_for(secs(10));
    for (&message, held) in messages.iter().zip([3, 3, 0]) {
        mesh.world.command(mesh.node("shop"), Command::Cancel(message));
        mesh.world.run_for(secs(10));
        assert_eq!(mesh.status("relay").in_transit, held);
    }
    mesh.open("relay-hq", Line::default());
    mesh.settles_within(60);
    assert_eq!(mesh.delivered(&messages), 0);
}

#[test]
fn relay_stops_reporting_a_recall_that_its_origin_has_forgotten() {
    let mut mesh = Mesh::with("shop-relay", |site| site.settings.default_route = "relay".parse().ok());
    let message = mesh.send("shop", "orders@typo", 2)[0];
    mesh.world.run_for(secs(1));
    mesh.run_only(&["shop", "relay"]);
    mesh.world.command(mesh.node("shop"), Command::Cancel(message));
    mesh.world.run_for(secs(1));
    mesh.world.restore(mesh.node("shop"), &Backup::default());
    mesh.world.start(mesh.node("shop"));
    mesh.world.run_for(secs(600));

    let frames = mesh.world.frames();
    mesh.world.run_for(secs(7200));
    assert_eq!(mesh.world.frames(), frames);
}

#[test]
fn origin_drops_a_redirected_parcel_that_is_routed_back_to_it() {
    let mut mesh = Mesh::of("shop-relay relay-hq shop-hq");
    ["shop-hq", "relay-hq"].into_iter().for_each(|link| {
        mesh.world.run_for(secs(600));
        mesh.cut(link);
    });
    mesh.send("shop", "orders@hq", 1);
    mesh.world.run_for(secs(1));
    assert_eq!(mesh.status("relay").in_transit, 1);

    // The shop's notice that it has abandoned the lane goes straight to hq, and so misses the relay.
    mesh.cut("shop-relay");
    mesh.consume("shop", "orders", 1);
    mesh.world.command(mesh.node("shop"), Command::Redirect("hq".parse().unwrap(), "shop".parse().unwrap()));
    mesh.open("shop-hq", Line::default());
    mesh.world.run_for(secs(10));
    mesh.open("shop-relay", Line::default());
    mesh.settles_within(60);
}
