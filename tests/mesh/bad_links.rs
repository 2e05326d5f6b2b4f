//! Tests links that are slow, long, lossy, filtered or cut. `bench/links.rs` measures their speed.

use std::io::Read;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use crate::harness::{
    Cut, Mesh, Shape, Site, Tap, WAIT_LIMIT, random_lines, tapped, wait_until, wait_until_steady, wait_within,
};

/// Sends a message each way.
#[track_caller]
fn exchange_messages(hq: &Site, ship: &Site) {
    ship.ok("send logs@hq position");
    hq.ok("send orders@ship course");
    assert_eq!(hq.ok("recv logs"), "position");
    assert_eq!(ship.ok("recv orders"), "course");
}

fn links_made(site: &Site) -> usize {
    site.log().matches("link up").count()
}

#[test]
fn link_of_9600_bit_per_s_with_small_datagrams_delivers() {
    let (hq, ship, tap) = tapped(Shape { largest: 1200, ..Shape::line(9.6, 100) }, "transport = 'quic'");
    exchange_messages(&hq, &ship);
    assert_eq!(tap.offered(), tap.carried(), "a datagram was too large for the link");
}

#[test]
fn long_lossy_link_delivers_bulk_intact() {
    let (hq, ship, _tap) = tapped(Shape { loss: 0.03, ..Shape::line(4000.0, 200) }, "");
    let bulk = random_lines(500);
    ship.command("send logs@hq --lines").stdin(&bulk).ok();
    assert!(hq.command("recv logs --count 500").run().stdout == bulk);
}

#[test]
fn urgent_message_does_not_wait_behind_a_deep_buffer() {
    let (hq, ship, _tap) = tapped(Shape::line(400.0, 100), "");
    // The bulk takes a minute to send, and all of it would fit in the link's buffer.
    ship.command("send logs@hq --lines --priority low").stdin(random_lines(3000)).ok();
    wait_until("the bulk flows", || hq.ready("logs") >= 100);
    ship.ok("send alarms@hq fire --priority very-high");
    let before = hq.ready("logs");
    assert_eq!(hq.ok("recv alarms"), "fire");
    assert!(hq.ready("logs") < before + 500);
    assert_eq!(links_made(&ship), 1);
}

#[test]
fn silent_link_failure_under_load_reroutes_both_ends() {
    let trial = |cut, keys: &'static str| {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let tap = Tap::shaped(&hq, Shape { buffer: Duration::from_millis(200), ..Shape::line(400.0, 20) });
        let mut relay = mesh.join("relay", &[]);
        let mut ship = mesh.join_with("ship", tap.address(), keys);
        ship.configure(&format!("[[peer]]\naddress = '{}'", relay.address()));
        [&mut hq, &mut relay, &mut ship].into_iter().for_each(Site::start);
        ship.wait_for_path(&["hq"]);

        let bulk = random_lines(1000);
        ship.command("send logs@hq --lines").stdin(&bulk).ok();
        wait_until("the bulk flows", || hq.ready("logs") > 0);
        tap.cut(cut);
        ship.wait_for_path(&["relay", "hq"]);
        hq.wait_for_path(&["relay", "ship"]);
        assert!(hq.command("recv logs --count 1000").run().stdout == bulk, "{cut:?}, {keys}");
    };
    std::thread::scope(|trials| {
        trials.spawn(|| trial(Cut::FromDialler, ""));
        trials.spawn(|| trial(Cut::ToDialler, ""));
        trials.spawn(|| trial(Cut::Everything, "transport = 'tcp'"));
    });
}

#[test]
fn link_falls_back_to_tcp_while_udp_is_blocked() {
    let (hq, ship, tap) = tapped(Shape { cut: Cut::Udp, ..Shape::line(2000.0, 10) }, "");
    exchange_messages(&hq, &ship);
    assert!(ship.log().contains("so the link uses TCP"));

    tap.cut(Cut::Nothing);
    ship.agent().wait_for_stderr("so the link uses QUIC");
    let bulk = random_lines(500);
    ship.command("send logs@hq --lines").stdin(&bulk).ok();
    wait_until("the bulk flows", || hq.ready("logs") > 0);
    tap.cut(Cut::Udp);
    assert!(hq.command("recv logs --count 500").run().stdout == bulk);
    exchange_messages(&hq, &ship);
    assert_eq!(ship.log().matches("so the link uses TCP").count(), 2);
    assert!(!hq.log().contains("WARN"));
}

