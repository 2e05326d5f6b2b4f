//! Merges scenario files and command-line settings into one scenario. Each is a layer that overrides those before it.
//!
//! Layers are merged before they are deserialised, so any layer can set any key. Byte offsets continue from one layer
//! to the next, so the offset of an error identifies its layer.

use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeArray, DeTable, DeValue};
use waypost_config::text;

use super::error::{Flaw, InputError};
use super::limits::SCENARIO_BYTES;
use super::scenario::{LISTS, Scenario};

#[derive(Debug)]
pub(super) struct Layer {
    origin: Origin,
    toml: String,
}

#[derive(Debug)]
enum Origin {
    File(PathBuf),
    /// A flag as it was typed, and the path of the key that it sets.
    Flag(String, Vec<String>),
    /// A topology file that was named on the command line, and replaces the scenario's topology.
    OwnTopology,
}

impl Layer {
    pub(super) const OWN_TOPOLOGY: Self = Self { origin: Origin::OwnTopology, toml: String::new() };

    pub(super) fn file(path: &Path, toml: String) -> Result<Self, InputError> {
        if toml.len() > SCENARIO_BYTES {
            let cause = format!(
                "a scenario may have at most {SCENARIO_BYTES} bytes; put a large topology in a file of its own"
            );
            return Err(InputError::new(path.display(), cause));
        }
        Ok(Self { origin: Origin::File(path.to_owned()), toml })
    }

    /// A layer that sets one dotted key. A value that is not valid TOML is taken as a string, so that `2h` needs no
    /// quotes.
    pub(super) fn flag(typed: String, key: &str, value: &str) -> Self {
        let is_toml = DeValue::parse(value).is_ok() || value.starts_with(['[', '{', '"', '\'']);
        let value = if is_toml { value.to_owned() } else { toml::Value::from(value).to_string() };
        let keys = key.split('.').map(str::to_owned).collect();
        Self { origin: Origin::Flag(typed, keys), toml: format!("value = {value}") }
    }

    fn error(&self, flaw: Flaw) -> InputError {
        match &self.origin {
            Origin::File(path) => flaw.in_file(path.display(), &self.toml),
            Origin::Flag(typed, _) => InputError::new(typed, flaw.message),
            Origin::OwnTopology => unreachable!("this layer has no text, so no error can point into it"),
        }
    }
}

/// Layers in order. Later layers override earlier ones.
pub(super) struct Layers<'a>(pub(super) Vec<&'a Layer>);

impl<'a> Layers<'a> {
    /// Each layer, with the offset at which it starts.
    fn placed(&self) -> impl Iterator<Item = (usize, &'a Layer)> {
        self.0.iter().scan(0, |next, &layer| {
            let start = *next;
            *next += layer.toml.len();
            Some((start, layer))
        })
    }

    fn at(&self, offset: usize) -> (usize, &'a Layer) {
        let written = self.placed().filter(|(start, layer)| *start <= offset && !layer.toml.is_empty());
        written.last().expect("every error offset is in a layer with text")
    }

    pub(super) fn error(&self, flaw: Flaw) -> InputError {
        let (start, layer) = self.at(flaw.at);
        layer.error(Flaw { at: flaw.at - start, ..flaw })
    }

    /// Resolves a path against the folder of the scenario file that gave it, or against the current folder if a flag
    /// did.
    pub(super) fn resolve(&self, path: &Spanned<PathBuf>) -> PathBuf {
        match &self.at(path.span().start).1.origin {
            Origin::File(scenario) => scenario.parent().unwrap_or(scenario).join(path.get_ref()),
            _ => path.get_ref().clone(),
        }
    }

    pub(super) fn scenario(&self) -> Result<Scenario, InputError> {
        let mut whole = DeTable::new();
        for (start, layer) in self.placed() {
            let table = text::toml_table(&layer.toml).map_err(|error| match &layer.origin {
                Origin::File(path) => {
                    InputError::new(format!("{}: line {}", path.display(), error.line), error.message)
                }
                _ => layer.error(Flaw::new(0, error.message)),
            })?;
            let mut table = shift_table(table.into_inner(), start);
            match &layer.origin {
                Origin::File(_) => {
                    make_lists(&mut table);
                    merge(&mut whole, table, &LISTS);
                }
                Origin::Flag(_, keys) => {
                    let value = table.remove("value").expect("a flag's layer always sets `value`");
                    set_from_top(&mut whole, keys, &value)
                        .map_err(|cause| layer.error(Flaw::new(0, cause)))?;
                }
                Origin::OwnTopology => {
                    whole.remove("topology");
                    whole.remove("name");
                }
            }
        }
        text::deserialize(Spanned::new(0..0, whole))
            .map_err(|error| self.error(Flaw::new(error.offset(), error.to_string())))
    }
}

