//! What has been done for a request, so that doing it again does nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::MessageId;
use waypost_mcl::protocol::{RequestId, Session};
use waypost_routing::Time;

use crate::core::context::Context;
use crate::core::store::{Key, Result, Table};

/// How long a request is remembered if its client never says that it has the answer.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Memo {
    written: Time,
    /// Of a send: the first id and the length of each run that has been accepted.
    pub(super) accepted: Vec<(MessageId, u32)>,
    /// Of a settlement: the verdicts that had no effect.
    pub(super) lapsed: Vec<u32>,
}

pub(super) fn key(session: Session, request: RequestId) -> Key {
    Table::Requests.key().fixed(&session.0).number(request.0)
}

impl Memo {
    pub(super) fn recall(cx: &Context, key: &Key) -> Result<Option<Self>> {
        cx.store.get(key)
    }

    pub(super) fn write(&mut self, cx: &mut Context, key: Key) {
        self.written = cx.now;
        cx.store.put(key, self);
    }

    /// Deletes the row if its time is up.
    pub(crate) fn sweep(&self, cx: &mut Context, key: Key) {
        if cx.now.since(self.written) >= KEPT_FOR {
            cx.store.delete(key);
        }
    }
}
