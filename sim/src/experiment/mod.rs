//! Asks what happens to some traffic on some topology, with some outages.

mod model;
mod oracle;
mod results;
mod routes;
mod run;
mod stage;
mod traffic;

pub use model::{Contact, Event, Experiment, Link, Outages, Pace, Schedule, Site, Traffic};
pub use results::{Fate, LinkResult, MessageResult, Results, Sample, Summary};
pub use routes::{RouteFigures, routes};
pub use run::{Progress, run};
pub use traffic::QUEUE;
