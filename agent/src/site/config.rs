//! `waypost.toml`: what an operator decides about a site.

use std::collections::BTreeMap;
use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::path::Path;

use bytesize::ByteSize;
use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use waypost_mcl::QueueName;
use waypost_routing::{SiteName, Window};

use super::{HostPort, PeerAddress, SiteError};
use crate::core::{QueueSettings, Settings};
use crate::text::{self, TomlError};

/// The largest config, in bytes: room for a table for every queue that a site may have.
const CONFIG_BYTES: u64 = 16 << 20;

/// The keys that belong above the first table, and nowhere else.
const SITE_KEYS: [&str; 5] = ["site", "listen", "advertise", "default_route", "max_bytes"];

/// A site's configuration. It serializes with the keys of its file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The site that this config is for. The name itself comes from the certificate.
    pub site: Option<SiteName>,
    /// Where the agent accepts links.
    pub listen: Option<HostPort>,
    /// The address that this site's invitations name.
    pub advertise: Option<PeerAddress>,
    /// The site toward which messages go when their destination is not on the map.
    pub default_route: Option<SiteName>,
    /// The room for messages.
    pub max_bytes: Option<Size>,
    /// The sites to dial.
    #[serde(rename = "peer", deserialize_with = "last_of_each_address")]
    pub peers: Vec<PeerConfig>,
    /// The queues that have settings of their own.
    #[serde(rename = "queue")]
    pub queues: BTreeMap<QueueName, QueueConfig>,
}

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

/// A `[queue.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [queue.NAME] table")]
pub struct QueueConfig {
    /// The most messages in the queue.
    pub max_messages: Option<NonZeroU64>,
    /// The most bytes in the queue.
    pub max_bytes: Option<Size>,
}

impl Config {
    /// Reads and checks a file.
    pub fn load(path: &Path) -> Result<Self, SiteError> {
        let text = text::read(path, CONFIG_BYTES).map_err(SiteError::io("read", path))?;
        Self::parse(&text).map_err(|error| SiteError::Config { path: path.to_owned(), error })
    }

    fn parse(text: &str) -> Result<Self, TomlError> {
        text::from_toml(text).map_err(|mut error| {
            if let Some(key) = error.unknown_key.as_deref().filter(|key| SITE_KEYS.contains(key)) {
                error.message =
                    format!("{key:?} is a setting of the whole site; move it above the first table");
            }
            error
        })
    }

    /// The config as a file would hold it, with names in lower case and sizes in bytes.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("every value of a config has a form in TOML")
    }

    /// What the core needs of this config. `default_room` stands in for a missing `max_bytes`.
    pub fn settings(&self, default_room: u64) -> Settings {
        let queues = self.queues.iter().map(|(name, queue)| {
            let max_messages = queue.max_messages.map(NonZeroU64::get);
            (
                name.clone(),
                QueueSettings {
                    max_messages,
                    max_bytes: queue.max_bytes.map(Size::bytes),
                    ..QueueSettings::default()
                },
            )
        });
        Settings {
            default_route: self.default_route.clone(),
            queues: queues.collect(),
            ..Settings::with_room(self.max_bytes.map_or(default_room, Size::bytes))
        }
    }
}

/// The text of a new site's config. No value needs escaping, for names and addresses hold no quotes.
pub(super) fn first_text(
    site: &SiteName,
    reach: &super::Reach,
    default_route: Option<&SiteName>,
    peers: &[PeerAddress],
) -> String {
    fn setting(key: &str, value: Option<&impl fmt::Display>, example: &str) -> String {
        value.map_or_else(|| format!("# {key} = \"{example}\""), |value| format!("{key} = \"{value}\""))
    }
    let listen = setting("listen", reach.listen.as_ref(), "[::]:7400");
    let advertise = setting("advertise", reach.advertise.as_ref(), "hq.example.com:7400");
    let default_route = setting("default_route", default_route, "hq");
    let peers: String = peers.iter().map(|peer| format!("\n[[peer]]\naddress = \"{peer}\"\n")).collect();
    format!(
        "# The agent reads this file when it starts. `waypost check` shows how it is understood.
site = \"{site}\"

# Where other sites can dial this one (UDP), and the address that its invitations name.
{listen}
{advertise}

# Messages for a site that is not on the map go toward this one.
{default_route}

# The room for messages. The default is half of the free disk.
# max_bytes = \"10GiB\"

# Append a [[peer]] table (address, cost) for each site to dial, and a [queue.NAME] table
# (max_messages, max_bytes) for each queue to limit.
{peers}"
    )
}

