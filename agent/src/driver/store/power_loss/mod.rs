//! Tests the real store against simulated power cuts.
//!
//! A store is used for a while, and every change to its folder is recorded. The record is then replayed on a [`Disk`],
//! with a power cut before each sync and at each acknowledgement. What remains must open with no sign of damage, and
//! must hold the rows of either the last acknowledged commit or the commit in flight. The next run starts from one of
//! those states, so repairs are interrupted too.

mod disk;

use std::collections::BTreeMap;

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;

pub(super) use self::disk::Recorder;
use self::disk::{Disk, Step};
use super::Volume;
use super::data_file::LARGE_VALUE;
use super::layout::BLOCK;
use super::tests::{Rows, apply, rows};
use super::writer::Writer;
use waypost_core::WriteBatch;
use waypost_site::files::{DAMAGED, STORE};

const RUNS: usize = 3;
const OPERATIONS: usize = 14;

/// One operation on the store.
struct Operation {
    name: &'static str,
    /// The number of recorded steps when the operation returned.
    ended: usize,
    /// The store's rows after the operation.
    rows: Rows,
}

/// The number of cuts, by the operation that they interrupted and by the state that they left.
type Tally = BTreeMap<(&'static str, &'static str), u64>;

struct Trial {
    rng: ChaCha8Rng,
    /// Random bytes, from which the values of rows are sliced.
    noise: Bytes,
    /// The most rows that one batch writes.
    most_rows: usize,
    /// Whether the disk carries out a step. A correct disk carries out all of them.
    obeys: fn(&Step) -> bool,
    disk: Disk,
    /// The sets of rows that the store may hold when it is next opened.
    allowed: Vec<Rows>,
}

/// Makes a temporary folder, in memory if possible, because real syncs would only slow these tests down.
fn folder() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

/// Opens the store and reads every row, with checksums verified. Fails unless the rows are one of `allowed`.
fn open(dir: &Path, volume: &Arc<Volume>, allowed: &[Rows]) -> Result<(Writer, Rows), String> {
    let read = Writer::open(&dir.join(STORE), volume).and_then(|writer| Ok((rows(&writer)?, writer)));
    let (rows, writer) = read.map_err(|error| format!("the store is refused: {error}"))?;
    // A large value takes whole blocks, and a pointer of 24 bytes.
    let size =
        |length: usize| if length < LARGE_VALUE { length } else { 24 + length.next_multiple_of(BLOCK) };
    let live: usize = rows.iter().map(|(key, value)| key.len() + size(value.len())).sum();
    let counted = writer.view().read().live();
    let report = std::fs::read_to_string(dir.join(format!("{DAMAGED}1.txt"))).ok();
    match volume.take_damage().or(report) {
        Some(damage) => Err(format!("the store is taken for damaged: {damage}")),
        None if !allowed.contains(&rows) => Err("the rows are not those that were acknowledged".into()),
        None if counted != live as u64 => Err("the size of the rows is miscounted".into()),
        None => Ok((writer, rows)),
    }
}

