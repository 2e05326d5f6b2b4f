//! Tests the AMQP door with Qpid JMS and Qpid Proton, and runs its manual pages. The JMS tests also run against ActiveMQ
//! Artemis, which shows that they test JMS and not waypost's habits.
//!
//! Run them with `cargo test --test amqp_peers`. They need a JDK, Debian's `python3-qpid-proton`, openssl, and the libraries
//! and the broker that `.ci/run peers` puts in `target/jms` and `target/artemis`.

#[path = "mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;

use std::fs;
use std::net::TcpStream;
use std::path::Path;
use std::sync::LazyLock;

use harness::{Invocation, Mesh, Port, Process, Site, numbered, wait_until};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// The class path, once the Java sources are compiled.
static CLASSES: LazyLock<String> = LazyLock::new(|| {
    let (libraries, classes) =
        (format!("{REPOSITORY}/target/jms/*"), concat!(env!("CARGO_TARGET_TMPDIR"), "/jms"));
    let sources = ["tests/amqp/JmsTest.java", "tests/amqp/Programs.java", "doors/examples/JmsOrders.java"];
    let javac = Invocation::of("javac").args(["-encoding", "UTF-8", "-cp", &libraries, "-d", classes]);
    javac.args(sources).current_dir(REPOSITORY).ok();
    format!("{libraries}:{classes}")
});

fn java(class_path: &str) -> Invocation {
    Invocation::of("java").args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", class_path])
}

fn url(port: &Port) -> String {
    format!("amqp://{}", port.address())
}

fn program(url: &str, arguments: &[&str]) -> Invocation {
    java(&CLASSES).args(["Programs", url]).args(arguments)
}

fn proton(url: &str, scenario: &str) -> Invocation {
    Invocation::of("/usr/bin/python3")
        .arg(Path::new(REPOSITORY).join("tests/amqp/proton_client.py"))
        .args([url, scenario])
}

fn serve_amqp(site: &Site, keys: &str) -> Port {
    let port = Port::reserve();
    site.configure(&format!("[amqp]\nlisten = '{}'\n{keys}", port.address()));
    site.ok("reload");
    port
}

fn run_jms_tests(producers: &Port, consumers: &Port, options: &[&str]) {
    let urls = [format!("-Dproducers={}", url(producers)), format!("-Dconsumers={}", url(consumers))];
    let java = java(&CLASSES).args(urls).args(options);
    let printed = java.args(["org.junit.runner.JUnitCore", "JmsTest"]).run().text();
    let is_relevant = |line: &&str| !line.starts_with("\tat ") || line.contains("JmsTest");
    assert!(
        printed.contains("OK (19 tests)"),
        "{}",
        Vec::from_iter(printed.lines().filter(is_relevant)).join("\n")
    );
}

/// Starts an Artemis with its default settings, on loopback.
fn start_artemis(site: &Site) -> (Process, Port) {
    let (port, instance) = (Port::reserve(), site.scratch("artemis"));
    let flags = "--silent --user a --password a --allow-anonymous --host 127.0.0.1 --no-web --no-autotune --nio \
                 --no-amqp-acceptor --no-mqtt-acceptor --no-stomp-acceptor --no-hornetq-acceptor --java-memory 512M";
    let create =
        Invocation::of(format!("{REPOSITORY}/target/artemis/bin/artemis")).arg("create").arg(&instance);
    create.args(flags.split_whitespace()).args(["--default-port", &port.address().port().to_string()]).ok();
    // Artemis blocks its producers once the disk is nine tenths full, however much space that leaves.
    let config = instance.join("etc/broker.xml");
    fs::write(
        &config,
        fs::read_to_string(&config).unwrap().replace("max-disk-usage>90", "max-disk-usage>-1"),
    )
    .unwrap();
    let broker = Invocation::of(instance.join("bin/artemis")).arg("run").spawn();
    wait_until("Artemis listens", || TcpStream::connect(port.address()).is_ok());
    (broker, port)
}

/// Runs the guide's program, with a `jndi.properties` in this folder.
fn run_orders(folder: &Path, properties: &str, arguments: &[&str]) -> String {
    fs::write(folder.join("jndi.properties"), properties).unwrap();
    java(&format!("{}:{}", *CLASSES, folder.display())).arg("JmsOrders").args(arguments).ok()
}

/// The code blocks of one kind on a page of the manual.
fn blocks(page: &str, kind: &str) -> Vec<String> {
    harness::blocks(&harness::read_page(page), kind).into_iter().map(String::from).collect()
}

#[test]
fn jms_tests_pass_at_one_site() {
    let site = Mesh::single();
    let port = serve_amqp(&site, "anonymous = true");
    run_jms_tests(&port, &port, &[]);
}

