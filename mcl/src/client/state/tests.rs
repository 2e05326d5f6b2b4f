//! Tests what the client writes when its connection breaks at moments that are hard to arrange with a real agent.

use std::task::{Poll, Waker};

use waypost_routing::Epoch;

use super::*;
use crate::protocol::{Batch, Verdict, View};
use crate::{Content, Lease, Message, MessageId, Options, Place, Priority};

fn batch(pipeline: Option<u64>, messages: usize) -> Request {
    let messages = vec![Content::from("x"); messages];
    Request::Send(Batch {
        to: "q@hq".parse().unwrap(),
        options: Options::default(),
        pipeline,
        messages,
        dedup_ids: Vec::new(),
    })
}

fn id(counter: u64) -> MessageId {
    MessageId::new("shop".parse().unwrap(), Epoch::from_bits(1), counter)
}

fn accepted(offset: u32, count: u32) -> Answer {
    Answer::Accepted { offset, count, first: id(offset.into()) }
}

fn lease(offset: u64) -> Lease {
    Lease::new(
        Place { queue: "q".parse().unwrap(), priority: Priority::Normal, offset },
        Epoch::from_bits(1),
        1,
    )
}

fn messages(offsets: std::ops::Range<u64>) -> Vec<(Lease, Message)> {
    offsets.map(|at| (lease(at), Message::new(id(at), Priority::Normal, "x".into()))).collect()
}

fn delivered(offsets: std::ops::Range<u64>) -> Answer {
    Answer::Delivered(messages(offsets))
}

impl State {
    fn written(&mut self) -> Vec<Request> {
        self.take_frames()
            .iter()
            .map(|frame| wire::decode::<(RequestId, Request)>(frame).unwrap().1)
            .collect()
    }

    fn reconnect(&mut self) -> Vec<Request> {
        self.lost();
        self.reconnected();
        self.written()
    }

    fn pull(&mut self, feed: RequestId, wanted: usize) -> Option<Lease> {
        match self.next_in_feed(feed, wanted, Waker::noop()).unwrap() {
            Poll::Ready(Some((lease, _))) => Some(lease),
            _ => None,
        }
    }

    /// A state with one consumer, to which the agent has delivered this many messages.
    fn with_deliveries(messages: u64) -> (Self, RequestId) {
        let mut state = Self::default();
        let feed = state.consume("q".parse().unwrap(), None, View::default()).unwrap();
        assert_eq!(state.pull(feed, 4), None);
        state.answer(feed, delivered(0..messages)).unwrap();
        state.written();
        (state, feed)
    }
}

#[test]
fn a_batch_that_is_answered_twice_is_accepted_once() {
    let mut state = State::default();
    let (send, mut answers) = state.ask(&batch(None, 5)).unwrap();
    state.answer(send, accepted(0, 2)).unwrap();

    assert_eq!(state.reconnect(), [batch(None, 5)]);
    state.answer(send, accepted(0, 1)).unwrap();
    state.answer(send, accepted(1, 4)).unwrap();

    assert_eq!(answers.try_recv(), Ok(accepted(0, 2)));
    assert_eq!(answers.try_recv(), Ok(accepted(2, 3)));
    assert_eq!(state.reconnect(), []);
    state.close();
    assert_eq!(state.written(), [Request::Forget(vec![send])]);
}

#[test]
fn a_refused_pipeline_stays_broken_on_the_next_connection() {
    let mut state = State::default();
    let [(first, _first), (_, _second)] = [1, 2].map(|size| state.ask(&batch(Some(7), size)).unwrap());
    let _other = state.ask(&batch(Some(8), 3)).unwrap();
    state.answer(first, Answer::Refused(Refusal::TooManyQueues(1))).unwrap();

    let sends: Vec<_> = state.reconnect().into_iter().filter(|it| matches!(it, Request::Send(_))).collect();
    assert_eq!(sends, [batch(Some(8), 3)]);
    assert!(matches!(state.ask(&batch(Some(7), 1)), Err(Error::Refused(Refusal::PipelineBroken))));
}

#[test]
fn timeout_while_disconnected_says_whether_the_message_may_be_stored() {
    let mut state = State::default();
    let (before, _before) = state.ask(&batch(None, 1)).unwrap();
    state.lost();
    let (after, _after) = state.ask(&batch(None, 1)).unwrap();

    assert!(matches!(state.withdraw(before), Err(Error::OutcomeUnknown)));
    assert!(matches!(state.withdraw(after), Err(Error::AgentAway)));
    state.reconnected();
    assert_eq!(state.written(), []);
}

#[test]
fn reconnection_repeats_a_transaction_but_not_a_best_effort_batch() {
    let mut state = State::default();
    let Request::Send(mut best_effort) = batch(None, 1) else { unreachable!() };
    best_effort.options.qos = Some(Qos::BestEffort);
    let (send, answers) = state.ask(&Request::Send(best_effort)).unwrap();
    let request = Request::Transaction { verdicts: vec![(lease(0), Verdict::Ack)], sends: Vec::new() };
    let (commit, _answers) = state.ask(&request).unwrap();

    assert_eq!(state.reconnect(), [request, Request::Forget(vec![send])]);
    assert!(answers.is_closed() && matches!(state.why_unanswered(send), Error::OutcomeUnknown));
    state.answer(commit, Answer::Transacted(Vec::new())).unwrap();
    state.close();
    assert_eq!(state.written(), [Request::Forget(vec![commit])]);
}

