//! The requests that only an agent's own doors make: transactions that act for a door's caller and write the door's
//! state, and reading that state back.

use bytes::Bytes;

use super::exchange::Exchange;
use super::{Client, Error, Result};
use crate::MessageId;
use crate::protocol::{Admin, Answer, DoorTransaction, Request};

impl Client {
    /// Applies a door's transaction exactly once, and returns the id of the first message of each send. The request is on
    /// its way, behind all earlier ones, as soon as this is called.
    #[doc(hidden)]
    pub fn commit_for_door(
        &self,
        transaction: DoorTransaction,
    ) -> impl Future<Output = Result<Vec<MessageId>>> + use<> {
        let exchange = Exchange::start(self, &Request::DoorTransaction(transaction.into()), None);
        async move {
            match exchange?.answer().await? {
                Answer::Transacted(ids) => Ok(ids),
                other => Err(Error::from_answer(other)),
            }
        }
    }

    /// Waits until the agent has handled all earlier requests, and has committed all earlier verdicts.
    #[doc(hidden)]
    pub async fn flush(&self) -> Result<()> {
        let hurry = || self.with(|state| state.notify(&Request::Hurry));
        // The first notice sends the verdicts that have been collected, and the second hastens the answer.
        hurry();
        let exchange = Exchange::start(self, &Request::Settle(Vec::new()), None);
        hurry();
        exchange?.answer().await.map(drop)
    }

    /// Reads the doors' rows whose names start with `prefix`.
    #[doc(hidden)]
    pub async fn door_rows(&self, prefix: &str) -> Result<Vec<(String, Bytes)>> {
        let mut rows = Vec::<(String, Bytes)>::new();
        loop {
            let after = rows.last().map(|(name, _)| name.clone());
            match self.ask(&Request::Admin(Admin::DoorRows { prefix: prefix.into(), after }), None).await? {
                Answer::DoorRows(page) if page.is_empty() => return Ok(rows),
                Answer::DoorRows(page) => rows.extend(page),
                other => return Err(Error::from_answer(other)),
            }
        }
    }
}
