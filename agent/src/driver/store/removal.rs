//! Saves a store whose files were deleted, renamed or replaced while the agent had them open.
//!
//! An open file still accepts commits, but a restart would not find them. So the commit thread checks that both files
//! are still at their paths before each commit is confirmed, and once a second when idle.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use waypost_site::files;

use super::change::Change;
use super::file::draft;
use super::incident::{Incident, KEPT_STORES};
use super::volume::Volume;
use super::{identity, layout};

/// How many bytes are copied at a time. A piece that is all zeros is left as a hole.
const PIECE_BYTES: usize = 64 << 10;

const PUT_BACK: &str = "\
Nothing is lost. The agent rewrote the store from the file that it had open. Find out what removed the store.
To replace a store on purpose, stop the agent first. Delete this report when you are done.
";

const RESCUED: &str = "\
The agent saved the store that it had open, and stopped. The site's keys and config are not saved.
To carry on, make the site again in this folder with `waypost restore`, and before you start the agent, move the saved
files to store.redb and store.data. If the site is meant to be gone, delete this folder again.
";

/// Whether opening `path` would give the same file as `file`.
pub(super) fn is_at_path(file: &File, path: &Path, volume: &Volume) -> io::Result<bool> {
    match volume.activity().during(|| identity::is_named(file, path)) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        answer => answer,
    }
}

/// The store's open files, each with its path. redb's file is the first.
pub(super) type OpenFiles<'a> = [(&'a File, PathBuf); 2];

/// Puts a durable copy of `file` at `path`, and writes a report. Returns the copy, since `path` may be changed again at
/// any moment.
pub(super) fn put_back(file: &File, path: &Path, volume: &Volume) -> io::Result<File> {
    let incident = Incident::next(path, files::REMOVED, KEPT_STORES)?;
    let copy = copy(file, &draft(path), volume)?;
    incident.set_aside(volume, path)?;
    volume.with_reserve(0, || fs::rename(draft(path), path))?;
    volume.sync_name(path)?;
    let (what, details) = match incident.kept(path) {
        kept if kept.exists() => {
            ("replaced", format!("The file in its place is kept as: {}\n", kept.display()))
        }
        _ => ("deleted or renamed", String::new()),
    };
    let summary = format!("The store was {what} while the agent ran, and has been put back.");
    tracing::error!("the store was {what} while the agent ran; it has been put back, and nothing is lost");
    if let Err(error) = incident.report(volume, &summary, &format!("{details}\n{PUT_BACK}")) {
        tracing::warn!("cannot write the report on the removed store: {error}");
    }
    Ok(copy)
}

/// Saves copies of the files after the site's whole folder has been removed. Does nothing if they have only moved.
///
/// The copies do not get the store's names, because that would stop a site from being created or restored in the folder.
pub(super) fn rescue(open: &OpenFiles<'_>, volume: &Volume) {
    if open.iter().all(|(file, _)| file.metadata().is_ok_and(|file| file.nlink() > 0)) {
        return;
    }
    let path = &open[0].1;
    let save = || {
        // Recreate only the site's own folder. If its parent has gone too, more than a site was removed on purpose.
        let _ = fs::DirBuilder::new().mode(0o700).create(files::parent(path));
        let incident = Incident::next(path, files::REMOVED, KEPT_STORES)?;
        open.iter().try_for_each(|(file, path)| copy(file, &incident.kept(path), volume).map(drop))?;
        let [redb, data] = open.each_ref().map(|(_, path)| incident.kept(path));
        let details = format!("Saved as: {} and {}\n\n{RESCUED}", redb.display(), data.display());
        let report =
            incident.report(volume, "The site's folder was removed while the agent ran.", &details)?;
        files::sync_name(files::parent(path)).map(|()| report)
    };
    match save() {
        Ok(report) => tracing::error!("the store of the removed folder is saved; see {report:?}"),
        Err(error) => tracing::error!("cannot save the store of the removed folder: {error}"),
    }
}

/// Copies the file byte by byte. Unlike copying rows, this works after a failed commit, and a damaged page does not
/// stop it.
fn copy(from: &File, to: &Path, volume: &Volume) -> io::Result<File> {
    let write = || {
        let (copy, length) =
            (files::private().read(true).create(true).truncate(true).open(to)?, from.metadata()?.len());
        // Bypass the reserve: the copy may not fit, and must not use the reserve up before it fails.
        let change = |change: Change<'_>| volume.activity().during(|| change.make(&copy));
        change(Change::Resize { length })?;
        let (mut piece, zeros) = (vec![0; PIECE_BYTES], vec![0; PIECE_BYTES]);
        for at in (0..length).step_by(PIECE_BYTES) {
            let bytes = &mut piece[..(length - at).min(PIECE_BYTES as u64) as usize];
            match volume.activity().during(|| layout::read_at(from, at, bytes)) {
                // An unreadable piece is left as zeros, which the store later detects as damage.
                Err(error) if error.kind() == ErrorKind::InvalidData => {}
                Err(error) => return Err(error),
                Ok(()) if *bytes == zeros[..bytes.len()] => {}
                Ok(()) => change(Change::Write { at, bytes })?,
            }
        }
        change(Change::SyncAll).map(|()| copy)
    };
    write().inspect_err(|_| drop(fs::remove_file(to)))
}
