//! The settings that the core runs with: the operator's choices, and the limits that keep an agent bounded.
//!
//! [`Config::settings`](crate::Config::settings) builds them from a checked config, and the simulator builds them
//! directly. The core assumes the invariants that are stated on the fields.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::{ContractName, LinkPolicy, Options, Pattern, Priority, QueueName, Subscription};
use waypost_routing::{SiteName, Timetable};
use wildmatch::WildMatch;

pub use crate::permission::{Permission, Sites, TopicSettings};

/// The largest frame between two sites, in bytes. The largest parcel or digest fits in it. A larger frame closes the
/// link.
pub const PEER_FRAME: usize = 4 << 20;

/// Starts the names of the queues in which doors keep the messages of their clients' sessions. Such a client may be away for
/// long, so it is no problem if nobody reads the queue.
pub const SESSION_QUEUES: &str = "waypost.session.";

/// The settings of the queues for admin sites, which no table of the config changes.
static FOR_ADMINS: LazyLock<QueueSettings> = LazyLock::new(QueueSettings::default);

/// The settings that the core acts on.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The site toward which parcels go when their destination is not on the map.
    pub default_route: Option<SiteName>,
    /// The links that the site is configured to dial.
    pub dials: Vec<Dial>,
    /// The most space that the site's messages may take, in bytes.
    pub max_bytes: u64,
    /// The queues that have settings of their own.
    pub queues: BTreeMap<QueueName, QueueSettings>,
    /// The settings of all other queues, by the first pattern that matches. `*` is any text, and `?` one character.
    pub queue_patterns: Vec<(String, QueueSettings)>,
    /// Maps each alias to its queue. No alias points to another alias, and none is temporary.
    pub aliases: BTreeMap<QueueName, QueueName>,
    /// Whether a queue that has no settings is created on first use.
    pub auto_create: bool,
    /// Whether the site carries out the commands of admin sites, and takes their fleet config.
    pub remote_admin: bool,
    /// The subscriptions in the config. Their filters are valid.
    pub subscriptions: Vec<Subscription>,
    /// How the priority of waiting messages rises with their age.
    pub aging: Aging,
    /// The rules, in order. Each rule that matches a message sets the options that the sender and earlier rules left
    /// unset.
    pub rules: Vec<Rule>,
    /// The contracts, by name. Every fallback exists, and no chain of fallbacks forms a loop.
    pub contracts: BTreeMap<ContractName, Contract>,
    /// How long messages may be stuck or unread before that is reported as a problem.
    pub trouble_after: Duration,
    /// Who may publish and subscribe.
    pub topics: Vec<TopicSettings>,
    /// The topics whose subscriptions are not advertised. `topics` keeps their publications from leaving.
    pub local_topics: Vec<Pattern>,
    /// The certificates and revocations in the site's folder.
    pub papers: Vec<Bytes>,
    /// Internal limits, which only the simulator and tests change.
    pub limits: Limits,
}

impl Settings {
    /// The default settings for a site with `max_bytes` of space for messages.
    pub fn with_max_bytes(max_bytes: u64) -> Self {
        Self {
            default_route: None,
            dials: Vec::new(),
            max_bytes,
            queues: BTreeMap::new(),
            queue_patterns: Vec::new(),
            aliases: BTreeMap::new(),
            auto_create: true,
            remote_admin: true,
            subscriptions: Vec::new(),
            aging: Aging::default(),
            rules: Vec::new(),
            contracts: BTreeMap::new(),
            trouble_after: Duration::from_secs(60),
            topics: Vec::new(),
            local_topics: Vec::new(),
            papers: Vec::new(),
            limits: Limits::default(),
        }
    }

    /// The settings of a queue, if it has any. Its permissions and `audit` may also come from less specific tables.
    pub fn queue(&self, name: &QueueName) -> Option<&QueueSettings> {
        self.tables_for(name).next()
    }

    /// The tables that cover a queue, the most specific first. A temporary queue matches only patterns that start with
    /// `_`, and other queues match only the rest.
    pub(crate) fn tables_for(&self, name: &QueueName) -> impl Iterator<Item = &QueueSettings> {
        let matches = |pattern: &str| {
            let is_of_kind = pattern.starts_with('_') == name.is_temporary() && !name.is_for_admins();
            is_of_kind && WildMatch::new(pattern).matches(name.as_str())
        };
        let by_pattern = self.queue_patterns.iter().filter(move |(pattern, _)| matches(pattern));
        let own = if name.is_for_admins() { Some(&*FOR_ADMINS) } else { self.queues.get(name) };
        own.into_iter().chain(by_pattern.map(|(_, settings)| settings))
    }

