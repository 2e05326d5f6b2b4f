//! Tests of messages for several recipients: the body crosses each link once, and no recipient delays another.

use waypost_mcl::Qos;
use waypost_sim::ledger::Serial;
use waypost_sim::world::Line;

use crate::delivery::SLOW;
use crate::leaves::{give_to, take_from_all};
use crate::mesh::{Mesh, secs};

const HUBS: usize = 3;

/// A mesh in which `hq` links to `centre`, which links to hubs with `leaves` shops each. Every shop subscribes to
/// `prices`.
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

/// With `--nocapture`, this test prints the fan-out figures for the simulator's documentation.
#[test]
#[ignore = "slow; .ci/run runs it"]
fn publication_to_300_leaves_crosses_each_link_once() {
    let mut mesh = chain(100);
    for (name, qos) in [("assured", Qos::Assured), ("best effort", Qos::BestEffort)] {
        let links = ["hq-centre", "shop0-hub0"];
        let before = links.map(|link| mesh.bytes(link));
        let message = mesh.publish("hq", "prices", (1, 50_000), |options| options.qos = Some(qos.clone()))[0];
        mesh.world.run_for(secs(1));
        mesh.settles_within(10);
        assert_crossed_each_link_once(&mesh, message, 100);
        let [[out, back], [up, down]] =
            [0, 1].map(|link| [0, 1].map(|side| mesh.bytes(links[link])[side] - before[link][side]));
        println!(
            "50,000 bytes, {name}: hq sends {out} and receives {back}; a leaf receives {down} and sends {up}"
        );
        // Each leaf gets a header, and a wrapped key of 68 bytes.
        assert!(out < 50_000 + 300 * (400 + 68) && down < 55_000);
    }
}

#[test]
fn body_crosses_once_despite_unequal_backlogs() {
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
fn body_crosses_once_despite_restarts() {
    let mut mesh = chain(4);
    mesh.run_only(&["hq"]);
    let messages = mesh.publish("hq", "prices", (200, 1000), |_| {});
    mesh.world.run_for(secs(1));
    mesh.run_only(&["hq", "centre"]);
    assert!(mesh.status("centre").stored_bytes < 250_000, "the body is stored once");
    mesh.run_only(&["centre", "hub0", "hub1", "hub2"]);
    let shops = (0..12).map(|shop| format!("shop{shop}"));
    for site in shops.chain(["hq".into()]) {
        mesh.world.start(mesh.node(&site));
    }
    mesh.settles_within(60);
    messages.into_iter().for_each(|message| assert_crossed_each_link_once(&mesh, message, 4));
}

#[test]
fn offline_or_full_site_delays_no_other() {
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
fn leaf_can_send_to_all_sites() {
    let mut mesh = chain(1);
    mesh.world.reload(mesh.node("shop0"), |settings| give_to(settings, &["*"]));
    ["shop1", "shop2"].into_iter().for_each(|shop| mesh.world.reload(mesh.node(shop), take_from_all));
    let message = mesh.send("shop0", "notices@all", 1)[0];
    mesh.settles_within(10);
    assert_eq!(mesh.receivers(message).len(), 8);
}

#[test]
fn idle_subscribed_leaf_hears_no_link_churn() {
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
