//! Backups: one file that holds the files of a site's folder and a snapshot of its store.
//!
//! `waypost backup` and `waypost restore` call this module. The command writes the file, because the agent may be
//! sandboxed to its own folder. A backup or restore that is cancelled leaves no files behind.

mod format;
mod restore;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tempfile::NamedTempFile;
use tokio::task::yield_now;

use self::format::{Entry, Writer};
pub use self::restore::restore;
use crate::driver::store::Dump;
use crate::driver::store::postgres::{self, PostgresError};
use waypost_core::StoreError;
use waypost_site::{Site, SiteError, files};

/// How many bytes of a file are read into memory at a time.
const PIECE_BYTES: u64 = 256 << 10;

/// Why a backup cannot be made or restored. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it and its fields mean")]
pub enum BackupError {
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error("{0:?}: {1}")]
    Store(PathBuf, StoreError),
    #[error("cannot read the store in {0}: {1}")]
    Postgres(String, PostgresError),
    #[error("{0:?} exists, and a backup overwrites nothing; name another file, or remove that one")]
    Exists(PathBuf),
    #[error(
        "the agent in {0:?} is starting or stopping, or another backup is reading its store; try again shortly"
    )]
    Busy(PathBuf),
    #[error("{0:?} is not a waypost backup; name a file that `waypost backup` wrote")]
    Foreign(PathBuf),
    #[error("{0:?} has format {1}, which is newer than this program; upgrade waypost")]
    Newer(PathBuf, u8),
    #[error("{0:?} is cut short, so nothing was restored; copy it again whole, or use an earlier backup")]
    Cut(PathBuf),
    #[error("{0:?} is damaged, so nothing was restored; copy it again, or use an earlier backup")]
    Damaged(PathBuf),
    #[error("{0:?} is in the way of a file from the backup; remove it, or name another folder with --dir")]
    InTheWay(PathBuf),
}

/// What a backup holds.
#[derive(Debug, Default, serde::Serialize)]
pub struct Contents {
    /// The names of the files, other than the store.
    pub files: Vec<String>,
    /// The size of the store's rows, in bytes.
    pub store_bytes: u64,
}

impl Contents {
    /// Whether the backup includes the site's key, without which its messages cannot be read.
    pub fn has_site_key(&self) -> bool {
        self.files.iter().any(|name| name == files::SITE_KEY)
    }
    /// Whether the backup includes the mesh key, with which its holder can impersonate any site of the mesh.
    pub fn has_mesh_key(&self) -> bool {
        self.files.iter().any(|name| name == files::MESH_KEY)
    }
}

/// A backup that is being written. It stays in a temporary file until [`Backup::finish`] renames it.
pub struct Backup {
    dir: PathBuf,
    path: PathBuf,
    draft: NamedTempFile,
    writer: Writer<File>,
    contents: Contents,
}

impl Backup {
    /// Starts a backup of the site in `dir`, to be saved at `path`, and adds every file except the store.
    pub async fn start(dir: &Path, path: &Path) -> Result<Self, BackupError> {
        files::check_is_site(dir)?;
        if path.symlink_metadata().is_ok() {
            return Err(BackupError::Exists(path.into()));
        }
        let create = || {
            let draft = NamedTempFile::with_prefix_in(".waypost-backup-", files::parent(path))?;
            Ok((Writer::new(draft.as_file().try_clone()?)?, draft))
        };
        let (writer, draft) = create().map_err(SiteError::io("write", path))?;
        let mut backup =
            Self { dir: dir.into(), path: path.into(), draft, writer, contents: Contents::default() };
        for name in site_files(dir).map_err(SiteError::io("list", dir))? {
            backup.add_file(name).await?;
        }
        Ok(backup)
    }

    async fn add(&mut self, entry: Entry) -> Result<(), BackupError> {
        self.writer.add(&entry).map_err(SiteError::io("write", &self.path))?;
        // File I/O here is blocking, so without this yield the caller could never cancel the backup.
        yield_now().await;
        Ok(())
    }

