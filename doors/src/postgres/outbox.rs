//! Sends the rows of a transactional outbox as messages, exactly once, and deletes them.
//!
//! Each round reads the rows with the lowest ids. It keeps no cursor, so a row whose transaction commits late is found by
//! a later round. The messages are stored in the same commit of the agent as a note of their rows. After a crash, that
//! note says which rows are sent and only need deleting.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::time::{Instant, sleep};
use tokio_postgres::types::Type;
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Content, Error, ErrorKind, Options, Recipients, wire};

use super::session::{Session, Target, time_limit};
use crate::batch_size::{BATCH_BYTES, BatchSize, LARGEST_BODY};
use crate::delivery::Outage;
use crate::door::{Context, Service};
use crate::sends::Sends;

const COLUMNS: &str = "id bigserial PRIMARY KEY, address text NOT NULL, body bytea NOT NULL, headers jsonb";

/// How often an empty outbox is read.
const POLL_EVERY: Duration = Duration::from_millis(100);

/// How long rows that cannot be sent are passed over, and how much longer for each such row.
const SKIP_FOR: Duration = Duration::from_secs(5);
const SKIP_LONGER: Duration = Duration::from_millis(50);

/// The most rows that are passed over. The next one that cannot be sent holds up those behind it.
const MOST_SKIPPED: usize = 10_000;

/// Starts an address that names a topic to publish to.
const TOPIC: &str = "topic:";

/// The id of a row that has been sent, and a hash of its values. The hash keeps a new row from being taken for it, if the
/// table was emptied and its ids began again while the agent was down.
type Sent = (i64, [u8; 8]);

struct Row {
    id: i64,
    /// These are all `None` if the row is too large to read.
    address: Option<Vec<u8>>,
    body: Option<Vec<u8>>,
    headers: Option<Vec<u8>>,
    bytes: i64,
}

impl Row {
    fn of(row: &tokio_postgres::Row) -> Self {
        Self { id: row.get(0), address: row.get(1), body: row.get(2), headers: row.get(3), bytes: row.get(4) }
    }

    fn sent(&self) -> Sent {
        let mut hasher = blake3::Hasher::new();
        hasher
            .update(&wire::encode(&(&self.address, &self.headers)))
            .update(self.body.as_deref().unwrap_or_default());
        (self.id, *hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }

    fn message(&self) -> Result<(Recipients, Content), String> {
        if self.bytes as u64 > LARGEST_BODY {
            return Err(format!("it has {} bytes, and the limit is {LARGEST_BODY}", self.bytes));
        }
        let address = self.address.as_deref().ok_or("it has no address")?;
        let address = str::from_utf8(address).or(Err("its address is not UTF-8"))?.trim();
        let to = match address.strip_prefix(TOPIC) {
            Some(topic) => topic.parse().map(Recipients::Subscribers).map_err(|error| error.to_string()),
            None => address.parse::<Recipients>().map_err(|error| error.to_string()),
        };
        let headers =
            self.headers.as_deref().map_or(Ok(None), serde_json::from_slice::<Option<BTreeMap<_, _>>>);
        // A value that is not a string or null keeps its own text, so that no number is rounded.
        let header = |(name, value): (String, &RawValue)| {
            let text = serde_json::from_str(value.get()).unwrap_or_else(|_| Some(value.get().to_owned()));
            text.map(|text| (name, text))
        };
        let mut content = Content::default();
        let headers = headers.map_err(|_| "its headers are not a JSON object")?;
        content.headers.extend(headers.into_iter().flatten().filter_map(header));
        content.check().map_err(|error| error.to_string())?;
        content.body = self.body.clone().unwrap_or_default().into();
        Ok((to.map_err(|why| format!("its address is wrong: {why}"))?, content))
    }
}

pub(super) struct Outbox {
    target: Target,
    context: Context,
    size: BatchSize,
    /// The rows that cannot be sent, each with the reason. They stay in the table, and are tried again now and then.
    skipped: BTreeMap<i64, String>,
    skipped_since: Instant,
    /// How many tries have failed since the last round that succeeded.
    failures: u32,
}

impl Outbox {
    pub(super) fn service(target: Target) -> Service {
        Service::new(async move |context: Context| {
            let (closing, size, skipped) = (context.closing.clone(), BatchSize::default(), BTreeMap::new());
            let mut outbox =
                Self { target, context, size, skipped, skipped_since: Instant::now(), failures: 0 };
            while let Some(Err(outage)) = closing.abort.run_until_cancelled(outbox.run()).await {
                outbox.context.health.outage(&outage.cause);
                closing.begun.run_until_cancelled(sleep(outage.pause(outbox.failures))).await;
                outbox.failures = outbox.failures.saturating_add(1);
                // The batch may have been too much for a slow line.
                outbox.size.shrink_below(outbox.size.get());
            }
        })
    }

