//! Tests a store in PostgreSQL with one machine: its cache, its size, restores, moves, and the server's settings.

use std::fs;

use crate::harness::{Cut, Mesh, Site, Tap, numbered, random_bytes, wait_until};
use crate::server::Server;

const LOG: &str = "(SELECT oid::regclass FROM pg_class WHERE relname LIKE 'waypost%log')";

/// The bytes that all the store's tables take.
fn size(server: &Server) -> u64 {
    let sql = "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relname LIKE 'waypost%' AND relkind = 'r'";
    server.sql(sql).parse().unwrap()
}

fn lose_cache(site: &mut Site) {
    site.kill();
    fs::remove_dir_all(site.dir.join("store.cache")).unwrap();
    site.start();
    site.wait_for_role("active");
}

#[test]
fn cache_is_rebuilt_when_it_is_lost_or_damaged() {
    let server = Server::start();
    let (_, mut hq) = server.head_office();
    hq.start();
    hq.send_numbered("sales", 0..3000);
    lose_cache(&mut hq);
    hq.recv_numbered("sales", 0..1000);
    for (round, file) in (1..).zip(["store.data", "store.redb"]) {
        hq.stop();
        let path = hq.dir.join("store.cache").join(file);
        let mut bytes = fs::read(&path).unwrap();
        bytes.iter_mut().skip(5000).step_by(1000).for_each(|byte| *byte ^= 1);
        fs::write(&path, bytes).unwrap();
        hq.start();
        hq.recv_numbered("sales", 1000 * round..1000 * (round + 1));
    }
    hq.assert_empty("sales");
    hq.ok("doctor");
    assert!(!server.dump().contains(&hex::encode(numbered(7..8).trim_end())));
}

#[test]
fn tables_stay_in_proportion_to_the_backlog_despite_a_frozen_standby() {
    let server = Server::start();
    let (_, mut hq) = server.head_office();
    let (mut standby, file) = (hq.standby("second"), random_bytes(1, 8 << 20));
    hq.start();
    standby.start();
    hq.send_file("kept", "survey", &file);
    for round in 0..12 {
        hq.send_file("passing", "survey", &file);
        hq.ok("queue purge passing");
        if round == 2 {
            standby.agent().signal(rustix::process::Signal::STOP);
        }
    }
    wait_until("the log is trimmed", || size(&server) < 3 * file.len() as u64);
    standby.agent().signal(rustix::process::Signal::CONT);
    hq.stop();
    assert!(standby.command("recv kept").run().stdout == file);
    wait_until("the log is nearly empty", || size(&server) < 3 << 20);
    standby.ok("doctor");
}

#[test]
fn commit_whose_answer_is_lost_is_stored_once() {
    let server = Server::start();
    let ((_, mut hq), tap) = (server.head_office(), Tap::to(server.port.address()));
    hq.reconfigure(&server.port.address().to_string(), &tap.address().to_string());
    hq.start();
    let mut sender = hq.command("send sales --lines").piped().spawn();
    let mut input = sender.input();
    std::io::Write::write_all(&mut input, b"first\n").unwrap();
    sender.wait_for_lines(1);
    tap.cut(Cut::ToDialler);
    std::io::Write::write_all(&mut input, b"second\n").unwrap();
    drop(input);
    hq.agent().wait_for_stderr("no longer active");
    assert_eq!(sender.stdout().lines().count(), 1);
    tap.cut(Cut::Nothing);
    sender.wait().ok();
    assert_eq!(hq.recv_all("sales"), "first second");
}

