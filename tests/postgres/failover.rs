//! Tests a site with two machines.

use std::fs;
use std::net::TcpStream;

use rustix::process::Signal;

use crate::harness::{Cut, Mesh, Port, Site, Tap, assert_numbered, numbered, wait_until, waypost};
use crate::server::Server;

/// Starts `hq` and its standby, and a shop that dials both.
fn start_all(mesh: &Mesh, hq: &mut Site) -> (Site, Site) {
    let mut standby = hq.standby("second");
    let mut shop = mesh.join("shop", &[hq]);
    shop.reconfigure(
        &format!("\"{}\"", hq.address()),
        &format!("['{}', '{}']", hq.address(), standby.address()),
    );
    [&mut *hq, &mut standby, &mut shop].into_iter().for_each(Site::start);
    assert_eq!([hq.role(), standby.role()], ["active", "standby"]);
    (standby, shop)
}

#[test]
fn standby_takes_over_with_every_message_lease_outcome_and_dedup_id() {
    let server = Server::start();
    let (mesh, mut hq) = server.head_office();
    let (standby, shop) = start_all(&mesh, &mut hq);
    shop.send_numbered("sales@hq --ack delivered", 0..350);
    hq.recv_numbered("sales", 0..100);
    let id = hq.ok("send jobs first --dedup-id once");
    let lease = hq.recv_lease("jobs --lease 1h");
    for site in [&hq, &standby, &shop] {
        site.ok("doctor");
    }

    hq.kill();
    hq.wipe();
    standby.wait_for_role("active");
    assert_eq!(standby.ok("send jobs first --dedup-id once"), id);
    standby.ok(&format!("ack {lease}"));
    standby.assert_empty("jobs");
    shop.send_numbered("sales@hq --ack delivered", 350..400);
    standby.recv_numbered("sales", 100..400);
    shop.ok("doctor");
    standby.ok("doctor");
}

#[test]
fn token_that_is_revoked_on_the_active_machine_stays_revoked_after_a_takeover() {
    let server = Server::start();
    let (mesh, mut hq) = server.head_office();
    ["till", "scale"].into_iter().for_each(|name| drop(hq.ok(&format!("token create {name}"))));
    let (standby, _shop) = start_all(&mesh, &mut hq);
    fs::copy(hq.dir.join("tokens"), standby.dir.join("tokens")).unwrap();
    let before = fs::read(hq.dir.join("tokens")).unwrap();
    hq.ok("token revoke till");
    // The revocation is in the store once it is applied to an older copy of the file.
    fs::write(hq.dir.join("tokens"), before).unwrap();
    let has_only_scale = |site: &Site| site.json("token list --json").as_array().unwrap().len() == 1;
    wait_until("the revocation is stored", || has_only_scale(&hq));
    hq.kill();
    wait_until("the standby has revoked the token", || has_only_scale(&standby));
    assert!(standby.ok("token list").contains("scale"));
}

#[test]
fn remote_client_and_peer_with_two_tables_follow_each_handover_and_see_no_clone() {
    let server = Server::start();
    let (mesh, first) = server.head_office();
    let mut machines = [first.standby("second"), first];
    let (mut shop, credentials) =
        (mesh.join("shop", &[&machines[0], &machines[1]]), machines[1].scratch("client"));
    let peers = machines.each_ref().map(|it| format!("--peer={}", it.address()));
    machines[1].command("invite till --client --out").arg(&credentials).args(peers).ok();
    machines.reverse();
    machines.iter_mut().chain([&mut shop]).for_each(Site::start);
    let mut sender = waypost("send sales@shop --lines --agent").arg(&credentials).piped().spawn();
    let mut input = sender.input();
    for round in 0..6 {
        std::io::Write::write_all(&mut input, numbered(10 * round..10 * round + 10).as_bytes()).unwrap();
        shop.wait_for_ready("sales", 10 * round as u64 + 10);
        machines[round % 2].stop();
        machines[1 - round % 2].wait_for_role("active");
        machines[round % 2].start();
    }
    drop(input);
    sender.wait().ok();
    shop.recv_numbered("sales", 0..60);
    assert!(machines.iter().chain([&shop]).all(|site| !site.log().contains("clone")));
}

#[test]
fn frozen_machine_is_replaced_and_confirms_nothing_when_it_thaws() {
    let server = Server::start();
    let (mesh, mut hq) = server.head_office();
    let (mut standby, shop) = start_all(&mesh, &mut hq);
    let mut sender = hq.command("send sales --lines").piped().spawn();
    let mut input = sender.input();
    std::io::Write::write_all(&mut input, b"before\n").unwrap();
    sender.wait_for_lines(1);

    hq.agent().signal(Signal::STOP);
    std::io::Write::write_all(&mut input, b"frozen\n").unwrap();
    drop(input);
    standby.wait_for_role("active");
    shop.ok("send sales@hq meanwhile --ack delivered");
    hq.agent().signal(Signal::CONT);
    sender.wait_for_stderr("waiting until this machine is active");
    assert_eq!((sender.stdout().lines().count(), &*hq.role(), standby.ready("sales")), (1, "standby", 2));
    hq.command("queue purge sales").fails(1, "this machine is a standby");

    standby.stop();
    sender.wait().ok();
    assert_eq!(hq.recv_all("sales"), "before meanwhile frozen");
    shop.wait_for_path(&["hq"]);
    assert!(!shop.log().contains("clone") && !hq.log().contains("cannot listen"));
}

