//! Runs commands as child processes. Their output goes to temporary files, so a child never blocks on a full pipe and a
//! test can read the output at any time.

use std::ffi::OsStr;
use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait_until;

/// A command that runs the `waypost` binary. `arguments` is split at white space.
pub(crate) fn waypost(arguments: &str) -> Invocation {
    Invocation::of(env!("CARGO_BIN_EXE_waypost")).args(arguments.split_whitespace())
}

/// A command that has not been started.
#[must_use]
pub(crate) struct Invocation {
    command: Command,
    stdout: Option<Stdio>,
}

impl Invocation {
    /// A command that runs `program`, with no stdin and without the waypost and proxy settings of the environment.
    pub(crate) fn of(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command.env_remove("WAYPOST_DIR").env_remove("WAYPOST_AGENT").stdin(Stdio::null());
        for proxy in ["ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        Self { command, stdout: None }
    }

    pub(crate) fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub(crate) fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub(crate) fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub(crate) fn current_dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.command.current_dir(dir);
        self
    }

    /// Gives the command these bytes as its whole stdin.
    pub(crate) fn stdin(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes.as_ref()).unwrap();
        file.rewind().unwrap();
        self.command.stdin(file);
        self
    }

    /// Leaves stdin open, for [`Process::input`].
    pub(crate) fn piped(mut self) -> Self {
        self.command.stdin(Stdio::piped());
        self
    }

    /// Redirects stdout to `to`. [`Process::stdout`] then stays empty.
    pub(crate) fn stdout(mut self, to: impl Into<Stdio>) -> Self {
        self.stdout = Some(to.into());
        self
    }

    pub(crate) fn spawn(mut self) -> Process {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        self.command.stdout(self.stdout.unwrap_or_else(|| stdout.reopen().unwrap().into()));
        self.command.stderr(stderr.reopen().unwrap());
        let command_line = format!("{:?}", self.command);
        let child =
            self.command.spawn().unwrap_or_else(|error| panic!("cannot start {command_line}: {error}"));
        Process { child, command_line, stdout, stderr }
    }

    /// Runs the command and waits for it to exit.
    #[track_caller]
    pub(crate) fn run(self) -> Finished {
        self.spawn().wait()
    }

    /// Runs the command, which must succeed, and returns its stdout.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        self.run().ok()
    }

    /// Runs the command, and checks that it exits with `status` and that its stderr contains `fragment`.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, fragment: &str) -> Finished {
        self.run().fails(status, fragment)
    }
}

/// A running command. Dropping it kills the process with SIGKILL.
pub(crate) struct Process {
    child: Child,
    command_line: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// Everything that the process has written to stdout so far.
    pub(crate) fn stdout(&self) -> String {
        text(self.stdout.path())
    }

    /// Everything that the process has written to stderr so far.
    pub(crate) fn stderr(&self) -> String {
        text(self.stderr.path())
    }

    /// The stdin of a [piped](Invocation::piped) command. Dropping it ends the input.
    pub(crate) fn input(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("stdin is piped")
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until the process has written `fragment` to stderr.
    #[track_caller]
    pub(crate) fn wait_for_stderr(&self, fragment: &str) {
        wait_until(&format!("the stderr of {} contains {fragment:?}", self.command_line), || {
            self.stderr().contains(fragment)
        });
    }

    /// Waits until the process has written at least `count` lines to stdout.
    #[track_caller]
    pub(crate) fn wait_for_lines(&self, count: usize) {
        let printed = || self.stdout().matches('\n').count() >= count;
        wait_until(&format!("{} has printed {count} lines", self.command_line), printed);
    }

    /// Waits for the process to exit.
    #[track_caller]
    pub(crate) fn wait(mut self) -> Finished {
        wait_until(&format!("{} exits", self.command_line), || !self.is_running());
        Finished {
            status: self.child.wait().unwrap().code(),
            stdout: fs::read(self.stdout.path()).unwrap(),
            stderr: self.stderr(),
            command_line: self.command_line.clone(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These calls fail only if the process has already exited.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            print_log_tail(&self.command_line, &self.stderr());
        }
    }
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Adds the last lines of a log to the report of a failed test.
pub(super) fn print_log_tail(title: &str, log: &str) {
    let lines: Vec<_> = log.lines().collect();
    if !lines.is_empty() {
        eprintln!("--- {title}\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
    }
}

/// The exit status and output of a command that has exited.
#[derive(Debug)]
pub(crate) struct Finished {
    /// The exit status, or `None` if a signal killed the process.
    pub(crate) status: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
    command_line: String,
}

impl Finished {
    /// The command's stdout, as text.
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Checks that the command succeeded, and returns its stdout.
    #[track_caller]
    pub(crate) fn ok(&self) -> String {
        assert_eq!(self.status, Some(0), "{} said: {}", self.command_line, self.stderr);
        self.text()
    }

    /// Checks that the command exited with `status`, and that its stderr contains `fragment`. A `status` of 0 checks
    /// for a warning from a command that succeeded.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, fragment: &str) -> Self {
        assert_eq!(self.status, Some(status), "{} said: {}", self.command_line, self.stderr);
        assert!(
            self.stderr.contains(fragment),
            "{} did not say {fragment:?}, but: {}",
            self.command_line,
            self.stderr
        );
        self
    }
}
