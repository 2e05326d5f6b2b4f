//! Stores that are zeroed, cut short or have bits flipped.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{Mesh, Site, noise, numbered, wait_until};

const BLOCK: usize = 4096;

fn report(site: &Site, number: u64) -> Option<String> {
    fs::read_to_string(site.dir.join(format!("store.damaged.{number}.txt"))).ok()
}

/// Flips a bit in every copy of these bytes.
fn spoil(site: &Site, bytes: &[u8]) {
    let path = site.dir.join("store.redb");
    let (store, file) = (fs::read(&path).unwrap(), fs::File::options().write(true).open(&path).unwrap());
    let places: Vec<_> = (0..).zip(store.windows(bytes.len())).filter(|(_, there)| *there == bytes).collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|(at, _)| file.write_all_at(&[bytes[0] ^ 1], at).unwrap());
}

/// Some of the blocks that hold anything are harmed. Half are chosen among those that start a page, where the
/// structure is.
fn harm(path: &Path, rng: &mut StdRng) -> String {
    let mut bytes = fs::read(path).unwrap();
    let starts = (0..bytes.len()).step_by(BLOCK);
    let used: Vec<_> = starts.filter(|&at| bytes[at..at + BLOCK] != [0; BLOCK]).collect();
    let pages: Vec<_> =
        used.iter().copied().filter(|&at| at == 0 || matches!(bytes[at..at + 2], [1 | 2, 0])).collect();
    let block = |rng: &mut StdRng| {
        let blocks = if rng.random() { &pages } else { &used };
        blocks[rng.random_range(0..blocks.len())]
    };
    let (kind, times) = (rng.random_range(0..7), [1, 1, 3, 20][rng.random_range(0..4)]);
    for _ in 0..times {
        let (at, other, bit) = (block(rng), block(rng), 1 << rng.random_range(0..8));
        match kind {
            0 => bytes[at + rng.random_range(0..BLOCK)] ^= bit,
            1 => bytes[at + rng.random_range(0..100)] ^= bit,
            2 => bytes[rng.random_range(0..320)] ^= bit,
            3 => bytes[at..at + BLOCK].fill(0),
            4 => rng.fill(&mut bytes[at..at + BLOCK]),
            5 => bytes.copy_within(other..other + BLOCK, at),
            _ => {}
        }
    }
    if kind == 6 {
        bytes.truncate(block(rng) + rng.random_range(0..2) * 777);
    }
    fs::write(path, bytes).unwrap();
    let kinds = [
        "a flip",
        "a flip at a page's start",
        "a flip in the header",
        "zeros",
        "noise",
        "a stray write",
        "a cut",
    ];
    format!("{times} times {}", kinds[kind])
}

/// Checks that the lines are some of the numbered ones, whole, in order and each once. Returns their numbers.
#[track_caller]
fn numbers_in(text: &str) -> Vec<usize> {
    let numbers: Vec<usize> = text.lines().map(|line| line[..10].trim().parse().unwrap()).collect();
    assert!(text == numbers.iter().map(|&number| numbered(number..number + 1)).collect::<String>());
    assert!(numbers.is_sorted_by(|one, next| one < next), "{numbers:?}");
    numbers
}

fn take_all(site: &Site, queue: &str) -> Vec<usize> {
    numbers_in(&site.command(&format!("recv {queue} --follow --timeout 0s")).ok())
}

/// Gives a site something of every kind that a store holds.
fn fill(site: &Site, file: &[u8]) {
    site.ok("subscription add prices.# --queue prices");
    for part in 0..8 {
        let numbers = 50 * part..50 * (part + 1);
        let priority = ["low", "high"][part % 2];
        site.send_numbered(&format!("keyed --order-key a --priority {priority}"), numbers.clone());
        for to in ["orders --ttl 7d", "log", "mail@away,yonder"] {
            site.send_numbered(to, numbers.clone());
        }
    }
    site.recv_numbered("orders", 0..75);
    site.recv_numbered("log --group audit", 0..30);
    site.send_file("files", "survey.bin", file);
    site.send_file("files@away", "survey.bin", file);
    site.ok("publish prices.tea 84 --retain");
    site.ok("call nowhere late --async --ttl 1ms");
    site.wait_for_count("dead", 1);
    site.ok("send later tomorrow --delay 1d");
}

