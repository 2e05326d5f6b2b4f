//! The journal: the commits since the last checkpoint, as records at the start of the data file.
//!
//! A commit is one record, written over blocks that the file already has, and one sync. That is the cheapest way to
//! make anything durable. A checkpoint moves the surviving rows to redb, and the journal then starts again from its
//! first block.
//!
//! Each record starts at a block, so a torn write cannot harm an earlier record. Each checkpoint draws a new salt for
//! the checksums, so no record from before it is valid, and neither is a message that imitates a record.

use std::io::{self, ErrorKind};

use bytes::Bytes;
use waypost_mcl::wire;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::change::Change;
use super::data_file::{DataFile, Extent, JOURNAL_BYTES};
use super::layout::BLOCK;
use super::sync_marker::Version;

/// The rows of one commit as they are stored, with a pointer in place of each large value. `None` deletes a row.
pub(super) type Writes = Vec<(Bytes, Option<Bytes>)>;

/// A record starts with the checksum of all that follows it, and the length of its contents.
const CHECKSUM_BYTES: usize = 8;
const HEADER_BYTES: usize = CHECKSUM_BYTES + 4;

/// How many bytes are filled with zeros at a time, ahead of the records. A sync is much slower if the file system has to
/// find new blocks for it.
const PREPARED_BYTES: u64 = 256 << 10;

/// The writing end of the journal.
#[derive(Default)]
pub(super) struct Journal {
    /// Where the next record starts.
    end: u64,
    /// How many of the journal's bytes have been written since the store was opened.
    prepared: u64,
    /// The position and the checksum of the last record.
    last: Option<(u64, [u8; CHECKSUM_BYTES])>,
}

/// A record that is ready to be written.
pub(super) struct Record(Vec<u8>);

impl Record {
    pub(super) fn new(version: Version, writes: &Writes) -> Self {
        let mut bytes = Vec::with_capacity(BLOCK);
        bytes.resize(HEADER_BYTES, 0);
        wire::encode_into(&mut bytes, &(version.commits, writes));
        let length = u32::try_from(bytes.len() - HEADER_BYTES).expect("no batch is as large as 4 GiB");
        bytes[CHECKSUM_BYTES..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
        let checksum = xxh3_64_with_seed(&bytes[CHECKSUM_BYTES..], version.salt);
        bytes[..CHECKSUM_BYTES].copy_from_slice(&checksum.to_le_bytes());
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        Self(bytes)
    }
}

impl Journal {
    /// How many bytes the records take.
    pub(super) fn len(&self) -> u64 {
        self.end
    }

    pub(super) fn has_space_for(&self, record: &Record) -> bool {
        self.end + record.0.len() as u64 <= JOURNAL_BYTES
    }

    /// Writes a record, which is durable after the next sync.
    pub(super) fn append(&mut self, data: &DataFile, Record(mut bytes): Record) -> io::Result<()> {
        let at = self.end;
        self.end += bytes.len() as u64;
        self.last = bytes.first_chunk().map(|&checksum| (at, checksum));
        if self.end > self.prepared {
            self.prepared = self.end.next_multiple_of(PREPARED_BYTES);
            bytes.resize((self.prepared - at) as usize, 0);
        }
        data.change(Change::Write { at, bytes: &bytes })
    }

    /// Starts again from the first block, once a checkpoint is durable.
    pub(super) fn restart(&mut self) {
        (self.end, self.last) = (0, None);
    }

    /// Whether the last record is still in the file, which it is not if another program has written over the file.
    pub(super) fn is_in_place(&self, data: &DataFile) -> io::Result<bool> {
        self.last.map_or(Ok(true), |(at, checksum)| Ok(data.read(at, CHECKSUM_BYTES)? == checksum))
    }
}

/// What the journal holds after one checkpoint.
#[derive(Default)]
pub(super) struct Recovered {
    /// The complete commits that follow the checkpoint without a gap, in order.
    pub(super) commits: Vec<Writes>,
    /// The number of the last commit that has an intact record. Every commit before that one was confirmed, so a record
    /// that is missing before it was damaged, and not torn by a crash.
    pub(super) last_found: Option<u64>,
}

/// Reads the commits that follow the checkpoint with this version.
pub(super) fn recover(data: &DataFile, checkpoint: Version) -> io::Result<Recovered> {
    let (mut recovered, mut at) = (Recovered::default(), 0);
    while at < JOURNAL_BYTES {
        let Some((length, number, writes)) =
            unless_damaged(read_record(data, at, checkpoint.salt))?.flatten()
        else {
            at += BLOCK as u64;
            continue;
        };
        if number == checkpoint.commits + 1 + recovered.commits.len() as u64 {
            recovered.commits.push(writes);
        }
        recovered.last_found = Some(number);
        at += length;
    }
    // The last record may have reached the disk without the large values that were synced with it.
    if recovered.last_found == Some(checkpoint.commits + recovered.commits.len() as u64)
        && let Some(last) = recovered.commits.last()
        && unless_damaged(extents(last).try_for_each(|extent| data.read_value(extent).map(drop)))?.is_none()
    {
        recovered.commits.pop();
    }
    Ok(recovered)
}

/// The extents of the large values that a commit wrote.
pub(super) fn extents(writes: &Writes) -> impl Iterator<Item = Extent> {
    writes.iter().filter_map(|(key, stored)| Extent::of_row(key, stored.as_ref()?))
}

/// Reads the record at `at`, if there is one with this salt. Returns the bytes that it takes, the number of its commit,
/// and its rows.
fn read_record(data: &DataFile, at: u64, salt: u64) -> io::Result<Option<(u64, u64, Writes)>> {
    let header = data.read(at, HEADER_BYTES)?;
    let (checksum, length) = header.split_at(CHECKSUM_BYTES);
    let length = u64::from(u32::from_le_bytes(length.try_into().expect("a length has four bytes")));
    let total = HEADER_BYTES as u64 + length;
    if length == 0 || at + total > JOURNAL_BYTES {
        return Ok(None);
    }
    let record = data.read(at, total as usize)?;
    if checksum != xxh3_64_with_seed(&record[CHECKSUM_BYTES..], salt).to_le_bytes() {
        return Ok(None);
    }
    let contents = wire::decode(&record[HEADER_BYTES..]).ok();
    Ok(contents.map(|(number, writes)| (total.next_multiple_of(BLOCK as u64), number, writes)))
}

/// Turns damage into `None`, and passes any other error on.
fn unless_damaged<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::InvalidData => Ok(None),
        result => result.map(Some),
    }
}
