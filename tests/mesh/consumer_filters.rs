//! Tests consumers that filter a queue with `--where`, or read it without consuming with `--peek`.

use crate::harness::{Invocation, Mesh, Site, assert_numbered};

fn recv_where(site: &Site, arguments: &str, filter: &str) -> Invocation {
    site.command(&format!("recv {arguments} --where")).arg(filter)
}

/// Receives every ready message that matches `filter`, and returns the bodies with a comma after each.
fn all_where(site: &Site, arguments: &str, filter: &str) -> String {
    recv_where(site, &format!("{arguments} --follow --timeout 0s --delimiter ,"), filter).ok()
}

#[test]
fn filter_takes_matches_by_priority_and_leaves_the_rest() {
    let site = Mesh::single();
    site.ok("send q a --header unit=C");
    site.ok("send q b --header unit=F");
    site.ok("send q c --header unit=F --qos best-effort");
    site.ok("send q d --header unit=C --qos best-effort");
    site.ok("send q e --header unit=C --priority high");
    assert_eq!(all_where(&site, "q --peek", "header.unit = 'C'"), "e,a,d,");
    assert_eq!(all_where(&site, "q", "header.unit = 'C'"), "e,a,d,");
    recv_where(&site, "q --timeout 0s", "body.missing = 1").fails(4, "no message came");
    recv_where(&site, "q", "header.unit = = 1").fails(2, "at character 15");
    let left = site.json("recv q --json");
    assert_eq!((&left["body"], &left["attempt"]), (&"b".into(), &1.into()));
    assert_eq!(site.ok("recv q"), "c");
}

#[test]
fn filter_with_zero_timeout_scans_the_whole_backlog() {
    let mut site = Mesh::single();
    site.configure("[queue.log]\nretention = '1d'");
    site.restart();
    let lines: String = (0..60_000).map(|number| format!("{{\"n\":{number}}}\n")).collect();
    for queue in ["plain", "log"] {
        site.command(&format!("send {queue} --lines")).stdin(&lines).ok();
        for arguments in [format!("{queue} --peek"), queue.to_owned()] {
            let found = all_where(&site, &arguments, "body.n IN (3, 30000, 59999)");
            assert_eq!(found, r#"{"n":3},{"n":30000},{"n":59999},"#, "{arguments}");
        }
    }
    assert_eq!((site.ready("plain"), site.ready("log")), (59_997, 0));
}

#[test]
fn filter_rechecks_messages_that_are_nacked_due_or_unblocked() {
    let site = Mesh::single();
    site.ok("send q leased --header wanted=yes");
    let lease = site.recv_lease("q --lease 1h");
    site.ok("send q unwanted --order-key k");
    site.ok("send q behind --order-key k --header wanted=yes");
    site.ok("send q free --header wanted=yes");
    let search = recv_where(&site, "q --count 4", "header.wanted = 'yes'").spawn();
    search.wait_for_lines(1);
    site.ok(&format!("nack {lease}"));
    search.wait_for_lines(2);
    assert_eq!(site.ok("recv q"), "unwanted");
    search.wait_for_lines(3);
    site.ok("send q due --header wanted=yes --delay 300ms");
    assert_eq!(search.wait().ok(), "free\nleased\nbehind\ndue\n");
}

#[test]
fn peek_shows_each_message_once_across_a_crash_and_takes_none() {
    let mut site = Mesh::single();
    site.send_numbered("q --order-key k", 0..3000);
    site.ok("send q hidden --delay 1h");
    assert_numbered(&site.ok("recv q --peek --follow --timeout 0s"), 0..3000);
    let watcher = site.command("recv q --peek --count 3010").spawn();
    watcher.wait_for_lines(3000);
    site.crash();
    site.send_numbered("q", 3000..3010);
    assert_numbered(&watcher.wait().ok(), 0..3010);

    assert_eq!((site.ready("q"), site.leased("q")), (3010, 0));
    assert_eq!(site.json("recv q --peek --json")["attempt"], 0);
    assert_eq!(site.json("recv q --json")["attempt"], 1);
    site.command("recv q --peek --lease 1m").fails(2, "--lease");
}