/// `DAMAGE_SEEDS=1000` tries more.
#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn any_damage_leaves_a_site_that_runs_with_no_wrong_message_and_no_silent_loss() {
    let (mut site, file) = (Mesh::new().found("hq"), noise(1, 1_100_000));
    site.configure("[queue.log]\nretention = '7d'");
    site.start();
    fill(&site, &file);
    site.kill();
    let crashed = site.copy_folder("crashed");
    site.start();
    site.stop();
    let folders = [site.copy_folder("stopped"), crashed];

    let (seeds, mut salvaged) = (std::env::var("DAMAGE_SEEDS").map_or(40, |seeds| seeds.parse().unwrap()), 0);
    for seed in 0..seeds {
        site.put_back(&folders[seed % 2]);
        let what = harm(&site.dir.join("store.redb"), &mut StdRng::seed_from_u64(seed as u64));
        eprintln!("seed {seed}: {what}");
        site.start();
        // This reads every page, so that the counts below are all of one store.
        site.command("backup").arg(site.scratch(&seed.to_string())).run();
        let _ = fs::remove_file(site.scratch(&seed.to_string()));

        let queues = ["orders", "keyed", "log --group audit"].map(|queue| take_all(&site, queue).len());
        let files = site.ready("files");
        assert!(files == 0 || site.command("recv files").run().stdout == file);
        let others = [site.count("outbox"), site.count("dead"), site.delayed("later"), files];
        let is_whole = queues == [325, 400, 370] && others == [801, 1, 1, 1];
        let report = report(&site, 1);
        eprintln!("    {queues:?} {others:?} {:?}", report.as_ref().and_then(|report| report.lines().next()));
        assert!(is_whole || report.as_ref().is_some_and(|report| !report.contains("nothing is lost")));
        salvaged += usize::from(report.is_some());

        // Every total is right, or the room would not come back.
        for away in ["away", "yonder"] {
            site.ok(&format!("outbox redirect {away} hq"));
        }
        for queue in site.json("status --json")["queues"].as_array().unwrap() {
            site.ok(&format!("queue purge {}", queue["name"].as_str().unwrap()));
        }
        site.ok("dead purge --all");
        site.ok("replies forget --all");
        site.ok("publish prices.tea gone --retain --ttl 1ms");
        wait_until("all the room is free", || {
            site.command("dead purge --all").ok();
            site.count("stored_bytes") == 0
        });
        site.stop();
        assert!(self::report(&site, 2).is_none());
    }
    assert!(salvaged > seeds / 2, "{salvaged}");
}

#[test]
fn damage_that_is_met_in_a_run_costs_one_parcel_and_clients_carry_on() {
    let mut site = Mesh::single();
    // So many parcels that the one in the middle is not read at the start.
    (0..20).for_each(|batch| site.send_numbered("orders", 100 * batch..100 * (batch + 1)));
    site.restart();
    spoil(&site, numbered(1000..1001).trim_end().as_bytes());

    let consumer = site.command("recv orders --follow").spawn();
    wait_until("the last has come", || consumer.stdout().ends_with(&numbered(1999..2000)));
    // The salvage has ended the leases of some that were already printed.
    let got: BTreeSet<_> =
        consumer.stdout().lines().flat_map(|line| numbers_in(&format!("{line}\n"))).collect();
    let lost = 2000 - got.len();
    assert!((1..=100).contains(&lost) && !got.contains(&1000), "{lost}");
    let report = report(&site, 1).unwrap();
    assert!(
        report.contains("in queue orders: ") && report.contains(&format!(" saved, {lost} lost")),
        "{report}"
    );
    site.agent().wait_to_say("store.damaged.1.txt");
    assert!(site.dir.join("store.damaged.1.redb").exists());
}

#[test]
fn an_origin_names_what_it_has_lost_and_the_rest_arrives_once_and_in_order() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    hq.stop_in_sight_of(&shop);
    let bodies: Vec<_> = (0..6).map(|seed| noise(seed, 5000)).collect();
    let ids: Vec<_> = bodies.iter().map(|body| shop.command("send orders@hq").stdin(body).ok()).collect();
    shop.stop();
    [0, 2, 5].into_iter().for_each(|lost| spoil(&shop, &bodies[lost][2000..2032]));
    shop.start();
    shop.ok("send orders@hq last");
    hq.start();

    for kept in [1, 3, 4] {
        assert!(hq.command("recv orders").run().stdout == bodies[kept]);
    }
    assert_eq!(hq.ok("recv orders"), "last");
    shop.wait_for_count("outbox", 0);
    hq.assert_empty("orders");
    let report = report(&shop, 1).unwrap();
    assert_eq!(Vec::from_iter((0..6).filter(|&it| report.contains(ids[it].trim()))), [0, 2, 5], "{report}");
    assert!(report.contains("in the outbox for orders@hq: 3 saved, 3 lost"), "{report}");
    wait_until("it is known to be lost", || shop.ok(&format!("trace {}", ids[2])).contains("lost"));
    shop.wait_for_trace(ids[3].trim(), "delivered", "hq");
}

