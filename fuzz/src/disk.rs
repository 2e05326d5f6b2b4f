//! The `store` and `backup` fuzz targets, which feed damaged store files and backups to the code that reads them.

use std::fs;
use std::sync::LazyLock;

use bytes::Bytes;
use tempfile::TempDir;
use waypost_agent::backup::{self, Backup};
use waypost_agent::driver::fuzzing;
use waypost_site::{Site, SiteAddresses, files};

use crate::site::{self, AcceptAll};
use crate::{block_on, saved};

const BLOCK: usize = 4096;

/// The length of the magic bytes and version at the start of a backup.
const HEADER: usize = 16;

struct Intact {
    /// The contents of redb's file, followed by those of the data file.
    files: Vec<u8>,
    /// Where the data file starts.
    data_at: usize,
    /// The offsets of the blocks that are not all zeros.
    used: Vec<usize>,
    /// The rows after each commit.
    states: [Vec<(Bytes, Bytes)>; 3],
}

static INTACT: LazyLock<Intact> = LazyLock::new(|| {
    let ((_dir, path), rows) = (saved(&[]), site::rows());
    // Add enough rows for the B-tree to have branch pages, in a table that nothing reads.
    let filler = |number, length| (Bytes::from(vec![200, number]), Bytes::from(vec![number; length]));
    let checkpoint = Vec::from_iter(rows.into_iter().chain((1..99).map(|number| filler(number, 150))));
    fuzzing::write(&path, &[&checkpoint, &[filler(100, 150), filler(101, 9000)]]).unwrap();
    let [redb, data] = [path.clone(), files::data_file(&path)].map(|path| fs::read(path).unwrap());
    let (data_at, files) = (redb.len(), [redb, data].concat());
    let used = (0..files.len()).step_by(BLOCK).filter(|&at| files[at..at + BLOCK] != [0; BLOCK]).collect();
    let mut sorted = checkpoint;
    sorted.sort();
    Intact { files, data_at, used, states: [Vec::new(), sorted, fuzzing::read(&path).unwrap()] }
});

/// Damages the files of a valid store, which must then read as some commit left it, or be refused and be readable after a
/// salvage. Each 8 bytes of input describe one damage: its kind, a block, an offset in the block, and the bytes to
/// write.
pub(crate) fn store(damages: &[u8]) -> bool {
    let &Intact { ref files, data_at, ref used, ref states } = &*INTACT;
    let (mut file, mut ends) = (files.clone(), [data_at, files.len()]);
    let block = |choice: u8| used[usize::from(choice) % used.len()];
    for &[kind, choice, high, low, ref bytes @ ..] in damages.as_chunks::<8>().0.iter().take(16) {
        let start = block(choice);
        // Half of the damage goes near the start of a page, where the offsets of its contents are.
        let within =
            if high < 128 { usize::from(high & 1) } else { usize::from(high) } << 8 | usize::from(low);
        let at = start + within % (BLOCK - 4);
        match kind % 5 {
            0 => file[at] ^= 1 << (bytes[0] % 8),
            1 => file[at..at + 4].copy_from_slice(bytes),
            2 => file[at..start + BLOCK].fill(bytes[0]),
            3 => file.copy_within(block(low)..block(low) + BLOCK, start),
            _ => ends[usize::from(at >= data_at)] = at,
        }
    }
    let (_dir, path) = saved(&file[..ends[0]]);
    fs::write(files::data_file(&path), &file[data_at..ends[1]]).unwrap();
    match fuzzing::read(&path) {
        Ok(rows) => assert!(states.contains(&rows), "the store reads as a state that no commit produced"),
        Err(_) => {
            fuzzing::salvage(&path, AcceptAll::boxed(1)).unwrap();
            fuzzing::read(&path).unwrap();
        }
    }
    true
}

pub(crate) fn damages() -> Vec<Vec<u8>> {
    (0..15).map(|kind| vec![kind, kind / 2, 0, 9, 1, 2, 3, 4]).collect()
}

/// Recomputes the hash of each frame in a backup, so that mutated frames reach the decoder.
fn fix_hashes(file: &mut [u8]) -> Option<()> {
    let mut at = HEADER;
    loop {
        at += 4 + u32::from_be_bytes(*file.get(at..)?.first_chunk()?) as usize;
        let hash = blake3::hash(file.get(..at)?);
        *file[at..].first_chunk_mut()? = hash.into();
        at += blake3::OUT_LEN;
    }
}

pub(crate) fn backup(file: &[u8]) -> bool {
    let mut file = file.to_vec();
    fix_hashes(&mut file);
    let (dir, path) = saved(&file);
    let is_restored = block_on(backup::restore(&dir.path().join("site"), &path)).is_ok();
    assert_eq!(
        fs::read_dir(&dir).unwrap().count(),
        1 + usize::from(is_restored),
        "the restore left a stray file or folder"
    );
    is_restored
}

pub(crate) fn backups() -> Vec<Vec<u8>> {
    let dir = TempDir::new().unwrap();
    let (folder, path) = (dir.path().join("site"), dir.path().join("backup"));
    Site::init(&folder, "b".parse().unwrap(), &SiteAddresses::default()).unwrap();
    // Keep these files tiny. A restore does not parse them, so mutations to them would be wasted.
    ["site.key", "mesh.key", "waypost.toml"]
        .iter()
        .for_each(|name| fs::write(folder.join(name), "x").unwrap());
    fuzzing::write(&folder.join("store.redb"), &[&site::rows()[..3]]).unwrap();
    block_on(async {
        let mut backup = Backup::start(&folder, &path).await.unwrap();
        backup.add_store().await.unwrap();
        backup.finish().await.unwrap();
    });
    vec![fs::read(path).unwrap()]
}
