//! Tests of what both ends report when a destination loses messages that it had confirmed.

use waypost_core::QueueSettings;
use waypost_mcl::{ReplyTo, Status};
use waypost_sim::world::Backup;

use crate::mesh::{Mesh, secs};

fn lost(status: &Status) -> u64 {
    status.losses.iter().map(|loss| loss.messages).sum()
}

/// How many message ids the site lists as lost.
fn listed(status: &Status) -> u64 {
    let ranges = status.losses.iter().flat_map(|loss| &loss.ids);
    ranges.map(|[first, last]| last.counter() + 1 - first.counter()).sum()
}

#[test]
fn loss_is_reported_though_ends_are_never_up_together() {
    let mut mesh = Mesh::of("shop-relay relay-hq");
    // Each start of the shop begins a new epoch, and so new lanes.
    for count in [5, 7] {
        mesh.run_only(&["shop", "relay", "hq"]);
        mesh.send("shop", "orders@hq", count);
        mesh.world.run_for(secs(10));
    }
    mesh.world.restore(mesh.node("hq"), &Backup::default());
    for _ in 0..3 {
        mesh.run_only(&["relay", "hq"]);
        mesh.run_only(&["shop", "relay"]);
    }
    let at_shop = mesh.status("shop");
    mesh.run_only(&["hq"]);
    assert_eq!((lost(&at_shop), lost(&mesh.status("hq"))), (12, 12));
    assert_eq!(listed(&at_shop), 12);
}

#[test]
fn every_lost_request_of_a_batch_is_listed_and_fails() {
    let mut mesh = Mesh::of("shop-hq");
    mesh.consume("hq", "orders", 0);
    let requests =
        mesh.send_with("shop", "orders@hq", 20, |options| options.reply_to = Some(ReplyTo::Caller));
    mesh.world.run_for(secs(10));
    mesh.world.restore(mesh.node("hq"), &Backup::default());
    mesh.run_only(&["shop", "hq"]);
    assert_eq!(listed(&mesh.status("shop")), 20);
    assert!(requests.iter().all(|&request| mesh.world.ledger().entry(request).answered.is_some()));
}

#[test]
fn lost_request_is_listed_although_it_had_been_given_up() {
    let mut mesh = Mesh::of("shop-hq");
    let call = |mesh: &mut Mesh, to| {
        mesh.send_with("shop", to, 1, |options| options.reply_to = Some(ReplyTo::Caller));
        mesh.world.run_for(secs(10));
    };
    mesh.consume("hq", "stalled", 0);
    call(&mut mesh, "stalled@hq");

    // The shop loses a reply from hq, so it gives up every request that was waiting for one.
    let backup = mesh.world.backup(mesh.node("shop"));
    call(&mut mesh, "orders@hq");
    mesh.world.restore(mesh.node("shop"), &backup);
    mesh.run_only(&["shop", "hq"]);
    assert_eq!(listed(&mesh.status("shop")), 0);

    mesh.world.restore(mesh.node("hq"), &Backup::default());
    mesh.run_only(&["shop", "hq"]);
    assert_eq!(listed(&mesh.status("shop")), 1);
}

#[test]
fn confirmed_part_of_a_parcel_is_reported_lost_if_the_parcel_expires_before_it_is_sent_again() {
    let orders = QueueSettings { max_messages: Some(1), ..QueueSettings::default() };
    let mut mesh = Mesh::with("shop-hq", |spec| {
        spec.settings.queues.extend([("orders".parse().unwrap(), orders.clone())])
    });
    mesh.consume("hq", "orders", 0);
    mesh.send_with("shop", "orders@hq", 2, |options| options.ttl = Some(secs(5)));
    mesh.world.run_for(secs(1));
    mesh.world.restore(mesh.node("hq"), &Backup::default());
    mesh.world.run_for(secs(10));
    mesh.world.start(mesh.node("hq"));
    mesh.world.run_for(secs(60));
    let status = mesh.status("shop");
    assert_eq!((lost(&status), status.dead, status.outbox), (1, 1, 0));
}

#[test]
fn crashes_report_no_loss_and_loss_probing_ends() {
    let mut mesh = Mesh::of("shop-relay relay-hq");
    for _ in 0..5 {
        mesh.send("shop", "orders@hq", 10);
        mesh.world.run_for(secs(1));
        mesh.run_only(&["shop", "relay", "hq"]);
    }
    assert_eq!((lost(&mesh.status("shop")), lost(&mesh.status("hq"))), (0, 0));

    mesh.world.restore(mesh.node("hq"), &Backup::default());
    mesh.run_only(&["shop", "relay", "hq"]);
    mesh.world.run_for(secs(600));
    let before = mesh.bytes("shop-relay");
    mesh.world.run_for(secs(86_400));
    assert_eq!((mesh.bytes("shop-relay"), lost(&mesh.status("shop"))), (before, 50));
}
