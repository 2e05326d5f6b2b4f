//! The first pass over a filter: extracts the operands, and rejects any SQL that filters do not support.
//!
//! `sqlparser` knows all of SQL, but it is given only a few operators with placeholders between them. So an untrusted
//! filter cannot reach the rest of its grammar, and a field may have any name, even `body.select`.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::vec;

use sqlparser::tokenizer::{Location, Span, Token, TokenWithSpan, Tokenizer, Word};
use waypost_mcl::BadFilter;

use super::dialect::Plain;
use super::term::{Constant, Term};
use crate::filter::subject::Member;
use crate::filter::value::Number;
use crate::filter::{Field, LANGUAGES, NESTING, fault, no_such, position};

/// The most operators in a filter. Each adds a level to the tree, which is walked by recursion.
const OPERATORS: usize = 256;

const KEYWORDS: [&str; 8] = ["AND", "OR", "NOT", "IN", "BETWEEN", "LIKE", "ESCAPE", "IS"];
const FIELDS: [&str; 5] = ["header", "body", "priority", "origin", "topic"];

pub(super) const SUPPORTED: &str =
    "filters support = <> < <= > >= + - * / %, AND, OR, NOT, IN, BETWEEN, LIKE and IS";

/// The input for the parser. Every token is on line 1, and its column is its position in the filter.
pub(super) struct Screened<T> {
    pub(super) tokens: Vec<TokenWithSpan>,
    /// The operand that each placeholder stands for, by position.
    pub(super) operands: BTreeMap<u32, T>,
}

/// Reads the operand that begins with a token, which is at this position.
pub(in crate::filter) type ReadOperand<T> = fn(&mut Reader, u32, &Token) -> Result<T, BadFilter>;

pub(super) fn screen<T>(text: &str, operand: ReadOperand<T>) -> Result<Screened<T>, BadFilter> {
    let mut reader = Reader::new(text)?;
    let mut screened = Screened { tokens: Vec::new(), operands: BTreeMap::new() };
    let (mut depth, mut operators) = (0_usize, 0);
    while let Some((at, mut token)) = reader.tokens.next() {
        match &token {
            Token::LParen => depth += 1,
            Token::RParen => depth = depth.saturating_sub(1),
            Token::Comma => {}
            Token::Eq | Token::Neq | Token::Lt | Token::LtEq | Token::Gt | Token::GtEq => operators += 1,
            Token::Plus | Token::Minus | Token::Mul | Token::Div | Token::Mod => {
                // A sign after a comma is not counted, because a list of negative numbers makes the tree no deeper.
                let listed = screened.tokens.last().is_some_and(|last| last.token == Token::Comma);
                operators += usize::from(!listed);
            }
            Token::Word(word) if is_one_of(word, &KEYWORDS) => operators += 1,
            Token::Word(word) if is_one_of(word, &["TRUE", "FALSE", "NULL"]) => {}
            _ => {
                if screened.tokens.last().is_some_and(|last| ends_operand(&last.token)) {
                    return Err(fault(at, misplaced(&token)));
                }
                screened.operands.insert(at, operand(&mut reader, at, &token)?);
                token = Token::Placeholder(token.to_string());
            }
        }
        if depth > NESTING {
            return Err(fault(at, format!("brackets may nest {NESTING} deep; use fewer")));
        }
        if operators > OPERATORS {
            let why = format!(
                "a filter may have at most {OPERATORS} operators; IN (...) counts as one, however long"
            );
            return Err(fault(at, why));
        }
        let place = Location::new(1, at.into());
        screened.tokens.push(TokenWithSpan::new(token, Span::new(place, place)));
    }
    Ok(screened)
}

fn is_one_of(word: &Word, names: &[&str]) -> bool {
    word.quote_style.is_none() && names.iter().any(|name| word.value.eq_ignore_ascii_case(name))
}

fn ends_operand(token: &Token) -> bool {
    matches!(token, Token::Placeholder(_) | Token::RParen)
}

fn misplaced(token: &Token) -> String {
    format!("{token} cannot stand here; {SUPPORTED}")
}

pub(in crate::filter) struct Reader {
    tokens: Peekable<vec::IntoIter<(u32, Token)>>,
    /// The position just after the end of the filter.
    end: u32,
}

impl Reader {
    fn new(text: &str) -> Result<Self, BadFilter> {
        let mut lines = vec![0];
        lines.extend((1..).zip(text.chars()).filter(|&(_, c)| c == '\n').map(|(at, _)| at));
        let place = |location: Location| {
            let before = lines.get((location.line as usize).saturating_sub(1));
            before.unwrap_or(&0) + location.column as u32
        };
        let tokens = Tokenizer::new(&Plain, text).tokenize_with_location().map_err(|error| {
            // The tokenizer reads the dot in `[0]._id` as the start of a number.
            let remedy = if error.message.ends_with("'_'") { "; put the name in double quotes" } else { "" };
            fault(place(error.location), super::sentence(&error.message) + remedy)
        })?;
        let tokens = tokens.into_iter().filter(|token| !matches!(token.token, Token::Whitespace(_)));
        let tokens: Vec<_> = tokens.map(|token| (place(token.span.start), token.token)).collect();
        Ok(Self { tokens: tokens.into_iter().peekable(), end: position(text, text.len()) })
    }

