//! Parses an XPath expression, rejects what could never be evaluated, and inserts charges that bound its work.
//!
//! A charge is a predicate that reads a variable whose name is a number of steps. The variable is true if the budget
//! can pay for those steps, and otherwise unbound. An unbound variable is an error, which is the only way to stop the
//! evaluator partway.

use std::mem;
use std::ops::RangeInclusive;

use waypost_mcl::BadFilter;
use xpath_eval::{Expr, FilterExpr, FunctionCall, PathExpr, PrimaryExpr, QName, RelationalOp, Step};

use super::XPath;
use super::tree::VISIT;
use crate::filter::{NESTING, fault, no_such, position};

/// The deepest parsed expression. Each operator in a chain adds a level, and evaluation is recursive.
const DEPTH: usize = 64;

/// The most nodes on the right of a comparison between two node sets. The evaluator tries every pair and cannot be
/// interrupted, so a larger set ends the evaluation.
const PAIRED: usize = 64;

/// The functions of XPath 1.0, with how many arguments each takes. `id` is left out because it needs a DTD.
const FUNCTIONS: [(&str, RangeInclusive<usize>); 26] = [
    ("boolean", 1..=1),
    ("ceiling", 1..=1),
    ("concat", 2..=usize::MAX),
    ("contains", 2..=2),
    ("count", 1..=1),
    ("false", 0..=0),
    ("floor", 1..=1),
    ("lang", 1..=1),
    ("last", 0..=0),
    ("local-name", 0..=1),
    ("name", 0..=1),
    ("namespace-uri", 0..=1),
    ("normalize-space", 0..=1),
    ("not", 1..=1),
    ("number", 0..=1),
    ("position", 0..=0),
    ("round", 1..=1),
    ("starts-with", 2..=2),
    ("string", 0..=1),
    ("string-length", 0..=1),
    ("substring", 2..=3),
    ("substring-after", 2..=2),
    ("substring-before", 2..=2),
    ("sum", 1..=1),
    ("translate", 3..=3),
    ("true", 0..=0),
];

/// The functions whose argument is a node set.
const OF_NODES: [&str; 5] = ["count", "sum", "name", "local-name", "namespace-uri"];

pub(super) fn compile(source: &str) -> Result<XPath, BadFilter> {
    check_nesting(source)?;
    let mut expr = xpath_eval::parse(source)
        .map_err(|error| fault(position(source, error.position), format!("in XPath, {}", error.message)))?;
    let cost = Checker { source }.expr(&mut expr, 0)?;
    Ok(XPath { expr, steps: cost.total(), passes: 1 + cost.passes })
}

/// Limits nesting before parsing, because the parser recurses without limit at each bracket and minus sign.
fn check_nesting(source: &str) -> Result<(), BadFilter> {
    let (mut brackets, mut signs, mut quote) = (0_usize, 0, None);
    for (at, c) in (1..).zip(source.chars()).filter(|(_, c)| !c.is_whitespace()) {
        signs = if c == '-' && quote.is_none() { signs + 1 } else { 0 };
        match c {
            _ if quote.is_some() => quote = quote.filter(|&open| open != c),
            '"' | '\'' => quote = Some(c),
            '(' | '[' => brackets += 1,
            ')' | ']' => brackets = brackets.saturating_sub(1),
            _ => {}
        }
        if brackets.max(signs) > NESTING {
            return Err(fault(at, format!("brackets and signs may nest {NESTING} deep; use fewer")));
        }
    }
    Ok(())
}

/// The cost of an expression itself, as opposed to the reads of the document that `tree` charges for.
#[derive(Clone, Copy, Default)]
struct Cost {
    /// The steps needed to evaluate the expression once.
    steps: usize,
    /// The total size of the expression's literals, in bytes.
    bytes: usize,
    /// The most times that nested functions process the same byte.
    passes: usize,
}

