//! Tests the Rust client's send options (acknowledgement levels, dedup ids, defaults) and its administration calls.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use waypost_mcl::{
    Ack, Cancelled, Content, Defaults, Error, Failure, Invalid, Priority, Qos, Refusal, State, Which,
};

use crate::harness::{Mesh, next, numbers, with_client};

const MOMENT: Duration = Duration::from_millis(100);
const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn pipeline_with_ack_delivered_yields_only_delivered_ids_across_crashes() {
    const COUNT: usize = 30_000;
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    with_client(shop, async |shop, client| {
        let mut pipeline = client.send_all("work@hq", numbers(COUNT)).ack(Ack::Delivered).await.unwrap();
        for number in 1..=COUNT {
            pipeline.try_next().await.unwrap().unwrap();
            if number % 20_000 == 1 {
                shop.crash();
                hq.crash();
                assert!(hq.ready("work") >= number as u64);
            }
        }
        assert!(pipeline.next().await.is_none());
        assert_eq!(hq.ready("work"), COUNT as u64);
    });
}

#[test]
fn unconfirmed_send_returns_an_id_that_can_be_confirmed_later() {
    let [mut hq, shop] = Mesh::line(["hq", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    with_client(shop, async |shop, client| {
        let timed_out = client.send("work@hq", "x").ack(Ack::Copied).timeout(MOMENT).await;
        let Err(Error::Unconfirmed(id)) = timed_out else { panic!("{timed_out:?}") };
        assert_eq!(client.trace(&id).await.unwrap().state, State::Waiting);
        assert!(client.ping("hq").await.unwrap().why.is_some());
        let failed = client.send("work@hq", "y").ack(Ack::Delivered).ttl(MOMENT).await;
        assert!(matches!(failed, Err(Error::Refused(Refusal::Failed(_, Failure::Expired)))), "{failed:?}");

        shop.crash();
        hq.start();
        client.confirm(&id, Ack::Delivered).await.unwrap();
        assert_eq!(hq.ready("work"), 1);
        assert_eq!(client.cancel(&id).await.unwrap(), Cancelled::TooLate);
        assert_eq!(client.ping("hq").await.unwrap().hops[0].site.as_str(), "hq");
    });
}

#[test]
fn dedup_ids_skip_duplicates_and_stop_at_a_conflict() {
    with_client(Mesh::single(), async |site, client| {
        let send = async |orders: &[(&str, &str)]| {
            let orders = stream::iter(orders).map(|(id, body)| Content::from(*body).with_header("id", *id));
            let sending =
                client.send_all("work", orders).dedup_by(|order| order.header("id").unwrap().into());
            sending.await.unwrap().collect::<Vec<_>>().await
        };
        let b = client.send("work", "2").header("id", "b").dedup_id("b").await.unwrap();
        site.crash();

        let ids = send(&[("a", "1"), ("b", "2"), ("c", "3"), ("a", "1"), ("b", "two"), ("d", "4")]).await;
        let [Ok(a), Ok(b_again), Ok(_), Ok(a_again), Err(conflict)] = &ids[..] else { panic!("{ids:?}") };
        assert_eq!((a_again, b_again), (a, &b));
        assert!(matches!(conflict, Error::Refused(Refusal::DedupConflict(id)) if *id == b));
        assert_eq!(site.ok("recv work --follow --timeout 0s --delimiter ,"), "2,1,3,");
    });
}

#[test]
fn defaults_fill_in_unset_options() {
    with_client(Mesh::single(), async |site, client| {
        client.add_defaults(Defaults::to("Alarm*").priority(Priority::VeryHigh));
        client.add_defaults(Defaults::to("*@solo").ttl(HOUR));
        client.add_defaults(Defaults::all().priority(Priority::Low).strict().max_hops(1));

        client.send("alarms", "x").await.unwrap();
        client.send("work", "x").await.unwrap();
        client.clone().send("own", "x").priority(Priority::High).await.unwrap();
        for (queue, priority) in [("alarms", "very-high"), ("work", "low"), ("own", "high")] {
            assert_eq!(site.json(&format!("recv {queue} --json"))["priority"], priority);
        }
        assert!(matches!(client.send("work@away", "x").await, Err(Error::Refused(Refusal::UnknownSite(_)))));
        let late = client.send("work", "x").delay(2 * HOUR).await;
        assert!(matches!(late, Err(Error::Invalid(Invalid::DueAfterExpiry))));
    });
}

#[test]
fn impossible_ack_level_is_refused_before_storing() {
    with_client(Mesh::single(), async |site, client| {
        let local = client.send("work@solo", "x").ack(Ack::Copied).await;
        assert!(matches!(local, Err(Error::Invalid(Invalid::CopyOfLocal))));
        let best_effort = client.send_all("work", numbers(1)).qos("best-effort").ack(Ack::Delivered).await;
        assert!(matches!(best_effort, Err(Error::Invalid(Invalid::BestEffort))));
        site.assert_empty("work");

        client.send("work", "fleeting").qos(Qos::BestEffort).await.unwrap();
        next(&mut client.consume("work").await.unwrap()).await.ack().await.unwrap();
        site.assert_empty("work");
    });
}

#[test]
fn client_delays_cancels_and_administers_messages() {
    with_client(Mesh::single(), async |site, client| {
        let due = SystemTime::now() + MOMENT;
        let never = client.call("work", "never").delay(HOUR).await.unwrap();
        client.send("work", "soon").at(due).await.unwrap();
        let soon = next(&mut client.consume("work").await.unwrap()).await;
        assert!(soon.body() == "soon" && SystemTime::now() >= due);
        let id = soon.message().id.clone();
        soon.reject("no").await.unwrap();
        assert_eq!(client.cancel(never.id()).await.unwrap(), Cancelled::Yes);
        site.crash();

        assert!(matches!(never.wait().await, Err(Error::Failed(Failure::Cancelled))));
        assert_eq!(client.replies().await.unwrap()[0].state, State::Cancelled);
        assert_eq!(client.forget_replies(Which::All).await.unwrap(), 1);

        assert_eq!(client.purge_dead(Which::Ids(Vec::new())).await.unwrap(), 0);
        let (dead_letter, message) = client.dead_letter(&id).await.unwrap();
        assert!(dead_letter.failure == Failure::Rejected("no".into()) && message.body() == "soon");
        assert_eq!(client.dead_letters(Which::All).await.unwrap().len(), 1);
        assert_eq!(client.retry_dead(Which::Ids(vec![id])).await.unwrap(), 1);

        client.send("work@slo", "mistyped").await.unwrap();
        assert_eq!(client.redirect("slo", "solo").await.unwrap(), 1);
        assert_eq!(client.delete_queue("work").await.unwrap(), 2);
        assert_eq!(client.status().await.unwrap().queues, []);
    });
}
