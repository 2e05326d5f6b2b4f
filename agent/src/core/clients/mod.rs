//! The agent's side of the client protocol.

mod accepting;
mod access;
mod confirms;
mod consumers;
mod inquiries;
mod memo;
mod offers;
mod polls;
mod sessions;
mod settling;
mod tending;
mod transaction;
mod waiting;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use waypost_mcl::Refusal;
use waypost_mcl::limits::OPEN_REQUESTS;
use waypost_mcl::protocol::{Answer, Batch, Request, RequestId, Session, Tend};
use waypost_routing::Time;

use super::context::Context;
use super::health::Asking;
use super::inquiry::Report;
use super::io::{AuditKind, Chore, ClientId, Output};
use super::links::Links;
use super::post::Post;
use super::status;
use super::stick;
use super::store::Result;
use access::Visitor;
use confirms::{Confirm, Confirms};
use consumers::Consumers;
use inquiries::Inquiries;
pub(crate) use memo::Memo;
use polls::Polls;
use waiting::Waiting;

/// One request of one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Asker {
    client: ClientId,
    request: RequestId,
    session: Session,
    /// What is added to the counters of the ids that it is given.
    mark: u64,
}

impl Asker {
    fn all_of(client: ClientId) -> RangeInclusive<Self> {
        let first = Self { client, request: RequestId(0), session: Session([0; 16]), mark: 0 };
        first..=Self { client, request: RequestId(u64::MAX), session: Session([u8::MAX; 16]), mark: u64::MAX }
    }

    fn answer(self, cx: &mut Context, answer: Answer) {
        cx.answer(self.client, self.request, answer);
    }

    /// Gives an answer that says nothing is safe, and so need not wait for a disk that may have stalled.
    fn answer_at_once(self, cx: &mut Context, answer: Answer) {
        cx.emit(Output::Answer(self.client, self.request, answer));
    }

    fn delegate(self, cx: &mut Context, chore: Chore) {
        cx.after_commit(Output::Chore(self.client, self.request, chore));
    }
}

#[derive(Default)]
pub(crate) struct Clients {
    /// With `None`, a connection that has been told to close.
    sessions: BTreeMap<ClientId, Option<Session>>,
    connections: BTreeMap<Session, ClientId>,
    visitors: BTreeMap<ClientId, Visitor>,
    sends: Waiting,
    consumers: Consumers,
    polls: Polls,
    confirms: Confirms,
    inquiries: Inquiries,
    asking: Asking,
}

fn is_malformed(batch: &Batch) -> bool {
    batch.messages.is_empty() || ![0, batch.messages.len()].contains(&batch.dedup_ids.len())
}

impl Clients {
    pub(crate) fn request(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        post: &mut Post,
        client: ClientId,
        id: RequestId,
        request: Request,
    ) -> Result<()> {
        let mark = self.visitors.get(&client).map_or(0, |visitor| visitor.mark);
        let asker = match (self.sessions.get(&client), &request) {
            (Some(&Some(session)), _) => Asker { client, request: id, session, mark },
            (Some(None), _) => return Ok(()),
            (None, &Request::Hello { version, session }) => {
                return self.greet(cx, post, Asker { client, request: id, session, mark }, version);
            }
            (None, _) => return self.expel(cx, post, client, "it did not start with a hello"),
        };
        let visitor = self.visitors.entry(client).or_default();
        if let Err(refusal) = visitor.check(cx, &request) {
            cx.audit(AuditKind::Refusal, &visitor.grant.who, refusal.to_string());
            asker.answer(cx, Answer::Refused(refusal));
            return Ok(());
        }
        // A limited client is no operator, and must not be able to flush the log.
        let action = access::action(&request)
            .filter(|_| visitor.grant.limit.is_none())
            .map(|what| (visitor.grant.who.clone(), what));
        let stays_open = matches!(
            request,
            Request::Send(_) | Request::Consume { .. } | Request::Poll { .. } | Request::Confirm { .. }
        );
        let answer = match request {
            _ if stays_open && self.is_open(asker) => {
                return self.expel(cx, post, client, "it used a request id twice");
            }
            // A refusal could leave a hole in a pipeline. The client's resending fills it in order.
            Request::Send(Batch { pipeline: Some(_), .. }) if self.is_overloaded(client) => {
                return self.expel(cx, post, client, "it has too many requests open");
            }
            _ if stays_open && self.is_overloaded(client) => Some(Answer::Refused(Refusal::TooManyRequests)),
            request => self.serve(cx, links, post, asker, request)?,
        };
        if let Some((who, what)) = action.filter(|_| !matches!(answer, Some(Answer::Refused(_)))) {
            cx.audit(AuditKind::Action, who, what);
        }
        post.conclude(cx)?;
        answer.into_iter().for_each(|answer| asker.answer(cx, answer));
        Ok(())
    }

