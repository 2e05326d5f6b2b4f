//! What arrives from other sites, over a link or on a stick. All of it is checked before anything acts on it.

mod arrivals;
pub(crate) mod revocations;
pub(crate) mod stick;

pub(crate) use arrivals::{Arrivals, Fault};
