//! Lists the files in a watched folder, for [`send`](super::send). Hidden and temporary files are ignored.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::DEPTH;

/// The most files that one scan returns. The others are newer, and a later scan finds them.
const MAX_FILES: usize = 200_000;

/// The suffixes that programs give to a file's name while they are still writing it.
const TEMPORARY_ENDS: [&str; 10] =
    ["~", ".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".download", ".swp", ".!sync"];

/// Identifies one version of a file. Writing to the file, or moving it, changes its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    /// The file's ctime, in seconds and nanoseconds. Unlike `modified`, no program can set it back.
    pub(super) changed: (i64, i64),
    pub(super) modified: (i64, i64),
    pub(super) size: u64,
    pub(super) inode: u64,
}

impl Version {
    pub(super) fn of(file: &Metadata) -> Self {
        let (changed, modified) = ((file.ctime(), file.ctime_nsec()), (file.mtime(), file.mtime_nsec()));
        Self { changed, modified, size: file.len(), inode: file.ino() }
    }
}

/// A file that a scan has found. Sorting puts these in order of arrival.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Found {
    pub(super) version: Version,
    pub(super) path: PathBuf,
}

impl Found {
    /// Opens the file. Returns `None` if it has changed or been replaced since the scan.
    pub(super) fn open(&self) -> io::Result<Option<File>> {
        // `NONBLOCK` keeps the open from hanging if a named pipe has replaced the file.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match rustix::fs::open(&self.path, flags, Mode::empty()).map(File::from) {
            Ok(file) => Ok((Version::of(&file.metadata()?) == self.version).then_some(file)),
            Err(_) if !self.is_unchanged() => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn is_unchanged(&self) -> bool {
        self.path.symlink_metadata().is_ok_and(|now| Version::of(&now) == self.version)
    }
}

#[derive(Default)]
pub(super) struct Scan {
    pub(super) files: Vec<Found>,
    /// The first subfolder that could not be read, and why.
    pub(super) problem: Option<String>,
}

/// Lists the regular files under `root`, the oldest first. No link is followed, and `site` is never entered.
pub(super) fn scan(root: &Path, site: &Path) -> io::Result<Scan> {
    let mut scan = Scan::default();
    if site.starts_with(root) {
        return Err(io::Error::other("it contains the site's own folder"));
    }
    scan.add(root, 0)?;
    scan.keep_oldest();
    Ok(scan)
}

impl Scan {
    fn add(&mut self, folder: &Path, depth: usize) -> io::Result<()> {
        if depth > DEPTH {
            return Err(io::Error::other(format!("it is more than {DEPTH} folders deep")));
        }
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if is_ignored(&entry.file_name()) {
                continue;
            }
            let path = entry.path();
            let added = entry.metadata().and_then(|file| {
                if file.is_file() {
                    self.files.push(Found { version: Version::of(&file), path: path.clone() });
                }
                if file.is_dir() { self.add(&path, depth + 1) } else { Ok(()) }
            });
            // Any file or folder may be removed during the scan, which is not an error.
            if let Some(error) = added.err().filter(|error| error.kind() != io::ErrorKind::NotFound) {
                self.problem.get_or_insert(format!("{path:?} cannot be read: {error}"));
            }
            if self.files.len() >= 2 * MAX_FILES {
                self.keep_oldest();
            }
        }
        Ok(())
    }

    fn keep_oldest(&mut self) {
        self.files.sort_unstable();
        self.files.truncate(MAX_FILES);
    }
}

/// Whether a file or folder is hidden or temporary, by its name.
fn is_ignored(name: &OsStr) -> bool {
    let name = name.as_encoded_bytes().to_ascii_lowercase();
    name.starts_with(b".")
        || name.starts_with(b"~$")
        || name == b"lost+found"
        || TEMPORARY_ENDS.iter().any(|end| name.ends_with(end.as_bytes()))
}
