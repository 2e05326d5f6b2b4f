//! Tests of path choice and flooding. Each builds a small network, changes its links and checks the routes.

mod advertisements;
mod network;

use network::{Network, name};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use waypost_routing::{
    Constraints, LEAVES, LEVELS, Neighbour, PathChanges, Time, Timetable, TooManyNeighbours,
};

#[test]
fn the_cheapest_live_path_wins() {
    let mut net = Network::of("a-b:1 b-d:5 a-c:2 c-d:2");
    assert_eq!(net.route("a", "d"), "c d");
    net.down("c-d");
    assert_eq!(net.route("a", "d"), "b d");
}

#[test]
fn a_live_path_beats_a_down_link_at_any_cost() {
    let mut net = Network::of("a-b:1 a-c:4000000000 c-b:4000000000");
    net.down("a-b");
    assert_eq!(net.route("a", "b"), "c b");
}

#[test]
fn a_site_that_starts_alone_has_its_map() {
    let mut net = Network::of("a-b b-c");
    net.down("a-b");
    net.stop("a");
    assert_eq!(net.route("a", "c"), "b c (down)");
}

#[test]
fn a_parcel_leaves_the_link_that_stays_down_for_the_one_that_returns() {
    let mut net = Network::of("a-b b-d a-c:9 c-d:9");
    net.down("c-d");
    net.wait(600);
    net.up("c-d:9");
    net.down("b-d");
    net.down("c-d");
    assert_eq!(net.route("a", "d"), "b d (down)", "b's link has no history of long outages");
    for _ in 0..3 {
        net.wait(600);
        net.up("c-d:9");
        net.down("c-d");
    }
    assert_eq!(net.route("a", "d"), "c d (down)");
    assert_eq!(net.route("b", "d"), "a c d (down)");
}

#[test]
fn wiped_site_recovers_its_links_and_its_new_records_are_accepted() {
    let mut net = Network::of("a-b b-c");
    net.down("a-b");
    net.down("b-c");
    net.wipe("b");
    net.up("a-b");
    assert_eq!(net.route("b", "c"), "c (down)");
    net.up("b-c");
    assert_eq!(net.route("a", "c"), "b c");
}

#[test]
fn wiped_leaf_replaces_an_old_record_that_reaches_its_relay_later() {
    let mut net = Network::of("leaf-a a-b");
    for _ in 0..3 {
        net.down("leaf-a");
        net.up("leaf-a");
    }
    net.down("leaf-a");
    net.down("a-b");
    net.wipe("leaf");
    net.up("leaf-c");
    net.up("b-c");
    assert_eq!(net.route("b", "leaf"), "c leaf");
}

#[test]
fn unknown_site_is_routed_towards_the_default_route() {
    let mut net = Network::default();
    net.default_route = Some(name("hq"));
    net.up("shop-relay");
    assert_eq!(net.route("shop", "hq"), "relay", "with hq unknown too, a neighbour that it dials");
    assert_eq!(net.route("relay", "hq"), "waits");
    net.up("relay-hq");
    assert_eq!(net.route("shop", "new"), "relay hq");
    assert_eq!(net.route("hq", "new"), "waits");
}

#[test]
fn leaf_does_not_relay() {
    let mut net = Network::of("leaf-a leaf-b a-c:50 c-b:50");
    assert_eq!(net.route("a", "b"), "c b");
    assert_eq!(net.route("c", "leaf"), "a leaf");
}

#[test]
fn an_idle_leaf_hears_no_churn() {
    let mut net = Network::of("hub-hq leaf0-hub");
    let flap = |net: &mut Network| {
        for spoke in 1..100 {
            net.up(&format!("leaf{spoke}-hub"));
            net.down(&format!("leaf{spoke}-hub"));
        }
    };
    let heard = net.heard[&name("leaf0")];
    flap(&mut net);
    flap(&mut net);
    net.down("hub-hq");
    net.up("hub-hq");
    assert_eq!(net.heard[&name("leaf0")], heard);
    assert_eq!(net.route("hq", "leaf99"), "hub leaf99 (down)");
}

#[test]
fn flapping_leaf_changes_only_the_paths_to_leaves() {
    let mut net = Network::of("hub-hq leaf1-hub leaf2-hq");
    for site in ["hub", "hq"] {
        net.router(site).take_changed();
    }
    net.down("leaf1-hub");
    for site in ["hub", "hq"] {
        assert_eq!(net.router(site).take_changed(), PathChanges::To([name("leaf1")].into()));
    }
    net.down("hub-hq");
    assert_eq!(net.router("hub").take_changed(), PathChanges::All);
}

#[test]
fn parcel_for_a_leaf_moves_when_its_link_stays_down() {
    let mut net = Network::of("a-b a-c:9 leaf-b leaf-c");
    net.down("leaf-c");
    net.wait(600);
    net.up("leaf-c");
    net.down("leaf-b");
    net.wait(3000);
    net.down("leaf-c");
    net.router("a").take_changed();
    assert_eq!(net.route("a", "leaf"), "c leaf (down)");
    net.wait(3000);
    assert_eq!(net.router("a").take_changed(), PathChanges::To([name("leaf")].into()));
}

