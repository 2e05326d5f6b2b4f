//! A serde deserializer for parsed TOML, whose errors name the key and say what it takes.
//!
//! The `toml` crate's own deserializer reduces every error to serde's default text, which speaks of Rust types. This
//! one keeps the kind of error and words it for a user, so a new key gets good errors without any work. What a key
//! takes is described by its Rust type. A type that wants its own description calls `deserialize_any` or
//! `deserialize_struct`, and puts the description in its visitor's `expecting`.

use std::fmt;

use serde::de::value::StrDeserializer;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Deserializer, Expected, IntoDeserializer, Unexpected, Visitor,
};
use serde_spanned::de::{SpannedDeserializer, is_spanned};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue, ValueDeserializer};

use crate::spelling::nearest;

/// Converts a table from [`toml_table`](super::toml_table) to a `T`. Fields of type [`Spanned`] are supported.
pub fn deserialize<T: DeserializeOwned>(table: Spanned<DeTable<'_>>) -> Result<T, ValueError> {
    let root = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
    T::deserialize(Node { value: &root, key: "", is_item: false })
}

/// Why a key or a value does not fit the type that is being read. The message gives the cause and the remedy.
#[derive(Debug)]
pub struct ValueError {
    kind: Kind,
    /// Set as the error leaves the value that caused it.
    place: Option<Place>,
}

#[derive(Debug)]
enum Kind {
    UnknownKey { key: String, known: &'static [&'static str] },
    MissingKey(&'static str),
    WrongValue { found: String, wanted: String },
    Other(String),
}

#[derive(Debug)]
struct Place {
    offset: usize,
    /// How the message refers to the value.
    name: String,
}

impl ValueError {
    /// The byte offset in the text of the key or value that is wrong.
    pub fn offset(&self) -> usize {
        self.place.as_ref().map_or(0, |place| place.offset)
    }

    /// The key, if the error is that its table has no such key.
    pub(super) fn unknown_key(&self) -> Option<&str> {
        match &self.kind {
            Kind::UnknownKey { key, .. } => Some(key),
            _ => None,
        }
    }

    pub(crate) fn is_missing_key(&self) -> bool {
        matches!(self.kind, Kind::MissingKey(_))
    }

    fn new(kind: Kind) -> Self {
        Self { kind, place: None }
    }

    fn wrong_value(found: impl ToString, wanted: impl ToString) -> Self {
        Self::new(Kind::WrongValue { found: found.to_string(), wanted: wanted.to_string() })
    }

    /// Records where the error is, unless that is already known from a value further in.
    fn at(mut self, offset: usize, name: String) -> Self {
        self.place.get_or_insert(Place { offset, name });
        self
    }
}

impl fmt::Display for ValueError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::UnknownKey { key, known } => match nearest(key, known.iter().copied()) {
                Some(name) => write!(f, "unknown key {key:?}; did you mean {name:?}?"),
                None => write!(f, "unknown key {key:?}; the keys here are {}", known.join(", ")),
            },
            Kind::MissingKey(key) => write!(f, "the key {key:?} is missing; add it to this table"),
            Kind::WrongValue { found, wanted } => {
                let name = self.place.as_ref().map_or("the value", |place| &place.name);
                write!(f, "{name} cannot be {found}; give {wanted}")
            }
            // The message may quote the file, and will be printed on a terminal.
            Kind::Other(message) => f.write_str(&message.replace(char::is_control, "\u{fffd}")),
        }
    }
}

impl std::error::Error for ValueError {}

