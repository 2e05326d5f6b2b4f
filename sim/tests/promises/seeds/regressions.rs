//! Regression tests for bugs that chaos runs found, written as scripts so that they do not depend on a seed.

use waypost_core::QueueSettings;
use waypost_mcl::access::Revocation;
use waypost_mcl::{Options, ReplyTo, State};
use waypost_routing::SiteName;
use waypost_sim::world::{Backup, Behaviour, Command, Line};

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
fn request_that_a_revocation_has_failed_is_not_redirected() {
    let mut mesh = Mesh::of("shop-hq shop-stolen");
    mesh.cut("shop-stolen");
    let requests =
        mesh.send_with("shop", "orders@stolen", 3, |options| options.reply_to = Some(ReplyTo::Caller));
    mesh.world.run_for(secs(1));
    let [stolen, hq] = ["stolen", "hq"].map(|site| site.parse::<SiteName>().unwrap());
    let revocation = Revocation { name: stolen.clone(), below: 1, replaced: false, spared: Vec::new() };
    mesh.world.command(mesh.node("shop"), Command::Revoke(revocation));
    mesh.world.command(mesh.node("shop"), Command::Redirect(stolen, hq));
    mesh.world.run_for(secs(10));
    assert_eq!((mesh.delivered(&requests), mesh.status("shop").dead), (0, 3));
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

#[test]
fn wiped_site_reports_its_loss_though_its_new_records_have_overtaken_the_old() {
    let mut mesh = Mesh::of("shop-hq hq-depot");
    mesh.consume("hq", "orders", 0);
    mesh.send("shop", "orders@hq", 1);
    mesh.world.run_for(secs(10));
    mesh.cut("shop-hq");
    for site in ["hq", "depot"] {
        mesh.world.restore(mesh.node(site), &Backup::default());
    }
    (0..10).for_each(|_| mesh.run_only(&["hq", "depot"]));

    mesh.open("shop-hq", Line::default());
    mesh.world.start(mesh.node("shop"));
    mesh.world.run_for(secs(60));
    assert_eq!(["shop", "hq"].map(|site| mesh.status(site).losses.len()), [1, 1]);
}

#[test]
fn request_fails_if_its_wiped_destination_skips_a_stale_copy_of_it() {
    let mut mesh = Mesh::of("shop-near near-hq shop-far far-hq");
    mesh.consume("hq", "_orders", 0);
    ["near-hq", "far-hq", "shop-far"].into_iter().for_each(|link| mesh.cut(link));
    mesh.world.run_for(secs(1));
    let request =
        mesh.send_with("shop", "_orders@hq", 1, |options| options.reply_to = Some(ReplyTo::Caller))[0];
    mesh.world.run_for(secs(1));
    mesh.cut("shop-near");
    ["shop-far", "far-hq"].into_iter().for_each(|link| mesh.open(link, Line::default()));
    mesh.world.run_for(secs(20));
    assert_eq!((mesh.status("shop").outbox, mesh.status("near").in_transit), (0, 1));

    // The relay's copy reaches the new store first, and a later message waits to tell it the floor.
    mesh.world.withdraw(mesh.node("hq"), &"_orders".parse().unwrap());
    mesh.cut("far-hq");
    mesh.world.restore(mesh.node("hq"), &Backup::default());
    mesh.send("shop", "_orders@hq", 1);
    mesh.world.run_for(secs(1));
    mesh.cut("shop-far");
    mesh.open("near-hq", Line::default());
    mesh.run_only(&["near", "hq"]);
    mesh.open("far-hq", Line::default());
    mesh.run_only(&["far", "hq"]);
    mesh.open("shop-far", Line::default());
    mesh.run_only(&["shop", "far", "hq"]);
    assert_eq!(mesh.trace("shop", request).state, State::Failed);
}

#[test]
fn trace_follows_a_request_that_was_retried() {
    let mut mesh = Mesh::of("a-b");
    mesh.cut("a-b");
    mesh.world.run_for(secs(1));
    let request = mesh.send_with("a", "orders@b", 1, |options| {
        (options.reply_to, options.ttl) = (Some(ReplyTo::Caller), Some(secs(30)));
    })[0];
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.trace("a", request).state, State::Expired);

    mesh.open("a-b", Line::default());
    mesh.world.command(mesh.node("a"), Command::RetryDead);
    mesh.world.run_for(secs(20));
    assert_eq!(mesh.trace("a", request).state, State::Delivered);
}

