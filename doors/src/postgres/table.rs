//! Writes batches of messages to a table, each in one statement.

use serde_json::{Map, Value};
use tokio_postgres::error::DbError;
use tokio_postgres::types::{ToSql, Type};
use waypost_mcl::{Message, QueueName};

use super::session::{Session, Target, time_limit};
use crate::delivery::Outage;
use crate::export::{Sink, Token, WriteError};

const COLUMNS: &str = "id text PRIMARY KEY, origin text NOT NULL, topic text, headers jsonb NOT NULL, \
                       body bytea NOT NULL, sent_at timestamptz NOT NULL";

/// The columns that are filled, if the table has them, in the order of the statement's parameters.
const FILLED: [&str; 6] = ["id", "origin", "topic", "headers", "body", "sent_at"];

/// The classes of SQLSTATE that blame a row: a bad value, a broken constraint or check option, a value that is too large,
/// and an exception that a trigger has raised. Any other error is an outage.
const ROW_FAULTS: [&str; 5] = ["22", "23", "44", "54", "P0"];

/// The routine that refuses a row for a policy of row-level security. Its code is that of any missing privilege.
const POLICY_CHECK: &str = "ExecWithCheckOptions";

/// The routines whose errors have one of those classes, but would befall every row: when the server is out of transaction
/// ids, when a sequence is used up, and when the partition for the day has not been made.
const TABLE_FAULTS: [&str; 3] = ["GetNewTransactionId", "nextval_internal", "ExecFindPartition"];

/// The types that `id`, `origin` and `topic` may have. A column of that name with another type is the user's own.
const TEXT_TYPES: [&str; 3] = ["text", "character varying", "bpchar"];

pub(super) struct TableSink {
    pub(super) target: Target,
    pub(super) queue: QueueName,
}

pub(super) struct Writer {
    session: Session,
    /// The random number that this session has written to the door's row. A batch is written only while the row has it.
    number: i64,
    insert: String,
}

impl TableSink {
    fn name(&self) -> String {
        format!("queue {} at {}", self.queue, self.target.site)
    }
}

impl Sink for TableSink {
    type Session = Writer;

    async fn connect(&self) -> Result<(Writer, Option<Token>), Outage> {
        let (session, number) = (self.target.connect(COLUMNS).await?, rand::random::<i64>());
        // This waits for a batch that an earlier session still has under way, so the token that it returns is final.
        let claim = format!(
            "INSERT INTO {} VALUES ($1, $2, $3) ON CONFLICT (name) DO UPDATE SET session = $3 RETURNING batch",
            session.connectors
        );
        let values: [(&(dyn ToSql + Sync), _); 3] =
            [(&self.name(), Type::TEXT), (&self.target.site, Type::TEXT), (&number, Type::INT8)];
        let token = session.query(&claim, &values).await?.first().and_then(|row| row.try_get(0).ok());
        let insert = insert_statement(&session).await?;
        Ok((Writer { session, number, insert }, token))
    }

    async fn write(
        &self,
        writer: &mut Writer,
        token: Token,
        messages: Vec<Message>,
    ) -> Result<(), WriteError> {
        let each = || messages.iter();
        let values: [(&(dyn ToSql + Sync), _); 9] = [
            (&Vec::from_iter(each().map(|it| it.id.to_string())), Type::TEXT_ARRAY),
            (&Vec::from_iter(each().map(|it| it.id.origin().as_str())), Type::TEXT_ARRAY),
            (&Vec::from_iter(each().map(|it| it.topic.as_ref().map(ToString::to_string))), Type::TEXT_ARRAY),
            (&Vec::from_iter(each().map(headers_as_json)), Type::TEXT_ARRAY),
            (&Vec::from_iter(each().map(|it| &it.body()[..])), Type::BYTEA_ARRAY),
            (&Vec::from_iter(each().map(|it| it.sent)), Type::TIMESTAMPTZ_ARRAY),
            (&self.name(), Type::TEXT),
            (&writer.number, Type::INT8),
            (&token, Type::INT8),
        ];
        let limit = time_limit(each().map(|it| it.content.size() as u64).sum());
        match writer.session.query_within(limit, &writer.insert, &values).await {
            Ok(fenced) if fenced.is_empty() => {
                Err(WriteError::Outage(Outage::down("another session has taken its place")))
            }
            Ok(_) => Ok(()),
            Err(error) if error.refusal().is_some_and(blames_a_row) => {
                Err(WriteError::Refused(format!("the database refuses the row: {error}")))
            }
            Err(error) => Err(WriteError::Outage(error.into())),
        }
    }
}

/// The statement that writes a batch and its token. It returns no row if a later session has taken over.
async fn insert_statement(session: &Session) -> Result<String, Outage> {
    let Session { table, connectors, types, .. } = session;
    let is_filled = |column: &&str| {
        types.get(*column).is_some_and(|kind| {
            TEXT_TYPES.contains(&&kind[..]) || !["id", "origin", "topic"].contains(column)
        })
    };
    let columns = Vec::from_iter(FILLED.into_iter().filter(is_filled));
    let value = |column: &&str| match (*column, &types[*column][..]) {
        ("body", "bytea") => "body".into(),
        ("body", other) => format!("convert_from(body, 'UTF8')::{other}"),
        (column, kind) => format!("{column}::{kind}"),
    };
    // A message can reach the table through two sites, as when it is redirected from a hub that is lost. To discard
    // the repeat, the role must be able to see every row's id.
    let sql = "SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0] \
               WHERE indrelid = $1::regclass AND attname = 'id' AND indnkeyatts = 1 \
                   AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL \
                   AND has_column_privilege(indrelid, attnum, 'SELECT') AND NOT row_security_active(indrelid)";
    let has_unique_id =
        columns.contains(&"id") && !session.query(sql, &[(table, Type::TEXT)]).await?.is_empty();
    Ok(format!(
        "WITH fence AS (
             UPDATE {connectors} SET batch = $9 WHERE name = $7 AND session = $8
             RETURNING set_config('synchronous_commit', 'on', true)),
         written AS (
             INSERT INTO {table} ({}) SELECT {} FROM unnest($1, $2, $3, $4, $5, $6) AS message ({})
             WHERE EXISTS (SELECT FROM fence) {})
         SELECT * FROM fence",
        columns.join(", "),
        Vec::from_iter(columns.iter().map(value)).join(", "),
        FILLED.join(", "),
        if has_unique_id { "ON CONFLICT (id) DO NOTHING" } else { "" },
    ))
}

fn headers_as_json(message: &Message) -> String {
    let headers = message.content.headers.iter().map(|(name, value)| (name.clone(), value.as_str().into()));
    Value::Object(Map::from_iter(headers)).to_string()
}

fn blames_a_row(error: &DbError) -> bool {
    let (code, routine) = (error.code().code(), error.routine().unwrap_or_default());
    (ROW_FAULTS.iter().any(|class| code.starts_with(class)) || routine == POLICY_CHECK)
        && !TABLE_FAULTS.contains(&routine)
}
