//! Parsers for what the users of waypost write: `waypost.toml` and filters.
//!
//! The agent's core takes its [`settings`] and [`filter`]s from here, and each door takes its table of the [`Config`].
//! This crate serves the `waypost` command, and has no stable API.

mod allowing;
pub mod filter;
pub mod fleet;
mod permission;
pub mod settings;
pub mod spelling;
mod tables;
pub mod text;

pub use tables::*;
pub use waypost_mcl::units;
