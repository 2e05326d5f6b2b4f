//! Making a site's folder from a backup. All is unpacked and checked in a folder of its own before any file has its
//! place.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;
use tokio::task::yield_now;
use waypost_mcl::wire;
use waypost_site::{SiteError, files, restored};

use super::format::{Entry, Fault, Reader};
use super::{BackupError, Contents};
use crate::core::restored_row;
use crate::driver::store::Load;

/// The files and folders that a restore has made, the last first. Unless it is emptied, dropping it removes them.
struct Made(Vec<PathBuf>);

impl Drop for Made {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| drop(fs::remove_file(path).or_else(|_| fs::remove_dir(path))));
    }
}

/// Makes the site of the backup at `path` in `dir`, which must hold none.
pub async fn restore(dir: &Path, path: &Path) -> Result<Contents, BackupError> {
    files::check_unused(dir)?;
    let file = File::open(path).map_err(SiteError::io("read", path))?;
    let reader = Reader::new(file).map_err(|fault| fault.of(path))?;
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && folder.symlink_metadata().is_err();
    let mut made = Made(dir.ancestors().take_while(is_missing).map(Path::to_owned).collect());
    files::create_folder(dir).map_err(SiteError::io("create the folder", dir))?;
    let stage = TempDir::with_prefix_in(".waypost-restore-", dir).map_err(SiteError::io("write in", dir))?;
    let contents = unpack(reader, path, stage.path()).await?;

    let report = dir.join(files::RESTORED);
    made.0.insert(0, report.clone());
    files::replace(&report, restored::report(stage.path()).as_bytes())
        .map_err(SiteError::io("write", &report))?;
    files::remove_witness(dir);

    // With its key the folder is a site, so that comes last, and once the rest is durable.
    let others = contents.files.iter().map(String::as_str).filter(|name| *name != files::SITE_KEY);
    for name in [files::STORE].into_iter().chain(others).chain([files::SITE_KEY]) {
        let place = dir.join(name);
        if place.symlink_metadata().is_ok() {
            return Err(BackupError::InTheWay(place));
        }
        fs::rename(stage.path().join(name), &place).map_err(SiteError::io("write", &place))?;
        made.0.insert(0, place.clone());
        files::sync_name(&place).map_err(SiteError::io("write", &place))?;
    }
    made.0.clear();
    Ok(contents)
}

async fn unpack(mut reader: Reader, path: &Path, stage: &Path) -> Result<Contents, BackupError> {
    let unwritable = |error| BackupError::Store(files::parent(stage).join(files::STORE), error);
    let failed = |error| SiteError::io("write in", files::parent(stage))(error);
    let mut store = Load::create(&stage.join(files::STORE)).map_err(unwritable)?;
    let (mut contents, mut file) = (Contents::default(), None::<File>);
    loop {
        let entry = reader.next().map_err(|fault| fault.of(path))?;
        if !matches!(entry, Entry::Data(_)) {
            file.take().map_or(Ok(()), |file| file.sync_all()).map_err(failed)?;
        }
        match (entry, &mut file) {
            (Entry::File { name, is_executable }, _) if is_plain(&name) => {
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
            (Entry::End, _) if contents.files.iter().any(|name| name == files::SITE_KEY) => {
                store.add(&wire::encode(&restored_row())).map_err(unwritable)?;
                return store.commit().map(|()| contents).map_err(unwritable);
            }
            _ => return Err(Fault::Damaged.of(path)),
        }
        yield_now().await;
    }
}

/// Whether the name is that of a file in the folder itself.
fn is_plain(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name) && !files::is_working_file(name)
}

impl Fault {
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
    async fn a_name_cannot_lead_out_of_the_folder() {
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
