//! Tests of reloading settings: they take effect in a running agent, and no promise is broken.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_core::{QueueSettings, Rule, Settings};
use waypost_mcl::{Priority, ReplyTo};

use crate::mesh::{Mesh, secs};

fn reload(mesh: &mut Mesh, site: &str, change: impl FnOnce(&mut Settings)) {
    mesh.world.reload(mesh.node(site), change);
    mesh.world.run_for(secs(10));
}

fn limit(settings: &mut Settings, max_messages: Option<u64>) {
    settings.queues.insert("orders".parse().unwrap(), QueueSettings { max_messages, ..Default::default() });
}

#[test]
fn changed_queue_limit_applies_and_drops_nothing() {
    let mut mesh = Mesh::with("shop-hq", |site| limit(&mut site.settings, Some(5)));
    let epoch = mesh.world.core(mesh.node("hq")).unwrap().epoch();
    mesh.consume("hq", "orders", 0);
    mesh.send("shop", "orders@hq", 20);
    for (max_messages, ready) in [(Some(5), 5), (Some(12), 12), (Some(1), 12), (None, 20)] {
        reload(&mut mesh, "hq", |settings| limit(settings, max_messages));
        assert_eq!(mesh.status("hq").queues[0].ready, ready);
    }
    assert_eq!(mesh.world.core(mesh.node("hq")).unwrap().epoch(), epoch);
    mesh.consume("hq", "orders", 8);
    mesh.settles_within(10);
}

#[test]
fn service_is_offered_and_withdrawn() {
    let mut mesh = Mesh::of("shop-near near-far");
    mesh.world.keep_hops();
    let offer = |mesh: &mut Mesh, site, service| {
        let jobs = QueueSettings { service, ..Default::default() };
        reload(mesh, site, |settings| settings.queues.extend([("jobs".parse().unwrap(), jobs)]));
        let job = mesh.send("shop", "jobs@any", 1)[0];
        mesh.world.run_for(secs(10));
        mesh.crossings(job).len()
    };
    assert_eq!(
        [("far", true), ("near", true), ("near", false)].map(|(site, on)| offer(&mut mesh, site, on)),
        [2, 1, 2]
    );
}

#[test]
fn new_default_route_moves_waiting_requests_for_a_key() {
    let mut mesh = Mesh::with("east-shop west-shop", |_| {});
    mesh.world.keep_trace();
    mesh.send("shop", "orders@unheard", 3);
    let has_asked_west = |mesh: &Mesh| {
        mesh.world.trace().iter().any(|it| it.contains(" west ") && it.contains("wants_key: true"))
    };
    reload(&mut mesh, "shop", |_| {});
    assert!(!has_asked_west(&mesh));
    reload(&mut mesh, "west", |settings| settings.default_route = Some("west".parse().unwrap()));
    reload(&mut mesh, "shop", |settings| settings.default_route = Some("west".parse().unwrap()));
    assert!(has_asked_west(&mesh));
}

#[test]
fn random_reloads_keep_every_promise() {
    for seed in 0..6 {
        let (mut mesh, mut rng) = (Mesh::of("shop-relay relay-hq"), ChaCha8Rng::seed_from_u64(seed));
        mesh.consume("hq", "orders", 4);
        for _ in 0..60 {
            let reply_to = rng.random_bool(0.3).then_some(ReplyTo::Caller);
            mesh.send_with("shop", "orders@hq", rng.random_range(1..8), |options| {
                options.reply_to = reply_to.clone()
            });
            mesh.world.run_for(secs(1).mul_f64(rng.random::<f64>().powi(6)));
            mesh.world.reload(mesh.node(["shop", "relay", "hq"][rng.random_range(0..3)]), |settings| {
                limit(settings, rng.random_bool(0.5).then(|| rng.random_range(1..6)));
                settings.max_bytes = rng.random_range(400_000..2_000_000);
                settings.aging.share = rng.random();
                let mut rule = Rule { pattern: "other@*".into(), ..Rule::default() };
                rule.options.priority = Some(Priority::High);
                settings.rules = vec![rule; rng.random_range(0..3)];
            });
        }
        mesh.settles_within(600);
    }
}
