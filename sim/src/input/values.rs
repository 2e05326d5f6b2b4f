//! Parses the values in a scenario, such as `"90s"`, `"50kbit/s"`, `"10%"` and `["ship-*", "oslo"]`.
//!
//! Each type checks its own bounds, and its error says what is expected.

use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, de};
use toml::Value;
use waypost_config::units::{self, UnitError};
use waypost_mcl::Priority;
use waypost_routing::{WINDOWS, Window};

use super::limits::{BODY_BYTES, SITE_SUBSCRIPTIONS, SITES, TIME};

/// A type that is parsed from a TOML value, because it has several written forms or has bounds.
pub(super) trait FromToml: Sized {
    /// Parses the value. The error says what was expected.
    fn read(value: &Value) -> Result<Self, String>;
}

/// A wrapper that lets serde deserialise any [`FromToml`] type.
#[derive(Clone, Copy, Debug)]
pub(super) struct Parsed<T>(pub(super) T);

impl<'de, T: FromToml> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::read(&Value::deserialize(deserializer)?).map(Self).map_err(de::Error::custom)
    }
}

/// Returns `read`, or else an error saying that `value` is not `what`.
fn expect<T>(value: &Value, read: Option<T>, what: &str) -> Result<T, String> {
    read.ok_or_else(|| format!("{value} is not {what}"))
}

fn number(value: &Value) -> Option<f64> {
    value.as_float().or(value.as_integer().map(|integer| integer as f64))
}

/// The items of a list. Anything else is a list of one.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Turns a unit error into a message saying that `value` is not `what`, and why.
fn unit_error(value: &Value, what: &str) -> impl Fn(UnitError) -> String {
    move |why| format!("{value} is not {what}: {why}")
}

impl FromToml for Duration {
    fn read(value: &Value) -> Result<Self, String> {
        if let Some(text) = value.as_str() {
            return units::duration(text).map_err(unit_error(value, "a time"));
        }
        let time = number(value).and_then(|seconds| Self::try_from_secs_f64(seconds).ok());
        let time = time.filter(|&time| time <= TIME);
        expect(value, time, "a time of at most 100 years, such as \"500ms\", \"2h\" or \"7d\"")
    }
}

impl FromToml for Priority {
    fn read(value: &Value) -> Result<Self, String> {
        let priority = value.as_str().and_then(|text| text.parse().ok());
        expect(value, priority, "a priority: very-low, low, normal, high or very-high")
    }
}

impl FromToml for Vec<Window> {
    fn read(value: &Value) -> Result<Self, String> {
        if !(1..=WINDOWS).contains(&items(value).len()) {
            return Err(format!("give from 1 to {WINDOWS} windows"));
        }
        let window = |item: &Value| {
            let text = expect(item, item.as_str(), "a window, such as \"Mon-Fri 22:00-06:00 Europe/Oslo\"")?;
            text.parse::<Window>().map_err(|error| error.to_string())
        };
        items(value).iter().map(window).collect()
    }
}

/// A clock step in seconds, which is negative for a step back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step(pub(super) i64);

impl FromToml for Step {
    fn read(value: &Value) -> Result<Self, String> {
        let text = value.as_str().unwrap_or_default().trim();
        let time = units::duration(text.strip_prefix(['+', '-']).unwrap_or(text));
        let time = time.map_err(unit_error(value, "a step such as \"-2h\""))?;
        let sign = if text.starts_with('-') { -1 } else { 1 };
        let step = (time.subsec_nanos() == 0).then(|| Self(sign * time.as_secs() as i64));
        expect(value, step, "a step in whole seconds, such as \"+90s\" or \"-2h\"")
    }
}

/// A rate in bytes a second.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rate(pub(super) f64);

impl FromToml for Rate {
    fn read(value: &Value) -> Result<Self, String> {
        let rate = units::rate(value.as_str().unwrap_or_default()).map_err(unit_error(value, "a rate"))?;
        expect(value, (rate >= 0.125).then_some(Self(rate)), "a rate of 1bit/s or more")
    }
}

/// A frequency such as `"5/s"`, stored as the mean interval.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frequency(pub(super) Duration);

impl FromToml for Frequency {
    fn read(value: &Value) -> Result<Self, String> {
        const WHAT: &str = "a message rate, such as \"5/s\" or \"12/h\"";
        let (times, unit) = expect(value, value.as_str().and_then(|text| text.split_once('/')), WHAT)?;
        let one = if unit.trim_start().starts_with(char::is_alphabetic) { "1" } else { "" };
        let unit = units::duration(&format!("{one}{unit}")).map_err(unit_error(value, WHAT))?;
        let times = times.trim().parse::<f64>().ok();
        let interval = times.and_then(|times| Duration::try_from_secs_f64(unit.as_secs_f64() / times).ok());
        expect(value, interval.filter(|interval| !interval.is_zero() && *interval <= TIME).map(Self), WHAT)
    }
}

/// A fraction from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Share(pub(super) f64);

impl FromToml for Share {
    fn read(value: &Value) -> Result<Self, String> {
        let percent =
            value.as_str().and_then(|text| text.trim().strip_suffix('%')?.trim().parse::<f64>().ok());
        let share = number(value).or(percent.map(|percent| percent / 100.0));
        let share = share.filter(|share| (0.0..=1.0).contains(share));
        expect(value, share.map(Self), "a share from 0 to 1, such as 0.02 or \"2%\"")
    }
}

/// The size of a body in bytes.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Body(pub(super) usize);

impl Body {
    pub(super) const SMALLEST: usize = *BODY_BYTES.start() as usize;
}

