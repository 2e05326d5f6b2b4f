//! Filters on messages, and the index that finds the subscriptions that want a publication.
//!
//! Filters come from other sites and run on the core's thread, over bodies that may hold anything. So their
//! size is limited when they are parsed, and their work when they run. `docs/filters.md` is the reference.

mod budget;
mod index;
mod sql;
mod subject;
#[cfg(test)]
mod tests;
mod value;
mod xpath;

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use waypost_mcl::BadFilter;
use waypost_mcl::limits::FILTER;

use self::budget::Budget;
pub use self::index::Index;
use self::subject::Field;
pub use self::subject::Subject;
use self::value::{Key, Value};
use crate::spelling::nearest;

/// How deep brackets may nest, in either language. The parsers recurse, so deeper is refused.
const NESTING: usize = 16;

/// An expression that has been parsed, in any language. Whatever work grows with the message is paid for
/// from `budget`; once that is spent, the answer is ignored.
trait Expression: Send + Sync {
    /// Whether it is true of `subject`, if that can be told.
    fn holds(&self, subject: &Subject, budget: &Budget) -> Option<bool>;

    /// What it yields, for another expression to compare.
    fn value<'a>(&'a self, subject: &'a Subject, budget: &Budget) -> Value<'a>;

    /// Whether it could come out as `truth`, were all of the message readable.
    fn may_be(&self, truth: bool, subject: &Subject, budget: &Budget) -> bool {
        may_be(truth, subject, || self.holds(subject, budget))
    }

    /// What must be so for it to hold. Leaving one out costs time, but never a match.
    fn guards(&self) -> Vec<Guard> {
        Vec::new()
    }
}

/// Whether `evaluate` gives `truth`, or gives an answer that rests on a body which could not be read.
fn may_be(truth: bool, subject: &Subject, evaluate: impl FnOnce() -> Option<bool>) -> bool {
    let failed_reads = subject.failed_reads();
    evaluate() == Some(truth) || subject.failed_reads() > failed_reads
}

/// What a filter makes of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judgement {
    /// The condition is true.
    Holds,
    /// The condition is false, or unknown in SQL's sense.
    Fails,
    /// The condition may be true, but the body is too large or too deep to read, or deciding costs too much.
    Unjudged,
}

/// Parses a language. An error's position counts from the start of the text that it was given.
type Parse = fn(&str) -> Result<Box<dyn Expression>, BadFilter>;

/// The languages that SQL can call on, as `NAME('...')`.
const LANGUAGES: [(&str, Parse); 1] = [("xpath", xpath::parse)];

/// Says that a field has one of a few values.
struct Guard {
    field: Field,
    keys: Vec<Key>,
}

/// A condition on a message, such as `body.temp > 30 AND header.unit IN ('C', 'K')`.
///
/// Filters are compared and shown by their text. A clone shares the parsed form.
#[derive(Clone)]
pub struct Filter {
    text: Arc<str>,
    expression: Arc<dyn Expression>,
}

impl Filter {
    /// Whether `subject` is let through: the condition is true of it, or it cannot be judged.
    pub fn matches(&self, subject: &Subject) -> bool {
        self.judge(subject) != Judgement::Fails
    }

    /// Evaluates the condition. If it cannot be judged, [`Subject::was_unjudged`] says so from then on.
    pub fn judge(&self, subject: &Subject) -> Judgement {
        let (budget, failed_reads) = (Budget::for_message(subject.size()), subject.failed_reads());
        let holds = self.expression.holds(subject, &budget) == Some(true);
        // The rest of the condition may rule the message out, whatever its body holds.
        let hangs_on_body =
            !holds && subject.failed_reads() > failed_reads && self.expression.may_be(true, subject, &budget);
        subject.add_work(budget.used());
        if hangs_on_body || budget.is_spent() {
            subject.note_unjudged();
            Judgement::Unjudged
        } else if holds {
            Judgement::Holds
        } else {
            Judgement::Fails
        }
    }
}

impl FromStr for Filter {
    type Err = BadFilter;

    fn from_str(text: &str) -> Result<Self, BadFilter> {
        if text.len() > FILTER {
            let why = format!("a filter may have {FILTER} bytes, and this has {}; shorten it", text.len());
            return Err(fault(position(text, FILTER), why));
        }
        Ok(Self { text: text.into(), expression: sql::parse(text)?.into() })
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Filter {}

impl PartialOrd for Filter {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Filter {
    fn cmp(&self, other: &Self) -> Ordering {
        self.text.cmp(&other.text)
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Filter").field(&self.text).finish()
    }
}

fn fault(position: u32, why: impl Into<String>) -> BadFilter {
    BadFilter { position, why: why.into() }
}

/// The place of the character that holds byte `offset` of `text`, counted from 1.
fn position(text: &str, offset: usize) -> u32 {
    text[..text.floor_char_boundary(offset)].chars().count() as u32 + 1
}

/// Says that `word` names no `thing`, and offers the nearest of `names`, or else all of them.
fn no_such(thing: &str, word: &str, names: &[&str]) -> String {
    match nearest(word, names.iter().copied()) {
        Some(name) => format!("there is no {thing} {word:?}; did you mean {name}?"),
        None => format!("there is no {thing} {word:?}; use one of: {}", names.join(", ")),
    }
}
