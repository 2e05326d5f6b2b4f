//! Boards: every site comes to hold what every other has posted, and nothing else.

use bytes::Bytes;
use waypost_routing::News;

use crate::network::{Network, name};

impl Network {
    fn post(&mut self, site: &str, notice: &str) {
        self.router(site).post(Bytes::copy_from_slice(notice.as_bytes()));
        self.wait(5);
    }

    /// What a site holds of the boards of others, as "site:notice".
    fn board(&mut self, site: &str) -> String {
        self.router(site).notices().map(text).collect::<Vec<_>>().join(" ")
    }
}

fn text(news: News) -> String {
    match news {
        News::Posted(site, notice) => format!("{site}:{}", String::from_utf8_lossy(&notice)),
        News::Removed(site, notice) => format!("-{site}:{}", String::from_utf8_lossy(&notice)),
    }
}

#[test]
fn a_notice_reaches_idle_leaves_and_those_that_come_later() {
    let mut net = Network::of("leaf1-a a-b leaf2-b");
    net.post("leaf1", "milk");
    net.up("leaf3-b");
    assert_eq!([net.board("leaf2"), net.board("leaf3")], ["leaf1:milk"; 2]);
    net.router("leaf1").unpost("milk".into());
    net.wait(5);
    assert_eq!(
        Vec::from_iter(net.router("leaf2").take_news().into_iter().map(text)),
        ["leaf1:milk", "-leaf1:milk"]
    );
}

#[test]
fn a_change_costs_one_page_however_many_there_are() {
    let mut net = Network::of("leaf-a");
    (0..500).for_each(|notice| net.router("a").post(notice.to_string().into()));
    net.wait(5);
    let heard = net.heard[&name("leaf")];
    net.router("a").unpost("7".into());
    net.wait(5);
    assert_eq!((net.heard[&name("leaf")] - heard, net.router("leaf").notices().count()), (1, 499));
}

#[test]
fn a_leaf_finds_ways_while_it_knows_another_by_its_board_alone() {
    let mut net = Network::of("leaf1-a leaf2-a");
    net.post("leaf2", "milk");
    net.down("leaf1-a");
    net.stop("leaf1");
    assert_eq!((net.way("leaf1", "a"), net.board("leaf1")), ("a (down)".into(), "leaf2:milk".into()));
}

#[test]
fn a_wiped_site_takes_back_its_notices_though_only_a_leaf_remembers_them() {
    let mut net = Network::of("leaf-a a-b");
    for notice in ["one", "two", "three"] {
        net.post("a", notice);
        net.post("b", notice);
    }
    net.down("leaf-a");
    net.down("a-b");
    net.wipe("a");
    net.wipe("b");
    net.post("a", "new");
    net.up("a-b");
    net.up("leaf-a");
    assert_eq!(net.board("leaf"), "a:new");
}
