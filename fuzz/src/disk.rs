//! A damaged store, and a backup.

use std::fs;
use std::sync::LazyLock;

use bytes::Bytes;
use tempfile::TempDir;
use waypost_agent::backup::{self, Backup};
use waypost_agent::driver::fuzzing;
use waypost_site::{Reach, Site};

use crate::site::{self, Credulous};
use crate::{block_on, saved};

const BLOCK: usize = 4096;

/// The mark and the version with which a backup starts.
const HEADING: usize = 16;

struct Sound {
    file: Vec<u8>,
    /// Where the blocks that hold anything start.
    used: Vec<usize>,
    /// The rows after each commit.
    states: [Vec<(Bytes, Bytes)>; 3],
}

static SOUND: LazyLock<Sound> = LazyLock::new(|| {
    let ((_dir, path), rows) = (saved(&[]), site::rows());
    // Enough for the tree to have branches, in a table that nothing reads.
    let filler = Vec::from_iter((0..99).map(|number| (vec![200, number].into(), vec![number; 150].into())));
    fuzzing::write(&path, &[&rows, &filler]).unwrap();
    let file = fs::read(&path).unwrap();
    let used = (0..file.len()).step_by(BLOCK).filter(|&at| file[at..at + BLOCK] != [0; BLOCK]).collect();
    Sound { file, used, states: [Vec::new(), rows, fuzzing::read(&path).unwrap()] }
});

/// Each 8 bytes are one damage: its kind, a block, a place in that, and what is written.
pub(crate) fn store(damages: &[u8]) -> bool {
    let Sound { file, used, states } = &*SOUND;
    let (mut file, mut length) = (file.clone(), file.len());
    let block = |choice: u8| used[usize::from(choice) % used.len()];
    for &[kind, choice, high, low, ref bytes @ ..] in damages.as_chunks::<8>().0.iter().take(16) {
        let start = block(choice);
        // A page says at its start where everything in it is.
        let within =
            if high < 128 { usize::from(high & 1) } else { usize::from(high) } << 8 | usize::from(low);
        let at = start + within % (BLOCK - 4);
        match kind % 5 {
            0 => file[at] ^= 1 << (bytes[0] % 8),
            1 => file[at..at + 4].copy_from_slice(bytes),
            2 => file[at..start + BLOCK].fill(bytes[0]),
            3 => file.copy_within(block(low)..block(low) + BLOCK, start),
            _ => length = at,
        }
    }
    let (_dir, path) = saved(&file[..length]);
    match fuzzing::read(&path) {
        Ok(rows) => assert!(states.contains(&rows), "it reads as no commit left it"),
        Err(_) => {
            fuzzing::salvage(&path, Credulous::boxed(1)).unwrap();
            fuzzing::read(&path).unwrap();
        }
    }
    true
}

pub(crate) fn damages() -> Vec<Vec<u8>> {
    (0..15).map(|kind| vec![kind, kind / 2, 0, 9, 1, 2, 3, 4]).collect()
}

/// Gives each frame the hash that it should have.
fn vouch(file: &mut [u8]) -> Option<()> {
    let mut at = HEADING;
    loop {
        at += 4 + u32::from_be_bytes(*file.get(at..)?.first_chunk()?) as usize;
        let hash = blake3::hash(file.get(..at)?);
        *file[at..].first_chunk_mut()? = hash.into();
        at += blake3::OUT_LEN;
    }
}

pub(crate) fn backup(file: &[u8]) -> bool {
    let mut file = file.to_vec();
    vouch(&mut file);
    let (dir, path) = saved(&file);
    let is_restored = block_on(backup::restore(&dir.path().join("site"), &path)).is_ok();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1 + usize::from(is_restored), "something is left behind");
    is_restored
}

pub(crate) fn backups() -> Vec<Vec<u8>> {
    let dir = TempDir::new().unwrap();
    let (folder, path) = (dir.path().join("site"), dir.path().join("backup"));
    Site::init(&folder, "b".parse().unwrap(), &Reach::default()).unwrap();
    // Text would only draw changes that nothing reads.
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
