//! Locates a site's folder and the agent's Unix socket in it. The agent, the commands and the client all use this, so
//! they agree on the path.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

/// The name of the agent's socket, in the site's folder.
pub const SOCKET_FILE: &str = "agent.sock";

/// The environment variable that names the site's folder.
pub const DIR_VARIABLE: &str = "WAYPOST_DIR";

/// The folder of a system-wide site.
pub const SYSTEM_DIR: &str = "/var/lib/waypost";

/// The site's folder when none is given.
///
/// This is `WAYPOST_DIR` if that is set. Otherwise it is `waypost` in the user's data folder, or `/var/lib/waypost` if
/// only that one exists.
pub fn default_dir() -> PathBuf {
    match std::env::var_os(DIR_VARIABLE) {
        Some(dir) if !dir.is_empty() => dir.into(),
        _ => choose(dirs::data_dir().map(|data| data.join("waypost")), SYSTEM_DIR.into()),
    }
}

fn choose(user: Option<PathBuf>, system: PathBuf) -> PathBuf {
    user.filter(|user| user.exists() || !system.exists()).unwrap_or(system)
}

/// A path with which to bind or connect to the socket in a folder, however long the folder's own path is.
///
/// A socket address holds only about a hundred bytes. For a longer path, this value keeps the folder open and refers to
/// it by its descriptor. Such a path is valid only in this process, and only while this value lives.
#[derive(Debug)]
pub struct SocketPath {
    path: PathBuf,
    _folder: Option<File>,
}

impl SocketPath {
    /// The path of the socket in `dir`. Fails if a folder with a long path cannot be opened.
    pub fn new(dir: impl AsRef<Path>) -> io::Result<Self> {
        let path = dir.as_ref().join(SOCKET_FILE);
        if path.is_file() {
            return Ok(Self { path: follow(&path)?, _folder: None });
        }
        if SocketAddr::from_pathname(&path).is_ok() {
            return Ok(Self { path, _folder: None });
        }
        let folder = File::open(dir)?;
        let short = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
        if !short.is_dir() {
            let cause = "the folder's path is too long for a socket on this system; use a shorter one";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        Ok(Self { path: short.join(SOCKET_FILE), _folder: Some(folder) })
    }
}

/// Reads the socket's real path from a pointer file. An agent leaves such a file on a file system that cannot hold
/// sockets, such as FAT.
fn follow(pointer: &Path) -> io::Result<PathBuf> {
    let (file, mut path) = (File::open(pointer)?, Vec::new());
    (&file).take(4096).read_to_end(&mut path)?;
    let (path, pointer) = (PathBuf::from(OsString::from_vec(path)), file.metadata()?);
    // After a reboot, any user could create a socket at that path. So its folder must belong to a user who could have
    // written the pointer file.
    let owner = path.parent().unwrap_or(&path).symlink_metadata()?.uid();
    let (is_root, is_world_writable) = (owner == 0, pointer.mode() & 0o002 != 0);
    if is_root || owner == pointer.uid() || is_world_writable {
        Ok(path)
    } else {
        Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("{path:?} belongs to another user")))
    }
}

impl AsRef<Path> for SocketPath {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixListener, UnixStream};

    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn a_socket_in_a_deep_folder_is_reached() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("deep".repeat(50));
        std::fs::create_dir(&dir).unwrap();

        let _listener = UnixListener::bind(SocketPath::new(&dir).unwrap()).unwrap();
        assert!(dir.join(SOCKET_FILE).exists());
        UnixStream::connect(SocketPath::new(&dir).unwrap()).unwrap();
    }

    #[test]
    fn system_folder_is_used_only_without_a_user_folder() {
        let root = tempfile::tempdir().unwrap();
        let (user, system) = (root.path().join("user"), root.path().join("system"));
        let chosen = || choose(Some(user.clone()), system.clone());

        assert_eq!(chosen(), user);
        std::fs::create_dir(&system).unwrap();
        assert_eq!(chosen(), system);
        std::fs::create_dir(&user).unwrap();
        assert_eq!(chosen(), user);
    }
}
