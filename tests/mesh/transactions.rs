//! Tests transactions, which acknowledge and send several messages atomically.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt};
use waypost_mcl::limits::{BATCH, BODY};
use waypost_mcl::protocol::{Batch, DoorTransaction};
use waypost_mcl::{Ack, Client, Delivery, Error, Invalid, Qos, Transaction};

use crate::harness::{Mesh, assert_numbered, next, with_client};
use crate::messages::site_with_a_small_queue;

async fn take(client: &Client) -> Delivery {
    next(&mut client.consume("in").await.unwrap()).await
}

/// Builds a transaction that acknowledges `delivery` and sends its body to the queue `out`.
fn move_to_out(client: &Client, delivery: Delivery) -> Transaction {
    let mut transaction = client.transaction();
    transaction.add(client.send("out", delivery.body().clone()));
    transaction.ack(delivery);
    transaction
}

#[test]
fn commit_replies_sends_and_calls_across_sites() {
    let [hq, shop] = Mesh::line(["hq", "shop"]);
    let order = hq.ok("call in@shop order --async");
    with_client(shop, async |shop, client| {
        let mut transaction = client.transaction();
        transaction.reply(take(&client).await, "accepted");
        transaction.add(client.send("billing@hq", "bill").ack(Ack::Delivered));
        transaction.add(client.call("stock@hq", "count"));
        assert_eq!(shop.count("outbox"), 0);
        let ids = transaction.commit().await.unwrap();
        assert_eq!(hq.ready("billing"), 1);
        shop.crash();

        assert_eq!(hq.json("recv billing --json")["id"], ids[0].to_string());
        assert_eq!(hq.ok(&format!("poll {order} --timeout 1m")), "accepted");
        let _server = hq.command("serve stock -- cat").spawn();
        assert_eq!(client.poller(ids[1].clone()).wait().await.unwrap().body(), "count");
        shop.assert_empty("in");
    });
}

#[test]
fn each_message_is_moved_once_whenever_the_agent_crashes() {
    with_client(Mesh::single(), async |site, client| {
        site.send_numbered("in", 0..12);
        let mut consumer = client.consume("in").await.unwrap();
        for number in 0..12 {
            let mut commit = Box::pin(move_to_out(&client, next(&mut consumer).await).commit());
            assert!((&mut commit).now_or_never().is_none());
            if number % 3 > 0 {
                // Yielding lets the client write the request, but not yet read its answer.
                tokio::task::yield_now().await;
            }
            if number % 3 > 1 {
                site.ready("out");
            }
            site.crash();
            assert_eq!(commit.await.unwrap().len(), 1);
        }
        site.assert_empty("in");
        assert_numbered(&site.ok("recv out --follow --timeout 0s"), 0..12);
    });
}

#[test]
fn rollback_or_drop_stores_nothing_and_returns_the_delivery() {
    with_client(Mesh::single(), async |site, client| {
        client.send("in", "order").await.unwrap();
        move_to_out(&client, take(&client).await).rollback();
        drop(move_to_out(&client, take(&client).await));
        assert_eq!(take(&client).await.attempt(), 3);
        site.assert_empty("out");
        assert_eq!(client.transaction().commit().await.unwrap(), []);
    });
}

#[test]
fn large_batches_are_stored_in_bodies_that_can_be_read_back() {
    with_client(Mesh::single(), async |site, client| {
        let topic = "t".repeat(1024);
        client.add_subscription(topic.as_str(), "long", None).await.unwrap();
        let tiny = futures_util::stream::repeat("x").take(BATCH);
        client.publish_all(topic.as_str(), tiny).await.unwrap().try_collect::<Vec<_>>().await.unwrap();
        let (to, messages) = ("many".parse().unwrap(), vec![vec![b'x'; 4000].into(); BATCH]);
        let batch =
            Batch { to, options: Default::default(), pipeline: None, messages, dedup_ids: Vec::new() };
        client.commit_for_door(DoorTransaction { sends: vec![batch], ..Default::default() }).await.unwrap();
        site.crash();
        assert_eq!(
            ["long", "many"].map(|it| site.ok(&format!("recv {it} --count {BATCH}")).lines().count()),
            [BATCH; 2]
        );
    });
}

#[test]
fn lapsed_lease_aborts_the_transaction() {
    with_client(Mesh::single(), async |site, client| {
        client.send("in", "kept").await.unwrap();
        client.send("in", "lapsing").await.unwrap();
        let mut transaction = move_to_out(&client, take(&client).await);
        let mut brief = client.consume("in").lease(Duration::from_millis(1)).count(1).await.unwrap();
        transaction.ack(brief.try_next().await.unwrap().unwrap());
        take(&client).await.ack().await.unwrap();

        assert!(matches!(transaction.commit().await, Err(Error::Lapsed)));
        assert_eq!(take(&client).await.body(), "kept");
        site.assert_empty("out");
    });
}

#[test]
fn refused_send_aborts_the_transaction() {
    with_client(site_with_a_small_queue(), async |site, client| {
        client.send("in", "order").await.unwrap();
        let mut transaction = move_to_out(&client, take(&client).await);
        (0..11).for_each(|_| transaction.add(client.send("small", "x")));
        assert!(matches!(transaction.commit().await, Err(Error::Full(_))));
        assert_eq!(take(&client).await.attempt(), 2);

        let send = || client.send("out", "x");
        for (sends, expected) in [
            (vec![send(), send().dedup_id("a")], Invalid::DedupInTransaction),
            (vec![send(), send().qos(Qos::BestEffort)], Invalid::BestEffort),
            ((0..=BATCH).map(|_| send()).collect(), Invalid::TransactionTooLarge),
            ((0..2).map(|_| client.send("out", vec![0; BODY])).collect(), Invalid::TransactionTooLarge),
        ] {
            let mut transaction = client.transaction();
            sends.into_iter().for_each(|send| transaction.add(send));
            assert!(
                matches!(transaction.commit().await, Err(Error::Invalid(invalid)) if invalid == expected)
            );
        }
        site.assert_empty("small");
        site.assert_empty("out");
    });
}
