//! Tests reloading the config of a running agent.

use std::fs;
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use serde_json::json;
use waypost_mcl::{Client, Error, Refusal};

use crate::harness::{Mesh, Port, Site, assert_numbered, numbered, wait_until, with_client};

fn edit(site: &Site, old: &str, new: &str) {
    let path = site.dir.join("waypost.toml");
    let text = fs::read_to_string(&path).unwrap();
    assert!(text.contains(old), "{old:?} is not in {text}");
    fs::write(path, text.replace(old, new)).unwrap();
}

#[track_caller]
fn reload(site: &Site) {
    assert_eq!(site.json("reload --json"), json!({"restart_for": []}));
}

#[test]
fn reload_under_traffic_disturbs_no_link_or_client() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    hq.configure("[queue.orders]\nmax_messages = 10");
    reload(&hq);
    let consumer = hq.command("recv stream --count 3000").spawn();
    let sender = shop.command("send stream@hq --lines").stdin(numbered(0..3000)).spawn();
    let waiting = hq.command("send orders --lines").stdin(numbered(0..30)).spawn();
    waiting.wait_for_stderr("is full");

    edit(&hq, "max_messages = 10", "max_messages = 30");
    hq.set("max_bytes = 123456789");
    hq.configure("[[subscription]]\npattern = 'prices.#'\nqueue = 'prices'\n[queue.jobs]\nservice = true");
    shop.configure("[[rule]]\nmatch = 'alarms@*'\npriority = 'very-high'");
    shop.configure("[contract.gold]\nexpected = '1h'\nmaximum = '2h'\nlevel = 'guaranteed'");
    reload(&hq);
    shop.agent().signal(Signal::HUP);
    shop.agent().wait_for_stderr("the config is reloaded");

    waiting.wait().ok();
    assert_eq!(hq.count("max_bytes"), 123_456_789);
    shop.ok("send alarms@hq fire");
    assert_eq!(hq.json("recv alarms --json")["priority"], "very-high");
    shop.ok("send audit@hq kept --qos gold");
    shop.wait_for_advertised(1, "subscriptions");
    shop.ok("publish prices.tea 84");
    shop.ok("send jobs@any sweep");
    assert_eq!([hq.ok("recv prices"), hq.ok("recv jobs")], ["84", "sweep"]);

    edit(&hq, "[[subscription]]\npattern = 'prices.#'\nqueue = 'prices'", "");
    edit(&hq, "service = true", "");
    reload(&hq);
    shop.wait_for_advertised(0, "subscriptions");
    shop.wait_for_advertised(0, "services");

    let (sent, received) = (sender.wait(), consumer.wait());
    assert_numbered(&received.ok(), 0..3000);
    assert_eq!([sent.stderr, received.stderr], ["", ""]);
    assert!(!(hq.log() + &shop.log()).contains("link down"));
}

#[test]
fn consumer_follows_its_queue_name_through_alias_and_stream_changes() {
    let site = Mesh::single();
    let consumer = site.command("recv orders --follow").spawn();
    site.ok("send orders first");
    consumer.wait_for_lines(1);
    wait_until("the message is acknowledged", || site.leased("orders") == 0);
    site.ok("send old-news stored");
    site.ok("send old-news fleeting --qos best-effort");

    site.configure("[queue.orders]\nalias = 'sales'\n[queue.old-news]\nalias = 'news'");
    reload(&site);
    site.ok("send sales second");
    consumer.wait_for_lines(2);
    site.wait_for_ready("news", 2);

    edit(&site, "alias = 'sales'", "retention = '1d'");
    reload(&site);
    site.ok("send sales unread");
    site.ok("send orders third");
    consumer.wait_for_lines(3);
    assert_eq!(site.ok("recv orders --group audit"), "third");
    assert_eq!([consumer.stdout(), consumer.stderr()], ["first\nsecond\nthird\n", ""]);
    assert_eq!(site.ready("sales"), 1);
}