impl de::Error for ValueError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(Kind::Other(message.to_string()))
    }

    fn invalid_type(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        match found {
            // Text that was put under the wrong key may be a secret, so it is not quoted.
            Unexpected::Str(_) => Self::wrong_value("text", wanted),
            _ => Self::invalid_value(found, wanted),
        }
    }

    fn invalid_value(found: Unexpected<'_>, wanted: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Bool(truth) => truth.to_string(),
            Unexpected::Signed(number) => format!("the number {number}"),
            Unexpected::Unsigned(number) => format!("the number {number}"),
            Unexpected::Float(number) => format!("the number {number:?}"),
            Unexpected::Str(text) => format!("{text:?}"),
            Unexpected::Seq => "a list".into(),
            Unexpected::Map => "a table".into(),
            other => other.to_string(),
        };
        Self::wrong_value(found, wanted)
    }

    fn invalid_length(length: usize, wanted: &dyn Expected) -> Self {
        Self::wrong_value(format!("a list of {length}"), wanted)
    }

    fn unknown_variant(word: &str, choices: &'static [&'static str]) -> Self {
        Self::wrong_value(format!("{word:?}"), one_of(choices))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::new(Kind::UnknownKey { key: key.into(), known })
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(Kind::MissingKey(key))
    }
}

fn too_large() -> ValueError {
    de::Error::custom("the number has too many digits; give a smaller one")
}

/// Lists choices for a message, with commas and a final "or".
fn one_of(choices: &[&str]) -> String {
    match choices {
        [others @ .., last] if !others.is_empty() => format!("`{}` or `{last}`", others.join("`, `")),
        _ => format!("`{}`", choices.concat()),
    }
}

/// A value, and the key that it was written under.
#[derive(Clone, Copy)]
struct Node<'de> {
    value: &'de Spanned<DeValue<'de>>,
    key: &'de str,
    /// Whether the value is an item of the key's list.
    is_item: bool,
}

impl<'de> Node<'de> {
    /// Deserializes the value, and records its place in any error. Errors must be caught here and not in the
    /// `deserialize_*` methods, because a type may reject a value after those have returned.
    fn read<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, ValueError> {
        seed.deserialize(self).map_err(|error| {
            let prefix = if self.is_item { "an item of " } else { "" };
            error.at(self.value.span().start, format!("{prefix}{:?}", self.key))
        })
    }

    /// Passes the value to `visitor`. If that rejects it, the error asks for `wanted` in place of a Rust type.
    fn visit_as<V: Visitor<'de>>(self, wanted: impl ToString, visitor: V) -> Result<V::Value, ValueError> {
        self.deserialize_any(visitor).map_err(|error| match error {
            ValueError { kind: Kind::WrongValue { found, .. }, place: None } => {
                ValueError::wrong_value(found, wanted)
            }
            error => error,
        })
    }

    /// Reads an integer whose type holds at most `max`. An error names only the bound that the value breaks, since the
    /// type may or may not allow zero.
    fn visit_unsigned<V: Visitor<'de>>(self, max: u64, visitor: V) -> Result<V::Value, ValueError> {
        match self.integer() {
            Some(..=0) => self.visit_as("a positive whole number", visitor),
            Some(_) => self.visit_as(format_args!("a whole number up to {max}"), visitor),
            None => self.visit_as("a whole number", visitor),
        }
    }

    fn integer(self) -> Option<i128> {
        let integer = self.value.get_ref().as_integer()?;
        i128::from_str_radix(integer.as_str(), integer.radix()).ok()
    }
}

/// Implements `deserialize_*` methods that differ only in how an error describes their type.
macro_rules! described {
    ($($($method:ident)+ => $visit:ident($argument:expr),)+) => {$($(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
            self.$visit($argument, visitor)
        }
    )+)+};
}

