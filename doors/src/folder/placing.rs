//! Moves a saved file to its final path, in the subfolder named after its origin.
//!
//! Every step starts from an open folder and follows no symbolic link, so a name cannot lead outside the folder.
//! Nothing is overwritten: a name that is taken gets a number.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::rc::Rc;

use rustix::fs::{AtFlags, Mode, OFlags, RenameFlags, mkdirat, openat, renameat, renameat_with, statat};
use rustix::io::Errno;

use crate::file_name;

/// The most folders that are kept open. Beyond that, they are all synced and closed.
const OPEN_FOLDERS: usize = 128;

/// The most paths for which the last number is remembered.
const REMEMBERED: usize = 10_000;

/// For each path that was already taken, the number that its latest file got. A name that recurs often then needs no
/// search from 1 each time.
pub(super) type Numbers = HashMap<Vec<OsString>, u64>;

/// The state for placing one batch of files.
pub(super) struct Placing<'a> {
    root: Rc<File>,
    /// The open folders, by path. They may have changed, so they must be synced.
    folders: HashMap<Vec<OsString>, Rc<File>>,
    numbers: &'a mut Numbers,
}

impl<'a> Placing<'a> {
    pub(super) fn new(root: File, numbers: &'a mut Numbers) -> Self {
        if numbers.len() > REMEMBERED {
            numbers.clear();
        }
        Self { root: Rc::new(root), folders: HashMap::new(), numbers }
    }

    /// Moves a draft from the root to the first of `paths` that the file system accepts.
    pub(super) fn place(&mut self, draft: &str, paths: &[Vec<OsString>]) -> io::Result<()> {
        if self.folders.len() > OPEN_FOLDERS {
            self.sync()?;
        }
        let mut placed = Ok(());
        for path in paths {
            placed = self.place_at(draft, path);
            if !placed.as_ref().is_err_and(file_name::is_refused) {
                break;
            }
        }
        placed
    }

    fn place_at(&mut self, draft: &str, path: &[OsString]) -> io::Result<()> {
        let (name, folders) = path.split_last().expect("a path has a name");
        let folder = self.folder(folders)?;
        let later = self.numbers.get(path).map_or(1, |last| last + 1);
        for number in std::iter::once(0).chain(later..) {
            match rename_no_replace(&self.root, draft, &folder, &file_name::numbered(name, number)) {
                Err(Errno::EXIST) => {}
                renamed => {
                    self.numbers.extend((number > 0).then(|| (path.to_vec(), number)));
                    return Ok(renamed?);
                }
            }
        }
        unreachable!("no folder holds a file for every number")
    }

    /// Opens a folder, creating it and its parents if necessary. If a file or a link has its name, the folder gets a
    /// number.
    fn folder(&mut self, path: &[OsString]) -> io::Result<Rc<File>> {
        let Some((name, above)) = path.split_last() else { return Ok(self.root.clone()) };
        if let Some(open) = self.folders.get(path) {
            return Ok(open.clone());
        }
        let above = self.folder(above)?;
        for name in (0..).map(|number| file_name::numbered(name, number)) {
            match mkdirat(&above, &name, Mode::from_raw_mode(0o777)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            match openat(&above, &name, flags, Mode::empty()) {
                Err(Errno::NOTDIR | Errno::LOOP) => {}
                opened => {
                    return Ok(self.folders.entry(path.to_vec()).or_insert(Rc::new(opened?.into())).clone());
                }
            }
        }
        unreachable!("no folder holds a file for every number")
    }

    /// Syncs the folders, which makes every rename so far durable.
    pub(super) fn sync(&mut self) -> io::Result<()> {
        self.folders.drain().try_for_each(|(_, folder)| folder.sync_all())?;
        self.root.sync_all()
    }
}

/// Renames a file, unless the new name is taken. On file systems that cannot do that atomically, the name is checked
/// first.
fn rename_no_replace(from: &File, old: &str, to: &File, new: &OsStr) -> rustix::io::Result<()> {
    match renameat_with(from, old, to, new, RenameFlags::NOREPLACE) {
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
            match statat(to, new, AtFlags::SYMLINK_NOFOLLOW) {
                Err(Errno::NOENT) => renameat(from, old, to, new),
                taken => Err(taken.err().unwrap_or(Errno::EXIST)),
            }
        }
        renamed => renamed,
    }
}
