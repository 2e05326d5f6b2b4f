//! The text form of keys, invitations and credentials: a version, the value and a checksum, in base64 between two
//! marker lines.
//!
//! The form is meant to survive email. The reader ignores text outside the markers. It also ignores white space, dashes
//! and the `>` of a quoted reply anywhere, and letter case in the markers.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::wire;

/// The largest file that is searched for the markers, in bytes. It allows for a whole email around them.
pub const FILE_BYTES: u64 = 1 << 20;

const FORMAT: u8 = 1;
const LINE: usize = 64;

/// A value that is stored in an armoured text file.
pub trait Armoured: Serialize + DeserializeOwned {
    /// The name of the value in the marker lines.
    const LABEL: &'static str;
}

/// Why a text does not contain the expected value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ArmourError {
    /// The text has no marker line with this label.
    #[error("it has no line \"BEGIN WAYPOST {0}\"")]
    Absent(&'static str),
    /// The text has been truncated or altered.
    #[error("it has been cut short or changed")]
    Damaged,
    /// The text has this format version, which this release does not know.
    #[error("it has format {0}, which needs a newer waypost")]
    Newer(u8),
}

fn marker<T: Armoured>(edge: &str) -> String {
    format!("-----{edge} WAYPOST {}-----", T::LABEL)
}

/// The armoured text of `value`, below a note for whoever opens the file.
pub fn write<T: Armoured>(note: &str, value: &T) -> String {
    let mut bytes = vec![FORMAT];
    wire::encode_into(&mut bytes, value);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    let lines: String = bytes.chunks(LINE / 4 * 3).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("{note}\n\n{}\n{lines}{}\n", marker::<T>("BEGIN"), marker::<T>("END"))
}

/// Finds and decodes the first `T` in `text`.
pub fn read<T: Armoured>(text: &str) -> Result<T, ArmourError> {
    // Editors turn runs of hyphens into dashes, so dashes are ignored too.
    let squeeze = |text: &str| text.replace(|c: char| c.is_whitespace() || ">-–—".contains(c), "");
    let text = squeeze(text);
    let capitals = text.to_ascii_uppercase();
    let [begin, end] = ["BEGIN", "END"].map(|edge| squeeze(&marker::<T>(edge)));
    let start = capitals.find(&begin).ok_or(ArmourError::Absent(T::LABEL))? + begin.len();
    let length = capitals[start..].find(&end).ok_or(ArmourError::Damaged)?;
    let body = &text[start..start + length];
    let bytes = BASE64_STANDARD.decode(body).map_err(|_| ArmourError::Damaged)?;
    let checked = bytes.split_last_chunk().filter(|(data, sum)| crc32fast::hash(data).to_be_bytes() == **sum);
    match checked {
        Some(([FORMAT, value @ ..], _)) => wire::decode_known(value).map_err(|_| ArmourError::Damaged),
        Some(([format, ..], _)) => Err(ArmourError::Newer(*format)),
        _ => Err(ArmourError::Damaged),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Armoured for Vec<u8> {
        const LABEL: &'static str = "TEST DATA";
    }

    #[test]
    fn armour_survives_quoting_and_rewrapping() {
        let value: Vec<u8> = (0..200).collect();
        let text = write("A note.", &value);
        let rewrapped: Vec<_> = text.as_bytes().chunks(17).map(String::from_utf8_lossy).collect();
        for mailed in [
            format!("Hello,\n\n{text}\nRegards"),
            text.replace('\n', "\n> > "),
            text.replace('\n', "\u{a0}"),
            text.replace("-----", "——-"),
            rewrapped.join("\n"),
        ] {
            assert_eq!(read(&mailed), Ok(value.clone()), "{mailed}");
        }
    }

    impl Armoured for (Vec<u8>, bool) {
        const LABEL: &'static str = "TEST DATA";
    }

    #[test]
    fn fields_added_by_a_later_release_are_ignored() {
        assert_eq!(read(&write("", &(vec![7], true))), Ok(vec![7_u8]));
    }

    #[test]
    fn any_changed_or_missing_character_is_noticed() {
        let text = write("", &(0..100).collect::<Vec<u8>>());
        for (at, c) in text.char_indices().filter(|(_, c)| c.is_ascii_alphanumeric()) {
            for other in [if c == 'A' { "B" } else { "A" }, ""] {
                let changed = format!("{}{other}{}", &text[..at], &text[at + 1..]);
                assert!(read::<Vec<u8>>(&changed).is_err(), "{changed}");
            }
        }
    }
}
