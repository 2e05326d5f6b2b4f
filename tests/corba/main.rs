//! Tests in which unmodified CORBA programs, built with omniORB, call each other through the mesh.
//!
//! Run them with `cargo test --test corba`. They need Debian's omniorb, omniidl, libomniorb4-dev, g++ and make, and
//! they download the package that contains omniNames.

#[expect(dead_code, unused_imports, reason = "this binary uses only part of the harness")]
#[path = "../mesh/harness/mod.rs"]
mod harness;
mod ledger;
mod naming;
mod orb;
