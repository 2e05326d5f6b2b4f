//! The client's side of a consumer: its credit, what it has been sent, and what the application holds.

use std::collections::{HashSet, VecDeque};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::State;
use super::claims::Claims;
use crate::client::{Error, Result};
use crate::limits::{BODY, LEASES};
use crate::protocol::{Answer, Request, RequestId, Verdict, View};
use crate::{Lease, Message, QueueName};

/// The most bytes that a consumer fetches ahead, give or take one message.
const PREFETCH_BYTES: i64 = 8 * BODY as i64;

enum Phase {
    Active,
    Pausing,
    Paused { searching: bool },
    Withdrawing,
    Withdrawn,
    Refused(Error),
}

pub(super) struct Feed {
    queue: QueueName,
    lease: Option<Duration>,
    view: View,
    phase: Phase,
    /// Granted on this connection, and not yet used.
    credit: usize,
    byte_credit: i64,
    /// Delivered, and not yet handed to the application.
    ready: VecDeque<(Lease, Message)>,
    /// Offered, and not yet granted to a claim. These come after those that are ready.
    offered: VecDeque<(Lease, Message)>,
    claims: Claims,
    /// The bytes of all that is ready or offered.
    ready_bytes: i64,
    /// The number of the application's last verdict on one of its messages.
    last_verdict: u64,
    /// Whether it has outlived a connection, so that the repeats which it is sent are likely to be its own prefetch.
    has_rejoined: bool,
    /// The application's leases that end with the connection, and so must be claimed on the next.
    holding: HashSet<Lease>,
    /// Whether the application has dropped the consumer. It may still hold deliveries.
    abandoned: bool,
    /// What else to ask each time that it has joined.
    sequel: Option<Request>,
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

    /// Drops what is ready for the application. Returns it, if it was leased.
    fn take_unseen(&mut self) -> VecDeque<(Lease, Message)> {
        let unseen = std::mem::take(&mut self.ready);
        self.ready_bytes -= bytes(&unseen);
        if self.view.peek.is_some() { VecDeque::new() } else { unseen }
    }

    /// Forgets the offers, which the agent has taken back. It keeps no best-effort message, so those become ready.
    fn lose_offers(&mut self) {
        let (kept, lost): (VecDeque<_>, _) =
            self.offered.drain(..).partition(|(lease, _)| lease.place().offset == u64::MAX);
        self.ready_bytes -= bytes(&lost);
        self.ready.extend(kept);
        self.claims = Claims::new(self.lease.is_some());
    }

    fn receive(&mut self, messages: &[(Lease, Message)]) -> Result<()> {
        let beyond = || Error::Protocol("it delivers more than was asked for".into());
        self.credit = self.credit.checked_sub(messages.len()).ok_or_else(beyond)?;
        let bytes = bytes(messages);
        self.byte_credit -= bytes;
        self.ready_bytes += bytes;
        Ok(())
    }

