//! The files that a damaged or removed store leaves for the operator: a report, and the old store, set aside.
//!
//! Replacing a store takes several renames, and a crash between them must not leave a folder that looks like a new site's.
//! So the replacement is first renamed to end in `.ready`, which marks it as complete, and whoever opens the store next
//! finishes the swap. This needs no hard links, which FAT lacks.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use waypost_site::files;

use super::volume::Volume;
use crate::driver::clock::date;

/// How many old stores are kept for each kind of incident. The oldest are deleted first.
pub(super) const KEPT_STORES: u64 = 2;
/// How many reports are kept for each kind of incident.
const KEPT_REPORTS: u64 = 20;

const REPORT: &str = "txt";
/// The extensions of the store's two files, which they keep when they are set aside.
const SET_ASIDE: [&str; 2] = ["redb", "data"];
const REPLACEMENT: &str = "ready";

/// One case of damage to a store, or of its removal. The incident's files are named after its kind and number.
pub(super) struct Incident<'a> {
    store: &'a Path,
    kind: &'static str,
    number: u64,
}

impl<'a> Incident<'a> {
    /// Starts the next incident of a kind, and deletes old files so that at most `stores` stores remain, counting this
    /// incident's.
    pub(super) fn next(store: &'a Path, kind: &'static str, stores: u64) -> io::Result<Self> {
        let earlier = Self::all(store, kind)?;
        let number = earlier.iter().map(|(incident, _)| incident.number.saturating_add(1)).max().unwrap_or(1);
        for (incident, extension) in earlier {
            let age = number - incident.number;
            if (SET_ASIDE.contains(&&*extension) && age >= stores)
                || (extension == REPORT && age >= KEPT_REPORTS)
            {
                let _ = fs::remove_file(incident.file(&extension));
            }
        }
        Ok(Self { store, kind, number })
    }

    /// Lists the files of a kind of incident, each as its incident and its extension.
    fn all(store: &'a Path, kind: &'static str) -> io::Result<Vec<(Self, String)>> {
        let parse = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (number, extension) = name.strip_prefix(kind)?.split_once('.')?;
            Some((Self { store, kind, number: number.parse().ok()? }, extension.into()))
        };
        Ok(fs::read_dir(files::parent(store))?.flatten().filter_map(parse).collect())
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.store.with_file_name(format!("{}{}.{extension}", self.kind, self.number))
    }

    /// The path at which one of the store's files is kept when it is set aside.
    pub(super) fn kept(&self, file: &Path) -> PathBuf {
        self.file(&file.extension().unwrap_or_default().to_string_lossy())
    }

    /// Sets aside whatever is at the path of one of the store's files.
    pub(super) fn set_aside(&self, volume: &Volume, file: &Path) -> io::Result<()> {
        match volume.with_reserve(0, || fs::rename(file, self.kept(file))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }

    /// Writes the report, which opens with `summary` and the date. Returns its path.
    pub(super) fn report(&self, volume: &Volume, summary: &str, details: &str) -> io::Result<PathBuf> {
        let time = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + date());
        let text = format!("{summary}\n\nFound: {time}, by this machine's clock\n{details}");
        let path = self.file(REPORT);
        volume.with_reserve(text.len(), || files::replace(&path, text.as_bytes())).map(|()| path)
    }

    /// Makes `draft`, which must be synced and hold all the rows, the store. Both files of the old one are set aside.
    pub(super) fn replace_store(&self, volume: &Volume, draft: &Path) -> io::Result<()> {
        volume.with_reserve(0, || fs::rename(draft, self.file(REPLACEMENT)))?;
        volume.sync_name(self.store)?;
        self.exchange(volume)
    }

    fn exchange(&self, volume: &Volume) -> io::Result<()> {
        self.set_aside(volume, &files::data_file(self.store))?;
        self.set_aside(volume, self.store)?;
        volume.with_reserve(0, || fs::rename(self.file(REPLACEMENT), self.store))?;
        volume.sync_name(self.store)
    }
}

/// Finishes any replacement of the store that a crash interrupted.
pub(super) fn finish_replacing(store: &Path, volume: &Volume) -> io::Result<()> {
    for (incident, extension) in Incident::all(store, files::DAMAGED)? {
        if extension == REPLACEMENT {
            incident.exchange(volume)?;
        }
    }
    Ok(())
}
