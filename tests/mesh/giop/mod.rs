//! Tests the CORBA door with GIOP messages that are built byte by byte. `tests/corba` tests it with a real ORB.

mod calls;
mod limits;
mod policies;
mod references;
mod wire;
