//! The `[mqtt]` table, which makes the agent an MQTT broker, and the `[[mqtt_bridge]]` table, which makes it a client of one.

use std::fmt;

use std::num::NonZeroU16;
use std::path::PathBuf;

use http::Uri;
use serde::{Deserialize, Serialize};
use waypost_mcl::access::Grant;
use waypost_mcl::quic::HostPort;
use waypost_mcl::{Pattern, QueueName};

use super::broker::Entry;
use super::doors::HIDDEN;
use super::units::{Period, Size};
use crate::text::Fault;

/// Starts the names of the queues from which the broker and the bridges take their messages.
pub(super) const QUEUES: &str = "waypost.mqtt";

/// The largest `max_packet`, in bytes. MQTT's own limit is twice as much, which leaves space for properties.
const LARGEST_PACKET: u64 = 128 << 20;

/// The most filters in a bridge's `import`, and in its `export`.
const FILTERS: usize = 256;

/// The `[mqtt]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [mqtt]")]
pub struct MqttConfig {
    /// Where clients connect. The port has TLS if there is a certificate and no `tls_listen`.
    pub listen: HostPort,
    /// A further port, with TLS.
    pub tls_listen: Option<HostPort>,
    /// A further port, with TLS if there is a certificate. Every port takes WebSocket, but old clients expect it apart.
    pub websocket_listen: Option<HostPort>,
    /// A PEM file with the server's certificate, followed by its issuers.
    pub certificate_file: Option<PathBuf>,
    /// A PEM file with the certificate's key.
    pub key_file: Option<PathBuf>,
    /// Whether a client may connect with no password.
    #[serde(default)]
    pub anonymous: bool,
    /// The topics to which anonymous clients may publish.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub send: Vec<String>,
    /// The topics to which anonymous clients may subscribe.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recv: Vec<String>,
    /// The origins of the web pages that may connect anonymously, each as `https://HOST`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allow_origins: Vec<String>,
    /// The most connections at once. Further ones wait to be accepted.
    #[serde(default = "default_max_connections")]
    pub max_connections: NonZeroU16,
    /// The largest packet.
    #[serde(default = "Size::mebibytes::<16>")]
    pub max_packet: Size,
    /// The longest keep-alive interval for a client of MQTT 5.
    pub max_keepalive: Option<Period>,
    /// The longest that a session lasts without a connection.
    pub max_session_expiry: Option<Period>,
}

fn default_max_connections() -> NonZeroU16 {
    const { NonZeroU16::new(15_000).unwrap() }
}

impl MqttConfig {
    /// The queue that is subscribed to what the clients want.
    pub fn queue() -> QueueName {
        QUEUES.parse().expect("that is a valid name")
    }

    /// The addresses at which the broker listens, and whether each has TLS.
    pub fn listeners(&self) -> impl Iterator<Item = (&HostPort, bool)> {
        let has_tls = self.certificate_file.is_some();
        let further =
            self.tls_listen.iter().chain(&self.websocket_listen).map(move |address| (address, has_tls));
        [(&self.listen, has_tls && self.tls_listen.is_none())].into_iter().chain(further)
    }

    /// What a client with no password may do, if there may be one.
    pub fn anonymous_grant(&self) -> Option<Grant> {
        self.entry().anonymous_grant()
    }

    fn entry(&self) -> Entry<'_> {
        Entry {
            addresses: self.listeners().map(|(address, _)| address).collect(),
            tls_files: [self.certificate_file.is_some(), self.key_file.is_some()],
            has_tls_port: self.tls_listen.is_some(),
            anonymous: self.anonymous,
            send: &self.send,
            recv: &self.recv,
        }
    }

    /// `max_keepalive` as MQTT states it.
    pub fn max_keepalive_seconds(&self) -> Option<u16> {
        self.max_keepalive.map(|time| time.get().as_secs().clamp(1, u16::MAX.into()) as u16)
    }

    /// `max_session_expiry` as MQTT states it, where the highest number means for ever.
    pub fn max_expiry_seconds(&self) -> u32 {
        self.max_session_expiry.map_or(u32::MAX, |time| time.get().as_secs().clamp(1, u32::MAX.into()) as u32)
    }

    pub(super) fn check(&self) -> Result<(), Fault> {
        self.entry().check()?;
        let (key, why) = if !self.anonymous && !self.allow_origins.is_empty() {
            (
                "allow_origins",
                "allow_origins applies to anonymous clients; add anonymous = true, or remove it",
            )
        } else if self.max_packet.bytes() > LARGEST_PACKET {
            ("max_packet", "max_packet may be at most 128MiB")
        } else {
            return Ok(());
        };
        Err(Fault::new(why).within(key))
    }
}

/// The address of a broker, written as `mqtt://HOST:PORT` or `mqtts://HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BrokerUrl {
    /// Whether the connection has TLS.
    pub is_tls: bool,
    /// The host's name or address, without brackets.
    pub host: String,
    /// The port.
    pub port: u16,
}

