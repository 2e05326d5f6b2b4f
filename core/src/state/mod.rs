//! Stored facts about the whole site, which the layers above read and update.
//!
//! None of these modules moves a message. They record where messages are, what has been done for clients, and what is
//! kept beside the queues and lanes.

mod audience;
pub(crate) mod audit;
pub(crate) mod contracts;
pub(crate) mod dedup;
pub(crate) mod door_rows;
mod lists;
pub(crate) mod permissions;
mod reclaimable;
pub(crate) mod retained;
pub(crate) mod sent;
pub(crate) mod sharing;
mod uploads;
mod versions;

pub(crate) use audience::RetainedId;
pub(crate) use contracts::Tallies;
pub(crate) use dedup::DedupRecord;
pub(crate) use lists::Lists;
pub(crate) use permissions::{Admission, ReplyQueue};
pub(crate) use reclaimable::Reclaimable;
pub(crate) use retained::ValueName;
pub(crate) use sent::{Doubtful, Gaps, Lost, Position, Sent};
pub(crate) use sharing::SharedCharge;
pub(crate) use uploads::Uploads;
pub(crate) use versions::BodyOwner;