    /// Sends rows until the door closes. A round that has begun is finished, so that the next door finds its note.
    async fn run(&mut self) -> Result<(), Outage> {
        let (client, closing) = (self.context.client.clone(), self.context.closing.begun.clone());
        let Some(opened) = closing.run_until_cancelled(self.open()).await else { return Ok(()) };
        let (session, note) = opened?;
        if let Some((_, row)) = client.door_rows(&note).await.map_err(Outage::down)?.pop() {
            let sent: Vec<Sent> = wire::decode(&row).map_err(Outage::down)?;
            delete(&session, &still_there(&session, &sent).await?).await?;
        }
        let mut has_note = true;
        while !closing.is_cancelled() {
            let skipped = Vec::from_iter(self.skipped.keys().copied());
            let rows = read(&session, "id <> ALL($1)", &skipped, self.size.get()).await?;
            if rows.iter().map(|row| row.bytes as u64).sum::<u64>() >= BATCH_BYTES as u64 {
                // The server converts every row up to the limit on rows, even those beyond the limit on bytes.
                self.size.shrink_below(2 * rows.len());
            }
            if !rows.is_empty() {
                if self.claim(&session).await? != note {
                    return Err(Outage::down("its row in waypost_connectors has been deleted"));
                }
                has_note |= self.send(&session, &note, &rows).await?;
            } else if std::mem::take(&mut has_note) {
                let rows = vec![(note.clone(), None)];
                client
                    .commit_for_door(DoorTransaction { rows, ..Default::default() })
                    .await
                    .map_err(Outage::down)?;
            } else {
                closing.run_until_cancelled(sleep(POLL_EVERY)).await;
            }
            self.finish_round();
        }
        Ok(())
    }

    /// Connects. Returns the name of the note of sent rows too.
    async fn open(&self) -> Result<(Session, String), Outage> {
        let session = self.target.connect(COLUMNS).await?;
        let note = self.claim(&session).await?;
        // An earlier session's deletion may be visible although the synchronous replica lacks it. A write waits for that.
        let write = format!("UPDATE {} SET batch = 0 WHERE name = $1", session.connectors);
        session.query(&write, &[(&self.name(), Type::TEXT)]).await?;
        Ok((session, note))
    }

    /// The name of the door's row among the connectors.
    fn name(&self) -> String {
        format!("outbox {}", self.target.table.unqualified())
    }

    /// Makes sure that no other site sends this outbox, and returns the name of the note of sent rows.
    async fn claim(&self, session: &Session) -> Result<String, Outage> {
        let (name, site, connectors) = (self.name(), &self.target.site, &session.connectors);
        let claim = format!(
            "WITH new AS (INSERT INTO {connectors} VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING site, session) \
             SELECT * FROM new UNION ALL SELECT site, session FROM {connectors} WHERE name = $1"
        );
        let row = session
            .query(&claim, &[(&name, Type::TEXT), (site, Type::TEXT), (&rand::random::<i64>(), Type::INT8)])
            .await?;
        match row.first().map(|row| (row.get::<_, &str>(0), row.get::<_, Option<i64>>(1))) {
            // The number that the first claim drew identifies the outbox, however its URL is written.
            Some((owner, Some(number))) if owner == site => Ok(format!("outbox {number:016x}")),
            other => Err(Outage::down(format!(
                "the site {:?} sends this outbox, and two sites would both send its rows; to hand it over, remove the \
                 door at that site while the outbox is empty, and then delete the row {name:?} from {connectors}",
                other.map_or("", |(owner, _)| owner)
            ))),
        }
    }

    /// Sends rows in one commit and deletes them, or else narrows down which of them cannot be sent. Returns whether any
    /// were sent.
    async fn send(&mut self, session: &Session, note: &str, rows: &[Row]) -> Result<bool, Outage> {
        let (client, mut sends, mut sent) = (self.context.client.clone(), Sends::default(), Vec::new());
        let mut committed = Ok(());
        for row in rows {
            match row.message() {
                Ok((to, content)) if committed.is_ok() => {
                    committed = sends.add(&client, &to, Options::default(), content).await;
                    sent.push(row.sent());
                }
                Ok(_) => break,
                Err(why) => self.skip(row.id, why)?,
            }
        }
        if sent.is_empty() {
            return Ok(false);
        } else if committed.is_ok() {
            let rows = vec![(note.into(), Some(wire::encode(&sent)))];
            committed = client
                .commit_for_door(DoorTransaction { sends: sends.batches, rows, ..Default::default() })
                .await
                .map(drop);
        }
        match committed {
            Ok(()) => {
                self.size.grow();
                return delete(session, &sent).await.map(|()| true);
            }
            Err(error) if !blames_a_row(&error) && error.kind() != ErrorKind::Full => {
                return Err(Outage::down(error));
            }
            Err(_) if self.size.shrink_below(sent.len()) => {}
            Err(error) if blames_a_row(&error) => self.skip(sent[0].0, error.to_string())?,
            Err(full) => return Err(Outage::down(full)),
        }
        Ok(false)
    }