    /// The settings of every queue and every pattern of queues.
    pub fn queue_tables(&self) -> impl Iterator<Item = &QueueSettings> {
        self.queues.values().chain(self.queue_patterns.iter().map(|(_, settings)| settings))
    }

    /// The compiled patterns of the rules, in order.
    pub fn rule_patterns(&self) -> Vec<WildMatch> {
        self.rules.iter().map(|rule| WildMatch::new(&rule.pattern)).collect()
    }

    /// The queue that `name` is an alias of, or `name` itself.
    pub fn resolve<'a>(&'a self, name: &'a QueueName) -> &'a QueueName {
        self.aliases.get(name).unwrap_or(name)
    }

    /// The queues that the site offers to the mesh as services.
    pub fn services(&self) -> impl Iterator<Item = &QueueName> {
        self.queues.iter().filter(|(_, settings)| settings.service).map(|(name, _)| name)
    }
}

/// A link that a site dials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dial {
    /// The peer's address. The core only displays and compares it.
    pub address: String,
    /// What the link adds to the cost of a path.
    pub cost: u32,
    /// The limits on what may cross the link.
    pub policy: LinkPolicy,
    /// The times at which the link is dialled. `None` means always.
    pub timetable: Option<Arc<Timetable>>,
}

/// The settings of one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSettings {
    /// The most messages in the queue, including leased ones.
    pub max_messages: Option<u64>,
    /// The most bytes of bodies and headers in the queue. An empty queue accepts one message of any size.
    pub max_bytes: Option<u64>,
    /// Whether a full queue drops its oldest message to accept a new one. Otherwise it refuses the new one.
    pub drops_oldest: bool,
    /// The number of failed attempts after which a message becomes a dead letter. `None` means [`MAX_ATTEMPTS`].
    pub max_attempts: Option<u32>,
    /// Whether the site offers the queue to the mesh as a service.
    pub service: bool,
    /// If set, the queue is a stream, and this is the only limit on its size.
    pub retention: Option<Retention>,
    /// The sites whose messages the queue accepts.
    pub allow_from: Sites,
    /// The other sites to whose queue of this name this site may send.
    pub allow_to: Sites,
    /// Whether each message goes in the audit logs of both ends.
    pub audit: Option<bool>,
}

/// How much a stream keeps, whether or not it has been read. The oldest messages are deleted at whichever limit is
/// reached first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// How long a message is kept after it entered the stream.
    pub time: Option<Duration>,
    /// The most bytes of bodies and headers. The newest message is kept whatever its size.
    pub bytes: Option<u64>,
}

/// The default for `max_attempts`. With the pauses between them, this many attempts outlast a consumer that fails for a
/// quarter of an hour.
pub const MAX_ATTEMPTS: u32 = 25;

/// How the priority of waiting messages rises with their age, so that low priorities are not starved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Aging {
    /// A message gains one level of priority for each `step` that it waits. Never zero.
    pub step: Duration,
    /// The fraction of contested turns that are decided by aged priority, from 0 (strict priority) to 1.
    pub share: f64,
}

impl Default for Aging {
    fn default() -> Self {
        Self { step: Duration::from_secs(60), share: 0.25 }
    }
}

/// A rule that sets options on the messages for some addresses, or redirects them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// `QUEUE@SITE` in lower case, in which `*` stands for any text and `?` for one character. It is matched
    /// against the address that the sender gave, with this site's name added to a bare queue.
    pub pattern: String,
    /// The options to set. Only the priority, QoS, time to live and route policy are used.
    pub options: Options,
    /// The queue to which the messages are redirected.
    pub queue: Option<QueueName>,
    /// The site to which the messages are redirected.
    pub site: Option<SiteName>,
}

/// A delay contract: how soon messages should be delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contract {
    /// The delay within which a message has its full value.
    pub expected: Duration,
    /// The delay at which a message has no value left. At least `expected`.
    pub maximum: Duration,
    /// The priority of the contract's messages, unless their sender or a rule sets one.
    pub priority: Priority,
    /// What to do when the maximum cannot be met.
    pub level: Level,
}

