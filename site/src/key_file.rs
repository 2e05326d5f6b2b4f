//! Finds and reads a site's key, which may be kept outside its folder so that a stolen disk cannot be decrypted.

use std::fs;
use std::path::{Path, PathBuf};

use waypost_config::Config;

use crate::{Identity, SiteError, files, read_key};

/// The site's key as a systemd credential, if the process has been given one.
fn credential() -> Option<PathBuf> {
    let folder = std::env::var_os("CREDENTIALS_DIRECTORY")?;
    Some(Path::new(&folder).join(files::SITE_KEY)).filter(|path| path.exists())
}

fn require(path: PathBuf) -> Result<Identity, SiteError> {
    read_key(&path)?.ok_or(SiteError::NoKey(path))
}

fn is_within(dir: &Path, path: &Path) -> bool {
    path.canonicalize().is_ok_and(|path| dir.canonicalize().is_ok_and(|dir| path.starts_with(dir)))
}

/// Reads the key of the site in `dir`. A site that keeps its key elsewhere must have no key left in its folder.
pub(crate) fn read_identity(dir: &Path, config: &Config) -> Result<Identity, SiteError> {
    let in_folder = dir.join(files::SITE_KEY);
    let [key_file, store_key_file] =
        [&config.key_file, &config.store_key_file].map(|it| it.as_ref().map(|path| dir.join(path)));
    // A trigger inherits its agent's credential, and may run a command for another site.
    let is_own = |credential: &PathBuf| {
        fs::read(&in_folder).map_or(true, |own| fs::read(credential).is_ok_and(|it| it == own))
    };
    // A credential comes before `key_file`, which the agent may be unable to read.
    let elsewhere = credential().filter(is_own).or(key_file);
    let keys = [Some(&in_folder), elsewhere.as_ref(), store_key_file.as_ref()].into_iter().flatten();
    if let Some(left) = keys.filter(|_| elsewhere.is_some()).find(|path| is_within(dir, path)) {
        return Err(SiteError::KeyLeftBehind(left.clone()));
    }
    let store_key = store_key_file.map(require).transpose()?;
    Ok(require(elsewhere.unwrap_or(in_folder))?.with_store_key_of(store_key))
}