impl<'de> Deserializer<'de> for Node<'de> {
    type Error = ValueError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        match self.value.get_ref() {
            DeValue::String(text) => visitor.visit_borrowed_str(text),
            DeValue::Boolean(truth) => visitor.visit_bool(*truth),
            DeValue::Integer(_) => match self.integer().map(|it| (i64::try_from(it), u64::try_from(it))) {
                Some((Ok(signed), _)) => visitor.visit_i64(signed),
                Some((_, Ok(unsigned))) => visitor.visit_u64(unsigned).map_err(|_: ValueError| too_large()),
                _ => Err(too_large()),
            },
            DeValue::Float(float) => match float.as_str().parse() {
                Ok(number) => visitor.visit_f64(number),
                Err(_) => Err(de::Error::custom("the number cannot be read; write it like 0.25")),
            },
            // Only the `toml` crate can present a date in the form that its own `Value` accepts.
            DeValue::Datetime(_) => {
                let error = ValueError::wrong_value("a date or a time of day", &visitor as &dyn Expected);
                ValueDeserializer::from(self.value.clone()).deserialize_any(visitor).map_err(|_| error)
            }
            DeValue::Array(items) => visitor.visit_seq(Items { items: items.iter(), key: self.key }),
            DeValue::Table(table) => visitor.visit_map(Entries { entries: table.iter(), next_value: None }),
        }
    }

    described! {
        deserialize_bool => visit_as("true or false, without quotes"),
        deserialize_u8 => visit_unsigned(u8::MAX.into()),
        deserialize_u16 => visit_unsigned(u16::MAX.into()),
        deserialize_u32 => visit_unsigned(u32::MAX.into()),
        deserialize_u64 => visit_unsigned(u64::MAX),
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 => visit_as("a whole number"),
        deserialize_f32 deserialize_f64 => visit_as("a number"),
        deserialize_char deserialize_str deserialize_string => visit_as("text in quotes"),
        deserialize_map => visit_as("a table"),
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        if self.value.get_ref().is_table() {
            let key = self.key.escape_debug();
            self.visit_as(format_args!("a list, or tables headed [[{key}]], with two brackets"), visitor)
        } else {
            self.visit_as("a list in square brackets", visitor)
        }
    }

    /// TOML has no null, so a key that is present always has a value.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        if is_spanned(name) {
            visitor.visit_map(SpannedDeserializer::new(self, self.value.span()))
        } else if self.value.get_ref().is_array() {
            // serde would take the items for the struct's fields, and give a baffling error for `[[http]]`.
            Err(de::Error::invalid_type(Unexpected::Seq, &visitor))
        } else {
            self.deserialize_any(visitor)
        }
    }

    /// Reads a choice between words, in any letter case. Variants that hold data are not supported.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        choices: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, ValueError> {
        match self.value.get_ref().as_str() {
            Some(word) => visitor.visit_enum(StrDeserializer::new(&word.to_ascii_lowercase())),
            None => self.visit_as(one_of(choices), visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, ValueError> for Node<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// The remaining items of the list under `key`.
struct Items<'de> {
    items: std::slice::Iter<'de, Spanned<DeValue<'de>>>,
    key: &'de str,
}

impl<'de> de::SeqAccess<'de> for Items<'de> {
    type Error = ValueError;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, ValueError> {
        self.items.next().map(|value| Node { value, key: self.key, is_item: true }.read(seed)).transpose()
    }
}

/// The remaining entries of a table.
struct Entries<'de> {
    entries: toml::map::Iter<'de, Spanned<DeString<'de>>, Spanned<DeValue<'de>>>,
    /// The value of the key that was read last.
    next_value: Option<Node<'de>>,
}

