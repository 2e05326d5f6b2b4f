//! `waypost --on SITES COMMAND`: sends a command to other sites, and prints what they answer. `served.rs` has the other end.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::bail;
use bytes::Bytes;
use clap::ArgMatches;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use waypost_config::units::duration;
use waypost_doors::admin::command::{Command, Output, check_site};
use waypost_mcl::administration::{MemberState, MemberStatus};
use waypost_mcl::{Client, Error, Failure, MessageId, SiteName, Which};

use super::Target;
use super::connection::Wait;
use super::selector::Sites;
use crate::exit::Exit;
use crate::terminal::{Interrupt, print, print_line, printable, say};

/// How long the answers are awaited, unless `--timeout` is given.
const TIMEOUT: Duration = Duration::from_secs(30);

/// How long a command may take to reach its site, unless `--ttl` is given.
const TTL: Duration = Duration::from_hours(24);

/// How many sites are sent the command, or are polled, at a time.
const AT_ONCE: usize = 256;

/// The options that have a command run at other sites.
#[derive(clap::Args)]
pub(crate) struct Remote {
    /// Run the command at these sites: a name, names with commas, a pattern such as 'shop-*', list:NAME or all
    #[arg(long, global = true, value_name = "SITES", display_order = 102)]
    on: Option<Sites>,
    /// With --on, before the command: do not run it at a site that it takes longer than this to reach [default: 1d]
    #[arg(id = "remote_ttl", long = "ttl", value_name = "D", value_parser = duration, display_order = 103)]
    ttl: Option<Duration>,
    /// With --on, before the command: wait this long for the answers [default: the command's own --timeout, else 30s]
    #[arg(id = "remote_timeout", long = "timeout", value_name = "D", value_parser = duration, display_order = 104)]
    timeout: Option<Duration>,
    /// With --on, before the command: print an id for `waypost poll` instead of waiting
    #[arg(id = "remote_async", long = "async", conflicts_with = "remote_timeout", display_order = 105)]
    detach: bool,
}

/// What has become of the command at one site.
struct Outcome {
    site: SiteName,
    id: Option<MessageId>,
    /// The output, or `None` if the site has not answered.
    output: Option<Output>,
}

impl Remote {
    /// Runs a command here, or at the sites that `--on` names.
    pub(crate) async fn run(
        self,
        command: super::Command,
        target: &Target,
        matches: &ArgMatches,
    ) -> anyhow::Result<()> {
        let Some(sites) = &self.on else {
            if self.ttl.is_some() || self.timeout.is_some() || self.detach {
                let why =
                    "--ttl, --timeout and --async stand before the command only with --on; put them after it";
                return Err(Exit::Usage.because(why));
            }
            return command.run(target).await;
        };
        target.check()?;
        command.check_may_be_served()?;
        let own =
            std::iter::successors(Some(matches), |it| Some(it.subcommand()?.1)).last().unwrap_or(matches);
        let timeout = self.timeout.or(own.try_get_one("timeout").ok().flatten().copied()).unwrap_or(TIMEOUT);
        let wants_json = own.try_get_one("json").ok().flatten() == Some(&true);
        let command =
            Command { args: command_words(std::env::args_os().skip(1))?, ttl: self.ttl.unwrap_or(TTL) };

        let send = async |client: &Client| {
            let (appointment, members) = (client.appointment().await?, client.members().await?);
            let chosen = choose(client, sites, &members).await?;
            let mut outcomes = send_to(client, &appointment, &command, chosen).await;
            if !self.detach {
                Interrupt::catch()?.unless(collect(client, &mut outcomes, timeout)).await;
            }
            Ok(outcomes)
        };
        let mut outcomes = Wait { timeout: Some(TIMEOUT) }.connected(&target.administering(), send).await?;
        if sites.is_one_name() {
            return self.show_one(outcomes.remove(0), target).await;
        }
        if wants_json {
            print_line(Value::from_iter(outcomes.iter().map(as_json))).await?;
        } else {
            self.show_all(&outcomes, target).await?;
        }
        self.conclude(&outcomes)
    }

    async fn show_one(&self, Outcome { site, id, output }: Outcome, target: &Target) -> anyhow::Result<()> {
        match (output, id) {
            (Some(output), _) => show(output).await,
            (None, Some(id)) if self.detach => Ok(print_line(id).await?),
            (None, id) => {
                Err(Exit::NothingYet.because(format!("\"{site}\" {}", unanswered(id.as_ref(), target))))
            }
        }
    }

