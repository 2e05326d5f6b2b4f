//! HTTP itself, as the three doors that speak it share it.

pub(crate) mod body;
pub(crate) mod client;
mod connect;
mod half_close;
pub(crate) mod headers;
pub(crate) mod problem;
pub(crate) mod server;
pub(crate) mod tls;
