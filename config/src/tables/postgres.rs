//! The `[store]` table, which keeps the site's store in PostgreSQL, and the `[[postgres]]` table, for the door that writes
//! a queue to a table or sends the rows of an outbox.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waypost_mcl::QueueName;

use super::postgres_url::PostgresUrl;
use super::queue::check_permanent;
use crate::settings::Settings;
use crate::text::Fault;

/// The longest identifier, in bytes. PostgreSQL would cut a longer one short.
const IDENTIFIER_BYTES: usize = 63;

/// The `[store]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [store]")]
pub struct StoreConfig {
    /// The database that holds the store.
    pub postgres: Option<PostgresUrl>,
    /// A file that holds the database's URL, as an alternative to `postgres` when the URL has a password.
    pub postgres_file: Option<PathBuf>,
}

impl StoreConfig {
    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.postgres.is_some() == self.postgres_file.is_some() {
            return Err(Fault::new("the store is in one database; give either postgres or postgres_file"));
        }
        Ok(())
    }
}

/// A `[[postgres]]` table. It has either `queue` and `table`, or `outbox`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table headed [[postgres]], with two brackets")]
pub struct PostgresConfig {
    /// The database.
    pub url: Option<PostgresUrl>,
    /// A file that holds the database's URL, as an alternative to `url` when the URL has a password.
    pub url_file: Option<PathBuf>,
    /// The queue whose messages become rows.
    pub queue: Option<QueueName>,
    /// The table to which those rows are added.
    pub table: Option<TableName>,
    /// The table whose rows are sent as messages, and then deleted.
    pub outbox: Option<TableName>,
}

impl PostgresConfig {
    /// Checks the table. `all` holds every `[[postgres]]` table of the site, including this one.
    pub(super) fn check(&self, all: &[Self], settings: &Settings) -> Result<(), Fault> {
        if self.url.is_some() == self.url_file.is_some() {
            return Err(Fault::new("a table names one database; give either url or url_file"));
        }
        let count = |is_same: &dyn Fn(&Self) -> bool| all.iter().filter(|other| is_same(other)).count();
        match self {
            Self { queue: Some(queue), table: Some(_), outbox: None, .. } => {
                if count(&|other| other.queue == self.queue) > 1 {
                    return Err(Fault::new(
                        "two tables would each get some of this queue's messages; give each a queue of its own",
                    ));
                }
                check_permanent(&queue.without_group(), settings)
            }
            Self { queue: None, table: None, outbox: Some(_), .. } if count(&|other| other == self) > 1 => {
                Err(Fault::new("this outbox is named twice; remove one of the tables"))
            }
            Self { queue: None, table: None, outbox: Some(_), .. } => Ok(()),
            _ => Err(Fault::new(
                "a table configures one direction; to write rows give queue and table, and to send rows give outbox",
            )),
        }
    }
}

/// The name of a table in a database, as `TABLE` or `SCHEMA.TABLE`. Each part is taken exactly as it is written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct TableName(String);

impl TableName {
    /// The name in quotes, as it may stand in a statement.
    pub fn quoted(&self) -> String {
        Vec::from_iter(self.0.split('.').map(|part| format!("\"{}\"", part.replace('"', "\"\"")))).join(".")
    }

    /// Another table in the same schema.
    pub fn beside(&self, table: &str) -> Self {
        Self(self.0.split_once('.').map_or(table.into(), |(schema, _)| format!("{schema}.{table}")))
    }

    /// The name without its schema.
    pub fn unqualified(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |(_, table)| table)
    }
}

impl TryFrom<String> for TableName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_valid =
            |part: &str| (1..=IDENTIFIER_BYTES).contains(&part.len()) && !part.contains(char::is_control);
        if text.split('.').count() <= 2 && text.split('.').all(is_valid) {
            return Ok(Self(text));
        }
        Err(format!(
            "{text:?} names no table; write TABLE or SCHEMA.TABLE, each of 1 to {IDENTIFIER_BYTES} bytes"
        ))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
