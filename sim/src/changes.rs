//! [`Changes`], the history of one value over a run.

use std::time::Duration;

/// The times at which a value changed, each with the new value. Before the first, the value is its type's default.
#[derive(Clone, Debug, Default)]
pub(crate) struct Changes<T>(Vec<(Duration, T)>);

impl<T: Copy + Default + PartialEq> Changes<T> {
    /// Records the value from `now` on. No earlier call may have given a later time.
    pub(crate) fn set(&mut self, now: Duration, value: T) {
        self.0.pop_if(|(at, _)| *at == now);
        if self.at(now).0 != value {
            self.0.push((now, value));
        }
    }

    /// As [`set`](Self::set), but if the value was last given up less than `gap` ago, it counts as having held since.
    pub(crate) fn resume(&mut self, now: Duration, value: T, gap: Duration) {
        if matches!(self.0[..], [.., (_, earlier), (at, _)] if earlier == value && now - at < gap) {
            self.0.pop();
        }
        self.set(now, value);
    }

    /// The value at a time, and when it next changes.
    pub(crate) fn at(&self, time: Duration) -> (T, Option<Duration>) {
        let (past, future) = self.0.split_at(self.0.partition_point(|(at, _)| *at <= time));
        (past.last().map(|(_, value)| *value).unwrap_or_default(), future.first().map(|(at, _)| *at))
    }
}
