//! Links that are slow, long, lossy, filtered or cut. `bench/links.rs` measures how fast they are.

use std::io::Read;
use std::net::{IpAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use crate::harness::{Cut, Mesh, PATIENCE, Shape, Site, Tap, noisy_lines, tapped, wait_until, wait_within};

/// Sends a message each way.
#[track_caller]
fn converse(hq: &Site, ship: &Site) {
    ship.ok("send logs@hq position");
    hq.ok("send orders@ship course");
    assert_eq!(hq.ok("recv logs"), "position");
    assert_eq!(ship.ok("recv orders"), "course");
}

fn links_made(site: &Site) -> usize {
    site.log().matches("link up").count()
}

#[test]
fn a_line_of_9600_bits_and_small_datagrams_connects_and_delivers() {
    let (hq, ship, tap) = tapped(Shape { largest: 1200, ..Shape::line(9.6, 100) }, "transport = 'quic'");
    converse(&hq, &ship);
    assert_eq!(tap.offered(), tap.carried(), "nothing too large was tried");
}

#[test]
fn a_long_lossy_line_delivers_bulk_intact() {
    let (hq, ship, _tap) = tapped(Shape { loss: 0.03, ..Shape::line(4000.0, 200) }, "");
    let bulk = noisy_lines(500);
    ship.command("send logs@hq --lines").stdin(&bulk).ok();
    assert!(hq.command("recv logs --count 500").run().stdout == bulk);
}

#[test]
fn an_urgent_message_does_not_wait_behind_a_deep_buffer() {
    let (hq, ship, _tap) = tapped(Shape::line(400.0, 100), "");
    // A minute's worth, all of which the buffer would take.
    ship.command("send logs@hq --lines --priority low").stdin(noisy_lines(3000)).ok();
    wait_until("the bulk flows", || hq.ready("logs") >= 100);
    ship.ok("send alarms@hq fire --priority very-high");
    let before = hq.ready("logs");
    assert_eq!(hq.ok("recv alarms"), "fire");
    assert!(hq.ready("logs") < before + 500);
    assert_eq!(links_made(&ship), 1);
}

#[test]
fn silent_loss_under_load_takes_the_link_down_at_both_ends_and_the_other_route_is_used() {
    let trial = |cut, keys: &'static str| {
        let mut mesh = Mesh::new();
        let mut hq = mesh.found("hq");
        let tap = Tap::shaped(&hq, Shape { buffer: Duration::from_millis(200), ..Shape::line(400.0, 20) });
        let mut relay = mesh.join("relay", &[]);
        let mut ship = mesh.join_with("ship", tap.address(), keys);
        ship.configure(&format!("[[peer]]\naddress = '{}'", relay.address()));
        [&mut hq, &mut relay, &mut ship].into_iter().for_each(Site::start);
        ship.wait_for_path(&["hq"]);

        let bulk = noisy_lines(1000);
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
fn a_link_falls_back_to_tcp_while_udp_is_blocked_and_returns() {
    let (hq, ship, tap) = tapped(Shape { cut: Cut::Udp, ..Shape::line(2000.0, 10) }, "");
    converse(&hq, &ship);
    assert!(ship.log().contains("so the link uses TCP"));

    tap.cut(Cut::Nothing);
    ship.agent().wait_to_say("so the link uses QUIC");
    let bulk = noisy_lines(500);
    ship.command("send logs@hq --lines").stdin(&bulk).ok();
    wait_until("the bulk flows", || hq.ready("logs") > 0);
    tap.cut(Cut::Udp);
    assert!(hq.command("recv logs --count 500").run().stdout == bulk);
    converse(&hq, &ship);
    assert_eq!(ship.log().matches("so the link uses TCP").count(), 2);
    assert!(!hq.log().contains("WARN"));
}

#[test]
fn over_tcp_alone_no_datagram_is_sent_and_a_stop_and_a_crash_are_survived() {
    let (mut hq, ship, tap) = tapped(Shape::CLEAR, "transport = 'TCP'");
    converse(&hq, &ship);
    hq.restart();
    ship.agent().wait_to_say("the other end has stopped");
    converse(&hq, &ship);
    hq.crash();
    hq.wait_for_path(&["ship"]);
    assert_eq!((tap.offered(), tap.carried()), (0, tap.carried_over_tcp()));
}

#[test]
fn a_site_of_another_mesh_is_told_so_over_tcp() {
    let (mut hq, mut stranger) = (Mesh::new().found("hq"), Mesh::new().found("stranger"));
    stranger.configure(&format!("[[peer]]\naddress = '{}'\ntransport = 'tcp'", hq.address()));
    hq.start();
    stranger.start();
    stranger.agent().wait_to_say("different meshes");
    assert!(!stranger.log().contains("\"hq\""));
}

#[test]
fn tcp_strangers_from_one_address_are_limited_and_keep_no_other_out() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join_with("ship", hq.address(), "transport = 'tcp'\nbind = '127.0.0.2'");
    hq.start();
    let mut mute: Vec<_> = (0..17).map(|_| TcpStream::connect(hq.address()).unwrap()).collect();
    mute[16].set_read_timeout(Some(PATIENCE / 2)).unwrap();
    assert_eq!(mute[16].read(&mut [0]).unwrap(), 0, "the seventeenth is closed");
    ship.start();
    converse(&hq, &ship);
}

#[test]
fn a_tcp_port_that_is_taken_is_only_a_warning() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let mut ship = mesh.join("ship", &[]);
    let _taken = TcpListener::bind(hq.address()).unwrap();
    hq.start();
    ship.start();
    converse(&hq, &ship);
    assert!(hq.log().contains("(TCP)"));
}

