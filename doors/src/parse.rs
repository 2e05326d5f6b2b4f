//! Parsers for option values that are written the same way on the command line and in an HTTP query.

use std::time::{Duration, SystemTime};

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime, civil};
use waypost_config::units::duration;
use waypost_mcl::{Invalid, Offset, QueueName};

/// Parses the length of a lease.
pub fn lease_time(text: &str) -> Result<Duration, String> {
    let time = duration(text).map_err(|why| why.to_string())?;
    let allowed = !time.is_zero() && time <= waypost_mcl::limits::LEASE_TIME;
    allowed.then_some(time).ok_or_else(|| waypost_mcl::Invalid::LeaseTime.to_string())
}

/// Parses a header, written as `NAME=VALUE`.
pub fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write a header as NAME=VALUE, such as unit=celsius")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// Parses a position in a stream.
pub fn offset(text: &str) -> Result<Offset, String> {
    match text.to_ascii_lowercase().as_str() {
        "start" => Ok(Offset::Start),
        "end" => Ok(Offset::End),
        _ => text.parse().map(Offset::At).or_else(|_| {
            date(text)
                .map(Offset::Time)
                .map_err(|cause| format!("give start, end, a number or a time ({cause})"))
        }),
    }
}

/// Parses the name of a queue at this site.
pub fn local_queue(text: &str) -> Result<QueueName, String> {
    match text.split_once('@') {
        Some(_) => Err("a queue is read at its own site; run this there, and leave out the @SITE".into()),
        None => text.parse::<QueueName>().map_err(|error| error.to_string()),
    }
}

/// Parses a dedup id.
pub fn dedup_id(text: &str) -> Result<String, Invalid> {
    waypost_mcl::check_key(text).map(|()| text.to_owned())
}

/// Parses a date and time.
pub fn date(text: &str) -> Result<SystemTime, String> {
    time_since_1970(text).map(|time| SystemTime::UNIX_EPOCH + time)
}

/// Parses a date and time, as the time since 1970.
pub fn time_since_1970(text: &str) -> Result<Duration, String> {
    let time = moment(text.trim(), TimeZone::try_system)?;
    time.as_duration().try_into().map_err(|_| "it is before 1970; check the year".to_owned())
}

/// Parses a time that has its own offset or zone, or else one in the `local` zone.
fn moment(text: &str, local: impl FnOnce() -> Result<TimeZone, jiff::Error>) -> Result<Timestamp, String> {
    const REMEDY: &str = "write it with its offset, as 2030-01-31T06:00:00+01:00";
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    // This case comes first, because the text would also parse as a civil time, with its zone ignored.
    if text.contains('[') {
        return text
            .parse()
            .map(|time: ZonedDateTime| time.timestamp())
            .map_err(|cause| format!("{cause}; {REMEDY}"));
    }
    let time: civil::DateTime =
        text.parse().map_err(|_| format!("not a date and time; {REMEDY}, or as '2030-01-31 06:00'"))?;
    let zone = local().map_err(|_| format!("this machine's time zone is unknown; {REMEDY}"))?;
    let exact = zone.to_ambiguous_timestamp(time).unambiguous();
    exact.map_err(|_| format!("a clock change in this time zone skips or repeats that time; {REMEDY}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_local_unless_it_says_otherwise_and_is_never_guessed() {
        let in_oslo = |text| moment(text, || TimeZone::get("Europe/Oslo")).map(|time| time.to_string());
        for text in [
            "2030-01-31T05:00:00Z",
            "2030-01-31 00:00:00-05:00",
            "2030-01-31 06:00",
            "2030-01-31t06:00:00",
            "2030-01-31T14:00[Asia/Tokyo]",
        ] {
            assert_eq!(in_oslo(text).as_deref(), Ok("2030-01-31T05:00:00Z"), "{text}");
        }
        for text in ["2030-03-31 02:30", "2030-10-27 02:30", "2030-01-31T14:00[Mars]", "06:00", "soon", ""] {
            assert!(in_oslo(text).is_err(), "{text}");
        }
    }
}
