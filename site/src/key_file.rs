//! Finds and reads a site's key, which may be kept outside its folder so that a stolen disk cannot be decrypted.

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

/// Reads the key of the site in `dir`. A credential comes before `key_file`, which the agent may be unable to read.
pub(crate) fn read_identity(dir: &Path, config: &Config) -> Result<Identity, SiteError> {
    let in_folder = dir.join(files::SITE_KEY);
    let path = match (config.key_file.as_ref().map(|path| dir.join(path)), in_folder.exists()) {
        (Some(elsewhere), true) if elsewhere != in_folder => return Err(SiteError::KeyLeftBehind(in_folder)),
        (_, true) => in_folder,
        (elsewhere, false) => credential().or(elsewhere).unwrap_or(in_folder),
    };
    let store_key = config.store_key_file.as_ref().map(|path| require(dir.join(path))).transpose()?;
    Ok(require(path)?.with_store_key_of(store_key))
}
