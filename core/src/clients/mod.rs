//! The agent's side of the client protocol.
//!
//! [`Clients::authorise`] checks every request against its connection's session, rights and limits. [`Clients::serve`]
//! then carries out those that are about messages, and the core passes the others to the layers that own them. A
//! request that cannot be answered yet stays open here: a send that waits for space, a consumer, a poll, a wait for
//! confirmation or a trace.

mod accepting;
mod access;
mod confirms;
mod consumers;
mod handle;
mod lookups;
mod polls;
mod sessions;
mod settling;
mod traces;
mod transaction;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use tracing::warn;
use waypost_mcl::Refusal;
use waypost_mcl::access::AuditKind;
use waypost_mcl::limits::{BATCH, DOOR_MESSAGES, OPEN_REQUESTS};
use waypost_mcl::protocol::{Answer, Batch, DoorTransaction, Request, RequestId, Session};
use waypost_routing::{Router, Time};

use crate::mailboxes::Mailboxes;
use crate::mesh::Mesh;
use crate::model::{ClientId, Refusable, Result};
use crate::peers::stick;
use crate::send::Broker;
use crate::state::dedup;
use crate::store::bodies::large;
use crate::subscriptions::Replays;
use crate::txn::Txn;
pub(crate) use access::Identity;
use confirms::{Confirm, Confirms};
use consumers::Consumers;
use handle::RequestHandle;
use lookups::Lookups;
pub(crate) use lookups::Ready;
use polls::Polls;
use traces::Traces;
use waiting::WaitingSends;

#[derive(Default)]
pub(crate) struct Clients {
    /// The session of each connection, or `None` for a connection that has been told to close.
    sessions: BTreeMap<ClientId, Option<Session>>,
    /// The connection of each session that has one.
    connections: BTreeMap<Session, ClientId>,
    identities: BTreeMap<ClientId, Identity>,
    pub(crate) lookups: Lookups,
    pub(crate) sends: WaitingSends,
    pub(crate) consumers: Consumers,
    pub(crate) polls: Polls,
    pub(crate) confirms: Confirms,
    pub(crate) traces: Traces,
}

/// A request that its client may make, and that is being carried out.
pub(crate) struct Call {
    handle: RequestHandle,
    /// The name that the client's messages carry.
    sender: Option<Arc<str>>,
    /// The client's name and the request as text, if the audit log is to record the request.
    action: Option<(String, String)>,
}

impl Call {
    /// Audits the request unless it was refused, and gives its answer if it has one yet.
    pub(crate) fn finish(self, tx: &mut Txn, result: Refusable<Option<Answer>>) -> Result<()> {
        let Self { handle, action, .. } = self;
        if let Some((who, what)) = action.filter(|_| result.is_ok()) {
            tx.audit(AuditKind::Action, who, what);
        }
        match result {
            Ok(None) => {}
            // Health reports must get through while the disk is stalled.
            Ok(Some(health @ (Answer::Checkup(_) | Answer::Fleet(_)))) => handle.answer_at_once(tx, health),
            Ok(Some(done @ Answer::Settled { .. })) => tx.answer_soon(handle.client, handle.request, done),
            Ok(Some(answer)) => handle.answer(tx, answer),
            Err(error) => handle.answer(tx, Answer::Refused(error.refusal()?)),
        }
        Ok(())
    }
}

/// Whether a batch is empty, or has dedup ids but not one for each message.
fn is_malformed(batch: &Batch) -> bool {
    batch.messages.is_empty() || ![0, batch.messages.len()].contains(&batch.dedup_ids.len())
}

