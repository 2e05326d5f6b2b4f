//! What an operator decides, and the limits that keep an agent bounded.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::{ContractName, LinkPolicy, Options, Priority, QueueName, Subscription};
use waypost_routing::{SiteName, Timetable};
use wildmatch::WildMatch;

pub use crate::permission::{Sites, TopicSettings};

/// The largest frame between two sites, in bytes: room for the largest parcel or digest. A larger one
/// closes the link.
pub const PEER_FRAME: usize = 4 << 20;

/// The settings that the core acts on.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The site toward which parcels go when their destination is not on the map.
    pub default_route: Option<SiteName>,
    /// The links that the site is configured to dial.
    pub dials: Vec<Dial>,
    /// The room for messages, in bytes.
    pub max_bytes: u64,
    /// The queues that have settings of their own.
    pub queues: BTreeMap<QueueName, QueueSettings>,
    /// The settings of other queues, by the first pattern that matches: `*` is any text, and `?` one character.
    pub queue_patterns: Vec<(String, QueueSettings)>,
    /// Other names for queues. None stands for another alias, and none is temporary.
    pub aliases: BTreeMap<QueueName, QueueName>,
    /// Whether a queue that has no settings exists from its first use.
    pub auto_create: bool,
    /// The subscriptions that last as long as they are here. Their filters are sound.
    pub subscriptions: Vec<Subscription>,
    /// How waiting messages gain on more urgent ones.
    pub aging: Aging,
    /// In order. Each that matches sets what the sender and earlier rules have left unset.
    pub rules: Vec<Rule>,
    /// By name. No chain of fallbacks is a loop, or names one that is not here.
    pub contracts: BTreeMap<ContractName, Contract>,
    /// How long messages may stand still, or lie unread, before that counts as trouble.
    pub trouble_after: Duration,
    /// Who may publish and subscribe.
    pub topics: Vec<TopicSettings>,
    /// The certificates and revocations that the site's folder holds.
    pub papers: Vec<Bytes>,
    /// Sizes that only the simulator changes.
    pub limits: Limits,
}

impl Settings {
    /// The defaults, for a site with this much room.
    pub fn with_room(max_bytes: u64) -> Self {
        Self {
            default_route: None,
            dials: Vec::new(),
            max_bytes,
            queues: BTreeMap::new(),
            queue_patterns: Vec::new(),
            aliases: BTreeMap::new(),
            auto_create: true,
            subscriptions: Vec::new(),
            aging: Aging::default(),
            rules: Vec::new(),
            contracts: BTreeMap::new(),
            trouble_after: Duration::from_secs(60),
            topics: Vec::new(),
            papers: Vec::new(),
            limits: Limits::default(),
        }
    }

    /// The settings of a queue, if it has any. Only a pattern that starts with `_` is for temporary queues.
    pub fn queue(&self, name: &QueueName) -> Option<&QueueSettings> {
        let matches = |pattern: &str| {
            pattern.starts_with('_') == name.is_temporary() && WildMatch::new(pattern).matches(name.as_str())
        };
        let by_pattern = || self.queue_patterns.iter().find(|(pattern, _)| matches(pattern));
        self.queues.get(name).or_else(|| by_pattern().map(|(_, settings)| settings))
    }

    /// The patterns of the rules, in their order, ready to be matched.
    pub fn rule_patterns(&self) -> Vec<WildMatch> {
        self.rules.iter().map(|rule| WildMatch::new(&rule.pattern)).collect()
    }

    /// The queue that a name stands for.
    pub fn resolve<'a>(&'a self, name: &'a QueueName) -> &'a QueueName {
        self.aliases.get(name).unwrap_or(name)
    }

    /// The queues that the site offers to the mesh.
    pub fn services(&self) -> impl Iterator<Item = &QueueName> {
        self.queues.iter().filter(|(_, settings)| settings.service).map(|(name, _)| name)
    }
}

/// A link that a site dials.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dial {
    /// Where. The core only shows and compares it.
    pub address: String,
    /// What the link adds to the cost of a path.
    pub cost: u32,
    /// What may cross it.
    pub policy: LinkPolicy,
    /// The times at which it is dialled, unless that is always.
    pub timetable: Option<Arc<Timetable>>,
}

/// The settings of one queue.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSettings {
    /// The most messages in it, leased ones too.
    pub max_messages: Option<u64>,
    /// The most bytes of bodies and headers in it. An empty queue takes one message of any size.
    pub max_bytes: Option<u64>,
    /// Whether a full queue drops its oldest for a new message, instead of refusing that.
    pub drops_oldest: bool,
    /// The failed attempts after which a message becomes a dead letter. With `None`, [`MAX_ATTEMPTS`].
    pub max_attempts: Option<u32>,
    /// Whether the site offers it to the mesh.
    pub service: bool,
    /// With one, it is a stream, and has no other limit on its size.
    pub retention: Option<Retention>,
    /// The sites whose messages it takes.
    pub allow_from: Sites,
    /// Whether each delivery goes in the audit log.
    pub audit: bool,
}

