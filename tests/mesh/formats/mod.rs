//! The samples in `tests/fixtures/v1`, which every release must be able to open. No test here depends on the date.

mod files;
mod frames;
mod make;
mod recording;

use std::fs;
use std::path::{Path, PathBuf};

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use serde_json::Value;
use waypost_mcl::trust::{Credentials, armour};

use crate::harness::{Mesh, Site};

const ROWS: TableDefinition<'_, &[u8], &[u8]> = TableDefinition::new("rows");

/// The bytes of the large body that waits for the shop: more parts than have tickets at a time.
const SURVEY: usize = 17 << 20;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The folder of the samples that real agents have made.
fn set() -> PathBuf {
    std::env::var_os("WAYPOST_FIXTURES")
        .map_or_else(|| in_repository("tests/fixtures/v1/made"), PathBuf::from)
}

/// A copy of the sample site, not yet started, that listens on a port of its own.
fn sample_site() -> Site {
    let hq = Mesh::new().blank("hq");
    fs::create_dir(&hq.dir).unwrap();
    for file in fs::read_dir(set().join("hq")).unwrap().map(Result::unwrap) {
        fs::write(hq.dir.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
    hq.set(&format!("listen = '{}'", hq.address()));
    hq
}

/// The site that the sample invitation makes, not yet started. It dials `peer`.
fn invited_shop(set: &Path, mesh: &Mesh, peer: std::net::SocketAddr) -> Site {
    let shop = mesh.blank("shop");
    shop.command(&format!("join --listen {} --peer {peer}", shop.address()))
        .arg(set.join("shop.invite"))
        .ok();
    shop
}

/// The sample credentials, with the address that `hq` has today.
fn credentials_for(set: &Path, hq: &Site) -> PathBuf {
    let (credentials, path) = (Credentials::load(&set.join("till.client")).unwrap(), hq.scratch("client"));
    assert_eq!(credentials.agents, ["hq.example.com:7400".parse().unwrap()]);
    let agents = vec![hq.address().to_string().parse().unwrap()];
    fs::write(&path, armour::write("", &Credentials { agents, ..credentials })).unwrap();
    path
}

/// The numbers of the tables that have rows at a site whose agent does not run.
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

/// Whether `now` says all that `then` did. A later release may add fields.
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

/// The body of the photo in the samples.
fn photo() -> Vec<u8> {
    use rand::{Rng, SeedableRng};

    let mut bytes = vec![0; 3000];
    rand::rngs::StdRng::seed_from_u64(0).fill_bytes(&mut bytes);
    bytes
}
