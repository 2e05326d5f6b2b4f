//! Tests of building experiments from scenario text and settings, and of the errors for bad input.

use std::fs;
use std::time::Duration;

use petgraph::unionfind::UnionFind;
use waypost_mcl::Priority;

use super::*;
use crate::experiment::{Event, Experiment, Link, Outages, Pace, Schedule};

const TRIO: &str = "topology = { sites = ['hq', 'shop-1', 'shop-2'], links = [['hq', 'shop-*']] }\n";

const PLAN: &str = "a contact +0 +9 1 2 5\na contact +0 +9 2 1 7\na range +0 +9 1 2 3\n";

/// Builds the scenario `text`, which can refer to [`PLAN`] as the file `plan`.
fn try_build(text: &str, settings: &[&str], seed: u64) -> Result<Built, InputError> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("s");
    fs::write(&file, text).unwrap();
    fs::write(folder.path().join("plan"), PLAN).unwrap();
    let settings = settings.iter().map(|setting| setting.parse().unwrap()).collect();
    Study { files: vec![file], settings, ..Study::default() }.variants()?[0].build(seed)
}

#[track_caller]
fn build(text: &str, settings: &[&str]) -> Experiment {
    try_build(text, settings, 1).unwrap().experiment
}

fn ends(experiment: &Experiment) -> Vec<[usize; 2]> {
    experiment.links.iter().map(|link| link.ends).collect()
}

fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

fn openings(link: &Link) -> Vec<[u64; 2]> {
    let Schedule::Contacts(contacts) = &link.schedule else { panic!("{link:?} has no contacts") };
    contacts.iter().map(|contact| [contact.from, contact.to].map(|time| time.as_secs() / 60)).collect()
}

fn is_connected(sites: usize, links: impl IntoIterator<Item = [usize; 2]>) -> bool {
    let mut parts = UnionFind::new(sites);
    links.into_iter().filter(|&[a, b]| parts.union(a, b)).count() == sites - 1
}

#[test]
fn generators_make_their_shapes() {
    let shape = |keys: &str| ends(&build(&format!("topology = {{ size = 5, generator = {keys} }}"), &[]));
    assert_eq!(shape("'line'"), [[0, 1], [1, 2], [2, 3], [3, 4]]);
    assert_eq!(shape("'Ring'"), [[0, 1], [0, 4], [1, 2], [2, 3], [3, 4]]);
    assert_eq!(shape("'star'"), [[0, 1], [0, 2], [0, 3], [0, 4]]);
    assert_eq!(shape("'tree', branches = 3"), [[0, 1], [0, 2], [0, 3], [1, 4]]);
    assert_eq!(shape("'grid'"), [[0, 1], [0, 3], [1, 2], [1, 4], [3, 4]]);
    assert_eq!(shape("'tree', leaves = true"), [[0, 1], [2, 0], [3, 1], [4, 1]], "leaves dial");
    assert_eq!(shape("'random', degree = 99").len(), 10);
}

#[test]
fn random_meshes_are_seeded_and_stay_connected() {
    for generator in ["random", "scale-free"] {
        let text = format!(
            "topology = {{ generator = '{generator}', size = [20, 50], degree = 4 }}\ndead.share = 0.4"
        );
        let draw = |seed| try_build(&text, &[], seed).unwrap().experiment;
        assert_eq!(ends(&draw(1)), ends(&draw(1)));
        assert_ne!(ends(&draw(1)), ends(&draw(2)));
        for mesh in (0..20).map(draw) {
            let (sites, links) = (mesh.sites.len(), mesh.links.len());
            assert!((20..=50).contains(&sites) && links.abs_diff(2 * sites) <= 3, "{sites} {links}");
            assert_eq!(mesh.events.len(), (links as f64 * 0.4).round() as usize);
            let alive = (0..links).filter(|&link| !mesh.events.contains(&(Duration::ZERO, Event::Cut(link))));
            assert!(is_connected(sites, alive.map(|link| mesh.links[link].ends)));
        }
    }
}

#[test]
fn dead_links_do_not_rely_on_paths_through_leaves() {
    let text = "topology = { generator = 'ring', size = 4 }\ndead.share = 1\nsite = { name = 'site-1', leaf = true }";
    for seed in 0..10 {
        let Built { experiment, remarks, .. } = try_build(text, &[], seed).unwrap();
        assert!(matches!(experiment.events[..], [(_, Event::Cut(0 | 1))]), "{:?}", experiment.events);
        assert_eq!(remarks, ["dead.share asks for 4 links, but only 1 can fail without cutting a site off"]);
    }
}

