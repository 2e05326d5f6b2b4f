//! The tables and keys of `waypost.toml`, as serde types, with one module for each kind of table.
//!
//! A config is read in two steps. Deserializing checks each value by itself, and [`Config::check`] then checks the
//! values against each other. Either kind of error gives a line number and a remedy.
//!
//! To add a key, add a field to its table's struct. If the core needs the key, also add it to [`Settings`] and copy it
//! in [`Config::settings`] or in the table's `settings` method. A key of the whole site also goes in [`SITE_KEYS`] and
//! in the `Default` of [`Config`].

mod addresses;
mod amqp;
mod broker;
mod contract;
mod dialling;
mod doors;
mod folder;
mod giop;
mod http;
mod kafka;
mod metering;
mod mqtt;
mod peer;
mod permission;
mod postgres;
mod postgres_url;
mod proxy;
mod queue;
mod retention;
mod rule;
mod subscription;
mod units;
mod webhook;

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waypost_mcl::ContractName;
use waypost_mcl::limits::SUBSCRIPTIONS;
use waypost_mcl::quic::{HostPort, PeerAddress};
use waypost_routing::SiteName;

pub use self::addresses::Addresses;
pub use self::amqp::AmqpConfig;
pub use self::contract::{ContractConfig, ContractLevel};
pub use self::dialling::{Bind, KEEPALIVES, Transport};
use self::doors::DOORS;
pub(crate) use self::doors::HIDDEN;
pub use self::doors::{DeferredConfig, TriggerConfig, Url, Workers};
pub use self::folder::FolderConfig;
pub use self::giop::GiopConfig;
pub use self::http::HttpConfig;
pub use self::kafka::{KafkaConfig, Sasl};
pub use self::mqtt::{BridgeConfig, BrokerUrl, MqttConfig, Password};
pub use self::peer::PeerConfig;
pub use self::permission::TopicConfig;
pub use self::postgres::{PostgresConfig, StoreConfig, TableName};
pub use self::postgres_url::{PostgresTls, PostgresUrl};
pub use self::proxy::Proxy;
pub use self::queue::{QueueConfig, QueuePattern, WhenFull};
pub use self::retention::RetentionConfig;
pub use self::rule::{NewAddress, Pattern, RuleConfig};
pub use self::subscription::SubscriptionConfig;
pub use self::units::{Period, Share, Size};
pub use self::webhook::{Headers, WebhookConfig};
use crate::settings::{Aging, Settings};
use crate::text::{self, Fault, TomlError};

/// The largest config file, in bytes. This is enough for a table for every queue that a site may have.
pub const CONFIG_BYTES: u64 = 16 << 20;

/// The keys that belong above the first table, and nowhere else.
const SITE_KEYS: &[&str] = &[
    "site",
    "listen",
    "advertise",
    "default_route",
    "max_bytes",
    "auto_create",
    "aging",
    "aging_share",
    "trouble_after",
    "remote_admin",
    "fleet_host_access",
];

/// The most rules. Every send is matched against each of them.
const RULES: usize = 1000;

