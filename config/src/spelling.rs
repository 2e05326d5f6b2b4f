//! Finds the name to offer in a "did you mean" error.

/// The candidate that `word` is most likely a misspelling of, if any is close. Letter case is ignored.
pub fn nearest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let scored = candidates.into_iter().map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_name_is_offered() {
        let names = ["listen", "max_bytes", "max_messages"];
        assert_eq!(nearest("Lisen", names), Some("listen"));
        assert_eq!(nearest("max-msgs", names), Some("max_messages"));
        assert_eq!(nearest("colour", names), None);
    }
}
