//! Parses filters, which are written like SQL's `WHERE` clause.
//!
//! [`tokens`] screens the text and `sqlparser` builds a syntax tree. This file checks the tree's types and converts it
//! to a [`Term`], which is what gets evaluated.

mod dialect;
mod guards;
mod like;
mod term;
mod tokens;

use std::cmp::Ordering;
use std::collections::BTreeMap;

use sqlparser::ast::{BinaryOperator, Expr, InTarget, UnaryOperator, Value, ValueWithSpan};
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;
use waypost_mcl::{BadFilter, Priority};

use self::dialect::Plain;
pub(super) use self::like::Like;
pub(super) use self::term::{AT_LEAST, AT_MOST, decide};
use self::term::{Constant, Term};
pub(super) use self::tokens::Reader;
use self::tokens::{ReadOperand, SUPPORTED, Screened};
use super::value::{Arithmetic, Number};
use super::{Expression, Field, fault, no_such, position};

/// The parser's recursion limit. Each bracket takes a level, and so does each operator that is waiting for its operand.
/// In an unoptimised build a level takes about 50 KiB of stack.
const RECURSION: usize = 24;

pub(super) fn parse(text: &str) -> Result<Box<dyn Expression>, BadFilter> {
    let (tree, operands) = syntax_tree(text, Reader::operand)?;
    Ok(Box::new(Checker { operands }.condition(&tree)?))
}

/// Parses a condition. The tree has a placeholder for each operand, and the operands are returned by their positions.
pub(super) fn syntax_tree<T>(
    text: &str,
    operand: ReadOperand<T>,
) -> Result<(Expr, BTreeMap<u32, T>), BadFilter> {
    let Screened { tokens, operands } = tokens::screen(text, operand)?;
    let mut parser = Parser::new(&Plain).with_recursion_limit(RECURSION).with_tokens_with_locations(tokens);
    let tree = parser.parse_expr();
    let next = parser.peek_token_ref();
    let end = position(text, text.len());
    let stopped = if next.token == Token::EOF { end } else { next.span.start.column as u32 };
    match tree {
        Ok(tree) if next.token == Token::EOF => Ok((tree, operands)),
        Ok(_) => Err(fault(stopped, format!("expected AND, OR or the end, found {}", next.token))),
        Err(ParserError::RecursionLimitExceeded) => Err(fault(
            stopped,
            format!("brackets and operators may nest {RECURSION} deep together; use fewer"),
        )),
        // The parser gives the position only inside its message, and gives none for an error at the end of the text.
        Err(ParserError::ParserError(message) | ParserError::TokenizerError(message)) => {
            Err(match message.rsplit_once(" at Line: 1, Column: ") {
                Some((message, column)) => fault(column.parse().unwrap_or(stopped), sentence(message)),
                None => fault(stopped, sentence(&message)),
            })
        }
    }
}

/// Rewords a message from `sqlparser` to match the style of the other errors.
fn sentence(message: &str) -> String {
    let message = message.replace("Expected:", "expected").replace("found: EOF", "found the end");
    let mut message = message.replace("found:", "found");
    if let Some(initial) = message.get_mut(..1) {
        initial.make_ascii_lowercase();
    }
    message
}

/// What is known about a term's type when the filter is parsed.
#[derive(Clone, Copy, PartialEq)]
enum Type {
    Condition,
    Number,
    Text,
    Priority,
    /// The type depends on the message.
    Dynamic,
}

impl Type {
    fn of(term: &Term) -> Self {
        match term {
            Term::Constant(Constant::Number(_)) | Term::Arithmetic(..) => Self::Number,
            Term::Constant(Constant::Text(_)) | Term::Field(Field::Origin | Field::Topic) => Self::Text,
            Term::Field(Field::Priority) => Self::Priority,
            Term::Constant(Constant::Null) | Term::Field(_) | Term::Embedded(_) => Self::Dynamic,
            _ => Self::Condition,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Condition => "a condition",
            Self::Number => "a number",
            Self::Text => "text",
            Self::Priority => "a priority",
            Self::Dynamic => "a value",
        }
    }
}

struct Checker {
    operands: BTreeMap<u32, Term>,
}

impl Checker {
    fn condition(&mut self, expr: &Expr) -> Result<Term, BadFilter> {
        let term = self.term(expr)?;
        let never = matches!(term, Term::Field(Field::Header(_)));
        if never || !matches!(Type::of(&term), Type::Condition | Type::Dynamic) {
            let found = Type::of(&term).name();
            return Err(fault(
                start(expr),
                format!("this is {found}, not a condition; compare it with something"),
            ));
        }
        Ok(term)
    }

