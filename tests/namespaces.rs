//! Tests links between two network namespaces, with the kernel's own interfaces, firewall and name resolution. It also
//! has the `doctor` tests that need a small file system or a false clock.
//!
//! Run them with `cargo test --test namespaces`. They need iproute2, faketime, the kernel's `tbf` queue, and permission
//! to create a user namespace, and fail without them.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "mesh/harness/mod.rs"]
mod harness;

use std::fs;

use harness::{Invocation, Mesh, Process, Site, random_bytes, wait_until};

/// A network and mount namespace, which a child process keeps alive.
struct Machine(Process);

impl Machine {
    /// Creates two machines, each with only a loopback interface.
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

    /// Connects this machine to `other` with a veth pair. The address ends in 1 on this machine and in 2 on the other.
    fn wire(&self, other: &Self, name: &str, prefix: &str, bits: u8) {
        self.sh(&format!("ip link add name {name} type veth peer name {name} netns {}", other.0.id()));
        let at_once = if prefix.contains(':') { "nodad" } else { "" };
        for (machine, host) in [(self, 1), (other, 2)] {
            machine.sh(&format!(
                "ip address add {prefix}{host}/{bits} dev {name} {at_once}; ip link set {name} up"
            ));
        }
    }

    /// Starts the site's agent on this machine. Clients can stay outside the namespace, because they use a Unix socket.
    fn agent(&self, site: &Site) -> Process {
        let agent =
            self.command(env!("CARGO_BIN_EXE_waypost")).arg("agent").arg("--dir").arg(&site.dir).spawn();
        wait_until("the agent answers", || site.command("status").run().status == Some(0));
        agent
    }
}

/// Sets up hq, which listens on every interface, and a ship that dials `address` with the TOML `keys`.
fn sites(address: &str, keys: &str) -> [Site; 2] {
    let [hq, ship] = ["hq", "ship"].map(|name| Mesh::new().blank(name));
    hq.ok("init --site hq");
    hq.command(&format!("invite ship --peer {address} --out")).arg(ship.invitation()).ok();
    ship.command("join").arg(ship.invitation()).ok();
    ship.configure(&format!("[[peer]]\naddress = '{address}'\n{keys}"));
    [hq, ship]
}

#[track_caller]
fn exchange_messages(hq: &Site, ship: &Site) {
    ship.send_numbered("logs@hq", 0..500);
    hq.ok("send orders@ship course");
    hq.recv_numbered("logs", 0..500);
    assert_eq!(ship.ok("recv orders"), "course");
}

#[test]
fn link_survives_an_address_change_and_a_temporary_udp_block() {
    let ([shore, sea], [hq, ship]) = (Machine::pair(), sites("10.7.0.1:7400", ""));
    shore.wire(&sea, "sat0", "10.7.0.", 24);
    // The link is slow and has a short queue, so it delays every burst and drops part of it.
    for machine in [&shore, &sea] {
        machine.sh("tc qdisc add dev sat0 root tbf rate 1mbit burst 3000 limit 6000");
    }
    let (_hq, agent) = (shore.agent(&hq), sea.agent(&ship));
    exchange_messages(&hq, &ship);

    let file = random_bytes(1, 100_000);
    ship.send_file("files@hq", "survey", &file);
    hq.recv_file("files", &file);
    let queue = sea.sh("tc -s qdisc show dev sat0");
    assert!(queue.contains("(dropped ") && !queue.contains("(dropped 0,"), "the line lost nothing: {queue}");

    sea.sh("ip address del 10.7.0.2/24 dev sat0; ip address add 10.7.0.3/24 dev sat0");
    exchange_messages(&hq, &ship);

    shore.sh("ip rule add ipproto udp blackhole");
    exchange_messages(&hq, &ship);
    agent.wait_for_stderr("so the link uses TCP");

    shore.sh("ip rule del ipproto udp blackhole");
    agent.wait_for_stderr("so the link uses QUIC");
    exchange_messages(&hq, &ship);
}

#[test]
fn ipv6_link_waits_for_its_interface_and_follows_it_when_recreated() {
    for transport in ["quic", "tcp"] {
        let keys = format!("bind = 'wlan0'\ntransport = '{transport}'");
        let ([shore, sea], [hq, ship]) = (Machine::pair(), sites("[fd07::1]:7400", &keys));
        let (_hq, agent) = (shore.agent(&hq), sea.agent(&ship));
        agent.wait_for_stderr("cannot dial from wlan0");
        for _ in 0..2 {
            shore.wire(&sea, "wlan0", "fd07::", 64);
            exchange_messages(&hq, &ship);
            sea.sh("ip link del wlan0");
        }
    }
}

#[test]
fn link_waits_for_name_resolution_and_its_local_address() {
    let ([shore, sea], [hq, ship]) = (Machine::pair(), sites("hq.test:7400", "bind = '10.7.0.9'"));
    shore.wire(&sea, "sat0", "10.7.0.", 24);
    let [hosts, switch] = ["hosts", "nsswitch.conf"].map(|name| ship.scratch(name));
    fs::write(&hosts, "").unwrap();
    fs::write(&switch, "hosts: files\n").unwrap();
    sea.sh(&format!("mount --bind {hosts:?} /etc/hosts; mount --bind {switch:?} /etc/nsswitch.conf"));
    let (_hq, agent) = (shore.agent(&hq), sea.agent(&ship));
    agent.wait_for_stderr("cannot reach hq.test:7400");

    fs::write(&hosts, "10.7.0.1 hq.test\n").unwrap();
    agent.wait_for_stderr("cannot dial from 10.7.0.9");
    sea.sh("ip address add 10.7.0.9/24 dev sat0");
    exchange_messages(&hq, &ship);
}

#[test]
fn doctor_reports_a_nearly_full_disk() {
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
fn doctor_reports_a_wrong_clock() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let ship = mesh.join("ship", &[&hq]);
    hq.start();
    // Only the library is used. The `faketime` command would run the agent as a child, which would outlive the test.
    let library = Invocation::of("faketime").args(["now", "printenv", "LD_PRELOAD"]).ok();
    for (offset, fragment) in [("+3h", "3h"), ("-40y", "a date before 2025")] {
        let agent = ship.command("agent").env("LD_PRELOAD", library.trim()).env("FAKETIME", offset);
        let _agent = agent.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").spawn();
        wait_until(&format!("doctor finds a clock that is {offset} off"), || {
            let found = ship.command("doctor").run().text();
            found.starts_with("warning [clock]") && found.contains(fragment)
        });
    }
}
