//! Tests of the delivery promises in the simulator.
//!
//! Most are short scripts over the small mesh in `mesh.rs`, run in virtual time. Those in `seeds.rs` are chaos runs.

mod clocks;
mod consumers;
mod delivery;
mod fanout;
mod forwarding;
mod health;
mod keys;
mod large;
mod leaves;
mod links;
mod losses;
mod members;
mod mesh;
mod prediction;
mod qos;
mod refusals;
mod reload;
mod salvage;
mod seeds;
mod services;
mod sticks;
mod stranded;
mod streams;
mod topics;
