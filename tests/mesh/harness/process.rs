//! Running a command, with its output in files so that it never blocks and can be read at any time.

use std::ffi::OsStr;
use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use super::wait_until;

/// The `waypost` binary with these arguments, which are split at blanks.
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

    /// Sends stdout there, and not to the file that [`Process::stdout`] reads.
    pub(crate) fn stdout(mut self, to: impl Into<Stdio>) -> Self {
        self.stdout = Some(to.into());
        self
    }

    pub(crate) fn spawn(mut self) -> Process {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        self.command.stdout(self.stdout.unwrap_or_else(|| stdout.reopen().unwrap().into()));
        self.command.stderr(stderr.reopen().unwrap());
        let shown = format!("{:?}", self.command);
        let child = self.command.spawn().unwrap_or_else(|error| panic!("cannot start {shown}: {error}"));
        Process { child, shown, stdout, stderr }
    }

    /// Runs the command to its end.
    #[track_caller]
    pub(crate) fn run(self) -> Finished {
        self.spawn().wait()
    }

    /// Runs the command, which must succeed, and returns its stdout.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        self.run().ok()
    }

    /// Runs the command, which must exit with `status` and have `words` in its stderr.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, words: &str) -> Finished {
        self.run().fails(status, words)
    }
}

/// A running command. Dropping it is `kill -9`.
pub(crate) struct Process {
    child: Child,
    shown: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    /// What it has printed so far.
    pub(crate) fn stdout(&self) -> String {
        text(self.stdout.path())
    }

    /// What it has said so far.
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

    #[track_caller]
    pub(crate) fn wait_to_say(&self, words: &str) {
        wait_until(&format!("{} says {words:?}", self.shown), || self.stderr().contains(words));
    }

    #[track_caller]
    pub(crate) fn wait_for_lines(&self, count: usize) {
        let printed = || self.stdout().matches('\n').count() >= count;
        wait_until(&format!("{} has printed {count} lines", self.shown), printed);
    }

    #[track_caller]
    pub(crate) fn wait(mut self) -> Finished {
        wait_until(&format!("{} ends", self.shown), || !self.is_running());
        Finished {
            status: self.child.wait().unwrap().code(),
            stdout: fs::read(self.stdout.path()).unwrap(),
            stderr: self.stderr(),
            shown: self.shown.clone(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            show_end(&self.shown, &self.stderr());
        }
    }
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Adds the last lines of a log to the report of a failed test.
pub(super) fn show_end(title: &str, log: &str) {
    let lines: Vec<_> = log.lines().collect();
    if !lines.is_empty() {
        eprintln!("--- {title}\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
    }
}

/// A command that has ended.
#[derive(Debug)]
pub(crate) struct Finished {
    /// None if a signal ended it.
    pub(crate) status: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
    shown: String,
}

impl Finished {
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Checks that it succeeded, and returns its stdout.
    #[track_caller]
    pub(crate) fn ok(&self) -> String {
        assert_eq!(self.status, Some(0), "{} said: {}", self.shown, self.stderr);
        self.text()
    }

    /// Checks that it exited with `status`, and has `words` in its stderr.
    #[track_caller]
    pub(crate) fn fails(self, status: i32, words: &str) -> Self {
        assert_eq!(self.status, Some(status), "{} said: {}", self.shown, self.stderr);
        assert!(self.stderr.contains(words), "{} did not say {words:?}, but: {}", self.shown, self.stderr);
        self
    }
}
