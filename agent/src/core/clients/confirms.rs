//! Senders that wait until their messages are on a second disk, or in their queue.

use std::collections::BTreeMap;

use waypost_mcl::protocol::Answer;
use waypost_mcl::{Ack, Invalid, MessageId, Refusal};

use super::Asker;
use crate::core::context::Context;
use crate::core::io::ClientId;
use crate::core::outbox::Fate;
use crate::core::post::Post;
use crate::core::register::{Position, Sent};
use crate::core::store::Result;

/// The messages that have not yet got far enough.
pub(super) struct Confirm {
    pub(super) first: MessageId,
    pub(super) count: u64,
    pub(super) ack: Ack,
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
        match confirm.check(cx, post)? {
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
    /// Moves past the messages that have got far enough. Returns the answer, if there is one yet.
    fn check(&mut self, cx: &Context, post: &Post) -> Result<Option<Answer>> {
        let refused = |refusal| Ok(Some(Answer::Refused(refusal)));
        while self.count > 0 && self.ack != Ack::Stored {
            let Some(sent) = Sent::find(cx, &self.first)? else {
                return refused(Refusal::UnknownMessage(self.first.clone()));
            };
            let good = match sent.position {
                Position::Failed(failure) => return refused(Refusal::Failed(self.first.clone(), failure)),
                Position::Queue(_) if self.ack == Ack::Copied => return refused(Invalid::CopyOfLocal.into()),
                Position::Queue(_) => sent.count,
                Position::Lane(lane, number) if post.outbox.is_open(lane, number) => return Ok(None),
                Position::Lane(lane, number) => match post.outbox.fate(cx, &post.relay, lane, number)? {
                    Fate::Entered => post.outbox.entered_from(lane, number),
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
