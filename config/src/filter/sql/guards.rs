//! Finds the guards of an SQL expression, from its comparisons of a field with constants.

use std::cmp::Ordering;

use super::term::{AT_LEAST, AT_MOST, Term};
use crate::filter::Guard;

/// The guards that a message must meet for `term` to evaluate to `truth`.
pub(super) fn required_for(term: &Term, truth: bool) -> Vec<Guard> {
    // A false AND needs only one false side, and a false OR needs both.
    let [and, or]: [Join; 2] =
        if truth { [Guard::both, Guard::either] } else { [Guard::either, Guard::both] };
    let compared = |left, orderings, right| Vec::from_iter(bound(left, orderings, right, truth));
    match term {
        Term::In(left, list) if truth => one_of(left, list).into_iter().collect(),
        Term::Compare(left, orderings, right) => compared(left, orderings, right),
        Term::Between(terms) => {
            let [middle, low, high] = &**terms;
            and(compared(middle, AT_LEAST, low), compared(middle, AT_MOST, high))
        }
        Term::Embedded(expression) if truth => expression.guards(),
        Term::Not(term) => required_for(term, !truth),
        Term::And(terms) => and(required_for(&terms[0], truth), required_for(&terms[1], truth)),
        Term::Or(terms) => or(required_for(&terms[0], truth), required_for(&terms[1], truth)),
        _ => Vec::new(),
    }
}

/// Combines the guards of an operator's two sides.
type Join = fn(Vec<Guard>, Vec<Guard>) -> Vec<Guard>;

/// The guard of `left IN (list)`.
fn one_of(left: &Term, list: &[Term]) -> Option<Guard> {
    let (field, list) = match (left, list) {
        (Term::Field(field), _) => (field, list),
        (_, [Term::Field(field)]) => (field, std::slice::from_ref(left)),
        _ => return None,
    };
    let mut keys = Vec::new();
    for item in list {
        let Term::Constant(constant) = item else { return None };
        keys.extend(constant.value().keys());
    }
    Some(Guard { field: field.clone(), keys, intervals: Vec::new() })
}

/// The guard for a comparison to give one of `orderings`, or to give another if `truth` is false.
fn bound(left: &Term, orderings: &[Ordering], right: &Term, truth: bool) -> Option<Guard> {
    let all = [Ordering::Less, Ordering::Equal, Ordering::Greater].into_iter();
    let allowed = all.filter(|ordering| orderings.contains(ordering) == truth);
    let (field, allowed, constant): (_, Vec<_>, _) = match (left, right) {
        (Term::Field(field), Term::Constant(constant)) => (field, allowed.collect(), constant),
        (Term::Constant(constant), Term::Field(field)) => {
            (field, allowed.map(Ordering::reverse).collect(), constant)
        }
        _ => return None,
    };
    Guard::bound(field, &allowed, &constant.value())
}
