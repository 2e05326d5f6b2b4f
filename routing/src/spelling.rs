//! The spelling rule that the names of sites, queues, contracts and lists share.
//!
//! A name may be in any script, but release 0.1.0 reads only ASCII. So each name also has an ASCII form, which is what
//! travels and is stored. People see that form only at a site of release 0.1.0.

use std::ops::Deref;

use serde::{Serialize, Serializer};
use smol_str::{SmolStr, StrExt};
use unicode_normalization::UnicodeNormalization;

/// Ends the ASCII form of a name that starts with an ASCII character. The rest of that form is Punycode, which keeps the
/// name's first characters in place, so that sites can still be found by the start of their names.
const ENCODED: &str = "--u";

/// Ends the ASCII form of any other name, whose Punycode has [`FILLER`] put before it.
const ENCODED_AFTER_FILLER: &str = "--v";
const FILLER: &str = "v";

/// Why a text is not a valid name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// The text is empty.
    #[error("it is empty; give a name such as \"shop-12\"")]
    Empty,
    /// The text is longer than this kind of name may be.
    #[error("it is {length} bytes long; shorten it to {limit} or fewer")]
    TooLong {
        /// The length of the text, in bytes. Other scripts than Latin are counted as they are encoded.
        length: usize,
        /// The longest allowed length, in bytes.
        limit: usize,
    },
    /// The text contains this character, which is not allowed in a name, or not at its start.
    #[error("it contains {0:?}; use letters, digits, '-', '_' and '.', and start with a letter or digit")]
    Character(char),
    /// The name is `all` or `any`, which have special meanings in addresses.
    #[error("\"{0}\" is reserved for addresses; choose another name")]
    Reserved(String),
}

/// The text of a name or a topic, with its ASCII form. Names are ordered by that form, as in release 0.1.0.
///
/// Every message carries several names, so short ones are stored without allocating. Where the two forms differ, the
/// string holds the ASCII form, a zero byte and the text.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(SmolStr);

impl Name {
    /// A name with these two forms, neither of which may have a zero byte.
    pub fn new(text: &str, ascii: &str) -> Self {
        Self(if text == ascii { text.into() } else { [ascii, text].join("\0").into() })
    }

    pub(crate) const fn constant(ascii: &'static str) -> Self {
        Self(SmolStr::new_inline(ascii))
    }

    /// The form in which the name travels and is stored.
    pub fn ascii(&self) -> &str {
        self.0.split_once('\0').map_or(&self.0, |(ascii, _)| ascii)
    }

    /// This name followed by another, with ASCII text between them.
    pub fn joined(&self, between: &str, other: &Self) -> Self {
        Self::new(&[&**self, other].join(between), &[self.ascii(), other.ascii()].join(between))
    }

    /// The two names on either side of an ASCII character, if the name has that character.
    pub fn halves(&self, between: char) -> Option<(Self, Self)> {
        let (text, ascii) = self.split_once(between).zip(self.ascii().split_once(between))?;
        Some((Self::new(text.0, ascii.0), Self::new(text.1, ascii.1)))
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        self.0.split_once('\0').map_or(&self.0, |(_, text)| text)
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let form = if serializer.is_human_readable() { self } else { self.ascii() };
        serializer.serialize_str(form)
    }
}

/// Gives all the equivalent spellings of a text one form: Unicode's NFKC, in lower case, with one form of sigma.
pub fn fold(text: &str) -> String {
    String::from_iter(text.nfkc()).to_lowercase().replace('ς', "σ").nfkc().collect()
}

/// Whether a character is a letter, a digit or a combining mark of any script. Those that are invisible do not count.
pub fn is_letter_or_digit(c: char) -> bool {
    let is_invisible = matches!(
        c,
        '\u{34f}' | '\u{115f}' | '\u{1160}' | '\u{17b4}' | '\u{17b5}' | '\u{180b}'..='\u{180f}' | '\u{200c}' | '\u{200d}'
            | '\u{3164}' | '\u{fe00}'..='\u{fe0f}' | '\u{ffa0}' | '\u{e0100}'..='\u{e01ef}'
    );
    c != '_' && unicode_ident::is_xid_continue(c) && !is_invisible
}

