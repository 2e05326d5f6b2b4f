//! The serde types for sizes, times and fractions in a config. Each adds a range to the syntax in [`crate::units`], or
//! to a plain number.
//!
//! Each type calls `deserialize_any`, so that an error quotes the `expecting` text of its own visitor.

use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use waypost_mcl::limits::LONGEST_TIME;

use crate::units;

/// A number of bytes above zero, written as a number or with a unit: `"64KiB"`, `"10 GB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Size(pub(super) NonZeroU64);

impl Size {
    pub(super) fn mebibytes<const COUNT: u64>() -> Self {
        Self(NonZeroU64::new(COUNT << 20).expect("a default is not zero"))
    }

    /// The number of bytes.
    pub fn bytes(self) -> u64 {
        self.0.get()
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SizeVisitor)
    }
}

struct SizeVisitor;

impl Visitor<'_> for SizeVisitor {
    type Value = Size;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a size above zero, such as 65536 or \"64KiB\"")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Size, E> {
        let bytes = u64::try_from(number).ok().and_then(NonZeroU64::new);
        bytes.map(Size).ok_or_else(|| E::invalid_value(de::Unexpected::Signed(number), &self))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Size, E> {
        let bytes = units::size(text).map_err(|why| E::custom(format!("{text:?} is not a size: {why}")))?;
        let bytes = NonZeroU64::new(bytes);
        bytes.map(Size).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

/// A time from a millisecond to ten years, written with its unit: `"500ms"`, `"2 hours"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub(super) Duration);

impl Period {
    pub(crate) fn seconds<const COUNT: u64>() -> Self {
        Self(Duration::from_secs(COUNT))
    }

    /// The time as a `Duration`.
    pub fn get(self) -> Duration {
        self.0
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PeriodVisitor)
    }
}

struct PeriodVisitor;

impl Visitor<'_> for PeriodVisitor {
    type Value = Period;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a time from 1ms to ten years, with its unit, such as \"30s\" or \"2 hours\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Period, E> {
        let time =
            units::duration(text).map_err(|why| E::custom(format!("{text:?} is not a time: {why}")))?;
        let time = Some(time).filter(|time| (Duration::from_millis(1)..=LONGEST_TIME).contains(time));
        time.map(Period).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

/// A fraction from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Share(pub(super) f64);

impl Share {
    /// The fraction as a number.
    pub fn get(self) -> f64 {
        self.0
    }
}

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ShareVisitor)
    }
}

struct ShareVisitor;

impl Visitor<'_> for ShareVisitor {
    type Value = Share;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number from 0 to 1, such as 0.25")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Share, E> {
        match number {
            0 | 1 => Ok(Share(number as f64)),
            _ => Err(E::invalid_value(de::Unexpected::Signed(number), &self)),
        }
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Share, E> {
        if (0.0..=1.0).contains(&number) {
            Ok(Share(number))
        } else {
            Err(E::invalid_value(de::Unexpected::Float(number), &self))
        }
    }
}
