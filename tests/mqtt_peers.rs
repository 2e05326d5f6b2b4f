//! Tests the MQTT doors with Mosquitto's clients and broker and with Paho's Python client, and runs their manual pages.
//!
//! Run them with `cargo test --test mqtt_peers`. They need those programs, and openssl.

#[path = "mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;

use std::fs;
use std::net::TcpStream;
use std::path::Path;

use harness::{
    Cut, Invocation, Mesh, Port, Process, Site, Tap, assert_numbered, blocks, build_folder, numbered,
    wait_until,
};
use rustix::process::Signal;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The largest message that the tests' Mosquitto takes.
const MOSQUITTO_MESSAGE_BYTES: usize = 10_000;

fn mosquitto(program: &str, port: &Port, arguments: &str) -> Invocation {
    let address = format!("-h 127.0.0.1 -p {}", port.address().port());
    Invocation::of(format!("mosquitto_{program}")).args(address.split(' ')).args(arguments.split_whitespace())
}

fn serve_mqtt(site: &Site, keys: &str) -> Port {
    let port = Port::reserve();
    site.configure(&format!("[mqtt]\nlisten = '{}'\n{keys}", port.address()));
    site.ok("reload");
    port
}

/// Starts a Mosquitto that saves its sessions when it stops.
fn start_mosquitto(site: &Site, port: &Port) -> Process {
    let (config, user) = (site.scratch("mosquitto.conf"), Invocation::of("id").arg("-un").ok());
    let text = format!(
        "listener {} 127.0.0.1\nallow_anonymous true\nuser {}\nmax_queued_messages 0\npersistence true\n\
         persistence_location {}/\nmessage_size_limit {MOSQUITTO_MESSAGE_BYTES}\n",
        port.address().port(),
        user.trim(),
        config.parent().unwrap().display()
    );
    fs::write(&config, text).unwrap();
    let broker = Invocation::of("mosquitto").arg("-c").arg(config).spawn();
    wait_until("Mosquitto listens", || TcpStream::connect(port.address()).is_ok());
    broker
}

#[test]
fn mosquitto_clients_lose_nothing_across_three_sites_an_outage_and_a_kill() {
    let [mut hq, mut relay, mut plant] = Mesh::line(["hq", "relay", "plant"]);
    let [at_hq, at_plant] = [&hq, &plant].map(|site| serve_mqtt(site, "anonymous = true"));
    let versions = ["mqttv31", "mqttv311", "mqttv5"];
    let session = |version| format!("-V {version} -c -i {version} -q 2 -t Plant1/{version}");
    versions.into_iter().for_each(|it| drop(mosquitto("sub", &at_hq, &session(it)).arg("-E").ok()));
    plant.wait_for_advertised(3, "subscriptions");
    hq.kill();
    for (qos, version) in versions.into_iter().rev().enumerate() {
        let arguments = format!("-V {version} -q {qos} -t Plant1/{version} -l");
        mosquitto("pub", &at_plant, &arguments).stdin(numbered(0..2000)).ok();
    }
    [&mut plant, &mut relay].into_iter().for_each(Site::crash);
    hq.start();
    for version in versions {
        assert_numbered(&mosquitto("sub", &at_hq, &session(version)).args(["-C", "2000"]).ok(), 0..2000);
    }
}

#[test]
fn clients_connect_with_tokens_over_tls_and_websocket() {
    let (site, secure) = (Mesh::single(), Port::reserve());
    let (certificate, token) = (site.create_certificate("mqtt"), site.ok("token create panel"));
    let keys =
        format!("tls_listen = '{}'\ncertificate_file = 'mqtt.pem'\nkey_file = 'mqtt.key'", secure.address());
    let plain = serve_mqtt(&site, &keys);
    let login = format!("-u panel -P {token} -t mode -q 1");
    mosquitto("pub", &secure, &format!("{login} -r -m eco --cafile {certificate}")).ok();
    assert_eq!(mosquitto("sub", &plain, &format!("{login} -C 1")).ok(), "eco\n");
    assert_ne!(mosquitto("pub", &secure, &format!("{login} -m plain")).run().status, Some(0));

    let script = Path::new(REPOSITORY).join("tests/paho_client.py");
    let ports = [&plain, &secure].map(|port| port.address().port().to_string());
    let printed = Invocation::of("python3").arg(script).args(ports).args([certificate, token]).ok();
    assert_eq!(printed, "8 ways of connecting work\n");
}

