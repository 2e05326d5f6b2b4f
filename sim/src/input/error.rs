//! The errors for input files and settings.
//!
//! Parsers return a [`Flaw`], which has a byte offset. Their caller knows the file or flag, and turns the flaw into an
//! [`InputError`] that names it.

/// Why an input was refused.
#[derive(Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct InputError {
    place: String,
    message: String,
}

impl InputError {
    pub(super) fn new(place: impl ToString, message: impl ToString) -> Self {
        Self { place: printable(&place.to_string()), message: printable(&message.to_string()) }
    }
}

/// Makes text safe to print on a terminal, since errors quote input files. Replaces control characters, and cuts the
/// middle out of a very long text.
fn printable(text: &str) -> String {
    const END: usize = 200;
    let chars: Vec<_> = text.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect();
    match chars.len().checked_sub(END).filter(|&tail| tail > END) {
        Some(tail) => chars[..END].iter().chain(&['…']).chain(&chars[tail..]).collect(),
        None => chars.into_iter().collect(),
    }
}

/// An error at a byte offset in a text. The line number is computed only if the error is reported.
#[derive(Debug)]
pub(super) struct Flaw {
    pub(super) at: usize,
    pub(super) message: String,
}

impl Flaw {
    pub(super) fn new(at: usize, message: impl ToString) -> Self {
        Self { at, message: message.to_string() }
    }

    /// Adds the file name and line number, given the `text` that was read from `file`.
    pub(super) fn in_file(self, file: impl std::fmt::Display, text: &str) -> InputError {
        InputError::new(format!("{file}: line {}", line_at(text, self.at)), self.message)
    }
}

/// The number of the line that has the byte offset `at`.
pub(super) fn line_at(text: &str, at: usize) -> usize {
    1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count()
}

/// Checks that `read` refuses each text, with an error that has the given line number and contains the given words.
#[cfg(test)]
#[track_caller]
pub(super) fn assert_refused<T>(read: fn(&str) -> Result<T, Flaw>, cases: &[(&str, usize, &str)]) {
    for (text, line, words) in cases {
        let error = read(text).err().unwrap_or_else(|| panic!("{words:?} was not refused"));
        let error = error.in_file("f", text).to_string();
        assert!(error.starts_with(&format!("f: line {line}: ")) && error.contains(words), "{error}");
    }
}
