//! Requests to reload the config and to read a backup. The agent accepts them only from a client on its own machine.

use bytes::Bytes;

use super::{Client, Error, Query};
use crate::protocol::{Admin, Answer};

impl Client {
    /// Makes the agent reload its config. Returns the names of the changed settings that need a restart.
    #[doc(hidden)]
    pub fn reload(&self) -> Query<Vec<String>> {
        self.admin_once(Ok(Admin::Reload), |answer| match answer {
            Answer::Reloaded(restart_for) => Ok(restart_for),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Reads one page of a snapshot of the store, for `waypost backup`. An empty page marks the end.
    #[doc(hidden)]
    pub fn backup_page(&self, number: u64) -> Query<Bytes> {
        self.admin_once(Ok(Admin::Backup(number)), |answer| match answer {
            Answer::Part(page) => Ok(page),
            other => Err(Error::from_answer(other)),
        })
    }
}
