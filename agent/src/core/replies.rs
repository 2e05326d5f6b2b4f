//! The outcomes of this site's requests, kept to be polled.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::debug;
use waypost_mcl::{Message, MessageId, wire};
use waypost_routing::{SiteName, Time};

use super::bodies::BodyId;
use super::context::Context;
use super::mailboxes::Entry;
use super::parcel::Mailbox;
use super::room;
use super::store::{Key, Result, Table, damaged};

/// How long an outcome is kept after it was first read, so that a caller which crashed can read it again.
const AFTER_READING: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
pub(crate) enum Row {
    /// Only this site may end the request.
    Awaited(SiteName),
    Ended {
        message: BodyId,
        cost: u64,
        read: Option<Time>,
    },
}

/// What a poll finds.
pub(crate) enum Polled {
    Unknown,
    Awaited,
    Ended(Box<Message>),
}

pub(crate) struct Replies {
    cost: u64,
    /// The requests that have ended since this was last taken.
    pub(crate) ended: Vec<MessageId>,
}

fn key(request: &MessageId) -> Key {
    Table::Replies.key().message(request)
}

fn cost_key() -> Key {
    Table::Totals.key().name("replies")
}

impl Replies {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let cost = cx.store.get(&cost_key())?.unwrap_or(0);
        cx.room.charge(&cx.local(Mailbox::Replies), cost);
        Ok(Self { cost, ended: Vec::new() })
    }

    pub(crate) fn expect(cx: &mut Context, request: &MessageId, callee: &SiteName) {
        cx.store.put(key(request), &Row::Awaited(callee.clone()));
    }

    /// Keeps the first outcome of each request.
    pub(crate) fn enter(&mut self, cx: &mut Context, entry: &Entry<'_>) -> Result<()> {
        for letter in entry.letters {
            let Some(request) = letter.outcome.as_ref().map(|outcome| &outcome.request) else { continue };
            let row = cx.store.get(&key(request))?;
            let wanted = match &row {
                Some(Row::Awaited(callee)) => *callee == entry.source.origin,
                Some(Row::Ended { .. }) => false,
                // The site has lost its store since the call, but the caller may still have the id.
                None => *request.origin() == cx.site,
            };
            if !wanted {
                debug!(%request, from = %entry.source.origin, "dropping an outcome that is not awaited");
                continue;
            }
            let encoded = wire::encode(&letter.to_message(&entry.source, entry.priority));
            let (message, cost) = (cx.bodies.add(&mut cx.store, &encoded), room::cost(encoded.len()));
            // It may just as well have read it before the loss, so this one is not kept for ever.
            let read = row.is_none().then_some(cx.now);
            cx.store.put(key(request), &Row::Ended { message, cost, read });
            cx.room.charge(&cx.local(Mailbox::Replies), cost);
            self.cost += cost;
            self.ended.push(request.clone());
        }
        cx.store.put(cost_key(), &self.cost);
        cx.bodies.release(&mut cx.store, entry.body)
    }

    pub(crate) fn poll(cx: &mut Context, request: &MessageId) -> Result<Polled> {
        let key = key(request);
        Ok(match cx.store.get(&key)? {
            None => Polled::Unknown,
            Some(Row::Awaited(_)) => Polled::Awaited,
            Some(Row::Ended { message, cost, read }) => {
                let encoded = cx.bodies.bytes(&cx.store, message)?;
                let outcome = wire::decode(&encoded).map_err(|_| damaged(&key, "points to no message"))?;
                if read.is_none() {
                    cx.store.put(key, &Row::Ended { message, cost, read: Some(cx.now) });
                }
                Polled::Ended(outcome)
            }
        })
    }

    /// Deletes a row if its time is up.
    pub(crate) fn sweep(&mut self, cx: &mut Context, key: Key, row: &Row) -> Result<()> {
        if let &Row::Ended { message, cost, read: Some(read) } = row
            && cx.now.since(read) >= AFTER_READING
        {
            cx.store.delete(key);
            cx.bodies.release(&mut cx.store, message)?;
            cx.room.refund(&cx.local(Mailbox::Replies), cost);
            self.cost -= cost;
            cx.store.put(cost_key(), &self.cost);
        }
        Ok(())
    }
}
