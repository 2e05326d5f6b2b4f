//! The values that filter expressions produce, and the rules for comparing them and for arithmetic.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use waypost_mcl::Priority;
use waypost_mcl::limits::FILTER;

use super::budget::Budget;

/// The longest untyped text that is read as a number or a boolean, in bytes, including surrounding spaces.
const SCALAR_TEXT: usize = 128;

/// How many bytes of text are compared for one step of the budget.
pub(super) const BYTES_PER_STEP: usize = 16;

pub(super) enum Value<'a> {
    /// Nothing is known, not even whether the value is null: the body is in another format, or arithmetic has no
    /// result.
    Unknown,
    /// The message does not have the field.
    Null,
    Bool(bool),
    Number(Number),
    Text(&'a str),
    /// The name of a site or a topic, in lower case. Comparing it with text ignores case.
    Name(&'a str),
    /// Text from a header or from XML, neither of which has types. It takes the type of whatever it is compared with.
    Untyped(Cow<'a, str>),
    /// A JSON array or object. It is not null, but it cannot be compared with anything.
    Structure,
}

/// The hash of a value, for the index. Equal values have the same key, and unequal values rarely do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key(u64);

impl Key {
    fn of(value: impl Hash) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
    }
}

/// How many bytes at the start of a text decide its [`Point`]. That is enough for a timestamp.
const POINT_BYTES: usize = 32;

/// The place of a value in the order of its type, for the index. A greater value never has a lower point, but values
/// that are very close may share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Point {
    Number(i64),
    Text([u8; POINT_BYTES]),
}

impl Point {
    fn of_number(number: Number) -> Self {
        // The bits of a float's magnitude, read as an integer, are in the same order as the magnitude.
        let magnitude = number.float().abs().to_bits() as i64;
        Self::Number(if number.float() < 0.0 { -magnitude } else { magnitude })
    }

    fn of_text(text: &str) -> Self {
        Self::Text(std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0)))
    }

    /// The lowest point of the same type.
    pub(super) fn lowest(self) -> Self {
        match self {
            Self::Number(_) => Self::Number(i64::MIN),
            Self::Text(_) => Self::Text([u8::MIN; _]),
        }
    }

    /// The highest point of the same type.
    pub(super) fn highest(self) -> Self {
        match self {
            Self::Number(_) => Self::Number(i64::MAX),
            Self::Text(_) => Self::Text([u8::MAX; _]),
        }
    }
}

impl Value<'_> {
    pub(super) fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Name(text) => Some(text),
            Self::Untyped(text) => Some(text),
            _ => None,
        }
    }

    pub(super) fn number(&self) -> Option<Number> {
        match self {
            Self::Number(number) => Some(*number),
            _ => Number::parse(self.scalar_text()?),
        }
    }

    pub(super) fn truth(&self) -> Option<bool> {
        if let Self::Bool(truth) = self {
            return Some(*truth);
        }
        let text = self.scalar_text()?;
        let named = [("true", true), ("false", false)];
        named.into_iter().find(|(name, _)| text.eq_ignore_ascii_case(name)).map(|(_, truth)| truth)
    }

    fn scalar_text(&self) -> Option<&str> {
        match self {
            Self::Untyped(text) if text.len() <= SCALAR_TEXT => Some(text.trim_ascii()),
            _ => None,
        }
    }

    /// Compares two values. Returns `None` if either is null, if their types differ, or if the budget runs out.
    pub(super) fn compare(&self, other: &Value, budget: &Budget) -> Option<Ordering> {
        match (self, other) {
            (Self::Number(_), _) | (_, Value::Number(_)) => self.number()?.compare(other.number()?),
            (Self::Bool(_), _) | (_, Value::Bool(_)) => Some(self.truth()?.cmp(&other.truth()?)),
            (Self::Name(_), _) | (_, Value::Name(_)) => {
                let lower = |byte: u8| byte.to_ascii_lowercase();
                Some(self.text()?.bytes().map(lower).cmp(other.text()?.bytes().map(lower)))
            }
            _ => {
                let (left, right) = (self.text()?, other.text()?);
                budget.spend(left.len().min(right.len()) / BYTES_PER_STEP)?;
                Some(left.cmp(right))
            }
        }
    }

    /// The keys of all the constants that this value equals.
    pub(super) fn keys(&self) -> impl Iterator<Item = Key> + use<> {
        // A constant cannot be longer than a filter, so longer text need not be hashed.
        let text = self.text().filter(|text| text.len() <= FILTER).map(Key::of);
        let number = self.number().map(|number| match number {
            Number::Whole(whole) => Key::of(whole),
            Number::Float(float) => Key::of(float.to_bits()),
        });
        [text, number, self.truth().map(Key::of)].into_iter().flatten()
    }

    /// The value's place among numbers and among texts. Untyped text may have both.
    pub(super) fn points(&self) -> impl Iterator<Item = Point> + use<> {
        self.number().map(Point::of_number).into_iter().chain(self.text().map(Point::of_text))
    }
}