#[test]
fn tcp_link_sends_no_udp_and_survives_restart_and_crash() {
    let (mut hq, ship, tap) = tapped(Shape::CLEAR, "transport = 'TCP'");
    exchange_messages(&hq, &ship);
    hq.restart();
    ship.agent().wait_for_stderr("the other end has stopped");
    exchange_messages(&hq, &ship);
    hq.crash();
    hq.wait_for_path(&["ship"]);
    assert_eq!((tap.offered(), tap.carried()), (0, tap.carried_over_tcp()));
}

#[test]
fn site_of_another_mesh_is_rejected_over_tcp() {
    let (mut hq, mut stranger) = (Mesh::new().found("hq"), Mesh::new().found("stranger"));
    stranger.configure(&format!("[[peer]]\naddress = '{}'\ntransport = 'tcp'", hq.address()));
    hq.start();
    stranger.start();
    stranger.agent().wait_for_stderr("different meshes");
    assert!(!stranger.log().contains("\"hq\""));
}

#[test]
fn pending_tcp_connections_are_limited_per_address() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join_with("ship", hq.address(), "transport = 'tcp'\nbind = '127.0.0.2'");
    hq.start();
    let mut silent: Vec<_> = (0..17).map(|_| TcpStream::connect(hq.address()).unwrap()).collect();
    silent[16].set_read_timeout(Some(WAIT_LIMIT / 2)).unwrap();
    assert_eq!(silent[16].read(&mut [0]).unwrap(), 0, "the seventeenth connection was not closed");
    ship.start();
    exchange_messages(&hq, &ship);
}

#[test]
fn tcp_port_in_use_is_only_a_warning() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join("ship", &[]);
    let _taken = TcpListener::bind(hq.address()).unwrap();
    hq.start();
    ship.start();
    exchange_messages(&hq, &ship);
    assert!(hq.log().contains("(TCP)"));
}

#[test]
fn long_keepalive_silences_both_ends_and_keeps_the_link() {
    let trial = |keys| {
        let (hq, ship, tap) = tapped(Shape::CLEAR, keys);
        hq.wait_for_path(&["ship"]);
        // Ten seconds is longer than either end would wait with the default `keepalive`.
        wait_until_steady("nothing crosses for ten seconds", Duration::from_secs(10), 0, || tap.carried());
        assert!(tap.carried() < 20_000, "linking took {} bytes", tap.carried());
        exchange_messages(&hq, &ship);
        assert_eq!((links_made(&hq), links_made(&ship)), (1, 1));
    };
    std::thread::scope(|trials| {
        trials.spawn(|| trial("keepalive = '1h'"));
        trials.spawn(|| trial("keepalive = '1h'\ntransport = 'tcp'"));
    });
}

#[test]
fn keepalive_sets_the_redial_interval() {
    let began = Instant::now();
    let (_hq, _ship, tap) = tapped(Shape { cut: Cut::Everything, ..Shape::CLEAR }, "keepalive = '4s'");
    wait_within(WAIT_LIMIT, "a second attempt is made", || tap.offered() > 2000);
    assert!(began.elapsed() >= Duration::from_secs(4));
}

#[test]
fn nat_rebinding_keeps_the_connection() {
    let (hq, ship, tap) = tapped(Shape::line(1000.0, 40), "transport = 'quic'");
    exchange_messages(&hq, &ship);
    tap.change_source_port();
    exchange_messages(&hq, &ship);
    assert_eq!((links_made(&hq), tap.source_addresses().len()), (1, 2));
}

#[test]
fn bind_sets_the_source_address() {
    for transport in ["quic", "tcp"] {
        let (hq, ship, tap) = tapped(Shape::CLEAR, &format!("bind = '127.0.0.9'\ntransport = '{transport}'"));
        exchange_messages(&hq, &ship);
        assert!(tap.source_addresses().iter().all(|caller| caller.ip() == IpAddr::from([127, 0, 0, 9])));
    }
}

#[test]
fn invalid_peer_settings_are_explained() {
    for (key, fragment) in [
        ("bind = '10.0.0.1:7400'", "with no port"),
        ("bind = '10.0.0.300'", "neither an IP address nor an interface"),
        ("transport = 'udp'", "quic"),
        ("keepalive = '10ms'", "from 1s to 1h"),
    ] {
        let site = Mesh::new().found("hq");
        site.configure(&format!("[[peer]]\naddress = '{}'\n{key}", site.address()));
        site.command("check").fails(1, fragment);
    }
}
