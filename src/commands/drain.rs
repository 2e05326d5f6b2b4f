//! `waypost drain`: puts the site into draining mode, and waits until it holds nothing.

use std::time::{Duration, Instant};

use waypost_mcl::{Client, State};

use super::Target;
use super::connection::Wait;
use crate::exit::Exit;
use crate::terminal::say;

/// How often the agent is asked what is left.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// How often progress is printed.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

/// Empty this site, so that it can be retired
///
/// The site refuses new messages and withdraws its services and subscriptions, and other sites route around it. The
/// command ends once all of the site's messages have been forwarded or consumed. The site keeps draining after the
/// command ends, and across restarts, until --cancel.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost drain --timeout 1h    # then, at the site that invited it: waypost revoke NAME
  waypost drain --cancel")]
pub(crate) struct Drain {
    /// Stop draining, and return to normal service
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Drain {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        self.wait.connected(target, async |client| self.drain(client).await).await
    }

    async fn drain(&self, client: &Client) -> anyhow::Result<()> {
        let (began, mut said) = (Instant::now(), None);
        while let left @ 1.. = client.drain(!self.cancel).timeout(self.wait.timeout).await?
            && !self.cancel
        {
            let so_far = format!(
                "{left} messages or receipts have yet to be forwarded or consumed; `waypost status` shows where they \
                 are"
            );
            if self.wait.timeout.is_some_and(|limit| began.elapsed() >= limit) {
                return Err(Exit::NothingYet.because(format!("{so_far}. The site keeps draining")));
            }
            if said.is_none_or(|at: Instant| at.elapsed() > PROGRESS_INTERVAL) {
                said = Some(Instant::now());
                say(so_far);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let site = client.site();
        if self.cancel {
            say(format!("\"{site}\" has stopped draining, and is back in service."));
            return Ok(());
        }
        let (dead, replies) = (
            client.status().timeout(self.wait.timeout).await?.dead,
            client.replies().timeout(self.wait.timeout).await?,
        );
        let (awaited, unread) = (
            replies.iter().filter(|it| it.state == State::Waiting).count(),
            replies.iter().filter(|it| !it.read).count(),
        );
        if dead > 0 || unread > 0 {
            say(format!(
                "warning: retiring this site loses {dead} dead letters and {unread} unread replies ({awaited} of them \
                 have not arrived yet); see `waypost dead list` and `waypost replies list`"
            ));
        }
        say(format!(
            "\"{site}\" is empty. Stop its agent. Once its senders have been online again, run `waypost revoke {site}` at \
             the site that invited it."
        ));
        Ok(())
    }
}
