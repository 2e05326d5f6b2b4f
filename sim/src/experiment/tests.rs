//! Tests that the figures of a run are true, and that each wait is given its real cause.

use std::fs;
use std::time::Duration;

use super::*;
use crate::input::Study;

const PAIR: &str = "topology = { sites = ['shop', 'hq'], links = [['shop', 'hq']] }\n";
const CHAIN: &str =
    "topology = { sites = ['shop', 'relay', 'hq'], links = [['shop', 'relay'], ['relay', 'hq']] }\n";

fn simulate(topology: &str, rest: &str, seed: u64) -> (Experiment, Results) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("{topology}{rest}")).unwrap();
    let variants = Study { files: vec![file.path().into()], ..Study::default() }.variants().unwrap();
    let experiment = variants[0].build(seed).unwrap().experiment;
    let results = run(&experiment, seed, &mut |_| {});
    assert_eq!(results.violations, [""; 0]);
    (experiment, results)
}

/// The waits of over a second of the last message that the shop sends, each as its whole seconds and its cause.
fn long_waits(topology: &str, rest: &str) -> Vec<(u64, String)> {
    let (experiment, results) = simulate(topology, rest, 1);
    let (explainer, message) = (Explainer::new(&experiment, &results), results.messages.last().unwrap());
    let (name, mut waits) = (|site: usize| experiment.sites[site].spec.name.as_str(), Vec::new());
    for stop in explainer.stops(message) {
        for wait in stop.waits.iter().filter(|wait| wait.time > Duration::from_secs(1)) {
            waits.push((
                wait.time.as_secs_f64().round() as u64,
                explainer.sentence(message, &stop, wait, name),
            ));
        }
    }
    waits
}

#[test]
fn each_wait_has_its_cause() {
    let one = "\ntraffic = { from = 'shop', to = 'hq', start = '1m' }";
    for (rest, expected) in [
        ("links.contacts = [['6h', '7h']]", &[(21_540, "The link to hq was closed until 06:00:00.")][..]),
        ("event = { at = 0, crash = 'shop', for = '5m' }", &[(240, "The site shop was off until 00:05:00.")]),
        ("event = { at = 0, crash = 'hq', for = '5m' }", &[(240, "The site hq was off until 00:05:00.")]),
        (
            "event = { at = '1m', cut = ['shop', 'hq'], for = '2m' }",
            &[
                (7, "The link to hq was cut, and shop had not noticed yet."),
                (113, "The link to hq was down until 00:03:00."),
            ],
        ),
        ("links.delay = '3s'", &[(3, "It was crossing the link to hq.")]),
    ] {
        let expected = Vec::from_iter(expected.iter().map(|(seconds, text)| (*seconds, text.to_string())));
        assert_eq!(long_waits(PAIR, &format!("{rest}{one}")), expected);
    }

    let queued = long_waits(
        PAIR,
        "links.rate = '1Mbit/s'\ntraffic = { from = 'shop', to = 'hq', count = 481, size = '100kB' }",
    );
    assert!(
        matches!(&queued[..], [(390..420, why)] if why == "It was behind 480 others on the link to hq."),
        "{queued:?}"
    );

    let large = "links = { rate = '8Mbit/s', contacts = [[0, '10s'], ['1h', '2h']] }
        traffic = { from = 'shop', to = 'hq', size = '20MB' }";
    assert_eq!(long_waits(PAIR, large)[1], (3590, "The link to hq was closed until 01:00:00.".into()));

    let full = "site = { name = 'relay', max_bytes = '1MiB' }\nevent = { at = 0, crash = 'hq', for = '1h' }
        traffic = { from = 'shop', to = 'hq', start = '1m', count = 2000, size = '100kB' }";
    let waits = long_waits(CHAIN, full);
    assert!(
        waits.iter().any(|(time, why)| *time > 3400 && why == "There was no room for it at relay."),
        "{waits:?}"
    );
}

#[test]
fn waits_add_up_to_the_delay_and_no_link_exceeds_its_rate() {
    let mesh = "until = '3h'\ntopology = { generator = 'random', size = 6 }\nsites.max_bytes = '300kB'
        links = { rate = '20kbit/s', loss = 0.02, outages = { up = '5m', down = '10m' } }
        event = [{ at = '1h', wipe = 'site-2' }, { at = '90m', crash = 'site-3', for = '20m' }]
        traffic = { scatter = true, rate = '40/h', size = [16, '40kB'], ttl = '40m', reply = 100 }";
    for seed in 0..4 {
        let (experiment, results) = simulate(mesh, "", seed);
        let explainer = Explainer::new(&experiment, &results);
        for message in &results.messages {
            let waited: Duration =
                explainer.stops(message).iter().flat_map(|it| &it.waits).map(|it| it.time).sum();
            assert_eq!(waited, message.ended - message.sent, "{message:?}");
        }
        for pair in results.samples.windows(2) {
            let most = (2500.0 * (pair[1].at - pair[0].at).as_secs_f64()) as u64 + 2;
            let mut sent = pair[1].bytes.as_flattened().iter().zip(pair[0].bytes.as_flattened());
            assert!(sent.all(|(now, before)| now.saturating_sub(*before) <= most), "{pair:?}");
        }
    }
}