/// Checks the spelling of a name whose ASCII form may have `limit` bytes, and returns it folded.
pub fn canonical_name(text: &str, limit: usize) -> Result<Name, NameError> {
    let check_length =
        |length, most| if length > most { Err(NameError::TooLong { length, limit }) } else { Ok(()) };
    if text.is_ascii() {
        check_length(text.len(), limit)?;
        check_characters(text)?;
        let ascii = text.to_ascii_lowercase_smolstr();
        return Ok(decode(&ascii).unwrap_or(Name(ascii)));
    }
    // No spelling takes more than a dozen bytes for each byte of the ASCII form.
    check_length(text.len(), 12 * limit)?;
    let text = fold(text);
    if text.is_ascii() {
        return canonical_name(&text, limit);
    }
    let name = encode(&text)?;
    check_length(name.ascii().len(), limit).map(|()| name)
}

fn check_characters(text: &str) -> Result<(), NameError> {
    let is_allowed = |at: usize, c: char| match c {
        '-' | '_' | '.' => at > 0,
        _ => c.is_ascii_alphanumeric() || (is_letter_or_digit(c) && (at > 0 || c.is_alphanumeric())),
    };
    match text.char_indices().find(|&(at, c)| !is_allowed(at, c)) {
        Some((_, c)) => Err(NameError::Character(c)),
        None if text.is_empty() => Err(NameError::Empty),
        None => Ok(()),
    }
}

/// Makes the name for a folded text that is not ASCII.
fn encode(text: &str) -> Result<Name, NameError> {
    check_characters(text)?;
    let punycode = punycode::encode(text).expect("the text is too short to overflow a counter");
    let starts_in_ascii = text.starts_with(|c: char| c.is_ascii());
    let [before, after] = if starts_in_ascii { ["", ENCODED] } else { [FILLER, ENCODED_AFTER_FILLER] };
    Ok(Name::new(text, &[before, &punycode, after].concat()))
}

/// The name that has this ASCII form, if the form is exactly what [`encode`] writes.
fn decode(ascii: &str) -> Option<Name> {
    let after_filler = || ascii.strip_suffix(ENCODED_AFTER_FILLER)?.strip_prefix(FILLER);
    let text = punycode::decode(ascii.strip_suffix(ENCODED).or_else(after_filler)?).ok()?;
    encode(&text).ok().filter(|name| !text.is_ascii() && name.ascii() == ascii && fold(&text) == text)
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn equivalent_spellings_are_one_name() {
        for (spellings, text) in [
            (["Z\u{fc}rich", "zu\u{308}rich", "Z\u{dc}RICH"], "zürich"),
            (["ΟΔΟΣ", "οδος", "οδοσ"], "οδοσ"),
            (["ＨＱ１", "hq1", "Hq１"], "hq1"),
            (["ｶﾞｽ", "ガス", "カ\u{3099}ス"], "ガス"),
        ] {
            let names = spellings.map(|spelling| canonical_name(spelling, 63).unwrap());
            assert!(names.iter().all(|name| *name == names[0] && &**name == text));
        }
        for text in ["北京 分行", "hq\u{200d}", "\u{301}a", "a\u{202e}b", "a＠b"] {
            assert!(matches!(canonical_name(text, 63), Err(NameError::Character(_))), "{text}");
        }
    }

    #[test]
    fn ascii_form_is_valid_in_the_previous_release_and_gives_the_name_back() {
        let pieces = ["a", "v", "7", "-", "--u", "--v", "_", ".", "北", "京", "é", "Ж", "मुं", "ß", "ς"];
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for _ in 0..20_000 {
            let text =
                String::from_iter((0..rng.random_range(1..8)).map(|_| *pieces.choose(&mut rng).unwrap()));
            let Ok(name) = canonical_name(&text, 63) else { continue };
            let ascii = name.ascii();
            assert!(ascii.is_ascii() && check_characters(ascii).is_ok() && ascii.len() <= 63, "{text}");
            assert!(ascii.starts_with(name.split(|c: char| !c.is_ascii()).next().unwrap()), "{text}");
            assert!([ascii, &name].iter().all(|form| canonical_name(form, 63) == Ok(name.clone())), "{text}");
        }
    }
}
