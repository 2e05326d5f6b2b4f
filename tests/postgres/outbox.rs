//! Tests the door that sends the rows of a transactional outbox.

use std::io::Write;

use rustix::process::Signal;

use crate::harness::{Cut, Mesh, Site, Tap, wait_until};
use crate::server::Server;

const COUNT: &str = "SELECT count(*) FROM outbox";

fn start_sending(server: &Server, url: &str) -> Site {
    let mut hq = Mesh::new().found("hq");
    hq.configure(&format!("[[postgres]]\nurl = '{url}'\noutbox = 'outbox'"));
    hq.start();
    server.wait_for(COUNT, "0");
    hq
}

fn insert(server: &Server, first: usize, last: usize) {
    server.sql(&format!("INSERT INTO outbox (address, body) SELECT 'orders', n::text::bytea FROM generate_series({first}, {last}) n"));
}

fn numbers(first: usize, last: usize) -> String {
    Vec::from_iter((first..=last).map(|number| number.to_string())).join(" ")
}

#[test]
fn row_whose_transaction_commits_late_is_not_skipped() {
    let server = Server::start();
    let hq = start_sending(&server, &server.url());
    let mut slow = server.psql("app", "waypost").piped().spawn();
    let mut input = slow.input();
    writeln!(input, "BEGIN; INSERT INTO outbox (address, body) VALUES ('orders', 'late') RETURNING id;")
        .unwrap();
    slow.wait_for_lines(1);
    server.sql("BEGIN; INSERT INTO outbox (address, body) VALUES ('orders', 'never'); ROLLBACK");
    insert(&server, 1, 2);
    hq.wait_for_ready("orders", 2);
    writeln!(input, "COMMIT;").unwrap();
    hq.wait_for_ready("orders", 3);
    assert_eq!(hq.recv_all("orders"), "1 2 late");
    server.wait_for(COUNT, "0");
}

#[test]
fn each_row_is_one_message_in_order_across_kills_of_the_agent_and_the_database() {
    let mut server = Server::start();
    let mut hq = start_sending(&server, &server.url());
    for round in 0..10 {
        insert(&server, 10_000 * round + 1, 10_000 * (round + 1));
        wait_until("some are sent", || hq.ready("orders") > 10_000 * round as u64);
        if round % 4 == 3 {
            server.crash();
            server.run();
        } else {
            hq.crash();
        }
    }
    server.wait_for(COUNT, "0");
    assert!(hq.recv_all("orders") == numbers(1, 100_000));
}

#[test]
fn rows_that_were_sent_and_not_deleted_are_not_sent_again_and_new_rows_with_their_ids_are() {
    let server = Server::start();
    let mut hq = start_sending(&server, &server.url());
    server.sql("REVOKE DELETE ON outbox FROM app");
    insert(&server, 1, 3);
    hq.wait_for_problem("door-outage", "permission denied");
    hq.kill();
    server.sql("GRANT DELETE ON outbox TO app; UPDATE outbox SET body = '4' WHERE id = 2");
    hq.start();
    server.wait_for(COUNT, "0");
    assert_eq!(hq.recv_all("orders"), "1 2 3 4");
}

#[test]
fn door_waits_for_the_synchronous_replica_before_it_trusts_an_empty_outbox() {
    let primary = Server::start();
    let (replica, mut hq) = (primary.replica(), start_sending(&primary, &primary.url()));
    hq.stop();
    primary.as_superuser("ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()");
    primary.wait_for("SELECT sync_state FROM pg_stat_replication", "sync");
    replica.signal(Signal::STOP);
    hq.start();
    primary.wait_for(
        "SELECT application_name FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
        "waypost connector",
    );
    replica.signal(Signal::CONT);
    insert(&primary, 1, 1);
    assert_eq!(hq.ok("recv orders"), "1");
}

