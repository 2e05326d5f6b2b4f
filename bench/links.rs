//! Measures real agents on slow, lossy and unreliable links, through the link emulator of the system tests.
//!
//! `cargo bench --bench links [-- [--quick] [NAME...]]` runs the named trials, or all of them, in parallel. With
//! `--quick` they run at a small size, which shows only that they still work.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "../tests/mesh/harness/mod.rs"]
mod harness;

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use harness::{Cut, Mesh, Shape, Site, Tap, random_bytes, random_lines, tapped, wait_until, wait_within};

/// A trial takes the fraction of its full size at which to run, and returns its result as text.
type Trial = fn(f64) -> String;

const TRIALS: &[(&str, Trial)] = &[
    ("slow", |size| bulk(Shape::line(50.0, 100), "", 5000, 120.0 * size)),
    ("lossy", |size| {
        bulk(Shape { loss: 0.02, buffer: seconds(0.6), ..Shape::line(1e4, 600) }, "", 80_000, 45.0 * size)
    }),
    ("shallow", |size| {
        bulk(Shape { buffer: seconds(0.05), ..Shape::line(2000.0, 200) }, "", 20_000, 60.0 * size)
    }),
    ("urgent", urgent),
    ("tcp", |size| bulk(Shape::line(2000.0, 200), "transport = 'tcp'", 20_000, 60.0 * size)),
    ("narrow", |_| first_message(Shape::line(9.6, 100))),
    ("far", |_| first_message(Shape { loss: 0.05, ..Shape::line(64.0, 5000) })),
    ("small", |_| first_message(Shape { largest: 1200, ..Shape::line(1000.0, 100) })),
    ("worst", |_| first_message(Shape { loss: 0.05, largest: 1200, ..Shape::line(9.6, 5000) })),
    ("window", window),
    ("silence-out", |_| silence(Cut::FromDialler)),
    ("silence-in", |_| silence(Cut::ToDialler)),
    ("silence-both", |_| silence(Cut::Everything)),
    ("restart", restart),
    ("file", file),
    ("idle", |size| idle("quic", size)),
    ("idle-tcp", |size| idle("tcp", size)),
    ("absent", absent),
    ("paused", paused),
];

fn main() {
    let (flags, names): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it.starts_with("--"));
    let size = if flags.iter().any(|flag| flag == "--quick") { 0.05 } else { 1.0 };
    let known: Vec<_> = TRIALS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("error: there is no trial {unknown:?}; choose from {}", known.join(", "));
        std::process::exit(2);
    }
    scope(|trials| {
        for (name, trial) in
            TRIALS.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|it| it == name))
        {
            trials.spawn(move || println!("{name:<13}{}", trial(size)));
        }
    });
}

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds)
}

