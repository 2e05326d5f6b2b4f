//! The settings that all of the door's Kafka clients share, and the context in which they report errors.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};
use waypost_config::{KafkaConfig, Sasl};
use waypost_site::{Site, SiteError, read_password};

use crate::delivery::Outage;

/// How long a request may take before the cluster counts as away.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(10);

/// The same for a request for a topic's partitions, which any broker can answer by itself.
const METADATA_LIMIT: Duration = Duration::from_secs(5);

pub(super) fn of(table: &KafkaConfig, site: &Site) -> Result<ClientConfig, SiteError> {
    let protocol = match (table.sasl.is_some(), table.has_tls()) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    let mechanism = table.sasl.map(|sasl| match sasl {
        Sasl::Plain => "PLAIN".into(),
        Sasl::ScramSha256 => "SCRAM-SHA-256".into(),
        Sasl::ScramSha512 => "SCRAM-SHA-512".into(),
    });
    let path = |file: &Option<PathBuf>| file.as_ref().map(|file| site.dir().join(file).display().to_string());
    let password =
        table.password_file.as_ref().map(|file| read_password(&site.dir().join(file))).transpose()?;
    let optional = [
        ("ssl.ca.location", path(&table.ca_file)),
        ("ssl.certificate.location", path(&table.certificate_file)),
        ("ssl.key.location", path(&table.key_file)),
        ("sasl.mechanism", mechanism),
        ("sasl.username", table.username.clone()),
        ("sasl.password", password.or(table.password.clone().map(|password| password.0))),
    ];
    let mut settings =
        ClientConfig::from_iter(optional.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
    settings
        .set("bootstrap.servers", Vec::from_iter(table.brokers.iter().map(ToString::to_string)).join(","))
        .set("client.id", format!("waypost.{}", site.name().ascii()))
        .set("security.protocol", protocol)
        .set("ssl.endpoint.identification.algorithm", "https")
        .set("socket.keepalive.enable", "true")
        .set("reconnect.backoff.max.ms", "2000")
        .set("enable.metrics.push", "false")
        .set_log_level(RDKafkaLogLevel::Emerg);
    Ok(settings)
}

/// The number of partitions that a topic has.
pub(super) fn partitions(client: &Client<Reports>, topic: &str) -> KafkaResult<usize> {
    let metadata = client.fetch_metadata(Some(topic), METADATA_LIMIT)?;
    match metadata.topics().first().map(|topic| (topic.error(), topic.partitions().len())) {
        Some((None, count @ 1..)) => Ok(count),
        Some((Some(error), _)) => Err(KafkaError::MetadataFetch(error.into())),
        _ => Err(KafkaError::MetadataFetch(RDKafkaErrorCode::UnknownTopicOrPartition)),
    }
}

/// What the library has reported beside the results of its calls.
#[derive(Default)]
pub(super) struct Reports {
    /// Why a connection last failed. A call reports only that it has timed out, even if the cause is a wrong password.
    reason: Mutex<Option<String>>,
    undelivered: Mutex<Vec<KafkaError>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Reports {
    pub(super) fn outage(&self, error: &KafkaError) -> Outage {
        let reason = lock(&self.reason).take().map(|reason| format!("; {reason}")).unwrap_or_default();
        Outage::down(format!("{error}{reason}").replace(char::is_control, " "))
    }

    /// The errors of the records that could not be written since the last call.
    pub(super) fn take_undelivered(&self) -> Vec<KafkaError> {
        std::mem::take(&mut lock(&self.undelivered))
    }
}

impl ClientContext for Reports {
    fn error(&self, error: KafkaError, reason: &str) {
        if error.rdkafka_error_code() != Some(RDKafkaErrorCode::AllBrokersDown) {
            *lock(&self.reason) = Some(reason.into());
        }
    }
}

impl ConsumerContext for Reports {}

impl ProducerContext for Reports {
    type DeliveryOpaque = ();

    fn delivery(&self, result: &DeliveryResult<'_>, (): ()) {
        lock(&self.undelivered).extend(result.as_ref().err().map(|(error, _)| error.clone()));
    }
}