impl Cost {
    const ONE: Self = Self { steps: VISIT, bytes: 0, passes: 0 };

    fn total(self) -> usize {
        self.steps + self.bytes * (1 + self.passes)
    }

    fn and(self, other: Self) -> Self {
        let passes = self.passes.max(other.passes);
        Self { steps: self.steps + other.steps, bytes: self.bytes + other.bytes, passes }
    }
}

struct Checker<'a> {
    source: &'a str,
}

impl Checker<'_> {
    /// Makes an error at the first occurrence of `text` in the source, since the syntax tree has no positions.
    fn fault(&self, text: &str, why: impl Into<String>) -> BadFilter {
        fault(position(self.source, self.source.find(text).unwrap_or(0)), why)
    }

    fn expr(&self, expr: &mut Expr, depth: usize) -> Result<Cost, BadFilter> {
        if depth > DEPTH {
            return Err(fault(1, format!("XPath may chain or nest {DEPTH} operators; use fewer")));
        }
        let depth = depth + 1;
        let cost = match expr {
            Expr::Union(left, right) if !(is_nodes(left) && is_nodes(right)) => {
                return Err(self.fault("|", "| joins paths; for conditions, use or"));
            }
            Expr::Equality(left, _, right) | Expr::Relational(left, _, right) => {
                let mut cost = self.expr(left, depth)?.and(self.expr(right, depth)?);
                if is_nodes(left) && is_nodes(right) {
                    limit_to_paired(right);
                    cost.passes += 1;
                }
                cost
            }
            Expr::Or(left, right)
            | Expr::And(left, right)
            | Expr::Union(left, right)
            | Expr::Additive(left, _, right)
            | Expr::Multiplicative(left, _, right) => self.expr(left, depth)?.and(self.expr(right, depth)?),
            Expr::Negate(inner) => self.expr(inner, depth)?,
            Expr::Path(PathExpr::Location(path)) => self.steps(&mut path.steps, depth)?,
            Expr::Path(PathExpr::Filter(filter)) => self.filter(filter, false, depth)?,
            Expr::Path(PathExpr::FilterLocation(filter, path)) => {
                self.filter(filter, true, depth)?.and(self.steps(&mut path.steps, depth)?)
            }
        };
        Ok(cost.and(Cost::ONE))
    }

    fn steps(&self, steps: &mut [Step], depth: usize) -> Result<Cost, BadFilter> {
        steps
            .iter_mut()
            .try_fold(Cost::ONE, |cost, step| Ok(cost.and(self.charge(&mut step.predicates, depth)?)))
    }

    /// Inserts a charge before `predicates`, so that each node pays for them before they are evaluated on it.
    fn charge(&self, predicates: &mut Vec<Expr>, depth: usize) -> Result<Cost, BadFilter> {
        let cost = self.all(predicates, depth)?;
        predicates.insert(0, charge(cost.total()));
        // The evaluator inspects the predicates even when there are no nodes to charge.
        Ok(Cost { steps: VISIT + cost.steps / VISIT, bytes: 0, passes: cost.passes })
    }

    fn all(&self, list: &mut [Expr], depth: usize) -> Result<Cost, BadFilter> {
        list.iter_mut().try_fold(Cost::ONE, |cost, expr| Ok(cost.and(self.expr(expr, depth)?)))
    }

    fn filter(&self, filter: &mut FilterExpr, has_steps: bool, depth: usize) -> Result<Cost, BadFilter> {
        let cost = match &mut filter.primary {
            PrimaryExpr::Variable(_) => {
                return Err(self.fault("$", "there are no variables; write the value"));
            }
            PrimaryExpr::Parenthesized(inner) => self.expr(inner, depth)?,
            PrimaryExpr::Literal(text) => Cost { bytes: text.len(), ..Cost::default() },
            // A number may be converted to text, with one byte for each digit.
            PrimaryExpr::Number(number) => Cost { bytes: number.to_string().len(), ..Cost::default() },
            PrimaryExpr::Function(call) => self.call(call, depth)?,
        };
        if filter.predicates.is_empty() && !has_steps {
            return Ok(cost);
        }
        if !matches!(&filter.primary, PrimaryExpr::Parenthesized(inner) if is_nodes(inner)) {
            return Err(
                self.fault(if has_steps { "/" } else { "[" }, "only a path can be followed by / or [")
            );
        }
        Ok(cost.and(self.charge(&mut filter.predicates, depth)?))
    }

    fn call(&self, call: &mut FunctionCall, depth: usize) -> Result<Cost, BadFilter> {
        let name = match &call.name.prefix {
            Some(prefix) => format!("{prefix}:{}", call.name.local),
            None => call.name.local.clone(),
        };
        let wrong = |why| Err(self.fault(&format!("{name}("), why));
        let Some((_, arity)) = FUNCTIONS.iter().find(|(known, _)| *known == name) else {
            return wrong(no_such("XPath function", &name, &FUNCTIONS.map(|(name, _)| name)));
        };
        if !arity.contains(&call.args.len()) {
            let more = if call.args.len() < *arity.start() { "more" } else { "fewer" };
            return wrong(format!("{name}() takes {more} arguments"));
        }
        if OF_NODES.contains(&name.as_str()) && !call.args.iter().all(is_nodes) {
            return wrong(format!("{name}() takes a path"));
        }
        let passes = match (name.as_str(), call.args.get(1).and_then(as_primary)) {
            // `translate` searches its second argument for each character of the first.
            ("translate", Some(PrimaryExpr::Literal(from))) => 2 + from.len() / 4,
            ("translate", _) => {
                return wrong("the second argument of translate() must be text in quotes".into());
            }
            _ => 1,
        };
        let cost = self.all(&mut call.args, depth)?;
        Ok(Cost { passes: cost.passes + passes, ..cost })
    }
}