impl Trial {
    fn run(seed: u64, obeys: fn(&Step) -> bool, tally: &mut Tally) -> Result<(), String> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut noise = vec![0; 40_000];
        rng.fill_bytes(&mut noise);
        // Only a store of megabytes is copied in several steps, or has a batch that is too large for the journal.
        let most_rows = if seed % 4 == 3 { 500 } else { 40 };
        let mut trial = Self {
            rng,
            noise: noise.into(),
            most_rows,
            obeys,
            disk: Disk::default(),
            allowed: vec![Rows::new()],
        };
        (0..RUNS).try_for_each(|run| {
            let outcome = trial
                .use_store()
                .and_then(|(operations, steps)| trial.cut_throughout(&operations, &steps, tally));
            outcome.map_err(|fault| format!("seed {seed}, run {run}: {fault}"))
        })
    }

    /// Opens the store, uses it and closes it.
    fn use_store(&mut self) -> Result<(Vec<Operation>, Vec<Step>), String> {
        let dir = folder();
        let volume = Arc::new(Volume::recorded(self.disk.mount(dir.path())));
        let recorder = volume.recorder.as_ref().unwrap();
        let (mut writer, mut rows) = open(dir.path(), &volume, &self.allowed)?;
        // An agent acts on the rows that it finds at startup, so they must be as durable as a commit.
        let mut operations = vec![Operation { name: "opening", ended: recorder.now(), rows: rows.clone() }];
        let (mut _reader, mut is_copying) = (None, false);
        for _ in 0..OPERATIONS {
            // Copies of several steps are rare, so each step is followed by a commit.
            let must_commit = operations.last().is_some_and(|operation| operation.name == "a step of a copy");
            let name = match self.rng.random_range(0..14) {
                draw if !must_commit && (draw == 0 || (is_copying && draw < 8)) => {
                    is_copying = writer.shrink().unwrap().is_none();
                    if is_copying { "a step of a copy" } else { "the end of a copy" }
                }
                1 if !must_commit => {
                    _reader = None;
                    assert!(writer.file().trim().unwrap());
                    "a trim"
                }
                2 if !must_commit => {
                    writer.release().unwrap();
                    "a release"
                }
                // The records after a checkpoint are written over those before it.
                3 | 4 | 8 if !must_commit => {
                    writer.empty_journal().unwrap();
                    "a checkpoint"
                }
                _ => {
                    let batch = self.batch(&rows);
                    writer.commit(&batch).unwrap();
                    apply(&mut rows, &batch);
                    // Sometimes keep a view, because a reader delays the reuse of pages and blocks.
                    _reader = Some(writer.view().read().clone()).filter(|_| self.rng.random_bool(0.3));
                    if is_copying { "a commit during a copy" } else { "a commit" }
                }
            };
            operations.push(Operation { name, ended: recorder.now(), rows: rows.clone() });
        }
        drop((_reader, writer));
        operations.push(Operation { name: "closing", ended: recorder.now(), rows });
        Ok((operations, recorder.take_steps()))
    }

    /// Makes a random batch. Some batches empty the store, which makes redb truncate its file.
    fn batch(&mut self, rows: &Rows) -> WriteBatch {
        let Self { rng, noise, most_rows, .. } = self;
        let gone = rows.len() * [0, 0, 5, 5, 10, 10, 30, 100].choose(rng).unwrap() / 100;
        let mut batch =
            BTreeMap::from_iter(rows.keys().sample(rng, gone).into_iter().map(|key| (key.clone(), None)));
        for _ in 0..*[1, 4, *most_rows / 2, *most_rows].choose(rng).unwrap() {
            let most = *[8, 300, LARGE_VALUE, LARGE_VALUE, LARGE_VALUE, noise.len()].choose(rng).unwrap();
            let length = rng.random_range(0..most);
            let start = rng.random_range(0..noise.len() - length);
            let key = rng.random_range(0..2000_u16).to_be_bytes().to_vec();
            batch.insert(key.into(), Some(noise.slice(start..start + length)));
        }
        WriteBatch::new(batch)
    }

    /// Replays `steps`, and checks the store after a power cut at each point that matters. Leaves `self.disk` in the
    /// state of one of those points.
    fn cut_throughout(
        &mut self,
        operations: &[Operation],
        steps: &[Step],
        tally: &mut Tally,
    ) -> Result<(), String> {
        let is_before_sync = |at: usize| matches!(steps.get(at), Some(Step::Sync(_) | Step::SyncNames));
        // A cut at any other step leaves no state that a cut before the next sync could not leave.
        let is_cut_point =
            |at: usize| is_before_sync(at) || operations.iter().any(|operation| operation.ended == at);
        let last = (0..=steps.len()).filter(|&at| is_cut_point(at)).choose(&mut self.rng).unwrap();
        let (mut disk, earlier) = (self.disk.clone(), self.allowed.clone());
        for at in 0..=steps.len() {
            if is_cut_point(at) {
                let done = operations.partition_point(|operation| operation.ended <= at);
                let (name, allowed) = match operations[..done].last() {
                    None => (operations[0].name, earlier.clone()),
                    Some(operation) if operation.ended == at => {
                        ("no operation", vec![operation.rows.clone()])
                    }
                    Some(operation) => {
                        (operations[done].name, vec![operation.rows.clone(), operations[done].rows.clone()])
                    }
                };
                let dir = folder();
                disk.cut(&mut self.rng).mount(dir.path());
                let (_, rows) = open(dir.path(), &Arc::default(), &allowed)
                    .map_err(|fault| format!("after a cut at step {at}, in {name}, {fault}"))?;
                let left = if rows == allowed[0] { "the last commit" } else { "the one in flight" };
                *tally.entry((name, left)).or_default() += 1;
                if at == last {
                    // Sometimes only the process dies. The next one then reads writes that a later power cut can still
                    // undo.
                    self.disk =
                        if self.rng.random_bool(0.3) { disk.clone() } else { disk.cut(&mut self.rng) };
                    self.allowed = allowed;
                }
            }
            steps.get(at).into_iter().filter(|step| (self.obeys)(step)).for_each(|step| disk.apply(step));
        }
        Ok(())
    }
}

