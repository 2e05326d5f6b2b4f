//! Positions in a stream, from which a consumer can start to read.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Where to start reading a stream. A position that retention has deleted means the oldest remaining message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Offset {
    /// The oldest message in the stream.
    Start,
    /// The next message to enter the stream.
    End,
    /// The message with this [`offset`](crate::Message::offset). An offset beyond the end of the stream is refused.
    At(u64),
    /// The first message that entered the stream at or after this time, by the clock of the stream's site.
    Time(SystemTime),
}
