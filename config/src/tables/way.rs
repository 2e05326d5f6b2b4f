//! How a peer is dialled: from where, over what, and how often.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};
use waypost_mcl::quic::KEEP_ALIVE;

use super::Period;

/// What a link's `keepalive` may be.
pub const KEEPALIVES: RangeInclusive<Duration> = KEEP_ALIVE..=Duration::from_secs(3600);

/// The longest name that Linux gives an interface, in bytes.
const INTERFACE_NAME: usize = 15;

/// What carries a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// QUIC, or TCP for as long as UDP does not pass.
    #[default]
    Auto,
    /// QUIC alone.
    Quic,
    /// TLS over TCP alone.
    Tcp,
}

/// Where on this machine a link starts. It need not exist yet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Bind {
    /// One of its addresses.
    Address(IpAddr),
    /// One of its interfaces, by name.
    Interface(String),
}

impl TryFrom<String> for Bind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        // Digits and dots alone are a mistyped address.
        let is_name = text.len() <= INTERFACE_NAME
            && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_.".contains(&c))
            && text.bytes().any(|c| c.is_ascii_alphabetic());
        if is_name {
            return Ok(Self::Interface(text));
        }
        Err(format!(
            "{text:?} is neither an IP address nor an interface; write it like 192.0.2.7 or wlan0, with no port"
        ))
    }
}

impl From<Bind> for String {
    fn from(bind: Bind) -> Self {
        bind.to_string()
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Interface(name) => name.fmt(f),
        }
    }
}

pub(super) fn default_keepalive() -> Period {
    Period(KEEP_ALIVE)
}

pub(super) fn keepalive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Period, D::Error> {
    let period = Period::deserialize(deserializer)?;
    if KEEPALIVES.contains(&period.get()) {
        return Ok(period);
    }
    Err(de::Error::custom(format!("a keepalive of {period} is out of range; give from 1s to 1h")))
}
