//! Tests of topics: subscriptions, filters, and retained and superseded values.

use waypost_mcl::{Options, Priority};
use waypost_sim::ledger::{Serial, filter_for};
use waypost_sim::world::{Command, Line};

use crate::mesh::{Mesh, secs};

const LIST: (usize, usize) = (1, 50_000);

fn retain(options: &mut Options) {
    options.retain = true;
}

impl Mesh {
    fn retained(&mut self, site: &str) -> Vec<Serial> {
        self.world.command(self.node(site), Command::ListRetained);
        self.world.run_for(secs(1));
        self.world.ledger().retained_at(&site.parse().unwrap())
    }
}

#[test]
fn filters_apply_at_origin_and_overlaps_give_one_copy() {
    let mut mesh = Mesh::of("hq-hub a-hub b-hub");
    mesh.subscribe("a", "in", "prices.*", Some(filter_for(0)));
    mesh.subscribe("a", "in", "#", Some(filter_for(0)));
    mesh.subscribe("b", "in", "prices.milk", Some(filter_for(1)));
    mesh.world.run_for(secs(5));
    mesh.world.keep_hops();
    let messages = mesh.publish("hq", "prices.milk", (3, 100), |_| {});
    mesh.settles_within(5);
    let crossings: Vec<_> = messages.iter().map(|&message| mesh.crossings(message).join(" ")).collect();
    assert_eq!(crossings, ["hq>hub hub>a", "hq>hub hub>b", ""]);
}

#[test]
fn offline_publisher_uses_last_known_subscriptions() {
    let mut mesh = Mesh::of("hq-shop");
    mesh.subscribe("shop", "in", "prices", None);
    mesh.world.run_for(secs(5));
    mesh.run_only(&["hq"]);
    let message = mesh.publish("hq", "prices", LIST, |_| {})[0];
    mesh.world.run_for(secs(1));
    mesh.run_only(&["hq", "shop"]);
    assert_eq!(mesh.receivers(message), ["in@shop"]);
}

#[test]
fn week_offline_sends_only_the_latest_value() {
    let mut mesh = Mesh::of("hq-hub shop-hub");
    mesh.subscribe("shop", "in", "prices", None);
    mesh.world.run_for(secs(5));
    mesh.cut("shop-hub");
    let before = mesh.bytes("shop-hub")[1];
    let mut lists = Vec::new();
    for _ in 0..7 {
        lists.extend(mesh.publish("hq", "prices", LIST, |options| options.supersede = true));
        mesh.world.run_for(secs(86_400));
    }
    for site in ["hq", "hub"] {
        let on_disk: usize =
            mesh.world.rows(mesh.node(site)).iter().map(|(key, row)| key.len() + row.len()).sum();
        assert!((50_000..60_000).contains(&on_disk), "{site} has {on_disk} bytes");
    }
    mesh.open("shop-hub", Line::default());
    mesh.settles_within(10);
    let carried = mesh.bytes("shop-hub")[1] - before;
    assert!((50_000..60_000).contains(&carried), "{carried} bytes");
    assert_eq!(Vec::from_iter(lists.iter().map(|&list| mesh.receivers(list).len())), [0, 0, 0, 0, 0, 0, 1]);
    assert_eq!((mesh.status("hq").dead, mesh.status("hq").stored_bytes), (0, 0));
}

#[test]
fn new_subscription_gets_retained_value_once() {
    let mut mesh = Mesh::of("hq-hub shop-hub");
    let last = mesh.publish("hq", "sun", (2, 100), retain)[1];
    mesh.world.run_for(secs(1));
    // Head office learns of both subscriptions at once.
    mesh.subscribe("shop", "first", "sun", None);
    mesh.subscribe("shop", "first", "#", None);
    mesh.world.run_for(secs(5));
    assert_eq!(mesh.retained("shop"), [last]);

    mesh.cut("hq-hub");
    mesh.subscribe("shop", "second", "sun", None);
    mesh.world.run_for(secs(5));
    assert_eq!(mesh.receivers(last), ["first@shop", "second@shop"], "from the shop's own copy");
    mesh.open("hq-hub", Line::default());
    mesh.world.run_for(secs(10));
    mesh.settles_within(10);
}

#[test]
fn late_older_value_does_not_replace_newer() {
    let mut mesh = Mesh::of("hq-shop");
    mesh.subscribe("shop", "in", "sun", None);
    mesh.world.run_for(secs(5));
    mesh.cut("hq-shop");
    let values = [Priority::VeryLow, Priority::VeryHigh].map(|priority| {
        mesh.publish("hq", "sun", LIST, |options| (options.retain, options.priority) = (true, Some(priority)))
            [0]
    });
    mesh.open("hq-shop", Line::default());
    mesh.settles_within(10);
    assert_eq!(mesh.retained("shop"), values[1..]);
}

#[test]
fn older_value_that_arrives_after_the_newer_has_expired_is_not_retained() {
    let mut mesh = Mesh::of("hq-shop hq-depot depot-shop");
    mesh.subscribe("shop", "in", "sun", None);
    mesh.world.run_for(secs(5));
    mesh.cut("depot-shop");
    let older = mesh.publish("hq", "sun", LIST, |options| {
        (options.retain, options.route.via) = (true, vec!["depot".parse().unwrap()]);
        options.route.max_hops = Some(2);
    });
    let newer =
        mesh.publish("hq", "sun", LIST, |options| (options.retain, options.ttl) = (true, Some(secs(30))));
    mesh.world.run_for(secs(60));
    assert_eq!([older[0], newer[0]].map(|value| mesh.receivers(value).len()), [0, 1]);
    mesh.open("depot-shop", Line::default());
    mesh.settles_within(60);
    assert_eq!((mesh.receivers(older[0]).len(), mesh.retained("shop")), (1, vec![]));
}

#[test]
fn retained_value_cannot_be_cancelled() {
    let mut mesh = Mesh::of("hq-shop");
    let value = mesh.publish("hq", "sun", LIST, retain)[0];
    mesh.world.run_for(secs(1));
    mesh.world.command(mesh.node("hq"), Command::Cancel(value));
    mesh.subscribe("shop", "in", "sun", None);
    mesh.world.run_for(secs(5));
    mesh.settles_within(5);
    assert_eq!(mesh.receivers(value), ["in@shop"]);
}

#[test]
fn temporary_subscription_ends_with_its_consumer() {
    let mut mesh = Mesh::of("hq-shop");
    mesh.subscribe("shop", "_display", "sun", None);
    mesh.world.run_for(secs(5));
    mesh.world.keep_hops();
    let seen = mesh.publish("hq", "sun", LIST, retain)[0];
    mesh.settles_within(5);
    mesh.cut("hq-shop");
    mesh.world.withdraw(mesh.node("shop"), &"_display".parse().unwrap());
    let late = mesh.publish("hq", "sun", LIST, |_| {})[0];
    mesh.world.run_for(secs(10));
    mesh.open("hq-shop", Line::default());
    mesh.world.run_for(secs(10));
    let unwanted = mesh.publish("hq", "sun", LIST, |_| {})[0];
    mesh.settles_within(5);
    assert_eq!(
        [seen, late, unwanted].map(|it| (mesh.crossings(it).len(), mesh.receivers(it).len())),
        [(1, 1), (1, 0), (0, 0)]
    );
    assert_eq!((mesh.status("hq").dead, mesh.status("shop").stored_bytes), (0, 0));
}
