//! Verdicts share a frame, and so a commit, with all those given before the client's task next runs.

use futures_util::FutureExt;
use futures_util::future::Shared;
use tokio::sync::oneshot;

use super::{FRAME_BYTES, Kind, State};
use crate::Lease;
use crate::client::Result;
use crate::limits::BATCH;
use crate::protocol::{Request, Verdict};

/// The indexes of the verdicts in a frame that had no effect, once the agent has said.
type Lapsed = Shared<oneshot::Receiver<Result<Vec<u32>>>>;

/// The frame that verdicts are being added to.
pub(super) struct Gathering {
    verdicts: Vec<(Lease, Verdict)>,
    bytes: usize,
    sender: oneshot::Sender<Result<Vec<u32>>>,
    lapsed: Lapsed,
}

/// How many verdicts have been given, have been taken to be written, and have been written.
#[derive(Default)]
pub(super) struct Counts {
    pub(super) given: u64,
    pub(super) taken: u64,
    pub(super) written: u64,
}

/// Where the fate of one verdict will be found.
pub(in crate::client) struct Receipt {
    pub(in crate::client) lapsed: Lapsed,
    pub(in crate::client) index: u32,
}

impl State {
    /// Gives a verdict of the application's.
    pub(in crate::client) fn settle(&mut self, lease: Lease, verdict: Verdict) -> Result<Receipt> {
        self.check_running()?;
        Ok(self.gather(lease, verdict))
    }

    pub(super) fn gather(&mut self, lease: Lease, verdict: Verdict) -> Receipt {
        self.verdicts.given += 1;
        let gathering = self.gathering.get_or_insert_with(|| {
            let (sender, receiver) = oneshot::channel();
            Gathering { verdicts: Vec::new(), bytes: 0, sender, lapsed: receiver.shared() }
        });
        let receipt = Receipt { lapsed: gathering.lapsed.clone(), index: gathering.verdicts.len() as u32 };
        gathering.bytes += match &verdict {
            Verdict::Reply(content) => content.size(),
            Verdict::Reject(reason) => reason.len(),
            _ => 0,
        };
        gathering.verdicts.push((lease, verdict));
        if gathering.verdicts.len() == BATCH || gathering.bytes >= FRAME_BYTES {
            self.seal_verdicts();
        }
        receipt
    }

    pub(super) fn seal_verdicts(&mut self) {
        if let Some(Gathering { verdicts, sender, .. }) = self.gathering.take() {
            self.start(&Request::Settle(verdicts), Kind::Settle(sender));
        }
    }

    /// Whether any verdict has not been confirmed.
    pub(in crate::client) fn has_verdicts(&self) -> bool {
        self.gathering.is_some() || self.open.values().any(|open| matches!(open.kind, Kind::Settle(_)))
    }
}
