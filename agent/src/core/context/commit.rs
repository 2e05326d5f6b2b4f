//! When to commit, and what waits for it. Nothing says "this is safe" but through here.

use std::time::Duration;

use waypost_mcl::protocol::{Answer, RequestId};
use waypost_routing::Time;

use super::Context;
use crate::core::format::Meta;
use crate::core::io::{ClientId, Output};

/// How long writes that nobody waits for may wait for a commit to share.
const LAZY: Duration = Duration::from_secs(1);

/// The same for an answer that its client is in no hurry for.
const SOON: Duration = Duration::from_millis(20);

/// By how much commits shrink on a full disk. Each must fit in the driver's reserve, since the space that it frees can
/// be used only by the next.
const FULL_DISK_DIVISOR: usize = 64;

impl Context {
    /// Whether so much waits to be committed that work which adds to it should wait.
    pub(crate) fn is_congested(&self) -> bool {
        let parts = if self.room.is_disk_full() { FULL_DISK_DIVISOR } else { 1 };
        self.store.pending_bytes() >= self.settings.limits.batch_bytes.div_ceil(parts)
    }

    /// Gives an output that promises nothing.
    pub(crate) fn emit(&mut self, output: Output) {
        self.outputs.push_back(output);
    }

    /// Gives an output once all that has been written so far is durable. These keep their order.
    pub(crate) fn after_commit(&mut self, output: Output) {
        if self.store.pending_bytes() > 0 || !self.after_pending.is_empty() {
            self.after_pending.push(output);
            self.hurry();
        } else if self.store.is_writing() {
            self.after_writing.push(output);
        } else {
            self.emit(output);
        }
    }

    /// Answers a client. Every answer waits for its commit, so no client sees what a crash could undo.
    pub(crate) fn answer(&mut self, client: ClientId, request: RequestId, answer: Answer) {
        self.after_commit(Output::Answer(client, request, answer));
    }

    /// Answers a client that is in no hurry.
    pub(crate) fn answer_soon(&mut self, client: ClientId, request: RequestId, answer: Answer) {
        let latest = self.commit_by.unwrap_or(self.now + SOON).min(self.now + SOON);
        self.answer(client, request, answer);
        self.commit_by = self.commit_by.map(|_| latest);
    }

    /// Hurries the commit, if an answer waits for it.
    pub(crate) fn hurry_answers(&mut self) {
        if !self.after_pending.is_empty() {
            self.hurry();
        }
    }

    pub(crate) fn next_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// Has the next commit start as soon as it can.
    pub(crate) fn hurry(&mut self) {
        self.commit_by = Some(self.now);
    }

    /// Does work that is likely to be undone soon. Its writes share any commit, and ask for none.
    pub(crate) fn provisionally<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let dirty = self.store.dirty;
        let result = work(self);
        self.store.dirty &= dirty;
        result
    }

    /// When the next commit should start, if it can.
    pub(crate) fn commit_due(&self) -> Option<Time> {
        self.commit_by.filter(|_| !self.store.is_writing())
    }

    /// For how long the commit in flight has been with the disk, if there is one.
    pub(crate) fn writing_for(&self) -> Option<Duration> {
        self.store.is_writing().then(|| self.running_time().since(self.writing_since))
    }

    /// Notes that there are writes, and says whether to commit them now.
    pub(crate) fn should_commit(&mut self) -> bool {
        if self.is_congested() {
            self.hurry();
        } else if self.store.dirty {
            self.commit_by.get_or_insert(self.now + LAZY);
        }
        self.commit_due().is_some_and(|due| due <= self.now)
    }

    pub(crate) fn begin_commit(&mut self) {
        let anchor = self.calendar.anchor(self.now, self.router.date(self.now));
        let boot = self.calendar.boot_time(self.now);
        Meta { clock: self.now, anchor, next_body: self.bodies.next, boot }.save(&mut self.store);
        self.writing_since = self.running_time();
        let batch = self.store.begin_commit();
        self.after_writing = std::mem::take(&mut self.after_pending);
        self.commit_by = None;
        self.emit(Output::Write(batch));
    }

    pub(crate) fn committed(&mut self) {
        self.store.committed();
        self.vitals.counters.commits += 1;
        self.outputs.extend(self.after_writing.drain(..));
    }
}
