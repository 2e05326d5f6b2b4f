//! Tests that a site receives exactly the current advertisements of the sites that it follows.

use bytes::Bytes;
use waypost_routing::{AdvertisementChange, Feed};

use crate::network::{Network, name};

impl Network {
    fn advertise(&mut self, site: &str, advertisement: &str) {
        self.router(site).advertise(Bytes::copy_from_slice(advertisement.as_bytes()));
        self.wait(5);
    }

    /// The other sites' advertisements that `site` has, each as "site:text".
    fn advertisements(&mut self, site: &str) -> String {
        self.router(site).remote_advertisements().map(text).collect::<Vec<_>>().join(" ")
    }
}

fn text(news: AdvertisementChange) -> String {
    match news {
        AdvertisementChange::Added(site, advertisement) => {
            format!("{site}:{}", String::from_utf8_lossy(&advertisement))
        }
        AdvertisementChange::Removed(site, advertisement) => {
            format!("-{site}:{}", String::from_utf8_lossy(&advertisement))
        }
    }
}

#[test]
fn advertisement_of_a_relay_reaches_idle_leaves_and_leaves_that_join_later() {
    let mut net = Network::of("leaf1-a a-b");
    net.advertise("b", "milk");
    net.up("leaf2-a");
    assert_eq!([net.advertisements("leaf1"), net.advertisements("leaf2")], ["b:milk"; 2]);
}

#[test]
fn advertisement_of_a_leaf_reaches_the_leaves_that_follow_or_hold_it() {
    let mut net = Network::of("leaf1-a a-b leaf2-b leaf3-b");
    net.advertise("leaf1", "milk");
    net.router("b").follow(&name("leaf2"), Feed::Site(name("leaf1")));
    net.wait(5);
    assert_eq!([net.advertisements("leaf2"), net.advertisements("leaf3")], ["leaf1:milk", ""]);
    net.down("leaf2-b");
    net.up("leaf2-b");
    net.router("leaf1").withdraw_advertisement("milk".into());
    net.wait(5);
    assert_eq!(
        Vec::from_iter(net.router("leaf2").take_advertisement_changes().into_iter().map(text)),
        ["leaf1:milk", "-leaf1:milk"]
    );
}

#[test]
fn changing_one_advertisement_floods_one_page() {
    let mut net = Network::of("leaf-a");
    (0..500).for_each(|advertisement| net.router("a").advertise(advertisement.to_string().into()));
    net.wait(5);
    let heard = net.heard[&name("leaf")];
    net.router("a").withdraw_advertisement("7".into());
    net.wait(5);
    assert_eq!(
        (net.heard[&name("leaf")] - heard, net.router("leaf").remote_advertisements().count()),
        (1, 499)
    );
}

#[test]
fn leaf_finds_routes_when_it_has_only_the_advertisements_of_another_leaf() {
    let mut net = Network::of("leaf1-a leaf2-a");
    for feed in [Feed::ALL_LEAVES, Feed::Names] {
        net.router("a").follow(&name("leaf1"), feed);
    }
    net.advertise("leaf2", "milk");
    net.down("leaf1-a");
    net.stop("leaf1");
    assert_eq!(
        (net.route("leaf1", "a"), net.advertisements("leaf1")),
        ("a (down)".into(), "leaf2:milk".into())
    );
}

#[test]
fn wiped_site_withdraws_advertisements_that_only_a_leaf_remembers() {
    let mut net = Network::of("leaf-a a-b");
    for advertisement in ["one", "two", "three"] {
        net.advertise("a", advertisement);
        net.advertise("b", advertisement);
    }
    net.down("leaf-a");
    net.down("a-b");
    net.wipe("a");
    net.wipe("b");
    net.advertise("a", "new");
    net.up("a-b");
    net.up("leaf-a");
    assert_eq!(net.advertisements("leaf"), "a:new");
}
