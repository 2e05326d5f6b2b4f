//! A feed is the client's state for one consumer: its credit, its prefetched messages, and the leases that the
//! application has.
//!
//! The client grants credit, and the agent offers that many messages. The client claims offers shortly before the
//! application needs them (see `claims.rs`), and only claimed messages reach the application. So the agent can take back
//! the offers of a stalled consumer without any message going to two workers.

use std::collections::{HashSet, VecDeque};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::State;
use super::claims::Claims;
use crate::client::{Error, Result};
use crate::limits::{BODY, LEASES};
use crate::protocol::{Answer, Request, RequestId, Verdict, View};
use crate::{Lease, Message, QueueName};

/// The most bytes that a consumer prefetches. The last message may exceed this.
const PREFETCH_BYTES: i64 = 8 * BODY as i64;

enum Phase {
    Active,
    /// `Pause` has been sent, and not yet answered.
    Pausing,
    /// The agent has taken back the credit. `searching` says that it had not yet searched the whole queue.
    Paused {
        searching: bool,
    },
    /// `Withdraw` has been sent, and not yet answered.
    Withdrawing,
    Withdrawn,
    Refused(Error),
}

pub(super) struct Feed {
    queue: QueueName,
    lease: Option<Duration>,
    view: View,
    phase: Phase,
    /// How many more messages the agent may send on this connection.
    credit: usize,
    byte_credit: i64,
    /// The messages that are leased to this consumer and not yet handed to the application.
    ready: VecDeque<(Lease, Message)>,
    /// The messages that are offered and not yet granted to a claim. They come after those in `ready`.
    offered: VecDeque<(Lease, Message)>,
    claims: Claims,
    /// Whether the last message came alone, and the agent has not been told since that the application is waiting.
    expects_lone_message: bool,
    /// The bytes in `ready` and `offered` together.
    ready_bytes: i64,
    /// The sequence number of the application's last verdict on a message from this feed.
    last_verdict: u64,
    /// Whether the feed has outlived a connection. Redeliveries are then likely to be its own lost prefetch.
    has_rejoined: bool,
    /// The untimed leases that the application has. They end with the connection, so the next one must reclaim them.
    holding: HashSet<Lease>,
    /// Whether the application has dropped the consumer. It may still have deliveries from it.
    abandoned: bool,
    /// A request to send after `Consume` on each new connection.
    after_rejoin: Option<Request>,
    waker: Option<Waker>,
}

impl Feed {
    pub(super) fn is_withdrawing(&self) -> bool {
        matches!(self.phase, Phase::Withdrawing)
    }

    fn request(&self) -> Request {
        let holding = self.holding.iter().take(LEASES).cloned().collect();
        Request::Consume { queue: self.queue.clone(), lease: self.lease, holding, view: self.view.clone() }
    }

    /// Removes the messages that are ready for the application. Returns them, unless they were only peeked at and so
    /// have no leases.
    fn take_unseen(&mut self) -> VecDeque<(Lease, Message)> {
        let unseen = std::mem::take(&mut self.ready);
        self.ready_bytes -= bytes(&unseen);
        if self.view.peek.is_some() { VecDeque::new() } else { unseen }
    }

    /// Drops the offers, which the agent has taken back. Best-effort offers become ready instead, because the agent
    /// keeps no copy of them.
    fn lose_offers(&mut self) {
        let (kept, lost): (VecDeque<_>, _) =
            self.offered.drain(..).partition(|(lease, _)| lease.place().offset == u64::MAX);
        self.ready_bytes -= bytes(&lost);
        self.ready.extend(kept);
        self.claims.least = std::mem::replace(&mut self.claims, Claims::new(self.lease.is_some())).least;
    }

    fn receive(&mut self, messages: &[(Lease, Message)]) -> Result<()> {
        let beyond = || Error::Protocol("it delivered more messages than were requested".into());
        self.credit = self.credit.checked_sub(messages.len()).ok_or_else(beyond)?;
        let bytes = bytes(messages);
        self.byte_credit -= bytes;
        self.ready_bytes += bytes;
        self.expects_lone_message = messages.len() == 1;
        Ok(())
    }