#[test]
fn database_that_has_gone_back_in_time_counts_as_a_restore() {
    for has_cache in [true, false] {
        let server = Server::start();
        let (mesh, mut hq) = server.head_office();
        let mut shop = mesh.join("shop", &[&hq]);
        hq.start();
        shop.start();
        shop.ok("send sales@hq kept --ack delivered");
        let dump = server.dump();
        shop.ok("send sales@hq lost --ack delivered");
        if !has_cache {
            hq.stop();
            fs::remove_dir_all(hq.dir.join("store.cache")).unwrap();
        }
        server.sql(&format!("BEGIN; {dump} COMMIT"));
        if has_cache {
            hq.wait_for_problem("restored", "gone back in time");
            hq.ok("send sales lost-too");
            server.sql(&format!("BEGIN; {dump} COMMIT"));
            wait_until("both newer copies are kept", || {
                [1, 2].iter().all(|it| hq.dir.join(format!("store.newer.{it}/store.redb")).exists())
            });
        } else {
            hq.start();
        }
        shop.wait_for_problem("messages-lost", "1 message from shop for sales@hq");
        shop.ok("send sales@hq later --ack delivered");
        assert_eq!(hq.recv_all("sales"), "kept later");
    }
}

#[test]
fn log_with_a_gap_is_reported_and_not_run_whatever_the_cache_has() {
    let server = Server::start();
    let (_, mut hq) = server.head_office();
    let (mut warm, cold) = (hq.standby("warm"), hq.standby("cold"));
    warm.start();
    warm.stop();
    let gap = server.sql(&format!("SELECT format('SELECT max(number) + 1 FROM %s', {LOG}) \\gexec"));
    hq.start();
    (0..3).for_each(|_| drop(hq.ok("send sales crates")));
    hq.stop();
    server.sql(&format!("SELECT format('DELETE FROM %s WHERE number = {gap}', {LOG}) \\gexec"));
    for mut machine in [warm, cold] {
        machine.start();
        machine.wait_for_problem("store-unavailable", &format!("entry {gap} of the store's log is missing"));
        assert_eq!(machine.role(), "standby");
    }
}

#[test]
fn settings_that_could_lose_a_commit_are_overridden_or_refused() {
    let mut server =
        Server::with("synchronous_commit = off\nwal_writer_delay = 10s\nstatement_timeout = 1min");
    server.as_superuser("CHECKPOINT");
    let (_, mut hq) = server.head_office();
    hq.start();
    hq.ok("send sales crates");
    hq.kill();
    server.crash();
    server.run();
    fs::remove_dir_all(hq.dir.join("store.cache")).unwrap();
    hq.start();
    assert_eq!(hq.ready("sales"), 1);

    server.as_superuser("ALTER SYSTEM SET fsync = off; SELECT pg_reload_conf()");
    hq.wait_for_problem("store-unavailable", "fsync = off");
    hq.stop();
    hq.command("agent").fails(1, "the server has fsync = off, so it could lose a commit");
    server.as_superuser("ALTER SYSTEM RESET fsync; SELECT pg_reload_conf()");
    server.wait_for("SHOW fsync", "on");
    hq.start();
    server.sql(&format!("SELECT format('ALTER TABLE %s_0 SET UNLOGGED', {LOG}) \\gexec"));
    hq.wait_for_problem("store-unavailable", "is unlogged");
    hq.stop();
    hq.command("agent").fails(1, "is unlogged");
}

#[test]
fn tls_verifies_the_server_and_the_password_is_never_shown() {
    let mut server = Server::start();
    let (_, mut hq) = server.head_office();
    ["server", "other"].iter().for_each(|name| drop(hq.create_certificate(name)));
    for (from, to) in [("server.pem", "server.crt"), ("server.key", "server.key")] {
        server.append(to, &fs::read_to_string(hq.dir.join(from)).unwrap());
    }
    server.as_superuser("ALTER SYSTEM SET ssl = on; ALTER ROLE app PASSWORD 'open sesame'");
    fs::write(
        server.data().join("pg_hba.conf"),
        "host all postgres all trust\nhostssl all app all scram-sha-256\n",
    )
    .unwrap();
    server.crash();
    server.run();

    hq.reconfigure(&format!("postgres = '{}'", server.url()), "postgres_file = 'store.secret'");
    let url = server.url().replace("app@", "app:open%20sesame@");
    for (url, problem) in [
        (format!("{url}?sslrootcert=other.pem"), "invalid peer certificate"),
        (format!("{url}?sslrootcert=server.pem").replace("127.0.0.1", "localhost"), "not valid for name"),
        (format!("{url}x?sslrootcert=server.pem"), "does not exist"),
    ] {
        fs::write(hq.dir.join("store.secret"), format!("\u{feff}{url}\r\n")).unwrap();
        hq.start();
        hq.wait_for_problem("store-unavailable", problem);
        hq.stop();
    }
    hq.reconfigure("postgres_file = 'store.secret'", &format!("postgres = '{url}?sslrootcert=server.pem'"));
    hq.start();
    assert_eq!(hq.role(), "active");
    assert!(!(hq.log() + &hq.ok("check")).contains("sesame"));
}

