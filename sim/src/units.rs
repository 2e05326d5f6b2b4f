//! Formats figures for people. The report's scripts have the same rules, in `map/src/format.js`, so that the terminal and the
//! page agree.

use std::time::Duration;

const MINUTE: f64 = 60.0;
const HOUR: f64 = 60.0 * MINUTE;
const DAY: f64 = 24.0 * HOUR;

/// A number with at most three significant digits.
pub fn rough(value: f64) -> String {
    if value == 0.0 {
        return "0".into();
    }
    let decimals = 2 - value.log10().floor() as i32;
    let scale = 10_f64.powi(decimals.abs());
    let rounded =
        if decimals < 0 { (value / scale).round() * scale } else { (value * scale).round() / scale };
    rounded.to_string()
}

/// A whole number, with commas between the thousands.
pub fn count(value: f64) -> String {
    let digits = value.round().to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    Vec::from_iter(groups).join(",")
}

/// A fraction as a percentage. It never rounds to 0% or 100%, so one missing message in a million still shows.
pub fn percent(share: f64) -> String {
    match 100.0 * share {
        percent if percent > 99.9 && share < 1.0 => ">99.9%".into(),
        percent if percent < 0.1 && share > 0.0 => "<0.1%".into(),
        percent => format!("{}%", (10.0 * percent).round() / 10.0),
    }
}

/// A length of time, given in seconds.
pub fn duration(seconds: f64) -> String {
    let (amount, unit) = match seconds {
        0.0 => return "0".into(),
        ..0.9995 => (seconds * 1e3, "ms"),
        ..MINUTE => (seconds, "s"),
        ..HOUR => (seconds / MINUTE, "min"),
        _ if seconds < 2.0 * DAY => (seconds / HOUR, "h"),
        _ => (seconds / DAY, "d"),
    };
    format!("{} {unit}", rough(amount))
}

/// A time within a run that has `ended` at the given time, with a precision that suits the run's length.
pub fn clock(time: Duration, ended: Duration) -> String {
    let whole = time.as_secs();
    let (hours, minutes) = (whole / 3600 % 24, whole / 60 % 60);
    match ended.as_secs() {
        ..10 => format!("{:.3} s", time.as_secs_f64()),
        10..120 => format!("{:.2} s", time.as_secs_f64()),
        120..86_400 => format!("{hours:02}:{minutes:02}:{:02}", whole % 60),
        86_400.. => format!("day {}, {hours:02}:{minutes:02}", whole / 86_400 + 1),
    }
}

fn scaled(value: f64, units: [&str; 5]) -> String {
    let is_enough = |power: &i32| value < 999.5 * 1000_f64.powi(*power);
    let power = (0..4).find(is_enough).unwrap_or(4);
    format!("{} {}", rough(value / 1000_f64.powi(power)), units[power as usize])
}

/// A number of bytes.
pub fn bytes(value: f64) -> String {
    scaled(value, ["B", "kB", "MB", "GB", "TB"])
}

/// The rate of a link, given in bytes a second.
pub fn rate(bytes: f64) -> String {
    scaled(8.0 * bytes, ["bit/s", "kbit/s", "Mbit/s", "Gbit/s", "Tbit/s"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_and_never_hide_a_remainder() {
        assert_eq!(
            [0.0, 0.0331, 0.9996, 59.0, 4230.0].map(duration),
            ["0", "33.1 ms", "1 s", "59 s", "1.18 h"]
        );
        assert_eq!([0.0, 999.0, 1_234_567.0].map(count), ["0", "999", "1,234,567"]);
        assert_eq!(
            [0.0, 1e-6, 0.4275, 0.99999, 1.0].map(percent),
            ["0%", "<0.1%", "42.8%", ">99.9%", "100%"]
        );
        assert_eq!([999.0, 999.6, 1_048_576.0].map(bytes), ["999 B", "1 kB", "1.05 MB"]);
        assert_eq!((rate(2500.0), rough(12_345.0)), ("20 kbit/s".into(), "12300".into()));
        let [time, short, long] = [6 * 3600, 7 * 3600, 86_400].map(Duration::from_secs);
        assert_eq!([clock(time, short), clock(time, long)], ["06:00:00", "day 1, 06:00"]);
    }
}
