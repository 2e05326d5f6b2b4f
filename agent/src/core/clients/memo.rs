//! What has been done for a request or a dedup id, so that asking again does nothing.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::headers::UNCOMPARED;
use waypost_mcl::protocol::{RequestId, Session};
use waypost_mcl::{Content, MessageId, Recipients, wire};
use waypost_routing::Time;

use crate::core::context::Context;
use crate::core::plan;
use crate::core::register::{Lost, Sent};
use crate::core::store::{Key, Result, Table};

/// How long a dedup id is remembered, and a request whose client never says that it has the answer.
pub(super) const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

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

/// What the dedup ids for these recipients start with. There may be thousands, so it holds their hash.
pub(super) fn dedup_scope(cx: &Context, to: &Recipients) -> Key {
    let to = if let Recipients::One(to) = to { plan::in_full(cx, to).to_string() } else { to.to_string() };
    Table::Memos.key().fixed(&[1]).fixed(&blake3::hash(to.as_bytes()).as_bytes()[..16])
}

pub(super) fn fingerprint(content: &Content) -> [u8; 16] {
    let large = content.large.as_ref().map(|large| large.hash);
    let headers = content.headers.iter().filter(|(name, _)| !UNCOMPARED.contains(&&**name));
    let hash = blake3::Hasher::new()
        .update(&wire::encode(&(Vec::from_iter(headers), large)))
        .update(&content.body)
        .finalize();
    std::array::from_fn(|index| hash.as_bytes()[index])
}

impl Memo {
    pub(super) fn recall(cx: &Context, key: &Key) -> Result<Option<Self>> {
        cx.store.get(key)
    }

    /// Of a dedup id: how much of its message has been lost since, and so may be sent again under the same id.
    pub(super) fn lost(&self, cx: &Context) -> Result<Lost> {
        match self.accepted.last() {
            Some((id, _)) if cx.losses.last_own >= Some(self.written) => Sent::lost(cx, id),
            _ => Ok(Lost::Nothing),
        }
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