/// What a stream keeps, read or not. Its oldest messages go at whichever limit comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// How long a message stays, from when it entered.
    pub time: Option<Duration>,
    /// The most bytes of bodies and headers. The newest message stays whatever its size.
    pub bytes: Option<u64>,
}

/// With the pauses between them, so many attempts outlast a quarter of an hour of a consumer's troubles.
pub const MAX_ATTEMPTS: u32 = 25;

/// How waiting messages gain on more urgent ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Aging {
    /// The age for which a message gains one level. Not zero.
    pub step: Duration,
    /// The share of contested turns that go by aged priority: from 0, which is strict priority, to 1.
    pub share: f64,
}

impl Default for Aging {
    fn default() -> Self {
        Self { step: Duration::from_secs(60), share: 0.25 }
    }
}

/// What an operator gives the messages for some addresses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule {
    /// `QUEUE@SITE` in lower case, in which `*` stands for any text and `?` for one character. It is matched
    /// against the address that the sender gave, with this site's name added to a bare queue.
    pub pattern: String,
    /// Of these, the priority, QoS, time to live and route policy count.
    pub options: Options,
    /// The queue that the messages go to instead.
    pub queue: Option<QueueName>,
    /// The site that they go to instead.
    pub site: Option<SiteName>,
}

/// A delay that messages are to keep.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contract {
    /// The delay within which a message has its full worth.
    pub expected: Duration,
    /// The delay at which it has none: no less than `expected`.
    pub maximum: Duration,
    /// The priority of its messages, unless their sender or a rule gives one.
    pub priority: Priority,
    /// What to do when the maximum cannot be met.
    pub level: Level,
}

/// What to do when a contract's maximum cannot be met.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Level {
    /// Refuse the message.
    Guaranteed,
    /// Step down to this contract. With none, step down to plain assured delivery.
    Negotiated(Option<ContractName>),
}

/// Sizes that the simulator shrinks, so that they are reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The bytes of messages at which a parcel is closed. The store rounds a row up to a power of two, so
    /// this stops just short of one. A larger message has a parcel to itself.
    pub parcel_bytes: usize,
    /// The same on a way that has proved fast. Fewer parcels mean fewer signatures, but on a slow link a large
    /// one would keep an urgent one waiting.
    pub fast_parcel_bytes: usize,
    /// The bytes that a link may hold in the driver. It is given no further parcel until they have left, so
    /// this is about the most that an urgent parcel waits behind. A slow link holds less: one piece.
    pub link_unsent_bytes: usize,
    /// The bytes of parcels that a link may have unanswered. It is given no more until some are taken.
    pub link_window_bytes: usize,
    /// The bytes of writes that may wait for the next commit. Beyond them the core is
    /// congested. It stands above a link's window, which a relay may hold unwritten.
    pub batch_bytes: usize,
    /// The work after which a bulk operation pauses, so that clients and links are served meanwhile: one unit for each
    /// row that is read or written, and one more for each kilobyte.
    pub step_work: u64,
    /// The bytes beyond `max_bytes` that parcels may use to keep full sites from blocking each other.
    /// Beyond them every parcel of messages is refused.
    pub reserve_bytes: u64,
    /// The most lanes that a site holds for one origin: a parcel of a further one is refused. And the most probes and
    /// receipts: a further one takes the place of the oldest.
    pub lanes: u64,
    /// The most ranges in what a destination has of a lane out of order. A parcel that would add one is refused.
    pub lane_ranges: usize,
    /// The most queues at a site. Messages for a further one are refused, and from other sites at nine tenths of it.
    pub queues: usize,
    /// The most messages of one queue that may be leased, or pausing, at once. Deliveries wait there.
    pub leases: usize,
    /// The most named groups of one stream. A consumer for a further one is refused.
    pub groups: usize,
    /// The most messages that a group draws from its stream and cannot yet deliver, such as those behind their
    /// order key. It reads no further until some have gone.
    pub group_window: u64,
    /// The work that one consumer's turn may spend on a search: a step for each message, and another for each
    /// 256 bytes that are read. The search goes on in its next turn.
    pub search_steps: usize,
    /// The bytes of messages that a client is delivered before it must have read them.
    pub client_unread_bytes: usize,
    /// The hops that a parcel may make without waiting anywhere. More suggest a loop, so it is parked.
    pub rushed_hops: u32,
    /// The most parcels that one receipt has sent again. The next probe, sent at once, finds the rest.
    pub resent_parcels: usize,
    /// The bytes of best-effort messages that a site holds in memory. Further ones are dropped.
    pub fleeting_bytes: usize,
    /// The most parts of one large body that have tickets at its origin. The next gets one when the lowest is taken.
    pub ticketed_parts: u64,
    /// The bytes at which a page of a stick is closed. With the item that fills it, it must fit in a client's request.
    pub page_bytes: usize,
    /// Whether bodies are compressed where that pays. The simulator knows its messages by their bytes.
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
            rushed_hops: 64,
            resent_parcels: 4096,
            fleeting_bytes: 32 << 20,
            ticketed_parts: 64,
            page_bytes: 512 << 10,
            compresses: true,
        }
    }
}
