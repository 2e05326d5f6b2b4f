//! The message headers that have a meaning to waypost itself. The core and the doors share these names.

use crate::Content;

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

/// Copies a request's trace context to its outcome, unless the outcome has its own, or would exceed the header limits.
pub fn inherit_trace(outcome: &mut Content, request: &Content) {
    if outcome.header(TRACEPARENT).is_some() || !request.header(TRACEPARENT).is_some_and(is_traceparent) {
        return;
    }
    let own = outcome.headers.len();
    let is_context = |(name, _): &&(String, String)| name == TRACEPARENT || name == TRACESTATE;
    outcome.headers.extend(request.headers.iter().filter(is_context).cloned());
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
