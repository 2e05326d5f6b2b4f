//! Topics, and the patterns with which subscribers match them. Both are validated once, when they are parsed.
//!
//! A topic is a list of words. It is written with dots if all its words are *plain*, and otherwise with slashes, as in
//! MQTT. Its ASCII form always has dots, and escapes each word that release 0.1.0 could not read.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use waypost_routing::{Name, is_letter_or_digit};

use crate::limits::{TOPIC, TOPIC_WORDS};
use crate::names::name;

/// The first word of the topics on which agents publish their events.
const EVENTS: &str = "waypost";

/// Starts a text with slashes that would otherwise be read differently, such as one with a single word.
const EXACT: &str = "./";

/// Starts a word that is escaped in the ASCII form.
const ESCAPED: &str = "u--";

/// The ASCII characters that are escaped, besides capitals.
const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');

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
        "a topic cannot contain {0:?} here; put dots between words of letters, digits, '-' and '_', or slashes \
         between words of any visible text"
    )]
    Character(char),
    /// A topic has a wildcard, or a pattern has one in the wrong place.
    #[error(
        "only a pattern has wildcards, with '*' in place of a whole word or '#' as its last word, as in \
         a.*.c or a.#"
    )]
    Wildcard,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Topic,
    Pattern,
}

impl Kind {
    fn is_wildcard(self, word: &str) -> bool {
        self == Self::Pattern && matches!(word, "*" | "#")
    }
}

/// Whether a character is a control character, or one that Unicode keeps unassigned. MQTT lets a client refuse both.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || u32::from(c) & 0xfffe == 0xfffe || ('\u{fdd0}'..='\u{fdef}').contains(&c)
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_') || is_letter_or_digit(c)
}

/// Whether a word reads the same between dots, where ASCII letters are put in lower case and escapes are undone.
fn is_plain(word: &str) -> bool {
    let is_kept = |c: char| is_word_character(c) && !c.is_ascii_uppercase();
    !word.is_empty() && word.chars().all(is_kept) && !word.starts_with(ESCAPED)
}

/// Percent-encodes a word, with `_` in place of `%` and all in lower case.
fn escape(word: &str) -> String {
    let piece = |piece: &str| match piece.as_bytes() {
        [capital] if capital.is_ascii_uppercase() => format!("_{capital:02x}"),
        _ => utf8_percent_encode(piece, UNSAFE).to_string().replace('%', "_").to_ascii_lowercase(),
    };
    String::from_iter([ESCAPED.into()].into_iter().chain(word.split_inclusive(|_| true).map(piece)))
}

/// The word that stands between two dots. It is unescaped only if escaping gives it back.
fn unescape(word: &str) -> Option<String> {
    let escapes = word.strip_prefix(ESCAPED)?.replace('_', "%");
    let text = percent_decode_str(&escapes).decode_utf8().ok()?;
    (!(text.is_ascii() && is_plain(&text)) && escape(&text) == word).then(|| text.into_owned())
}

fn from_words(words: &[&str], kind: Kind) -> Result<Name, TopicError> {
    if words.len() > TOPIC_WORDS || words.iter().map(|word| word.len() + 1).sum::<usize>() > TOPIC + 1 {
        return Err(TopicError::TooLong);
    }
    for (index, word) in words.iter().enumerate() {
        match word.chars().find(|&c| is_unprintable(c) || matches!(c, '/' | '+' | '#')) {
            None if words == [""] => return Err(TopicError::EmptyWord),
            None => {}
            Some('#') if kind.is_wildcard(word) && index + 1 == words.len() => {}
            Some('+' | '#') => return Err(TopicError::Wildcard),
            Some(other) => return Err(TopicError::Character(other)),
        }
    }
    let is_dotted = |word: &&str| kind.is_wildcard(word) || is_plain(word);
    let ascii = |word: &&str| if is_dotted(word) && word.is_ascii() { (*word).into() } else { escape(word) };
    let ascii = Vec::from_iter(words.iter().map(ascii)).join(".");
    if words.iter().all(is_dotted) {
        return Ok(Name::new(&words.join("."), &ascii));
    }
    let as_in_mqtt = words.iter().map(|&word| if word == "*" && kind == Kind::Pattern { "+" } else { word });
    let text = Vec::from_iter(as_in_mqtt).join("/");
    let start = if words.len() == 1 || text.starts_with(EXACT) { EXACT } else { "" };
    Ok(Name::new(&[start, &text].concat(), &ascii))
}

fn from_levels(text: &str, kind: Kind) -> Result<Name, TopicError> {
    let word = |word| if word == "+" && kind == Kind::Pattern { "*" } else { word };
    from_words(&Vec::from_iter(text.split('/').take(TOPIC_WORDS + 1).map(word)), kind)
}

