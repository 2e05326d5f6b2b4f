//! Reading text files as people save them: with a byte order mark, in UTF-16, with any line ends, and
//! with keys in any letter case.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

use crate::spelling::nearest;

/// Reads a file of at most `limit` bytes, and [decodes](decode) it.
pub fn read(path: &Path, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let message = format!("it is larger than {limit} bytes, which is the limit for such a file");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(decode(&bytes))
}

/// Turns UTF-8 or UTF-16 into text with no byte order mark, whose lines end in `\n`.
///
/// What does not decode becomes U+FFFD, so a comment that was saved in a legacy code page does no harm.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0xff, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// What is wrong with a TOML text, and where.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct TomlError {
    /// The line, counted from 1.
    pub line: usize,
    /// The cause, and the remedy where one is known.
    pub message: String,
    /// The key, if the fault is that its table has no such key.
    pub unknown_key: Option<String>,
}

impl TomlError {
    fn at(text: &str, offset: usize, message: String) -> Self {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        // The message quotes the file, and is bound for a terminal.
        let message = message.replace(char::is_control, "\u{fffd}");
        Self { line, message, unknown_key: None }
    }

    /// Finds the line of `error` in `text`, and for an unknown key the nearest right name.
    pub fn explain(text: &str, error: &toml::de::Error) -> Self {
        let offset = error.span().map_or(0, |span| span.start);
        // serde has no typed error for this: "unknown field `x`, expected one of `a`, `b`".
        let unknown = error.message().strip_prefix("unknown field `");
        let Some((key, expected)) = unknown.and_then(|rest| rest.rsplit_once("`, expected ")) else {
            return Self::at(text, offset, error.message().to_owned());
        };
        let known: Vec<&str> = expected.split('`').skip(1).step_by(2).collect();
        let message = match nearest(key, known.iter().copied()) {
            Some(name) => format!("unknown key {key:?}; did you mean {name:?}?"),
            None => format!("unknown key {key:?}; the keys here are {}", known.join(", ")),
        };
        Self { unknown_key: Some(key.to_owned()), ..Self::at(text, offset, message) }
    }
}

/// Parses TOML with its keys put in lower case. Where `T` denies unknown fields, the error for one offers
/// the nearest right name.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, TomlError> {
    T::deserialize(Deserializer::from(toml_table(text)?)).map_err(|error| TomlError::explain(text, &error))
}

/// The first half of [`from_toml`], for a caller that combines several texts before it deserializes.
pub fn toml_table(text: &str) -> Result<Spanned<DeTable<'_>>, TomlError> {
    let mut root = DeTable::parse(text).map_err(|error| TomlError::explain(text, &error))?;
    lower_keys(text, root.get_mut())?;
    Ok(root)
}

fn lower_keys(text: &str, table: &mut DeTable<'_>) -> Result<(), TomlError> {
    let mut entries: Vec<_> = std::mem::take(table).into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    for (mut key, mut value) in entries {
        lower_keys_within(text, value.get_mut())?;
        *key.get_mut() = key.get_ref().to_ascii_lowercase().into();
        if table.contains_key(&key) {
            let message = format!("{:?} is given twice, for letter case is ignored; keep one", key.get_ref());
            return Err(TomlError::at(text, key.span().start, message));
        }
        table.insert(key, value);
    }
    Ok(())
}

/// The parser limits nesting, and so the depth of this recursion.
fn lower_keys_within(text: &str, value: &mut DeValue<'_>) -> Result<(), TomlError> {
    match value {
        DeValue::Table(table) => lower_keys(text, table),
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| lower_keys_within(text, item.get_mut()))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_encoding_reads_the_same() {
        for saved in ["é = 1\nb\n", "\u{feff}é = 1\r\nb\r\n", "é = 1\rb\r"] {
            let little: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes(), &little, &big] {
                assert_eq!(decode(bytes), "é = 1\nb\n", "{bytes:?}");
            }
        }
        assert_eq!(decode(b"# caf\xe9\n"), "# caf\u{fffd}\n");
    }

    #[test]
    fn an_endless_file_is_refused() {
        assert_eq!(read(Path::new("/dev/zero"), 100).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
    }

    #[test]
    fn deep_nesting_is_an_error() {
        let depth = 100_000;
        for text in [format!("a = {}", "[".repeat(depth)), format!("[{}a]", "a.".repeat(depth))] {
            assert!(from_toml::<toml::Table>(&text).is_err());
        }
    }
}
