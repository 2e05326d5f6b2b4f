//! Answers local clients while this machine is not the active one, and so has no core.
//!
//! A standby answers the requests behind `waypost status`, `doctor` and `reload`. Any other request gets no answer. Its
//! connection closes when the machine takes over, and the client then repeats it, as after any restart. Refusing it would be
//! wrong, because it may be the repeat of a request that was committed just before the machine stopped being active.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::codec::Framed;
use waypost_mcl::health::{Checkup, Health};
use waypost_mcl::limits::LOCAL_FRAME;
use waypost_mcl::protocol::{Admin, Answer, Request, RequestId, VERSION};
use waypost_mcl::{MachineRole, Notice, Refusal, SiteName, Status, wire};
use waypost_site::Troubles;

use super::clients::ClientSocket;
use super::control::ReloadRequest;
use super::failover::Standing;
use super::warnings::Warnings;

pub(super) struct Standby {
    pub(super) site: SiteName,
    pub(super) since: Instant,
    pub(super) standing: watch::Receiver<Standing>,
    pub(super) troubles: Troubles,
    pub(super) reloads: mpsc::Sender<ReloadRequest>,
}

impl Standby {
    /// Serves clients until the future is dropped, which closes their connections.
    pub(super) async fn serve(self, socket: &ClientSocket) -> Infallible {
        let (standby, warnings, mut clients) = (Arc::new(self), Warnings::default(), JoinSet::new());
        loop {
            clients.spawn(standby.clone().serve_client(socket.next(&warnings).await));
            while clients.try_join_next().is_some() {}
        }
    }

    async fn serve_client(
        self: Arc<Self>,
        (stream, _slot): (UnixStream, OwnedSemaphorePermit),
    ) -> Option<()> {
        let (mut frames, mut has_been_told) = (Framed::new(stream, wire::framing(LOCAL_FRAME)), false);
        let mut changes = self.standing.clone();
        let mut is_following = changes.borrow().is_following();
        loop {
            let frame = tokio::select! {
                frame = frames.next() => frame?.ok()?,
                // A client that was told to wait for the database repeats its requests, and learns that another machine is active.
                _ = changes.wait_for(Standing::is_following), if has_been_told && !is_following => return None,
            };
            let (id, request): (RequestId, Request) = wire::decode(&frame).ok()?;
            let standing = self.standing.borrow().clone();
            is_following = standing.is_following();
            let answer = match request {
                Request::Hello { version: ..=VERSION, .. } => Answer::Welcome { site: self.site.clone() },
                Request::Hello { .. } => Answer::Refused(Refusal::Version(VERSION)),
                Request::Status => Answer::Status(self.status()),
                Request::Admin(Admin::Checkup) => Answer::Checkup(self.checkup().into()),
                Request::Admin(Admin::Reload) => self.reload().await,
                Request::Admin(_) | Request::Routes if is_following => Answer::Refused(Refusal::Standby),
                _ if id == RequestId(0) || std::mem::replace(&mut has_been_told, true) => continue,
                _ => Answer::Notice(Notice::Standby(match standing {
                    Standing::Following(holder) => format!("it is a standby, and {holder:?} runs the site"),
                    Standing::Waiting(why) => why,
                })),
            };
            frames.send(wire::encode(&(id, answer))).await.ok()?;
        }
    }

    fn status(&self) -> Status {
        let (peers, queues, destinations, contracts, incoming, clones, losses, draining) = Default::default();
        let [outbox, in_transit, arriving, dead, stored_bytes, max_bytes, expired_dropped] = [0; _];
        Status {
            site: self.site.clone(),
            role: MachineRole::Standby,
            peers,
            queues,
            outbox,
            in_transit,
            arriving,
            dead,
            stored_bytes,
            max_bytes,
            destinations,
            contracts,
            incoming,
            clones,
            draining,
            expired_dropped,
            losses,
        }
    }

    fn checkup(&self) -> Checkup {
        let findings = self.troubles.findings();
        let tally = findings.iter().map(|finding| (finding.kind.clone(), finding.severity, 1)).collect();
        let (version, uptime_ms) =
            (env!("CARGO_PKG_VERSION").into(), self.since.elapsed().as_millis() as u64);
        let [outbox, in_transit, arriving, ready, dead, stored_bytes, max_bytes, more_findings] = [0; _];
        let (counters, carried) = Default::default();
        let health = Health {
            version,
            uptime_ms,
            outbox,
            in_transit,
            arriving,
            ready,
            dead,
            stored_bytes,
            max_bytes,
            counters,
            carried,
            findings,
            more_findings,
        };
        Checkup { health, tally, dialling: false, disk: None, links: Vec::new(), queues: Vec::new() }
    }

    async fn reload(&self) -> Answer {
        let (answer, answered) = oneshot::channel();
        let _ = self.reloads.try_send(ReloadRequest(answer));
        answered.await.unwrap_or(Answer::Refused(Refusal::TooManyRequests))
    }
}
