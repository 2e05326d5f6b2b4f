//! Tests of the store as a whole. `power_loss` has the tests of crashes in the middle of a write.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;
use waypost_site::{Signer, Site, SiteAddresses, files};

use super::data_file::{JOURNAL_BYTES, LARGE_VALUE};
use super::file::draft;
use super::layout::BLOCK;
use super::overlay::PAST_ALL_KEYS;
use super::writer::{StoreFile, Writer};
use super::*;
use waypost_core::MemoryDisk;

pub(super) type Rows = BTreeMap<Bytes, Bytes>;

pub(super) fn rows(writer: &Writer) -> Result<Rows, StoreError> {
    Ok(writer.view().scan(&[0], PAST_ALL_KEYS, usize::MAX)?.into_iter().collect())
}

pub(super) fn apply(rows: &mut Rows, batch: &WriteBatch) {
    for (key, value) in BTreeMap::clone(batch) {
        drop(if let Some(value) = value { rows.insert(key, value) } else { rows.remove(&key) });
    }
}

fn new_path() -> (TempDir, PathBuf) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(files::STORE);
    (dir, path)
}

/// Opens a store, and makes the first commit, after which the journal is used.
fn open(path: &Path) -> Writer {
    let mut writer = Writer::open(path, &Arc::default()).unwrap();
    writer.commit(&WriteBatch::default()).unwrap();
    writer
}

/// A key in a table that the core does not use.
fn key(number: u16) -> Bytes {
    [&[200][..], &number.to_be_bytes()].concat().into()
}

fn put(writer: &mut Writer, number: u16, value: impl Into<Bytes>) {
    writer.commit(&WriteBatch::new([(key(number), Some(value.into()))].into())).unwrap();
}

fn delete(writer: &mut Writer, numbers: impl Iterator<Item = u16>) {
    writer.commit(&WriteBatch::new(numbers.map(|number| (key(number), None)).collect())).unwrap();
}

/// Flips a bit in the first run of a hundred of this byte in the store's data file.
fn corrupt(path: &Path, byte: u8) {
    let data = files::data_file(path);
    let at = fs::read(&data).unwrap().windows(100).position(|bytes| bytes == [byte; 100]).unwrap();
    fs::File::options().write(true).open(data).unwrap().write_all_at(&[byte ^ 1], at as u64).unwrap();
}

/// Opens the store. Returns the numbers of its rows, whether it tells the core of a loss, and the first line of each
/// report.
fn outcome(path: &Path) -> (Vec<u16>, bool, Vec<String>) {
    let rows = rows(&open(path)).unwrap();
    let number = |key: &Bytes| Some(u16::from_be_bytes(key.strip_prefix(&[200])?.try_into().ok()?));
    let report = |number| fs::read_to_string(path.with_extension(format!("damaged.{number}.txt"))).ok();
    let reports = (1..).map_while(report).map(|text| text.lines().next().unwrap().into()).collect();
    (rows.keys().filter_map(number).collect(), rows.contains_key(&waypost_core::restored_row()[0]), reports)
}

/// Checks a store against a model map. `commit` applies a batch and returns a reader.
async fn behaves_as_a_map(seed: u64, mut commit: impl AsyncFnMut(WriteBatch) -> Box<dyn Tables>) {
    // Short keys from a small alphabet often collide, or are prefixes of each other.
    let key = |rng: &mut ChaCha8Rng| -> Bytes {
        (0..rng.random_range(1..4)).map(|_| [0, 1, 0x80, 0xff][rng.random_range(0..4)]).collect()
    };
    let (mut rng, mut model) = (ChaCha8Rng::seed_from_u64(seed), Rows::new());
    for _ in 0..60 {
        let writes = (0..rng.random_range(0..20)).map(|_| {
            let value = vec![rng.random::<u8>(); [0, 1, 300, 70_000][rng.random_range(0..4)]];
            (key(&mut rng), rng.random_bool(0.6).then(|| value.into()))
        });
        let batch = WriteBatch::new(writes.collect());
        apply(&mut model, &batch);
        let tables = commit(batch).await;
        for _ in 0..30 {
            let (from, to, limit) = (key(&mut rng), key(&mut rng), rng.random_range(0..12));
            assert_eq!(tables.get(&from).unwrap().as_ref(), model.get(&from), "seed {seed}");
            if from < to {
                let rows = model.range(from.clone()..to.clone()).take(limit);
                let expected = Vec::from_iter(rows.map(|(key, value)| (key.clone(), value.clone())));
                assert!(tables.scan(&from, &to, limit).unwrap() == expected, "seed {seed}");
            }
        }
    }
}