impl Clients {
    /// Returns a call if the request is to be carried out. Otherwise the request was a hello or has been refused, or
    /// its connection has been closed for breaking the protocol.
    pub(crate) fn authorise(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        (client, id): (ClientId, RequestId),
        request: &Request,
    ) -> Result<Option<Call>> {
        let mark = self.identities.get(&client).map_or(0, |identity| identity.mark);
        let handle_in = |session| RequestHandle { client, request: id, session, mark };
        let handle = match (self.sessions.get(&client), request) {
            (Some(&Some(session)), _) => handle_in(session),
            (Some(None), _) => return Ok(None),
            (None, &Request::Hello { version, session }) => {
                return self.greet(tx, mesh, broker, handle_in(session), version).map(|()| None);
            }
            (None, _) => return self.expel(tx, broker, client, "it sent no hello").map(|()| None),
        };
        let identity = self.identities.entry(client).or_default();
        if let Err(refusal) = identity.check(tx, mesh, request) {
            tx.audit(AuditKind::Refusal, &identity.acting_in(request).who, refusal.to_string());
            handle.answer(tx, Answer::Refused(refusal));
            return Ok(None);
        }
        // A limited client is no operator, and must not be able to push older entries out of the audit log.
        let action = access::action(request).filter(|_| identity.grant.limit.is_none());
        let action = action.map(|what| (identity.grant.who.clone(), what));
        let (is_owner, sender) = (identity.is_owner, identity.sender.clone());
        let stays_open = matches!(
            request,
            Request::Send(_) | Request::Consume { .. } | Request::Poll { .. } | Request::Confirm { .. }
        );
        let violation = match request {
            _ if stays_open && self.is_open(handle) => "it reused the id of an open request",
            // A refusal could leave a gap in a pipeline. After it reconnects, the client repeats its sends in order.
            Request::Send(Batch { pipeline: Some(_), .. }) if self.is_overloaded(client) => {
                "it has too many requests open"
            }
            _ if stays_open && self.is_overloaded(client) => {
                handle.answer(tx, Answer::Refused(Refusal::TooManyRequests));
                return Ok(None);
            }
            Request::Hello { .. } => "it sent a second hello",
            _ if request.batches().iter().any(is_malformed) => "its batch is malformed",
            Request::ActFor(_) if !is_owner => "it tried to change its identity",
            _ => return Ok(Some(Call { handle, sender, action })),
        };
        self.expel(tx, broker, client, violation).map(|()| None)
    }

    /// Closes the connection of a client that has broken the protocol.
    fn expel(&mut self, tx: &mut Txn, broker: &mut Broker, client: ClientId, why: &str) -> Result<()> {
        warn!("closing a client's connection: {why}");
        self.close(tx, broker, client)
    }

    fn is_open(&self, handle: RequestHandle) -> bool {
        self.sends.contains(handle)
            || self.consumers.contains(handle)
            || self.polls.contains(handle)
            || self.confirms.contains(handle)
    }

    fn is_overloaded(&self, client: ClientId) -> bool {
        let waiting = self.sends.count(client) + self.polls.count(client) + self.confirms.count(client);
        waiting + self.consumers.count(client) >= OPEN_REQUESTS
    }

