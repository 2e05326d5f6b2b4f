//! What an operator does with dead letters, kept replies, queues and the outbox.
//!
//! The agent does a bounded amount of work for each request and says where to go on. These calls go on until it
//! is all done, so after an error a part may be.

use std::time::Duration;

use super::{Client, Error, Named, Query, Result};
use crate::limits::BATCH;
use crate::protocol::{Answer, Request, Rest, Selection, Tend};
use crate::{DeadLetter, Invalid, KeptReply, Message, MessageId, QueueName, SiteName};

/// Some of a site's dead letters, or of the replies that it keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Which {
    /// All of them.
    All,
    /// Those with these ids. One that is unknown is an error.
    Ids(Vec<MessageId>),
    /// The dead letters that were sent to a queue of this name, at any site.
    Queue(QueueName),
}

impl Which {
    /// To the agent no ids mean all, so an empty list must become no selection.
    fn selections(self) -> Vec<Selection> {
        match self {
            Self::All => vec![Selection::default()],
            Self::Queue(queue) => vec![Selection { queue: Some(queue), ..Selection::default() }],
            Self::Ids(mut ids) => {
                ids.sort();
                ids.dedup();
                ids.chunks(BATCH).map(|ids| Selection { ids: ids.to_vec(), ..Selection::default() }).collect()
            }
        }
    }
}

/// Adds an answer to what has been gathered, and says whether there is more.
type Gather<T> = fn(&mut T, Answer) -> Result<Rest>;

impl Client {
    /// The dead letters, in the order of their ids.
    pub fn dead_letters(&self, which: Which) -> Query<Vec<DeadLetter>> {
        self.tend(
            which,
            |selection| Ok(Tend::ListDead(selection)),
            |all, answer| match answer {
                Answer::DeadLetters(some, rest) => Ok(append(all, some, rest)),
                other => Err(Error::instead(other)),
            },
        )
    }

    /// A dead letter, and its message.
    pub fn dead_letter(&self, id: &MessageId) -> Query<(DeadLetter, Message)> {
        Query::new(self, Request::Tend(Tend::ShowDead(id.clone())), |answer| match answer {
            Answer::DeadLetter(letter, message) => Ok((*letter, *message)),
            other => Err(Error::instead(other)),
        })
    }

    /// Sends dead letters again, under their own ids and with a fresh time to live, and counts them. A request
    /// has had its one outcome, so it goes as a plain message.
    pub fn retry_dead(&self, which: Which) -> Query<u64> {
        self.tend(which, |selection| Ok(Tend::RetryDead(selection)), count)
    }

    /// Removes dead letters for good, and counts them.
    pub fn purge_dead(&self, which: Which) -> Query<u64> {
        self.tend(which, |selection| Ok(Tend::PurgeDead(selection)), count)
    }

    /// The requests whose outcome this site keeps, or waits for, in the order of their ids.
    pub fn replies(&self) -> Query<Vec<KeptReply>> {
        self.tend(
            Which::All,
            |selection| Ok(Tend::ListReplies(selection)),
            |all, answer| match answer {
                Answer::Replies(some, rest) => Ok(append(all, some, rest)),
                other => Err(Error::instead(other)),
            },
        )
    }

    /// Forgets requests and their outcomes, and counts them. It does not [cancel](Self::cancel) them.
    pub fn forget_replies(&self, which: Which) -> Query<u64> {
        let forget = |selection: Selection| match selection.queue {
            Some(_) => Err(Invalid::RepliesOfQueue.into()),
            None => Ok(Tend::ForgetReplies(selection)),
        };
        self.tend(which, forget, count)
    }

    /// Has the site stop reporting the [losses](crate::Status::losses) that it has found so far, and counts them.
    pub fn forget_losses(&self) -> Query<u64> {
        self.tend(Which::All, |_| Ok(Tend::ForgetLosses), count)
    }

    /// Removes every message of a queue at this site, leased ones too, and counts them. Requests among them fail.
    ///
    /// A stream is emptied for all its groups. One group, named `STREAM~GROUP`, skips to the end of its stream.
    pub fn purge_queue(&self, queue: impl Named<QueueName>) -> Query<u64> {
        self.empty_queue(queue.named(), false)
    }

    /// As [`purge_queue`](Self::purge_queue), and then removes the queue, or the group.
    pub fn delete_queue(&self, queue: impl Named<QueueName>) -> Query<u64> {
        self.empty_queue(queue.named(), true)
    }

    fn empty_queue(&self, queue: Result<QueueName>, delete: bool) -> Query<u64> {
        self.tend(Which::All, move |_| Ok(Tend::PurgeQueue { queue: queue.clone()?, delete }), count)
    }

    /// Sends this site's unconfirmed messages for one site to another, under the same ids, and counts them. One
    /// that had already reached `from` may be served at both.
    pub fn redirect(&self, from: impl Named<SiteName>, to: impl Named<SiteName>) -> Query<u64> {
        let (from, to) = (from.named(), to.named());
        self.tend(Which::All, move |_| Ok(Tend::Redirect { from: from.clone()?, to: to.clone()? }), count)
    }

    fn tend<T: Default + Send + 'static>(
        &self,
        which: Which,
        request: impl Fn(Selection) -> Result<Tend> + Send + 'static,
        gather: Gather<T>,
    ) -> Query<T> {
        let client = self.clone();
        Query::of(move |timeout: Option<Duration>| async move {
            let (mut gathered, mut begun) = (T::default(), false);
            for selection in which.selections() {
                let mut next = Some(selection);
                while let Some(selection) = next {
                    let request = Request::Tend(request(selection.clone())?);
                    let answer = match client.ask(&request, timeout).await {
                        Err(Error::AgentAway) if begun => return Err(Error::OutcomeUnknown),
                        answer => answer?,
                    };
                    begun |= matches!(answer, Answer::Tended(..));
                    next = remainder(selection, gather(&mut gathered, answer)?);
                }
            }
            Ok(gathered)
        })
    }
}

/// What is left of a selection. Ids that have been dealt with are left out: the agent may know them no longer.
fn remainder(mut selection: Selection, rest: Rest) -> Option<Selection> {
    let Rest::More(after) = rest else { return None };
    let by_id = !selection.ids.is_empty();
    selection.ids.retain(|id| Some(id) > after.as_ref());
    selection.after = after;
    (!by_id || !selection.ids.is_empty()).then_some(selection)
}

fn append<T>(all: &mut Vec<T>, some: Vec<T>, rest: Rest) -> Rest {
    all.extend(some);
    rest
}

fn count(total: &mut u64, answer: Answer) -> Result<Rest> {
    let Answer::Tended(count, rest) = answer else { return Err(Error::instead(answer)) };
    *total = total.saturating_add(count);
    Ok(rest)
}

#[cfg(test)]
mod tests {
    use waypost_routing::Epoch;

    use super::*;

    #[test]
    fn a_selection_by_id_never_widens_to_all() {
        assert_eq!(Which::Ids(Vec::new()).selections(), []);

        let id = |counter| MessageId::new("hq".parse().unwrap(), Epoch::from_bits(1), counter);
        let both = Which::Ids(vec![id(2), id(1), id(2)]).selections().remove(0);
        let second = remainder(both, Rest::More(Some(id(1)))).unwrap();
        assert_eq!(second.ids, [id(2)]);
        assert_eq!(remainder(second, Rest::More(Some(id(2)))), None);
    }
}
