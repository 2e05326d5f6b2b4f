//! The files in a site's folder: private, and durable once written.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::{NamedTempFile, PersistError};
use waypost_mcl::socket::SOCKET_FILE;

use crate::SiteError;

pub(crate) const CONFIG: &str = "waypost.toml";
/// The site's private key and certificate.
pub const SITE_KEY: &str = "site.key";
/// The key that invites other sites.
pub const MESH_KEY: &str = "mesh.key";
/// The site's messages, queues and map.
pub const STORE: &str = "store.redb";
pub(crate) const NEW_KEY: &str = "new.key";
pub(crate) const PAPERS: &str = "papers";
pub(crate) const AUDIT: &str = "audit.log";
/// Space that is held back for a full disk.
pub const RESERVE: &str = "store.reserve";
/// A number and `.redb` follow for a store that is set aside, and `.txt` for its report.
pub const DAMAGED: &str = "store.damaged.";
/// The same for a store that was removed or replaced under a running agent.
pub const REMOVED: &str = "store.removed.";
/// What a restore has left for the operator to check.
pub const RESTORED: &str = "store.restored.txt";
/// Where an agent says whether its disk has stalled.
pub const DISK_SOCKET: &str = "disk.sock";
/// The error that ended an agent whose log nobody was reading.
pub const LAST_ERROR: &str = "agent.error";
const LOCK: &str = "agent.lock";

/// Whether a file is the store, or serves only the agent that runs here.
pub fn is_working_file(name: &str) -> bool {
    [LOCK, LAST_ERROR, SOCKET_FILE, DISK_SOCKET].contains(&name) || name.starts_with("store.")
}

/// The file that says which commit of a store was the last to be synced.
pub fn witness(store: &Path) -> PathBuf {
    store.with_extension("synced")
}

/// Removes the witness of an earlier site's store, by which a new site would seem to have lost its own.
pub fn remove_witness(dir: &Path) {
    let _ = fs::remove_file(witness(&dir.join(STORE)));
}

/// Whether an open file is the one that has this metadata.
pub fn is_same(open: &File, named: &Metadata) -> bool {
    open.metadata().is_ok_and(|open| (open.dev(), open.ino()) == (named.dev(), named.ino()))
}

/// Gives a temporary file a name that no file has.
///
/// Refusing a name that is taken, in one step, needs a flag of `rename` or a hard link. FAT through FUSE and some
/// network file systems have neither, so there the name is checked first.
pub fn persist_new(draft: NamedTempFile, path: &Path) -> Result<File, PersistError> {
    match draft.persist_noclobber(path) {
        Err(failed) if path.symlink_metadata().is_ok() => {
            Err(PersistError { error: io::ErrorKind::AlreadyExists.into(), ..failed })
        }
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => failed.file.persist(path),
        persisted => persisted,
    }
}

/// The folder that a path lies in.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Options for a file that only its owner can read.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

/// Makes the name of a new file or folder durable.
pub fn sync_name(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

/// Writes a private file that must not exist yet. If that fails, no part of it is left.
pub(crate) fn write_new(path: &Path, text: &str) -> io::Result<()> {
    let mut file = private().create_new(true).open(path)?;
    let written =
        file.write_all(text.as_bytes()).and_then(|()| file.sync_all()).and_then(|()| sync_name(path));
    written.inspect_err(|_| drop(fs::remove_file(path)))
}

/// Writes a private file so that a crash leaves the old one or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let write = || {
        let mut file = private().create(true).truncate(true).open(&draft)?;
        file.write_all(bytes).and_then(|()| file.sync_all())?;
        fs::rename(&draft, path).and_then(|()| sync_name(path))
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Puts the files of a new site in `dir`: all of them, or on an error none.
pub(crate) fn create_site(dir: &Path, files: &[(&str, String)]) -> Result<(), SiteError> {
    check_unused(dir)?;
    create_folder(dir).map_err(SiteError::io("create the folder", dir))?;
    remove_witness(dir);
    for (done, (name, text)) in files.iter().enumerate() {
        let path = dir.join(name);
        if let Err(error) = write_new(&path, text) {
            files[..done].iter().for_each(|(name, _)| drop(fs::remove_file(dir.join(name))));
            return Err(SiteError::io("write", &path)(error));
        }
    }
    Ok(())
}

/// Checks that `dir` holds no part of a site.
pub fn check_unused(dir: &Path) -> Result<(), SiteError> {
    let found = [SITE_KEY, MESH_KEY, STORE, CONFIG].into_iter().find(|file| dir.join(file).exists());
    found.map_or(Ok(()), |file| Err(SiteError::InUse { dir: dir.to_owned(), file }))
}

/// Makes a folder and any that are missing above it, and syncs their names. Without that, a power cut could take a
/// folder away with all the synced files in it.
pub fn create_folders(dir: &Path, mode: u32) -> io::Result<()> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && !folder.exists();
    let missing = Vec::from_iter(dir.ancestors().take_while(is_missing));
    DirBuilder::new().recursive(true).mode(mode).create(dir)?;
    missing.into_iter().try_for_each(sync_folder_name)
}

/// The folder above may be one that this user can only pass through or add to.
fn sync_folder_name(dir: &Path) -> io::Result<()> {
    match sync_name(dir) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        synced => synced,
    }
}

/// Makes the folder of a site.
pub fn create_folder(dir: &Path) -> io::Result<()> {
    create_folders(dir, 0o700)?;
    // A folder that holds other things may be shared, as /tmp is, and keeps its mode. A volume that
    // belongs to another user refuses the change. Either way, each file is private by itself.
    if fs::read_dir(dir)?.next().is_none() {
        let _ = fs::set_permissions(dir, Permissions::from_mode(0o700));
    }
    // If it was there, whoever made it may not have synced it.
    sync_folder_name(dir)
}

/// Has other commands that change the folder wait until the handle is closed.
pub(crate) fn lock_folder(dir: &Path) -> Result<File, SiteError> {
    File::open(dir).and_then(|folder| folder.lock().map(|()| folder)).map_err(SiteError::io("lock", dir))
}

/// Keeps other agents out of `dir` until the file is closed, however the process ends.
///
/// It waits a second for the lock, since a script may start an agent while the last one is still exiting.
pub async fn lock(dir: &Path) -> Result<File, SiteError> {
    let path = dir.join(LOCK);
    let mut file = private().create(true).open(&path).map_err(SiteError::io("open", &path))?;
    for _ in 0..50 {
        match file.try_lock() {
            Ok(()) => {
                // The number only improves a message, and a full disk must not keep the agent from starting.
                let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
                return Ok(file);
            }
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
            Err(TryLockError::Error(error)) => return Err(SiteError::io("lock", &path)(error)),
        }
    }
    let pid = fs::read_to_string(&path).ok().filter(|pid| pid.parse::<u32>().is_ok());
    Err(SiteError::Running { dir: dir.to_owned(), pid: pid.unwrap_or_else(|| "unknown".into()) })
}
