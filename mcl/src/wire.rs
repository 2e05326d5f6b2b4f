//! The byte encoding of every frame and stored row: bincode, with a limit on allocation.
//!
//! bincode writes no field names, so the order of fields and variants is part of the format. [`Spare`], [`or_default`]
//! and [`decode_known`] are the ways in which a format can gain fields.

use std::cell::RefCell;

use bincode::config::{Config, standard};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio_util::codec::LengthDelimitedCodec;

use crate::limits::ANSWER_FRAME;

/// The bincode settings. Without a limit, bincode allocates whatever length the input claims. It counts integers at
/// their full width, so the limit is well above the largest frame.
fn config() -> impl Config {
    standard().with_limit::<{ 2 * ANSWER_FRAME }>()
}

/// Why bytes could not be decoded.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// The bytes are not a valid encoding.
    #[error("malformed data: {}", describe(.0))]
    Malformed(#[from] bincode::error::DecodeError),
    /// The value was followed by this many unexpected bytes.
    #[error("malformed data: {0} bytes are left over")]
    Trailing(usize),
}

/// Describes a bincode error in words. Its own `Display` prints Rust's debug form.
fn describe(error: &bincode::error::DecodeError) -> &str {
    use bincode::error::DecodeError::{LimitExceeded, OtherString, UnexpectedEnd};
    match error {
        UnexpectedEnd { .. } => "it ends too early",
        LimitExceeded => "it claims a length that is over the limit",
        OtherString(why) => why,
        _ => "it contains an invalid value",
    }
}

/// Appends the encoding of `value` to `buffer`.
pub fn encode_into(buffer: &mut Vec<u8>, value: &impl Serialize) {
    bincode::serde::encode_into_std_write(value, buffer, config())
        .expect("our types have a known length, and writing to memory cannot fail");
}

/// Encodes `value`.
pub fn encode(value: &impl Serialize) -> Bytes {
    encode_sized(value, 0)
}

/// Encodes a value that holds about `bodies` bytes of bodies. The buffer is allocated once, so they are not copied
/// again.
pub fn encode_sized(value: &impl Serialize, bodies: usize) -> Bytes {
    let mut buffer = Vec::with_capacity(bodies + 128);
    encode_into(&mut buffer, value);
    buffer.into()
}

/// Decodes the value that `bytes` start with, and returns the bytes after it.
pub fn decode_first<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8]), DecodeError> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, config())?;
    Ok((value, &bytes[used..]))
}

/// Decodes a value, and ignores any fields that a later release has added at its end.
pub fn decode_known<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    decode_first(bytes).map(|(value, _)| value)
}

/// Decodes a value that takes up all of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match decode_first(bytes)? {
        (value, []) => Ok(value),
        (_, rest) => Err(DecodeError::Trailing(rest.len())),
    }
}

/// A placeholder for fields that a later release may add, in a value that has no length prefix of its own. It is
/// written as an empty byte string, and its content is ignored when it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Spare;

impl Serialize for Spare {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&[])
    }
}

impl<'de> Deserialize<'de> for Spare {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Bytes::deserialize(deserializer).map(|_| Self)
    }
}

/// Stores a field in the place where version 1 has a [`Spare`], for `#[serde(with)]`. The field's default is written as
/// an empty byte string.
pub mod in_spare {
    use super::*;

    /// Writes the field.
    pub fn serialize<S: Serializer, T: Serialize + Default + PartialEq>(
        value: &T,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        if *value == T::default() {
            Spare.serialize(serializer)
        } else {
            serializer.serialize_bytes(&encode(value))
        }
    }

    /// Reads the field, or its default if the bytes are anything else.
    pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        Ok(decode_known(&Bytes::deserialize(deserializer)?).unwrap_or_default())
    }
}

/// Deserialises a field that was added at the end of a row or a parcel header, for `#[serde(deserialize_with)]`. Data
/// from an earlier release ends before the field, which then takes its default.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(T::deserialize(deserializer).unwrap_or_default())
}

