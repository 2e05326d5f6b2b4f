//! A queue's consumers, and what one of them is given in a turn.

use std::collections::BTreeMap;

use waypost_config::filter::Filter;
use waypost_mcl::protocol::View;
use waypost_mcl::{Lease, Message, QueueName, Refusal};
use waypost_routing::Time;

use super::holds::{Hold, Holder, SeatId};
use super::scan::{Scan, Search};
use super::{Queues, groups};
use crate::core::context::Context;
use crate::core::store::Result;

/// The bytes whose reading counts as one step of a search.
const STEP_BYTES: usize = 256;

/// One delivery in the making.
pub(crate) struct Turn {
    /// What it may still hold. It stops at the first message that reaches `bytes`.
    pub(super) messages: usize,
    pub(super) bytes: usize,
    pub(super) hold: Hold,
    pub(super) holder: Holder,
    steps: usize,
    given: Vec<(Lease, Message)>,
}

impl Turn {
    pub(crate) fn new(cx: &Context, messages: usize, bytes: usize, hold: Hold, holder: Holder) -> Self {
        Self { messages, bytes, hold, holder, steps: cx.settings.limits.search_steps, given: Vec::new() }
    }

    pub(super) fn give(&mut self, lease: Lease, message: Message) {
        self.messages -= 1;
        self.bytes = self.bytes.saturating_sub(message.content.size());
        self.given.push((lease, message));
    }

    /// A message has been looked at, and so many of its bytes.
    pub(super) fn spend(&mut self, bytes: usize) {
        self.steps = self.steps.saturating_sub(1 + bytes / STEP_BYTES);
    }

    /// More bytes of a message have been looked at.
    pub(super) fn spend_bytes(&mut self, bytes: usize) {
        self.steps = self.steps.saturating_sub(bytes / STEP_BYTES);
    }

    /// Ends the turn before the end of the queue. The consumer gets another soon.
    pub(super) fn cut_short(&mut self) {
        self.steps = 0;
    }

    pub(super) fn is_spent(&self) -> bool {
        self.steps == 0
    }

    pub(super) fn is_over(&self) -> bool {
        self.messages == 0 || self.bytes == 0 || self.is_spent()
    }
}

/// A consumer's place at a queue.
pub(crate) struct Seat {
    pub(crate) id: SeatId,
    /// The queue's true name.
    pub(crate) queue: QueueName,
    /// The number of its search, if it filters or peeks.
    scan: Option<u64>,
    /// What the consumer asked for, and what that stood for: a name, and whether it was a stream's.
    asked: Box<(QueueName, View)>,
    meaning: (QueueName, bool),
}

impl Seat {
    /// Whether it takes whatever is next.
    pub(crate) fn is_plain(&self) -> bool {
        self.scan.is_none()
    }
}

/// The consumers of one queue. They outlast it, for its next message makes it again.
#[derive(Default)]
pub(super) struct Audience {
    pub(super) plain: usize,
    pub(super) scans: BTreeMap<u64, Scan>,
    pub(super) silent: BTreeMap<SeatId, Silence>,
}

/// A consumer that has not answered a recall.
pub(crate) struct Silence {
    /// When it was last heard of, and when it was recalled, on the running time.
    pub(crate) since: Time,
    pub(crate) recalled: Time,
    pub(crate) holder: Holder,
    /// The offers that were taken back from it.
    pub(crate) taken_back: u64,
}

impl Queues {
    /// Seats a consumer, and makes its queue or group if need be.
    pub(crate) fn join(
        &mut self,
        cx: &mut Context,
        name: &QueueName,
        view: View,
    ) -> Result<std::result::Result<Seat, Refusal>> {
        let filter = match view.filter.as_ref().map(|text| text.parse::<Filter>()).transpose() {
            Ok(filter) => filter,
            Err(bad) => return Ok(Err(bad.into())),
        };
        let joined = match &view.peek {
            Some(peek) => self.open_to_peek(cx, name, filter, peek)?.map(|(queue, scan)| (queue, Some(scan))),
            None => self.open(cx, name).map(|queue| (queue, filter.map(|it| Scan::new(Some(it), None)))),
        };
        Ok(joined.map(|(queue, scan)| {
            self.deserted.clear(&queue);
            let audience = self.audiences.entry(queue.clone()).or_default();
            audience.plain += usize::from(scan.is_none());
            let scan = scan.map(|scan| {
                let number = audience.scans.last_key_value().map_or(0, |(last, _)| last + 1);
                audience.scans.insert(number, scan);
                number
            });
            self.last_seat.0 += 1;
            Seat {
                id: self.last_seat,
                queue,
                scan,
                meaning: self.meaning(cx, name),
                asked: Box::new((name.clone(), view)),
            }
        }))
    }

