//! Sticks: files that carry parcels by hand, between sites that have no link.
//!
//! A stick holds only copies. An export releases nothing, so a lost stick loses no message, and lanes discard what is
//! imported twice. A client writes and reads a stick in pages, each of which is encrypted and can be imported alone.

mod export;
mod import;

pub(crate) use export::export;
pub(crate) use import::import;
