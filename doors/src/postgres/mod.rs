//! The `[[postgres]]` door. With `queue` and `table`, it writes each message as a row ([`table`]). With `outbox`, it sends
//! each row as a message ([`outbox`]).
//!
//! Every value travels as a parameter. The only texts in a statement are quoted names from the config, and type names that
//! the server has quoted.

mod outbox;
mod session;
mod table;

use std::path::PathBuf;

use waypost_config::PostgresConfig;
use waypost_site::Site;
use waypost_site::postgres::Database;

use self::outbox::Outbox;
use self::session::Target;
use self::table::TableSink;
use crate::door::{Door, DoorError, Service};
use crate::export;

impl Door for PostgresConfig {
    fn name(&self) -> String {
        match (&self.table, &self.outbox) {
            (Some(table), _) => format!("the writer of the table \"{table}\""),
            (_, outbox) => {
                format!("the outbox \"{}\"", outbox.as_ref().expect("the config has been checked"))
            }
        }
    }

    fn source(&self) -> Option<String> {
        self.queue.as_ref().map(ToString::to_string).or_else(|| Some(self.name()))
    }

    fn files(&self) -> Vec<PathBuf> {
        let tls = self.url.as_ref().and_then(|url| url.tls.clone()).unwrap_or_default();
        self.url_file
            .clone()
            .into_iter()
            .chain(tls.ca_file)
            .chain(tls.identity.into_iter().flatten())
            .collect()
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let database = Database::new(site.dir(), self.url.as_ref(), self.url_file.as_ref())?;
        let target = |table| Target { database, table, site: export::name_of(site) };
        Ok(match self.clone() {
            Self { queue: Some(queue), table: Some(table), .. } => {
                export::service("postgres", queue.clone(), TableSink { target: target(table), queue })
            }
            Self { outbox: Some(table), .. } => Outbox::service(target(table)),
            _ => unreachable!("the config has been checked"),
        })
    }
}