impl TryFrom<String> for BrokerUrl {
    /// The error does not quote the text, which may hold a secret.
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let parse = || {
            let uri: Uri =
                text.trim().to_ascii_lowercase().parse().ok().filter(|uri: &Uri| uri.path().len() <= 1)?;
            let is_tls = ["mqtt", "mqtts"].iter().position(|it| uri.scheme_str() == Some(it))? == 1;
            let (authority, host) =
                uri.authority().zip(uri.host()).filter(|(it, _)| !it.as_str().contains('@'))?;
            let port = if authority == host { [1883, 8883][usize::from(is_tls)] } else { uri.port_u16()? };
            (!host.is_empty()).then(|| Self { is_tls, host: host.trim_matches(['[', ']']).into(), port })
        };
        parse().ok_or(
            "write the broker as \"mqtt://HOST:PORT\" or \"mqtts://HOST:PORT\", with no user name or path",
        )
    }
}

impl fmt::Display for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, Self { host, port, .. }) = (if self.is_tls { "mqtts" } else { "mqtt" }, self);
        if host.contains(':') {
            write!(f, "{scheme}://[{host}]:{port}")
        } else {
            write!(f, "{scheme}://{host}:{port}")
        }
    }
}

impl From<BrokerUrl> for String {
    fn from(url: BrokerUrl) -> Self {
        url.to_string()
    }
}

/// A password, which is never printed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", into = "&'static str")]
pub struct Password(pub String);

impl TryFrom<toml::Value> for Password {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        value.as_str().map(|text| Self(text.into())).ok_or("a password is text; put it in quotes")
    }
}

impl From<Password> for &'static str {
    fn from(_: Password) -> Self {
        HIDDEN
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

/// Whether some topic matches both of two MQTT filters.
fn overlap(one: &str, other: &str) -> bool {
    let (mut one, mut other) = (one.split('/'), other.split('/'));
    loop {
        match (one.next(), other.next()) {
            (Some("#"), _) | (_, Some("#")) | (None, None) => return true,
            (Some(one), Some(other)) if one == other || one == "+" || other == "+" => {}
            _ => return false,
        }
    }
}

/// A `[[mqtt_bridge]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [[mqtt_bridge]], with two brackets")]
pub struct BridgeConfig {
    /// The broker.
    pub broker: BrokerUrl,
    /// The topic filters whose publications come from the broker into the mesh.
    #[serde(default)]
    pub import: Vec<String>,
    /// The topic filters whose publications go from the mesh to the broker.
    #[serde(default)]
    pub export: Vec<String>,
    /// The id of the bridge's session at the broker.
    pub client_id: Option<String>,
    /// The user name at the broker.
    pub username: Option<String>,
    /// The password at the broker.
    pub password: Option<Password>,
    /// A file that holds the password, as an alternative to `password`.
    pub password_file: Option<PathBuf>,
    /// A PEM file with the certificates to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
}

impl BridgeConfig {
    /// The queue in which the publications to export wait. Its name also identifies the bridge.
    pub fn queue(&self) -> QueueName {
        let readable = |text: &str| {
            String::from_iter(text.chars().take(48)).replace(|c: char| !c.is_ascii_alphanumeric(), "-")
        };
        let client = self.client_id.as_ref().map(|id| format!(".{}", readable(id))).unwrap_or_default();
        let name = format!("{QUEUES}-bridge.{}.{}{client}", readable(&self.broker.host), self.broker.port);
        name.parse().expect("that is a valid name")
    }

    pub(super) fn check(&self, all: &[Self]) -> Result<(), Fault> {
        for (key, filters) in [("import", &self.import), ("export", &self.export)] {
            let check = |text: &String| match Pattern::from_levels(text) {
                _ if filters.len() > FILTERS => {
                    Err(format!("a bridge may have {FILTERS} filters each way; use wildcards"))
                }
                _ if text.starts_with("$share/") => Err("a bridge cannot share a subscription".into()),
                parsed => parsed
                    .map(drop)
                    .map_err(|why| format!("{text:?} is no filter such as \"sensors/+/temp\": {why}")),
            };
            filters.iter().try_for_each(check).map_err(|why| Fault::new(why).within(key))?;
        }
        let mut pairs = self
            .import
            .iter()
            .enumerate()
            .flat_map(|(at, one)| self.import[..at].iter().map(move |it| (it, one)));
        if let Some((one, other)) = pairs.find(|(one, other)| overlap(one, other)) {
            let why = format!(
                "{one:?} and {other:?} overlap, so the broker may send a message twice; use one filter for both"
            );
            return Err(Fault::new(why).within("import"));
        }
        let why = if self.import.is_empty() && self.export.is_empty() {
            "the bridge would carry nothing; add import or export"
        } else if self.password.is_some() && self.password_file.is_some() {
            "give either password or password_file"
        } else if self.ca_file.is_some() && !self.broker.is_tls {
            "ca_file applies only to TLS; use an mqtts:// broker, or remove ca_file"
        } else if all.iter().filter(|other| other.queue() == self.queue()).count() > 1 {
            "two bridges to one broker would take each other's session; merge them, or give each a client_id"
        } else {
            return Ok(());
        };
        Err(Fault::new(why))
    }
}
