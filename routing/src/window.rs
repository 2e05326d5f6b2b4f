//! Weekly windows in which a link may be used: their text form, and their conversion from local time to dates.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::time::Duration;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use serde::{Deserialize, Serialize};

const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const EVERY_DAY: u8 = 0x7f;
const DAY_MINUTES: u16 = 24 * 60;

/// Why a text is not a valid window.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0}; a window reads like \"Mon-Fri 22:00-06:00 Europe/Oslo\", with every day and UTC as the defaults"
)]
pub struct WindowError(String);

/// A range of hours on some days of the week, such as `Mon-Fri 22:00-06:00 Europe/Oslo`. A range that passes midnight
/// belongs to the day on which it starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    /// One bit for each day, with Monday in the lowest bit.
    days: u8,
    /// The opening time, in minutes after local midnight. `to` is the closing time in the same unit.
    from: u16,
    to: u16,
    zone: String,
}

impl Window {
    /// The window's openings from the day before `around` until eight days after it, as times since 1970.
    pub(crate) fn openings(&self, around: Duration) -> Vec<Range<Duration>> {
        // A site with newer zone rules may name a zone that this one lacks. UTC is then the best guess.
        let zone = TimeZone::get(&self.zone).unwrap_or(TimeZone::UTC);
        let Ok(around) = Timestamp::from_second(i64::try_from(around.as_secs()).unwrap_or(i64::MAX)) else {
            return Vec::new();
        };
        let today = zone.to_datetime(around).date();
        let moment = |day: Date, minutes: i64| {
            let local = day.at(0, 0, 0, 0).checked_add(minutes.minutes()).ok()?;
            Some(Duration::from_secs(zone.to_timestamp(local).ok()?.as_second().max(0).unsigned_abs()))
        };
        let to = i64::from(self.to) + if self.to <= self.from { DAY_MINUTES.into() } else { 0 };
        (-1..=8)
            .filter_map(|days: i32| today.checked_add(days.days()).ok())
            .filter(|day| self.days & (1 << day.weekday().to_monday_zero_offset()) != 0)
            .filter_map(|day| Some(moment(day, self.from.into())?..moment(day, to)?))
            .collect()
    }
}

fn day(text: &str) -> Result<usize, WindowError> {
    let named =
        |name: &&str| text.len() >= 3 && name.get(..text.len()).is_some_and(|n| n.eq_ignore_ascii_case(text));
    DAYS.iter().position(named).ok_or_else(|| WindowError(format!("{text:?} is not a day")))
}

fn days(text: &str) -> Result<u8, WindowError> {
    if text.is_empty() || text.eq_ignore_ascii_case("daily") {
        return Ok(EVERY_DAY);
    }
    text.split(',').try_fold(0, |days, span| {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        let (first, last) = (day(first.trim())?, day(last.trim())?);
        // A range may wrap round the end of the week, as Sat-Mon does.
        let length = (last + 7 - first) % 7 + 1;
        Ok((first..first + length).fold(days, |days, day| days | 1 << (day % 7)))
    })
}

fn minutes(text: &str) -> Result<u16, WindowError> {
    let parts = text
        .split_once(':')
        .and_then(|(hours, minutes)| Some((hours.parse::<u8>().ok()?, minutes.parse().ok()?)));
    match parts {
        Some((hours @ 0..24, minutes @ 0..60) | (hours @ 24, minutes @ 0)) => {
            Ok(u16::from(hours) * 60 + minutes)
        }
        _ => Err(WindowError(format!("{text:?} is not a time of day"))),
    }
}

impl FromStr for Window {
    type Err = WindowError;

    fn from_str(text: &str) -> Result<Self, WindowError> {
        let missing = || WindowError(format!("{text:?} has no hours"));
        let (named_days, rest) = text.split_at(text.find(|c: char| c.is_ascii_digit()).ok_or_else(missing)?);
        let (from, rest) = rest.split_once('-').ok_or_else(missing)?;
        let (to, zone) = rest.trim().split_once(char::is_whitespace).unwrap_or((rest.trim(), "UTC"));
        let (from, to) = (minutes(from.trim())?, minutes(to)?);
        if from == to || from == DAY_MINUTES {
            return Err(WindowError(format!("{text:?} has no length (a whole day is 00:00-24:00)")));
        }
        let known = TimeZone::get(zone.trim()).ok().and_then(|zone| zone.iana_name().map(str::to_owned));
        let zone = known.ok_or_else(|| WindowError(format!("{:?} is not a time zone", zone.trim())))?;
        Ok(Self { days: days(named_days.trim())?, from, to, zone })
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.days != EVERY_DAY {
            let named = (0..7).filter(|day| self.days & (1 << day) != 0).map(|day| &DAYS[day][..3]);
            write!(f, "{} ", named.collect::<Vec<_>>().join(","))?;
        }
        let Self { from, to, zone, .. } = self;
        write!(f, "{:02}:{:02}-{:02}:{:02} {zone}", from / 60, from % 60, to / 60, to % 60)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        text.parse::<Window>().map_or_else(|error| error.0, |window| window.to_string())
    }

    #[test]
    fn windows_are_read_as_people_write_them() {
        assert_eq!(read("Mon-Wed 22:00-06:00 Europe/Oslo"), "Mon,Tue,Wed 22:00-06:00 Europe/Oslo");
        assert_eq!(
            read(" saturday - MON, thu  9:30 - 24:00  europe/oslo "),
            "Mon,Thu,Sat,Sun 09:30-24:00 Europe/Oslo"
        );
        assert_eq!(read("01:00-02:00"), "01:00-02:00 UTC");
    }

    #[test]
    fn a_bad_window_names_the_wrong_part() {
        assert_eq!(read("Mon-Fry 22:00-06:00"), "\"Fry\" is not a day");
        assert_eq!(read("22:00-25:00"), "\"25:00\" is not a time of day");
        assert_eq!(read("22:00-06:00 Oslo"), "\"Oslo\" is not a time zone");
        assert_eq!(read("Mon"), "\"Mon\" has no hours");
    }
}
