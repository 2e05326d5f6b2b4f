//! The `[[giop]]` table, which configures either end of the door for CORBA.

use std::net::IpAddr;
use std::num::NonZeroU8;

use serde::{Deserialize, Serialize};
use waypost_mcl::quic::{HostPort, PeerAddress};
use waypost_mcl::{Invalid, Options, Priority, QueueName, Recipients, RoutePolicy, SiteName};

use super::doors::{Workers, recipients};
use super::queue::check_permanent;
use super::units::{Period, Size};
use crate::settings::Settings;
use crate::text::Fault;

/// The largest value of `max_body`, in bytes. A whole call is kept in memory.
const LARGEST_BODY: u64 = 1 << 30;

/// A `[[giop]]` table. At the client's site it has `listen` and `to`. At the server's site it has `queue` and `server`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table headed [[giop]], with two brackets")]
pub struct GiopConfig {
    /// Where clients connect.
    pub listen: Option<HostPort>,
    /// Where the clients' calls are sent.
    #[serde(serialize_with = "recipients::serialize", deserialize_with = "recipients::one")]
    pub to: Option<Recipients>,
    /// The repository ids that the door reports for the objects, without asking the server.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub type_ids: Vec<String>,
    /// How long a client is kept waiting for a reply.
    pub wait: Option<Period>,
    /// The priority of the calls.
    pub priority: Option<Priority>,
    /// The time to live of the calls.
    pub ttl: Option<Period>,
    /// The sites that calls must pass through, in this order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub via: Vec<SiteName>,
    /// The sites that calls must not pass through.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoid: Vec<SiteName>,
    /// The most links that a call may cross.
    pub max_hops: Option<NonZeroU8>,
    /// Whether some other server forwards clients to this door.
    pub forwarded_clients: Option<bool>,
    /// The queue that holds the calls.
    pub queue: Option<QueueName>,
    /// The server to which the calls are replayed.
    pub server: Option<HostPort>,
    /// How many calls are replayed at once. With more than one, calls from different connections may reach the server
    /// out of order.
    pub workers: Option<Workers>,
    /// The longest that one call may take.
    pub timeout: Option<Period>,
    /// The operations that are replayed even if an earlier attempt may have been carried out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub at_least_once: Vec<String>,
    /// Whether the server is asked to reply to oneway calls.
    pub confirm_oneways: Option<bool>,
    /// The hosts, other than its own, to which the server may forward a call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub forward_hosts: Vec<String>,
    /// The largest request or reply.
    pub max_body: Option<Size>,
}

impl GiopConfig {
    /// The send options of each call, unless the call's own CORBA policies override them.
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.priority = self.priority;
        options.ttl = self.ttl.map(Period::get);
        options.route.via.clone_from(&self.via);
        options.route.avoid.clone_from(&self.avoid);
        options.route.max_hops = self.max_hops.map(NonZeroU8::get);
        options
    }

    /// Checks the table. `here` is the site that the config is for, if that is known.
    pub(super) fn check(&self, here: Option<&SiteName>, settings: &Settings) -> Result<(), Fault> {
        if self.max_body.is_some_and(|size| size.bytes() > LARGEST_BODY) {
            return Err(Fault::new("a whole call is kept in memory; give at most 1GiB").within("max_body"));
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
                check_permanent(&queue.without_group(), settings)
            }
            _ => Err(Fault::new(
                "a table configures one end; at the client's site give listen and to (and optionally type_ids, wait, \
                 priority, ttl, via, avoid, max_hops, forwarded_clients), and at the server's site give queue and \
                 server (and optionally workers, timeout, at_least_once, confirm_oneways, forward_hosts)",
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
            Some(wrong) => Err(Fault::new(format!(
                "{wrong:?} is not a host; give a name or an IP address, with no port"
            ))),
            None => Ok(()),
        }
    }
}
