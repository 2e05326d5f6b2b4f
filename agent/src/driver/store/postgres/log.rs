//! The log: one numbered entry for each commit, in a table of two halves.
//!
//! An entry has the commit's `writes`, and may have `copies` of older rows, which let earlier entries be deleted (see
//! [`trimming`](super::trimming)). Replaying the entries from the last one's `base` on gives every row of the store.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Row, Statement};
use waypost_mcl::wire;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::lease::Term;
use super::session::{Session, TIME_LIMIT};
use super::{PostgresError, Result};

/// What PostgreSQL stores for an entry beside its rows, in bytes.
const ENTRY_OVERHEAD: usize = 150;

/// The most entries that are read at a time. The read also ends with the entry that brings it to [`READ_BYTES`].
const READ_ENTRIES: usize = 2000;
const READ_BYTES: i64 = 8 << 20;

/// Rows to write, or to delete where there is no value.
pub(super) type Writes = BTreeMap<Bytes, Option<Bytes>>;

/// What an entry says about itself and the log.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) number: i64,
    /// No two entries of one term have the same number, even in a database that has gone back in time.
    pub(super) term: Term,
    /// The first entry that is needed to rebuild the store.
    pub(super) base: i64,
    /// The half that holds the entry, the first entry in that half, and the half's size so far in bytes.
    pub(super) half: i16,
    pub(super) half_start: i64,
    pub(super) half_bytes: i64,
}

impl Header {
    /// Stands for the end of a log that has no entries.
    pub(super) const EMPTY: Self =
        Self { number: 0, term: 0, base: 1, half: 0, half_start: 1, half_bytes: 0 };

    fn of(row: &Row) -> Self {
        let [number, term, base, half_start, half_bytes] =
            ["number", "term", "base", "half_start", "half_bytes"].map(|column| row.get(column));
        Self { number, term, base, half: row.get("half"), half_start, half_bytes }
    }

    /// The header of the next entry, in the same half. Appending that entry adds its size.
    pub(super) fn next(self, term: Term) -> Self {
        Self { number: self.number + 1, term, ..self }
    }
}

/// Encodes rows, and ends them with a checksum that also covers the entry's number. No rows take no bytes.
fn encode(number: i64, rows: &Writes) -> Vec<u8> {
    let size = rows.iter().map(|(key, value)| 16 + key.len() + value.as_ref().map_or(0, Bytes::len)).sum();
    let mut bytes = Vec::with_capacity(size);
    rows.iter().for_each(|row| wire::encode_into(&mut bytes, &row));
    if !bytes.is_empty() {
        bytes.extend(xxh3_64_with_seed(&bytes, number as u64).to_le_bytes());
    }
    bytes
}

fn decode_into(rows: &mut Writes, number: i64, bytes: &[u8]) -> Option<()> {
    if !bytes.is_empty() {
        let is_intact =
            |(rest, sum): &(&[u8], &[u8; 8])| xxh3_64_with_seed(rest, number as u64).to_le_bytes() == **sum;
        let (mut rest, _) = bytes.split_last_chunk().filter(is_intact)?;
        while !rest.is_empty() {
            let (key, value);
            ((key, value), rest) = wire::decode_first(rest).ok()?;
            rows.insert(key, value);
        }
    }
    Some(())
}

/// Adds entries to the log.
pub(super) struct Appender(Statement);

impl Appender {
    /// The lock on the lease makes a claim wait until the entry is committed. The search for the previous entry notices a
    /// database that has gone back in time, and the setting holds even if a connection pool has changed the session.
    const SQL: &str = "
        WITH fence AS MATERIALIZED (
            SELECT set_config('synchronous_commit', 'on', true) FROM {site}_lease WHERE term = $3 FOR KEY SHARE)
        INSERT INTO {site}_log SELECT $1, $2, $3, $4, $5, $6, $7, $8 FROM fence
        WHERE $1 = 1 OR EXISTS (SELECT FROM {site}_log WHERE number = $1 - 1)";

    pub(super) async fn prepare(session: &Session) -> Result<Self> {
        use Type as T;
        let types = [T::INT8, T::INT2, T::INT8, T::INT8, T::INT8, T::INT8, T::BYTEA, T::BYTEA];
        let (connection, sql) = (&session.connection, session.with_names(Self::SQL));
        Ok(Self(connection.within(TIME_LIMIT, connection.prepare_typed(&sql, &types)).await?))
    }

