//! Writes batches of messages to a topic, each in one Kafka transaction.
//!
//! A batch's token is committed in the same transaction, as the metadata of an offset of the door's own consumer group.
//! That is the one place in Kafka where a producer can keep a value without a topic of its own.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerGroupMetadata};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};
use tokio::time::timeout;
use waypost_mcl::{Message, QueueName};
use waypost_site::Site;

use super::record::Record;
use super::settings::{Reports, TIME_LIMIT, partitions};
use crate::batch_size::LARGEST_BODY;
use crate::delivery::Outage;
use crate::door::blocking;
use crate::export::{self, Sink, Token, WriteError};

/// The errors that blame a record. Any other is an outage.
const RECORD_FAULTS: [RDKafkaErrorCode; 3] = [
    RDKafkaErrorCode::MessageSizeTooLarge,
    RDKafkaErrorCode::MessageBatchTooLarge,
    RDKafkaErrorCode::InvalidRecord,
];

/// How long a transaction may take. The library can ignore its own limit and wait for a broker that has left the cluster.
/// That call is then left behind, and the next producer fences its transaction.
const TRANSACTION_LIMIT: Duration = Duration::from_secs(20);

/// The pause between polls of the library. Its own time-outs are too coarse, and it always waits for the whole of one.
const POLL: Duration = Duration::from_micros(500);

#[derive(Clone)]
pub(super) struct TopicSink {
    settings: ClientConfig,
    /// The transactional id and the consumer group. They are the same on all of a site's machines, so a new producer
    /// fences off the one before it.
    id: String,
    topic: String,
}

pub(super) struct Session {
    producer: BaseProducer<Reports>,
    group: ConsumerGroupMetadata,
    topic: String,
    partitions: usize,
}

impl TopicSink {
    pub(super) fn new(settings: ClientConfig, site: &Site, queue: &QueueName, topic: String) -> Self {
        Self { settings, id: format!("waypost.{}.{queue}", export::name_of(site)), topic }
    }

    fn open(&self) -> Result<(Arc<Session>, Option<Token>), Outage> {
        let producer: BaseProducer<Reports> = (self.settings.clone())
            .set("transactional.id", &self.id)
            .set("transaction.timeout.ms", TRANSACTION_LIMIT.as_millis().to_string())
            // The library's way of recovering makes every broker seem to have left. The door makes a new producer instead.
            .set("metadata.recovery.strategy", "none")
            .set("message.timeout.ms", TIME_LIMIT.as_millis().to_string())
            // The broker's limit decides what is too large.
            .set("message.max.bytes", (LARGEST_BODY + (1 << 20)).to_string())
            // Java's producers choose the same partition for a key.
            .set("partitioner", "murmur2_random")
            .set("linger.ms", "1")
            // The broker turns a transaction away while it is still finishing the last one.
            .set("retry.backoff.ms", "10")
            .create_with_context(Reports::default())
            .map_err(Outage::down)?;
        let find_last_token = || {
            let partitions = partitions(producer.client(), &self.topic)?;
            // This ends any transaction that an earlier producer has left open, so the token that is read next is final.
            producer.init_transactions(TIME_LIMIT)?;
            let mut settings = self.settings.clone();
            let consumer: BaseConsumer<Reports> = settings
                .set("group.id", &self.id)
                .set("isolation.level", "read_committed")
                .create_with_context(Reports::default())?;
            let offsets = consumer.committed_offsets(offsets_with(&self.topic, None)?, TIME_LIMIT)?;
            let offset = &offsets.elements()[0];
            offset.error()?;
            let token = matches!(offset.offset(), Offset::Offset(_))
                .then(|| offset.metadata().parse().ok())
                .flatten();
            Ok((partitions, consumer.group_metadata().expect("the consumer has a group"), token))
        };
        let (partitions, group, token) = find_last_token().map_err(|error| outage(&producer, &error))?;
        Ok((Session { producer, group, topic: self.topic.clone(), partitions }.into(), token))
    }
}

impl Sink for TopicSink {
    type Session = Arc<Session>;

    async fn connect(&self) -> Result<(Arc<Session>, Option<Token>), Outage> {
        let sink = self.clone();
        blocking(move || sink.open()).await
    }

    async fn write(
        &self,
        session: &mut Arc<Session>,
        token: Token,
        messages: Vec<Message>,
    ) -> Result<(), WriteError> {
        let session = session.clone();
        let write = move || match session.write(token, &messages) {
            Err(error)
                if blames_a_record(&error) && session.producer.abort_transaction(TIME_LIMIT).is_ok() =>
            {
                Err(WriteError::Refused(format!("Kafka refuses the record: {error}")))
            }
            written => written.map_err(|error| WriteError::Outage(outage(&session.producer, &error))),
        };
        let too_long = |_| {
            WriteError::Outage(Outage::down(format!("a transaction has taken over {TRANSACTION_LIMIT:?}")))
        };
        timeout(TRANSACTION_LIMIT, blocking(write)).await.map_err(too_long)?
    }
}

impl Session {
    fn write(&self, token: Token, messages: &[Message]) -> KafkaResult<()> {
        let producer = &self.producer;
        producer.begin_transaction()?;
        let queued = messages.iter().try_for_each(|message| self.queue(message));
        // Every record is reported as written or failed within its own time limit.
        while let waiting @ 1.. = producer.in_flight_count() {
            producer.poll(Duration::ZERO);
            if producer.in_flight_count() == waiting {
                std::thread::sleep(POLL);
            }
        }
        // Once one record has failed, those behind it fail too, with another error.
        let errors = queued.err().into_iter().chain(producer.context().take_undelivered());
        errors.max_by_key(blames_a_record).map_or(Ok(()), Err)?;
        producer.send_offsets_to_transaction(
            &offsets_with(&self.topic, Some(token))?,
            &self.group,
            TIME_LIMIT,
        )?;
        producer.commit_transaction(TIME_LIMIT)
    }

    fn queue(&self, message: &Message) -> KafkaResult<()> {
        let Record { key, value, headers } = Record::of_message(message);
        let add = |all: OwnedHeaders, (key, value): &(String, Option<Vec<u8>>)| {
            all.insert(Header { key, value: value.as_ref() })
        };
        let mut record = BaseRecord::to(&self.topic).headers(headers.iter().fold(OwnedHeaders::new(), add));
        (record.key, record.payload) = (key.as_deref(), value.as_deref());
        // Kafka keeps order only within a partition, so the messages of one site that have no key all go to one.
        if key.is_none() {
            let hash = blake3::hash(message.id.origin().as_str().as_bytes());
            let hash = u16::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"));
            record.partition = Some((usize::from(hash) % self.partitions) as i32);
        }
        self.producer.send::<[u8], [u8]>(record).map_err(|(error, _)| error)
    }
}

/// The list with the one offset that holds the token, for writing that or for asking for it.
fn offsets_with(topic: &str, token: Option<Token>) -> KafkaResult<TopicPartitionList> {
    let mut offsets = TopicPartitionList::new();
    let mut offset = offsets.add_partition(topic, 0);
    if let Some(token) = token {
        offset.set_offset(Offset::Offset(0))?;
        offset.set_metadata(token.to_string());
    }
    Ok(offsets)
}

fn blames_a_record(error: &KafkaError) -> bool {
    matches!(error, KafkaError::MessageProduction(code) if RECORD_FAULTS.contains(code))
}

fn outage(producer: &BaseProducer<Reports>, error: &KafkaError) -> Outage {
    producer.poll(10 * POLL);
    producer.context().outage(error)
}
