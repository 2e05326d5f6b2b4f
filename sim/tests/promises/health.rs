//! Tests of fleet health queries: what a site learns about the others, and how much traffic that costs.

use std::num::NonZeroU64;
use std::sync::Arc;

use waypost_core::{Sites, TopicSettings};
use waypost_mcl::Budget;
use waypost_mcl::health::{Condition, Fleet, FleetSite, FleetTargets, LinkState};
use waypost_routing::Timetable;
use waypost_sim::world::{Command, Line, LinkNo, LinkSpec};

use crate::mesh::{Mesh, secs};

impl Mesh {
    /// Has `site` query `whom`, and returns what it knows of the fleet 10 ms later. A leaf is given the time to ask
    /// for the names of the sites, the first time.
    fn look(&mut self, site: &str, whom: FleetTargets) -> Fleet {
        self.world.command(self.node(site), Command::AskHealth(whom));
        self.world.run_for(secs(1) / 100);
        if self.world.fleet(self.node(site)).is_none() {
            self.world.run_for(secs(1));
        }
        self.world.fleet(self.node(site)).unwrap().clone()
    }

    /// Has `site` query the sites that are due, and returns what it knows of the fleet two seconds later.
    fn survey(&mut self, site: &str) -> Fleet {
        self.look(site, FleetTargets::Due);
        self.world.run_for(secs(2));
        self.look(site, FleetTargets::Nobody)
    }

    /// Sends to the queue `orders`, and withdraws the consumer that the world would give it.
    fn send_unread(&mut self, from: &str, to: &str, count: usize) {
        self.send(from, &format!("orders@{to}"), count);
        self.world.withdraw(self.node(to), &"orders".parse().unwrap());
    }

    fn add_link(&mut self, [from, to]: [&str; 2], adjust: impl FnOnce(&mut LinkSpec)) -> LinkNo {
        let mut spec = LinkSpec::new([self.node(from), self.node(to)], 1);
        adjust(&mut spec);
        let link = self.world.add_link(spec);
        self.world.open(link, [Line::default(); 2]);
        self.world.run_for(secs(10));
        link
    }
}

fn row<'a>(fleet: &'a Fleet, site: &str) -> &'a FleetSite {
    fleet.sites.iter().find(|row| row.site.as_str() == site).unwrap()
}

fn kinds<'a>(fleet: &'a Fleet, site: &str) -> Vec<&'a str> {
    row(fleet, site).health.iter().flat_map(|health| &health.findings).map(|finding| &*finding.kind).collect()
}

/// The sites whose condition is not `Ok`, in the fleet's order.
fn troubled(fleet: &Fleet) -> Vec<(&str, Condition)> {
    let rows = fleet.sites.iter().filter(|row| row.condition != Condition::Ok);
    rows.map(|row| (row.site.as_str(), row.condition)).collect()
}

#[test]
fn unhealthy_sites_are_found_among_300() {
    let hubs = (0..6).map(|hub| format!("hub{hub}-hq"));
    let links = Vec::from_iter(hubs.chain((0..293).map(|shop| format!("shop{shop}-hub{}", shop % 6))));
    let mut mesh = Mesh::with(&links.join(" "), |spec| {
        spec.leaf = spec.name.as_str().starts_with("shop");
        let (pattern, allow_to) =
            ("waypost.health".parse().unwrap(), Sites(Some(vec!["hq".into(), "shop0".into()])));
        spec.settings.topics.push(TopicSettings { pattern, allow_from: Sites(None), allow_to });
    });
    mesh.send_unread("hq", "shop7", 3);
    mesh.send("shop8", "orders@hx", 1);
    mesh.cut("shop9-hub3");
    mesh.world.stop(mesh.node("hub5"));
    mesh.world.run_for(secs(90));

    for asker in ["hq", "shop0"] {
        let fleet = mesh.survey(asker);
        assert_eq!((fleet.asking, fleet.sites.len(), fleet.links.len()), (0, 300, 299), "{asker}");
        let troubled = troubled(&fleet);
        let (causes, effects) = troubled.split_at(4);
        let (unreachable, warning) = (Condition::Unreachable, Condition::Warning);

        let expected =
            [("hub5", unreachable), ("shop9", unreachable), ("shop7", warning), ("shop8", warning)];
        assert_eq!(causes, expected, "{asker}");
        assert_eq!(effects.iter().map(|it| it.1).collect::<Vec<_>>(), [Condition::CutOff; 48], "{asker}");
        let why = |site| row(&fleet, site).why.clone().unwrap();
        assert!(why("shop7").starts_with("nobody reads the queue orders: 3 messages"), "{}", why("shop7"));
        assert!(why("shop8").ends_with("no such site is on the map"), "{}", why("shop8"));
        assert!(
            why("shop9").starts_with("the link from hub3 to shop9 has been down for 1m"),
            "{}",
            why("shop9")
        );
        assert!(why("shop5").starts_with("it lies beyond hub5"), "{}", why("shop5"));
        let count = |state| fleet.links.iter().filter(|link| link.state == state).count();
        assert_eq!([LinkState::Up, LinkState::Down, LinkState::Unknown].map(count), [249, 2, 48], "{asker}");
    }

    // The monitoring documentation quotes this cost.
    mesh.world.run_for(secs(10));
    let before = mesh.bytes("shop1-hub1");
    mesh.survey("hq");
    let cost: u64 = mesh.bytes("shop1-hub1").iter().sum::<u64>() - before.iter().sum::<u64>();
    assert!((100..400).contains(&cost), "asking a healthy site took {cost} bytes");
}

