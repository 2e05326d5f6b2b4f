//! The limits on the size of the simulator's input. An input that exceeds one is refused before anything runs.

use std::time::Duration;

/// The maximum size of a topology or contact plan, in bytes. This is fifty times the largest in the Topology Zoo.
pub const FILE_BYTES: u64 = 16 << 20;

/// The maximum nesting of graphs in GraphML, lists in GML, and the keys of a setting.
pub const DEPTH: usize = 32;

/// The maximum number of attributes on one XML element. The parser compares each with every other.
pub const XML_ATTRIBUTES: usize = 128;

/// The maximum number of namespace declarations in an XML file. At each one, the parser copies all that are in scope.
pub const XML_NAMESPACES: usize = 4096;

/// The maximum number of characters in a label. A longer label is truncated.
pub const LABEL: usize = 200;

/// The maximum number of sites.
pub const SITES: usize = 50_000;

/// The maximum number of sites times the number that are not leaves. Each of those keeps the whole map, and every site
/// keeps their records, so memory grows with this product.
pub const MAP_ENTRIES: usize = 4_000_000;

/// The maximum number of subscriptions of one site.
pub const SITE_SUBSCRIPTIONS: usize = 32;

/// The maximum number of links.
pub const LINKS: usize = 100_000;

/// The latest time and the longest duration: a century. Adding a few such values cannot overflow.
pub const TIME: Duration = waypost_config::units::LONGEST;

/// The longest delay of a link. Light crosses the solar system in less time.
pub const DELAY: Duration = Duration::from_secs(7 * 86_400);

/// The maximum size of a scenario, in bytes. A scenario is parsed again for each run.
pub const SCENARIO_BYTES: usize = FILE_BYTES as usize;

/// The maximum number of name patterns in a scenario. Each is matched against every site.
pub const PATTERNS: usize = 1000;

/// The maximum number of dated contacts over all links. One link has at most [`waypost_routing::CONTACTS`].
pub const ALL_CONTACTS: usize = 1_000_000;

/// The maximum number of events in a run, counting one for each site or link that an event affects.
pub const EVENTS: usize = 100_000;

/// The shortest mean time up or down. A connection takes about this long to open.
pub const OUTAGE: Duration = Duration::from_millis(100);

/// The maximum number of messages that a run may be expected to send. The result of each is kept in memory.
pub const MESSAGES: u64 = 20_000_000;

/// The maximum total size of all bodies and replies, in bytes. The agents handle every byte at every hop.
pub const TRAFFIC_BYTES: u64 = 1 << 40;

/// The sizes that one body may have. The smallest just fits the mark by which the ledger identifies a message.
pub const BODY_BYTES: std::ops::RangeInclusive<u64> = 16..=TRAFFIC_BYTES;

/// The maximum number of files times combinations of settings in a sweep. All are validated before the first runs.
pub const VARIANTS: usize = 1000;

/// The maximum size of a contact plan in JSON, in bytes. A contact takes about four times as much room there as in ION.
pub const JSON_BYTES: u64 = 64 << 20;
