//! A site's queues: the ways in and out of them.

mod alias;
mod aside;
mod attempts;
mod capacity;
mod figures;
mod groups;
mod holds;
mod leasing;
mod lifetime;
mod log;
mod returns;
mod run;
mod salvage;
mod scan;
mod sharing;
mod stream;
#[cfg(test)]
mod tests;
mod turn;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use waypost_mcl::protocol::Verdict;
use waypost_mcl::{Content, Failure, Lease, Message, MessageId, Place, QueueName, QueueStatus};
use waypost_routing::Time;

use super::alarms::Alarm;
use super::context::Context;
use super::deadlines::Deadlines;
use super::mailboxes::Entry;
use super::parcel::{Life, Mailbox};
use super::post::Ended;
use super::store::{Result, Table};
use holds::SeatId;
pub(crate) use holds::{Hold, Holder};
pub(crate) use leasing::FLEETING;
use log::{Queue, Totals};
use run::Spot;
pub(crate) use salvage::salvage;
use stream::Stream;
use turn::Audience;
pub(crate) use turn::{Seat, Silence, Turn};

#[derive(Default)]
pub(crate) struct Queues {
    /// The groups of streams are among them.
    queues: BTreeMap<QueueName, Queue>,
    streams: BTreeMap<QueueName, Stream>,
    /// When each stream next has something to drop.
    trimming: Deadlines<QueueName>,
    /// The queues that may have something new for their consumers.
    pub(crate) stirred: BTreeSet<QueueName>,
    /// Those that are stirred again in the next round, so that a long search holds nothing else up.
    unfinished: BTreeSet<QueueName>,
    /// The queues that have leases still to take back.
    returning: BTreeSet<QueueName>,
    /// The queues that drop their oldest messages, and may have some still to drop.
    overfull: BTreeSet<QueueName>,
    /// When each queue next has a consumer whose trial ends.
    trials: Deadlines<QueueName>,
    last_seat: SeatId,
    /// The messages that have left their queue and need more done, in the same commit.
    pub(crate) ended: Vec<Ended>,
    /// The queues that have been deleted, so that what feeds them can end in the same commit.
    pub(crate) deleted: Vec<QueueName>,
    /// Those of them whose consumers must end too.
    pub(crate) closed: Vec<QueueName>,
    /// The consumers of each queue that has any.
    audiences: BTreeMap<QueueName, Audience>,
    /// When each temporary queue that has none is deleted, by the time that the agent has run.
    deserted: Deadlines<QueueName>,
    /// The queues whose names have become aliases, and that have yet to hand their messages over.
    renamed: BTreeSet<QueueName>,
    /// Where a new queue's offsets start: above those of any deleted in this epoch, whose leases may be out.
    fresh_offset: u64,
    /// How many best-effort messages have entered in this epoch.
    fleeting: u64,
}

fn spot(place: &Place) -> Spot {
    Spot { priority: place.priority, offset: place.offset }
}

