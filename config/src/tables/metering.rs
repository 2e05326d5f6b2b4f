//! Parses and prints the `rate` and `budget` keys of a `[[peer]]` table.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use serde::de::value::StrDeserializer;
use serde::{Deserialize, Serialize};
use waypost_mcl::Budget;

use super::units::{Period, Size};
use crate::text::ValueError;
use crate::units;

/// The allowed rates, in bytes a second. Below the minimum, a single packet would take over ten seconds.
const RATES: RangeInclusive<f64> = 125.0..=125e9;

/// A rate in bytes a second, written as `"50kbit/s"` or `"2MB/s"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate(pub(super) NonZeroU64);

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let rate = units::rate(&text).map_err(|why| format!("{text:?} is not a rate: {why}"))?;
        let rate = NonZeroU64::new(rate.round() as u64).filter(|_| RATES.contains(&rate));
        rate.map(Self)
            .ok_or_else(|| format!("the rate {text:?} is out of range; give from 1kbit/s to 1000Gbit/s"))
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        format!("{}kbit/s", rate.0.get() as f64 / 125.0)
    }
}

/// A link's budget: a size for each period, written as `"50MB/30d"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LinkBudget(pub(super) Budget);

impl TryFrom<String> for LinkBudget {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (size, period) = text.split_once('/').ok_or_else(|| {
            format!("{text:?} is not a budget; give a size and a time, such as \"50MB/30d\"")
        })?;
        let wrong = |why: ValueError| format!("{text:?} is not a budget such as \"50MB/30d\": {why}");
        let Size(bytes) = Size::deserialize(StrDeserializer::new(size)).map_err(wrong)?;
        let Period(period) = Period::deserialize(StrDeserializer::new(period)).map_err(wrong)?;
        Ok(Self(Budget { bytes, period }))
    }
}

impl From<LinkBudget> for String {
    fn from(LinkBudget(budget): LinkBudget) -> Self {
        format!("{}B/{}", budget.bytes, Period(budget.period))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_says_whether_it_is_bits_or_bytes() {
        let read = |text: &str| Rate::try_from(text.to_owned()).ok();
        for (text, bytes) in
            [("50kbit/s", 6250), ("9.6 kbit/s", 1200), ("2Mbit/s", 250_000), ("2KiB/s", 2048)]
        {
            let rate = read(text).unwrap();
            assert_eq!((rate.0.get(), read(&String::from(rate))), (bytes, Some(rate)));
        }
        assert_eq!(["50", "50kbit", "5Mb/s", "0kbit/s", "-9kbit/s", "10bit/s", "inf/s"].map(read), [None; 7]);
    }

    #[test]
    fn a_budget_is_a_size_and_a_time() {
        let read = |text: &str| LinkBudget::try_from(text.to_owned()).ok();
        let month = read("50MB/30d").unwrap();
        assert_eq!((month.0.bytes.get(), month.0.period.as_secs()), (50_000_000, 30 * 86_400));
        assert_eq!(read(&String::from(month)), Some(month));
        assert_eq!(["50MB", "0/30d", "50MB/0s", "50MB/month"].map(read), [None; 4]);
    }
}
