//! Evaluates XPath 1.0 on an XML body, for `xpath('...')` in a filter.
//!
//! The evaluator has no limit on its work, so it is metered from two sides. [`tree`] charges the budget for each node
//! and byte that the evaluator reads. [`check`] inserts charges into the expression, which end the evaluation once the
//! budget is spent.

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
    /// The fixed cost of the expression, apart from its inserted charges and its reads of the document.
    steps: usize,
    /// How many times the expression may process each byte that it reads.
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
        let charge = |name: &QName| budget.spend(name.local.parse().ok()?).map(|()| Outcome::Boolean(true));
        let namespace = |prefix: &str| root.first_declared(prefix);
        let mut context = EvaluationContext::new(root);
        context.variables = Some(&charge);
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
