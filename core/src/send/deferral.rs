//! Holds back a leaf's messages until a relay has said which other leaves they are for.
//!
//! A leaf knows the subscriptions and names of other leaves only once it has asked. A publication or a message to
//! `@all` that is sent before the answer goes at once to this site and to relays. The copy for other leaves is
//! *deferred*: it waits in one lane of the outbox, with a [`Deferral`] that says where it is to go. Any of those
//! leaves may turn out to be a recipient, so every later message for a queue at a leaf waits behind it, and order is
//! kept. `release.rs` sends the messages on when the answer has come.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Address, Options, Priority, Recipients};
use waypost_routing::SiteName;

use crate::mesh::Mesh;
use crate::model::{LaneId, LaneKey, Mailbox, Result, SendOptions, StoredMessage, Target, TopicVersion};
use crate::outbox::{Egress, Outbox};
use crate::store::{Key, Store, Table};
use crate::txn::Txn;

/// The recipients of a batch that its origin does not know yet.
#[derive(Serialize, Deserialize)]
pub(crate) struct Audience {
    pub(super) to: Recipients,
    /// The sender's options, to which the site's rules have yet to be applied.
    pub(super) options: Options,
    pub(super) topic_version: Option<TopicVersion>,
    /// The queues that the batch has a target for already.
    pub(super) known: BTreeSet<Address>,
}

/// How the sender of a deferred batch can ask about it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Traced {
    No,
    AsOne,
    ByCopy,
}

/// Where a deferred batch is to go. The row is keyed by the batch's lane and `end`.
#[derive(Serialize, Deserialize)]
pub(super) struct Deferral {
    /// The batch's first number in its lane.
    first: u64,
    end: u64,
    pub(super) targets: Vec<(LaneKey, SendOptions)>,
    pub(super) audience: Option<Audience>,
    pub(super) traced: Traced,
}

fn prefix(lane: LaneId) -> Key {
    Table::Deferrals.key().lane(lane)
}

impl Deferral {
    /// The row for a number of a deferred lane. Only a damaged store can lack it.
    pub(super) fn find(store: &Store, lane: LaneId, number: u64) -> Result<Option<Self>> {
        Ok(store.seek::<Self>(&prefix(lane), number + 1)?.filter(|deferral| deferral.first <= number))
    }

    /// Deletes the rows of a lane's batches that lie wholly below `floor`.
    pub(super) fn delete_below(store: &mut Store, lane: LaneId, floor: u64) -> Result<()> {
        while let Some(deferral) = store.lowest::<Self>(&prefix(lane))?.filter(|it| it.end <= floor) {
            store.delete(prefix(lane).number(deferral.end));
        }
        Ok(())
    }
}

/// Decides which messages are deferred.
pub(crate) struct Deferrals {
    /// The sites whose advertisements this leaf had without asking, when the first of the deferred messages came: the
    /// relays and its neighbours. The set must not change while any wait, or a later message could overtake them.
    exempt: BTreeSet<SiteName>,
}

fn exempt_key() -> Key {
    Table::Site.key().name("not-deferred")
}

impl Deferrals {
    pub(super) fn recover(store: &Store) -> Result<Self> {
        Ok(Self { exempt: store.get(&exempt_key())?.unwrap_or_default() })
    }

    /// Whether messages for a site are deferred while any others are.
    pub(super) fn covers(&self, tx: &Txn, site: &SiteName) -> bool {
        *site != tx.site && !self.exempt.contains(site)
    }

    /// Whether the messages of a lane are deferred while any others are. Outcomes that are polled have no order, and
    /// messages for a service have lanes of their own.
    pub(super) fn covers_lane(&self, tx: &Txn, lane_key: &LaneKey) -> bool {
        lane_key.mailbox != Mailbox::Replies && !lane_key.anywhere && self.covers(tx, &lane_key.site)
    }

    /// Notes the exempt sites, before the first message is deferred.
    pub(super) fn begin(&mut self, store: &mut Store, mesh: &Mesh) {
        let neighbours = mesh.router.neighbours().map(|(site, _)| site);
        self.exempt = mesh.router.relays().chain(neighbours).cloned().collect();
        store.put(exempt_key(), &self.exempt);
    }
}

/// The target that stands for the recipients that are not known yet.
pub(super) fn unknown_recipients() -> Target {
    Target::assured(LaneKey::deferred(), SendOptions::plain(Priority::default()))
}

/// Adds a batch to the deferred lane. Returns the lane, and the number of the first message.
pub(super) fn defer(
    out: &mut Egress<'_>,
    outbox: &mut Outbox,
    (targets, audience): (&[&Target], Option<Audience>),
    messages: &[StoredMessage],
    traced: Traced,
) -> Result<(LaneId, u64)> {
    let (lane, first) = outbox.add(out, &[&unknown_recipients()], messages)?[0];
    let targets = targets.iter().map(|target| (target.lane_key.clone(), target.options.clone())).collect();
    let end = first + messages.len() as u64;
    out.tx.store.put(prefix(lane).number(end), &Deferral { first, end, targets, audience, traced });
    Ok((lane, first))
}
