//! The sites to dial.

use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use waypost_mcl::quic::PeerAddress;
use waypost_mcl::{LinkPolicy, Priority};
use waypost_routing::{SiteName, Timetable, Window};

use super::metering::{Allowance, Rate};
use super::proxy::{self, Proxy};
use super::units::{Period, some_word, word};
use super::way::{self, Bind, Transport};
use crate::settings::Dial;
use crate::text::Fault;

/// A `[[peer]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[peer]] table")]
pub struct PeerConfig {
    /// Where the peer listens. A name is looked up again at each dial.
    pub address: PeerAddress,
    /// What the link adds to the cost of a path.
    #[serde(default = "default_cost")]
    pub cost: NonZeroU32,
    /// The times of the week at which the link may be used. With none, any.
    #[serde(default, with = "windows", skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<Window>,
    /// The local address or interface to dial from. With none, the system chooses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bind: Option<Bind>,
    /// What carries the link.
    #[serde(default, deserialize_with = "word")]
    pub transport: Transport,
    /// How long the link may be quiet before it is tested, and the least time between dials.
    #[serde(default = "way::default_keepalive", deserialize_with = "way::keepalive")]
    pub keepalive: Period,
    /// Tells the link from others to the same site. Tables with one name, or none, are one link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<SiteName>,
    /// Messages that were sent at a lower priority do not cross.
    #[serde(default, deserialize_with = "some_word", skip_serializing_if = "Option::is_none")]
    pub min_priority: Option<Priority>,
    /// The most that each end sends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    /// The most that may cross, both ways together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget: Option<Allowance>,
    /// The proxy to dial through, in place of the environment's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    /// A file that names the proxy instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_file: Option<PathBuf>,
}

impl PeerConfig {
    /// Whether the table names a proxy, and so rules out every other way.
    pub fn has_proxy(&self) -> bool {
        self.proxy.is_some() || self.proxy_file.is_some()
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.has_proxy() && self.transport == Transport::Quic {
            return Err(Fault::new("a proxy carries only TCP; leave this key out").within("transport"));
        }
        proxy::check(self.proxy.as_ref(), self.proxy_file.as_ref())
    }

    /// What the core is told of it.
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

/// Windows as the text that people write.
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

/// A later table for an address replaces an earlier one, so a script can set a cost by appending. One with another
/// name stays: it is another link.
pub(super) fn last_of_each_address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<PeerConfig>, D::Error> {
    struct Peers;

    impl<'de> Visitor<'de> for Peers {
        type Value = Vec<PeerConfig>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("tables headed [[peer]], with two brackets")
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut tables: A) -> Result<Self::Value, A::Error> {
            let mut peers: Vec<PeerConfig> = Vec::new();
            while let Some(peer) = tables.next_element::<PeerConfig>()? {
                peers.retain(|earlier| {
                    earlier.address != peer.address || (earlier.name.is_some() && earlier.name != peer.name)
                });
                peers.push(peer);
            }
            Ok(peers)
        }
    }

    deserializer.deserialize_seq(Peers)
}
