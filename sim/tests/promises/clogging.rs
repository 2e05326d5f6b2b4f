//! Nothing fills a site, or stays at a relay, for good.

use waypost_sim::world::{Backup, Errand, Line};

use crate::mesh::{Mesh, secs};

/// Messages for hq wait at the relay `near`, whose link onward is down. Its origin then gets a dearer way, by `far`.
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
fn a_relay_lets_go_of_copies_that_arrived_by_another_path_though_both_ends_restart() {
    let mut mesh = with_stranded_copies();
    ["far-hq", "shop-far"].into_iter().for_each(|link| mesh.open(link, Line::default()));
    mesh.only(&["shop", "far", "hq"]);
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.status("shop").outbox, 0);

    mesh.open("shop-near", Line::default());
    mesh.only(&["shop", "near"]);
    assert_eq!(mesh.status("near").stored_bytes, 0);
    mesh.keeps_its_promises();
}

#[test]
fn a_relay_keeps_copies_that_their_origin_has_lost() {
    let mut mesh = with_stranded_copies();
    mesh.world.restore(mesh.node("shop"), &Backup::default());
    mesh.open("shop-near", Line::default());
    mesh.only(&["shop", "near"]);
    mesh.world.run_for(secs(7200));
    assert_eq!(mesh.status("near").in_transit, 201);
}

#[test]
fn a_relay_keeps_a_parcel_until_all_its_messages_are_cancelled() {
    let mut mesh = Mesh::of("shop-relay relay-hq");
    mesh.consume("hq", "orders", 8);
    mesh.cut("relay-hq");
    let messages = mesh.send("shop", "orders@hq", 3);
    mesh.world.run_for(secs(10));
    for (&message, held) in messages.iter().zip([3, 3, 0]) {
        mesh.world.errand(mesh.node("shop"), Errand::Cancel(message));
        mesh.world.run_for(secs(10));
        assert_eq!(mesh.status("relay").in_transit, held);
    }
    mesh.open("relay-hq", Line::default());
    mesh.settles_within(60);
    assert_eq!(mesh.delivered(&messages), 0);
}
