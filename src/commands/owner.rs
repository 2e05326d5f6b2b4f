//! Running a command as root in a site's folder that another user owns, as in `sudo waypost join`.
//!
//! A site's files are private to their owner, so a file left owned by root would stop that user's agent from starting.
//! `Command::run` therefore gives any new files to the folder's owner.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{DirEntryExt, MetadataExt, fchown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Context;
use rustix::fs::{Mode, OFlags};
use waypost_mcl::socket::{DIR_VARIABLE, SYSTEM_DIR};

/// A site's folder that another user owns, while root runs a command in it.
pub(super) struct OtherUsersFolder {
    dir: PathBuf,
    owner: Metadata,
    /// The inode numbers of the files that were there before the command. Their ownership is left alone.
    before: BTreeSet<u64>,
}

impl OtherUsersFolder {
    pub(super) fn detect(dir: &Path) -> Option<Self> {
        let owner = dir.metadata().ok().filter(|it| rustix::process::geteuid().is_root() && it.uid() != 0)?;
        let before = fs::read_dir(dir).ok()?.flatten().map(|entry| entry.ino()).collect();
        Some(Self { dir: dir.into(), owner, before })
    }

    /// If the folder is the system service's, executes this command again as the folder's owner. That user can edit the
    /// config, so its triggers must not run as root.
    pub(super) fn exec_as_owner(&self) -> anyhow::Result<()> {
        if fs::canonicalize(SYSTEM_DIR).ok() != Some(self.dir.canonicalize()?) {
            return Ok(());
        }
        let mut again = Command::new(std::env::current_exe()?);
        again.args(std::env::args_os().skip(1)).env(DIR_VARIABLE, &self.dir);
        Err(again.uid(self.owner.uid()).gid(self.owner.gid()).exec()).with_context(|| {
            format!("cannot run as the owner of {:?}; use `systemctl start waypost`", self.dir)
        })
    }

    /// Gives the files that the command created to the folder's owner.
    pub(super) fn chown_new_files(&self) -> anyhow::Result<()> {
        let chown_new_files = || {
            let mut entries =
                fs::read_dir(&self.dir)?.flatten().filter(|entry| !self.before.contains(&entry.ino()));
            entries.try_for_each(|entry| self.chown(&entry.path()))
        };
        chown_new_files()
            .with_context(|| format!("cannot give the new files in {:?} to its owner; use chown", self.dir))
    }

    /// Changes the owner of one file. The checks are made on the open file, because the folder's owner could replace
    /// the path with a link to any other file at any moment.
    fn chown(&self, path: &Path) -> io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
        let Ok(file) = rustix::fs::open(path, flags, Mode::empty()).map(fs::File::from) else {
            return Ok(());
        };
        let found = file.metadata()?;
        if found.is_file() && found.uid() == 0 && found.nlink() == 1 {
            fchown(&file, Some(self.owner.uid()), Some(self.owner.gid()))?;
        }
        Ok(())
    }
}