#[test]
fn what_waited_at_a_damaged_relay_or_destination_is_sent_again() {
    let [mut hq, mut relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.configure("[queue.orders]\nmax_messages = 7");
    hq.ok("reload");
    shop.send_numbered("orders@hq", 0..1000);
    hq.wait_for_ready("orders", 7);
    wait_until("the relay holds some", || relay.count("in_transit") > 0);
    for site in [&mut hq, &mut relay] {
        site.stop();
        spoil(site, b"redb\x1a");
    }
    hq.start();
    relay.start();
    assert!(report(&relay, 1).unwrap().contains("nothing is lost"));
    hq.recv_numbered("orders", 0..1000);
    shop.wait_for_count("outbox", 0);
    hq.assert_empty("orders");
}

#[test]
fn a_last_commit_that_is_undone_is_reported_once() {
    let (mut site, body) = (Mesh::single(), noise(1, 5000));
    site.ok("send orders first");
    site.command("send orders").stdin(&body).ok();
    site.kill();
    spoil(&site, &body[2000..2032]);
    site.start();
    // If the agent made one more commit before it was killed, the damage is found by reading the message.
    assert_eq!(site.ok("recv orders --follow --timeout 0s"), "first");
    assert!(!report(&site, 1).unwrap().contains("nothing is lost"));
    assert!(site.command("doctor").fails(1, "found").text().contains("[store-damaged]"));
    site.crash();
    assert_eq!(report(&site, 2), None);
}

#[test]
fn a_store_that_is_older_missing_or_another_sites_at_a_start_is_reported() {
    let [mut site, mut other] = Mesh::line(["hq", "shop"]);
    let path = site.dir.join("store.redb");
    [&mut site, &mut other].into_iter().for_each(Site::stop);
    let (older, foreign) = (fs::read(&path).unwrap(), fs::read(other.dir.join("store.redb")).unwrap());
    let cases = [(Some(older), "has lost"), (Some(foreign), "is not the one"), (None, "was missing")];
    site.start();
    for (number, (contents, words)) in (1..).zip(cases) {
        site.ok("send orders lost");
        site.stop();
        assert_eq!(report(&site, number), None);
        contents.map_or_else(|| fs::remove_file(&path), |contents| fs::write(&path, contents)).unwrap();
        site.start();
        assert!(report(&site, number).unwrap().contains(words), "{words}");
    }
}

#[test]
fn a_salvage_that_a_crash_cuts_short_between_its_renamings_is_finished() {
    let mut site = Mesh::single();
    let [store, successor, kept] =
        ["store.redb", "store.damaged.1.ready", "store.damaged.1.redb"].map(|name| site.dir.join(name));
    for wreck in [&store, &kept] {
        site.ok("send orders crates");
        site.stop();
        fs::rename(&store, &successor).unwrap();
        fs::write(wreck, "the damaged store").unwrap();
        site.start();
        assert_eq!(site.ok("recv orders"), "crates");
        assert_eq!(fs::read_to_string(&kept).unwrap(), "the damaged store");
    }
}

#[test]
fn a_drain_outlasts_a_salvage() {
    let mut site = Mesh::single();
    site.ok("drain");
    site.stop();
    spoil(&site, b"redb\x1a");
    site.start();
    assert!(report(&site, 1).is_some());
    site.command("send orders x").fails(5, "being drained");
}

#[test]
fn what_is_set_aside_does_not_pile_up() {
    let mut site = Mesh::single();
    for round in 0..22 {
        site.stop();
        fs::write(site.dir.join("store.redb"), vec![0; round * 1000]).unwrap();
        site.start();
    }
    let names: Vec<_> =
        fs::read_dir(&site.dir).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    let count =
        |ending| names.iter().filter(|name| name.contains("damaged") && name.ends_with(ending)).count();
    assert_eq!([count("redb"), count("txt")], [2, 20]);
    assert!(report(&site, 22).unwrap().contains("starts empty"));
    assert_eq!(fs::read(site.dir.join("store.damaged.22.redb")).unwrap().len(), 21_000);
}