    fn claim(&mut self) -> Option<Request> {
        self.claims.next(self.offered.len(), self.ready.len()).map(|count| Request::Claim(count as u32))
    }

    /// Frees the space of an idle feed, since a door may have thousands of them.
    fn shrink(&mut self) {
        if self.ready.is_empty() && self.offered.is_empty() {
            (self.ready, self.offered) = Default::default();
        }
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// The request that tops up the credit to `wanted` messages, if one is due. To save frames, it is due only when
    /// half the credit is used.
    fn grant(&mut self, wanted: usize) -> Option<Request> {
        let top_up = |coming: i64, window: i64| if coming <= window / 2 { window - coming } else { 0 };
        let messages = top_up((self.credit + self.offered.len() + self.ready.len()) as i64, wanted as i64);
        let bytes = top_up(self.byte_credit + self.ready_bytes, PREFETCH_BYTES);
        (matches!(self.phase, Phase::Active) && messages + bytes > 0).then(|| {
            self.credit += messages as usize;
            self.byte_credit += bytes;
            let (messages, bytes) = (messages as u32, bytes as u32);
            // A peek hides nothing from other consumers, so it needs no offers.
            if self.view.peek.is_some() {
                Request::Credit { messages, bytes }
            } else {
                Request::Prefetch { messages, bytes }
            }
        })
    }
}

fn bytes<'a>(messages: impl IntoIterator<Item = &'a (Lease, Message)>) -> i64 {
    messages.into_iter().map(|(_, message)| message.content.size() as i64).sum()
}

impl State {
    /// Has a consumer claim this many messages at a time, however slow its application is.
    pub(in crate::client) fn set_batch(&mut self, id: RequestId, messages: usize) {
        self.feeds.entry(id).and_modify(|feed| feed.claims.least = messages);
    }
    pub(in crate::client) fn consume(
        &mut self,
        queue: QueueName,
        lease: Option<Duration>,
        view: View,
    ) -> Result<RequestId> {
        self.check_running()?;
        let feed = Feed {
            queue,
            lease,
            view,
            phase: Phase::Active,
            credit: 0,
            byte_credit: 0,
            ready: VecDeque::new(),
            holding: HashSet::new(),
            offered: VecDeque::new(),
            claims: Claims::new(lease.is_some()),
            expects_lone_message: false,
            ready_bytes: 0,
            last_verdict: 0,
            has_rejoined: false,
            abandoned: false,
            after_rejoin: None,
            waker: None,
        };
        let id = RequestId(self.number());
        self.send_once(id, &feed.request());
        self.feeds.insert(id, feed);
        Ok(id)
    }

    /// Asks the agent to send what is ready and then pause the consumer. Once the agent has answered and the feed is
    /// empty, [`next_in_feed`](Self::next_in_feed) yields `None`. Returns `false` if the feed was not active.
    pub(in crate::client) fn pause_feed(&mut self, id: RequestId) -> bool {
        let feed @ Feed { phase: Phase::Active, .. } = self.feed(id) else { return false };
        feed.phase = Phase::Pausing;
        self.send_once(id, &Request::Pause);
        true
    }

    /// Resumes a paused feed. Returns whether the agent was still searching the queue.
    pub(in crate::client) fn unpause_feed(&mut self, id: RequestId) -> bool {
        let feed = self.feed(id);
        let Phase::Paused { searching } = feed.phase else { return false };
        feed.phase = Phase::Active;
        searching
    }

    pub(in crate::client) fn set_after_rejoin(&mut self, id: RequestId, request: Request) {
        self.feed(id).after_rejoin = Some(request);
    }

    pub(in crate::client) fn feed_refusal(&mut self, id: RequestId) -> Option<Error> {
        if let Phase::Refused(error) = &self.feed(id).phase { Some(error.clone()) } else { None }
    }

    fn feed(&mut self, id: RequestId) -> &mut Feed {
        self.feeds.get_mut(&id).expect("a feed lasts at least as long as its consumer")
    }

