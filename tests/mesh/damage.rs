//! Tests that an agent salvages a store that is zeroed, truncated or corrupted, and reports what was lost.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use waypost_mcl::wire;

use crate::harness::{Mesh, Site, numbered, random_bytes, wait_until};

const BLOCK: usize = 4096;

const FILES: [&str; 2] = ["store.redb", "store.data"];

/// The text of the site's damage report with this number, if there is one.
fn report(site: &Site, number: u64) -> Option<String> {
    fs::read_to_string(site.dir.join(format!("store.damaged.{number}.txt"))).ok()
}

/// Flips a bit in every occurrence of `bytes` in the site's store.
fn corrupt(site: &Site, bytes: &[u8]) {
    let mut flipped = 0;
    for path in FILES.map(|name| site.dir.join(name)) {
        let (store, file) = (fs::read(&path).unwrap(), fs::File::options().write(true).open(&path).unwrap());
        for (at, _) in (0..).zip(store.windows(bytes.len())).filter(|(_, there)| *there == bytes) {
            file.write_all_at(&[bytes[0] ^ 1], at).unwrap();
            flipped += 1;
        }
    }
    assert!(flipped > 0);
}

/// Some bytes of each body in the site's store, oldest first. Bodies are encrypted, so they are read from a backup.
fn stored_bodies(site: &Site) -> Vec<Vec<u8>> {
    const ROWS: u8 = 2;
    const BODIES: u8 = 254;
    let (backup, mut bodies) = (fs::read(site.back_up("backup")).unwrap(), Vec::new());
    let mut rest = &backup[16..];
    while let Some((&length, after)) = rest.split_first_chunk() {
        let (entry, after) = after.split_at(u32::from_be_bytes(length) as usize);
        rest = &after[32..];
        let Ok((ROWS, page)) = wire::decode::<(u8, Bytes)>(entry) else { continue };
        let mut rows = &page[..];
        while let Ok(((key, value), after)) = wire::decode_first::<(Bytes, Bytes)>(rows) {
            bodies.extend((key[0] == BODIES).then(|| value[1..33].to_vec()));
            rows = after;
        }
    }
    bodies
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Damage {
    BitFlip,
    BitFlipAtPageStart,
    BitFlipInFileHeader,
    Zeros,
    RandomBytes,
    MisplacedWrite,
    Truncation,
}

const DAMAGE: [Damage; 7] = [
    Damage::BitFlip,
    Damage::BitFlipAtPageStart,
    Damage::BitFlipInFileHeader,
    Damage::Zeros,
    Damage::RandomBytes,
    Damage::MisplacedWrite,
    Damage::Truncation,
];

/// Damages random blocks of one of a store's files, and returns a description of the damage. Only blocks in use are chosen. Half of
/// the choices are among the blocks that start a page, because those hold the B-tree's structure.
fn damage_randomly(path: &Path, rng: &mut StdRng) -> String {
    let mut bytes = fs::read(path).unwrap();
    let starts = (0..bytes.len()).step_by(BLOCK);
    let used: Vec<_> = starts.filter(|&at| bytes[at..at + BLOCK] != [0; BLOCK]).collect();
    let pages: Vec<_> =
        used.iter().copied().filter(|&at| at == 0 || matches!(bytes[at..at + 2], [1 | 2, 0])).collect();
    let block = |rng: &mut StdRng| {
        let blocks = if rng.random() { &pages } else { &used };
        blocks[rng.random_range(0..blocks.len())]
    };
    let kind = DAMAGE[rng.random_range(0..DAMAGE.len())];
    let times = [1, 1, 3, 20][rng.random_range(0..4)];
    for _ in 0..times {
        let (at, other, bit) = (block(rng), block(rng), 1 << rng.random_range(0..8));
        match kind {
            Damage::BitFlip => bytes[at + rng.random_range(0..BLOCK)] ^= bit,
            Damage::BitFlipAtPageStart => bytes[at + rng.random_range(0..100)] ^= bit,
            Damage::BitFlipInFileHeader => bytes[rng.random_range(0..320)] ^= bit,
            Damage::Zeros => bytes[at..at + BLOCK].fill(0),
            Damage::RandomBytes => rng.fill(&mut bytes[at..at + BLOCK]),
            Damage::MisplacedWrite => bytes.copy_within(other..other + BLOCK, at),
            Damage::Truncation => {}
        }
    }
    if kind == Damage::Truncation {
        bytes.truncate(block(rng) + rng.random_range(0..2) * 777);
    }
    fs::write(path, bytes).unwrap();
    format!("{kind:?}, {times} times")
}

/// Checks that `text` is a subset of the numbered lines: intact, in order and without duplicates. Returns their
/// numbers.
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

/// Stores at least one of every kind of record at the site.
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

/// Tries 40 seeds. Set `DAMAGE_SEEDS` to try more.
#[test]
#[ignore = "it is slow, so only .ci/run runs it"]
fn random_damage_causes_no_wrong_message_or_unreported_loss() {
    let (mut site, file) = (Mesh::new().found("hq"), random_bytes(1, 1_100_000));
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
        site.replace_folder(&folders[seed % 2]);
        let name = FILES[usize::from(seed % 3 == 2)];
        let what = damage_randomly(&site.dir.join(name), &mut StdRng::seed_from_u64(seed as u64));
        eprintln!("seed {seed}: {name}, {what}");
        site.start();
        // A backup reads every page, so any salvage happens here and not between the counts below.
        site.command("backup").arg(site.scratch(&seed.to_string())).run();
        let _ = fs::remove_file(site.scratch(&seed.to_string()));

        let queues = ["orders", "keyed", "log --group audit"].map(|queue| take_all(&site, queue).len());
        let files = site.ready("files");
        assert!(files == 0 || site.command("recv files").run().stdout == file);
        let others = [site.count("outbox"), site.count("dead"), site.delayed("later"), files];
        let is_complete = queues == [325, 400, 370] && others == [801, 1, 1, 1];
        let report = report(&site, 1);
        eprintln!("    {queues:?} {others:?} {:?}", report.as_ref().and_then(|report| report.lines().next()));
        assert!(is_complete || report.as_ref().is_some_and(|report| !report.contains("nothing is lost")));
        salvaged += usize::from(report.is_some());

        // If a salvage had left any total wrong, deleting everything would not free all the space.
        for away in ["away", "yonder"] {
            site.ok(&format!("outbox redirect {away} hq"));
        }
        for queue in site.json("status --json")["queues"].as_array().unwrap() {
            site.ok(&format!("queue purge {}", queue["name"].as_str().unwrap()));
        }
        site.ok("dead purge --all");
        site.ok("replies forget --all");
        site.ok("publish prices.tea gone --retain --ttl 1ms");
        wait_until("all the space is free", || {
            site.command("dead purge --all").ok();
            site.count("stored_bytes") == 0
        });
        site.stop();
        assert!(self::report(&site, 2).is_none());
    }
    assert!(salvaged > seeds / 2, "{salvaged}");
}

