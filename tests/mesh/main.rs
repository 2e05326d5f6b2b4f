//! The real binary, as real processes, driven as a user would. It is one test binary so that it links once.

mod bench;
mod client;
mod client_qos;
mod config;
mod dead_letters;
mod documented;
mod harness;
mod leases;
mod links;
mod messages;
mod node_configs;
mod order_keys;
mod policy;
mod promises;
mod queues;
mod remote;
mod requests;
mod resources;
mod routing;
mod safety;
mod setup;
mod simulator;
mod tending;
mod time;
mod tracing;
mod transactions;
