//! Checks the simulator against reality: captures a live mesh with shaped links, predicts an outage of its relay, and causes it.
//!
//! `cargo bench --bench forecast [-- --quick]` runs two meshes side by side. In one the shops' links limit how fast the backlog
//! clears, and in the other the trunk does. With `--quick` they run briefly, which shows only that this still works.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "../tests/mesh/harness/mod.rs"]
mod harness;

use std::fs;
use std::io::Write;
use std::process::ChildStdin;
use std::thread::{scope, sleep, spawn};
use std::time::{Duration, Instant};

use harness::{Mesh, Shape, Site, Tap, wait_within};
use rand::distr::{Alphanumeric, SampleString};
use serde_json::Value;

/// Each shop's name, the rate of its link in kbit/s, its round trip in ms, its `max_bytes`, and its messages a second.
const SHOPS: [(&str, f64, u64, &str, f64); 3] = [
    ("town", 1024.0, 20, "1GB", 20.0),
    ("village", 384.0, 80, "1GB", 10.0),
    ("island", 256.0, 600, "1MB", 5.0),
];

const MESSAGE_BYTES: usize = 2000;

/// The seconds for which the shops send before the relay first starts. That backlog fills each link once, so that its rate can be
/// measured.
const HEAD_START: f64 = 15.0;

/// The seconds from the first message to the capture, and the length of the outage.
const WARM_UP: f64 = 75.0;
const OUTAGE: f64 = 120.0;

/// The mesh has caught up once every message that is older than this many seconds has arrived, as the simulator defines it.
const LAG: f64 = 2.5;

fn main() {
    let size = if std::env::args().any(|flag| flag == "--quick") { 0.03 } else { 1.0 };
    scope(|trials| {
        for trunk in [4000.0, 900.0] {
            trials.spawn(move || println!("With a trunk of {trunk} kbit/s:\n{}", trial(trunk, size)));
        }
    });
}

fn sleep_until(began: Instant, seconds: f64) {
    sleep(Duration::from_secs_f64(seconds).saturating_sub(began.elapsed()));
}

/// Writes lines at a steady rate until the reader ends. After a wait for space, it makes up for the time.
fn feed(mut input: ChildStdin, began: Instant, each_second: f64) {
    for nth in 0.. {
        sleep_until(began, f64::from(nth) / each_second);
        if writeln!(input, "{}", Alphanumeric.sample_string(&mut rand::rng(), MESSAGE_BYTES)).is_err() {
            return;
        }
    }
}

fn trial(trunk: f64, size: f64) -> String {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let trunk = Tap::shaped(&hq, Shape::line(trunk, 30));
    let mut relay = mesh.join_dialling("relay", vec![trunk.address()]);
    hq.start();
    let began = Instant::now();
    let shops = SHOPS.map(|(name, rate, round_trip, max_bytes, each_second)| {
        let tap = Tap::shaped(&relay, Shape::line(rate, round_trip));
        let mut shop = mesh.invited_by(&hq, name, &format!("--leaf --peer {}", tap.address()));
        shop.set(&format!("max_bytes = '{max_bytes}'"));
        shop.start();
        let mut sender = shop.command("send sales@hq --lines").piped().spawn();
        let input = sender.input();
        spawn(move || feed(input, began, each_second));
        (shop, tap, sender)
    });
    // Returns each shop's peak of messages and of bytes on the way.
    let catch_up = |hq: &Site| {
        let (each_second, mut peaks) = (SHOPS.iter().map(|shop| shop.4).sum::<f64>(), [[0; 2]; SHOPS.len()]);
        wait_within(Duration::from_secs(900), "the mesh has caught up", || {
            for ((shop, ..), peak) in shops.iter().zip(&mut peaks) {
                let status = shop.json("status --json");
                for (peak, field) in peak.iter_mut().zip(["outbox", "stored_bytes"]) {
                    *peak = status[field].as_u64().unwrap_or(0).max(*peak);
                }
            }
            hq.ready("sales") as f64 >= each_second * (began.elapsed().as_secs_f64() - LAG).max(1.0)
        });
        peaks
    };
    sleep_until(began, HEAD_START * size);
    relay.start();
    catch_up(&hq);
    sleep_until(began, WARM_UP * size);
    let predicted = predict(&hq, OUTAGE * size);

    relay.kill();
    sleep(Duration::from_secs_f64(OUTAGE * size));
    let restarted = Instant::now();
    relay.start();
    let peaks = catch_up(&hq);

    let mut rows =
        vec![row("seconds to catch up", &predicted["catch_up_s"], &restarted.elapsed().as_secs_f64().into())];
    for ((name, ..), [messages, bytes]) in SHOPS.iter().zip(peaks) {
        let site = &predicted["by_site"][name];
        rows.push(row(&format!("messages at {name}"), &site["peak_backlog"], &messages.into()));
        rows.push(row(&format!("bytes at {name}"), &site["peak_bytes"], &bytes.into()));
    }
    rows.concat()
}

/// Captures the mesh, adds an outage of the relay, and returns the figures of that run.
fn predict(hq: &Site, outage: f64) -> Value {
    let file = hq.scratch("live.toml");
    hq.command("sim capture --out").arg(&file).ok();
    let scenario = fs::read_to_string(&file).expect("the scenario has been written");
    let event = format!("[[event]]\nat = '30s'\ncrash = 'relay'\nfor = {outage}\n");
    fs::write(&file, scenario + &event).expect("the scenario can be changed");
    let until = format!("{}s", (30.0 + 8.0 * outage).round());
    serde_json::from_str(&hq.command(&format!("sim run --json --until {until}")).arg(&file).ok())
        .expect("the output is JSON")
}

fn row(what: &str, predicted: &Value, measured: &Value) -> String {
    let [predicted, measured] = [predicted, measured].map(|figure| figure.as_f64().unwrap_or(f64::NAN));
    let error = 100.0 * (predicted / measured - 1.0);
    format!("  {what:<22} predicted {predicted:>9.0}  measured {measured:>9.0}  {error:+.0}%\n")
}