#[test]
fn queries_are_on_demand_and_shared() {
    let mut mesh = Mesh::of("shop-hub hub-hq");
    let quiet = mesh.world.frames();
    assert_eq!(row(&mesh.look("hq", FleetTargets::Nobody), "shop").condition, Condition::Unknown);
    mesh.world.run_for(secs(3600));
    assert_eq!(mesh.world.frames(), quiet);

    for _ in 0..100 {
        mesh.look("hq", FleetTargets::Due);
    }
    // One query and one answer for the hub, and the same over two links for the shop.
    assert_eq!(mesh.world.frames(), quiet + 6);
    mesh.world.run_for(secs(3600));
    assert_eq!(mesh.world.frames(), quiet + 6);
}

#[test]
fn polling_uses_at_most_one_percent_of_a_budget() {
    let mut mesh = Mesh::of("galley-ship bridge-ship engine-ship");
    mesh.add_site("hq", |_| {});
    let budget = Budget { bytes: NonZeroU64::new(24_000_000).unwrap(), period: secs(24 * 3600) };
    let satellite = mesh.add_link(["ship", "hq"], |link| link.policy.budget = Some(budget));
    let spent = |mesh: &Mesh| mesh.world.carried(satellite).iter().sum::<u64>();
    assert!(row(&mesh.survey("hq"), "galley").metered);

    let before = spent(&mesh);
    for _ in 0..360 {
        mesh.look("hq", FleetTargets::Due);
        mesh.world.run_for(secs(10));
    }
    let in_an_hour = spent(&mesh) - before;
    assert!((2_000..=10_000).contains(&in_an_hour), "{in_an_hour}");

    // A site that the operator names is queried whatever the budget.
    let fleet = mesh.look("hq", FleetTargets::Site("galley".parse().unwrap()));
    assert_eq!(fleet.asking, 1);
}

#[test]
fn last_answer_survives_restart_and_ages() {
    let mut mesh = Mesh::of("shop-hq");
    mesh.send_unread("hq", "shop", 2);
    mesh.world.run_for(secs(61));
    assert_eq!(kinds(&mesh.survey("hq"), "shop"), ["queue-unread"]);

    mesh.world.stop(mesh.node("shop"));
    mesh.world.stop(mesh.node("hq"));
    mesh.world.run_for(secs(7200));
    mesh.world.start(mesh.node("hq"));
    let fleet = mesh.survey("hq");
    assert_eq!(
        (row(&fleet, "shop").condition, kinds(&fleet, "shop")),
        (Condition::Unreachable, vec!["queue-unread"])
    );
    assert!((7200..7210).contains(&row(&fleet, "shop").age_s.unwrap()));

    mesh.world.start(mesh.node("shop"));
    mesh.consume("shop", "orders", 8);
    mesh.world.run_for(secs(10));
    assert_eq!(troubled(&mesh.survey("hq")), []);
}

