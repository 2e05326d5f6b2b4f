//! Keeping web pages away from the caller's port.
//!
//! The port asks for no token, and a browser on the same machine lets any page send requests to it. A page can also have
//! its own name resolve to this machine, and then read the responses. The first shows in `Origin` or `Sec-Fetch-Site`, and
//! the second in `Host`.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use waypost_config::DeferredConfig;

use crate::web::problem::Problem;

/// Who may use the port.
pub(super) struct Callers {
    hosts: Vec<String>,
    origins: Vec<String>,
}

impl Callers {
    pub(super) fn of(table: &DeferredConfig) -> Self {
        let own = table
            .listen
            .iter()
            .filter_map(|address| Some(address.to_string().rsplit_once(':')?.0.to_owned()));
        let hosts = own.chain(["localhost".into()]).chain(table.allow_hosts.iter().cloned()).collect();
        Self {
            hosts,
            origins: table.allow_origins.iter().map(|it| it.trim_end_matches('/').into()).collect(),
        }
    }

    /// Refuses a request that a foreign web page may have made. Returns the host that any other is addressed to.
    pub(super) fn admit(&self, request: &Parts) -> Result<Option<Authority>, Problem> {
        let given = request.headers.get(HOST).map(|host| Authority::try_from(host.as_bytes()));
        let host = given.transpose().map_err(|_| Problem::invalid("the Host header is no host"))?;
        if let Some(name) = host.as_ref().map(Authority::host).filter(|name| !self.is_own(name)) {
            let detail =
                format!("this port is not known as {name:?}; use its address, or add that to allow_hosts");
            return Err(Problem::new(StatusCode::FORBIDDEN, "forbidden", detail));
        }
        let own = host.iter().map(|host| format!("http://{host}"));
        let is_allowed = |origin: &HeaderValue| {
            let is_it = |allowed: String| allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
            self.origins.iter().cloned().chain(own.clone()).any(is_it)
        };
        // A browser names no origin for an image or a link, but says whether the page is the port's own.
        let is_foreign = |site: &HeaderValue| site != "same-origin" && site != "none";
        let is_welcome = match request.headers.get(ORIGIN) {
            Some(origin) => is_allowed(origin),
            None => !request.headers.get("sec-fetch-site").is_some_and(is_foreign),
        };
        let detail = "a web page from elsewhere may not use this port; to allow one, add it to allow_origins";
        is_welcome.then_some(host).ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "forbidden", detail))
    }

    /// No page can make an IP address its own name.
    fn is_own(&self, name: &str) -> bool {
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || self.hosts.iter().any(|host| host.eq_ignore_ascii_case(name))
    }
}
