//! Replacing a damaged store with one that holds what can be saved, and reporting what a store has lost.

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
use super::volume::Volume;
use super::witness::{Synced, Version};
use super::wreck::Wreck;
use super::{Reader, writer};
use crate::core::{self, Findings, StoreError, Trust};

/// The most lines of a list in a report.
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

/// Reports that the store, though sound, lacks commits that were confirmed. With `None`, no store was found.
pub(super) fn report_rollback(
    path: &Path,
    volume: &Volume,
    found: Option<Version>,
    confirmed: Version,
) -> io::Result<()> {
    let (summary, cause) = match found {
        None => ("was missing, so the site starts empty".into(), "store.redb was deleted or moved"),
        Some(found) if found.store != confirmed.store => (
            "is not the one that this site last used, and all that only that one held is lost".into(),
            "another file was put in the place of store.redb",
        ),
        Some(found) => (
            format!(
                "has lost {} of the commits that it had confirmed: what was accepted in them is lost, and what was \
                 consumed in them comes again",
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

/// Until it has succeeded the damaged store stays in place, so it may be cut short at any moment, and run again.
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
    // A site that runs is worth more than an old wreck.
    let stores = if volume.free() / 2 < super::volume::allocated(&old) { 1 } else { KEPT_STORES };
    let incident = Incident::next(path, files::DAMAGED, stores)?;

    let (wreck, confirmed) = (Wreck::open(old)?, Synced::read(path).map(|synced| synced.version));
    let is_latest = wreck.is_latest && !confirmed.is_some_and(|confirmed| wreck.is_behind(confirmed));
    let (rows, lost) = (wreck.rows, wreck.lost());
    let mut file = File::create(draft, volume)?;
    // This report covers the loss, so the next opening must not report it again.
    file.version = confirmed.unwrap_or(file.version);
    let snapshot = Rc::new(RefCell::new(file.snapshot()?));
    let new = Box::new(Reader(snapshot.clone()));
    let findings = core::salvage(Box::new(wreck), new, trust, u64::from_ne_bytes(random()), &mut |batch| {
        file.commit(batch.iter().map(|(key, value)| (&key[..], value.as_deref())))?;
        *snapshot.borrow_mut() = file.snapshot()?;
        Ok(())
    })?;
    drop((snapshot, file));

    let summary = match lost {
        None => "nothing could be read, so the site starts empty".into(),
        Some(0) if is_latest => format!("all {rows} rows were read, and nothing is lost"),
        Some(lost) if is_latest => format!("{rows} rows were read, and {lost} are lost"),
        Some(lost) => format!(
            "{rows} rows were read and {lost} are lost, of a state that may be earlier than the last: what was \
             accepted after it is lost too, and what was consumed after it comes again"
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
            let _ = lines.len().checked_sub(LISTED + 1).map(|more| writeln!(text, "  and {} more", more + 1));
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
    use crate::core::WriteBatch;
    use waypost_site::{Notary, Reach, Site};

    /// Leaves at `path` what a crash would, after a commit of one row that is all `b'x'`. Returns the file's bytes.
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

    fn spoil_last_commit(path: &Path, mut store: Vec<u8>) {
        let row = store.windows(100).position(|bytes| bytes == [b'x'; 100]).unwrap();
        store[row] = 0;
        fs::write(path, store).unwrap();
    }

    /// Opens the store. Returns whether it tells the core of a loss, and the first line of each report.
    fn outcome(path: &Path) -> (bool, Vec<String>) {
        let rows = Writer::open(path, &Arc::default()).unwrap().snapshot().unwrap();
        let report = |number| fs::read_to_string(path.with_extension(format!("damaged.{number}.txt"))).ok();
        let reports = (1..).map_while(report).map(|text| text.lines().next().unwrap().into()).collect();
        (rows.get(&core::restored_row()[0][..]).unwrap().is_some(), reports)
    }

    #[test]
    fn an_undone_commit_is_reported_only_if_it_had_been_synced() {
        for was_synced in [true, false] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join(files::STORE);
            spoil_last_commit(&path, crashed_store(&path));
            if !was_synced {
                files::remove_witness(dir.path());
            }
            for _opening in 0..2 {
                let (is_marked, reports) = outcome(&path);
                assert_eq!((is_marked, reports.len()), (was_synced, usize::from(was_synced)));
                assert!(reports.iter().all(|report| report.contains("has lost 1 of the commits")));
            }
        }
    }

    #[test]
    fn a_salvage_tells_the_core_and_its_report_is_the_only_one() {
        for loses_a_row in [true, false] {
            let dir = tempfile::tempdir().unwrap();
            let site = Site::init(dir.path(), "hq".parse().unwrap(), &Reach::default()).unwrap();
            let path = dir.path().join(files::STORE);
            let store = crashed_store(&path);
            if loses_a_row {
                spoil_last_commit(&path, store);
            }
            salvage(&path, &Arc::default(), Box::new(Notary::new(site.identity().clone())), "a test")
                .unwrap();
            let (is_marked, reports) = outcome(&path);
            assert_eq!((is_marked, reports.len()), (true, 1));
            assert_eq!(reports[0].contains("nothing is lost"), !loses_a_row, "{reports:?}");
        }
    }
}