#[test]
fn hub_lists_leaves_up_to_its_limit_and_keeps_them_across_a_restart() {
    let mut net = Network::default();
    let mut meet = |number: usize| {
        let (name, costs) = (name(&format!("leaf{number}")), [Some(1); LEVELS]);
        let leaf = Neighbour { name, leaf: true, costs, lowest: 0, dialled: false, timetable: None };
        let listed = net.router("hub").link_up(Time::ZERO, &leaf);
        net.router("hub").link_down(Time::ZERO, &leaf.name);
        listed
    };
    assert!((0..LEAVES).all(|number| meet(number).is_ok()));
    assert_eq!(meet(LEAVES), Err(TooManyNeighbours));
    net.wait(5);
    net.stop("hub");
    assert_eq!(net.router("hub").neighbours().count(), LEAVES);
    assert_eq!(net.route("hub", "leaf30000"), "leaf30000 (down)");
}

#[test]
fn a_leaf_that_asks_learns_which_hub_has_another_leaf() {
    let mut net = Network::of("leaf1-a leaf1-b leaf2-b");
    assert_eq!(net.route("leaf1", "leaf2"), "a");
    net.router("leaf1").refresh(Some(&name("leaf2")));
    net.wait(5);
    assert_eq!(net.route("leaf1", "leaf2"), "b leaf2");
}

#[test]
fn constraints_apply_to_the_whole_path() {
    let mut net = Network::of("a-b b-c c-d a-e:5 e-d:5 b-f");
    let mut route = |via: &[&str], avoid: &[&str], max_hops| {
        let names = |sites: &[&str]| sites.iter().map(|site| name(site)).collect();
        net.route_under(
            "a",
            "d",
            &Constraints { via: names(via), avoid: names(avoid), max_hops, untimed: false },
        )
    };
    assert_eq!(route(&[], &[], None), "b c d");
    assert_eq!(route(&["f"], &[], None), "b f b c d");
    assert_eq!(route(&["e", "b"], &[], None), "e a b c d");
    assert_eq!(route(&[], &["c"], None), "e d");
    assert_eq!(route(&[], &[], Some(2)), "e d");
    assert_eq!(route(&[], &["e"], Some(2)), "waits");
    assert_eq!(route(&["f"], &[], Some(4)), "waits");
}

/// A diamond from a to d, whose two links to d have windows and are down. The time is just after midnight.
fn timetabled(by_b: &str, by_c: &str) -> Network {
    let mut net = Network::of("a-b a-c");
    for (link, window) in [("b-d", by_b), ("c-d", by_c)] {
        net.timetables.insert(link.into(), Timetable::Weekly(vec![window.parse().unwrap()]).into());
        net.up(link);
        net.down(link);
    }
    net
}

#[test]
fn with_timetables_the_earliest_arrival_wins() {
    let mut net = timetabled("09:00-10:00", "03:00-04:00");
    assert_eq!(net.route("a", "d"), "c d (down)");
    net.wait(3 * 3600);
    net.up("c-d");
    net.wait(3570);
    net.down("c-d");
    net.wait(60);
    assert_eq!(net.route("a", "d"), "b d (down)");
    assert_eq!(net.route("c", "d"), "a b d (down)");
}

#[test]
fn a_link_that_keeps_missing_its_windows_loses_to_a_later_one() {
    let mut net = timetabled("Mon 09:00-10:00", "01:00-23:00");
    net.wait(2 * 3600);
    assert_eq!(net.route("a", "d"), "c d (down)", "an hour late is no reason to wait four days");
    // 1970 began on a Thursday.
    net.wait(3 * 24 * 3600 + 12 * 3600);
    assert_eq!(net.route("a", "d"), "b d (down)");
}

/// Connected sites agree about routes, so a parcel that follows their next hops arrives, or stops at a link that is
/// down.
#[test]
fn next_hops_never_loop_after_convergence() {
    for seed in 0..30 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let sites = rng.random_range(3..10);
        let mut links = std::collections::BTreeMap::new();
        for b in 1..sites {
            for _ in 0..2 {
                links.insert(format!("s{}-s{b}", rng.random_range(0..b)), rng.random_range(1..5));
            }
        }
        let links: Vec<_> = links.into_iter().collect();
        let mut net = Network::default();
        links.iter().for_each(|(link, cost)| net.up(&format!("{link}:{cost}")));
        let mut up = vec![true; links.len()];
        for _ in 0..20 {
            let at = rng.random_range(0..links.len());
            let (link, cost) = &links[at];
            if up[at] {
                net.down(link)
            } else {
                net.up(&format!("{link}:{cost}"))
            }
            up[at] = !up[at];
            net.wait(rng.random_range(0..500));
        }
        let is_up = |a: &str, b: &str| {
            let named = |link: &str| link == format!("{a}-{b}") || link == format!("{b}-{a}");
            links.iter().zip(&up).any(|((link, _), &up)| up && named(link))
        };
        for (from, to) in (0..sites).flat_map(|from| (0..sites).map(move |to| (from, to))) {
            let (mut at, to, mut hops) = (format!("s{from}"), format!("s{to}"), 0);
            while at != to {
                let next = net.route(&at, &to).split(' ').next().unwrap().to_owned();
                assert_ne!(next, "waits", "seed {seed}: {at} has no route to {to}");
                if !is_up(&at, &next) {
                    break;
                }
                (at, hops) = (next, hops + 1);
                assert!(hops < sites, "seed {seed}: a loop from s{from} to {to}");
            }
        }
    }
}
