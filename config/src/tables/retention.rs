//! The `retention` key of a stream: `"7d"`, `"1GiB"`, or `["7d", "1GiB"]`.

use serde::de::value::StrDeserializer;
use serde::{Deserialize, Serialize};

use super::units::{Period, Size};
use crate::settings::Retention;
use crate::text::ValueError;

/// A stream's retention: a time, a size, or one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct RetentionConfig {
    time: Option<Period>,
    size: Option<Size>,
}

#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "a retention is a time such as \"7d\", a size such as \"1GiB\", or [\"7d\", \"1GiB\"]"
)]
enum Written {
    One(String),
    Both(Vec<String>),
}

impl RetentionConfig {
    pub(super) fn get(self) -> Retention {
        Retention { time: self.time.map(Period::get), bytes: self.size.map(Size::bytes) }
    }
}

impl TryFrom<Written> for RetentionConfig {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let parts = match written {
            Written::One(part) => vec![part],
            Written::Both(parts) => parts,
        };
        let mut retention = Self { time: None, size: None };
        for part in &parts {
            let text = StrDeserializer::<ValueError>::new(part);
            // Only the B distinguishes a size from a time: "5m" would parse as either.
            let read = if part.contains(['b', 'B']) {
                Size::deserialize(text).map(|size| retention.size = Some(size))
            } else {
                Period::deserialize(text).map(|time| retention.time = Some(time))
            };
            read.map_err(|why| format!("{part:?} is not a retention such as \"7d\" or \"1GiB\": {why}"))?;
        }
        let kinds = usize::from(retention.time.is_some()) + usize::from(retention.size.is_some());
        (kinds > 0 && kinds == parts.len())
            .then_some(retention)
            .ok_or_else(|| "give a time, a size, or one of each, such as [\"7d\", \"1GiB\"]".into())
    }
}

impl From<RetentionConfig> for Written {
    fn from(RetentionConfig { time, size }: RetentionConfig) -> Self {
        let parts = [time.map(|time| time.to_string()), size.map(|size| format!("{}B", size.bytes()))];
        match <[String; 1]>::try_from(Vec::from_iter(parts.into_iter().flatten())) {
            Ok([part]) => Self::One(part),
            Err(parts) => Self::Both(parts),
        }
    }
}
