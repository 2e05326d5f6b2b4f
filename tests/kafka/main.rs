//! Tests the `[[kafka]]` door against a real Apache Kafka broker, with Kafka's own Java client at the other end.
//!
//! Run them with `cargo test --features kafka --test kafka`. They need a JDK, openssl, and the broker that `.ci/run peers`
//! puts in `target/kafka`. A broker is slow to start, so each test covers several things.

#[path = "../mesh/harness/mod.rs"]
#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
mod harness;

mod broker;

use std::fs;

use broker::Broker;
use harness::{Mesh, Site, assert_numbered, random_bytes, wait_until};

fn wait_until_written(site: &Site, queue: &str) {
    wait_until(&format!("{queue} is empty"), || site.ready(queue) + site.leased(queue) == 0);
}

#[test]
fn queue_reaches_a_topic_once_and_in_order_across_kills_of_the_agent_and_the_broker() {
    let mut hq = Mesh::new().found("hq");
    let mut broker = Broker::start(&hq, "sales:3");
    hq.configure(&broker.table("sales", "queue = 'sales'\n[queue.sales]\nmax_attempts = 100"));
    hq.start();
    for round in 0..12 {
        hq.send_numbered("sales", 10_000 * round..10_000 * (round + 1));
        // The kills fall at different points of a transaction.
        wait_until("some are written", || {
            hq.ready("sales") + hq.leased("sales") < 10_000 - 500 * round as u64
        });
        if round == 6 {
            broker.kill();
            broker.run();
        } else {
            hq.crash();
        }
    }
    hq.command("send sales").stdin(random_bytes(1, 2 << 20)).ok();
    let last = hq.ok("send sales last --order-key till-7 --header note=kept");
    wait_until_written(&hq, "sales");

    let (keyed, plain): (Vec<_>, Vec<_>) =
        broker.read("sales", 120_001).into_iter().partition(|fields| fields[1] != "null");
    assert_numbered(&Vec::from_iter(plain.iter().map(|fields| &fields[2][..])).join("\n"), 0..120_000);
    assert_eq!(
        Vec::from_iter(keyed.iter().map(|fields| &fields[1..])),
        [["till-7", "last", "note", "kept", "waypost-id", &last]]
    );
    assert!(hq.count("dead") == 1 && hq.ok("dead list --json").contains("Message size too large"));
}

#[test]
fn topic_crosses_the_mesh_into_another_with_its_keys_headers_and_order_across_kills() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    let broker = Broker::start(&hq, "prices:4 copy:4 short:1");
    let mut lines = b"k\taborted\nabort\nnull\tno key\n\xff\t\tbinary\t\xfe\tnothing\tnull\tsame\t1\tsame\t2\ngone\tnull\n".to_vec();
    (0..20_000)
        .for_each(|number| lines.extend(format!("item-{}\t{number}\tshop\tall\n", number % 2000).bytes()));
    lines.extend(format!("huge\tvalue\tlong\t{}\n", "x".repeat(20_000)).bytes());
    broker.records("write prices").stdin(lines).ok();
    hq.configure(&broker.table("prices", "to = 'prices@shop'"));
    for count in [1, 5000, 10_000] {
        hq.crash();
        wait_until("more have been read", || hq.count("outbox") + shop.ready("prices") >= count);
    }
    shop.wait_for_ready("prices", 20_003);
    shop.configure(&broker.table("copy", "queue = 'prices'"));
    shop.crash();
    wait_until_written(&shop, "prices");

    // Both topics have as many partitions, so a key has the same one in each. Only the order within a key is kept.
    let [original, copy] = [("prices", 20_004), ("copy", 20_003)].map(|(topic, count)| {
        let mut records = broker.read(topic, count);
        records.retain(|fields| fields[1] != "huge");
        for fields in &mut records {
            fields.truncate(fields.iter().position(|field| field == "waypost-id").unwrap_or(fields.len()));
            if fields[1] == "null" {
                fields[0].clear();
            }
        }
        records.sort_by(|one, other| one[1].cmp(&other[1]));
        records
    });
    assert_eq!(
        original
            .iter()
            .zip(&copy)
            .find(|(one, other)| one.iter().filter(|it| !other.contains(it)).count() > 0),
        None
    );
    assert_eq!((copy.len(), &hq.json("recv kafka-unsent")["value"]), (20_003, &"dmFsdWU=".into()));

    hq.configure(&broker.table("short", "to = 'short'"));
    broker.records("write short").stdin("a\t0\n").ok();
    hq.ok("reload");
    assert_eq!(hq.ok("recv short"), "0");
    hq.stop();
    broker.records("write short").stdin("a\t1\na\t2\na\t3\n").ok();
    broker.records("delete-before short 4").ok();
    hq.start();
    hq.wait_for_problem("records-missed", "from offset 1");
    assert_eq!(hq.ok("recv short"), "3");

    // The new topic has the offset from which the door was to go on.
    hq.stop();
    broker.records("make-anew short").ok();
    broker
        .records("write short")
        .stdin(String::from_iter((0..6).map(|number| format!("a\tnew{number}\n"))))
        .ok();
    hq.start();
    hq.wait_for_problem("records-missed", "another record at offset 4");
    assert_eq!(hq.ok("recv short --count 6 --delimiter ,"), "new0,new1,new2,new3,new4,new5,");
}

#[test]
fn tls_and_sasl_are_checked_and_an_outage_costs_no_attempt() {
    let mut hq = Mesh::new().found("hq");
    let broker = Broker::start(&hq, "sales:1");
    hq.create_certificate("other");
    fs::write(hq.dir.join("kafka.secret"), "\u{feff}open-sesame\r\n").unwrap();
    let table = |topic: &str, keys: &str| {
        format!(
            "[[kafka]]\nbrokers = ['{}']\ntopic = '{topic}'\nusername = 'app'\n{keys}",
            broker.secure.address()
        )
    };
    let right = "ca_file = 'broker.pem'\npassword_file = 'kafka.secret'\n";
    hq.configure("[queue.\"*\"]\nmax_attempts = 1");
    hq.configure(&table(
        "sales",
        "queue = 'a'\nsasl = 'plain'\nca_file = 'other.pem'\npassword = 'open-sesame'",
    ));
    hq.configure(&table(
        "sales",
        "to = 'b'\nsasl = 'plain'\nca_file = 'broker.pem'\npassword = 'not-sesame'",
    ));
    hq.configure(&table("later", &format!("{right}queue = 'later'\nsasl = 'plain'")));
    hq.configure(&table("sales", &format!("{right}queue = 'sales'\nsasl = 'scram-sha-512'")));
    hq.configure(&table("sales", &format!("{right}to = 'back'\nsasl = 'scram-sha-512'")));
    hq.start();
    ["a", "later", "sales"].iter().for_each(|queue| drop(hq.ok(&format!("send {queue} crates"))));
    assert_eq!(hq.ok("recv back"), "crates");
    for problem in ["certificate verify failed", "Invalid username or password", "Unknown topic"] {
        hq.wait_for_problem("door-outage", problem);
    }
    broker.records("create later:1").ok();
    assert_eq!(broker.read("later", 1)[0][2], "crates");
    assert_eq!((hq.ready("a"), hq.count("dead")), (1, 0));
    assert!(!(hq.log() + &hq.ok("check")).contains("sesame"));
}
