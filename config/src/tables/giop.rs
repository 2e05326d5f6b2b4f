//! The two ends of the door for CORBA.

use std::net::IpAddr;
use std::num::NonZeroU8;

use serde::{Deserialize, Serialize};
use waypost_mcl::quic::{HostPort, PeerAddress};
use waypost_mcl::{Invalid, Options, Priority, QueueName, Recipients, RoutePolicy, SiteName};

use super::doors::{Workers, recipients};
use super::queue::check_lasting;
use super::units::{Period, Size, some_word};
use crate::settings::Settings;
use crate::text::Fault;

/// The largest `max_body`, in bytes. A message is held in memory whole.
const LARGEST_BODY: u64 = 1 << 30;

/// A `[[giop]]` table. It has `listen` and `to` at the client's site, and `queue` and `server` at the server's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table headed [[giop]], with two brackets")]
pub struct GiopConfig {
    /// Where clients connect.
    pub listen: Option<HostPort>,
    /// Where their calls go.
    #[serde(serialize_with = "recipients::serialize", deserialize_with = "recipients::one")]
    pub to: Option<Recipients>,
    /// The repository ids that the objects are said to have, without asking the server.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub type_ids: Vec<String>,
    /// How long a client is kept waiting for a reply.
    pub wait: Option<Period>,
    /// How urgent the calls are.
    #[serde(deserialize_with = "some_word")]
    pub priority: Option<Priority>,
    /// Their time to live.
    pub ttl: Option<Period>,
    /// Sites to pass, in this order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub via: Vec<SiteName>,
    /// Sites never to pass.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoid: Vec<SiteName>,
    /// The most links to cross.
    pub max_hops: Option<NonZeroU8>,
    /// Whether some other server forwards clients to this door.
    pub forwarded_clients: Option<bool>,
    /// The queue that holds the calls.
    pub queue: Option<QueueName>,
    /// The server to which they are replayed.
    pub server: Option<HostPort>,
    /// With more than one, calls from different connections may reach it out of order.
    pub workers: Option<Workers>,
    /// The longest that one call may take.
    pub timeout: Option<Period>,
    /// The operations that are replayed again when they may have been carried out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub at_least_once: Vec<String>,
    /// Whether the server is asked to reply to oneways.
    pub confirm_oneways: Option<bool>,
    /// The hosts, beside the server's own, to which it may forward a call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub forward_hosts: Vec<String>,
    /// The largest request or reply.
    pub max_body: Option<Size>,
}

impl GiopConfig {
    /// What each call is given, unless its own policies say otherwise.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.priority = self.priority;
        options.ttl = self.ttl.map(Period::get);
        options.route.via.clone_from(&self.via);
        options.route.avoid.clone_from(&self.avoid);
        options.route.max_hops = self.max_hops.map(NonZeroU8::get);
        options
    }

    /// `here` is the site that the table is for, if that is known.
    pub(super) fn check(&self, here: Option<&SiteName>, settings: &Settings) -> Result<(), Fault> {
        if self.max_body.is_some_and(|size| size.bytes() > LARGEST_BODY) {
            return Err(Fault::new("a call is held in memory whole; give at most 1GiB").within("max_body"));
        }
        let for_client = self.listen.is_some()
            || self.to.is_some()
            || self.wait.is_some()
            || self.forwarded_clients.is_some()
            || self.options() != Options::default();
        let for_server = self.queue.is_some()
            || self.server.is_some()
            || self.workers.is_some()
            || self.timeout.is_some()
            || self.confirm_oneways.is_some()
            || !(self.at_least_once.is_empty() && self.forward_hosts.is_empty());
        match self {
            Self { listen: Some(_), to: Some(to), .. } if !for_server => self.check_route(to, here),
            Self { type_ids, .. } if for_server && !for_client && !type_ids.is_empty() => {
                Err(Fault::new("the server knows its own types; move this to the client's site")
                    .within("type_ids"))
            }
            Self { queue: Some(queue), server: Some(server), .. } if !for_client => {
                PeerAddress::try_from(server.clone()).map_err(|error| Fault::new(error).within("server"))?;
                self.check_hosts().map_err(|fault| fault.within("forward_hosts"))?;
                check_lasting(&queue.without_group(), settings)
            }
            _ => Err(Fault::new(
                "a table is for one end; at the client's site give listen and to (and type_ids, wait, priority, ttl, \
                 via, avoid, max_hops, forwarded_clients), and at the server's queue and server (and workers, \
                 timeout, at_least_once, confirm_oneways, forward_hosts)",
            )),
        }
    }

    fn check_route(&self, to: &Recipients, here: Option<&SiteName>) -> Result<(), Fault> {
        let options = self.options();
        let is_local = matches!(to, Recipients::One(to) if to.site().is_none() || to.site() == here);
        if is_local && options.route != RoutePolicy::default() {
            return Err(Fault::new(Invalid::RouteToSelf).within("to"));
        }
        if let Some(here) = here.filter(|here| self.avoid.contains(here)) {
            return Err(Fault::new(Invalid::AvoidsItsOwnRoute(here.clone())).within("avoid"));
        }
        options.check_for(to).map_err(Fault::new)
    }

    fn check_hosts(&self) -> Result<(), Fault> {
        let is_host = |host: &&String| {
            host.parse::<IpAddr>().is_ok() || format!("{host}:1").parse::<HostPort>().is_ok()
        };
        match self.forward_hosts.iter().find(|host| !is_host(host) || host.starts_with('[')) {
            Some(wrong) => {
                Err(Fault::new(format!("{wrong:?} is no host; give a name or an IP address, with no port")))
            }
            None => Ok(()),
        }
    }
}
