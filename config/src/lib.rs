//! What the users of waypost write, and how it is read: `waypost.toml`, times and sizes, and filters.
//!
//! The agent's core takes its [`settings`] and [`filter`]s from here, and the doors take their tables. This crate serves
//! the `waypost` command, and has no stable API.

pub mod filter;
mod permission;
pub mod settings;
pub mod spelling;
mod tables;
pub mod text;
pub mod units;

pub use tables::*;
