//! Tests of salvage: a store is rebuilt whichever rows it has lost, and the mesh then settles.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_core::{QueueSettings, Retention};
use waypost_mcl::{Priority, ReplyTo};
use waypost_sim::world::Line;

use crate::mesh::{Mesh, secs};

const SITES: [&str; 3] = ["shop", "relay", "hq"];

/// Sends every kind of traffic, blocks it at every stage, and salvages random sites. Each salvage loses the fraction
/// `lost` of the rows.
fn run(seed: u64, lost: f64) -> Mesh {
    let mut mesh = Mesh::with("shop-relay relay-hq", |site| {
        site.settings.limits.parcel_bytes = 4000;
        let small = QueueSettings { max_messages: Some(5), ..Default::default() };
        let retention = Some(Retention { time: Some(secs(86_400)), bytes: None });
        let log = QueueSettings { retention, ..Default::default() };
        site.settings
            .queues
            .extend([("orders", small), ("log", log)].map(|(name, it)| (name.parse().unwrap(), it)));
    });
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    mesh.subscribe("hq", "prices", "prices.#", None);
    mesh.world.run_for(secs(10));
    for _ in 0..12 {
        let (count, priority) = (rng.random_range(1..12), Priority::ALL[rng.random_range(0..5)]);
        mesh.consume("hq", "orders", rng.random_range(0..2));
        mesh.send("shop", "orders@hq", count);
        mesh.send("shop", "log@hq", count);
        mesh.send("shop", "notes@hq,relay,shop", 2);
        mesh.send_with("shop", "calls@hq", 2, |options| options.reply_to = Some(ReplyTo::Caller));
        mesh.send_with("shop", "orders@hq", 2, |it| {
            (it.order_key, it.priority) = (Some("a".into()), Some(priority))
        });
        mesh.send_with("shop", "orders@hq", 1, |options| options.ttl = Some(secs(5)));
        mesh.send_file("shop", "files@hq", count, |_| {});
        mesh.publish("shop", "prices.tea", (1, 100), |options| options.retain = true);
        let link = ["shop-relay", "relay-hq"][rng.random_range(0..2)];
        if rng.random() {
            mesh.cut(link)
        } else {
            mesh.open(link, Line::default())
        }
        mesh.world.run_for(secs(10).mul_f64(rng.random::<f64>().powi(4)));
        mesh.world.salvage(mesh.node(SITES[rng.random_range(0..3)]), lost);
    }
    ["shop-relay", "relay-hq"].into_iter().for_each(|link| mesh.open(link, Line::default()));
    mesh.consume("hq", "orders", 8);
    mesh
}

#[test]
fn lossless_salvage_keeps_every_promise() {
    for seed in 0..8 {
        eprintln!("seed {seed}");
        run(seed, 0.0).settles_within(7200);
    }
}

#[test]
fn mesh_settles_after_lossy_salvage() {
    for seed in 0..24 {
        let mut mesh = run(seed, [0.01, 0.1, 0.5][seed as usize % 3]);
        mesh.world.settle(secs(7200), u64::MAX);
        assert!(mesh.world.has_no_messages(), "seed {seed}: {:?}", mesh.world.unsettled());
        assert_eq!(mesh.world.ledger().violations(), [""; 0], "seed {seed}");
    }
}
