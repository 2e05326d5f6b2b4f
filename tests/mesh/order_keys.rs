//! Tests order keys: messages with the same key are delivered in order, and one at a time.

use std::time::Duration;

use futures_util::TryStreamExt;
use waypost_mcl::{Error, Priority};

use crate::harness::{Mesh, next, numbers, with_client};

#[test]
fn urgent_message_promotes_an_earlier_one_with_the_same_key() {
    let [mut hq, mut relay, mut shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    shop.ok("send work@hq open --order-key account --priority very-low");
    shop.ok("send work@hq bystander");
    shop.crash();
    shop.ok("send work@hq close --order-key account --priority very-high");
    relay.crash();
    hq.start();
    shop.wait_for_count("outbox", 0);
    hq.crash();

    let first = hq.json("recv work --json");
    assert_eq!([&first["body"], &first["order_key"], &first["priority"]], ["open", "account", "very-low"]);
    assert_eq!([hq.ok("recv work"), hq.ok("recv work")], ["close", "bystander"]);
}

#[test]
fn lease_blocks_only_its_own_key_even_across_a_crash() {
    let mut site = Mesh::single();
    for (body, key) in [("a1", "a"), ("a2", "a"), ("b1", "b")] {
        site.ok(&format!("send work {body} --order-key {key}"));
    }
    let take = "recv work --lease 1h";
    let (a1, b1) = (site.json(take), site.json(take));
    assert_eq!([&a1["body"], &b1["body"]], ["a1", "b1"]);
    site.crash();
    site.command("recv work --timeout 0s").fails(4, "no message");

    site.ok(&format!("nack {}", a1["lease"].as_str().unwrap()));
    assert_eq!([site.ok("recv work"), site.ok("recv work")], ["a1", "a2"]);
}

#[test]
fn key_continues_after_a_failed_or_cancelled_message() {
    let site = Mesh::single();
    let ids =
        ["rejected", "cancelled", "served"].map(|body| site.ok(&format!("send work {body} --order-key k")));
    site.ok(&format!("cancel {}", ids[1]));
    site.command("serve work --timeout 100ms -- sh -c").arg("grep -q served || exit 65").ok();
    assert_eq!(site.json("dead list --json")[0]["id"], *ids[0]);
    assert_eq!(site.count("dead"), 1);
    site.assert_empty("work");
}

#[test]
fn consumers_get_one_message_per_key_at_a_time() {
    const EACH: usize = 20;
    with_client(Mesh::single(), async |_, client| {
        for (key, priority) in [("a", Priority::Low), ("b", Priority::High)] {
            let ids = client.send_all("work", numbers(EACH)).order_key(key).priority(priority).await.unwrap();
            assert_eq!(ids.try_collect::<Vec<_>>().await.unwrap().len(), EACH);
        }
        for number in 0..EACH {
            let mut consumers =
                [client.consume("work").await.unwrap(), client.consume("work").await.unwrap()];
            let held = [next(&mut consumers[0]).await, next(&mut consumers[1]).await];
            let third = client.consume("work").timeout(Duration::ZERO).await.unwrap().try_next().await;
            assert!(matches!(third, Err(Error::TimedOut)), "{third:?}");

            assert_ne!(held[0].message().order_key, held[1].message().order_key);
            for delivery in held {
                assert_eq!(*delivery.body(), number.to_string());
                delivery.ack().await.unwrap();
            }
        }
    });
}
