//! Telling of a disk that hangs, from a thread that never touches it.
//!
//! The core reports a commit that does not end. But it reads the store on its own thread, and a read that hangs stops
//! it altogether. So this thread logs a stall, and answers on a socket of its own, where `waypost doctor` asks. Whoever
//! connects is sent the seconds for which the disk has stalled, as text, or nothing if it has not.

use std::io::{self, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::timeout;
use waypost_mcl::health::Finding;
use waypost_mcl::socket::SocketPath;
use waypost_site::files::DISK_SOCKET;

use super::store::DiskActivity;

const LOOK_EVERY: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// How long the thread has to answer. It does so at once unless the whole process is stopped.
const PATIENCE: Duration = Duration::from_secs(1);

/// The thread. It ends soon after this is dropped.
pub(super) struct StallWatch {
    _alive: Arc<()>,
}

impl StallWatch {
    pub(super) fn start(listener: UnixListener, disk: DiskActivity) -> io::Result<Self> {
        let alive = Arc::new(());
        let (is_alive, mut was_stalled) = (Arc::downgrade(&alive), false);
        thread::Builder::new().name("stall".into()).spawn(move || {
            while is_alive.strong_count() > 0 {
                let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&LOOK_EVERY));
                let stalled = disk.stalled_for();
                match (std::mem::replace(&mut was_stalled, stalled.is_some()), stalled) {
                    (false, Some(time)) => tracing::error!(
                        "the disk has not answered for {} s; nothing is accepted or delivered until it does",
                        time.as_secs()
                    ),
                    (true, None) => tracing::info!("the disk answers again"),
                    _ => {}
                }
                match listener.accept() {
                    Ok((mut asker, _)) => drop(stalled.map(|time| write!(asker, "{}", time.as_secs()))),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    // With no descriptor to spare, the asker stays in line and `poll` would not wait.
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        })?;
        Ok(Self { _alive: alive })
    }
}

/// Asks the agent in `dir`, if one runs, whether its disk has stalled.
pub async fn ask_about_disk(dir: &Path) -> Option<Finding> {
    let ask = async {
        let (agent, mut seconds) = (SocketPath::new(dir).ok()?, String::new());
        let socket = UnixStream::connect(agent.as_ref().with_file_name(DISK_SOCKET)).await.ok()?;
        socket.take(20).read_to_string(&mut seconds).await.ok()?;
        seconds.parse().ok().map(Duration::from_secs)
    };
    timeout(PATIENCE, ask).await.ok()?.map(waypost_site::checkup::stalled_disk)
}
