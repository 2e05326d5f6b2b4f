//! The reply store: a row for each request that this site has sent, with its outcome once that has arrived.
//!
//! The broker notes each request here and enters its outcome, and clients poll for the outcome. An unread outcome
//! counts against the reply store's quota, and is never dropped. Once it has been read, it is kept for a day in case the
//! caller crashes. Live messages may take its space sooner (`maintenance/reclaim.rs`), but only after the client has said
//! that it got all of it, because an answer can be lost with its connection.
//!
//! A *stray* outcome answers a request of which the site has no record, as happens after its store is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::debug;
use waypost_mcl::{Failure, KeptReply, LargeBody, Message, MessageId, Refusal, State, wire};
use waypost_routing::{SiteName, Time};

use crate::model::{BodyId, Effect, Ended, Entry, Mailbox, Refusable, Result, RetryInfo};
use crate::quota;
use crate::state::{Doubtful, Reclaimable};
use crate::store::{Key, Store, Table};
use crate::txn::{Salvage, Txn};

/// How long an outcome is kept after it was first read, so that a caller which crashed can read it again.
const AFTER_READING: Duration = Duration::from_secs(24 * 3600);

/// How long after an outcome was first read its space may be taken, if no client has said that it got it. Clients of
/// release 0.1.0 never say so.
const PRESUMED_RECEIVED: Duration = Duration::from_secs(3600);

/// The stored state of one request.
#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) request: MessageId,
    stage: Stage,
    /// Whether the outcome is in the [`Reclaimable`] index.
    #[serde(deserialize_with = "wire::or_default")]
    is_reclaimable: bool,
    /// The site that was to reply, if the request has failed as lost. A late reply from there becomes a dead letter.
    #[serde(deserialize_with = "wire::or_default")]
    given_up_on: Option<SiteName>,
    /// Whether the request's dead letter has been retried. The outcome then no longer says where the message is.
    #[serde(deserialize_with = "wire::or_default")]
    is_retried: bool,
}

impl Row {
    fn new(request: &MessageId, stage: Stage) -> Self {
        Self { request: request.clone(), stage, is_reclaimable: false, given_up_on: None, is_retried: false }
    }

    fn save(&self, store: &mut Store) {
        store.put(key(&self.request), self);
    }

    fn outcome(&self, store: &Store) -> Result<Option<Message>> {
        let Stage::Ended { message, .. } = self.stage else { return Ok(None) };
        store.require(&message.key(Table::Bodies)).map(Some)
    }

    /// The site that is to reply, unless the request has ended.
    pub(crate) fn awaited_from(&self) -> Option<&SiteName> {
        if let Stage::Awaited(callee) = &self.stage { Some(callee) } else { None }
    }

    /// Whether the request has had an outcome, other than being given up as lost.
    pub(crate) fn was_answered(&self) -> bool {
        matches!(self.stage, Stage::Ended { .. }) && self.given_up_on.is_none()
    }
}

#[derive(Clone, Serialize, Deserialize)]
enum Stage {
    /// No outcome has arrived. Only the named site, or the caller's own, may send one.
    Awaited(SiteName),
    Ended {
        state: State,
        message: BodyId,
        cost: u64,
        /// When the outcome was first read.
        read: Option<Time>,
        /// Whether the site had no record of the request when the outcome arrived.
        stray: bool,
    },
    /// An operator has purged the request, so its outcome is discarded when it arrives.
    Unwanted,
}

/// The space that all outcomes take, and the parts of it that belong to stray and to reclaimable outcomes.
#[derive(Default, Serialize, Deserialize)]
struct Totals {
    cost: u64,
    stray: u64,
    #[serde(deserialize_with = "wire::or_default")]
    reclaimable: u64,
}

impl Totals {
    fn add(&mut self, cost: u64, stray: bool) {
        self.cost += cost;
        self.stray += if stray { cost } else { 0 };
    }
}

pub(crate) struct Replies {
    totals: Totals,
    /// The requests whose large outcomes have been polled and not yet downloaded, by the handles and hashes of their
    /// bodies.
    downloading: BTreeMap<(u64, [u8; 32]), MessageId>,
}

fn key(request: &MessageId) -> Key {
    Table::Replies.key().message(request)
}

pub(crate) fn find(store: &Store, request: &MessageId) -> Result<Option<Row>> {
    store.get(&key(request))
}

fn totals_key() -> Key {
    Table::Totals.key().name("replies")
}

impl Replies {
    pub(crate) fn recover(tx: &mut Txn) -> Result<Self> {
        let totals: Totals = tx.store.get(&totals_key())?.unwrap_or_default();
        tx.quota.charge_local(&Mailbox::Replies, totals.cost - totals.reclaimable);
        tx.quota.charge_site(totals.reclaimable);
        tx.quota.reclaimable += totals.reclaimable;
        Ok(Self { totals, downloading: BTreeMap::new() })
    }

