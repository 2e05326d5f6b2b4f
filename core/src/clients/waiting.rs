//! The wait queues in which sends wait for space.
//!
//! Sends with the same priority, recipients and route policy share a wait queue, so they are accepted in order and
//! never block other sends. A client may also put sends in a *pipeline*: once one is refused, so are the later ones, and the accepted messages have no
//! gap.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use waypost_mcl::limits::WAITING_BYTES;
use waypost_mcl::protocol::{Answer, Batch, RequestId};
use waypost_mcl::{Full, Notice, Priority, Recipients, Refusal, RoutePolicy};

use super::Call;
use super::accepting::PendingSend;
use super::handle::RequestHandle;
use crate::mailboxes::announce_full;
use crate::mesh::Mesh;
use crate::model::{ClientId, Refusable, RequestError, Result};
use crate::quota::Quota;
use crate::send::{Broker, Plan};
use crate::txn::Txn;

/// What the sends in one wait queue have in common. The most urgent sorts first.
type Kind = (Reverse<Priority>, Recipients, RoutePolicy);

/// The sends of one kind that have not been accepted in full, oldest first.
#[derive(Default)]
struct WaitQueue {
    sends: VecDeque<(PendingSend, Plan)>,
    /// The limit that last made a send of this queue wait.
    full: Option<Full>,
}

/// The sends of one client.
#[derive(Default)]
struct Sender {
    waiting: BTreeMap<RequestHandle, Kind>,
    waiting_bytes: usize,
    /// For each broken pipeline, the request whose refusal broke it.
    broken_pipelines: BTreeMap<u64, RequestId>,
}

#[derive(Default)]
pub(crate) struct WaitingSends {
    queues: BTreeMap<Kind, WaitQueue>,
    senders: BTreeMap<ClientId, Sender>,
}

