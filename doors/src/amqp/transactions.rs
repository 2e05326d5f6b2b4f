//! A connection's open transactions (AMQP 1.0, part 4). Their work stays in the door until it is discharged, and is then
//! one step for `committing.rs`.

use std::collections::HashMap;

use fe2o3_amqp_types::definitions::AmqpError;
use fe2o3_amqp_types::transaction::{Declare, Discharge, TransactionError, TransactionId};
use waypost_mcl::Client;
use waypost_mcl::limits::{DOOR_BYTES, DOOR_MESSAGES};

use super::committing::Work;
use super::consumer::Unsettled;
use super::encoding::{Error, Result, decode, described, error, refusal, unsupported};
use super::message::{Post, body_value};

/// The most open transactions of a connection, and the most bytes in them together.
const OPEN: usize = 2048;
const OPEN_BYTES: usize = 256 << 20;

const DECLARE: u64 = 0x31;
const DISCHARGE: u64 = 0x32;

/// A link, as its channel and its handle.
pub(super) type LinkId = (u16, u32);

struct Transaction {
    /// The link that declared the transaction, and with which it ends.
    coordinator: LinkId,
    work: Work,
    /// Why the transaction cannot be committed, if some of its work was refused.
    failure: Option<Error>,
}

/// The result of a message to the coordinator.
pub(super) enum Control {
    Declared(TransactionId),
    Commit(Work),
    /// The transaction has ended, with an error if the client wanted to commit it.
    Rollback(Work, Option<Error>),
}

#[derive(Default)]
pub(super) struct Transactions {
    open: HashMap<TransactionId, Transaction>,
    declared: u64,
    bytes: usize,
}

fn unknown() -> Error {
    error(TransactionError::UnknownId, "no such transaction is open")
}

fn too_large() -> Error {
    let why = format!(
        "a transaction may send {DOOR_MESSAGES} messages and receive as many, within 24 MiB; split it"
    );
    error(AmqpError::ResourceLimitExceeded, why)
}

pub(super) fn rolled_back(cause: Error) -> Error {
    error(TransactionError::Rollback, cause.description.unwrap_or_default())
}

impl Transactions {
    pub(super) fn control(&mut self, coordinator: LinkId, payload: &[u8]) -> Result<Control> {
        let value = body_value(payload)?;
        match described(value, DECLARE, &["amqp:declare:list", "amqp:discharge:list"])?.0 {
            DECLARE if !matches!(decode(value), Ok(Declare { global_id: None })) => {
                Err(unsupported("distributed transactions"))
            }
            DECLARE if self.open.len() >= OPEN => Err(error(
                AmqpError::ResourceLimitExceeded,
                format!("a connection may have {OPEN} open transactions"),
            )),
            DECLARE => {
                self.declared += 1;
                let id = TransactionId::from(self.declared.to_be_bytes());
                self.open
                    .insert(id.clone(), Transaction { coordinator, work: Work::default(), failure: None });
                Ok(Control::Declared(id))
            }
            DISCHARGE => {
                let Discharge { txn_id, fail } = decode(value)?;
                let Transaction { work, failure, .. } = self.open.remove(&txn_id).ok_or_else(unknown)?;
                self.bytes -= work.bytes;
                Ok(match failure {
                    _ if fail == Some(true) => Control::Rollback(work, None),
                    Some(cause) => Control::Rollback(work, Some(cause)),
                    None => Control::Commit(work),
                })
            }
            _ => Err(unsupported("this message to the coordinator")),
        }
    }

    /// Adds a message to a transaction. If that fails, so will the commit.
    pub(super) async fn send(
        &mut self,
        id: &TransactionId,
        post: Result<Post>,
        client: &Client,
    ) -> Result<()> {
        let Transaction { work, failure, .. } = self.open.get_mut(id).ok_or_else(unknown)?;
        let added = async {
            let mut post = post?;
            // A large body is uploaded at once, so that the transaction does not hold it in memory.
            post.content = work.uploads.prepare(client, post.content).await.map_err(refusal)?;
            let size = post.size();
            if work.posts.len() == DOOR_MESSAGES
                || work.bytes + size > DOOR_BYTES
                || self.bytes + size > OPEN_BYTES
            {
                return Err(too_large());
            }
            (work.bytes, self.bytes) = (work.bytes + size, self.bytes + size);
            work.posts.push(post);
            Ok(())
        };
        added.await.inspect_err(|why| *failure = Some(why.clone()))
    }

    /// Adds the acceptance of messages to a transaction.
    pub(super) fn accept(&mut self, id: &TransactionId, messages: Vec<Unsettled>) -> Result<()> {
        let Transaction { work, failure, .. } = self.open.get_mut(id).ok_or_else(unknown)?;
        work.accepted.extend(messages);
        if work.accepted.len() > DOOR_MESSAGES {
            failure.get_or_insert_with(too_large);
        }
        Ok(())
    }

    /// Ends the transactions that a link has declared, and returns their work.
    pub(super) fn end_with(&mut self, coordinator: LinkId) -> Vec<Work> {
        let ended = self.open.extract_if(|_, it| it.coordinator == coordinator).map(|(_, it)| it.work);
        ended.inspect(|work| self.bytes -= work.bytes).collect()
    }
}
