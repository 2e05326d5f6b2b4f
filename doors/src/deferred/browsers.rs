//! Stops web pages from using a deferred HTTP port.
//!
//! The port needs no token, and a browser on the same machine lets any page send requests to it. That is cross-site
//! request forgery, which shows in `Origin` or `Sec-Fetch-Site`. A page can also make its own host name resolve to this
//! machine, and then read the responses. That is DNS rebinding, which shows in `Host`.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use waypost_config::DeferredConfig;

use crate::web::problem::Problem;

/// The host names and web origins that may use the port.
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

    /// Refuses a request that may come from a foreign web page. Otherwise returns the request's `Host`.
    pub(super) fn admit(&self, request: &Parts) -> Result<Option<Authority>, Problem> {
        let given = request.headers.get(HOST).map(|host| Authority::try_from(host.as_bytes()));
        let host = given.transpose().map_err(|_| Problem::invalid("the Host header is not a valid host"))?;
        if let Some(name) = host.as_ref().map(Authority::host).filter(|name| !self.is_own(name)) {
            let detail = format!(
                "this port does not accept the host name {name:?}; use its IP address, or add the name to allow_hosts"
            );
            return Err(Problem::new(StatusCode::FORBIDDEN, "forbidden", detail));
        }
        let own = host.iter().map(|host| format!("http://{host}"));
        let is_allowed = |origin: &HeaderValue| {
            let is_it = |allowed: String| allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
            self.origins.iter().cloned().chain(own.clone()).any(is_it)
        };
        // A browser sends no `Origin` for an image or a link, but `Sec-Fetch-Site` says whether the page is foreign.
        let is_foreign = |site: &HeaderValue| site != "same-origin" && site != "none";
        let is_permitted = match request.headers.get(ORIGIN) {
            Some(origin) => is_allowed(origin),
            None => !request.headers.get("sec-fetch-site").is_some_and(is_foreign),
        };
        let detail =
            "web pages from other origins may not use this port; to allow one, add it to allow_origins";
        is_permitted.then_some(host).ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "forbidden", detail))
    }

    /// Whether `name` is an accepted host. Any IP address is, because DNS rebinding needs a name.
    fn is_own(&self, name: &str) -> bool {
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || self.hosts.iter().any(|host| host.eq_ignore_ascii_case(name))
    }
}
