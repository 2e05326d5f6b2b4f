//! What a queue's own limits let in.

use waypost_config::settings::QueueSettings;
use waypost_mcl::{Full, Priority, QueueName, Refusal};

use super::Queues;
use super::log::Queue;
use crate::core::context::Context;
use crate::core::parcel::Mailbox;
use crate::core::store::Result;

/// The limit that a queue of this size is over.
fn excess(settings: &QueueSettings, name: &QueueName, messages: u64, bytes: u64) -> Option<Full> {
    if let Some(max) = settings.max_messages.filter(|&max| messages > max) {
        return Some(Full::QueueMessages(name.clone(), max));
    }
    settings
        .max_bytes
        .filter(|&max| messages > 1 && bytes > max)
        .map(|max| Full::QueueBytes(name.clone(), max))
}

impl Queues {
    /// The settings that limit a queue. A stream and its groups go by its retention alone.
    pub(super) fn settings<'a>(&'a self, cx: &'a Context, name: &QueueName) -> Option<&'a QueueSettings> {
        if name.group().is_some() || self.streams.contains_key(name) {
            return None;
        }
        self.queues.get(name).map(|queue| &queue.settings).or_else(|| cx.settings.queue(name))
    }

    fn size(&self, name: &QueueName) -> (u64, u64) {
        self.queues
            .get(name)
            .map_or((0, 0), |queue| (queue.totals.messages + queue.fleeting(), queue.totals.bytes))
    }

    /// How many messages of these sizes the queue's own limits let in: at least one, or else why none.
    pub(crate) fn room_for(
        &self,
        cx: &Context,
        name: &QueueName,
        sizes: impl ExactSizeIterator<Item = usize>,
    ) -> std::result::Result<usize, Refusal> {
        self.check_exists(cx, name)?;
        let Some(settings) = self.settings(cx, name) else { return Ok(sizes.len()) };
        let (mut messages, mut bytes) = self.size(name);
        // What is leased or not yet due cannot be dropped, so a queue of just those pushes back like any other.
        let can_drop = |ready| ready > 0 || messages == 0;
        if settings.drops_oldest && can_drop(self.ready(name)) {
            return excess(settings, name, messages, bytes)
                .map_or(Ok(sizes.len()), |full| Err(Refusal::Full(full)));
        }
        let mut count = 0;
        for size in sizes {
            (messages, bytes) = (messages + 1, bytes + size as u64);
            match excess(settings, name, messages, bytes) {
                Some(full) if count == 0 => return Err(Refusal::Full(full)),
                Some(_) => break,
                None => count += 1,
            }
        }
        Ok(count)
    }

    /// The limit that the queue would be over with more messages of these sizes.
    pub(crate) fn excess_after(&self, cx: &Context, name: &QueueName, sizes: &[usize]) -> Option<Full> {
        let (messages, bytes) = self.size(name);
        excess(
            self.settings(cx, name)?,
            name,
            messages + sizes.len() as u64,
            bytes + sizes.iter().sum::<usize>() as u64,
        )
    }

    /// Whether its limits leave room beyond so many more messages and bytes.
    pub(crate) fn would_take(
        &self,
        cx: &Context,
        name: &QueueName,
        more_messages: u64,
        more_bytes: u64,
    ) -> bool {
        let (messages, bytes) = self.size(name);
        self.settings(cx, name).is_none_or(|settings| {
            settings.drops_oldest
                || excess(settings, name, messages + more_messages + 1, bytes + more_bytes).is_none()
        })
    }

    /// Drops a queue's oldest ready messages until it is within its share of the site's room, if it is one that drops
    /// its oldest or if `regardless` says so. Returns how many it has dropped.
    pub(crate) fn make_room(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        priority: Priority,
        regardless: bool,
    ) -> Result<u64> {
        let (flow, mut dropped) = (cx.local(Mailbox::Queue(name.clone())), 0);
        let drops_any = self.settings(cx, name).is_some_and(|settings| settings.drops_oldest);
        if !regardless && !drops_any {
            return Ok(0);
        }
        let drop_one = |queue: &mut Queue, cx: &mut Context| {
            Ok((drops_any || queue.is_oldest_a_publication(cx)?) && queue.drop_oldest(cx)?)
        };
        while !cx.admits(&flow, priority) && self.with(cx, name, drop_one)? {
            dropped += 1;
            if cx.should_pause() {
                break;
            }
        }
        Ok(dropped)
    }

    /// Brings a queue that drops its oldest back within its limits. What takes more than a step is left for later.
    pub(super) fn trim(&mut self, cx: &mut Context, name: &QueueName) -> Result<()> {
        self.overfull.remove(name);
        if !self.settings(cx, name).is_some_and(|settings| settings.drops_oldest) {
            return Ok(());
        }
        let is_cut_short = self.with(cx, name, |queue, cx| {
            // It has a step of its own, so that the limits stay exact when ordinary batches enter.
            let until = cx.store.work() + cx.settings.limits.step_work;
            while excess(&queue.settings, name, queue.totals.messages + queue.fleeting(), queue.totals.bytes)
                .is_some()
            {
                if cx.store.work() > until {
                    return Ok(true);
                }
                if !queue.drop_oldest(cx)? {
                    return Ok(queue.is_looking());
                }
            }
            Ok(false)
        })?;
        if is_cut_short {
            self.overfull.insert(name.clone());
        }
        Ok(())
    }
}
