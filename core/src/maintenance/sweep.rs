//! Deletes the rows that are kept only for a time.
//!
//! The sweeper walks their tables once an hour, a step at a time. A timer for each row would cost every request two
//! more writes, which is more than the walk costs. At a leaf, the sweep also renews the interests in the destinations
//! of its lanes, and then drops the records that it no longer needs.

use std::time::Duration;

use waypost_mcl::Failure;
use waypost_routing::Time;

use crate::mailboxes::replies;
use crate::mesh::Mesh;
use crate::model::Result;
use crate::outbox::sweep_settled;
use crate::send::Broker;
use crate::state::{Position, ReplyQueue, RetainedId, Sent, dedup, retained};
use crate::store::Table;
use crate::txn::{Txn, Walk};

/// The time from the agent's start to the first sweep.
const FIRST_SWEEP: Duration = Duration::from_secs(60);
const BETWEEN_SWEEPS: Duration = Duration::from_secs(3600);
const BETWEEN_STEPS: Duration = Duration::from_millis(10);

/// The tables that are swept, in the order in which [`Sweeper::advance`] names their walks.
const TABLES: [Table; 8] = [
    Table::Dedup,
    Table::Replies,
    Table::Sent,
    Table::OrderKeys,
    Table::Settled,
    Table::Given,
    Table::ReplyQueues,
    Table::RetainedIds,
];

pub(crate) struct Sweeper {
    /// When the next step is due.
    pub(crate) due: Time,
    walks: [Walk; 8],
    /// Whether a sweep has ended since this leaf last dropped records. It drops them only while a relay is connected.
    has_to_forget: bool,
}

impl Sweeper {
    pub(crate) fn new(now: Time) -> Self {
        Self::starting(now + FIRST_SWEEP)
    }

    fn starting(due: Time) -> Self {
        Self { due, walks: TABLES.map(|table| Walk::new(table.key())), has_to_forget: false }
    }

    /// Brings the next sweep forward, so that a leaf drops the records that it does not need.
    pub(crate) fn sweep_soon(&mut self, now: Time) {
        self.due = self.due.min(now + FIRST_SWEEP);
    }

    /// Does one step of each walk, if that is due. Once all have ended, it schedules the next sweep.
    pub(crate) fn advance(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<()> {
        if self.has_to_forget && mesh.may_forget() {
            self.has_to_forget = false;
            let destinations = broker.forwarder.destinations().map(|(site, _)| site);
            broker
                .outbox
                .destinations()
                .chain(destinations)
                .for_each(|site| _ = mesh.want_site(tx.now, site));
            mesh.forget_unwanted(tx.now, &tx.settings);
        }
        if tx.now < self.due {
            return Ok(());
        }
        let [dedup_records, requests, sent, order_keys, settled, given, reply_queues, retained_ids] =
            &mut self.walks;
        let has_more = [
            dedup_records.step(tx, dedup::sweep)?,
            requests.step(tx, |tx, _, row| sweep_request(tx, mesh, broker, row))?,
            sent.step(tx, |tx, _, sent| sweep_sent(tx, broker, sent))?,
            order_keys.step(tx, |tx, key, last| {
                broker.outbox.sweep_key(&mut tx.store, key, &last);
                Ok(())
            })?,
            sweep_settled(tx, mesh, settled)?,
            given.step(tx, retained::sweep_withdrawal)?,
            reply_queues.step(tx, |tx, key, row: ReplyQueue| {
                if row.has_lapsed(tx.now, broker.mailboxes.queues.exists(&row.queue)) {
                    tx.store.delete(key);
                }
                Ok(())
            })?,
            retained_ids.step(tx, |tx, _, row: RetainedId| row.sweep(tx))?,
            encrypt_old_bodies(tx)?,
        ];
        self.due = tx.now + BETWEEN_STEPS;
        if !has_more.contains(&true) {
            *self = Self { has_to_forget: true, ..Self::starting(tx.now + BETWEEN_SWEEPS) };
            mesh.membership.review_releases(&mut tx.store, tx.now, false);
            // Every commit stores the site's clock, so a crash sets an idle site's clock back an hour at most.
            tx.request_commit();
        }
        Ok(())
    }
}

/// Encrypts some of the bodies that release 0.1.0 stored, if the disk has space for the copies. Returns whether more are
/// left for this sweep.
fn encrypt_old_bodies(tx: &mut Txn) -> Result<bool> {
    while !tx.quota.is_short_of_disk() && tx.store.encrypt_old_body()? {
        if tx.should_pause() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn sweep_request(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, row: replies::Row) -> Result<()> {
    match row.awaited_from() {
        Some(callee) if mesh.membership.is_gone(callee) => {
            broker.give_up(tx, mesh, &row.request, Failure::SiteRevoked)
        }
        // The destination may yet turn out to have lost the request, which is then found by its position in its lane.
        Some(_) => Sent::keep(tx, &row.request),
        None => broker.mailboxes.replies.sweep(tx, row),
    }
}

fn sweep_sent(tx: &mut Txn, broker: &mut Broker, sent: Sent) -> Result<()> {
    let in_use = match &sent.position {
        Position::Lane(lane, first) => broker.outbox.is_unconfirmed(*lane, first + sent.count - 1),
        Position::Queue(place) => !broker.mailboxes.queues.is_past(tx, place, sent.count)?,
        Position::Copies { queues, .. } => sent.has_live_copies(&tx.store, queues)?,
        Position::Failed(_) => {
            sent.is_traceable_copy(&tx.store)? || RetainedId::find(tx, &sent.first_id(tx))?.is_some()
        }
    };
    sent.sweep(tx, in_use);
    Ok(())
}
