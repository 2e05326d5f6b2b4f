//! The message headers that have a meaning to waypost itself. The core and the doors share these names.

use crate::{Content, Priority};

/// The id that a sender has given its message, and the id of the message or exchange that this one belongs to.
pub const MESSAGE_ID: &str = "message-id";
/// See [`MESSAGE_ID`].
pub const CORRELATION_ID: &str = "correlation-id";

/// Marks a request whose sender wants only a reply. An acknowledgement or a failure then sends no outcome.
pub const REPLY_OPTIONAL: &str = "waypost.reply-optional";

/// The headers in which the AMQP door keeps what JMS selectors read.
pub mod amqp {
    use super::{Content, Priority};

    /// Says how the body was encoded. Every message that came through the door has it.
    pub const BODY: &str = "amqp.body";
    /// Has `NAME=TYPE` for each header that stands for a property which is not a string, with blanks between them.
    pub const TYPES: &str = "amqp.types";
    /// The priority from 0 to 9, unless it is the default.
    pub const PRIORITY: &str = "amqp.priority";
    /// Is `false` if the sender did not ask for the message to be stored.
    pub const DURABLE: &str = "amqp.durable";
    /// The subject, which is JMS's type.
    pub const SUBJECT: &str = "amqp.subject";
    /// The group, which is also the order key.
    pub const GROUP_ID: &str = "amqp.group-id";
    /// The position within the group.
    pub const GROUP_SEQUENCE: &str = "amqp.group-sequence";

    /// AMQP's default priority.
    pub const DEFAULT_PRIORITY: u8 = 4;

    /// The AMQP type of the property that a header stands for.
    pub fn type_of<'a>(content: &'a Content, name: &str) -> &'a str {
        let mut entries = content.header(TYPES).into_iter().flat_map(|types| types.split(' '));
        entries.find_map(|entry| entry.rsplit_once('=').filter(|it| it.0 == name)).map_or("string", |it| it.1)
    }

    /// A message's priority in AMQP: the one that it was sent with there, or else the one for its level.
    pub fn priority(content: &Content, level: Priority) -> u8 {
        let default =
            if content.header(BODY).is_some() { DEFAULT_PRIORITY } else { [0, 2, 4, 6, 9][level.level()] };
        content.header(PRIORITY).and_then(|text| text.parse().ok()).unwrap_or(default)
    }
}

/// The W3C Trace Context header that identifies a trace and its parent span.
pub const TRACEPARENT: &str = "traceparent";
/// The W3C Trace Context header for vendors' own data.
pub const TRACESTATE: &str = "tracestate";

/// Holds the HTTP headers of a deferred HTTP request or response.
pub const HTTP_HEADERS: &str = "http.headers";
/// Holds the host to which a deferred HTTP request was addressed.
pub const HTTP_HOST: &str = "http.host";

/// Marks a retained value as the removal of its topic's older values, whichever sites published them. Such a value is kept
/// and copied like any other, but is neither listed nor given to new subscriptions.
pub const REMOVED: &str = "waypost.removed";

/// The headers that may differ between two sends with the same dedup id. A retry has its own trace span, and an HTTP
/// client may give it a new date or request id.
pub const UNCOMPARED: [&str; 4] = [TRACEPARENT, TRACESTATE, HTTP_HEADERS, HTTP_HOST];

/// Whether `text` is a valid `traceparent` value (Trace Context, section 3.2).
pub fn is_traceparent(text: &str) -> bool {
    let is_hex = |field: &str, digits| {
        field.len() == digits && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_id = |field: &str, digits| is_hex(field, digits) && field.bytes().any(|byte| byte != b'0');
    match Vec::from_iter(text.splitn(5, '-'))[..] {
        [version, trace, parent, flags, ref more @ ..] => {
            let is_known_form = version != "ff" && (more.is_empty() || version != "00");
            is_hex(version, 2) && is_known_form && is_id(trace, 32) && is_id(parent, 16) && is_hex(flags, 2)
        }
        _ => false,
    }
}

/// Copies a request's trace context and correlation id to its outcome, unless the outcome has its own, or would exceed the
/// header limits. A request without a correlation id gives its message id instead.
pub fn inherit(outcome: &mut Content, request: &Content) {
    let own = outcome.headers.len();
    if outcome.header(TRACEPARENT).is_none() && request.header(TRACEPARENT).is_some_and(is_traceparent) {
        let is_context = |(name, _): &&(String, String)| name == TRACEPARENT || name == TRACESTATE;
        outcome.headers.extend(request.headers.iter().filter(is_context).cloned());
    }
    if outcome.header(CORRELATION_ID).is_none() {
        let id = request.header(CORRELATION_ID).or(request.header(MESSAGE_ID));
        outcome.headers.extend(id.map(|id| (CORRELATION_ID.into(), id.into())));
    }
    if outcome.check().is_err() {
        outcome.headers.truncate(own);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_passed_on() {
        let (trace, parent) = ("1".repeat(32), "a".repeat(16));
        assert!(is_traceparent(&format!("00-{trace}-{parent}-01")));
        assert!(is_traceparent(&format!("01-{trace}-{parent}-01-later")));
        for wrong in [
            format!("00-{trace}-{parent}-01-later"),
            format!("ff-{trace}-{parent}-01"),
            format!("00-{}-{parent}-01", "0".repeat(32)),
            format!("00-{trace}-{}-01", parent.to_uppercase()),
            format!("00-{trace}-{parent}"),
        ] {
            assert!(!is_traceparent(&wrong), "{wrong}");
        }
    }
}
