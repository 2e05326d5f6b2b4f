//! Creates and removes the agent's Unix sockets.
//!
//! They are in the site's folder, unless its file system cannot hold a socket (FAT, for example). In that case they go
//! in a temporary folder, and `agent.sock` is a plain file that holds the real socket's path, which [`SocketPath`]
//! follows.

use std::fs::{self, Metadata, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::{env, io};

use socket2::{Domain, SockAddr, Socket, Type};
use tempfile::TempDir;
use waypost_mcl::socket::{SOCKET_FILE, SocketPath};
use waypost_site::SiteError;
use waypost_site::files::{self, DISK_SOCKET};

use super::clients::CLIENTS;

/// Owns the files of the agent's sockets, and removes them when dropped.
pub(super) struct LocalSockets {
    dir: PathBuf,
    /// The site's folder at startup. If another folder has replaced it, the sockets there belong to another agent.
    folder: Metadata,
    elsewhere: Option<TempDir>,
}

impl LocalSockets {
    /// Chooses the folder for the sockets, and listens on the socket for [disk stall queries](super::stall). The caller
    /// must hold the folder's lock, so that any existing socket was left by an agent that has died.
    pub(super) fn open(dir: &Path) -> Result<(Self, UnixListener), SiteError> {
        remove_stale(dir);
        let folder = dir.metadata().map_err(SiteError::io("read", dir))?;
        let mut sockets = Self { dir: dir.into(), folder, elsewhere: None };
        let listener = match sockets.listen(DISK_SOCKET) {
            Ok(listener) => listener,
            Err(error) => {
                sockets.move_elsewhere().map_err(|_| error)?;
                sockets.listen(DISK_SOCKET)?
            }
        };
        Ok((sockets, listener))
    }

    fn move_elsewhere(&mut self) -> io::Result<()> {
        remove_sockets(&self.dir);
        let runtime =
            ["RUNTIME_DIRECTORY", "XDG_RUNTIME_DIR"].into_iter().filter_map(env::var_os).map(PathBuf::from);
        let mut builder = tempfile::Builder::new();
        builder.prefix("waypost-").permissions(Permissions::from_mode(0o700));
        let mut made =
            runtime.filter(|place| place.is_absolute()).filter_map(|place| builder.tempdir_in(place).ok());
        let elsewhere = made.next().map_or_else(|| builder.tempdir(), Ok)?;
        files::replace(
            &self.dir.join(SOCKET_FILE),
            elsewhere.path().join(SOCKET_FILE).as_os_str().as_bytes(),
        )?;
        tracing::info!(
            "the site's folder cannot hold a socket, so the agent's sockets are in {:?}",
            elsewhere.path()
        );
        self.elsewhere = Some(elsewhere);
        Ok(())
    }

    /// Listens on a non-blocking socket to which only this user can connect.
    pub(super) fn listen(&self, name: &str) -> Result<UnixListener, SiteError> {
        let dir = self.elsewhere.as_ref().map_or(&*self.dir, TempDir::path);
        let listen = || {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.bind(&SockAddr::unix(SocketPath::new(dir)?.as_ref().with_file_name(name))?)?;
            // Nobody can connect before `listen` is called, so setting the mode here leaves no gap.
            fs::set_permissions(dir.join(name), Permissions::from_mode(0o600))?;
            socket.listen(CLIENTS as i32)?;
            socket.set_nonblocking(true)?;
            Ok(socket.into())
        };
        listen().map_err(SiteError::io("listen on", &dir.join(name)))
    }
}

impl Drop for LocalSockets {
    fn drop(&mut self) {
        let identity = |folder: &Metadata| (folder.dev(), folder.ino());
        if self.dir.metadata().is_ok_and(|folder| identity(&folder) == identity(&self.folder)) {
            remove_sockets(&self.dir);
        }
    }
}

fn remove_sockets(dir: &Path) {
    for name in [SOCKET_FILE, DISK_SOCKET] {
        let _ = fs::remove_file(dir.join(name));
    }
}

/// Removes the sockets that a killed agent left behind, in the site's folder or in a temporary one.
fn remove_stale(dir: &Path) {
    // The folder may be a copy of another site's, in which case `agent.sock` points to a live agent's socket.
    let is_dead = |path: &SocketPath| {
        UnixStream::connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    };
    if dir.join(SOCKET_FILE).is_file()
        && let Some(path) = SocketPath::new(dir).ok().filter(is_dead)
    {
        remove_sockets(files::parent(path.as_ref()));
        let _ = fs::remove_dir(files::parent(path.as_ref()));
    }
    remove_sockets(dir);
}
