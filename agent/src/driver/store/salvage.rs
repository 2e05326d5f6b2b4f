//! Replaces a damaged store with a new one that holds the rows that can be saved, and writes the reports that tell the
//! operator what a store has lost.
//!
//! The supervisor calls [`salvage`]. The rows are read by [`RawReader`], and the core decides which of them to keep.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use waypost_mcl::trust::random;
use waypost_site::files;

use super::data_file::{DataFile, Extent};
use super::file::{File, Snapshot, draft};
use super::incident::{Incident, KEPT_STORES};
use super::overlay::Overlay;
use super::raw_reader::RawReader;
use super::recovery::Journalled;
use super::sync_marker::Version;
use super::volume::Volume;
use waypost_core::{Findings, StoreError, Tables, Trust};

/// The most lines in each list of a report.
const LISTED: usize = 1000;

const ADVICE: &str = "\
What follows from it
  Messages that were being carried for other sites, or were still on their way here, are sent again by their origins.
  Leases have lapsed, so their messages are delivered again.
  If any row is lost, or the state is an earlier one:
  - messages that were still on their way here may enter their queue a second time;
  - subscriptions, lists and pauses that were made by command may be missing;
  - a revoked key may be trusted until a neighbour has been met;
  - `waypost losses list` shows the messages that were lost, once the sites at their other ends have been met.

Check the disk: damage seldom comes once. Delete this report, and any store that is kept with it, when you are done.
";

/// Reports that the store is intact but lacks commits that were confirmed. `found` is `None` if the store is missing.
pub(super) fn report_rollback<'a>(
    path: &'a Path,
    volume: &Volume,
    found: Option<Version>,
    confirmed: Version,
) -> io::Result<Incident<'a>> {
    let (summary, cause) = match found {
        None => ("was missing, so the site starts empty".into(), "store.redb was deleted or moved"),
        Some(found) if found.store != confirmed.store => (
            "is not the one that this site last used, and whatever only the earlier store held is lost"
                .into(),
            "another file was put in the place of store.redb",
        ),
        Some(found) => (
            format!(
                "has lost {} of the commits that it had confirmed: what was accepted in them is lost, and what was \
                 consumed in them is delivered again",
                confirmed.commits - found.commits
            ),
            "the disk damaged or dropped its last writes, or store.redb or store.data was deleted or replaced by an \
             older copy",
        ),
    };
    let incident = Incident::next(path, files::DAMAGED, u64::MAX)?;
    let report =
        incident.report(volume, &format!("The store {summary}."), &format!("Cause: {cause}\n\n{ADVICE}"))?;
    tracing::error!("the store {summary}; see {report:?}");
    Ok(incident)
}

/// What can still be read of a damaged store.
struct Remains {
    checkpoint: RawReader,
    overlay: Overlay,
    data: DataFile,
    /// The keys of the large values that could not be read.
    unreadable: Rc<RefCell<BTreeSet<Bytes>>>,
}

impl Remains {
    /// Reads a row's value. If a large value is damaged, its pointer is returned, which fails the core's checksum.
    fn value(&self, key: &[u8], stored: Bytes) -> Bytes {
        let Some(extent) = Extent::of_row(key, &stored) else { return stored };
        self.data.read_value(extent).unwrap_or_else(|_| {
            self.unreadable.borrow_mut().insert(Bytes::copy_from_slice(key));
            stored
        })
    }
}

impl Tables for Remains {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        Ok(self.overlay.get(&self.checkpoint, key)?.map(|stored| self.value(key, stored)))
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        let rows = self.overlay.scan(&self.checkpoint, (from, to), limit)?.into_iter();
        Ok(rows.map(|(key, stored)| (key.clone(), self.value(&key, stored))).collect())
    }
}

/// The rows that the salvage has written so far.
struct Written(Rc<RefCell<Snapshot>>);

impl Tables for Written {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.0.borrow().get(key)
    }

    fn scan(&self, from: &[u8], to: &[u8], limit: usize) -> Result<Vec<(Bytes, Bytes)>, StoreError> {
        self.0.borrow().scan(from, to, limit)
    }
}