impl WaitingSends {
    /// A client's waiting sends and broken pipelines, both of which count against its limit of open requests.
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.senders.get(&client).map_or(0, |sender| sender.waiting.len() + sender.broken_pipelines.len())
    }

    /// Serves a send request: accepts it, refuses it, or makes it wait.
    pub(super) fn admit(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        &Call { handle, ref sender, .. }: &Call,
        batch: Batch,
    ) -> Result<()> {
        let mut send = PendingSend::resume(tx, handle, sender.clone(), batch)?;
        let plan = match self.plan(tx, mesh, broker, &mut send) {
            Ok(Some(plan)) => plan,
            Ok(None) => return Ok(()),
            Err(error) => return error.refusal().map(|refusal| self.refuse(tx, &send, refusal)),
        };
        let sender = self.senders.entry(handle.client).or_default();
        let Batch { to, options, .. } = &send.batch;
        let (kind, bytes) = ((Reverse(plan.priority()), to.clone(), options.route.clone()), send.bytes());
        let full = self.queues.get(&kind).and_then(|queue| queue.full.clone());
        if let Some(full) = full.clone().filter(|_| sender.waiting_bytes + bytes > WAITING_BYTES) {
            self.refuse(tx, &send, Refusal::Full(full));
            return Ok(());
        }
        sender.waiting.insert(handle, kind.clone());
        sender.waiting_bytes += bytes;
        self.queues.entry(kind.clone()).or_default().sends.push_back((send, plan));
        match full {
            Some(full) => handle.answer(tx, Answer::Notice(Notice::Waiting(full))),
            None => self.serve(tx, mesh, broker, &kind)?,
        }
        // The first send in a queue is tried before the limit applies, since it may not have to wait at all.
        if self.senders.get(&handle.client).is_some_and(|sender| sender.waiting_bytes > WAITING_BYTES) {
            self.withdraw(tx, handle);
        }
        Ok(())
    }

    /// Plans what is left of a send, and accepts what it can if no other send is waiting. Returns the plan if some
    /// messages are still left.
    fn plan(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        send: &mut PendingSend,
    ) -> Refusable<Option<Plan>> {
        let sender = self.senders.entry(send.handle.client).or_default();
        let is_broken = send.batch.pipeline.is_some_and(|it| sender.broken_pipelines.contains_key(&it));
        if is_broken && !send.rest().is_empty() {
            return Err(Refusal::PipelineBroken.into());
        }
        // Duplicates are answered first, so that a contract cannot refuse the repeat of a message that it accepted.
        if sender.waiting.is_empty() {
            send.skip_duplicates(tx)?;
        }
        if send.rest().is_empty() {
            return Ok(None);
        }
        if mesh.router.is_draining() {
            return Err(Refusal::Draining.into());
        }
        let mut plan = Plan::new(tx, mesh, broker, &send.batch, send.rest())?;
        plan.notices.drain(..).for_each(|notice| send.handle.answer(tx, Answer::Notice(notice)));
        let may_wait = !plan.is_best_effort();
        if may_wait && !self.queues.is_empty() {
            return Ok(Some(plan));
        }
        while !send.rest().is_empty() {
            match send.accept(tx, mesh, broker, &mut plan) {
                Err(RequestError::Refused(Refusal::Full(_))) if may_wait => return Ok(Some(plan)),
                accepted => accepted?,
            }
        }
        Ok(None)
    }

    /// Accepts the sends for which there is now space, the most urgent first. Returns how many wait queues there were.
    pub(crate) fn retry(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker) -> Result<usize> {
        let kinds: Vec<_> = self.queues.keys().cloned().collect();
        kinds.iter().try_for_each(|kind| self.serve(tx, mesh, broker, kind))?;
        Ok(kinds.len())
    }

    /// Accepts sends from the front of one wait queue, until one has to wait.
    fn serve(&mut self, tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, kind: &Kind) -> Result<()> {
        while let Some(queue) = self.queues.get_mut(kind)
            && let Some((send, plan)) = queue.sends.front_mut()
        {
            let handle = send.handle;
            match send.accept(tx, mesh, broker, plan) {
                Ok(()) if send.rest().is_empty() => {
                    self.take(handle);
                    // A queue that has had to wait may be long. Setting `freed` has the rest served in a later step.
                    if tx.is_step_used_up() && self.queues.get(kind).is_some_and(|it| it.full.is_some()) {
                        tx.quota.freed = true;
                        break;
                    }
                }
                Ok(()) => {}
                Err(RequestError::Refused(Refusal::Full(full))) => {
                    if queue.full.replace(full.clone()).is_none() {
                        announce_full(tx, &full);
                        handle.answer(tx, Answer::Notice(Notice::Waiting(full)));
                    }
                    break;
                }
                Err(error) => {
                    let send = self.take(handle).expect("the send is at the front of its wait queue");
                    self.refuse(tx, &send, error.refusal()?);
                }
            }
        }
        Ok(())
    }

    /// Takes a send out of its wait queue.
    fn take(&mut self, handle: RequestHandle) -> Option<PendingSend> {
        let sender = self.senders.get_mut(&handle.client)?;
        let kind = sender.waiting.remove(&handle)?;
        let sends = &mut self.queues.get_mut(&kind)?.sends;
        let (send, _) = sends.remove(sends.iter().position(|(send, _)| send.handle == handle)?)?;
        if sends.is_empty() {
            self.queues.remove(&kind);
        }
        sender.waiting_bytes -= send.bytes();
        Some(send)
    }

    /// Refuses a send, and with it the rest of its pipeline.
    fn refuse(&mut self, tx: &mut Txn, send: &PendingSend, refusal: Refusal) {
        send.handle.answer(tx, Answer::Refused(refusal));
        let Some(pipeline) = send.batch.pipeline else { return };
        let RequestHandle { client, request, .. } = send.handle;
        let sender = self.senders.entry(client).or_default();
        sender.broken_pipelines.entry(pipeline).or_insert(request);
        let kinds = BTreeSet::from_iter(sender.waiting.values());
        let waiting = kinds.into_iter().flat_map(|kind| &self.queues[kind].sends).map(|(other, _)| other);
        let in_pipeline = waiting.filter(|it| it.batch.pipeline == Some(pipeline)).map(|it| it.handle);
        let later = in_pipeline.filter(|other| other.client == client && other.request > request);
        for handle in Vec::from_iter(later) {
            self.take(handle);
            handle.answer(tx, Answer::Refused(Refusal::PipelineBroken));
        }
        // A send that waited behind the refused ones may be small enough to fit.
        tx.quota.freed = true;
    }

    /// Forgets the pipelines that these requests broke. A client that has seen a refusal sends no more in its pipeline.
    pub(super) fn forget(&mut self, client: ClientId, requests: &[RequestId]) {
        if let Some(sender) = self.senders.get_mut(&client) {
            sender.broken_pipelines.retain(|_, refused| !requests.contains(refused));
        }
    }

    pub(super) fn contains(&self, handle: RequestHandle) -> bool {
        self.senders.get(&handle.client).is_some_and(|sender| sender.waiting.contains_key(&handle))
    }

    /// Refuses a send for lack of space, if it is still waiting.
    pub(super) fn withdraw(&mut self, tx: &mut Txn, handle: RequestHandle) {
        let kind = self.senders.get(&handle.client).and_then(|sender| sender.waiting.get(&handle));
        if let Some(full) = kind.and_then(|kind| self.queues[kind].full.clone())
            && let Some(send) = self.take(handle)
        {
            self.refuse(tx, &send, Refusal::Full(full));
            tx.quota.freed = true;
        }
    }

    pub(super) fn client_gone(&mut self, quota: &mut Quota, client: ClientId) {
        let waiting = self.senders.get(&client).into_iter().flat_map(|sender| sender.waiting.keys().copied());
        for handle in waiting.collect::<Vec<_>>() {
            self.take(handle);
            quota.freed = true;
        }
        self.senders.remove(&client);
    }
}
