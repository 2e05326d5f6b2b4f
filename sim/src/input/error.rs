//! What is wrong with an input, and where.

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

/// Messages quote files, and are bound for a terminal: they lose control characters, and the middle of a
/// quotation that would fill the screen.
fn printable(text: &str) -> String {
    const END: usize = 200;
    let chars: Vec<_> = text.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect();
    match chars.len().checked_sub(END).filter(|&tail| tail > END) {
        Some(tail) => chars[..END].iter().chain(&['…']).chain(&chars[tail..]).collect(),
        None => chars.into_iter().collect(),
    }
}

/// A fault in a text, at a byte offset. Its line is counted only if it is reported.
#[derive(Debug)]
pub(super) struct Flaw {
    pub(super) at: usize,
    pub(super) message: String,
}

impl Flaw {
    pub(super) fn new(at: usize, message: impl ToString) -> Self {
        Self { at, message: message.to_string() }
    }

    /// The error for this fault in `text`, which was read from `file`.
    pub(super) fn in_file(self, file: impl std::fmt::Display, text: &str) -> InputError {
        let line = 1 + text.bytes().take(self.at).filter(|&byte| byte == b'\n').count();
        InputError::new(format!("{file}: line {line}"), self.message)
    }
}

/// Checks that `read` refuses each text at this line, with these words.
#[cfg(test)]
#[track_caller]
pub(super) fn assert_refused<T>(read: fn(&str) -> Result<T, Flaw>, cases: &[(&str, usize, &str)]) {
    for (text, line, words) in cases {
        let error = read(text).err().unwrap_or_else(|| panic!("{words:?} was not refused"));
        let error = error.in_file("f", text).to_string();
        assert!(error.starts_with(&format!("f: line {line}: ")) && error.contains(words), "{error}");
    }
}
