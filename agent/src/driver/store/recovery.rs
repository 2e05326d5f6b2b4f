//! Opens a store after a stop or a crash: finds the last complete commit, and reports any confirmed ones that are lost.
//!
//! The time that this takes depends on the length of the journal, and hardly on the size of the store.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;

use waypost_site::files;

use super::allocator::Allocator;
use super::change::Change;
use super::data_file::{DataFile, JOURNAL_BYTES};
use super::file::{File, draft};
use super::journal::Writes;
use super::overlay::Overlay;
use super::sync_marker::Version;
use super::volume::Volume;
use super::{incident, journal, salvage};
use waypost_core::StoreError;

/// A store whose files are open. The overlay is durable only after the next checkpoint.
pub(super) struct Opened {
    pub(super) file: File,
    pub(super) data: DataFile,
    pub(super) allocator: Allocator,
    pub(super) overlay: Overlay,
    /// The version from which the commits are counted on.
    pub(super) version: Version,
    pub(super) has_lost_commits: bool,
}

/// Opens the store at `path`, or creates one.
pub(super) fn open(path: &Path, volume: &Arc<Volume>) -> Result<Opened, StoreError> {
    let _ = fs::remove_file(draft(path));
    incident::finish_replacing(path, volume)?;
    let is_missing = !path.try_exists()?;
    if is_missing {
        drop(File::create(&draft(path), volume)?);
        fs::rename(draft(path), path)?;
    }
    let mut data = DataFile::open(path, volume)?;
    // The last run may have ended between a rename and its sync.
    volume.sync_name(path)?;
    let file = File::open(path, volume)?;

    let journalled = Journalled::read(path, &data, file.version)?;
    let (lost, Journalled { commits, found, .. }) = (journalled.lost(), journalled);
    if let Some(last) = commits.last() {
        // After a failed sync, the system may keep the writes in its cache and never write them. Reading them proves
        // nothing, and neither does another sync, so the values are written again. The checkpoint saves the rest.
        journal::extents(last).try_for_each(|extent| data.rewrite_value(extent))?;
        data.change(Change::SyncAll)?;
    }
    let (checkpoint, mut overlay) = (file.snapshot()?, Overlay::default());
    let mut allocator = Allocator::new(data.length()?, &file.extents);
    for writes in commits {
        journal::extents(&writes).for_each(|extent| allocator.take(extent.blocks()));
        let update = overlay.plan(&checkpoint, writes)?;
        update.freed.iter().for_each(|extent| allocator.retire(extent.blocks()));
        allocator.reclaim();
        overlay.apply(update);
    }
    if allocator.used_bytes() > 0 && data.length()? < allocator.end() {
        return Err(StoreError::Damaged(format!("{} is missing or has been cut short", files::DATA)));
    }

    if let Some(confirmed) = lost {
        // The report is written first, because the next commit updates the sync marker and so destroys the evidence.
        let incident = salvage::report_rollback(path, volume, (!is_missing).then_some(found), confirmed)?;
        // The data file belongs to the store that has gone, which is of no use without it if it turns up again.
        if confirmed.store != found.store && allocator.used_bytes() == 0 && data.length()? > JOURNAL_BYTES {
            incident.set_aside(volume, &files::data_file(path))?;
            (data, allocator) = (DataFile::open(path, volume)?, Allocator::new(0, &[]));
            volume.sync_name(path)?;
        }
    }
    let version = lost.unwrap_or(found);
    Ok(Opened { file, data, allocator, overlay, version, has_lost_commits: lost.is_some() })
}

/// The commits that the journal holds after a checkpoint.
pub(super) struct Journalled {
    pub(super) commits: Vec<Writes>,
    /// The version that the checkpoint and these commits reach together.
    pub(super) found: Version,
    /// The last version that is known to have been confirmed, by the sync marker or by the journal.
    pub(super) confirmed: Option<Version>,
}

impl Journalled {
    /// Reads the journal of the store at `path`, and changes nothing.
    pub(super) fn read(path: &Path, data: &DataFile, checkpoint: Version) -> io::Result<Self> {
        let journal::Recovered { commits, last_found } = journal::recover(data, checkpoint)?;
        let by_journal = last_found.map(|number| Version { commits: number - 1, ..checkpoint });
        let confirmed = match (Version::read_marker(path), by_journal) {
            (Some(marked), Some(by_journal)) if by_journal.includes(marked) => Some(by_journal),
            (marked, by_journal) => marked.or(by_journal),
        };
        let found = Version { commits: checkpoint.commits + commits.len() as u64, ..checkpoint };
        Ok(Self { commits, found, confirmed })
    }

    /// The last confirmed version, if the store does not reach it.
    pub(super) fn lost(&self) -> Option<Version> {
        self.confirmed.filter(|&confirmed| !self.found.includes(confirmed))
    }
}
