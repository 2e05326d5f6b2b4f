//! Pattern matching for SQL's `LIKE`, with its work charged to the filter's budget.

use crate::filter::Budget;

pub(in crate::filter) struct Like(Vec<Piece>);

#[derive(Clone, Copy, PartialEq)]
enum Piece {
    Exactly(char),
    /// `_`, which matches one character.
    One,
    /// `%`, which matches any text.
    Any,
}

impl Like {
    /// Compiles a pattern. Returns `None` if the pattern ends with its escape character.
    pub(in crate::filter) fn new(pattern: &str, escape: Option<char>, lower_case: bool) -> Option<Self> {
        let exactly = |c: char| Piece::Exactly(if lower_case { c.to_ascii_lowercase() } else { c });
        let mut pieces = Vec::new();
        let mut chars = pattern.chars();
        while let Some(c) = chars.next() {
            pieces.push(match c {
                _ if Some(c) == escape => exactly(chars.next()?),
                '_' => Piece::One,
                '%' => Piece::Any,
                _ => exactly(c),
            });
        }
        Some(Self(pieces))
    }

    /// Matches `text`, or returns `None` if the budget runs out. Only the latest `%` ever backtracks, because it can
    /// absorb any text that an earlier one could.
    pub(in crate::filter) fn matches(&self, text: &str, budget: &Budget) -> Option<bool> {
        let (mut pieces, mut text) = (self.0.iter(), text.chars());
        let mut retry = None;
        loop {
            budget.spend(1)?;
            let fits = match pieces.next() {
                Some(Piece::Any) if pieces.len() == 0 => return Some(true),
                Some(Piece::Any) => {
                    retry = Some((pieces.clone(), text.clone()));
                    true
                }
                Some(Piece::One) => text.next().is_some(),
                Some(&Piece::Exactly(c)) => text.next() == Some(c),
                None if text.as_str().is_empty() => return Some(true),
                None => false,
            };
            if !fits {
                let Some((after, rest)) = &mut retry else { return Some(false) };
                if rest.next().is_none() {
                    return Some(false);
                }
                (pieces, text) = (after.clone(), rest.clone());
            }
        }
    }
}
