//! The server's end: replaying each request, and replying with what the server answers.

mod link;

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::timeout;
use waypost_config::{GiopConfig, Period};
use waypost_mcl::{Client, Delivery, Message};
use waypost_site::HostPort;

use self::link::{Links, Manner, Mishap};
use super::letter::{self, NOT_RUN, Unreadable};
use super::wire::{Awaits, CodeSets, Frame, Profile, Reader, Reply, Request, Status};
use crate::body::Taken;
use crate::delivery::{Attempt, Handler, Outage, Terms};
use crate::door::Service;
use crate::workers::Workers;

const USUAL_TIME_LIMIT: Duration = Duration::from_secs(60);

/// The most forwards that one call follows.
const FORWARDS: usize = 4;

/// The longest that the names of the configured hosts may take to be looked up.
const LOOKUP: Duration = Duration::from_secs(10);

/// Questions about an object that every ORB answers, and that change nothing.
const PROBES: [&str; 3] = ["_is_a", "_non_existent", "_not_existent"];

struct Egress {
    server: HostPort,
    /// The hosts to which a call may be forwarded, the server's among them.
    hosts: Vec<String>,
    at_least_once: Vec<String>,
    confirms_oneways: bool,
    max_body: usize,
    links: Links,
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
        links: Links::new(workers, table.timeout.map_or(USUAL_TIME_LIMIT, Period::get), max_body),
    };
    // The links keep the time, for only they know whether the server has seen anything of a call.
    let terms = Terms { keeps_order: true, ..Terms::default() };
    Workers { queue, count: workers, terms }.service(egress)
}

impl Handler for Egress {
    async fn attempt(&self, client: &Client, delivery: &Delivery) -> Attempt {
        let refused = |why: String| match delivery.attempt() {
            1 => Attempt::Wrong(format!("{NOT_RUN}: {why}")),
            _ => Attempt::Wrong(why),
        };
        let message = delivery.message();
        let (frame, code_sets) = match letter::unpack(client, &message.content, self.max_body).await {
            Ok(unpacked) => unpacked,
            Err(unreadable) => return refused(unreadable.to_string()),
        };
        let request = match Request::read(&frame) {
            Ok(request) if request.has_key => request,
            Ok(_) => return refused("it has no object key".into()),
            Err(malformed) => return refused(Unreadable::from(malformed).to_string()),
        };
        // The header decides whether a call may be repeated, so it must be true.
        if message
            .content
            .header(letter::OPERATION)
            .is_some_and(|name| name != String::from_utf8_lossy(request.operation))
        {
            return refused("its header names another operation".into());
        }
        let is_oneway = request.awaits != Awaits::Reply;
        let reply = match self.call(request, code_sets).await {
            Ok(reply) => reply,
            Err(Mishap::Away(why)) => return Attempt::Outage(Outage::down(why)),
            Err(Mishap::Refused(why)) => return refused(why),
            Err(Mishap::Broken(why)) => return Attempt::Failed(why),
            Err(Mishap::Spoilt(why)) => return Attempt::Wrong(why),
        };
        if Reply::read(&reply).is_ok_and(|reply| reply.asks_for_time()) {
            return Attempt::Outage(Outage::busy(format!("{} raised TRANSIENT", self.server), None));
        }
        // Nobody else would hear of a oneway's failure.
        if is_oneway && let Some(name) = Reply::read(&reply).ok().and_then(|reply| reply.system_exception()) {
            return Attempt::Wrong(format!("the server raised {name}"));
        }
        if message.reply_to.is_none() {
            return Attempt::Done(Taken::default());
        }
        match letter::pack(client, reply.into_bytes().into(), code_sets).await {
            Ok(reply) => Attempt::Done(reply),
            Err(error) => Attempt::Failed(format!("the server's reply cannot be stored: {error}")),
        }
    }

    fn may_repeat(&self, message: &Message) -> bool {
        let is_harmless = |name| PROBES.contains(&name) || self.at_least_once.iter().any(|it| it == name);
        message.content.header(letter::OPERATION).is_some_and(is_harmless)
    }

    async fn probe(&self) -> Result<(), Outage> {
        let connected = link::connect(&self.server).await;
        connected.map(drop).map_err(|error| Outage::down(format!("cannot reach {}: {error}", self.server)))
    }
}

impl Egress {
    /// Follows forwards itself, for a client that was handed one would leave the mesh.
    async fn call(&self, request: Request<'_>, code_sets: Option<CodeSets>) -> Result<Frame, Mishap> {
        let wants_reply = self.confirms_oneways || request.awaits == Awaits::Reply;
        let awaits = if wants_reply { Awaits::Reply } else { Awaits::Nothing };
        let mut manner =
            Manner { address: self.server.clone(), version: request.dialect().version, code_sets };
        let mut key = request.key.to_vec();
        for _ in 0..=FORWARDS {
            let mut hop = request.clone();
            (hop.key, hop.awaits) = (&key, awaits);
            let answer = self.links.call(&manner, hop).await?;
            let Some(Reply { status, body, .. }) =
                Reply::read(&answer).ok().filter(|it| !it.status.is_final())
            else {
                return Ok(answer);
            };
            if status == Status::NeedsAddressing {
                return Err(Mishap::Refused("the server wants more than an object key".into()));
            }
            (manner.address, key) = self.forwarded(body, &manner).await?;
        }
        Err(Mishap::Refused(format!("the server forwarded it more than {FORWARDS} times")))
    }

    /// The address and key in a forward's IOR.
    async fn forwarded(&self, mut ior: Reader<'_>, manner: &Manner) -> Result<(HostPort, Vec<u8>), Mishap> {
        let profiles = ior.string().and_then(|_| ior.list()).unwrap_or_default();
        let mut why = "the server forwarded it to no IIOP address of its version".to_owned();
        let profiles = profiles.into_iter().filter_map(|profile| Profile::read(profile).ok()?);
        for Profile { host, port, key, .. } in profiles.filter(|profile| profile.version >= manner.version) {
            let host = String::from_utf8_lossy(host);
            if let Some(address) = self.allowed(&host, port).await {
                return Ok((address, key.to_vec()));
            }
            why = format!("the server forwarded it to {host:?}, which is not among the forward_hosts");
        }
        Err(Mishap::Refused(why))
    }

    /// Only names from the config are ever looked up.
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