    /// Records which site is to reply to a request. A request that is sent again may already have failed or been
    /// purged. It then stays so, because it must not get a second outcome.
    pub(crate) fn expect(store: &mut Store, request: &MessageId, callee: &SiteName) -> Result<()> {
        let row = match find(store, request)?.filter(|row| row.awaited_from().is_none()) {
            Some(row) => Row { given_up_on: row.given_up_on.as_ref().map(|_| callee.clone()), ..row },
            None => Row::new(request, Stage::Awaited(callee.clone())),
        };
        row.save(store);
        Ok(())
    }

    /// Stores the outcomes in `entry`. A request keeps its first outcome, and any later one is not delivered.
    pub(crate) fn enter(&mut self, tx: &mut Txn, entry: &Entry<'_>) -> Result<()> {
        for stored in entry.messages {
            let Some(outcome) = &stored.outcome else { continue };
            let (request, from) = (&outcome.request, &entry.source.origin);
            let mut given_up_on = None;
            let stray = match find(&tx.store, request)? {
                Some(Row { stage: Stage::Awaited(callee), .. }) if callee == *from || tx.site == *from => {
                    given_up_on = Some(callee).filter(|_| outcome.failure == Some(Failure::Lost));
                    false
                }
                Some(row) if row.given_up_on.as_ref() == Some(from) => {
                    Row { given_up_on: None, ..row }.save(&mut tx.store);
                    let retry = RetryInfo::local(&tx.site, &Mailbox::Replies.queue(), None);
                    let reply = stored.to_message(&entry.source, entry.priority);
                    tx.end(Ended::new(reply, retry, Err(Failure::LateReply)));
                    continue;
                }
                // The site has lost its store since the request, but the caller may still have the id. The caller
                // may also have read the outcome before the loss, so a stray outcome is not kept for ever. Any site
                // could invent such ids, so stray outcomes get only a small quota.
                None if *request.origin() == tx.site && self.totals.stray < tx.quota.left() / 4 => true,
                Some(Row { stage: Stage::Unwanted, .. }) => {
                    tx.store.delete(key(request));
                    continue;
                }
                _ => {
                    debug!(%request, %from, "dropping an outcome that is not awaited");
                    continue;
                }
            };
            let encoded = wire::encode(&stored.to_message(&entry.source, entry.priority));
            let message = tx.store.add_body_for(encoded.clone(), &stored.content)?;
            let cost = quota::cost_with(&encoded, &stored.content);
            let state = State::after(outcome.failure.as_ref());
            let stage = Stage::Ended { state, message, cost, read: stray.then_some(tx.now), stray };
            Row { given_up_on, ..Row::new(request, stage) }.save(&mut tx.store);
            tx.quota.charge_local(&Mailbox::Replies, cost);
            self.totals.add(cost, stray);
            tx.raise(Effect::RequestEnded(request.clone()));
        }
        tx.store.put(totals_key(), &self.totals);
        tx.store.release_body(entry.body)
    }

    /// Notes that a dead letter is being retried, if it was one of this site's requests.
    pub(crate) fn note_retry(store: &mut Store, request: &MessageId) -> Result<()> {
        find(store, request)?.into_iter().for_each(|row| Row { is_retried: true, ..row }.save(store));
        Ok(())
    }

    /// The outcome with which a request has ended, unless it has been retried since. This does not mark the outcome as
    /// read.
    pub(crate) fn last_outcome(store: &Store, request: &MessageId) -> Result<Option<Message>> {
        find(store, request)?.filter(|row| !row.is_retried).map_or(Ok(None), |row| row.outcome(store))
    }

    /// The outcome of a request, or `None` while it is awaited. The outcome then counts as read.
    pub(crate) fn poll(&mut self, tx: &mut Txn, request: &MessageId) -> Refusable<Option<Message>> {
        let unknown = || Refusal::UnknownRequest(request.clone());
        let mut row = find(&tx.store, request)?.ok_or_else(unknown)?;
        match &mut row.stage {
            Stage::Awaited(_) => return Ok(None),
            Stage::Ended { read: read @ None, .. } => {
                tx.calendar.note_use_of_clock();
                *read = Some(tx.now);
                row.save(&mut tx.store);
            }
            _ => {}
        }
        let outcome = row.outcome(&tx.store)?.ok_or_else(unknown)?;
        if let Some(large) = &outcome.content.large {
            self.downloading.insert((large.handle, large.hash), request.clone());
        }
        Ok(Some(outcome))
    }

    /// Notes that a client has got all of a request's outcome, which makes that reclaimable.
    pub(crate) fn received(&mut self, tx: &mut Txn, request: &MessageId) -> Result<()> {
        find(&tx.store, request)?.map_or(Ok(()), |row| self.list_if_read(tx, row))
    }

