//! The JSON that the commands print and the HTTP API returns. Both use these definitions, so the two always agree.

mod messages;
mod reports;

pub use self::messages::*;
pub use self::reports::*;
