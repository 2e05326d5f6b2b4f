//! Asks what happens to some traffic on some topology, with some outages.

mod model;
mod results;

pub use model::{Contact, Event, Experiment, Link, Outages, Pace, Schedule, Site, Traffic};
pub use results::{Fate, LinkResult, MessageResult, Results, Sample, Summary};
