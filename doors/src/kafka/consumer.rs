//! Sends the committed records of a topic into the mesh, exactly once.
//!
//! The door reads every partition itself, and keeps its offsets in the site's store, in the same commit as the messages.
//! It joins no consumer group, since a group's offsets could not share that commit.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::FutureExt;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::{BorrowedHeaders, BorrowedMessage, Headers};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout_at};
use waypost_config::KafkaConfig;
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Content, Error, ErrorKind, Options, Recipients, wire};
use waypost_site::Site;

use super::record::Record;
use super::settings::{Reports, TIME_LIMIT, partitions};
use crate::batch_size::{BATCH_BYTES, BatchSize};
use crate::delivery::Outage;
use crate::door::{Context, Health, Service, blocking};
use crate::export;
use crate::sends::Sends;

/// How often the door checks that the cluster answers, and whether the topic has more partitions.
const CHECK_EVERY: Duration = Duration::from_secs(5);

/// The local queue for a record whose headers are too large for a message. It gets the whole record as JSON.
const UNSENT: &str = "kafka-unsent";

/// The errors that concern one connection. The library goes on with the other brokers, and the next check tells whether
/// any is left.
const PASSING: [RDKafkaErrorCode; 4] = [
    RDKafkaErrorCode::BrokerTransportFailure,
    RDKafkaErrorCode::AllBrokersDown,
    RDKafkaErrorCode::Resolve,
    RDKafkaErrorCode::OperationTimedOut,
];

/// How far each partition has been read.
type Offsets = BTreeMap<i32, Position>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Position {
    /// The offset of the next record to send.
    next: i64,
    /// The offset and the timestamp of the last record that was sent. Each session reads that record again, because a topic
    /// that has been made anew can have the same offsets.
    last: Option<(i64, Option<i64>)>,
}

/// A record that has been read, as the message to send.
struct Incoming {
    partition: i32,
    offset: i64,
    timestamp: Option<i64>,
    to: Recipients,
    options: Options,
    content: Content,
}

struct Session {
    consumer: Arc<StreamConsumer<Reports>>,
    partitions: usize,
    /// The name of the row that holds the offsets.
    row: String,
    offsets: Offsets,
}

pub(super) struct Reader {
    settings: ClientConfig,
    topic: String,
    to: Recipients,
    /// The name of the queue in `to`.
    queue: String,
    context: Context,
    /// Reports records that were deleted before they were read. That finding outlasts an outage.
    losses: Health,
    size: BatchSize,
    /// How many tries have failed since the last that succeeded.
    failures: u32,
}

impl Reader {
    pub(super) fn service(mut settings: ClientConfig, site: &Site, table: KafkaConfig) -> Service {
        let (queue, to) = table.queue_sent_to().zip(table.to).expect("the config has been checked");
        let topic = table.topic;
        settings
            // The library needs a group's name even for a consumer that joins none.
            .set("group.id", format!("waypost.{}", export::name_of(site)))
            .set("enable.auto.commit", "false")
            .set("isolation.level", "read_committed")
            .set("auto.offset.reset", "error")
            .set("check.crcs", "true")
            .set("queued.max.messages.kbytes", (2 * BATCH_BYTES / 1024).to_string())
            .set("fetch.queue.backoff.ms", "10");
        Service::new(async move |context: Context| {
            let losses = Health::new(context.health.door().into(), context.host.troubles.place());
            let closing = context.closing.clone();
            let mut reader =
                Self { settings, topic, to, queue, context, losses, size: BatchSize::default(), failures: 0 };
            while !closing.begun.is_cancelled() {
                if let Some(Err(outage)) = closing.abort.run_until_cancelled(reader.run()).await {
                    reader.context.health.outage(&outage.cause);
                    closing.begun.run_until_cancelled(sleep(outage.pause(reader.failures))).await;
                    reader.failures = reader.failures.saturating_add(1);
                }
            }
        })
    }

    /// Sends records until the door closes or the topic's partitions change. A commit that has begun is finished, so that
    /// the next door finds its offsets.
    async fn run(&mut self) -> Result<(), Outage> {
        let closing = self.context.closing.begun.clone();
        let Some(mut session) = closing.run_until_cancelled(self.open()).await.transpose()? else {
            return Ok(());
        };
        let mut check_at = Instant::now() + CHECK_EVERY;
        loop {
            let Some(read) =
                closing.run_until_cancelled(timeout_at(check_at, self.read(&session.consumer))).await
            else {
                return Ok(());
            };
            if let Ok(batch) = read {
                let mut batch = batch.map_err(|error| session.consumer.context().outage(&error))?;
                if self.forget_replaced(&mut session, &batch).await? {
                    return Ok(());
                }
                batch.retain(|it| {
                    session.offsets.get(&it.partition).is_none_or(|sent| it.offset >= sent.next)
                });
                self.send(&mut session, &batch).await?;
            }
            if Instant::now() >= check_at {
                let counted = closing.run_until_cancelled(
                    self.ask(&session.consumer, |it, topic| partitions(it.client(), topic)),
                );
                if counted.await.transpose()? != Some(session.partitions) {
                    return Ok(());
                }
                self.pass_markers(&mut session).await?;
                check_at = Instant::now() + CHECK_EVERY;
            }
            self.failures = 0;
            self.context.health.clear();
        }
    }