fn as_primary(expr: &Expr) -> Option<&PrimaryExpr> {
    match expr {
        Expr::Path(PathExpr::Filter(filter)) => Some(&filter.primary),
        _ => None,
    }
}

/// Whether `expr` evaluates to a node set.
fn is_nodes(expr: &Expr) -> bool {
    match as_primary(expr) {
        Some(PrimaryExpr::Parenthesized(inner)) => is_nodes(inner),
        Some(_) => false,
        None => matches!(expr, Expr::Path(_) | Expr::Union(..)),
    }
}

/// Rewrites `nodes` as `(nodes)[last() <= PAIRED or CHARGE]`, with a charge that no budget can pay.
fn limit_to_paired(nodes: &mut Expr) {
    let limit = primary(PrimaryExpr::Number(PAIRED as f64));
    let few = Expr::Relational(call("last", Vec::new()).into(), RelationalOp::Le, limit.into());
    let predicates = vec![Expr::Or(few.into(), charge(usize::MAX).into())];
    let inner = mem::replace(nodes, primary(PrimaryExpr::Number(0.0)));
    *nodes = Expr::Path(PathExpr::Filter(FilterExpr {
        primary: PrimaryExpr::Parenthesized(inner.into()),
        predicates,
    }));
}

/// Builds the predicate that charges `steps`. It calls `boolean()` because a bare variable could be a position, which
/// would disable the evaluator's optimisations.
fn charge(steps: usize) -> Expr {
    call("boolean", vec![primary(PrimaryExpr::Variable(QName { prefix: None, local: steps.to_string() }))])
}

fn call(name: &str, args: Vec<Expr>) -> Expr {
    primary(PrimaryExpr::Function(FunctionCall { name: QName { prefix: None, local: name.into() }, args }))
}

fn primary(primary: PrimaryExpr) -> Expr {
    Expr::Path(PathExpr::Filter(FilterExpr { primary, predicates: Vec::new() }))
}
