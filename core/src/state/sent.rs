//! The index of where each message that this site has sent can be found, by its id.
//!
//! Traces, confirmations, cancellations and the search for lost messages all start here. One row covers a run of
//! consecutive ids with consecutive positions, so a steady sender costs few rows. For a message to several queues, that
//! row lists the queues, and each copy has rows of its own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::BATCH;
use waypost_mcl::{Address, Failure, MessageId, Place, wire};
use waypost_routing::{Epoch, SiteName, Time};

use crate::mesh::sealing;
use crate::model::{LaneId, Result};
use crate::store::{Key, Store, Table};
use crate::txn::{Salvage, Txn};

/// The least time for which a row is kept after its messages are settled.
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// The position of a message that was lost with a store.
const LOST: Position = Position::Failed(Failure::Lost);

/// Where a message is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Position {
    /// At this number of a lane. A lane that is not in the outbox is settled.
    Lane(LaneId, u64),
    /// At this place in one of this site's queues. The message may have left the queue since.
    Queue(Place),
    /// The message has failed for good.
    Failed(Failure),
    /// The message has a copy for each of these queues. If it is `retained`, later subscriptions may get it too.
    Copies { queues: Rc<[Address]>, published: bool, retained: bool },
}

impl Position {
    /// The position of the message that comes so many places later in the same run.
    fn later(&self, places: u64) -> Self {
        match self {
            Self::Lane(lane, number) => Self::Lane(*lane, number + places),
            Self::Queue(place) => Self::Queue(Place { offset: place.offset + places, ..place.clone() }),
            Self::Failed(_) | Self::Copies { .. } => self.clone(),
        }
    }
}

/// One row of the index: a run of messages with consecutive ids.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sent {
    /// The queue that the copies are for, if the row is about copies of messages to several queues.
    copy: Option<Address>,
    epoch: Epoch,
    /// The counter in the id of the first message.
    first: u64,
    pub(crate) count: u64,
    /// The site that the messages are for, or at which they failed.
    pub(crate) site: SiteName,
    /// The position of the first message.
    pub(crate) position: Position,
    /// The time from which [`KEPT_FOR`] counts. For messages with dedup ids it lies ahead, so that the row lasts as
    /// long as the dedup records.
    kept_from: Time,
    /// Whether the messages are encrypted, as long as their lane does not say otherwise. Release 0.1.0 left this out.
    #[serde(deserialize_with = "wire::or_default")]
    is_encrypted: bool,
}

/// How much of a message has been lost with a store.
pub(crate) enum Lost {
    Nothing,
    All,
    /// The message was for several queues, and these have lost their copies.
    Copies(Vec<Address>),
}

fn prefix(copy: Option<&Address>, epoch: Epoch) -> Key {
    let key = Table::Sent.key().epoch(epoch);
    let Some(queue) = copy else { return key.fixed(&[0]) };
    key.fixed(&[1]).address(queue)
}

fn last_loss_key() -> Key {
    Table::Site.key().name("last-loss")
}

/// When one of this site's messages was last marked as lost.
pub(super) fn last_loss(store: &Store) -> Result<Option<Time>> {
    store.get(&last_loss_key())
}

impl Sent {
    fn end(&self) -> u64 {
        self.first + self.count
    }

    /// A row is keyed by the end of its run, so that a search upward from any id finds the row that covers that id.
    fn key(&self) -> Key {
        prefix(self.copy.as_ref(), self.epoch).number(self.end())
    }

    /// The key from which a search finds the row of one of the run's messages, even if the run has been split meanwhile.
    pub(crate) fn key_to_find(&self, id: &MessageId) -> Key {
        prefix(self.copy.as_ref(), self.epoch).number(id.counter() + 1)
    }

    /// The row that covers a counter, or else the next row.
    fn at_or_above(store: &Store, prefix: &Key, counter: u64) -> Result<Option<Self>> {
        store.seek(prefix, counter.saturating_add(1))
    }

    /// The part of the run that has these counters.
    fn slice(&self, Range { start, end }: Range<u64>) -> Self {
        let position = self.position.later(start - self.first);
        Self { first: start, count: end - start, position, ..self.clone() }
    }

    fn save(&self, store: &mut Store) {
        if self.count > 0 {
            store.put(self.key(), self);
        }
    }

    /// Looks up a message of this site, or one copy of it. Returns the rest of its run, starting with that message.
    pub(crate) fn find(tx: &Txn, id: &MessageId, copy: Option<&Address>) -> Result<Option<Self>> {
        let found = Self::at_or_above(&tx.store, &prefix(copy, id.epoch()), id.counter())?;
        let found = found.filter(|sent| sent.first <= id.counter() && *id.origin() == tx.site);
        Ok(found.map(|sent| sent.slice(id.counter()..sent.end())))
    }