/// Salvages the store at `path`. The damaged file stays in place until the new one is complete, so this is safe to
/// interrupt and to run again.
pub(in crate::driver) fn salvage(
    path: &Path,
    volume: &Arc<Volume>,
    trust: Box<dyn Trust>,
    cause: &str,
) -> Result<(), StoreError> {
    let draft = draft(path);
    replace(path, &draft, volume, trust, cause).inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn replace(
    path: &Path,
    draft: &Path,
    volume: &Arc<Volume>,
    trust: Box<dyn Trust>,
    cause: &str,
) -> Result<(), StoreError> {
    let old = fs::File::open(path)?;
    // A backup that was under way may still be closing the file.
    old.lock()?;
    // When space is short, keep fewer old damaged stores: a running site matters more.
    let stores = if volume.free() / 2 < files::store_size(path) { 1 } else { KEPT_STORES };
    let incident = Incident::next(path, files::DAMAGED, stores)?;

    let (checkpoint, data) = (RawReader::open(old)?, DataFile::open_to_read(path, volume)?);
    let (overlay, confirmed, has_every_commit) = match checkpoint.version() {
        Some(version) => {
            let journalled = Journalled::read(path, &data, version)?;
            let has_every_commit = journalled.lost().is_none();
            (Overlay::of(journalled.commits), journalled.confirmed, has_every_commit)
        }
        // Without the checkpoint's salt, no record can be shown to follow it.
        None => (Overlay::default(), Version::read_marker(path), false),
    };
    let (rows, lost, is_latest) =
        (checkpoint.rows, checkpoint.lost(), checkpoint.is_latest && has_every_commit);
    let mut file = File::create(draft, volume)?;
    // This salvage reports the loss, so take the confirmed version to stop the next open from reporting it again.
    file.version = confirmed.unwrap_or(file.version).with_new_salt();
    let (written, unreadable) = (Rc::new(RefCell::new(file.snapshot()?)), Rc::default());
    let old = Box::new(Remains { checkpoint, overlay, data, unreadable: Rc::clone(&unreadable) });
    let new = Box::new(Written(written.clone()));
    let findings = waypost_core::salvage(old, new, trust, u64::from_ne_bytes(random()), &mut |batch| {
        file.commit(batch.iter().map(|(key, value)| (&key[..], value.as_deref())))?;
        *written.borrow_mut() = file.snapshot()?;
        Ok(())
    })?;
    drop((written, file));

    let unreadable = unreadable.borrow().len() as u64;
    let (rows, lost) = (rows.saturating_sub(unreadable), lost.map(|lost| lost + unreadable));
    let summary = match lost {
        None => "nothing could be read, so the site starts empty".into(),
        Some(0) if is_latest => format!("all {rows} rows were read, and nothing is lost"),
        Some(lost) if is_latest => format!("{rows} rows were read, and {lost} are lost"),
        Some(lost) => format!(
            "{rows} rows were read and {lost} are lost, of a state that may be earlier than the last: what was \
             accepted after it is lost too, and what was consumed after it is delivered again"
        ),
    };
    let details = describe(cause, &incident.kept(path), &findings);
    let report = incident.report(volume, &format!("The store was damaged: {summary}."), &details)?;
    incident.replace_store(volume, draft)?;
    tracing::error!("the damaged store is set aside: {summary}; see {report:?}");
    Ok(())
}

fn describe(cause: &str, kept: &Path, Findings { counts, doubtful }: &Findings) -> String {
    let kept = kept.file_name().unwrap_or_default().display();
    let mut text = format!("Cause: {cause}\nKept as: {kept}, with its data file\n\n");
    let mut list = |title: &str, lines: Vec<String>| {
        if !lines.is_empty() {
            let _ = writeln!(text, "{title}\n  {}", lines[..lines.len().min(LISTED)].join("\n  "));
            if lines.len() > LISTED {
                let _ = writeln!(text, "  and {} more", lines.len() - LISTED);
            }
            text.push('\n');
        }
    };
    let mut counts =
        Vec::from_iter(counts.iter().filter(|(_, count)| count.saved > 0 || count.lost != Some(0)));
    counts.sort_by_key(|(_, count)| count.lost == Some(0));
    let counts = counts.into_iter().map(|(what, count)| match count.lost {
        Some(lost) => format!("{what}: {} saved, {lost} lost", count.saved),
        None => format!("{what}: {} saved, and how many there were is not known", count.saved),
    });
    list("Messages", counts.collect());
    let doubtful = doubtful.iter().map(|(first, count, to)| match count {
        1 => format!("{first}, for {to}"),
        _ => format!("{first} to {} ({count} messages), for {to}", first.later(count - 1)),
    });
    list("Sent from here, no longer held, and not known to have arrived", doubtful.collect());
    text + ADVICE
}
