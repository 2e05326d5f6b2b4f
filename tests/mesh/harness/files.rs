//! Helpers that send files, save them and check the space that they take.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::Site;

/// The permission bits of a file or folder.
pub(crate) fn file_mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

impl Site {
    /// Sends `bytes` as a file called `name`, and returns the message's id.
    #[track_caller]
    pub(crate) fn send_file(&self, arguments: &str, name: &str, bytes: &[u8]) -> String {
        fs::create_dir_all(self.scratch("sent")).unwrap();
        fs::write(self.scratch("sent").join(name), bytes).unwrap();
        self.command(&format!("send {arguments} --file"))
            .arg(self.scratch("sent").join(name))
            .ok()
            .trim_end()
            .into()
    }

    /// Saves the next message of `queue` as a file, checks that it equals `bytes`, and returns the file's path.
    #[track_caller]
    pub(crate) fn recv_file(&self, queue: &str, bytes: &[u8]) -> PathBuf {
        let path = self.command(&format!("recv {queue} --save")).arg(self.saved()).ok();
        assert!(fs::read(path.trim_end()).unwrap() == bytes, "{path} differs from what was sent");
        path.trim_end().into()
    }

    /// The folder in which [`recv_file`](Self::recv_file) saves files.
    pub(crate) fn saved(&self) -> PathBuf {
        self.scratch("saved")
    }

    /// How many bytes of the first incoming large body have arrived, or 0 if none is arriving.
    pub(crate) fn incoming_bytes(&self) -> u64 {
        self.json("status --json")["incoming"][0]["arrived"].as_u64().unwrap_or(0)
    }

    /// Waits until `status` reports no stored bytes.
    #[track_caller]
    pub(crate) fn wait_for_empty_store(&self) {
        self.wait_for_count("stored_bytes", 0);
    }
}
