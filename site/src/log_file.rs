//! The copy of its log that the agent keeps in the site's folder, so that `waypost logs` works wherever stderr goes.
//!
//! The log quotes the reasons that consumers give for failures, so the copy is encrypted as the store is. Each line of the file
//! is a batch of the log's lines in base64, and a line that a power cut has damaged costs only that batch.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use waypost_mcl::trust::Cipher;

use crate::cipher::SiteCipher;
use crate::{Identity, Site, files};

/// The size at which the file is set aside, in place of the one before it.
const ROTATE_BYTES: u64 = 1 << 20;

/// Stands for a row's key in the encryption.
const LABEL: &[u8] = b"waypost 2 log";

/// The copy of a site's log.
pub struct LogFile {
    older: PathBuf,
    newer: PathBuf,
    identity: Arc<Identity>,
}

impl Site {
    /// The copy of the site's log.
    pub fn log_file(&self) -> LogFile {
        let newer = self.dir.join(files::LOG);
        LogFile { older: newer.with_added_extension("1"), newer, identity: self.identity.clone() }
    }
}

impl LogFile {
    /// Appends whole lines.
    pub fn append(&self, mut lines: Vec<u8>) -> io::Result<()> {
        SiteCipher::new(self.identity.clone()).encrypt_row(LABEL, &mut lines);
        let mut file = files::private().create(true).append(true).open(&self.newer)?;
        file.write_all(format!("\n{}", BASE64_STANDARD.encode(lines)).as_bytes())?;
        if file.metadata()?.len() < ROTATE_BYTES { Ok(()) } else { fs::rename(&self.newer, &self.older) }
    }

    /// All the lines that are kept, the oldest first.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let (cipher, mut all) = (SiteCipher::new(self.identity.clone()), Vec::new());
        for path in [&self.older, &self.newer] {
            let text = match fs::read(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                read => read?,
            };
            for mut batch in text.split(|byte| *byte == b'\n').flat_map(|line| BASE64_STANDARD.decode(line)) {
                if cipher.decrypt_row(LABEL, &mut batch) {
                    all.append(&mut batch);
                }
            }
        }
        Ok(all)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_keeps_its_newest_lines_within_a_bound_and_survives_a_torn_write() {
        let dir = tempfile::tempdir().unwrap();
        let log = Site::init(dir.path(), "hq".parse().unwrap(), &Default::default()).unwrap().log_file();
        for number in 0..400 {
            log.append(format!("{number:09999}\n").into()).unwrap();
            if number == 398 {
                files::private().append(true).open(&log.newer).unwrap().write_all(b"\nAAAA\0\0").unwrap();
            }
        }
        let kept = String::from_utf8(log.read().unwrap()).unwrap();
        let numbers = Vec::from_iter(kept.lines().map(|line| line.parse::<u32>().unwrap()));
        assert!((78..160).contains(&numbers.len()), "{}", numbers.len());
        assert!(numbers.iter().copied().eq(numbers[0]..400));
    }
}
