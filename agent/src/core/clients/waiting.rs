//! The lines in which sends wait for room.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use waypost_mcl::limits::WAITING_BYTES;
use waypost_mcl::protocol::{Answer, Batch, RequestId};
use waypost_mcl::{Full, Notice, Priority, Recipients, Refusal, RoutePolicy};

use super::Asker;
use super::accepting::Accepting;
use crate::core::context::Context;
use crate::core::io::ClientId;
use crate::core::mailboxes::announce_full;
use crate::core::plan::Plan;
use crate::core::post::Post;
use crate::core::store::Result;

/// What the sends of one line share. The most urgent sorts first.
type Kind = (Reverse<Priority>, Recipients, RoutePolicy);

/// The sends of one kind that have not been accepted whole, in order, and what they wait for.
struct Line {
    sends: VecDeque<(Accepting, Plan)>,
    full: Option<Full>,
}

#[derive(Default)]
struct Sender {
    waiting: BTreeMap<Asker, Kind>,
    waiting_bytes: usize,
    /// For each, the request whose refusal broke it.
    broken_pipelines: BTreeMap<u64, RequestId>,
}

#[derive(Default)]
pub(super) struct Waiting {
    lines: BTreeMap<Kind, Line>,
    senders: BTreeMap<ClientId, Sender>,
}

impl Waiting {
    pub(super) fn count(&self, client: ClientId) -> usize {
        self.senders.get(&client).map_or(0, |sender| sender.waiting.len() + sender.broken_pipelines.len())
    }

    pub(super) fn admit(
        &mut self,
        cx: &mut Context,
        post: &mut Post,
        asker: Asker,
        batch: Batch,
    ) -> Result<()> {
        let mut send = Accepting::resume(cx, asker, batch)?;
        let sender = self.senders.entry(asker.client).or_default();
        let pipeline = send.batch.pipeline;
        let known = if !send.rest().is_empty()
            && pipeline.is_some_and(|it| sender.broken_pipelines.contains_key(&it))
        {
            Err(Refusal::PipelineBroken)
        } else if sender.waiting.is_empty() {
            // At once, so that a repeat is not refused by a contract that its first sending kept.
            send.skip_known(cx)?
        } else {
            Ok(())
        };
        if send.rest().is_empty() {
            return Ok(());
        }
        let known = if cx.router.is_draining() { known.and(Err(Refusal::Draining)) } else { known };
        let mut plan = match known.and_then(|()| Plan::new(cx, post, &send.batch, send.rest())) {
            Ok(plan) => plan,
            Err(refusal) => {
                self.refuse(cx, &send, refusal);
                return Ok(());
            }
        };
        plan.notices.drain(..).for_each(|notice| asker.answer(cx, Answer::Notice(notice)));
        if plan.is_best_effort() {
            while !send.rest().is_empty() {
                if let Err(refusal) = send.accept(cx, post, &mut plan)? {
                    self.refuse(cx, &send, refusal);
                    break;
                }
            }
            return Ok(());
        }
        let Batch { to, options, .. } = &send.batch;
        let (kind, bytes) = ((Reverse(plan.priority()), to.clone(), options.route.clone()), send.bytes());
        let full = self.lines.get(&kind).and_then(|line| line.full.clone());
        if let Some(full) = full.clone().filter(|_| sender.waiting_bytes + bytes > WAITING_BYTES) {
            self.refuse(cx, &send, Refusal::Full(full));
            return Ok(());
        }
        sender.waiting.insert(asker, kind.clone());
        sender.waiting_bytes += bytes;
        self.lines
            .entry(kind.clone())
            .or_insert(Line { sends: VecDeque::new(), full: None })
            .sends
            .push_back((send, plan));
        match full {
            Some(full) => asker.answer(cx, Answer::Notice(Notice::Waiting(full))),
            None => self.serve(cx, post, &kind)?,
        }
        // Only now is it known whether the first of a line has to wait.
        if self.senders.get(&asker.client).is_some_and(|sender| sender.waiting_bytes > WAITING_BYTES) {
            self.withdraw(cx, asker);
        }
        Ok(())
    }