#[test]
fn jms_tests_pass_across_the_mesh() {
    let [hq, _relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    run_jms_tests(
        &serve_amqp(&shop, "anonymous = true"),
        &serve_amqp(&hq, "anonymous = true"),
        &["-Dsite=@hq"],
    );
}

#[test]
fn jms_tests_and_the_guides_program_pass_with_artemis() {
    let site = Mesh::new().blank("artemis");
    let (_broker, port) = start_artemis(&site);
    run_jms_tests(&port, &port, &["-Dartemis=true"]);
    let properties = blocks("docs/guides/from-jms.md", "properties")[0]
        .replace("broker.example.com:5672", &port.address().to_string());
    let folder = site.scratch("artemis");
    run_orders(&folder, &properties, &["milk"]);
    assert_eq!(run_orders(&folder, &properties, &[]), "milk\n");
}

#[test]
fn guides_program_reaches_another_site() {
    let (guide, [hq, shop]) = ("docs/guides/from-jms.md", Mesh::line(["hq", "shop"]));
    let source = fs::read_to_string(Path::new(REPOSITORY).join("doors/examples/JmsOrders.java")).unwrap();
    assert!(blocks(guide, "java")[0].lines().all(|line| source.contains(line.trim())));
    let run = |site: &Site, arguments| {
        let address = Port::reserve().address().to_string();
        site.configure(&blocks(guide, "toml")[0].replace("127.0.0.1:5672", &address));
        let built = Path::new(env!("CARGO_BIN_EXE_waypost")).parent().unwrap();
        let shell =
            Invocation::of("sh").arg("-ec").arg(format!("PATH=$BUILT:$PATH\n{}", blocks(guide, "sh")[0]));
        let token = shell.env("BUILT", built).env("WAYPOST_DIR", &site.dir).ok();
        let properties = blocks(guide, "properties")[1].replace("127.0.0.1:5672", &address);
        run_orders(&site.dir, &properties.replace("TOKEN", token.lines().last().unwrap()), arguments)
    };
    run(&shop, &["milk"]);
    assert_eq!(run(&hq, &[]), "milk\n");
}

#[test]
fn text_and_bytes_are_just_that_to_other_programs_and_back() {
    let site = Mesh::single();
    let url = url(&serve_amqp(&site, "anonymous = true"));
    program(&url, &["send", "q"]).ok();
    let text = site.json("recv q --json");
    assert_eq!([&text["body"], &text["priority"], &text["headers"]["count"]], ["Grüße", "very-high", "3"]);
    assert_eq!(site.ok("recv q"), "raw");

    site.command("send q").stdin([0xff, 0]).ok();
    let id = site.ok("send q 21 --header unit=C --priority high");
    site.ok("send q 22 --order-key hall");
    let receive = |selector: &str| program(&url, &["receive", "q", selector]).ok();
    assert_eq!(receive("JMSXGroupID = 'hall'"), "text 22 4 null\n");
    assert_eq!(receive(&format!("JMSMessageID = 'ID:{id}'")), "text 21 6 C\n");
    assert_eq!(receive(""), "bytes 2 4 null\n");
}

#[test]
fn jms_service_answers_a_call_and_a_trigger_answers_jms() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    hq.configure("[queue.shout]\nmax_attempts = 1\n[[trigger]]\nqueue = 'shout'\ncommand = ['sh', '-c', 'tr a-z A-Z | grep -v FAIL']");
    let [at_hq, at_shop] =
        [&hq, &shop].map(|site| url(&serve_amqp(site, "anonymous = true\nreply_timeout = '3s'")));
    let kinds = ["serve", "serve-listening", "serve-transacted"];
    let _services = kinds.map(|kind| program(&at_hq, &[kind, kind]).spawn());
    for kind in kinds {
        assert_eq!(shop.ok(&format!("call {kind}@hq hello")), "HELLO");
    }
    assert_eq!(program(&at_shop, &["call", "shout@hq"]).ok(), "text HELLO\n true\n");
    shop.command("call serve@hq ignore").fails(5, "sent no reply");
    assert_eq!([hq.count("dead"), shop.count("dead")], [2, 0]);
}

#[test]
fn transactions_are_all_or_nothing_through_kills() {
    const COUNT: usize = 4000;
    let [hq, mut shop] = Mesh::line(["hq", "shop"]);
    let url = url(&serve_amqp(&shop, "anonymous = true"));
    shop.command("send in --lines").stdin(numbered(0..COUNT)).ok();
    let _mover = program(&url, &["move", "in", "out@hq"]).spawn();
    for round in 1..=8 {
        wait_until("more has been moved", || {
            COUNT - shop.ready("in") as usize >= round * 150 && hq.ready("out") as usize >= round * 100
        });
        shop.crash();
    }
    hq.recv_numbered("out", 0..COUNT);
    shop.wait_for_empty_outbox();
    assert_eq!([shop.ready("in"), hq.ready("out"), shop.count("dead")], [0; 3]);
}

