//! Scheduling by priority and age. It decides which parcel a link sends next, which lane enters a full queue next, and
//! which message a queue delivers next.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use waypost_config::settings::Aging;
use waypost_mcl::Priority;
use waypost_routing::Time;

pub(crate) const LEVELS: usize = Priority::ALL.len();

/// For each priority, when its next message was born, if one is waiting.
type Heads = [Option<Time>; LEVELS];

/// Chooses among priorities.
///
/// A waiting message gains one priority level for each step of its age. After a long outage every message has aged to
/// the top, so aged priority alone would serve the oldest first, however urgent the others. Therefore only a fraction
/// of the turns go by aged priority, and the rest by the priority that the sender gave.
#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    /// The fraction of a turn that aged messages are owed.
    owed: f64,
}

impl Scheduler {
    /// Picks the priority to serve next.
    pub(crate) fn pick(&mut self, now: Time, aging: Aging, heads: Heads) -> Option<Priority> {
        let waiting = || Priority::ALL.into_iter().filter_map(|it| Some((it, heads[it.level()]?)));
        let (urgent, _) = waiting().next_back()?;
        let (aged, _) = waiting().max_by_key(|&(priority, born)| {
            let steps = now.since(born).as_micros() / aging.step.as_micros().max(1);
            let level = steps.saturating_add(priority.level() as u128).min(LEVELS as u128 - 1);
            (level, Reverse(born))
        })?;
        // The debt is cleared whenever both rules agree, so a new urgent message never pays for earlier turns.
        self.owed = if aged == urgent { 0.0 } else { self.owed + aging.share };
        if self.owed < 1.0 {
            return Some(urgent);
        }
        self.owed -= 1.0;
        Some(aged)
    }
}

/// A wait queue for each priority. A member that has had its turn leaves and rejoins at the back, so members of equal
/// priority take turns.
#[derive(Debug)]
pub(crate) struct Turns<T> {
    /// For each priority, the members and their birth times, by the number of the join that added them.
    levels: [BTreeMap<u64, (T, Time)>; LEVELS],
    places: BTreeMap<T, (Priority, u64)>,
    joins: u64,
    picker: Scheduler,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self { levels: Default::default(), places: BTreeMap::new(), joins: 0, picker: Scheduler::default() }
    }
}

impl<T: Ord + Clone> Turns<T> {
    /// Adds a member whose next message was born at `born`. A member that already waits at this priority keeps its
    /// place.
    pub(crate) fn join(&mut self, who: T, priority: Priority, born: Time) {
        if self.places.get(&who).is_none_or(|&(queued_at, _)| queued_at != priority) {
            self.leave(&who);
            self.joins += 1;
            self.levels[priority.level()].insert(self.joins, (who.clone(), born));
            self.places.insert(who, (priority, self.joins));
        }
    }

    pub(crate) fn leave(&mut self, who: &T) {
        if let Some((priority, place)) = self.places.remove(who) {
            self.levels[priority.level()].remove(&place);
        }
    }

    /// The lowest member that is not below `who`, in the order of `T`.
    pub(crate) fn at_or_above(&self, who: &T) -> Option<&T> {
        self.places.range(who..).next().map(|(who, _)| who)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// The member whose turn it is. That member stays in its wait queue until [`leave`](Self::leave) is called.
    pub(crate) fn next(&mut self, now: Time, aging: Aging) -> Option<T> {
        let heads = self.levels.each_ref().map(|level| level.values().next());
        let priority = self.picker.pick(now, aging, heads.map(|head| head.map(|&(_, born)| born)))?;
        heads[priority.level()].map(|(who, _)| who.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// The priorities of the arrivals in a published example, in which 1 is the most urgent.
    const ARRIVALS: &str = "5545543222 1525242223 2134424335 2113243531 4343415552 \
                            4433112325 1552331555 1354452421 4311233523 1112115415";

    fn turn(number: usize) -> Time {
        Time::ZERO + Duration::from_secs(number as u64)
    }

    /// Starts with `held` messages waiting. In each turn, one is served and the next arrives. Returns the priorities in
    /// the order served, and each message's wait.
    fn serve(held: usize, step: u64, share: f64) -> (String, Vec<usize>) {
        let digits: Vec<_> = ARRIVALS.bytes().filter(u8::is_ascii_digit).collect();
        let arrival = |index: usize| (index + 1).saturating_sub(held);
        let aging = Aging { step: Duration::from_secs(step), share };
        let (mut turns, mut order, mut waits) = (Turns::default(), String::new(), Vec::new());
        for now in 0..digits.len() {
            for index in (0..digits.len()).filter(|&index| arrival(index) == now) {
                // The messages that wait at the start arrived a microsecond apart.
                let born = turn(now) - Duration::from_micros((digits.len() - index) as u64);
                turns.join(index, Priority::ALL[usize::from(b'5' - digits[index])], born);
            }
            let index = turns.next(turn(now), aging).unwrap();
            turns.leave(&index);
            order.push(digits[index].into());
            waits.push(now - arrival(index));
        }
        (order, waits)
    }

    #[test]
    fn without_aging_the_published_order_is_served() {
        let published = "2122223222 3213442433 4211324343 1434341455 2443311232 \
                         5155233155 5135445242 1431123352 3111211541 5555555555";
        assert_eq!(serve(10, 1, 0.0).0, published.replace(' ', ""));
    }

    #[test]
    fn aging_cuts_the_longest_wait_and_leaves_the_mean() {
        for (held, longest) in [(10, [54, 20, 14]), (20, [83, 25, 20])] {
            let waits = [serve(held, 1, 0.0).1, serve(held, 5, 1.0).1, serve(held, 3, 1.0).1];
            assert_eq!(waits.each_ref().map(|waits| *waits.iter().max().unwrap()), longest);
            let totals = waits.map(|waits| waits.iter().sum::<usize>());
            assert_eq!(totals, [totals[0]; 3]);
        }
    }

    #[test]
    fn after_an_outage_urgent_messages_go_first_and_old_ones_get_a_quarter() {
        let (mut scheduler, now) = (Scheduler::default(), turn(86_400));
        let mut pick =
            |urgent| scheduler.pick(now, Aging::default(), [Some(turn(0)), None, None, None, urgent]);
        let (old, fresh) = (Some(Priority::VeryLow), Some(Priority::VeryHigh));
        assert_eq!([(); 7].map(|()| pick(None)), [old; 7]);
        assert_eq!([(); 8].map(|()| pick(Some(now))), [fresh, fresh, fresh, old, fresh, fresh, fresh, old]);
    }
}
