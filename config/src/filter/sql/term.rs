//! A type-checked SQL expression, and its evaluation on a message with SQL's three-valued logic.

use std::cmp::Ordering;

use super::like::Like;
use crate::filter::value::{Arithmetic, Number, Value};
use crate::filter::{Budget, Expression, Field, Guard, Subject, may_be};

pub(super) enum Term {
    Constant(Constant),
    Field(Field),
    /// An expression in another language.
    Embedded(Box<dyn Expression>),
    Arithmetic(Box<Term>, Arithmetic, Box<Term>),
    /// True if comparing the first term with the second gives one of these orderings.
    Compare(Box<Term>, &'static [Ordering], Box<Term>),
    /// `IN`. This also represents `=`, as a list of one item.
    In(Box<Term>, Vec<Term>),
    Between(Box<[Term; 3]>),
    Like(Box<Term>, Like),
    /// `IS TRUE` or `IS FALSE`. With `None`, `IS NULL`.
    Is(Box<Term>, Option<bool>),
    Not(Box<Term>),
    And(Box<[Term; 2]>),
    Or(Box<[Term; 2]>),
}

pub(super) enum Constant {
    Null,
    Bool(bool),
    Number(Number),
    Text(String),
}

impl Constant {
    pub(super) fn value(&self) -> Value<'_> {
        match self {
            Self::Null => Value::Null,
            Self::Bool(truth) => Value::Bool(*truth),
            Self::Number(number) => Value::Number(*number),
            Self::Text(text) => Value::Text(text),
        }
    }
}

impl Expression for Term {
    fn holds(&self, subject: &Subject, budget: &Budget) -> Option<bool> {
        match self {
            Self::Embedded(expression) => expression.holds(subject, budget),
            _ => self.value(subject, budget).truth(),
        }
    }

    fn value<'a>(&'a self, subject: &'a Subject, budget: &Budget) -> Value<'a> {
        let value = |term: &'a Self| term.value(subject, budget);
        let holds = |term: &Self| term.holds(subject, budget);
        let compares = |left: &Value, orderings: &[Ordering], right: &'a Self| {
            left.compare(&value(right), budget).map(|ordering| orderings.contains(&ordering))
        };
        match self {
            Self::Constant(constant) => constant.value(),
            Self::Field(field) => subject.get(field),
            Self::Embedded(expression) => expression.value(subject, budget),
            Self::Arithmetic(left, operation, right) => match (value(left), value(right)) {
                (Value::Null, _) | (_, Value::Null) => Value::Null,
                (left, right) => {
                    left.number().and_then(|left| left.apply(*operation, right.number()?)).into()
                }
            },
            Self::Compare(left, orderings, right) => compares(&value(left), orderings, right).into(),
            Self::In(left, list) => {
                let left = value(left);
                decide(true, list.iter().map(|item| compares(&left, &[Ordering::Equal], item))).into()
            }
            Self::Between(terms) => {
                let [middle, low, high] = &**terms;
                let middle = value(middle);
                decide(false, [compares(&middle, AT_LEAST, low), compares(&middle, AT_MOST, high)]).into()
            }
            Self::Like(term, like) => value(term).text().and_then(|text| like.matches(text, budget)).into(),
            Self::Is(term, wanted) => match value(term) {
                Value::Unknown => Value::Unknown,
                found if wanted.is_some() => Value::Bool(found.truth() == *wanted),
                found => Value::Bool(matches!(found, Value::Null)),
            },
            Self::Not(term) => holds(term).map(|truth| !truth).into(),
            Self::And(terms) => decide(false, terms.iter().map(holds)).into(),
            Self::Or(terms) => decide(true, terms.iter().map(holds)).into(),
        }
    }

    fn may_be(&self, truth: bool, subject: &Subject, budget: &Budget) -> bool {
        let side = |term: &Self| term.may_be(truth, subject, budget);
        match (self, truth) {
            (Self::Not(term), _) => term.may_be(!truth, subject, budget),
            (Self::And(terms), true) | (Self::Or(terms), false) => terms.iter().all(side),
            (Self::And(terms), false) | (Self::Or(terms), true) => terms.iter().any(side),
            _ => may_be(truth, subject, || self.holds(subject, budget)),
        }
    }

    fn guards(&self) -> Vec<Guard> {
        super::guards::required_for(self, true)
    }
}

pub(in crate::filter) const AT_LEAST: &[Ordering] = &[Ordering::Greater, Ordering::Equal];
pub(in crate::filter) const AT_MOST: &[Ordering] = &[Ordering::Less, Ordering::Equal];

/// SQL's OR if `decisive` is true, and AND if it is false. One decisive answer overrides any that are unknown.
pub(in crate::filter) fn decide(
    decisive: bool,
    answers: impl IntoIterator<Item = Option<bool>>,
) -> Option<bool> {
    let mut otherwise = Some(!decisive);
    for answer in answers {
        match answer {
            Some(answer) if answer == decisive => return Some(decisive),
            Some(_) => {}
            None => otherwise = None,
        }
    }
    otherwise
}
