//! The keys that `[mqtt]` and `[amqp]` have in common: their ports, their TLS, and what anonymous clients may do.

use std::net::SocketAddr;

use waypost_mcl::access::{Grant, Limit};
use waypost_mcl::quic::HostPort;

use crate::text::Fault;

/// How clients get in to a broker.
pub(super) struct Entry<'a> {
    pub(super) addresses: Vec<&'a HostPort>,
    /// Whether `certificate_file` is set, and whether `key_file` is.
    pub(super) tls_files: [bool; 2],
    pub(super) has_tls_port: bool,
    pub(super) anonymous: bool,
    pub(super) send: &'a [String],
    pub(super) recv: &'a [String],
}

fn is_loopback(address: &HostPort) -> bool {
    let text = address.to_string();
    text.starts_with("localhost:")
        || text.parse().is_ok_and(|it: SocketAddr| it.ip().to_canonical().is_loopback())
}

impl Entry<'_> {
    /// What a client with no password may do, if there may be one.
    pub(super) fn anonymous_grant(&self) -> Option<Grant> {
        let limit = self.limit().ok().filter(|limit| !limit.is_read_only());
        self.anonymous.then(|| Grant { who: "anonymous".into(), limit })
    }

    fn limit(&self) -> Result<Limit, Fault> {
        let parse = |texts: &[String], key| {
            let patterns = texts.iter().map(|it| Limit::pattern(it));
            patterns.collect::<Result<_, _>>().map_err(|why| Fault::new(why).within(key))
        };
        Ok(Limit { send: parse(self.send, "send")?, recv: parse(self.recv, "recv")? })
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        let limit = self.limit()?;
        let is_exposed = !self.addresses.iter().all(|address| is_loopback(address));
        let wants_tls = self.tls_files.contains(&true) || self.has_tls_port;
        let (key, why) = if wants_tls && self.tls_files.contains(&false) {
            ("listen", "TLS needs both certificate_file and key_file; add what is missing")
        } else if self.anonymous && is_exposed && limit.is_read_only() {
            (
                "anonymous",
                "beyond loopback, anonymous clients need limits; add send and recv, as in send = [\"sensors/#\"]",
            )
        } else if !self.anonymous && !limit.is_read_only() {
            ("listen", "send and recv apply to anonymous clients; add anonymous = true, or remove them")
        } else if !limit.fits() {
            ("anonymous", "send and recv may have 32 patterns each, and 2,048 bytes together; use wildcards")
        } else {
            return Ok(());
        };
        Err(Fault::new(why).within(key))
    }
}
