//! The file format of a backup: a header, followed by frames. The `backup` module writes it, and `restore` reads it.
//!
//! A frame holds its length, one entry, and the BLAKE3 hash of the whole file up to that point. Nothing is decoded
//! before its hash is checked, so a frame that was dropped, moved or taken from another file is detected.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::wire;

const MAGIC: &[u8; 15] = b"waypost backup\n";
const VERSION: u8 = 1;

/// The largest entry, in bytes. The limit is well above the size of a page that holds the largest row.
const ENTRY_BYTES: usize = 32 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Entry {
    /// Starts a file of the site's folder.
    File { name: String, is_executable: bool },
    /// The next piece of the file that was started last.
    Data(Bytes),
    /// A page of the store's rows.
    Rows(Bytes),
    /// Marks the end of the backup.
    End,
}

/// Why a backup cannot be read.
pub(super) enum ReadError {
    Io(io::Error),
    Foreign,
    Newer(u8),
    Cut,
    Damaged,
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        if error.kind() == ErrorKind::UnexpectedEof { Self::Cut } else { Self::Io(error) }
    }
}

/// Whether `start`, the first bytes of a file, are those of a backup.
pub(super) fn is_backup(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

pub(super) struct Writer<W> {
    out: W,
    hasher: blake3::Hasher,
}

impl<W: Write> Writer<W> {
    pub(super) fn new(out: W) -> io::Result<Self> {
        let mut writer = Self { out, hasher: blake3::Hasher::new() };
        writer.put(MAGIC)?;
        writer.put(&[VERSION])?;
        Ok(writer)
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hasher.update(bytes);
        self.out.write_all(bytes)
    }

    pub(super) fn add(&mut self, entry: &Entry) -> io::Result<()> {
        let entry = wire::encode(entry);
        // The reader refuses larger entries, so writing one would make a backup that cannot be restored.
        if entry.len() > ENTRY_BYTES {
            return Err(io::Error::other(format!("a row is larger than {ENTRY_BYTES} bytes")));
        }
        self.put(&(entry.len() as u32).to_be_bytes())?;
        self.put(&entry)?;
        self.put(self.hasher.finalize().as_bytes())
    }
}

pub(super) struct Reader {
    file: BufReader<File>,
    hasher: blake3::Hasher,
}

impl Reader {
    pub(super) fn new(file: File) -> Result<Self, ReadError> {
        let mut reader = Self { file: BufReader::new(file), hasher: blake3::Hasher::new() };
        match reader.take(MAGIC.len()) {
            Ok(start) if is_backup(&start) => {}
            Ok(_) | Err(ReadError::Cut) => return Err(ReadError::Foreign),
            Err(fault) => return Err(fault),
        }
        match reader.take(1)?[0] {
            version if version > VERSION => Err(ReadError::Newer(version)),
            _ => Ok(reader),
        }
    }

    fn take(&mut self, length: usize) -> Result<Vec<u8>, ReadError> {
        let mut bytes = vec![0; length];
        self.file.read_exact(&mut bytes)?;
        self.hasher.update(&bytes);
        Ok(bytes)
    }

    pub(super) fn next(&mut self) -> Result<Entry, ReadError> {
        let length = self.take(4)?.into_iter().fold(0, |length, byte| length << 8 | usize::from(byte));
        if length > ENTRY_BYTES {
            return Err(ReadError::Damaged);
        }
        let (entry, hash) = (self.take(length)?, self.hasher.finalize());
        if hash != self.take(blake3::OUT_LEN)?[..] {
            return Err(ReadError::Damaged);
        }
        match wire::decode(&entry).map_err(|_| ReadError::Damaged)? {
            Entry::End if self.file.read(&mut [0])? > 0 => Err(ReadError::Damaged),
            entry => Ok(entry),
        }
    }
}
