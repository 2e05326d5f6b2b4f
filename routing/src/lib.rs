//! Link-state routing for waypost, over links that are often down.

mod bounded;
mod epoch;
mod name;
mod time;

pub use bounded::at_most;
pub use epoch::Epoch;
pub use name::{NameError, SiteName, canonical_name};
pub use time::Time;
