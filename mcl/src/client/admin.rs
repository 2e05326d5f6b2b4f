//! Administration of dead letters, stored replies, queues and the outbox.
//!
//! The agent does a bounded amount of work for each request, and says where to continue. These methods repeat the
//! request until the work is finished, so an error may leave part of it done.

use std::time::Duration;

use super::{Client, Error, Named, Query, Result};
use crate::limits::BATCH;
use crate::protocol::{Admin, Answer, Request, Rest, Selection};
use crate::{Address, DeadLetter, Invalid, KeptReply, Message, MessageId, QueueName, SiteName};

/// Selects some of a site's dead letters or stored replies.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Which {
    /// All of them.
    All,
    /// The ones with these ids. An unknown id is a [`NotFound`](crate::ErrorKind::NotFound) error, and an empty list
    /// selects nothing.
    Ids(Vec<MessageId>),
    /// The dead letters that were sent to a queue of this name, at any site. This cannot select replies.
    Queue(QueueName),
}

impl Which {
    /// Splits the choice into selections that each fit in a request. The agent reads a selection with no ids as "all",
    /// so an empty list must yield no selection.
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

/// Adds an answer to the result so far, and says whether to continue.
type Gather<T> = fn(&mut T, Answer) -> Result<Rest>;

impl Client {
    /// Lists this site's dead letters, sorted by id.
    pub fn dead_letters(&self, which: Which) -> Query<Vec<DeadLetter>> {
        self.admin_in_steps(
            which,
            |selection| Ok(Admin::ListDead(selection)),
            |all, answer| match answer {
                Answer::DeadLetters(some, rest) => Ok(append(all, some, rest)),
                other => Err(Error::from_answer(other)),
            },
        )
    }

    /// Reads one dead letter and its message. Fails with [`NotFound`](crate::ErrorKind::NotFound) if there is none with
    /// this id.
    pub fn dead_letter(&self, id: &MessageId) -> Query<(DeadLetter, Message)> {
        Query::new(self, Request::Admin(Admin::ShowDead(id.clone())), letter_and_message)
    }

    /// Sends dead letters again, with their original ids and a fresh time to live, and returns how many were sent.
    ///
    /// A request has already had its one outcome, so it is sent as a plain message. The call fails with
    /// [`Full`](crate::ErrorKind::Full) if there is no space. After an error, some of the messages may have been sent.
    pub fn retry_dead(&self, which: Which) -> Query<u64> {
        self.admin_in_steps(which, |selection| Ok(Admin::RetryDead(selection)), count)
    }

    /// Deletes dead letters permanently, and returns how many were deleted. After an error, some may have been deleted.
    pub fn purge_dead(&self, which: Which) -> Query<u64> {
        self.admin_in_steps(which, |selection| Ok(Admin::PurgeDead(selection)), count)
    }

    /// As [`dead_letter`](Self::dead_letter), for one of the copies of a message that failed at several addresses.
    pub fn dead_copy(&self, id: &MessageId, to: &Address) -> Query<(DeadLetter, Message)> {
        Query::new(self, Request::Admin(Admin::ShowDeadCopy(id.clone(), to.clone())), letter_and_message)
    }

    /// As [`retry_dead`](Self::retry_dead), for exactly these of the listed dead letters. Any that have gone are ignored.
    pub fn retry_dead_copies(&self, letters: &[DeadLetter]) -> Query<u64> {
        self.on_copies(letters, Admin::RetryDeadCopies)
    }

    /// As [`purge_dead`](Self::purge_dead), for exactly these of the listed dead letters. Any that have gone are ignored.
    pub fn purge_dead_copies(&self, letters: &[DeadLetter]) -> Query<u64> {
        self.on_copies(letters, Admin::PurgeDeadCopies)
    }

    fn on_copies(
        &self,
        letters: &[DeadLetter],
        request: fn(Vec<(MessageId, Address)>) -> Admin,
    ) -> Query<u64> {
        let (client, mut left) =
            (self.clone(), Vec::from_iter(letters.iter().map(|it| (it.id.clone(), it.to.clone()))));
        Query::of(async move |timeout| {
            let mut total = 0;
            while !left.is_empty() {
                let (some, before) = (Vec::from_iter(left.iter().take(BATCH).cloned()), total);
                let asked = some.len();
                // A copy that has been sent again may fail again at once, and must not be asked for twice.
                let done =
                    match count(&mut total, client.ask(&Request::Admin(request(some)), timeout).await?)? {
                        Rest::Done => asked,
                        Rest::More(_) => asked.min((total - before) as usize),
                    };
                left.drain(..done);
            }
            Ok(total)
        })
    }

