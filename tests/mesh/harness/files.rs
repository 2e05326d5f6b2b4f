//! Sending and saving files.

use std::fs;
use std::path::PathBuf;

use super::Site;

impl Site {
    /// Sends `bytes` as a file of this name, and returns the message's id.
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

    /// Saves the next message of a queue, which must hold `bytes`, and returns where it went.
    #[track_caller]
    pub(crate) fn recv_file(&self, queue: &str, bytes: &[u8]) -> PathBuf {
        let path = self.command(&format!("recv {queue} --save")).arg(self.saved()).ok();
        assert!(fs::read(path.trim_end()).unwrap() == bytes, "{path} differs from what was sent");
        path.trim_end().into()
    }

    pub(crate) fn saved(&self) -> PathBuf {
        self.scratch("saved")
    }

    /// The bytes of large bodies that have arrived so far.
    pub(crate) fn arrived(&self) -> u64 {
        self.json("status --json")["incoming"][0]["arrived"].as_u64().unwrap_or(0)
    }

    #[track_caller]
    pub(crate) fn wait_to_hold_nothing(&self) {
        self.wait_for_count("stored_bytes", 0);
    }
}
