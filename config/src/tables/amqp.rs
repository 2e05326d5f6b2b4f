//! The `[amqp]` table, which makes the agent an AMQP 1.0 broker.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::access::Grant;
use waypost_mcl::quic::HostPort;

use super::broker::Entry;
use super::units::{Period, Size};
use crate::text::Fault;

/// The largest `max_message`, in bytes. The door holds each message in memory whole.
const LARGEST_MESSAGE: u64 = 1 << 30;

/// The largest `max_connections`. Each connection that receives is one of the agent's 4,096 local clients.
const CONNECTIONS: u16 = 3000;

/// The longest `reply_timeout`. It is well below the longest lease, so that a request outlasts a stop of the agent.
const LONGEST_REPLY_TIMEOUT: Duration = Duration::from_secs(3 * 24 * 3600);

/// The `[amqp]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [amqp]")]
pub struct AmqpConfig {
    /// Where clients connect. The port has TLS if there is a certificate and no `tls_listen`.
    pub listen: HostPort,
    /// A further port, with TLS.
    pub tls_listen: Option<HostPort>,
    /// A PEM file with the server's certificate, followed by its issuers.
    pub certificate_file: Option<PathBuf>,
    /// A PEM file with the certificate's key.
    pub key_file: Option<PathBuf>,
    /// Whether a client may connect with no password.
    #[serde(default)]
    pub anonymous: bool,
    /// The queues and topics to which anonymous clients may send.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub send: Vec<String>,
    /// The queues and topics from which anonymous clients may receive.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recv: Vec<String>,
    /// The most connections at once. Further ones wait to be accepted.
    #[serde(default = "default_max_connections")]
    pub max_connections: NonZeroU16,
    /// The largest message.
    #[serde(default = "Size::mebibytes::<128>")]
    pub max_message: Size,
    /// How long a consumer has to reply to a waypost request, once it has accepted it.
    #[serde(default = "default_reply_timeout")]
    pub reply_timeout: Period,
}

fn default_max_connections() -> NonZeroU16 {
    const { NonZeroU16::new(2000).unwrap() }
}

fn default_reply_timeout() -> Period {
    Period(Duration::from_secs(3600))
}

impl AmqpConfig {
    /// Starts the names of the queues of durable subscriptions.
    pub const QUEUES: &str = "waypost.amqp.";

    /// The addresses at which the broker listens, and whether each has TLS.
    pub fn listeners(&self) -> impl Iterator<Item = (&HostPort, bool)> {
        let first = (&self.listen, self.certificate_file.is_some() && self.tls_listen.is_none());
        [first].into_iter().chain(self.tls_listen.iter().map(|address| (address, true)))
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

    pub(super) fn check(&self) -> Result<(), Fault> {
        self.entry().check()?;
        let (key, most) = if self.max_message.bytes() > LARGEST_MESSAGE {
            ("max_message", "1GiB")
        } else if self.max_connections.get() > CONNECTIONS {
            ("max_connections", "3000")
        } else if self.reply_timeout.get() > LONGEST_REPLY_TIMEOUT {
            ("reply_timeout", "3 days")
        } else {
            return Ok(());
        };
        Err(Fault::new(format!("{key} may be at most {most}")).within(key))
    }
}
