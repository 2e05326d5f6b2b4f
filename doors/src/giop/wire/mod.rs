//! The wire format of GIOP 1.0, 1.1 and 1.2 (CORBA 3, chapter 15), for both ends of the door. This module does no I/O,
//! and malformed input gives an error, never a panic.

mod cdr;
mod frame;
mod reply;
mod request;
#[cfg(test)]
mod tests;

pub(super) use cdr::{Malformed, Order, Reader, Tagged, Writer};
pub(super) use frame::{Assembled, Assembler, Dialect, Frame, Kind, Version};
pub(super) use reply::{Completed, Exception, Reply, Status};
pub(super) use request::{Awaits, CodeSets, Locate, Profile, Request};