    /// Commits an entry, and returns its header as it is stored.
    ///
    /// After an error the entry may or may not be in the log. It is never tried again: the next claim of the lease settles
    /// the question, and the claimant reads the answer from the log.
    pub(super) async fn append(
        &self,
        session: &Session,
        header: Header,
        copies: &Writes,
        writes: &Writes,
    ) -> Result<Header> {
        let Header { number, half, term, base, half_start, half_bytes } = header;
        let (copies, writes) = (encode(number, copies), encode(number, writes));
        let half_bytes = half_bytes + (ENTRY_OVERHEAD + copies.len() + writes.len()) as i64;
        let values: [&(dyn ToSql + Sync); 8] =
            [&number, &half, &term, &base, &half_start, &half_bytes, &copies, &writes];
        match session.connection.within(TIME_LIMIT, session.connection.execute(&self.0, &values)).await? {
            0 => Err(PostgresError::Superseded),
            _ => Ok(Header { half_bytes, ..header }),
        }
    }
}

/// The header of the log's last entry.
pub(super) async fn last(session: &Session) -> Result<Header> {
    let sql = "SELECT number, half, term, base, half_start, half_bytes FROM {site}_log ORDER BY number DESC LIMIT 1";
    Ok(session.query(sql, &[]).await?.first().map_or(Header::EMPTY, Header::of))
}

/// Consecutive entries, with their rows merged.
pub(super) struct Page {
    /// The header of the entry before them, if the log still has that.
    pub(super) previous: Option<Header>,
    /// The numbers of the first of them, and the header of the last. This is `None` if there are none.
    pub(super) entries: Option<(i64, Header)>,
    pub(super) rows: Writes,
    /// Whether the log had no further entries.
    pub(super) is_last: bool,
}

/// Reads the entries that follow the one numbered `after`. A reader that has every row has no need of the copies.
pub(super) async fn read(session: &Session, after: i64, with_copies: bool) -> Result<Page> {
    let sql = format!(
        "SELECT * FROM (
             SELECT *, sum(octet_length(copies) + octet_length(writes)) OVER (ORDER BY number) AS bytes FROM (
                 SELECT number, half, term, base, half_start, half_bytes,
                     CASE WHEN number > $1 AND $2 THEN copies ELSE '' END AS copies,
                     CASE WHEN number > $1 THEN writes ELSE '' END AS writes
                 FROM {{site}}_log WHERE number >= $1 ORDER BY number LIMIT {READ_ENTRIES}) AS entries) AS measured
         WHERE bytes - octet_length(copies) - octet_length(writes) < {READ_BYTES} ORDER BY number"
    );
    let found = session.query(&sql, &[(&after, Type::INT8), (&with_copies, Type::BOOL)]).await?;
    let is_last =
        found.len() < READ_ENTRIES && found.last().is_none_or(|row| row.get::<_, i64>("bytes") < READ_BYTES);
    let mut page = Page { previous: None, entries: None, rows: Writes::new(), is_last };
    for row in &found {
        let header = Header::of(row);
        let start = if page.previous.is_some() { after + 1 } else { header.number };
        let (first, expected) = page.entries.map_or((start, start), |(first, last)| (first, last.number + 1));
        let mut decode = |column| decode_into(&mut page.rows, expected, row.get(column));
        if header.number != expected || decode("copies").and_then(|()| decode("writes")).is_none() {
            return Err(PostgresError::Damaged(expected));
        }
        if header.number == after {
            page.previous = Some(header);
        } else {
            page.entries = Some((first, header));
        }
    }
    Ok(page)
}

/// Empties one half of the log, if `term` still holds the lease. Returns `false` if a reader is in the way.
pub(super) async fn truncate(session: &Session, term: Term, half: i16) -> Result<bool> {
    // Commits wait behind this statement, so it does not wait long for a reader such as pg_dump.
    let sql = format!(
        "DO $$ BEGIN
             SET LOCAL lock_timeout = '100ms';
             PERFORM FROM {{site}}_lease WHERE term = {term} FOR KEY SHARE;
             IF FOUND THEN TRUNCATE {{site}}_log_{half}; END IF;
         END $$"
    );
    match session.run(&sql).await {
        Err(PostgresError::Database(error))
            if error
                .refusal()
                .is_some_and(|it| *it.code() == tokio_postgres::error::SqlState::LOCK_NOT_AVAILABLE) =>
        {
            Ok(false)
        }
        done => done.map(|()| true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_decode_only_if_they_are_intact_and_in_their_own_entry() {
        let rows = Writes::from([("kept".into(), Some("value".into())), ("deleted".into(), None)]);
        let decoded = |number, bytes: &[u8]| {
            let mut rows = Writes::new();
            decode_into(&mut rows, number, bytes).map(|()| rows)
        };
        let bytes = encode(7, &rows);
        assert_eq!((decoded(7, &bytes), decoded(8, &bytes)), (Some(rows), None));
        for at in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1;
            assert!(decoded(7, &flipped).is_none() && (at == 0 || decoded(7, &bytes[..at]).is_none()));
        }
    }
}
