//! Tests that a leaf pays nothing for other leaves, and still reaches them by name, topic and service.

use waypost_core::QueueSettings;
use waypost_mcl::{Options, Qos, ReplyTo, State, Subscription};
use waypost_sim::ledger::{Serial, filter_for};
use waypost_sim::world::{Backup, Command, Line};

use crate::mesh::{Mesh, secs};

const SMALL: (usize, usize) = (1, 100);
const DAY: u64 = 86_400;

/// The relays `hub` and `hq`, and so many leaves on the hub. Each shop subscribes its queue `in` to the news and to its
/// own prices, and `shop2` offers the service `jobs`.
fn chain(shops: usize) -> Mesh {
    let links: String = (1..=shops).map(|shop| format!("shop{shop}-hub ")).collect();
    let mut mesh = Mesh::with(&format!("hq-hub {links}"), |site| {
        site.leaf = site.name.as_str().starts_with("shop");
        let service = site.name.as_str() == "shop2";
        site.settings.queues.insert("jobs".parse().unwrap(), QueueSettings { service, ..Default::default() });
    });
    for shop in (1..=shops).map(|shop| format!("shop{shop}")) {
        mesh.subscribe(&shop, "in", "news.#", None);
        mesh.subscribe(&shop, "in", &format!("prices.{shop}"), None);
    }
    mesh.subscribe("hq", "in", "sales.*", None);
    mesh.world.run_for(secs(10));
    mesh
}

/// A chain of three shops, in which the first has lost its link before it has sent anything.
fn cut_off() -> Mesh {
    let mut mesh = chain(3);
    mesh.cut("shop1-hub");
    mesh.world.run_for(secs(1));
    mesh
}

/// Cuts the power at the first shop once it has accepted its messages, and then brings it and its link back.
fn come_back(mesh: &mut Mesh) {
    mesh.world.run_for(secs(1));
    mesh.world.crash(mesh.node("shop1"));
    mesh.world.start(mesh.node("shop1"));
    mesh.open("shop1-hub", Line::default());
    mesh.settles_within(60);
}

/// The number of rows at a site, and their bytes.
fn stored(mesh: &Mesh, site: &str) -> (usize, usize) {
    let rows = mesh.world.rows(mesh.node(site));
    (rows.len(), rows.iter().map(|(key, value)| key.len() + value.len()).sum())
}

fn is_accepted(mesh: &Mesh, message: Serial) -> bool {
    mesh.world.ledger().entry(message).accepted.is_some()
}

#[test]
fn what_a_leaf_receives_and_stores_does_not_grow_with_other_leaves() {
    let cost = |shops| {
        let mut mesh = chain(shops);
        let sent =
            ["sales.shop1", "prices.shop2"].map(|topic| mesh.publish("shop1", topic, SMALL, |_| {})[0]);
        mesh.send("shop1", "orders@shop3", 1);
        mesh.send("shop1", "jobs@any", 1);
        mesh.settles_within(60);
        assert_eq!(sent.map(|message| mesh.receivers(message)), [["in@hq"], ["in@shop2"]]);
        for shop in (1..=shops).map(|shop| format!("shop{shop}")) {
            mesh.cut(&format!("{shop}-hub"));
            mesh.subscribe(&shop, "in", &format!("*.offers.{shop}"), None);
            mesh.world.run_for(secs(1));
            mesh.open(&format!("{shop}-hub"), Line::default());
        }
        mesh.world.run_for(secs(7200));
        (mesh.bytes("shop1-hub")[1], stored(&mesh, "shop1"))
    };
    // A page of the hub's links lists up to 32 leaves, so that is where a leaf's cost stops growing.
    let [(few_received, (few_rows, few_bytes)), (received, (rows, bytes))] = [32, 256].map(cost);
    println!(
        "received {few_received} and {received}; rows {few_rows} and {rows}; stored {few_bytes} and {bytes}"
    );
    // The other shops are on the same page as each other or not, and their names are longer.
    assert!(received < few_received + 4096 && rows <= few_rows + 1 && bytes < few_bytes + 2048);
}

