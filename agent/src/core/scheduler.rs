//! Who goes next: on a link, into a full queue, and out of a queue.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use waypost_config::settings::Aging;
use waypost_mcl::Priority;
use waypost_routing::Time;

pub(crate) const LEVELS: usize = Priority::ALL.len();

/// Chooses among priorities.
///
/// A waiting message gains a level for each step of its age. After a long outage all have aged to the top,
/// and going by that alone would serve the oldest first, whatever is urgent. So only a share of the turns go
/// by aged priority, and the rest by the sender's.
#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    /// The part of a turn that aged messages are owed.
    owed: f64,
}

impl Scheduler {
    /// The priority to serve, given when the next message of each was born.
    pub(crate) fn pick(
        &mut self,
        now: Time,
        aging: Aging,
        heads: [Option<Time>; LEVELS],
    ) -> Option<Priority> {
        let waiting =
            || Priority::ALL.into_iter().zip(heads).filter_map(|(priority, born)| Some((priority, born?)));
        let (urgent, _) = waiting().next_back()?;
        let (aged, _) = waiting().max_by_key(|&(priority, born)| {
            let steps = now.since(born).as_micros() / aging.step.as_micros().max(1);
            (steps.saturating_add(priority.level() as u128).min(LEVELS as u128 - 1), Reverse(born))
        })?;
        // Nothing is saved up while there is no contest, so a fresh urgent message never pays for the past.
        self.owed = if aged == urgent { 0.0 } else { self.owed + aging.share };
        if self.owed < 1.0 {
            return Some(urgent);
        }
        self.owed -= 1.0;
        Some(aged)
    }
}

/// A line for each priority. One that has had its turn joins again at the back, so equals share.
#[derive(Debug)]
pub(crate) struct Turns<T> {
    lines: [BTreeMap<u64, (T, Time)>; LEVELS],
    places: BTreeMap<T, (Priority, u64)>,
    joined: u64,
    scheduler: Scheduler,
}

impl<T> Default for Turns<T> {
    fn default() -> Self {
        Self {
            lines: Default::default(),
            places: BTreeMap::new(),
            joined: 0,
            scheduler: Scheduler::default(),
        }
    }
}

impl<T: Ord + Clone> Turns<T> {
    /// Joins with a message born at `born`. One that is in that line already keeps its place.
    pub(crate) fn join(&mut self, who: T, priority: Priority, born: Time) {
        if self.places.get(&who).is_none_or(|&(line, _)| line != priority) {
            self.leave(&who);
            self.joined += 1;
            self.lines[priority.level()].insert(self.joined, (who.clone(), born));
            self.places.insert(who, (priority, self.joined));
        }
    }

    pub(crate) fn leave(&mut self, who: &T) {
        if let Some((priority, place)) = self.places.remove(who) {
            self.lines[priority.level()].remove(&place);
        }
    }

    /// The lowest of those in line, from `who` up.
    pub(crate) fn at_or_above(&self, who: &T) -> Option<&T> {
        self.places.range(who..).next().map(|(who, _)| who)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Whose turn it is. It stays in line until it leaves.
    pub(crate) fn next(&mut self, now: Time, aging: Aging) -> Option<T> {
        let heads = self.lines.each_ref().map(|line| line.values().next());
        let priority = self.scheduler.pick(now, aging, heads.map(|head| head.map(|&(_, born)| born)))?;
        heads[priority.level()].map(|(who, _)| who.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// A published case, in which 1 is the most urgent.
    const ARRIVALS: &str = "5545543222 1525242223 2134424335 2113243531 4343415552 \
                            4433112325 1552331555 1354452421 4311233523 1112115415";

    fn turn(number: usize) -> Time {
        Time::ZERO + Duration::from_secs(number as u64)
    }

    /// Each turn one is served and the next arrives. Returns the order served, and every wait.
    fn serve(held: usize, step: u64, share: f64) -> (String, Vec<usize>) {
        let digits: Vec<_> = ARRIVALS.bytes().filter(u8::is_ascii_digit).collect();
        let arrival = |index: usize| (index + 1).saturating_sub(held);
        let aging = Aging { step: Duration::from_secs(step), share };
        let (mut turns, mut order, mut waits) = (Turns::default(), String::new(), Vec::new());
        for now in 0..digits.len() {
            for index in (0..digits.len()).filter(|&index| arrival(index) == now) {
                // Those that are there at the start came one after another, an instant apart.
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
    fn after_a_days_outage_the_urgent_goes_first_and_the_old_get_a_quarter() {
        let (mut scheduler, now) = (Scheduler::default(), turn(86_400));
        let mut pick =
            |urgent| scheduler.pick(now, Aging::default(), [Some(turn(0)), None, None, None, urgent]);
        let (old, fresh) = (Some(Priority::VeryLow), Some(Priority::VeryHigh));
        assert_eq!([(); 7].map(|()| pick(None)), [old; 7]);
        assert_eq!([(); 8].map(|()| pick(Some(now))), [fresh, fresh, fresh, old, fresh, fresh, fresh, old]);
    }
}
