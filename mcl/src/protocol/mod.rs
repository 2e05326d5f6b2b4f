//! The frames between a client and its agent.
//!
//! The client sends `(RequestId, Request)` and the agent sends `(RequestId, Answer)`, each encoded and
//! framed as in [`wire`](crate::wire). The agent takes a connection's requests in order. An answer that
//! says something is safe comes only after the commit that made it so.
//!
//! A client that loses its connection opens another with the same [`Session`] and sends again, unchanged
//! and in their first order, the requests that have had no last answer. The agent remembers each `Send`
//! and `Settle` by session and request id until it is told to `Forget` it, so nothing is done twice.

mod answer;
mod growing;
mod tend;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::{SiteName, at_most};

use crate::access::Grant;
use crate::limits::{BATCH, LEASES};
use crate::{
    Ack, Address, Content, LargeBody, Lease, MessageId, Offset, Options, Priority, QueueName, Recipients,
};

pub use answer::Answer;
pub use tend::{Rest, Selection, Tend};

/// The version of this protocol. An agent speaks every earlier one too, to a client that says it in its hello.
pub const VERSION: u32 = 2;

/// A random number that a client keeps across its connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Session(pub [u8; 16]);

/// Ties answers to their request. A client never uses one for two requests in a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// What a client asks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// The first frame on a connection. Ends with `Welcome`, or `Refused`. An earlier connection of the
    /// same session is closed.
    Hello {
        /// The client's [`VERSION`].
        version: u32,
        /// Who the client is.
        session: Session,
    },
    /// Says on whose behalf a door asks from now on. It counts once, and only on the socket. No answer.
    ActFor(Grant),
    /// Ends the open request with this frame's id: a waiting `Send` with `Refused`, a `Poll` with an empty
    /// `Outcome`, a `Trace` or `Ping` with what is known so far, a `Confirm` with `Withdrawn`, a consumer with `Withdrawn`, after a last turn to use its credit. Does nothing if that
    /// request has had its last answer.
    Withdraw,
    /// These requests have had their last answer, and will not be sent again. No answer.
    Forget(#[serde(deserialize_with = "at_most::<_, _, BATCH>")] Vec<RequestId>),
    /// Stores messages. Ends when `Accepted` answers have covered them all, or with `Refused` for the rest.
    Send(Batch),
    /// Stores the next part of a large body. Ends with `Uploaded` or `Refused`, and may be sent again. The upload
    /// lasts until a message takes it, it is discarded, or its client has been away for half a minute.
    Upload {
        /// Tells the session's uploads apart.
        upload: u64,
        /// The size of the whole, if that is known. Room for it is taken with the first part.
        size: Option<u64>,
        /// The part's place, from 0.
        index: u32,
        /// From one byte to [`PART`](crate::limits::PART).
        #[serde(deserialize_with = "crate::wire::shared")]
        data: Bytes,
    },
    /// Drops an upload. No answer.
    Discard(u64),
    /// Waits until the run of messages that one `Accepted` named has got so far. Ends with `Confirmed`, or
    /// with `Refused` once one of them has failed. It may be sent again, and withdrawn.
    Confirm {
        /// The id of the first.
        first: MessageId,
        /// How many they are.
        count: u32,
        /// How far.
        ack: Ack,
    },
    /// Ends with `Cancelled` or `Refused`. It may be sent again.
    Cancel(MessageId),
    /// Asks for the outcome of a request. Ends with `Outcome`, or `Refused`.
    Poll {
        /// The request.
        request: MessageId,
        /// Whether to wait for an outcome that has not come.
        wait: bool,
    },
    /// Joins the consumers of a queue, with no credit. Gets `Delivered` until it is withdrawn or refused.
    Consume {
        /// The queue, at this site.
        queue: QueueName,
        /// How long each lease lasts, whatever becomes of the connection. With none, it lasts as long as
        /// the connection does, even after the consumer is withdrawn.
        lease: Option<Duration>,
        /// Leases from a lost connection that the application still works on. Those whose messages have
        /// not gone to another consumer meanwhile are held again.
        #[serde(deserialize_with = "at_most::<_, _, LEASES>")]
        holding: Vec<Lease>,
        /// Which messages it is given, and how.
        view: View,
    },
    /// Lets the consumer with this frame's id be given more. No answer.
    Credit {
        /// So many more messages.
        messages: u32,
        /// So many more bytes of [content](Content::size). The message that uses them up may go beyond, and that
        /// counts against the next credit.
        bytes: u32,
    },
    /// Takes the credit from the consumer with this frame's id, after a last turn to use it. Gets `Paused`. The
    /// consumer stays, and with it how far its filter has searched.
    Pause,
    /// Asks for one part of a large body. Ends with `Part` or `Refused`.
    Download(LargeBody, u32),
    /// Settles leases, in one commit, which may wait a moment for other work to share it. Ends with `Settled`, or
    /// with `Refused` and nothing done.
    Settle(#[serde(with = "crate::runs::verdicts")] Vec<(Lease, Verdict)>),
    /// The application waits for the verdicts so far. No answer.
    Hurry,
    /// Settles leases and stores messages in one commit, or does nothing. It does not wait for room. Ends with
    /// `Transacted` or `Refused`, and is remembered as a `Send` is.
    Transaction {
        /// The verdicts. If any lease has lapsed, nothing is done.
        #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
        verdicts: Vec<(Lease, Verdict)>,
        /// At most [`BATCH`] messages in all, with no pipeline.
        #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
        sends: Vec<Batch>,
    },
    /// Ends with `Status`.
    Status,
    /// Ends with `Routes`.
    Routes,
    /// Ends with `Trace` or `Refused`, once the sites on the way have answered or had ten seconds to. A message
    /// for several ends with `Copies`, unless one of those is named.
    Trace(MessageId, Option<Address>),
    /// Ends with `Ping`, as soon.
    Ping(SiteName),
    /// Asks for the next page of a stick. Ends with `Exported` or `Refused`, and may be sent again.
    Export {
        /// The site that is to import it.
        site: SiteName,
        /// Where the last page said to go on. At the start it is empty.
        from: Bytes,
    },
    /// Hands in a page of a stick. Ends with `Imported` or `Refused`, and may be sent again.
    Import(#[serde(deserialize_with = "crate::wire::shared")] Bytes),
    /// It may be sent again.
    Tend(Tend),
    /// As [`Credit`](Self::Credit), and says that the client takes offers. The consumer may then get `Offered` as well
    /// as `Delivered`, and `Recalled`.
    Prefetch {
        /// So many more messages.
        messages: u32,
        /// So many more bytes of content.
        bytes: u32,
    },
    /// Asks for the next so many offers of the consumer with this frame's id, up to [`CLAIM`](crate::limits::CLAIM).
    /// Gets `Claimed`, unless a `Recalled` is on its way.
    Claim(u32),
    /// The consumer with this frame's id has seen `Recalled`. Until then its credit and claims are ignored. No answer.
    Resume,
}

impl Request {
    /// About the size of its encoding, if that is large.
    pub fn bulk(&self) -> usize {
        match self {
            Self::Send(batch) => batch.messages.iter().map(|content| content.size() + 8).sum(),
            Self::Upload { data, .. } | Self::Import(data) => data.len(),
            _ => 0,
        }
    }
}

/// What a consumer sees of its queue. By default it takes every message.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct View {
    /// Only the messages for which this expression holds.
    pub filter: Option<String>,
    /// With this it takes nothing. Its leases are for attempt 0, and settle nothing.
    pub peek: Option<Peek>,
}

/// Where a consumer that takes nothing starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Peek {
    /// In a stream, this place and not its group's.
    pub from: Option<Offset>,
    /// For each priority, the offset after that of the last lease that it was given on earlier connections.
    pub seen: [u64; Priority::ALL.len()],
}