/// A later table for an address replaces an earlier one, so a script can set a cost by appending.
fn last_of_each_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<PeerConfig>, D::Error> {
    struct Peers;

    impl<'de> Visitor<'de> for Peers {
        type Value = Vec<PeerConfig>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("tables headed [[peer]], with two brackets")
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, mut tables: A) -> Result<Self::Value, A::Error> {
            let mut peers: Vec<PeerConfig> = Vec::new();
            while let Some(peer) = tables.next_element::<PeerConfig>()? {
                peers.retain(|earlier| earlier.address != peer.address);
                peers.push(peer);
            }
            Ok(peers)
        }
    }

    deserializer.deserialize_seq(Peers)
}

/// A number of bytes above zero, written as a number or with a unit: `"64KiB"`, `"10 GB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Size(NonZeroU64);

impl Size {
    /// The number of bytes.
    pub fn bytes(self) -> u64 {
        self.0.get()
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SizeVisitor)
    }
}

struct SizeVisitor;

impl Visitor<'_> for SizeVisitor {
    type Value = Size;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size above zero, such as 65536 or \"64KiB\"")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Size, E> {
        let bytes = u64::try_from(number).ok().and_then(NonZeroU64::new);
        bytes.map(Size).ok_or_else(|| E::invalid_value(de::Unexpected::Signed(number), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
        let bytes = text.parse::<ByteSize>().ok().map(|size| size.as_u64());
        let bytes = bytes.filter(|&bytes| i64::try_from(bytes).is_ok()).and_then(NonZeroU64::new);
        bytes.map(Size).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_reach_the_core() {
        let text = "Default_Route = 'HQ'\n[Queue.Orders]\nmax_messages = 5\nmax_bytes = '2 KiB'";
        let settings = Config::parse(text).unwrap().settings(77);
        assert_eq!((settings.default_route, settings.max_bytes), (Some("hq".parse().unwrap()), 77));
        let orders = &settings.queues[&"orders".parse().unwrap()];
        assert_eq!(orders, &QueueSettings { max_messages: Some(5), max_bytes: Some(2048) });
        assert_eq!(Config::parse("max_bytes = 9").unwrap().settings(77).max_bytes, 9);
    }

    #[test]
    fn the_last_table_for_an_address_counts() {
        let text =
            "[[peer]]\naddress = 'a:1'\n[[peer]]\naddress = 'b:1'\n[[peer]]\naddress = 'A:1'\ncost = 3";
        let peers = Config::parse(text).unwrap().peers;
        let peers: Vec<_> = peers.iter().map(|peer| format!("{} {}", peer.address, peer.cost)).collect();
        assert_eq!(peers, ["b:1 10", "a:1 3"]);
    }

    #[test]
    fn an_error_names_its_line_and_remedy() {
        for (text, line, words) in [
            ("\nlisen = 'a:1'", 2, "did you mean \"listen\"?"),
            ("[[peers]]", 1, "did you mean \"peer\"?"),
            ("[[peer]]\nadress = 'a:1'", 2, "did you mean \"address\"?"),
            ("[[peer]]\naddress = 'a:1'\nlisten = 'a:2'", 3, "move it above the first table"),
            ("\n[[peer]]\ncost = 1", 2, "missing field `address`"),
            ("[[peer]]\naddress = 'hq'", 2, "is not HOST:PORT"),
            ("[[peer]]\naddress = 'a:1'\ncost = 0", 3, "nonzero"),
            ("[peer]\naddress = 'a:1'", 1, "two brackets"),
            ("[queue.a]\ncolour = 1", 2, "the keys here are max_messages, max_bytes"),
            ("[queue.orders]\n\n[queue.Orders]", 3, "\"orders\" is given twice"),
            ("\n[queue.'a b']", 2, "use letters"),
            ("max_bytes = 'lots'", 1, "such as 65536"),
            ("max_bytes = -1", 1, "above zero"),
            ("\nsite = hq", 2, "quoted"),
        ] {
            let error = Config::parse(text).unwrap_err();
            assert!(error.line == line && error.message.contains(words), "{text:?} gives {error}");
        }
    }
}
