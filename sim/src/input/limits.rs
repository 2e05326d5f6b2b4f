//! How large an input may be. One that passes a limit is refused before anything is run.

use std::time::Duration;

/// The bytes in a topology or a contact plan: fifty times the largest in the Topology Zoo.
pub const FILE_BYTES: u64 = 16 << 20;

/// How deep graphs in GraphML, lists in GML and the keys of a setting may nest.
pub const DEPTH: usize = 32;

/// The attributes of one XML element. The parser compares each with every other.
pub const XML_ATTRIBUTES: usize = 128;

/// The namespace declarations in an XML file. The parser copies those in force at each one.
pub const XML_NAMESPACES: usize = 4096;

/// The characters that are kept of a label.
pub const LABEL: usize = 200;

/// The sites in a mesh. Each keeps the whole map, so memory grows with the square of this.
pub const SITES: usize = 2000;

/// The links in a mesh.
pub const LINKS: usize = 20_000;

/// The latest time and the longest duration: a century. No sum of a few such overflows.
pub const TIME: Duration = waypost_config::units::LONGEST;

/// The longest delay of a link: light crosses the solar system in less.
pub const DELAY: Duration = Duration::from_secs(7 * 86_400);

/// The bytes in a scenario, which is parsed again for each run.
pub const SCENARIO_BYTES: usize = 1 << 20;

/// The patterns in a scenario. Each is tried on every site.
pub const PATTERNS: usize = 1000;

/// The dated contacts of all links together. One link has at most [`waypost_routing::CONTACTS`].
pub const ALL_CONTACTS: usize = 1_000_000;

/// The events in a run, counting one for each site or link that they befall.
pub const EVENTS: usize = 100_000;

/// The shortest mean time up or down. A connection takes about as long to open.
pub const OUTAGE: Duration = Duration::from_millis(100);

/// The messages that a run is expected to send. The result of each is kept.
pub const MESSAGES: u64 = 1_000_000;

/// The bytes in their bodies and replies together. Simulated disks are memory.
pub const TRAFFIC_BYTES: u64 = 4 << 30;

/// The files times the combinations of settings in a sweep. All are checked before the first is run.
pub const VARIANTS: usize = 1000;
