//! The protocol between a client and its agent.
//!
//! The client sends `(RequestId, Request)` and the agent sends `(RequestId, Answer)`, each encoded and framed by
//! [`wire`](crate::wire). The agent handles a connection's requests in order. An answer that reports something as
//! stored is sent only after its commit.
//!
//! A client that loses its connection opens another with the same [`Session`]. It then repeats its unfinished requests,
//! unchanged and in their original order. The agent remembers each `Send` and `Settle` by session and request id until
//! it is told to `Forget` it, so nothing is applied twice.
//!
//! Variants are encoded by position, so add new ones at the end.

mod admin;
mod answer;
mod extensible;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::{SiteName, at_most};

use crate::access::Grant;
use crate::limits::{BATCH, DOOR_MESSAGES, LEASES};
use crate::{
    Ack, Address, Content, LargeBody, Lease, MessageId, Offset, Options, Priority, QueueName, Recipients,
};

pub use admin::{Admin, Rest, Selection};
pub use answer::Answer;

/// The version of this protocol. An agent also speaks every earlier version, to a client whose hello asks for it.
pub const VERSION: u32 = 2;

/// A random number that identifies a client across its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Session(pub [u8; 16]);

/// Links answers to their request. A client never gives two requests in a session the same id, except that frames which
/// need no id use 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// A request from a client to its agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// The first frame on a connection. Ends with `Welcome` or `Refused`. The agent closes any earlier connection of
    /// the same session.
    Hello {
        /// The client's [`VERSION`].
        version: u32,
        /// The client's session.
        session: Session,
    },
    /// Makes the rest of the connection act with the identity and permissions of a door's caller. Only the first one
    /// counts, and only on the local socket. No answer.
    ActFor(Grant),
    /// Ends the open request that has this frame's id. Does nothing if that request has had its last answer. The
    /// request ends with:
    ///
    /// - `Refused`, for a `Send` that waits for space.
    /// - An empty `Outcome`, for a `Poll`.
    /// - What is known so far, for a `Trace` or a `Ping`.
    /// - `Withdrawn`, for a `Confirm`.
    /// - `Withdrawn`, for a consumer, after a last turn to use its credit.
    Withdraw,
    /// These requests have had their last answer and will not be repeated, so the agent can delete their dedup records.
    /// No answer.
    Forget(#[serde(deserialize_with = "at_most::<_, _, BATCH>")] Vec<RequestId>),
    /// Stores messages. Ends when `Accepted` answers have covered them all, or with `Refused` for the rest.
    Send(Batch),
    /// Stores the next part of a large body. Ends with `Uploaded` or `Refused`, and may be repeated. The upload lasts
    /// until a message uses it, it is discarded, or its client has been disconnected for half a minute.
    Upload {
        /// Identifies the upload within the session.
        upload: u64,
        /// The size of the whole body, if known. Space for all of it is reserved with the first part.
        size: Option<u64>,
        /// The part's position, from 0.
        index: u32,
        /// The part's data: from one byte to [`PART`](crate::limits::PART).
        #[serde(deserialize_with = "crate::wire::shared")]
        data: Bytes,
    },
    /// Deletes an upload. No answer.
    Discard(u64),
    /// Waits until the run of messages from one `Accepted` has reached an ack level. Ends with `Confirmed`, or with
    /// `Refused` once one of the messages has failed. It may be repeated or withdrawn.
    Confirm {
        /// The id of the run's first message.
        first: MessageId,
        /// The number of messages in the run.
        count: u32,
        /// The level to wait for.
        ack: Ack,
    },
    /// Cancels a message. Ends with `Cancelled` or `Refused`, and may be repeated.
    Cancel(MessageId),
    /// Asks for the outcome of a request. Ends with `Outcome`, or `Refused`.
    Poll {
        /// The id of the request.
        request: MessageId,
        /// Whether to wait if there is no outcome yet.
        wait: bool,
    },
    /// Joins the consumers of a queue, with no credit. The consumer gets messages until it is withdrawn or refused.
    Consume {
        /// The queue, at this site.
        queue: QueueName,
        /// How long each lease lasts, even if the connection is lost. With `None`, a lease lasts as long as the
        /// connection, even after the consumer is withdrawn.
        lease: Option<Duration>,
        /// Leases from a lost connection that the application is still working on. The agent restores those whose
        /// messages have not gone to another consumer meanwhile.
        #[serde(deserialize_with = "at_most::<_, _, LEASES>")]
        holding: Vec<Lease>,
        /// Which messages the consumer gets, and whether it only peeks.
        view: View,
    },
    /// Gives more credit to the consumer that has this frame's id. No answer.
    Credit {
        /// How many more messages the agent may send.
        messages: u32,
        /// How many more bytes of [content](Content::size) the agent may send. The last message may exceed this, and
        /// the excess counts against the next credit.
        bytes: u32,
    },
    /// Takes back the credit of the consumer that has this frame's id, after a last turn to use it. Answered by
    /// `Paused`. The consumer stays joined, and its filter keeps its position in the queue.
    Pause,
    /// Reads one part of a large body. Ends with `Part` or `Refused`.
    Download(LargeBody, u32),
    /// Settles leases in one commit, which the agent may delay briefly so that other work can share it. Ends with
    /// `Settled`, or with `Refused` and no effect.
    Settle(#[serde(with = "crate::runs::verdicts")] Vec<(Lease, Verdict)>),
    /// Asks the agent to commit the verdicts so far without delay, because the application is waiting. No answer.
    Hurry,
    /// Settles leases and stores messages in one commit, or does nothing. It does not wait for space. Ends with
    /// `Transacted` or `Refused`. The agent remembers it, as it does a `Send`.
    Transaction {
        /// The verdicts. If any lease has lapsed, nothing is done.
        #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
        verdicts: Vec<(Lease, Verdict)>,
        /// The sends: at most [`BATCH`] messages in all, none of them in a pipeline.
        #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
        sends: Vec<Batch>,
    },
    /// Ends with `Status`.
    Status,
    /// Ends with `Routes`.
    Routes,
    /// Ends with `Trace` or `Refused`, once the sites on the path have answered or ten seconds have passed. For a
    /// message with several recipients it ends with `Copies`, unless the address of one copy is given.
    Trace(MessageId, Option<Address>),
    /// Ends with `Ping`, once the sites on the path have answered or ten seconds have passed.
    Ping(SiteName),
    /// Exports the next page of a stick. Ends with `Exported` or `Refused`, and may be repeated.
    Export {
        /// The site that will import the stick.
        site: SiteName,
        /// The `rest` of the previous page, or empty for the first page.
        from: Bytes,
    },
    /// Imports a page of a stick. Ends with `Imported` or `Refused`, and may be repeated.
    Import(#[serde(deserialize_with = "crate::wire::shared")] Bytes),
    /// An administration request, which may be repeated.
    Admin(Admin),
    /// As [`Credit`](Self::Credit), from a client that supports offers. The consumer may then get `Offered` and
    /// `Reset` as well as `Delivered`.
    Prefetch {
        /// How many more messages the agent may send.
        messages: u32,
        /// How many more bytes of content the agent may send.
        bytes: u32,
    },
    /// Claims this many of the oldest offers of the consumer that has this frame's id, up to
    /// [`CLAIM`](crate::limits::CLAIM). Answered by `Claimed`, unless a `Reset` is on its way.
    Claim(u32),
    /// Acknowledges `Reset` for the consumer that has this frame's id. Until then, the agent ignores that consumer's
    /// credit and claims. No answer.
    Resume,
    /// The application waits for a message from the consumer that has this frame's id, and the client has none. If a
    /// single message is ready soon, the agent may send it as `Delivered`, which saves the claim. No answer.
    Waiting,
    /// The application has been given this request's outcome, so a site that is short of space may drop it. No answer.
    GotOutcome(MessageId),
    /// As `GotOutcome`, for the outcome that has this large body, if there is one. No answer.
    GotBody(LargeBody),
    /// As `Transaction`, for a door of the agent itself. Only the owner of the site's folder may make it.
    DoorTransaction(Box<DoorTransaction>),
    /// Lets the rest of the connection use the [queues for admin sites](crate::administration). This counts only from the
    /// owner of the site's folder, whom the audit log then calls by this name, or from a remote client that was invited as
    /// an admin. No answer.
    Administer(String),
}

/// A transaction in which a door acts for one of its callers, and writes its own state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DoorTransaction {
    /// The caller whose name the messages carry, and whose permissions they need. With `None`, they are the door's own.
    pub sender: Option<Grant>,
    /// The verdicts. Each received request may have one, and so may each reply to a request.
    #[serde(deserialize_with = "at_most::<_, _, { 2 * DOOR_MESSAGES }>")]
    pub verdicts: Vec<(Lease, Verdict)>,
    #[serde(deserialize_with = "at_most::<_, _, DOOR_MESSAGES>")]
    pub sends: Vec<Batch>,
    /// The rows to write, or to delete where there is no value. Their names are not encrypted in the store.
    #[serde(deserialize_with = "at_most::<_, _, { 2 * DOOR_MESSAGES }>")]
    pub rows: Vec<(String, Option<Bytes>)>,
}

impl Request {
    /// The batches that the request sends.
    pub fn batches(&self) -> &[Batch] {
        match self {
            Self::Send(batch) => std::slice::from_ref(batch),
            Self::Transaction { sends, .. } => sends,
            Self::DoorTransaction(transaction) => &transaction.sends,
            _ => &[],
        }
    }

    /// An estimate of the encoded size, for allocating a buffer. It is 0 for most requests.
    pub fn bulk(&self) -> usize {
        match self {
            Self::Upload { data, .. } | Self::Import(data) => data.len(),
            _ => self.batches().iter().flat_map(|batch| &batch.messages).map(|it| it.size() + 8).sum(),
        }
    }
}

/// Which messages a consumer gets from its queue. By default it consumes every message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// An expression that each message must match.
    pub filter: Option<String>,
    /// If set, the consumer reads without consuming. Its leases have the attempt number 0, and cannot be settled.
    pub peek: Option<Peek>,
}

