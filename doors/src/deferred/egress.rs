//! The service's end of deferred HTTP: consumes each stored request, replays it to the service, and replies with the
//! response.

use std::time::Duration;

use axum::body::Body;
use axum::http::header::{CONTENT_LENGTH, CONTENT_LOCATION, FORWARDED, LOCATION, VIA};
use axum::http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use waypost_config::{DeferredConfig, Period};
use waypost_mcl::{Client, Delivery, Message};
use waypost_site::Site;

use super::head::{RequestHead, write_response};
use crate::body;
use crate::delivery::{Attempt, Handler, Outage, WorkerOptions};
use crate::door::{DoorError, Service};
use crate::web::body::BodyLimits;
use crate::web::client::{NoResponse, Server, ServerOptions};
use crate::web::{self, headers};
use crate::workers::Workers;

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(60);

struct Egress {
    server: Server,
    at_least_once: bool,
    response: BodyLimits,
}

pub(super) fn open(site: &Site, table: &DeferredConfig, max_body: u64) -> Result<Service, DoorError> {
    let (queue, url) = table.queue.clone().zip(table.server.as_ref()).expect("the config has been checked");
    let time_limit = table.timeout.map_or(DEFAULT_TIME_LIMIT, Period::get);
    let server_options = ServerOptions {
        url,
        ca_file: table.ca_file.as_ref(),
        proxy: table.proxy.as_ref(),
        proxy_file: table.proxy_file.as_ref(),
        time_limit,
    };
    let egress = Egress {
        server: Server::new(site, &server_options)?,
        at_least_once: table.at_least_once == Some(true),
        response: BodyLimits { bytes: max_body, timeout: time_limit },
    };
    // A timeout may be followed by a second probe, so the limit allows for that too.
    let options =
        WorkerOptions { time_limit: Some(2 * egress.server.longest_wait()), ..WorkerOptions::default() };
    Ok(Workers { queue, count: table.workers.unwrap_or_default().get(), options }.service(egress))
}

impl Handler for Egress {
    async fn attempt(&self, client: &Client, delivery: &Delivery) -> Attempt {
        let message = delivery.message();
        let Some(RequestHead { method, target, mut headers, host }) = RequestHead::read(&message.content)
        else {
            return Attempt::Rejected("the message holds no HTTP request".into());
        };
        let (body, length) = web::body::of(client, &message.content);
        if headers.remove(CONTENT_LENGTH).is_some() || length > 0 {
            headers.insert(CONTENT_LENGTH, length.into());
        }
        headers.entry("idempotency-key").or_insert_with(|| headers::value(&message.id));
        headers.insert("waypost-from", headers::value(message.id.origin()));
        // The caller's IP address means nothing at this site, so its site's name is given instead (RFC 7239, section
        // 6.3).
        let host = host.map(|host| format!(";host=\"{host}\"")).unwrap_or_default();
        headers.insert(
            FORWARDED,
            headers::value(format!("for=_{}{host};proto=http", message.id.origin().ascii())),
        );
        headers.append(VIA, headers::value("1.1 waypost"));
        let (is_head, mut request) = (method == Method::HEAD, Request::new(body));
        (*request.method_mut(), *request.headers_mut()) = (method, headers);

        let may_repeat = self.may_repeat(message);
        match self.server.ask(request, Some(target), may_repeat).await {
            Ok(response) => self.reply(client, response, is_head).await,
            Err(NoResponse::Outage(outage)) => Attempt::Outage(outage),
            Err(NoResponse::Gateway(outage)) if may_repeat => Attempt::Outage(outage),
            Err(NoResponse::Gateway(Outage { cause, .. }) | NoResponse::Lost(cause)) => {
                Attempt::Failed(cause)
            }
            // A slow request would block the queue again at every attempt. So it gets a second attempt only if the
            // whole service has hung.
            Err(NoResponse::TimedOut(why)) if !may_repeat => Attempt::Failed(why),
            Err(NoResponse::TimedOut(why))
                if delivery.attempt() == 1 && self.server.probe().await.is_err() =>
            {
                Attempt::Failed(why)
            }
            Err(NoResponse::TimedOut(why)) => Attempt::Rejected(why),
        }
    }

    fn may_repeat(&self, message: &Message) -> bool {
        self.at_least_once
            || RequestHead::read(&message.content).is_none_or(|head| head.method.is_idempotent())
    }

    async fn probe(&self) -> Result<(), Outage> {
        self.server.probe().await
    }
}

impl Egress {
    async fn reply(&self, client: &Client, response: Response<Body>, is_head: bool) -> Attempt {
        let (mut head, body) = response.into_parts();
        // The other end sets `Content-Length` from the body, except in responses that describe a body without carrying
        // it.
        if !is_head && head.status != StatusCode::NOT_MODIFIED {
            head.headers.remove(CONTENT_LENGTH);
        }
        for name in [LOCATION, CONTENT_LOCATION] {
            if let Some(path) = head.headers.get(&name).and_then(|url| path_at(self.server.url(), url)) {
                head.headers.insert(name, path);
            }
        }
        let lost = |why| {
            Attempt::Rejected(format!(
                "the service answered {}, but its response could not be stored: {why}",
                head.status
            ))
        };
        match self.response.take(client, body).await {
            Ok(mut reply) => {
                reply.content.headers = write_response(head.status, &head.headers);
                reply
                    .content
                    .check()
                    .map_or_else(|invalid| lost(invalid.to_string()), |()| Attempt::Done(reply))
            }
            Err(error) if body::is_too_large(&error) => lost(error.to_string()),
            Err(error) => Attempt::Failed(error.to_string()),
        }
    }
}

/// Strips the scheme and host from a URL that points at the service itself. The caller cannot reach that address, and
/// resolves a bare path against the door's port instead.
fn path_at(server: &Uri, url: &HeaderValue) -> Option<HeaderValue> {
    let (scheme, rest) = url.to_str().ok()?.split_once("//")?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let scheme = if scheme.is_empty() { server.scheme_str()? } else { scheme.strip_suffix(':')? };
    let named: Uri = format!("{scheme}://{authority}").parse().ok()?;
    let port = |url: &Uri| url.port_u16().unwrap_or(if url.scheme_str() == Some("https") { 443 } else { 80 });
    let is_own = named.scheme() == server.scheme()
        && named.host()?.eq_ignore_ascii_case(server.host()?)
        && port(&named) == port(server);
    // A path that starts with two slashes would be read as a host, and browsers treat a backslash as a slash.
    let start = match path.as_bytes() {
        [b'/', b'/' | b'\\', ..] => "/.",
        [b'/', ..] => "",
        _ => "/",
    };
    is_own.then(|| format!("{start}{path}").parse().ok()).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_redirect_to_the_service_itself_becomes_a_path() {
        for (url, path) in [
            ("http://erp/new?a=1#top", Some("/new?a=1#top")),
            ("HTTP://ERP:80", Some("/")),
            ("//erp?a", Some("/?a")),
            ("http://erp//example.com/", Some("/.//example.com/")),
            ("https://erp/new", None),
            ("http://erp:81/new", None),
            ("http://erp.example.com/", None),
            ("/a//erp/b", None),
        ] {
            let found = path_at(&Uri::from_static("http://erp/"), &HeaderValue::from_static(url));
            assert_eq!(found, path.map(HeaderValue::from_static), "{url}");
        }
    }
}
