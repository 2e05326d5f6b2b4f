//! The native half of the Python package `waypost`, which applications do not use directly.
//!
//! It converts Python's values for the Rust client, and returns each of the client's futures as an
//! `Operation`. The Python half waits for operations, either by blocking or in asyncio.
//!
//! Only Python's own threads ever touch a Python object. The client's background thread never takes the GIL, so it cannot
//! deadlock with the interpreter, and it does no harm while the interpreter shuts down.

#[cfg(panic = "abort")]
compile_error!(
    "build the Python package with panic = \"unwind\", so that a panic cannot end the interpreter"
);

mod admin;
mod connection;
mod consumer;
mod content;
mod envelope;
mod error;
mod event;
mod message;
mod operation;
mod pipeline;
mod runtime;
mod values;

/// The system's allocator gives large frames back to the kernel at once, and faults their pages in again for the next.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        connection::{Connection, Events, connect},
        consumer::Consumer,
        content::{Content, Upload},
        envelope::Envelope,
        message::{Download, Message},
        operation::{Operation, Wakeups},
        pipeline::Pipeline,
    };
}
