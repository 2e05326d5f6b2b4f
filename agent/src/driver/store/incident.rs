//! The files that tell an operator what has happened to a store: a report, and the store that was set aside.
//!
//! Setting a store aside for another takes two renamings, and a crash between them must not leave what looks like a
//! new site. So the successor first takes a name that says that it is whole, and whoever opens the store next finishes
//! the exchange. That needs no hard links, which FAT lacks.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use waypost_site::files;

use super::volume::Volume;
use crate::driver::clock::date;

/// The most stores of each kind of incident that are kept, and the most reports. The latest stay.
pub(super) const KEPT_STORES: u64 = 2;
const KEPT_REPORTS: u64 = 20;

const REPORT: &str = "txt";
const SET_ASIDE: &str = "redb";
const SUCCESSOR: &str = "ready";

/// One thing that has happened to a store. Its files are named by its kind and its number.
pub(super) struct Incident<'a> {
    store: &'a Path,
    kind: &'static str,
    number: u64,
}

impl<'a> Incident<'a> {
    /// Starts the next incident of a kind, and deletes old ones until `stores` would be left with its own.
    pub(super) fn next(store: &'a Path, kind: &'static str, stores: u64) -> io::Result<Self> {
        let earlier = Self::all(store, kind)?;
        let number = earlier.iter().map(|(incident, _)| incident.number.saturating_add(1)).max().unwrap_or(1);
        for (incident, ending) in earlier {
            let age = number - incident.number;
            if (ending == SET_ASIDE && age >= stores) || (ending == REPORT && age >= KEPT_REPORTS) {
                let _ = fs::remove_file(incident.file(&ending));
            }
        }
        Ok(Self { store, kind, number })
    }

    /// The incident and the ending of each file of a kind.
    fn all(store: &'a Path, kind: &'static str) -> io::Result<Vec<(Self, String)>> {
        let parse = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (number, ending) = name.strip_prefix(kind)?.split_once('.')?;
            Some((Self { store, kind, number: number.parse().ok()? }, ending.into()))
        };
        Ok(fs::read_dir(files::parent(store))?.flatten().filter_map(parse).collect())
    }

    fn file(&self, ending: &str) -> PathBuf {
        self.store.with_file_name(format!("{}{}.{ending}", self.kind, self.number))
    }

    /// Where a store is set aside.
    pub(super) fn kept(&self) -> PathBuf {
        self.file(SET_ASIDE)
    }

    /// Writes the report, which opens with `summary` and the date. Returns its path.
    pub(super) fn report(&self, volume: &Volume, summary: &str, details: &str) -> io::Result<PathBuf> {
        let time = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + date());
        let text = format!("{summary}\n\nFound: {time}, by this machine's clock\n{details}");
        let path = self.file(REPORT);
        volume.drawing(text.len(), || files::replace(&path, text.as_bytes())).map(|()| path)
    }

    /// Makes `draft`, which is whole and synced, the store. Any file that has the store's name is set aside.
    pub(super) fn replace_store(&self, volume: &Volume, draft: &Path) -> io::Result<()> {
        volume.drawing(0, || fs::rename(draft, self.file(SUCCESSOR)))?;
        volume.sync_name(self.store)?;
        self.exchange(volume)
    }

    /// Withdraws the successor after [`replace_store`](Self::replace_store) has failed.
    pub(super) fn withdraw(&self) {
        let _ = fs::remove_file(self.file(SUCCESSOR));
    }

    fn exchange(&self, volume: &Volume) -> io::Result<()> {
        match volume.drawing(0, || fs::rename(self.store, self.kept())) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        volume.drawing(0, || fs::rename(self.file(SUCCESSOR), self.store))?;
        volume.sync_name(self.store)
    }
}

/// Finishes a replacement of the store that a crash has cut short.
pub(super) fn finish_replacing(store: &Path, volume: &Volume) -> io::Result<()> {
    for kind in [files::DAMAGED, files::REMOVED] {
        for (incident, ending) in Incident::all(store, kind)? {
            if ending == SUCCESSOR {
                incident.exchange(volume)?;
            }
        }
    }
    Ok(())
}
