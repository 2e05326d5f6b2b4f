//! The promises, each as a short story in virtual time, and under faults drawn from seeds.

mod mesh;
mod seeds;
mod stories;