fn timed(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn disconnections(site: &Site) -> usize {
    site.log().matches("link up").count() - 1
}

/// Starts two linked sites, and sends `kilobytes` of bulk from the ship. Returns once the first message is at hq.
fn loaded(shape: Shape, keys: &str, kilobytes: usize) -> (Site, Site, Tap) {
    let (hq, ship, tap) = tapped(shape, keys);
    ship.command("send logs@hq --lines --priority low").stdin(random_lines(kilobytes)).ok();
    wait_until("the bulk flows", || hq.ready("logs") > 0);
    (hq, ship, tap)
}

/// The percentage of the link's capacity that carried message bodies during `work`. Messages arrive a parcel at a time,
/// so the measurement starts and ends at an arrival.
fn payload(hq: &Site, shape: Shape, work: impl FnOnce()) -> f64 {
    let arrival = || {
        let before = hq.ready("logs");
        wait_until("more arrives", || hq.ready("logs") > before);
        (Instant::now(), hq.ready("logs"))
    };
    let first = arrival();
    work();
    let last = arrival();
    (last.1 - first.1) as f64 * 8000.0 / (last.0 - first.0).as_secs_f64() / shape.rate * 100.0
}

fn bulk(shape: Shape, keys: &str, kilobytes: usize, time: f64) -> String {
    let (hq, ship, tap) = loaded(shape, keys, kilobytes);
    let percent = payload(&hq, shape, || sleep(seconds(time)));
    let dropped = 100.0 * tap.offered().saturating_sub(tap.carried()) as f64 / tap.offered().max(1) as f64;
    format!("{percent:.0}% payload, {dropped:.1}% overflowed, {} disconnections", disconnections(&ship))
}

fn urgent(size: f64) -> String {
    let shape = Shape::line(256.0, 600);
    let (hq, ship, _tap) = loaded(shape, "", 5000);
    let mut delays = Vec::new();
    let percent = payload(&hq, shape, || {
        for _ in 0..(20.0 * size) as usize {
            sleep(seconds(rand::random_range(1.0..2.0)));
            delays.push(timed(|| {
                ship.ok("send alarms@hq fire --priority very-high");
                hq.ok("recv alarms");
            }));
        }
    });
    delays.sort_by(f64::total_cmp);
    format!(
        "median {:.2} s, worst {:.2} s, {percent:.0}% payload",
        delays[delays.len() / 2],
        delays[delays.len() - 1]
    )
}

fn first_message(shape: Shape) -> String {
    let (hq, ship, tap) = tapped(shape, "transport = 'quic'");
    ship.ok("send logs@hq position");
    let time = timed(|| wait_within(seconds(300.0), "the message arrives", || hq.ready("logs") == 1));
    format!("delivered {time:.1} s after the start, in {} bytes", tap.carried())
}

/// Counts the messages that cross a link which comes up for five seconds. The outage before that is long enough for the
/// redial interval to have reached its maximum.
fn window(size: f64) -> String {
    let mut mesh = Mesh::new();
    let mut port = mesh.found("port");
    let tap = Tap::shaped(&port, Shape::line(10_000.0, 100));
    let mut relay = mesh.join("relay", &[&port]);
    let (mut hq, mut ship) = (mesh.join("hq", &[&relay]), mesh.join_dialling("ship", vec![tap.address()]));
    [&mut port, &mut relay, &mut hq, &mut ship].into_iter().for_each(Site::start);
    hq.wait_for_path(&["relay", "port", "ship"]);
    tap.cut(Cut::Everything);
    wait_until("the link is down", || hq.live_path("ship").is_none());
    hq.command("send orders@ship --lines").stdin(random_lines(1000)).ok();
    sleep(seconds(310.0 * size));
    tap.cut(Cut::Nothing);
    sleep(seconds(5.0));
    tap.cut(Cut::Everything);
    format!("{} of 1000 messages crossed in 5 s", ship.ready("orders"))
}

/// Silently cuts a loaded link, and times how long both ends take to notice and to deliver by another path.
fn silence(cut: Cut) -> String {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let tap = Tap::shaped(&hq, Shape::line(1000.0, 100));
    let mut relay = mesh.join("relay", &[]);
    let mut ship = mesh.join_dialling("ship", vec![tap.address(), relay.address()]);
    [&mut hq, &mut relay, &mut ship].into_iter().for_each(Site::start);
    ship.wait_for_path(&["hq"]);
    ship.command("send logs@hq --lines").stdin(random_lines(3000)).ok();
    wait_until("the bulk flows", || hq.ready("logs") > 200);
    tap.cut(cut);
    let down = timed(|| [&hq, &ship].into_iter().for_each(|site| site.agent().wait_for_stderr("link down")));
    let rest = timed(|| hq.wait_for_ready("logs", 3000));
    format!("down at both ends in {down:.1} s, all delivered the other way {rest:.1} s later")
}

/// Times how soon a killed relay carries messages again after it restarts.
fn restart(size: f64) -> String {
    let [hq, mut relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    let delays = (0..(20.0 * size) as usize).map(|round| {
        relay.kill();
        shop.ok("send orders@hq crates");
        sleep(seconds(0.55 * round as f64));
        relay.start();
        timed(|| drop(hq.ok("recv orders")))
    });
    format!("a killed relay is in use at most {:.2} s after it answers", delays.fold(0.0, f64::max))
}

/// Sends a large file across two links, which are cut in turn until each cut is noticed. Each agent is killed once.
fn file(size: f64) -> String {
    let (bytes, cuts) = ((200e6 * size) as usize, (20.0 * size) as usize);
    let mut mesh = Mesh::new();
    let relay = mesh.found("relay");
    let taps = [(); 2].map(|()| Tap::shaped(&relay, Shape::line(20_000.0, 50)));
    let [ship, hq] =
        [("ship", 0), ("hq", 1)].map(|(name, at)| mesh.join_dialling(name, vec![taps[at].address()]));
    let (mut sites, body) = ([ship, relay, hq], random_bytes(0, bytes));
    sites.iter_mut().for_each(Site::start);
    sites[0].send_file("files@hq", "image", &body);
    for step in 0..cuts + 3 {
        let due = (bytes * (step + 1) / (cuts + 5)) as u64;
        wait_until("more has arrived", || sites[2].incoming_bytes() >= due || sites[2].ready("files") == 1);
        match (0..3).find(|victim| step == victim * (cuts + 2) / 2) {
            Some(victim) => sites[victim].crash(),
            None => {
                taps[step % 2].cut(Cut::Everything);
                wait_until("the cut is noticed", || sites[step % 2 * 2].live_path("relay").is_none());
                taps[step % 2].cut(Cut::Nothing);
            }
        }
    }
    sites[2].recv_file("files", &body);
    let [first, second] = taps.map(|tap| tap.carried() as f64 / bytes as f64);
    format!("the same bytes; {first:.3} and {second:.3} times their size on the two links")
}

/// Measures the daily traffic of an idle leaf with a long `keepalive`.
fn idle(transport: &str, size: f64) -> String {
    let mut mesh = Mesh::new();
    let (mut hq, mut till) = (mesh.found("hq"), mesh.blank("till"));
    let tap = Tap::shaped(&hq, Shape::line(256.0, 600));
    hq.command(&format!("invite till --leaf --peer {} --out", tap.address())).arg(till.invitation()).ok();
    till.join();
    till.configure(&format!(
        "[[peer]]\naddress = '{}'\nkeepalive = '60s'\ntransport = '{transport}'",
        tap.address()
    ));
    hq.start();
    till.start();
    hq.wait_for_path(&["till"]);
    sleep(seconds(15.0));
    let (linking, time) = (tap.carried(), 300.0 * size);
    sleep(seconds(time));
    let daily = (tap.carried() - linking) as f64 * 86_400.0 / time / 1e6;
    format!("{daily:.2} MB a day, {linking} bytes to link, {} disconnections", disconnections(&till))
}

/// Measures the UDP bytes of the attempts to reach an absent peer. The tap accepts TCP, so it cannot count lost SYNs.
fn absent(size: f64) -> String {
    let (_hq, _ship, tap) =
        tapped(Shape { cut: Cut::Everything, ..Shape::CLEAR }, "keepalive = '60s'\ntransport = 'quic'");
    // An attempt lasts 15 s, and the second starts after 60 to 75 s.
    sleep(seconds(50.0 * size));
    let first = tap.offered();
    sleep(seconds(50.0 * size));
    format!("{first} bytes for the first attempt, and {} for the next", tap.offered() - first)
}

/// Measures the daily traffic of a link that is paused at its listening end, and how soon it returns.
fn paused(size: f64) -> String {
    let (hq, ship, tap) = tapped(Shape::line(256.0, 600), "keepalive = '60s'");
    hq.wait_for_path(&["ship"]);
    hq.ok("link pause ship");
    ship.agent().wait_for_stderr("cannot link to");
    sleep(seconds(15.0));
    let (before, time) = (tap.carried(), 180.0 * size);
    sleep(seconds(time));
    let daily = (tap.carried() - before) as f64 * 86_400.0 / time / 1e6;
    hq.ok("link resume ship");
    format!("{daily:.2} MB a day, and up {:.1} s after it is resumed", timed(|| hq.wait_for_path(&["ship"])))
}
