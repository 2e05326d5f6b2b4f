//! Collects what a reader left out, merged, renamed or guessed, so that the user hears of it.
//!
//! All cases of one kind share one remark, which gives their number and the first of them. So the number of remarks
//! does not grow with the file.

use std::fmt::Display;

use super::error::line_at;

/// The remarks about one file.
#[derive(Debug, Default)]
pub(super) struct Remarks(Vec<Remark>);

#[derive(Debug)]
struct Remark {
    what: String,
    count: usize,
    example: String,
    /// The byte offset of the example.
    at: usize,
}

impl Remarks {
    /// Counts one case at the offset `at`. `what` is a sentence in the plural, and identifies the kind of case.
    pub(super) fn note(&mut self, at: usize, what: &str, example: impl Display) {
        match self.0.iter_mut().find(|remark| remark.what == what) {
            Some(remark) => {
                remark.count += 1;
                if at < remark.at {
                    (remark.at, remark.example) = (at, example.to_string());
                }
            }
            None => self.0.push(Remark { what: what.into(), count: 1, example: example.to_string(), at }),
        }
    }

    /// Adds `bytes` to each offset, for a reader that skipped the start of its text.
    pub(super) fn shift(&mut self, bytes: usize) {
        self.0.iter_mut().for_each(|remark| remark.at += bytes);
    }

    /// One sentence for each kind of case, in the order of the `text` that was read.
    pub(super) fn into_sentences(mut self, text: &str) -> Vec<String> {
        self.0.sort_by_key(|remark| remark.at);
        let sentence = |Remark { what, count, example, at }| {
            let such_as = if count == 1 { ":" } else { ", such as" };
            format!("{what} ({count}{such_as} {example} on line {})", line_at(text, at))
        };
        self.0.into_iter().map(sentence).collect()
    }
}

/// The start of a text from a file, in quotes and safe to print.
pub(super) fn quoted(text: &str) -> String {
    const SHOWN: usize = 60;
    let start = text.chars().take(SHOWN).map(|c| if c.is_control() { ' ' } else { c });
    let shown: String = start.chain(text.chars().nth(SHOWN).map(|_| '…')).collect();
    format!("\"{shown}\"")
}
