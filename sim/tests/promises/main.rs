//! The promises, each as a short story in virtual time, and under faults drawn from seeds.

mod clocks;
mod clogging;
mod consumers;
mod fanout;
mod forwarding;
mod health;
mod large;
mod links;
mod losses;
mod members;
mod mesh;
mod prediction;
mod qos;
mod reload;
mod salvage;
mod seeds;
mod services;
mod sticks;
mod stories;
mod streams;
mod topics;
