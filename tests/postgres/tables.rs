//! Tests the door that writes a queue to a table.

use serde_json::json;

use crate::harness::{Cut, Mesh, Site, Tap, assert_numbered, numbered, random_bytes, wait_until};
use crate::server::Server;

const COUNT: &str = "SELECT count(*) FROM sales";

/// A table whose key is its own, so that a row which was written twice would show.
const UNKEYED: &str = "CREATE TABLE sales (id bigserial PRIMARY KEY, body text)";
const BODIES: &str = "SELECT body FROM sales ORDER BY id";

fn write_to(site: &Site, url: &str, table: &str) {
    site.configure(&format!("[[postgres]]\nurl = '{url}'\nqueue = 'sales'\ntable = {}", json!(table)));
}

fn start_writing(url: &str, table: &str) -> Site {
    let mut hq = Mesh::new().found("hq");
    write_to(&hq, url, table);
    hq.start();
    hq
}

#[test]
fn missing_table_is_made_and_any_text_stays_text() {
    let server = Server::start();
    server.sql("CREATE SCHEMA \"Shop\"; CREATE TABLE victim ()");
    let (hq, table) = (
        start_writing(&server.url(), "Shop.s\"; DROP TABLE victim; --"),
        r#""Shop"."s""; DROP TABLE victim; --""#,
    );
    let text = r"'); DROP TABLE victim; -- \ $1 {é}";
    let id = hq.command("send sales --header").arg(format!("note={text}")).arg(text).ok();
    hq.ok("subscription add prices.# --queue sales");
    hq.command("publish prices.milk").stdin([0, 0xff]).ok();
    let large = random_bytes(1, 3 << 20);
    hq.send_file("sales", "survey", &large);
    server.wait_for(&format!("SELECT count(*) FROM {table}"), "3");

    let first =
        "origin, topic, headers->>'note', convert_from(body, 'UTF8'), sent_at > now() - interval '1 hour'";
    assert_eq!(
        server.sql(&format!("SELECT {first} FROM {table} WHERE id = '{}'", id.trim())),
        format!("hq||{text}|{text}|t")
    );
    assert_eq!(server.sql(&format!("SELECT body FROM {table} WHERE topic = 'prices.milk'")), r"\x00ff");
    assert!(
        server.sql(&format!("SELECT encode(body, 'hex') FROM {table} WHERE length(body) > 100"))
            == hex::encode(large)
    );
    server.sql("SELECT FROM victim");
}

#[test]
fn row_that_can_never_be_written_is_a_dead_letter_with_the_reason_and_holds_up_no_other() {
    let server = Server::start();
    server.sql(
        "CREATE TABLE sales (id bigserial, body jsonb CONSTRAINT positive CHECK ((body->'cents')::int > 0))",
    );
    let hq = start_writing(&server.url(), "sales");
    let line = |number| match number % 500 {
        7 => "not JSON\n".into(),
        8 | 400 => "{\"cents\": -1234567}\n".into(),
        _ => format!("{{\"cents\": {number}}}\n"),
    };
    hq.command("send sales --lines").stdin(String::from_iter((1..=3000).map(line))).ok();
    server.wait_for(COUNT, "2982");
    hq.wait_for_count("dead", 18);
    assert_eq!(
        server.sql(BODIES) + "\n",
        String::from_iter((1..=3000).filter(|it| ![7, 8, 400].contains(&(it % 500))).map(line))
    );
    let dead = hq.ok("dead list --json");
    assert_eq!(
        [dead.matches("invalid input syntax for type json").count(), dead.matches("positive").count()],
        [6, 12]
    );
    assert!(!hq.log().contains("1234567"));
}

#[test]
fn domain_neither_changes_a_body_nor_cuts_a_value_short() {
    let server = Server::start();
    server.sql(
        "CREATE DOMAIN bytes AS bytea; CREATE DOMAIN payload AS bytes; CREATE DOMAIN short AS varchar(5);
         CREATE TABLE sales (topic short, body payload)",
    );
    let hq = start_writing(&server.url(), "sales");
    hq.ok("subscription add prices.# --queue sales");
    hq.ok("publish prices.milk 99");
    hq.ok(r"send sales \x41");
    server.wait_for("SELECT convert_from(body, 'UTF8') FROM sales", r"\x41");
    hq.wait_for_count("dead", 1);
}

#[test]
fn role_that_may_only_insert_can_write() {
    for restriction in [
        "GRANT INSERT ON sales TO app",
        "GRANT ALL ON sales TO app; ALTER TABLE sales ENABLE ROW LEVEL SECURITY; \
         CREATE POLICY writing ON sales FOR INSERT WITH CHECK (true)",
    ] {
        let server = Server::start();
        server.as_superuser(&format!("CREATE TABLE sales (id text PRIMARY KEY, body text); {restriction}"));
        let hq = start_writing(&server.url(), "sales");
        hq.ok("send sales crates");
        server.wait_for("SELECT body FROM sales", "crates");
    }
}

