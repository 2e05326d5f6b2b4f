//! Two machines, as network namespaces, with the kernel's own interfaces, filters and names.
//!
//! Run it with `cargo test --test namespaces`. It needs iproute2, faketime, the kernel's `tbf` queue, and the right to
//! make a user namespace, and fails without them.

#[expect(dead_code, unused_imports, reason = "the tests of the mesh use the rest")]
#[path = "mesh/harness/mod.rs"]
mod harness;

use std::fs;

use harness::{Invocation, Mesh, Process, Site, noise, wait_until};

/// A namespace, which lasts as long as the process that holds it.
struct Machine(Process);

impl Machine {
    /// Two with no interface but their own loopback.
    fn pair() -> [Self; 2] {
        let first = Self::hold(Invocation::of("unshare").arg("--map-root-user"));
        let second = Self::hold(first.command("unshare"));
        [first, second]
    }

    fn hold(unshare: Invocation) -> Self {
        let mut holder = unshare.args(["--net", "--mount", "sh", "-c", "echo; exec cat"]).piped().spawn();
        wait_until("the namespace is made", || !holder.stdout().is_empty() || !holder.is_running());
        assert!(holder.is_running(), "cannot make a network namespace");
        Self(holder)
    }

    fn command(&self, program: &str) -> Invocation {
        let enter = format!("--target {} --user --preserve-credentials --net --mount", self.0.id());
        Invocation::of("nsenter").args(enter.split(' ')).arg(program)
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.command("sh").arg("-ec").arg(script).ok()
    }

    /// Joins it to `other` by a new interface on each, with addresses that end in 1 here and 2 there.
    fn wire(&self, other: &Self, name: &str, prefix: &str, bits: u8) {
        self.sh(&format!("ip link add name {name} type veth peer name {name} netns {}", other.0.id()));
        let at_once = if prefix.contains(':') { "nodad" } else { "" };
        for (machine, host) in [(self, 1), (other, 2)] {
            machine.sh(&format!(
                "ip address add {prefix}{host}/{bits} dev {name} {at_once}; ip link set {name} up"
            ));
        }
    }

    /// Clients need not be in the namespace, since they find the agent by a file.
    fn agent(&self, site: &Site) -> Process {
        let agent =
            self.command(env!("CARGO_BIN_EXE_waypost")).arg("agent").arg("--dir").arg(&site.dir).spawn();
        wait_until("the agent answers", || site.command("status").run().status == Some(0));
        agent
    }
}

/// Hq listens on every interface, and the ship dials `address` with these further keys.
fn sites(address: &str, keys: &str) -> [Site; 2] {
    let [hq, ship] = ["hq", "ship"].map(|name| Mesh::new().blank(name));
    hq.ok("init --site hq");
    hq.command(&format!("invite ship --peer {address} --out")).arg(ship.invitation()).ok();
    ship.command("join").arg(ship.invitation()).ok();
    ship.configure(&format!("[[peer]]\naddress = '{address}'\n{keys}"));
    [hq, ship]
}

#[track_caller]
fn converse(hq: &Site, ship: &Site) {
    ship.send_numbered("logs@hq", 0..500);
    hq.ok("send orders@ship course");
    hq.recv_numbered("logs", 0..500);
    assert_eq!(ship.ok("recv orders"), "course");
}

#[test]
fn a_link_outlasts_a_new_address_and_a_firewall_that_comes_and_goes() {
    let ([shore, sea], [hq, ship]) = (Machine::pair(), sites("10.7.0.1:7400", ""));
    shore.wire(&sea, "sat0", "10.7.0.", 24);
    // A slow line with a short queue, which delays every burst and drops some of it.
    for machine in [&shore, &sea] {
        machine.sh("tc qdisc add dev sat0 root tbf rate 1mbit burst 3000 limit 6000");
    }
    let (_hq, agent) = (shore.agent(&hq), sea.agent(&ship));
    converse(&hq, &ship);

    let file = noise(1, 100_000);
    ship.send_file("files@hq", "survey", &file);
    hq.recv_file("files", &file);
    let queue = sea.sh("tc -s qdisc show dev sat0");
    assert!(queue.contains("(dropped ") && !queue.contains("(dropped 0,"), "the line lost nothing: {queue}");

    sea.sh("ip address del 10.7.0.2/24 dev sat0; ip address add 10.7.0.3/24 dev sat0");
    converse(&hq, &ship);

    shore.sh("ip rule add ipproto udp blackhole");
    converse(&hq, &ship);
    agent.wait_to_say("so the link uses TCP");

    shore.sh("ip rule del ipproto udp blackhole");
    agent.wait_to_say("so the link uses QUIC");
    converse(&hq, &ship);
}