fn canonical(text: &str, kind: Kind) -> Result<Name, TopicError> {
    // The ASCII form may be several times as long as the topic.
    if text.len() > 4 * TOPIC {
        return Err(TopicError::TooLong);
    }
    if text.contains('/') {
        return from_levels(text.strip_prefix(EXACT).unwrap_or(text), kind);
    }
    let (mut count, mut is_ascii_form) = (0, text.len() <= TOPIC && !text.contains(ESCAPED));
    for word in text.split('.') {
        match word.chars().find(|&c| !is_word_character(c)) {
            None if word.is_empty() => return Err(TopicError::EmptyWord),
            None => {}
            Some(_) if kind.is_wildcard(word) => {}
            Some('*' | '#') => return Err(TopicError::Wildcard),
            Some(other) => return Err(TopicError::Character(other)),
        }
        count += 1;
        is_ascii_form &=
            count <= TOPIC_WORDS && word != "#" && word.bytes().all(|it| is_kept_ascii(it.into()));
    }
    // Every publication's topic is parsed at each step of its way, so the usual case allocates nothing.
    if is_ascii_form {
        return Ok(Name::new(text, text));
    }
    let text = text.to_ascii_lowercase();
    let words = Vec::from_iter(text.split('.').map(|word| unescape(word).map_or(Cow::from(word), Cow::from)));
    from_words(&Vec::from_iter(words.iter().map(|word| &**word)), kind)
}

fn is_kept_ascii(c: char) -> bool {
    c.is_ascii() && !c.is_ascii_uppercase()
}

fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.strip_prefix(EXACT).unwrap_or(text).split(if text.contains('/') { '/' } else { '.' })
}

/// The words in lower case with dots between them. A dot within a word becomes a slash.
fn folded(name: &Name) -> Cow<'_, str> {
    if name.ascii() == &**name {
        return name.ascii().into();
    }
    let fold = |word: &str| if word == "+" { "*".into() } else { word.to_lowercase().replace('.', "/") };
    Vec::from_iter(words(name).map(fold)).join(".").into()
}

/// Whether a pattern's word, which is no wildcard, matches a topic's. A word with no capitals matches any letter case.
fn word_matches(wanted: &str, word: &str) -> bool {
    wanted == word || wanted.bytes().eq(word.bytes().map(|byte| byte.to_ascii_lowercase()))
}

name! {
    /// The subject of a publication: words separated by dots, as in `prices.oslo.milk`.
    ///
    /// Such a word consists of letters, digits, `-` and `_`, and the case of the letters a-z is ignored. With slashes
    /// instead, as in `Plant1/Line 2/Temp`, the words may have any text and are kept exactly, and `a/b` is `a.b`. Topics
    /// whose first word is `waypost` are reserved for the events that agents publish.
    Topic, TopicError, |text| canonical(text, Kind::Topic)
}

name! {
    /// A pattern that matches topics. `*` matches one word, and a final `#` matches zero or more words. Between slashes,
    /// `+` is the same as `*`, and a word that has capitals matches only that spelling.
    ///
    /// A pattern matches the agents' events only if its first word is `waypost`.
    Pattern, TopicError, |text| canonical(text, Kind::Pattern)
}

impl Topic {
    /// The words of the topic, without the dots or slashes.
    pub fn words(&self) -> impl Iterator<Item = &str> + Clone {
        words(&self.0)
    }

    /// Reads words that have slashes between them, even if there is only one.
    #[doc(hidden)]
    pub fn from_levels(text: &str) -> Result<Self, TopicError> {
        from_levels(text, Kind::Topic).map(Self)
    }

    /// Reverses [`from_levels`](Self::from_levels).
    #[doc(hidden)]
    pub fn to_levels(&self) -> String {
        Vec::from_iter(self.words()).join("/")
    }

    /// The text against which permissions are matched, and by which retained values are sorted.
    #[doc(hidden)]
    pub fn folded(&self) -> Cow<'_, str> {
        folded(&self.0)
    }

    /// Whether release 0.1.0 can read the topic, whose limits were lower.
    #[doc(hidden)]
    pub fn fits_first_release(&self) -> bool {
        self.ascii().len() <= 255 && self.words().count() <= 16
    }

    /// Whether the topic is reserved for the agents' events.
    #[doc(hidden)]
    pub fn is_for_events(&self) -> bool {
        self.words().next().is_some_and(|word| word.eq_ignore_ascii_case(EVENTS))
    }
}