type Value<'a> = Spanned<DeValue<'a>>;

fn shift<T>(spanned: Spanned<T>, by: usize, inner: impl FnOnce(T) -> T) -> Spanned<T> {
    let span = spanned.span();
    Spanned::new(span.start + by..span.end + by, inner(spanned.into_inner()))
}

fn shift_table(table: DeTable<'_>, by: usize) -> DeTable<'_> {
    table.into_iter().map(|(key, value)| (shift(key, by, |key| key), shift_value(value, by))).collect()
}

/// Adds `by` to every span in a value. The TOML parser limits nesting, which bounds this recursion.
fn shift_value(value: Value<'_>, by: usize) -> Value<'_> {
    shift(value, by, |value| match value {
        DeValue::Table(table) => DeValue::Table(shift_table(table, by)),
        DeValue::Array(items) => {
            DeValue::Array(items.into_iter().map(|item| shift_value(item, by)).collect())
        }
        plain => plain,
    })
}

/// Turns a single table under any of the [`LISTS`] keys into a list of one table.
fn make_lists(top: &mut DeTable<'_>) {
    for key in LISTS {
        if let Some(table) = top.get_mut(key).filter(|value| value.get_ref().is_table()) {
            *table.get_mut() = DeValue::Array(DeArray::from_iter([table.clone()]));
        }
    }
}

/// Merges `upper` into `lower`. Tables are merged key by key, the arrays named in `lists` are joined, and any other
/// value is replaced.
fn merge<'a>(lower: &mut DeTable<'a>, upper: DeTable<'a>, lists: &[&str]) {
    for (key, value) in upper {
        let span = value.span();
        match (lower.get_mut(&key).map(Spanned::get_mut), value.into_inner()) {
            (Some(DeValue::Table(lower)), DeValue::Table(upper)) => merge(lower, upper, &[]),
            (Some(DeValue::Array(lower)), DeValue::Array(upper))
                if lists.contains(&key.get_ref().as_ref()) =>
            {
                upper.into_iter().for_each(|table| lower.push(table));
            }
            (_, value) => drop(lower.insert(key, Spanned::new(span, value))),
        }
    }
}

fn set_from_top<'a>(top: &mut DeTable<'a>, keys: &'a [String], value: &Value<'a>) -> Result<(), String> {
    if LISTS.contains(&keys[0].as_str()) {
        child(top, &keys[0], value);
        make_lists(top);
    }
    set(child(top, &keys[0], value), &keys[1..], value)?;
    make_lists(top);
    Ok(())
}

/// The value of a key. A missing key is created as an empty table with the span of `cause`, so that errors point there.
fn child<'t, 'a>(table: &'t mut DeTable<'a>, key: &'a str, cause: &Value<'a>) -> &'t mut Value<'a> {
    let empty = Spanned::new(cause.span(), DeValue::Table(DeTable::new()));
    table.entry(Spanned::new(cause.span(), key.into())).or_insert(empty)
}

/// Sets the value at a path of keys. In a list, a number selects one item, counted from 1, and any other key applies to
/// every item.
fn set<'a>(target: &mut Value<'a>, keys: &'a [String], value: &Value<'a>) -> Result<(), String> {
    let [key, rest @ ..] = keys else {
        *target = value.clone();
        return Ok(());
    };
    match (target.get_mut(), key.parse::<usize>()) {
        (DeValue::Table(table), _) => set(child(table, key, value), rest, value),
        (DeValue::Array(items), Ok(number)) if (1..=items.len()).contains(&number) => {
            set(&mut items.as_mut()[number - 1], rest, value)
        }
        (DeValue::Array(items), Err(_)) if !items.is_empty() => {
            items.iter_mut().try_for_each(|item| set(item, keys, value))
        }
        (DeValue::Array(items), _) => {
            Err(format!("there is no item {key} in a list of {}; items are numbered from 1", items.len()))
        }
        _ => Err(format!("cannot set {key:?}: the key before it is a single value, not a table")),
    }
}
