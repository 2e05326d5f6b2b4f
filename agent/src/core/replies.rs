//! The outcomes of this site's requests, kept to be polled.
//!
//! An outcome that nobody has read counts against the replies' share of the room, and is never dropped. Once its caller
//! has had all of it, it is kept for a day in case the caller crashes, but gives way to live messages (`reclaim.rs`).

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tracing::debug;
use waypost_mcl::{Address, Failure, KeptReply, LargeBody, Message, MessageId, State, wire};
use waypost_routing::{Constraints, SiteName, Time};

use super::bodies::BodyId;
use super::context::Context;
use super::dead::Postmark;
use super::mailboxes::Entry;
use super::parcel::Mailbox;
use super::post::Ended;
use super::reclaim::Item;
use super::register::Doubtful;
use super::room;
use super::salvage::Salvage;
use super::store::{Key, Result, Table, damaged};

/// How long an outcome is kept after it was first read, so that a caller which crashed can read it again.
const AFTER_READING: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
pub(crate) struct Row {
    pub(crate) request: MessageId,
    stage: Stage,
    /// Whether its outcome is listed as reclaimable.
    #[serde(deserialize_with = "wire::or_default")]
    is_listed: bool,
    /// The site that was to reply, if this site has failed the request itself as lost.
    #[serde(deserialize_with = "wire::or_default")]
    given_up_on: Option<SiteName>,
}

impl Row {
    fn new(request: &MessageId, stage: Stage) -> Self {
        Self { request: request.clone(), stage, is_listed: false, given_up_on: None }
    }

    fn save(&self, cx: &mut Context) {
        cx.store.put(key(&self.request), self);
    }

    /// The site that is to reply, unless the request has ended.
    pub(crate) fn awaited_from(&self) -> Option<&SiteName> {
        if let Stage::Awaited(callee) = &self.stage { Some(callee) } else { None }
    }

    /// Whether the request has had its outcome.
    pub(crate) fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended { .. })
    }
}

#[derive(Clone, Serialize, Deserialize)]
enum Stage {
    /// Only this site, or the caller's own, may end the request.
    Awaited(SiteName),
    Ended {
        state: State,
        message: BodyId,
        cost: u64,
        read: Option<Time>,
        /// The site had no record of its request.
        stray: bool,
    },
    /// An operator has no use for the outcome, which is still to come.
    Unwanted,
}

/// What a poll finds.
pub(crate) enum Polled {
    Unknown,
    Awaited,
    Ended(Box<Message>),
}

/// The room that all outcomes take, and how much of that is for the stray ones and for the reclaimable ones.
#[derive(Default, Serialize, Deserialize)]
struct Totals {
    cost: u64,
    stray: u64,
    #[serde(deserialize_with = "wire::or_default")]
    listed: u64,
}

impl Totals {
    fn add(&mut self, cost: u64, stray: bool) {
        self.cost += cost;
        self.stray += if stray { cost } else { 0 };
    }
}

pub(crate) struct Replies {
    totals: Totals,
    /// The requests that have ended since this was last taken.
    pub(crate) ended: Vec<MessageId>,
    /// The replies that came after their requests were given up, and are to become dead letters in the same commit.
    pub(crate) late: Vec<Ended>,
    /// The requests whose large outcomes have been polled and not yet downloaded, by the handles of their bodies.
    downloading: BTreeMap<u64, MessageId>,
}

fn key(request: &MessageId) -> Key {
    Table::Replies.key().message(request)
}

pub(crate) fn find(cx: &Context, request: &MessageId) -> Result<Option<Row>> {
    cx.store.get(&key(request))
}

fn totals_key() -> Key {
    Table::Totals.key().name("replies")
}

