//! Measures a real agent, with default settings, as the hub of many leaves.
//!
//! `cargo bench --bench hub [-- [--quick] [LEAVES]]` needs Linux. The leaves share one thread of this process. Each is a
//! real core with its own key and subscriptions, on an in-memory disk, and has a QUIC connection to the hub on loopback.
//! With `--quick` there are only enough of them for the hub to stretch its keep-alives.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "../tests/mesh/harness/mod.rs"]
mod harness;

use std::fs;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use harness::{Cut, Mesh, Site, Tap, wait_until, wait_within};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tokio::sync::Notify;
use tokio::task::{LocalSet, spawn_local};
use waypost_agent::driver::{MemorySite, Network};
use waypost_config::Config;
use waypost_mcl::trust::{Role, armour, random};
use waypost_site::{Identity, MeshKey};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The leaves that dial from one socket. A socket for each would exceed the usual limit on open files.
const LEAVES_PER_SOCKET: usize = 100;

/// While the links flap, one leaf in this many loses its connection in each second.
const FLAP_ONE_IN: usize = 100;

/// The time-out of a step whose duration is being measured.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// What the benchmark can see of a leaf, and tell it.
#[derive(Default)]
struct Leaf {
    /// How many connections the leaf has made, or zero while it has none.
    link_number: AtomicU64,
    /// The messages in the leaf's queues.
    received: AtomicU64,
    disconnect: Notify,
}

fn main() {
    let (flags, numbers): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it.starts_with("--"));
    let is_quick = flags.iter().any(|flag| flag == "--quick");
    // A watch lasts as long as the longest keepalive interval at that size.
    let (count, watch) =
        if is_quick { (300, Duration::from_secs(2)) } else { (10_000, Duration::from_secs(16)) };
    let count = numbers.first().map_or(count, |number| number.parse().expect("give a number of leaves"));
    let leaves: &[Leaf] = Vec::leak((0..count).map(|_| Leaf::default()).collect());

    let mut hub = Mesh::new().found("hub");
    hub.start();
    let mesh = armour::read(&fs::read_to_string(hub.dir.join("mesh.key")).unwrap()).unwrap();
    let address = hub.address();
    std::thread::spawn(move || run_leaves(leaves, &mesh, address));
    measure(&mut hub, &format!("{count} new leaves link and subscribe"), |hub| {
        wait_for_new_links(hub, leaves, &vec![0; count]);
        wait_for_subscriptions(hub, 2 * count);
    });
    measure(&mut hub, "They settle", |_| sleep(watch / 2));
    let idle = link_numbers(leaves);
    measure(&mut hub, "Idle", |_| sleep(watch));
    assert!(link_numbers(leaves) == idle, "an idle link was lost");

    measure(&mut hub, &format!("{} links flap each second", count / FLAP_ONE_IN), |_| flap(leaves, watch));
    measure(&mut hub, "The last of them return", |hub| wait_for_new_links(hub, leaves, &vec![0; count]));
    measure(&mut hub, "One publication reaches every leaf", |hub| publish(hub, leaves, 1));

    for (title, stop) in [("kill -9", Site::kill as fn(&mut Site)), ("a clean stop", Site::stop)] {
        let before = link_numbers(leaves);
        stop(&mut hub);
        measure_from(&mut hub, &format!("All link again after {title}"), Duration::ZERO, |hub| {
            hub.start();
            wait_for_new_links(hub, leaves, &before);
        });
    }
    measure(&mut hub, "One publication reaches every leaf", |hub| publish(hub, leaves, 2));
    if !is_quick {
        silence(&mut hub);
    }
}

/// Adds a real agent as one more leaf, and silently cuts its link just as both ends send a message.
fn silence(hub: &mut Site) {
    let tap = Tap::in_front_of(hub);
    let mut till = Mesh::of(hub).invited_by(hub, "till", &format!("--leaf --peer {}", tap.address()));
    till.start();
    hub.ok("send orders@till open");
    assert_eq!(till.ok("recv orders"), "open");
    let downs = |site: &Site| site.log().matches("link down").count();
    let before = [downs(hub), downs(&till)];
    measure(hub, "Both ends find a fault under load", |hub| {
        tap.cut(Cut::Everything);
        hub.ok("send orders@till close");
        till.ok("send sales@hub one");
        wait_until("both ends notice", || downs(hub) > before[0] && downs(&till) > before[1]);
    });
}

/// Runs one step, and prints its duration with the hub's CPU and memory.
fn measure(hub: &mut Site, title: &str, step: impl FnOnce(&mut Site)) {
    measure_from(hub, title, cpu_time(hub), step);
}

