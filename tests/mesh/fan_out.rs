//! Tests sending one message to the same queue at several sites: named sites, `@list:NAME` and `@all`.

use std::time::SystemTime;

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, Tap, random_bytes, wait_until};

/// For each object in `list`, an array of its fields with these `names`.
fn columns<const N: usize>(list: &Value, names: [&str; N]) -> Value {
    list.as_array().unwrap().iter().map(|it| json!(names.map(|name| &it[name])[..])).collect()
}

fn states(origin: &Site, id: &str) -> Value {
    columns(&origin.json(&format!("trace {id} --json"))["copies"], ["site", "state"])
}

#[test]
fn named_and_listed_sites_each_get_one_copy_with_the_same_id() {
    let [mut hq, oslo, bergen] = Mesh::line(["hq", "oslo", "bergen"]);
    let id = hq.ok("send news@Oslo,bergen,oslo named --ack delivered");
    for site in [&oslo, &bergen] {
        assert_eq!(columns(&json!([site.json("recv news --json")]), ["id", "body"]), json!([[id, "named"]]));
    }

    hq.ok("list set North bergen,hq bergen");
    hq.crash();
    assert_eq!(hq.json("list show --json"), json!([{ "name": "north", "sites": ["bergen", "hq"] }]));
    hq.ok("send news@list:north listed");
    hq.ok("list set north oslo");
    hq.ok("send news@list:north changed");
    hq.wait_for_empty_outbox();
    assert_eq!([&hq, &oslo, &bergen].map(|site| site.recv_all("news")), ["listed", "changed", "listed"]);

    assert_eq!(hq.ok("list show north"), "oslo");
    assert_eq!(hq.ok("list delete north"), "1 deleted");
    for arguments in ["send news@list:north x", "list show north", "list delete north"] {
        hq.command(arguments).fails(1, "no list \"north\"");
    }
    for arguments in ["send news@oslo,all x", "send news@oslo, x", "send news@list: x", "list set a any"] {
        hq.command(arguments).fails(2, "error");
    }
    hq.command("send news@oslo,olso x --strict").fails(5, "\"olso\" is not on this site's map");
    assert_eq!(hq.count("outbox"), 0);
}

#[test]
fn all_reaches_every_site_that_is_not_avoided() {
    let mut mesh = Mesh::new();
    let hq = mesh.found("hq");
    let north = mesh.join("north", &[]);
    let (till, kiosk) = (mesh.leaf("till", &hq, &north), mesh.leaf("kiosk", &hq, &hq));
    till.configure("[queue.news]\nallow_to = ['*']");
    kiosk.configure("[queue.news]\nallow_from = ['*']");
    let mut sites = [hq, north, till, kiosk];
    sites.iter_mut().for_each(Site::start);
    let [hq, _, till, _] = &sites;
    for site in [hq, till] {
        wait_until("the site knows of all four sites", || {
            site.json("sites --json").as_array().unwrap().len() == 4
        });
    }

    hq.ok("send news@all a --ack delivered");
    till.ok("send news@all b --ack delivered");
    hq.ok("send news@all c --avoid kiosk --ack delivered");
    assert_eq!(sites.each_ref().map(|site| site.recv_all("news")), ["a b c", "a b c", "a b c", "a b"]);
    hq.command("send news@north,kiosk d --avoid kiosk").fails(2, "told to avoid it");
}

#[test]
fn body_crosses_a_shared_link_once() {
    const SIZE: u64 = 500_000;
    let mut mesh = Mesh::new();
    let mut hub = mesh.found("hub");
    let tap = Tap::in_front_of(&hub);
    let mut hq = mesh.join_dialling("hq", vec![tap.address()]);
    let mut shops = ["a", "b", "c"].map(|name| mesh.join(name, &[]));
    [&mut hub, &mut hq].into_iter().chain(&mut shops).for_each(Site::start);
    shops.iter().for_each(|shop| hq.wait_for_path(&["hub", &shop.name]));

    let (before, body) = (tap.carried(), random_bytes(1, SIZE as usize));
    hq.command("send prices@a,b,c,hub --ack delivered").stdin(&body).ok();
    let carried = tap.carried() - before;
    assert!((SIZE..2 * SIZE).contains(&carried), "{carried} bytes crossed");
    for site in shops.iter().chain([&hub]) {
        assert!(site.command("recv prices").run().stdout == body, "at {}", site.name);
    }
}