#[test]
fn file_generator_and_listed_sites_combine() {
    let text = "[topology]\nfile = 'plan'\ngenerator = 'line'\nsize = 2\nsites = ['x']\n\
                links = [[2, 'site-1'], ['X', 'site-?']]\n[links]\nloss = '2%'\n[[site]]\nname = 2\nleaf = true";
    let mesh = build(text, &[]);
    assert_eq!(ends(&mesh), [[1, 0], [1, 2], [2, 3], [2, 4], [3, 4]]);
    let Schedule::Contacts(contacts) = &mesh.links[0].schedule else { panic!() };
    assert_eq!(
        contacts[0].lines.map(|line| (line.rate, line.delay.as_secs(), line.loss)),
        [(7.0, 3, 0.02), (5.0, 3, 0.02)]
    );
}

#[test]
fn later_tables_override_key_by_key() {
    let text = "links = { rate = '80kbit/s', cost = 3, outages = { up = '1m', availability = 0.25 } }
        link = [{ between = ['shop-2', '*'], cost = 4, outages.availability = 1 }]
        sites = { default_route = 'HQ', sync = '5ms', queue.traffic.max_messages = 7, latitude = 0, longitude = 0 }
        site = [{ name = 'hq', max_bytes = '1KiB', queue.traffic.max_bytes = 9, latitude = 90, longitude = 0 }]";
    let mesh = build(&format!("{TRIO}{text}"), &[]);
    let links: Vec<_> =
        mesh.links.iter().map(|it| (it.cost, it.line.rate, it.line.delay.as_millis(), it.outages)).collect();
    assert_eq!(links, [(3, 1e4, 50, Some(Outages { up: minutes(1), down: minutes(3) })), (4, 1e4, 50, None)]);
    let [hq, shop] = [0, 1].map(|site| &mesh.sites[site].spec);
    assert_eq!([&hq.settings.default_route, &shop.settings.default_route], [&None, &Some(hq.name.clone())]);
    assert_eq!((hq.settings.max_bytes, shop.sync.as_millis()), (1024, 5));
    let queue = &hq.settings.queues[&"traffic".parse().unwrap()];
    assert_eq!((queue.max_messages, queue.max_bytes), (Some(7), Some(9)));
}

#[test]
fn timetables_become_ordered_contacts() {
    let repeat =
        "until = '2h'\nlinks.repeat = { period = '1h', open = '10m', offset = '5m', stagger = '80m' }";
    let mesh = build(&format!("{TRIO}{repeat}"), &[]);
    assert_eq!([0, 1].map(|link| openings(&mesh.links[link])), [[[5, 15], [65, 75]], [[25, 35], [85, 95]]]);
    let dated = "links.contacts = [['9m', '12m'], [0, '2m'], ['1m', '3m']]\nlink = { between = ['hq', 'shop-2'], always = true }";
    let mesh = build(&format!("{TRIO}{dated}"), &[]);
    assert_eq!(
        (openings(&mesh.links[0]), &mesh.links[1].schedule),
        (vec![[0, 3], [9, 12]], &Schedule::Always)
    );
}

#[test]
fn events_expand_to_named_sites_and_links() {
    let text = "topology = { generator = 'line', size = 6, links = [['site-1', 'site-3'], ['site-4', 'site-6']] }
        event = [{ at = 0, crash = ['site-2', 'site-1'] }, { at = 0, cut = 'busiest' }, { at = 0, wipe = 'site-3' },
            { at = 0, mend = ['site-6', '*'] }, { at = 0, partition = 'site-4' }, { at = 0, heal = true },
            { at = 0, clock = 'site-2', step = '-1m' }, { at = 0, restart = 'site-1' }]";
    let mesh = build(text, &[]);
    assert_eq!(mesh.links[3].ends, [2, 3], "the bridge between two triangles");
    let events: Vec<_> = mesh.events.iter().map(|(_, event)| format!("{event:?}")).collect();
    let expected =
        "Crash(0) Crash(1) Cut(3) Wipe(2) Mend(5) Mend(6) Partition([3]) Heal ClockStep(1, -60) Restart(0)";
    assert_eq!(events.join(" "), expected);
}