    async fn show_all(&self, outcomes: &[Outcome], target: &Target) -> anyhow::Result<()> {
        for Outcome { site, id, output } in outcomes {
            match (output, id) {
                (None, Some(id)) if self.detach => print_line(format!("{site} {id}")).await?,
                (None, id) => say(format!("{site}: {}", unanswered(id.as_ref(), target))),
                (Some(Output { stdout, stderr, .. }), _) => {
                    if !stdout.is_empty() {
                        print_line(format!("== {site}\n{}\n", lines_of(&String::from_utf8_lossy(stdout))))
                            .await?;
                    }
                    stderr.lines().for_each(|line| say(format!("{site}: {}", printable(line))));
                }
            }
        }
        Ok(())
    }

    fn conclude(&self, outcomes: &[Outcome]) -> anyhow::Result<()> {
        let count = |is: fn(&Outcome) -> bool| outcomes.iter().filter(|it| is(it)).count();
        let failures = count(|it| it.output.as_ref().is_some_and(|output| output.exit != 0));
        match (failures, count(|it| it.output.is_none()), outcomes.len()) {
            (0, silent, _) if silent == 0 || self.detach => Ok(()),
            (0, silent, all) => {
                Err(Exit::NothingYet.because(format!("{silent} of {all} sites have not answered yet")))
            }
            (_, _, all) => bail!("the command failed at {failures} of {all} sites"),
        }
    }
}

/// The sites to send the command to. A pattern leaves out those that could not run it soon, and says so.
async fn choose(client: &Client, sites: &Sites, members: &[MemberStatus]) -> anyhow::Result<Vec<SiteName>> {
    let mut chosen = sites.names(client).await?;
    chosen.iter().try_for_each(|site| check_site(members, site)).map_err(|why| Exit::Error.because(why))?;
    let matching = members.iter().filter(|member| member.has_queues() && sites.matches(&member.site));
    let (able, unable): (Vec<_>, Vec<_>) = matching.partition(|it| can_run_commands(it));
    if let Some(MemberStatus { site, .. }) = unable.first() {
        let count = unable.len();
        say(format!(
            "warning: {count} sites, such as \"{site}\", are left out: they have not joined, or run release 0.1.0"
        ));
    }
    chosen.extend(able.into_iter().map(|member| member.site.clone()));
    if chosen.is_empty() {
        bail!("no site that has joined matches --on; check it against `waypost members`");
    }
    Ok(chosen.into_iter().collect())
}

async fn send_to(
    client: &Client,
    appointment: &Bytes,
    command: &Command,
    sites: Vec<SiteName>,
) -> Vec<Outcome> {
    let send = async |site: SiteName| match command.send(client, appointment, &site).await {
        Ok(poller) => Outcome { site, id: Some(poller.id().clone()), output: None },
        Err(error) => Outcome { site, id: None, output: Some(failed(error)) },
    };
    stream::iter(sites).map(send).buffered(AT_ONCE).collect().await
}

/// Runs a command at every other site that can run one. Returns what it has printed at those where it succeeded in time, and
/// withdraws it from the rest.
pub(super) async fn ask_others(
    client: &Client,
    appointment: &Bytes,
    words: &[&str],
    timeout: Duration,
) -> anyhow::Result<Vec<(SiteName, Bytes)>> {
    let others =
        client.members().await?.into_iter().filter(|it| can_run_commands(it) && it.site != client.site());
    let command = Command { args: words.iter().map(ToString::to_string).collect(), ttl: TTL };
    let mut outcomes =
        send_to(client, appointment, &command, others.map(|member| member.site).collect()).await;
    Interrupt::catch()?.unless(collect(client, &mut outcomes, timeout)).await;
    let withdraw = async |id: &MessageId| {
        // Either step fails if the command has ended meanwhile, which is just as good.
        let _ = client.cancel(id).await;
        let _ = client.forget_replies(Which::Ids(vec![id.clone()])).await;
    };
    let unanswered = outcomes.iter().filter(|it| it.output.is_none()).filter_map(|it| it.id.as_ref());
    stream::iter(unanswered).for_each_concurrent(AT_ONCE, withdraw).await;
    let printed =
        |Outcome { site, output, .. }| Some((site, output.filter(|it: &Output| it.exit == 0)?.stdout));
    Ok(outcomes.into_iter().filter_map(printed).collect())
}