    /// Hands over the next message, and keeps at most `wanted` messages fetched, including that one. Yields `None` when
    /// the feed is empty and has been paused or withdrawn.
    pub(in crate::client) fn next_in_feed(
        &mut self,
        id: RequestId,
        wanted: usize,
        waker: &Waker,
    ) -> Result<Poll<Option<(Lease, Message)>>> {
        self.check_running()?;
        let (connected, written) = (self.is_connected(), self.verdicts.written);
        let feed = self.feed(id);
        let credit = if connected { feed.grant(wanted) } else { None };
        let claim = feed.claim();
        // A redelivered message may have crashed the last consumer. Write the earlier verdicts before handing it over,
        // so that the agent blames the right message if this consumer crashes too.
        let must_wait = feed.last_verdict > written && !feed.has_rejoined;
        let is_held_back = |(lease, _): &(Lease, Message)| must_wait && lease.attempt() > 1;
        let next = feed.ready.pop_front_if(|next| !is_held_back(next));
        let is_more_coming = !feed.ready.is_empty() || !feed.offered.is_empty();
        let next = match (next, &feed.phase) {
            (Some((lease, message)), _) => {
                feed.claims.note_working();
                feed.ready_bytes -= message.content.size() as i64;
                if let Some(peek) = &mut feed.view.peek {
                    // A best-effort message has the offset `u64::MAX`, which wraps to 0 and so leaves `seen` unchanged.
                    let seen = &mut peek.seen[lease.place().priority.level()];
                    *seen = lease.place().offset.wrapping_add(1).max(*seen);
                } else if feed.lease.is_none() {
                    feed.holding.insert(lease.clone());
                }
                Poll::Ready(Some((lease, message)))
            }
            (None, Phase::Paused { .. } | Phase::Withdrawn) if !is_more_coming => Poll::Ready(None),
            (None, Phase::Refused(error)) if !is_more_coming => return Err(error.clone()),
            (None, _) => {
                feed.claims.note_waiting();
                feed.shrink();
                feed.waker = Some(waker.clone());
                Poll::Pending
            }
        };
        // With a credit of one, the agent already knows that the application is waiting.
        let is_idle = next.is_pending() && !is_more_coming && feed.credit > 1;
        let says_waiting = is_idle && std::mem::take(&mut feed.expects_lone_message);
        if let Some(claim) = claim {
            self.claiming.push(id);
            self.send_once(id, &claim);
        }
        if let Some(credit) = credit {
            self.send_once(id, &credit);
        }
        if says_waiting {
            self.send_once(id, &Request::Waiting);
        }
        Ok(next)
    }

    /// Starts timing the round trips of the claims that are about to be written.
    pub(super) fn note_claims_written(&mut self) {
        for id in std::mem::take(&mut self.claiming) {
            if let Some(feed) = self.feeds.get_mut(&id) {
                feed.claims.note_written();
            }
        }
    }

    /// Notes that the frames last taken have been written, and wakes the feeds that were waiting for that.
    pub(in crate::client) fn frames_written(&mut self) {
        if self.verdicts.written < self.verdicts.taken {
            self.verdicts.written = self.verdicts.taken;
            self.feeds.values_mut().filter(|feed| !feed.ready.is_empty()).for_each(Feed::wake);
        }
    }

    pub(super) fn feed_answer(&mut self, id: RequestId, answer: Answer) -> Result<()> {
        let Some(feed) = self.feeds.get_mut(&id) else { return Ok(()) };
        let is_reset = matches!(answer, Answer::Reset);
        match answer {
            Answer::Delivered(messages) => {
                feed.receive(&messages)?;
                feed.ready.extend(messages);
            }
            Answer::Offered(messages) => {
                feed.receive(&messages)?;
                feed.offered.extend(messages);
            }
            Answer::Claimed(count) if feed.claims.granted(count as usize) => {
                feed.ready.extend(feed.offered.drain(..count as usize));
            }
            Answer::Claimed(_) => return Err(Error::Protocol("it granted a claim that was not made".into())),
            Answer::Reset => {
                feed.lose_offers();
                (feed.credit, feed.byte_credit) = (0, 0);
                if let Phase::Paused { searching } = &mut feed.phase {
                    *searching = true;
                }
            }
            Answer::Paused { searching } if matches!(feed.phase, Phase::Pausing) => {
                (feed.phase, feed.credit, feed.byte_credit) = (Phase::Paused { searching }, 0, 0);
            }
            Answer::Paused { .. } => {}
            Answer::Withdrawn => feed.phase = Phase::Withdrawn,
            other => feed.phase = Phase::Refused(Error::from_answer(other)),
        }
        if matches!(feed.phase, Phase::Withdrawn | Phase::Refused(_)) {
            feed.lose_offers();
        }
        feed.wake();
        if is_reset {
            self.send_once(id, &Request::Resume);
        }
        self.clean_up_feed(id);
        Ok(())
    }

