//! The real binary, as real processes, driven as a user would. It is one test binary so that it links once.

#[allow(dead_code, unused_imports)]
mod harness;
mod links;
mod node_configs;
mod resources;
mod setup;
