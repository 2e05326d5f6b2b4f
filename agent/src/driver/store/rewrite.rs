//! Making sure that the last commit of a store is on the disk, before anything is read from it.
//!
//! When a sync fails, the system may drop the writes and keep their pages in its cache, marked as clean. Whoever opens
//! the file next, in this process or another, then reads a whole commit that the disk does not have, and a further sync
//! succeeds without writing it. So the pages of a commit that is not known to be synced are written again.
//!
//! This happens before redb opens the file and makes any commit of its own. So of the two commits that the header
//! names, the earlier is always durable, and only the pages that the later one added are in doubt.

use std::io::{self, ErrorKind};

use rangemap::RangeSet;

use super::change::Change;
use super::guard::Guard;
use super::layout::{self, Commit, HEADER_BYTES, Header};
use super::witness::Synced;

/// The bytes that are held at a time.
const PIECE_BYTES: usize = 1 << 20;

/// Writes the last commit again and syncs it, unless `synced` says that its sync succeeded.
pub(super) fn last_commit(guard: &Guard, header: &Header, synced: Option<Synced>) -> io::Result<()> {
    let mut commits = Vec::from_iter(header.commits.into_iter().flatten());
    commits.sort_by_key(|commit| commit.number);
    let last = commits.pop();
    if last.is_none_or(|last| synced.is_some_and(|synced| synced.transaction == last.number)) {
        return Ok(());
    }
    let (durable, mut used) = (pages(guard, commits.pop())?, pages(guard, last)?);
    used.insert(0..HEADER_BYTES as u64);
    for range in used.iter().flat_map(|range| durable.gaps(range)) {
        for at in range.clone().step_by(PIECE_BYTES) {
            let mut bytes = vec![0; (range.end - at).min(PIECE_BYTES as u64) as usize];
            guard.volume.activity().during(|| layout::read_at(&guard.file, at, &mut bytes))?;
            guard.change(Change::Write { at, bytes: &bytes })?;
        }
    }
    guard.change(Change::SyncAll)
}

/// The bytes that a commit uses, as far as they can be found. A later commit may have overwritten the earlier of the
/// two, and a crash may have torn the later, which redb then undoes.
fn pages(guard: &Guard, commit: Option<Commit>) -> io::Result<RangeSet<u64>> {
    let mut pages = RangeSet::new();
    let Some(commit) = commit else { return Ok(pages) };
    match layout::survey_commit(&guard.file, commit, &mut |page, _| pages.insert(page.bytes())) {
        Err(error) if error.kind() != ErrorKind::InvalidData => Err(error),
        _ => Ok(pages),
    }
}
