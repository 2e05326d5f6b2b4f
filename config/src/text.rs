//! Reading text files as people save them: with a byte order mark, in UTF-16, with any line ends, and
//! with keys in any letter case.

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};
pub use waypost_mcl::text::{decode, read};

use crate::spelling::nearest;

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

/// What is wrong with a value that was read well, and the keys that lead to it.
#[derive(Debug, thiserror::Error)]
#[error("{}: {message}", path.join("."))]
pub struct Fault {
    /// From the root, in lower case. An item of an array goes by its index.
    path: Vec<String>,
    message: String,
}

impl Fault {
    /// A fault of the value in hand. The message gives cause and remedy.
    pub fn new(message: impl ToString) -> Self {
        Self { path: Vec::new(), message: message.to_string() }
    }

    /// The same fault, as seen from the table or array that holds its value under `key`.
    pub fn within(mut self, key: impl ToString) -> Self {
        self.path.insert(0, key.to_string());
        self
    }

    /// Finds the line in `text`: that of the value, or else of the nearest table round it.
    pub fn locate(self, text: &str) -> TomlError {
        let root = DeValue::Table(toml_table(text).map(Spanned::into_inner).unwrap_or_default());
        let (mut value, mut offset) = (&root, 0);
        for step in &self.path {
            let found = match value {
                DeValue::Table(table) => table.get(step.as_str()),
                DeValue::Array(items) => step.parse::<usize>().ok().and_then(|index| items.get(index)),
                _ => None,
            };
            let Some(found) = found else { break };
            (value, offset) = (found.get_ref(), found.span().start);
        }
        TomlError::at(text, offset, self.message)
    }
}

/// Parses TOML with its keys put in lower case. Where `T` denies unknown fields, the error for one offers
/// the nearest right name.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, TomlError> {
    T::deserialize(Deserializer::from(toml_table(text)?)).map_err(|error| TomlError::explain(text, &error))
}

/// The first half of [`from_toml`], for a caller that combines several texts before it deserializes.
pub fn toml_table(text: &str) -> Result<Spanned<DeTable<'_>>, TomlError> {
    if let Some(offset) = text.find('\0') {
        let message = "there is a NUL here, as when UTF-16 is appended to UTF-8; save it all in one encoding";
        return Err(TomlError::at(text, offset, message.into()));
    }
    let mut root = parse(text).map_err(|error| TomlError::explain(text, &error))?;
    lower_keys(text, root.get_mut())?;
    Ok(root)
}

/// The parser objects to `True` and `FALSE`, but reads them as they are meant if it is asked to go on.
fn parse(text: &str) -> Result<Spanned<DeTable<'_>>, toml::de::Error> {
    let is_harmless = |error: &toml::de::Error| {
        let word = error.span().and_then(|span| text.get(span)).unwrap_or_default();
        error.message().starts_with("invalid boolean") && word.to_ascii_lowercase().parse::<bool>().is_ok()
    };
    match DeTable::parse(text) {
        Err(error) if is_harmless(&error) => {
            let (root, errors) = DeTable::parse_recoverable(text);
            errors.into_iter().find(|error| !is_harmless(error)).map_or(Ok(root), Err)
        }
        parsed => parsed,
    }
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
    fn a_boolean_may_have_any_letter_case_and_hides_no_fault() {
        assert_eq!(from_toml::<toml::Table>("a = [True, FALSE]").unwrap(), toml::toml! { a = [true, false] });
        for text in ["a = True\nb = Tuesday", "a = True\nb = [", "true = True\ntrue = 1"] {
            assert_eq!(from_toml::<toml::Table>(text).unwrap_err().line, 2, "{text:?}");
        }
    }

    #[test]
    fn deep_nesting_is_an_error() {
        let depth = 100_000;
        for text in [format!("a = {}", "[".repeat(depth)), format!("[{}a]", "a.".repeat(depth))] {
            assert!(from_toml::<toml::Table>(&text).is_err());
        }
    }
}
