//! The harness of every system test and of the benchmarks in Rust. It runs the real `waypost` binary as real processes.
//!
//! A test makes a [`Mesh`] of [`Site`]s in a temporary folder, and drives them with the commands that a user would
//! type. A [`Tap`] between two sites shapes or cuts their link. Every process is killed when its handle is dropped, so
//! none outlives its test. Tests wait for a condition with [`wait_until`] instead of sleeping.

mod client;
mod files;
mod manual;
mod port;
mod process;
mod site;
mod tap;
mod traffic;
mod web;

use std::time::{Duration, Instant};

pub(crate) use client::{next, numbers, with_client};
pub(crate) use files::file_mode;
pub(crate) use manual::{blocks, build_folder, follow, read_page, script};
pub(crate) use port::Port;
pub(crate) use process::{Finished, Invocation, Process, waypost};
pub(crate) use site::{Mesh, Site};
pub(crate) use tap::{CAPTURE_LIMIT, Cut, Shape, Tap, tapped};
pub(crate) use traffic::{assert_numbered, numbered, random_bytes, random_lines};
pub(crate) use web::{HttpMessage, Web, WebServer, raw_exchange};

/// The time-out of every wait. It is generous because many tests run at once on one machine.
pub(crate) const WAIT_LIMIT: Duration = Duration::from_secs(60);

/// Polls `condition` until it holds, and fails the test after [`WAIT_LIMIT`]. `what` describes the condition.
#[track_caller]
pub(crate) fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_within(WAIT_LIMIT, what, condition);
}

/// Polls `condition` until it holds, and fails the test after `limit`.
#[track_caller]
pub(crate) fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < limit, "timed out after {limit:?} of waiting until {what}");
        // Polling backs off, so that a short wait ends promptly and a long one does not load the machine.
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

/// Waits until `counter` has changed by no more than `tolerance` for a whole `period`.
#[track_caller]
pub(crate) fn wait_until_steady(what: &str, period: Duration, tolerance: u64, counter: impl Fn() -> u64) {
    let (mut baseline, mut steady_since) = (counter(), Instant::now());
    wait_until(what, || {
        let current = counter();
        if current.abs_diff(baseline) > tolerance {
            (baseline, steady_since) = (current, Instant::now());
        }
        steady_since.elapsed() > period
    });
}
