//! Group commit: when the next commit starts, and which outputs wait for it.
//!
//! An output that promises durability must go through [`Txn::after_commit`]. One commit is in flight at a time, and all
//! the writes that are made meanwhile share the next.

use std::collections::VecDeque;
use std::time::Duration;

use waypost_mcl::protocol::{Answer, RequestId};
use waypost_routing::Time;

use super::Txn;
use crate::model::{ClientId, Output};
use crate::store::Meta;
use crate::time::PipelineLimit;

/// The longest that writes stay uncommitted when no output waits for them.
const LAZY: Duration = Duration::from_secs(1);

/// The longest that a commit is put off for an answer that its client does not need at once.
const SOON: Duration = Duration::from_millis(20);

/// The factor by which commits shrink on a full disk. Each must fit in the driver's reserve, since the space that a
/// commit frees can be used only by the next.
const FULL_DISK_DIVISOR: usize = 64;

/// Bulk may always add this many bytes to a commit.
const LEAST_BULK_BYTES: usize = 256 << 10;

/// The outputs that the driver has not taken yet, and the schedule of commits that they wait for.
pub(super) struct Outputs {
    ready: VecDeque<Output>,
    /// The outputs that wait for the commit in flight.
    after_writing: Vec<Output>,
    /// The outputs that wait for the commit after that.
    after_pending: Vec<Output>,
    /// When the next commit should start.
    commit_by: Option<Time>,
    /// When the commit in flight began, in running time.
    writing_since: Time,
    /// The size of the commit in flight.
    writing_bytes: usize,
    /// The size from which the next commit takes no more bulk.
    bulk_limit: PipelineLimit,
}

impl Outputs {
    /// Makes the outputs of a core whose commits hold at most `batch_bytes`.
    pub(super) fn new(batch_bytes: usize) -> Self {
        let (ready, after_writing, after_pending, commit_by, writing_since, writing_bytes) =
            Default::default();
        let bulk_limit = PipelineLimit::new(LEAST_BULK_BYTES, batch_bytes);
        Self { ready, after_writing, after_pending, commit_by, writing_since, writing_bytes, bulk_limit }
    }
}

impl Txn {
    /// Whether a large request should be taken now. Every message waits for the commit in flight and then for its own, so
    /// bulk is held back once the next commit is large enough to use the disk well.
    pub(crate) fn takes_bulk(&self) -> bool {
        let is_large_enough = !self.outputs.bulk_limit.allows(self.store.pending_bytes());
        !(self.is_congested() || (self.store.is_writing() && is_large_enough))
    }

    /// Whether the next commit is full, so that work which would add to it should wait.
    pub(crate) fn is_congested(&self) -> bool {
        let divisor = if self.quota.is_disk_full() { FULL_DISK_DIVISOR } else { 1 };
        self.store.pending_bytes() >= self.settings.limits.batch_bytes.div_ceil(divisor)
    }

    /// Queues an output that does not depend on any commit.
    pub(crate) fn emit(&mut self, output: Output) {
        self.outputs.ready.push_back(output);
    }

    /// Queues an output to leave once every write so far is durable. Such outputs keep their order.
    pub(crate) fn after_commit(&mut self, output: Output) {
        if self.store.pending_bytes() > 0 || !self.outputs.after_pending.is_empty() {
            self.outputs.after_pending.push(output);
            self.request_commit();
        } else if self.store.is_writing() {
            self.outputs.after_writing.push(output);
        } else {
            self.emit(output);
        }
    }

    /// Answers a client. Every answer waits for its commit, so no client sees what a crash could undo.
    pub(crate) fn answer(&mut self, client: ClientId, request: RequestId, answer: Answer) {
        self.after_commit(Output::Answer(client, request, answer));
    }

    /// Answers a client that can wait a little, so that more writes can share the commit.
    pub(crate) fn answer_soon(&mut self, client: ClientId, request: RequestId, answer: Answer) {
        let latest = self.outputs.commit_by.unwrap_or(self.now + SOON).min(self.now + SOON);
        self.answer(client, request, answer);
        self.outputs.commit_by = self.outputs.commit_by.map(|_| latest);
    }

    /// Starts the next commit as soon as possible, if any output waits for it.
    pub(crate) fn commit_for_answers(&mut self) {
        if !self.outputs.after_pending.is_empty() {
            self.request_commit();
        }
    }

    pub(crate) fn next_output(&mut self) -> Option<Output> {
        self.outputs.ready.pop_front()
    }

    /// Starts the next commit as soon as possible.
    pub(crate) fn request_commit(&mut self) {
        self.outputs.commit_by = Some(self.now);
    }

    /// Does work that is likely to be undone soon. Its writes join the next commit, but do not cause one.
    pub(crate) fn provisionally<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let dirty = self.store.dirty;
        let result = work(self);
        self.store.dirty &= dirty;
        result
    }

    /// When the next commit should start, unless one is in flight.
    pub(crate) fn commit_due(&self) -> Option<Time> {
        self.outputs.commit_by.filter(|_| !self.store.is_writing())
    }

    /// How long the commit in flight has taken so far, if there is one.
    pub(crate) fn writing_for(&self) -> Option<Duration> {
        self.store.is_writing().then(|| self.running_time().since(self.outputs.writing_since))
    }

    /// Schedules a commit for any pending writes, and returns whether that commit should start now.
    pub(crate) fn should_commit(&mut self) -> bool {
        if self.is_congested() {
            self.request_commit();
        } else if self.store.dirty {
            self.outputs.commit_by.get_or_insert(self.now + LAZY);
        }
        self.commit_due().is_some_and(|due| due <= self.now)
    }

    /// Hands the pending writes to the driver as one batch.
    pub(crate) fn begin_commit(&mut self) {
        let anchor = self.calendar.anchor(self.now, self.date());
        let boot = self.calendar.boot_time(self.now);
        Meta { clock: self.now, anchor, next_body: self.store.bodies.next, boot }.save(&mut self.store);
        (self.outputs.writing_since, self.outputs.writing_bytes) =
            (self.running_time(), self.store.pending_bytes());
        let batch = self.store.begin_commit();
        self.outputs.after_writing = std::mem::take(&mut self.outputs.after_pending);
        self.outputs.commit_by = None;
        self.emit(Output::Write(batch));
    }

    /// Releases the outputs that waited for the commit in flight, which is now durable.
    pub(crate) fn committed(&mut self) {
        self.store.committed();
        let took = self.running_time().since(self.outputs.writing_since);
        self.outputs.bulk_limit.record(self.outputs.writing_bytes, took);
        self.counters.commits += 1;
        self.outputs.ready.extend(self.outputs.after_writing.drain(..));
    }
}