#[test]
fn a_link_over_ipv6_waits_for_its_interface_and_follows_it_when_it_is_made_anew() {
    for transport in ["quic", "tcp"] {
        let keys = format!("bind = 'wlan0'\ntransport = '{transport}'");
        let ([shore, sea], [hq, ship]) = (Machine::pair(), sites("[fd07::1]:7400", &keys));
        let (_hq, agent) = (shore.agent(&hq), sea.agent(&ship));
        agent.wait_to_say("cannot dial from wlan0");
        for _ in 0..2 {
            shore.wire(&sea, "wlan0", "fd07::", 64);
            converse(&hq, &ship);
            sea.sh("ip link del wlan0");
        }
    }
}

#[test]
fn a_link_waits_for_its_name_to_resolve_and_for_its_local_address() {
    let ([shore, sea], [hq, ship]) = (Machine::pair(), sites("hq.test:7400", "bind = '10.7.0.9'"));
    shore.wire(&sea, "sat0", "10.7.0.", 24);
    let [hosts, switch] = ["hosts", "nsswitch.conf"].map(|name| ship.scratch(name));
    fs::write(&hosts, "").unwrap();
    fs::write(&switch, "hosts: files\n").unwrap();
    sea.sh(&format!("mount --bind {hosts:?} /etc/hosts; mount --bind {switch:?} /etc/nsswitch.conf"));
    let (_hq, agent) = (shore.agent(&hq), sea.agent(&ship));
    agent.wait_to_say("cannot reach hq.test:7400");

    fs::write(&hosts, "10.7.0.1 hq.test\n").unwrap();
    agent.wait_to_say("cannot dial from 10.7.0.9");
    sea.sh("ip address add 10.7.0.9/24 dev sat0");
    converse(&hq, &ship);
}

#[test]
fn doctor_finds_a_disk_that_is_nearly_full() {
    let ([machine, _], site) = (Machine::pair(), Mesh::new().blank("hq"));
    let (dir, binary) = (&site.dir, env!("CARGO_BIN_EXE_waypost"));
    machine
        .sh(&format!("mkdir {dir:?}; mount -t tmpfs -o size=100m,mode=700 none {dir:?}; ip link set lo up"));
    let run = |arguments: &str| machine.command(binary).args(arguments.split(' ')).env("WAYPOST_DIR", dir);
    run("init --site hq").ok();
    let _agent = run("agent").spawn();
    wait_until("doctor finds nothing", || run("doctor").run().status == Some(0));

    for (left, severity) in [(8 << 20, "warning"), (1 << 20, "critical")] {
        let free = format!("$(df --output=avail -B1 {dir:?} | tail -1)");
        machine.sh(&format!("head -c $(({free} - {left})) /dev/zero >> {dir:?}/ballast"));
        let found = run("doctor").fails(1, "found 1 problem").text();
        assert!(found.starts_with(&format!("{severity} [disk-full]: the disk is nearly full")), "{found}");
    }
    machine.sh(&format!("rm {dir:?}/ballast"));
    run("doctor").ok();
}

#[test]
fn doctor_finds_a_clock_that_is_far_off() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let ship = mesh.join("ship", &[&hq]);
    hq.start();
    // The command would run the agent as a child, which would outlive the test.
    let library = Invocation::of("faketime").args(["now", "printenv", "LD_PRELOAD"]).ok();
    for (offset, words) in [("+3h", "3h"), ("-40y", "a date before 2025")] {
        let agent = ship.command("agent").env("LD_PRELOAD", library.trim()).env("FAKETIME", offset);
        let _agent = agent.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").spawn();
        wait_until(&format!("doctor finds a clock that is {offset} off"), || {
            let found = ship.command("doctor").run().text();
            found.starts_with("warning [clock]") && found.contains(words)
        });
    }
}