/// A site's configuration. It serializes with the same keys as the file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The site that this config is for. This is only a check: the site's name comes from its certificate.
    pub site: Option<SiteName>,
    /// Where the site's key is, if it has been moved out of the site's folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_file: Option<PathBuf>,
    /// The site's earlier key, if the store was written before the key was replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store_key_file: Option<PathBuf>,
    /// Where the agent accepts links.
    pub listen: Option<Addresses<HostPort>>,
    /// The address that this site puts in its invitations.
    pub advertise: Option<PeerAddress>,
    /// The site toward which messages go when their destination is not on the map.
    pub default_route: Option<SiteName>,
    /// The most space that the site's messages may take.
    pub max_bytes: Option<Size>,
    /// Whether a queue that has no table is created on first use.
    pub auto_create: bool,
    /// How long a message waits to gain one level of priority.
    pub aging: Period,
    /// The fraction of contested turns that are decided by aged priority.
    pub aging_share: Share,
    /// How long messages may be stuck or unread before that is reported as a problem.
    pub trouble_after: Period,
    /// Whether the site carries out the commands of admin sites, and takes their fleet config.
    pub remote_admin: bool,
    /// Whether the fleet config may run programs on this machine, and name its files and folders.
    pub fleet_host_access: bool,
    /// The database that holds the store, if that is not in the site's folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store: Option<StoreConfig>,
    /// The sites to dial.
    #[serde(rename = "peer", deserialize_with = "peer::last_of_each_address")]
    pub peers: Vec<PeerConfig>,
    /// The settings of queues, and their aliases.
    #[serde(rename = "queue")]
    pub queues: BTreeMap<QueuePattern, QueueConfig>,
    /// The rules that set options on messages or redirect them. An earlier rule overrides a later one.
    #[serde(rename = "rule", skip_serializing_if = "Vec::is_empty")]
    pub rules: Vec<RuleConfig>,
    /// The topics whose publications enter this site's queues.
    #[serde(rename = "subscription", skip_serializing_if = "Vec::is_empty")]
    pub subscriptions: Vec<SubscriptionConfig>,
    /// Who may publish and subscribe.
    #[serde(rename = "topic", skip_serializing_if = "BTreeMap::is_empty")]
    pub topics: BTreeMap<waypost_mcl::Pattern, TopicConfig>,
    /// The delay contracts that senders can ask for.
    #[serde(rename = "contract", skip_serializing_if = "BTreeMap::is_empty")]
    pub contracts: BTreeMap<ContractName, ContractConfig>,
    /// The HTTP API, if it is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http: Option<HttpConfig>,
    /// The MQTT broker, if it is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mqtt: Option<MqttConfig>,
    /// The other MQTT brokers with which topics are exchanged.
    #[serde(rename = "mqtt_bridge", skip_serializing_if = "Vec::is_empty")]
    pub mqtt_bridges: Vec<BridgeConfig>,
    /// The AMQP broker, if it is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub amqp: Option<AmqpConfig>,
    /// The queues whose messages are posted to a URL.
    #[serde(rename = "webhook", skip_serializing_if = "Vec::is_empty")]
    pub webhooks: Vec<WebhookConfig>,
    /// The queues whose messages start a command.
    #[serde(rename = "trigger", skip_serializing_if = "Vec::is_empty")]
    pub triggers: Vec<TriggerConfig>,
    /// The doors that store HTTP requests, or replay them to a service.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deferred_http: Vec<DeferredConfig>,
    /// The doors that store CORBA calls, or replay them to a server.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub giop: Vec<GiopConfig>,
    /// The folders whose files are sent, and those in which messages are saved.
    #[serde(rename = "folder", skip_serializing_if = "Vec::is_empty")]
    pub folders: Vec<FolderConfig>,
    /// The queues that are written to PostgreSQL tables, and the outboxes whose rows are sent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub postgres: Vec<PostgresConfig>,
    /// The queues that are written to Kafka topics, and the topics whose records are sent.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kafka: Vec<KafkaConfig>,
}

impl Default for Config {
    fn default() -> Self {
        let Aging { step, share } = Aging::default();
        Self {
            site: None,
            key_file: None,
            store_key_file: None,
            listen: None,
            advertise: None,
            default_route: None,
            max_bytes: None,
            auto_create: true,
            aging: Period(step),
            aging_share: Share(share),
            trouble_after: Period(Settings::with_max_bytes(0).trouble_after),
            remote_admin: true,
            fleet_host_access: false,
            store: None,
            peers: Vec::new(),
            queues: BTreeMap::new(),
            rules: Vec::new(),
            subscriptions: Vec::new(),
            topics: BTreeMap::new(),
            contracts: BTreeMap::new(),
            http: None,
            mqtt: None,
            amqp: None,
            mqtt_bridges: Vec::new(),
            webhooks: Vec::new(),
            triggers: Vec::new(),
            deferred_http: Vec::new(),
            giop: Vec::new(),
            folders: Vec::new(),
            postgres: Vec::new(),
            kafka: Vec::new(),
        }
    }
}

