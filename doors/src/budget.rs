//! Bounds the memory of the large bodies that a broker's door has read for its clients, and has not yet written to them.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const BUDGET_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub(crate) struct Budget(Arc<Semaphore>);

/// Some of a budget's bytes, which return to it when this is dropped.
pub(crate) struct Share {
    _permit: OwnedSemaphorePermit,
}

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET_BYTES as usize)))
    }
}

impl Budget {
    /// Waits for so many bytes. A body that is larger than the budget takes all of it.
    pub(crate) async fn take(self, bytes: u64) -> Share {
        let permit = self.0.acquire_many_owned(bytes.min(BUDGET_BYTES) as u32).await;
        Share { _permit: permit.expect("the semaphore is never closed") }
    }
}

impl Share {
    /// The same bytes, which keep this share until the last of them has been dropped.
    pub(crate) fn attach(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Attached { bytes, _share: self })
    }
}

struct Attached {
    bytes: Bytes,
    _share: Share,
}

impl AsRef<[u8]> for Attached {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
