//! MQTT's topic filters. They match more strictly than waypost's patterns, which ignore the case of lower-case words.

use std::sync::Arc;

use waypost_mcl::{Pattern, Topic, TopicError};

/// Starts the filter of a shared subscription, which continues with the group's name.
const SHARED: &str = "$share/";

/// The longest name of a group that shares a subscription, in bytes.
const GROUP_BYTES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub(super) enum BadFilter {
    #[error(
        "a shared subscription reads $share/GROUP/FILTER, and GROUP has 1 to {GROUP_BYTES} bytes and no wildcard"
    )]
    Group,
    #[error(transparent)]
    Topic(#[from] TopicError),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Filter {
    /// The filter as the client wrote it.
    text: Arc<str>,
    /// Where the levels start in the text, after any `$share/GROUP/`.
    start: usize,
    /// A pattern that matches at least the filter's topics.
    pub(super) pattern: Pattern,
}

impl Filter {
    pub(super) fn parse(text: &str) -> Result<Self, BadFilter> {
        let is_group =
            |name: &str| (1..=GROUP_BYTES).contains(&name.len()) && !name.contains(['+', '#', '\0']);
        let levels = match text.strip_prefix(SHARED) {
            Some(rest) => {
                rest.split_once('/').filter(|(group, _)| is_group(group)).ok_or(BadFilter::Group)?.1
            }
            None => text,
        };
        Ok(Self {
            pattern: Pattern::from_levels(levels)?,
            text: text.into(),
            start: text.len() - levels.len(),
        })
    }

    pub(super) fn as_str(&self) -> &str {
        &self.text
    }

    pub(super) fn is_shared(&self) -> bool {
        self.start > 0
    }

    pub(super) fn matches(&self, topic: &Topic) -> bool {
        let (levels, mut words) = (&self.text[self.start..], topic.words());
        // A wildcard matches neither MQTT's reserved topics nor the agents' events.
        if levels.starts_with(['+', '#']) && (topic.is_for_events() || words.clone().take(1).any(is_reserved))
        {
            return false;
        }
        for level in levels.split('/') {
            if level == "#" {
                return true;
            }
            if !words.next().is_some_and(|word| level == "+" || level == word) {
                return false;
            }
        }
        words.next().is_none()
    }
}

fn is_reserved(word: &str) -> bool {
    word.starts_with('$')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_match_exactly_and_their_patterns_match_no_less() {
        let topics = ["a", "A", "a/", "a/*", "a/b", "/a", "$a/b", "waypost/b", "a.b"];
        for (filter, expected) in [
            ("a", &["a"][..]),
            ("a/#", &["a", "a/", "a/*", "a/b"]),
            ("a/*", &["a/*"]),
            ("+", &["a", "A", "a.b"]),
            ("+/b", &["a/b"]),
            ("$share/group/$a/+", &["$a/b"]),
            ("/+", &["/a"]),
            ("waypost/#", &["waypost/b"]),
        ] {
            let (filter, parse) = (Filter::parse(filter).unwrap(), |it| Topic::from_levels(it).unwrap());
            assert_eq!(Vec::from_iter(topics.into_iter().filter(|it| filter.matches(&parse(it)))), expected);
            assert!(expected.iter().all(|it| filter.pattern.matches(&parse(it))));
        }
        assert!(
            ["", "a/#/b", "a+", "$share/a", "$share//a", "$share/+/a"]
                .iter()
                .all(|it| Filter::parse(it).is_err())
        );
    }
}
