//! Opens a connection for either direction of the door, and makes the tables that are missing.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};
use waypost_config::TableName;
use waypost_site::postgres::{Connection, Database, DatabaseError};

use crate::delivery::Outage;

/// How long a statement may take before the database counts as away, apart from the time for its bodies.
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// The slowest line to the database that is allowed for, in bytes per second.
const SLOWEST_LINE: u64 = 128 << 10;

/// The table in which the doors keep their own state. It is in the same schema as the user's table.
const CONNECTORS: &str = "waypost_connectors";
const CONNECTORS_COLUMNS: &str = "name text PRIMARY KEY, site text NOT NULL, session bigint, batch bigint";

impl From<DatabaseError> for Outage {
    fn from(error: DatabaseError) -> Self {
        Self::down(error)
    }
}

/// How long a statement may take that carries this many bytes.
pub(super) fn time_limit(bytes: u64) -> Duration {
    TIME_LIMIT + Duration::from_secs(bytes / SLOWEST_LINE)
}

/// The table that a door works on.
pub(super) struct Target {
    pub(super) database: Database,
    pub(super) table: TableName,
    /// Identifies this site among all that use the database.
    pub(super) site: String,
}

impl Target {
    /// Connects. If the table is missing, it is made with `columns`.
    pub(super) async fn connect(&self, columns: &str) -> Result<Session, Outage> {
        let connection = self.database.connect("connector").await;
        let connection = connection
            .map_err(|error| Outage::down(format!("cannot connect to {}: {error}", self.database)))?;
        let (table, connectors) = (self.table.quoted(), self.table.beside(CONNECTORS).quoted());
        let mut session = Session { connection, table, connectors, types: BTreeMap::new() };
        // The server would go on waiting for a lock after the door had given up, and keep one connection for each try.
        session.query("SET lock_timeout = '20s'", &[]).await?;
        session.create(&session.connectors, CONNECTORS_COLUMNS).await?;
        session.create(&session.table, columns).await?;
        // A type without its length makes a value that is too long an error, where a cast to the length would cut it short.
        // A cast to a domain would do that too, so a domain counts as the type that it is based on.
        let sql = "WITH RECURSIVE typed (name, type) AS (
                       SELECT attname::text, atttypid FROM pg_attribute
                       WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                       UNION ALL SELECT name, typbasetype FROM typed JOIN pg_type ON oid = type AND typtype = 'd')
                   SELECT name, format_type(type, -1) FROM typed JOIN pg_type ON oid = type AND typtype <> 'd'";
        let columns = session.query(sql, &[(&session.table, Type::TEXT)]).await?;
        session.types = columns.iter().map(|column| (column.get(0), column.get(1))).collect();
        if !session.types.contains_key("body") {
            return Err(Outage::down("the table has no column \"body\""));
        }
        Ok(session)
    }
}

pub(super) struct Session {
    pub(super) connection: Connection,
    /// The quoted names of the user's table and of the doors' own.
    pub(super) table: String,
    pub(super) connectors: String,
    /// The type of each column of the user's table.
    pub(super) types: BTreeMap<String, String>,
}

impl Session {
    pub(super) async fn query(
        &self,
        sql: &str,
        values: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>, DatabaseError> {
        self.query_within(TIME_LIMIT, sql, values).await
    }

    pub(super) async fn query_within(
        &self,
        limit: Duration,
        sql: &str,
        values: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>, DatabaseError> {
        self.connection.within(limit, self.connection.query_typed(sql, values)).await
    }

    /// Looks before it creates, since `IF NOT EXISTS` needs the right to create even when there is nothing to do.
    async fn create(&self, table: &str, columns: &str) -> Result<(), Outage> {
        if self.query("SELECT to_regclass($1) IS NULL", &[(&table, Type::TEXT)]).await?[0].get(0) {
            let created = self.query(&format!("CREATE TABLE IF NOT EXISTS {table} ({columns})"), &[]).await;
            created.map_err(|error| Outage::down(format!("cannot create the table {table}: {error}")))?;
        }
        Ok(())
    }
}