#[test]
fn short_burst_has_its_exact_peak() {
    let burst = "until = '1d'\ntraffic = [{ from = 'shop', to = 'hq', start = '5h', count = 500, size = 1000 }, { start = '20h' }]";
    let (experiment, results) = simulate(PAIR, burst, 1);
    let (totals, shop) = (results.totals(&experiment), &results.by_site(&experiment)[0]);
    assert_eq!(
        (totals.peak_backlog, shop.peak_backlog, shop.peak_backlog_at_s.round()),
        (500, 500, 18_000.0)
    );
    assert!((500_000..600_000).contains(&totals.peak_bytes) && totals.full_sites == 0, "{totals:?}");
}

#[test]
fn messages_that_were_never_accepted_count_as_not_arrived() {
    let rest = "until = '10m'\nevent = { at = '5m', crash = 'shop' }\ntraffic = { from = 'shop', to = 'hq', every = '1m' }";
    let (experiment, results) = simulate(PAIR, rest, 1);
    let Summary { sent, delivered, not_accepted, delivered_share, .. } = results.summary(None);
    assert_eq!((sent, delivered, not_accepted, delivered_share), (5, 5, 5, Some(0.5)));
    assert_eq!(results.totals(&experiment).catch_up_s, None);
}

#[test]
fn expired_request_is_no_reply_and_ends_when_it_expires() {
    let rest = "links.contacts = [['1h', '2h']]\ntraffic = { from = 'shop', to = 'hq', every = '40m', count = 2, ttl = '30m', reply = 16 }";
    let (_, results) = simulate(PAIR, rest, 1);
    let Summary { expired, replied, failed_requests, mean_round_trip_s, .. } = results.summary(None);
    assert_eq!((expired, replied, failed_requests, results.messages[0].ended.as_secs()), (1, 1, 1, 1800));
    assert_eq!(mean_round_trip_s.map(|seconds| (seconds / 60.0).round()), Some(20.0));
}

#[test]
fn lost_message_ends_when_its_disk_is_wiped() {
    let rest = "links.contacts = [['1h', '2h']]\nevent = { at = '10m', wipe = 'shop' }\ntraffic = { from = 'shop', to = 'hq', ttl = '20m' }";
    let (_, results) = simulate(PAIR, &format!("{rest}\nuntil = '3h'"), 1);
    assert_eq!((results.messages[0].fate, results.messages[0].ended.as_secs()), (Fate::Lost, 600));
}

#[test]
fn catching_up_includes_the_messages_that_queue_behind_the_backlog() {
    // The link carries about twice the traffic, so a backlog of ten minutes takes about ten more to clear.
    let rest = "until = '1h'\nlinks.rate = '170kbit/s'\nevent = { at = '1m', crash = 'hq', for = '10m' }
        traffic = { from = 'shop', to = 'hq', every = '1s', size = '10kB' }";
    let (experiment, results) = simulate(PAIR, rest, 1);
    let totals = results.totals(&experiment);
    assert!(totals.catch_up_s.is_some_and(|seconds| (550.0..700.0).contains(&seconds)), "{totals:?}");
    assert_eq!((totals.last_event_s, results.summary(None).delivered), (Some(660.0), 3600));
}

#[test]
fn bodies_and_replies_may_be_larger_than_a_message() {
    let rest =
        "links.rate = '8Mbit/s'\ntraffic = { from = 'shop', to = 'hq', size = '60MB', reply = '20MB' }";
    let (experiment, results) = simulate(CHAIN, rest, 1);
    let Summary { mean_delay_s: Some(delay), mean_round_trip_s: Some(round_trip), .. } =
        results.summary(None)
    else {
        panic!("the request or its reply did not arrive");
    };
    assert!((60.0..70.0).contains(&delay) && (80.0..95.0).contains(&round_trip), "{delay} {round_trip}");
    assert!(results.totals(&experiment).peak_bytes > 60_000_000);
}

#[test]
fn run_does_not_wait_for_its_last_contact_to_close() {
    let mesh = "topology = { sites = ['shop', 'hq', 'apart'], links = [['shop', 'hq']] }\nlinks.contacts = [[0, '50y']]";
    let (_, results) = simulate(mesh, "\n[[traffic]]", 1);
    assert!(
        results.summary(None).delivered == 2 && results.ended < Duration::from_hours(24),
        "{:?}",
        results.ended
    );
}

#[test]
fn spare_copy_takes_another_way_but_a_backlog_is_not_copied() {
    // The shop meets east, and later west, each just once. Only west ever meets hq.
    let diamond = "until = '1d'\ntopology.links = [[['shop', 'hq'], ['east', 'west']]]
        event = [{ at = 0, cut = ['*', '*'] }, { at = '2h', mend = ['shop', 'east'] }, { at = '3h', cut = ['shop', 'east'] },
            { at = '4h', mend = ['shop', 'west'] }, { at = '5h', cut = ['shop', 'west'] }, { at = '6h', mend = ['west', 'hq'] }]";
    let delivered = |size| {
        let (_, results) =
            simulate(diamond, &format!("\ntraffic = {{ from = 'shop', to = 'hq', size = {size} }}"), 1);
        results.messages[0].delay().map(|delay| delay.as_secs() / 3600)
    };
    assert_eq!([200, 20_000].map(delivered), [Some(6), None]);
}

#[test]
fn links_of_a_run_with_no_traffic_are_up() {
    let (_, results) = simulate(CHAIN, "", 1);
    assert!(results.links.iter().all(|link| link.up == [[Duration::ZERO, results.ended]]));
    assert!(!results.ended.is_zero());
}
