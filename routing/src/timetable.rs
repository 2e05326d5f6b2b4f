//! Timetables, which say when a link should be up. The dialler follows them, and the path search plans with them.
//!
//! Times in this module are dates: the time since 1970, in UTC.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Window, at_most};

/// The most windows in a weekly timetable.
pub const WINDOWS: usize = 64;

/// The most contacts in a dated timetable.
pub const CONTACTS: usize = 2048;

/// The time allowed for opening a connection, in addition to its two round trips.
const SET_UP: Duration = Duration::from_secs(1);

/// One period during which a link is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contact {
    /// When the link opens.
    pub from: Duration,
    /// When the link closes. Data that has not arrived by then is lost.
    pub to: Duration,
    /// The one-way delays: from the end that dials, and back to it.
    pub delays: [Duration; 2],
}

impl Contact {
    /// When the connection should be established.
    pub(crate) fn usable_from(&self) -> Duration {
        let round_trip = self.delays[0].saturating_add(self.delays[1]);
        self.from.saturating_add(round_trip.saturating_mul(2)).saturating_add(SET_UP)
    }
}

/// The times at which a link is open. The end that dials follows the timetable, and floods it to the mesh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Timetable {
    /// Windows that repeat every week.
    Weekly(#[serde(deserialize_with = "at_most::<_, _, WINDOWS>")] Vec<Window>),
    /// Contacts at fixed dates, which are sorted and do not overlap.
    Dated(#[serde(deserialize_with = "at_most::<_, _, CONTACTS>")] Vec<Contact>),
}

impl Timetable {
    /// The contact that is open at `date`, or else the next one. Windows that touch or overlap are merged into one
    /// contact, up to about a week ahead.
    pub fn next(&self, date: Duration) -> Option<Contact> {
        match self {
            Self::Dated(contacts) => {
                let ahead = &contacts[contacts.partition_point(|contact| contact.to <= date)..];
                ahead.first().copied().filter(|contact| contact.to > date)
            }
            Self::Weekly(windows) => {
                let mut openings: Vec<_> = windows.iter().flat_map(|window| window.openings(date)).collect();
                openings.sort_by_key(|opening| opening.start);
                let mut contact: Option<Contact> = None;
                for opening in openings {
                    match &mut contact {
                        Some(open) if opening.start <= open.to => open.to = open.to.max(opening.end),
                        Some(open) if open.to > date => break,
                        _ => {
                            contact = Some(Contact {
                                from: opening.start,
                                to: opening.end,
                                delays: Default::default(),
                            })
                        }
                    }
                }
                contact.filter(|contact| contact.to > date)
            }
        }
    }

    /// The contact that is open at `date`.
    pub fn open_at(&self, date: Duration) -> Option<Contact> {
        self.next(date).filter(|contact| contact.from <= date)
    }

    /// The contacts that end after `date`: all of them for a dated timetable, and the next eight for a weekly one.
    pub(crate) fn after(&self, date: Duration) -> impl Iterator<Item = Contact> {
        let limit = if let Self::Dated(contacts) = self { contacts.len() } else { 8 };
        let mut date = date;
        (0..limit).map_while(move |_| self.next(date).inspect(|contact| date = contact.to))
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    fn next(windows: &[&str], date: &str) -> String {
        let timetable = Timetable::Weekly(windows.iter().map(|window| window.parse().unwrap()).collect());
        let date = Duration::from_secs(date.parse::<Timestamp>().unwrap().as_second() as u64);
        let contact = timetable.next(date).unwrap();
        let show = |date: Duration| Timestamp::from_second(date.as_secs() as i64).unwrap();
        format!("{} {}", show(contact.from), show(contact.to))
    }

    #[test]
    fn a_night_belongs_to_the_day_that_it_starts_on() {
        let nights = ["Mon-Fri 22:00-06:00 Europe/Oslo"];
        // The 6th is a Saturday.
        assert_eq!(next(&nights, "2029-01-06T03:00Z"), "2029-01-05T21:00:00Z 2029-01-06T05:00:00Z");
        assert_eq!(next(&nights, "2029-01-06T05:00Z"), "2029-01-08T21:00:00Z 2029-01-09T05:00:00Z");
    }

    #[test]
    fn local_time_follows_daylight_saving() {
        assert_eq!(
            next(&["Sat 22:00-06:00 Europe/Oslo"], "2029-03-24T12:00Z"),
            "2029-03-24T21:00:00Z 2029-03-25T04:00:00Z"
        );
    }

    #[test]
    fn windows_that_touch_are_one_contact() {
        assert_eq!(
            next(&["Tue 00:00-01:00", "Mon 23:00-24:00"], "2029-01-01T12:00Z"),
            "2029-01-01T23:00:00Z 2029-01-02T01:00:00Z"
        );
    }
}
