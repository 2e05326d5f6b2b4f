//! Parses times, sizes and rates. Flags, HTTP queries, configs and scenarios all use these functions, so the syntax is
//! the same everywhere and each caller adds only a range.

use std::time::Duration;

use bytesize::{ByteSize, Unit};

/// The longest time that can be written: a century. Adding a few of these to a clock cannot overflow it.
pub const LONGEST: Duration = Duration::from_secs(36_525 * 86_400);

/// Why a text is not a time, a size or a rate. The message does not quote the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it means")]
pub enum UnitError {
    #[error("a time is a number with its unit; write it as 500ms, 30s, 2h or 7d")]
    Time,
    #[error("a size is a number of bytes, such as 65536, or has a unit, as 64KiB and 10GB do")]
    Size,
    #[error("a rate is an amount per second; write it as 50kbit/s, 2Mbit/s or 1MB/s")]
    Rate,
    #[error("M may mean minutes or months; write m, or months")]
    MinutesOrMonths,
    #[error("the unit may mean bits or bytes; write bit or a capital B, as in 2Mbit/s or 2MB/s")]
    BitsOrBytes,
    #[error("a comma may mark decimals or thousands; write 1.5 or 1500")]
    Comma,
    #[error("a time may be 100 years at most; give a shorter one")]
    TooLong,
    #[error("a size must be below 8 EiB; give a smaller one")]
    TooLarge,
}

/// Splits `text` into its leading number, the letters that follow, and the rest.
fn term(text: &str) -> Result<(&str, &str, &str), UnitError> {
    fn split(text: &str, belongs: fn(char) -> bool) -> (&str, &str) {
        let text = text.trim_start();
        text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
    }
    let (number, rest) = split(text, |c| c.is_ascii_digit() || c == '.');
    if rest.starts_with(',') {
        return Err(UnitError::Comma);
    }
    let (unit, rest) = split(rest, char::is_alphabetic);
    Ok((number, unit, rest.trim()))
}

/// Reads `500ms`, `2 Hours` or `1h 30m`.
pub fn duration(mut text: &str) -> Result<Duration, UnitError> {
    let (mut time, mut follows_hours) = (Duration::ZERO, false);
    if text.trim() == "0" {
        return Ok(time);
    }
    loop {
        let (number, unit, rest) = term(text)?;
        if unit == "M" && !follows_hours {
            return Err(UnitError::MinutesOrMonths);
        }
        let unit = unit.to_lowercase();
        let unit = if unit.trim_end_matches('s') == "millisecond" { "ms" } else { &unit };
        // Parse one term at a time. Given the whole text, humantime reads "1 30m" as 130 minutes, and panics on some
        // sums.
        let part = humantime::parse_duration(&format!("{number} {unit}")).map_err(|_| UnitError::Time)?;
        time = time.checked_add(part).filter(|&time| time <= LONGEST).ok_or(UnitError::TooLong)?;
        if rest.is_empty() {
            return Ok(time);
        }
        (text, follows_hours) = (rest, unit.starts_with('h'));
    }
}

/// Reads `65536`, `64KiB` or `1.5 GB`, as bytes. The result always fits in a TOML integer.
pub fn size(text: &str) -> Result<u64, UnitError> {
    let (number, unit, "") = term(text)? else { return Err(UnitError::Size) };
    let unit = if ["", "byte", "bytes"].contains(&&*unit.to_lowercase()) { "B" } else { unit };
    let bytes = format!("{number}{unit}").parse::<ByteSize>().map_err(|_| UnitError::Size)?.as_u64();
    if bytes <= i64::MAX as u64 { Ok(bytes) } else { Err(UnitError::TooLarge) }
}

/// Reads `50kbit/s`, `10 Mbps` or `2KiB/s`, as bytes a second. The result is finite, and may be zero.
pub fn rate(text: &str) -> Result<f64, UnitError> {
    let (number, unit, rest) = term(text)?;
    let lower = unit.to_lowercase();
    let (prefix, bytes) = match (rest, lower.trim_end_matches('s').strip_suffix("bit")) {
        ("/s" | "/S", Some(prefix)) => (prefix, 0.125),
        ("/s" | "/S", _) if unit.ends_with('B') => (&unit[..unit.len() - 1], 1.0),
        ("", _) if unit.ends_with("bps") => (&unit[..unit.len() - 3], 0.125),
        ("/s" | "/S", _) if unit.ends_with('b') => return Err(UnitError::BitsOrBytes),
        ("", _) if lower.ends_with("bps") => return Err(UnitError::BitsOrBytes),
        _ => return Err(UnitError::Rate),
    };
    let scaled = number.parse::<f64>().ok().zip(format!("{prefix}B").parse::<Unit>().ok());
    scaled.map(|(number, unit)| number * unit * bytes).filter(|rate| rate.is_finite()).ok_or(UnitError::Rate)
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::UnitError::*;
    use super::*;

    #[track_caller]
    fn check<T: Copy + Debug + PartialEq>(
        read: fn(&str) -> Result<T, UnitError>,
        cases: &[(&[&str], Result<T, UnitError>)],
    ) {
        for (texts, expected) in cases {
            texts.iter().for_each(|text| assert_eq!(read(text), *expected, "{text:?}"));
        }
    }

    #[test]
    fn times() {
        let millis = |count| Ok(Duration::from_millis(count));
        check(
            duration,
            &[
                (&["2h", "2H", " 2 hours ", "2\u{a0}Hrs", "120m", "120 MIN"], millis(7_200_000)),
                (&["1.5h", "1h30m", "1 hour 30 minutes", "1H30M"], millis(5_400_000)),
                (&["500ms", "500MS", "0.5s", "500 Milliseconds"], millis(500)),
                (&["0", "0s"], millis(0)),
                (&["100 years"], Ok(LONGEST)),
                (&["5M", "5 M", "1Y 6M"], Err(MinutesOrMonths)),
                (&["1,5h", "1,500ms"], Err(Comma)),
                (&["", "5", "h", "soon", "-1s", "1h 30", "1 30m", "1h!", "1e3s"], Err(Time)),
                (&["100y 1s", "18446744073709551615s 1000000000ns"], Err(TooLong)),
            ],
        );
    }

    #[test]
    fn sizes() {
        check(
            size,
            &[
                (&["65536", " 65536 bytes ", "65536B", "64KiB", "64 kib", "64KIB"], Ok(65_536)),
                (&["1.5GB", "1500 mb", "1500M"], Ok(1_500_000_000)),
                (&["1,5GB"], Err(Comma)),
                (&["", "lots", "-1", "1 GB 5", "5 Mbit", "1h"], Err(Size)),
                (&["8EiB", "99999999999999999999999"], Err(TooLarge)),
            ],
        );
    }

    #[test]
    fn rates() {
        check(
            rate,
            &[
                (&["50kbit/s", "50 KBIT/S ", "50 kbits/s", "50kbps", "0.05Mbit/s", "6250B/s"], Ok(6250.0)),
                (&["9.6 kbit/s", "1.2kB/s"], Ok(1200.0)),
                (&["2KiB/s", "16 Kibit/s"], Ok(2048.0)),
                (&["300bit/s"], Ok(37.5)),
                (&["1Mb/s", "1mb/s", "1MBps", "1MBPS"], Err(BitsOrBytes)),
                (&["9,6kbit/s"], Err(Comma)),
                (&["", "50", "50kbit", "50k/s", "bit/s", "-9kbit/s", "inf/s", "1MB/h"], Err(Rate)),
            ],
        );
    }
}
