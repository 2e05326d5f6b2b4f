//! Runs a command for one message, and turns its exit status into the result of the attempt. The message reaches the
//! command on stdin and in the environment, never as an argument.

use std::ffi::OsString;
use std::future::pending;
use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::process::{ExitStatus, Stdio};

use futures_util::{FutureExt, StreamExt};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, ChildStderr, Command};
use tokio_util::sync::CancellationToken;
use waypost_mcl::socket::DIR_VARIABLE;
use waypost_mcl::{Client, Delivery, Error};

use super::process::{self, Guard};
use super::{environment, output};
use crate::body::{self, MAX_REPLY, PreparedBody};
use crate::delivery::{Attempt, Handler, Outage};

/// The exit status with which a command rejects a message: `EX_DATAERR` in sysexits.
const REJECT: i32 = 65;

/// The exit status with which a command asks to be run again later: `EX_TEMPFAIL` in sysexits.
const TEMPFAIL: i32 = 75;

/// How many bytes from the end of a command's stderr are kept to explain its failure.
const STDERR_KEPT: usize = 400;

/// A program and its arguments.
pub struct Program {
    argv: Vec<OsString>,
    /// The site's folder and the original limit on open files, if the agent runs the program as a trigger.
    agent: Option<(PathBuf, Option<u64>)>,
}

impl Program {
    /// A program for `waypost serve`. It inherits this process's working folder and limits, and its stderr is passed
    /// through.
    pub fn foreground(argv: Vec<OsString>) -> Self {
        Self { argv, agent: None }
    }

    pub(super) fn for_trigger(argv: Vec<OsString>, site_dir: PathBuf, open_files: Option<u64>) -> Self {
        Self { argv, agent: Some((site_dir, open_files)) }
    }

    fn command(&self) -> Command {
        let Some((dir, open_files)) = &self.agent else {
            let mut command = Command::new(&self.argv[0]);
            command.args(&self.argv[1..]);
            return command;
        };
        let mut command = process::with_default_limits(&self.argv, *open_files);
        command
            .current_dir(dir)
            .env(DIR_VARIABLE, dir)
            .env_remove("WAYPOST_AGENT")
            .env_remove("NOTIFY_SOCKET");
        command
    }

    fn start(&self, delivery: &Delivery) -> io::Result<(Guard, Child, pipe::Sender)> {
        let (stdin, input) = io::pipe()?;
        let (guard, mut command) = (Guard::start(input.try_clone()?.into())?, self.command());
        environment::describe(&mut command, delivery);
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = guard.spawn(command)?;
        Ok((guard, child, pipe::Sender::from_owned_fd(input.into())?))
    }

    fn cannot_start(&self, cause: impl std::fmt::Display) -> Attempt {
        let program = &self.argv[0];
        Attempt::Outage(Outage::down(format!(
            "cannot start {program:?} ({cause}); check its path and permissions"
        )))
    }

    /// Reads a command's stderr, and returns the end of it.
    async fn read_stderr(&self, stderr: ChildStderr, exited: CancellationToken) -> String {
        let (mut pieces, mut end) = (pin!(output::until_exit(stderr, exited)), Vec::new());
        while let Some(Ok(piece)) = pieces.next().await {
            if self.agent.is_none() {
                // Write errors are ignored, so that the command does not fail when our stderr is closed.
                let mut ours = tokio::io::stderr();
                let _ = ours.write_all(&piece).await.and(ours.flush().await);
            }
            end.extend_from_slice(&piece);
            end.drain(..end.len().saturating_sub(STDERR_KEPT));
        }
        String::from_utf8_lossy(end.trim_ascii()).into_owned()
    }

    fn classify(&self, status: ExitStatus, reply: PreparedBody, stderr: &str) -> Attempt {
        if let Some(cause) = process::failure_to_start(status.code(), stderr).filter(|_| self.agent.is_some())
        {
            return self.cannot_start(cause.escape_debug());
        }
        let ended = match status.code() {
            Some(code) => format!("the command exited with status {code}"),
            None => format!("the command was ended by {status}"),
        };
        // The reason goes into logs and tables, so it is kept to one line.
        let said = stderr.replace(char::is_control, " ");
        let why = if said.is_empty() { ended } else { format!("{ended}, saying: {said}") };
        match status.code() {
            Some(0) => Attempt::Done(reply),
            Some(REJECT) => Attempt::Rejected(why),
            Some(TEMPFAIL) => Attempt::Outage(Outage::busy(why, None)),
            _ => Attempt::Failed(why),
        }
    }
}

impl Handler for Program {
    async fn attempt(&self, client: &Client, delivery: &Delivery) -> Attempt {
        let (mut guard, mut child, input) = match self.start(delivery) {
            Ok(started) => started,
            Err(cause) => return self.cannot_start(cause),
        };
        let exited = CancellationToken::new();
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let stdout = body::at_most(MAX_REPLY, output::until_exit(stdout, exited.clone()));
        let reply = async {
            match delivery.message().reply_to {
                Some(_) => body::take(client, stdout, None).await,
                None => body::discard(stdout).await,
            }
        };
        let status = async { child.wait().await.inspect(|_| exited.cancel()).map_err(body::unreadable) };
        let finish =
            async { tokio::try_join!(status, reply, self.read_stderr(stderr, exited.clone()).map(Ok)) };
        // Input and output run concurrently, or a command that prints before it has read everything would deadlock.
        let finished = tokio::select! {
            error = feed(input, &mut guard, delivery) => Err(error),
            finished = finish => finished,
        };
        match finished {
            Ok((status, reply, stderr)) => {
                guard.dismiss().await;
                self.classify(status, reply, &stderr)
            }
            Err(error) if body::is_too_large(&error) => Attempt::Rejected(format!(
                "the command printed more than a reply may hold ({MAX_REPLY} bytes)"
            )),
            Err(error) => Attempt::Failed(error.to_string()),
        }
    }
}

/// Writes the body to the command's stdin, and closes it. The future completes only if the body cannot be read.
async fn feed(mut input: pipe::Sender, guard: &mut Guard, delivery: &Delivery) -> Error {
    let mut pieces = delivery.download();
    while let Some(piece) = pieces.next().await {
        match piece {
            // A command need not read its input.
            Ok(piece) if input.write_all(&piece).await.is_err() => break,
            Ok(_) => {}
            Err(error) => return error,
        }
    }
    drop(input);
    guard.end_input().await;
    pending().await
}
