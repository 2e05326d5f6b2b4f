//! The data file, `store.data`. It starts with the [journal](super::journal), and the rest of it holds large values.
//!
//! A large value is written once, to an [`Extent`] of whole blocks, and its row holds only a pointer to that extent. So
//! bodies are never copied into redb's pages, whose sizes are powers of two. Since the values share a file with the
//! journal, one sync makes both durable.

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use waypost_site::files;
use xxhash_rust::xxh3::xxh3_64;

use super::change::Change;
use super::identity;
use super::layout::{self, BLOCK};
use super::page_cache::CachedRegions;
use super::volume::Volume;

/// How many bytes at the start of the file belong to the journal.
pub(super) const JOURNAL_BYTES: u64 = 2 << 20;

/// The smallest value that gets an extent. A smaller one would waste too much of its last block.
pub(super) const LARGE_VALUE: usize = 2 * BLOCK;

/// Where a large value is in the data file, and its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    at: u64,
    length: u32,
    checksum: u64,
}

impl Extent {
    /// The bytes of the file that the value takes, including the rest of its last block.
    pub(super) fn blocks(self) -> Range<u64> {
        self.at..self.at + u64::from(self.length).next_multiple_of(BLOCK as u64)
    }

    /// The pointer that stands for the value in the row with this key.
    pub(super) fn pointer(self, key: &[u8]) -> Bytes {
        let fields = [&self.at.to_le_bytes()[..], &self.length.to_le_bytes(), &self.checksum.to_le_bytes()];
        let mut pointer = fields.concat();
        pointer.extend(tag(key, &pointer));
        pointer.into()
    }

    /// The extent that a stored row points to, or `None` if the row holds its value itself.
    pub(super) fn of_row(key: &[u8], stored: &[u8]) -> Option<Self> {
        let (at, rest) = stored.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (checksum, rest) = rest.split_first_chunk()?;
        let found: [u8; 4] = rest.try_into().ok()?;
        (found == tag(key, &stored[..stored.len() - found.len()])).then(|| Self {
            at: u64::from_le_bytes(*at),
            length: u32::from_le_bytes(*length),
            checksum: u64::from_le_bytes(*checksum),
        })
    }
}

/// The last four bytes of a pointer. The core ends each value with the same CRC, but not inverted, so none of its values
/// can be taken for a pointer.
fn tag(key: &[u8], fields: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(fields);
    (!hasher.finalize()).to_le_bytes()
}

/// A handle to the data file. The commit thread writes through one, and each view of the rows reads through another.
#[derive(Clone, Debug)]
pub(super) struct DataFile {
    /// This is `None` only in a handle for reading, when the store has no data file.
    file: Option<Arc<fs::File>>,
    volume: Arc<Volume>,
    cached: Arc<Mutex<CachedRegions>>,
}

impl DataFile {
    /// Opens or creates the data file of the store at `store`, for reading and writing.
    pub(super) fn open(store: &Path, volume: &Arc<Volume>) -> io::Result<Self> {
        let open = || files::private().read(true).create(true).open(files::data_file(store));
        Ok(Self::of_handle(volume.with_reserve(0, open)?, volume))
    }

    pub(super) fn of_handle(handle: fs::File, volume: &Arc<Volume>) -> Self {
        Self { file: Some(Arc::new(handle)), volume: volume.clone(), cached: Arc::default() }
    }

    /// Opens the data file for reading only. A store of format 1 has none, which reads like an empty one.
    pub(super) fn open_to_read(store: &Path, volume: &Arc<Volume>) -> io::Result<Self> {
        let file = match fs::File::open(files::data_file(store)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            opened => Some(Arc::new(opened?)),
        };
        Ok(Self { file, volume: volume.clone(), cached: Arc::default() })
    }

    pub(super) fn handle(&self) -> &fs::File {
        self.file.as_ref().expect("a data file that is open for writing exists")
    }

    pub(super) fn length(&self) -> io::Result<u64> {
        self.volume.activity().during(|| identity::length(self.handle()))
    }

    pub(super) fn change(&self, change: Change<'_>) -> io::Result<()> {
        self.volume.change(self.handle(), change)
    }

    /// Reads bytes without checking them. Bytes that the file lacks are reported as damage.
    pub(super) fn read(&self, at: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = self.file.as_ref().ok_or_else(|| layout::damage(format!("{} is missing", files::DATA)))?;
        let mut bytes = vec![0; length];
        self.volume.activity().during(|| layout::read_at(file, at, &mut bytes))?;
        Ok(bytes)
    }

    /// Reads a large value, and verifies it.
    pub(super) fn read_value(&self, Extent { at, length, checksum }: Extent) -> io::Result<Bytes> {
        let value = self.read(at, length as usize)?;
        if xxh3_64(&value) != checksum {
            let file = files::DATA;
            return Err(layout::damage(format!("the value at byte {at} of {file} fails its checksum")));
        }
        Ok(value.into())
    }

    /// Writes a large value, starting at a block. It is durable after the next sync.
    pub(super) fn write_value(&self, at: u64, value: &[u8]) -> io::Result<Extent> {
        let (whole_blocks, rest) = value.split_at(value.len() / BLOCK * BLOCK);
        self.change(Change::Write { at, bytes: whole_blocks })?;
        if !rest.is_empty() {
            // To write only a part of a block, the system would first have to read that block from the disk.
            let mut last_block = [0; BLOCK];
            last_block[..rest.len()].copy_from_slice(rest);
            self.change(Change::Write { at: at + whole_blocks.len() as u64, bytes: &last_block })?;
        }
        let length = u32::try_from(value.len()).expect("no row is as large as 4 GiB");
        Ok(Extent { at, length, checksum: xxh3_64(value) })
    }

    /// Keeps a value in the system's cache for now, in place of those that were used longest ago.
    ///
    /// Recovery must not call this, because after a failed sync the cache may hold the only copy of a value.
    pub(super) fn note_use(&self, extent: Extent) {
        let dropped =
            self.cached.lock().expect("nothing panics while it holds this lock").touch(extent.blocks());
        for region in dropped {
            self.volume.activity().during(|| files::drop_cached(self.handle(), region));
        }
    }

    /// Writes a value again, as it is read now. Fails if the value is damaged.
    pub(super) fn rewrite_value(&self, extent: Extent) -> io::Result<()> {
        self.write_value(extent.at, &self.read_value(extent)?).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pointer_is_recognised_only_under_its_own_key_and_is_no_valid_row() {
        let extent = Extent { at: 3 << 20, length: 9000, checksum: 7 };
        let pointer = extent.pointer(b"key");
        assert_eq!(Extent::of_row(b"key", &pointer), Some(extent));
        assert_eq!(Extent::of_row(b"other", &pointer), None);
        assert_eq!(Extent::of_row(b"key", &[&pointer[..], &[0]].concat()), None);
        assert!(!waypost_core::is_valid(b"key", &pointer));
        assert_eq!(extent.blocks(), 3 << 20..(3 << 20) + 12_288);
    }
}
