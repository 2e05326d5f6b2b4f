//! When queues, streams and groups begin and end.

use std::time::Duration;

use tracing::warn;
use waypost_config::settings::Limits;
use waypost_mcl::{QueueName, Refusal};
use waypost_routing::Time;

use super::log::{Queue, Totals};
use super::stream::Stream;
use super::{Queues, groups};
use crate::core::context::Context;
use crate::core::parcel::Mailbox;
use crate::core::store::Result;

/// How long a temporary queue outlasts its last consumer: long enough for a client to connect again.
const GRACE: Duration = Duration::from_secs(5);

impl Queues {
    /// Checks that the queue exists, or that a message may make it.
    pub(crate) fn check_exists(&self, cx: &Context, name: &QueueName) -> std::result::Result<(), Refusal> {
        if self.lacks_consumer(name) {
            Err(Refusal::NoSuchQueue(name.clone()))
        } else {
            self.check_allowed(cx, &groups::queue_of(name))
        }
    }

    /// Whether another site's message would make one of the last tenth of the queues, which are for this site's clients.
    pub(crate) fn is_kept_for_clients(&self, cx: &Context, mailbox: &Mailbox) -> bool {
        let (Mailbox::Queue(name), limit) = (mailbox, cx.settings.limits.queues) else { return false };
        let is_new = |name| !self.exists(&groups::queue_of(name)) && !cx.settings.queues.contains_key(name);
        self.queues.len() >= limit - limit / 10 && is_new(cx.settings.resolve(name))
    }

    /// Whether it is one that only a consumer makes, and none has.
    pub(super) fn lacks_consumer(&self, name: &QueueName) -> bool {
        (name.is_temporary() || name.group().is_some()) && !self.exists(&groups::queue_of(name))
    }

    fn check_allowed(&self, cx: &Context, name: &QueueName) -> std::result::Result<(), Refusal> {
        let limit = cx.settings.limits.queues;
        if self.exists(name) || cx.settings.queues.contains_key(name) {
            Ok(())
        } else if cx.settings.auto_create || name.is_temporary() || cx.settings.queue(name).is_some() {
            (self.queues.len() < limit).then_some(()).ok_or(Refusal::TooManyQueues(limit as u64))
        } else {
            Err(Refusal::NoSuchQueue(name.clone()))
        }
    }

    /// What a consumer or an operator means by a name. A stream stays within reach though its name has become an
    /// alias, for its offsets cannot be handed over.
    pub(crate) fn find(&self, cx: &Context, name: &QueueName) -> QueueName {
        let stream = name.without_group();
        let target = if self.streams.contains_key(&stream) { &stream } else { cx.settings.resolve(&stream) };
        name.group().and_then(|group| target.with_group(group).ok()).unwrap_or_else(|| target.clone())
    }

    /// Finds or makes the queue, or the group, that a consumer asks for. Returns its true name.
    pub(super) fn open(
        &mut self,
        cx: &mut Context,
        asked: &QueueName,
    ) -> std::result::Result<QueueName, Refusal> {
        let name = groups::queue_of(&self.find(cx, asked));
        let Limits { queues, groups, .. } = cx.settings.limits;
        if asked.group().is_none() {
            self.check_allowed(cx, &name)?;
        } else if let stream = self.open_stream(cx, asked)?
            && !self.exists(&name)
        {
            if groups::of_stream(&self.queues, &stream).count() > groups {
                return Err(Refusal::TooManyGroups(groups as u64));
            }
            if self.queues.len() >= queues {
                return Err(Refusal::TooManyQueues(queues as u64));
            }
        }
        self.create(cx, &name);
        self.move_group(cx, &name, None);
        Ok(name)
    }

    /// Finds or makes the stream that a name, with or without a group, belongs to.
    pub(super) fn open_stream(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
    ) -> std::result::Result<QueueName, Refusal> {
        let stream = self.find(cx, name).without_group();
        if !self.is_stream(cx, &stream) {
            return Err(Refusal::NotAStream(stream));
        }
        self.check_allowed(cx, &stream)?;
        self.create(cx, &stream);
        Ok(stream)
    }

    /// Whether it is a stream, or will be once it is made.
    pub(crate) fn is_stream(&self, cx: &Context, name: &QueueName) -> bool {
        self.streams.contains_key(name) || self.settings(cx, name).is_some_and(|it| it.retention.is_some())
    }

    /// A queue exists from its first use.
    pub(crate) fn create(&mut self, cx: &mut Context, name: &QueueName) {
        if !self.exists(name) {
            let totals = Totals::new(name.clone(), self.fresh_offset);
            cx.store.put(Totals::key(name), &totals);
            self.take_up(cx, totals);
        }
    }

    /// Brings a stored queue into memory.
    pub(super) fn take_up(&mut self, cx: &mut Context, totals: Totals) {
        let name = totals.name.clone();
        self.queues.insert(name.clone(), Queue::new(cx.running_time(), totals));
        self.note_desertion(cx, &name);
        self.configure(cx, name);
    }

    /// The settings have changed.
    pub(crate) fn follow_settings(&mut self, cx: &mut Context) -> Result<()> {
        self.renamed.clear();
        let names: Vec<_> = self.queues.keys().cloned().collect();
        names.iter().for_each(|name| self.configure(cx, name.clone()));
        self.renamed.clone().iter().try_for_each(|old| self.move_fleeting(cx, old))?;
        self.trim_overfull(cx)
    }

    fn trim_overfull(&mut self, cx: &mut Context) -> Result<()> {
        while !cx.should_pause()
            && let Some(name) = self.overfull.pop_first()
        {
            self.trim(cx, &name)?;
        }
        Ok(())
    }

