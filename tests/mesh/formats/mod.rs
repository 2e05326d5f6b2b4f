//! Tests that the fixtures in `tests/fixtures` can still be opened, as they must be by every release. No test here
//! depends on today's date.

mod files;
mod frames;
mod generate;
mod office;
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

/// A version of the fixtures.
#[derive(Clone, Copy, PartialEq)]
struct Version(u8);

impl Version {
    const ALL: [Self; 2] = [Self(1), Self::NEWEST];
    const NEWEST: Self = Self(2);

    fn config(self) -> PathBuf {
        in_repository(&format!("tests/fixtures/v{}/waypost.toml", self.0))
    }

    /// The folder of the generated fixtures.
    fn made(self) -> PathBuf {
        self.config().with_file_name("made")
    }

    /// Copies a fixture site, and gives the copy a port of its own. The site is not started.
    fn site(self, name: &str) -> Site {
        let site = Mesh::new().blank(name);
        copy_files(&self.made().join(name), &site.dir);
        site.set(&format!("listen = '{}'", site.address()));
        site
    }
}

/// Copies the files of a folder to a new one, with the usual permissions.
fn copy_files(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for file in fs::read_dir(from).unwrap().map(Result::unwrap).filter(|it| it.path().is_file()) {
        fs::write(to.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
    }
}

/// Removes the files of a new fixture site that are part of no format, or that name the ports and paths of its making.
fn remove_incidental_files(folder: &Path) {
    let incidental = ["agent.lock", "last-good.toml", "log.encrypted", "store.reserve", "store.restored.txt"];
    let files = incidental.map(|name| folder.join(name));
    files.iter().filter(|file| file.exists()).for_each(|file| fs::remove_file(file).unwrap());
}

/// Creates a site that dials `peer` from its fixture invitation. The site is not started.
fn invited(fixtures: &Path, mesh: &Mesh, name: &str, peer: std::net::SocketAddr) -> Site {
    let site = mesh.blank(name);
    site.command(&format!("join --listen {} --peer {peer}", site.address()))
        .arg(fixtures.join(format!("{name}.invite")))
        .ok();
    site
}

#[track_caller]
fn assert_covers(now: Value, then: Value) {
    assert!(covers(&now, &then), "{now} lacks some of {then}");
}

/// Stops the agent, and checks that it salvaged nothing. A row that fails to decode starts a salvage, after which most
/// other checks would still pass.
#[track_caller]
fn assert_undamaged(site: &mut Site) {
    site.stop();
    assert!(!site.log().contains("damaged"), "{}", site.log());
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

/// The numbers of the tables that have rows in the last checkpoint of the site's store. The agent must not be running.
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