    fn typed(&mut self, expr: &Expr, wanted: Type) -> Result<Term, BadFilter> {
        let term = self.term(expr)?;
        match Type::of(&term) {
            found if found == wanted || found == Type::Dynamic => Ok(term),
            found => Err(fault(start(expr), format!("expected {}, found {}", wanted.name(), found.name()))),
        }
    }

    fn term(&mut self, expr: &Expr) -> Result<Term, BadFilter> {
        match expr {
            Expr::Nested(inner) => self.term(inner),
            Expr::Value(value) => self.operand(value).ok_or_else(|| unsupported(expr)),
            Expr::UnaryOp { op, expr } => self.unary(op, expr),
            Expr::BinaryOp { left, op, right } => self.binary(left, op, right),
            _ => self.predicate(expr),
        }
    }

    fn operand(&mut self, value: &ValueWithSpan) -> Option<Term> {
        match value.value {
            Value::Null => Some(Term::Constant(Constant::Null)),
            Value::Boolean(truth) => Some(Term::Constant(Constant::Bool(truth))),
            _ => self.operands.remove(&(value.span.start.column as u32)),
        }
    }

    fn unary(&mut self, operator: &UnaryOperator, expr: &Expr) -> Result<Term, BadFilter> {
        let operation = match operator {
            UnaryOperator::Not => return Ok(Term::Not(self.condition(expr)?.into())),
            UnaryOperator::Minus => Arithmetic::Subtract,
            UnaryOperator::Plus => Arithmetic::Add,
            _ => return Err(unsupported(expr)),
        };
        let zero = Term::Constant(Constant::Number(Number::Whole(0)));
        Ok(arithmetic(zero, operation, self.typed(expr, Type::Number)?))
    }

    fn binary(&mut self, left: &Expr, operator: &BinaryOperator, right: &Expr) -> Result<Term, BadFilter> {
        let operation = match operator {
            BinaryOperator::And => {
                return Ok(Term::And([self.condition(left)?, self.condition(right)?].into()));
            }
            BinaryOperator::Or => {
                return Ok(Term::Or([self.condition(left)?, self.condition(right)?].into()));
            }
            BinaryOperator::Plus => Arithmetic::Add,
            BinaryOperator::Minus => Arithmetic::Subtract,
            BinaryOperator::Multiply => Arithmetic::Multiply,
            BinaryOperator::Divide => Arithmetic::Divide,
            BinaryOperator::Modulo => Arithmetic::Remainder,
            _ => return self.comparison(left, operator, right),
        };
        Ok(arithmetic(self.typed(left, Type::Number)?, operation, self.typed(right, Type::Number)?))
    }

    fn comparison(
        &mut self,
        left: &Expr,
        operator: &BinaryOperator,
        right: &Expr,
    ) -> Result<Term, BadFilter> {
        let (mut first, mut second) = (self.term(left)?, self.term(right)?);
        coerce(&mut first, left, &second)?;
        coerce(&mut second, right, &first)?;
        let orderings = match operator {
            BinaryOperator::Eq => return Ok(Term::In(first.into(), vec![second])),
            BinaryOperator::NotEq => &[Ordering::Less, Ordering::Greater][..],
            BinaryOperator::Lt => &[Ordering::Less],
            BinaryOperator::Gt => &[Ordering::Greater],
            BinaryOperator::LtEq => AT_MOST,
            BinaryOperator::GtEq => AT_LEAST,
            _ => return Err(unsupported(left)),
        };
        Ok(Term::Compare(first.into(), orderings, second.into()))
    }

    /// Converts `IS`, `IN`, `BETWEEN` and `LIKE`, each of which has a form with `NOT`.
    fn predicate(&mut self, whole: &Expr) -> Result<Term, BadFilter> {
        let (term, negated) = match whole {
            Expr::IsNull(expr) => (Term::Is(self.term(expr)?.into(), None), false),
            Expr::IsNotNull(expr) => (Term::Is(self.term(expr)?.into(), None), true),
            Expr::IsTrue(expr) | Expr::IsNotTrue(expr) | Expr::IsFalse(expr) | Expr::IsNotFalse(expr) => {
                let wanted = matches!(whole, Expr::IsTrue(_) | Expr::IsNotTrue(_));
                let negated = matches!(whole, Expr::IsNotTrue(_) | Expr::IsNotFalse(_));
                (Term::Is(self.typed(expr, Type::Condition)?.into(), Some(wanted)), negated)
            }
            Expr::In { expr, target: InTarget::List(list), negated, .. } => {
                let left = self.term(expr)?;
                let list = list.iter().map(|item| self.compared(item, &left)).collect::<Result<_, _>>()?;
                (Term::In(left.into(), list), *negated)
            }
            Expr::Between { expr, negated, low, high } => {
                let middle = self.term(expr)?;
                let (low, high) = (self.compared(low, &middle)?, self.compared(high, &middle)?);
                (Term::Between([middle, low, high].into()), *negated)
            }
            Expr::Like { expr, negated, pattern, escape_char, .. } => {
                (self.like(expr, pattern, escape_char.as_deref())?, *negated)
            }
            _ => return Err(unsupported(whole)),
        };
        Ok(if negated { Term::Not(term.into()) } else { term })
    }