    fn next(&mut self) -> (u32, Token) {
        self.tokens.next().unwrap_or((self.end, Token::EOF))
    }

    /// Takes the next token if it is one of these words, and starts at this position.
    pub(in crate::filter) fn take_suffix(&mut self, at: u32, words: &[&str]) -> Option<String> {
        let is_suffix = |(start, token): &(u32, Token)| {
            *start == at && matches!(token, Token::Word(it) if is_one_of(it, words))
        };
        self.tokens.next_if(is_suffix).map(|(_, token)| token.to_string())
    }

    fn take(&mut self, wanted: &Token) -> bool {
        self.tokens.next_if(|(_, token)| token == wanted).is_some()
    }

    fn expect(&mut self, wanted: &Token) -> Result<(), BadFilter> {
        let (at, token) = self.next();
        if token == *wanted { Ok(()) } else { Err(fault(at, format!("expected {wanted}"))) }
    }

    /// Reads the operand that begins with `first`.
    pub(super) fn operand(&mut self, at: u32, first: &Token) -> Result<Term, BadFilter> {
        match first {
            Token::SingleQuotedString(text) => Ok(Term::Constant(Constant::Text(text.clone()))),
            Token::Number(digits, false) => match Number::parse(digits) {
                Some(number) => Ok(Term::Constant(Constant::Number(number))),
                None => Err(fault(at, format!("{digits} is too large for a number"))),
            },
            Token::Word(word) if word.quote_style.is_some() => {
                Err(fault(at, format!("text goes in single quotes, as in '{}'", word.value)))
            }
            Token::Word(word) if self.take(&Token::LParen) => self.embedded(at, &word.value),
            Token::Word(word) => self.field(at, &word.value).map(Term::Field),
            _ => Err(fault(at, misplaced(first))),
        }
    }

    fn field(&mut self, at: u32, name: &str) -> Result<Field, BadFilter> {
        match name.to_ascii_lowercase().as_str() {
            "priority" => Ok(Field::Priority),
            "origin" => Ok(Field::Origin),
            "topic" => Ok(Field::Topic),
            "body" => self.path().map(Field::Body),
            "header" => match self.path()?.as_slice() {
                [Member::Named(name)] => Ok(Field::Header(name.clone())),
                _ => Err(fault(at, "a header has one name, as in header.unit or header.\"app.version\"")),
            },
            _ => {
                let why = no_such("field", name, &FIELDS);
                Err(fault(at, format!("{why} (a field reads like body.{name}, and text like '{name}')")))
            }
        }
    }

    fn path(&mut self) -> Result<Vec<Member>, BadFilter> {
        let mut path = Vec::new();
        loop {
            if self.take(&Token::Period) {
                let (at, token) = self.next();
                let Token::Word(word) = token else {
                    return Err(fault(at, "expected a name after the dot"));
                };
                self.refuse_hyphen(at, &word)?;
                path.push(Member::Named(word.value));
            } else if self.take(&Token::LBracket) {
                let (at, token) = self.next();
                let member = match token {
                    Token::Number(digits, false) => digits.parse().ok().map(Member::At),
                    Token::SingleQuotedString(name) => Some(Member::Named(name)),
                    _ => None,
                };
                path.push(member.ok_or_else(|| fault(at, "expected an index from 0, as in body.items[0]"))?);
                self.expect(&Token::RBracket)?;
            } else {
                return Ok(path);
            }
        }
    }

    /// Rejects a hyphen right after a name. SQL would read `header.content-type` as a subtraction, and would even
    /// accept `body.line-1` as one.
    fn refuse_hyphen(&mut self, at: u32, word: &Word) -> Result<(), BadFilter> {
        let after = at + word.value.chars().count() as u32;
        if word.quote_style.is_none() && self.tokens.peek() == Some(&(after, Token::Minus)) {
            let why = "put a name with a hyphen in double quotes, as in header.\"content-type\"; \
                       to subtract, put a space before the minus";
            return Err(fault(after, why));
        }
        Ok(())
    }

    /// Reads the rest of a call such as `xpath('...')`, after the opening bracket.
    fn embedded(&mut self, at: u32, name: &str) -> Result<Term, BadFilter> {
        let Some((_, parse)) = LANGUAGES.iter().find(|(known, _)| name.eq_ignore_ascii_case(known)) else {
            return Err(fault(at, no_such("function", name, &LANGUAGES.map(|(name, _)| name))));
        };
        let (quote, token) = self.next();
        let Token::SingleQuotedString(source) = token else {
            return Err(fault(quote, format!("{name} takes one expression, in single quotes")));
        };
        let expression = parse(&source).map_err(|inner| {
            // Map the position back to the filter's text, in which each quote was written twice.
            let doubled = source.chars().take(inner.position as usize - 1).filter(|&c| c == '\'').count();
            fault(quote + inner.position + doubled as u32, inner.why)
        })?;
        self.expect(&Token::RParen)?;
        Ok(Term::Embedded(expression))
    }
}
