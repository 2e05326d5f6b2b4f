//! Names and creates a site's tables, and opens the connections on which the other modules use them.

use std::time::Duration;

use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};
use waypost_site::Site;
use waypost_site::postgres::{Connection, Database};

use super::{PostgresError, Result};

/// The format of the tables and of their entries.
pub(super) const FORMAT: i32 = 1;

/// How long a statement may take before the database counts as away.
pub(super) const TIME_LIMIT: Duration = Duration::from_secs(10);

/// The server's settings without which a crash can undo a commit. A session cannot override them.
const SAFEGUARDS: [&str; 2] = ["fsync", "full_page_writes"];

/// An expression that changes whenever the database may have been restored: its files can be replaced only while the
/// server is stopped, and restoring a dump makes new tables.
pub(super) const INCARNATION: &str =
    "extract(epoch FROM pg_postmaster_start_time()) || ' ' || '{site}_lease'::regclass::oid";

/// `term` is unique so that a claim conflicts with the lock that a commit takes, while a renewal does not. The log is
/// only ever added to and truncated, so it needs no vacuuming. Its bytes are encrypted, so they do not compress.
const TABLES: &str = "
    CREATE TABLE {site}_lease (
        format integer NOT NULL, term bigint NOT NULL UNIQUE, renewals bigint NOT NULL, holder text NOT NULL,
        incarnation text NOT NULL, is_moved boolean NOT NULL);
    CREATE TABLE {site}_log (
        number bigint NOT NULL, half smallint NOT NULL, term bigint NOT NULL, base bigint NOT NULL, half_start bigint NOT NULL,
        half_bytes bigint NOT NULL, copies bytea NOT NULL, writes bytea NOT NULL
    ) PARTITION BY LIST (half);
    ALTER TABLE {site}_log ALTER copies SET STORAGE EXTERNAL, ALTER writes SET STORAGE EXTERNAL;
    CREATE TABLE {site}_log_0 PARTITION OF {site}_log (PRIMARY KEY (number)) FOR VALUES IN (0)
        WITH (autovacuum_enabled = false, toast.autovacuum_enabled = false);
    CREATE TABLE {site}_log_1 PARTITION OF {site}_log (PRIMARY KEY (number)) FOR VALUES IN (1)
        WITH (autovacuum_enabled = false, toast.autovacuum_enabled = false);";

/// Where a site's store is: a database, and the start of its tables' names there.
#[derive(Clone)]
pub(in crate::driver) struct Location {
    pub(in crate::driver) database: Database,
    pub(super) prefix: String,
}

impl Location {
    /// Several sites, even of different meshes, may share a database. The names need no quoting.
    pub(in crate::driver) fn new(database: Database, site: &Site) -> Self {
        let name = site.name().ascii();
        let readable =
            String::from_iter(name.chars().take(24)).replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let hash = blake3::hash(&[site.identity().mesh().as_bytes(), name.as_bytes()].concat()).to_hex();
        Self { database, prefix: format!("waypost_{readable}_{}", &hash[..12]) }
    }

    /// Connects, and refuses a server that could lose a commit.
    pub(super) async fn connect(&self) -> Result<Session> {
        let session =
            Session { connection: self.database.connect("store").await?, prefix: self.prefix.clone() };
        // A plan that was made while the log was short must still use its index later.
        session.run("SET enable_seqscan = off").await?;

        check_safeguards(&session.query(&format!("SELECT {}", safeguards()), &[]).await?[0])?;
        Ok(session)
    }
}

/// The expressions for the values of [`SAFEGUARDS`], and for the name of any table of the store that is unlogged.
pub(super) fn safeguards() -> String {
    SAFEGUARDS.map(|name| format!("current_setting('{name}') AS {name}")).join(", ")
        + ", (SELECT min(relname::text) FROM pg_class WHERE relpersistence <> 'p' AND oid IN \
           (to_regclass('{site}_lease'), to_regclass('{site}_log_0'), to_regclass('{site}_log_1'))) AS unlogged"
}

pub(super) fn check_safeguards(row: &Row) -> Result<()> {
    row.get::<_, Option<String>>("unlogged").map_or(Ok(()), |table| Err(PostgresError::Unlogged(table)))?;
    let is_off = |name: &&str| row.get::<_, &str>(name) != "on";
    SAFEGUARDS.into_iter().find(is_off).map_or(Ok(()), |name| Err(PostgresError::UnsafeSetting(name)))
}

/// A connection, with the names of one site's tables. In its statements, `{site}` stands for the start of those names.
pub(super) struct Session {
    pub(super) connection: Connection,
    prefix: String,
}

impl Session {
    pub(super) fn with_names(&self, sql: &str) -> String {
        sql.replace("{site}", &self.prefix)
    }

    /// Runs statements that have no parameters, as one transaction.
    pub(super) async fn run(&self, sql: &str) -> Result<()> {
        Ok(self.connection.within(TIME_LIMIT, self.connection.batch_execute(&self.with_names(sql))).await?)
    }

    pub(super) async fn query(
        &self,
        sql: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>> {
        Ok(self
            .connection
            .within(TIME_LIMIT, self.connection.query_typed(&self.with_names(sql), parameters))
            .await?)
    }

    pub(super) async fn has_tables(&self) -> Result<bool> {
        Ok(self.query("SELECT to_regclass('{site}_lease') IS NOT NULL", &[]).await?[0].get(0))
    }

    /// Makes an empty store that nobody has claimed, unless there is a store.
    pub(super) async fn create_tables(&self) -> Result<()> {
        // Two machines may start at the same moment.
        self.run(&format!(
            "DO $$ BEGIN
                 PERFORM pg_advisory_xact_lock(hashtext('{{site}}'));
                 IF NOT EXISTS (SELECT FROM pg_class WHERE relname = '{{site}}_lease' AND pg_table_is_visible(oid)) THEN
                     {TABLES}
                     INSERT INTO {{site}}_lease VALUES ({FORMAT}, 0, 0, '', {INCARNATION}, false);
                 END IF;
             END $$"
        ))
        .await
    }

    /// Ends the sessions of machines that have frozen or vanished in the middle of a statement, and so still hold a lock on
    /// the site's tables. That is always safe, since no machine confirms a commit whose answer it has not seen.
    pub(super) async fn end_stuck_sessions(&self) -> Result<()> {
        self.run(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE application_name = 'waypost store' AND usename = session_user AND datname = current_database()
                 AND xact_start < now() - interval '2 seconds' AND pid IN (
                     SELECT pid FROM pg_locks WHERE granted AND relation IN (
                         '{site}_lease'::regclass, '{site}_log_0'::regclass, '{site}_log_1'::regclass))",
        )
        .await
    }
}
