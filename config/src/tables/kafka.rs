//! The `[[kafka]]` table, for the door that writes a queue to a Kafka topic, or sends a topic's records into the mesh.

use std::net::IpAddr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waypost_mcl::quic::PeerAddress;
use waypost_mcl::{QueueName, Recipients};

use super::addresses::Addresses;
use super::doors::recipients;
use super::mqtt::Password;
use super::queue::check_permanent;
use crate::settings::Settings;
use crate::text::Fault;

/// The longest name that Kafka allows a topic.
const TOPIC_BYTES: usize = 249;

/// A `[[kafka]]` table. It has either `queue` or `to`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [[kafka]], with two brackets")]
pub struct KafkaConfig {
    /// The brokers from which the rest of the cluster is learnt.
    pub brokers: Addresses<PeerAddress>,
    /// The Kafka topic.
    pub topic: String,
    /// The queue whose messages are written to the topic.
    pub queue: Option<QueueName>,
    /// Where the topic's records are sent.
    #[serde(default, serialize_with = "recipients::serialize", deserialize_with = "recipients::any")]
    pub to: Option<Recipients>,
    /// Whether the connections have TLS, if that is not left to [`has_tls`](Self::has_tls).
    pub tls: Option<bool>,
    /// A PEM file with the certificates to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// A PEM file with the certificate by which the agent identifies itself.
    pub certificate_file: Option<PathBuf>,
    /// A PEM file with that certificate's key.
    pub key_file: Option<PathBuf>,
    /// How the user name and the password are proved.
    pub sasl: Option<Sasl>,
    /// The user name at the brokers.
    pub username: Option<String>,
    /// The password at the brokers.
    pub password: Option<Password>,
    /// A file that holds the password, as an alternative to `password`.
    pub password_file: Option<PathBuf>,
}

/// A SASL mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sasl {
    /// The password itself is sent.
    #[serde(rename = "plain")]
    Plain,
    /// SCRAM with SHA-256.
    #[serde(rename = "scram-sha-256")]
    ScramSha256,
    /// SCRAM with SHA-512.
    #[serde(rename = "scram-sha-512")]
    ScramSha512,
}

impl KafkaConfig {
    /// Whether the connections have TLS. By default they do, unless every broker is on this machine and no certificate is
    /// named.
    pub fn has_tls(&self) -> bool {
        let is_local = |broker: &PeerAddress| {
            let text = broker.to_string();
            let host = text.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback())
        };
        self.tls.unwrap_or_else(|| self.has_certificates() || !self.brokers.iter().all(is_local))
    }

    /// The name of the queue in `to`, without its sites.
    pub fn queue_sent_to(&self) -> Option<String> {
        self.to.as_ref()?.to_string().split('@').next().map(Into::into)
    }

    fn has_certificates(&self) -> bool {
        self.ca_file.is_some() || self.certificate_file.is_some()
    }

    /// Checks the table. `all` holds every `[[kafka]]` table of the site, including this one.
    pub(super) fn check(&self, all: &[Self], settings: &Settings) -> Result<(), Fault> {
        let is_topic = (1..=TOPIC_BYTES).contains(&self.topic.len())
            && self.topic.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let passwords = usize::from(self.password.is_some()) + usize::from(self.password_file.is_some());
        let has_same_work = |other: &&Self| match &self.queue {
            Some(_) => other.queue == self.queue,
            None => other.topic == self.topic && other.queue_sent_to() == self.queue_sent_to(),
        };
        let why = if !is_topic {
            return Err(
                Fault::new("a Kafka topic has up to 249 letters, digits, '.', '_' and '-'").within("topic")
            );
        } else if self.queue.is_some() == self.to.is_some() {
            "a table configures one direction; to write to the topic give queue, and to read it give to"
        } else if [usize::from(self.username.is_some()), passwords] != [usize::from(self.sasl.is_some()); 2] {
            "to log in, give sasl, username, and either password or password_file"
        } else if self.certificate_file.is_some() != self.key_file.is_some() {
            "give both certificate_file and key_file, or neither"
        } else if self.has_certificates() && !self.has_tls() {
            "tls = false leaves the certificates unused; remove one or the other"
        } else if all.iter().filter(has_same_work).count() > 1 {
            "another table has the same queue, or sends the same topic to a queue of the same name; merge the two"
        } else {
            return self.queue.iter().try_for_each(|queue| check_permanent(&queue.without_group(), settings));
        };
        Err(Fault::new(why))
    }
}