#[test]
fn each_message_is_one_row_in_order_across_kills_of_the_agent_and_the_database() {
    let mut server = Server::start();
    server.sql(UNKEYED);
    let mut hq = start_writing(&server.url(), "sales");
    hq.configure("[queue.sales]\nmax_attempts = 100");
    for round in 0..10 {
        hq.send_numbered("sales", 3000 * round..3000 * (round + 1));
        if round % 4 == 3 {
            server.crash();
            server.run();
        } else {
            hq.crash();
        }
    }
    wait_until("the queue is empty", || hq.ready("sales") + hq.leased("sales") == 0);
    assert_numbered(&server.sql(BODIES), 0..30_000);
}

#[test]
fn batch_whose_answer_is_lost_is_not_written_again_even_if_its_rows_are_gone() {
    let server = Server::start();
    let tap = Tap::to(server.port.address());
    server.sql(UNKEYED);
    let mut hq = start_writing(&format!("postgresql://app@{}/waypost", tap.address()), "sales");
    hq.ok("send sales first");
    server.wait_for(COUNT, "1");
    wait_until("the message is acknowledged", || hq.leased("sales") == 0);
    tap.cut(Cut::ToDialler);
    hq.ok("send sales second");
    server.wait_for(COUNT, "2");
    hq.kill();
    server.sql("DELETE FROM sales");
    tap.cut(Cut::Nothing);
    hq.start();
    hq.ok("send sales third");
    wait_until("the queue is empty", || hq.ready("sales") + hq.leased("sales") == 0);
    assert_eq!(server.sql(BODIES), "third");
}

#[test]
fn outage_and_missing_privilege_cost_no_attempt() {
    let mut server = Server::start();
    server.sql(&format!("{UNKEYED}; REVOKE INSERT ON sales FROM app"));
    server.crash();
    let mut hq = Mesh::new().found("hq");
    write_to(&hq, &server.url(), "sales");
    hq.configure("[queue.sales]\nmax_attempts = 1");
    hq.start();
    hq.wait_for_problem("door-outage", "refused");
    hq.send_numbered("sales", 0..10);
    server.run();
    hq.wait_for_problem("door-outage", "permission denied for table sales");
    server.sql("GRANT INSERT ON sales TO app");
    server.wait_for(COUNT, "10");
    assert_numbered(&server.sql(BODIES), 0..10);
    hq.wait_for_no_problem("door-outage");
}

#[test]
fn missing_partition_and_exhausted_sequence_are_outages() {
    let server = Server::start();
    server.sql("CREATE TABLE sales (id smallserial, origin text, body text) PARTITION BY LIST (origin)");
    let hq = start_writing(&server.url(), "sales");
    hq.ok("send sales crates");
    hq.wait_for_problem("door-outage", "no partition");
    server.sql("SELECT setval('sales_id_seq', 32767); CREATE TABLE others PARTITION OF sales DEFAULT");
    hq.wait_for_problem("door-outage", "reached maximum value");
    server.sql("ALTER SEQUENCE sales_id_seq RESTART");
    server.wait_for(BODIES, "crates");
}

/// The last layout of `docs/guides/growing-head-office.md`, with the config that it shows.
#[test]
fn hubs_share_the_shops_and_feed_one_table_and_one_hub_is_lost() {
    let (server, mut mesh) = (Server::start(), Mesh::new());
    let guide = include_str!("../../docs/guides/growing-head-office.md").rsplit("```toml\n").next().unwrap();
    let (mut north, mut south) = (mesh.found("north"), mesh.join_dialling("south", vec![]));
    for hub in [&mut north, &mut south] {
        let url = format!("postgresql://app@{}/", server.port.address());
        hub.configure(
            &guide
                .split("```")
                .next()
                .unwrap()
                .replace("postgresql://waypost@db.example.com/", &url)
                .replace("/shop", "/waypost"),
        );
        hub.start();
    }
    let shops = [("a", [&north, &south]), ("b", [&south, &north])].map(|(name, [near, far])| {
        let mut shop = mesh.leaf(name, &north, near);
        shop.configure(&format!("[[peer]]\naddress = '{}'\ncost = 100", far.address()));
        shop.start();
        for hub in [near, far] {
            shop.wait_for_trace(&shop.ok(&format!("send hello@{} hi", hub.name)), "delivered", &hub.name);
        }
        shop.wait_for_advertised(2, "services");
        shop
    });
    shops.iter().for_each(|shop| shop.send_numbered("sales@any", 0..2000));
    server.wait_for(COUNT, "4000");
    assert_eq!(server.sql("SELECT count(batch) FROM waypost_connectors"), "2");

    // North is lost with its disk while it has confirmed messages that it could not yet write.
    server.sql("REVOKE INSERT ON sales FROM app");
    shops.iter().for_each(|shop| shop.send_numbered("sales@any --ack delivered", 2000..3000));
    let mut successor = north.standby("successor");
    north.kill();
    north.wipe();
    server.sql("GRANT INSERT ON sales TO app");
    wait_until("north is missed", || shops[0].live_path("north").is_none());
    shops.iter().for_each(|shop| shop.send_numbered("sales@any", 3000..4000));
    server.wait_for(COUNT, "7000");

    successor.start();
    server.wait_for(COUNT, "8000");
    for shop in ["a", "b"] {
        let sql = format!(
            "SELECT convert_from(body, 'UTF8') FROM sales WHERE origin = '{shop}' ORDER BY convert_from(substr(body, 1, 10), 'UTF8')::int"
        );
        assert!(server.sql(&sql) + "\n" == numbered(0..4000));
    }
}