    /// Carries out a request about messages. Returns `None` if the request has no answer, or is answered by the part
    /// that serves it.
    pub(crate) fn serve(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        (broker, replays): (&mut Broker, &Replays),
        call @ &Call { handle, .. }: &Call,
        request: Request,
    ) -> Refusable<Option<Answer>> {
        let Mailboxes { queues, replies, .. } = &mut broker.mailboxes;
        match request {
            Request::Send(batch) => self.sends.admit(tx, mesh, broker, call, batch)?,
            Request::Settle(verdicts) => return settling::settle(tx, queues, handle, verdicts).map(Some),
            Request::Transaction { verdicts, sends } => {
                transaction::check_size(&sends, BATCH)?;
                let whole = DoorTransaction { verdicts, sends, ..DoorTransaction::default() };
                return transaction::transact(tx, mesh, broker, handle, call.sender.clone(), whole).map(Some);
            }
            Request::DoorTransaction(whole) => {
                transaction::check_size(&whole.sends, DOOR_MESSAGES)?;
                let sender = whole.sender.as_ref().map(access::sender_of);
                return transaction::transact(tx, mesh, broker, handle, sender, *whole).map(Some);
            }
            Request::Upload { upload, size, index, data } => {
                return broker.uploads.add_part(tx, (handle.session, upload), size, index, &data).map(Some);
            }
            Request::Discard(upload) => broker.uploads.discard(tx, (handle.session, upload))?,
            Request::Download(body, index) => {
                let part = large::read(&tx.store, &body, index)?.ok_or(Refusal::NoSuchBody)?;
                return Ok(Some(Answer::Part(part)));
            }
            Request::GotOutcome(request) => replies.received(tx, &request)?,
            Request::GotBody(body) => replies.downloaded(tx, &body)?,
            Request::ActFor(grant) => self.identify(handle.client, Identity::new(tx, mesh, grant, None)?),
            Request::Administer(who) => {
                self.identities.entry(handle.client).or_default().become_administrator(mesh, who)
            }
            Request::Hurry => tx.commit_for_answers(),
            Request::Consume { queue, lease, holding, view } => {
                lease.map_or(Ok(()), settling::check_lease_time)?;
                let registration = queues.join(tx, &queue, view)?;
                queues.reclaim(tx, &registration.queue, handle.client, holding)?;
                let who = self.identities[&handle.client].grant.who.clone();
                self.consumers.add(handle, registration, lease, who);
            }
            Request::Pause => self.consumers.pause(tx, handle),
            Request::Prefetch { messages, bytes } => {
                self.consumers.enable_offers(tx, handle);
                self.consumers.credit(queues, handle, messages, bytes);
            }
            Request::Claim(count) => self.consumers.claim(tx, queues, handle, count),
            Request::Resume => self.consumers.resume(tx, queues, handle),
            Request::Waiting => self.consumers.note_waiting(tx, handle),
            Request::Credit { messages, bytes } => self.consumers.credit(queues, handle, messages, bytes),
            Request::Poll { request, wait } => return self.polls.poll(tx, replies, handle, request, wait),
            Request::Confirm { first, count, ack } => {
                self.confirms.add(tx, broker, handle, Confirm::new(first, count.into(), ack))?
            }
            Request::Withdraw if self.consumers.contains(handle) => self.consumers.withdraw(handle),
            Request::Withdraw if self.polls.remove(handle) => return Ok(Some(Answer::Outcome(None))),
            Request::Withdraw if self.confirms.remove(handle) => return Ok(Some(Answer::Withdrawn)),
            Request::Withdraw if self.traces.cut_short(tx.now, handle) => {}
            Request::Withdraw => self.sends.withdraw(tx, handle),
            Request::Forget(requests) => {
                self.sends.forget(handle.client, &requests);
                for key in requests.into_iter().map(|request| dedup::key(handle.session, request)) {
                    // A best-effort send has no dedup record, and must cause no write.
                    if tx.store.get_bytes(&key)?.is_some() {
                        tx.store.delete(key);
                    }
                }
            }
            Request::Cancel(id) => {
                let cancelled = broker.cancel(tx, mesh, &id, None)?.ok_or(Refusal::UnknownMessage(id))?;
                return Ok(Some(Answer::Cancelled(cancelled)));
            }
            Request::Trace(id, copy) => {
                return self.traces.trace(tx, mesh, (broker, replays), handle, id, copy);
            }
            Request::Ping(site) => self.traces.ask(tx, &mut mesh.router, handle, site, None)?,
            Request::Export { site, from } => return stick::export(tx, mesh, broker, &site, &from).map(Some),
            Request::Import(page) => return stick::import(tx, mesh, broker, &page).map(Some),
            Request::Hello { .. } | Request::Admin(_) | Request::Status | Request::Routes => {
                unreachable!("the core answers the requests that are not about messages")
            }
        }
        Ok(None)
    }

    pub(crate) fn next_wakeup(&self, tx: &Txn) -> Option<Time> {
        [self.traces.next_wakeup(), self.consumers.next_wakeup(tx), self.lookups.next_wakeup()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Answers the waits for confirmation, the traces and the pings that are complete.
    pub(crate) fn advance(&mut self, tx: &mut Txn, router: &mut Router, broker: &Broker) -> Result<()> {
        self.traces.advance(tx, router);
        self.confirms.recheck(tx, broker)
    }
}