    fn withdraw_feed(&mut self, id: RequestId) {
        if let Some(feed @ Feed { phase: Phase::Active | Phase::Pausing | Phase::Paused { .. }, .. }) =
            self.feeds.get_mut(&id)
        {
            feed.phase = Phase::Withdrawing;
            self.send_once(id, &Request::Withdraw);
        }
    }

    pub(in crate::client) fn abandon_feed(&mut self, id: RequestId) {
        self.withdraw_feed(id);
        if let Some(feed) = self.feeds.get_mut(&id) {
            feed.abandoned = true;
            feed.wake();
            self.clean_up_feed(id);
        }
    }

    /// Notes that the application has given a verdict on a lease.
    pub(in crate::client) fn note_settled(&mut self, id: RequestId, lease: &Lease) {
        let Some(feed) = self.feeds.get_mut(&id) else { return };
        feed.last_verdict = self.verdicts.given;
        if feed.holding.remove(lease) {
            self.clean_up_feed(id);
        }
    }

    /// If the feed is abandoned, releases its prefetched messages, and removes it once nothing else depends on it.
    fn clean_up_feed(&mut self, id: RequestId) {
        let connected = self.is_connected();
        let Some(feed) = self.feeds.get_mut(&id).filter(|feed| feed.abandoned) else { return };
        let unseen = feed.take_unseen();
        if feed.holding.is_empty() && !(connected && feed.is_withdrawing()) {
            self.feeds.remove(&id);
        }
        self.release(unseen);
    }

    fn release(&mut self, unseen: VecDeque<(Lease, Message)>) {
        for (lease, _) in unseen {
            self.add_verdict(lease, Verdict::Release);
        }
    }

    /// After a lost connection, drops the messages that the application has not seen. The agent will deliver them
    /// again.
    pub(super) fn suspend_feeds(&mut self) {
        for id in self.feeds.keys().copied().collect::<Vec<_>>() {
            let feed = self.feed(id);
            (feed.credit, feed.byte_credit) = (0, 0);
            feed.has_rejoined = true;
            feed.lose_offers();
            let unseen = feed.take_unseen();
            // Timed leases outlive the connection, so they must be released. The agent releases the others itself.
            if feed.lease.is_some() {
                self.release(unseen);
            }
            self.clean_up_feed(id);
        }
    }

    /// Makes peeking consumers start again, because offsets from one site mean nothing at another.
    pub(super) fn restart_peeks(&mut self) {
        for peek in self.feeds.values_mut().filter_map(|feed| feed.view.peek.as_mut()) {
            peek.seen.fill(0);
        }
    }

    /// Rejoins each consumer to its queue on a new connection.
    pub(super) fn resume_feeds(&mut self) {
        let mut requests = Vec::new();
        // A refused consumer has no leases to reclaim, and rejoining would create a deleted queue again.
        for (&id, feed) in self.feeds.iter_mut().filter(|(_, feed)| !matches!(feed.phase, Phase::Refused(_)))
        {
            requests.push((id, feed.request()));
            requests.extend(feed.after_rejoin.clone().map(|after_rejoin| (RequestId(0), after_rejoin)));
            match feed.phase {
                Phase::Active | Phase::Paused { .. } => {}
                Phase::Pausing => requests.push((id, Request::Pause)),
                // A consumer that has ended rejoins only to reclaim its leases.
                _ => requests.push((id, Request::Withdraw)),
            }
            feed.wake();
        }
        for (id, request) in requests {
            self.send_once(id, &request);
        }
    }
}
