//! Encodes the head of an HTTP request or response in the headers of a message, for both ends of deferred HTTP.
//!
//! Any member of the mesh can send such a message, so the decoding treats it as untrusted.

use axum::http::header::CONNECTION;
use axum::http::uri::{Authority, PathAndQuery};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use waypost_mcl::Content;
use waypost_mcl::headers::{HTTP_HEADERS, HTTP_HOST, TRACEPARENT, TRACESTATE};

use crate::web::headers::trace_context;

const METHOD: &str = "http.method";
const TARGET: &str = "http.target";
const STATUS: &str = "http.status";

/// The most HTTP headers in a head, which is the same limit as the door's HTTP server has.
const MAX_HEADERS: usize = 100;

/// Headers that concern a single connection (RFC 9110, section 7.6.1), or that each hop sets for itself.
const HOP_BY_HOP: [&str; 11] = [
    "connection",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// The names, or prefixes, of headers with which a proxy identifies the caller. The service trusts the door to set
/// them, so the caller's own are dropped. `Proxy` is included because CGI turns it into the service's `HTTP_PROXY`.
const SET_BY_DOOR: [&str; 5] = ["forwarded", "proxy", "x-forwarded-", "x-real-ip", "waypost-"];

/// Normalises a header name. Many servers read `Waypost_From` or `Waypost.From` as `Waypost-From`, so names are checked
/// in that form.
fn normalise(name: &HeaderName) -> String {
    name.as_str().replace(|c: char| !c.is_ascii_alphanumeric(), "-")
}

fn end_to_end(headers: &HeaderMap) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
    let named = headers.get_all(CONNECTION).iter().filter_map(|names| names.to_str().ok());
    let named: Vec<_> = named.flat_map(|names| names.split(',')).map(str::trim).collect();
    headers.iter().filter(move |(name, _)| {
        let read = normalise(name);
        let is_from_the_door = SET_BY_DOOR
            .iter()
            .any(|own| if own.ends_with('-') { read.starts_with(own) } else { read == *own });
        let mimics_length = read == "content-length" && name.as_str() != read;
        !HOP_BY_HOP.contains(&&*read)
            && !is_from_the_door
            && !mimics_length
            && !named.iter().any(|it| it.eq_ignore_ascii_case(name.as_str()))
    })
}

/// Encodes the headers as lines of `name:value`. Each byte becomes the character with the same number, as in Latin-1.
fn write(headers: &HeaderMap) -> (String, String) {
    let mut text = String::new();
    for (name, value) in end_to_end(headers) {
        text.extend(
            [name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"].concat().into_iter().map(char::from),
        );
    }
    (HTTP_HEADERS.into(), text)
}

fn read(content: &Content) -> Option<HeaderMap> {
    let mut headers = HeaderMap::new();
    for line in content.header(HTTP_HEADERS).unwrap_or_default().lines() {
        let (name, value) = line.split_once(':').filter(|_| headers.len() < MAX_HEADERS)?;
        let value = value.chars().map(u8::try_from).collect::<Result<Vec<_>, _>>().ok()?;
        headers.append(name.parse::<HeaderName>().ok()?, HeaderValue::from_bytes(&value).ok()?);
    }
    Some(end_to_end(&headers).map(|(name, value)| (name.clone(), value.clone())).collect())
}

pub(super) struct RequestHead {
    pub(super) method: Method,
    /// The path and query. It always starts with a slash, so it cannot name a host.
    pub(super) target: PathAndQuery,
    pub(super) headers: HeaderMap,
    /// The host that the caller addressed.
    pub(super) host: Option<Authority>,
}

impl RequestHead {
    pub(super) fn new(method: Method, target: &str, mut headers: HeaderMap) -> Option<Self> {
        if trace_context(&headers).next().is_none() {
            headers.remove(TRACEPARENT);
            headers.remove(TRACESTATE);
        }
        let target = target.parse().ok().filter(|_| target.starts_with('/') && method != Method::CONNECT)?;
        Some(Self { method, target, headers, host: None })
    }

    pub(super) fn write(&self) -> Vec<(String, String)> {
        let own = [
            (METHOD.into(), self.method.to_string()),
            (TARGET.into(), self.target.to_string()),
            write(&self.headers),
        ];
        let host = self.host.as_ref().map(|host| (HTTP_HOST.into(), host.to_string()));
        own.into_iter().chain(host).chain(trace_context(&self.headers)).collect()
    }

    pub(super) fn read(content: &Content) -> Option<Self> {
        let head = Self::new(content.header(METHOD)?.parse().ok()?, content.header(TARGET)?, read(content)?)?;
        Some(Self { host: content.header(HTTP_HOST).and_then(|host| host.parse().ok()), ..head })
    }
}

pub(super) fn write_response(status: StatusCode, headers: &HeaderMap) -> Vec<(String, String)> {
    vec![(STATUS.into(), status.as_str().into()), write(headers)]
}

pub(super) fn read_response(content: &Content) -> Option<(StatusCode, HeaderMap)> {
    let status: StatusCode = content.header(STATUS)?.parse().ok()?;
    Some((status, read(content)?)).filter(|_| !status.is_informational())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn end_to_end_headers_keep_their_bytes_and_others_are_dropped() {
        let given: [(&str, &[u8]); 10] = [
            ("cookie", b"a=1"),
            ("cookie", b"b=\xff\x85:"),
            ("connection", b"close, X-Hop"),
            ("x-hop", b"1"),
            ("host", b"elsewhere"),
            ("waypost-from", b"hq"),
            ("waypost_from", b"hq"),
            ("x_forwarded.for", b"10.0.0.1"),
            ("transfer_encoding", b"chunked"),
            ("traceparent", b"junk"),
        ];
        let headers = given
            .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_bytes(value).unwrap()));
        let mut content = Content::default();
        content.headers =
            RequestHead::new(Method::PUT, "/a?b", HeaderMap::from_iter(headers.clone())).unwrap().write();
        assert_eq!(RequestHead::read(&content).unwrap().headers, HeaderMap::from_iter(headers[..2].to_vec()));
    }

    #[test]
    fn forged_message_cannot_name_a_host_or_split_a_request() {
        for (method, target, headers) in [
            ("GET", "http://elsewhere/", ""),
            ("GET", "@elsewhere/", ""),
            ("GET", "/ HTTP/1.1\r\nHost: elsewhere", ""),
            ("CONNECT", "/", ""),
            ("GET /", "/", ""),
            ("GET", "/", "a:1\rHost: elsewhere"),
        ] {
            let content = Content::default()
                .with_header(METHOD, method)
                .with_header(TARGET, target)
                .with_header(HTTP_HEADERS, headers);
            assert!(RequestHead::read(&content).is_none(), "{content:?}");
        }
    }
}
