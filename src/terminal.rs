//! Terminal I/O for all commands: results go to stdout, and everything else to stderr. This module also catches Ctrl-C
//! and SIGTERM.

use std::cell::RefCell;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustix::event::{PollFd, PollFlags, poll};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// What a command has printed while it ran inside the agent.
#[derive(Default)]
pub(crate) struct Captured {
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
    most_bytes: usize,
}

thread_local! {
    static CAPTURED: RefCell<Option<Captured>> = const { RefCell::new(None) };
}

/// Runs `work`, and collects what it prints on this thread. Printing more than `most_bytes` to stdout fails.
pub(crate) fn capture<T>(most_bytes: usize, work: impl FnOnce() -> T) -> (T, Captured) {
    CAPTURED.set(Some(Captured { most_bytes, ..Captured::default() }));
    (work(), CAPTURED.take().unwrap_or_default())
}

/// Whether what this thread prints is being collected.
pub(crate) fn is_captured() -> bool {
    CAPTURED.with_borrow(Option::is_some)
}

impl Captured {
    fn print(&mut self, bytes: &[u8]) -> Result<(), Unwritten> {
        if self.stdout.len() + bytes.len() > self.most_bytes {
            // A part of the output must not be mistaken for the whole.
            self.stdout = Vec::new();
            let cause = format!(
                "a command from elsewhere may print at most {}",
                bytesize::ByteSize(self.most_bytes as u64)
            );
            return Err(Unwritten { after: 0, cause: io::Error::other(cause) });
        }
        self.stdout.extend_from_slice(bytes);
        Ok(())
    }
}

/// Prints a line to stderr. A failure is ignored, since a closed stderr is no reason to stop.
pub(crate) fn say(remark: impl Display) {
    let line = format!("{remark}\n");
    CAPTURED.with_borrow_mut(|captured| match captured {
        Some(captured) => captured.stderr += &line,
        None => drop(io::stderr().write_all(line.as_bytes())),
    });
}

/// A progress bar for `size` bytes. It shows if stderr is a terminal, and is cleared when it is dropped.
pub(crate) fn bytes_bar(what: &'static str, size: Option<u64>) -> ProgressBar {
    if is_captured() {
        return ProgressBar::hidden();
    }
    let template = if size.is_some() {
        "{msg} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left"
    } else {
        "{msg} {bytes}, {bytes_per_sec}"
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    size.map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_message(what)
        .with_finish(ProgressFinish::AndClear)
}

/// Escapes the control characters in untrusted text, so that it is safe to print on a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() { shown.extend(character.escape_debug()) } else { shown.push(character) }
    }
    shown
}

/// A write to stdout that did not complete.
#[derive(Debug, thiserror::Error)]
#[error("cannot write to stdout ({cause}); check the pipe or file that the output goes to")]
pub(crate) struct Unwritten {
    /// How many bytes were written before the failure.
    pub(crate) after: usize,
    cause: io::Error,
}

/// Writes to stdout, unbuffered. A slow reader blocks only the caller, not the connection to the agent.
pub(crate) async fn print(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<(), Unwritten> {
    if let Some(printed) = CAPTURED.with_borrow_mut(|it| Some(it.as_mut()?.print(bytes.as_ref()))) {
        return printed;
    }
    let write = move || {
        // The standard handle reports some failures as success, and messages are acknowledged on the strength of this
        // result.
        let stdout = io::stdout().as_fd().try_clone_to_owned();
        let mut stdout = File::from(stdout.map_err(|cause| Unwritten { after: 0, cause })?);
        let (bytes, mut after) = (bytes.as_ref(), 0);
        while after < bytes.len() {
            match stdout.write(&bytes[after..]) {
                Ok(0) => return Err(Unwritten { after, cause: io::ErrorKind::WriteZero.into() }),
                Ok(written) => after += written,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                // The parent process may have made the pipe non-blocking. If `poll` fails, the next write fails too.
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(&stdout, PollFlags::OUT)], None);
                }
                Err(cause) => return Err(Unwritten { after, cause }),
            }
        }
        Ok(())
    };
    tokio::task::spawn_blocking(write).await.expect("writing does not panic")
}

/// Prints `text` and a newline.
pub(crate) async fn print_line(text: impl Display) -> Result<(), Unwritten> {
    print(format!("{text}\n")).await
}

/// Catches Ctrl-C and SIGTERM. Once one of these is created, the signals do not end the process, and none is missed.
pub(crate) struct Interrupt([Signal; 2]);

impl Interrupt {
    pub(crate) fn catch() -> anyhow::Result<Self> {
        let catch = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self([catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    /// Runs `work`, and returns `None` if a signal arrives first.
    pub(crate) async fn unless<T>(&mut self, work: impl IntoFuture<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.next() => None,
            done = work => Some(done),
        }
    }
}