fn measure_from(hub: &mut Site, title: &str, cpu_before: Duration, step: impl FnOnce(&mut Site)) {
    let began = Instant::now();
    step(hub);
    let time = began.elapsed();
    let share = 100.0 * (cpu_time(hub) - cpu_before).div_duration_f64(time);
    let [now, peak] = ["VmRSS:", "VmHWM:"].map(|field| memory_mib(hub, field));
    println!("{title:<40}{:>6.1} s{share:>6.1}% of a core{now:>6} MiB, peak {peak}", time.as_secs_f64());
}

fn cpu_time(hub: &Site) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{}/stat", hub.agent().id())).unwrap();
    // These fields are the user and the system time, in hundredths of a second.
    let ticks = stat.split_whitespace().skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap());
    Duration::from_millis(10 * ticks.sum::<u64>())
}

fn memory_mib(hub: &Site, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", hub.agent().id())).unwrap();
    let kib = status.split_whitespace().skip_while(|word| *word != field).nth(1).unwrap();
    kib.parse::<u64>().unwrap() >> 10
}

fn link_numbers(leaves: &[Leaf]) -> Vec<u64> {
    leaves.iter().map(|leaf| leaf.link_number.load(Relaxed)).collect()
}

/// Waits until every leaf has a later connection than its number in `before`, and the hub has all of them up.
fn wait_for_new_links(hub: &Site, leaves: &[Leaf], before: &[u64]) {
    wait_within(TIME_LIMIT, "every leaf is linked", || {
        link_numbers(leaves).iter().zip(before).all(|(now, before)| now > before) && {
            let status = hub.json("status --json");
            status["peers"].as_array().unwrap().iter().filter(|peer| peer["up"] == true).count()
                == leaves.len()
        }
    });
}

fn wait_for_subscriptions(hub: &Site, count: usize) {
    wait_within(TIME_LIMIT, "the hub knows every subscription", || {
        let sites = hub.json("sites --json");
        let per_site =
            sites.as_array().unwrap().iter().map(|it| it["subscriptions"].as_array().unwrap().len());
        per_site.sum::<usize>() == count
    });
}

fn flap(leaves: &[Leaf], time: Duration) {
    let (began, mut random) = (Instant::now(), StdRng::seed_from_u64(1));
    let interval = Duration::from_secs(FLAP_ONE_IN as u64) / leaves.len() as u32;
    for due in (1..).map(|flap| flap * interval).take_while(|&due| due <= time) {
        sleep(due.saturating_sub(began.elapsed()));
        leaves.choose(&mut random).unwrap().disconnect.notify_one();
    }
}

/// Publishes to every leaf, and waits until each holds `total` messages and the hub has all the receipts.
fn publish(hub: &Site, leaves: &[Leaf], total: u64) {
    hub.ok("publish notices closed");
    wait_within(TIME_LIMIT, "the publication has arrived", || {
        leaves.iter().all(|leaf| leaf.received.load(Relaxed) == total) && hub.count("outbox") == 0
    });
}

/// Starts the leaves, those of one socket at a time, and runs them until the process ends.
fn run_leaves(leaves: &'static [Leaf], mesh: &MeshKey, hub: SocketAddr) {
    let start = async {
        for (group, leaves) in leaves.chunks(LEAVES_PER_SOCKET).enumerate() {
            let mut network = None;
            for (number, leaf) in (group * LEAVES_PER_SOCKET..).zip(leaves) {
                let keys = mesh.enrol(format!("leaf-{number}").parse().unwrap(), Role::Leaf);
                let network = network.get_or_insert_with(|| Network::new(&keys));
                // The mesh's shared secret is needed only for sticks, so any will do.
                let identity = Identity::try_from((keys, random().into())).unwrap();
                spawn_local(run_leaf(
                    MemorySite::start(identity, &config(number, hub), network).unwrap(),
                    leaf,
                ));
            }
            while link_numbers(leaves).contains(&0) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
        std::future::pending().await
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    LocalSet::new().block_on(&runtime, start)
}

/// Each leaf has one subscription that all share, and one with a filter of its own.
fn config(number: usize, hub: SocketAddr) -> Config {
    let text = format!(
        "[[peer]]\naddress = '{hub}'\n\
         [[subscription]]\npattern = 'notices'\nqueue = 'inbox'\n\
         [[subscription]]\npattern = 'prices.#'\nqueue = 'inbox'\nwhere = 'body.shop = {number}'"
    );
    Config::parse(&text).unwrap()
}

async fn run_leaf(mut site: MemorySite, leaf: &Leaf) {
    loop {
        tokio::select! {
            stepped = site.step() => stepped.unwrap(),
            () = leaf.disconnect.notified() => site.disconnect(),
        }
        leaf.link_number.store(site.link_number().unwrap_or(0), Relaxed);
        leaf.received.store(site.core().status().queues.iter().map(|queue| queue.ready).sum(), Relaxed);
    }
}
