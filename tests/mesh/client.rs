//! Tests the Rust client against real agents: pipelines, consumers, calls and reconnection.

use std::sync::mpsc::sync_channel;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use waypost_mcl::limits::BODY;
use waypost_mcl::{Client, Content, Delivery, Error, Event, Failure, Full, Invalid, Priority};

use crate::harness::{Mesh, next, numbers, with_client};
use crate::messages::site_with_a_small_queue;

#[test]
fn pipeline_and_consumer_survive_crashes_without_loss_or_duplicates() {
    const COUNT: usize = 200_000;
    with_client(Mesh::single(), async |site, client| {
        let (mut pipeline, mut ids) = (client.send_all("work", numbers(COUNT)).await.unwrap(), Vec::new());
        while let Some(id) = pipeline.try_next().await.unwrap() {
            ids.push(id);
            if ids.len() % 40_000 == 1 {
                site.kill();
                site.start();
            }
        }
        assert_eq!((ids.len(), site.ready("work")), (COUNT, COUNT as u64));

        let mut consumer = client.consume("work").prefetch(2000).await.unwrap();
        let held = next(&mut consumer).await;
        for (number, id) in ids.iter().enumerate().skip(1) {
            let delivery = next(&mut consumer).await;
            assert_eq!((&delivery.message().id, delivery.body()), (id, &number.to_string().into()));
            if number % 40_000 == 1 {
                site.kill();
                site.start();
            }
            delivery.ack();
        }
        held.ack().await.unwrap();
        client.close().await.unwrap();
        site.assert_empty("work");
    });
}

#[test]
fn full_queue_blocks_no_other_and_dropped_send_is_withdrawn() {
    with_client(site_with_a_small_queue(), async |site, client| {
        let mut pipeline = client.send_all("small", numbers(usize::MAX)).await.unwrap();
        assert_eq!(pipeline.by_ref().take(10).try_collect::<Vec<_>>().await.unwrap().len(), 10);
        client.send("other", "passes").await.unwrap();

        let refused = client.send("small", "late").timeout(Duration::from_millis(20)).await;
        assert!(matches!(refused, Err(Error::Full(Full::QueueMessages(_, 10)))), "{refused:?}");
        assert!(client.send("small", "dropped").into_future().now_or_never().is_none());
        drop(pipeline);
        client.status().await.unwrap();

        site.ok("recv small --count 10");
        site.assert_empty("small");
    });
}

#[test]
fn pipeline_yields_earlier_ids_then_stops_at_an_invalid_message() {
    with_client(Mesh::single(), async |site, client| {
        let bodies = stream::iter([vec![1], vec![0; BODY], vec![0; BODY + 1], vec![4]]);
        let results: Vec<_> = client.send_all("work", bodies).await.unwrap().collect().await;
        assert!(matches!(results[..], [Ok(_), Ok(_), Err(Error::Invalid(Invalid::BodyTooLarge(_)))]));
        assert_eq!(site.ready("work"), 2);

        assert!(matches!(client.send("no queue", "x").await, Err(Error::Address(_))));
        assert!(matches!(client.send("work@hq", "x").via(["no site"]).await, Err(Error::Name(_))));
        assert!(matches!(client.consume("work").lease(Duration::ZERO).await, Err(Error::Invalid(_))));
    });
}

#[test]
fn prefetched_but_unseen_messages_cost_no_attempt() {
    with_client(Mesh::single(), async |site, client| {
        site.send_numbered("work", 0..3);
        let mut consumer = client.consume("work").prefetch(10).await.unwrap();
        drop(next(&mut consumer).await);
        drop(consumer);

        let mut consumer = client.consume("work").count(3).lease(Duration::from_secs(3600)).await.unwrap();
        let deliveries: Vec<_> = consumer.by_ref().try_collect().await.unwrap();
        let mut attempts: Vec<_> = deliveries.iter().map(Delivery::attempt).collect();
        attempts.sort_unstable();
        assert_eq!(attempts, [1, 1, 2]);

        let lease = deliveries[0].lease().clone();
        drop(deliveries);
        let (first, second) = (client.ack(&lease), client.ack(&lease));
        assert!(matches!((first.await, second.await), (Ok(()), Err(Error::Lapsed))));
        assert_eq!((site.ready("work"), site.leased("work")), (0, 2));
    });
}

#[test]
fn outcome_reaches_a_handler_and_a_poller_in_another_client() {
    let [shop, hq] = Mesh::line(["shop", "hq"]);
    with_client(shop, async |shop, caller| {
        let good = caller.call("work@hq", "good").priority(Priority::High).header("k", "v").await.unwrap();
        let bad = caller.call("work@hq", "bad").await.unwrap();
        let handled = bad.on_outcome(|outcome| outcome.unwrap_err());
        assert!(good.try_get().await.unwrap().is_none());
        assert!(matches!(good.wait().timeout(Duration::from_millis(10)).await, Err(Error::TimedOut)));

        let mut requests = Client::connect(&hq.dir).await.unwrap().consume("work").await.unwrap();
        let request = next(&mut requests).await;
        assert_eq!(
            (request.message().priority, request.message().content.header("k")),
            (Priority::High, Some("v"))
        );
        request.reply(Content::from("fine").with_header("by", "hq")).await.unwrap();
        next(&mut requests).await.reject("no good").await.unwrap();

        assert!(matches!(handled.await.unwrap(), Error::Failed(Failure::Rejected(why)) if why == "no good"));
        caller.close().await.unwrap();
        assert!(matches!(good.wait().await, Err(Error::Closed)));
        let reply = Client::connect(&shop.dir).await.unwrap().poller(good.id().clone()).wait().await.unwrap();
        assert_eq!((&reply.body()[..], reply.content.header("by")), (&b"fine"[..], Some("hq")));
    });
}

#[test]
fn agent_outage_is_reported_by_events_and_errors() {
    with_client(Mesh::single(), async |site, _| {
        let (report, events) = sync_channel(8);
        let client =
            Client::connect(&site.dir).on_event(move |event| report.send(event).unwrap()).await.unwrap();
        site.kill();
        assert!(matches!(Client::connect(&site.dir).await, Err(Error::NoAgent { .. })));
        let soon = Duration::from_millis(20);
        assert!(matches!(client.status().timeout(soon).await, Err(Error::AgentAway)));
        assert!(matches!(client.send("work", "never").timeout(soon).await, Err(Error::AgentAway)));

        site.start();
        client.send("work", "later").await.unwrap();
        assert_eq!(events.try_iter().collect::<Vec<_>>(), [Event::Lost, Event::Regained]);
        assert_eq!(site.ok("recv work --follow --timeout 0s"), "later");
    });
}

#[test]
fn prefetch_is_limited_in_bytes() {
    with_client(Mesh::single(), async |_, client| {
        let mut consumer = client.consume("q").prefetch(1000).await.unwrap();
        for _ in 0..10 {
            client.send("q", "small").await.unwrap();
            next(&mut consumer).await.ack().await.unwrap();
        }
        for _ in 0..20 {
            client.send("q", vec![0; 1 << 20]).await.unwrap();
        }
        assert_eq!(client.status().await.unwrap().queues[0].leased, 8);
        for _ in 0..20 {
            next(&mut consumer).await.ack();
        }
    });
}