/// Messages for the same recipients.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// Where they go.
    pub to: Recipients,
    /// How they go.
    pub options: Options,
    /// Once a batch is refused, so is every later one on the connection with the same number here. What
    /// is stored of a pipeline is therefore always a prefix of it.
    pub pipeline: Option<u64>,
    /// The messages, in order: at least one.
    #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
    pub messages: Vec<Content>,
    /// None, or one for each message. A message whose dedup id this site has had for the address in the last
    /// week is not stored again, and is answered with the first id.
    #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
    pub dedup_ids: Vec<String>,
}

/// What a consumer decides about a message that it holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    /// It is done. A request gets an empty reply.
    Ack,
    /// It is done, and this is its reply. If the message is no request, the reply goes nowhere.
    Reply(Content),
    /// This attempt failed. The message is delivered again, after a pause from the second failure on.
    Nack,
    /// It can never be done, for this reason. It becomes a dead letter, and a request gets a failure.
    Reject(String),
    /// The application never saw it. It goes back to its place, and the attempt does not count. An offer that was not
    /// claimed must not be released, for its lease may be another consumer's by now.
    Release,
    /// The lease now lasts this long from now, whatever becomes of the connection.
    Extend(Duration),
    /// This attempt failed, and the consumer has made the pause itself. The message goes back to its place.
    Retry,
    /// As `Nack`, or with `keeps_place` as `Retry`. If it was the last attempt, the failure gives the reason.
    Fail {
        /// What went wrong.
        reason: String,
        /// Whether the consumer has made the pause itself.
        keeps_place: bool,
    },
    /// The work was cut short through no fault of the message. It goes back to its place. The attempt is no failure,
    /// but the next one has a higher number, since some of the work may have been done.
    Interrupt,
}
