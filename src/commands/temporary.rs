//! Temporary sites and their agents, for `demo` and `bench`. They are set up by running the commands that a user would
//! type.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use waypost_mcl::Client;

use crate::terminal::Interrupt;

/// How often to check whether a step has finished.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Finds `count` distinct loopback addresses whose ports are free for both UDP and TCP.
pub(super) fn free_addresses(count: usize) -> anyhow::Result<Vec<SocketAddr>> {
    let held: io::Result<Vec<_>> = (0..)
        .map(|_| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)))
        .filter(|udp| !udp.as_ref().is_ok_and(tcp_is_taken))
        .take(count)
        .collect();
    held.and_then(|held| held.iter().map(UdpSocket::local_addr).collect())
        .context("cannot find a free UDP port on 127.0.0.1")
}

fn tcp_is_taken(udp: &UdpSocket) -> bool {
    udp.local_addr().and_then(TcpListener::bind).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

pub(super) struct Sites {
    root: TempDir,
    agents: BTreeMap<String, Child>,
}

impl Sites {
    /// Runs `work` with a new temporary folder. When `work` ends or a signal arrives, the agents are killed and the
    /// folder is removed.
    pub(super) async fn with_folder<T>(
        prefix: &str,
        work: impl AsyncFnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut interrupt = Interrupt::catch()?;
        let mut hangup = signal(SignalKind::hangup()).context("cannot listen for signals")?;
        let root = TempDir::with_prefix(prefix).context("cannot make a temporary folder; set TMPDIR")?;
        let mut sites = Self { root, agents: BTreeMap::new() };
        let done = tokio::select! {
            biased;
            _ = hangup.recv() => None,
            done = interrupt.unless(work(&mut sites)) => done,
        };
        sites.remove().await?;
        done.context("interrupted")?
    }

    pub(super) fn root(&self) -> &Path {
        self.root.path()
    }

    pub(super) fn dir(&self, site: &str) -> PathBuf {
        self.root().join(site)
    }

    fn command(&self, site: &str) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe().context("cannot find the waypost program")?);
        command.current_dir(&self.root).args(["--dir", site]).stdin(Stdio::null()).kill_on_drop(true);
        // These sites are all on this machine, so they must not use the user's proxy.
        command.env("NO_PROXY", "127.0.0.1");
        Ok(command)
    }

    /// Runs a `waypost` command for a site. `arguments` is split at spaces.
    pub(super) async fn run(&self, site: &str, arguments: &str) -> anyhow::Result<()> {
        let output = self.command(site)?.args(arguments.split(' ')).output().await?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`waypost {arguments}` failed: {}", said.trim());
        Ok(())
    }

    pub(super) async fn start(&mut self, site: &str) -> anyhow::Result<Client> {
        let (dir, log) = (self.dir(site), self.root().join(format!("{site}.log")));
        let agent =
            self.command(site)?.arg("agent").stdout(Stdio::null()).stderr(File::create(&log)?).spawn()?;
        let agent = self.agents.entry(site.to_owned()).insert_entry(agent).into_mut();
        loop {
            if let Ok(client) = Client::connect(&dir).await {
                return Ok(client);
            }
            if agent.try_wait()?.is_some() {
                bail!("the agent of {site} did not start: {}", fs::read_to_string(&log)?.trim());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    pub(super) async fn stop(&mut self, site: &str, client: Client) -> anyhow::Result<()> {
        client.close().await?;
        let agent = self.agents.get_mut(site).expect("only running sites are stopped");
        if let Some(pid) = agent.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, Signal::TERM)?;
        }
        agent.wait().await?;
        self.agents.remove(site);
        Ok(())
    }

    /// Kills the agents before it deletes the folder, so that none of them is still writing to it.
    async fn remove(self) -> anyhow::Result<()> {
        for mut agent in self.agents.into_values() {
            // Killing fails only if the agent has already exited.
            let _ = agent.kill().await;
        }
        let path = self.root.path().to_owned();
        self.root.close().with_context(|| format!("cannot delete {}", path.display()))
    }
}
