//! Converts between a message's fields and HTTP headers, for the HTTP API, webhooks and deferred HTTP.

use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use waypost_mcl::Message;
use waypost_mcl::headers::{TRACEPARENT, TRACESTATE, is_traceparent};

/// The characters that are percent-encoded, besides all non-ASCII ones. The comma is included because servers join
/// repeated headers with commas.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b',').add(b'=').add(b'+');

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// Makes a header value. Whatever is not visible ASCII is percent-encoded, such as a name in another script.
pub(crate) fn value(text: impl ToString) -> HeaderValue {
    let text = utf8_percent_encode(&text.to_string(), CONTROLS).to_string();
    HeaderValue::try_from(text).expect("the text is now visible ASCII")
}

pub(crate) fn of(message: &Message) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let mut add = |name: &'static str, text: &str| {
        headers.append(name, value(text));
    };
    add("waypost-from", message.id.origin().as_str());
    add("waypost-priority", message.priority.as_str());
    message.topic.iter().for_each(|topic| add("waypost-topic", &escaped(topic.as_str())));
    if let Some(outcome) = &message.outcome {
        add("waypost-request", &outcome.request.to_string());
        if let Some(failure) = &outcome.failure {
            add("waypost-failure", failure.kind());
            add("waypost-cause", &escaped(&failure.to_string()));
        }
    }
    for (name, text) in &message.content.headers {
        add("waypost-header", &format!("{}={}", escaped(name), escaped(text)));
    }
    if copied(message, TRACEPARENT).is_some_and(|text| text.to_str().is_ok_and(is_traceparent)) {
        for name in [TRACEPARENT, TRACESTATE] {
            headers.extend(copied(message, name).map(|text| (HeaderName::from_static(name), text)));
        }
    }
    headers
}

/// The value of a message's header, if it is also a valid HTTP header value.
pub(crate) fn copied(message: &Message, name: &str) -> Option<HeaderValue> {
    let (_, text) = message.content.headers.iter().find(|(given, _)| given.eq_ignore_ascii_case(name))?;
    text.parse().ok()
}

/// The trace context of a request, as the headers of a message. A `traceparent` that is malformed or repeated is left
/// out, and its `tracestate` with it.
pub(crate) fn trace_context(headers: &HeaderMap) -> impl Iterator<Item = (String, String)> + use<> {
    let all =
        |name| Vec::from_iter(headers.get_all(name).iter().filter_map(|text| text.to_str().ok())).join(",");
    let is_valid = headers.get_all(TRACEPARENT).iter().count() == 1 && is_traceparent(&all(TRACEPARENT));
    let context = [TRACEPARENT, TRACESTATE].map(|name| (name.to_owned(), all(name)));
    context.into_iter().filter(move |(_, text)| is_valid && !text.is_empty())
}

/// A request's `Content-Type`, as the header of a message.
pub(crate) fn content_type(headers: &HeaderMap) -> Option<(String, String)> {
    let kind = headers.get(CONTENT_TYPE)?.to_str().ok().filter(|kind| kind.len() < 256)?;
    Some((CONTENT_TYPE.to_string(), kind.to_owned()))
}

/// A request's `Idempotency-Key`. The specification puts the key in quotes and most clients do not, so both forms give
/// the same key.
pub(crate) fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, &'static str> {
    let mut given = headers.get_all("idempotency-key").iter();
    let Some(key) = given.next() else { return Ok(None) };
    if given.any(|other| other != key) {
        return Err("there are several Idempotency-Key headers; give one");
    }
    let key = str::from_utf8(key.as_bytes()).map_err(|_| "the Idempotency-Key is not UTF-8")?;
    // A quoted string in RFC 8941 is also a valid JSON string.
    let unquoted = key.starts_with('"').then(|| serde_json::from_str(key).ok()).flatten();
    let key = unquoted.unwrap_or_else(|| key.to_owned());
    if key.is_empty() {
        Err("the Idempotency-Key is empty; give one, or leave the header out")
    } else {
        Ok(Some(key))
    }
}
