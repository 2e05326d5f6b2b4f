//! The promises, each as a short story in virtual time, and under faults drawn from seeds.

mod mesh;
mod prediction;
mod qos;
mod seeds;
mod stories;
mod streams;
