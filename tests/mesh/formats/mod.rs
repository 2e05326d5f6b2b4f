//! Tests that the fixtures in `tests/fixtures/v1` can still be opened, as they must be by every release. No test here
//! depends on today's date.

mod files;
mod frames;
mod generate;
mod recording;

use std::fs;
use std::path::{Path, PathBuf};

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde_json::Value;
use waypost_mcl::trust::{Credentials, armour};

use crate::harness::{Mesh, Site};

const ROWS: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new("rows");

/// The size of the large body that waits for the shop. It has more parts than an origin forwards at one time.
const SURVEY: usize = 17 << 20;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The folder of the generated fixtures. `WAYPOST_FIXTURES` overrides it.
fn fixtures() -> PathBuf {
    std::env::var_os("WAYPOST_FIXTURES")
        .map_or_else(|| in_repository("tests/fixtures/v1/made"), PathBuf::from)
}

/// Copies the fixture site, and gives the copy a port of its own. The site is not started.
fn fixture_site() -> Site {
    let hq = Mesh::new().blank("hq");
    fs::create_dir(&hq.dir).unwrap();
    for file in fs::read_dir(fixtures().join("hq")).unwrap().map(Result::unwrap) {
        fs::write(hq.dir.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    hq.set(&format!("listen = '{}'", hq.address()));
    hq
}

/// Creates a site that dials `peer` from the fixture invitation. The site is not started.
fn invited_shop(fixtures: &Path, mesh: &Mesh, peer: std::net::SocketAddr) -> Site {
    let shop = mesh.blank("shop");
    shop.command(&format!("join --listen {} --peer {peer}", shop.address()))
        .arg(fixtures.join("shop.invite"))
        .ok();
    shop
}

/// Copies the fixture credentials with the current address of `hq`, and returns the copy's path.
fn credentials_for(fixtures: &Path, hq: &Site) -> PathBuf {
    let (credentials, path) =
        (Credentials::load(&fixtures.join("till.client")).unwrap(), hq.scratch("client"));
    assert_eq!(credentials.agents, ["hq.example.com:7400".parse().unwrap()]);
    let agents = vec![hq.address().to_string().parse().unwrap()];
    fs::write(&path, armour::write("", &Credentials { agents, ..credentials })).unwrap();
    path
}

/// The numbers of the tables that have rows in the site's store. The agent must not be running.
fn tables(site: &Site) -> Vec<u8> {
    let copy = site.scratch("redb");
    fs::copy(site.dir.join("store.redb"), &copy).unwrap();
    let database = Database::open(copy).unwrap();
    let rows = database.begin_read().unwrap().open_table(ROWS).unwrap();
    let mut tables =
        Vec::from_iter(rows.iter().unwrap().filter_map(|row| row.unwrap().0.value().first().copied()));
    tables.dedup();
    tables
}

/// Whether `now` contains every field and value of `then`. A later release may add fields.
fn covers(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(name, then)| now.get(name).is_some_and(|now| covers(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| covers(now, then))
        }
        _ => now == then,
    }
}

/// The body of the photo in the fixtures.
fn photo() -> Vec<u8> {
    use rand::{Rng, SeedableRng};

    let mut bytes = vec![0; 3000];
    rand::rngs::StdRng::seed_from_u64(0).fill_bytes(&mut bytes);
    bytes
}