#[test]
fn no_power_cut_loses_an_acknowledged_commit_or_looks_like_damage() {
    let seeds = std::env::var("WAYPOST_POWER_SEEDS").map_or(4, |seeds| seeds.parse().expect("a number"));
    let mut tally = Tally::new();
    (0..seeds).try_for_each(|seed| Trial::run(seed, |_| true, &mut tally)).unwrap();
    println!("{} cuts: {tally:#?}", tally.values().sum::<u64>());
    let copying = ["a step of a copy", "a commit during a copy", "the end of a copy"];
    for operation in ["opening", "a checkpoint", "a release", "a trim", "closing"].into_iter().chain(copying)
    {
        assert!(tally.contains_key(&(operation, "the last commit")), "no cut fell in {operation}");
    }
    assert!(tally.contains_key(&("a commit", "the last commit")));
    assert!(tally.contains_key(&("a commit", "the one in flight")));
}

#[test]
fn what_is_read_after_a_failed_sync_survives_a_power_cut() {
    let mut adopted = 0;
    // These batches go to the journal, to the journal and to extents, and straight to redb. The later faults hit the
    // reopenings that follow.
    let batches = [(20, 3000), (20, 55_000), (200, 7000)].into_iter();
    for ((count, row_bytes), faults) in batches.flat_map(|batch| (1..8).map(move |faults| (batch, faults))) {
        let (dir, mut rng) = (folder(), ChaCha8Rng::seed_from_u64(faults));
        let volume = Arc::new(Volume::recorded(Disk::default().mount(dir.path())));
        let recorder = volume.recorder.as_ref().unwrap();
        let states = [1_u8, 2].map(|state| {
            Rows::from_iter((0..count).map(|key| (vec![key].into(), vec![state + key; row_bytes].into())))
        });
        let batch =
            |rows: &Rows| WriteBatch::new(rows.clone().into_iter().map(|(k, v)| (k, Some(v))).collect());
        let (mut writer, _) = open(dir.path(), &volume, &[Rows::new()]).unwrap();
        writer.commit(&batch(&states[0])).unwrap();
        recorder.fail_syncs(&[0, 1, 2].map(|bit| faults >> bit & 1 == 1));
        let has_failed = writer.commit(&batch(&states[1])).is_err();
        drop(writer);

        let (_writer, rows) = (0..5).find_map(|_| open(dir.path(), &volume, &states).ok()).unwrap();
        adopted += u32::from(has_failed && rows == states[1]);
        let (mut disk, after_cut) = (Disk::default(), folder());
        recorder.take_steps().iter().for_each(|step| disk.apply(step));
        disk.cut(&mut rng).mount(after_cut.path());
        if let Err(fault) = open(after_cut.path(), &Arc::default(), &[rows]) {
            panic!("with rows of {row_bytes} bytes and the faults {faults:03b}, {fault}");
        }
    }
    assert!(adopted > 0, "no commit whose sync failed was read from the cache");
}

#[test]
fn these_tests_detect_a_missing_sync_of_a_file_or_folder() {
    let omissions: [fn(&Step) -> bool; 2] =
        [|step| !matches!(step, Step::Sync(_)), |step| !matches!(step, Step::SyncNames)];
    for obeys in omissions {
        assert!((0..4).any(|seed| Trial::run(seed, obeys, &mut Tally::new()).is_err()));
    }
}