#[test]
fn rates_need_two_answers_without_a_restart() {
    let mut mesh = Mesh::of("shop-hub hub-hq");
    mesh.consume("hub", "orders", 64);
    assert_eq!(row(&mesh.survey("hq"), "shop").rates, None);
    mesh.send("shop", "orders@hub", 100);
    mesh.world.run_for(secs(8));
    let fleet = mesh.survey("hq");
    assert_eq!(row(&fleet, "shop").rates.unwrap().sent.round(), 10.0);
    assert_eq!(row(&fleet, "hub").rates.unwrap().acknowledged.round(), 10.0);
    let rates = Vec::from_iter(fleet.links.iter().map(|link| (link.bytes_per_s.unwrap() / 1000.0).round()));
    assert_eq!(rates, [0.0, 10.0]);

    mesh.world.reconfigure(mesh.node("shop"), |_| {});
    mesh.send("shop", "orders@hub", 200);
    mesh.world.run_for(secs(600));
    assert_eq!(row(&mesh.survey("hq"), "shop").rates, None);
}

#[test]
fn site_outside_its_window_is_away() {
    let mut mesh = Mesh::of("shop-hq");
    mesh.add_site("ship", |_| {});
    let windows = vec!["Mon 00:00-01:00 UTC".parse().unwrap()];
    mesh.add_link(["ship", "hq"], |link| link.timetable = Some(Arc::new(Timetable::Weekly(windows))));
    mesh.world.run_for(secs(3600));
    mesh.send("hq", "orders@ship", 1);
    mesh.send("ship", "orders@hq", 1);
    mesh.world.run_for(secs(3600));
    assert_eq!(troubled(&mesh.survey("hq")), [("ship", Condition::Away)]);
    assert_eq!(troubled(&mesh.survey("ship")), [("hq", Condition::Away), ("shop", Condition::Away)]);
}

#[test]
fn wrong_clock_is_reported_at_its_own_site() {
    let mut mesh = Mesh::of("a-hq b-hq c-hq");
    mesh.world.step_clock(mesh.node("b"), -7200);
    mesh.world.run_for(secs(1));
    let fleet = mesh.survey("hq");
    assert_eq!(troubled(&fleet), [("b", Condition::Warning)]);
    assert_eq!(row(&fleet, "b").why.as_deref(), Some("this site's clock is 2h behind that of hq"));
    mesh.world.step_clock(mesh.node("b"), 7200);
    mesh.world.run_for(secs(5));
    assert_eq!(troubled(&mesh.survey("hq")), []);
}

#[test]
fn stream_is_reported_only_for_a_lagging_group() {
    let mut mesh = Mesh::with("shop-hq", |spec| {
        spec.settings.queues.entry("log".parse().unwrap()).or_default().retention = Some(Default::default());
    });
    mesh.send("shop", "log@hq", 5);
    mesh.world.run_for(secs(600));
    assert_eq!(troubled(&mesh.survey("hq")), []);

    mesh.consume("hq", "log~audit", 8);
    mesh.world.run_for(secs(5));
    mesh.world.withdraw(mesh.node("hq"), &"log~audit".parse().unwrap());
    mesh.world.run_for(secs(600));
    mesh.send("shop", "log@hq", 1);
    mesh.world.run_for(secs(30));
    assert_eq!(troubled(&mesh.survey("hq")), []);
    mesh.world.run_for(secs(30));
    assert_eq!(kinds(&mesh.survey("hq"), "hq"), ["queue-unread"]);
}

#[test]
fn slow_large_body_is_not_stalled() {
    let mut mesh = Mesh::of("ship-hq");
    mesh.open("ship-hq", Line { rate: 1200.0, ..Line::default() });
    mesh.send_file("ship", "charts@hq", 1000, |_| {});
    mesh.world.run_for(secs(500));
    let fleet = mesh.look("ship", FleetTargets::Nobody);
    assert_eq!((row(&fleet, "ship").health.as_ref().unwrap().outbox, kinds(&fleet, "ship")), (1, vec![]));
}

#[test]
fn trace_from_a_leaf_gives_the_whole_path() {
    let mut mesh = Mesh::with("shop-north north-hq south-hq depot-south", |spec| {
        spec.leaf = ["shop", "depot"].contains(&spec.name.as_str());
    });
    mesh.cut("depot-south");
    let message = mesh.send("shop", "orders@depot", 1)[0];
    mesh.world.run_for(secs(5));
    let trace = mesh.trace("shop", message);
    let way = Vec::from_iter(trace.way.iter().map(|site| site.as_str()));
    assert_eq!((trace.at.as_str(), way), ("south", vec!["shop", "north", "hq", "south", "depot"]));
}
