//! The ids of messages and leases. Both print as text that is safe in URLs and file names, and parse from that text.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use waypost_routing::{Epoch, SiteName};

use crate::names::textual;
use crate::{Priority, QueueName};

/// Why a text is not a valid id.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum IdError {
    /// The text is not a [`MessageId`].
    #[error("not a message id; give the whole id, as `send` or `call --async` printed it")]
    Message,
    /// The text is not a [`Lease`].
    #[error("not a lease; give the \"lease\" field that `recv --lease` printed")]
    Lease,
}

/// The id of a message, unique across all sites and restarts.
///
/// Save an id as text with `to_string`, and read it back with `parse`. The order of ids does not tell which message was
/// sent first.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId {
    origin: SiteName,
    epoch: Epoch,
    counter: u64,
}

textual!(MessageId { origin, epoch, counter });

impl MessageId {
    #[doc(hidden)]
    pub fn new(origin: SiteName, epoch: Epoch, counter: u64) -> Self {
        Self { origin, epoch, counter }
    }

    /// The site at which the message was sent.
    pub fn origin(&self) -> &SiteName {
        &self.origin
    }

    #[doc(hidden)]
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    #[doc(hidden)]
    pub fn counter(&self) -> u64 {
        self.counter
    }

    /// The id of the message that was accepted `places` after this one in the same run.
    #[doc(hidden)]
    pub fn later(&self, places: u64) -> Self {
        Self { counter: self.counter.wrapping_add(places), ..self.clone() }
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.origin, self.epoch, self.counter)
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{:?}-{}", self.origin, self.epoch, self.counter)
    }
}

impl FromStr for MessageId {
    type Err = IdError;

    fn from_str(text: &str) -> Result<Self, IdError> {
        let mut parts = text.trim().rsplitn(3, '-');
        let mut read = || {
            let counter = parts.next()?.parse().ok()?;
            let epoch = Epoch::from_hex(parts.next()?)?;
            Some(Self { origin: parts.next()?.parse().ok()?, epoch, counter })
        };
        read().ok_or(IdError::Message)
    }
}

/// A message's position in a queue.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub queue: QueueName,
    pub priority: Priority,
    pub offset: u64,
}

/// The right to settle one delivery of one message.
///
/// A [timed lease](crate::Consuming::lease) can be passed to another process at the same site as text, with `to_string`
/// and `parse`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lease {
    place: Place,
    /// The epoch in which the message entered its queue. It is needed because a restored site reuses positions.
    entered: Epoch,
    attempt: u32,
}

textual!(Lease { place, entered, attempt });

#[doc(hidden)]
impl Lease {
    pub fn new(place: Place, entered: Epoch, attempt: u32) -> Self {
        Self { place, entered, attempt }
    }

    pub fn place(&self) -> &Place {
        &self.place
    }

    pub fn entered(&self) -> Epoch {
        self.entered
    }

    pub fn attempt(&self) -> u32 {
        self.attempt
    }
}

impl Lease {
    /// The lease on the message `places` later in the queue, with the same epoch and attempt.
    pub(crate) fn later(&self, places: u64) -> Self {
        Self {
            place: Place { offset: self.place.offset.wrapping_add(places), ..self.place.clone() },
            ..*self
        }
    }

    pub(crate) fn precedes(&self, next: &Self) -> bool {
        self.later(1) == *next
    }
}

/// Hashes only the offset, which is nearly unique. A consumer hashes every lease twice, so this must be cheap.
impl Hash for Lease {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.place.offset.hash(state);
    }
}

impl fmt::Display for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { queue, priority, offset } = &self.place;
        write!(f, "{queue}.{}.{}.{offset}.{}", self.entered, priority.level(), self.attempt)
    }
}

impl FromStr for Lease {
    type Err = IdError;

    fn from_str(text: &str) -> Result<Self, IdError> {
        let mut parts = text.trim().rsplitn(5, '.');
        let mut read = || {
            let attempt = parts.next()?.parse().ok()?;
            let offset = parts.next()?.parse().ok()?;
            let priority = *Priority::ALL.get(parts.next()?.parse::<usize>().ok()?)?;
            let entered = Epoch::from_hex(parts.next()?)?;
            let queue = parts.next()?.parse().ok()?;
            Some(Self { place: Place { queue, priority, offset }, entered, attempt })
        };
        read().ok_or(IdError::Lease)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_round_trip_when_names_contain_separators() {
        let id = MessageId::new("shop-1-2".parse().unwrap(), Epoch::from_bits(7), 42);
        assert_eq!(id.to_string().parse(), Ok(id));

        let place = Place { queue: "a.1.2".parse().unwrap(), priority: Priority::High, offset: 9 };
        let lease = Lease::new(place, Epoch::from_bits(u64::MAX), 3);
        assert_eq!(lease.to_string().parse(), Ok(lease));
    }

    #[test]
    fn an_id_that_is_saved_as_json_is_the_text_that_commands_take() {
        let id = MessageId::new("shop".parse().unwrap(), Epoch::from_bits(7), 42);
        assert_eq!(serde_json::to_value(&id).unwrap(), id.to_string());
        assert_eq!(serde_json::from_value::<MessageId>(id.to_string().into()).unwrap(), id);
    }

    #[test]
    fn truncated_or_invalid_id_is_refused() {
        assert_eq!("shop-00ff-1".parse::<MessageId>(), Err(IdError::Message));
        assert_eq!("orders.0000000000000007.9.1.1".parse::<Lease>(), Err(IdError::Lease));
    }
}
