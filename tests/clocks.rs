//! Tests of agents whose system clocks are wrong, or jump.
//!
//! Run them with `cargo test --test clocks`. They need `faketime`, `strace`, and permission to create a user namespace.
//! The machine's own clock is never changed.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "mesh/harness/mod.rs"]
mod harness;

use std::fs;
use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use harness::{Invocation, Mesh, Process, Site, assert_numbered, numbered, wait_until};
use rustix::process::Signal;

const YEAR: i64 = 365 * 86_400 + 21_600;

/// The offset in seconds that puts a clock in the first hour of 1970.
fn back_to_1970() -> i64 {
    600 - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
}

/// Sets the site's clock `seconds` ahead of the true time, with immediate effect.
fn set_clock(site: &Site, seconds: i64) {
    fs::write(site.scratch("clock.new"), format!("{seconds:+}\n")).unwrap();
    fs::rename(site.scratch("clock.new"), site.scratch("clock")).unwrap();
}

/// Starts the agent with its date `seconds` ahead. As on a real machine, the monotonic clock is unaffected.
fn start(site: &Site, seconds: i64) -> Process {
    start_under_faketime(Invocation::of("env"), site, seconds)
}

/// Whether the kernel reports the system clock as synchronised.
#[derive(Clone, Copy)]
enum Kernel {
    Synchronised,
    Unsynchronised,
}

/// Starts the agent as if the machine had been rebooted. The flag file of systemd-timesyncd always exists, so the agent
/// can learn the truth only from `kernel`.
fn start_after_reboot(site: &Site, seconds: i64, kernel: Kernel) -> Process {
    fs::write(site.scratch("boot"), hex::encode(rand::random::<[u8; 16]>())).unwrap();
    let script = "mount --bind \"$0\" /proc/sys/kernel/random/boot_id; mount -t tmpfs none /run
        mkdir -p /run/systemd/timesync; touch /run/systemd/timesync/synchronized; exec \"$@\"";
    // strace fakes the result of `clock_adjtime`: the start of a `struct timex`, up to `maxerror` in microseconds.
    let error: i64 = match kernel {
        Kernel::Synchronised => 20_000,
        Kernel::Unsynchronised => 16_000_000,
    };
    let timex = hex::encode([0, 0, 0, error].map(i64::to_ne_bytes).concat());
    let machine = (Invocation::of("unshare").args(["--map-root-user", "--mount", "sh", "-ec", script]))
        .arg(site.scratch("boot"))
        .args(["strace", "--daemonize", "--follow-forks", "--seccomp-bpf", "-qq", "--output=/dev/null"])
        .args([
            "--trace=clock_adjtime",
            &format!("--inject=clock_adjtime:retval=0:poke_exit=@arg2={timex}"),
            "env",
        ]);
    start_under_faketime(machine, site, seconds)
}