#[test]
fn settings_override_any_key() {
    let text = format!("{TRIO}traffic = [{{ from = 'hq' }}, {{ to = 'hq', rate = '1/min', count = 5 }}]");
    let settings = ["Traffic.size=[100,200]", "traffic.2.priority=high", "links.delay=1m", "timetable=false"];
    let Built { experiment: mesh, messages, .. } = try_build(&text, &settings, 1).unwrap();
    let traffic: Vec<_> = mesh.traffic.iter().map(|it| (it.size, it.priority, it.pace)).collect();
    let expected = [
        ([100, 200], Priority::Normal, Pace::AtOnce),
        ([100, 200], Priority::High, Pace::Poisson(minutes(1))),
    ];
    assert_eq!((&traffic[..], messages), (&expected[..], 12));
    assert_eq!((mesh.links[1].line.delay, mesh.withhold_timetables), (minutes(1), true));
    assert_eq!(build(TRIO, &["traffic.count=3"]).traffic[0].count, Some(3));
}

#[test]
fn scenario_errors_give_line_and_remedy() {
    for (text, line, words) in [
        ("untill = '1h'", 2, "did you mean \"until\"?"),
        ("[links]\n\ndelay = 'soon'", 4, "write it as 500ms"),
        ("[links]\nloss = 1", 3, "at most 99%"),
        ("[links]\nwindows = 'Fry 1:00-2:00'", 3, "\"Fry\" is not a day"),
        ("[links]\noutages = { up = '1h' }", 3, "two of up, down and availability"),
        ("[links]\noutages = { up = '1h', availability = 0 }", 3, "to 100 years"),
        ("[links]\nrepeat = { period = '1h', open = '1m' }", 3, "needs an end"),
        ("until = '1y'\nlinks.repeat = { period = '1s', open = '1s' }", 3, "more than 2048 times"),
        ("[links]\nalways = true\nwindows = '1:00-2:00'", 2, "only one of"),
        ("[[link]]\nbetween = ['shop-1', 'shop-2']", 3, "no such link"),
        ("[[link]]\ncost = 1", 2, "use [links]"),
        ("[[site]]\nname = 'hqq'", 3, "did you mean \"hq\"?"),
        ("[[site]]\nname = 'bank-*'", 3, "the topology has hq, shop-1, shop-2"),
        ("[sites]\nqueue.orders.max_bytes = 1", 3, "the keys here are traffic"),
        ("[[event]]\nat = 0\ncrash = 'hq'\nheal = true", 2, "exactly one of"),
        ("[[event]]\ncrash = 'hq'", 2, "\"at\" is missing"),
        ("[[traffic]]\nevery = '1s'", 2, "never ends"),
        ("[[traffic]]\nfrom = 'hq'\nto = 'hq'", 2, "no receiver"),
        ("[[traffic]]\nsize = '2TiB'", 3, "to 1.0 TiB"),
        ("[[traffic]]\ncount = 9223372036854775807", 2, "the limit is 20000000"),
        ("[[traffic]]\ncount = 1000\nsize = '1GiB'", 2, "the limit is 1.0 TiB"),
        ("[[event]]\nat = 0\nwipe = 'hq'\nfor = '1h'", 2, "only with crash, cut or partition"),
        ("\nname = oops", 3, "quoted"),
    ] {
        let error = try_build(&format!("{TRIO}{text}"), &[], 1).unwrap_err().to_string();
        assert!(
            error.contains(&format!("/s: line {line}: ")) && error.contains(words),
            "{text:?} gives {error}"
        );
    }
}

#[test]
fn large_mesh_must_be_mostly_leaves() {
    let star = |leaves| format!("[topology]\ngenerator = 'star'\nsize = 3000\nleaves = {leaves}");
    assert!(try_build(&star(false), &[], 1).unwrap_err().to_string().contains("make more of them leaves"));
    let built = try_build(&star(true), &["sites.subscribe='prices.{site}'"], 1).unwrap();
    let subscriptions = &built.experiment.sites[7].spec.settings.subscriptions;
    assert_eq!(subscriptions[0].pattern.as_str(), "prices.site-7");
}

#[test]
fn setting_errors_name_the_setting() {
    for (setting, words) in [
        ("links.los=0", "did you mean \"loss\"?"),
        ("topolgy.size=1", "did you mean \"topology\"?"),
        ("links.rate=fast", "is not a rate"),
        ("traffic.size=[1", "unclosed"),
        ("traffic.3.size=99", "no item 3"),
        ("traffic.to=shop1", "did you mean \"shop-1\"?"),
        ("topology.size=99999", "from 1 to 50000"),
        ("sites.subscribe='a..b'", "one of its words is empty"),
        ("topology.columns=3", "has no effect without"),
        ("topology.generator=stars", "did you mean \"star\"?"),
        ("topology.sites=['a','A']", "already"),
        ("topology.file=/nowhere", "cannot read"),
    ] {
        let error = try_build(TRIO, &[setting], 1).unwrap_err().to_string();
        assert!(error.starts_with(&format!("--set {setting}: ")) && error.contains(words), "{error}");
    }
}
