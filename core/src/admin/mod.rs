//! What operators see and do: the site's status and health, traces, the fleet, and the administrative requests.
//!
//! The state machine passes each administrative request to [`Administration::serve`]. Reports are worked out from the
//! lower layers when somebody asks for one, so this layer costs nothing while nobody does.

mod diagnostics;
mod fleet;
mod health;
mod losses;
mod members;
mod requests;
mod resending;
mod selection;
pub(crate) mod status;
mod traceroute;

pub use diagnostics::{DialFault, Host};
pub(crate) use losses::Losses;
pub(crate) use requests::Administration;
pub(crate) use traceroute::Queries;
