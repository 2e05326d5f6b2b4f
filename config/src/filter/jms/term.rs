//! Evaluates a JMS selector. Unlike in other filters, a string never counts as a number, a comparison of unlike types is
//! false and not unknown, and arithmetic is Java's.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::time::UNIX_EPOCH;

use waypost_mcl::headers::{CORRELATION_ID, MESSAGE_ID, amqp};

use super::{EQUAL, UNEQUAL};
use crate::filter::sql::{AT_LEAST, AT_MOST, Like, decide};
use crate::filter::value::{Arithmetic, BYTES_PER_STEP, Value};
use crate::filter::{Budget, Expression, Field, Guard, Subject};

pub(super) enum Term {
    Constant(Typed<'static>),
    Identifier(String),
    Arithmetic(Arithmetic, Box<[Term; 2]>),
    /// True if comparing the first term with the second gives one of these orderings.
    Compare(&'static [Ordering], Box<[Term; 2]>),
    Between {
        terms: Box<[Term; 3]>,
        is_negated: bool,
    },
    In(Box<Term>, Vec<String>),
    Like(Box<Term>, Like),
    IsNull(Box<Term>),
    Not(Box<Term>),
    And(Box<[Term; 2]>),
    Or(Box<[Term; 2]>),
}

pub(super) enum Typed<'a> {
    /// A missing property, or SQL's unknown.
    Null,
    Bool(bool),
    Exact(i64),
    Approximate(f64),
    Text(Cow<'a, str>),
    /// The result of arithmetic on something that is no number. Every comparison with it is false.
    Mismatch,
}

impl Typed<'_> {
    fn approximate(&self) -> Option<f64> {
        match *self {
            Self::Exact(number) => Some(number as f64),
            Self::Approximate(number) => Some(number),
            _ => None,
        }
    }

    fn compare(&self, orderings: &[Ordering], other: &Self) -> Option<bool> {
        let is_equality = orderings == EQUAL || orderings == UNEQUAL;
        let ordering = match (self, other) {
            (Self::Null, _) | (_, Self::Null) => return None,
            (Self::Exact(left), Self::Exact(right)) => Some(left.cmp(right)),
            (Self::Bool(left), Self::Bool(right)) if is_equality => Some(left.cmp(right)),
            (Self::Text(left), Self::Text(right)) if is_equality => Some(left.cmp(right)),
            _ => match self.approximate().zip(other.approximate()) {
                Some((left, right)) if left.is_nan() || right.is_nan() => return Some(orderings == UNEQUAL),
                numbers => numbers.and_then(|(left, right)| left.partial_cmp(&right)),
            },
        };
        Some(ordering.is_some_and(|ordering| orderings.contains(&ordering)))
    }

    fn apply(&self, operation: Arithmetic, other: &Self) -> Typed<'static> {
        match (self, other, self.approximate().zip(other.approximate())) {
            (Self::Null, ..) | (_, Self::Null, _) => Typed::Null,
            (&Self::Exact(left), &Self::Exact(right), _) => Typed::Exact(match operation {
                Arithmetic::Add => left.wrapping_add(right),
                Arithmetic::Subtract => left.wrapping_sub(right),
                Arithmetic::Multiply => left.wrapping_mul(right),
                _ if right == 0 => return Typed::Null,
                Arithmetic::Divide => left.wrapping_div(right),
                Arithmetic::Remainder => left.wrapping_rem(right),
            }),
            (.., Some((left, right))) => Typed::Approximate(operation.of_floats(left, right)),
            (.., None) => Typed::Mismatch,
        }
    }

    /// Applies a test for strings, which is false for any other type.
    fn test(&self, test: impl FnOnce(&str) -> Option<bool>) -> Option<bool> {
        match self {
            Self::Null => None,
            Self::Text(text) => test(text),
            _ => Some(false),
        }
    }
}

/// The header that an identifier stands for, if its value is simply that header's.
fn header_of(identifier: &str) -> Option<&str> {
    match identifier {
        "JMSType" => Some(amqp::SUBJECT),
        "JMSMessageID" | "JMSCorrelationID" | "JMSPriority" | "JMSTimestamp" | "JMSDeliveryMode"
        | "JMSXGroupID" | "JMSXGroupSeq" => None,
        property => Some(property),
    }
}