#[tokio::test]
async fn memory_disk_behaves_as_a_map() {
    for seed in 0..4 {
        let disk = MemoryDisk::new();
        behaves_as_a_map(seed, async |batch| {
            let earlier_reader = Box::new(disk.clone());
            disk.apply(&batch);
            earlier_reader as _
        })
        .await;
    }
}

#[tokio::test]
async fn disk_store_behaves_as_a_map_across_reopenings() {
    for seed in 0..4 {
        let ((_dir, path), mut store, mut commits) = (new_path(), None::<Box<dyn Store>>, 0);
        behaves_as_a_map(seed, async |batch| {
            commits += 1;
            store.take_if(|_| commits % 12 == 0);
            let store =
                store.get_or_insert_with(|| Box::new(DiskStore::open(&path, &Arc::default()).unwrap()));
            let earlier_reader = store.tables();
            store.write(batch);
            store.committed().await.unwrap();
            earlier_reader
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "it needs the database that WAYPOST_TEST_POSTGRES names; .ci/run runs it"]
async fn store_in_postgres_behaves_as_a_map_across_two_machines() {
    let url = std::env::var("WAYPOST_TEST_POSTGRES").unwrap().parse().unwrap();
    for seed in 0..4 {
        let dirs = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let site = Site::init(dirs[0].path(), "hq".parse().unwrap(), &SiteAddresses::default()).unwrap();
        let location = postgres::Location::new(
            waypost_site::postgres::Database::new(site.dir(), Some(&url), None).unwrap(),
            &site,
        );
        let (mut store, mut commits) = (None::<Box<dyn Store>>, 0);
        behaves_as_a_map(seed, async |batch| {
            commits += 1;
            store.take_if(|_| commits % 12 == 0);
            let mut follower = postgres::Follower::new(
                location.clone(),
                dirs[commits / 12 % 2].path().into(),
                Arc::default(),
            );
            while store.is_none() {
                if let postgres::Progress::Claimed(claimed) = follower.step().await.unwrap() {
                    store = Some(claimed.store);
                }
            }
            let store = store.as_mut().unwrap();
            let earlier_reader = store.tables();
            store.write(batch);
            store.committed().await.unwrap();
            earlier_reader
        })
        .await;
    }
}

#[test]
fn rows_that_are_deleted_soon_never_reach_redb_and_reuse_their_blocks() {
    let (_dir, path) = new_path();
    let mut writer = open(&path);
    let before = fs::read(&path).unwrap();
    for number in 0..100 {
        put(&mut writer, number, vec![1; [100, 100_000][usize::from(number % 2)]]);
        delete(&mut writer, number..=number);
    }
    assert!(fs::read(&path).unwrap() == before);
    assert_eq!(files::data_file(&path).metadata().unwrap().len(), JOURNAL_BYTES + (1 << 20));
}

#[test]
fn full_journal_starts_again_and_its_stale_records_are_ignored() {
    let (_dir, path) = new_path();
    let mut writer = open(&path);
    let commits = 2 * (JOURNAL_BYTES / BLOCK as u64) as u16 + 10;
    (0..commits).for_each(|number| put(&mut writer, number % 7, key(number)));
    let expected = rows(&writer).unwrap();
    drop(writer);
    assert_eq!(rows(&open(&path)).unwrap(), expected);
    assert_eq!(outcome(&path), ((0..7).collect(), false, vec![]));
}

#[test]
fn damaged_last_commit_is_reported_only_if_it_had_been_synced() {
    for (was_synced, length) in [(true, 1000), (false, 1000), (true, LARGE_VALUE), (false, LARGE_VALUE)] {
        let (dir, path) = new_path();
        let mut writer = open(&path);
        put(&mut writer, 1, "intact");
        put(&mut writer, 2, vec![b'x'; length]);
        drop(writer);
        corrupt(&path, b'x');
        if !was_synced {
            files::remove_sync_marker(dir.path());
        }
        assert_eq!(matches!(Dump::of(&path), Err(StoreError::Damaged(_))), was_synced);
        for _opening in 0..2 {
            let (numbers, is_marked, reports) = outcome(&path);
            assert_eq!((numbers, is_marked, reports.len()), (vec![1], was_synced, usize::from(was_synced)));
            assert!(reports.iter().all(|report| report.contains("has lost 1 of the commits")));
        }
    }
}

#[test]
fn damaged_record_before_the_last_is_reported_even_without_the_marker() {
    let (dir, path) = new_path();
    let mut writer = open(&path);
    (1..=4).for_each(|number| put(&mut writer, number, vec![b'a' + number as u8; 1000]));
    drop(writer);
    corrupt(&path, b'c');
    files::remove_sync_marker(dir.path());
    let (numbers, is_marked, reports) = outcome(&path);
    assert_eq!((numbers, is_marked, reports.len()), (vec![1], true, 1));
}

#[test]
fn store_without_its_data_file_is_damaged_and_data_file_without_its_store_is_kept() {
    let (_dir, path) = new_path();
    let mut writer = open(&path);
    put(&mut writer, 1, vec![b'x'; LARGE_VALUE]);
    writer.empty_journal().unwrap();
    drop(writer);
    let (data, contents) = (files::data_file(&path), fs::read(files::data_file(&path)).unwrap());
    fs::remove_file(&data).unwrap();
    assert!(matches!(Writer::open(&path, &Arc::default()), Err(StoreError::Damaged(_))));

    fs::write(&data, &contents).unwrap();
    fs::remove_file(&path).unwrap();
    assert!(outcome(&path).2[0].contains("was missing"));
    assert!(fs::read(path.with_extension("damaged.1.data")).unwrap() == contents);
}

#[test]
fn file_that_is_replaced_again_while_it_is_put_back_is_not_adopted() {
    let (_dir, path) = new_path();
    let (mut writer, data) = (open(&path), files::data_file(&path));
    put(&mut writer, 1, vec![b'x'; LARGE_VALUE]);
    let expected = rows(&writer).unwrap();
    for (which, path) in [(StoreFile::Redb, &path), (StoreFile::Data, &data)] {
        fs::remove_file(path).unwrap();
        let copy = writer.put_back(which).unwrap();
        fs::remove_file(path).and_then(|()| fs::write(path, "another file")).unwrap();
        writer.adopt(which, copy).unwrap();
    }
    assert_eq!(writer.removed().unwrap().len(), 2);
    writer.save_if_removed().unwrap();
    drop(writer);
    assert!(rows(&open(&path)).unwrap() == expected);
}

#[test]
fn salvage_reads_the_journal_and_counts_damaged_large_values() {
    // A salvage copies only the rows that end in the core's checksum.
    let value = |number, length| {
        let value = vec![b'a' + number as u8; length];
        [&value[..], &crc32fast::hash(&[&key(number)[..], &value].concat()).to_le_bytes()].concat()
    };
    for loses_a_row in [true, false] {
        let (dir, path) = new_path();
        let site = Site::init(dir.path(), "hq".parse().unwrap(), &SiteAddresses::default()).unwrap();
        let mut writer = open(&path);
        (1..=3).for_each(|number| put(&mut writer, number, value(number, LARGE_VALUE)));
        writer.empty_journal().unwrap();
        delete(&mut writer, 1..=1);
        put(&mut writer, 4, value(4, 10));
        drop(writer);
        if loses_a_row {
            corrupt(&path, b'c');
        }
        salvage(&path, &Arc::default(), Box::new(Signer::new(site.identity().clone())), "a test").unwrap();
        let (numbers, is_marked, reports) = outcome(&path);
        let expected = if loses_a_row { vec![3, 4] } else { vec![2, 3, 4] };
        assert_eq!((numbers, is_marked, reports.len()), (expected, true, 1));
        assert_eq!(reports[0].contains("nothing is lost"), !loses_a_row, "{reports:?}");
    }
}

#[test]
fn dump_is_not_affected_by_later_commits_and_includes_the_journal_after_a_crash() {
    let pages = |mut dump: Dump| Vec::from_iter(std::iter::from_fn(|| dump.next_page().unwrap()));
    let (_dir, path) = new_path();
    let mut writer = open(&path);
    (0..20).for_each(|number| put(&mut writer, number, vec![1; 50_000]));
    let [at_once, later] = [(); 2].map(|()| Dump::new(Box::new(writer.view().read().clone())));
    let at_once = pages(at_once);
    delete(&mut writer, 0..20);
    writer.release().unwrap();
    (0..20).for_each(|number| put(&mut writer, number, vec![2; 50_000]));
    assert!(at_once.len() > 1 && pages(later) == at_once);

    (0..20).for_each(|number| put(&mut writer, number, vec![1; 50_000]));
    drop(writer);
    assert!(pages(Dump::of(&path).unwrap().unwrap()) == at_once);
}

#[test]
#[cfg(target_os = "linux")]
fn blocks_of_deleted_values_are_released_around_those_that_stay() {
    let (_dir, path) = new_path();
    let mut writer = open(&path);
    (0..200).for_each(|number| put(&mut writer, number, vec![number as u8; 100_000]));
    let full = files::store_size(&path);
    delete(&mut writer, (0..200).filter(|number| number % 50 > 0));
    let expected = rows(&writer).unwrap();
    (0..3).for_each(|_| writer.release().unwrap());
    assert!(files::store_size(&path) < full / 5);
    assert_eq!(files::data_file(&path).metadata().unwrap().len(), JOURNAL_BYTES + 151 * 102_400);
    drop(writer);
    assert!(rows(&open(&path)).unwrap() == expected);
}

/// Fills redb's file with 40 MB, and then deletes all but an eighth.
fn drained(path: &Path) -> Writer {
    let mut writer = open(path);
    let full = (0..5120).map(|number| (key(number), Some(vec![number as u8; 7800].into())));
    writer.commit(&WriteBatch::new(full.collect())).unwrap();
    assert_eq!(writer.compaction().shrink_at(), None);
    delete(&mut writer, (0..5120).filter(|number| number % 8 > 0));
    assert!(writer.compaction().shrink_at().is_some());
    writer
}

#[test]
fn shrinking_keeps_commits_made_between_steps_and_survives_a_crash() {
    for seed in 0..4 {
        let ((_dir, path), mut rng) = (new_path(), ChaCha8Rng::seed_from_u64(seed));
        let mut writer = drained(&path);
        let (mut model, before, mut steps) = (rows(&writer).unwrap(), writer.file().allocated(), 0);
        while writer.shrink().unwrap().is_none() {
            let write = |_| (key(rng.random_range(0..5600)), rng.random_bool(0.7).then(|| key(steps)));
            let batch = WriteBatch::new((0..100).map(write).collect());
            writer.commit(&batch).unwrap();
            apply(&mut model, &batch);
            if rng.random() {
                writer.empty_journal().unwrap();
            }
            steps += 1;
            if u64::from(steps) == seed {
                drop(writer);
                writer = open(&path);
                assert!(writer.compaction().shrink_at().is_some() && !draft(&path).exists());
            }
        }
        assert!(steps >= 3 && writer.file().allocated() < before / 4);
        assert_eq!(writer.compaction().shrink_at(), None);
        drop(writer);
        let writer = open(&path);
        assert!(rows(&writer).unwrap() == model, "seed {seed}");
        let live: usize = model.iter().map(|(key, value)| key.len() + value.len()).sum();
        assert_eq!(writer.file().live(), live as u64);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn trimming_takes_no_page_that_is_in_use_or_is_being_read() {
    let ((dir, path), mut rng) = (new_path(), ChaCha8Rng::seed_from_u64(1));
    let mut writer = drained(&path);
    let (mut model, before) = (rows(&writer).unwrap(), writer.file().allocated());
    for round in 0..30 {
        let earlier = writer.view().read().clone();
        let share = if round % 10 < 6 { 0.9 } else { 0.02 };
        let write = |_| {
            let value = vec![round; [1, 900, 900, 5000][rng.random_range(0..4)]];
            (key(rng.random_range(5000..7400)), rng.random_bool(share).then(|| value.into()))
        };
        let batch = WriteBatch::new((0..1500).map(write).collect());
        writer.commit(&batch).unwrap();
        writer.empty_journal().unwrap();
        apply(&mut model, &batch);
        assert!(!writer.file().trim().unwrap());
        drop(earlier);
        assert!(writer.file().trim().unwrap());
        // A copy of the file is what a crash would leave.
        let crashed = dir.path().join(format!("crashed-{round}.redb"));
        assert!(
            round % 5 > 0 || fs::copy(&path, &crashed).is_ok() && rows(&open(&crashed)).unwrap() == model
        );
    }
    assert!(writer.file().allocated() < before / 4);
    drop(writer);
    assert!(rows(&open(&path)).unwrap() == model);
}

#[test]
fn failed_shrink_leaves_the_store_usable() {
    let (_dir, path) = new_path();
    let mut writer = drained(&path);
    let first_attempt = writer.compaction().shrink_at().unwrap();
    fs::create_dir(draft(&path)).unwrap();
    assert!(writer.shrink().unwrap().is_none());
    put(&mut writer, 1, key(1));
    writer.empty_journal().unwrap();
    assert!(writer.compaction().shrink_at().unwrap() > first_attempt + std::time::Duration::from_secs(300));
    assert_eq!(rows(&writer).unwrap().len(), 641);
}
