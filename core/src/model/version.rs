//! The versions of the values of a topic, by which a newer value replaces an older one.

use serde::{Deserialize, Serialize};

/// Orders the values that one site has published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Version {
    /// A random id of the publisher's store, so that a site which was wiped need not know its last serial.
    pub(crate) store: u64,
    pub(crate) serial: u64,
}

impl Version {
    /// Whether this version replaces one that arrived earlier. A version from a different store always does.
    pub(crate) fn replaces(self, earlier: Self) -> bool {
        self.store != earlier.store || self.serial > earlier.serial
    }
}

/// Marks a stored message as its topic's retained value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Retained {
    pub(crate) version: Version,
    /// Whether the value is being replayed to a new subscription, rather than published.
    pub(crate) replayed: bool,
}

/// Marks a parcel as one value of a topic, so that a relay can drop its body once a newer value supersedes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TopicVersion {
    /// A hash of the topic's name, which is keyed so that a relay cannot guess the name.
    pub(crate) topic: [u8; 16],
    pub(crate) version: Version,
    pub(crate) supersedes: bool,
}