    async fn add_file(&mut self, name: String) -> Result<(), BackupError> {
        let path = self.dir.join(&name);
        let unreadable = |error| SiteError::io("read", &path)(error);
        let file = match File::open(&path) {
            // A log may have been rotated since the folder was listed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            file => file.map_err(unreadable)?,
        };
        let metadata = file.metadata().map_err(unreadable)?;
        // Read only the present length, or a file that keeps growing would never end.
        let mut file = file.take(metadata.len());
        let mut next_piece = || {
            let mut piece = Vec::new();
            (&mut file).take(PIECE_BYTES).read_to_end(&mut piece).map(|_| piece).map_err(unreadable)
        };
        let mut piece = next_piece()?;
        // Skip earlier backups in the folder, or each new backup would be twice the size of the last.
        if format::is_backup(&piece) {
            return Ok(());
        }
        self.contents.files.push(name.clone());
        self.add(Entry::File { name, is_executable: metadata.permissions().mode() & 0o100 != 0 }).await?;
        while !piece.is_empty() {
            self.add(Entry::Data(piece.into())).await?;
            piece = next_piece()?;
        }
        Ok(())
    }

    /// Adds the next page of rows that a running agent has read from its store.
    pub async fn add_page(&mut self, page: Bytes) -> Result<(), BackupError> {
        self.contents.store_bytes += page.len() as u64;
        self.add(Entry::Rows(page)).await
    }

    /// Adds the store of a site whose agent is stopped. The folder is locked meanwhile, so no agent can start.
    pub async fn add_store(&mut self) -> Result<(), BackupError> {
        let path = self.dir.join(files::STORE);
        let _lock = files::lock(&self.dir).await.map_err(|error| match error {
            SiteError::Running { dir, .. } => BackupError::Busy(dir),
            error => error.into(),
        })?;
        let unreadable = |error| BackupError::Store(path.clone(), error);
        let dump = match Dump::of(&path).map_err(unreadable)? {
            None => self.dump_database().await?,
            in_folder => in_folder,
        };
        let Some(mut dump) = dump else { return Ok(()) };
        while let Some(page) = dump.next_page().map_err(unreadable)? {
            self.add_page(page).await?;
        }
        Ok(())
    }

    /// Starts a dump of the site's store in PostgreSQL. Returns `None` if the site has no such store.
    async fn dump_database(&self) -> Result<Option<Dump>, BackupError> {
        let site = Site::open_anyway(&self.dir)?.0;
        let Some(database) = site.store_database()? else { return Ok(None) };
        postgres::dump(&site, &database)
            .await
            .map(Some)
            .map_err(|error| BackupError::Postgres(database.to_string(), error))
    }

    /// Syncs the backup and gives it its final name.
    pub async fn finish(mut self) -> Result<Contents, BackupError> {
        self.add(Entry::End).await?;
        let Self { path, draft, contents, .. } = self;
        let name = || {
            draft.as_file().sync_all()?;
            files::persist_new(draft, &path)?;
            files::sync_name(&path)
        };
        match name() {
            Err(error) if io::Error::kind(&error) == io::ErrorKind::AlreadyExists => {
                Err(BackupError::Exists(path))
            }
            named => Ok(named.map(|()| contents).map_err(SiteError::io("write", &path))?),
        }
    }
}

/// Lists the regular files in a site's folder, and symbolic links to regular files. The store and the agent's working
/// files are left out.
fn site_files(dir: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.path().is_file() {
            let unnamable =
                |name| io::Error::other(format!("the name {name:?} is not UTF-8; rename that file"));
            names.push(entry.file_name().into_string().map_err(unnamable)?);
        }
    }
    names.retain(|name| !files::is_working_file(name));
    names.sort();
    Ok(names)
}
