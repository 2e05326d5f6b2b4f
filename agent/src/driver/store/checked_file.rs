//! The storage backend between redb and its file.
//!
//! redb trusts what it reads, so this backend checks each page against a checksum first. It also lets a write use the
//! reserve when the disk is full, and detects when another program has overwritten the file.

use std::fs;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use rangemap::RangeSet;
use redb::{BackendError, StorageBackend};

use super::change::Change;
use super::identity;
use super::layout::{self, BLOCK, HEADER_BYTES, Header, Page, Widths};
use super::volume::Volume;

/// The expected checksum of one block, in 30 bits, with two bits for its kind. Zero means that none is known. These
/// values take a thousandth of the file's length in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct BlockCheck(u32);

impl BlockCheck {
    /// The checksum of a block whose contents have been read or written since the file was opened.
    fn of_block(block: &[u8]) -> Self {
        Self(crc32fast::hash(block) << 2 | 1)
    }

    /// The checksum of a whole leaf page, taken from its parent. It is stored for the leaf's first block.
    fn of_leaf(checksum: u128) -> Self {
        Self((checksum as u32) << 2 | 2)
    }

    fn is_of_block(self) -> bool {
        self.0 & 1 != 0
    }

    fn is_of_leaf(self) -> bool {
        self.0 & 2 != 0
    }
}

/// The header and length that the file should have, given this process's writes.
#[derive(Debug)]
struct FileState {
    header: [u8; HEADER_BYTES],
    length: u64,
    /// Set once another program has written to the file. Any further write from here would damage what it wrote.
    is_overwritten: bool,
}

impl FileState {
    fn of(file: &fs::File) -> io::Result<Self> {
        let mut file_state = Self { header: [0; _], length: identity::length(file)?, is_overwritten: false };
        if file_state.length >= HEADER_BYTES as u64 {
            layout::read_at(file, 0, &mut file_state.header)?;
        }
        Ok(file_state)
    }
}

#[derive(Clone, Debug)]
pub(super) struct CheckedFile {
    pub(super) file: Arc<fs::File>,
    pub(super) volume: Arc<Volume>,
    /// The expected checksums, by block number. The header has none. Nor do the pages that redb reads during a repair,
    /// which it checks itself.
    checks: Arc<Mutex<Vec<BlockCheck>>>,
    /// The byte ranges written since the last sync. redb may follow a commit with a non-durable one of its own, whose
    /// pages cannot be reached from any root in the file but must not be trimmed.
    unsynced: Arc<Mutex<RangeSet<u64>>>,
    file_state: Arc<Mutex<FileState>>,
}

fn block_at(at: u64) -> usize {
    (at / BLOCK as u64) as usize
}

impl CheckedFile {
    /// Locks the file, and so fails if another process has it open as a store.
    pub(super) fn new(file: fs::File, volume: Arc<Volume>) -> io::Result<Self> {
        file.try_lock()?;
        let file_state = Arc::new(Mutex::new(FileState::of(&file)?));
        Ok(Self {
            file: Arc::new(file),
            volume,
            checks: Arc::default(),
            unsynced: Arc::default(),
            file_state,
        })
    }

    fn file_state(&self) -> MutexGuard<'_, FileState> {
        self.file_state.lock().expect("nothing panics while it holds this lock")
    }

    /// The header as it was read when the file was opened, or last written.
    pub(super) fn header(&self) -> io::Result<Header> {
        Header::parse(&self.file_state().header)
    }

    /// Fails if the file has been truncated or its header has changed, as after a `cp` onto it. Call this only between
    /// commits.
    pub(super) fn check_not_overwritten(&self) -> io::Result<()> {
        let found = self.volume.activity().during(|| FileState::of(&self.file))?;
        let mut written = self.file_state();
        written.is_overwritten |= found.header != written.header || found.length < written.length;
        drop(written);
        self.check_writable()
    }

    fn check_writable(&self) -> io::Result<()> {
        if self.file_state().is_overwritten {
            return Err(io::Error::other("another program has overwritten the store's file"));
        }
        Ok(())
    }

    /// Loads the expected checksum of every page of the last commit.
    pub(super) fn load_checksums(&self) -> io::Result<()> {
        layout::walk(&self.file, &mut |pointer, page| match page {
            Some(page) => self.expect_page(pointer.at, page),
            None => self.expect_blocks(pointer.at, &[BlockCheck::of_leaf(pointer.checksum)]),
        })
    }

    /// Locks the set of unsynced ranges. No write can begin while the lock is held.
    pub(super) fn unsynced(&self) -> MutexGuard<'_, RangeSet<u64>> {
        self.unsynced.lock().expect("nothing panics while it holds this lock")
    }

    pub(super) fn change(&self, change: Change<'_>) -> io::Result<()> {
        self.check_writable()?;
        self.volume.change(&self.file, change)?;
        match change {
            Change::Write { at: 0, bytes } => {
                self.file_state().header = *bytes.first_chunk().expect("redb writes its header whole");
            }
            Change::Resize { length } => self.file_state().length = length,
            _ => {}
        }
        Ok(())
    }

    fn checks(&self) -> MutexGuard<'_, Vec<BlockCheck>> {
        self.checks.lock().expect("nothing panics while it holds this lock")
    }

    fn expect_page(&self, at: u64, page: &[u8]) {
        self.expect_blocks(at, &Vec::from_iter(page.chunks_exact(BLOCK).map(BlockCheck::of_block)));
    }

    fn expect_blocks(&self, at: u64, new: &[BlockCheck]) {
        let (mut checks, blocks) = (self.checks(), block_at(at)..block_at(at) + new.len());
        if checks.len() < blocks.end {
            checks.resize(blocks.end, BlockCheck::default());
        }
        checks[blocks].copy_from_slice(new);
    }

    fn check(&self, at: u64, page: &[u8]) -> io::Result<()> {
        let checks =
            Vec::from_iter(self.checks().iter().copied().skip(block_at(at)).take(page.len() / BLOCK));
        let is_intact = match checks.first() {
            Some(&expected) if expected.is_of_leaf() => {
                Page { bytes: page, widths: Widths::default() }.checksum().map(BlockCheck::of_leaf)
                    == Some(expected)
            }
            _ => (checks.into_iter().zip(page.chunks(BLOCK)))
                .all(|(expected, block)| !expected.is_of_block() || expected == BlockCheck::of_block(block)),
        };
        if is_intact { Ok(()) } else { Err(layout::bad_page(at)) }
    }
}

impl StorageBackend for CheckedFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, at: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let read = self.volume.activity().during(|| layout::read_at(&self.file, at, out));
        let read = read.and_then(|()| self.check(at, out));
        Ok(read.inspect_err(|error| self.volume.note(error))?)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.checks().truncate(block_at(length));
        Ok(self.change(Change::Resize { length })?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.unsynced().clear();
        Ok(self.change(Change::Sync)?)
    }

    fn write(&self, at: u64, page: &[u8]) -> Result<(), BackendError> {
        self.expect_page(at, page);
        self.unsynced().insert(at..at + page.len().max(1) as u64);
        Ok(self.change(Change::Write { at, bytes: page })?)
    }

    fn close(&self) -> Result<(), BackendError> {
        Ok(self.file.unlock()?)
    }
}
