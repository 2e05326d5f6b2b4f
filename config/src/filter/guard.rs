//! Guards: the values and ranges that a filter requires a field to have.
//!
//! An expression lists its guards, and the index files it under them. A guard may admit a message that the filter then
//! rejects, but it never excludes one that the filter is true of.

use std::cmp::Ordering;
use std::ops::Range;

use super::subject::{Field, Subject};
use super::value::{Key, Point, Value};

/// A requirement that a field has one of a few values, or lies in one of a few intervals.
pub(super) struct Guard {
    pub(super) field: Field,
    pub(super) keys: Vec<Key>,
    pub(super) intervals: Vec<Interval>,
}

impl Guard {
    /// Requires that comparing `field` with `constant` gives one of `orderings`. Returns `None` if that bounds the
    /// field on neither side, or if the constant is neither a number nor text.
    pub(super) fn bound(field: &Field, orderings: &[Ordering], constant: &Value) -> Option<Self> {
        let point = constant.points().next()?;
        let low = if orderings.contains(&Ordering::Less) { point.lowest() } else { point };
        let high = if orderings.contains(&Ordering::Greater) { point.highest() } else { point };
        let intervals = vec![Interval { low, high }];
        (low == point || high == point).then(|| Self { field: field.clone(), keys: Vec::new(), intervals })
    }

    /// The guards of a condition that needs both sides. Two bounds on one field become one interval.
    pub(super) fn both(mut left: Vec<Self>, right: Vec<Self>) -> Vec<Self> {
        for guard in right {
            if !left.iter_mut().any(|other| other.narrow(&guard)) {
                left.push(guard);
            }
        }
        left
    }

    /// The guards of a condition that needs either side. A field is guarded only if both sides guard it.
    pub(super) fn either(left: Vec<Self>, right: Vec<Self>) -> Vec<Self> {
        let widen = |mut guard: Self| {
            let other = right.iter().find(|other| other.field == guard.field)?;
            guard.keys.extend(&other.keys);
            guard.intervals.extend(&other.intervals);
            Some(guard)
        };
        left.into_iter().filter_map(widen).collect()
    }

    /// Intersects this guard with `other`, if each is one interval of the same field. Returns whether it did.
    ///
    /// Intervals that do not overlap stay apart, since a header may lie in one as a number and in the other as text.
    fn narrow(&mut self, other: &Self) -> bool {
        let ([ours], [theirs]) = (&mut self.intervals[..], &other.intervals[..]) else { return false };
        let overlap = Interval { low: ours.low.max(theirs.low), high: ours.high.min(theirs.high) };
        let are_only_intervals = self.keys.is_empty() && other.keys.is_empty();
        let narrows = self.field == other.field && are_only_intervals && overlap.low <= overlap.high;
        if narrows {
            *ours = overlap;
        }
        narrows
    }

    /// The number of values and intervals.
    pub(super) fn choices(&self) -> usize {
        self.keys.len() + self.intervals.len()
    }

    /// Whether `subject` meets the guard, or might if its body could be read.
    pub(super) fn admits(&self, subject: &Subject) -> bool {
        subject.try_get(&self.field).is_none_or(|value| {
            value.keys().any(|key| self.keys.contains(&key))
                || value.points().any(|point| self.intervals.iter().any(|it| it.contains(point)))
        })
    }
}

/// The points from `low` to `high`. Both are included even for `<` and `>`, because unequal values may share a point.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Interval {
    low: Point,
    high: Point,
}

/// A place just beside a point, with which a closed interval can be written as a half-open range.
pub(super) type Edge = (Point, Side);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Below,
    Above,
}

impl Interval {
    pub(super) fn at(point: Point) -> Self {
        Self { low: point, high: point }
    }

    fn contains(&self, point: Point) -> bool {
        (self.low..=self.high).contains(&point)
    }

    pub(super) fn is_one_sided(&self) -> bool {
        self.low == self.low.lowest() || self.high == self.high.highest()
    }

    pub(super) fn edges(&self) -> Range<Edge> {
        (self.low, Side::Below)..(self.high, Side::Above)
    }
}
