//! Lets an AMQP consumer answer a waypost request, such as one from `waypost call`.
//!
//! In waypost, a reply is part of the acknowledgement. In AMQP it is a message of its own, which may come before the
//! acknowledgement or long after it. So each delivered request gets a secret address for its reply. If the consumer accepts the
//! request first, its lease becomes a timed one and is stored in a row, until the reply or `reply_timeout` ends it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use waypost_mcl::limits::LEASE_TIME;
use waypost_mcl::protocol::{DoorTransaction, Verdict};
use waypost_mcl::{Client, Content, Lease, wire};

use super::address::{REPLIES, invalid};
use super::broker::lock;
use super::encoding::Result;

const ROWS: &str = "amqp/request/";

/// The random number in the address for a request's reply.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct RequestKey([u8; 16]);

impl fmt::Display for RequestKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl FromStr for RequestKey {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).map(|number| Self(number.to_be_bytes()))
    }
}

impl RequestKey {
    /// The name of the request's row. Names are not encrypted, so it has only a hash of the key.
    fn row(self) -> String {
        format!("{ROWS}{}", super::broker::digest(&[&self.to_string()]))
    }
}

struct Open {
    lease: Lease,
    /// When the request fails, if its consumer has accepted it.
    due: Option<Instant>,
}

type OpenRequests = Arc<Mutex<HashMap<RequestKey, Open>>>;

/// Stands for a request that a consumer has been sent. Dropping it closes the address, unless the request was accepted.
pub(super) struct Ticket {
    pub(super) key: RequestKey,
    open: OpenRequests,
}

impl Ticket {
    pub(super) fn address(&self) -> String {
        format!("{REPLIES}{}", self.key)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut open = lock(&self.open);
        if open.get(&self.key).is_some_and(|request| request.due.is_none()) {
            open.remove(&self.key);
        }
    }
}

/// The requests that wait for their replies.
pub(super) struct Requests {
    open: OpenRequests,
    timeout: Duration,
}

impl Requests {
    pub(super) fn new(timeout: Duration) -> Self {
        Self { open: OpenRequests::default(), timeout }
    }

    /// Loads the requests that were accepted before the door opened. Their time starts again.
    pub(super) async fn restore(&self, client: &Client) {
        let (rows, due) =
            (client.door_rows(ROWS).await.unwrap_or_default(), Some(Instant::now() + self.timeout));
        let stored = rows.iter().filter_map(|(_, row)| wire::decode_known(row).ok());
        lock(&self.open).extend(stored.map(|(key, lease)| (key, Open { lease, due })));
    }

    pub(super) fn open(&self, lease: &Lease) -> Ticket {
        let key = RequestKey(rand::random());
        lock(&self.open).insert(key, Open { lease: lease.clone(), due: None });
        Ticket { key, open: self.open.clone() }
    }

    /// Adds the acceptance of a request to a transaction, unless the request has had its reply.
    pub(super) fn add_acceptance(&self, key: RequestKey, transaction: &mut DoorTransaction) {
        if let Some(Open { lease, .. }) = lock(&self.open).get(&key) {
            transaction.verdicts.push((lease.clone(), Verdict::Extend(LEASE_TIME)));
            transaction.rows.push((key.row(), Some(wire::encode(&(key, lease)))));
        }
    }

    /// Adds a request's reply to a transaction.
    pub(super) fn add_reply(
        &self,
        key: RequestKey,
        reply: Content,
        transaction: &mut DoorTransaction,
    ) -> Result<()> {
        let lease = lock(&self.open).get(&key).map(|request| request.lease.clone());
        let lease = lease
            .ok_or_else(|| invalid("the request has had its reply, has timed out, or is delivered again"))?;
        transaction.verdicts.push((lease, Verdict::Reply(reply)));
        transaction.rows.push((key.row(), None));
        Ok(())
    }

    /// Notes that an acceptance has been committed.
    pub(super) fn accepted(&self, key: RequestKey) {
        lock(&self.open).entry(key).and_modify(|request| request.due = Some(Instant::now() + self.timeout));
    }

    /// Notes that a reply has been committed.
    pub(super) fn answered(&self, key: RequestKey) {
        lock(&self.open).remove(&key);
    }

    /// Fails the accepted requests whose replies do not come in time.
    pub(super) async fn fail_overdue(&self, client: &Client) -> Infallible {
        loop {
            sleep(self.timeout.min(Duration::from_secs(10))).await;
            let now = Instant::now();
            let overdue = Vec::from_iter(
                lock(&self.open).extract_if(|_, request| request.due.is_some_and(|due| due <= now)),
            );
            for (key, Open { lease, .. }) in overdue {
                // The lease may have ended otherwise, and the row is deleted either way.
                let _ = client
                    .reject(&lease, "its AMQP consumer accepted it, and sent no reply within reply_timeout")
                    .await;
                let _ = client
                    .commit_for_door(DoorTransaction { rows: vec![(key.row(), None)], ..Default::default() })
                    .await;
            }
        }
    }
}
