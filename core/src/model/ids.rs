//! The ids of connections, lanes, bodies and transfers.

use std::fmt;

use serde::{Deserialize, Serialize};
use waypost_mcl::LargeBody;
use waypost_routing::{Epoch, SiteName};

/// Identifies one connection to another site. The driver never reuses an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(u64);

impl LinkId {
    /// Makes the id with this number.
    pub fn new(number: u64) -> Self {
        Self(number)
    }

    /// Returns the id's number.
    pub fn number(self) -> u64 {
        self.0
    }
}

/// Identifies one connection from a client. The driver never reuses an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(u64);

impl ClientId {
    /// Makes the id with this number.
    pub fn new(number: u64) -> Self {
        Self(number)
    }
}

/// Identifies a link at one of its ends: the site at the other end, and the link's name if it has one.
pub type LinkKey = (SiteName, Option<SiteName>);

/// Identifies a lane among the lanes of its origin.
///
/// A lane is the messages that one site, in one epoch, sends to one mailbox at one priority and under one
/// route policy. They are numbered densely from zero, so that a gap shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LaneId {
    pub(crate) epoch: Epoch,
    pub(crate) index: u64,
}

/// Identifies a lane in the whole mesh.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LaneName {
    pub(crate) lane: LaneId,
    pub(crate) origin: SiteName,
}

/// Identifies a body, or a large body, in this site's store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BodyId(pub(crate) u64);

impl BodyId {
    pub(crate) fn of(large: &LargeBody) -> Self {
        Self(large.handle)
    }
}

/// Identifies one of a site's forward queues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ForwardQueueId(pub(crate) u64);

/// The place of a custody record in its forward queue. Each slot holds at most one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Slot {
    /// The first number of a run of messages, the number that a recall cancels, or the epoch that made a receipt.
    At(u64),
    Probe,
}

/// Identifies a parcel on a link by its place at the sender. The receiver echoes this in its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Transfer {
    pub(crate) queue: ForwardQueueId,
    pub(crate) slot: Slot,
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slot {
            Slot::At(number) => write!(f, "#{}.{:x}", self.queue.0, number % 0x10000),
            Slot::Probe => write!(f, "#{}.probe", self.queue.0),
        }
    }
}

/// Identifies a split frame on its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SplitNo(pub(crate) u64);
