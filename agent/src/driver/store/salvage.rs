//! Replaces a damaged store with a new one that holds the rows that can be saved, and writes the reports that tell the
//! operator what a store has lost.
//!
//! The supervisor calls [`salvage`]. The rows are read by [`RawReader`], and the core decides which of them to keep.

use std::cell::RefCell;
use std::fmt::Write;
use std::fs;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use waypost_mcl::trust::random;
use waypost_site::files;

use super::file::File;
use super::incident::{Incident, KEPT_STORES};
use super::raw_reader::RawReader;
use super::store_error;
use super::sync_marker::{Synced, Version};
use super::volume::Volume;
use super::{Reader, writer};
use waypost_core::{Findings, StoreError, Trust};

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
pub(super) fn report_rollback(
    path: &Path,
    volume: &Volume,
    found: Option<Version>,
    confirmed: Version,
) -> io::Result<()> {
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
            "the disk damaged or dropped its last writes, or an older copy was put in the place of store.redb",
        ),
    };
    let incident = Incident::next(path, files::DAMAGED, u64::MAX)?;
    let report =
        incident.report(volume, &format!("The store {summary}."), &format!("Cause: {cause}\n\n{ADVICE}"))?;
    tracing::error!("the store {summary}; see {report:?}");
    Ok(())
}

/// Salvages the store at `path`. The damaged file stays in place until the new one is complete, so this is safe to
/// interrupt and to run again.
pub(in crate::driver) fn salvage(
    path: &Path,
    volume: &Arc<Volume>,
    trust: Box<dyn Trust>,
    cause: &str,
) -> Result<(), StoreError> {
    let draft = writer::draft(path);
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
    let stores = if volume.free() / 2 < super::volume::allocated(&old) { 1 } else { KEPT_STORES };
    let incident = Incident::next(path, files::DAMAGED, stores)?;

    let (reader, confirmed) = (RawReader::open(old)?, Synced::read(path).map(|synced| synced.version));
    let is_latest = reader.is_latest && !confirmed.is_some_and(|confirmed| reader.is_behind(confirmed));
    let (rows, lost) = (reader.rows, reader.lost());
    let mut file = File::create(draft, volume).map_err(store_error)?;
    // This salvage reports the loss, so take the confirmed version to stop the next open from reporting it again.
    file.version = confirmed.unwrap_or(file.version);
    let snapshot = Rc::new(RefCell::new(file.snapshot().map_err(store_error)?));
    let new = Box::new(Reader(snapshot.clone()));
    let findings =
        waypost_core::salvage(Box::new(reader), new, trust, u64::from_ne_bytes(random()), &mut |batch| {
            file.commit(batch.iter().map(|(key, value)| (&key[..], value.as_deref())))
                .map_err(store_error)?;
            *snapshot.borrow_mut() = file.snapshot().map_err(store_error)?;
            Ok(())
        })?;
    drop((snapshot, file));

    let summary = match lost {
        None => "nothing could be read, so the site starts empty".into(),
        Some(0) if is_latest => format!("all {rows} rows were read, and nothing is lost"),
        Some(lost) if is_latest => format!("{rows} rows were read, and {lost} are lost"),
        Some(lost) => format!(
            "{rows} rows were read and {lost} are lost, of a state that may be earlier than the last: what was \
             accepted after it is lost too, and what was consumed after it is delivered again"
        ),
    };
    let details = describe(cause, &incident.kept(), &findings);
    let report = incident.report(volume, &format!("The store was damaged: {summary}."), &details)?;
    incident.replace_store(volume, draft)?;
    tracing::error!("the damaged store is set aside: {summary}; see {report:?}");
    Ok(())
}

fn describe(cause: &str, kept: &Path, Findings { counts, doubtful }: &Findings) -> String {
    let kept = kept.file_name().unwrap_or_default().display();
    let mut text = format!("Cause: {cause}\nKept as: {kept}\n\n");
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

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use redb::ReadableTable;

    use super::super::Writer;
    use super::*;
    use waypost_core::WriteBatch;
    use waypost_site::{Signer, Site, SiteAddresses};

    /// Commits one row whose value is all `b'x'`, and leaves the file at `path` as a crash would. Returns the file's
    /// bytes.
    fn crashed_store(path: &Path) -> Vec<u8> {
        let mut writer = Writer::open(path, &Arc::default()).unwrap();
        let row = (Bytes::from_static(&[200]), Some(vec![b'x'; 20_000].into()));
        [WriteBatch::default(), WriteBatch::new([row].into())]
            .iter()
            .for_each(|it| writer.commit(it).unwrap());
        let crashed = fs::read(path).unwrap();
        drop(writer);
        fs::write(path, &crashed).unwrap();
        crashed
    }

    fn corrupt_last_commit(path: &Path, mut store: Vec<u8>) {
        let row = store.windows(100).position(|bytes| bytes == [b'x'; 100]).unwrap();
        store[row] = 0;
        fs::write(path, store).unwrap();
    }

    /// Opens the store. Returns whether it has the row that tells the core of a loss, and the first line of each
    /// report.
    fn outcome(path: &Path) -> (bool, Vec<String>) {
        let rows = Writer::open(path, &Arc::default()).unwrap().snapshot().unwrap();
        let report = |number| fs::read_to_string(path.with_extension(format!("damaged.{number}.txt"))).ok();
        let reports = (1..).map_while(report).map(|text| text.lines().next().unwrap().into()).collect();
        (rows.get(&waypost_core::restored_row()[0][..]).unwrap().is_some(), reports)
    }

    #[test]
    fn an_undone_commit_is_reported_only_if_it_had_been_synced() {
        for was_synced in [true, false] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join(files::STORE);
            corrupt_last_commit(&path, crashed_store(&path));
            if !was_synced {
                files::remove_sync_marker(dir.path());
            }
            for _opening in 0..2 {
                let (is_marked, reports) = outcome(&path);
                assert_eq!((is_marked, reports.len()), (was_synced, usize::from(was_synced)));
                assert!(reports.iter().all(|report| report.contains("has lost 1 of the commits")));
            }
        }
    }

    #[test]
    fn salvage_marks_the_loss_for_the_core_and_writes_one_report() {
        for loses_a_row in [true, false] {
            let dir = tempfile::tempdir().unwrap();
            let site = Site::init(dir.path(), "hq".parse().unwrap(), &SiteAddresses::default()).unwrap();
            let path = dir.path().join(files::STORE);
            let store = crashed_store(&path);
            if loses_a_row {
                corrupt_last_commit(&path, store);
            }
            salvage(&path, &Arc::default(), Box::new(Signer::new(site.identity().clone())), "a test")
                .unwrap();
            let (is_marked, reports) = outcome(&path);
            assert_eq!((is_marked, reports.len()), (true, 1));
            assert_eq!(reports[0].contains("nothing is lost"), !loses_a_row, "{reports:?}");
        }
    }
}