#[test]
fn one_command_moves_a_site_into_postgres_and_one_moves_it_back() {
    let (server, [mut hq, shop]) = (Server::start(), Mesh::line(["hq", "shop"]));
    let (config, to_postgres) = (
        fs::read_to_string(hq.dir.join("waypost.toml")).unwrap(),
        format!("store to-postgres {}", server.url()),
    );
    shop.send_numbered("sales@hq --ack delivered", 0..3000);
    hq.command(&to_postgres).fails(1, "already running");
    hq.kill();
    hq.command(&format!("{to_postgres}x")).fails(1, "does not exist");
    assert_eq!(fs::read_to_string(hq.dir.join("waypost.toml")).unwrap(), config);

    for round in 0..2 {
        hq.ok(&to_postgres);
        hq.command(&to_postgres).fails(1, "already in");
        let mut standby = hq.standby(&format!("standby-{round}"));
        standby.start();
        standby.recv_numbered("sales", 1000 * round..1000 * round + 500);
        hq.command("store to-disk").fails(1, "stop its agent on every machine first");
        standby.stop();

        hq.ok("store to-disk");
        standby.command("agent").fails(1, "has been moved out of the database");
        standby.command("store to-disk").fails(1, "has been moved out of the database");
        assert!(
            size(&server) < 200_000
                && fs::read_to_string(hq.dir.join("waypost.toml")).unwrap().trim() == config.trim()
        );
        hq.start();
        hq.recv_numbered("sales", 1000 * round + 500..1000 * round + 1000);
        shop.wait_for_path(&["hq"]);
        hq.ok("doctor");
        hq.stop();
    }
}

#[test]
fn agent_does_not_start_empty_when_its_config_and_its_folder_disagree() {
    let (server, mut site) = (Server::start(), Mesh::single());
    let table = format!("[store]\npostgres = '{}'", server.url());
    site.ok("send sales crates");
    site.stop();
    site.configure(&table);
    site.command("agent").fails(1, "waypost store to-postgres");
    site.ok("store to-postgres");
    site.start();
    site.stop();
    site.reconfigure(&table, "");
    site.command("agent").fails(1, "the site's messages are in PostgreSQL");
    site.configure(&table);
    site.start();
    assert_eq!(site.ok("recv sales"), "crates");
}

#[test]
fn backup_has_the_messages_whether_or_not_the_agent_runs_and_never_replaces_a_live_store() {
    let server = Server::start();
    let (_, mut hq) = server.head_office();
    hq.start();
    hq.send_numbered("sales", 0..100);
    let running = hq.back_up("running");
    hq.stop();
    fs::remove_dir_all(hq.dir.join("store.cache")).unwrap();
    for backup in [hq.back_up("stopped"), running] {
        hq.wipe();
        hq.command("restore").arg(backup).ok();
        hq.command("store to-postgres").fails(1, "already holds a store");
        server.sql("DROP OWNED BY app");
        hq.ok("store to-postgres");
        hq.start();
        hq.recv_numbered("sales", 0..100);
        hq.stop();
    }
}
