//! The keys of a `[[peer]]` table that control dialling: `transport`, `bind` and `keepalive`.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, de};
use waypost_mcl::quic::KEEP_ALIVE;

use super::Period;

/// The allowed range of a link's `keepalive`.
pub const KEEPALIVES: RangeInclusive<Duration> = KEEP_ALIVE..=Duration::from_secs(3600);

/// The longest name that Linux gives an interface, in bytes.
const INTERFACE_NAME: usize = 15;

/// The transport that a link uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// QUIC, falling back to TCP for as long as UDP is blocked.
    #[default]
    Auto,
    /// QUIC only.
    Quic,
    /// TLS over TCP only.
    Tcp,
}

/// The local address or interface from which a link is dialled. It need not exist when the config is read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Bind {
    /// An IP address of this machine.
    Address(IpAddr),
    /// The name of a network interface.
    Interface(String),
}

impl TryFrom<String> for Bind {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        // Text with only digits and dots is a mistyped address, so a name must have a letter.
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