impl FromToml for Body {
    fn read(value: &Value) -> Result<Self, String> {
        let bytes = match value.as_str() {
            Some(text) => units::size(text).map_err(unit_error(value, "a size"))?.try_into().ok(),
            None => value.as_integer().and_then(|bytes| bytes.try_into().ok()),
        };
        let bytes = bytes.filter(|bytes: &usize| BODY_BYTES.contains(&(*bytes as u64)));
        let what = format!(
            "a size from {} bytes to {}, such as 200 or \"4KiB\"",
            Self::SMALLEST,
            ByteSize(*BODY_BYTES.end())
        );
        expect(value, bytes.map(Self), &what)
    }
}

/// A number of sites.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) struct Count(pub(super) usize);

impl FromToml for Count {
    fn read(value: &Value) -> Result<Self, String> {
        let count = value.as_integer().and_then(|count| count.try_into().ok());
        let count = count.filter(|count| (1..=SITES).contains(count));
        expect(value, count.map(Self), &format!("a whole number from 1 to {SITES}"))
    }
}

/// The minimum and maximum of a range to draw from. A single value sets both.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span<T>(pub(super) T, pub(super) T);

impl<T: FromToml + PartialOrd> FromToml for Span<T> {
    fn read(value: &Value) -> Result<Self, String> {
        let span = match items(value) {
            [only] => Some(Self(T::read(only)?, T::read(only)?)),
            [least, most] => Some(Self(T::read(least)?, T::read(most)?)),
            _ => None,
        };
        expect(value, span.filter(|span| span.0 <= span.1), "one value, or [least, most]")
    }
}

/// The times at which a link opens and closes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Opening(pub(super) [Duration; 2]);

impl FromToml for Opening {
    fn read(value: &Value) -> Result<Self, String> {
        let times = items(value).iter().map(Duration::read).collect::<Result<Vec<_>, _>>()?;
        let opening = times.try_into().ok().map(Self).filter(|Self([from, to])| from < to);
        expect(
            value,
            opening,
            "a pair of an opening time and a later closing time, as in contacts = [[\"1h\", \"90m\"]]",
        )
    }
}

/// Names of sites, or patterns for them, in lower case.
#[derive(Clone, Debug)]
pub(super) struct Names(pub(super) Vec<String>);

impl FromToml for Names {
    fn read(value: &Value) -> Result<Self, String> {
        // The sites of a contact plan are named by numbers, so integers are accepted too.
        let name = |item: &Value| {
            item.as_str()
                .map(|name| name.trim().to_lowercase())
                .or(item.as_integer().map(|it| it.to_string()))
        };
        let names = items(value).iter().map(name).collect::<Option<Vec<_>>>().filter(|it| !it.is_empty());
        expect(value, names.map(Self), "a site's name, a pattern such as \"shop-*\", or a list of them")
    }
}

/// The sites at the two ends of a set of links.
#[derive(Clone, Debug)]
pub(super) struct Ends(pub(super) [Names; 2]);

impl FromToml for Ends {
    fn read(value: &Value) -> Result<Self, String> {
        match items(value) {
            [a, b] => Ok(Self([Names::read(a)?, Names::read(b)?])),
            _ => expect(value, None, "the two ends of a link, such as [\"hq\", \"shop-*\"]"),
        }
    }
}

/// A selection of links.
#[derive(Clone, Debug)]
pub(super) enum Links {
    Between(Ends),
    /// The link that the most shortest paths cross.
    Busiest,
}

impl FromToml for Links {
    fn read(value: &Value) -> Result<Self, String> {
        if value.as_str().is_some_and(|word| word.eq_ignore_ascii_case("busiest")) {
            return Ok(Self::Busiest);
        }
        Ends::read(value).map(Self::Between).map_err(|cause| format!("{cause}, or \"busiest\""))
    }
}

/// The topic patterns of a site's subscriptions, in which `{site}` stands for the site's name.
#[derive(Clone, Debug)]
pub(super) struct Patterns(pub(super) Vec<String>);

impl FromToml for Patterns {
    fn read(value: &Value) -> Result<Self, String> {
        let texts: Option<Vec<_>> = items(value).iter().map(|item| item.as_str().map(String::from)).collect();
        let what = format!("a pattern such as \"prices.#\", or a list of up to {SITE_SUBSCRIPTIONS}");
        expect(value, texts.filter(|texts| texts.len() <= SITE_SUBSCRIPTIONS).map(Self), &what)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: FromToml>(text: &str) -> Option<T> {
        T::read(&text.into()).ok()
    }

    #[test]
    fn rates_are_in_bits_or_bytes() {
        let rates = ["50kbit/s", "1.5 Mbit/s", "300bit/s", "2KiB/s", "1Mb/s", "0bit/s", "50kbit", "bit/s"];
        let expected = [Some(6250.0), Some(187_500.0), Some(37.5), Some(2048.0), None, None, None, None];
        assert_eq!(rates.map(|text| read(text).map(|Rate(rate)| rate)), expected);
    }

    #[test]
    fn a_frequency_gives_its_mean_interval() {
        let intervals = ["4/s", "12/h", "1/10min", "0/s", "-1/s", "inf/s", "1e-300/s"];
        let expected = [Some(250), Some(300_000), Some(600_000), None, None, None, None];
        assert_eq!(intervals.map(|text| read(text).map(|Frequency(it)| it.as_millis())), expected);
    }

    #[test]
    fn times_and_shares_have_bounds() {
        assert_eq!(
            ["-2h", "+5s", "1ms"].map(|text| read(text).map(|Step(it)| it)),
            [Some(-7200), Some(5), None]
        );
        assert_eq!(["2%", "101%", "nan%"].map(read), [Some(Share(0.02)), None, None]);
        assert_eq!(["1h 30m", "101years"].map(read), [Some(Duration::from_secs(5400)), None]);
    }
}