#[test]
fn only_the_message_that_crashes_its_consumer_becomes_a_dead_letter() {
    let site = Mesh::single();
    site.configure("[queue.q]\nmax_attempts = 2");
    let url = url(&serve_amqp(&site, "anonymous = true"));
    site.command("send q --lines").stdin(format!("a\npoison\n{}", numbered(0..50))).ok();
    while site.count("dead") == 0 {
        let mut consumer = program(&url, &["crash", "q"]).spawn();
        wait_until("the consumer dies, or the poison is gone", || {
            !consumer.is_running() || site.count("dead") > 0
        });
    }
    let id = site.json("dead list --json")[0]["id"].as_str().unwrap().to_owned();
    assert!(site.ok(&format!("dead show {id}")).contains("poison") && site.count("dead") == 1);
}

#[test]
fn proton_exchanges_values_that_jms_lacks() {
    let site = Mesh::single();
    site.configure("[[trigger]]\nqueue = 'shout'\ncommand = ['tr', 'a-z', 'A-Z']");
    proton(&url(&serve_amqp(&site, "anonymous = true")), "messages").ok();
    assert_eq!((site.count("dead"), site.ok("status --json").contains("waypost.amqp.")), (1, false));
}

#[test]
fn amqp_token_is_confined_to_its_patterns_and_cut_off_when_revoked() {
    let site = Mesh::single();
    let (port, token) =
        (serve_amqp(&site, "max_message = '64KiB'"), site.ok("token create till --send q --recv q"));
    let as_user = |login: &str| proton(&format!("amqp://{login}{}", port.address()), "refusals");
    for login in ["", "till:guess@", &format!("other:{token}@")] {
        assert!(as_user(login).run().stderr.contains("amqp:unauthorized-access"), "{login}");
    }
    let client = as_user(&format!("till:{token}@")).spawn();
    assert_eq!(site.ok("recv q"), "ready");
    site.ok("token revoke till");
    client.wait().ok();
    assert!(!site.log().contains(&token));
}

#[test]
fn full_queue_withholds_credit_and_loses_nothing() {
    let site = Mesh::single();
    site.configure("[queue.small]\nmax_messages = 10");
    let client = proton(&url(&serve_amqp(&site, "anonymous = true")), "credit").spawn();
    assert_eq!(site.ok("recv other"), "full");
    let sent: usize = site.ok("recv other").parse().unwrap();
    let rest = site.ok(&format!("recv small --count {}", sent - 30));
    assert!(rest.lines().eq((30..sent).map(|number| number.to_string())));
    client.wait().ok();
}

#[test]
fn connection_that_waits_at_a_full_queue_can_still_consume_from_it() {
    let site = Mesh::single();
    site.configure("[queue.small]\nmax_messages = 100");
    program(&url(&serve_amqp(&site, "anonymous = true")), &["flood", "small"]).ok();
    assert_eq!([site.count("stored_bytes"), site.count("dead")], [0, 0]);
}

#[test]
fn credit_that_is_taken_back_keeps_the_order() {
    let site = Mesh::single();
    site.command("send q --lines").stdin(numbered(0..300)).ok();
    proton(&url(&serve_amqp(&site, "anonymous = true")), "withdrawn").ok();
}

#[test]
fn rejection_with_details_and_settling_with_no_outcome_end_in_dead_letters() {
    let site = Mesh::single();
    site.configure("[queue.q]\nmax_attempts = 2");
    proton(&url(&serve_amqp(&site, "anonymous = true")), "outcomes").ok();
    site.wait_for_count("dead", 2);
    assert!(site.ok("dead list").contains("no price"));
}

#[test]
fn subscription_outlasts_its_link_only_if_its_expiry_policy_allows() {
    let site = Mesh::single();
    proton(&url(&serve_amqp(&site, "anonymous = true")), "expiry").ok();
    let subscriptions = site.ok("subscription list");
    assert!(
        subscriptions.contains("waypost.amqp.lasting") && !subscriptions.contains("brief"),
        "{subscriptions}"
    );
}

#[test]
fn link_without_a_source_is_refused_messages_and_leaves_the_subscription() {
    let site = Mesh::single();
    proton(&url(&serve_amqp(&site, "anonymous = true")), "no_source").ok();
    assert!(site.ok("subscription list").contains("waypost.amqp.lasting"));
}

#[test]
fn both_clients_connect_over_tls() {
    let site = Mesh::single();
    let (certificate, store) =
        (site.create_certificate("amqp"), site.scratch("trusted.p12").display().to_string());
    let port = serve_amqp(&site, "anonymous = true\ncertificate_file = 'amqp.pem'\nkey_file = 'amqp.key'");
    let url = format!("amqps://{}", port.address());
    proton(&url, "tls").arg(&certificate).ok();
    let import =
        ["-importcert", "-noprompt", "-storepass", "public", "-file", &certificate, "-keystore", &store];
    Invocation::of("keytool").args(import).ok();
    let trusting = format!("{url}?transport.trustStoreLocation={store}&transport.trustStorePassword=public");
    assert_eq!(program(&trusting, &["receive", "q", ""]).ok(), "text secure 4 null\n");
}