#[test]
fn damage_found_while_running_loses_one_parcel_and_clients_continue() {
    let mut site = Mesh::single();
    // There are enough parcels that the agent does not read the middle one when it starts.
    (0..20).for_each(|batch| site.send_numbered("orders", 100 * batch..100 * (batch + 1)));
    let bodies = stored_bodies(&site);
    site.restart();
    corrupt(&site, &bodies[bodies.len() / 2]);

    let consumer = site.command("recv orders --follow").spawn();
    wait_until("the last message has arrived", || consumer.stdout().ends_with(&numbered(1999..2000)));
    // The salvage ends the leases of some messages that were already printed, so those are printed again.
    let got: BTreeSet<_> =
        consumer.stdout().lines().flat_map(|line| numbers_in(&format!("{line}\n"))).collect();
    let lost = 2000 - got.len();
    assert!((1..=100).contains(&lost), "{lost}");
    let report = report(&site, 1).unwrap();
    assert!(
        report.contains("in queue orders: ") && report.contains(&format!(" saved, {lost} lost")),
        "{report}"
    );
    site.agent().wait_for_stderr("store.damaged.1.txt");
    assert!(site.dir.join("store.damaged.1.redb").exists());
}

#[test]
fn damaged_origin_lists_its_losses_and_delivers_the_rest_in_order() {
    let [mut hq, mut shop] = Mesh::line(["hq", "shop"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    let bodies: Vec<_> = (0..6).map(|seed| random_bytes(seed, 5000)).collect();
    let ids: Vec<_> = bodies.iter().map(|body| shop.command("send orders@hq").stdin(body).ok()).collect();
    shop.stop();
    let stored = stored_bodies(&shop);
    [0, 2, 5].into_iter().for_each(|lost| corrupt(&shop, &stored[lost]));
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
    wait_until("the trace reports the message as lost", || {
        shop.ok(&format!("trace {}", ids[2])).contains("lost")
    });
    shop.wait_for_trace(ids[3].trim(), "delivered", "hq");
}

#[test]
fn parcels_waiting_at_a_damaged_relay_or_destination_are_resent() {
    let [mut hq, mut relay, shop] = Mesh::line(["hq", "relay", "shop"]);
    hq.configure("[queue.orders]\nmax_messages = 7");
    hq.ok("reload");
    shop.send_numbered("orders@hq", 0..1000);
    hq.wait_for_ready("orders", 7);
    wait_until("the relay stores some messages", || relay.count("in_transit") > 0);
    for site in [&mut hq, &mut relay] {
        site.stop();
        corrupt(site, b"redb\x1a");
    }
    hq.start();
    relay.start();
    assert!(report(&relay, 1).unwrap().contains("nothing is lost"));
    hq.recv_numbered("orders", 0..1000);
    shop.wait_for_count("outbox", 0);
    hq.assert_empty("orders");
}

#[test]
fn rolled_back_last_commit_is_reported_once() {
    let (mut site, body) = (Mesh::single(), random_bytes(1, 5000));
    site.ok("send orders first");
    site.command("send orders").stdin(&body).ok();
    site.kill();
    corrupt(&site, &stored_bodies(&site)[1]);
    site.start();
    // If the agent made one more commit before it was killed, it finds the damage only when it reads the message.
    assert_eq!(site.ok("recv orders --follow --timeout 0s"), "first");
    assert!(!report(&site, 1).unwrap().contains("nothing is lost"));
    assert!(site.command("doctor").fails(1, "found").text().contains("[store-damaged]"));
    site.crash();
    assert_eq!(report(&site, 2), None);
}

#[test]
fn older_missing_or_foreign_store_is_reported_at_start() {
    let mut site = Mesh::single();
    let path = site.dir.join("store.redb");
    site.stop();
    let foreign = fs::read(&path).unwrap();
    ["store.redb", "store.data", "store.synced"]
        .iter()
        .for_each(|name| fs::remove_file(site.dir.join(name)).unwrap());
    site.start();
    site.stop();
    let older = fs::read(&path).unwrap();
    let cases = [(Some(older), "has lost"), (Some(foreign), "is not the one"), (None, "was missing")];
    site.start();
    for (number, (contents, fragment)) in (1..).zip(cases) {
        site.ok("send orders lost");
        site.stop();
        assert_eq!(report(&site, number), None);
        contents.map_or_else(|| fs::remove_file(&path), |contents| fs::write(&path, contents)).unwrap();
        site.start();
        assert!(report(&site, number).unwrap().contains(fragment), "{fragment}");
    }
}

#[test]
fn salvage_interrupted_between_renames_is_completed() {
    let mut site = Mesh::single();
    let [store, successor, kept] =
        ["store.redb", "store.damaged.1.ready", "store.damaged.1.redb"].map(|name| site.dir.join(name));
    for damaged in [&store, &kept] {
        site.ok("send orders crates");
        site.stop();
        fs::rename(&store, &successor).unwrap();
        fs::write(damaged, "the damaged store").unwrap();
        site.start();
        assert_eq!(site.ok("recv orders"), "crates");
        assert_eq!(fs::read_to_string(&kept).unwrap(), "the damaged store");
    }
}

#[test]
fn drain_survives_a_salvage() {
    let mut site = Mesh::single();
    site.ok("drain");
    site.stop();
    corrupt(&site, b"redb\x1a");
    site.start();
    assert!(report(&site, 1).is_some());
    site.command("send orders x").fails(5, "being drained");
}

#[test]
fn damaged_stores_and_reports_are_pruned() {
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
    assert_eq!([count("redb"), count("data"), count("txt")], [2, 2, 20]);
    assert!(report(&site, 22).unwrap().contains("starts empty"));
    assert_eq!(fs::read(site.dir.join("store.damaged.22.redb")).unwrap().len(), 21_000);
}
