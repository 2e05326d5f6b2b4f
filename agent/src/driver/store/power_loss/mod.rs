//! Power cuts under the real store.
//!
//! A store is used for a while, and every change that it makes to its folder is recorded. The record is then played to
//! a [`Disk`], which is cut before each sync and at each acknowledgement. What is left must open, with no sign of
//! damage, and hold the rows of the last commit that was acknowledged or of the one in flight. The next life starts
//! from one of those moments, so repairs are cut too.

mod disk;

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use redb::ReadableTable;
use tempfile::TempDir;

pub(super) use self::disk::Journal;
use self::disk::{Disk, Step};
use super::file::SIZE;
use super::{Volume, Writer};
use crate::core::WriteBatch;
use waypost_site::files::{DAMAGED, STORE};

const LIVES: usize = 3;
const ACTS: usize = 10;

type Rows = BTreeMap<Bytes, Bytes>;

/// Something that the store was asked to do.
struct Act {
    name: &'static str,
    /// The step of the journal at which it returned.
    ended: usize,
    /// What the store held then.
    rows: Rows,
}

/// The number of cuts, by the act that they fell in and by what they left.
type Tally = BTreeMap<(&'static str, &'static str), u64>;

struct Trial {
    rng: ChaCha8Rng,
    /// Values are slices of this.
    noise: Bytes,
    /// Whether the disk does what a step says. A true one always does.
    obeys: fn(&Step) -> bool,
    disk: Disk,
    /// What the disk may hold.
    allowed: Vec<Rows>,
}

/// In memory if it can be, for the real syncs prove nothing here.
fn folder() -> TempDir {
    TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap()
}

/// Opens the store, and reads all of it through the guard.
fn open(dir: &Path, volume: &Arc<Volume>, allowed: &[Rows]) -> Result<(Writer, Rows), String> {
    let read = || -> Result<_, redb::Error> {
        let (writer, mut rows) = (Writer::open(&dir.join(STORE), volume)?, Rows::new());
        for row in writer.snapshot()?.range((Excluded(SIZE), Unbounded))? {
            let (key, value) = row?;
            rows.insert(key.value().to_vec().into(), value.value().to_vec().into());
        }
        Ok((writer, rows))
    };
    let (writer, rows) = read().map_err(|error| format!("the store is refused: {error}"))?;
    let live: usize = rows.iter().map(|(key, value)| key.len() + value.len()).sum();
    let report = std::fs::read_to_string(dir.join(format!("{DAMAGED}1.txt"))).ok();
    match volume.take_damage().or(report) {
        Some(damage) => Err(format!("the store is taken for damaged: {damage}")),
        None if !allowed.contains(&rows) => Err("the rows are not those that were acknowledged".into()),
        None if writer.file.live() != live as u64 => Err("the size of the rows is miscounted".into()),
        None => Ok((writer, rows)),
    }
}

