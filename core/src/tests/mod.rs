//! Tests that drive a whole core, and need to look inside it. The promises themselves are tested in the simulator.

mod floods;
mod formats;
mod layers;
mod queues;