thread_local! {
    /// The buffer that is being decoded. It is kept here because serde gives a field no way to reach it.
    static SOURCE: RefCell<Bytes> = const { RefCell::new(Bytes::new()) };
}

/// Decodes `source` so that its [`shared`] fields are slices of it instead of copies. Each such field keeps the whole
/// of `source` in memory.
pub fn sharing<T>(source: &Bytes, decode: impl FnOnce(&[u8]) -> T) -> T {
    let outer = SOURCE.replace(source.clone());
    let value = decode(source);
    SOURCE.set(outer);
    value
}

/// Deserialises a body, for `#[serde(deserialize_with)]`. Inside [`sharing`], the body is not copied.
pub fn shared<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    if SOURCE.with_borrow(Bytes::is_empty) {
        return Bytes::deserialize(deserializer);
    }
    let body = <&[u8]>::deserialize(deserializer)?;
    let within =
        |source: &Bytes| source.as_ptr_range().contains(&body.as_ptr()).then(|| source.slice_ref(body));
    Ok(SOURCE.with_borrow(within).unwrap_or_else(|| Bytes::copy_from_slice(body)))
}

/// A codec for frames of at most `limit` bytes, each prefixed with its length as four big-endian bytes.
pub fn framing(limit: usize) -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(limit).new_codec()
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;
    use std::time::{Duration, SystemTime};

    use waypost_routing::{Epoch, Time};

    use super::*;
    use crate::{Content, Message, MessageId, Options, Priority};

    /// bincode and serde choose these encodings. This test catches an upgrade of either that changes them.
    #[test]
    fn the_plain_types_are_encoded_as_documented() {
        let numbers = (255_u8, 250_u64, 251_u32, 65_536_u64, 1_u64 << 32, 300_usize, -2_i64, 1.0_f64);
        let bytes =
            b"\xff\xfa\xfb\xfb\0\xfc\0\0\x01\0\xfd\0\0\0\0\x01\0\0\0\xfb\x2c\x01\x03\0\0\0\0\0\0\xf0\x3f";
        assert_eq!(encode(&numbers), bytes[..]);
        let (time, epoch) = (Duration::new(7, 9), Epoch::from_bits(0x0102));
        let times = (time, SystemTime::UNIX_EPOCH + time, Time::ZERO + Duration::from_micros(3), epoch);
        assert_eq!(encode(&times), [7, 9, 7, 9, 6, 0, 0, 0, 0, 0, 0, 1, 2][..]);
        let others = (true, Some("é"), None::<u8>, vec![[8_u8, 9]], 4_u64..6, Priority::High, Spare);
        assert_eq!(encode(&others), [1, 1, 2, 0xc3, 0xa9, 0, 1, 8, 9, 4, 6, 3, 0][..]);
    }

    #[test]
    fn unknown_message_and_option_fields_are_ignored() {
        fn survives<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: T) {
            let now = encode(&value);
            let later = [&now[..now.len() - 1], &encode(&("a later field", "what follows"))].concat();
            assert_eq!(decode(&later).ok(), Some((value, "what follows".to_owned())));
        }
        let id = MessageId::new("shop".parse().unwrap(), Epoch::from_bits(7), 42);
        survives(Content::from("two crates"));
        survives(Message::new(id, Priority::Low, "two crates".into()));
        survives(Options::default());
    }

    #[test]
    fn a_claimed_length_is_not_allocated() {
        let a_terabyte = encode(&(1_u64 << 40));
        assert!(decode::<Bytes>(&a_terabyte).is_err());
        assert!(decode::<Content>(&a_terabyte).is_err());
    }

    #[test]
    fn too_many_items_are_refused() {
        let content = (0..65).fold(Content::default(), |content, _| content.with_header("", ""));
        assert!(decode::<Content>(&encode(&content)).is_err());
    }

    #[test]
    fn bytes_left_over_are_refused() {
        assert!(matches!(decode::<u8>(&[1, 2]), Err(DecodeError::Trailing(1))));
    }
}
