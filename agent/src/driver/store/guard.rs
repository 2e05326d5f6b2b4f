//! Stands between redb and its file, so that redb never sees a page which is not as it was written, and a write that
//! finds the disk full draws on the reserve. It also notices when another program has overwritten the file.

use std::fs;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use rangemap::RangeSet;
use redb::{BackendError, StorageBackend};

use super::change::Change;
use super::layout::{self, BLOCK, HEADER_BYTES, Header, Page, Widths};
use super::volume::Volume;

/// What a block must match, in 30 bits. These take a thousandth of the file's length in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Mark(u32);

impl Mark {
    /// That of a block which has been read or written since the file was opened.
    fn of_block(block: &[u8]) -> Self {
        Self(crc32fast::hash(block) << 2 | 1)
    }

    /// That of the first block of a leaf which is known only by the checksum in its parent.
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

/// How this process has left the file.
#[derive(Debug)]
struct Outline {
    header: [u8; HEADER_BYTES],
    length: u64,
    /// Once another program has written there, a write of ours would only damage what it wrote.
    is_overwritten: bool,
}

impl Outline {
    fn of(file: &fs::File) -> io::Result<Self> {
        let mut outline = Self { header: [0; _], length: file.metadata()?.len(), is_overwritten: false };
        if outline.length >= HEADER_BYTES as u64 {
            layout::read_at(file, 0, &mut outline.header)?;
        }
        Ok(outline)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Guard {
    pub(super) file: Arc<fs::File>,
    pub(super) volume: Arc<Volume>,
    /// By block. The header has none, and neither has what redb reads as it repairs, which it checks itself.
    marks: Arc<Mutex<Vec<Mark>>>,
    /// What has been written since the last sync. redb may follow a commit with one of its own, which is not durable,
    /// and whose pages no root in the file leads to.
    unsynced: Arc<Mutex<RangeSet<u64>>>,
    outline: Arc<Mutex<Outline>>,
}

fn block_at(at: u64) -> usize {
    (at / BLOCK as u64) as usize
}

impl Guard {
    /// Locks the file, and so fails if another process has it open as a store.
    pub(super) fn new(file: fs::File, volume: Arc<Volume>) -> io::Result<Self> {
        file.try_lock()?;
        let outline = Arc::new(Mutex::new(Outline::of(&file)?));
        Ok(Self { file: Arc::new(file), volume, marks: Arc::default(), unsynced: Arc::default(), outline })
    }

    fn outline(&self) -> MutexGuard<'_, Outline> {
        self.outline.lock().expect("nothing panics while it holds this lock")
    }

    /// The header as it was last written.
    pub(super) fn header(&self) -> io::Result<Header> {
        Header::parse(&self.outline().header)
    }

    /// Fails if the file has been cut short or has another header, as after `cp` onto it. Call it between commits.
    pub(super) fn check_not_overwritten(&self) -> io::Result<()> {
        let found = self.volume.activity().during(|| Outline::of(&self.file))?;
        let mut left = self.outline();
        left.is_overwritten |= found.header != left.header || found.length < left.length;
        drop(left);
        self.check_writable()
    }

    fn check_writable(&self) -> io::Result<()> {
        if self.outline().is_overwritten {
            return Err(io::Error::other("another program has overwritten its file"));
        }
        Ok(())
    }

    /// Learns what each page of the last commit must match.
    pub(super) fn survey(&self) -> io::Result<()> {
        layout::survey(&self.file, &mut |pointer, page| match page {
            Some(page) => self.mark_page(pointer.at, page),
            None => self.mark(pointer.at, &[Mark::of_leaf(pointer.checksum)]),
        })
    }

    /// No write begins while the result is held.
    pub(super) fn unsynced(&self) -> MutexGuard<'_, RangeSet<u64>> {
        self.unsynced.lock().expect("nothing panics while it holds this lock")
    }

    pub(super) fn change(&self, change: Change<'_>) -> io::Result<()> {
        self.check_writable()?;
        self.volume.change(&self.file, change)?;
        match change {
            Change::Write { at: 0, bytes } => {
                self.outline().header = *bytes.first_chunk().expect("redb writes its header whole");
            }
            Change::Resize { length } => self.outline().length = length,
            _ => {}
        }
        Ok(())
    }

    fn marks(&self) -> MutexGuard<'_, Vec<Mark>> {
        self.marks.lock().expect("nothing panics while it holds this lock")
    }

    fn mark_page(&self, at: u64, page: &[u8]) {
        self.mark(at, &Vec::from_iter(page.chunks_exact(BLOCK).map(Mark::of_block)));
    }

    fn mark(&self, at: u64, new: &[Mark]) {
        let (mut marks, blocks) = (self.marks(), block_at(at)..block_at(at) + new.len());
        if marks.len() < blocks.end {
            marks.resize(blocks.end, Mark::default());
        }
        marks[blocks].copy_from_slice(new);
    }

    fn check(&self, at: u64, page: &[u8]) -> io::Result<()> {
        let marks = Vec::from_iter(self.marks().iter().copied().skip(block_at(at)).take(page.len() / BLOCK));
        let is_sound = match marks.first() {
            Some(&mark) if mark.is_of_leaf() => {
                Page { bytes: page, widths: Widths::default() }.checksum().map(Mark::of_leaf) == Some(mark)
            }
            _ => (marks.into_iter().zip(page.chunks(BLOCK)))
                .all(|(mark, block)| !mark.is_of_block() || mark == Mark::of_block(block)),
        };
        if is_sound { Ok(()) } else { Err(layout::bad_page(at)) }
    }
}

impl StorageBackend for Guard {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, at: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let read = self.volume.activity().during(|| layout::read_at(&self.file, at, out));
        let read = read.and_then(|()| self.check(at, out));
        Ok(read.inspect_err(|error| self.volume.note(error))?)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.marks().truncate(block_at(length));
        Ok(self.change(Change::Resize { length })?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.unsynced().clear();
        Ok(self.change(Change::Sync)?)
    }

    fn write(&self, at: u64, page: &[u8]) -> Result<(), BackendError> {
        self.mark_page(at, page);
        self.unsynced().insert(at..at + page.len().max(1) as u64);
        Ok(self.change(Change::Write { at, bytes: page })?)
    }

    fn close(&self) -> Result<(), BackendError> {
        Ok(self.file.unlock()?)
    }
}