#[test]
fn domains_and_text_in_any_encoding_are_sent_as_they_are() {
    let server = Server::start();
    let remake =
        "DROP DATABASE waypost; CREATE DATABASE waypost OWNER app ENCODING 'SQL_ASCII' TEMPLATE template0";
    server.psql("postgres", "postgres").stdin(remake).ok();
    server.sql(
        "CREATE DOMAIN payload AS bytea; CREATE TABLE outbox (id bigserial, address text, body payload)",
    );
    let mut hq = start_sending(&server, &server.url());
    server.sql(r"INSERT INTO outbox (address, body) VALUES (E'caf\xe9', 'a'), ('orders', 'hello')");
    assert_eq!(hq.ok("recv orders"), "hello");
    hq.wait_for_problem("row-unsent", "its address is not UTF-8");
    server.wait_for(COUNT, "1");

    hq.stop();
    server.sql(
        r"ALTER TABLE outbox ALTER body TYPE text; UPDATE outbox SET address = 'orders', body = E'caf\xe9'",
    );
    hq.start();
    assert_eq!(hq.command("recv orders").run().stdout, b"caf\xe9");
}

#[test]
fn table_that_swallows_deletions_does_not_repeat_its_rows() {
    let server = Server::start();
    let hq = start_sending(&server, &server.url());
    server.sql(
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
         CREATE TRIGGER keep BEFORE DELETE ON outbox FOR EACH ROW EXECUTE FUNCTION keep()",
    );
    insert(&server, 1, 3);
    hq.wait_for_problem("door-outage", "keeps rows that were sent");
    server.sql("DROP TRIGGER keep ON outbox");
    server.wait_for(COUNT, "0");
    assert_eq!(hq.recv_all("orders"), "1 2 3");
}

#[test]
fn headers_topics_and_large_bodies_are_sent_and_a_wrong_row_stays_and_holds_up_no_other() {
    let server = Server::start();
    let hq = start_sending(&server, &server.url());
    hq.ok("subscription add prices.# --queue prices");
    server.sql(
        r#"INSERT INTO outbox (address, body, headers) VALUES ('no such address', 'a', NULL), ('orders', 'b', '[1]'),
            ('topic:waypost.forged', 'c', NULL), ('orders', 'crates', '{"size": 19.90, "account": 123456789012345678901, "note": "''; --", "none": null}'),
            ('topic:prices.milk', '99', 'null'), ('files', repeat('x', 3000000)::bytea, NULL)"#,
    );
    hq.wait_for_problem("row-unsent", "cannot send 3 of its rows, such as row 1: its address is wrong");
    server.wait_for(COUNT, "3");
    assert_eq!(
        hq.json("recv orders --json")["headers"],
        serde_json::json!({ "size": "19.90", "account": "123456789012345678901", "note": "'; --" })
    );
    assert_eq!((&*hq.ok("recv prices"), hq.ok("recv files").len()), ("99", 3_000_000));

    server.sql("UPDATE outbox SET address = 'orders', headers = NULL");
    hq.wait_for_ready("orders", 3);
    assert_eq!(hq.recv_all("orders"), "a b c");
    hq.wait_for_no_problem("row-unsent");
}

#[test]
fn full_queue_makes_rows_wait_and_a_second_site_does_not_send_the_same_outbox() {
    let server = Server::start();
    let tap = Tap::to(server.port.address());
    let hq = start_sending(&server, &format!("postgresql://app@{}/waypost", tap.address()));
    server.wait_for("SELECT count(*) FROM waypost_connectors", "1");
    tap.cut(Cut::Everything);
    let other = start_sending(&server, &server.url());
    insert(&server, 1, 100);
    other.wait_for_problem("door-outage", "two sites would both send its rows");
    hq.configure("[queue.orders]\nmax_messages = 30");
    hq.ok("reload");
    tap.cut(Cut::Nothing);
    hq.wait_for_problem("door-outage", "is full");
    assert_eq!(hq.ok("recv orders --count 100").replace('\n', " "), numbers(1, 100));
    assert_eq!(other.ready("orders"), 0);

    // The first site is still connected when the outbox is handed over.
    server.sql("DELETE FROM waypost_connectors");
    other.wait_for_no_problem("door-outage");
    insert(&server, 101, 110);
    other.wait_for_ready("orders", 10);
    assert_eq!(hq.ready("orders"), 0);
}
