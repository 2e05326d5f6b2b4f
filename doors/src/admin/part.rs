//! How a site takes its part of the fleet config: it checks the change, puts it in force, and takes it back if its
//! [trial] fails.
//!
//! Each step is saved in the site's folder before it takes effect, so a restart continues from that step. It is also copied
//! to the store, from which a standby learns of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use waypost_config::fleet::check_part;
use waypost_mcl::access::AuditKind;
use waypost_mcl::administration::Task;
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Client, Content, Delivery, SiteName, wire};
use waypost_site::fleet_state::{Change, Ending, FleetState, Stage};
use waypost_site::{AuditLog, Site};

use super::{Reconfiguration, task_in, trial};
use crate::delivery::{Attempt, Handler, Outage};
use crate::door::{Context, blocking, pause};

/// The row that holds a copy of the site's [`FleetState`].
const ROW: &str = "fleet-part";

/// One site's part of a fleet file.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) version: u64,
    pub(super) text: String,
    pub(super) confirm_within: Duration,
}

impl Task for Part {
    const QUEUE: &'static str = "config";

    fn describe(&self) -> String {
        format!("fleet config, version {}", self.version)
    }
}

pub(super) struct Parts<'a> {
    dir: PathBuf,
    audit: AuditLog,
    context: &'a Context,
}

impl Handler for Parts<'_> {
    async fn attempt(&self, client: &Client, delivery: &Delivery) -> Attempt {
        let part = match task_in(client, delivery) {
            Ok(part) => part,
            Err(why) => return Attempt::Rejected(why),
        };
        match self
            .context
            .closing
            .begun
            .run_until_cancelled(self.take(part, delivery.message().id.origin()))
            .await
        {
            Some(Ok(ending)) => Attempt::Done(Content::new(wire::encode(&ending)).into()),
            Some(Err(outage)) => Attempt::Outage(outage),
            None => Attempt::Interrupted,
        }
    }
}

impl<'a> Parts<'a> {
    pub(super) fn new(site: &Site, context: &'a Context) -> Self {
        Self { dir: site.dir().into(), audit: site.audit().clone(), context }
    }

    /// Finishes what an earlier run of the agent, or another machine of the site, has begun.
    pub(super) async fn resume(&self) {
        for failures in 0.. {
            match self.settled().await {
                Ok(_) => return self.context.health.clear(),
                Err(outage) => self.context.health.outage(&outage.cause),
            }
            tokio::time::sleep(pause(failures, Duration::from_secs(5))).await;
        }
    }

    /// The site's state, once any trial has ended.
    async fn settled(&self) -> Result<FleetState, Outage> {
        let dir = self.dir.clone();
        // A damaged file counts as the oldest state, so the copy in the store takes its place.
        let mut state = blocking(move || FleetState::load(&dir)).await.unwrap_or_default();
        let rows = self.context.client.door_rows(ROW).await.map_err(Outage::down)?;
        let stored = rows.first().and_then(|(_, row)| wire::decode::<FleetState>(row).ok());
        let stored = stored.unwrap_or_default();
        if stored.step > state.step {
            self.put_in_force(&stored, false).await?.map_err(Outage::down)?;
            state = stored;
        } else if stored.step < state.step {
            state = self.record(state).await?;
        }
        let Some(Change { stage: Stage::OnTrial(trial), author, .. }) = &state.newest else {
            return Ok(state);
        };
        match trial::watch(&self.context.client, trial, &author.0).await.map_err(Outage::down)? {
            Ok(()) => self.end(state, Ending::Applied).await,
            Err(why) => {
                let back = FleetState { part: trial.previous.clone(), ..state.clone() };
                let back = back.at(Stage::Ended(Ending::RolledBack(why)));
                self.put_in_force(&back, false).await?.map_err(Outage::down)?;
                self.record(back).await
            }
        }
    }

