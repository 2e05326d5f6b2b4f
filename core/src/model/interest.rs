//! The frames in which a leaf asks its relays about other leaves. `mesh/gossip.rs` sends and receives them.

use serde::{Deserialize, Serialize};
use waypost_routing::{Feed, at_most};

/// The most interests that a leaf has. Instead of a further one, it takes an interest in all leaves.
pub(crate) const INTERESTS: usize = 1024;

/// The steps by which a relay keeps a leaf informed of the other leaves that concern it.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum InterestSync {
    /// From a leaf: further feeds to follow. A feed of one site comes with whether the leaf also needs that site's links.
    Ask {
        serial: u64,
        /// Beyond the limit, a leaf may still have an interest in all leaves, and one in their names.
        #[serde(deserialize_with = "at_most::<_, _, { INTERESTS + 2 }>")]
        feeds: Vec<(Feed, bool)>,
    },
    /// From a relay: it has sent every record of the feeds up to the `Ask` with this serial.
    Answer(u64),
    /// From a leaf: it has dropped interests or records, and will send its digest and its interests again.
    Forget,
}