    fn skip(&mut self, id: i64, why: String) -> Result<(), Outage> {
        if self.skipped.len() >= MOST_SKIPPED {
            self.skipped.clear();
            return Err(Outage::down(format!(
                "over {MOST_SKIPPED} rows cannot be sent, such as row {id}: {why}"
            )));
        } else if self.skipped.is_empty() {
            self.skipped_since = Instant::now();
        }
        self.skipped.insert(id, why.replace(char::is_control, " "));
        Ok(())
    }

    /// Reports the rows that are passed over, and has them tried again when that is due.
    fn finish_round(&mut self) {
        self.failures = 0;
        let Some((id, why)) = self.skipped.first_key_value() else { return self.context.health.clear() };
        let problem = format!("cannot send {} of its rows, such as row {id}: {why}", self.skipped.len());
        self.context.health.report(
            "row-unsent",
            &problem,
            "correct or delete those rows; the others are still being sent",
        );
        if self.skipped_since.elapsed() > SKIP_FOR + SKIP_LONGER * self.skipped.len() as u32 {
            self.skipped.clear();
        }
    }
}

fn blames_a_row(error: &Error) -> bool {
    use ErrorKind::{Forbidden, Invalid, NoDestination, NotFound, Refused, TooLarge};
    matches!(error.kind(), Invalid | TooLarge | NotFound | NoDestination | Forbidden | Refused)
}

/// Reads the first rows whose ids meet `condition`, which compares them with `ids`.
async fn read(session: &Session, condition: &str, ids: &[i64], most: usize) -> Result<Vec<Row>, Outage> {
    let Session { table, types, .. } = session;
    // A database in SQL_ASCII holds any bytes as text, and converting one such row would fail the whole statement.
    let encoding =
        "CASE current_setting('server_encoding') WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END";
    let [address, body, headers] = ["address", "body", "headers"].map(|column| match types.get(column) {
        Some(kind) if kind == "bytea" => column.into(),
        None if column == "headers" => "NULL::bytea".into(),
        _ => format!("convert_to({column}::text, {encoding})"),
    });
    let sql = format!(
        "SELECT id, CASE WHEN fits THEN address END, CASE WHEN fits THEN body END, CASE WHEN fits THEN headers END, bytes
         FROM (SELECT *, bytes <= {LARGEST_BODY} AS fits, sum(bytes) OVER (ORDER BY id) - bytes AS before
             FROM (SELECT *, coalesce(octet_length(body), 0)::bigint + coalesce(octet_length(address), 0)
                     + coalesce(octet_length(headers), 0) AS bytes
                 FROM (SELECT id::bigint, {address} AS address, {body} AS body, {headers} AS headers FROM {table} AS outbox
                     WHERE id IS NOT NULL AND {condition} ORDER BY outbox.id LIMIT {most}) AS found) AS sized) AS summed
         WHERE before < {BATCH_BYTES} ORDER BY id"
    );
    // After failures the door reads one row at a time, and that row may be the largest.
    let limit = time_limit(if most == 1 { LARGEST_BODY } else { 0 });
    Ok(session.query_within(limit, &sql, &[(&ids, Type::INT8_ARRAY)]).await?.iter().map(Row::of).collect())
}

fn ids_of(sent: &[Sent]) -> Vec<i64> {
    sent.iter().map(|(id, _)| *id).collect()
}

/// Those of the sent rows that are still in the table.
async fn still_there(session: &Session, sent: &[Sent]) -> Result<Vec<Sent>, Outage> {
    let (mut ids, mut found) = (ids_of(sent), Vec::new());
    while let rows @ [.., last] = &read(session, "id = ANY($1)", &ids, BatchSize::MOST).await?[..] {
        found.extend(rows.iter().map(Row::sent).filter(|row| sent.binary_search(row).is_ok()));
        ids.retain(|id| *id > last.id);
    }
    Ok(found)
}

/// Deletes rows that have been sent. They would be sent again if they stayed, as a policy or a trigger can make them.
async fn delete(session: &Session, sent: &[Sent]) -> Result<(), Outage> {
    let sql = format!(
        "WITH deleted AS (DELETE FROM {} WHERE id = ANY($1) RETURNING id) \
         SELECT count(*), set_config('synchronous_commit', 'on', true) FROM deleted",
        session.table
    );
    let deleted: i64 = session.query(&sql, &[(&ids_of(sent), Type::INT8_ARRAY)]).await?[0].get(0);
    if deleted != sent.len() as i64 && !still_there(session, sent).await?.is_empty() {
        return Err(Outage::down(
            "the database keeps rows that were sent and deleted; check its policies and triggers",
        ));
    }
    Ok(())
}