    /// Makes the row for a run of this site's messages. Its age counts from `kept_from`.
    pub(crate) fn new(
        (first, count): (&MessageId, u64),
        copy: Option<&Address>,
        site: &SiteName,
        position: Position,
        kept_from: Time,
    ) -> Self {
        let (epoch, first) = (first.epoch(), first.counter());
        Self {
            copy: copy.cloned(),
            epoch,
            first,
            count,
            site: site.clone(),
            position,
            kept_from,
            is_encrypted: true,
        }
    }

    /// Whether no copy of the run's first message has left this site without encryption.
    pub(crate) fn is_encrypted(&self, store: &Store) -> Result<bool> {
        let Position::Lane(lane, number) = self.position else { return Ok(self.is_encrypted) };
        Ok(self.is_encrypted && !sealing::was_sent_plain(store, lane, number)?)
    }

    /// Stores the row for messages that have none yet. It is merged into the row just before it, if it continues that.
    pub(crate) fn add(mut self, store: &mut Store) -> Result<()> {
        let key_before = prefix(self.copy.as_ref(), self.epoch).number(self.first);
        if let Some(before) = store.get::<Self>(&key_before)?
            && (&before.site, before.is_encrypted) == (&self.site, self.is_encrypted)
            && before.position.later(before.count) == self.position
            && before.count < 64 * BATCH as u64
        {
            store.delete(key_before);
            let kept_from = before.kept_from.max(self.kept_from);
            self = Self { count: before.count + self.count, kept_from, ..before };
        }
        self.save(store);
        Ok(())
    }

    /// Records where one message is, in place of any earlier position. Other sites' messages are ignored.
    pub(crate) fn record(
        tx: &mut Txn,
        id: &MessageId,
        copy: Option<&Address>,
        site: &SiteName,
        position: Position,
    ) -> Result<()> {
        if *id.origin() != tx.site {
            return Ok(());
        }
        let mut new = Self::new((id, 1), copy, site, position, tx.now);
        // The row that covers the message keeps only its parts after it and before it.
        let covering = Self::at_or_above(&tx.store, &prefix(copy, new.epoch), new.first)?;
        if let Some(old) = covering.filter(|old| old.first <= new.first) {
            tx.store.delete(old.key());
            new.kept_from = new.kept_from.max(old.kept_from);
            new.is_encrypted = old.slice(new.first..new.end()).is_encrypted(&tx.store)?;
            old.slice(new.end()..old.end()).save(&mut tx.store);
            old.slice(old.first..new.first).save(&mut tx.store);
        }
        new.add(&mut tx.store)
    }

    /// Records a new position for one message. If the message has copies, the one that was for the first address moves,
    /// and is then for the second.
    pub(crate) fn moved(
        tx: &mut Txn,
        id: &MessageId,
        (old, new): (&Address, &Address),
        position: Position,
    ) -> Result<()> {
        let site = if let Position::Lane(..) = position { tx.site_of(new) } else { tx.site.clone() };
        let sent = Self::find(tx, id, None)?.map(|sent| (sent.position, sent.site));
        let Some((Position::Copies { queues, published, retained }, here)) = sent else {
            // A retained value may be sent to a new subscription long after the row of its publication has gone.
            if Self::find(tx, id, Some(old))?.is_some() {
                return Self::record(tx, id, Some(new), &site, position);
            }
            return Self::record(tx, id, None, &site, position);
        };
        if old != new {
            let queues = queues.iter().map(|copy| if copy == old { new } else { copy }).cloned().collect();
            Self::record(tx, id, None, &here, Position::Copies { queues, published, retained })?;
        }
        Self::record(tx, id, Some(new), &site, position)
    }

    /// The first message of the run, from `counter` on, whose number in its lane is one of `numbers`.
    pub(crate) fn first_among(&self, tx: &Txn, numbers: &RangeSet<u64>, counter: u64) -> Option<MessageId> {
        let Position::Lane(_, first) = self.position else { return None };
        let own = first + counter.saturating_sub(self.first)..first + self.count;
        let found = numbers.overlapping(&own).next().filter(|_| !own.is_empty())?.start.max(own.start);
        Some(MessageId::new(tx.site.clone(), self.epoch, self.first + (found - first)))
    }

    /// Records that the destination has lost one message of the run.
    pub(crate) fn mark_lost(&self, tx: &mut Txn, id: &MessageId) -> Result<()> {
        tx.store.put(last_loss_key(), &tx.now);
        Self::record(tx, id, self.copy.as_ref(), &self.site, LOST)
    }

    /// How much of a message has been marked as lost.
    pub(super) fn lost(tx: &Txn, id: &MessageId) -> Result<Lost> {
        let queues = match Self::find(tx, id, None)?.map(|sent| sent.position) {
            Some(Position::Failed(Failure::Lost)) => return Ok(Lost::All),
            // A retained value does not count: it is replayed to a queue that has lost it, unless it has been replaced.
            Some(Position::Copies { queues, retained: false, .. }) => queues,
            _ => return Ok(Lost::Nothing),
        };
        let mut lost = Vec::new();
        for queue in queues.iter() {
            if Self::find(tx, id, Some(queue))?.is_some_and(|copy| copy.position == LOST) {
                lost.push(queue.clone());
            }
        }
        Ok(if lost.is_empty() { Lost::Nothing } else { Lost::Copies(lost) })
    }

