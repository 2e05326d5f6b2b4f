//! The names of the files in a site's folder, and the functions that create and lock them.
//!
//! Files are readable only by their owner, and a function that writes one syncs both the file and its name. The driver,
//! the doors and the commands all use these functions.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::{NamedTempFile, PersistError};
use waypost_mcl::socket::SOCKET_FILE;

use crate::SiteError;

/// The site's config.
pub const CONFIG: &str = "waypost.toml";
/// The file that holds the site's private key and certificate.
pub const SITE_KEY: &str = "site.key";
/// The file that holds the mesh key, which invites other sites.
pub const MESH_KEY: &str = "mesh.key";
/// The store, which holds the site's messages, queues and map.
pub const STORE: &str = "store.redb";
/// The store's second file, which holds its large rows and its latest commits.
pub const DATA: &str = "store.data";
/// The folder that holds this machine's copy of a store that is in PostgreSQL.
pub const CACHE: &str = "store.cache";
/// The prefix of the folders to which that copy is moved when it is newer than the database. A number follows.
pub const NEWER_CACHE: &str = "store.newer.";
/// The report that a database has gone back in time.
pub const ROLLED_BACK: &str = "store.rolled-back.txt";
/// A copy of the last config that the agent has run with.
pub const LAST_GOOD_CONFIG: &str = "last-good.toml";

/// The agent's latest log lines. The ones before them are in a file whose name adds `.1`.
pub(crate) const LOG: &str = "log.encrypted";

pub(crate) const FLEET: &str = "fleet";
pub(crate) const NEW_KEY: &str = "new.key";
pub(crate) const PAPERS: &str = "papers";
pub(crate) const AUDIT: &str = "audit.log";
/// The file that reserves space for when the disk is full.
pub const RESERVE: &str = "store.reserve";
/// The prefix of the files about a damaged store. A number follows, and then `.redb` and `.data` for the old store or
/// `.txt` for its report.
pub const DAMAGED: &str = "store.damaged.";
/// Like [`DAMAGED`], for a store that was removed or replaced while its agent was running.
pub const REMOVED: &str = "store.removed.";
/// The report that a restore leaves for the operator.
pub const RESTORED: &str = "store.restored.txt";
/// The socket on which an agent says whether its disk has stalled.
pub const DISK_SOCKET: &str = "disk.sock";
/// The file that holds the error that ended an agent, if nothing was reading its log.
pub const LAST_ERROR: &str = "agent.error";
const LOCK: &str = "agent.lock";

/// Whether `name` is the store, one of the store's companion files, or a file that only a running agent needs.
pub fn is_working_file(name: &str) -> bool {
    [LOCK, LAST_ERROR, SOCKET_FILE, DISK_SOCKET].contains(&name)
        || name.starts_with("store.")
        || name.starts_with(LOG)
}

/// The path of a store's [data file](DATA).
pub fn data_file(store: &Path) -> PathBuf {
    store.with_extension("data")
}

/// The bytes that the two files of a store take on the disk.
pub fn store_size(store: &Path) -> u64 {
    [store, &data_file(store)].iter().flat_map(|file| file.metadata()).map(|file| file.blocks() * 512).sum()
}

/// The path of a store's sync marker, which records the last commit to be synced.
pub fn sync_marker(store: &Path) -> PathBuf {
    store.with_extension("synced")
}

/// Removes the sync marker of an earlier site in `dir`, which would make a new site appear to have lost its store.
pub fn remove_sync_marker(dir: &Path) {
    let _ = fs::remove_file(sync_marker(&dir.join(STORE)));
}

/// Whether `open` and `named` are the same file, by device and inode.
pub fn is_same(open: &File, named: &Metadata) -> bool {
    open.metadata().is_ok_and(|open| (open.dev(), open.ino()) == (named.dev(), named.ino()))
}

/// Renames a temporary file to `path`, and fails if `path` exists.
///
/// Doing that atomically needs either `RENAME_NOREPLACE` or a hard link. FAT through FUSE and some network file systems
/// have neither, so there the check and the rename are separate steps.
pub fn persist_new(draft: NamedTempFile, path: &Path) -> Result<File, PersistError> {
    match draft.persist_noclobber(path) {
        Err(failed) if path.symlink_metadata().is_ok() => {
            Err(PersistError { error: io::ErrorKind::AlreadyExists.into(), ..failed })
        }
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => failed.file.persist(path),
        persisted => persisted,
    }
}

/// The folder that contains `path`. For a bare file name this is `.`.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Options for writing a file that only its owner can read.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

