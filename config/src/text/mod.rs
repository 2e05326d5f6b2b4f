//! Reads the TOML files that users write, which are configs and scenarios, and reports errors by line.
//!
//! A file may have a byte order mark, UTF-16 or any line ends. Keys, booleans and the names of choices may be in any
//! letter case. [`toml_table`] parses the syntax, [`deserialize`] converts the result to a Rust type, and a [`Fault`]
//! carries an error that a later check finds.

mod deserializer;

use std::collections::HashSet;
use std::ops::Range;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};
pub use waypost_mcl::text::{decode, read};

pub use self::deserializer::{ValueError, deserialize};

/// What is wrong with a TOML text, and where.
#[derive(Debug, thiserror::Error)]
#[error("{}: {message}", if *line == 0 { "with the fleet config".into() } else { format!("line {line}") })]
pub struct TomlError {
    /// The line, counted from 1. It is 0 for an error that arises only when a config is combined with the fleet's.
    pub line: usize,
    /// The cause, and the remedy where one is known.
    pub message: String,
    /// The key, if the error is that its table has no such key.
    pub unknown_key: Option<String>,
}

impl TomlError {
    fn at(text: &str, offset: usize, message: String) -> Self {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        // The message may quote the file, and will be printed on a terminal.
        let message = message.replace(char::is_control, "\u{fffd}");
        Self { line, message, unknown_key: None }
    }

    /// Converts an error in a value, finding its line in `text`.
    pub(crate) fn of_value(text: &str, error: &ValueError) -> Self {
        Self {
            unknown_key: error.unknown_key().map(str::to_owned),
            ..Self::at(text, error.offset(), error.to_string())
        }
    }

    /// Converts a syntax error from the `toml` crate, finding its line in `text`.
    fn explain(text: &str, error: &toml::de::Error) -> Self {
        Self::at(text, error.span().map_or(0, |span| span.start), error.message().to_owned())
    }
}

/// An error in a value that deserialized correctly but breaks a rule, with the path of keys that leads to the value.
#[derive(Debug, thiserror::Error)]
#[error("{}: {message}", path.join("."))]
pub struct Fault {
    /// The keys from the root to the value, in lower case. An item of an array is named by its index.
    path: Vec<String>,
    message: String,
}

impl Fault {
    /// Makes a fault with an empty path. The message should give the cause and the remedy.
    pub fn new(message: impl ToString) -> Self {
        Self { path: Vec::new(), message: message.to_string() }
    }

    /// Prepends `key` to the path. Each enclosing table or array does this as the fault is passed up.
    pub fn within(mut self, key: impl ToString) -> Self {
        self.path.insert(0, key.to_string());
        self
    }

    /// Finds the line of the value in `text`. If the value is not written there, uses the nearest enclosing table.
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

/// Parses `text` and converts it to a `T`.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, TomlError> {
    deserialize(toml_table(text)?).map_err(|error| TomlError::of_value(text, &error))
}

/// Parses `text` and puts its keys in lower case. A caller that merges several texts uses this, then [`deserialize`].
pub fn toml_table(text: &str) -> Result<Spanned<DeTable<'_>>, TomlError> {
    if let Some(offset) = text.find('\0') {
        let message = "there is a NUL here, as when UTF-16 is appended to UTF-8 or has no byte order mark; save it all as UTF-8";
        return Err(TomlError::at(text, offset, message.into()));
    }
    let mut root = parse(text).map_err(|error| TomlError::explain(text, &error))?;
    lower_keys(text, root.get_mut())?;
    Ok(root)
}

/// Parses TOML, accepting booleans in any letter case.
///
/// The parser reports `True` and `FALSE` as errors, but in its recovering mode it still reads them correctly. So an
/// error is ignored if it points at such a word, and that word became a boolean value.
fn parse(text: &str) -> Result<Spanned<DeTable<'_>>, toml::de::Error> {
    let is_boolean_word = |span: &Range<usize>| {
        text.get(span.clone()).is_some_and(|word| word.to_ascii_lowercase().parse::<bool>().is_ok())
    };
    match DeTable::parse(text) {
        Err(error) if error.span().is_some_and(|span| is_boolean_word(&span)) => {
            let (root, errors) = DeTable::parse_recoverable(text);
            let booleans = boolean_spans(root.get_ref());
            let is_harmless = |span: Range<usize>| is_boolean_word(&span) && booleans.contains(&span);
            errors.into_iter().find(|error| !error.span().is_some_and(is_harmless)).map_or(Ok(root), Err)
        }
        parsed => parsed,
    }
}

/// The places in the text of all the boolean values under `root`.
fn boolean_spans(root: &DeTable<'_>) -> HashSet<Range<usize>> {
    let mut spans = HashSet::new();
    let mut unvisited = Vec::from_iter(root.values());
    while let Some(value) = unvisited.pop() {
        match value.get_ref() {
            DeValue::Boolean(_) => drop(spans.insert(value.span())),
            DeValue::Table(table) => unvisited.extend(table.values()),
            DeValue::Array(items) => unvisited.extend(items.iter()),
            _ => {}
        }
    }
    spans
}

fn lower_keys(text: &str, table: &mut DeTable<'_>) -> Result<(), TomlError> {
    let mut entries: Vec<_> = std::mem::take(table).into_iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    for (mut key, mut value) in entries {
        lower_keys_within(text, value.get_mut())?;
        *key.get_mut() = key.get_ref().to_ascii_lowercase().into();
        if table.contains_key(&key) {
            let message = format!("{:?} is given twice (letter case is ignored); keep one", key.get_ref());
            return Err(TomlError::at(text, key.span().start, message));
        }
        table.insert(key, value);
    }
    Ok(())
}

/// The parser limits nesting, which bounds the depth of this recursion.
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
    fn booleans_may_have_any_letter_case_and_other_errors_are_still_reported() {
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