    /// Renews the row of a message, so that the sweep does not delete it.
    pub(crate) fn keep(tx: &mut Txn, id: &MessageId) -> Result<()> {
        if let Some(sent) = Self::at_or_above(&tx.store, &prefix(None, id.epoch()), id.counter())? {
            sent.sweep(tx, true);
        }
        Ok(())
    }

    /// Whether any copy of the run's messages for these queues still has a row, and has not failed.
    pub(crate) fn has_live_copies(&self, store: &Store, copies: &[Address]) -> Result<bool> {
        for copy in copies {
            let (prefix, mut from) = (prefix(Some(copy), self.epoch), self.first);
            while let Some(row) =
                Self::at_or_above(store, &prefix, from)?.filter(|row| row.first < self.end())
            {
                if !matches!(row.position, Position::Failed(_)) {
                    return Ok(true);
                }
                from = row.end();
            }
        }
        Ok(false)
    }

    /// The id of the run's first message, which is one of this site's.
    pub(crate) fn first_id(&self, tx: &Txn) -> MessageId {
        MessageId::new(tx.site.clone(), self.epoch, self.first)
    }

    /// Whether the row is for copies whose messages can still be traced. A copy with no row counts as delivered, so the
    /// row of a copy that has failed must stay for that long.
    pub(crate) fn is_traceable_copy(&self, store: &Store) -> Result<bool> {
        let messages = Self::at_or_above(store, &prefix(None, self.epoch), self.first)?;
        Ok(self.copy.is_some() && messages.is_some_and(|row| row.first < self.end()))
    }

    /// Renews the row if its messages are `in_use`, or else deletes it if it is old enough.
    ///
    /// To save writes, a row is renewed only after a third of [`KEPT_FOR`]. The extra half before deletion covers that.
    pub(crate) fn sweep(self, tx: &mut Txn, in_use: bool) {
        let idle = tx.now.since(self.kept_from);
        if !in_use && idle >= KEPT_FOR + KEPT_FOR / 2 {
            tx.store.delete(self.key());
        } else if in_use && idle >= KEPT_FOR / 3 {
            Self { kept_from: tx.now, ..self }.save(&mut tx.store);
        }
    }
}

/// The ids of this site's messages that were lost from a damaged store, and that may not have arrived.
#[derive(Default)]
pub(crate) struct Doubtful(BTreeMap<Epoch, RangeSet<u64>>);

impl Doubtful {
    pub(crate) fn contains(&self, id: &MessageId) -> bool {
        self.0.get(&id.epoch()).is_some_and(|counters| counters.contains(&id.counter()))
    }
}

/// Copies the index from a damaged store, and marks the messages in `gaps` as lost. Otherwise they would count as
/// delivered, like any message that its lane has released.
pub(crate) fn salvage(salvage: &mut Salvage<'_>, gaps: &Gaps) -> Result<Doubtful> {
    let mut doubtful = Doubtful::default();
    for (_, sent) in salvage.old.rows::<Sent>(Table::Sent.key()) {
        let (all, mut lost) = (sent.first..sent.end(), RangeSet::new());
        if let Position::Lane(lane, first) = sent.position {
            let numbers = first..first + sent.count;
            let counter = |number: u64| sent.first + (number.clamp(numbers.start, numbers.end) - first);
            let counters = |gap: &Range<u64>| counter(gap.start)..counter(gap.end);
            match gaps.get(&lane) {
                Some(gaps) => lost.extend(gaps.overlapping(&numbers).map(counters)),
                // A lane with no row is settled, but only if its row is surely absent and not just unreadable.
                None if salvage.old.lacks(&Table::Lanes.key().lane(lane)) => {}
                None => lost.insert(all.clone()),
            }
        }
        let tx = &mut salvage.tx;
        lost.gaps(&all).for_each(|saved| sent.slice(saved).save(&mut tx.store));
        for lost in lost {
            Sent { position: LOST, ..sent.slice(lost.clone()) }.save(&mut tx.store);
            tx.store.put(last_loss_key(), &tx.now);
            let first = MessageId::new(tx.site.clone(), sent.epoch, lost.start);
            salvage.findings.doubtful.push((first, lost.end - lost.start, sent.site.clone()));
            doubtful.0.entry(sent.epoch).or_default().insert(lost);
        }
        salvage.pace()?;
    }
    Ok(doubtful)
}

/// For each lane that a salvage has found, the numbers that are neither confirmed nor still in the outbox.
pub(crate) type Gaps = BTreeMap<LaneId, RangeSet<u64>>;
