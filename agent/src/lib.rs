//! The waypost route agent: a core with no I/O, and its driver.

pub mod core;
pub mod memory;
pub mod spelling;
pub mod text;
