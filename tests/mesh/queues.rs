//! Tests queue patterns, aliases and temporary queues.

use futures_util::TryStreamExt;
use waypost_mcl::{Address, Error, Refusal};

use crate::harness::{Mesh, Site, next, wait_until, with_client};

fn queues(site: &Site) -> Vec<String> {
    let listed = site.json("queue list --json");
    listed.as_array().unwrap().iter().map(|queue| queue["name"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn pattern_allows_its_queues_and_sets_their_limits() {
    let mut site = Mesh::single();
    site.set("auto_create = false");
    site.configure("[queue.'orders.*']\nmax_messages = 1\n[queue.'orders.eu']\nmax_messages = 2");
    site.restart();
    for queue in ["orders.us", "orders.eu", "orders.eu"] {
        site.ok(&format!("send {queue} x"));
    }
    site.command("send orders.us x --timeout 0s").fails(5, "full (1 messages)");
    site.command("send orders.eu x --timeout 0s").fails(5, "full (2 messages)");
    site.command("send orders x").fails(5, "no queue");
}

#[test]
fn alias_resolves_everywhere_and_moves_existing_messages() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    let request = shop.ok("call old@hq question --async --ack delivered --priority low");
    hq.send_numbered("old", 0..3000);
    hq.recv_numbered("old", 0..10);
    hq.configure("[queue.old]\nalias = 'new'");
    hq.crash();

    hq.send_numbered("old", 3000..3010);
    shop.send_numbered("old@hq", 3010..3020);
    hq.wait_for_ready("new", 3011);
    assert_eq!(queues(&hq), ["new"]);
    hq.recv_numbered("new", 10..2000);
    hq.crash();
    hq.recv_numbered("old", 2000..3020);
    hq.ok("serve old --timeout 0s -- cat");
    assert_eq!(shop.ok(&format!("poll {request} --timeout 1m")), "question");

    hq.ok("send new last");
    assert_eq!(hq.ok("queue delete old"), "1 removed with the queue");
    assert_eq!(queues(&hq), [""; 0]);
}

#[test]
fn temporary_queue_exists_only_while_it_has_a_consumer() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    hq.command("send _live early").fails(5, "only while it has a consumer");
    shop.command("call _live@hq early").fails(5, "no such queue");

    let consumer = hq.command("recv _live --follow").spawn();
    wait_until("the queue is made", || queues(&hq) == ["_live"]);
    hq.crash();
    shop.ok("send _live@hq kept");
    consumer.wait_for_lines(1);
    let request = shop.ok("call _live@hq question --async --delay 1h --ack delivered");
    drop(consumer);

    shop.command(&format!("poll {request} --timeout 1m")).fails(5, "purged");
    hq.crash();
    assert_eq!(queues(&hq), [""; 0]);
}

#[test]
fn temporary_queue_is_deleted_if_its_consumer_left_during_an_outage() {
    let mut site = Mesh::single();
    let consumer = site.command("recv _live").spawn();
    wait_until("the queue is made", || queues(&site) == ["_live"]);
    let request = site.ok("call work question --reply-to _live");
    site.kill();
    drop(consumer);
    site.start();
    wait_until("the queue is deleted", || queues(&site) == ["work"]);

    // A reply to the deleted queue does not create it again.
    site.ok("serve work --timeout 0s -- cat");
    assert_eq!(queues(&site), ["work"], "after the reply to {request}");
    assert_eq!(site.json("dead list --json")[0]["failure"], "no-such-queue");
}

#[test]
fn client_receives_replies_in_a_temporary_queue() {
    with_client(Mesh::single(), async |site, client| {
        let _server = site.command("serve shout -- tr a-z A-Z").spawn();
        let mut replies = client.consume_temporary().await.unwrap();
        let queue = replies.queue().clone();
        assert!(queues(site).contains(&queue.to_string()));
        client.call("shout", "hello").reply_to(Address::new(queue.clone(), None)).await.unwrap();
        let reply = next(&mut replies).await;
        assert_eq!(reply.body(), "HELLO");
        reply.ack().await.unwrap();

        client.delete_queue(&queue).await.unwrap();
        assert!(matches!(replies.try_next().await, Err(Error::Refused(Refusal::Deleted(_)))));
    });
}