#[test]
fn consumer_rejoins_after_its_verdicts_and_reclaims_only_unsettled_leases() {
    let (mut state, feed) = State::with_deliveries(4);
    assert_eq!([state.pull(feed, 4), state.pull(feed, 3)], [Some(lease(0)), Some(lease(1))]);
    state.lost();
    state.note_settled(feed, &lease(0));
    state.settle(lease(0), Verdict::Ack).unwrap();
    state.reconnected();

    assert_eq!(state.pull(feed, 2), None);
    let rejoin = Request::Consume {
        queue: "q".parse().unwrap(),
        lease: None,
        holding: vec![lease(1)],
        view: View::default(),
    };
    assert_eq!(
        state.written(),
        [
            Request::Settle(vec![(lease(0), Verdict::Ack)]),
            rejoin,
            Request::Prefetch { messages: 2, bytes: 8 << 20 }
        ]
    );
}

#[test]
fn dropped_consumer_releases_prefetched_and_in_flight_messages() {
    let (mut state, feed) = State::with_deliveries(1);
    state.abandon_feed(feed);
    state.answer(feed, delivered(1..2)).unwrap();
    state.answer(feed, Answer::Withdrawn).unwrap();

    let released = vec![(lease(0), Verdict::Release), (lease(1), Verdict::Release)];
    assert_eq!(state.written(), [Request::Withdraw, Request::Settle(released)]);
    assert!(state.feeds.is_empty());
}

#[test]
fn peek_resumes_after_the_last_seen_message_and_releases_nothing() {
    let mut state = State::default();
    let view = View { filter: None, peek: Some(Default::default()) };
    let feed = state.consume("q".parse().unwrap(), None, view).unwrap();
    assert_eq!(state.pull(feed, 4), None);
    state.answer(feed, delivered(0..4)).unwrap();
    assert_eq!([state.pull(feed, 4), state.pull(feed, 3)], [Some(lease(0)), Some(lease(1))]);

    let [Request::Consume { holding, view, .. }] = &state.reconnect()[..] else {
        panic!("expected only a Consume")
    };
    assert_eq!((holding.len(), view.peek.as_ref().unwrap().seen), (0, [0, 0, 2, 0, 0]));
}

#[test]
fn an_offer_reaches_the_application_only_once_its_claim_is_granted() {
    let (mut state, feed) = State::with_deliveries(0);
    state.answer(feed, Answer::Offered(messages(0..4))).unwrap();
    assert_eq!((state.pull(feed, 4), state.written()), (None, vec![Request::Claim(1)]));
    state.answer(feed, Answer::Claimed(1)).unwrap();
    assert_eq!([state.pull(feed, 4), state.pull(feed, 4)], [Some(lease(0)), None]);
    assert!(matches!(state.written()[..], [Request::Claim(_)]));

    // The agent takes back its offers before that claim arrives.
    state.answer(feed, Answer::Reset).unwrap();
    assert_eq!(state.pull(feed, 4), None);
    assert_eq!(state.written(), [Request::Resume, Request::Prefetch { messages: 4, bytes: 8 << 20 }]);

    state.answer(feed, Answer::Offered(messages(4..6))).unwrap();
    state.abandon_feed(feed);
    state.answer(feed, Answer::Withdrawn).unwrap();
    assert_eq!(state.written(), [Request::Withdraw], "the agent takes offers back by itself");
}

#[test]
fn redelivery_waits_until_earlier_verdicts_are_written() {
    let (mut state, feed) = State::with_deliveries(1);
    let repeat = Lease::new(lease(1).place().clone(), lease(1).entered(), 2);
    state.answer(feed, Answer::Delivered(vec![(repeat.clone(), messages(1..2).remove(0).1)])).unwrap();
    assert_eq!(state.pull(feed, 4), Some(lease(0)));
    state.settle(lease(0), Verdict::Ack).unwrap();
    state.note_settled(feed, &lease(0));

    assert_eq!(state.pull(feed, 4), None);
    state.written();
    state.frames_written();
    assert_eq!(state.pull(feed, 4), Some(repeat));
}

#[test]
fn verdicts_share_frames() {
    let mut state = State::default();
    for offset in 0..=BATCH as u64 {
        state.settle(lease(offset), Verdict::Ack).unwrap();
    }
    assert_eq!(state.written().len(), 2);
}

#[test]
fn answer_for_more_than_was_requested_is_a_protocol_error() {
    let (mut state, feed) = State::with_deliveries(4);
    let (send, _answers) = state.ask(&batch(None, 2)).unwrap();
    assert!(state.answer(send, accepted(1, 1)).is_err());
    assert!(state.answer(send, accepted(0, 3)).is_err());
    assert!(state.answer(feed, delivered(4..5)).is_err());
}
