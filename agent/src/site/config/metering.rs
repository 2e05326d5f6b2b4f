//! A link's `rate` and `budget`, as people write them.

use std::num::NonZeroU64;

use serde::de::value::{Error, StrDeserializer};
use serde::{Deserialize, Serialize};
use waypost_mcl::Budget;

use super::units::{Period, Size};

/// The least rate, in bytes a second. Below it a single packet would take over ten seconds.
const SLOWEST: f64 = 125.0;

/// Bytes a second, written as `"50kbit/s"` or `"2MB/s"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate(pub(super) NonZeroU64);

impl TryFrom<String> for Rate {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let read = || {
            let amount = text.trim().strip_suffix("/s")?;
            let (number, unit) = amount.split_at(amount.find(char::is_alphabetic)?);
            // "Mb" is bits to some and bytes to others, so it is neither here.
            let (prefix, bytes) = match unit.strip_suffix('B') {
                Some(prefix) => (prefix.to_lowercase(), 1.0),
                None => (unit.to_lowercase().strip_suffix("bit")?.into(), 0.125),
            };
            let power = ["", "k", "m", "g"].iter().position(|known| *known == prefix)?;
            let rate = number.trim().parse::<f64>().ok()? * 1000_f64.powi(power as i32) * bytes;
            NonZeroU64::new(rate.round() as u64).filter(|_| (SLOWEST..1e15).contains(&rate))
        };
        read().map(Self).ok_or_else(|| {
            format!(
                "{text:?} is no rate; give 1kbit/s or more, such as \"50kbit/s\", \"2Mbit/s\" or \"1MB/s\""
            )
        })
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        format!("{}kbit/s", rate.0.get() as f64 / 125.0)
    }
}

/// A size for each period, written as `"50MB/30d"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Allowance(pub(super) Budget);

impl TryFrom<String> for Allowance {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let read = || {
            let (size, period) = text.split_once('/')?;
            let size = Size::deserialize(StrDeserializer::<Error>::new(size.trim())).ok()?;
            let period = Period::deserialize(StrDeserializer::<Error>::new(period.trim())).ok()?;
            Some(Budget { bytes: NonZeroU64::new(size.bytes())?, period: period.get() })
        };
        read().map(Self).ok_or_else(|| {
            format!("{text:?} is no budget; give a size and a time with its number, such as \"50MB/30d\"")
        })
    }
}

impl From<Allowance> for String {
    fn from(Allowance(budget): Allowance) -> Self {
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
            [("50kbit/s", 6250), ("9.6 kbit/s", 1200), ("2Mbit/s", 250_000), ("1MB/s", 1_000_000)]
        {
            let rate = read(text).unwrap();
            assert_eq!((rate.0.get(), read(&String::from(rate))), (bytes, Some(rate)));
        }
        assert_eq!(["50", "50kbit", "5Mb/s", "0kbit/s", "-9kbit/s", "10bit/s", "inf/s"].map(read), [None; 7]);
    }

    #[test]
    fn a_budget_is_a_size_and_a_time() {
        let read = |text: &str| Allowance::try_from(text.to_owned()).ok();
        let month = read("50MB/30d").unwrap();
        assert_eq!((month.0.bytes.get(), month.0.period.as_secs()), (50_000_000, 30 * 86_400));
        assert_eq!(read(&String::from(month)), Some(month));
        assert_eq!(["50MB", "0/30d", "50MB/0s", "50MB/month"].map(read), [None; 4]);
    }
}
