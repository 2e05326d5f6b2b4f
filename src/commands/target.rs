//! The global options `--dir` and `--agent`, which tell a command where to find its site or its agent.

use std::path::{Path, PathBuf};

use waypost_doors::admin::command::Actor;
use waypost_mcl::{Client, Connect, SiteName, socket};

use crate::exit::Exit;

/// The options that every command takes.
#[derive(Clone, clap::Args)]
pub(crate) struct Target {
    /// The site's folder [default: $WAYPOST_DIR, else the user's data folder, else /var/lib/waypost]
    #[arg(long, global = true, display_order = 100)]
    dir: Option<PathBuf>,
    /// Use an agent on another machine, with a credentials file from `invite --client` [default: $WAYPOST_AGENT]
    #[arg(long, global = true, value_name = "CREDENTIALS", display_order = 101)]
    agent: Option<PathBuf>,
    /// For whom the command runs, if it runs inside the agent.
    #[arg(skip)]
    actor: Option<Actor>,
    /// Whether the command sends orders to other sites, or reads their replies.
    #[arg(skip)]
    is_administering: bool,
}

impl Target {
    /// The target of a command that the agent of the site in `dir` runs for somebody else.
    pub(super) fn for_actor(dir: &Path, actor: Actor) -> Self {
        Self { dir: Some(dir.into()), agent: None, actor: Some(actor), is_administering: false }
    }

    /// The same target, for a command that sends orders to other sites or reads their replies.
    pub(super) fn administering(&self) -> Self {
        Self { is_administering: true, ..self.clone() }
    }

    /// The same target, for a command that only the owner of the site's folder may run.
    pub(super) fn in_folder(&self) -> anyhow::Result<Self> {
        Ok(Self { dir: Some(self.dir()?), ..self.clone() })
    }

    /// The admin site that has sent the command, if one has.
    pub(super) fn sender(&self) -> Option<&SiteName> {
        if let Some(Actor::Site(site)) = &self.actor { Some(site) } else { None }
    }

    /// The name under which the audit log records the command.
    pub(super) fn who(&self) -> String {
        self.actor.as_ref().map_or("local".into(), Actor::name)
    }
    /// Rejects `--dir` together with `--agent`. Clap misses that conflict if the subcommand stands between the two.
    pub(super) fn check(&self) -> anyhow::Result<()> {
        if self.dir.is_some() && self.agent.is_some() {
            return Err(
                Exit::Usage.because("--dir and --agent each say where the agent is; give one of them")
            );
        }
        Ok(())
    }

    /// The site's folder, for commands that work only on this machine. Fails if `--agent` is given.
    pub(super) fn dir(&self) -> anyhow::Result<PathBuf> {
        if self.agent.is_some() {
            return Err(
                Exit::Usage.because("this command works only on the local machine; leave --agent out")
            );
        } else if let Some(Actor::Token(_)) = self.actor {
            return Err(
                Exit::Failed.because("a named token may not run this command; use the site's own http.token")
            );
        }
        Ok(self.folder())
    }

    fn folder(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(socket::default_dir)
    }

    /// The credentials of a remote agent, if one is to be used. Options take precedence over the environment, and
    /// `WAYPOST_AGENT` over `WAYPOST_DIR`.
    fn credentials(&self) -> Option<PathBuf> {
        let inherited =
            std::env::var_os("WAYPOST_AGENT").filter(|path| !path.is_empty() && self.dir.is_none());
        self.agent.clone().or(inherited.map(PathBuf::from))
    }

    /// The site's folder, unless its agent is on another machine or the command runs for a named token.
    pub(super) fn local(&self) -> Option<PathBuf> {
        self.dir().ok().filter(|_| self.credentials().is_none())
    }

    pub(super) fn connect(&self) -> Connect {
        let connect = self
            .credentials()
            .map_or_else(|| Client::connect(self.folder()), Client::connect_remote)
            .streaming();
        match &self.actor {
            Some(Actor::Token(grant)) => connect.acting_for(grant.clone()),
            None if !self.is_administering => connect,
            _ => connect.administering(self.who()),
        }
    }

    /// What to append to a command that is suggested to the user, so that it reaches the same agent.
    pub(super) fn shell_option(&self) -> String {
        let option = |name, path: &Path| {
            format!(
                " --{name} {}",
                shlex::try_quote(&path.to_string_lossy()).expect("an argument holds no NUL")
            )
        };
        match (&self.dir, &self.agent) {
            _ if self.actor.is_some() => String::new(),
            (Some(dir), _) => option("dir", dir),
            (None, Some(credentials)) => option("agent", credentials),
            (None, None) => String::new(),
        }
    }
}
