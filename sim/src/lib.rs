//! The waypost simulator: the real agent core under a virtual clock, network and disk.
//!
//! - [`world`] simulates the machines, the links between them, and an application on each machine.
//! - [`ledger`] records what the applications send and receive, and checks the delivery promises against that.
//! - [`chaos`] builds a random mesh with random traffic and faults from a seed, to search for a broken promise.
//! - [`input`] reads scenarios and topologies, [`experiment`] runs them, and [`table`], [`csv`](mod@crate::csv)
//!   and [`report`] write the results.
//! - [`capture`] writes the scenario of a live mesh.
//!
//! Every run is deterministic: the same seed gives the same history. This crate serves the `waypost sim` command, and
//! has no stable API.

pub mod capture;
mod changes;
pub mod chaos;
pub mod csv;
pub mod experiment;
pub mod input;
pub mod ledger;
mod model;
pub mod report;
pub mod table;
pub mod units;
pub mod world;
