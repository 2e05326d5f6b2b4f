//! The server's end of the CORBA door: consumes each stored request, replays it to the server, and replies with the
//! server's answer.

mod pool;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::timeout;
use waypost_config::{GiopConfig, Period};
use waypost_mcl::{Client, Delivery, Message};
use waypost_site::HostPort;

use self::pool::{CallError, Pool, PoolKey};
use super::payload::{self, NOT_RUN, Unreadable};
use super::wire::{Awaits, CodeSets, Frame, Profile, Reader, Reply, Request, Status};
use crate::body::PreparedBody;
use crate::delivery::{Attempt, Handler, Outage, WorkerOptions};
use crate::door::Service;
use crate::workers::Workers;

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);

/// The most location forwards that one call follows.
const FORWARDS: usize = 4;

/// The time limit for resolving the name of a configured host.
const LOOKUP: Duration = Duration::from_secs(10);

/// Standard operations that every ORB answers and that change nothing, so they are safe to repeat.
const PROBES: [&str; 3] = ["_is_a", "_non_existent", "_not_existent"];

struct Egress {
    server: HostPort,
    /// The hosts to which a call may be forwarded, including the server's own.
    hosts: Vec<String>,
    at_least_once: Vec<String>,
    confirms_oneways: bool,
    max_body: usize,
    pool: Pool,
}

pub(super) fn open(table: &GiopConfig, max_body: usize) -> Service {
    let (queue, server) = table.queue.clone().zip(table.server.clone()).expect("the config has been checked");
    let own_host =
        server.to_string().rsplit_once(':').map(|(host, _)| host.trim_matches(['[', ']']).to_owned());
    let workers = table.workers.unwrap_or_default().get();
    let egress = Egress {
        hosts: own_host.into_iter().chain(table.forward_hosts.iter().cloned()).collect(),
        server,
        at_least_once: table.at_least_once.clone(),
        confirms_oneways: table.confirm_oneways != Some(false),
        max_body,
        pool: Pool::new(workers, table.timeout.map_or(DEFAULT_TIME_LIMIT, Period::get), max_body),
    };
    // The connection pool applies the time limit, because only it knows whether the server has seen any of a call.
    Workers { queue, count: workers, options: WorkerOptions::default() }.service(egress)
}

impl Handler for Egress {
    async fn attempt(&self, client: &Client, delivery: &Delivery) -> Attempt {
        let refused = |why: String| match delivery.attempt() {
            1 => Attempt::Rejected(format!("{NOT_RUN}: {why}")),
            _ => Attempt::Rejected(why),
        };
        let message = delivery.message();
        let (frame, code_sets) = match payload::unpack(client, &message.content, self.max_body).await {
            Ok(unpacked) => unpacked,
            Err(unreadable) => return refused(unreadable.to_string()),
        };
        let request = match Request::read(&frame) {
            Ok(request) if request.has_key => request,
            Ok(_) => return refused("the request has no object key".into()),
            Err(malformed) => return refused(Unreadable::from(malformed).to_string()),
        };
        // The header decides whether a call may be repeated, so it must match the request.
        if message
            .content
            .header(payload::OPERATION)
            .is_some_and(|name| name != String::from_utf8_lossy(request.operation))
        {
            return refused("the message's header names another operation than its request".into());
        }
        let is_oneway = request.awaits != Awaits::Reply;
        let reply = match self.call(request, code_sets).await {
            Ok(reply) => reply,
            Err(CallError::Unavailable(why)) => return Attempt::Outage(Outage::down(why)),
            Err(CallError::Refused(why)) => return refused(why),
            Err(CallError::InDoubt(why)) => return Attempt::Failed(why),
            Err(CallError::Fatal(why)) => return Attempt::Rejected(why),
        };
        if Reply::read(&reply).is_ok_and(|reply| reply.is_transient()) {
            return Attempt::Outage(Outage::busy(format!("{} raised TRANSIENT", self.server), None));
        }
        // A oneway has no caller to tell, so its failure is recorded as a dead letter.
        if is_oneway && let Some(name) = Reply::read(&reply).ok().and_then(|reply| reply.system_exception()) {
            return Attempt::Rejected(format!("the server raised {name}"));
        }
        if message.reply_to.is_none() {
            return Attempt::Done(PreparedBody::default());
        }
        match payload::pack(client, reply.into_bytes().into(), code_sets).await {
            Ok(reply) => Attempt::Done(reply),
            Err(error) => Attempt::Failed(format!("the server's reply cannot be stored: {error}")),
        }
    }

