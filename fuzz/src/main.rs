//! All the fuzz targets, in one program so that it is linked only once.
//!
//! `FUZZ_TARGET` names the target to run. Without it, the program prints the names of all targets. `fuzz/run` runs each
//! in turn.

#![no_main]

mod disk;
mod doors;
mod keys;
mod site;
mod text;

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs, process};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use tempfile::TempDir;

struct Target {
    name: &'static str,
    /// Runs one input, and panics if it finds a bug. Returns whether the input was accepted, which every seed must be.
    run: fn(&[u8]) -> bool,
    seeds: fn() -> Vec<Vec<u8>>,
    /// For a target whose input is a script, selects the steps whose bytes the mutator may change.
    steps: Option<fn(&site::Step) -> bool>,
}

impl Target {
    const fn new(name: &'static str, run: fn(&[u8]) -> bool, seeds: fn() -> Vec<Vec<u8>>) -> Self {
        Self { name, run, seeds, steps: None }
    }

    const fn script(name: &'static str, seeds: fn() -> Vec<Vec<u8>>, steps: fn(&site::Step) -> bool) -> Self {
        Self { name, run: site::play, seeds, steps: Some(steps) }
    }
}

static TARGETS: &[Target] = &[
    Target::script("peer", site::scripts, site::Step::is_from_peer),
    Target::script("client", site::scripts, site::Step::is_from_client),
    Target::script("stick", site::sticks, site::Step::is_from_stick),
    Target::script("rows", site::stores, site::Step::is_from_disk),
    Target::new("answers", site::answer, site::answers),
    Target::new("store", disk::store, disk::damages),
    Target::new("backup", disk::backup, disk::backups),
    Target::new("invitation", keys::invitation, keys::invitations),
    Target::new("papers", keys::paper, keys::papers),
    Target::new("amqp", doors::amqp, doors::amqp_streams),
    Target::new("mqtt", doors::mqtt, doors::mqtt_streams),
    Target::new("giop", doors::giop, doors::giop_streams),
    Target::new("ior", doors::reference, doors::references),
    Target::new("http", doors::head, doors::heads),
    Target::new("gml", text::study, text::gml),
    Target::new("graphml", text::study, text::graphml),
    Target::new("plan", text::study, text::plans),
    Target::new("hdtn", text::study, text::hdtn),
    Target::new("scenario", text::study, text::scenarios),
    Target::new("config", text::config, text::configs),
    Target::new("fleet", text::fleet_file, text::fleet_files),
    Target::new("filter", text::filter, text::filters),
    Target::new("words", text::word, text::words),
    Target::new("lines", text::lines, text::texts),
];

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0)
    };
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("there is no target {name:?}; fuzz/README.md lists them");
        process::exit(2)
    })
});

/// Writes the target's seeds to its corpus. They are generated at each start, so they always match the current formats.
fn write_seeds() {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(TARGET.name);
    fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in (TARGET.seeds)().into_iter().enumerate() {
        let path = corpus.join(format!("seed-{number}"));
        fs::write(&path, &seed).unwrap();
        assert!((TARGET.run)(&seed), "the target refused its own seed, {}", path.display());
    }
}

/// Writes `bytes` to a file in a temporary folder. Returns the folder and the file's path.
fn saved(bytes: &[u8]) -> (TempDir, PathBuf) {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("input");
    fs::write(&path, bytes).unwrap();
    (dir, path)
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
}

fuzz_target!(init: write_seeds(), |data: &[u8]| {
    (TARGET.run)(data);
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let Some(steps) = TARGET.steps else { return fuzzer_mutate(data, size, max_size) };
    let Some(script) = site::mutate(&data[..size], steps, seed).filter(|it| it.len() <= max_size) else {
        return size;
    };
    data[..script.len()].copy_from_slice(&script);
    script.len()
});
