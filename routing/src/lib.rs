//! Link-state routing for waypost, over links that are often down.
//!
//! Each site floods [`Record`]s of its links, and keeps the newest record from every other site. Together these are its
//! *map*. A link that is down stays on the map, with the time that a parcel should expect to wait for it. So there is a
//! [`Path`] even when no path is up, and it leads to where a parcel should wait least.
//!
//! The crate does no I/O, reads no clock and signs nothing. [`Router`] is its entry point.
//!
//! The API is not stable, except for the documented parts of [`SiteName`] and [`NameError`], which the client exports.

mod adjacency;
mod advertisements;
mod backoff;
mod bounded;
mod cache;
mod changes;
mod chart;
mod clones;
mod epoch;
mod flood;
mod followers;
mod graph;
mod lsdb;
mod metric;
mod name;
mod origination;
mod page;
mod record;
mod router;
mod spelling;
mod spf;
mod time;
mod timetable;
mod transit;
mod view;
mod window;

pub use adjacency::{Neighbour, TooManyNeighbours};
pub use backoff::Backoff;
pub use bounded::at_most;
pub use changes::PathChanges;
pub use chart::{Chart, Seen};
pub use clones::ClonePair;
pub use epoch::Epoch;
pub use flood::Gossip;
pub use followers::Feed;
pub use metric::LEVELS;
pub use name::SiteName;
pub use page::{ADVERTISEMENTS, LEAVES, Page};
pub use record::{ADVERTISEMENT_BYTES, Digest, Record, RecordKey, SignedRecord};
pub use router::{AdvertisementChange, Identity, Router};
pub use spelling::{Name, NameError, canonical_name, fold, is_letter_or_digit};
pub use spf::{CONSTRAINT_SITES, Constraints, Path};
pub use time::Time;
pub use timetable::{CONTACTS, Contact, Timetable, WINDOWS};
pub use window::{Window, WindowError};
