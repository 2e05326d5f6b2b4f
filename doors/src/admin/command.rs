//! A command that an admin site sends with `waypost --on`, its output, and the handler that runs it.

use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_config::spelling::nearest;
use waypost_mcl::access::{AuditKind, Grant};
use waypost_mcl::administration::{MemberState, MemberStatus, Task};
use waypost_mcl::{Client, Delivery, Error, Message, MessageId, Poller, SiteName, wire};
use waypost_site::{AuditLog, Site};

use super::{Administration, read_reply, task_in};
use crate::body;
use crate::delivery::{Attempt, Handler};
use crate::door::{Context, blocking};

/// The most bytes that a command may print.
pub const OUTPUT_BYTES: usize = body::MAX_REPLY as usize;

/// How far the clocks of two sites may differ before a command seems older than it is.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(300);

/// A command for another site.
#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    /// The words after `waypost`.
    pub args: Vec<String>,
    /// The age at which the command is no longer run.
    pub ttl: Duration,
}

impl Task for Command {
    const QUEUE: &'static str = "commands";

    fn describe(&self) -> String {
        self.args.join(" ")
    }
}

impl Command {
    /// Stores the command for a site. The client must be an administrator.
    pub async fn send(&self, client: &Client, appointment: &Bytes, site: &SiteName) -> Result<Poller, Error> {
        // An operator should hear at once that this site has no space, and so is not made to wait for some.
        client.order(appointment, site, self.clone(), Some(self.ttl)).timeout(Duration::from_secs(10)).await
    }
}

/// Checks that a site which is named explicitly can be sent a command. The error says why not.
pub fn check_site(members: &[MemberStatus], site: &SiteName) -> Result<(), String> {
    match members.binary_search_by_key(&site, |member| &member.site).map(|at| &members[at]) {
        Ok(member) if member.state == MemberState::Revoked => Err(format!("\"{site}\" has been revoked")),
        Ok(member) if !member.has_queues() => {
            Err(format!("\"{site}\" is a client or may only relay, so it runs no commands"))
        }
        Ok(member) if member.is_old => {
            Err(format!("\"{site}\" runs release 0.1.0, which runs no commands; upgrade it first"))
        }
        Ok(_) => Ok(()),
        Err(_) => Err(match nearest(site.as_str(), members.iter().map(|member| member.site.as_str())) {
            Some(right) => format!("no site is known as \"{site}\"; did you mean \"{right}\"?"),
            None => format!("no site is known as \"{site}\"; see `waypost members`"),
        }),
    }
}

/// What a command has printed, and its exit status.
#[derive(Default, Serialize, Deserialize)]
pub struct Output {
    /// The exit status.
    pub exit: u8,
    /// The results.
    pub stdout: Bytes,
    /// The remarks and the error.
    pub stderr: String,
}

impl Output {
    /// Waits up to `timeout` for the output of a command that has been sent. Returns `None` if it has not come.
    pub async fn wait(client: &Client, id: &MessageId, timeout: Duration) -> Result<Option<Self>, Error> {
        match client.poller(id.clone()).wait().timeout(timeout).await {
            Err(Error::TimedOut) => Ok(None),
            reply => read_reply(client, &reply?.content).await.map(Some),
        }
    }
}

/// For whom the agent runs a command.
#[derive(Clone)]
pub enum Actor {
    /// An admin site.
    Site(SiteName),
    /// The holder of the site's `http.token`.
    Owner,
    /// The holder of a named token, who can do only what the agent lets that token do.
    Token(Grant),
}

impl Actor {
    /// The actor's name in the audit log.
    pub fn name(&self) -> String {
        match self {
            Self::Site(site) => format!("site {site}"),
            Self::Owner => waypost_site::HTTP_TOKEN.into(),
            Self::Token(grant) => grant.who.clone(),
        }
    }
}

impl Administration {
    /// Runs a command at this site.
    pub(crate) async fn run(&self, dir: &Path, actor: Actor, args: Vec<String>) -> Output {
        let (run_command, dir) = (self.run_command, dir.to_owned());
        blocking(move || run_command(&dir, actor, &args)).await
    }
}

pub(super) struct Commands {
    dir: PathBuf,
    audit: AuditLog,
    administration: Administration,
}

impl Commands {
    pub(super) fn new(site: &Site, context: &Context) -> Self {
        let administration = context.host.administration.clone();
        Self { dir: site.dir().into(), audit: site.audit().clone(), administration }
    }
}

impl Handler for Commands {
    async fn attempt(&self, client: &Client, delivery: &Delivery) -> Attempt {
        let Message { id, sent, .. } = delivery.message();
        let actor = Actor::Site(id.origin().clone());
        let command = match task_in(client, delivery).and_then(|command| check_age(command, *sent)) {
            Ok(command) => command,
            Err(why) => {
                self.audit.write(AuditKind::Refusal, &actor.name(), &format!("command {id}: {why}"));
                return Attempt::Rejected(why);
            }
        };
        self.audit.write(AuditKind::Action, &actor.name(), &format!("command {id}: {}", command.describe()));
        let output = wire::encode(&self.administration.run(&self.dir, actor, command.args).await);
        let size = output.len() as u64;
        match body::take(client, Cursor::new(output), Some(size)).await {
            Ok(reply) => Attempt::Done(reply),
            Err(error) => Attempt::Rejected(format!("the command was run, but its output is lost: {error}")),
        }
    }

    fn may_repeat(&self, _: &Message) -> bool {
        false
    }
}

/// The core lets a message expire late if it cannot tell how long a site was off, so a command is also judged by its date.
fn check_age(command: Command, sent: SystemTime) -> Result<Command, String> {
    match sent.elapsed().unwrap_or_default() {
        age if age > command.ttl.saturating_add(CLOCK_TOLERANCE) => Err(format!(
            "the command was not run, because it was {} old by this site's clock; send it again, with a longer --ttl",
            humantime::format_duration(Duration::from_secs(age.as_secs()))
        )),
        _ => Ok(command),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn command_is_refused_once_its_date_is_older_than_its_ttl_and_the_tolerance() {
        let command = Command { args: vec!["status".into()], ttl: Duration::from_secs(3600) };
        let is_run = |sent| check_age(command.clone(), sent).is_ok();
        let (now, minutes) = (SystemTime::now(), |count: u64| Duration::from_secs(60 * count));
        assert!(is_run(now - minutes(64)) && is_run(now + minutes(600)));
        assert!(!is_run(now - minutes(66)));
    }
}