    /// Converts an item of `IN` or a bound of `BETWEEN`. `other` is the left operand, which sets the type.
    fn compared(&mut self, expr: &Expr, other: &Term) -> Result<Term, BadFilter> {
        let mut term = self.term(expr)?;
        if Type::of(&term) == Type::Priority {
            return Err(fault(start(expr), "put priority first, as in priority IN ('low', 'high')"));
        }
        coerce(&mut term, expr, other)?;
        Ok(term)
    }

    fn like(&mut self, expr: &Expr, pattern: &Expr, escape: Option<&Expr>) -> Result<Term, BadFilter> {
        let term = self.typed(expr, Type::Text)?;
        let escape = escape.map(|escape| {
            self.quoted(escape)?.parse().map_err(|_| fault(start(escape), "ESCAPE takes one character"))
        });
        let escape = escape.transpose()?;
        let like = Like::new(&self.quoted(pattern)?, escape, is_name(&term)).ok_or_else(|| {
            fault(start(pattern), "the pattern ends in its escape character; write that twice")
        })?;
        Ok(Term::Like(term.into(), like))
    }

    fn quoted(&mut self, expr: &Expr) -> Result<String, BadFilter> {
        match self.term(expr)? {
            Term::Constant(Constant::Text(text)) => Ok(text),
            _ => Err(fault(start(expr), "expected text in single quotes")),
        }
    }
}

/// Builds an arithmetic term. Constants are folded, so that the index sees `-1` as a constant.
fn arithmetic(left: Term, operation: Arithmetic, right: Term) -> Term {
    if let (Term::Constant(Constant::Number(left)), Term::Constant(Constant::Number(right))) = (&left, &right)
        && let Some(result) = left.apply(operation, *right)
    {
        return Term::Constant(Constant::Number(result));
    }
    Term::Arithmetic(left.into(), operation, right.into())
}

/// Checks that `term`, which was converted from `expr`, can be compared with `other`. A text constant is converted to a
/// priority level, or to lower case, if `other` calls for that.
fn coerce(term: &mut Term, expr: &Expr, other: &Term) -> Result<(), BadFilter> {
    match (Type::of(term), Type::of(other), &mut *term) {
        (_, Type::Priority, Term::Constant(Constant::Text(name))) => {
            let unknown =
                |_| fault(start(expr), no_such("priority", name, &Priority::ALL.map(Priority::as_str)));
            let priority: Priority = name.parse().map_err(unknown)?;
            *term = Term::Constant(Constant::Number(priority.into()));
        }
        (_, Type::Priority, _) => {
            return Err(fault(start(expr), "compare priority with a name, as in priority >= 'high'"));
        }
        (_, _, Term::Constant(Constant::Text(text))) if is_name(other) => text.make_ascii_lowercase(),
        (Type::Dynamic | Type::Priority, _, _) | (_, Type::Dynamic, _) => {}
        (ours, theirs, _) if ours == theirs => {}
        (ours, theirs, _) => {
            return Err(fault(
                start(expr),
                format!("{} cannot be compared with {}", ours.name(), theirs.name()),
            ));
        }
    }
    Ok(())
}

fn is_name(term: &Term) -> bool {
    matches!(term, Term::Field(Field::Origin | Field::Topic))
}

fn unsupported(expr: &Expr) -> BadFilter {
    fault(start(expr), format!("this is not supported; {SUPPORTED}"))
}

/// The position of the first operand in `tree`.
pub(super) fn start(mut tree: &Expr) -> u32 {
    loop {
        tree = match tree {
            Expr::Value(value) => return value.span.start.column as u32,
            Expr::Nested(expr)
            | Expr::UnaryOp { expr, .. }
            | Expr::BinaryOp { left: expr, .. }
            | Expr::IsNull(expr)
            | Expr::IsNotNull(expr)
            | Expr::In { expr, .. }
            | Expr::Between { expr, .. }
            | Expr::Like { expr, .. } => expr,
            _ => return 1,
        };
    }
}