    /// Lists the requests whose outcome this site stores or is waiting for, sorted by id.
    pub fn replies(&self) -> Query<Vec<KeptReply>> {
        self.admin_in_steps(
            Which::All,
            |selection| Ok(Admin::ListReplies(selection)),
            |all, answer| match answer {
                Answer::Replies(some, rest) => Ok(append(all, some, rest)),
                other => Err(Error::from_answer(other)),
            },
        )
    }

    /// Deletes the site's record of requests and their outcomes, and returns how many were deleted. The requests are
    /// not [cancelled](Self::cancel), and may still be served.
    pub fn forget_replies(&self, which: Which) -> Query<u64> {
        let forget = |selection: Selection| match selection.queue {
            Some(_) => Err(Invalid::RepliesOfQueue.into()),
            None => Ok(Admin::ForgetReplies(selection)),
        };
        self.admin_in_steps(which, forget, count)
    }

    /// Clears the [losses](crate::Status::losses) that the site reports, and returns how many were cleared.
    pub fn forget_losses(&self) -> Query<u64> {
        self.admin_in_steps(Which::All, |_| Ok(Admin::ForgetLosses), count)
    }

    /// Deletes every message in a queue at this site, including leased ones, and returns how many were deleted.
    /// Requests among them fail with [`Purged`](crate::Failure::Purged).
    ///
    /// Purging a stream empties it for all its groups. Purging one group, named `STREAM~GROUP`, moves that group to the
    /// end of the stream.
    pub fn purge_queue(&self, queue: impl Named<QueueName>) -> Query<u64> {
        self.empty_queue(queue.named(), false)
    }

    /// As [`purge_queue`](Self::purge_queue), and then deletes the queue or group itself.
    pub fn delete_queue(&self, queue: impl Named<QueueName>) -> Query<u64> {
        self.empty_queue(queue.named(), true)
    }

    fn empty_queue(&self, queue: Result<QueueName>, delete: bool) -> Query<u64> {
        self.admin_in_steps(
            Which::All,
            move |_| Ok(Admin::PurgeQueue { queue: queue.clone()?, delete }),
            count,
        )
    }

    /// Redirects this site's unconfirmed messages for the site `from` to the site `to`, and returns how many were
    /// redirected.
    ///
    /// The messages keep their ids. A message that had already reached `from` may be consumed at both sites.
    pub fn redirect(&self, from: impl Named<SiteName>, to: impl Named<SiteName>) -> Query<u64> {
        let (from, to) = (from.named(), to.named());
        self.admin_in_steps(
            Which::All,
            move |_| Ok(Admin::Redirect { from: from.clone()?, to: to.clone()? }),
            count,
        )
    }

    /// A query that repeats an administration request until the agent has finished each selection.
    fn admin_in_steps<T: Default + Send + 'static>(
        &self,
        which: Which,
        request: impl Fn(Selection) -> Result<Admin> + Send + 'static,
        gather: Gather<T>,
    ) -> Query<T> {
        let client = self.clone();
        Query::of(move |timeout: Option<Duration>| async move {
            let (mut gathered, mut begun) = (T::default(), false);
            for selection in which.selections() {
                let mut next = Some(selection);
                while let Some(selection) = next {
                    let request = Request::Admin(request(selection.clone())?);
                    let answer = match client.ask(&request, timeout).await {
                        Err(Error::AgentAway) if begun => return Err(Error::OutcomeUnknown),
                        answer => answer?,
                    };
                    begun |= matches!(answer, Answer::Processed(..));
                    next = remainder(selection, gather(&mut gathered, answer)?);
                }
            }
            Ok(gathered)
        })
    }
}

/// The part of a selection that remains to be done. Finished ids are removed, because the agent may have deleted them
/// and would refuse them as unknown.
fn remainder(mut selection: Selection, rest: Rest) -> Option<Selection> {
    let Rest::More(after) = rest else { return None };
    let by_id = !selection.ids.is_empty();
    selection.ids.retain(|id| Some(id) > after.as_ref());
    selection.after = after;
    (!by_id || !selection.ids.is_empty()).then_some(selection)
}

fn letter_and_message(answer: Answer) -> Result<(DeadLetter, Message)> {
    let Answer::DeadLetter(letter, message) = answer else { return Err(Error::from_answer(answer)) };
    Ok((*letter, *message))
}

fn append<T>(all: &mut Vec<T>, some: Vec<T>, rest: Rest) -> Rest {
    all.extend(some);
    rest
}

fn count(total: &mut u64, answer: Answer) -> Result<Rest> {
    let Answer::Processed(count, rest) = answer else { return Err(Error::from_answer(answer)) };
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