    fn claim(&mut self) -> Option<Request> {
        self.claims.next(self.offered.len(), self.ready.len()).map(|count| Request::Claim(count as u32))
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// The credit that brings what is on its way up to `wanted`. It waits until half is used, to save frames.
    fn grant(&mut self, wanted: usize) -> Option<Request> {
        let top_up = |coming: i64, window: i64| if coming <= window / 2 { window - coming } else { 0 };
        let messages = top_up((self.credit + self.offered.len() + self.ready.len()) as i64, wanted as i64);
        let bytes = top_up(self.byte_credit + self.ready_bytes, PREFETCH_BYTES);
        (matches!(self.phase, Phase::Active) && messages + bytes > 0).then(|| {
            self.credit += messages as usize;
            self.byte_credit += bytes;
            let (messages, bytes) = (messages as u32, bytes as u32);
            // A peek keeps nothing from other consumers, and so has no use for offers.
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
            ready_bytes: 0,
            last_verdict: 0,
            has_rejoined: false,
            abandoned: false,
            sequel: None,
            waker: None,
        };
        let id = RequestId(self.number());
        self.tell(id, &feed.request());
        self.feeds.insert(id, feed);
        Ok(id)
    }

    /// Asks the agent whether anything is ready: the feed runs dry once it has said.
    pub(in crate::client) fn pause_feed(&mut self, id: RequestId) {
        if let feed @ Feed { phase: Phase::Active, .. } = self.feed(id) {
            feed.phase = Phase::Pausing;
            self.tell(id, &Request::Pause);
        }
    }

    /// Takes up a feed that has run dry. Returns whether the agent was still searching its queue.
    pub(in crate::client) fn unpause_feed(&mut self, id: RequestId) -> bool {
        let feed = self.feed(id);
        let Phase::Paused { searching } = feed.phase else { return false };
        feed.phase = Phase::Active;
        searching
    }

    pub(in crate::client) fn set_sequel(&mut self, id: RequestId, request: Request) {
        self.feed(id).sequel = Some(request);
    }

    pub(in crate::client) fn feed_refusal(&mut self, id: RequestId) -> Option<Error> {
        if let Phase::Refused(error) = &self.feed(id).phase { Some(error.clone()) } else { None }
    }

    fn feed(&mut self, id: RequestId) -> &mut Feed {
        self.feeds.get_mut(&id).expect("a feed lasts at least as long as its consumer")
    }

    /// Hands over the next message, and sees that at most `wanted` are fetched, this one among them. There
    /// is none once the feed is paused.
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
        // A repeat may be what killed the last consumer. If it kills this one too, the agent must have the verdicts on the
        // messages before it, or it would blame one of those.
        let must_wait = feed.last_verdict > written && !feed.has_rejoined;
        let is_held_back = |(lease, _): &(Lease, Message)| must_wait && lease.attempt() > 1;
        let next = feed.ready.pop_front_if(|next| !is_held_back(next));
        let is_more_coming = !feed.ready.is_empty() || !feed.offered.is_empty();
        let next = match (next, &feed.phase) {
            (Some((lease, message)), _) => {
                feed.claims.note_working();
                feed.ready_bytes -= message.content.size() as i64;
                if let Some(peek) = &mut feed.view.peek {
                    // A best-effort message has the highest offset, and no place to go on from.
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
                feed.waker = Some(waker.clone());
                Poll::Pending
            }
        };
        if let Some(claim) = claim {
            self.claiming.push(id);
            self.tell(id, &claim);
        }
        if let Some(credit) = credit {
            self.tell(id, &credit);
        }
        Ok(next)
    }

    /// The frames so far are about to be written.
    pub(super) fn note_claims_written(&mut self) {
        for id in std::mem::take(&mut self.claiming) {
            self.feeds.get_mut(&id).into_iter().for_each(|feed| feed.claims.note_written());
        }
    }

    /// The frames that were last taken have been written to the connection.
    pub(in crate::client) fn frames_written(&mut self) {
        if std::mem::replace(&mut self.verdicts.written, self.verdicts.taken) < self.verdicts.taken {
            self.feeds.values_mut().filter(|feed| !feed.ready.is_empty()).for_each(Feed::wake);
        }
    }

    pub(super) fn feed_answer(&mut self, id: RequestId, answer: Answer) -> Result<()> {
        let Some(feed) = self.feeds.get_mut(&id) else { return Ok(()) };
        let is_recall = matches!(answer, Answer::Recalled);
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
            Answer::Claimed(_) => return Err(Error::Protocol("it grants what was not claimed".into())),
            Answer::Recalled => {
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
            other => feed.phase = Phase::Refused(Error::instead(other)),
        }
        if matches!(feed.phase, Phase::Withdrawn | Phase::Refused(_)) {
            feed.lose_offers();
        }
        feed.wake();
        if is_recall {
            self.tell(id, &Request::Resume);
        }
        self.tidy_feed(id);
        Ok(())
    }

    fn withdraw_feed(&mut self, id: RequestId) {
        if let Some(feed @ Feed { phase: Phase::Active | Phase::Pausing | Phase::Paused { .. }, .. }) =
            self.feeds.get_mut(&id)
        {
            feed.phase = Phase::Withdrawing;
            self.tell(id, &Request::Withdraw);
        }
    }

    pub(in crate::client) fn abandon_feed(&mut self, id: RequestId) {
        self.withdraw_feed(id);
        if let Some(feed) = self.feeds.get_mut(&id) {
            feed.abandoned = true;
            feed.wake();
            self.tidy_feed(id);
        }
    }

    /// Notes that the application has given a verdict on a lease.
    pub(in crate::client) fn let_go(&mut self, id: RequestId, lease: &Lease) {
        let Some(feed) = self.feeds.get_mut(&id) else { return };
        feed.last_verdict = self.verdicts.given;
        if feed.holding.remove(lease) {
            self.tidy_feed(id);
        }
    }

    /// Gives back what an abandoned feed has been sent, and drops the feed once it has no further use.
    fn tidy_feed(&mut self, id: RequestId) {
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
            self.gather(lease, Verdict::Release);
        }
    }

    /// Drops what the application has not seen: the agent delivers it again.
    pub(super) fn suspend_feeds(&mut self) {
        for id in self.feeds.keys().copied().collect::<Vec<_>>() {
            let feed = self.feed(id);
            (feed.credit, feed.byte_credit) = (0, 0);
            feed.has_rejoined = true;
            feed.lose_offers();
            let unseen = feed.take_unseen();
            // Only timed leases have outlived the connection.
            if feed.lease.is_some() {
                self.release(unseen);
            }
            self.tidy_feed(id);
        }
    }

    /// Offsets mean nothing at another site.
    pub(super) fn restart_peeks(&mut self) {
        for peek in self.feeds.values_mut().filter_map(|feed| feed.view.peek.as_mut()) {
            peek.seen.fill(0);
        }
    }

    pub(super) fn resume_feeds(&mut self) {
        let mut requests = Vec::new();
        // One that was refused has nothing to claim, and would make a deleted queue again.
        for (&id, feed) in self.feeds.iter_mut().filter(|(_, feed)| !matches!(feed.phase, Phase::Refused(_)))
        {
            requests.push((id, feed.request()));
            requests.extend(feed.sequel.clone().map(|sequel| (RequestId(0), sequel)));
            match feed.phase {
                Phase::Active | Phase::Paused { .. } => {}
                Phase::Pausing => requests.push((id, Request::Pause)),
                // One that has ended joins only to claim its leases.
                _ => requests.push((id, Request::Withdraw)),
            }
            feed.wake();
        }
        for (id, request) in requests {
            self.tell(id, &request);
        }
    }
}
