//! Makes sure that a store's last commit is on disk before anything is read from it. This runs whenever the file is
//! opened.
//!
//! When a sync fails, the operating system may drop the writes but keep their pages in its cache, marked as clean. The
//! next process to open the file then reads a complete commit that is not on disk, and another sync succeeds without
//! writing it. So the pages of a commit that is not known to be synced are written again.
//!
//! This happens before redb opens the file and makes a commit of its own. The earlier of the header's two commits is
//! therefore always durable, and only the pages that the later one added are in doubt.

use std::io::{self, ErrorKind};

use rangemap::RangeSet;

use super::change::Change;
use super::checked_file::CheckedFile;
use super::layout::{self, Commit, HEADER_BYTES, Header};
use super::sync_marker::Synced;

/// How many bytes are read into memory at a time.
const PIECE_BYTES: usize = 1 << 20;

/// Writes the last commit again and syncs it, unless `synced` says that its sync succeeded.
pub(super) fn last_commit(checked: &CheckedFile, header: &Header, synced: Option<Synced>) -> io::Result<()> {
    let mut commits = Vec::from_iter(header.commits.into_iter().flatten());
    commits.sort_by_key(|commit| commit.number);
    let last = commits.pop();
    if last.is_none_or(|last| synced.is_some_and(|synced| synced.transaction == last.number)) {
        return Ok(());
    }
    let (durable, mut used) = (pages(checked, commits.pop())?, pages(checked, last)?);
    used.insert(0..HEADER_BYTES as u64);
    for range in used.iter().flat_map(|range| durable.gaps(range)) {
        for at in range.clone().step_by(PIECE_BYTES) {
            let mut bytes = vec![0; (range.end - at).min(PIECE_BYTES as u64) as usize];
            checked.volume.activity().during(|| layout::read_at(&checked.file, at, &mut bytes))?;
            checked.change(Change::Write { at, bytes: &bytes })?;
        }
    }
    checked.change(Change::SyncAll)
}

/// The byte ranges that a commit uses, as far as they can be found. Damage is not an error here: the earlier commit's
/// pages may have been reused, and the later commit may be torn, in which case redb rolls it back.
fn pages(checked: &CheckedFile, commit: Option<Commit>) -> io::Result<RangeSet<u64>> {
    let mut pages = RangeSet::new();
    let Some(commit) = commit else { return Ok(pages) };
    match layout::walk_commit(&checked.file, commit, &mut |page, _| pages.insert(page.bytes())) {
        Err(error) if error.kind() != ErrorKind::InvalidData => Err(error),
        _ => Ok(pages),
    }
}
