//! The SQL dialect with which `sqlparser` reads filters.

use sqlparser::ast::{Expr, UnaryOperator};
use sqlparser::dialect::{Dialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

/// Standard SQL, with no vendor extensions.
#[derive(Debug)]
pub(super) struct Plain;

impl Dialect for Plain {
    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || matches!(c, '_' | '$')
    }

    /// Replaces the default, which tries every way in which SQL can start an expression. That is slow, takes tens of
    /// kilobytes of stack for each level, and reads a misplaced keyword as a column name.
    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<Expr, ParserError>> {
        let first = parser.next_token();
        let mut unary = |op, binding| {
            parser.parse_subexpr(self.prec_value(binding)).map(|expr| Expr::UnaryOp { op, expr: expr.into() })
        };
        Some(match &first.token {
            Token::Word(word) if word.keyword == Keyword::NOT => {
                unary(UnaryOperator::Not, Precedence::UnaryNot)
            }
            Token::Minus => unary(UnaryOperator::Minus, Precedence::MulDivModOp),
            Token::Plus => unary(UnaryOperator::Plus, Precedence::MulDivModOp),
            Token::LParen => parser
                .parse_expr()
                .and_then(|inner| parser.expect_token(&Token::RParen).map(|_| Expr::Nested(inner.into()))),
            _ => {
                parser.prev_token();
                parser.parse_value().map(Expr::Value).or_else(|_| parser.expected("an expression", first))
            }
        })
    }
}
