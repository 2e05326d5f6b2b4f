//! A message for several crosses each link once, and one receiver holds up no other.

use waypost_mcl::Qos;
use waypost_sim::ledger::Serial;
use waypost_sim::world::Line;

use crate::mesh::{Mesh, secs};
use crate::stories::SLOW;

const HUBS: usize = 3;

/// Head office, a trunk to a centre, and behind that hubs with so many leaves each. Every leaf subscribes to `prices`.
fn chain(leaves: usize) -> Mesh {
    let hubs = (0..HUBS).map(|hub| format!(" hub{hub}-centre"));
    let shops = (0..HUBS * leaves).map(|shop| format!(" shop{shop}-hub{}", shop % HUBS));
    let links: String = ["hq-centre".into()].into_iter().chain(hubs).chain(shops).collect();
    let mut mesh = Mesh::with(&links, |site| site.leaf = site.name.as_str().starts_with("shop"));
    for shop in 0..HUBS * leaves {
        mesh.subscribe(&format!("shop{shop}"), "prices", "prices", None);
    }
    mesh.world.run_for(secs(10));
    mesh.world.keep_hops();
    mesh
}

#[track_caller]
fn assert_crossed_each_link_once(mesh: &Mesh, message: Serial, leaves: usize) {
    let crossings = mesh.crossings(message);
    assert_eq!(crossings.windows(2).find(|pair| pair[0] == pair[1]), None);
    assert_eq!((crossings.len(), mesh.receivers(message).len()), (1 + HUBS + HUBS * leaves, HUBS * leaves));
}

/// With `--nocapture`, it prints the figures of docs/simulator.md.
#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn a_publication_to_300_leaves_crosses_each_link_once() {
    let mut mesh = chain(100);
    for (name, qos) in [("assured", Qos::Assured), ("best effort", Qos::BestEffort)] {
        let links = ["hq-centre", "shop0-hub0"];
        let before = links.map(|link| mesh.bytes(link));
        let message = mesh.publish("hq", "prices", (1, 50_000), |options| options.qos = Some(qos.clone()))[0];
        mesh.world.run_for(secs(1));
        mesh.settles_within(10);
        assert_crossed_each_link_once(&mesh, message, 100);
        let [[out, back], [up, down]] =
            [0, 1].map(|link| [0, 1].map(|way| mesh.bytes(links[link])[way] - before[link][way]));
        println!(
            "50,000 bytes, {name}: hq sends {out} and receives {back}; a leaf receives {down} and sends {up}"
        );
        assert!(out < 50_000 + 300 * 400 && down < 55_000);
    }
}

#[test]
fn it_crosses_once_though_its_lanes_have_unequal_backlogs() {
    let mut mesh = chain(4);
    mesh.open("hq-centre", SLOW);
    for shop in 0..12 {
        mesh.send("hq", &format!("prices@shop{shop}"), 20 * shop + 1);
    }
    let messages = mesh.publish("hq", "prices", (200, 1000), |_| {});
    mesh.settles_within(120);
    messages.into_iter().for_each(|message| assert_crossed_each_link_once(&mesh, message, 4));
}

#[test]
fn it_crosses_once_though_every_site_restarts_between_its_steps() {
    let mut mesh = chain(4);
    mesh.only(&["hq"]);
    let messages = mesh.publish("hq", "prices", (200, 1000), |_| {});
    mesh.world.run_for(secs(1));
    mesh.only(&["hq", "centre"]);
    assert!(mesh.status("centre").stored_bytes < 250_000, "it is stored once");
    mesh.only(&["centre", "hub0", "hub1", "hub2"]);
    let shops = (0..12).map(|shop| format!("shop{shop}"));
    for site in shops.chain(["hq".into()]) {
        mesh.world.start(mesh.node(&site));
    }
    mesh.settles_within(60);
    messages.into_iter().for_each(|message| assert_crossed_each_link_once(&mesh, message, 4));
}

#[test]
fn an_absent_site_and_a_full_one_delay_no_other() {
    let mut mesh = Mesh::with("hq-hub a-hub b-hub c-hub", |site| {
        site.settings.max_bytes = if site.name.as_str() == "b" { 50_000 } else { 1 << 30 }
    });
    mesh.cut("a-hub");
    mesh.consume("b", "news", 0);
    let messages = mesh.send("hq", "news@a,b,c", 500);
    mesh.world.run_for(secs(1));
    assert!(messages.iter().all(|&message| mesh.receivers(message) == ["news@c"]));
    mesh.open("a-hub", Line::default());
    mesh.consume("b", "news", 100);
    mesh.settles_within(30);
    assert!(messages.iter().all(|&message| mesh.receivers(message) == ["news@a", "news@b", "news@c"]));
    assert_eq!((mesh.status("hq").stored_bytes, mesh.status("hub").stored_bytes), (0, 0));
}

#[test]
fn all_is_every_site_even_to_a_leaf() {
    let mut mesh = chain(1);
    let message = mesh.send("shop0", "news@all", 1)[0];
    mesh.settles_within(10);
    assert_eq!(mesh.receivers(message).len(), 8);
}

#[test]
fn an_idle_leaf_with_a_subscription_hears_nothing_of_link_churn() {
    let mut mesh = chain(4);
    let before = mesh.bytes("shop0-hub0");
    for link in ["hq-centre", "hub1-centre", "hub0-centre", "shop1-hub1", "shop3-hub0"] {
        mesh.cut(link);
        mesh.world.run_for(secs(30));
        mesh.open(link, Line::default());
        mesh.world.run_for(secs(30));
    }
    for site in ["hq", "hub1", "shop3"] {
        mesh.world.crash(mesh.node(site));
        mesh.world.start(mesh.node(site));
        mesh.world.run_for(secs(30));
    }
    assert_eq!(mesh.bytes("shop0-hub0"), before);
}
