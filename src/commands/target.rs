//! The global options `--dir` and `--agent`, which tell a command where to find its site or its agent.

use std::path::{Path, PathBuf};

use waypost_mcl::{Client, Connect, socket};

use crate::exit::Exit;

/// The options that every command takes.
#[derive(clap::Args)]
pub(crate) struct Target {
    /// The site's folder [default: $WAYPOST_DIR, else the user's data folder, else /var/lib/waypost]
    #[arg(long, global = true, display_order = 100)]
    dir: Option<PathBuf>,
    /// Use an agent on another machine, with a credentials file from `invite --client` [default: $WAYPOST_AGENT]
    #[arg(long, global = true, value_name = "CREDENTIALS", display_order = 101)]
    agent: Option<PathBuf>,
}

impl Target {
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

    /// The site's folder, unless its agent is on another machine.
    pub(super) fn local(&self) -> Option<PathBuf> {
        self.credentials().is_none().then(|| self.folder())
    }

    pub(super) fn connect(&self) -> Connect {
        match self.credentials() {
            Some(credentials) => Client::connect_remote(credentials),
            None => Client::connect(self.folder()),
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
            (Some(dir), _) => option("dir", dir),
            (None, Some(credentials)) => option("agent", credentials),
            (None, None) => String::new(),
        }
    }
}