    fn is_open(&self, asker: Asker) -> bool {
        self.sends.is_waiting(asker)
            || self.consumers.contains(asker)
            || self.polls.contains(asker)
            || self.confirms.contains(asker)
    }

    fn is_overloaded(&self, client: ClientId) -> bool {
        self.sends.count(client)
            + self.consumers.count(client)
            + self.polls.count(client)
            + self.confirms.count(client)
            >= OPEN_REQUESTS
    }

    /// Returns the answer, if the request has one at once and no other.
    fn serve(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        post: &mut Post,
        asker: Asker,
        request: Request,
    ) -> Result<Option<Answer>> {
        match request {
            Request::Hello { .. } => self.expel(cx, post, asker.client, "it said hello twice")?,
            Request::Send(batch) if is_malformed(&batch) => {
                self.expel(cx, post, asker.client, "it sent a malformed batch")?
            }
            Request::Transaction { sends, .. } if sends.iter().any(is_malformed) => {
                self.expel(cx, post, asker.client, "it sent a malformed batch")?
            }
            Request::Send(batch) => self.sends.admit(cx, post, asker, batch)?,
            Request::Settle(verdicts) => {
                let answer = settling::settle(cx, post, asker, verdicts)?;
                cx.answer_soon(asker.client, asker.request, answer);
            }
            Request::Upload { upload, size, index, data } => {
                return post.uploads.add_part(cx, (asker.session, upload), size, index, &data).map(Some);
            }
            Request::Discard(upload) => post.uploads.discard(cx, (asker.session, upload))?,
            Request::Download(large, index) => return post.download(cx, &large, index).map(Some),
            Request::Export { site, from } => return stick::export(cx, post, &site, &from).map(Some),
            Request::Import(page) => return stick::import(cx, post, &page).map(Some),
            Request::ActFor(grant) if self.visitors[&asker.client].is_owner => {
                self.visitors.insert(asker.client, Visitor::new(cx, grant, None)?);
            }
            Request::ActFor(_) => self.expel(cx, post, asker.client, "it tried to be somebody else")?,
            Request::Hurry => cx.hurry_answers(),
            Request::Transaction { verdicts, sends } => {
                return transaction::transact(cx, post, asker, verdicts, sends).map(Some);
            }
            Request::Consume { queue, lease, holding, view } => {
                let queues = &mut post.mailboxes.queues;
                let seat = match lease.map_or(Ok(()), settling::check_lease_time) {
                    Ok(()) => queues.join(cx, &queue, view)?,
                    Err(invalid) => Err(invalid.into()),
                };
                match seat {
                    Ok(seat) => {
                        queues.reclaim(cx, &seat.queue, asker.client, holding)?;
                        self.consumers.add(
                            asker,
                            seat,
                            lease,
                            self.visitors[&asker.client].grant.who.clone(),
                        );
                    }
                    Err(refusal) => return Ok(Some(Answer::Refused(refusal))),
                }
            }
            Request::Pause => self.consumers.pause(cx, asker),
            Request::Prefetch { messages, bytes } => {
                self.consumers.prefetch(cx, &mut post.mailboxes.queues, asker, messages, bytes)
            }
            Request::Claim(count) => self.consumers.claim(cx, &mut post.mailboxes.queues, asker, count),
            Request::Resume => self.consumers.resume(cx, &mut post.mailboxes.queues, asker),
            Request::Credit { messages, bytes } => {
                self.consumers.credit(&mut post.mailboxes.queues, asker, messages, bytes)
            }
            Request::Poll { request, wait } => self.polls.poll(cx, asker, request, wait)?,
            Request::Confirm { first, count, ack } => {
                self.confirms.add(cx, post, asker, Confirm::new(first, count.into(), ack))?
            }
            Request::Withdraw if self.consumers.contains(asker) => self.consumers.withdraw(asker),
            Request::Withdraw if self.polls.remove(asker) => return Ok(Some(Answer::Outcome(None))),
            Request::Withdraw if self.confirms.remove(asker) => return Ok(Some(Answer::Withdrawn)),
            Request::Withdraw if self.inquiries.cut_short(cx.now, asker) => {}
            Request::Withdraw => self.sends.withdraw(cx, asker),
            Request::Forget(requests) => {
                self.sends.forget(asker.client, &requests);
                for key in requests.into_iter().map(|request| memo::key(asker.session, request)) {
                    // A best-effort send has no row, and must cause no write.
                    if cx.store.get_bytes(&key)?.is_some() {
                        cx.store.delete(key);
                    }
                }
            }
            Request::Cancel(id) => {
                let cancelled = post.cancel(cx, &id, None)?;
                return Ok(Some(
                    cancelled.map_or(Answer::Refused(Refusal::UnknownMessage(id)), Answer::Cancelled),
                ));
            }
            Request::Trace(id, copy) => self.inquiries.trace(cx, post, asker, id, copy)?,
            Request::Ping(site) => self.inquiries.ask(cx, asker, site, None),
            Request::Tend(Tend::Reload) => asker.delegate(cx, Chore::Reload),
            Request::Tend(Tend::Backup(page)) => asker.delegate(cx, Chore::Backup(page)),
            Request::Tend(tend @ (Tend::Checkup | Tend::Fleet(_))) => {
                let answer = tending::tend(cx, links, post, &mut self.asking, tend)?;
                asker.answer_at_once(cx, answer);
            }
            Request::Tend(tend) => {
                let answer = tending::tend(cx, links, post, &mut self.asking, tend)?;
                self.consumers.end_closed(cx, &mut post.mailboxes.queues)?;
                return Ok(Some(answer));
            }
            Request::Status => return Ok(Some(Answer::Status(status::status(cx, post)))),
            Request::Routes => return Ok(Some(Answer::Routes(status::routes(cx)))),
        }
        Ok(None)
    }

