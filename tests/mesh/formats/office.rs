//! Makes and opens the fixture site `office`, which has the state that only version 2 of the store can hold.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::{Version, assert_covers, assert_undamaged, copy_files, remove_incidental_files};
use crate::harness::{Mesh, wait_until};
use crate::mqtt::device::Broker;

/// Writes the site's folder to `folder`.
pub(super) fn generate(folder: &Path) {
    let [mut office, mut branch] = Mesh::line(["office", "branch"]);
    office.ok("send lost@branch x --ack delivered");
    branch.kill();
    branch.wipe();
    branch.join();
    branch.start();
    wait_until("the loss is reported", || office.ok("losses list --json").contains("office-"));

    fs::write(office.scratch("fleet.toml"), "[sites.'*'.queue.orders]\nmax_attempts = 7").unwrap();
    office.command("fleet apply").arg(office.scratch("fleet.toml")).ok();
    wait_until("both sites have their parts", || office.ok("fleet status").matches("applied").count() == 2);
    branch.stop();

    Broker::at(&office).resume("display").subscribed("meters/#").leave();
    office.ok("publish meters.gas 17");
    office.ok("token create gone");
    office.ok("token revoke gone");
    office.ok("send stale x --ttl 1ms");
    office.wait_for_count("dead", 1);

    // A restored store has no free pages. The commits after the restore are in its journal alone.
    let backup = office.back_up("office.backup");
    office.wipe_and_restore(&backup);
    office.ok("send journal last-commit");
    office.kill();
    copy_files(&office.dir, folder);
    fs::write(folder.join("waypost.toml"), "").unwrap();
    remove_incidental_files(folder);
}

#[test]
fn killed_fixture_site_still_has_its_journal_and_the_state_of_its_doors() {
    let mut office = Version::NEWEST.site("office");
    office.start();
    assert_eq!(office.ok("recv journal"), "last-commit");
    assert_eq!(Broker::at(&office).resume("display").text(), "meters/gas=17");
    assert_covers(
        office.json("losses list --json"),
        json!([{ "to": "branch", "queue": "lost", "messages": 1 }]),
    );
    assert_covers(office.json("dead list --json"), json!([{ "to": "stale@office", "failure": "expired" }]));
    assert_covers(office.json("fleet status branch --json"), json!([{ "state": "applied" }]));
    assert_eq!(office.json("check --json")["queue"]["orders"]["max_attempts"], 7);
    assert_undamaged(&mut office);
}