    /// Has a partition read again from its start if its last record has been replaced by another. Returns whether there
    /// is such a partition.
    async fn forget_replaced(&self, session: &mut Session, batch: &[Incoming]) -> Result<bool, Outage> {
        let is_replacement = |record: &&Incoming| {
            let last = session.offsets.get(&record.partition).and_then(|position| position.last);
            last.is_some_and(|(offset, timestamp)| offset == record.offset && timestamp != record.timestamp)
        };
        let Some(Incoming { partition, offset, .. }) = batch.iter().find(is_replacement) else {
            return Ok(false);
        };
        self.report_missed(format!(
            "partition {partition} now has another record at offset {offset}, so it is read again from its start"
        ));
        session.offsets.remove(partition);
        self.commit(session, &[]).await.map(|_| true).map_err(Outage::down)
    }

    fn report_missed(&self, how: String) {
        let remedy = "if the topic was not made anew, check its retention and its replication; a restart clears this finding";
        self.losses.report("records-missed", &format!("may have missed or repeated records: {how}"), remedy);
    }

    /// Moves the offsets past the markers that end transactions, which the library skips. An offset that stayed on a marker
    /// would look like a missed record once Kafka had deleted it. Every record that has been read must have been sent.
    async fn pass_markers(&self, session: &mut Session) -> Result<(), Outage> {
        let before = session.offsets.clone();
        for ((_, partition), position) in session.consumer.position().map_err(Outage::down)?.to_topic_map() {
            if let Offset::Offset(position) = position {
                session.offsets.entry(partition).and_modify(|it| it.next = position.max(it.next));
            }
        }
        if session.offsets != before {
            self.commit(session, &[]).await.map_err(Outage::down)?;
        }
        Ok(())
    }