    /// Brings a queue in line with its settings.
    fn configure(&mut self, cx: &mut Context, name: QueueName) {
        let queue = self.queues.get_mut(&name).expect("the caller has found it");
        queue.settings = cx.settings.queue(&name.without_group()).cloned().unwrap_or_default();
        if queue.settings.drops_oldest && queue.ready() > 0 {
            self.overfull.insert(name.clone());
        }
        let is_alias = cx.settings.aliases.contains_key(&name);
        let retention = queue.settings.retention.filter(|_| !is_alias && name.group().is_none());
        match (retention, self.streams.get_mut(&name)) {
            (Some(retention), Some(stream)) if stream.retention == retention => {}
            (Some(retention), _) => {
                let stream =
                    self.streams.entry(name.clone()).or_insert_with(|| Stream::new(name.clone(), retention));
                stream.retention = retention;
                stream.save(cx);
                self.trimming.set(name, cx.now);
            }
            (None, Some(_)) => warn!(
                stream = %name,
                "its retention is no longer set; it stays a stream, with its last retention and no other limit, \
                 until `waypost queue delete`"
            ),
            (None, None) if is_alias => drop(self.renamed.insert(name)),
            (None, None) => {}
        }
    }

    pub(super) fn note_desertion(&mut self, cx: &Context, name: &QueueName) {
        if name.is_temporary() && self.exists(name) {
            self.deserted.set(name.clone(), cx.running_time() + GRACE);
        }
    }

    /// Removes some messages of a queue, a stream or a group, and with `delete` the thing itself once it is empty.
    /// Returns how many, and whether it is done.
    pub(crate) fn purge(&mut self, cx: &mut Context, name: &QueueName, delete: bool) -> Result<(u64, bool)> {
        if self.streams.contains_key(name) {
            return self.purge_stream(cx, name, delete);
        }
        let queue = groups::queue_of(name);
        if name.group().is_some() {
            self.move_group(cx, &queue, None);
        }
        let was = self.backlog(&queue);
        self.empty(cx, &queue)?;
        let left = self.backlog(&queue);
        if delete && left == 0 {
            // The consumers of any other queue can wait for its next message, which makes it again.
            if (name.is_temporary() || name.group().is_some()) && self.audiences.contains_key(&queue) {
                self.closed.push(queue.clone());
            }
            match self.queues.get_mut(&queue).filter(|_| queue != *name) {
                Some(Queue { totals, .. }) => {
                    totals.cursor = None;
                    cx.store.put(Totals::key(&queue), totals);
                }
                None => self.forget(cx, name),
            }
            self.deleted.push(name.clone());
        }
        Ok((was - left, left == 0))
    }

    /// Removes some messages of a queue, and moves a group to the end of its stream. Returns how many it removed
    /// that did not come from there.
    fn empty(&mut self, cx: &mut Context, name: &QueueName) -> Result<u64> {
        let end = self.streams.get(&name.without_group()).map(|stream| stream.next);
        if self.queues.get(name).is_some_and(|queue| queue.totals.cursor.is_some()) {
            self.move_group(cx, name, end);
        }
        self.with(cx, name, Queue::purge)
    }

    fn purge_stream(&mut self, cx: &mut Context, name: &QueueName, delete: bool) -> Result<(u64, bool)> {
        let groups: Vec<_> = groups::of_stream(&self.queues, name).map(|(name, _)| name.clone()).collect();
        let mut removed = 0;
        for group in &groups {
            removed += self.empty(cx, group)?;
            if self.queues[group].totals.messages > 0 || cx.should_pause() {
                return Ok((removed, false));
            }
        }
        let stream = self.streams.get_mut(name).expect("the caller found it");
        removed += stream.purge(cx)?;
        let done = stream.first == stream.next;
        if done && delete {
            cx.store.delete(stream.key());
            self.streams.remove(name);
            self.trimming.clear(name);
            groups.iter().for_each(|group| self.forget(cx, group));
            self.deleted.extend_from_slice(&groups);
            self.closed.extend(groups);
        }
        Ok((removed, done))
    }

    /// Removes a queue that is empty.
    pub(super) fn forget(&mut self, cx: &mut Context, name: &QueueName) {
        let Some(queue) = self.queues.remove(name) else { return };
        self.fresh_offset = self.fresh_offset.max(queue.totals.next_offset);
        self.deserted.clear(name);
        self.renamed.remove(name);
        cx.store.delete(Totals::key(name));
    }

    /// When [`advance`](Self::advance) has work, if the next commit has room for it.
    pub(crate) fn next_wakeup(&self, cx: &Context) -> Option<Time> {
        let unfinished = [&self.renamed, &self.unfinished, &self.overfull, &self.returning];
        let at_once = unfinished.iter().any(|names| !names.is_empty()).then_some(cx.now);
        [
            at_once,
            self.trials.next(),
            self.trimming.next(),
            self.deserted.next().map(|due| due + cx.caught_up),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Does what is due, as far as the next commit has room.
    pub(crate) fn advance(&mut self, cx: &mut Context) -> Result<()> {
        self.stirred.append(&mut self.unfinished);
        self.stirred.extend(std::iter::from_fn(|| self.trials.pop_due(cx.now)));
        while !cx.should_pause()
            && let Some(name) = self.returning.pop_first()
        {
            self.take_returns(cx, &name)?;
        }
        self.trim_overfull(cx)?;
        self.hand_over(cx)?;
        while !cx.should_pause()
            && let Some(name) = self.trimming.pop_due(cx.now)
        {
            self.trim_stream(cx, &name)?;
        }
        while !cx.should_pause()
            && let Some(name) = self.deserted.pop_due(cx.running_time())
        {
            self.purge(cx, &name, true)?;
            if self.exists(&name) {
                self.deserted.set(name, cx.running_time());
                break;
            }
        }
        Ok(())
    }
}
