//! The HTTP client, server and conversions shared by the HTTP API, webhooks and deferred HTTP.

pub(crate) mod body;
pub(crate) mod client;
mod connect;
mod half_close;
pub(crate) mod headers;
pub(crate) mod problem;
pub(crate) mod server;
pub(crate) mod tls;