impl Config {
    /// The name of the first table that concerns the site's own messages, and not only its links, if there is one.
    pub fn table_about_messages(&self) -> Option<&'static str> {
        let counts = [
            ("queue", self.queues.len()),
            ("rule", self.rules.len()),
            ("subscription", self.subscriptions.len()),
            ("topic", self.topics.len()),
            ("contract", self.contracts.len()),
            ("mqtt", self.mqtt.iter().len()),
            ("mqtt_bridge", self.mqtt_bridges.len()),
            ("amqp", self.amqp.iter().len()),
            ("webhook", self.webhooks.len()),
            ("trigger", self.triggers.len()),
            ("deferred_http", self.deferred_http.len()),
            ("giop", self.giop.len()),
            ("folder", self.folders.len()),
            ("postgres", self.postgres.len()),
            ("kafka", self.kafka.len()),
        ];
        counts.into_iter().find(|&(_, count)| count > 0).map(|(table, _)| table)
    }

    /// Parses and checks the text of a config file.
    pub fn parse(text: &str) -> Result<Self, TomlError> {
        let config: Self = text::from_toml(text).map_err(|mut error| {
            if let Some(key) = error.unknown_key.as_deref().filter(|key| SITE_KEYS.contains(key)) {
                error.message =
                    format!("{key:?} is a setting of the whole site; move it above the first table");
            }
            error
        })?;
        config.check().map_err(|fault| fault.locate(text))?;
        Ok(config)
    }

    /// Checks the rules that involve more than one key or table.
    pub fn check(&self) -> Result<(), Fault> {
        queue::check_count(&self.queues).map_err(|fault| fault.within("queue"))?;
        for (name, queue) in &self.queues {
            queue.check(name, self).map_err(|fault| fault.within(name).within("queue"))?;
        }
        for (name, contract) in &self.contracts {
            contract.check(name, &self.contracts).map_err(|fault| fault.within(name).within("contract"))?;
        }
        for (index, (pattern, topic)) in self.topics.iter().enumerate() {
            topic.check(index).map_err(|fault| fault.within(pattern).within("topic"))?;
        }
        check_each("rule", &self.rules, RULES, |rule| rule.check(self.site.as_ref(), &self.contracts))?;
        let mut queues = Settings { auto_create: self.auto_create, ..Settings::with_max_bytes(0) };
        queue::apply(&self.queues, &mut queues);
        check_each("subscription", &self.subscriptions, SUBSCRIPTIONS, |table| table.check(&queues))?;
        check_each("webhook", &self.webhooks, DOORS, |table| table.check(&queues))?;
        check_each("trigger", &self.triggers, DOORS, |table| table.check(&queues))?;
        check_each("deferred_http", &self.deferred_http, DOORS, |table| table.check(&queues))?;
        check_each("giop", &self.giop, DOORS, |table| table.check(self.site.as_ref(), &queues))?;
        check_each("folder", &self.folders, DOORS, |table| table.check(&self.folders, &queues))?;
        check_each("postgres", &self.postgres, DOORS, |table| table.check(&self.postgres, &queues))?;
        check_each("kafka", &self.kafka, DOORS, |table| table.check(&self.kafka, &queues))?;
        self.store.as_ref().map_or(Ok(()), StoreConfig::check).map_err(|fault| fault.within("store"))?;
        check_each("mqtt_bridge", &self.mqtt_bridges, DOORS, |table| table.check(&self.mqtt_bridges))?;
        self.mqtt.as_ref().map_or(Ok(()), MqttConfig::check).map_err(|fault| fault.within("mqtt"))?;
        self.amqp.as_ref().map_or(Ok(()), AmqpConfig::check).map_err(|fault| fault.within("amqp"))?;
        check_each("peer", &self.peers, usize::MAX, PeerConfig::check)?;
        self.http.as_ref().map_or(Ok(()), HttpConfig::check).map_err(|fault| fault.within("http"))
    }

    /// Prints the config as TOML, with names in lower case, sizes in bytes and secrets hidden.
    pub fn to_toml(&self) -> String {
        toml::to_string(self).expect("every value of a config has a form in TOML")
    }

    /// Builds the settings for the core of `site`. The config must have passed [`check`](Self::check).
    /// `default_max_bytes` is used if the config has no `max_bytes`.
    pub fn settings(&self, site: &SiteName, default_max_bytes: u64) -> Settings {
        let mut settings = Settings {
            default_route: self.default_route.clone(),
            dials: self.peers.iter().map(PeerConfig::dial).collect(),
            auto_create: self.auto_create,
            remote_admin: self.remote_admin,
            aging: Aging { step: self.aging.get(), share: self.aging_share.get() },
            trouble_after: self.trouble_after.get(),
            rules: self.rules.iter().map(|rule| rule.settings(site)).collect(),
            subscriptions: self.subscriptions.iter().map(SubscriptionConfig::settings).collect(),
            topics: self.topics.iter().map(|(pattern, topic)| topic.settings(pattern)).collect(),
            local_topics: self
                .topics
                .iter()
                .filter(|(_, it)| it.local)
                .map(|(pattern, _)| pattern.clone())
                .collect(),
            contracts: self
                .contracts
                .iter()
                .map(|(name, contract)| (name.clone(), contract.settings()))
                .collect(),
            ..Settings::with_max_bytes(self.max_bytes.map_or(default_max_bytes, Size::bytes))
        };
        let mut queues = self.queues.clone();
        if self.mqtt.is_some() || !self.mqtt_bridges.is_empty() {
            queue::add_for_doors(&mut queues, mqtt::QUEUES, site);
        }
        if self.amqp.is_some() && !self.auto_create {
            queue::add_pattern(&mut queues, AmqpConfig::QUEUES);
        }
        queue::apply(&queues, &mut settings);
        settings
    }
}

