//! Where a command finds its agent.

use std::path::{Path, PathBuf};

use waypost_mcl::{Client, Connect, socket};

/// The agent that a command talks to.
pub(crate) struct Target {
    dir: PathBuf,
}

impl Target {
    pub(crate) fn new(dir: Option<PathBuf>) -> Self {
        Self { dir: dir.unwrap_or_else(socket::default_dir) }
    }

    /// The site's folder, for the commands that work on it.
    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn connect(&self) -> Connect {
        Client::connect(&self.dir)
    }

    /// What to append to a command that is suggested to the user, so that it reaches the same agent.
    pub(super) fn shell_option(&self) -> String {
        if self.dir == socket::default_dir() {
            return String::new();
        }
        format!(" --dir {}", shlex::try_quote(&self.dir.to_string_lossy()).expect("an argument holds no NUL"))
    }
}
