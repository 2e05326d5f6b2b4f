//! Rebuilds a site's folder from a backup, for `waypost restore`.
//!
//! The whole backup is unpacked and checked in a staging folder before any file is moved into place.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokio::task::yield_now;
use waypost_mcl::wire;
use waypost_site::{SiteError, files, restored};

use super::format::{Entry, ReadError, Reader};
use super::{BackupError, Contents};
use crate::driver::store::Load;
use waypost_core::restored_row;

/// The files and folders that a restore has created, newest first. Dropping the list removes them, so a restore that
/// succeeds clears it first.
struct CreatedPaths(Vec<PathBuf>);

impl Drop for CreatedPaths {
    fn drop(&mut self) {
        for path in &self.0 {
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}

/// Restores the backup at `path` into `dir`, which must not hold a site already.
pub async fn restore(dir: &Path, path: &Path) -> Result<Contents, BackupError> {
    files::check_unused(dir)?;
    let file = File::open(path).map_err(SiteError::io("read", path))?;
    let reader = Reader::new(file).map_err(|fault| fault.of(path))?;
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && folder.symlink_metadata().is_err();
    let mut created = CreatedPaths(dir.ancestors().take_while(is_missing).map(Path::to_owned).collect());
    files::create_folder(dir).map_err(SiteError::io("create the folder", dir))?;
    let stage = TempDir::with_prefix_in(".waypost-restore-", dir).map_err(SiteError::io("write in", dir))?;
    let contents = unpack(reader, path, stage.path()).await?;

    restored::suspend_tokens(stage.path())?;
    let staged = fs::read_dir(stage.path())
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect::<std::io::Result<Vec<_>>>())
        .map_err(SiteError::io("read", stage.path()))?;

    let report = dir.join(files::RESTORED);
    created.0.insert(0, report.clone());
    files::replace(&report, restored::report().as_bytes()).map_err(SiteError::io("write", &report))?;
    files::remove_sync_marker(dir);

    // A folder counts as a site once it has one of these files, so they are moved last, when the rest is durable.
    let names = staged.iter().filter_map(|name| name.to_str()).filter(|name| !files::is_working_file(name));
    let (last, others): (Vec<_>, Vec<_>) = names.partition(|name| marks_a_site(name));
    for name in [files::STORE].into_iter().chain(others).chain(last) {
        let place = dir.join(name);
        if place.symlink_metadata().is_ok() {
            return Err(BackupError::InTheWay(place));
        }
        fs::rename(stage.path().join(name), &place).map_err(SiteError::io("write", &place))?;
        created.0.insert(0, place.clone());
        files::sync_name(&place).map_err(SiteError::io("write", &place))?;
    }
    created.0.clear();
    Ok(contents)
}

async fn unpack(mut reader: Reader, path: &Path, stage: &Path) -> Result<Contents, BackupError> {
    let unwritable = |error| BackupError::Store(files::parent(stage).join(files::STORE), error);
    let failed = |error| SiteError::io("write in", files::parent(stage))(error);
    let mut store = Load::create(&stage.join(files::STORE)).map_err(unwritable)?;
    let (mut contents, mut file) = (Contents::default(), None::<File>);
    loop {
        let entry = reader.next().map_err(|fault| fault.of(path))?;
        if !matches!(entry, Entry::Data(_))
            && let Some(finished) = file.take()
        {
            finished.sync_all().map_err(failed)?;
        }
        match (entry, &mut file) {
            (Entry::File { name, is_executable }, _) if is_restorable(&name) => {
                let mode = if is_executable { 0o700 } else { 0o600 };
                file = Some(
                    files::private().mode(mode).create_new(true).open(stage.join(&name)).map_err(failed)?,
                );
                contents.files.push(name);
            }
            (Entry::Data(piece), Some(file)) => file.write_all(&piece).map_err(failed)?,
            (Entry::Rows(page), _) => {
                contents.store_bytes += page.len() as u64;
                store.add(&page).map_err(unwritable)?;
            }
            (Entry::End, _) if contents.files.iter().any(|name| marks_a_site(name)) => {
                store.add(&wire::encode(&restored_row())).map_err(unwritable)?;
                return store.commit().map(|()| contents).map_err(unwritable);
            }
            _ => return Err(ReadError::Damaged.of(path)),
        }
        yield_now().await;
    }
}

fn marks_a_site(name: &str) -> bool {
    [files::SITE_KEY, files::CONFIG].contains(&name)
}

/// Whether a backup may restore a file called `name`: the name has no folder part, and is not a working file.
fn is_restorable(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name) && !files::is_working_file(name)
}

impl ReadError {
    fn of(self, path: &Path) -> BackupError {
        match self {
            Self::Io(error) => SiteError::io("read", path)(error).into(),
            Self::Foreign => BackupError::Foreign(path.into()),
            Self::Newer(version) => BackupError::Newer(path.into(), version),
            Self::Cut => BackupError::Cut(path.into()),
            Self::Damaged => BackupError::Damaged(path.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::format::Writer;
    use super::*;

    #[tokio::test]
    async fn file_name_in_a_backup_cannot_escape_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let (dir, path) = (root.path().join("site"), root.path().join("backup"));
        for name in ["../../outside", &format!("{}/outside", root.path().display()), "..", "", files::STORE] {
            let mut writer = Writer::new(File::create(&path).unwrap()).unwrap();
            for name in [files::SITE_KEY, name] {
                writer.add(&Entry::File { name: name.into(), is_executable: false }).unwrap();
            }
            writer.add(&Entry::End).unwrap();
            assert!(matches!(restore(&dir, &path).await, Err(BackupError::Damaged(_))), "{name}");
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
        }
    }
}
