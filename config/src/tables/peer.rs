//! The `[[peer]]` table, which names a site to dial and sets the link's options.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};
use waypost_mcl::quic::PeerAddress;
use waypost_mcl::{LinkPolicy, Priority};
use waypost_routing::{SiteName, Timetable, Window};

use super::addresses::Addresses;
use super::dialling::{self, Bind, Transport};
use super::metering::{LinkBudget, Rate};
use super::proxy::{self, Proxy};
use super::units::Period;
use crate::settings::Dial;
use crate::text::Fault;

/// A `[[peer]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[peer]] table")]
pub struct PeerConfig {
    /// Where the peer listens. A name is looked up again at each dial. Several addresses are tried together, and the first
    /// to answer is used.
    pub address: Addresses<PeerAddress>,
    /// What the link adds to the cost of a path.
    #[serde(default = "default_cost")]
    pub cost: NonZeroU32,
    /// The times of the week at which the link may be used. Empty means at any time.
    #[serde(default, with = "windows", skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<Window>,
    /// The local address or interface to dial from. With `None`, the system chooses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bind: Option<Bind>,
    /// The transport that the link uses.
    #[serde(default)]
    pub transport: Transport,
    /// How long the link may be idle before it is tested. This is also the shortest time between dials.
    #[serde(default = "dialling::default_keepalive", deserialize_with = "dialling::keepalive")]
    pub keepalive: Period,
    /// Distinguishes this link from others to the same site. Tables with the same name, or with none, are one link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<SiteName>,
    /// The lowest priority that may cross the link. A message counts at the priority that it was sent with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub min_priority: Option<Priority>,
    /// The highest rate at which each end sends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// The most traffic in each period, counting both directions.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget: Option<LinkBudget>,
    /// The proxy to dial through, in place of the environment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    /// A file that holds the proxy's URL, as an alternative to `proxy`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_file: Option<PathBuf>,
}

impl PeerConfig {
    /// Whether the table names a proxy. If it does, the peer is never dialled directly.
    pub fn has_proxy(&self) -> bool {
        self.proxy.is_some() || self.proxy_file.is_some()
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.has_proxy() && self.transport == Transport::Quic {
            return Err(Fault::new("a proxy carries only TCP; leave this key out").within("transport"));
        }
        proxy::check(self.proxy.as_ref(), self.proxy_file.as_ref())
    }

    /// The parts of the table that the core needs.
    pub fn dial(&self) -> Dial {
        let policy = LinkPolicy {
            name: self.name.clone(),
            min_priority: self.min_priority.unwrap_or(Priority::VeryLow),
            rate: self.rate.map(|rate| rate.0),
            budget: self.budget.map(|budget| budget.0),
        };
        let timetable = (!self.windows.is_empty()).then(|| Arc::new(Timetable::Weekly(self.windows.clone())));
        Dial { address: self.address.to_string(), cost: self.cost.get(), policy, timetable }
    }
}

/// Serde functions for the `windows` key, which is a list of texts.
mod windows {
    use serde::{Deserialize, Deserializer, Serializer, de};
    use waypost_routing::{WINDOWS, Window};

    pub(super) fn serialize<S: Serializer>(windows: &[Window], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(windows.iter().map(Window::to_string))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Window>, D::Error> {
        let texts = Vec::<String>::deserialize(deserializer)?;
        if !(1..=WINDOWS).contains(&texts.len()) {
            return Err(de::Error::custom(format!(
                "give from 1 to {WINDOWS} windows, or leave the key out for a link that is always open"
            )));
        }
        texts.iter().map(|text| text.parse().map_err(de::Error::custom)).collect()
    }
}

fn default_cost() -> NonZeroU32 {
    const { NonZeroU32::new(10).unwrap() }
}

/// Reads the `[[peer]]` tables. A later table for an address replaces an earlier one, so that a script can change a
/// link by appending to the file. An earlier table is kept if it has a `name` and the later one's differs, since it is
/// then a separate link.
pub(super) fn last_of_each_address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<PeerConfig>, D::Error> {
    let mut peers: Vec<PeerConfig> = Vec::new();
    for peer in Vec::<PeerConfig>::deserialize(deserializer)? {
        peers.retain(|earlier| {
            let is_other_link = earlier.name.is_some() && earlier.name != peer.name;
            earlier.address != peer.address || is_other_link
        });
        peers.push(peer);
    }
    Ok(peers)
}
