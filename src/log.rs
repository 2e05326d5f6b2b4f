//! The agent's log. A thread writes it to stderr, so a reader that is slow, stopped or gone never holds the agent up.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write, stderr};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use tracing::Dispatch;
use tracing_subscriber::fmt::MakeWriter;
use waypost_site::LAST_ERROR;
use waypost_site::spool::Spool;

/// The most bytes of lines that wait for the reader. Beyond them the oldest are dropped, and counted.
const WAITING_BYTES: usize = 256 << 10;

/// How long an agent that is ending waits for its last lines to be read.
const PATIENCE: Duration = Duration::from_secs(2);

static LOG: OnceLock<Log> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    /// For people
    Text,
    /// An object on each line, with timestamp, level and message
    Json,
}

struct Log {
    lines: Spool<Vec<u8>>,
    format: Format,
    last_error: PathBuf,
}

/// Sends all that is logged from now on to stderr. `dir` is the site's folder.
pub(crate) fn start(format: Format, dir: &Path) -> io::Result<()> {
    let mut output = Output { stderr: duplicate_stderr()?, format, failed: 0 };
    let lines = Spool::new("log", WAITING_BYTES, move |lines, dropped| output.write(lines, dropped))?;
    let log = LOG.get_or_init(|| Log { lines, format, last_error: dir.join(LAST_ERROR) });
    tracing::dispatcher::set_global_default(formatter(format, move || log)).map_err(io::Error::other)?;
    // The usual hook would wait for the reader, and leave the lines before the panic unwritten.
    std::panic::set_hook(Box::new(|panic| {
        // A door is restarted. Anywhere else, no part of the agent may carry on beside a broken invariant.
        if waypost_doors::is_door_thread() {
            return tracing::error!("{}", panic.to_string().escape_debug());
        }
        log.end(Some(&panic.to_string()));
        std::process::abort();
    }));
    if let Ok(error) = fs::read_to_string(&log.last_error) {
        tracing::error!("the last agent ended while its log was not being read: {}", error.trim_end());
        let _ = fs::remove_file(&log.last_error);
    }
    Ok(())
}

/// Writes out the log, with the error that ends the process if there is one. Returns `false`, and does nothing, if the
/// process has no log.
pub(crate) fn end(error: Option<&str>) -> bool {
    LOG.get().map(|log| log.end(error)).is_some()
}

impl Log {
    fn end(&self, error: Option<&str>) {
        match (error, self.format) {
            (None, _) => {}
            (Some(error), Format::Text) => self.push(format!("error: {error}\n").into()),
            (Some(error), Format::Json) => tracing::error!("{error}"),
        }
        let is_written = self.lines.flush(PATIENCE) || (widen_pipe() && self.lines.flush(PATIENCE));
        if let Some(error) = error.filter(|_| !is_written || is_reader_gone()) {
            let file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.last_error);
            let _ = file.and_then(|mut file| writeln!(file, "{error}"));
        }
    }

    fn push(&self, line: Vec<u8>) {
        let bytes = line.len();
        self.lines.push(line, bytes);
    }
}

/// The formatter writes each line in one call.
impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.into());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn formatter(format: Format, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> Dispatch {
    // A failed write would be reported on stderr, which could wait or panic.
    let builder = tracing_subscriber::fmt().with_writer(writer).with_target(false).log_internal_errors(false);
    match format {
        Format::Text => builder.with_ansi(stderr().is_terminal()).finish().into(),
        Format::Json => builder.json().flatten_event(true).finish().into(),
    }
}

/// The standard handle has a lock, which the thread would hold while it waits.
fn duplicate_stderr() -> io::Result<Stderr> {
    Ok(Stderr(Arc::new(stderr().as_fd().try_clone_to_owned()?.into())))
}

#[derive(Clone)]
struct Stderr(Arc<File>);

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match (&*self.0).write(bytes) {
                // Some parents hand down a pipe that does not block.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], None)?;
                }
                written => return written,
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The thread's end of the log.
struct Output {
    stderr: Stderr,
    format: Format,
    /// The lines that could not be written, and that the log has not yet told of.
    failed: u64,
}

impl Output {
    fn write(&mut self, lines: Vec<Vec<u8>>, dropped: u64) {
        let missed = std::mem::take(&mut self.failed) + dropped;
        if missed > 0 {
            // This line must stand where the others are missing, and not wait behind the later ones.
            let stderr = self.stderr.clone();
            tracing::dispatcher::with_default(&formatter(self.format, move || stderr.clone()), || {
                tracing::warn!("{missed} lines of the log were dropped, because stderr did not take them");
            });
        }
        let written = lines.iter().take_while(|line| self.stderr.write_all(line).is_ok()).count();
        self.failed = (lines.len() - written) as u64 + if written == 0 { missed } else { 0 };
    }
}

fn is_reader_gone() -> bool {
    let stderr = stderr();
    let mut polled = [PollFd::new(&stderr, PollFlags::OUT)];
    poll(&mut polled, Some(&Default::default())).is_ok()
        && polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Makes room in a full pipe for all the lines that wait, so that its reader finds them after the agent has gone.
#[cfg(target_os = "linux")]
fn widen_pipe() -> bool {
    rustix::pipe::fcntl_setpipe_size(stderr(), 4 * WAITING_BYTES).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn widen_pipe() -> bool {
    false
}