/// Advises the system to drop a part of a file from its cache. Pages that are not yet on the disk stay, but the system
/// starts to write them.
#[cfg(target_os = "linux")]
pub fn drop_cached(file: &File, bytes: Range<u64>) {
    let length = (bytes.end - bytes.start).try_into().ok();
    let _ = rustix::fs::fadvise(file, bytes.start, length, rustix::fs::Advice::DontNeed);
}

/// Does nothing, because only Linux takes this advice.
#[cfg(not(target_os = "linux"))]
pub fn drop_cached(_: &File, _: Range<u64>) {}

/// Makes the name of a new file or folder durable, by syncing the folder that contains it.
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

/// Writes a private file atomically: a crash leaves either the old contents or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{}.new", std::process::id()));
    let write = || {
        let mut file = private().create(true).truncate(true).open(&draft)?;
        file.write_all(bytes).and_then(|()| file.sync_all())?;
        fs::rename(&draft, path).and_then(|()| sync_name(path))
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Writes the files of a new site in `dir`. On an error, none of them is left.
pub(crate) fn create_site(dir: &Path, files: &[(&str, String)]) -> Result<(), SiteError> {
    check_unused(dir)?;
    write_site(dir, files)
}

/// As [`create_site`], for a folder that already holds the mesh key.
pub(crate) fn create_site_beside_key(dir: &Path, files: &[(&str, String)]) -> Result<(), SiteError> {
    check_lacks(dir, &[SITE_KEY, STORE, CONFIG])?;
    write_site(dir, files)
}

fn write_site(dir: &Path, files: &[(&str, String)]) -> Result<(), SiteError> {
    create_folder(dir).map_err(SiteError::io("create the folder", dir))?;
    remove_sync_marker(dir);
    // These would be those of an earlier site, whose key and config have been deleted.
    [PAPERS, FLEET, LAST_GOOD_CONFIG].iter().for_each(|name| drop(fs::remove_file(dir.join(name))));
    for (done, (name, text)) in files.iter().enumerate() {
        let path = dir.join(name);
        if let Err(error) = write_new(&path, text) {
            files[..done].iter().for_each(|(name, _)| drop(fs::remove_file(dir.join(name))));
            return Err(SiteError::io("write", &path)(error));
        }
    }
    Ok(())
}

/// Checks that `dir` holds a site. Its key may be elsewhere, so a config is enough.
pub fn check_is_site(dir: &Path) -> Result<(), SiteError> {
    let exists = |name| dir.join(name).try_exists().map_err(SiteError::io("read", &dir.join(name)));
    if exists(SITE_KEY)? || exists(CONFIG)? { Ok(()) } else { Err(SiteError::NoSite(dir.into())) }
}

/// Checks that `dir` holds no part of a site.
pub fn check_unused(dir: &Path) -> Result<(), SiteError> {
    check_lacks(dir, &[SITE_KEY, MESH_KEY, STORE, CONFIG])
}

fn check_lacks(dir: &Path, files: &[&'static str]) -> Result<(), SiteError> {
    let found = files.iter().copied().find(|file| dir.join(file).exists());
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

/// Syncs a folder's name, if permitted. This user may be able to enter or write to the parent without reading it.
fn sync_folder_name(dir: &Path) -> io::Result<()> {
    match sync_name(dir) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        synced => synced,
    }
}

/// Creates a site's folder, and makes it private if it is empty.
pub fn create_folder(dir: &Path) -> io::Result<()> {
    create_folders(dir, 0o700)?;
    // A folder that is not empty may be shared, as /tmp is, so it keeps its mode. The change also fails on a volume
    // that another user owns. Either way, each file is private by itself.
    if fs::read_dir(dir)?.next().is_none() {
        let _ = fs::set_permissions(dir, Permissions::from_mode(0o700));
    }
    // Sync even a folder that already existed, because whoever created it may not have done so.
    sync_folder_name(dir)
}

/// Locks the folder against other commands that change it, until the returned file is closed.
pub(crate) fn lock_folder(dir: &Path) -> Result<File, SiteError> {
    File::open(dir).and_then(|folder| folder.lock().map(|()| folder)).map_err(SiteError::io("lock", dir))
}

/// Locks `dir` against other agents, until the returned file is closed or the process ends.
///
/// This waits up to a second for the lock, since a script may start an agent while the last one is still exiting.
pub async fn lock(dir: &Path) -> Result<File, SiteError> {
    let path = dir.join(LOCK);
    let mut file = private().create(true).open(&path).map_err(SiteError::io("open", &path))?;
    for _ in 0..50 {
        match file.try_lock() {
            Ok(()) => {
                // The process id only improves an error message, so a full disk must not stop the agent from starting.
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
