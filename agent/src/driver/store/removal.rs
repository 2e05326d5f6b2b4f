//! Saving a store that has been deleted, renamed or replaced while the agent has it open.
//!
//! The open file still takes commits, but a restart would not find them. So the [`Writer`](super::Writer) looks whether
//! the file has its name before any commit is confirmed, and each second besides.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use waypost_site::files;

use super::change::Change;
use super::incident::{Incident, KEPT_STORES};
use super::layout;
use super::volume::Volume;
use super::writer::draft;

/// The bytes that are copied at a time. A piece that is all zeros stays a hole.
const PIECE_BYTES: usize = 64 << 10;

const PUT_BACK: &str = "\
Nothing is lost. The agent wrote the store anew from the file that it had open.
Find out what removed it. To replace a store on purpose, stop the agent first. Delete this report when you are done.
";

const RESCUED: &str = "\
The agent saved the store that it had open, and stopped. The site's keys and config are not saved.
To carry on, make the site again in this folder with `waypost restore`, and before you start the agent, move the saved
store to store.redb. If the site is meant to be gone, delete this folder again.
";

/// Whether opening `path` would give `file`.
pub(super) fn has_name(file: &File, path: &Path, volume: &Volume) -> io::Result<bool> {
    match volume.activity().during(|| path.metadata()) {
        Ok(named) => Ok(files::is_same(file, &named)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Gives the name `path` to a durable copy of `file`, and leaves a report.
pub(super) fn put_back(file: &File, path: &Path, volume: &Volume) -> io::Result<()> {
    let incident = Incident::next(path, files::REMOVED, KEPT_STORES)?;
    copy(file, &draft(path), volume)?;
    incident.replace_store(volume, &draft(path)).inspect_err(|_| incident.withdraw())?;
    let (what, details) = match incident.kept() {
        kept if kept.exists() => {
            ("replaced", format!("The file in its place is kept as: {}\n", kept.display()))
        }
        _ => ("deleted or renamed", String::new()),
    };
    let summary = format!("The store was {what} while the agent ran, and has been put back.");
    tracing::error!("the store was {what} while the agent ran; it has been put back, and nothing is lost");
    if let Err(error) = incident.report(volume, &summary, &format!("{details}\n{PUT_BACK}")) {
        tracing::warn!("cannot write the report of that: {error}");
    }
    Ok(())
}

/// Saves `file` when the site's whole folder has gone, unless it has moved with the folder.
///
/// The copy does not take the store's name, which would keep a new or restored site out of the folder.
pub(super) fn rescue(file: &File, path: &Path, volume: &Volume) {
    if file.metadata().is_ok_and(|open| open.nlink() > 0) {
        return;
    }
    let save = || {
        // If the folder above has gone too, more than a site has been removed, and nothing is made anew.
        let _ = fs::DirBuilder::new().mode(0o700).create(files::parent(path));
        let incident = Incident::next(path, files::REMOVED, KEPT_STORES)?;
        copy(file, &incident.kept(), volume)?;
        let details = format!("Saved as: {}\n\n{RESCUED}", incident.kept().display());
        let report =
            incident.report(volume, "The site's folder was removed while the agent ran.", &details)?;
        files::sync_name(files::parent(path)).map(|()| report)
    };
    match save() {
        Ok(report) => tracing::error!("the store of the removed folder is saved; see {report:?}"),
        Err(error) => tracing::error!("cannot save the store of the removed folder: {error}"),
    }
}

/// Copies bytes and not rows, so that it works after a failed commit too, and a damaged page costs no more than before.
fn copy(from: &File, to: &Path, volume: &Volume) -> io::Result<()> {
    let write = || {
        let (copy, length) = (files::private().create(true).truncate(true).open(to)?, from.metadata()?.len());
        // The copy may not fit, and must not use up the reserve in finding that out.
        let change = |change: Change<'_>| volume.activity().during(|| change.make(&copy));
        change(Change::Resize { length })?;
        let (mut piece, zeros) = (vec![0; PIECE_BYTES], vec![0; PIECE_BYTES]);
        for at in (0..length).step_by(PIECE_BYTES) {
            let bytes = &mut piece[..(length - at).min(PIECE_BYTES as u64) as usize];
            match volume.activity().during(|| layout::read_at(from, at, bytes)) {
                // What the disk cannot read is left as zeros, which the store finds as damage.
                Err(error) if error.kind() == ErrorKind::InvalidData => {}
                Err(error) => return Err(error),
                Ok(()) if *bytes == zeros[..bytes.len()] => {}
                Ok(()) => change(Change::Write { at, bytes })?,
            }
        }
        change(Change::SyncAll)
    };
    write().inspect_err(|_| drop(fs::remove_file(to)))
}
