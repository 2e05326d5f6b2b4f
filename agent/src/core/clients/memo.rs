//! What has been done for a request or a dedup id, so that asking again does nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::protocol::{RequestId, Session};
use waypost_mcl::{Address, Content, MessageId, wire};
use waypost_routing::Time;

use crate::core::context::Context;
use crate::core::store::{Key, Result, Table};

/// How long a dedup id is remembered, and a request whose client never says that it has the answer.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Memo {
    written: Time,
    /// The first id and the length of each run that has been accepted.
    pub(super) accepted: Vec<(MessageId, u32)>,
    /// Of a settlement: the verdicts that had no effect.
    pub(super) lapsed: Vec<u32>,
    /// Of a dedup id: what tells its message's content from any other.
    pub(super) fingerprint: Option<[u8; 16]>,
}

pub(super) fn key(session: Session, request: RequestId) -> Key {
    Table::Memos.key().fixed(&[0]).fixed(&session.0).number(request.0)
}

/// `to` names a site.
pub(super) fn dedup_key(to: &Address, id: &str) -> Key {
    Table::Memos.key().fixed(&[1]).name(&to.to_string()).text(id)
}

pub(super) fn fingerprint(content: &Content) -> [u8; 16] {
    let hash = blake3::Hasher::new().update(&wire::encode(&content.headers)).update(&content.body).finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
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