#[test]
fn first_publication_while_cut_off_reaches_other_leaves_in_order() {
    let mut mesh = cut_off();
    let news = mesh.publish("shop1", "news.today", (3, 100), |_| {});
    let direct = mesh.send("shop1", "in@shop2", 2);
    let prices = mesh.publish("shop1", "prices.shop2", SMALL, |_| {});
    let file = mesh.send_file("shop1", "news.film", 5, |_| {});
    mesh.world.run_for(secs(1));
    assert_eq!(mesh.receivers(news[0]), ["in@shop1"], "the copy for its own site does not wait");
    assert_eq!(mesh.trace("shop1", news[0]).state, State::Waiting);
    come_back(&mut mesh);
    for message in news.iter().chain([&file]) {
        assert_eq!(mesh.receivers(*message), ["in@shop1", "in@shop2", "in@shop3"]);
    }
    assert_eq!((mesh.delivered(&direct), mesh.receivers(prices[0])), (2, vec!["in@shop2".to_owned()]));
    assert!(mesh.world.ledger().entries().all(|(_, entry)| !entry.out_of_order));
}

#[test]
fn topic_that_no_other_leaf_subscribes_to_is_not_held_back() {
    let mut mesh = cut_off();
    mesh.subscribe("shop1", "till", "till.#", None);
    mesh.open("shop1-hub", Line::default());
    mesh.world.run_for(secs(10));
    mesh.cut("shop1-hub");
    let message = mesh.publish("shop1", "till.opened", SMALL, |_| {})[0];
    mesh.world.run_for(secs(1));
    assert_eq!((mesh.receivers(message), mesh.status("shop1").outbox), (vec!["till@shop1".to_owned()], 0));
}

#[test]
fn service_and_all_are_reached_after_being_cut_off() {
    let mut mesh = cut_off();
    let request = mesh.send_with("shop1", "jobs@any", 1, |it| it.reply_to = Some(ReplyTo::Caller))[0];
    let notice = mesh.send("shop1", "notices@all", 1)[0];
    come_back(&mut mesh);
    assert!(mesh.world.ledger().entry(request).answered.is_some());
    assert_eq!(
        mesh.receivers(notice),
        ["hq", "hub", "shop1", "shop2", "shop3"].map(|it| format!("notices@{it}"))
    );
}

#[test]
fn first_strict_or_best_effort_message_waits_for_the_answer() {
    let mut mesh = chain(3);
    let strict = |options: &mut Options| options.strict = true;
    let named = mesh.send_with("shop1", "orders@shop3", 1, strict);
    let served = mesh.send_with("shop1", "jobs@any", 1, strict);
    let published = mesh.publish("shop1", "prices.shop2", SMALL, strict)[0];
    let unheard = mesh.publish("shop1", "prices.nowhere", SMALL, strict)[0];
    let hurried = mesh.publish("shop3", "prices.shop1", SMALL, |it| it.qos = Some(Qos::BestEffort))[0];
    mesh.settles_within(60);
    assert_eq!((mesh.delivered(&named), mesh.delivered(&served)), (1, 1));
    assert_eq!([published, hurried].map(|message| mesh.receivers(message)), [["in@shop2"], ["in@shop1"]]);
    assert!(!is_accepted(&mesh, unheard));
}

#[test]
fn deferred_message_can_be_cancelled_and_expires() {
    let mut mesh = cut_off();
    let published = mesh.publish("shop1", "prices.shop2", (2, 100), |_| {});
    let direct = mesh.send("shop1", "in@shop3", 2);
    let brief = mesh.send_with("shop1", "in@shop3", 1, |options| options.ttl = Some(secs(5)))[0];
    mesh.world.run_for(secs(10));
    for message in [published[0], direct[0]] {
        mesh.world.command(mesh.node("shop1"), Command::Cancel(message));
    }
    come_back(&mut mesh);
    assert_eq!([0, 1].map(|nth| mesh.receivers(published[nth]).len()), [0, 1]);
    assert_eq!([direct[0], direct[1], brief].map(|message| mesh.delivered(&[message])), [0, 1, 0]);
    assert_eq!(mesh.status("shop1").dead, 1);
}

#[test]
fn later_subscriber_at_another_leaf_gets_publications_and_retained_values() {
    let mut mesh = chain(3);
    let value = mesh.publish("shop1", "weather.now", SMALL, |options| options.retain = true)[0];
    mesh.publish("shop1", "prices.shop2", SMALL, |_| {});
    // The interest in a retained value outlasts any other.
    mesh.world.run_for(secs(20 * DAY));
    mesh.subscribe("shop3", "more", "prices.*", None);
    mesh.world.run_for(secs(10));
    mesh.cut("shop1-hub");
    let message = mesh.publish("shop1", "prices.shop2", SMALL, |it| it.strict = true)[0];
    come_back(&mut mesh);
    assert_eq!(mesh.receivers(message), ["in@shop2", "more@shop3"]);
    mesh.world.run_for(secs(40 * DAY));
    mesh.subscribe("shop2", "more", "weather.#", None);
    mesh.world.run_for(secs(10));
    assert_eq!(mesh.receivers(value), ["more@shop2"]);
}

