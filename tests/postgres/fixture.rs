//! Tests that the dump in `tests/fixtures/v2/postgres` still opens, as it must in every release.

use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::Mesh;
use crate::server::Server;

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v2/postgres")
}

#[test]
#[ignore = "it writes the fixture"]
fn generate_fixtures() {
    fs::create_dir(fixture()).unwrap();
    let server = Server::start();
    let (_, mut hq) = server.head_office();
    hq.start();
    hq.send_numbered("sales", 0..10);
    hq.recv_numbered("sales", 0..4);
    hq.kill();
    // The settings and psql commands at the start of a dump depend on the server's version.
    let dump = server.dump_with("--no-owner");
    let is_needed = |line: &&str| {
        !line.is_empty()
            && !["SET ", "--", "\\restrict", "\\unrestrict"].iter().any(|it| line.starts_with(it))
    };
    fs::write(fixture().join("store.sql"), Vec::from_iter(dump.lines().filter(is_needed)).join("\n") + "\n")
        .unwrap();
    fs::copy(hq.dir.join("site.key"), fixture().join("site.key")).unwrap();
}

#[test]
fn fixture_store_still_has_its_messages() {
    let server = Server::start();
    server.sql(&fs::read_to_string(fixture().join("store.sql")).unwrap());
    let mut hq = Mesh::new().blank("hq");
    fs::create_dir(&hq.dir).unwrap();
    fs::copy(fixture().join("site.key"), hq.dir.join("site.key")).unwrap();
    let config = format!("listen = '{}'\n[store]\npostgres = '{}'", hq.address(), server.url());
    fs::write(hq.dir.join("waypost.toml"), config).unwrap();
    hq.start();
    hq.wait_for_role("active");
    hq.recv_numbered("sales", 4..10);
    hq.assert_empty("sales");
}