fn can_run_commands(member: &MemberStatus) -> bool {
    member.has_queues() && member.state == MemberState::Joined && !member.is_old
}

async fn collect(client: &Client, outcomes: &mut [Outcome], timeout: Duration) {
    let began = Instant::now();
    let wait = async |Outcome { id, output, .. }: &mut Outcome| {
        if let Some(id) = id {
            let answer = Output::wait(client, id, timeout.saturating_sub(began.elapsed())).await;
            *output = answer.unwrap_or_else(|error| Some(failed(error)));
        }
    };
    stream::iter(outcomes).for_each_concurrent(AT_ONCE, wait).await;
}

/// The output that stands for a command which could not be sent, or was not run.
pub(super) fn failed(error: Error) -> Output {
    let why = match error.failure() {
        Some(Failure::NotAllowed) => {
            "the site refused the command; it has remote_admin = false in its config".into()
        }
        Some(Failure::Expired) => {
            "the command was not run, because it did not reach the site within its --ttl".into()
        }
        Some(Failure::Rejected(why)) => why.clone(),
        _ => error.to_string(),
    };
    Output { exit: Exit::of(&error.into()) as u8, stderr: format!("error: {why}\n"), ..Output::default() }
}

/// Prints a command's output, and ends with its exit status. Another site must not be able to control this terminal.
pub(super) async fn show(Output { exit, stdout, stderr }: Output) -> anyhow::Result<()> {
    if io::stdout().is_terminal() && !stdout.is_empty() {
        print_line(lines_of(&String::from_utf8_lossy(&stdout))).await?;
    } else {
        print(stdout).await?;
    }
    stderr.lines().for_each(|line| say(printable(line)));
    if exit == 0 { Ok(()) } else { Err(crate::exit::Relayed(exit).into()) }
}

fn lines_of(text: &str) -> String {
    Vec::from_iter(text.lines().map(printable)).join("\n")
}

fn unanswered(id: Option<&MessageId>, target: &Target) -> String {
    let id = id.map(MessageId::to_string).unwrap_or_default();
    format!("has not answered yet; the command is still pending: waypost poll {id}{}", target.shell_option())
}

fn as_json(Outcome { site, id, output }: &Outcome) -> Value {
    // A few commands print one value on each line, and the others print a single line.
    let values = |output: &Output| {
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().map_while(Result::ok).collect()
    };
    let mut values: Vec<Value> = output.as_ref().map(values).unwrap_or_default();
    json!({
        "site": site,
        "id": id.as_ref().map(MessageId::to_string),
        "exit": output.as_ref().map(|output| output.exit),
        "output": if values.len() > 1 { Some(values.into()) } else { values.pop() },
        "error": output.as_ref().map(|output| output.stderr.trim_end()).filter(|text| !text.is_empty()),
    })
}

/// The words of the command itself, without the options that say where and how to send it.
fn command_words(args: impl Iterator<Item = OsString>) -> anyhow::Result<Vec<String>> {
    let (mut args, mut words) = (args.peekable(), Vec::new());
    while let Some(arg) = args.next_if(|arg| arg != "--") {
        let text = arg.to_string_lossy();
        let (name, has_value) = text.split_once('=').map_or((&*text, false), |(name, _)| (name, true));
        if !["--on", "--dir", "--agent"].contains(&name) && (!words.is_empty() || !name.starts_with("--")) {
            words.push(arg);
        } else if !has_value && name != "--async" {
            args.next();
        }
    }
    let text =
        |arg: OsString| arg.into_string().map_err(|arg| Exit::Usage.because(format!("{arg:?} is not UTF-8")));
    words.into_iter().chain(args).map(text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_words_of_the_command_are_sent() {
        let sent = |line: &str| command_words(line.split(' ').map(OsString::from)).unwrap().join(" ");
        assert_eq!(sent("--dir d --on a,b --async --ttl=5s dead list --json"), "dead list --json");
        assert_eq!(sent("--timeout 1s status --on=a --timeout 2s --dir d"), "status --timeout 2s");
        assert_eq!(sent("--on a list set north -- --on"), "list set north -- --on");
    }
}
