//! Senders that wait until their messages are on a second disk, or in their queue.

use std::collections::BTreeMap;

use waypost_mcl::protocol::Answer;
use waypost_mcl::{Ack, Address, Failure, Invalid, MessageId, Refusal};

use super::Asker;
use crate::core::context::Context;
use crate::core::io::ClientId;
use crate::core::outbox::Fate;
use crate::core::post::Post;
use crate::core::register::{Position, Sent};
use crate::core::store::Result;

/// The messages that have not yet got far enough.
pub(super) struct Confirm {
    first: MessageId,
    count: u64,
    ack: Ack,
    /// Of the next run, if it is for several: how many copies have got far enough, and the wait for the next.
    copies_done: usize,
    copy: Option<Box<Confirm>>,
    /// Whether they are copies of a publication.
    published: bool,
}

#[derive(Default)]
pub(super) struct Confirms(BTreeMap<Asker, Confirm>);

impl Confirms {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.0.range(Asker::all_of(client)).count()
    }

    pub(super) fn contains(&self, asker: Asker) -> bool {
        self.0.contains_key(&asker)
    }

    pub(super) fn add(
        &mut self,
        cx: &mut Context,
        post: &Post,
        asker: Asker,
        mut confirm: Confirm,
    ) -> Result<()> {
        match confirm.check(cx, post, None)? {
            Some(answer) => asker.answer(cx, answer),
            None => drop(self.0.insert(asker, confirm)),
        }
        Ok(())
    }

    /// Returns whether there was such a wait.
    pub(super) fn remove(&mut self, asker: Asker) -> bool {
        self.0.remove(&asker).is_some()
    }

    pub(super) fn client_gone(&mut self, client: ClientId) {
        self.0.extract_if(Asker::all_of(client), |_, _| true).for_each(drop);
    }

    pub(super) fn recheck(&mut self, cx: &mut Context, post: &Post) -> Result<()> {
        std::mem::take(&mut self.0)
            .into_iter()
            .try_for_each(|(asker, confirm)| self.add(cx, post, asker, confirm))
    }
}

impl Confirm {
    pub(super) fn new(first: MessageId, count: u64, ack: Ack) -> Self {
        Self { first, count, ack, copies_done: 0, copy: None, published: false }
    }

    /// Moves past the messages, or their copies for one queue, that have got far enough. Returns the answer, if
    /// there is one yet.
    fn check(&mut self, cx: &Context, post: &Post, copy: Option<&Address>) -> Result<Option<Answer>> {
        let refused = |refusal| Ok(Some(Answer::Refused(refusal)));
        // A subscriber that has left is owed nothing.
        let may_leave = self.published && copy.is_some_and(|to| to.queue().is_temporary());
        let has_left = |failure: &Failure| may_leave && *failure == Failure::NoSuchQueue;
        while self.count > 0 && self.ack != Ack::Stored {
            let Some(sent) = Sent::find(cx, &self.first, copy)? else {
                // The row of a copy goes a day after it is settled, though another may still be on its way.
                return copy.map_or(refused(Refusal::UnknownMessage(self.first.clone())), |_| {
                    Ok(Some(Answer::Confirmed))
                });
            };
            let good = match sent.position {
                Position::Copies { queues: copies, published, .. } => {
                    while let Some(copy) = copies.get(self.copies_done) {
                        let run = || {
                            Box::new(Self {
                                published,
                                ..Self::new(self.first.clone(), sent.count.min(self.count), self.ack)
                            })
                        };
                        match self.copy.get_or_insert_with(run).check(cx, post, Some(copy))? {
                            Some(Answer::Confirmed) => {
                                (self.copies_done, self.copy) = (self.copies_done + 1, None)
                            }
                            other => return Ok(other),
                        }
                    }
                    self.copies_done = 0;
                    sent.count
                }
                Position::Failed(failure) if has_left(&failure) => sent.count,
                Position::Failed(failure) => return refused(Refusal::Failed(self.first.clone(), failure)),
                Position::Queue(_) if self.ack == Ack::Copied && copy.is_none() => {
                    return refused(Invalid::CopyOfLocal.into());
                }
                Position::Queue(_) => sent.count,
                Position::Lane(lane, number) if post.outbox.is_open(lane, number) => return Ok(None),
                Position::Lane(lane, number) => match post.outbox.fate(cx, &post.relay, lane, number)? {
                    Fate::Entered => post.outbox.entered_from(lane, number),
                    Fate::Void(failure) if has_left(&failure) => 1,
                    Fate::Void(failure) => return refused(Refusal::Failed(self.first.clone(), failure)),
                    Fate::Unconfirmed(message) if self.ack == Ack::Copied && message.copied > 0 => {
                        message.copied
                    }
                    Fate::Unconfirmed(_) => return Ok(None),
                },
            };
            let good = good.min(sent.count).min(self.count);
            (self.first, self.count) = (self.first.later(good), self.count - good);
        }
        Ok(Some(Answer::Confirmed))
    }
}
