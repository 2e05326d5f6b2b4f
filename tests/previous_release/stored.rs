//! Has release 0.1.0 write site folders, backups, sticks and invitations, and checks that this release finds everything in them.

use crate::harness::{Site, random_bytes, wait_until};
use crate::{install, old_chain};

fn file() -> Vec<u8> {
    random_bytes(5, 3 << 20)
}

/// Fills hq with one of everything that a site stores, and returns the ids of an answered request and of one that waits.
fn fill(hq: &mut Site) -> [String; 2] {
    hq.configure("[queue.ledger]\nretention = '1d'");
    hq.start();
    hq.send_numbered("orders", 0..300);
    hq.recv_numbered("orders", 0..100);
    hq.send_file("files", "ledger.bin", &file());
    hq.ok("send headed tea --header colour=green --priority high --dedup-id once");
    hq.ok("send later tomorrow --delay 1d");
    hq.ok("send spoilt milk --ttl 1ms");
    hq.wait_for_count("dead", 1);
    hq.send_numbered("ledger", 0..10);
    hq.recv_numbered("ledger --group auditors", 0..4);
    hq.ok("subscription add prices.# --queue seen");
    hq.ok("publish prices.tea 3 --retain");
    hq.ok("list set north shop");
    hq.send_numbered("prices@shop", 0..200);
    hq.send_file("files@shop", "prices.bin", &file());
    let requests = ["call shout tea --async", "call shout@shop milk --async"].map(|call| hq.ok(call));
    hq.ok(&format!("reply {} TEA", hq.recv_lease("shout --lease 1h")));
    requests
}

/// Starts the relay and the shop in this release, and checks that hq still has all that [`fill`] gave it.
fn check([hq, relay, shop]: &mut [Site; 3], [answered, waiting]: &[String; 2]) {
    hq.recv_numbered("orders", 100..300);
    hq.recv_file("files", &file());
    hq.ok("send headed tea --header colour=green --priority high --dedup-id once");
    let headed = hq.json("recv headed --json");
    assert_eq!([&headed["headers"]["colour"], &headed["priority"]], ["green", "high"]);
    ["orders", "headed"].into_iter().for_each(|queue| hq.assert_empty(queue));
    assert_eq!((hq.delayed("later"), hq.count("dead")), (1, 1));
    hq.recv_numbered("ledger --group auditors", 4..10);
    assert_eq!(hq.json_lines("retained prices.# --json")[0]["body"], "3");
    hq.ok("publish prices.milk 2");
    assert_eq!(hq.recv_all("seen"), "3 2");
    assert_eq!(hq.ok(&format!("poll {answered}")), "TEA");

    for site in [&mut *relay, &mut *shop] {
        install(site);
        site.start();
    }
    hq.send_numbered("prices@list:north", 200..201);
    shop.recv_numbered("prices", 0..201);
    shop.recv_file("files", &file());
    let _server = shop.command("serve shout -- tr a-z A-Z").spawn();
    assert_eq!(hq.ok(&format!("poll {waiting} --timeout 1m")), "MILK");
}

#[test]
fn folder_opens_whole_after_a_stop_or_a_kill() {
    for end in [Site::stop, Site::kill] {
        let mut sites = old_chain();
        let requests = fill(&mut sites[0]);
        end(&mut sites[0]);
        install(&mut sites[0]);
        sites[0].start();
        check(&mut sites, &requests);
    }
}

#[test]
fn backup_restores_whole() {
    let mut sites = old_chain();
    let requests = fill(&mut sites[0]);
    let backup = sites[0].back_up("backup");
    install(&mut sites[0]);
    sites[0].wipe_and_restore(&backup);
    check(&mut sites, &requests);
}

#[test]
fn relay_delivers_what_it_held_before_its_upgrade() {
    let [mut hq, mut relay, mut shop] = old_chain();
    [&mut hq, &mut relay, &mut shop].into_iter().for_each(Site::start);
    shop.wait_for_path(&["relay", "hq"]);
    hq.stop_and_wait_until_noticed_by(&shop);
    shop.send_numbered("sales@hq --ack copied", 0..200);
    shop.send_file("files@hq --ack copied", "ledger.bin", &file());
    shop.kill();
    relay.kill();
    for site in [&mut relay, &mut hq] {
        install(site);
        site.start();
    }
    hq.recv_numbered("sales", 0..200);
    hq.recv_file("files", &file());
}

#[test]
fn stick_and_unused_invitation_outlive_the_release_that_wrote_them() {
    let [mut hq, _, mut shop] = old_chain();
    hq.start();
    hq.send_numbered("prices@shop", 0..200);
    hq.send_file("files@shop", "prices.bin", &file());
    hq.command("export --for shop").arg(hq.scratch("stick")).ok();
    hq.stop();

    shop.wipe();
    install(&mut shop);
    shop.join();
    shop.start();
    shop.command("import").arg(hq.scratch("stick")).ok();
    wait_until("the stick's messages are ready", || shop.ready("prices") == 200);
    shop.recv_numbered("prices", 0..200);
    shop.recv_file("files", &file());
}
