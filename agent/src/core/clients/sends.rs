//! Sends, and the lines in which they wait for room.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use waypost_mcl::limits::WAITING_BYTES;
use waypost_mcl::protocol::{Answer, Batch, RequestId};
use waypost_mcl::{Address, Content, Full, Invalid, Notice, Refusal, ReplyTo};
use waypost_routing::Constraints;

use super::Asker;
use super::memo::{self, Memo};
use crate::core::context::Context;
use crate::core::io::ClientId;
use crate::core::outbox::Heading;
use crate::core::parcel::Mailbox;
use crate::core::post::Post;
use crate::core::store::Result;

/// What a message costs in memory while it waits, beside its content.
const WAITING_OVERHEAD: usize = size_of::<Content>();

struct Send {
    asker: Asker,

    reply_to: Option<ReplyTo>,
    pipeline: Option<u64>,
    /// The messages that have not been accepted, and how many came before them.
    messages: VecDeque<Content>,
    offset: u32,
    memo: Memo,
    bytes: usize,
}

/// The sends for one heading that have not been accepted whole, in order, and what they wait for.
struct Line {
    sends: VecDeque<Send>,
    full: Option<Full>,
}

#[derive(Default)]
struct Sender {
    waiting: BTreeMap<Asker, Heading>,
    waiting_bytes: usize,
    /// For each, the request whose refusal broke it.
    broken_pipelines: BTreeMap<u64, RequestId>,
}

#[derive(Default)]
pub(super) struct Sends {
    lines: BTreeMap<Heading, Line>,
    senders: BTreeMap<ClientId, Sender>,
}

impl Sends {
    pub(super) fn waiting(&self, client: ClientId) -> usize {
        self.senders.get(&client).map_or(0, |sender| sender.waiting.len() + sender.broken_pipelines.len())
    }

    pub(super) fn send(
        &mut self,
        cx: &mut Context,
        post: &mut Post,
        asker: Asker,
        batch: Batch,
    ) -> Result<()> {
        let heading = heading(cx, &batch);
        let mut send = Send {
            asker,

            // A bare reply address is the caller's, wherever the request is served.
            reply_to: batch.options.reply_to.map(|reply_to| match reply_to {
                ReplyTo::Queue(to) if to.site().is_none() => {
                    ReplyTo::Queue(Address::new(to.queue().clone(), Some(cx.site.clone())))
                }
                other => other,
            }),
            pipeline: batch.pipeline,
            bytes: batch.messages.iter().map(|content| content.size() + WAITING_OVERHEAD).sum(),
            messages: batch.messages.into(),
            offset: 0,
            memo: Memo::recall(cx, &memo::key(asker.session, asker.request))?.unwrap_or_default(),
        };
        let heading = match heading {
            Ok(heading) => heading,
            Err(invalid) => {
                self.refuse(cx, &send, invalid.into());
                return Ok(());
            }
        };
        let reply_site = if let Some(ReplyTo::Queue(to)) = &send.reply_to { to.site() } else { None };
        for site in [&heading.site].into_iter().chain(&heading.constraints.via).chain(reply_site) {
            if !cx.router.knows(site) {
                asker.answer(cx, Answer::Notice(Notice::UnknownSite(site.clone())));
            }
        }
        for (first, count) in send.memo.accepted.clone() {
            send.messages.drain(..send.messages.len().min(count as usize));
            send.acknowledge(cx, first, count);
        }
        if send.messages.is_empty() {
            return Ok(());
        }

        let sender = self.senders.entry(asker.client).or_default();
        if send.pipeline.is_some_and(|pipeline| sender.broken_pipelines.contains_key(&pipeline)) {
            self.refuse(cx, &send, Refusal::PipelineBroken);
            return Ok(());
        }
        let full = self.lines.get(&heading).and_then(|line| line.full.clone());
        if let Some(full) = full.clone().filter(|_| sender.waiting_bytes + send.bytes > WAITING_BYTES) {
            self.refuse(cx, &send, Refusal::Full(full));
            return Ok(());
        }
        sender.waiting.insert(asker, heading.clone());
        sender.waiting_bytes += send.bytes;
        self.lines
            .entry(heading.clone())
            .or_insert(Line { sends: VecDeque::new(), full: None })
            .sends
            .push_back(send);
        match full {
            Some(full) => asker.answer(cx, Answer::Notice(Notice::Waiting(full))),
            None => self.serve(cx, post, &heading)?,
        }
        Ok(())
    }