#[test]
fn machine_that_is_cut_off_closes_its_doors_and_its_late_commit_is_fenced() {
    let server = Server::start();
    let (_, mut hq) = server.head_office();
    let (mut standby, tap, door) = (hq.standby("second"), Tap::to(server.port.address()), Port::reserve());
    hq.reconfigure(&server.port.address().to_string(), &tap.address().to_string());
    hq.configure(&format!("[mqtt]\nlisten = '{}'\nanonymous = true", door.address()));
    hq.start();
    standby.start();
    TcpStream::connect(door.address()).unwrap();

    // The tap holds the commit back, and delivers it once the standby has taken over.
    tap.cut(Cut::Everything);
    let sender = hq.command("send sales late").spawn();
    standby.wait_for_role("active");
    wait_until("the door has closed", || TcpStream::connect(door.address()).is_err());
    assert!(TcpStream::connect(hq.address()).is_err());
    hq.wait_for_problem("store-unavailable", "has not answered");
    tap.cut(Cut::Nothing);
    hq.wait_for_no_problem("store-unavailable");
    standby.ok("send sales meanwhile");
    assert_eq!((standby.ready("sales"), &*sender.stdout()), (1, ""));

    standby.stop();
    sender.wait().ok();
    assert_eq!(hq.recv_all("sales"), "meanwhile late");
    wait_until("the door is open again", || TcpStream::connect(door.address()).is_ok());
}

#[test]
fn outage_makes_senders_wait_and_leaves_the_same_machine_active() {
    let mut server = Server::start();
    let (mesh, mut hq) = server.head_office();
    let (standby, shop) = start_all(&mesh, &mut hq);
    server.crash();
    standby.wait_for_problem("store-unavailable", "refused");
    let sender = hq.command("send sales local").spawn();
    sender.wait_for_stderr("cannot be used");
    shop.ok("send sales@hq remote");
    assert_eq!((&*sender.stdout(), shop.count("outbox")), ("", 1));

    server.run();
    sender.wait().ok();
    shop.wait_for_empty_outbox();
    assert_eq!((hq.ready("sales"), &*standby.role()), (2, "standby"));
    for site in [&hq, &standby, &shop] {
        wait_until("nothing is wrong", || site.command("doctor").run().status == Some(0));
    }
}

#[test]
fn promoted_synchronous_replica_has_everything_and_an_unreplicated_commit_is_not_confirmed() {
    let primary = Server::start();
    let (replica, (mesh, mut hq)) = (primary.replica(), primary.head_office());
    primary.as_superuser("ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()");
    primary.wait_for("SELECT sync_state FROM pg_stat_replication", "sync");
    hq.reconfigure("app@", &format!("app@{},", replica.port.address()));
    let (_standby, shop) = start_all(&mesh, &mut hq);
    shop.send_numbered("sales@hq --ack delivered", 0..100);

    // The server reports success for a commit whose wait is cancelled, with only a warning.
    replica.signal(Signal::STOP);
    let sender = hq.command("send sales --lines").stdin(numbered(100..101)).spawn();
    primary.wait_for("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'", "t");
    hq.agent().wait_for_stderr("stopped waiting for its synchronous replica");
    assert_eq!(sender.stdout(), "");

    // A primary that hangs still accepts connections.
    primary.signal(Signal::STOP);
    replica.signal(Signal::CONT);
    replica.as_superuser("SELECT pg_promote()");
    sender.wait().ok();
    shop.send_numbered("sales@hq --ack delivered", 101..200);
    assert_numbered(&hq.ok("recv sales --count 200"), 0..200);
    hq.assert_empty("sales");
    assert_eq!(shop.json("losses list --json"), serde_json::json!([]));
}

#[test]
fn standby_reloads_its_config_and_its_list_of_addresses_may_name_other_machines() {
    let server = Server::start();
    let (_, mut hq) = server.head_office();
    let (mut standby, extra) = (hq.standby("second"), Port::reserve());
    let own = standby.address();
    // Nothing is sent to the documentation address. The agent only fails to bind it.
    standby
        .reconfigure(&format!("\"{own}\""), &format!("['192.0.2.1:7400', '{own}', '{}']", extra.address()));
    hq.start();
    standby.start();
    standby.configure("[[trigger]]\nqueue = 'shout'\ncommand = ['tr', 'a-z', 'A-Z']");
    standby.ok("reload");
    assert!(standby.ok("status").contains("is a standby of \"hq\""));
    fs::remove_dir_all(standby.dir.join("store.cache")).unwrap();
    hq.stop();
    assert_eq!(standby.ok("call shout crates"), "CRATES");
    assert!([own, extra.address()].into_iter().all(|address| TcpStream::connect(address).is_ok()));
    assert_eq!(standby.problems("cannot-listen"), [""; 0]);
}
