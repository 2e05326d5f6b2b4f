//! The agent's log.
//!
//! A separate thread writes the lines to stderr, so a reader that is slow, stopped or gone never blocks the agent. If
//! the agent's final error cannot be written, it is saved in the site's folder and logged at the next start.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write, stderr};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anstream::adapter::strip_bytes;
use rustix::event::{PollFd, PollFlags, poll};
use tracing::Dispatch;
use tracing_subscriber::fmt::MakeWriter;
use waypost_site::spool::Spool;
use waypost_site::{LAST_ERROR, LogFile};

/// The most bytes of lines that are buffered for the reader. Beyond that, the oldest lines are dropped and counted.
const BUFFER_BYTES: usize = 256 << 10;

/// How long a stopping agent waits for its last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static LOG: OnceLock<Log> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    /// Plain text, for people
    Text,
    /// One JSON object on each line, with timestamp, level and message
    Json,
}

struct Log {
    lines: Spool<Vec<u8>>,
    /// The lines for the copy in the site's folder. They have their own thread, so that neither output can hold up the other.
    copies: OnceLock<Spool<Vec<u8>>>,
    format: Format,
    last_error: PathBuf,
}

/// Starts logging to stderr, and installs the panic hook. `dir` is the site's folder.
pub(crate) fn start(format: Format, dir: &Path) -> io::Result<()> {
    let mut output = Output { stderr: duplicate_stderr()?, format, failed: 0 };
    let lines = Spool::new("log", BUFFER_BYTES, move |lines, dropped| output.write(lines, dropped))?;
    let log =
        LOG.get_or_init(|| Log { lines, copies: OnceLock::new(), format, last_error: dir.join(LAST_ERROR) });
    tracing::dispatcher::set_global_default(formatter(format, move || log)).map_err(io::Error::other)?;
    // The default hook would block on the reader, and leave the lines before the panic unwritten.
    std::panic::set_hook(Box::new(|panic| {
        // A door that panics is restarted. Any other panic means a broken invariant, so the whole process aborts.
        if waypost_doors::is_door_thread() {
            return tracing::error!("{}", panic.to_string().escape_debug());
        }
        log.end(Some(&panic.to_string()));
        std::process::abort();
    }));
    if let Ok(error) = fs::read_to_string(&log.last_error) {
        tracing::error!(
            "the previous run of the agent ended with an error that it could not log: {}",
            error.trim_end()
        );
        let _ = fs::remove_file(&log.last_error);
    }
    Ok(())
}

/// Also writes all further lines to the site's own copy of the log, without their colours.
pub(crate) fn copy_to(file: LogFile) -> io::Result<()> {
    // The lines have gone to stderr too, so a folder that cannot take them is no reason to say more.
    let append = move |lines: Vec<Vec<u8>>, _| drop(file.append(strip_bytes(&lines.concat()).into_vec()));
    let copies = Spool::new("log-file", BUFFER_BYTES, append)?;
    LOG.get().map(|log| log.copies.set(copies));
    Ok(())
}

/// Flushes the log, after adding the error that ends the process if there is one. Returns `false` if the log was never
/// started.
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
        let is_written = self.lines.flush(FLUSH_TIMEOUT) || (widen_pipe() && self.lines.flush(FLUSH_TIMEOUT));
        if let Some(copies) = self.copies.get().filter(|copies| !copies.is_stuck_for(FLUSH_TIMEOUT)) {
            copies.flush(FLUSH_TIMEOUT);
        }
        if let Some(error) = error.filter(|_| !is_written || is_reader_gone()) {
            let file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.last_error);
            let _ = file.and_then(|mut file| writeln!(file, "{error}"));
        }
    }

    fn push(&self, line: Vec<u8>) {
        let bytes = line.len();
        self.copies.get().inspect(|copies| copies.push(line.clone(), bytes));
        self.lines.push(line, bytes);
    }
}

/// The formatter writes each line in a single call, so each call queues one whole line.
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
    // By default a failed write is reported on stderr, which could block or panic.
    let builder = tracing_subscriber::fmt().with_writer(writer).with_target(false).log_internal_errors(false);
    match format {
        Format::Text => builder.with_ansi(stderr().is_terminal()).finish().into(),
        Format::Json => builder.json().flatten_event(true).finish().into(),
    }
}

/// Duplicates stderr. The standard handle has a lock, which the log thread would hold while it is blocked.
fn duplicate_stderr() -> io::Result<Stderr> {
    Ok(Stderr(Arc::new(stderr().as_fd().try_clone_to_owned()?.into())))
}

#[derive(Clone)]
struct Stderr(Arc<File>);

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match (&*self.0).write(bytes) {
                // The parent process may have made the pipe non-blocking.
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

/// The state of the thread that writes the log.
struct Output {
    stderr: Stderr,
    format: Format,
    /// How many lines could not be written, and have not yet been reported as dropped.
    failed: u64,
}

impl Output {
    fn write(&mut self, lines: Vec<Vec<u8>>, dropped: u64) {
        let missed = std::mem::take(&mut self.failed) + dropped;
        if missed > 0 {
            // The warning bypasses the buffer, so that it appears where the lines are missing.
            let stderr = self.stderr.clone();
            tracing::dispatcher::with_default(&formatter(self.format, move || stderr.clone()), || {
                tracing::warn!(
                    "{missed} lines of the log were dropped, because stderr was blocked or failed"
                );
            });
        }
        let written = lines.iter().take_while(|line| self.stderr.write_all(line).is_ok()).count();
        // If no line could be written, then the warning was probably not written either.
        let unreported = if written == 0 { missed } else { 0 };
        self.failed = (lines.len() - written) as u64 + unreported;
    }
}

fn is_reader_gone() -> bool {
    let stderr = stderr();
    let mut polled = [PollFd::new(&stderr, PollFlags::OUT)];
    poll(&mut polled, Some(&Default::default())).is_ok()
        && polled[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
}

/// Enlarges a full pipe to fit all buffered lines, so that its reader can still read them after the agent has exited.
#[cfg(target_os = "linux")]
fn widen_pipe() -> bool {
    rustix::pipe::fcntl_setpipe_size(stderr(), 4 * BUFFER_BYTES).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn widen_pipe() -> bool {
    false
}