    /// Accepts what now has room, the most urgent first. Returns how many lines there were.
    pub(super) fn retry(&mut self, cx: &mut Context, post: &mut Post) -> Result<usize> {
        let mut headings: Vec<_> = self.lines.keys().cloned().collect();
        headings.sort_by_key(|heading| std::cmp::Reverse(heading.priority));
        headings.iter().try_for_each(|heading| self.serve(cx, post, heading))?;
        Ok(headings.len())
    }

    fn serve(&mut self, cx: &mut Context, post: &mut Post, heading: &Heading) -> Result<()> {
        while let Some(line) = self.lines.get_mut(heading)
            && let Some(send) = line.sends.front_mut()
        {
            let asker = send.asker;
            match post.room_for(cx, heading, send.reply_to.as_ref(), send.messages.iter()) {
                Ok(count) => {
                    send.accept(cx, post, heading, count)?;
                    if send.messages.is_empty() {
                        self.take(asker);
                    }
                }
                Err(Refusal::Full(full)) => {
                    if line.full.replace(full.clone()).is_none() {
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
    fn take(&mut self, asker: Asker) -> Option<Send> {
        let sender = self.senders.get_mut(&asker.client)?;
        let heading = sender.waiting.remove(&asker)?;
        let sends = &mut self.lines.get_mut(&heading)?.sends;
        let send = sends.remove(sends.iter().position(|send| send.asker == asker)?)?;
        if sends.is_empty() {
            self.lines.remove(&heading);
        }
        sender.waiting_bytes -= send.bytes;
        Some(send)
    }

    /// Refuses a send, and with it the rest of its pipeline.
    fn refuse(&mut self, cx: &mut Context, send: &Send, refusal: Refusal) {
        send.asker.answer(cx, Answer::Refused(refusal));
        let Some(pipeline) = send.pipeline else { return };
        let sender = self.senders.entry(send.asker.client).or_default();
        sender.broken_pipelines.entry(pipeline).or_insert(send.asker.request);
        let headings: BTreeSet<_> = sender.waiting.values().collect();
        let later: Vec<_> = (headings.into_iter().flat_map(|heading| &self.lines[heading].sends))
            .filter(|other| other.pipeline == send.pipeline && other.asker.client == send.asker.client)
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
        let heading = self.senders.get(&asker.client).and_then(|sender| sender.waiting.get(&asker));
        if let Some(full) = heading.and_then(|heading| self.lines[heading].full.clone())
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

impl Send {
    fn accept(&mut self, cx: &mut Context, post: &mut Post, heading: &Heading, count: usize) -> Result<()> {
        let messages = self.messages.drain(..count).map(|content| (content, None));
        let first = post.send(cx, heading, self.reply_to.as_ref(), messages)?;
        self.memo.accepted.push((first.clone(), count as u32));
        self.memo.write(cx, memo::key(self.asker.session, self.asker.request));
        self.acknowledge(cx, first, count as u32);
        Ok(())
    }

    fn acknowledge(&mut self, cx: &mut Context, first: waypost_mcl::MessageId, count: u32) {
        self.asker.answer(cx, Answer::Accepted { offset: self.offset, count, first });
        self.offset += count;
    }
}

/// Checks a batch, and works out its heading.
fn heading(cx: &Context, batch: &Batch) -> std::result::Result<Heading, Invalid> {
    batch.messages.iter().try_for_each(Content::check)?;
    let site = batch.to.site().unwrap_or(&cx.site).clone();
    let route = &batch.options.route;
    if site == cx.site && *route != Default::default() {
        return Err(Invalid::RouteToSelf);
    }
    route.check(Some(&site))?;
    if route.avoid.contains(&cx.site) {
        return Err(Invalid::AvoidsItsOwnRoute(cx.site.clone()));
    }
    let mut constraints = Constraints {
        via: route.via.clone(),
        avoid: route.avoid.clone(),
        max_hops: route.max_hops,
        untimed: false,
    };
    constraints.pass(&cx.site);
    // One policy is one lane, however it was written.
    constraints.avoid.sort();
    constraints.avoid.dedup();
    Ok(Heading {
        site,
        mailbox: Mailbox::Queue(batch.to.queue().clone()),
        priority: batch.options.priority.unwrap_or_default(),
        constraints,
    })
}
