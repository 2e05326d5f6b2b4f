//! Tests that a leaf pays nothing for other leaves, is kept apart from them, and reaches those that its config names.

use waypost_core::{QueueSettings, Rule, Settings, Sites, TopicSettings};
use waypost_mcl::{Failure, Options, Qos, ReplyTo, State, Subscription};
use waypost_sim::ledger::Serial;
use waypost_sim::world::{Backup, Command, Line};

use crate::mesh::{Mesh, secs};

const SMALL: (usize, usize) = (1, 100);
const DAY: u64 = 86_400;

fn sites(patterns: &[&str]) -> Sites {
    Sites(Some(patterns.iter().map(|&pattern| pattern.into()).collect()))
}

fn queue<'a>(settings: &'a mut Settings, name: &str) -> &'a mut QueueSettings {
    settings.queues.entry(name.parse().unwrap()).or_default()
}

/// Has a leaf publish to these leaves, and choose them for the service `jobs` and for `notices@all`.
pub(crate) fn give_to(settings: &mut Settings, patterns: &[&str]) {
    let (pattern, allow_to) = ("#".parse().unwrap(), sites(patterns));
    settings.topics.push(TopicSettings { pattern, allow_from: Sites(None), allow_to: allow_to.clone() });
    ["jobs", "notices"].into_iter().for_each(|name| queue(settings, name).allow_to = allow_to.clone());
}

/// Has a leaf take messages into every permanent queue from every site.
pub(crate) fn take_from_all(settings: &mut Settings) {
    settings
        .queue_patterns
        .push(("*".into(), QueueSettings { allow_from: sites(&["*"]), ..Default::default() }));
    ["jobs", "notices"].into_iter().for_each(|name| queue(settings, name).allow_from = sites(&["*"]));
}

/// The relays `hub` and `hq`, and so many leaves on the hub, whose settings `adjust` changes. Each shop subscribes its
/// queue `in` to the news and to its own prices, and `shop2` offers the service `jobs`.
fn chain(shops: usize, adjust: impl Fn(&mut Settings)) -> Mesh {
    let links: String = (1..=shops).map(|shop| format!("shop{shop}-hub ")).collect();
    let mut mesh = Mesh::with(&format!("hq-hub {links}"), |site| {
        site.leaf = site.name.as_str().starts_with("shop");
        queue(&mut site.settings, "jobs").service = site.name.as_str() == "shop2";
        if site.leaf {
            adjust(&mut site.settings);
        }
    });
    for shop in (1..=shops).map(|shop| format!("shop{shop}")) {
        mesh.subscribe(&shop, "in", "news.#", None);
        mesh.subscribe(&shop, "in", &format!("prices.{shop}"), None);
    }
    mesh.subscribe("hq", "in", "sales.*", None);
    mesh.world.run_for(secs(10));
    mesh
}

