//! Detects and reports a stalled disk, from a thread that never uses the disk.
//!
//! The core can report a commit that does not finish. But the core also reads the store on its own thread, and a read
//! that hangs stops it completely. So this thread logs the stall, and answers `waypost doctor` on a socket of its own.
//! A client that connects is sent the length of the stall in seconds, as text, or nothing if there is no stall.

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

const CHECK_EVERY: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// How long to wait for the thread's answer. It answers at once, unless the whole process is stopped.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// Keeps the watching thread alive. The thread ends soon after this is dropped.
pub(super) struct StallWatch {
    _alive: Arc<()>,
}

impl StallWatch {
    pub(super) fn start(listener: UnixListener, disk: DiskActivity) -> io::Result<Self> {
        let alive = Arc::new(());
        let (is_alive, mut was_stalled) = (Arc::downgrade(&alive), false);
        thread::Builder::new().name("stall".into()).spawn(move || {
            while is_alive.strong_count() > 0 {
                let _ = poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&CHECK_EVERY));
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
                    // If descriptors have run out, the connection stays queued and `poll` returns at once, so avoid
                    // spinning.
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
    timeout(ANSWER_TIMEOUT, ask).await.ok()?.map(waypost_site::checkup::stalled_disk)
}
