//! Where the driver keeps the core's rows. The event loop knows only the [`Store`] trait, which [`DiskStore`] implements
//! on two files in the site's folder. The module `postgres` implements it on a database, with such files as its cache.
//!
//! - `thread` and `writer` commit batches. `recovery` opens the store, and `view` reads it.
//! - `data_file` holds the `journal` of the latest commits, whose rows are also in memory in the `overlay`. It holds the
//!   large values too, at the places that `allocator` chooses. `page_cache` limits how many of those stay in memory.
//! - `file` is the redb database with all the other rows, and `compaction` frees its unused space.
//! - `volume` keeps a reserve of space, so that a store on a full disk can still drain.
//! - `checked_file`, `layout`, `identity` and `sync_marker` detect damage and lost commits.
//! - `raw_reader`, `salvage`, `removal` and `incident` save a store that was damaged or deleted.
//! - `dump` converts rows to and from the pages of a backup.

mod activity;
mod allocator;
mod change;
mod checked_file;
mod compaction;
mod data_file;
mod disk;
mod dump;
mod file;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod identity;
mod incident;
mod journal;
mod layout;
mod overlay;
mod page_cache;
pub(crate) mod postgres;
#[cfg(test)]
mod power_loss;
mod raw_reader;
mod recovery;
mod removal;
mod salvage;
mod sync_marker;
#[cfg(test)]
mod tests;
mod thread;
mod view;
mod volume;
mod writer;

use std::future::poll_fn;
use std::task::{Context, Poll};

pub use self::activity::DiskActivity;
pub(super) use self::disk::DiskStore;
pub(crate) use self::dump::{Dump, Load};
pub(super) use self::salvage::salvage;
pub(super) use self::volume::{Volume, is_full};
use waypost_core::{StoreError, Tables, WriteBatch};

/// A job that may block, and returns how many more bytes a store can take.
pub(super) type SpaceJob = Box<dyn FnOnce() -> u64 + Send>;

/// An open store: one ordered map of bytes, to which batches are committed one at a time.
pub(super) trait Store {
    /// Returns a reader that sees each batch once it is durable, and at the latest when it is reported as committed.
    fn tables(&self) -> Box<dyn Tables>;

    /// Starts a dump of the rows as they are now, which later commits do not affect.
    fn dump(&self) -> Dump;

    /// Starts a commit. There must be none in flight.
    fn write(&mut self, batch: WriteBatch);

    fn is_committing(&self) -> bool;

    /// Is ready when the batch in flight is durable and a restart would find it, or when the store fails. A store can
    /// fail with no batch in flight.
    ///
    /// After an error the batch may or may not be stored, and the store must be opened again.
    fn poll_committed(&mut self, context: &mut Context<'_>) -> Poll<Result<(), StoreError>>;

    /// Returns a job that measures the store's free space.
    fn space_job(&self) -> SpaceJob;

    /// Lets the store be dropped without waiting for a commit that hangs.
    fn abandon(&mut self);
}

impl dyn Store {
    /// Waits for [`Store::poll_committed`]. This method is cancel-safe.
    pub(super) async fn committed(&mut self) -> Result<(), StoreError> {
        poll_fn(|context| self.poll_committed(context)).await
    }
}