#[test]
fn peers_are_added_changed_and_removed_without_affecting_other_links() {
    let mut mesh = Mesh::new();
    let mut hq = mesh.found("hq");
    let [mut east, mut shop] = ["east", "shop"].map(|name| mesh.join(name, &[&hq]));
    [&mut hq, &mut east, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["hq", "east"]);

    for transport in ["quic", "tcp"] {
        let table = format!("[[peer]]\naddress = '{}'\ntransport = '{transport}'\ncost = 3", east.address());
        shop.configure(&table);
        reload(&shop);
        shop.wait_for_path(&["east"]);

        edit(&shop, "cost = 3", "cost = 300");
        reload(&shop);
        let has_new_cost = |link: &serde_json::Value| link["cost"] == 300 && link["transport"].is_string();
        wait_until("east knows the cost", || {
            east.json("links --json").as_array().unwrap().iter().any(has_new_cost)
        });
        shop.wait_for_path(&["hq", "east"]);

        edit(&shop, &format!("{table}00"), "");
        reload(&shop);
        wait_until("the link has gone", || {
            !east.json("links --json").as_array().unwrap().iter().any(has_new_cost)
        });
    }
    assert!(!hq.log().contains("link down"), "{}", hq.log());
}

#[test]
fn failed_reload_changes_nothing() {
    let mut site = Mesh::new().found("solo");
    let web = site.serve_http("");
    site.start();
    let limit = "[queue.orders]\nmax_messages = 1\n";
    site.configure(&format!("{limit}colour = 'red'"));
    let refused = site.command("reload").fails(1, "the old config stays in force");
    assert!(refused.stderr.contains("colour") && refused.stderr.contains("line"), "{}", refused.stderr);
    site.agent().signal(Signal::HUP);
    wait_until("both failures are logged", || {
        site.log().matches("the old config stays in force").count() == 2
    });

    let port = Port::reserve();
    let other_program = TcpListener::bind(port.address()).unwrap();
    edit(&site, "colour = 'red'", "");
    edit(&site, &web.address().to_string(), &port.address().to_string());
    site.command("reload").fails(1, "cannot listen on");
    web.get("/v1/status").is(200);
    site.send_numbered("orders", 0..2);

    drop(other_program);
    site.configure("[[trigger]]\nqueue = 'shout'\ncommand = ['tr', 'a-z', 'A-Z']");
    reload(&site);
    assert!(TcpStream::connect(web.address()).is_err() && TcpStream::connect(port.address()).is_ok());
    assert_eq!(site.ok("call shout hello"), "HELLO");
    site.command("send orders third --timeout 100ms").fails(5, "is full");
}

#[test]
fn change_that_needs_a_restart_is_reported_until_the_restart() {
    let (mut site, port) = (Mesh::single(), Port::reserve());
    edit(&site, &site.address().to_string(), &port.address().to_string());
    site.set("max_bytes = 123456789");
    for _ in 0..2 {
        let reloaded = site.command("reload --json").fails(0, "the change to `listen` was not applied");
        assert_eq!(reloaded.text(), "{\"restart_for\":[\"listen\"]}\n");
    }
    site.agent().wait_for_stderr("restart the agent for it");
    assert_eq!(site.count("max_bytes"), 123_456_789);
    site.restart();
    reload(&site);
    site.stop();
    site.command("reload").fails(3, "agent");
}

#[test]
fn remote_client_cannot_reload_or_back_up() {
    with_client(Mesh::single(), async |site, _| {
        let credentials = site.scratch("client");
        site.command(&format!("invite till --client --peer {} --out", site.address())).arg(&credentials).ok();
        let till = Client::connect_remote(credentials).await.unwrap();
        assert!(matches!(till.reload().await, Err(Error::Refused(Refusal::NotLocal))));
        assert!(matches!(till.backup_page(0).await, Err(Error::Refused(Refusal::NotLocal))));
    });
}