#[test]
fn offline_site_delays_no_other_and_trace_shows_each_copy() {
    let [mut hq, oslo, mut bergen] = Mesh::line(["hq", "oslo", "bergen"]);
    bergen.stop_and_wait_until_noticed_by(&hq);
    let id = hq.ok("send news@oslo,bergen first --ack copied");
    hq.send_numbered("news@oslo,bergen", 0..2000);
    assert_eq!(oslo.ok("recv news"), "first");
    oslo.recv_numbered("news", 0..2000);

    assert!(
        hq.wait_for_trace(&id, "in-transit", "oslo").starts_with("the message has reached 1 of its 2 queues")
    );
    assert_eq!(states(&hq, &id), json!([["bergen", "in-transit"], ["oslo", "delivered"]]));
    assert!(hq.ok(&format!("trace {id}")).contains("news@bergen"));
    hq.command("send news@oslo,bergen last --ack delivered --timeout 200ms")
        .fails(4, "may still be delivered");

    hq.crash();
    bergen.start();
    hq.wait_for_empty_outbox();
    assert_eq!(bergen.ok("recv news"), "first");
    bergen.recv_numbered("news", 0..2000);
    assert_eq!([&oslo, &bergen].map(|site| site.recv_all("news")), ["last", "last"]);
    assert_eq!(states(&hq, &id), json!([["bergen", "delivered"], ["oslo", "delivered"]]));
}

#[test]
fn full_site_delays_no_other() {
    let [hq, mut oslo, bergen] = Mesh::line(["hq", "oslo", "bergen"]);
    oslo.set("max_bytes = \"1MiB\"");
    oslo.restart();

    // The messages for bergen pass through oslo, and add up to several times oslo's space.
    hq.send_numbered("news@oslo,bergen", 0..15_000);
    bergen.recv_numbered("news", 0..15_000);
    assert!(oslo.ready("news") < 5000);
    oslo.recv_numbered("news", 0..15_000);
    hq.wait_for_empty_outbox();
}

#[test]
fn full_origin_refuses_the_whole_send() {
    let [mut hq, mut oslo] = Mesh::line(["hq", "oslo"]);
    hq.set("max_bytes = \"1MiB\"");
    hq.configure("[queue.news]\nmax_messages = 1");
    hq.restart();
    hq.ok("send news@hq,oslo fits");
    hq.command("send news@hq,oslo refused --timeout 100ms").fails(5, "full");
    hq.wait_for_empty_outbox();
    assert_eq!(oslo.recv_all("news"), "fits");

    oslo.stop_and_wait_until_noticed_by(&hq);
    hq.command("send bulk@oslo").stdin(random_bytes(1, 700_000)).ok();
    hq.command("send bulk@hq,oslo refused --timeout 100ms").fails(5, "full for bulk@oslo");
    hq.assert_empty("bulk");
}

#[test]
fn cancel_is_too_late_if_any_copy_was_delivered() {
    let [hq, mut oslo] = Mesh::line(["hq", "oslo"]);
    oslo.stop_and_wait_until_noticed_by(&hq);
    let whole = hq.ok("send news@hq,oslo whole");
    assert_eq!(hq.ok(&format!("cancel {whole}")), "cancelled");
    assert_eq!(states(&hq, &whole), json!([["hq", "cancelled"], ["oslo", "cancelled"]]));

    let part = hq.ok("send news@hq,oslo part");
    assert_eq!(hq.recv_all("news"), "part");
    hq.command(&format!("cancel {part}")).fails(5, "too late");
    assert_eq!(states(&hq, &part), json!([["hq", "delivered"], ["oslo", "cancelled"]]));

    oslo.start();
    hq.ok("send news@hq,oslo kept --ack delivered");
    assert_eq!((oslo.recv_all("news"), hq.count("dead")), ("kept".into(), 0));
}

#[test]
fn each_failed_copy_is_a_separate_dead_letter() {
    let [mut hq, mut oslo, mut bergen] = Mesh::line(["hq", "oslo", "bergen"]);
    bergen.stop();
    oslo.stop_and_wait_until_noticed_by(&hq);
    hq.command("send news@oslo,bergen stale --ttl 1500ms --ack delivered").fails(5, "failed");
    hq.wait_for_count("dead", 2);
    hq.crash();
    let dead = hq.json("dead list --json");
    let id = dead[0]["id"].as_str().unwrap();
    let expected = json!([[id, "news@bergen", "expired"], [id, "news@oslo", "expired"]]);
    assert_eq!(columns(&dead, ["id", "to", "failure"]), expected);
    assert_eq!(states(&hq, id), json!([["bergen", "expired"], ["oslo", "expired"]]));

    [&mut oslo, &mut bergen].into_iter().for_each(Site::start);
    hq.wait_for_path(&["oslo", "bergen"]);
    let receivers = [&oslo, &bergen].map(|site| site.command("recv news").spawn());
    assert_eq!(hq.ok(&format!("dead retry {id}")), "2 sent again");
    assert_eq!(receivers.map(|it| it.wait().ok()), ["stale", "stale"]);
    hq.wait_for_empty_outbox();
    assert_eq!(states(&hq, id), json!([["bergen", "delivered"], ["oslo", "delivered"]]));
}

