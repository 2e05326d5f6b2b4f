//! Asks the system which file a path names and how long a file is, without asking for the file's times.
//!
//! The store asks these questions at every commit. Once a program has read a file's times, Linux must give the next write
//! a new one, and recording that makes a small sync a quarter slower.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::Path;

/// The length of a file, whose position must not matter.
pub(super) fn length(mut file: &File) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
}

/// Whether opening `path` would give the same file as `file`.
#[cfg(target_os = "linux")]
pub(super) fn is_named(file: &File, path: &Path) -> io::Result<bool> {
    use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};

    let identity = |found: Statx| (found.stx_dev_major, found.stx_dev_minor, found.stx_ino);
    let named = statx(CWD, path, AtFlags::empty(), StatxFlags::INO)?;
    Ok(identity(named) == identity(statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::INO)?))
}

/// Whether opening `path` would give the same file as `file`.
#[cfg(not(target_os = "linux"))]
pub(super) fn is_named(file: &File, path: &Path) -> io::Result<bool> {
    Ok(waypost_site::files::is_same(file, &path.metadata()?))
}
