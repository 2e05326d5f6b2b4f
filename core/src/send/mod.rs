//! Submitting messages, and ending them.
//!
//! Every message that starts at this site goes through [`Broker::submit`], and every message that needs more than
//! deleting when it ends goes through [`Broker::end`]. A [`Plan`] works out the targets of a client's messages first.

mod broker;
mod ending;
mod events;
mod plan;
mod rules;
pub(crate) mod services;
mod submitting;
mod withdrawal;

pub(crate) use broker::{Broker, Tracking};
pub(crate) use events::Events;
pub(crate) use plan::Plan;
pub(crate) use rules::Rules;
pub(crate) use submitting::Admitted;