/// Where a peeking consumer starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peek {
    /// In a stream, the position to start from instead of the group's position.
    pub from: Option<Offset>,
    /// For each priority, the offset after the last message that the consumer saw on earlier connections.
    pub seen: [u64; Priority::ALL.len()],
}

/// Messages that have the same recipients and options.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The recipients of every message.
    pub to: Recipients,
    /// The options of every message.
    pub options: Options,
    /// The pipeline that the batch belongs to. Once a batch is refused, the agent refuses every later batch of its
    /// pipeline on that connection, so the stored messages are always a prefix of the pipeline.
    pub pipeline: Option<u64>,
    /// The messages, in order: at least one.
    #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
    pub messages: Vec<Content>,
    /// Either empty, or one id for each message. If the site has seen an id for the same address within the last week,
    /// the message is not stored again, and is answered with the first message's id.
    #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
    pub dedup_ids: Vec<String>,
}

/// A consumer's decision about a message that is leased to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    /// The message has been processed. A request gets an empty reply.
    Ack,
    /// The message has been processed, and this is its reply. If it is not a request, the reply is discarded.
    Reply(Content),
    /// This attempt failed. The message is delivered again, after a pause from the second failure on.
    Nack,
    /// The message can never be processed, for this reason. It becomes a dead letter, and a request gets a failure.
    Reject(String),
    /// The application did no work on the message. It returns to its position, and the attempt does not count. An
    /// unclaimed offer must not be released, because another consumer may have the same lease by then.
    Release,
    /// The lease lasts this long from this moment, even if the connection is lost.
    Extend(Duration),
    /// This attempt failed, and the consumer has already backed off. The message returns to its position with no pause.
    Retry,
    /// As `Nack`, or as `Retry` if `keeps_place` is set. After the last attempt, the failure includes the reason.
    Fail {
        /// What went wrong.
        reason: String,
        /// Whether the consumer has already backed off, so that the message returns to its position with no pause.
        keeps_place: bool,
    },
    /// The work was interrupted through no fault of the message, which returns to its position. The attempt does not
    /// count as failed, but the next one has a higher number, because some work may have been done.
    Interrupt,
}
