//! Batches verdicts. All those given before the background task next runs share a frame, and so a commit.

use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::oneshot;

use super::{FRAME_BYTES, Kind, State};
use crate::Lease;
use crate::client::Result;
use crate::limits::BATCH;
use crate::protocol::{Request, Verdict};

/// A future for the indexes of the verdicts in a frame that had no effect.
type Lapsed = Shared<oneshot::Receiver<Result<Vec<u32>>>>;

/// The verdicts that will share the next `Settle` frame.
pub(super) struct VerdictBatch {
    verdicts: Vec<(Lease, Verdict)>,
    bytes: usize,
    sender: oneshot::Sender<Result<Vec<u32>>>,
    lapsed: Lapsed,
}

/// Running totals of verdicts: given, taken by the background task, and written to the connection.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) given: u64,
    pub(super) taken: u64,
    pub(super) written: u64,
}

/// Where to find the result of one verdict: the answer to its frame, and its index in that frame.
pub(in crate::client) struct PendingVerdict {
    pub(in crate::client) lapsed: Lapsed,
    pub(in crate::client) index: u32,
}

impl State {
    /// Queues a verdict from the application. Fails if the client is closing.
    pub(in crate::client) fn settle(&mut self, lease: Lease, verdict: Verdict) -> Result<PendingVerdict> {
        self.check_running()?;
        Ok(self.add_verdict(lease, verdict))
    }

    /// Adds a verdict to the current batch, even if the client is closing.
    pub(super) fn add_verdict(&mut self, lease: Lease, verdict: Verdict) -> PendingVerdict {
        self.verdicts.given += 1;
        let batch = self.batch.get_or_insert_with(|| {
            let (sender, receiver) = oneshot::channel();
            VerdictBatch { verdicts: Vec::new(), bytes: 0, sender, lapsed: receiver.shared() }
        });
        let pending = PendingVerdict { lapsed: batch.lapsed.clone(), index: batch.verdicts.len() as u32 };
        batch.bytes += match &verdict {
            Verdict::Reply(content) => content.size(),
            Verdict::Reject(reason) | Verdict::Fail { reason, .. } => reason.len(),
            _ => 0,
        };
        batch.verdicts.push((lease, verdict));
        if batch.verdicts.len() == BATCH || batch.bytes >= FRAME_BYTES {
            self.flush_verdicts();
        }
        pending
    }

    /// Turns the current batch into a `Settle` request.
    pub(super) fn flush_verdicts(&mut self) {
        if let Some(VerdictBatch { verdicts, sender, .. }) = self.batch.take() {
            self.start(&Request::Settle(verdicts), Kind::Settle(sender));
        }
    }

    /// Whether any verdict is still unconfirmed.
    pub(in crate::client) fn has_verdicts(&self) -> bool {
        self.batch.is_some() || self.open.values().any(|open| matches!(open.kind, Kind::Settle(_)))
    }
}
