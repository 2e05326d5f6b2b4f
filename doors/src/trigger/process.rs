//! Starts a command so that it cannot outlive this process.
//!
//! Each command joins the process group of a guard. The guard is a shell that waits for a pipe from this process to
//! close, which happens however this process ends, and then kills the group.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, ChildStdin, Command};

const SHELL: &str = "/bin/sh";

/// The guard's script. The guard also keeps the command's stdin open until a line signals that the whole body has been
/// written. Otherwise, if this process died, the command could see its input end and mistake part of the body for all
/// of it.
const GUARD: &str = "read -r _ && exec >&- && read -r _; kill -s KILL 0";

/// A script that resets the agent's umask and file limit, and then executes the command. The command is passed as
/// arguments, so the shell never interprets it.
const RESET: &str = "umask 022; [ -z \"$1\" ] || ulimit -S -n \"$1\"; shift; exec \"$@\"";

/// The `$0` of the [`RESET`] script, with which the shell's error messages start.
const RESET_NAME: &str = "waypost-start";

/// A command that runs with the usual umask, and with `open_files` as its limit on open files.
pub(super) fn with_default_limits(argv: &[OsString], open_files: Option<u64>) -> Command {
    let mut command = Command::new(SHELL);
    command
        .args(["-c", RESET, RESET_NAME, &open_files.map(|most| most.to_string()).unwrap_or_default()])
        .args(argv);
    command
}

/// Why a command from [`with_default_limits`] could not be started, if its exit status and stderr show that it was not.
pub(super) fn failure_to_start(status: Option<i32>, stderr: &str) -> Option<&str> {
    let error = stderr.strip_prefix(RESET_NAME).filter(|_| matches!(status, Some(126 | 127)))?;
    error.rsplit(": ").next()
}

/// A guard and its process group. Dropping this kills every process in the group.
pub(super) struct Guard {
    shell: Child,
    pipe: ChildStdin,
    group: Option<Pid>,
}

impl Guard {
    /// Starts a guard. `input` is the writing end of the command's stdin.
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

    /// Tells the guard to close its copy of the command's stdin.
    pub(super) async fn end_input(&mut self) {
        // The write fails only if the guard has been killed, which has closed that copy too.
        let _ = self.pipe.write_all(b"\n").await;
    }

    /// Ends only the guard, so any background processes that the command started keep running.
    pub(super) async fn dismiss(mut self) {
        self.group = None;
        let _ = self.shell.kill().await;
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // This fails only if every process in the group has already exited.
        let _ = self.group.map(|group| kill_process_group(group, Signal::KILL));
    }
}
