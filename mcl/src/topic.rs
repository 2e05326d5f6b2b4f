//! Topics, and the patterns with which subscribers match them. Both are validated once, when they are parsed.

use waypost_routing::Name;

use crate::limits::{TOPIC, TOPIC_WORDS};
use crate::names::name;

/// Why a text is not a valid topic or pattern.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopicError {
    /// The text is empty, or has nothing before or after one of its dots.
    #[error("a topic reads like prices.oslo.milk, and one of its words is empty")]
    EmptyWord,
    /// The text has more than [`TOPIC`] bytes or [`TOPIC_WORDS`] words.
    #[error("a topic may have at most {TOPIC} bytes and {TOPIC_WORDS} words; shorten it")]
    TooLong,
    /// The text contains this character, which is not allowed in a word.
    #[error(
        "a topic cannot contain {0:?}; use letters a-z, digits, '-' and '_', with dots between the words"
    )]
    Character(char),
    /// A topic has a wildcard, or a pattern has one in the wrong place.
    #[error(
        "only a pattern has wildcards, with '*' in place of a whole word or '#' as its last word, as in \
         a.*.c or a.#"
    )]
    Wildcard,
}

fn canonical(text: &str, wildcards: bool) -> Result<Name, TopicError> {
    if text.len() > TOPIC || text.split('.').count() > TOPIC_WORDS {
        return Err(TopicError::TooLong);
    }
    let mut words = text.split('.').peekable();
    while let Some(word) = words.next() {
        match word.chars().find(|&c| !c.is_ascii_alphanumeric() && c != '-' && c != '_') {
            None if word.is_empty() => return Err(TopicError::EmptyWord),
            None => {}
            _ if wildcards && (word == "*" || (word == "#" && words.peek().is_none())) => {}
            Some('*' | '#') => return Err(TopicError::Wildcard),
            Some(other) => return Err(TopicError::Character(other)),
        }
    }
    Ok(text.to_ascii_lowercase().into())
}

name! {
    /// The subject of a publication: words separated by dots, as in `prices.oslo.milk`.
    ///
    /// A word consists of letters, digits, `-` and `_`. Letter case is ignored. Topics whose first word is `waypost`
    /// are reserved for the events that agents publish.
    Topic, TopicError, |text| canonical(text, false)
}

name! {
    /// A pattern that matches topics. `*` matches one word, and a final `#` matches zero or more words.
    ///
    /// A pattern matches the agents' events only if its first word is `waypost`.
    Pattern, TopicError, |text| canonical(text, true)
}

/// The first word of the topics on which agents publish their events.
const EVENTS: &str = "waypost";

impl Topic {
    /// The words of the topic, without the dots.
    pub fn words(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.split('.')
    }

    /// Whether the topic is reserved for the agents' events.
    #[doc(hidden)]
    pub fn is_for_events(&self) -> bool {
        self.words().next() == Some(EVENTS)
    }
}

impl Pattern {
    /// The words and wildcards of the pattern, without the dots.
    pub fn words(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.split('.')
    }

    /// Whether the pattern matches the agents' events. A pattern that starts with a wildcard does not.
    #[doc(hidden)]
    pub fn is_for_events(&self) -> bool {
        self.words().next() == Some(EVENTS)
    }

    /// Whether the pattern matches `topic`.
    pub fn matches(&self, topic: &Topic) -> bool {
        self.is_for_events() == topic.is_for_events() && self.matches_words(topic)
    }

    /// As [`matches`](Self::matches), except that a wildcard also matches the first word of an event's topic.
    #[doc(hidden)]
    pub fn matches_words(&self, topic: &Topic) -> bool {
        let mut words = topic.words();
        for wanted in self.words() {
            if wanted == "#" {
                return true;
            }
            if !words.next().is_some_and(|word| wanted == "*" || wanted == word) {
                return false;
            }
        }
        words.next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_is_one_word_and_a_hash_is_any_number() {
        let covered = |pattern: &str| {
            let pattern: Pattern = pattern.parse().unwrap();
            ["a", "A.b", "a.b.c", "ab"].map(|topic| pattern.matches(&topic.parse().unwrap()))
        };
        assert_eq!(covered("a.B"), [false, true, false, false]);
        assert_eq!(covered("a.*"), [false, true, false, false]);
        assert_eq!(covered("*.*.c"), [false, false, true, false]);
        assert_eq!(covered("a.#"), [true, true, true, false]);
        assert_eq!(covered("#"), [true; 4]);
    }

    #[test]
    fn invalid_topic_or_pattern_says_what_is_wrong() {
        let error = |text: &str| text.parse::<Pattern>().unwrap_err();
        assert_eq!([error(""), error("a..b"), error("a.")], [const { TopicError::EmptyWord }; 3]);
        assert_eq!([error("#.a"), error("a*"), error("a.##")], [const { TopicError::Wildcard }; 3]);
        assert_eq!(error("a/b"), TopicError::Character('/'));
        assert_eq!(error(&["a"; TOPIC_WORDS + 1].join(".")), TopicError::TooLong);
        assert_eq!("a.*".parse::<Topic>(), Err(TopicError::Wildcard));
    }
}