impl Trial {
    fn run(seed: u64, obeys: fn(&Step) -> bool, tally: &mut Tally) -> Result<(), String> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        // Only a store of megabytes is copied in several steps, or commits in two phases.
        let mut noise = vec![0; if seed % 4 == 3 { 400_000 } else { 20_000 }];
        rng.fill_bytes(&mut noise);
        let mut trial =
            Self { rng, noise: noise.into(), obeys, disk: Disk::default(), allowed: vec![Rows::new()] };
        (0..LIVES).try_for_each(|life| {
            let lived = trial.live().and_then(|(acts, steps)| trial.cut_throughout(&acts, &steps, tally));
            lived.map_err(|fault| format!("seed {seed}, life {life}: {fault}"))
        })
    }

    /// Opens the store, uses it and closes it.
    fn live(&mut self) -> Result<(Vec<Act>, Vec<Step>), String> {
        let dir = folder();
        let volume = Arc::new(Volume::recorded(self.disk.mount(dir.path())));
        let journal = volume.journal.as_ref().unwrap();
        let (mut writer, mut rows) = open(dir.path(), &volume, &self.allowed)?;
        // An agent answers from what it finds, so that must be as safe as a commit.
        let mut acts = vec![Act { name: "opening", ended: journal.now(), rows: rows.clone() }];
        let (mut _reader, mut is_copying) = (None, false);
        for _ in 0..ACTS {
            // Copies of several steps are rare, so each step is followed by a commit.
            let must_commit = acts.last().is_some_and(|act| act.name == "a step of a copy");
            let name = match self.rng.random_range(0..10) {
                0 if !must_commit => {
                    _reader = None;
                    assert!(writer.file.trim().unwrap());
                    "a trim"
                }
                draw if !must_commit && (draw == 1 || (is_copying && draw < 8)) => {
                    is_copying = writer.shrink().unwrap().is_none();
                    if is_copying { "a step of a copy" } else { "the end of a copy" }
                }
                _ => {
                    let batch = self.batch(&rows);
                    // Pages are reused later if an earlier commit is still being read.
                    writer.commit(&batch).unwrap();
                    _reader = Some(writer.snapshot().unwrap()).filter(|_| self.rng.random());
                    for (key, value) in BTreeMap::clone(&batch) {
                        drop(if let Some(value) = value {
                            rows.insert(key, value)
                        } else {
                            rows.remove(&key)
                        });
                    }
                    if is_copying { "a commit during a copy" } else { "a commit" }
                }
            };
            acts.push(Act { name, ended: journal.now(), rows: rows.clone() });
        }
        drop((_reader, writer));
        acts.push(Act { name: "closing", ended: journal.now(), rows });
        Ok((acts, journal.take_steps()))
    }

    /// Now and then it drains the store, at which redb shortens its file.
    fn batch(&mut self, rows: &Rows) -> WriteBatch {
        let Self { rng, noise, .. } = self;
        let gone = rows.len() * [0, 0, 5, 5, 10, 10, 30, 100].choose(rng).unwrap() / 100;
        let mut batch =
            BTreeMap::from_iter(rows.keys().sample(rng, gone).into_iter().map(|key| (key.clone(), None)));
        for _ in 0..*[1, 4, 16, 40].choose(rng).unwrap() {
            let most = *[8, 300, 3000, noise.len()].choose(rng).unwrap();
            let length = rng.random_range(0..most);
            let start = rng.random_range(0..noise.len() - length);
            let key = rng.random_range(0..500_u16).to_be_bytes().to_vec();
            batch.insert(key.into(), Some(noise.slice(start..start + length)));
        }
        WriteBatch::new(batch)
    }

    /// Leaves the disk as it was at one moment of the life.
    fn cut_throughout(&mut self, acts: &[Act], steps: &[Step], tally: &mut Tally) -> Result<(), String> {
        let is_before_sync = |at: usize| matches!(steps.get(at), Some(Step::Sync(_) | Step::SyncNames));
        // A cut between these leaves nothing that one before the next sync could not.
        let is_telling = |at: usize| is_before_sync(at) || acts.iter().any(|act| act.ended == at);
        let last = (0..=steps.len()).filter(|&at| is_telling(at)).choose(&mut self.rng).unwrap();
        let (mut disk, earlier) = (self.disk.clone(), self.allowed.clone());
        for at in 0..=steps.len() {
            if is_telling(at) {
                let done = acts.partition_point(|act| act.ended <= at);
                let (name, allowed) = match acts[..done].last() {
                    None => (acts[0].name, earlier.clone()),
                    Some(act) if act.ended == at => ("no act", vec![act.rows.clone()]),
                    Some(act) => (acts[done].name, vec![act.rows.clone(), acts[done].rows.clone()]),
                };
                let dir = folder();
                disk.cut(&mut self.rng).mount(dir.path());
                let (_, rows) = open(dir.path(), &Arc::default(), &allowed)
                    .map_err(|fault| format!("after a cut at step {at}, in {name}, {fault}"))?;
                let left = if rows == allowed[0] { "the last commit" } else { "the one in flight" };
                *tally.entry((name, left)).or_default() += 1;
                if at == last {
                    // If only the process dies, the next one reads writes that a later cut can still undo.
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
    for act in
        ["opening", "a trim", "a step of a copy", "a commit during a copy", "the end of a copy", "closing"]
    {
        assert!(tally.contains_key(&(act, "the last commit")), "no cut fell in {act}");
    }
    assert!(tally.contains_key(&("a commit", "the last commit")));
    assert!(tally.contains_key(&("a commit", "the one in flight")));
}

#[test]
fn what_is_read_after_a_failed_sync_survives_a_power_cut() {
    let mut adopted = 0;
    // The larger rows make the store commit in two phases. The later faults fall in the openings that follow.
    for (row_bytes, faults) in [3000, 55_000].into_iter().flat_map(|bytes| (1..8).map(move |it| (bytes, it)))
    {
        let (dir, mut rng) = (folder(), ChaCha8Rng::seed_from_u64(faults));
        let volume = Arc::new(Volume::recorded(Disk::default().mount(dir.path())));
        let journal = volume.journal.as_ref().unwrap();
        let states = [1_u8, 2].map(|state| {
            Rows::from_iter((0..20).map(|key| (vec![key].into(), vec![state + key; row_bytes].into())))
        });
        let batch =
            |rows: &Rows| WriteBatch::new(rows.clone().into_iter().map(|(k, v)| (k, Some(v))).collect());
        let (mut writer, _) = open(dir.path(), &volume, &[Rows::new()]).unwrap();
        writer.commit(&batch(&states[0])).unwrap();
        journal.fail_syncs(&[0, 1, 2].map(|bit| faults >> bit & 1 == 1));
        let has_failed = writer.commit(&batch(&states[1])).is_err();
        drop(writer);

        let (_writer, rows) = (0..5).find_map(|_| open(dir.path(), &volume, &states).ok()).unwrap();
        adopted += u32::from(has_failed && rows == states[1]);
        let (mut disk, after_cut) = (Disk::default(), folder());
        journal.take_steps().iter().for_each(|step| disk.apply(step));
        disk.cut(&mut rng).mount(after_cut.path());
        if let Err(fault) = open(after_cut.path(), &Arc::default(), &[rows]) {
            panic!("with rows of {row_bytes} bytes and the faults {faults:03b}, {fault}");
        }
    }
    assert!(adopted > 0, "no commit whose sync failed was read from the cache");
}

#[test]
fn a_missing_sync_of_a_file_or_of_its_name_is_found() {
    let omissions: [fn(&Step) -> bool; 2] =
        [|step| !matches!(step, Step::Sync(_)), |step| !matches!(step, Step::SyncNames)];
    for obeys in omissions {
        assert!((0..4).any(|seed| Trial::run(seed, obeys, &mut Tally::new()).is_err()));
    }
}
