//! `waypost token`, and the limits that tokens and clients' credentials share.

use std::path::Path;

use serde_json::json;
use waypost_mcl::SiteName;
use waypost_mcl::access::{Limit, PATTERN_BYTES, PATTERNS};
use waypost_site::{Site, Token, Tokens};

use super::report::table;
use crate::exit::Exit;
use crate::terminal::{print_line, say};

/// With any flag, all else is refused.
#[derive(clap::Args)]
pub(super) struct Limits {
    /// Only send to these: QUEUE@SITE, or a queue at any site, or a topic; * is any text; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = pattern)]
    send: Vec<String>,
    /// Only receive from these queues and topics; * is any text; may be repeated
    #[arg(long, value_name = "PATTERN", value_parser = local_pattern)]
    recv: Vec<String>,
    /// Only look at the site's status, links, health and metrics
    #[arg(long, conflicts_with_all = ["send", "recv"])]
    look: bool,
}

/// A topic's `#` is any text too.
fn pattern(text: &str) -> Result<String, &'static str> {
    let is_part = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.*#~:".contains(c))
    };
    let is_sound = text.split('@').all(is_part) && text.matches('@').count() <= 1;
    is_sound
        .then(|| text.to_ascii_lowercase().replace('#', "*"))
        .ok_or("write one name, with * for any text, as in 'orders-*@hq'")
}

fn local_pattern(text: &str) -> Result<String, &'static str> {
    if text.contains('@') {
        Err("a queue is read at its own site; leave out the @SITE")
    } else {
        pattern(text)
    }
}

impl Limits {
    pub(super) fn limit(&self) -> anyhow::Result<Option<Limit>> {
        let limit = Limit { send: self.send.clone(), recv: self.recv.clone() };
        if !limit.fits() {
            let why = format!(
                "there may be {PATTERNS} patterns of each kind, and {PATTERN_BYTES} bytes of them; merge some, with *"
            );
            return Err(Exit::Usage.because(why));
        }
        Ok(Some(limit).filter(|limit| self.look || !limit.only_looks()))
    }
}

const EXAMPLES: &str = "\
Examples:
  waypost token create till-3 --send 'sales@hq' --recv 'prices.*' > till-3.token
  waypost token create prometheus --look > prometheus.token
  waypost token list
  waypost token revoke till-3";

/// Make, list or revoke tokens for this site's HTTP API; a running agent follows at once
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct TokenCommand {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print a new token, which cannot be shown again; with --send, --recv or --look it may do nothing else
    Create {
        /// What the audit log calls it
        name: SiteName,
        #[command(flatten)]
        limits: Limits,
    },
    /// Show the names and limits; the folder's http.token is not among them
    List {
        /// Only this one
        name: Option<SiteName>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// End a token, and its open requests and streams
    Revoke {
        /// Its name
        name: SiteName,
    },
}

impl TokenCommand {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let site = Site::open(dir)?;
        match self.action {
            Action::Create { name, limits } => {
                print_line(site.create_token(&name, limits.limit()?)?).await?;
                if site.config().http.is_none() {
                    say("warning: this site has no [http] table, so nothing asks for the token yet");
                }
            }
            Action::List { name, json } => {
                let Tokens(mut tokens) = Tokens::load(dir)?;
                tokens.retain(|other, _| name.as_ref().is_none_or(|name| name == other));
                let sides = |token: &Token| token.limit.clone().map(|limit| (limit.send, limit.recv)).unzip();
                let looks = |token: &Token| token.limit.as_ref().is_none_or(Limit::only_looks);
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
            }
            Action::Revoke { name } => site.revoke_token(&name)?,
        }
        Ok(())
    }
}
