//! Message filters, and the index that finds the subscriptions that match a publication.
//!
//! Filters come from other sites, and run on the core's thread over untrusted bodies. So their size is limited when
//! they are parsed, and their work is limited when they run. `docs/reference/filters.md` describes the language.

mod budget;
mod guard;
mod index;
mod jms;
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
use self::guard::Guard;
pub use self::index::Index;
use self::subject::Field;
pub use self::subject::{Stamp, Subject};
use self::value::Value;
use crate::spelling::nearest;

/// The deepest nesting of brackets, in SQL or XPath. The limit exists because the parsers recurse.
const NESTING: usize = 16;

/// A parsed expression, in any language. Work that grows with the message is charged to `budget`, and once that is
/// spent the result is ignored.
trait Expression: Send + Sync {
    /// Whether the expression is true of `subject`. `None` is SQL's unknown.
    fn holds(&self, subject: &Subject, budget: &Budget) -> Option<bool>;

    /// The value of the expression, for use in a comparison.
    fn value<'a>(&'a self, subject: &'a Subject, budget: &Budget) -> Value<'a>;

    /// Whether the expression could evaluate to `truth` if the whole message were readable.
    fn may_be(&self, truth: bool, subject: &Subject, budget: &Budget) -> bool {
        may_be(truth, subject, || self.holds(subject, budget))
    }

    /// Conditions that must be met for the expression to be true. Omitting one slows the index, but never loses a
    /// match.
    fn guards(&self) -> Vec<Guard> {
        Vec::new()
    }
}

/// Whether `evaluate` returns `truth`, or depends on a body that could not be read.
fn may_be(truth: bool, subject: &Subject, evaluate: impl FnOnce() -> Option<bool>) -> bool {
    let failed_reads = subject.failed_reads();
    evaluate() == Some(truth) || subject.failed_reads() > failed_reads
}

/// The result of evaluating a filter on a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Judgement {
    /// The condition is true.
    Holds,
    /// The condition is false, or unknown in SQL's sense.
    Fails,
    /// The condition may be true, but the body is too large or too deeply nested to read, or the work budget ran out.
    Unjudged,
}

/// A language's parser. An error's position is relative to the text that the parser was given.
type Parse = fn(&str) -> Result<Box<dyn Expression>, BadFilter>;

/// The languages that a filter can embed, as `NAME('...')`.
const LANGUAGES: [(&str, Parse); 2] = [("xpath", xpath::parse), ("jms", jms::parse)];

/// A condition on a message, such as `body.temp > 30 AND header.unit IN ('C', 'K')`.
///
/// Filters are compared and displayed by their text. Clones share the parsed form.
#[derive(Clone)]
pub struct Filter {
    text: Arc<str>,
    expression: Arc<dyn Expression>,
}

impl Filter {
    /// Whether `subject` passes the filter: either the condition is true, or it cannot be judged.
    pub fn matches(&self, subject: &Subject) -> bool {
        self.judge(subject) != Judgement::Fails
    }

    /// Evaluates the condition. If it cannot be judged, [`Subject::was_unjudged`] returns `true` from then on.
    pub fn judge(&self, subject: &Subject) -> Judgement {
        let (budget, failed_reads) = (Budget::for_message(subject.size()), subject.failed_reads());
        let holds = self.expression.holds(subject, &budget) == Some(true);
        // An unreadable body matters only if the rest of the condition does not already rule the message out.
        let depends_on_body =
            !holds && subject.failed_reads() > failed_reads && self.expression.may_be(true, subject, &budget);
        subject.add_work(budget.used());
        // A guard that the message fails decides too. The index relies on that, since it skips such a filter.
        let meets_guards = || self.expression.guards().iter().all(|guard| guard.admits(subject));
        let is_unjudged = depends_on_body || budget.is_spent();
        if is_unjudged && !meets_guards() {
            Judgement::Fails
        } else if is_unjudged {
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
            let why =
                format!("a filter may have at most {FILTER} bytes, and this has {}; shorten it", text.len());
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

/// The position, counted in characters from 1, of the character at byte `offset` of `text`.
fn position(text: &str, offset: usize) -> u32 {
    text[..text.floor_char_boundary(offset)].chars().count() as u32 + 1
}

/// Formats the error for an unknown `thing` called `word`. It suggests the nearest of `names`, or lists them all.
fn no_such(thing: &str, word: &str, names: &[&str]) -> String {
    match nearest(word, names.iter().copied()) {
        Some(name) => format!("there is no {thing} {word:?}; did you mean {name}?"),
        None => format!("there is no {thing} {word:?}; use one of: {}", names.join(", ")),
    }
}
