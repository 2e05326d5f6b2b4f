//! The `[[kafka]]` door. With `queue`, it writes each message as a record (`producer`). With `to`, it sends each record as
//! a message (`consumer`). `record` converts between the two, and `settings` configures the library.
//!
//! The library is C, so all but this file is built only with the feature `kafka`.

#[cfg(feature = "kafka")]
mod consumer;
#[cfg(feature = "kafka")]
mod producer;
#[cfg(feature = "kafka")]
mod record;
#[cfg(feature = "kafka")]
mod settings;

use std::path::PathBuf;

use waypost_config::KafkaConfig;
use waypost_site::Site;

use crate::door::{Door, DoorError, Service};

impl Door for KafkaConfig {
    fn name(&self) -> String {
        format!(
            "the {} of the Kafka topic \"{}\"",
            if self.queue.is_some() { "writer" } else { "reader" },
            self.topic
        )
    }

    fn source(&self) -> Option<String> {
        self.queue.as_ref().map(ToString::to_string).or_else(|| Some(self.name()))
    }

    fn files(&self) -> Vec<PathBuf> {
        [&self.ca_file, &self.certificate_file, &self.key_file, &self.password_file]
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }

    #[cfg(feature = "kafka")]
    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let settings = settings::of(self, site)?;
        Ok(match self.clone() {
            Self { queue: Some(queue), topic, .. } => crate::export::service(
                "kafka",
                queue.clone(),
                producer::TopicSink::new(settings, site, &queue, topic),
            ),
            table => consumer::Reader::service(settings, site, table),
        })
    }

    #[cfg(not(feature = "kafka"))]
    fn open(&self, _: &Site) -> Result<Service, DoorError> {
        Err(DoorError::NoKafka)
    }
}