/// The value of an identifier, as a JMS client would find it in the delivered message.
fn look_up<'a>(identifier: &str, subject: &'a Subject) -> Option<Typed<'a>> {
    let (content, stamp) = (subject.content, subject.stamp.as_ref());
    let unless_from_amqp = stamp.filter(|_| content.header(amqp::BODY).is_none());
    Some(match identifier {
        "JMSMessageID" => Typed::Text(match content.header(MESSAGE_ID) {
            Some(id) if id.starts_with("ID:") => id.into(),
            Some(id) => format!("ID:AMQP_NO_PREFIX:{id}").into(),
            None => format!("ID:{}", unless_from_amqp?.id).into(),
        }),
        "JMSCorrelationID" => Typed::Text(match content.header(CORRELATION_ID) {
            Some(id) => id.into(),
            None => format!("ID:{}", stamp?.request?).into(),
        }),
        "JMSPriority" => Typed::Exact(amqp::priority(content, subject.priority).min(9).into()),
        "JMSTimestamp" => {
            let time = content.event_time.or(unless_from_amqp.map(|it| it.sent))?;
            Typed::Exact(time.duration_since(UNIX_EPOCH).ok()?.as_millis() as i64)
        }
        "JMSDeliveryMode" if content.header(amqp::DURABLE) == Some("false") => {
            Typed::Text("NON_PERSISTENT".into())
        }
        "JMSDeliveryMode" => Typed::Text("PERSISTENT".into()),
        "JMSXGroupID" => {
            Typed::Text(content.header(amqp::GROUP_ID).or(stamp.and_then(|it| it.order_key))?.into())
        }
        "JMSXGroupSeq" => Typed::Exact(content.header(amqp::GROUP_SEQUENCE)?.parse().ok()?),
        _ => {
            let name = header_of(identifier)?;
            let text = content.header(name)?;
            let typed = match amqp::type_of(content, name) {
                "null" => Some(Typed::Null),
                "string" | "symbol" => None,
                "boolean" => text.parse().ok().map(Typed::Bool),
                "float" => text.parse::<f32>().ok().map(|it| Typed::Approximate(it.into())),
                "double" => text.parse().ok().map(Typed::Approximate),
                _ => text.parse().ok().map(Typed::Exact),
            };
            typed.unwrap_or(Typed::Text(text.into()))
        }
    })
}

impl Term {
    fn evaluate<'a>(&'a self, subject: &'a Subject, budget: &Budget) -> Typed<'a> {
        let value = |term: &'a Self| term.evaluate(subject, budget);
        let holds = |term: &Self| term.holds(subject, budget);
        let truth = match self {
            Self::Constant(Typed::Text(text)) => return Typed::Text(Cow::Borrowed(text)),
            &Self::Constant(Typed::Exact(number)) => return Typed::Exact(number),
            &Self::Constant(Typed::Approximate(number)) => return Typed::Approximate(number),
            &Self::Constant(Typed::Bool(truth)) => Some(truth),
            Self::Constant(_) => None,
            Self::Identifier(name) => {
                budget.spend((subject.size() - subject.content.body.len()) / BYTES_PER_STEP);
                return look_up(name, subject).unwrap_or(Typed::Null);
            }
            Self::Arithmetic(operation, terms) => {
                return value(&terms[0]).apply(*operation, &value(&terms[1]));
            }
            Self::Compare(orderings, terms) => value(&terms[0]).compare(orderings, &value(&terms[1])),
            Self::Between { terms, is_negated } => {
                let [middle, low, high] = terms.each_ref().map(value);
                let [to_low, to_high] = if *is_negated {
                    [&[Ordering::Less][..], &[Ordering::Greater]]
                } else {
                    [AT_LEAST, AT_MOST]
                };
                decide(*is_negated, [middle.compare(to_low, &low), middle.compare(to_high, &high)])
            }
            Self::In(term, strings) => value(term).test(|text| Some(strings.iter().any(|it| it == text))),
            Self::Like(term, like) => value(term).test(|text| like.matches(text, budget)),
            Self::IsNull(term) => Some(matches!(value(term), Typed::Null)),
            Self::Not(term) => holds(term).map(|truth| !truth),
            Self::And(terms) => decide(false, terms.iter().map(holds)),
            Self::Or(terms) => decide(true, terms.iter().map(holds)),
        };
        truth.map_or(Typed::Null, Typed::Bool)
    }

    /// The guard for this term to be one of some strings, if it stands for a header.
    fn one_of<'a>(&self, strings: impl IntoIterator<Item = &'a str>) -> Vec<Guard> {
        let Self::Identifier(name) = self else { return Vec::new() };
        let keys = strings.into_iter().flat_map(|text| Value::Text(text).keys()).collect();
        Vec::from_iter(header_of(name).map(|name| Guard {
            field: Field::Header(name.into()),
            keys,
            intervals: Vec::new(),
        }))
    }
}

impl Expression for Term {
    fn holds(&self, subject: &Subject, budget: &Budget) -> Option<bool> {
        if let Typed::Bool(truth) = self.evaluate(subject, budget) { Some(truth) } else { None }
    }

    fn value<'a>(&'a self, subject: &'a Subject, budget: &Budget) -> Value<'a> {
        self.holds(subject, budget).into()
    }

    fn guards(&self) -> Vec<Guard> {
        match self {
            Self::Compare(orderings, terms) if *orderings == EQUAL => match &**terms {
                [term, Self::Constant(Typed::Text(text))] | [Self::Constant(Typed::Text(text)), term] => {
                    term.one_of([&**text])
                }
                _ => Vec::new(),
            },
            Self::In(term, strings) => term.one_of(strings.iter().map(String::as_str)),
            Self::And(terms) => Guard::both(terms[0].guards(), terms[1].guards()),
            Self::Or(terms) => Guard::either(terms[0].guards(), terms[1].guards()),
            _ => Vec::new(),
        }
    }
}
