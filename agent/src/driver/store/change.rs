//! The operations by which a store changes its file.
//!
//! They go through [`Volume::change`](super::Volume::change), so that the power loss tests can record them and work out
//! what a power cut might undo.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

#[derive(Clone, Copy, Debug)]
pub(super) enum Change<'a> {
    Write {
        at: u64,
        bytes: &'a [u8],
    },
    Resize {
        length: u64,
    },
    /// Punches a hole: returns these bytes to the file system. They then read as zeros.
    Punch {
        at: u64,
        length: u64,
    },
    /// Makes the earlier changes durable.
    Sync,
    /// Makes the earlier changes durable, along with all of the file's metadata.
    SyncAll,
}

impl Change<'_> {
    pub(super) fn make(self, file: &File) -> io::Result<()> {
        match self {
            Self::Write { at, bytes } => file.write_all_at(bytes, at),
            Self::Resize { length } => file.set_len(length),
            Self::Punch { at, length } => punch(file, at, length),
            Self::Sync => file.sync_data(),
            Self::SyncAll => file.sync_all(),
        }
    }
}

#[cfg(target_os = "linux")]
fn punch(file: &File, at: u64, length: u64) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};
    Ok(fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, at, length)?)
}

#[cfg(not(target_os = "linux"))]
fn punch(_: &File, _: u64, _: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