#[test]
fn message_expires_while_it_crosses_a_slow_link_in_pieces() {
    let mut mesh = Mesh::of("a-b");
    mesh.cut("a-b");
    mesh.open("a-b", Line { rate: 1000.0, ..Line::default() });
    mesh.world.run_for(secs(60));
    let messages = mesh.send_with("a", "orders@b", 15, |options| options.ttl = Some(secs(5)));
    mesh.world.run_for(secs(60));
    assert_eq!((mesh.delivered(&messages), mesh.status("a").dead), (0, 15));
}

#[test]
fn leaf_shows_its_relay_a_record_of_links_that_the_relay_has_lost() {
    let mut mesh = Mesh::with("till-hub hub-hq", |site| site.leaf = site.name.as_str() == "till");
    let is_hq_up = |mesh: &mut Mesh| {
        mesh.world.command(mesh.node("till"), Command::ListSites);
        mesh.world.run_for(secs(10));
        let routes = mesh.world.core(mesh.node("till")).unwrap().routes();
        routes.iter().any(|route| route.site.as_str() == "hq" && route.up)
    };
    mesh.world.run_for(secs(100));
    let backup = mesh.world.backup(mesh.node("hub"));
    for _ in 0..5 {
        mesh.cut("hub-hq");
        mesh.open("hub-hq", Line::default());
        mesh.world.run_for(secs(20));
    }
    mesh.run_only(&["till", "hub", "hq"]);
    assert!(is_hq_up(&mut mesh));

    mesh.world.swap_disk(mesh.node("hub"), &backup);
    mesh.run_only(&["till", "hub"]);
    mesh.run_only(&["till", "hub"]);
    assert!(!is_hq_up(&mut mesh));
}

#[test]
fn retained_value_is_not_replayed_into_a_queue_that_has_unsubscribed() {
    let mut mesh = Mesh::of("hq-relay relay-shop");
    let value = mesh.publish("hq", "prices.milk", (1, 100), |options| options.retain = true)[0];
    mesh.cut("hq-relay");
    let subscriptions = ["prices.*", "#"].map(|pattern| mesh.subscribe("shop", "prices", pattern, None));
    mesh.world.run_for(secs(10));
    mesh.cut("relay-shop");
    for subscription in subscriptions {
        mesh.world.command(mesh.node("shop"), Command::Unsubscribe(subscription));
    }
    for link in ["hq-relay", "relay-shop"] {
        mesh.open(link, Line::default());
        mesh.world.run_for(secs(10));
    }
    mesh.settles_within(60);
    assert_eq!(mesh.receivers(value), [""; 0]);
}

#[test]
fn withdrawn_value_can_still_be_superseded() {
    let mut mesh = Mesh::of("hq-shop hq-relay relay-shop");
    let subscription = mesh.subscribe("shop", "prices", "prices.*", None);
    mesh.cut("hq-relay");
    mesh.cut("relay-shop");
    let step = |mesh: &mut Mesh, adjust: fn(&mut Options)| {
        mesh.world.run_for(secs(10));
        mesh.publish("hq", "prices.milk", (1, 100), adjust);
        mesh.world.run_for(secs(10));
    };
    step(&mut mesh, |options| {
        (options.supersede, options.route.via) = (true, vec!["relay".parse().unwrap()])
    });
    mesh.world.command(mesh.node("shop"), Command::Unsubscribe(subscription));
    step(&mut mesh, |options| options.retain = true);
    mesh.subscribe("shop", "prices", "prices.*", None);
    step(&mut mesh, |options| options.supersede = true);

    ["hq-relay", "relay-shop"].into_iter().for_each(|link| mesh.open(link, Line::default()));
    mesh.settles_within(60);
    assert_eq!(mesh.status("hq").dead, 0);
}

#[test]
fn subscription_ends_if_a_salvage_loses_its_temporary_queue() {
    /// The number of the table of subscriptions in the store's format.
    const SUBSCRIPTIONS: u8 = 22;
    let mut mesh = Mesh::of("a-b");
    for _ in 0..20 {
        mesh.subscribe("b", "_watch", "news", None);
        mesh.world.run_for(secs(1));
        mesh.world.withdraw(mesh.node("b"), &"_watch".parse().unwrap());
        mesh.world.salvage(mesh.node("b"), 0.5);
        mesh.world.start(mesh.node("b"));
        mesh.world.run_for(secs(30));
        assert!(mesh.world.rows(mesh.node("b")).iter().all(|(key, _)| key[0] != SUBSCRIPTIONS));
    }
}