#[test]
fn each_stream_group_has_its_own_dead_letter_of_a_copy() {
    let [hq, mut oslo] = Mesh::line(["hq", "oslo"]);
    oslo.configure("[queue.log]\nretention = \"1d\"");
    oslo.restart();
    let id = hq.ok("send log@all bad --ack delivered");
    for group in ["a", "b"] {
        oslo.command(&format!("serve log --group {group} --timeout 0s -- sh -c")).arg("exit 65").ok();
    }
    let expected = json!([[id, "log~a@oslo"], [id, "log~b@oslo"]]);
    assert_eq!(columns(&oslo.json("dead list --json"), ["id", "to"]), expected);
    assert_eq!(oslo.ok("dead retry --queue log~b"), "1 sent again");
    assert_eq!(["log --group a", "log --group b"].map(|group| oslo.recv_all(group)), ["", "bad"]);
    assert_eq!((oslo.count("dead"), hq.count("dead")), (1, 0));
}

#[test]
fn call_to_several_sites_needs_reply_to_and_gets_each_outcome() {
    let [hq, oslo] = Mesh::line(["hq", "oslo"]);
    for arguments in ["stock@hq,oslo x", "stock@all x --async", "stock@list:north x"] {
        hq.command(&format!("call {arguments}")).fails(2, "give a reply address");
    }
    let id = hq.ok("call stock@all count --reply-to answers --ack delivered");
    hq.ok("serve stock --timeout 0s -- echo 7");
    oslo.command("serve stock --timeout 0s -- sh -c").arg("exit 65").ok();
    let outcomes = json!(hq.json_lines("recv answers --count 2 --json"));
    assert_eq!(columns(&outcomes, ["from", "request", "body"]), json!([["hq", id, "7\n"], ["oslo", id, ""]]));
    assert!(outcomes[1]["failure"].is_string());
}

#[test]
fn rules_apply_to_each_copy_and_dedup_id_to_the_whole_send() {
    let [mut hq, oslo] = Mesh::line(["hq", "oslo"]);
    hq.configure("[[rule]]\nmatch = \"news@oslo\"\npriority = \"high\"\nto = \"nyheter@*\"");
    hq.restart();
    let send = "send news@all once --dedup-id 7 --ack delivered";
    assert_eq!(hq.ok(send), hq.ok(send));
    assert_eq!(hq.json("recv news --json")["priority"], "normal");
    assert_eq!(oslo.json("recv nyheter --json")["priority"], "high");
    assert_eq!([hq.recv_all("news"), oslo.recv_all("nyheter"), oslo.recv_all("news")], [""; 3]);
}

#[test]
fn every_copy_has_the_send_time_and_event_time() {
    let [hq, oslo] = Mesh::line(["hq", "oslo"]);
    let millisecond = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis();
    let before = millisecond(SystemTime::now());
    hq.ok("send news@all x --event-time 2020-02-03T04:05:06.789+01:00");
    let after = millisecond(SystemTime::now());
    for site in [&hq, &oslo] {
        let message = site.json("recv news --json");
        assert_eq!(message["event_time"], "2020-02-03T03:05:06.789Z");
        let sent = millisecond(humantime::parse_rfc3339(message["sent"].as_str().unwrap()).unwrap());
        // The agent reads the date only occasionally and extrapolates in between, so allow a second either way.
        assert!((before - 1000..after + 1000).contains(&sent), "{sent} is not in {before}..{after}");
    }
    hq.command("send news x --event-time yesterday").fails(2, "not a date and time");
}

#[test]
fn send_to_a_missing_temporary_queue_is_not_confirmed() {
    let [hq, _oslo] = Mesh::line(["hq", "oslo"]);
    hq.ok("list set north oslo");
    hq.command("send _gone@list:north x --ack delivered").fails(5, "failed");
}