    /// Makes a call that blocks.
    async fn ask<T: Send + 'static>(
        &self,
        consumer: &Arc<StreamConsumer<Reports>>,
        call: impl FnOnce(&StreamConsumer<Reports>, &str) -> KafkaResult<T> + Send + 'static,
    ) -> Result<T, Outage> {
        let (shared, topic) = (consumer.clone(), self.topic.clone());
        blocking(move || call(&shared, &topic)).await.map_err(|error| {
            // The library hands over the reasons only while it is polled. The session ends, so any record is read again.
            while let Some(Err(_)) = consumer.recv().now_or_never() {}
            consumer.context().outage(&error)
        })
    }

    async fn open(&self) -> Result<Session, Outage> {
        let consumer = Arc::new(self.settings.create_with_context(Reports::default()).map_err(Outage::down)?);
        let find = |it: &StreamConsumer<_>, topic: &str| {
            let unknown = KafkaError::MetadataFetch(RDKafkaErrorCode::OperationTimedOut);
            Ok((partitions(it.client(), topic)?, it.client().fetch_cluster_id(TIME_LIMIT).ok_or(unknown)?))
        };
        let (partitions, cluster) = self.ask(&consumer, find).await?;
        // The name leaves out the sites, so that adding one does not send the whole topic again.
        let row = format!("kafka {cluster} {} {};", self.topic, self.queue);
        let stored = self.context.client.door_rows(&row).await.map_err(Outage::down)?.pop();
        let mut offsets: Offsets =
            stored.map_or(Ok(Offsets::new()), |(_, row)| wire::decode(&row)).map_err(Outage::down)?;
        let mut assignment = TopicPartitionList::new();
        for partition in 0..partitions as i32 {
            let start = self.find_start(&consumer, partition, &mut offsets).await?;
            assignment.add_partition_offset(&self.topic, partition, start).map_err(Outage::down)?;
        }
        consumer.assign(&assignment).map_err(Outage::down)?;
        Ok(Session { consumer, partitions, row, offsets })
    }

    /// Chooses where to start reading a partition, and reports one that does not have the next record's offset.
    async fn find_start(
        &self,
        consumer: &Arc<StreamConsumer<Reports>>,
        partition: i32,
        offsets: &mut Offsets,
    ) -> Result<Offset, Outage> {
        let Some(&Position { next, last }) = offsets.get(&partition) else { return Ok(Offset::Beginning) };
        let (first, end) =
            self.ask(consumer, move |it, topic| it.fetch_watermarks(topic, partition, TIME_LIMIT)).await?;
        if (first..=end).contains(&next) {
            return Ok(Offset::Offset(
                last.map(|(offset, _)| offset).filter(|&it| it >= first).unwrap_or(next),
            ));
        }
        // A partition that is a little too short has lost its tail. One that is far too short is of a new topic.
        let has_lost_tail = next > end && next - end < end - first;
        let start = if has_lost_tail { end } else { first };
        self.report_missed(format!(
            "it was to read partition {partition} from offset {next}, but Kafka now has the offsets from {first} to {end}, \
             so it goes on from {start}"
        ));
        offsets.insert(partition, Position { next: start, last: None });
        Ok(Offset::Offset(start))
    }

    /// Waits for a record, and returns it with those that have arrived behind it. This method is cancel-safe.
    async fn read(&self, consumer: &StreamConsumer<Reports>) -> KafkaResult<Vec<Incoming>> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BatchSize::MOST && bytes < BATCH_BYTES {
            let next =
                if batch.is_empty() { Some(consumer.recv().await) } else { consumer.recv().now_or_never() };
            match next {
                None => break,
                Some(Ok(record)) => bytes += batch.push_mut(self.convert(&record)).content.size(),
                Some(Err(error))
                    if error.rdkafka_error_code().is_some_and(|code| PASSING.contains(&code)) => {}
                Some(Err(error)) => return Err(error),
            }
        }
        Ok(batch)
    }

    fn convert(&self, found: &BorrowedMessage<'_>) -> Incoming {
        let (partition, offset, mut options) = (found.partition(), found.offset(), Options::default());
        let timestamp = found.timestamp().to_millis();
        let [key, value] = [found.key(), found.payload()].map(|bytes| bytes.map(Bytes::copy_from_slice));
        // The library panics at a header whose name is not UTF-8, which must not stop the partition for good.
        let header = |all: &BorrowedHeaders, at| {
            catch_unwind(AssertUnwindSafe(|| all.get(at)))
                .ok()
                .map(|it| (it.key.into(), it.value.map(Vec::from)))
        };
        let headers = Vec::from_iter(
            found.headers().into_iter().flat_map(|all| (0..all.count()).map(move |at| header(all, at))),
        );
        let is_readable = !headers.contains(&None);
        let record = Record { key, value, headers: headers.into_iter().flatten().collect() };
        let Some((mut content, order_key)) = record.to_content().filter(|_| is_readable) else {
            tracing::warn!(
                "{}: the headers at offset {offset} of partition {partition} are too large or have a name that is not \
                 UTF-8, so the record goes to the queue {UNSENT}",
                self.context.health.door()
            );
            let (to, content) = (
                UNSENT.parse().expect("that is a valid address"),
                record.to_json(&self.topic, partition, offset),
            );
            return Incoming { partition, offset, timestamp, to, options, content: content.into() };
        };
        options.order_key = order_key;
        let time = timestamp.and_then(|millis| u64::try_from(millis).ok());
        let time = time.and_then(|millis| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
        content.event_time = time.filter(|time| Content::default().with_event_time(*time).check().is_ok());
        Incoming { partition, offset, timestamp, to: self.to.clone(), options, content }
    }

    /// Sends the records in as few commits as the site has space for.
    async fn send(&mut self, session: &mut Session, mut rest: &[Incoming]) -> Result<(), Outage> {
        while !rest.is_empty() {
            let (now, later) = rest.split_at(self.size.get().min(rest.len()));
            match self.commit(session, now).await {
                Ok(offsets) => {
                    (session.offsets, rest) = (offsets, later);
                    self.size.grow();
                }
                Err(error) if error.kind() == ErrorKind::Full && self.size.shrink_below(now.len()) => {}
                Err(error) => return Err(Outage::down(error)),
            }
        }
        Ok(())
    }

    /// Stores the messages, together with the offsets after them, and returns those.
    async fn commit(&self, session: &Session, batch: &[Incoming]) -> Result<Offsets, Error> {
        let (client, mut sends, mut offsets) =
            (&self.context.client, Sends::default(), session.offsets.clone());
        for Incoming { partition, offset, timestamp, to, options, content } in batch {
            sends.add(client, to, options.clone(), content.clone()).await?;
            offsets.insert(*partition, Position { next: offset + 1, last: Some((*offset, *timestamp)) });
        }
        let rows = vec![(session.row.clone(), Some(wire::encode(&offsets)))];
        client
            .commit_for_door(DoorTransaction { sends: sends.batches, rows, ..Default::default() })
            .await
            .map(|_| offsets)
    }
}