    /// Accepts what now has room, the most urgent first. Returns how many lines there were.
    pub(super) fn retry(&mut self, cx: &mut Context, post: &mut Post) -> Result<usize> {
        let kinds: Vec<_> = self.lines.keys().cloned().collect();
        kinds.iter().try_for_each(|kind| self.serve(cx, post, kind))?;
        Ok(kinds.len())
    }

    fn serve(&mut self, cx: &mut Context, post: &mut Post, kind: &Kind) -> Result<()> {
        while let Some(line) = self.lines.get_mut(kind)
            && let Some((send, plan)) = line.sends.front_mut()
        {
            let asker = send.asker;
            match send.accept(cx, post, plan)? {
                Ok(()) if send.rest().is_empty() => {
                    self.take(asker);
                    // The line has waited, so it may be long. The rest of it is served in the next step.
                    if cx.is_step_used_up() && self.lines.get(kind).is_some_and(|line| line.full.is_some()) {
                        cx.room.freed = true;
                        break;
                    }
                }
                Ok(()) => {}
                Err(Refusal::Full(full)) => {
                    if line.full.replace(full.clone()).is_none() {
                        announce_full(cx, &full);
                        asker.answer(cx, Answer::Notice(Notice::Waiting(full)));
                    }
                    break;
                }
                Err(refusal) => {
                    let send = self.take(asker).expect("it heads its line");
                    self.refuse(cx, &send, refusal);
                }
            }
        }
        Ok(())
    }

    /// Takes a send out of its line.
    fn take(&mut self, asker: Asker) -> Option<Accepting> {
        let sender = self.senders.get_mut(&asker.client)?;
        let kind = sender.waiting.remove(&asker)?;
        let sends = &mut self.lines.get_mut(&kind)?.sends;
        let (send, _) = sends.remove(sends.iter().position(|(send, _)| send.asker == asker)?)?;
        if sends.is_empty() {
            self.lines.remove(&kind);
        }
        sender.waiting_bytes -= send.bytes();
        Some(send)
    }

    /// Refuses a send, and with it the rest of its pipeline.
    fn refuse(&mut self, cx: &mut Context, send: &Accepting, refusal: Refusal) {
        send.asker.answer(cx, Answer::Refused(refusal));
        let Some(pipeline) = send.batch.pipeline else { return };
        let sender = self.senders.entry(send.asker.client).or_default();
        sender.broken_pipelines.entry(pipeline).or_insert(send.asker.request);
        let kinds: BTreeSet<_> = sender.waiting.values().collect();
        let later: Vec<_> = (kinds.into_iter().flat_map(|kind| &self.lines[kind].sends))
            .map(|(other, _)| other)
            .filter(|other| {
                other.batch.pipeline == send.batch.pipeline && other.asker.client == send.asker.client
            })
            .map(|other| other.asker)
            .filter(|other| other.request > send.asker.request)
            .collect();
        for asker in later {
            self.take(asker);
            asker.answer(cx, Answer::Refused(Refusal::PipelineBroken));
        }
        // What waited behind them may be smaller, and fit.
        cx.room.freed = true;
    }

    /// A client that has seen a refusal sends no more of that pipeline, so it need not be remembered.
    pub(super) fn forget(&mut self, client: ClientId, requests: &[RequestId]) {
        if let Some(sender) = self.senders.get_mut(&client) {
            sender.broken_pipelines.retain(|_, refused| !requests.contains(refused));
        }
    }

    pub(super) fn is_waiting(&self, asker: Asker) -> bool {
        self.senders.get(&asker.client).is_some_and(|sender| sender.waiting.contains_key(&asker))
    }

    /// Gives up on a send, if it is still waiting.
    pub(super) fn withdraw(&mut self, cx: &mut Context, asker: Asker) {
        let kind = self.senders.get(&asker.client).and_then(|sender| sender.waiting.get(&asker));
        if let Some(full) = kind.and_then(|kind| self.lines[kind].full.clone())
            && let Some(send) = self.take(asker)
        {
            self.refuse(cx, &send, Refusal::Full(full));
            cx.room.freed = true;
        }
    }

    pub(super) fn client_gone(&mut self, cx: &mut Context, client: ClientId) {
        let waiting = self.senders.get(&client).into_iter().flat_map(|sender| sender.waiting.keys().copied());
        for asker in waiting.collect::<Vec<_>>() {
            self.take(asker);
            cx.room.freed = true;
        }
        self.senders.remove(&client);
    }
}
