//! Parses JMS message selectors, which a filter embeds as `jms('...')`.
//!
//! The syntax is that of other filters, so their parser is used. The operands and the types are JMS's own, from section
//! 3.8.1 of Jakarta Messaging 3.1.

mod term;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::BTreeMap;

use sqlparser::ast::{BinaryOperator, Expr, InTarget, UnaryOperator, Value};
use sqlparser::tokenizer::Token;
use waypost_mcl::BadFilter;

use self::term::{Term, Typed};
use super::sql::{self, AT_LEAST, AT_MOST, Like, Reader, start};
use super::value::Arithmetic;
use super::{Expression, fault};

const EQUAL: &[Ordering] = &[Ordering::Equal];
const UNEQUAL: &[Ordering] = &[Ordering::Less, Ordering::Greater];

pub(super) fn parse(text: &str) -> Result<Box<dyn Expression>, BadFilter> {
    // Outside strings, two minus signs are operators, where SQL would start a comment.
    let spaced =
        |(at, piece): (usize, &str)| if at % 2 == 0 { piece.replace("--", "- - ") } else { piece.into() };
    let text = Vec::from_iter(text.split('\'').enumerate().map(spaced)).join("'");
    let (tree, operands) = sql::syntax_tree(&text, operand)?;
    Ok(Box::new(Checker { operands }.typed(&tree, Type::Condition)?))
}

fn operand(reader: &mut Reader, at: u32, token: &Token) -> Result<Term, BadFilter> {
    let number = match token {
        Token::SingleQuotedString(text) => return Ok(Term::Constant(Typed::Text(text.clone().into()))),
        Token::Word(word) => return Ok(Term::Identifier(word.value.clone())),
        Token::Placeholder(name) if name.starts_with('$') => return Ok(Term::Identifier(name.clone())),
        Token::Number(digits, _) => {
            number(digits, reader.take_suffix(at + digits.len() as u32, &["l", "f", "d"]))
        }
        Token::HexStringLiteral(digits) => {
            reader.take_suffix(at + 2 + digits.len() as u32, &["l"]);
            u64::from_str_radix(digits, 16).ok().map(|bits| Typed::Exact(bits.cast_signed()))
        }
        _ => return Err(fault(at, format!("{token} cannot stand in a selector"))),
    };
    number.map(Term::Constant).ok_or_else(|| fault(at, format!("{token} is not a valid number")))
}

/// Reads a number as Java does.
fn number(digits: &str, suffix: Option<String>) -> Option<Typed<'static>> {
    match suffix.map(|it| it.to_ascii_lowercase()).as_deref() {
        Some("f") => digits.parse::<f32>().ok().map(|it| Typed::Approximate(it.into())),
        suffix if suffix == Some("d") || digits.contains(['.', 'e', 'E']) => {
            digits.parse().ok().map(Typed::Approximate)
        }
        // The lowest long is written as the negation of a number that is one too large.
        _ => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 })
            .ok()
            .filter(|it| *it <= i64::MIN.unsigned_abs())
            .map(|it| Typed::Exact(it.cast_signed())),
    }
}

/// What is known about a term's type when the selector is parsed. An identifier may have any.
#[derive(Clone, Copy, PartialEq)]
enum Type {
    Condition,
    Number,
    Text,
}

impl Type {
    fn of(term: &Term) -> Option<Self> {
        match term {
            Term::Identifier(_) | Term::Constant(Typed::Null) => None,
            Term::Constant(Typed::Text(_)) => Some(Self::Text),
            Term::Constant(Typed::Exact(_) | Typed::Approximate(_)) | Term::Arithmetic(..) => {
                Some(Self::Number)
            }
            _ => Some(Self::Condition),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Condition => "a condition",
            Self::Number => "a number",
            Self::Text => "a string",
        }
    }
}

struct Checker {
    operands: BTreeMap<u32, Term>,
}

impl Checker {
    fn typed(&mut self, expr: &Expr, wanted: Type) -> Result<Term, BadFilter> {
        let term = self.term(expr)?;
        match Type::of(&term).filter(|found| *found != wanted) {
            Some(found) => {
                Err(fault(start(expr), format!("expected {}, found {}", wanted.name(), found.name())))
            }
            None => Ok(term),
        }
    }

