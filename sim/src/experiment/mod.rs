//! Experiments: measuring what happens to given traffic on a given topology, with given outages.
//!
//! [`crate::input`] builds an [`Experiment`] from the user's files, [`run()`] runs it in a simulated world, and
//! [`Results`] has the measurements. `waypost sim run` and `waypost sim routes` call this module.

mod figures;
mod messages;
mod model;
mod oracle;
mod results;
mod routes;
mod run;
mod testbed;
#[cfg(test)]
mod tests;
mod traffic;
mod waits;

pub use figures::{SiteFigures, Summary, Totals};

pub use model::{Contact, Event, Experiment, Link, Outages, Pace, Schedule, Site, Traffic};
pub use results::{Fate, LinkResult, MessageResult, Results, Sample};
pub use routes::{RouteFigures, routes};
pub use run::{Progress, run};
pub use traffic::QUEUE;
pub use waits::{Cause, Explainer, Stop, Wait};