#[test]
fn deferred_value_that_fails_a_filter_withdraws_the_one_before() {
    let mut mesh = chain(2);
    mesh.subscribe("shop2", "some", "weather", Some(filter_for(0)));
    mesh.world.run_for(secs(10));
    mesh.cut("shop1-hub");
    let values =
        [(); 2].map(|()| mesh.publish("shop1", "weather", SMALL, |options| options.retain = true)[0]);
    come_back(&mut mesh);
    mesh.world.command(mesh.node("shop2"), Command::ListRetained);
    mesh.world.run_for(secs(1));
    assert_eq!(values.map(|value| mesh.receivers(value).len()), [1, 0]);
    assert_eq!(mesh.world.ledger().retained_at(&"shop2".parse().unwrap()), []);
}

#[test]
fn publisher_on_many_topics_still_reaches_a_new_subscriber() {
    let mut mesh = chain(3);
    for number in 0..100 {
        mesh.publish("shop1", &format!("prices.item{number}"), SMALL, |_| {});
    }
    mesh.world.run_for(secs(10));
    mesh.subscribe("shop2", "more", "prices.item500", None);
    mesh.world.run_for(secs(10));
    mesh.cut("shop1-hub");
    let message = mesh.publish("shop1", "prices.item500", SMALL, |options| options.strict = true)[0];
    come_back(&mut mesh);
    assert_eq!(mesh.receivers(message), ["more@shop2"]);
}

#[test]
fn leaf_hears_of_the_rollback_of_a_leaf_that_it_sent_to_long_ago() {
    let mut mesh = chain(3);
    mesh.send("shop1", "orders@shop3", 5);
    mesh.world.run_for(secs(60 * DAY));
    mesh.world.restore(mesh.node("shop3"), &Backup::default());
    mesh.world.start(mesh.node("shop3"));
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.status("shop1").losses.iter().map(|loss| loss.messages).sum::<u64>(), 5);
}

#[test]
fn events_of_a_leaf_reach_a_subscriber_at_another_leaf() {
    let mut mesh = chain(3);
    let pattern = "waypost.link.down".parse().unwrap();
    mesh.world.command(
        mesh.node("shop2"),
        Command::Subscribe(Subscription::new("events".parse().unwrap(), pattern, None)),
    );
    mesh.world.run_for(secs(10));
    mesh.cut("shop1-hub");
    mesh.world.run_for(secs(10));
    assert_eq!(mesh.status("shop1").outbox, 1);
}

#[test]
fn leaf_forgets_what_it_fetched_for_a_listing() {
    let mut mesh = chain(20);
    // The table of records is the first, and its keys end with the page. Pages of advertisements start at 512.
    let is_advertising = |key: &[u8]| key[0] == 1 && key[key.len() - 2] >= 2;
    let records = |mesh: &Mesh| {
        mesh.world.rows(mesh.node("shop1")).iter().filter(|(key, _)| is_advertising(key)).count()
    };
    let before = records(&mesh);
    mesh.world.command(mesh.node("shop1"), Command::ListSites);
    mesh.world.run_for(secs(60));
    assert_eq!(records(&mesh), before + 20, "a page from each other shop, and the hub's page of names");
    mesh.world.run_for(secs(2 * DAY));
    assert_eq!(records(&mesh), before);
    let message = mesh.publish("shop1", "prices.shop9", SMALL, |_| {})[0];
    mesh.settles_within(60);
    assert_eq!(mesh.receivers(message), ["in@shop9"]);
}

#[test]
fn stick_from_a_relay_answers_in_place_of_a_link() {
    let mut mesh = cut_off();
    let message = mesh.publish("shop1", "prices.shop2", SMALL, |_| {})[0];
    for (from, to) in [("hub", "shop1"), ("shop1", "hub")] {
        let stick = mesh.world.export(mesh.node(from), &to.parse().unwrap());
        mesh.world.run_for(secs(10));
        mesh.world.import(mesh.node(to), stick, |_| true);
        mesh.world.run_for(secs(10));
    }
    assert_eq!(mesh.receivers(message), ["in@shop2"]);
}