/// A chain whose shops take every message, and give theirs to the sites that match these patterns.
fn open_chain(shops: usize, patterns: &[&str]) -> Mesh {
    chain(shops, |settings| {
        take_from_all(settings);
        give_to(settings, patterns);
    })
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
        let mut mesh = open_chain(shops, &["hq", "shop2"]);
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
fn leaves_are_kept_apart_by_default() {
    let mut mesh = chain(3, |_| {});
    // A leaf that has listed the sites knows every subscription and service, and still does not use them.
    mesh.world.command(mesh.node("shop1"), Command::ListSites);
    mesh.world.run_for(secs(10));
    let named =
        [mesh.send("shop1", "payments@shop2", 1)[0], mesh.send_file("shop1", "files@shop2", 5, |_| {})];
    let news = mesh.publish("shop1", "news.today", SMALL, |options| options.retain = true)[0];
    let notice = mesh.send("shop1", "notices@all", 1)[0];
    let from_hq = mesh.publish("hq", "news.today", SMALL, |_| {})[0];
    mesh.settles_within(60);
    for message in named {
        let trace = mesh.trace("shop1", message);
        assert_eq!(trace.why, Failure::NotAllowed.to_string());
    }
    assert_eq!(mesh.receivers(news), ["in@shop1"]);
    assert_eq!(mesh.receivers(notice), ["notices@hq", "notices@hub", "notices@shop1"]);
    assert_eq!(mesh.receivers(from_hq).len(), 3);

    let [from_leaf, from_relay] = ["shop1", "hq"].map(|site| mesh.send(site, "jobs@any", 1)[0]);
    mesh.world.run_for(secs(60));
    assert_eq!((mesh.trace("shop1", from_leaf).state, mesh.delivered(&[from_relay])), (State::Waiting, 1));
}

#[test]
fn publication_needs_the_consent_of_both_leaves() {
    let mut mesh = chain(3, |settings| give_to(settings, &["shop*"]));
    mesh.world.reload(mesh.node("shop2"), |settings| settings.topics[0].allow_from = sites(&["shop?"]));
    mesh.world.run_for(secs(1));
    let sent = [
        mesh.publish("shop1", "news.today", SMALL, |_| {})[0],
        mesh.send_file("shop1", "news.film", 5, |_| {}),
    ];
    mesh.settles_within(60);
    assert_eq!(sent.map(|message| mesh.receivers(message)), [["in@shop1", "in@shop2"]; 2]);
    assert_eq!(mesh.status("shop1").dead, 2, "shop3 has refused both");
}

#[test]
fn topic_opens_only_the_queues_that_subscribe_to_it() {
    let mut mesh = chain(2, |settings| {
        give_to(settings, &["shop*"]);
        settings.topics[0].allow_from = sites(&["*"]);
    });
    let rule = Rule { pattern: "in@shop2".into(), queue: "payments".parse().ok(), ..Rule::default() };
    mesh.world.reload(mesh.node("shop1"), |settings| settings.rules = vec![rule]);
    mesh.world.run_for(secs(1));
    let sent = mesh.publish("shop1", "prices.shop2", SMALL, |_| {})[0];
    mesh.world.run_for(secs(60));
    assert_eq!((mesh.receivers(sent).len(), mesh.status("shop1").dead), (0, 1));
}

#[test]
fn leaf_that_has_lost_its_store_takes_replies_only_from_relays() {
    let mut mesh = chain(2, take_from_all);
    ["shop2-hub", "hq-hub"].into_iter().for_each(|link| mesh.cut(link));
    for to in ["stock@shop2", "stock@hq"] {
        mesh.send_with("shop1", to, 1, |it| it.reply_to = Some(ReplyTo::Caller));
    }
    mesh.world.run_for(secs(10));
    mesh.world.restore(mesh.node("shop1"), &Backup::default());
    mesh.world.start(mesh.node("shop1"));
    ["shop2-hub", "hq-hub"].into_iter().for_each(|link| mesh.open(link, Line::default()));
    mesh.world.run_for(secs(60));
    assert_eq!(["shop2", "hq"].map(|site| mesh.status(site).dead), [1, 0]);
}

#[test]
fn leaf_takes_replies_to_its_own_requests_and_no_others() {
    let mut mesh = chain(3, |settings| queue(settings, "stock").allow_from = sites(&["*"]));
    let reply_to = |address: &str| Some(ReplyTo::Queue(address.parse().unwrap()));
    let own = [Some(ReplyTo::Caller), reply_to("answers@shop1")]
        .map(|reply_to| mesh.send_with("shop1", "stock@shop2", 1, |it| it.reply_to = reply_to.clone())[0]);
    mesh.settles_within(60);
    assert!(own.iter().all(|&request| mesh.world.ledger().entry(request).answered.is_some()));

    // Neither a leaf nor a relay may be used to answer into a queue of another leaf.
    let others = ["stock@shop2", "stock@hq"]
        .map(|to| mesh.send_with("shop3", to, 1, |it| it.reply_to = reply_to("answers@shop1"))[0]);
    mesh.world.run_for(secs(60));
    assert!(others.iter().all(|&request| mesh.world.ledger().entry(request).answered.is_none()));
    assert_eq!(["shop2", "hq"].map(|site| mesh.status(site).dead), [1, 1]);
}

#[test]
fn first_messages_of_an_offline_leaf_reach_the_leaves_that_its_config_names() {
    let mut mesh = open_chain(3, &["h*", "shop1", "shop2"]);
    mesh.cut("shop1-hub");
    mesh.world.crash(mesh.node("shop1"));
    mesh.world.start(mesh.node("shop1"));
    let news = mesh.publish("shop1", "news.today", SMALL, |options| options.strict = true)[0];
    let request = mesh.send_with("shop1", "jobs@any", 1, |it| it.reply_to = Some(ReplyTo::Caller))[0];
    let notice = mesh.send("shop1", "notices@all", 1)[0];
    mesh.world.run_for(secs(10));
    mesh.open("shop1-hub", Line::default());
    mesh.settles_within(60);
    assert_eq!(mesh.receivers(news), ["in@shop1", "in@shop2"]);
    assert!(mesh.world.ledger().entry(request).answered.is_some());
    assert_eq!(mesh.receivers(notice), ["hq", "hub", "shop1", "shop2"].map(|it| format!("notices@{it}")));
}

#[test]
fn message_waits_for_the_relay_to_describe_a_new_destination() {
    let mut mesh = chain(3, take_from_all);
    let strict = |options: &mut Options| options.strict = true;
    let named = mesh.send_with("shop1", "orders@shop3", 1, strict);
    let mistyped = mesh.send_with("shop1", "orders@shop9", 1, strict)[0];
    for shop in ["shop1", "shop3"] {
        mesh.world.reload(mesh.node(shop), |settings| give_to(settings, &["shop*"]));
    }
    let served = mesh.send_with("shop1", "jobs@any", 1, strict);
    let published = mesh.publish("shop1", "prices.shop2", SMALL, strict)[0];
    let hurried = mesh.publish("shop3", "prices.shop1", SMALL, |it| it.qos = Some(Qos::BestEffort))[0];
    mesh.settles_within(60);
    assert_eq!((mesh.delivered(&named), mesh.delivered(&served)), (1, 1));
    assert_eq!([published, hurried].map(|message| mesh.receivers(message)), [["in@shop2"], ["in@shop1"]]);
    assert!(!is_accepted(&mesh, mistyped));
}

#[test]
fn leaf_that_is_allowed_later_gets_retained_values() {
    let mut mesh = chain(3, take_from_all);
    let value = mesh.publish("shop1", "news.today", SMALL, |options| options.retain = true)[0];
    // The publisher knows the subscription of one leaf already, and has yet to hear of the other's.
    mesh.send("shop1", "orders@shop2", 1);
    mesh.settles_within(60);
    mesh.world.reload(mesh.node("shop1"), |settings| give_to(settings, &["shop*"]));
    mesh.world.run_for(secs(10));
    assert_eq!(mesh.receivers(value), ["in@shop1", "in@shop2", "in@shop3"]);
    mesh.world.run_for(secs(3 * DAY));
    mesh.subscribe("shop3", "more", "news.#", None);
    mesh.world.run_for(secs(10));
    assert!(mesh.receivers(value).contains(&"more@shop3".to_owned()));
}

#[test]
fn leaf_that_is_allowed_while_the_publisher_is_stopped_gets_retained_values() {
    let mut mesh = chain(2, take_from_all);
    let value = mesh.publish("shop1", "news.today", SMALL, |options| options.retain = true)[0];
    mesh.send("shop1", "orders@shop2", 1);
    mesh.settles_within(60);
    mesh.world.crash(mesh.node("shop1"));
    mesh.world.reload(mesh.node("shop1"), |settings| give_to(settings, &["shop*"]));
    mesh.world.start(mesh.node("shop1"));
    mesh.world.run_for(secs(10));
    assert_eq!(mesh.receivers(value), ["in@shop1", "in@shop2"]);
}

#[test]
fn leaf_hears_of_the_rollback_of_a_leaf_that_it_sent_to_long_ago() {
    let mut mesh = chain(3, take_from_all);
    mesh.send("shop1", "orders@shop3", 5);
    mesh.world.run_for(secs(3 * DAY));
    mesh.world.restore(mesh.node("shop3"), &Backup::default());
    mesh.world.start(mesh.node("shop3"));
    mesh.world.run_for(secs(60));
    assert_eq!(mesh.status("shop1").losses.iter().map(|loss| loss.messages).sum::<u64>(), 5);
}

#[test]
fn leaf_gets_the_events_of_only_those_sites_that_name_it() {
    let mut mesh = open_chain(3, &["*"]);
    let pattern = "waypost.link.down".parse().unwrap();
    let subscription = Subscription::new("events".parse().unwrap(), pattern, None);
    mesh.world.command(mesh.node("shop2"), Command::Subscribe(subscription));
    mesh.world
        .reload(mesh.node("shop3"), |settings| settings.topics[0].pattern = "waypost.#".parse().unwrap());
    mesh.world.run_for(secs(10));
    mesh.cut("shop2-hub");
    mesh.world.run_for(secs(10));
    ["shop1-hub", "shop3-hub"].into_iter().for_each(|link| mesh.cut(link));
    mesh.world.run_for(secs(10));
    assert_eq!(["hub", "shop1", "shop3"].map(|site| mesh.status(site).outbox), [0, 0, 1]);
}

#[test]
fn leaf_forgets_the_map_from_a_stick_at_its_next_connection() {
    let mut mesh = chain(70, |_| {});
    let records =
        |mesh: &Mesh| mesh.world.rows(mesh.node("shop1")).iter().filter(|(key, _)| key[0] == 1).count();
    let before = records(&mesh);
    mesh.cut("shop1-hub");
    let stick = mesh.world.export(mesh.node("hub"), &"shop1".parse().unwrap());
    mesh.world.run_for(secs(1));
    mesh.world.import(mesh.node("shop1"), stick, |_| true);
    mesh.world.run_for(secs(600));
    assert!(records(&mesh) > before + 2 * 69);
    mesh.open("shop1-hub", Line::default());
    mesh.world.run_for(secs(10));
    assert_eq!(records(&mesh), before + 2, "the hub's page of relays, and its page that lists this shop");
}

#[test]
fn leaf_forgets_what_it_fetched_for_a_listing() {
    let mut mesh = open_chain(20, &["shop9"]);
    // The table of records is the first, and its keys end with the page. Pages of advertisements start at 512.
    let is_advertising = |key: &[u8]| key[0] == 1 && key[key.len() - 2] >= 2;
    let records = |mesh: &Mesh| {
        mesh.world.rows(mesh.node("shop1")).iter().filter(|(key, _)| is_advertising(key)).count()
    };
    let before = records(&mesh);
    mesh.world.command(mesh.node("shop1"), Command::ListSites);
    mesh.world.run_for(secs(60));
    assert_eq!(records(&mesh), before + 19, "a page from 18 more shops, and the hub's page of names");
    mesh.world.run_for(secs(2 * DAY));
    assert_eq!(records(&mesh), before);
    let message = mesh.publish("shop1", "prices.shop9", SMALL, |_| {})[0];
    mesh.settles_within(60);
    assert_eq!(mesh.receivers(message), ["in@shop9"]);
}
