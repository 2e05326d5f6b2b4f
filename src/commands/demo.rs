//! `waypost demo`: three real agents, set up by the same commands that a user would type.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{Ipv4Addr, UdpSocket};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::TryStreamExt;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use waypost_mcl::Client;

use crate::terminal::{Interrupt, print_line, say};

const REQUEST: &str = "What do 12 crates cost?";
const REPLY: &str = "12 crates cost 84.00";

/// The whole takes a second or two, so after this long something is wrong.
const PATIENCE: Duration = Duration::from_secs(60);

/// How often to look whether a step is done.
const GLANCE: Duration = Duration::from_millis(10);

/// See a request and its reply cross three local sites that are never all up; needs no set-up
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  waypost demo\n  waypost demo --json | jq -r .reply")]
pub(crate) struct Demo {
    /// Print the result as JSON, and the story on stderr
    #[arg(long)]
    json: bool,
}

impl Demo {
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        let mut interrupt = Interrupt::catch()?;
        let root =
            TempDir::with_prefix("waypost-demo-").context("cannot make a temporary folder; set TMPDIR")?;
        let mut sites = Sites { root, agents: BTreeMap::new() };
        let played = interrupt.unless(timeout(PATIENCE, self.play(&mut sites))).await;
        sites.remove().await?;
        played.context("interrupted")?.context("the demo stalled; check that UDP on 127.0.0.1 is allowed")?
    }

    async fn play(&self, sites: &mut Sites) -> anyhow::Result<()> {
        sites.set_up().await?;
        self.tell("Three sites on this machine: shop - relay - hq. Shop and hq are never up together.")
            .await?;

        let shop = sites.start("shop").await?;
        let id = shop.call("prices@hq", REQUEST).await?.id().clone();
        self.tell(&format!("1. Only shop is up. It asks hq {REQUEST:?}, and keeps the request on disk."))
            .await?;

        let relay = sites.start("relay").await?;
        until_it_holds(&relay, 1).await?;
        sites.stop("shop", shop).await?;
        self.tell("2. The relay comes up and takes the request. Shop goes down.").await?;

        let hq = sites.start("hq").await?;
        let request = hq.consume("prices").await?.try_next().await?.context("hq got no request")?;
        until_it_holds(&relay, 0).await?;
        request.reply(REPLY).await?;
        until_it_holds(&relay, 1).await?;
        sites.stop("hq", hq).await?;
        self.tell("3. Hq comes up, gets the request, and leaves its reply with the relay. Hq goes down.")
            .await?;

        let reply = sites.start("shop").await?.poller(id.clone()).wait().await?;
        self.tell("4. Shop comes back, and polls for the reply by the request's id.").await?;

        let reply = String::from_utf8_lossy(reply.body());
        let result = match self.json {
            true => json!({ "id": id.to_string(), "request": REQUEST, "reply": reply }).to_string(),
            false => format!("Reply: {reply}"),
        };
        Ok(print_line(result).await?)
    }

    async fn tell(&self, step: &str) -> anyhow::Result<()> {
        if self.json {
            say(step);
        } else {
            print_line(step).await?;
        }
        Ok(())
    }
}

async fn until_it_holds(relay: &Client, messages: u64) -> anyhow::Result<()> {
    while relay.status().await?.in_transit != messages {
        sleep(GLANCE).await;
    }
    Ok(())
}

struct Sites {
    root: TempDir,
    agents: BTreeMap<&'static str, Child>,
}

impl Sites {
    fn command(&self, site: &str) -> anyhow::Result<Command> {
        let mut command = Command::new(std::env::current_exe().context("cannot find the waypost program")?);
        command.current_dir(&self.root).args(["--dir", site]).stdin(Stdio::null()).kill_on_drop(true);
        Ok(command)
    }

    async fn run(&self, site: &str, arguments: &str) -> anyhow::Result<()> {
        let output = self.command(site)?.args(arguments.split(' ')).output().await?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`waypost {arguments}` failed: {}", said.trim());
        Ok(())
    }

    /// Only the relay listens, as if the others were behind NAT.
    async fn set_up(&self) -> anyhow::Result<()> {
        let free = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| socket.local_addr());
        let address = free.context("cannot find a free UDP port on 127.0.0.1")?;
        self.run("relay", &format!("init --site relay --listen {address}")).await?;
        for site in ["shop", "hq"] {
            self.run("relay", &format!("invite {site} --out {site}.invitation")).await?;
            self.run(site, &format!("join {site}.invitation")).await?;
        }
        Ok(())
    }

    async fn start(&mut self, site: &'static str) -> anyhow::Result<Client> {
        let log = self.root.path().join(format!("{site}.log"));
        let agent =
            self.command(site)?.arg("agent").stdout(Stdio::null()).stderr(File::create(&log)?).spawn()?;
        let agent = self.agents.entry(site).insert_entry(agent).into_mut();
        loop {
            if let Ok(client) = Client::connect(self.root.path().join(site)).await {
                return Ok(client);
            }
            if agent.try_wait()?.is_some() {
                bail!("the agent of {site} did not start: {}", fs::read_to_string(&log)?.trim());
            }
            sleep(GLANCE).await;
        }
    }

    async fn stop(&mut self, site: &str, client: Client) -> anyhow::Result<()> {
        client.close().await?;
        let agent = self.agents.get_mut(site).expect("only running sites are stopped");
        if let Some(pid) = agent.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, Signal::TERM)?;
        }
        agent.wait().await?;
        self.agents.remove(site);
        Ok(())
    }

    /// The agents go first, so that none writes to the folder while it is deleted.
    async fn remove(self) -> anyhow::Result<()> {
        for mut agent in self.agents.into_values() {
            // It fails only for one that has ended.
            let _ = agent.kill().await;
        }
        let path = self.root.path().to_owned();
        self.root.close().with_context(|| format!("cannot delete {}", path.display()))
    }
}