impl Pattern {
    /// The words and wildcards of the pattern, without the dots or slashes. The wildcards are `*` and `#`.
    pub fn words(&self) -> impl Iterator<Item = &str> + Clone {
        words(&self.0).map(|word| if word == "+" { "*" } else { word })
    }

    /// As [`Topic::from_levels`].
    #[doc(hidden)]
    pub fn from_levels(text: &str) -> Result<Self, TopicError> {
        from_levels(text, Kind::Pattern).map(Self)
    }

    /// As [`Topic::folded`].
    #[doc(hidden)]
    pub fn folded(&self) -> Cow<'_, str> {
        folded(&self.0)
    }

    /// Whether the pattern matches the agents' events. A pattern that starts with a wildcard does not.
    #[doc(hidden)]
    pub fn is_for_events(&self) -> bool {
        self.words().next().is_some_and(|word| word.eq_ignore_ascii_case(EVENTS))
    }

    /// Whether the pattern matches `topic`.
    pub fn matches(&self, topic: &Topic) -> bool {
        self.is_for_events() == topic.is_for_events() && self.matches_words(topic)
    }

    /// As [`matches`](Self::matches), except that a wildcard also matches the first word of an event's topic.
    #[doc(hidden)]
    pub fn matches_words(&self, topic: &Topic) -> bool {
        self.covers_words(topic.words())
    }

    /// Whether this pattern matches every topic that `other` does.
    #[doc(hidden)]
    pub fn covers(&self, other: &Self) -> bool {
        self.is_for_events() == other.is_for_events() && self.covers_words(other.words())
    }

    fn covers_words<'a>(&self, mut words: impl Iterator<Item = &'a str>) -> bool {
        for wanted in self.words() {
            if wanted == "#" {
                return true;
            }
            if !words.next().is_some_and(|word| word != "#" && (wanted == "*" || word_matches(wanted, word)))
            {
                return false;
            }
        }
        words.next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::wire;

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
        assert_eq!(
            [error("#.a"), error("a*"), error("a.##"), error("a/b+")],
            [const { TopicError::Wildcard }; 4]
        );
        assert_eq!([error("a b"), error("a/\n")], [' ', '\n'].map(TopicError::Character));
        assert_eq!(error(&["a"; TOPIC_WORDS + 1].join(".")), TopicError::TooLong);
        assert_eq!("a.*".parse::<Topic>(), Err(TopicError::Wildcard));
    }

    #[test]
    fn topics_read_naturally() {
        for (levels, text) in [
            ("a/b", "a.b"),
            ("温度/北京", "温度.北京"),
            ("Plant1/Line 2/Temp", "Plant1/Line 2/Temp"),
            ("/a//", "/a//"),
            ("a.b", "./a.b"),
            ("TopicA", "./TopicA"),
            ("./a", "././a"),
        ] {
            assert_eq!(Topic::from_levels(levels).unwrap().as_str(), text);
        }
    }

    #[test]
    fn any_levels_come_back_exactly_from_both_forms() {
        let pieces = [
            "a", "B", "/", "/", ".", " ", "*", "$", "_", "_41", "%", "u--", "-", "é", "e\u{301}", "北", "🙂",
        ];
        let mut rng = rand::rngs::SmallRng::seed_from_u64(1);
        for _ in 0..20_000 {
            let levels =
                String::from_iter((0..rng.random_range(1..7)).map(|_| *pieces.choose(&mut rng).unwrap()));
            let topic = Topic::from_levels(&levels).unwrap();
            assert_eq!(topic.to_levels(), levels);
            assert_eq!(topic.as_str().parse(), Ok(topic.clone()), "{levels}");
            assert_eq!(wire::decode::<Topic>(&wire::encode(&topic)).unwrap(), topic, "{levels}");
            let is_released = |it: u8| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
            assert!(topic.ascii().split('.').all(|word| !word.is_empty() && word.bytes().all(is_released)));
            let pattern = Pattern::from_levels(&levels).unwrap();
            assert!(pattern.matches(&topic) && pattern.as_str().parse() == Ok(pattern.clone()), "{levels}");
        }
    }

    #[test]
    fn word_with_capitals_matches_only_itself() {
        let topics =
            ["Plant1/Line 2/Temp", "Plant1/Line_2/temp", "Plant1/Line.2/TEMP"].map(|it| it.parse().unwrap());
        let matches =
            |pattern: &str| topics.each_ref().map(|it| pattern.parse::<Pattern>().unwrap().matches(it));
        assert_eq!(matches("Plant1/+/Temp"), [true, false, false]);
        assert_eq!(matches("plant1.line_2.#"), [false, true, false]);
        assert_eq!(matches("PLANT1.*.TEMP"), [true; 3]);
        assert_eq!(matches("plant1.line.#"), [false; 3]);
    }
}
