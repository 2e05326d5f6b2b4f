//! Finds and fails the messages and requests that a lost store or a revocation affects.
//!
//! Nothing indexes messages by lane or requests by callee, since that would cost every message a row for a rare event.
//! Instead each event is stored as a [`Case`], and one search through the sent messages and the awaited requests serves
//! all the cases so far. A case is deleted only when its search has ended, so a restart repeats the search.

use std::collections::{BTreeMap, BTreeSet};

use rangemap::RangeSet;
use waypost_mcl::{Failure, MessageId, QueueName, wire};
use waypost_routing::{Epoch, SiteName};

use crate::admin::Losses;
use crate::mailboxes::replies;
use crate::mesh::Mesh;
use crate::model::{Case, LaneId, Mailbox, Result};
use crate::send::Broker;
use crate::state::{Position, Sent};
use crate::store::{Key, Store, Table};
use crate::subscriptions::Replays;
use crate::txn::{Txn, Walk};

/// The most cases that one search serves. The next search serves the rest.
const CASES: usize = 4096;

/// Works through the stored cases.
#[derive(Default)]
pub(crate) struct Resolver {
    search: Option<Search>,
    /// Whether every stored case is known to be part of the present search.
    pub(crate) is_up_to_date: bool,
}

/// The key from which to read the next row of sent messages, and the id counter from which to look in that row.
type Cursor = (Key, u64);

/// The search for some cases. It goes through the sent messages first, and then through the requests.
#[derive(Default)]
struct Search {
    cases: Vec<Key>,
    /// The mailbox and the lost numbers of each lane.
    lanes: BTreeMap<LaneId, (Mailbox, RangeSet<u64>)>,
    /// The queues that have lost messages.
    queues: BTreeSet<(SiteName, QueueName)>,
    /// The callees whose replies were lost, with the epoch in which this site found that out.
    lost_replies: BTreeMap<SiteName, Epoch>,
    revoked: BTreeSet<SiteName>,
    /// Where to continue among the sent messages, unless that part of the search is over.
    sent: Option<Cursor>,
    /// The walk over this site's requests, if any case needs one.
    requests: Option<Walk>,
}

impl Resolver {
    /// Stores a case for the next search.
    pub(crate) fn open(&mut self, store: &mut Store, case: &Case) {
        store.put(Table::Unresolved.key().fixed(&wire::encode(case)), case);
        self.is_up_to_date = false;
    }

    /// Continues the present search, and starts another if there are new cases, until the work has to pause.
    pub(crate) fn advance(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        replays: &mut Replays,
        losses: &mut Losses,
    ) -> Result<()> {
        while !tx.should_pause() {
            let mut search = match self.search.take() {
                Some(search) => search,
                None if self.is_up_to_date => break,
                None => {
                    let search = Search::load(&tx.store)?;
                    self.is_up_to_date = search.cases.len() < CASES;
                    // The lost messages may include retained values, which can be sent again.
                    for (site, queue) in &search.queues {
                        let all = mesh.directory.advertisements(site);
                        let mut subscriptions = all.filter(|it| it.is_subscription_of(queue));
                        subscriptions.try_for_each(|subscription| replays.restart(tx, site, subscription))?;
                    }
                    search
                }
            };
            if let Some(cursor) = search.sent.take() {
                let lost = search.mark_next(tx, losses, cursor)?;
                lost.map_or(Ok(()), |id| broker.give_up(tx, mesh, &id, Failure::Lost))?;
            } else if !search.fail_requests(tx, mesh, broker)? {
                search.cases.into_iter().for_each(|case| tx.store.delete(case));
                continue;
            }
            self.search = Some(search);
        }
        Ok(())
    }
}

impl Search {
    /// Prepares a search for the first [`CASES`] stored cases.
    fn load(store: &Store) -> Result<Self> {
        let mut search = Self::default();
        for (key, case) in store.page(&Table::Unresolved.key(), Table::Unresolved.key(), CASES)? {
            search.cases.push(key);
            match case {
                Case::Messages(lane, site, mailbox, numbers) => {
                    search.queues.extend(mailbox.as_queue().map(|queue| (site, queue.clone())));
                    search.lanes.entry(lane).or_insert((mailbox, RangeSet::new())).1.insert(numbers)
                }
                Case::Replies(callee, epoch) => drop(search.lost_replies.insert(callee, epoch)),
                Case::Revoked(callee) => drop(search.revoked.insert(callee)),
            }
        }
        let affects_requests = !search.lost_replies.is_empty() || !search.revoked.is_empty();
        search.sent = (!search.lanes.is_empty()).then(|| (Table::Sent.key(), 0));
        search.requests = affects_requests.then(|| Walk::new(Table::Replies.key()));
        Ok(search)
    }

    /// Looks in one row of sent messages for the next lost message, and marks it as lost. Returns its id if there is
    /// one.
    fn mark_next(&mut self, tx: &mut Txn, losses: &mut Losses, cursor: Cursor) -> Result<Option<MessageId>> {
        let (from, counter) = cursor;
        let Some((key, sent)) = tx.store.first::<Sent>(&Table::Sent.key(), from)? else { return Ok(None) };
        let lane = if let Position::Lane(lane, _) = &sent.position { self.lanes.get(lane) } else { None };
        let found = lane.and_then(|(mailbox, lost)| Some((mailbox, sent.first_among(tx, lost, counter)?)));
        let Some((mailbox, id)) = found else {
            self.sent = Some((key.next(), 0));
            return Ok(None);
        };
        self.sent = Some((sent.key_to_find(&id), id.counter() + 1));
        // A request that has had its outcome was served before the store was lost.
        if replies::find(&tx.store, &id)?.is_some_and(|request| request.was_answered()) {
            return Ok(None);
        }
        sent.mark_lost(tx, &id)?;
        losses.record_id(&mut tx.store, &sent.site, mailbox, &id);
        Ok(Some(id))
    }

    /// Does one step of failing the requests whose outcomes will never come. Returns whether there may be more to do.
    fn fail_requests(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<bool> {
        let Some(requests) = &mut self.requests else { return Ok(false) };
        requests.step(tx, |tx, _, row: replies::Row| {
            let Some(callee) = row.awaited_from() else { return Ok(()) };
            // Epochs have no order. A request counts as earlier than the loss unless it is from one of these two.
            let is_earlier = |found_in: &Epoch| ![*found_in, tx.epoch].contains(&row.request.epoch());
            if self.revoked.contains(callee) && mesh.membership.is_gone(callee) {
                broker.give_up(tx, mesh, &row.request, Failure::SiteRevoked)
            } else if self.lost_replies.get(callee).is_some_and(is_earlier) {
                broker.give_up(tx, mesh, &row.request, Failure::Lost)
            } else {
                Ok(())
            }
        })
    }
}
