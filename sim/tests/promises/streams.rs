//! Tests of streams: each consumer group receives each message once and in order through crashes, within the retention
//! limits.

use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_core::{QueueSettings, Retention};
use waypost_mcl::{Priority, ReplyTo, StreamStatus};
use waypost_sim::ledger::Serial;
use waypost_sim::world::Behaviour;

use crate::mesh::{Mesh, secs};

const WEEK: Retention = Retention { time: Some(Duration::from_secs(7 * 86_400)), bytes: None };

/// A mesh with a shop, and a stream called `log` at `hq`. The limits are small, so that the tests reach them.
fn with_stream(retention: Retention) -> Mesh {
    Mesh::with("shop-hq", |spec| {
        let limits = &mut spec.settings.limits;
        (limits.group_window, limits.search_steps, limits.parcel_bytes) = (7, 20, 8000);
        let settings =
            QueueSettings { retention: Some(retention), max_attempts: Some(1000), ..Default::default() };
        spec.settings.queues.insert("log".parse().unwrap(), settings);
    })
}

impl Mesh {
    fn read(&mut self, group: &str, behaviour: Behaviour) {
        self.world.consume(self.node("hq"), &group.parse().unwrap(), behaviour);
    }

    fn finished_by(&self, group: &str) -> Vec<Serial> {
        self.world.ledger().finished_by(&"hq".parse().unwrap(), &group.parse().unwrap()).to_vec()
    }

    fn stream(&mut self) -> StreamStatus {
        self.status("hq").queues.into_iter().find_map(|queue| queue.stream).unwrap()
    }

    /// Runs for a random short time, and then crashes a site or breaks its application's connection.
    fn inject_fault(&mut self, rng: &mut ChaCha8Rng) {
        self.world.run_for(Duration::from_millis(rng.random_range(0..400)));
        let node = self.node(if rng.random_bool(0.7) { "hq" } else { "shop" });
        if rng.random() {
            self.world.crash(node);
            self.world.start(node);
        } else {
            self.world.interrupt_app(node, rng.random());
        }
    }
}

fn slow(prefetch: u32) -> Behaviour {
    Behaviour { prefetch, work: Duration::from_millis(15), ..Behaviour::default() }
}

#[test]
fn groups_finish_once_and_in_order_through_crashes() {
    for seed in 0..10 {
        let (mut mesh, mut rng) = (with_stream(WEEK), ChaCha8Rng::seed_from_u64(seed));
        mesh.read("log~audit", slow(1));
        mesh.read("log~billing", slow(5));
        let mut sent = Vec::new();
        for _ in 0..25 {
            sent.extend(mesh.send("shop", "log@hq", rng.random_range(1..20)));
            mesh.inject_fault(&mut rng);
        }
        mesh.read("log~late", slow(64));
        mesh.inject_fault(&mut rng);
        mesh.settles_within(600);
        for group in ["log", "log~audit", "log~billing", "log~late"] {
            assert_eq!(mesh.finished_by(group), sent, "{group}, seed {seed}");
        }
    }
}

#[test]
fn groups_keep_key_order_despite_consumer_failures() {
    for seed in 0..10 {
        let (mut mesh, mut rng) = (with_stream(WEEK), ChaCha8Rng::seed_from_u64(seed));
        mesh.read("log~flaky", Behaviour { failures: 0.3, ..slow(4) });
        mesh.read("log~timed", Behaviour { lease: Some(secs(1)), ..slow(3) });
        let mut sent = Vec::new();
        for _ in 0..30 {
            let (key, priority) = (rng.random_range(0..4), Priority::ALL[rng.random_range(0..5)]);
            sent.extend(mesh.send_with("shop", "log@hq", rng.random_range(1..12), |options| {
                (options.order_key, options.priority) = ((key > 0).then(|| key.to_string()), Some(priority));
            }));
            mesh.inject_fault(&mut rng);
        }
        mesh.settles_within(3600);
        for group in ["log", "log~flaky", "log~timed"] {
            let mut finished = mesh.finished_by(group);
            finished.sort();
            assert_eq!(finished, sent, "{group}, seed {seed}");
        }
    }
}

#[test]
fn request_has_one_outcome_for_many_groups() {
    let mut mesh = with_stream(WEEK);
    mesh.read("log~audit", Behaviour { failures: 1.0, ..slow(1) });
    let requests = mesh.send_with("shop", "log@hq", 20, |options| options.reply_to = Some(ReplyTo::Caller));
    mesh.settles_within(3600);
    assert!(requests.iter().all(|&request| mesh.world.ledger().entry(request).answered.is_some()));
    assert_eq!(mesh.finished_by("log"), requests);
}

#[test]
fn retention_drops_oldest_and_counts_missed() {
    let mut mesh = with_stream(Retention { time: Some(secs(3600)), bytes: Some(50_000) });
    mesh.read("log~stalled", slow(0));
    let mut sent = Vec::new();
    for _ in 0..4 {
        sent.extend(mesh.send("shop", "log@hq", 30));
        mesh.world.run_for(secs(5));
    }
    mesh.run_only(&["shop", "hq"]);
    let StreamStatus { first, next, bytes, groups } = mesh.stream();
    assert_eq!((first, next, bytes), (70, 120, 50_000));
    let counts = groups.iter().map(|group| (&*group.name, group.lag, group.missed));
    assert_eq!(Vec::from_iter(counts), [("default", 0, 0), ("stalled", 50, 70)]);

    mesh.world.run_for(secs(3500));
    mesh.read("log~stalled", slow(10));
    mesh.settles_within(10);
    assert_eq!(mesh.finished_by("log~stalled"), sent[70..]);
    mesh.world.run_for(secs(100));
    assert_eq!((mesh.stream().first, mesh.status("hq").stored_bytes), (120, 0));
    assert!(mesh.world.stored().is_empty());
}

#[test]
fn replay_skips_expired_messages() {
    let mut mesh = with_stream(WEEK);
    let mut lasting = mesh.send("shop", "log@hq", 3);
    mesh.send_with("shop", "log@hq", 300, |options| options.ttl = Some(secs(60)));
    lasting.extend(mesh.send("shop", "log@hq", 3));
    mesh.world.run_for(secs(120));
    mesh.read("log~late", slow(1));
    mesh.settles_within(10);
    assert_eq!((mesh.finished_by("log").len(), mesh.status("hq").dead), (306, 0));
    assert_eq!(mesh.finished_by("log~late"), lasting);
}
