//! Tests that the real binary opens the fixture files, and refuses files from a later release.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use redb::Database;
use serde_json::json;
use waypost_mcl::wire;

use super::{
    ROWS, SURVEY, Version, assert_covers, assert_undamaged, credentials_for, in_repository, invited, tables,
};
use crate::harness::{Mesh, Site, waypost};

#[test]
fn fixture_stores_have_a_row_in_every_table() {
    /// These rows last for moments, or need leaves or release 0.1.0. The core's format tests fix their bytes instead.
    const RARE: [u8; 4] = [68, 69, 70, 71];
    let page = fs::read_to_string(in_repository("docs/internals/formats/store.md")).unwrap();
    let source = fs::read_to_string(in_repository("core/src/store/key.rs")).unwrap();
    let numbered = |line: &str| {
        let (number, rest) = line.strip_prefix("| ")?.split_once(" | `")?;
        let variant = format!(" {} = {number},", rest.split('`').next()?);
        let number = number.parse::<u8>().ok().inspect(|_| assert!(source.contains(&variant), "{variant}"));
        number.filter(|number| !RARE.contains(number))
    };
    let sites = [Version(1).site("hq"), Version(2).site("hq"), Version(2).site("office")];
    let with_rows = sites.iter().flat_map(tables).filter(|number| !RARE.contains(number));
    assert_eq!(BTreeSet::from_iter(with_rows), page.lines().filter_map(numbered).collect());
}

#[test]
fn fixture_site_still_has_its_messages_and_state() {
    Version::ALL.into_iter().for_each(check_messages_and_state);
}

fn check_messages_and_state(version: Version) {
    let mut hq = version.site("hq");
    hq.start();
    assert_covers(hq.json("status --json"), json!({ "arriving": 1, "contracts": [{ "on_time": 1 }] }));
    let order = json!({
        "body": "two-crates", "from": "shop", "priority": "high", "headers": { "customer": "17" }, "order_key": "c17",
    });
    let first = hq.json("recv orders --json");
    assert!(first["event_time"].as_str().unwrap().starts_with("2026-01-31T06:00:00"));
    assert_covers(first, order);
    assert_eq!(hq.ok("recv orders"), "three-crates");
    assert_eq!(hq.command("recv photos").run().stdout, super::photo());
    hq.recv_file("reports", &[b'r'; 70_000]);
    assert_eq!(hq.ok("recv narrow --count 2"), "second\nthird");
    assert_eq!(hq.ok("recv weather --count 2"), "rain\nsnow");
    assert_eq!(hq.ok("retained #"), "calm\n21\nrain\nsnow");
    assert_eq!(
        [hq.recv_all("log --group audit"), hq.recv_all("log --group new --offset start")],
        ["two", "one two"]
    );

    // Depending on today's date, one reminder may be due, and the lease and the dedup id may have expired.
    let due = hq.recv_all("reminders");
    assert!(matches!((&*due, hq.delayed("reminders")), ("", 2) | ("next-year", 1)), "{due}");
    let job = hq.recv_all("jobs");
    assert!(matches!((&*job, hq.leased("jobs")), ("", 1) | ("leased", 0)), "{job}");
    let label = hq.json("recv labels --json");
    let again =
        hq.ok("send labels print-a-label-for-each-of-the-shelves --dedup-id shelves --header copies=2");
    assert_eq!(hq.ready("labels"), u64::from(label["id"] != again));

    let dead = hq.json("dead list --json");
    let failures =
        json!([{ "to": "broken@hq", "failure": "rejected" }, { "from": "thief", "failure": "revoked" }]);
    assert_covers(dead.clone(), failures);
    assert_eq!(hq.json(&format!("dead show {} --json", dead[1]["id"].as_str().unwrap()))["body"], "stolen");
    let replies = hq.json("replies list --json");
    assert_covers(
        replies.clone(),
        json!([{ "state": "replied" }, { "state": "waiting" }, { "state": "waiting" }]),
    );
    assert_eq!(hq.ok(&format!("poll {}", replies[0]["id"].as_str().unwrap())), "CRATES");

    assert_covers(hq.json("list show --json"), json!([{ "name": "north", "sites": ["bergen", "oslo"] }]));
    assert_covers(hq.json("token list --json"), json!([{ "name": "kiosk", "send": ["sales"] }]));
    let links = hq.json("links --json");
    assert_covers(links.clone(), json!([{ "site": "shop", "name": "line", "rate_bytes_per_s": 12_500 }]));
    assert!(links[0]["why"].as_str().unwrap().contains("paused"));
    hq.wait_for_advertised(3, "subscriptions");
    assert!(hq.command("sites --health").run().text().contains("shop"));
    assert_undamaged(&mut hq);
}

#[test]
fn fixture_site_delivers_its_pending_messages() {
    Version::ALL.into_iter().for_each(check_pending_messages);
}

