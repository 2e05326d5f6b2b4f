//! The real binary, as real processes, driven as a user would. It is one test binary so that it links once.

mod client;
mod config;
mod documented;
mod harness;
mod leases;
mod links;
mod messages;
mod node_configs;
mod policy;
mod promises;
mod remote;
mod requests;
mod resources;
mod routing;
mod setup;
mod simulator;
