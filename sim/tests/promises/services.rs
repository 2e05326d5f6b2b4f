//! Tests of services: a message goes to the nearest reachable site that offers the service, and never to a second site.

use waypost_core::QueueSettings;
use waypost_mcl::ReplyTo;
use waypost_sim::ledger::Serial;
use waypost_sim::world::{Line, SiteSpec};

use crate::mesh::{Mesh, secs};

/// A mesh with the leaf `shop`, and the sites `near` and `far`, which both offer the service `jobs`.
fn near_and_far() -> Mesh {
    near_and_far_with(|_| {})
}

fn near_and_far_with(adjust: impl Fn(&mut SiteSpec)) -> Mesh {
    let mut mesh = Mesh::with("shop-hub near-hub far-hub", |site| {
        adjust(site);
        site.leaf = site.name.as_str() == "shop";
        let service = ["near", "far"].contains(&site.name.as_str());
        site.settings.queues.insert("jobs".parse().unwrap(), QueueSettings { service, ..Default::default() });
    });
    mesh.world.keep_hops();
    mesh
}

fn call(mesh: &mut Mesh) -> Serial {
    let request =
        mesh.send_with("shop", "jobs@any", 1, |options| options.reply_to = Some(ReplyTo::Caller))[0];
    mesh.world.run_for(secs(10));
    request
}

#[test]
fn leaf_finds_nearest_live_provider() {
    let mut mesh = near_and_far();
    let first = call(&mut mesh);
    mesh.cut("near-hub");
    mesh.world.run_for(secs(10));
    let second = call(&mut mesh);
    assert_eq!(
        [first, second].map(|it| mesh.crossings(it)),
        [["hub>near", "shop>hub"], ["hub>far", "shop>hub"]]
    );
    mesh.settles_within(1);
}

#[test]
fn unsent_request_is_rebound_after_restart() {
    let mut mesh = near_and_far();
    mesh.run_only(&["shop"]);
    let request = call(&mut mesh);
    mesh.run_only(&["hub", "far"]);
    mesh.world.start(mesh.node("shop"));
    mesh.world.run_for(secs(20));
    assert_eq!(mesh.crossings(request), ["hub>far", "shop>hub"]);
    assert!(mesh.world.ledger().entry(request).answered.is_some());
}

#[test]
fn sent_request_waits_for_its_provider() {
    let mut mesh = near_and_far();
    mesh.open("near-hub", Line { rate: 20.0, ..Line::default() });
    let request = call(&mut mesh);
    mesh.cut("near-hub");
    mesh.world.run_for(secs(600));
    assert_eq!(mesh.crossings(request), ["shop>hub"]);
    mesh.open("near-hub", Line::default());
    mesh.settles_within(30);
    assert_eq!(mesh.crossings(request), ["hub>near", "shop>hub"]);
}

#[test]
fn long_backlog_stays_in_order_while_it_is_moved() {
    for link in ["near-hub", "shop-hub"] {
        // With such short steps, a move takes many of them.
        let mut mesh = near_and_far_with(|site| site.settings.limits.step_work = 10);
        ["near", "far"].into_iter().for_each(|site| mesh.consume(site, "jobs", 1024));
        mesh.open("shop-hub", Line { rate: 20_000.0, ..Line::default() });
        let mut sent: Vec<_> = (0..300).flat_map(|_| mesh.send("shop", "jobs@any", 10)).collect();
        mesh.world.run_for(secs(1));
        mesh.cut(link);
        for _ in 0..2000 {
            sent.extend(mesh.send("shop", "jobs@any", 1));
            mesh.world.run_for(secs(1) / 1000);
        }
        ["shop-hub", "near-hub"].into_iter().for_each(|link| mesh.open(link, Line::default()));
        mesh.settles_within(120);
        for last_hop in ["hub>near", "hub>far"] {
            let served = sent.iter().filter(|&&it| mesh.crossings(it).contains(&last_hop.into()));
            assert!(served.map(|&it| mesh.world.ledger().entry(it).delivered.unwrap()).is_sorted(), "{link}");
        }
        assert_eq!(mesh.delivered(&sent), sent.len());
    }
}
