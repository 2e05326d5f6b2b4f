//! The plain types that every other layer shares: ids, messages, parcels, frames, inputs, outputs and errors.
//!
//! Nothing here reads the store or changes the state of the site. Many of these types are stored or sent as they are,
//! so the order of their fields and variants is part of the formats.

pub(crate) mod compression;
mod effect;
mod error;
mod frame;
mod ids;
mod interest;
mod io;
mod message;
mod multimap;
mod parcel;
mod peer;
mod query;
mod stick;
mod tables;
mod target;
mod version;

pub(crate) use effect::*;
pub use error::*;
pub use frame::*;
pub use ids::*;
pub(crate) use interest::*;
pub use io::*;
pub(crate) use message::*;
pub(crate) use multimap::*;
pub(crate) use parcel::*;
pub use peer::*;
pub(crate) use query::*;
pub(crate) use stick::*;
pub use tables::*;
pub(crate) use target::*;
pub(crate) use version::*;