    fn string(&mut self, expr: &Expr) -> Result<String, BadFilter> {
        match self.term(expr)? {
            Term::Constant(Typed::Text(text)) => Ok(text.into_owned()),
            _ => Err(fault(start(expr), "expected a string in single quotes")),
        }
    }

    fn term(&mut self, whole: &Expr) -> Result<Term, BadFilter> {
        let negated_if = |negated: bool, term: Term| if negated { Term::Not(term.into()) } else { term };
        Ok(match whole {
            Expr::Nested(inner) => self.term(inner)?,
            Expr::Value(value) => match value.value {
                Value::Null => Term::Constant(Typed::Null),
                Value::Boolean(truth) => Term::Constant(Typed::Bool(truth)),
                _ => self.operands.remove(&start(whole)).ok_or_else(|| unsupported(whole))?,
            },
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => {
                Term::Not(self.typed(expr, Type::Condition)?.into())
            }
            Expr::UnaryOp { op, expr } => {
                let sign = Term::Constant(Typed::Exact(if *op == UnaryOperator::Minus { -1 } else { 1 }));
                Term::Arithmetic(Arithmetic::Multiply, [sign, self.typed(expr, Type::Number)?].into())
            }
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right)?,
            Expr::IsNull(expr) => Term::IsNull(self.term(expr)?.into()),
            Expr::IsNotNull(expr) => Term::Not(Term::IsNull(self.term(expr)?.into()).into()),
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                let strings = list.iter().map(|item| self.string(item)).collect::<Result<_, _>>()?;
                negated_if(*negated, Term::In(self.typed(expr, Type::Text)?.into(), strings))
            }
            Expr::Between { expr, negated, low, high } => {
                let mut number = |expr| self.typed(expr, Type::Number);
                Term::Between {
                    terms: [number(expr)?, number(low)?, number(high)?].into(),
                    is_negated: *negated,
                }
            }
            Expr::Like { expr, negated, pattern, escape_char, .. } => {
                let one_character =
                    |it| self.string(it)?.parse().map_err(|_| fault(start(it), "ESCAPE takes one character"));
                let escape = escape_char.as_deref().map(one_character).transpose()?;
                let like = Like::new(&self.string(pattern)?, escape, false);
                let like =
                    like.ok_or_else(|| fault(start(pattern), "the pattern ends in its escape character"))?;
                negated_if(*negated, Term::Like(self.typed(expr, Type::Text)?.into(), like))
            }
            _ => return Err(unsupported(whole)),
        })
    }

    fn binary(&mut self, left: &Expr, operator: &BinaryOperator, right: &Expr) -> Result<Term, BadFilter> {
        let mut both =
            |wanted| Ok::<_, BadFilter>(Box::new([self.typed(left, wanted)?, self.typed(right, wanted)?]));
        Ok(match operator {
            BinaryOperator::And => Term::And(both(Type::Condition)?),
            BinaryOperator::Or => Term::Or(both(Type::Condition)?),
            BinaryOperator::Plus => Term::Arithmetic(Arithmetic::Add, both(Type::Number)?),
            BinaryOperator::Minus => Term::Arithmetic(Arithmetic::Subtract, both(Type::Number)?),
            BinaryOperator::Multiply => Term::Arithmetic(Arithmetic::Multiply, both(Type::Number)?),
            BinaryOperator::Divide => Term::Arithmetic(Arithmetic::Divide, both(Type::Number)?),
            BinaryOperator::Modulo => Term::Arithmetic(Arithmetic::Remainder, both(Type::Number)?),
            BinaryOperator::Lt => Term::Compare(&[Ordering::Less], both(Type::Number)?),
            BinaryOperator::Gt => Term::Compare(&[Ordering::Greater], both(Type::Number)?),
            BinaryOperator::LtEq => Term::Compare(AT_MOST, both(Type::Number)?),
            BinaryOperator::GtEq => Term::Compare(AT_LEAST, both(Type::Number)?),
            BinaryOperator::Eq => Term::Compare(EQUAL, [self.term(left)?, self.term(right)?].into()),
            BinaryOperator::NotEq => Term::Compare(UNEQUAL, [self.term(left)?, self.term(right)?].into()),
            _ => return Err(unsupported(left)),
        })
    }
}

fn unsupported(expr: &Expr) -> BadFilter {
    fault(
        start(expr),
        "a selector supports = <> < <= > >= + - * /, AND, OR, NOT, IN, BETWEEN, LIKE and IS NULL",
    )
}