#[test]
fn bridge_loses_nothing_and_makes_no_loop_through_outages_and_kills() {
    let ([hq, mut plant], port) = (Mesh::line(["hq", "plant"]), Port::reserve());
    let broker = start_mosquitto(&plant, &port);
    hq.ok("subscription add Both/# --queue seen");
    plant.wait_for_advertised(1, "subscriptions");
    mosquitto("pub", &port, "-t Both/ready -r -q 1 -m ready").ok();
    plant.configure(&format!(
        "[[mqtt_bridge]]\nbroker = 'mqtt://{}'\nimport = ['Both/#']\nexport = ['Both/#']",
        port.address()
    ));
    plant.ok("reload");
    assert_eq!([hq.ok("recv seen"), hq.ok("retained Both/#")], ["ready", "ready"]);
    let panel = "-c -i panel -q 2 -t Both/down";
    mosquitto("sub", &port, panel).arg("-E").ok();

    // The broker keeps what the stopped site has not acknowledged.
    plant.kill();
    mosquitto("pub", &port, "-t Both/up -q 2 -l").stdin(numbered(0..3000)).ok();
    plant.start();
    wait_until("the import has begun", || hq.ready("seen") > 0);
    plant.crash();
    hq.recv_numbered("seen", 0..3000);

    // Mosquitto 2.0.11 ignores the bridge's Receive Maximum, and after a restart repeats imports that it has already released.
    // Packets keep their order, so after two round trips it has the PUBCOMP of every numbered one.
    for topic in ["Both/first", "Both/second"] {
        mosquitto("pub", &port, "-t Both/up -q 2 -m in").ok();
        assert_eq!(hq.ok("recv seen"), "in");
        hq.ok(&format!("publish {topic} out --retain"));
        assert_eq!(
            [hq.ok("recv seen"), mosquitto("sub", &port, "-C 1 -t").arg(topic).ok()],
            ["out", "out\n"]
        );
    }

    // The site keeps what the stopped broker has not acknowledged.
    broker.signal(Signal::TERM);
    broker.wait();
    plant.wait_for_problem("door-outage", "MQTT bridge");
    hq.command("publish Both/down --lines").stdin(numbered(0..3000)).ok();
    hq.recv_numbered("seen", 0..3000);
    let _broker = start_mosquitto(&plant, &port);
    assert_numbered(&mosquitto("sub", &port, panel).args(["-C", "3000"]).ok(), 0..3000);
    mosquitto("pub", &port, "-t Both/up -q 2 -m last").ok();
    assert_eq!((&*hq.ok("recv seen"), plant.count("dead")), ("last", 0));
}