    /// Notes that a client has got all of a large body, which may be the last part of an outcome that it lacked.
    pub(crate) fn downloaded(&mut self, tx: &mut Txn, body: &LargeBody) -> Result<()> {
        let request = self.downloading.remove(&(body.handle, body.hash));
        request.map_or(Ok(()), |request| self.received(tx, &request))
    }

    /// Adds an outcome that has been read to the [`Reclaimable`] index, and takes it off the reply store's quota.
    ///
    /// A stray outcome is left out, because it is marked as read on arrival though its caller may still want it.
    fn list_if_read(&mut self, tx: &mut Txn, row: Row) -> Result<()> {
        let Stage::Ended { cost, read: Some(read), stray, .. } = row.stage else { return Ok(()) };
        if !stray && !row.is_reclaimable {
            tx.quota.refund_local(&Mailbox::Replies, cost);
            tx.quota.charge_site(cost);
            Reclaimable::Outcome(row.request.clone()).list(tx, read, cost);
            self.totals.reclaimable += cost;
            tx.store.put(totals_key(), &self.totals);
            Row { is_reclaimable: true, ..row }.save(&mut tx.store);
        }
        Ok(())
    }

    /// Drops an outcome that has been read, because its space is needed.
    pub(crate) fn drop_read(&mut self, tx: &mut Txn, request: &MessageId) -> Result<()> {
        self.forget(tx, &tx.store.require(&key(request))?)
    }

    pub(crate) fn report(row: &Row) -> Option<KeptReply> {
        let (state, read) = match row.stage {
            Stage::Awaited(_) => (State::Waiting, false),
            Stage::Ended { state, read, .. } => (state, read.is_some()),
            Stage::Unwanted => return None,
        };
        Some(KeptReply { id: row.request.clone(), state, read })
    }

    /// Deletes a request's outcome. If none has arrived, the request is marked so that its outcome is discarded.
    pub(crate) fn forget(&mut self, tx: &mut Txn, row: &Row) -> Result<()> {
        tx.raise(Effect::RequestEnded(row.request.clone()));
        let Stage::Ended { message, cost, read, stray, .. } = row.stage else {
            Row::new(&row.request, Stage::Unwanted).save(&mut tx.store);
            return Ok(());
        };
        tx.store.delete(key(&row.request));
        if let Some(read) = read.filter(|_| row.is_reclaimable) {
            Reclaimable::Outcome(row.request.clone()).unlist(tx, read, cost);
            tx.quota.refund_site(cost);
            self.totals.reclaimable -= cost;
        } else {
            tx.quota.refund_local(&Mailbox::Replies, cost);
        }
        self.downloading.retain(|_, request| *request != row.request);
        self.totals.cost -= cost;
        self.totals.stray -= if stray { cost } else { 0 };
        tx.store.put(totals_key(), &self.totals);
        tx.store.release_body(message)
    }

    /// Deletes an outcome, or makes it reclaimable, if it was first read long enough ago.
    pub(crate) fn sweep(&mut self, tx: &mut Txn, row: Row) -> Result<()> {
        let Stage::Ended { read: Some(read), .. } = row.stage else { return Ok(()) };
        match tx.now.since(read) {
            since if since >= AFTER_READING => self.forget(tx, &row),
            since if since >= PRESUMED_RECEIVED => self.list_if_read(tx, row),
            _ => Ok(()),
        }
    }
}

/// Copies the intact rows of a damaged reply store.
///
/// A request that may have been lost is left out, or its caller could wait for ever. If its outcome arrives after all,
/// it is kept as a stray.
pub(crate) fn salvage(salvage: &mut Salvage<'_>, doubtful: &Doubtful) -> Result<()> {
    let (mut saved, mut total) = (0, Totals::default());
    for (key, row) in salvage.old.rows::<Row>(Table::Replies.key()) {
        match row.stage {
            Stage::Ended { message, cost, stray, .. } if salvage.message(message)? => {
                saved += 1;
                total.add(cost, stray);
            }
            Stage::Ended { .. } => continue,
            _ if doubtful.contains(&row.request) => continue,
            Stage::Awaited(_) | Stage::Unwanted => {}
        }
        salvage.tx.store.put(key, &Row { is_reclaimable: false, ..row });
        salvage.pace()?;
    }
    salvage.tx.store.put(totals_key(), &total);
    let old = salvage.old.get(&totals_key()).or(salvage.old.lacks(&totals_key()).then(Totals::default));
    let is_complete = old.is_some_and(|old| (old.cost, old.stray) == (total.cost, total.stray));
    salvage.count("replies to be polled".into(), saved, is_complete.then_some(saved));
    Ok(())
}
