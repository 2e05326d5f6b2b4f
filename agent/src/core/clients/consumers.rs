//! Consumers, and how they share a queue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use waypost_mcl::limits::{BATCH, LEASES};
use waypost_mcl::protocol::Answer;
use waypost_mcl::{QueueName, Refusal};

use super::Asker;
use crate::core::context::Context;
use crate::core::io::{ClientId, Output};
use crate::core::queue::{Hold, Portion, Queues};
use crate::core::store::Result;

/// The bytes at which one delivery is closed.
const DELIVERY_BYTES: usize = 256 << 10;

/// About what a message and its lease add to a delivery, beside their content.
const DELIVERY_OVERHEAD: usize = 128;

struct Consumer {
    queue: QueueName,
    lease: Option<Duration>,
    credit: usize,
}

#[derive(Default)]
struct Reader {
    consumers: BTreeMap<Asker, Consumer>,
    /// The queues of which it may hold leases.
    queues: BTreeSet<QueueName>,
    unread_bytes: usize,
    draining: bool,
}

#[derive(Default)]
pub(super) struct Consumers {
    readers: BTreeMap<ClientId, Reader>,
    /// For each queue, the consumers that have credit, in the order of their turns.
    hungry: BTreeMap<QueueName, VecDeque<Asker>>,
    /// The consumers that are withdrawn after their next turn.
    leaving: BTreeSet<Asker>,
}

impl Consumers {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.readers.get(&client).map_or(0, |reader| reader.consumers.len())
    }

    pub(super) fn contains(&self, asker: Asker) -> bool {
        self.readers.get(&asker.client).is_some_and(|reader| reader.consumers.contains_key(&asker))
    }

    pub(super) fn add(
        &mut self,
        queues: &mut Queues,
        asker: Asker,
        queue: QueueName,
        lease: Option<Duration>,
    ) {
        queues.attach(&queue);
        let reader = self.readers.entry(asker.client).or_default();
        reader.queues.insert(queue.clone());
        reader.consumers.insert(asker, Consumer { queue, lease, credit: 0 });
    }

    pub(super) fn credit(&mut self, queues: &mut Queues, asker: Asker, messages: u32) {
        let Some(reader) = self.readers.get_mut(&asker.client) else { return };
        let Some(consumer) = reader.consumers.get_mut(&asker).filter(|_| messages > 0) else { return };
        if consumer.credit == 0 {
            self.hungry.entry(consumer.queue.clone()).or_default().push_back(asker);
        }
        consumer.credit = consumer.credit.saturating_add(messages as usize).min(LEASES);
        queues.stirred.insert(consumer.queue.clone());
    }

    /// Ends a consumer once it has had a turn, so that one that is sent nothing knows that nothing was ready.
    pub(super) fn withdraw(&mut self, asker: Asker) {
        self.leaving.insert(asker);
    }

    /// What the consumer holds stays leased.
    fn remove(&mut self, cx: &mut Context, queues: &mut Queues, asker: Asker, answer: Answer) {
        let reader = self.readers.get_mut(&asker.client);
        let Some(consumer) = reader.and_then(|reader| reader.consumers.remove(&asker)) else { return };
        if let Some(hungry) = self.hungry.get_mut(&consumer.queue) {
            hungry.retain(|other| *other != asker);
        }
        queues.detach(cx, &consumer.queue);
        asker.answer(cx, answer);
    }

    /// Ends the consumers of what has been deleted and will not come back by itself.
    pub(super) fn end_closed(&mut self, cx: &mut Context, queues: &mut Queues) {
        for name in std::mem::take(&mut queues.closed) {
            let consumers = self.readers.values().flat_map(|reader| &reader.consumers);
            let askers: Vec<_> =
                consumers.filter(|(_, it)| it.queue == name).map(|(&asker, _)| asker).collect();
            for asker in askers {
                self.remove(cx, queues, asker, Answer::Refused(Refusal::Deleted(name.clone())));
            }
        }
    }

    pub(super) fn drained(&mut self, queues: &mut Queues, client: ClientId) {
        if let Some(reader) = self.readers.get_mut(&client) {
            (reader.unread_bytes, reader.draining) = (0, false);
            queues.stirred.extend(reader.queues.iter().cloned());
        }
    }

    pub(super) fn client_gone(
        &mut self,
        cx: &mut Context,
        queues: &mut Queues,
        client: ClientId,
    ) -> Result<()> {
        let reader = self.readers.remove(&client).unwrap_or_default();
        reader.consumers.values().for_each(|consumer| queues.detach(cx, &consumer.queue));
        for queue in reader.queues {
            queues.client_gone(cx, &queue, client)?;
            if let Some(hungry) = self.hungry.get_mut(&queue) {
                hungry.retain(|asker| asker.client != client);
            }
        }
        Ok(())
    }

    /// Gives ready messages to the consumers that have credit.
    pub(super) fn deliver(&mut self, cx: &mut Context, queues: &mut Queues) -> Result<()> {
        let is_draining = |asker: &Asker| self.readers.get(&asker.client).is_some_and(|it| it.draining);
        let leaving: Vec<_> = self.leaving.extract_if(.., |asker| !is_draining(asker)).collect();
        while let Some(name) = queues.stirred.pop_first() {
            let Some(hungry) = self.hungry.get_mut(&name) else { continue };
            // Those whose clients are not reading keep their turns for later.
            let mut passed = 0;
            while let Some(&asker) = hungry.get(passed) {
                let reader = self.readers.get_mut(&asker.client).expect("a consumer ends with its client");
                if reader.draining {
                    passed += 1;
                    continue;
                }
                let consumer = reader.consumers.get_mut(&asker).expect("only consumers are hungry");
                let share = (queues.ready(&name) as usize).div_ceil(hungry.len() - passed);
                let portion =
                    Portion { messages: consumer.credit.min(share).min(BATCH), bytes: DELIVERY_BYTES };
                let hold =
                    consumer.lease.map_or(Hold::Client(asker.client), |time| Hold::Until(cx.now + time));
                let leased = queues.lease(cx, &name, portion, hold)?;
                if leased.is_empty() {
                    break;
                }
                consumer.credit -= leased.len();
                hungry.remove(passed);
                hungry.extend((consumer.credit > 0).then_some(asker));
                reader.unread_bytes +=
                    leased.iter().map(|(_, m)| m.content.size() + DELIVERY_OVERHEAD).sum::<usize>();
                asker.answer(cx, Answer::Delivered(leased));
                if reader.unread_bytes >= cx.settings.limits.client_unread_bytes {
                    reader.draining = true;
                    cx.after_commit(Output::Drain(asker.client));
                }
            }
            if hungry.is_empty() {
                self.hungry.remove(&name);
            }
        }
        leaving.into_iter().for_each(|asker| self.remove(cx, queues, asker, Answer::Withdrawn));
        Ok(())
    }
}