#[test]
fn a_long_keepalive_quiets_both_ends_and_keeps_the_link() {
    let trial = |keys| {
        let (hq, ship, tap) = tapped(Shape::CLEAR, keys);
        hq.wait_for_path(&["ship"]);
        // Longer than either end would wait with the default.
        let mut noise = (Instant::now(), tap.carried());
        wait_until("nothing crosses for ten seconds", || {
            if tap.carried() != noise.1 {
                noise = (Instant::now(), tap.carried());
            }
            noise.0.elapsed() > Duration::from_secs(10)
        });
        assert!(tap.carried() < 20_000, "linking took {} bytes", tap.carried());
        converse(&hq, &ship);
        assert_eq!((links_made(&hq), links_made(&ship)), (1, 1));
    };
    std::thread::scope(|trials| {
        trials.spawn(|| trial("keepalive = '1h'"));
        trials.spawn(|| trial("keepalive = '1h'\ntransport = 'tcp'"));
    });
}

#[test]
fn keepalive_paces_dialling() {
    let began = Instant::now();
    let (_hq, _ship, tap) = tapped(Shape { cut: Cut::Everything, ..Shape::CLEAR }, "keepalive = '4s'");
    wait_within(PATIENCE, "a second attempt is made", || tap.offered() > 2000);
    assert!(began.elapsed() >= Duration::from_secs(4));
}

#[test]
fn a_new_nat_mapping_keeps_the_connection() {
    let (hq, ship, tap) = tapped(Shape::line(1000.0, 40), "transport = 'quic'");
    converse(&hq, &ship);
    tap.change_source_port();
    converse(&hq, &ship);
    assert_eq!((links_made(&hq), tap.callers().len()), (1, 2));
}

#[test]
fn a_link_starts_from_the_address_that_bind_gives() {
    for transport in ["quic", "tcp"] {
        let (hq, ship, tap) = tapped(Shape::CLEAR, &format!("bind = '127.0.0.9'\ntransport = '{transport}'"));
        converse(&hq, &ship);
        assert!(tap.callers().iter().all(|caller| caller.ip() == IpAddr::from([127, 0, 0, 9])));
    }
}

#[test]
fn a_wrong_way_to_dial_is_explained() {
    for (key, words) in [
        ("bind = '10.0.0.1:7400'", "with no port"),
        ("bind = '10.0.0.300'", "neither an IP address nor an interface"),
        ("transport = 'udp'", "quic"),
        ("keepalive = '10ms'", "from 1s to 1h"),
    ] {
        let site = Mesh::new().found("hq");
        site.configure(&format!("[[peer]]\naddress = '{}'\n{key}", site.address()));
        site.command("check").fails(1, words);
    }
}