impl From<Option<bool>> for Value<'_> {
    fn from(truth: Option<bool>) -> Self {
        truth.map_or(Self::Unknown, Self::Bool)
    }
}

impl From<Option<Number>> for Value<'_> {
    fn from(number: Option<Number>) -> Self {
        number.map_or(Self::Unknown, Self::Number)
    }
}

impl From<Priority> for Value<'_> {
    fn from(priority: Priority) -> Self {
        Self::Number(priority.into())
    }
}

/// A finite number. Each number has one representation, so 2.0 is `Whole`. `i128` covers both `i64` and `u64`.
#[derive(Clone, Copy)]
pub(super) enum Number {
    Whole(i128),
    Float(f64),
}

#[derive(Clone, Copy)]
pub(super) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Arithmetic {
    pub(super) fn of_floats(self, left: f64, right: f64) -> f64 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Remainder => left % right,
        }
    }
}

impl Number {
    pub(super) fn parse(text: &str) -> Option<Self> {
        text.parse().map(Self::Whole).ok().or_else(|| Self::from_float(text.parse().ok()?))
    }

    pub(super) fn from_float(float: f64) -> Option<Self> {
        let whole = float.fract() == 0.0 && (i128::MIN as f64..i128::MAX as f64).contains(&float);
        float.is_finite().then_some(if whole { Self::Whole(float as i128) } else { Self::Float(float) })
    }

    fn float(self) -> f64 {
        match self {
            Self::Whole(whole) => whole as f64,
            Self::Float(float) => float,
        }
    }

    fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Whole(left), Self::Whole(right)) => Some(left.cmp(&right)),
            (Self::Float(left), Self::Float(right)) => left.partial_cmp(&right),
            // A tie happens only when a very large whole number rounds up to the float, so the whole one is less.
            (Self::Whole(_), Self::Float(right)) => Some(self.float().total_cmp(&right).then(Ordering::Less)),
            (Self::Float(_), Self::Whole(_)) => other.compare(self).map(Ordering::reverse),
        }
    }

    /// Applies `operation`. The result is exact if it and both operands are whole. Returns `None` if it is not finite,
    /// as after a division by zero.
    pub(super) fn apply(self, operation: Arithmetic, other: Self) -> Option<Self> {
        if let (Self::Whole(left), Self::Whole(right)) = (self, other) {
            let exact = match operation {
                Arithmetic::Add => left.checked_add(right),
                Arithmetic::Subtract => left.checked_sub(right),
                Arithmetic::Multiply => left.checked_mul(right),
                Arithmetic::Divide => left.checked_div(right).filter(|_| left % right == 0),
                Arithmetic::Remainder => left.checked_rem(right),
            };
            if let Some(exact) = exact {
                return Some(Self::Whole(exact));
            }
        }
        Self::from_float(operation.of_floats(self.float(), other.float()))
    }
}

impl From<Priority> for Number {
    fn from(priority: Priority) -> Self {
        Self::Whole(priority.level() as i128)
    }
}
