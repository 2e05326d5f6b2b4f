//! Splits AMQP's encoded values, and guards the library that decodes them.
//!
//! The library has no limit on nesting, trusts the sizes that it reads, and loses its place in an array that is empty or
//! holds compound values. So it is given only values whose structure has been checked here. Splitting also lets a message's
//! body and annotations pass through as they were encoded.

use bytes::{BufMut, BytesMut};
pub(super) use fe2o3_amqp_types::definitions::Error;
use fe2o3_amqp_types::definitions::{AmqpError, ErrorCondition};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_amqp::format_code::EncodingCodes as Code;
use waypost_mcl::ErrorKind;

/// The deepest nesting of a value that is decoded.
const DEPTH: usize = 32;

/// The longest description of an error, in bytes. With it, an error fits in the smallest frame that a peer may ask for.
const DESCRIPTION_BYTES: usize = 380;

const DESCRIBED: u8 = Code::DescribedType as u8;
pub(super) const NULL: u8 = Code::Null as u8;

/// The descriptor of an error, and the position of its field `info`. Nothing here reads that map, and the library refuses
/// one whose keys are strings, as Proton's are.
const ERROR: [u8; 2] = [Code::SmallUlong as u8, 0x1d];
const ERROR_INFO: usize = 2;

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

pub(super) fn error(condition: impl Into<ErrorCondition>, description: impl ToString) -> Error {
    let mut description = description.to_string();
    description.truncate(description.floor_char_boundary(DESCRIPTION_BYTES));
    Error::new(condition, description, None)
}

pub(super) fn malformed(why: impl std::fmt::Display) -> Error {
    error(AmqpError::DecodeError, format!("a value is malformed: {why}"))
}

pub(super) fn unsupported(what: &str) -> Error {
    error(AmqpError::NotImplemented, format!("waypost does not support {what}"))
}

/// The AMQP error for a refusal by the agent.
pub(super) fn refusal(cause: impl Into<waypost_mcl::Error>) -> Error {
    let cause = cause.into();
    let condition = match cause.kind() {
        ErrorKind::Forbidden => AmqpError::UnauthorizedAccess,
        ErrorKind::NoDestination | ErrorKind::NotFound => AmqpError::NotFound,
        ErrorKind::Invalid => AmqpError::InvalidField,
        ErrorKind::TooLarge | ErrorKind::Full | ErrorKind::Busy => AmqpError::ResourceLimitExceeded,
        ErrorKind::Refused | ErrorKind::Lapsed | ErrorKind::Draining => AmqpError::PreconditionFailed,
        _ => AmqpError::InternalError,
    };
    error(condition, cause)
}

fn cut(bytes: &[u8], length: usize) -> Result<(&[u8], &[u8])> {
    bytes.split_at_checked(length).ok_or_else(|| malformed("it ends too early"))
}

/// Reads a size or a count, whose width the lowest bit of the code's category gives.
fn number(code: u8, bytes: &[u8]) -> Result<(usize, &[u8])> {
    let (digits, rest) = cut(bytes, if code & 0x10 == 0 { 1 } else { 4 })?;
    Ok((digits.iter().fold(0, |number, digit| number << 8 | usize::from(*digit)), rest))
}

/// Splits off the data that follows a constructor, without its size (AMQP 1.0, section 1.2).
fn split_data(code: u8, bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    match code >> 4 {
        category @ 4..=9 => cut(bytes, [0, 1, 2, 4, 8, 16][usize::from(category) - 4]),
        0xa.. => number(code, bytes).and_then(|(size, rest)| cut(rest, size)),
        _ => Err(malformed(format_args!("{code:#04x} is no constructor"))),
    }
}

/// Splits off the first value, without looking into it.
pub(super) fn split(bytes: &[u8]) -> Result<(&[u8], &[u8])> {
    let (mut rest, mut missing) = (bytes, 1_usize);
    while missing > 0 {
        let (code, after) = cut(rest, 1)?;
        (rest, missing) = if code[0] == DESCRIBED {
            (after, missing + 1)
        } else {
            (split_data(code[0], after)?.1, missing - 1)
        };
    }
    cut(bytes, bytes.len() - rest.len())
}

/// The bytes of a value that has one of these two constructors, such as those of a string.
pub(super) fn data(value: &[u8], codes: [Code; 2]) -> Option<&[u8]> {
    let (code, rest) = value.split_first().filter(|(code, _)| codes.map(|it| it as u8).contains(code))?;
    Some(split_data(*code, rest).ok()?.0)
}

