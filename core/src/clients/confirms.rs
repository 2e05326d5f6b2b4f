//! Senders that wait until their messages are on a second disk, or in their queue.
//!
//! A wait is kept only in memory, and a client asks again after it reconnects. All waits are checked again whenever a
//! lower layer reports that one of this site's messages has made progress.

use std::collections::BTreeMap;

use waypost_mcl::protocol::Answer;
use waypost_mcl::{Ack, Address, Failure, Invalid, MessageId, Refusal};

use super::handle::RequestHandle;
use crate::model::{ClientId, Result};
use crate::outbox::DeliveryState;
use crate::send::Broker;
use crate::state::{Position, Sent};
use crate::txn::Txn;

/// One wait. `first` and `count` cover the messages that have not yet got as far as `ack` asks.
pub(super) struct Confirm {
    first: MessageId,
    count: u64,
    ack: Ack,
    /// If the next run of messages went to several queues: how many of those queues have their copies confirmed.
    copies_done: usize,
    /// The wait for the copies in the next of those queues.
    next_copy: Option<Box<Confirm>>,
    /// Whether this is a wait for copies of publications.
    published: bool,
}

#[derive(Default)]
pub(crate) struct Confirms {
    waiting: BTreeMap<RequestHandle, Confirm>,
    /// Whether any of this site's messages has got further since the waits were last checked.
    pub(crate) is_stale: bool,
}

impl Confirms {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.waiting.range(RequestHandle::all_of(client)).count()
    }

    pub(super) fn contains(&self, handle: RequestHandle) -> bool {
        self.waiting.contains_key(&handle)
    }

    /// Answers a wait if it is already over, and otherwise keeps it.
    pub(super) fn add(
        &mut self,
        tx: &mut Txn,
        broker: &Broker,
        handle: RequestHandle,
        mut confirm: Confirm,
    ) -> Result<()> {
        match confirm.check(tx, broker, None)? {
            Some(answer) => handle.answer(tx, answer),
            None => drop(self.waiting.insert(handle, confirm)),
        }
        Ok(())
    }

    /// Returns whether there was such a wait.
    pub(super) fn remove(&mut self, handle: RequestHandle) -> bool {
        self.waiting.remove(&handle).is_some()
    }

    pub(super) fn client_gone(&mut self, client: ClientId) {
        self.waiting.extract_if(RequestHandle::all_of(client), |_, _| true).for_each(drop);
    }

    /// Answers the waits that are over, if any message has made progress.
    pub(super) fn recheck(&mut self, tx: &mut Txn, broker: &Broker) -> Result<()> {
        if std::mem::take(&mut self.is_stale) {
            for (handle, confirm) in std::mem::take(&mut self.waiting) {
                self.add(tx, broker, handle, confirm)?;
            }
        }
        Ok(())
    }
}

impl Confirm {
    pub(super) fn new(first: MessageId, count: u64, ack: Ack) -> Self {
        Self { first, count, ack, copies_done: 0, next_copy: None, published: false }
    }

    /// Moves past the messages that have got far enough. With `copy`, only their copies for that queue are checked.
    /// Returns the answer, if the wait is over.
    fn check(&mut self, tx: &Txn, broker: &Broker, copy: Option<&Address>) -> Result<Option<Answer>> {
        let Broker { outbox, forwarder, .. } = broker;
        let refuse = |refusal| Ok(Some(Answer::Refused(refusal)));
        // A temporary subscriber that has left does not make a publication fail.
        let may_leave = self.published && copy.is_some_and(|to| to.queue().is_temporary());
        let has_left = |failure: &Failure| may_leave && *failure == Failure::NoSuchQueue;
        while self.count > 0 && self.ack != Ack::Stored {
            let sent = match Sent::find(tx, &self.first, copy)? {
                Some(sent) => sent,
                // The row of a copy is deleted a day after it is settled, though another copy may still be in transit.
                None if copy.is_some() => break,
                None => return refuse(Refusal::UnknownMessage(self.first.clone())),
            };
            let run = sent.count.min(self.count);
            let confirmed = match sent.position {
                Position::Copies { queues, published, .. } => {
                    let start = || Self { published, ..Self::new(self.first.clone(), run, self.ack) };
                    while let Some(queue) = queues.get(self.copies_done) {
                        let wait = self.next_copy.get_or_insert_with(|| Box::new(start()));
                        match wait.check(tx, broker, Some(queue))? {
                            Some(Answer::Confirmed) => self.next_copy = None,
                            other => return Ok(other),
                        }
                        self.copies_done += 1;
                    }
                    self.copies_done = 0;
                    run
                }
                Position::Failed(failure) if has_left(&failure) => run,
                Position::Failed(failure) => return refuse(Refusal::Failed(self.first.clone(), failure)),
                Position::Queue(_) if self.ack == Ack::Copied && copy.is_none() => {
                    return refuse(Invalid::CopyOfLocal.into());
                }
                Position::Queue(_) => run,
                Position::Lane(lane, number) if outbox.is_open(lane, number) => return Ok(None),
                Position::Lane(lane, number) => match outbox.delivery_state(tx, forwarder, lane, number)? {
                    DeliveryState::Entered => outbox.entered_from(lane, number),
                    DeliveryState::Skipped(failure) if has_left(&failure) => 1,
                    DeliveryState::Skipped(failure) => {
                        return refuse(Refusal::Failed(self.first.clone(), failure));
                    }
                    DeliveryState::Unconfirmed(it) if self.ack == Ack::Copied && it.copied > 0 => it.copied,
                    DeliveryState::Unconfirmed(_) => return Ok(None),
                },
            };
            self.first = self.first.later(confirmed.min(run));
            self.count -= confirmed.min(run);
        }
        Ok(Some(Answer::Confirmed))
    }
}