#[test]
fn bridge_goes_on_after_an_export_that_is_too_large_and_after_exports_that_expire_unanswered() {
    let (mut site, port) = (Mesh::single(), Port::reserve());
    let _broker = start_mosquitto(&site, &port);
    let tap = Tap::to(port.address());
    site.configure(&format!("[[mqtt_bridge]]\nbroker = 'mqtt://{}'\nexport = ['e/#']", tap.address()));
    site.ok("reload");
    wait_until("the bridge has subscribed its queue", || site.ok("subscription list").contains("e.#"));
    site.command("publish e.large").stdin("x".repeat(2 * MOSQUITTO_MESSAGE_BYTES)).ok();
    site.wait_for_count("dead", 1);

    let export = |site: &Site, topic: &str| {
        site.ok(&format!("publish {topic} out --retain"));
        assert_eq!(mosquitto("sub", &port, "-C 1 -t").arg(topic).ok(), "out\n");
    };
    export(&site, "e/first");

    // Mosquitto lets a client have 20 unfinished flows.
    tap.cut(Cut::ToDialler);
    let before = tap.carried_over_tcp();
    site.command("publish e.brief --lines --ttl 5s").stdin(format!("{}\n", "x".repeat(5000)).repeat(20)).ok();
    wait_until("the broker has them", || tap.carried_over_tcp() > before + 19 * 5000);
    tap.cut(Cut::Everything);
    site.crash();
    site.ok("send later expires --ttl 5s");
    wait_until("the exports have expired", || site.ready("later") == 0);
    tap.cut(Cut::Nothing);
    site.crash();
    export(&site, "e/second");
    assert_eq!(site.count("dead"), 22);
}

#[test]
fn bridge_exports_only_the_newest_retained_value() {
    let ([hq, plant], port) = (Mesh::line(["hq", "plant"]), Port::reserve());
    let _broker = start_mosquitto(&hq, &port);
    hq.ok("subscription add e.# --queue native");
    plant.ok("publish e.x older --retain");
    hq.wait_for_ready("native", 1);
    hq.ok("publish e.x newer --retain");
    let session = "-c -i panel -q 1 -t e/#";
    mosquitto("sub", &port, session).arg("-E").ok();
    hq.configure(&format!("[[mqtt_bridge]]\nbroker = 'mqtt://{}'\nexport = ['e/#']", port.address()));
    hq.ok("reload");
    plant.wait_for_advertised(2, "subscriptions");
    plant.ok("publish e.y last");
    assert_eq!(mosquitto("sub", &port, session).args(["-R", "-C", "2"]).ok(), "newer\nlast\n");
}

#[test]
fn bridge_to_its_own_mesh_passes_each_message_once_each_way() {
    let site = Mesh::single();
    let token = site.ok("token create bridge");
    site.create_certificate("mqtt");
    fs::write(site.dir.join("password"), format!("{token}\r\n")).unwrap();
    let port = serve_mqtt(&site, "certificate_file = 'mqtt.pem'\nkey_file = 'mqtt.key'");
    site.ok("subscription add t --queue seen");
    site.configure(&format!(
        "[[mqtt_bridge]]\nbroker = 'mqtts://{}'\nca_file = 'mqtt.pem'\nusername = 'bridge'\npassword_file = 'password'\n\
         import = ['t']\nexport = ['t']",
        port.address()
    ));
    site.ok("reload");
    site.wait_for_advertised(3, "subscriptions");
    for body in ["a", "b", "c"] {
        site.ok(&format!("publish t {body}"));
        assert_eq!(site.ok("recv seen --count 3 --delimiter ,"), format!("{body},").repeat(3));
    }
}

#[test]
fn manual_pages_examples_run() {
    for page in ["docs/reference/mqtt.md", "docs/guides/from-mosquitto.md"] {
        let (text, site, port) =
            (fs::read_to_string(Path::new(REPOSITORY).join(page)).unwrap(), Mesh::single(), Port::reserve());
        let text = text.replace("1883", &port.address().port().to_string());
        site.configure(blocks(&text, "toml")[0]);
        site.ok("reload");
        let (script, built) = (blocks(&text, "sh").concat(), build_folder());
        let shell = Invocation::of("sh").arg("-ec").arg(format!("PATH=$BUILT:$PATH\n{script}"));
        let output = shell
            .env("BUILT", built)
            .env("WAYPOST_DIR", &site.dir)
            .current_dir(site.dir.parent().unwrap())
            .ok();
        let promised =
            Vec::from_iter(script.lines().filter_map(|line| Some(line.split_once("# prints ")?.1)));
        assert!(
            !promised.is_empty() && promised.iter().all(|it| output.lines().any(|line| line == *it)),
            "{output}"
        );
    }
}