/// The descriptor of a described value, as its code, and the value itself. `names` has the name for each code from `first` on.
pub(super) fn described<'a>(value: &'a [u8], first: u64, names: &[&str]) -> Result<(u64, &'a [u8])> {
    let (descriptor, inner) =
        split(value.strip_prefix(&[DESCRIBED]).ok_or_else(|| malformed("it has no descriptor"))?)?;
    let code = match data(descriptor, [Code::Sym8, Code::Sym32]) {
        Some(name) => (first..).zip(names).find(|(_, it)| it.as_bytes() == name).map_or(0, |(code, _)| code),
        None => decode(descriptor)?,
    };
    Ok((code, inner))
}

/// Splits the keys and values of a map, which come without the map's own header.
pub(super) fn entries(mut bytes: &[u8]) -> impl Iterator<Item = Result<[&[u8]; 2]>> {
    std::iter::from_fn(move || {
        let all = Some(std::mem::take(&mut bytes)).filter(|it| !it.is_empty())?;
        Some(split(all).and_then(|(key, rest)| {
            let value;
            (value, bytes) = split(rest)?;
            Ok([key, value])
        }))
    })
}

/// The keys and values of a map, for [`entries`]. Null counts as an empty map.
pub(super) fn map_contents(map: &[u8]) -> Result<&[u8]> {
    match data(map, [Code::Map8, Code::Map32]) {
        Some(contents) => Ok(number(map[0], contents)?.1),
        None if map == [NULL] => Ok(&[]),
        None => Err(malformed("a map was expected")),
    }
}

/// Checks the first value, and copies it to `checked` with null in place of an empty array or an error's `info`. Returns the
/// bytes after it.
fn check<'a>(bytes: &'a [u8], depth: usize, is_error: bool, checked: &mut Vec<u8>) -> Result<&'a [u8]> {
    let deeper =
        depth.checked_sub(1).ok_or_else(|| malformed(format_args!("it is nested over {DEPTH} deep")))?;
    let (code, after) = cut(bytes, 1).map(|(code, after)| (code[0], after))?;
    if code == DESCRIBED {
        checked.push(code);
        return check(check(after, deeper, false, checked)?, deeper, after.starts_with(&ERROR), checked);
    }
    let (contents, rest) = split_data(code, after)?;
    let whole = &bytes[..bytes.len() - rest.len()];
    let left = match code >> 4 {
        0xc | 0xd => {
            let (count, items) = number(code, contents)?;
            checked.extend(&whole[..whole.len() - items.len()]);
            (0..count).try_fold(items, |items, position| {
                if is_error && position == ERROR_INFO {
                    checked.push(NULL);
                    return split(items).map(|(_, rest)| rest);
                }
                check(items, deeper, false, checked)
            })?
        }
        0xe | 0xf => match number(code, contents)? {
            (0, _) => {
                checked.push(NULL);
                &[]
            }
            (count, [element @ 0x50..0xc0, items @ ..]) => {
                checked.extend(whole);
                (0..count).try_fold(items, |items, _| split_data(*element, items).map(|(_, rest)| rest))?
            }
            _ => {
                return Err(unsupported(
                    "arrays of compound or empty values outside a message's body and annotations",
                ));
            }
        },
        _ => {
            checked.extend(whole);
            &[]
        }
    };
    if left.is_empty() { Ok(rest) } else { Err(malformed("its size and its count disagree")) }
}

/// Decodes one value.
pub(super) fn decode<T: DeserializeOwned>(value: &[u8]) -> Result<T> {
    let mut checked = Vec::with_capacity(value.len());
    check(value, DEPTH, false, &mut checked)?;
    serde_amqp::from_slice(&checked).map_err(malformed)
}

pub(super) fn encode(value: &impl Serialize, output: &mut BytesMut) {
    value
        .serialize(&mut serde_amqp::ser::Serializer::new(output.writer()))
        .expect("every value has an encoding");
}

/// Writes a descriptor. Its value must follow.
pub(super) fn put_descriptor(code: u64, output: &mut BytesMut) {
    output.put_slice(&[DESCRIBED, Code::SmallUlong as u8, code as u8]);
}

/// Writes the constructor and size of a value with 32-bit sizes. Its data must follow.
pub(super) fn put_head(code: Code, size: usize, output: &mut BytesMut) {
    output.put_u8(code as u8);
    output.put_u32(size as u32);
}

/// Writes a described map with these keys and values, unless there are none.
pub(super) fn put_map(descriptor: u64, contents: &[u8], output: &mut BytesMut) {
    if !contents.is_empty() {
        put_descriptor(descriptor, output);
        put_head(Code::Map32, contents.len() + 4, output);
        output.put_u32(2 * entries(contents).count() as u32);
        output.put_slice(contents);
    }
}