    fn meaning(&self, cx: &Context, asked: &QueueName) -> (QueueName, bool) {
        let name = groups::queue_of(&self.find(cx, asked));
        let is_stream = self.streams.contains_key(&name.without_group());
        (name, is_stream)
    }

    /// What to join in its place, if the settings have given a consumer's name another meaning.
    pub(crate) fn displaced(&self, cx: &Context, seat: &Seat) -> Option<(QueueName, View)> {
        let (name, mut view) = (*seat.asked).clone();
        // The offsets that it had seen were another queue's.
        view.peek.iter_mut().for_each(|peek| peek.seen = Default::default());
        (self.meaning(cx, &name) != seat.meaning).then_some((name, view))
    }

    pub(crate) fn leave(&mut self, cx: &Context, seat: &Seat) {
        let audience = self.audiences.get_mut(&seat.queue).expect("a seat is in its audience");
        audience.silent.remove(&seat.id);
        match seat.scan {
            Some(number) => drop(audience.scans.remove(&number)),
            None => audience.plain -= 1,
        }
        if audience.plain == 0 && audience.scans.is_empty() {
            self.audiences.remove(&seat.queue);
            self.note_desertion(cx, &seat.queue);
        }
    }

    /// Notes for `doctor` that a consumer has been recalled, or with `None` that it has answered.
    pub(crate) fn set_silence(&mut self, seat: &Seat, silence: Option<Silence>) {
        let audience = self.audiences.get_mut(&seat.queue).expect("a seat is in its audience");
        match silence {
            Some(silence) => audience.silent.insert(seat.id, silence),
            None => audience.silent.remove(&seat.id),
        };
    }

    /// How many of a queue's messages a holder has.
    pub(crate) fn held_by(&self, name: &QueueName, holder: Holder) -> usize {
        self.queues.get(name).and_then(|queue| queue.holds.holdings.get(&holder)).map_or(0, |it| it.count)
    }

    /// Whether a holder must settle the suspects that it has before it gets more. If so, the queue is stirred when the
    /// trial ends.
    pub(crate) fn is_on_trial(&mut self, cx: &Context, name: &QueueName, holder: Holder) -> bool {
        let holding = self.queues.get(name).and_then(|queue| queue.holds.holdings.get(&holder));
        let ends = holding.and_then(|holding| holding.trial_ends).filter(|&ends| ends > cx.now);
        ends.inspect(|&ends| self.trials.bring_forward(name.clone(), ends)).is_some()
    }

    /// Leaves the rest of a queue's deliveries for the next round.
    pub(crate) fn postpone(&mut self, name: &QueueName) {
        self.stirred.remove(name);
        self.unfinished.insert(name.clone());
    }

    /// Whether any of the queue's consumers filters or peeks.
    pub(crate) fn has_searches(&self, name: &QueueName) -> bool {
        self.audiences.get(name).is_some_and(|audience| !audience.scans.is_empty())
    }

    /// Whether a consumer's last turn left off before the end of the queue. It gets another soon.
    pub(crate) fn is_searching(&self, name: &QueueName) -> bool {
        self.unfinished.contains(name) || self.returning.contains(name)
    }

    /// Gives a consumer its next messages. A group draws from its stream only when it has none to give.
    pub(crate) fn serve(
        &mut self,
        cx: &mut Context,
        seat: &Seat,
        mut turn: Turn,
    ) -> Result<Vec<(Lease, Message)>> {
        let name = &seat.queue;
        let mut has_more = false;
        while let Some(queue) = self.queues.get_mut(name).filter(|queue| queue.returns.is_empty()) {
            let audience = self.audiences.get_mut(name).expect("a seat is in its audience");
            let is_shared = !audience.scans.is_empty() && audience.plain + audience.scans.len() > 1;
            match seat.scan.and_then(|number| audience.scans.get_mut(&number)) {
                Some(scan @ Scan { in_log: Some(_), .. }) => {
                    self.streams[name].peek(cx, scan, &mut turn)?;
                    break;
                }
                Some(scan) => Search { queue, scan, turn: &mut turn, owed: 0 }.run(cx)?,
                None => queue.lease(cx, &mut turn)?,
            }
            has_more |= self.wrap_up(cx, name)?;
            if turn.is_over() || !self.draw(cx, name, &mut turn)? {
                break;
            }
            // What it has drawn may be for a consumer whose turn is past.
            has_more |= is_shared;
        }
        self.stirred.remove(name);
        if has_more || turn.is_spent() {
            self.unfinished.insert(name.clone());
        }
        Ok(turn.given)
    }
}