    fn may_repeat(&self, message: &Message) -> bool {
        let is_harmless = |name| PROBES.contains(&name) || self.at_least_once.iter().any(|it| it == name);
        message.content.header(payload::OPERATION).is_some_and(is_harmless)
    }

    async fn probe(&self) -> Result<(), Outage> {
        let connected = pool::connect(&self.server).await;
        connected.map(drop).map_err(|error| Outage::down(format!("cannot reach {}: {error}", self.server)))
    }
}

impl Egress {
    /// Calls the server, following any location forwards. A client that was given a forward would bypass the mesh.
    async fn call(&self, request: Request<'_>, code_sets: Option<CodeSets>) -> Result<Frame, CallError> {
        let wants_reply = self.confirms_oneways || request.awaits == Awaits::Reply;
        let awaits = if wants_reply { Awaits::Reply } else { Awaits::Nothing };
        let mut pool_key =
            PoolKey { address: self.server.clone(), version: request.dialect().version, code_sets };
        let mut key = request.key.to_vec();
        for _ in 0..=FORWARDS {
            let mut hop = request.clone();
            (hop.key, hop.awaits) = (&key, awaits);
            let answer = self.pool.call(&pool_key, hop).await?;
            let Some(Reply { status, body, .. }) =
                Reply::read(&answer).ok().filter(|it| !it.status.is_final())
            else {
                return Ok(answer);
            };
            if status == Status::NeedsAddressing {
                return Err(CallError::Refused(
                    "the server requires a kind of address other than an object key".into(),
                ));
            }
            (pool_key.address, key) = self.forwarded(body, &pool_key).await?;
        }
        Err(CallError::Refused(format!("the server forwarded the call more than {FORWARDS} times")))
    }

    /// Reads the address and object key from the IOR of a location forward.
    async fn forwarded(
        &self,
        mut ior: Reader<'_>,
        pool_key: &PoolKey,
    ) -> Result<(HostPort, Vec<u8>), CallError> {
        let profiles = ior.string().and_then(|_| ior.list()).unwrap_or_default();
        let mut why =
            "the server forwarded the call to a reference with no IIOP address for its GIOP version"
                .to_owned();
        let profiles = profiles.into_iter().filter_map(|profile| Profile::read(profile).ok()?);
        for Profile { host, port, key, .. } in profiles.filter(|profile| profile.version >= pool_key.version)
        {
            let host = String::from_utf8_lossy(host);
            if let Some(address) = self.allowed(&host, port).await {
                return Ok((address, key.to_vec()));
            }
            why = format!("the server forwarded the call to {host:?}, which is not in forward_hosts");
        }
        Err(CallError::Refused(why))
    }

    /// Returns the address if the config allows forwards to `host`. Only names from the config are ever resolved.
    async fn allowed(&self, host: &str, port: u16) -> Option<HostPort> {
        let Ok(ip) = host.parse() else {
            let known = self.hosts.iter().find(|known| known.eq_ignore_ascii_case(host))?;
            return format!("{known}:{port}").parse().ok();
        };
        let wanted = SocketAddr::new(ip, port);
        for known in &self.hosts {
            if let Ok(Ok(mut addresses)) =
                timeout(LOOKUP, tokio::net::lookup_host((known.as_str(), port))).await
                && addresses.any(|address| address == wanted)
            {
                return wanted.to_string().parse().ok();
            }
        }
        None
    }
}
