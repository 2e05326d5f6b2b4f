//! The text forms of AMQP's ids and simple values, with which they travel in headers.

use fe2o3_amqp_types::messaging::MessageId;
use serde_amqp::Value;

/// Starts an id that is no string, as the JMS mapping of AMQP writes it. A selector can then match the header as it is.
const TYPED: &str = "ID:AMQP_";

pub(super) fn id_to_text(id: MessageId) -> String {
    match id {
        MessageId::String(text) if text.starts_with(TYPED) => format!("{TYPED}STRING:{text}"),
        MessageId::String(text) => text,
        MessageId::Ulong(number) => format!("{TYPED}ULONG:{number}"),
        MessageId::Binary(bytes) => format!("{TYPED}BINARY:{}", hex::encode_upper(bytes)),
        MessageId::Uuid(uuid) => {
            format!(
                "{TYPED}UUID:{}",
                [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&uuid.as_inner()[part])).join("-")
            )
        }
    }
}

pub(super) fn id_from_text(text: &str) -> MessageId {
    let typed = || match text.strip_prefix(TYPED)?.split_once(':')? {
        ("STRING", text) => Some(MessageId::String(text.into())),
        ("ULONG", digits) => digits.parse().ok().map(MessageId::Ulong),
        ("BINARY", digits) => Some(MessageId::Binary(hex::decode(digits).ok()?.into())),
        ("UUID", digits) => Some(MessageId::Uuid(
            <[u8; 16]>::try_from(hex::decode(digits.replace('-', "")).ok()?).ok()?.into(),
        )),
        _ => None,
    };
    typed().unwrap_or_else(|| MessageId::String(text.into()))
}

/// Defines the conversions of a property in both directions, given the types whose Rust values print and parse exactly.
macro_rules! conversions {
    ($($name:literal => $variant:ident),*) => {
        /// The type and text of a property, if it has a text form.
        pub(super) fn to_text(value: Value) -> Option<(&'static str, String)> {
            Some(match value {
                Value::Null => ("null", String::new()),
                Value::Symbol(symbol) => ("symbol", symbol.into_inner()),
                Value::Timestamp(time) => ("timestamp", time.milliseconds().to_string()),
                Value::String(text) => ("string", text),
                $(Value::$variant(value) => ($name, value.to_string()),)*
                _ => return None,
            })
        }

        /// Reverses [`to_text`]. A text that does not have its type's form is a string.
        pub(super) fn from_text(kind: &str, text: &str) -> Value {
            let typed = match kind {
                "null" => Some(Value::Null),
                "symbol" => Some(Value::Symbol(text.into())),
                "timestamp" => text.parse::<i64>().ok().map(|time| Value::Timestamp(time.into())),
                $($name => text.parse().ok().map(Value::$variant),)*
                _ => None,
            };
            typed.unwrap_or_else(|| Value::String(text.into()))
        }
    };
}

conversions! {
    "boolean" => Bool, "byte" => Byte, "short" => Short, "int" => Int, "long" => Long, "ubyte" => Ubyte,
    "ushort" => Ushort, "uint" => Uint, "ulong" => Ulong, "float" => Float, "double" => Double
}