    /// Takes a part that an admin site has sent, unless it has been taken already, and says what became of it.
    async fn take(&self, part: Part, from: &SiteName) -> Result<Ending, Outage> {
        let (state, client) = (self.settled().await?, &self.context.client);
        let admins = client.members().await.map_err(Outage::down)?.into_iter().filter(|member| member.admin);
        let admins = Vec::from_iter(admins.map(|member| (member.site, member.incarnation.0)));
        let author = admins.iter().find(|(site, _)| site == from).cloned().unwrap_or((from.clone(), None));
        match &state.newest {
            Some(Change { version, author: earlier, stage: Stage::Ended(ending) })
                if *version == part.version && *earlier == author =>
            {
                return Ok(ending.clone());
            }
            // The version of an admin site that has since been revoked or replaced must not lock out all others.
            Some(Change { version, author, .. }) if *version >= part.version && admins.contains(author) => {
                return Ok(Ending::Outdated(*version));
            }
            _ => {}
        }
        let change = Change { version: part.version, author, stage: Stage::Ended(Ending::Applied) };
        let received = FleetState { newest: Some(change), ..state };
        let ended = match self.try_out(&received, part, from).await? {
            Ok(()) => self.settled().await?,
            Err(why) => self.end(received, Ending::Refused(why)).await?,
        };
        match ended.newest {
            Some(Change { stage: Stage::Ended(ending), .. }) => Ok(ending),
            _ => unreachable!("a change has been received, and its trial is over"),
        }
    }

    /// Checks a part, and puts it in force. The inner error says why the site refuses it.
    async fn try_out(
        &self,
        state: &FleetState,
        part: Part,
        from: &SiteName,
    ) -> Result<Result<(), String>, Outage> {
        let (dir, text) = (self.dir.clone(), part.text.clone());
        let checked = blocking(move || {
            let old = Site::open_last_good(&dir).map_err(Outage::down)?;
            let new = check_part(old.config(), &text)
                .and_then(|()| old.with_fleet_part(&text).map_err(|error| error.to_string()));
            Ok::<_, Outage>(new.map(|new| (old.config().peers.clone(), new.config().peers.clone())))
        });
        let (old, new) = match checked.await? {
            Ok(peers) => peers,
            Err(why) => return Ok(Err(why)),
        };
        let trial = trial::plan(&self.context.client, (&old, &new), &state.part, part.confirm_within, from);
        let stage = trial.await.map_err(Outage::down)?.map_or(Stage::Ended(Ending::Applied), Stage::OnTrial);
        let changed = FleetState { part: part.text, ..state.clone() }.at(stage);
        if let Err(why) = self.put_in_force(&changed, true).await? {
            return Ok(Err(why));
        }
        self.record(changed).await.map(|_| Ok(()))
    }

    async fn put_in_force(&self, state: &FleetState, must_open: bool) -> Result<Result<(), String>, Outage> {
        let (answer, answered) = oneshot::channel();
        let request = Reconfiguration { state: Arc::new(state.clone()), must_open, answer };
        // If the request cannot be sent, it is dropped, and the wait below fails.
        let _ = self.context.host.administration.reconfigure.send(request).await;
        answered.await.map_err(|_| Outage::down("the agent is stopping"))
    }

    /// Ends the newest change in a way that leaves the config as it is.
    async fn end(&self, state: FleetState, ending: Ending) -> Result<FleetState, Outage> {
        let (state, dir) = (state.at(Stage::Ended(ending)), self.dir.clone());
        self.record(blocking(move || state.save(&dir).map(|()| state)).await.map_err(Outage::down)?).await
    }

    /// Logs a step that has been saved, and copies it to the store.
    async fn record(&self, state: FleetState) -> Result<FleetState, Outage> {
        if let Some(Change { version, author: (author, _), stage }) = &state.newest {
            let what = format!("fleet config, version {version}: {}", stage.to_string().escape_debug());
            self.audit.write(AuditKind::Action, &format!("site {author}"), &what);
            match stage {
                Stage::OnTrial(_) | Stage::Ended(Ending::Applied) => tracing::info!("{what}"),
                Stage::Ended(_) => tracing::warn!("{what}"),
            }
        }
        let rows = vec![(ROW.into(), Some(wire::encode(&state)))];
        let copy =
            self.context.client.commit_for_door(DoorTransaction { rows, ..DoorTransaction::default() });
        copy.await.map(|_| state).map_err(Outage::down)
    }
}