/// Runs `check` on each `[[key]]` table, and fails if there are more than `most`.
fn check_each<T>(
    key: &str,
    tables: &[T],
    most: usize,
    check: impl Fn(&T) -> Result<(), Fault>,
) -> Result<(), Fault> {
    tables.iter().enumerate().try_for_each(|(index, table)| {
        let too_many = || Fault::new(format!("a site may have at most {most} [[{key}]] tables; merge some"));
        let checked = if index < most { check(table) } else { Err(too_many()) };
        checked.map_err(|fault| fault.within(index).within(key))
    })
}

/// The addresses to write into a new site's config.
#[derive(Clone, Debug, Default)]
pub struct SiteAddresses {
    /// Where the site accepts links.
    pub listen: Option<HostPort>,
    /// The address that the site puts in its invitations.
    pub advertise: Option<PeerAddress>,
    /// Where the site serves the HTTP API.
    pub http: Option<HostPort>,
}

/// The text of a new site's config. No value needs escaping, because names and addresses cannot contain quotes.
pub fn first_text(
    site: &SiteName,
    reach: &SiteAddresses,
    default_route: Option<&SiteName>,
    peers: &[PeerAddress],
) -> String {
    fn setting(key: &str, value: Option<&impl fmt::Display>, example: &str) -> String {
        value.map_or_else(|| format!("# {key} = \"{example}\""), |value| format!("{key} = \"{value}\""))
    }
    let listen = setting("listen", reach.listen.as_ref(), "[::]:7400");
    let advertise = setting("advertise", reach.advertise.as_ref(), "hq.example.com:7400");
    let default_route = setting("default_route", default_route, "hq");
    let http =
        reach.http.as_ref().map(|address| format!("\n[http]\nlisten = \"{address}\"\n")).unwrap_or_default();
    let peers: String = peers.iter().map(|peer| format!("\n[[peer]]\naddress = \"{peer}\"\n")).collect();
    format!(
        "# `waypost check` shows how this file is understood, and `waypost reload` puts a change in force.
site = \"{site}\"

# Where other sites can dial this one (UDP and TCP), and the address that its invitations name.
{listen}
{advertise}

# Messages for a site that is not on the map go toward this one.
{default_route}

# The most space that messages may take. The default is half of the free disk.
# max_bytes = \"10GiB\"

# Append a [[peer]] table (address, cost) for each site to dial, a [queue.NAME] table
# (max_messages, max_bytes) for each queue to limit, and a [[rule]] table (match, priority, ttl, via)
# for each kind of message to treat in its own way.
{http}{peers}"
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use waypost_mcl::{Priority, Qos};

    use super::*;
    use crate::settings::{Level, QueueSettings};

    fn site() -> SiteName {
        "shop".parse().unwrap()
    }

    #[test]
    fn policy_reaches_the_core_and_reads_back_as_it_is_printed() {
        let text = "aging = '2 Hours'\naging_share = 1\nauto_create = false
            [queue.ticks]\nmax_messages = 1\nwhen_full = 'Drop-Oldest'\nmax_attempts = 3
            [[rule]]\nmatch = 'Pay-?'\npriority = 'HIGH'\nqos = 'Gold'\nvia = ['North']\nto = '*@Backup'
            [[rule]]\nmatch = '*@old'\nto = 'strays'
            [[rule]]\nmatch = 'a@*'\nto = 'b@*'\nqos = 'best-effort'\nttl = '90s'
            [contract.gold]\nexpected = '1s'\nmaximum = '1m'\nlevel = 'Negotiated'\nfallback = 'tin'
            [contract.tin]\nexpected = '1h'\nmaximum = '1h'\nlevel = 'guaranteed'\npriority = 'low'";
        let config = Config::parse(text).unwrap();
        assert_eq!(Config::parse(&config.to_toml()).unwrap(), config);

        let Settings { aging, auto_create, queues, rules, contracts, .. } = config.settings(&site(), 1);
        assert_eq!((aging, auto_create), (Aging { step: Duration::from_secs(7200), share: 1.0 }, false));
        let ticks = &queues[&"ticks".parse().unwrap()];
        assert_eq!((ticks.drops_oldest, ticks.max_attempts), (true, Some(3)));
        let moves = rules.iter().map(|rule| format!("{} {:?} {:?}", rule.pattern, rule.queue, rule.site));
        let expected = ["pay-?@* None Some(backup)", "*@old Some(strays) Some(shop)", "a@* Some(b) None"];
        assert_eq!(moves.collect::<Vec<_>>(), expected);
        let [gold, tin] = ["gold", "tin"].map(|name| name.parse::<ContractName>().unwrap());
        assert_eq!(rules[0].options.qos, Some(Qos::Contract(gold.clone())));
        assert_eq!(rules[2].options.qos, Some(Qos::BestEffort));
        assert_eq!((contracts[&gold].priority, contracts[&tin].priority), (Priority::Normal, Priority::Low));
        assert_eq!(contracts[&gold].level, Level::Negotiated(Some(tin)));
    }

    #[test]
    fn settings_reach_the_core() {
        let text = "Default_Route = 'HQ'\n[Queue.Orders]\nmax_messages = 5\nmax_bytes = '2 KiB'";
        let settings = Config::parse(text).unwrap().settings(&site(), 77);
        assert_eq!((settings.default_route, settings.max_bytes), (Some("hq".parse().unwrap()), 77));
        let orders = &settings.queues[&"orders".parse().unwrap()];
        assert_eq!(
            orders,
            &QueueSettings { max_messages: Some(5), max_bytes: Some(2048), ..Default::default() }
        );
        assert_eq!(Config::parse("max_bytes = 9").unwrap().settings(&site(), 77).max_bytes, 9);
    }

    #[test]
    fn a_queue_has_its_own_table_or_else_the_most_specific_pattern() {
        let tables = ["*", "orders.*", "orders.??", "orders.e*", "Orders.EU", "_*"].into_iter().zip(1..);
        let text: String =
            tables.map(|(name, max)| format!("[queue.'{name}']\nmax_messages = {max}\n")).collect();
        let config =
            Config::parse(&(text + "[queue.old]\nalias = 'New'\n[queue.pay]\nservice = true")).unwrap();
        assert_eq!(Config::parse(&config.to_toml()).unwrap(), config);

        let settings = config.settings(&site(), 1);
        let max = |name: &str| settings.queue(settings.resolve(&name.parse().unwrap()))?.max_messages;
        let names = ["old", "orders.asia", "orders.us", "orders.es", "orders.eu", "_reply"];
        assert_eq!(names.map(max), [1, 2, 3, 4, 5, 6].map(Some));
        assert_eq!(Vec::from_iter(settings.services().map(|name| name.as_str())), ["pay"]);
    }

    #[test]
    fn a_retention_is_a_time_a_size_or_both() {
        let minutes = Some(Duration::from_secs(300));
        for (text, time, bytes) in [
            ("'5m'", minutes, None),
            ("'5 MB'", None, Some(5_000_000)),
            ("['1KiB', '5m']", minutes, Some(1024)),
        ] {
            let config = Config::parse(&format!("[queue.log]\nretention = {text}")).unwrap();
            assert_eq!(Config::parse(&config.to_toml()).unwrap(), config);
            let retention = config.settings(&site(), 1).queues[&"log".parse().unwrap()].retention;
            assert_eq!(retention, Some(crate::settings::Retention { time, bytes }));
        }
    }

    #[test]
    fn no_secret_is_printed() {
        let text = "[[peer]]\naddress = 'a:1'\nproxy = 'socks5://me:hush@proxy:1080'
            [[webhook]]\nqueue = 'a'\nurl = 'http://a/b?key=hush'\nheaders = { Authorization = 'Bearer hush' }";
        let config = Config::parse(text).unwrap();
        let printed = format!("{} {config:?}", config.to_toml());
        assert!(printed.contains("socks5://me:***@proxy:1080") && !printed.contains("hush"), "{printed}");
    }

    #[test]
    fn last_peer_table_for_an_address_wins() {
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
            ("\n[[peer]]\ncost = 1", 2, "\"address\" is missing"),
            ("[[peer]]\naddress = 'hq'", 2, "is not HOST:PORT"),
            ("[[peer]]\naddress = 'a:1'\ncost = 0", 3, "a positive whole number"),
            ("[peer]\naddress = 'a:1'", 1, "two brackets"),
            ("[queue.a]\ncolour = 1", 2, "the keys here are max_messages, max_bytes"),
            ("[queue.orders]\n\n[queue.Orders]", 3, "\"orders\" is given twice"),
            ("\n[queue.'a b']", 2, "use letters"),
            ("[queue.a]\nalias = 'b'\n[queue.b]\nalias = 'c'", 2, "an alias itself"),
            ("[queue.a]\nalias = 'b'\nmax_messages = 1", 2, "move them to [queue.b]"),
            ("[queue.'a*']\nalias = 'b'", 2, "single permanent queue"),
            ("[queue.a]\nalias = '_b'", 2, "single permanent queue"),
            ("[queue._a]\nservice = true", 2, "single permanent queue"),
            ("[queue.a]\nretention = '5M'", 2, "is not a retention"),
            ("[queue.a]\nretention = 100", 2, "a time such as"),
            ("[queue.a]\nretention = ['1d', '2d']", 2, "one of each"),
            ("[queue.a]\nretention = '1d'\nmax_messages = 5", 2, "retention alone"),
            ("[queue._a]\nretention = '1d'", 2, "temporary"),
            ("max_bytes = '1GB'\n[queue.a]\nretention = '600MB'", 3, "half of max_bytes"),
            ("\n[queue.'a~b']", 2, "use letters"),
            ("[[webhook]]\nqueue = 'a'\nurl = 'example.com/a'", 3, "not a URL"),
            ("[[webhook]]\nqueue = 'a'\nurl = 'http://me:pw@example.com'", 3, "no user name"),
            ("[[webhook]]\nqueue = 'a'\nurl = 'http://example.com:99999'", 3, "URL"),
            ("[[webhook]]\nqueue = 'a'\nurl = 'http://a'\nca_file = 'x'", 4, "https"),
            ("[[webhook]]\nqueue = 'a'", 1, "url or url_file"),
            ("[[webhook]]\nqueue = 'a'\nurl = 'http://a'\nheaders = 'A: 1'", 4, "a table with text values"),
            ("[[webhook]]\nqueue = 'a'\nurl = 'http://a'\nheaders = { Webhook-Id = '1' }", 4, "sets itself"),
            ("[[peer]]\naddress = 'a:1'\nproxy = 'ftp://a:1'", 3, "socks5://"),
            ("[[peer]]\naddress = 'a:1'\nproxy = 'http://a:1'\ntransport = 'quic'", 4, "only TCP"),
            ("[[folder]]\nwatch = 'out'\nsave = 'in'", 1, "one end"),
            ("[[folder]]\nwatch = 'a'\nto = 'q'\n[[folder]]\nwatch = 'a/b'\nto = 'r'", 2, "sent twice"),
            ("[[trigger]]\nqueue = 'a'\ncommand = 'tr a b'", 3, "list its words"),
            ("[[trigger]]\nqueue = 'a'\ncommand = ['tr']\nworkers = 0", 4, "from 1 to 256"),
            ("auto_create = false\n[[trigger]]\nqueue = 'a'\ncommand = ['tr']", 3, "no such queue"),
            ("[[deferred_http]]\nlisten = 'a:1'\nto = 'a@b'\nworkers = 2", 1, "one end"),
            ("[[deferred_http]]\nlisten = 'a:1'\nto = 'a@all'", 3, "one reply"),
            ("[[deferred_http]]\nqueue = 'a'\nserver = 'http://a/api'", 3, "its own path"),
            ("[http]\nlisten = 'a:1'\nkey_file = 'k'", 1, "needs both"),
            ("max_bytes = 'lots'", 1, "such as 65536"),
            ("max_bytes = -1", 1, "above zero"),
            ("\nsite = hq", 2, "quoted"),
        ] {
            let error = Config::parse(text).unwrap_err();
            assert!(error.line == line && error.message.contains(words), "{text:?} gives {error}");
        }
    }
}
