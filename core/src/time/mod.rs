//! Time in the core: the site's clock and the date, timers in memory, and scheduling by priority and age. Nothing here
//! reads a clock; callers pass the time in.

mod calendar;
mod deadlines;
mod display;
mod pipeline;
mod scheduler;

pub use calendar::BootId;
pub(crate) use calendar::{Anchor, BootTime, Calendar, EARLIEST_DATE};
pub(crate) use deadlines::Deadlines;
pub(crate) use display::roughly;
pub(crate) use pipeline::PipelineLimit;
pub(crate) use scheduler::{LEVELS, Scheduler, Turns};