    pub(crate) fn drained(&mut self, post: &mut Post, client: ClientId) {
        self.consumers.drained(&mut post.mailboxes.queues, client);
    }

    /// The settings have changed, and with them perhaps what consumers' names stand for.
    pub(crate) fn reseat(&mut self, cx: &mut Context, post: &mut Post) -> Result<()> {
        self.consumers.reseat(cx, &mut post.mailboxes.queues)
    }

    /// Accepts the waiting sends that now have room. Returns how many were looked at.
    pub(crate) fn retry_sends(&mut self, cx: &mut Context, post: &mut Post) -> Result<usize> {
        self.sends.retry(cx, post)
    }

    pub(crate) fn next_wakeup(&self, cx: &Context) -> Option<Time> {
        [self.inquiries.next_wakeup(), self.asking.next_wakeup(), self.consumers.next_wakeup(cx)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Hands out all that clients wait for, as far as it has come.
    pub(crate) fn deliver(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        post: &mut Post,
        mut reports: Vec<Report>,
    ) -> Result<()> {
        loop {
            post.conclude(cx)?;
            self.consumers.deliver(cx, &mut post.mailboxes.queues)?;
            // Leasing may end a message, and its outcome may be for another consumer.
            if post.mailboxes.queues.ended.is_empty() {
                break;
            }
        }
        self.polls.wake(cx, &mut post.mailboxes.replies)?;
        if std::mem::take(&mut post.outbox.progressed) | std::mem::take(&mut post.relay.progressed) {
            self.confirms.recheck(cx, post)?;
        }
        self.asking.advance(cx, links, post, &mut reports)?;
        self.inquiries.advance(cx, links, post, reports)
    }
}