/// Starts the agent under libfaketime. `env` is a command whose last word is the program `env`.
fn start_under_faketime(env: Invocation, site: &Site, seconds: i64) -> Process {
    // The `faketime` command would stay as the agent's parent process, so only its library is used.
    let library = Invocation::of("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).ok();
    set_clock(site, seconds);
    let agent =
        (env.arg(format!("LD_PRELOAD={}", library.trim())).args([env!("CARGO_BIN_EXE_waypost"), "agent"]))
            .env("WAYPOST_DIR", &site.dir)
            .env("FAKETIME_TIMESTAMP_FILE", site.scratch("clock"))
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .spawn();
    agent.wait_for_stderr("is ready");
    assert_clock_offset(site, &agent, seconds);
    agent
}

/// Checks, by a timestamp in the agent's log, that the agent's clock really is `seconds` ahead.
#[track_caller]
fn assert_clock_offset(site: &Site, agent: &Process, seconds: i64) {
    let reloads = || agent.stderr().matches("reloaded").count();
    let before = reloads();
    site.ok("reload");
    wait_until("the reload is logged", || reloads() > before);
    let log = agent.stderr();
    let timestamp = log.lines().rfind(|line| line.contains("reloaded")).unwrap().split(' ').next().unwrap();
    let [logged, actual] = [humantime::parse_rfc3339(timestamp).unwrap(), SystemTime::now()]
        .map(|date| date.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs() as i64);
    assert!((logged - actual - seconds).abs() < 60, "{timestamp}");
}

fn stop(agent: Process) -> String {
    agent.signal(Signal::TERM);
    let stopped = agent.wait();
    stopped.ok();
    stopped.stderr
}

fn line(transport: &str) -> [Site; 3] {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let keys = format!("transport = '{transport}'");
    let relay = mesh.join_with("relay", hq.address(), &keys);
    let shop = mesh.join_with("shop", relay.address(), &keys);
    [hq, relay, shop]
}

#[test]
fn sites_with_clocks_decades_apart_link_and_expire_nothing_early() {
    for (transport, clocks) in
        [("quic", [back_to_1970(), 0, 10 * YEAR]), ("tcp", [10 * YEAR, back_to_1970(), 0])]
    {
        let sites = line(transport);
        let agents = [0, 1, 2].map(|index| start(&sites[index], clocks[index]));
        let [hq, _, shop] = &sites;
        for (from, to) in [(hq, shop), (shop, hq)] {
            from.send_numbered(&format!("orders@{} --ttl 10m", to.name), 0..100);
            to.recv_numbered("orders", 0..100);

            // A time to live still runs out, and does not run out early.
            let sent = Instant::now();
            from.ok(&format!("send brief@{} x --ttl 1s", to.name));
            wait_until("the message has expired", || from.count("dead") + to.count("dead") > 0);
            assert!(sent.elapsed() >= Duration::from_secs(1));
            assert!(from.ok("dead purge --all") != to.ok("dead purge --all"));
        }
        assert!(agents.iter().all(|agent| !agent.stderr().contains("link down")));
    }
}

#[test]
fn clock_jumps_under_load_end_no_link_lease_or_ttl() {
    for transport in ["quic", "tcp"] {
        let sites = line(transport);
        let agents = sites.each_ref().map(|site| start(site, 0));
        let [hq, _, shop] = &sites;
        shop.wait_for_path(&["relay", "hq"]);
        shop.ok("send held@hq leased");
        let lease = hq.recv_lease("held --lease 10m");
        for options in ["waits@hq x --ttl 10m", "later@hq x --delay 10m", "mail@away x --ttl 10m"] {
            shop.ok(&format!("send {options}"));
        }

        let consumer = hq.command("recv orders --count 12000").spawn();
        let mut sender = shop.command("send orders@hq --lines --ttl 10m").piped().spawn();
        let mut input = sender.input();
        for (step, seconds) in
            [10 * YEAR, back_to_1970(), 3600, -3600].into_iter().flat_map(|it| [it; 3]).enumerate()
        {
            input.write_all(numbered(1000 * step..1000 * (step + 1)).as_bytes()).unwrap();
            set_clock(&sites[step % 3], seconds);
            assert_clock_offset(&sites[step % 3], &agents[step % 3], seconds);
        }
        drop(input);

        let (sent, received) = (sender.wait(), consumer.wait());
        assert_numbered(&received.ok(), 0..12_000);
        assert_eq!([sent.stderr, received.stderr], ["", ""]);
        assert_eq!([hq.ready("waits"), hq.delayed("later"), hq.leased("held")], [1, 1, 1]);
        hq.ok(&format!("ack {lease}"));
        assert!(sites.iter().all(|site| site.count("dead") == 0));
        assert!(agents.iter().all(|agent| !agent.stderr().contains("link down")));
    }
}

#[test]
fn restart_or_reboot_a_year_ahead_keeps_messages_and_dedup_ids() {
    let [hq, relay, _] = line("quic");
    hq.configure("[queue.log]\nretention = '7d'");
    let both = |start: &dyn Fn(&Site) -> Process| {
        let agents = [&hq, &relay].map(start);
        relay.ok("send news@hq x --ack delivered");
        agents
    };
    let send_once = || hq.ok("send paid x --dedup-id invoice-7");
    let mut agents = both(&|site| start(site, 0));
    let id = send_once();
    hq.ok("send waits x --ttl 30d");
    hq.ok("send log entry");

    // The third start finds a stored date that was synchronised, and must not trust its own unsynchronised date.
    let starts: [&dyn Fn(&Site) -> Process; 3] =
        [&|site| start(site, YEAR), &|site| start_after_reboot(site, 0, Kernel::Synchronised), &|site| {
            start_after_reboot(site, YEAR, Kernel::Unsynchronised)
        }];
    for (round, start) in starts.into_iter().enumerate() {
        agents.into_iter().for_each(|agent| drop(stop(agent)));
        agents = both(start);
        assert_eq!([hq.ready("waits"), hq.count("dead")], [1, 0]);
        assert_eq!(hq.ok(&format!("recv log --group g{round} --offset start --timeout 5s")), "entry");
        assert_eq!((send_once(), hq.ready("paid")), (id.clone(), 1));
    }
}

#[test]
fn downtime_across_reboot_counts_if_both_dates_are_synchronised() {
    let site = Mesh::new().found("hq");
    let agent = start_after_reboot(&site, 0, Kernel::Synchronised);
    site.ok("send brief x --ttl 1h");
    site.ok("send lasting x --ttl 3h");
    stop(agent);
    let _agent = start_after_reboot(&site, 2 * 3600, Kernel::Synchronised);
    assert_eq!([site.ready("brief"), site.ready("lasting"), site.count("dead")], [0, 1, 1]);
}

#[test]
fn restart_with_wrong_date_expires_nothing_even_if_neighbour_agrees() {
    let [hq, shop, _] = line("quic");
    let both = |clocks: [i64; 2]| {
        let agents = [start(&hq, clocks[0]), start(&shop, clocks[1])];
        hq.wait_for_path(&["relay"]);
        agents
    };
    let agents = both([0, 0]);
    hq.ok("send waits x --ttl 10m");
    hq.ok("send later x --delay 10m");
    agents.into_iter().for_each(|agent| drop(stop(agent)));
    for clocks in [[10 * YEAR; 2], [back_to_1970(); 2], [YEAR, 0], [back_to_1970(), 0], [0, 0]] {
        let agents = both(clocks);
        shop.ok("send news@hq x --ack delivered");
        assert_eq!([hq.ready("waits"), hq.delayed("later"), hq.count("dead")], [1, 1, 0], "{clocks:?}");
        agents.into_iter().for_each(|agent| drop(stop(agent)));
    }
}
