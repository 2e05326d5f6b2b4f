//! XPath 1.0 over an XML body.
//!
//! The evaluator has no limit on its work, so it is metered from both sides: the [`tree`] charges for each
//! node and byte that it hands out, and [`check`] puts tolls in the expression, which end the evaluation once
//! they cannot be paid.

mod check;
mod document;
mod tree;

use waypost_mcl::BadFilter;
use xpath_eval::{EvaluationContext, Expr, QName, Value as Outcome};

pub(super) use self::document::read;
use self::tree::{Meter, Node};
use super::value::Number;
use super::{Budget, Expression, Subject, Value};

struct XPath {
    expr: Expr,
    /// What it costs apart from its tolls and what it reads.
    steps: usize,
    /// How many times over it may work through each byte that it reads.
    passes: usize,
}

pub(super) fn parse(source: &str) -> Result<Box<dyn Expression>, BadFilter> {
    Ok(Box::new(check::compile(source)?))
}

impl XPath {
    fn evaluate<R>(&self, subject: &Subject, budget: &Budget, read: fn(Outcome<Node>) -> R) -> Option<R> {
        budget.spend(self.steps)?;
        let meter = Meter { budget, passes: self.passes };
        let root = Node::root(subject.xml()?, &meter);
        let toll = |name: &QName| budget.spend(name.local.parse().ok()?).map(|()| Outcome::Boolean(true));
        let namespace = |prefix: &str| root.first_declared(prefix);
        let mut context = EvaluationContext::new(root);
        context.variables = Some(&toll);
        context.namespaces = Some(&namespace);
        xpath_eval::evaluate(&self.expr, &context).ok().map(read)
    }
}

impl Expression for XPath {
    fn holds(&self, subject: &Subject, budget: &Budget) -> Option<bool> {
        self.evaluate(subject, budget, |outcome| outcome.to_boolean())
    }

    fn value<'a>(&'a self, subject: &'a Subject, budget: &Budget) -> Value<'a> {
        let value = self.evaluate(subject, budget, |outcome| match outcome {
            Outcome::NodeSet(nodes) if nodes.is_empty() => Value::Null,
            Outcome::Boolean(truth) => Value::Bool(truth),
            Outcome::Number(number) => Number::from_float(number).map_or(Value::Null, Value::Number),
            text => Value::Untyped(text.to_xpath_string().into()),
        });
        value.unwrap_or(Value::Unknown)
    }
}