impl<'de> de::MapAccess<'de> for Entries<'de> {
    type Error = ValueError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, ValueError> {
        let Some((spanned_key, value)) = self.entries.next() else { return Ok(None) };
        let key: &str = spanned_key.get_ref();
        self.next_value = Some(Node { value, key, is_item: false });
        seed.deserialize(StrDeserializer::<ValueError>::new(key))
            .map(Some)
            .map_err(|error| error.at(spanned_key.span().start, "a key".into()))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, ValueError> {
        self.next_value.take().expect("serde reads each key before its value").read(seed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;
    use crate::text::{from_toml, toml_table};

    /// The keys of the config's table that starts with `heading`, or `None` if no table does.
    fn keys_under(heading: &str) -> Option<&'static [&'static str]> {
        let text = format!("{heading}\nno_such_key = 1");
        match deserialize::<Config>(toml_table(&text).unwrap()).unwrap_err().kind {
            Kind::UnknownKey { key, known } if key == "no_such_key" => Some(known),
            _ => None,
        }
    }

    #[test]
    fn no_key_of_the_config_has_an_error_in_rust_terms() {
        const JARGON: &str =
            "u8 u16 u32 u64 i64 f64 nonzero integer floating boolean string sequence map struct enum variant";
        const VALUES: &str = "true 0 -1 1.5 9999999999 18446744073709551615 'x' '' '0s' '0B' '0/1d' '1MB/0s' \
                              [] [1] ['x'] [[]] [{}] {} {a=1} 1979-05-27";

        let mut headings = vec![String::new()];
        for key in keys_under("").unwrap() {
            headings.extend([format!("[{key}]"), format!("[[{key}]]"), format!("[{key}.a]")]);
        }
        let tables = Vec::from_iter(headings.iter().filter_map(|it| Some((it, keys_under(it)?))));
        assert!(tables.len() >= 13, "only these tables were found: {tables:?}");

        for (heading, keys) in tables {
            for (key, value) in keys.iter().flat_map(|key| VALUES.split(' ').map(move |value| (key, value))) {
                let text = format!("{heading}\n{key} = {value}");
                let Err(error) = from_toml::<Config>(&text) else { continue };
                let is_jargon = |word: &str| JARGON.split(' ').any(|jargon| jargon == word);
                let has_jargon = error.message.split(|c: char| !c.is_alphanumeric()).any(is_jargon);
                assert!(!has_jargon && !error.message.contains(", expected "), "{text:?} gives {error}");
            }
        }
    }

    #[test]
    fn an_error_names_the_key_and_says_what_it_takes() {
        for (text, message) in [
            (
                "aging_share = 'half'",
                "\"aging_share\" cannot be text; give a number from 0 to 1, such as 0.25",
            ),
            ("auto_create = 'no'", "\"auto_create\" cannot be text; give true or false, without quotes"),
            ("advertise = 7400", "\"advertise\" cannot be the number 7400; give text in quotes"),
            ("site = 10:30:00", "\"site\" cannot be a date or a time of day; give text in quotes"),
            ("[[http]]", "\"http\" cannot be a list; give a table headed [http]"),
            (
                "[rule]",
                "\"rule\" cannot be a table; give a list, or tables headed [[rule]], with two brackets",
            ),
            ("[[rule]]", "the key \"match\" is missing; add it to this table"),
            ("[[rule]]\nvia = 'a'", "\"via\" cannot be text; give a list in square brackets"),
            ("[[rule]]\nvia = [true]", "an item of \"via\" cannot be true; give text in quotes"),
            (
                "[[rule]]\nmax_hops = 300",
                "\"max_hops\" cannot be the number 300; give a whole number up to 255",
            ),
            ("[[peer]]\ncost = 0", "\"cost\" cannot be the number 0; give a positive whole number"),
            ("[[peer]]\ncost = 1.0", "\"cost\" cannot be the number 1.0; give a whole number"),
            ("[[peer]]\ntransport = 'UDP'", "\"transport\" cannot be \"udp\"; give `auto`, `quic` or `tcp`"),
            ("[[peer]]\ntransport = 1", "\"transport\" cannot be the number 1; give `auto`, `quic` or `tcp`"),
        ] {
            let error = Config::parse(text).unwrap_err();
            assert_eq!((error.line, &*error.message), (text.lines().count(), message), "{text:?}");
        }
    }

    #[test]
    fn values_read_as_they_do_with_the_toml_crate() {
        let text = "a = [1_000, 0x1f, -0.5, 1e3, -inf, 'x', 1979-05-27]\n[b.c]\nd = { e = true }";
        assert_eq!(from_toml::<toml::Table>(text).unwrap(), text.parse::<toml::Table>().unwrap());
    }

    #[test]
    fn a_spanned_field_gets_its_place_in_the_text() {
        #[derive(serde::Deserialize)]
        struct Table {
            size: Spanned<u8>,
        }

        let Table { size } = from_toml("size = 12").unwrap();
        assert_eq!((size.span(), size.into_inner()), (7..9, 12));
    }
}