impl Queues {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let mut queues = Self::default();
        for stream in cx.store.all::<Stream>(Table::Streams)? {
            cx.charge(&cx.local(Mailbox::Queue(stream.name.clone())), stream.cost);
            queues.trimming.set(stream.name.clone(), cx.now);
            queues.streams.insert(stream.name.clone(), stream);
        }
        for totals in cx.store.all::<Totals>(Table::Queues)? {
            cx.charge(&cx.local(Mailbox::Queue(totals.name.clone())), totals.cost);
            queues.take_up(cx, totals);
        }
        for (place, until) in cx.store.all::<(Place, Time)>(Table::Holds)? {
            if let Some(queue) = queues.queues.get_mut(&place.queue) {
                queue.holds.begin(cx.running_time(), spot(&place), Hold::Until(until), None);
            }
        }
        sharing::recover(cx)?;
        Ok(queues)
    }

    /// Works on a queue, if it exists, and writes what that changes.
    fn with<T: Default>(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        work: impl FnOnce(&mut Queue, &mut Context) -> Result<T>,
    ) -> Result<T> {
        let Some(queue) = self.queues.get_mut(name) else { return Ok(T::default()) };
        if queue.ready() == 0 {
            queue.unread_since = cx.running_time();
        }
        let result = work(queue, cx)?;
        self.wrap_up(cx, name)?;
        Ok(result)
    }

    /// Writes what has changed in a queue, and tells those who must know. Returns whether a search was among
    /// them.
    fn wrap_up(&mut self, cx: &mut Context, name: &QueueName) -> Result<bool> {
        let queue = self.queues.get_mut(name).expect("it has just been worked on");
        queue.save(cx)?;
        self.ended.append(&mut queue.ended);
        self.stirred.insert(name.clone());
        let (news, mut told) = (std::mem::take(&mut queue.news), false);
        for scan in self.audiences.get_mut(name).into_iter().flat_map(|audience| audience.scans.values_mut())
        {
            news.iter().for_each(|&news| scan.note(news));
            told = !news.is_empty();
        }
        Ok(told)
    }

    pub(crate) fn statuses(&self) -> Vec<QueueStatus> {
        let status = |(name, queue): (&QueueName, &Queue)| QueueStatus {
            name: name.clone(),
            ready: self.ready(name),
            leased: queue.holds.len() as u64,
            delayed: queue.totals.delayed,
            stream: self.streams.get(name).map(|stream| self.stream_status(stream)),
        };
        self.queues.iter().filter(|(name, _)| name.group().is_none()).map(status).collect()
    }

    pub(crate) fn ready(&self, name: &QueueName) -> u64 {
        let stream = self.streams.get(&name.without_group());
        self.queues
            .get(name)
            .map_or(0, |queue| queue.ready() + stream.map_or(0, |stream| queue.undrawn(stream)))
    }

    pub(crate) fn is_audited(&self, name: &QueueName) -> bool {
        self.queues.get(&name.without_group()).is_some_and(|queue| queue.settings.audit)
    }

    /// The messages that a queue, or a group, has yet to finish.
    fn backlog(&self, name: &QueueName) -> u64 {
        self.ready(name)
            + self.queues.get(name).map_or(0, |queue| queue.totals.delayed + queue.holds.len() as u64)
    }

    fn exists(&self, name: &QueueName) -> bool {
        self.queues.contains_key(name)
    }

    /// Whether there is such a queue, stream or group.
    pub(crate) fn knows(&self, name: &QueueName) -> bool {
        self.exists(&groups::queue_of(name))
            && (name.group().is_none() || self.streams.contains_key(&name.without_group()))
    }

    pub(crate) fn is_empty(&self, name: &QueueName) -> bool {
        self.queues.get(name).is_none_or(|queue| queue.totals.messages == 0)
            && self.streams.get(name).is_none_or(|stream| stream.first == stream.next)
    }

    /// Returns the place of the first message.
    pub(crate) fn enter(&mut self, cx: &mut Context, name: &QueueName, entry: Entry<'_>) -> Result<Place> {
        let priority = entry.priority;
        // An outcome does not ask for room, and so comes here even if its caller has gone.
        if self.lacks_consumer(name) {
            self.turn_away(cx, name, &entry)?;
            return Ok(Place { queue: name.clone(), priority, offset: 0 });
        }
        let queue = groups::queue_of(name);
        self.create(cx, &queue);
        cx.vitals.counters.delivered += entry.letters.len() as u64;
        let offset = if self.streams.contains_key(name) {
            self.append(cx, name, entry)?
        } else {
            self.with(cx, &queue, |queue, cx| queue.enter(cx, entry, None))?
        };
        self.trim(cx, &queue)?;
        Ok(Place { queue, priority, offset })
    }

    fn append(&mut self, cx: &mut Context, name: &QueueName, entry: Entry<'_>) -> Result<u64> {
        // Any number of groups may read a request, or none, and it must have one outcome.
        self.ended.extend(entry.letters.iter().filter(|letter| letter.reply_to.is_some()).map(|letter| {
            let message = letter.to_message(&entry.source, entry.priority);
            Ended::new(message, log::postmark(cx, name, entry.life), Ok(Content::default()))
        }));
        self.note_growth(cx.running_time(), name);
        let stream = self.streams.get_mut(name).expect("the caller found it");
        let offset = stream.append(cx, entry)?;
        if let Some(time) = stream.retention.time {
            self.trimming.bring_forward(name.clone(), cx.now + time);
        }
        if stream.surplus() > 0 {
            self.trim_stream(cx, name)?;
        }
        self.stirred.extend(groups::of_stream(&self.audiences, name).map(|(group, _)| group.clone()));
        Ok(offset)
    }

    fn trim_stream(&mut self, cx: &mut Context, name: &QueueName) -> Result<()> {
        let Some(stream) = self.streams.get_mut(name) else { return Ok(()) };
        if let Some(due) = stream.trim(cx)? {
            self.trimming.set(name.clone(), due);
        }
        Ok(())
    }

    fn turn_away(&mut self, cx: &mut Context, name: &QueueName, entry: &Entry<'_>) -> Result<()> {
        self.ended.extend(entry.letters.iter().map(|letter| {
            let message = letter.to_message(&entry.source, entry.priority);
            Ended::new(message, log::postmark(cx, name, entry.life), Err(Failure::NoSuchQueue))
        }));
        cx.bodies.release(&mut cx.store, entry.body)
    }

    /// Keeps a best-effort message in memory, if there is room.
    pub(crate) fn enter_fleeting(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        mut message: Message,
        life: Life,
    ) -> Result<()> {
        if self.room_for(cx, name, [message.content.size()].into_iter()).is_err()
            || !cx.room.charge_memory(log::memory(&message))
        {
            return Ok(());
        }
        // A slice would keep all of its parcel in memory, and only the message is charged for.
        message.content.body = Bytes::copy_from_slice(&message.content.body);
        let (name, number) = (&groups::queue_of(name), self.fleeting);
        self.fleeting += 1;
        cx.vitals.counters.delivered += 1;
        self.create(cx, name);
        self.with(cx, name, |queue, _| {
            queue.levels[message.priority.level()].fleeting.insert(number, (message, life));
            Ok(())
        })?;
        self.trim(cx, name)
    }

    /// Whether every one of these leases is still good.
    pub(crate) fn are_good<'a>(
        &mut self,
        cx: &mut Context,
        leases: impl Iterator<Item = &'a Lease>,
    ) -> Result<bool> {
        let mut seen = BTreeSet::new();
        for lease in leases.filter(|lease| lease.place().offset != FLEETING) {
            let leased = self.with(cx, &lease.place().queue, |queue, cx| queue.leased(cx, lease))?;
            if leased.is_none() || !seen.insert(lease) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The message of a lease that is still good.
    pub(crate) fn leased(&mut self, cx: &mut Context, lease: &Lease) -> Result<Option<Message>> {
        self.with(cx, &lease.place().queue, |queue, cx| {
            let Some(spot) = queue.leased(cx, lease)? else { return Ok(None) };
            queue.runs.require(&cx.store, spot)?.message(cx, spot.offset).map(Some)
        })
    }

    /// Carries out verdicts. Returns the indexes of those whose lease is no longer good.
    pub(crate) fn settle(&mut self, cx: &mut Context, verdicts: Vec<(Lease, Verdict)>) -> Result<Vec<u32>> {
        let mut lapsed = Vec::new();
        let mut verdicts =
            (0..).zip(verdicts).filter(|(_, (lease, _))| lease.place().offset != FLEETING).peekable();
        while let Some(name) = verdicts.peek().map(|(_, (lease, _))| lease.place().queue.clone()) {
            if !self.exists(&name) {
                lapsed.extend(verdicts.next().map(|(index, _)| index));
            }
            self.with(cx, &name, |queue, cx| {
                while let Some((index, (lease, verdict))) =
                    verdicts.next_if(|(_, (lease, _))| lease.place().queue == name)
                {
                    match queue.leased(cx, &lease)? {
                        Some(spot) => queue.settle(cx, spot, verdict)?,
                        None => lapsed.push(index),
                    }
                }
                Ok(())
            })?;
            self.trim(cx, &name)?;
        }
        Ok(lapsed)
    }

    pub(crate) fn alarm(&mut self, cx: &mut Context, alarm: &Alarm, place: &Place) -> Result<()> {
        self.with(cx, &place.queue, |queue, cx| match alarm {
            Alarm::Due(_) => queue.reveal_due(cx, spot(place)),
            Alarm::HoldEnds(_) => queue.end_holds(cx, spot(place)),
            _ => queue.expire(cx, spot(place)),
        })?;
        self.trim(cx, &place.queue)
    }

    /// Removes a message, unless a consumer has been given it. Returns whether it did.
    pub(crate) fn cancel(&mut self, cx: &mut Context, place: &Place, id: &MessageId) -> Result<bool> {
        self.with(cx, &place.queue, |queue, cx| queue.cancel(cx, spot(place), id))
    }

    /// Whether so many messages from `place` on are all done with.
    pub(crate) fn is_past(&mut self, cx: &mut Context, place: &Place, count: u64) -> Result<bool> {
        let next = self.with(cx, &place.queue, |queue, cx| {
            Ok(queue.runs.at_or_above(&cx.store, spot(place))?.map(|run| run.first.offset))
        })?;
        Ok(next.is_none_or(|offset| offset >= place.offset + count))
    }
}
