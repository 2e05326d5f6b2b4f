//! Error responses in the format of RFC 9457 (problem details), and the mapping from client errors to HTTP statuses.

use std::io;

use axum::Json;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;
use waypost_mcl::{Error, ErrorKind};

pub(crate) const MEDIA_TYPE: &str = "application/problem+json";

/// Why a request failed.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct Problem {
    status: u16,
    /// The name of the HTTP status.
    title: &'static str,
    /// The cause and the remedy, for people.
    detail: String,
    /// The kind of error, for programs.
    kind: String,
    /// The ids of any messages that were stored despite the error.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ids: Vec<String>,
}

impl Problem {
    pub(crate) fn new(status: StatusCode, kind: &str, detail: impl ToString) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self {
            status: status.as_u16(),
            title,
            detail: detail.to_string(),
            kind: kind.into(),
            ids: Vec::new(),
        }
    }

    pub(crate) fn invalid(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid", detail)
    }

    pub(crate) fn not_found(detail: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not-found", detail)
    }

    pub(crate) fn too_large(detail: impl ToString) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "too-large", detail)
    }

    pub(crate) fn after_storing(mut self, mut ids: Vec<String>) -> Self {
        ids.append(&mut self.ids);
        Self { ids, ..self }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let (status, kind) = match (&error, error.kind()) {
            (Error::Source(cause), _) => match cause.kind() {
                io::ErrorKind::FileTooLarge => return Self::too_large(error),
                io::ErrorKind::TimedOut => (StatusCode::REQUEST_TIMEOUT, "too-slow"),
                _ => return Self::invalid(error),
            },
            (_, ErrorKind::Invalid) => return Self::invalid(error),
            (_, ErrorKind::TooLarge) => return Self::too_large(error),
            (_, ErrorKind::NotFound) => return Self::not_found(error),
            (_, ErrorKind::NoDestination) => (StatusCode::NOT_FOUND, "no-destination"),
            _ if let Some(failure) = error.failure() => (StatusCode::GONE, failure.kind()),
            (_, ErrorKind::Forbidden) => (StatusCode::FORBIDDEN, "forbidden"),
            (_, ErrorKind::Lapsed) => (StatusCode::CONFLICT, "lapsed"),
            (_, ErrorKind::DedupConflict) => (StatusCode::CONFLICT, "dedup-conflict"),
            (_, ErrorKind::Busy) => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            (_, ErrorKind::Full) => (StatusCode::SERVICE_UNAVAILABLE, "full"),
            (_, ErrorKind::Draining) => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
            (_, ErrorKind::NoAgent | ErrorKind::TimedOut) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            (_, ErrorKind::Unconfirmed) => (StatusCode::GATEWAY_TIMEOUT, "unconfirmed"),
            (_, ErrorKind::Damaged) => (StatusCode::INTERNAL_SERVER_ERROR, "damaged"),
            (Error::Refused(_), _) => (StatusCode::CONFLICT, "refused"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "outcome-unknown"),
        };
        Self {
            ids: Vec::from_iter(error.unconfirmed().map(ToString::to_string)),
            ..Self::new(status, kind, &error)
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).expect("the number came from a StatusCode");
        let advice = match status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer realm=\"waypost\"")),
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => Some((RETRY_AFTER, "1")),
            _ => None,
        };
        let mut response = (status, [(CONTENT_TYPE, MEDIA_TYPE)], Json(self)).into_response();
        response.headers_mut().extend(advice.map(|(name, text)| (name, HeaderValue::from_static(text))));
        response
    }
}
