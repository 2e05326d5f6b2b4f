//! The frames that an agent sends to a client. Variants are encoded by position, so add new ones at the end.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use super::{Rest, extensible};
use crate::access::Enrolment;
use crate::health::{Checkup, Fleet};
use crate::{
    Address, Cancelled, DeadLetter, KeptReply, KnownSite, Lease, ListName, Message, MessageId, Notice, Ping,
    Refusal, Route, Status, Topic, Trace,
};

/// An agent's answer to a [`Request`](super::Request).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// The agent has accepted the hello, and the connection is ready.
    Welcome {
        /// The agent's site.
        site: SiteName,
    },
    /// The request, or the rest of it, was refused.
    Refused(#[serde(with = "extensible::refusal")] Refusal),
    /// A warning about a send. It comes before the send's last answer.
    Notice(#[serde(with = "extensible::notice")] Notice),
    /// The request has been withdrawn. A consumer gets no more messages.
    Withdrawn,
    /// The next run of messages in a batch is committed. A repeated batch is answered again from its start.
    Accepted {
        /// The index in the batch of the run's first message.
        offset: u32,
        /// The number of messages in the run.
        count: u32,
        /// The id of the run's first message. [`MessageId::later`] gives the others.
        first: MessageId,
    },
    /// A part of an upload is committed. The number is the body's handle.
    Uploaded(u64),
    /// The messages have reached the requested ack level.
    Confirmed,
    /// The result of a cancellation.
    Cancelled(Cancelled),
    /// The reply or failure of a request, or `None` if it has no outcome yet.
    Outcome(Option<Message>),
    /// Messages for a consumer, in the order in which to process them.
    Delivered(#[serde(with = "crate::runs::deliveries")] Vec<(Lease, Message)>),
    /// The consumer has been paused, and has no credit.
    Paused {
        /// Whether the agent paused before it had searched the whole queue for this consumer.
        searching: bool,
    },
    /// A part of a large body, or a page of a backup.
    Part(#[serde(deserialize_with = "crate::wire::shared")] Bytes),
    /// The verdicts are committed.
    Settled {
        /// The indexes of the verdicts that had no effect, because their leases had lapsed or were already settled.
        lapsed: Vec<u32>,
    },
    /// The transaction is committed. The ids are those of the first message of each of its sends.
    Transacted(Vec<MessageId>),
    /// The state of the site.
    Status(#[serde(with = "extensible::report")] Status),
    /// The route to every reachable site on the map.
    Routes(#[serde(with = "extensible::report")] Vec<Route>),
    /// Where a message is.
    Trace(#[serde(with = "extensible::report")] Trace),
    /// The queues to which a message with several recipients was sent. Each copy can be traced separately.
    Copies(Vec<Address>),
    /// The result of a ping.
    Ping(#[serde(with = "extensible::report")] Ping),
    /// A page of a stick.
    Exported {
        /// The encrypted page.
        #[serde(deserialize_with = "crate::wire::shared")]
        page: Bytes,
        /// The number of parcels on the page.
        parcels: u64,
        /// Whether any site of the mesh can decrypt the page, because the importing site's key is unknown.
        open_to_all: bool,
        /// The `from` of the next request, or `None` if this is the last page.
        rest: Option<Bytes>,
    },
    /// The parcels on a page of a stick are committed.
    Imported {
        /// The site that exported the page.
        from: SiteName,
        /// The page's position on the stick, from 0.
        number: u64,
        /// Whether this is the stick's last page.
        is_last: bool,
        /// The number of parcels that were stored, or were already here.
        parcels: u64,
        /// The number of parcels that were skipped for lack of space.
        no_room: u64,
    },
    /// An administration request affected this many items, and may have more to do.
    Processed(u64, Rest),
    /// The message of a lease.
    Leased(Box<Message>),
    /// A page of retained values, sorted by topic and origin, and where to continue if there may be more.
    Retained(Vec<Message>, Option<(Topic, SiteName)>),
    /// A page of dead letters, sorted by id.
    DeadLetters(#[serde(with = "extensible::report")] Vec<DeadLetter>, Rest),
    /// A dead letter, and its message.
    DeadLetter(#[serde(with = "extensible::report")] Box<DeadLetter>, Box<Message>),
    /// A page of the requests whose outcomes the site stores, sorted by id.
    Replies(#[serde(with = "extensible::report")] Vec<KeptReply>, Rest),
    /// The lists of sites that the site has defined.
    Lists(Vec<(ListName, Vec<SiteName>)>),
    /// Every site that the agent has heard of.
    Sites(#[serde(with = "extensible::report")] Vec<KnownSite>),
    /// The site's links.
    Links(#[serde(with = "extensible::report")] Vec<crate::LinkStatus>),
    /// The site's health.
    Checkup(#[serde(with = "extensible::report")] Box<Checkup>),
    /// The last known health of every site.
    Fleet(#[serde(with = "extensible::report")] Fleet),
    /// Every member whose certificate the site has seen.
    Membership(Vec<Enrolment>),
    /// The new config is in force, except for the named settings, which need a restart.
    Reloaded(Vec<String>),
    /// As `Delivered`, but the client must claim each message before the application sees it. The agent takes back
    /// unclaimed offers when the consumer ends or is reset, and when the connection is lost.
    Offered(#[serde(with = "crate::runs::deliveries")] Vec<(Lease, Message)>),
    /// This many of the consumer's oldest offers are now leased to it. A timed lease starts at this moment.
    Claimed(u32),
    /// The agent has taken back the consumer's unclaimed offers and its credit. The client must answer with `Resume`.
    Reset,
    /// A page of the doors' rows, which is empty after the last.
    DoorRows(Vec<(String, Bytes)>),
    /// Every name that the site knows to be invited, joined or revoked.
    Members(#[serde(with = "extensible::report")] Vec<crate::administration::MemberStatus>),
    /// What the site has measured of its links and its traffic.
    Survey(#[serde(with = "extensible::report")] Box<crate::survey::Survey>),
}

impl Answer {
    /// An estimate of the encoded size, for allocating a buffer. It is 0 for answers that carry no bodies.
    pub fn bulk(&self) -> usize {
        match self {
            Self::Delivered(messages) | Self::Offered(messages) => {
                messages.iter().map(|(_, message)| message.content.size() + 128).sum()
            }
            Self::Part(data) | Self::Exported { page: data, .. } => data.len(),
            _ => 0,
        }
    }
}
