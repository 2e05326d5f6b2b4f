//! The client's events and notices, as the fields of Python's `Event`.

use waypost_mcl::{Event, Notice};

/// The kind of an event, and its text.
pub(crate) type EventFields = (&'static str, String);

pub(crate) fn fields(event: &Event) -> EventFields {
    let kind = match event {
        Event::Lost => "lost",
        Event::Regained => "regained",
        Event::FellOver(_) => "failed-over",
        Event::Notice(Notice::Waiting(_)) => "waiting",
        Event::Notice(Notice::Duplicate { .. }) => "duplicate",
        Event::Notice(Notice::NoSubscribers(_)) => "no-subscribers",
        _ => "notice",
    };
    (kind, event.to_string())
}