fn check_pending_messages(version: Version) {
    let mut hq = version.site("hq");
    let mesh = Mesh::of(&hq);
    let join = |name| invited(&version.made(), &mesh, name, hq.address());
    // From version 2 on, the message in transit is encrypted for the key in the depot's invitation.
    let (mut shop, mut depot) =
        (join("shop"), if version == Version(1) { mesh.join("depot", &[&hq]) } else { join("depot") });
    [&mut hq, &mut shop, &mut depot].into_iter().for_each(Site::start);
    assert_eq!([depot.ok("recv parcels"), depot.ok("recv notices")], ["in-transit", "for-both"]);
    assert_eq!([shop.ok("recv notices"), shop.ok("recv news")], ["for-both", "calm"]);
    shop.recv_file("surveys", &vec![0; SURVEY]);
    shop.wait_for_ready("prices", 1);
    shop.ok("serve prices --timeout 0s -- echo 84");
    let request = hq.json("replies list --json")[2]["id"].as_str().unwrap().to_owned();
    assert_eq!(hq.ok(&format!("poll {request} --timeout 1m")), "84");
    hq.wait_for_empty_outbox();
    assert_undamaged(&mut hq);
}

#[test]
fn fixture_backup_export_and_credentials_still_work() {
    Version::ALL.into_iter().for_each(|version| check_backup_export_and_credentials(&version.made()));
}

fn check_backup_export_and_credentials(fixtures: &Path) {
    let mut hq = Mesh::new().blank("hq");
    hq.command("restore").arg(fixtures.join("hq.backup")).ok();
    hq.ok("token resume --all");
    for name in ["site.key", "mesh.key", "papers", "tokens", "waypost.toml"] {
        assert_eq!(fs::read(hq.dir.join(name)).unwrap(), fs::read(fixtures.join("hq").join(name)).unwrap());
    }
    hq.set(&format!("listen = '{}'", hq.address()));
    hq.start();
    hq.command("import").arg(fixtures.join("shop.stick")).ok();
    assert_eq!([hq.ok("recv orders"), hq.ok("recv mail")], ["two-crates", "by-stick"]);

    let till = credentials_for(fixtures, &hq);
    waypost("send sales receipt-2 --agent").arg(&till).ok();
    waypost("send orders more --agent").arg(&till).fails(5, "till");
    assert_eq!(hq.recv_all("sales"), "receipt-1 receipt-2");
    assert_undamaged(&mut hq);
}

#[test]
fn fixture_invitation_and_config_keep_their_meaning() {
    Version::ALL.into_iter().for_each(check_invitation_and_config);
}

fn check_invitation_and_config(version: Version) {
    let fixtures = version.made();
    let shop = Mesh::new().blank("shop");
    shop.command("join").arg(fixtures.join("shop.invite")).ok();
    let joined =
        json!({ "site": "shop", "default_route": "hq", "peer": [{ "address": "hq.example.com:7400" }] });
    assert_covers(shop.json("check --json"), joined);

    let now = waypost("check --json").arg(version.config()).ok();
    let [now, then] = [now, fs::read_to_string(fixtures.join("config.json")).unwrap()];
    assert_covers(serde_json::from_str(&now).unwrap(), serde_json::from_str(&then).unwrap());
}

#[test]
fn newer_store_is_refused_and_left_unchanged() {
    let hq = Version(1).site("hq");
    let store = hq.dir.join("store.redb");
    let database = Database::open(&store).unwrap();
    let (key, row) = ([0], wire::encode(&(1000_u32, "what follows is unknown")));
    let value = [&row[..], &crc32fast::hash(&[&key, &row[..]].concat()).to_le_bytes()].concat();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(ROWS).unwrap().insert(&key[..], &value[..]).unwrap();
    transaction.commit().unwrap();
    let crashed = fs::read(&store).unwrap();
    drop(database);

    for bytes in [fs::read(&store).unwrap(), crashed] {
        fs::write(&store, &bytes).unwrap();
        let file = store.metadata().unwrap().ino();
        hq.command("agent").fails(1, "format 1000, which is newer");
        hq.command("backup").arg(hq.scratch("backup")).fails(1, "format 1000, which is newer");
        hq.command("doctor").run();
        assert!(fs::read(&store).unwrap() == bytes && store.metadata().unwrap().ino() == file);
    }
}

#[test]
fn newer_backup_or_export_asks_for_an_upgrade() {
    let site = Mesh::single();
    let newer = |name: &str, at: usize, version: u8| {
        let mut bytes = fs::read(Version::NEWEST.made().join(name)).unwrap();
        bytes[at] = version;
        fs::write(site.scratch(name), bytes).unwrap();
        site.scratch(name)
    };
    site.command("import").arg(newer("shop.stick", 14, b'9')).fails(1, "upgrade waypost");
    Mesh::of(&site)
        .blank("hq")
        .command("restore")
        .arg(newer("hq.backup", 15, 255))
        .fails(1, "upgrade waypost");
}
