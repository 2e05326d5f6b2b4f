//! Starting a command so that it cannot outlive this process.
//!
//! Each command joins the process group of a guard. The guard is a shell that waits for a pipe from this process to
//! close, as it does however this process ends, and then kills the group.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStdin, Command};

const SHELL: &str = "/bin/sh";

/// The guard also holds the command's input open, until a line says that all of it has been written. Otherwise a command
/// could see its input end at the death of this process, and take a part of the body for the whole.
const GUARD: &str = "read -r _ && exec >&- && read -r _; kill -s KILL 0";

/// Undoes the settings that are meant for the agent alone, and then becomes the command. The words of the command are
/// arguments of this script, and no part of it.
const RESET: &str = "umask 022; [ -z \"$1\" ] || ulimit -S -n \"$1\"; shift; exec \"$@\"";

/// What that script calls itself in its errors.
const RESET_NAME: &str = "waypost-start";

/// A command that runs with the usual umask, and with `open_files` as its limit on open files.
pub(super) fn with_usual_limits(words: &[OsString], open_files: Option<u64>) -> Command {
    let mut command = Command::new(SHELL);
    command
        .args(["-c", RESET, RESET_NAME, &open_files.map(|most| most.to_string()).unwrap_or_default()])
        .args(words);
    command
}

/// Why such a command could not be started, if its status and its stderr show that it was not.
pub(super) fn failure_to_start(status: Option<i32>, stderr: &str) -> Option<&str> {
    let error = stderr.strip_prefix(RESET_NAME).filter(|_| matches!(status, Some(126 | 127)))?;
    error.rsplit(": ").next()
}

/// A guard and its process group. Dropping it kills them all.
pub(super) struct Guard {
    shell: Child,
    pipe: ChildStdin,
    group: Option<Pid>,
}

impl Guard {
    /// `input` is the writing end of the command's stdin.
    pub(super) fn start(input: OwnedFd) -> io::Result<Self> {
        let mut shell = Command::new(SHELL);
        shell.args(["-c", GUARD]).env_clear().stdin(Stdio::piped()).stdout(input).stderr(Stdio::null());
        let mut shell = shell.process_group(0).spawn()?;
        let group = shell.id().and_then(|id| Pid::from_raw(id.cast_signed()));
        Ok(Self { pipe: shell.stdin.take().expect("its stdin is piped"), shell, group })
    }

    /// Starts a command in the guard's group.
    pub(super) fn spawn(&self, mut command: Command) -> io::Result<Child> {
        command.process_group(Pid::as_raw(self.group)).spawn()
    }

    /// Lets the command's input end.
    pub(super) async fn end_input(&mut self) {
        // It fails only if the guard has been killed, which has closed the input too.
        let _ = self.pipe.write_all(b"\n").await;
    }

    /// Ends the guard alone. What the command has left running in the background lives on.
    pub(super) async fn dismiss(mut self) {
        self.group = None;
        let _ = self.shell.kill().await;
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // It fails only if they have all gone.
        let _ = self.group.map(|group| kill_process_group(group, Signal::KILL));
    }
}