impl Replies {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let totals: Totals = cx.store.get(&totals_key())?.unwrap_or_default();
        cx.charge(&cx.local(Mailbox::Replies), totals.cost - totals.listed);
        cx.room.charge_site(totals.listed);
        cx.room.reclaimable += totals.listed;
        Ok(Self { totals, ended: Vec::new(), late: Vec::new(), downloading: BTreeMap::new() })
    }

    /// Notes which site is to reply to a request. One that is sent anew may already have been given up or forgotten, and
    /// must then get no second outcome.
    pub(crate) fn expect(cx: &mut Context, request: &MessageId, callee: &SiteName) -> Result<()> {
        let row = match find(cx, request)? {
            None | Some(Row { stage: Stage::Awaited(_), .. }) => {
                Row::new(request, Stage::Awaited(callee.clone()))
            }
            Some(row) => Row { given_up_on: row.given_up_on.as_ref().map(|_| callee.clone()), ..row },
        };
        row.save(cx);
        Ok(())
    }

    /// Keeps the first outcome of each request.
    pub(crate) fn enter(&mut self, cx: &mut Context, entry: &Entry<'_>) -> Result<()> {
        for letter in entry.letters {
            let Some(outcome) = &letter.outcome else { continue };
            let (request, from) = (&outcome.request, &entry.source.origin);
            let mut given_up_on = None;
            let stray = match find(cx, request)? {
                Some(Row { stage: Stage::Awaited(callee), .. }) if callee == *from || cx.site == *from => {
                    given_up_on = Some(callee).filter(|_| outcome.failure == Some(Failure::Lost));
                    false
                }
                Some(row) if row.given_up_on.as_ref() == Some(from) => {
                    Row { given_up_on: None, ..row }.save(cx);
                    let to = Address::new(Mailbox::Replies.queue(), Some(cx.site.clone()));
                    let postmark = Postmark { to, constraints: Constraints::default(), ttl: None };
                    let reply = letter.to_message(&entry.source, entry.priority);
                    self.late.push(Ended::new(reply, postmark, Err(Failure::LateReply)));
                    continue;
                }
                // The site has lost its store since the call, but the caller may still have the id. It may
                // just as well have read the outcome before the loss, so this one is not kept for ever.
                // Any member could invent such ids, so they have only a small share.
                None if *request.origin() == cx.site && self.totals.stray < cx.room.left() / 4 => true,
                Some(Row { stage: Stage::Unwanted, .. }) => {
                    cx.store.delete(key(request));
                    continue;
                }
                _ => {
                    debug!(%request, %from, "dropping an outcome that is not awaited");
                    continue;
                }
            };
            let encoded = wire::encode(&letter.to_message(&entry.source, entry.priority));
            let (message, cost) = (
                cx.bodies.add_for(&mut cx.store, &encoded, &letter.content)?,
                room::cost_with(&encoded, &letter.content),
            );
            let (state, read) = (State::after(outcome.failure.as_ref()), stray.then_some(cx.now));
            Row { given_up_on, ..Row::new(request, Stage::Ended { state, message, cost, read, stray }) }
                .save(cx);
            cx.charge(&cx.local(Mailbox::Replies), cost);
            self.totals.add(cost, stray);
            self.ended.push(request.clone());
        }
        cx.store.put(totals_key(), &self.totals);
        cx.bodies.release(&mut cx.store, entry.body)
    }

    /// The outcome, if it has come. Looking does not count as reading.
    pub(crate) fn peek(cx: &Context, request: &MessageId) -> Result<Option<Message>> {
        let Some(Row { stage: Stage::Ended { message, .. }, .. }) = find(cx, request)? else {
            return Ok(None);
        };
        let encoded = cx.bodies.bytes(&cx.store, message)?;
        wire::decode(&encoded).map(Some).map_err(|_| damaged(&key(request), "points to no message"))
    }

    pub(crate) fn poll(cx: &mut Context, request: &MessageId) -> Result<Polled> {
        let Some(mut row) = find(cx, request)? else { return Ok(Polled::Unknown) };
        match &mut row.stage {
            Stage::Awaited(_) => return Ok(Polled::Awaited),
            Stage::Ended { read: read @ None, .. } => {
                cx.calendar.note_use_of_clock();
                *read = Some(cx.now);
                row.save(cx);
            }
            _ => {}
        }
        Ok(Self::peek(cx, request)?.map_or(Polled::Unknown, |outcome| Polled::Ended(Box::new(outcome))))
    }

    /// A caller has been given an outcome. One with a large body must stay until that has been downloaded too.
    pub(crate) fn given(&mut self, cx: &mut Context, request: MessageId, large: Option<u64>) -> Result<()> {
        match (find(cx, &request)?, large) {
            (Some(row), None) => self.list_if_read(cx, row)?,
            (Some(_), Some(handle)) => drop(self.downloading.insert(handle, request)),
            (None, _) => {}
        }
        Ok(())
    }

    /// A client has been given the last part of a large body, which may be that of an outcome.
    pub(crate) fn downloaded(&mut self, cx: &mut Context, body: &LargeBody) -> Result<()> {
        self.downloading.remove(&body.handle).map_or(Ok(()), |request| self.given(cx, request, None))
    }

    /// A stray outcome counts as read from its arrival, though it may not be. So it does not give way.
    pub(crate) fn list_if_read(&mut self, cx: &mut Context, row: Row) -> Result<()> {
        if let (Stage::Ended { cost, read: Some(read), stray: false, .. }, false) =
            (&row.stage, row.is_listed)
        {
            cx.room.refund(&cx.local(Mailbox::Replies), *cost);
            cx.room.charge_site(*cost);
            Item::Outcome(row.request.clone()).list(cx, *read, *cost);
            self.totals.listed += cost;
            cx.store.put(totals_key(), &self.totals);
            Row { is_listed: true, ..row }.save(cx);
        }
        Ok(())
    }

    /// Drops an outcome that has been read, whose room is needed.
    pub(crate) fn drop_read(&mut self, cx: &mut Context, request: &MessageId) -> Result<()> {
        self.forget(cx, &cx.store.require(&key(request))?)
    }

    pub(crate) fn report(row: &Row) -> Option<KeptReply> {
        let (state, read) = match row.stage {
            Stage::Awaited(_) => (State::Waiting, false),
            Stage::Ended { state, read, .. } => (state, read.is_some()),
            Stage::Unwanted => return None,
        };
        Some(KeptReply { id: row.request.clone(), state, read })
    }

    pub(crate) fn forget(&mut self, cx: &mut Context, row: &Row) -> Result<()> {
        self.ended.push(row.request.clone());
        let Stage::Ended { message, cost, read, stray, .. } = row.stage else {
            Row::new(&row.request, Stage::Unwanted).save(cx);
            return Ok(());
        };
        cx.store.delete(key(&row.request));
        if let Some(read) = read.filter(|_| row.is_listed) {
            Item::Outcome(row.request.clone()).unlist(cx, read, cost);
            cx.room.refund_site(cost);
            self.totals.listed -= cost;
        } else {
            cx.room.refund(&cx.local(Mailbox::Replies), cost);
            self.downloading.retain(|_, request| *request != row.request);
        }
        self.totals.cost -= cost;
        self.totals.stray -= if stray { cost } else { 0 };
        cx.store.put(totals_key(), &self.totals);
        cx.bodies.release(&mut cx.store, message)
    }

    /// Deletes a row if its time is up.
    pub(crate) fn sweep(&mut self, cx: &mut Context, row: &Row) -> Result<()> {
        match row.stage {
            Stage::Ended { read: Some(read), .. } if cx.now.since(read) >= AFTER_READING => {
                self.forget(cx, row)
            }
            _ => Ok(()),
        }
    }
}

/// A request that may be lost is forgotten, or its caller could wait for ever. Should its outcome come, it is a stray.
pub(super) fn salvage(salvage: &mut Salvage<'_>, doubtful: &Doubtful) -> Result<()> {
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
        salvage.cx.store.put(key, &Row { is_listed: false, ..row });
        salvage.pace()?;
    }
    salvage.cx.store.put(totals_key(), &total);
    let was = salvage.old.get(&totals_key()).or(salvage.old.lacks(&totals_key()).then(Totals::default));
    let is_whole = was.is_some_and(|was| (was.cost, was.stray) == (total.cost, total.stray));
    salvage.count("replies to be polled".into(), saved, is_whole.then_some(saved));
    Ok(())
}
