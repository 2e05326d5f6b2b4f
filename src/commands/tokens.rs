//! `waypost token`, and the permission options that it shares with `invite --client`.

use serde_json::json;
use waypost_mcl::SiteName;
use waypost_mcl::access::{Limit, PATTERN_BYTES, PATTERNS};
use waypost_site::restored::{describe_suspended, suspended_tokens};
use waypost_site::{Site, Token, Tokens};

use super::Target;
use super::report::table;
use crate::exit::Exit;
use crate::terminal::{print_line, say};

/// The permissions of a token or a remote client. Once any of these options is given, everything else is refused.
#[derive(clap::Args)]
pub(super) struct Limits {
    /// Allow sending only to these: QUEUE@SITE, a queue at any site, or a topic; * matches any text; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = Limit::pattern)]
    send: Vec<String>,
    /// Allow receiving only from these queues and topics; * matches any text; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = local_pattern)]
    recv: Vec<String>,
    /// Allow only reading the site's status, links, health and metrics
    #[arg(long, conflicts_with_all = ["send", "recv"])]
    look: bool,
}

fn local_pattern(text: &str) -> Result<String, &'static str> {
    if text.contains('@') {
        Err("a queue is read at its own site; leave out the @SITE")
    } else {
        Limit::pattern(text)
    }
}

impl Limits {
    pub(super) fn limit(&self) -> anyhow::Result<Option<Limit>> {
        let limit = Limit { send: self.send.clone(), recv: self.recv.clone() };
        if !limit.fits() {
            let why = format!(
                "the limit is {PATTERNS} patterns of each kind and {PATTERN_BYTES} bytes in all; merge some with *"
            );
            return Err(Exit::Usage.because(why));
        }
        Ok(Some(limit).filter(|limit| self.look || !limit.is_read_only()))
    }
}

const EXAMPLES: &str = "\
Examples:
  waypost token create till-3 --send 'sales@hq' --recv 'prices.*' > till-3.token
  waypost token create prometheus --look > prometheus.token
  waypost token list
  waypost token revoke till-3";

/// Create, list or revoke tokens for this site's HTTP API, MQTT and AMQP; a running agent applies changes at once
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct TokenCommand {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a token and print it; it cannot be shown again. Restrict it with --send, --recv or --look
    Create {
        /// The token's name, which appears in the audit log
        name: SiteName,
        #[command(flatten)]
        limits: Limits,
    },
    /// List the tokens and their permissions, except for the site's own http.token
    List {
        /// Show only this token
        name: Option<SiteName>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke a token, and close its open requests and streams
    Revoke {
        /// The token's name
        name: SiteName,
    },
    /// Make tokens valid again that a restore has suspended
    Resume {
        /// The tokens' names, which may include http.token
        #[arg(required_unless_present = "all")]
        names: Vec<String>,
        /// Resume every suspended token
        #[arg(long, conflicts_with = "names")]
        all: bool,
    },
}

impl TokenCommand {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let dir = &target.dir()?;
        let site = Site::open_anyway(dir)?.0.acting_for(&target.who());
        match self.action {
            Action::Create { name, limits } => {
                print_line(site.create_token(&name, limits.limit()?)?).await?;
                let config = site.config();
                if config.http.is_none() && config.mqtt.is_none() && config.amqp.is_none() {
                    say(
                        "warning: this site has no [http], [mqtt] or [amqp] table in waypost.toml, so the token has no use yet",
                    );
                }
            }
            Action::List { name, json } => {
                let Tokens(mut tokens) = Tokens::load(dir)?;
                tokens.retain(|other, _| name.as_ref().is_none_or(|name| name == other));
                let sides = |token: &Token| token.limit.clone().map(|limit| (limit.send, limit.recv)).unzip();
                let looks = |token: &Token| token.limit.as_ref().is_none_or(Limit::is_read_only);
                let entry = |(name, token)| {
                    let mut entry = json!({ "name": name, "send": sides(token).0, "recv": sides(token).1 });
                    if sides(token).0.is_some() && looks(token) {
                        entry["look"] = true.into();
                    }
                    entry
                };
                let shown = |side: Option<Vec<String>>| {
                    side.map_or("(everything)".into(), |patterns| patterns.join(" "))
                };
                let row = |(name, token): (&SiteName, _)| {
                    [
                        name.to_string(),
                        shown(sides(token).0),
                        shown(sides(token).1),
                        if looks(token) { "yes" } else { "no" }.into(),
                    ]
                };
                let text = || table(["NAME", "SEND", "RECV", "LOOK"], tokens.iter().map(row), "No tokens.");
                print_line(if json {
                    tokens.iter().map(entry).collect::<serde_json::Value>().to_string()
                } else {
                    text()
                })
                .await?;
                if let Some(suspended) = describe_suspended(&suspended_tokens(dir)?, usize::MAX) {
                    say(format!("note: {suspended}"));
                }
            }
            Action::Revoke { name } => site.revoke_token(&name)?,
            Action::Resume { names, all } => {
                let names = if all { suspended_tokens(dir)? } else { names };
                names.iter().try_for_each(|name| site.resume_token(name))?;
            }
        }
        Ok(())
    }
}
