//! Background work that walks whole tables, a step at a time. The core gives each part a turn in every round.

mod losses;
mod reclaim;
mod sweep;

pub(crate) use losses::Resolver;
pub(crate) use reclaim::Reclaimer;
pub(crate) use sweep::Sweeper;
