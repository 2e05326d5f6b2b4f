//! Tests that the audit logs at the two ends of an audited queue can be matched line by line.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Mesh, Site, random_bytes, wait_until, waypost};

/// Waits until a site's audit log has `count` entries about a message, and returns them.
fn entries(site: &Site, id: &str, count: usize) -> Vec<Value> {
    let mut entries = Vec::new();
    wait_until(&format!("{} has {count} entries about {id}", site.name), || {
        let log = fs::read_to_string(site.dir.join("audit.log")).unwrap_or_default();
        let all = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries = all.filter(|entry| entry["id"] == id).collect();
        entries.len() == count
    });
    entries
}

/// The kind and the end of each entry.
fn steps(entries: &[Value]) -> Value {
    entries.iter().map(|entry| json!([entry["kind"], entry["end"]])).collect()
}

#[test]
fn both_ends_log_the_same_facts_when_only_the_destination_asks() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    hq.configure("[queue.'*']\naudit = true\n[queue.notes]\naudit = false");
    hq.ok("reload");

    let (till, file) = (hq.scratch("till"), random_bytes(1, 2 << 20));
    hq.command(&format!("invite till --client --peer {} --out", shop.address())).arg(&till).ok();

    let note = shop.ok("send notes@hq hello");
    let paid = waypost("send payments@hq pay-100 --agent").arg(&till).ok().trim().to_owned();
    let filed = shop.send_file("files@hq", "ledger.bin", &file);
    hq.ok("recv payments");
    hq.ok(&format!("reject {} unreadable", hq.recv_lease("files --lease 1m")));

    for (id, who, body, end) in
        [(&paid, "client till", &b"pay-100"[..], "acknowledged"), (&filed, "local", &file, "rejected")]
    {
        let [sent, received] = [entries(&shop, id, 1), entries(&hq, id, 2)];
        assert_eq!(steps(&sent), json!([["ended", "delivered"]]));
        assert_eq!(steps(&received), json!([["arrived", null], ["ended", end]]));
        for entry in sent.iter().chain(&received) {
            assert_eq!(
                [&entry["who"], &entry["origin"], &entry["hash"]],
                [who, "shop", &blake3::hash(body).to_string()]
            );
            assert_eq!([&entry["queue"], &entry["sent"]], [&sent[0]["queue"], &sent[0]["sent"]]);
            assert!(entry["sent"].is_string() && entry["time"].is_string());
        }
    }
    assert_eq!([entries(&shop, &note, 0).len(), entries(&hq, &note, 0).len()], [0, 0]);
}

#[test]
fn origin_logs_how_a_message_that_never_arrived_ended() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    shop.configure("[queue.payments]\naudit = true");
    shop.ok("reload");
    hq.stop_and_wait_until_noticed_by(&shop);
    let [expired, cancelled, moved] =
        ["--ttl 1ms", "", ""].map(|flags| shop.ok(&format!("send payments@hq x {flags}")));
    shop.ok(&format!("cancel {cancelled}"));
    for (id, end) in [(expired, "expired"), (cancelled, "cancelled")] {
        assert_eq!(steps(&entries(&shop, &id, 2)), json!([["accepted", null], ["ended", end]]));
    }

    shop.ok("outbox redirect hq shop");
    let expected = json!([["accepted", null], ["ended", "moved"], ["accepted", null], ["arrived", null]]);
    assert_eq!(steps(&entries(&shop, &moved, 4)), expected);
}