/// What to do when a contract's maximum cannot be met.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Level {
    /// Refuse the message.
    Guaranteed,
    /// Fall back to this contract, or with `None` to plain assured delivery.
    Negotiated(Option<ContractName>),
}

/// The core's internal limits. The simulator lowers them so that its runs reach them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The bytes of messages at which a parcel is full. A larger message gets a parcel to itself.
    pub parcel_bytes: usize,
    /// Replaces `parcel_bytes` on a route that is known to be fast. Fewer parcels need fewer signatures, but on a slow
    /// link a large parcel would delay an urgent one.
    pub fast_parcel_bytes: usize,
    /// The most bytes that a link may have queued in the driver. The link gets no further parcel until they are sent,
    /// so this is about the most that an urgent parcel waits behind. A slow link queues only one piece.
    pub link_unsent_bytes: usize,
    /// The most bytes of parcels that a link may have unacknowledged. It gets no more until the neighbour takes some.
    pub link_window_bytes: usize,
    /// The most bytes of writes that may wait for the next commit. Beyond this the core is congested. The limit is
    /// above `link_window_bytes`, because a relay may have a whole window unwritten.
    pub batch_bytes: usize,
    /// The work after which a bulk operation pauses to let clients and links be served. Each row that is read or
    /// written is one unit, and each kilobyte is another.
    pub step_work: u64,
    /// The bytes beyond `max_bytes` that parcels may use, so that full sites cannot deadlock. Beyond the reserve, every
    /// parcel of messages is refused.
    pub reserve_bytes: u64,
    /// The most lanes that a site stores for one origin; a parcel of a further lane is refused. This also limits the
    /// probes and receipts for one origin, where a further one replaces the oldest.
    pub lanes: u64,
    /// The most ranges of out-of-order messages that a destination keeps for a lane. A parcel that would add another is
    /// refused.
    pub lane_ranges: usize,
    /// The most queues at a site. Messages for a further queue are refused. Other sites may create queues only up to
    /// nine tenths of the limit.
    pub queues: usize,
    /// The most messages of one queue that may be leased or delayed at once. At the limit, deliveries wait.
    pub leases: usize,
    /// The most named consumer groups of one stream. A consumer for a further group is refused.
    pub groups: usize,
    /// The most messages that a consumer group reads from its stream without being able to deliver them yet, such as
    /// those waiting behind their order key. At the limit the group stops reading.
    pub group_window: u64,
    /// The most work that a filtered search may do in one consumer's turn: one step for each message, and another for
    /// each 256 bytes read. The search continues in the consumer's next turn.
    pub search_steps: usize,
    /// The most bytes of messages that are delivered to a client before it has read them from its socket.
    pub client_unread_bytes: usize,
    /// The most hops that a parcel may make without waiting anywhere. More than that suggests a routing loop, so the
    /// parcel is delayed.
    pub hops_without_wait: u32,
    /// The most parcels that are resent for one receipt. Another probe is sent at once to find the rest.
    pub resent_parcels: usize,
    /// The most bytes of best-effort messages that a site keeps in memory. Further ones are dropped.
    pub best_effort_bytes: usize,
    /// The most parts of one large body that have custody records at its origin. The next part gets one when the next
    /// hop takes the lowest.
    pub parts_in_custody: u64,
    /// The bytes at which a page of a stick is full. A page, including the item that fills it, must fit in a client's
    /// request.
    pub page_bytes: usize,
    /// Whether bodies are compressed when that saves space. The simulator can turn this off, because it recognises
    /// messages by their bytes.
    pub compresses: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            parcel_bytes: (64 << 10) - 256,
            fast_parcel_bytes: (256 << 10) - 256,
            link_unsent_bytes: 64 << 10,
            link_window_bytes: 4 << 20,
            batch_bytes: 6 << 20,
            step_work: 8192,
            reserve_bytes: 64 << 20,
            lanes: 100_000,
            lane_ranges: 4096,
            queues: 100_000,
            leases: 100_000,
            groups: 1000,
            group_window: 4096,
            search_steps: 8192,
            client_unread_bytes: 4 << 20,
            hops_without_wait: 64,
            resent_parcels: 4096,
            best_effort_bytes: 32 << 20,
            parts_in_custody: 64,
            page_bytes: 512 << 10,
            compresses: true,
        }
    }
}
