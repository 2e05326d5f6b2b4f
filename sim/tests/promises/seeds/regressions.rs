//! Regression tests for bugs that chaos runs found, written as scripts so that they do not depend on a seed.

use waypost_core::QueueSettings;
use waypost_mcl::ReplyTo;
use waypost_mcl::access::Revocation;
use waypost_sim::world::{Backup, Behaviour, Command};

use crate::mesh::{Mesh, secs};

#[test]
fn redirect_to_own_site_answers_waiting_sender() {
    let mut mesh = Mesh::of("a-b");
    mesh.consume("a", "orders", 1);
    let message = mesh.send("a", "orders@typo", 1)[0];
    mesh.world.run_for(secs(1));
    mesh.world.command(mesh.node("a"), Command::Confirm(message));
    mesh.world.run_for(secs(1));
    mesh.world.command(mesh.node("a"), Command::Redirect("typo".parse().unwrap(), "a".parse().unwrap()));
    mesh.settles_within(10);
}

#[test]
fn retried_dead_letters_respect_queue_limit() {
    let mut mesh = Mesh::with("a-b", |site| {
        site.settings.max_bytes = 8000;
        let queue =
            QueueSettings { max_messages: Some(1), max_attempts: Some(1), ..QueueSettings::default() };
        site.settings.queues.insert("orders".parse().unwrap(), queue);
    });
    mesh.world.consume(
        mesh.node("a"),
        &"orders".parse().unwrap(),
        Behaviour { failures: 1.0, ..Behaviour::default() },
    );
    mesh.send("a", "orders@a", 4);
    mesh.world.run_for(secs(10));
    mesh.consume("a", "orders", 0);
    mesh.world.command(mesh.node("a"), Command::RetryDead);
    mesh.world.run_for(secs(10));
    let status = mesh.status("a");
    assert_eq!((status.queues[0].ready, status.dead), (1, 3));
}

#[test]
fn temporary_queue_keeps_plain_messages_over_publications() {
    for sender in ["a", "b"] {
        let mut mesh = Mesh::with("a-b", |site| site.settings.max_bytes = 20_000);
        mesh.subscribe("a", "_watch", "prices", None);
        mesh.consume("a", "_watch", 0);
        mesh.world.run_for(secs(5));
        mesh.cut("a-b");
        let plain = mesh.send(sender, "_watch@a", 1);
        for _ in 0..30 {
            mesh.publish(sender, "prices", (1, 1000), |_| {});
            mesh.world.run_for(secs(1));
        }
        mesh.open("a-b", Default::default());
        mesh.consume("a", "_watch", 100);
        mesh.settles_within(30);
        assert_eq!(mesh.delivered(&plain), 1);
    }
}

#[test]
fn request_to_unknown_revoked_site_fails() {
    let mut mesh = Mesh::of("shop-hq");
    let request =
        mesh.send_with("shop", "orders@stolen", 1, |options| options.reply_to = Some(ReplyTo::Caller))[0];
    mesh.world.run_for(secs(1));
    let revocation =
        Revocation { name: "stolen".parse().unwrap(), below: 1, replaced: false, spared: Vec::new() };
    mesh.world.command(mesh.node("hq"), Command::Revoke(revocation));
    mesh.world.run_for(secs(10));
    assert!(mesh.world.ledger().entry(request).answered.is_some());
    let is_kept_parcel = |key: &[u8]| key[0] == 3;
    assert!(!mesh.world.rows(mesh.node("shop")).iter().any(|(key, _)| is_kept_parcel(key)));
}

#[test]
fn request_fails_when_temporary_queue_is_wiped() {
    let mut mesh = Mesh::of("shop-hq");
    mesh.consume("hq", "_desk", 0);
    let request =
        mesh.send_with("shop", "_desk@hq", 1, |options| options.reply_to = Some(ReplyTo::Caller))[0];
    mesh.world.run_for(secs(1));
    let (hq, backup) = (mesh.node("hq"), Backup::default());
    mesh.world.restore(hq, &backup);
    mesh.world.start(hq);
    mesh.send("shop", "_desk@hq", 1);
    mesh.world.run_for(secs(60));
    assert!(mesh.world.ledger().entry(request).answered.is_some());
    assert!(mesh.status("shop").losses.is_empty());
}
