//! Network addresses of the form `HOST:PORT`, as they appear in configs, invitations and credentials.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The longest name that the DNS allows, in bytes.
const HOST_NAME: usize = 253;

/// Why a text is not a usable network address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostError {
    /// The text is not of the form `HOST:PORT`.
    #[error(
        "{0:?} is not HOST:PORT; write it like hq.example.com:7400, 192.0.2.1:7400 or [2001:db8::1]:7400"
    )]
    Malformed(String),
    /// The address has a wildcard host or port 0, so it can be listened on but not dialled.
    #[error("{0} cannot be dialled; give the host and the port at which the site is reached")]
    Wildcard(HostPort),
}

/// A host name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPort(Form);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Form {
    Numeric(SocketAddr),
    Named(String, u16),
}

impl HostPort {
    /// Port 7400 on every interface. The first site of a mesh listens there by default.
    pub const DEFAULT_LISTEN: Self =
        Self(Form::Numeric(SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 7400)));

    /// The port.
    pub fn port(&self) -> u16 {
        match &self.0 {
            Form::Numeric(address) => address.port(),
            Form::Named(_, port) => *port,
        }
    }

    /// Whether the host means every interface, as `0.0.0.0` and `[::]` do.
    pub fn is_wildcard(&self) -> bool {
        matches!(&self.0, Form::Numeric(address) if address.ip().is_unspecified())
    }

    /// Resolves the host. A successful result has at least one address.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let addresses: Vec<_> = match &self.0 {
            Form::Numeric(address) => vec![*address],
            Form::Named(name, port) => tokio::net::lookup_host((name.as_str(), *port)).await?.collect(),
        };
        if addresses.is_empty() {
            Err(io::Error::other("the host name resolves to no address"))
        } else {
            Ok(addresses)
        }
    }
}

impl FromStr for HostPort {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        if let Ok(address) = text.parse() {
            return Ok(Self(Form::Numeric(address)));
        }
        let named = text.split_once(':').filter(|(host, _)| is_host_name(host));
        let named =
            named.and_then(|(host, port)| Some(Form::Named(host.to_ascii_lowercase(), port.parse().ok()?)));
        named.map(Self).ok_or_else(|| HostError::Malformed(text.to_owned()))
    }
}

fn is_host_name(host: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|c| c.is_ascii_alphanumeric() || matches!(c, b'-' | b'_'))
    };
    // A name of only digits and dots is a mistyped IP address.
    let numeric = host.bytes().all(|c| c.is_ascii_digit() || c == b'.');
    host.len() <= HOST_NAME && !numeric && host.strip_suffix('.').unwrap_or(host).split('.').all(is_label)
}

impl TryFrom<String> for HostPort {
    type Error = HostError;

    fn try_from(text: String) -> Result<Self, HostError> {
        text.parse()
    }
}

impl From<HostPort> for String {
    fn from(address: HostPort) -> Self {
        address.to_string()
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Form::Numeric(address) => address.fmt(f),
            Form::Named(name, port) => write!(f, "{name}:{port}"),
        }
    }
}

/// An address that can be dialled: its host is not a wildcard, and its port is not 0.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "HostPort")]
pub struct PeerAddress(HostPort);

impl PeerAddress {
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        self.0.resolve().await
    }
}

impl TryFrom<HostPort> for PeerAddress {
    type Error = HostError;

    fn try_from(address: HostPort) -> Result<Self, HostError> {
        if address.is_wildcard() || address.port() == 0 {
            Err(HostError::Wildcard(address))
        } else {
            Ok(Self(address))
        }
    }
}

impl FromStr for PeerAddress {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        text.parse::<HostPort>()?.try_into()
    }
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn address_prints_in_canonical_form() {
        for (text, printed) in [("HQ.Example.com:7400", "hq.example.com:7400"), ("[0::1]:1", "[::1]:1")] {
            assert_eq!(text.parse::<PeerAddress>().unwrap().to_string(), printed);
        }
    }

    #[test]
    fn malformed_and_wildcard_addresses_are_refused() {
        for text in
            ["", "hq", "7400", ":7400", "hq:", "hq:70000", "::1:7400", "1.2.3.400:1", "a..b:1", "a\":1"]
        {
            assert_eq!(text.parse::<HostPort>(), Err(HostError::Malformed(text.into())));
        }
        for text in ["0.0.0.0:7400", "[::]:7400", "hq:0"] {
            assert_eq!(text.parse::<PeerAddress>(), Err(HostError::Wildcard(text.parse().unwrap())));
        }
    }
}
