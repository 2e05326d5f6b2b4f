//! Places in a stream.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Where to read a stream from. A place that retention has dropped means the oldest that is left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Offset {
    /// The oldest message that the stream has.
    Start,
    /// The next message to enter it.
    End,
    /// The message with this [`offset`](crate::Message::offset). One beyond the end is refused.
    At(u64),
    /// The first message that entered at this time or later, by the clock of the stream's site.
    Time(SystemTime),
}
