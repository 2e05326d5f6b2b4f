//! What an agent says to a client.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::SiteName;

use super::{Rest, growing};
use crate::access::Enrolment;
use crate::health::{Checkup, Fleet};
use crate::{
    Address, Cancelled, DeadLetter, KeptReply, KnownSite, Lease, ListName, Message, MessageId, Notice, Ping,
    Refusal, Route, Status, Topic, Trace,
};

/// What an agent answers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    /// The connection is ready.
    Welcome {
        /// The agent's site.
        site: SiteName,
    },
    /// The request, or what was left of it, is not done.
    Refused(#[serde(with = "growing::refusal")] Refusal),
    /// Something that the sender should know. It comes before the answer that ends the send.
    Notice(#[serde(with = "growing::notice")] Notice),
    /// The consumer gets no more.
    Withdrawn,
    /// The next messages of a batch are safe. A batch that is sent again is answered from its start.
    Accepted {
        /// The index, in the batch, of the first of them.
        offset: u32,
        /// How many they are.
        count: u32,
        /// The id of the first. The others follow it: see [`MessageId::later`].
        first: MessageId,
    },
    /// A part is safe, and this is the handle of its body.
    Uploaded(u64),
    /// The messages have got as far as was asked.
    Confirmed,
    /// What came of a cancellation.
    Cancelled(Cancelled),
    /// The reply or failure, if it has come.
    Outcome(Option<Message>),
    /// Messages for a consumer, in the order in which to work on them.
    Delivered(#[serde(with = "crate::runs::deliveries")] Vec<(Lease, Message)>),
    /// The consumer has no credit.
    Paused {
        /// Whether its last turn ended before all the queue had been searched.
        searching: bool,
    },
    /// A part of a large body, or a page of a backup.
    Part(#[serde(deserialize_with = "crate::wire::shared")] Bytes),
    /// The verdicts are committed.
    Settled {
        /// The indexes of those that had no effect, because their lease had lapsed or been settled.
        lapsed: Vec<u32>,
    },
    /// A transaction is done. For each of its sends, the id of the first message.
    Transacted(Vec<MessageId>),
    /// The state of the site.
    Status(#[serde(with = "growing::report")] Status),
    /// The way to every site on the map.
    Routes(#[serde(with = "growing::report")] Vec<Route>),
    /// Where a message is.
    Trace(#[serde(with = "growing::report")] Trace),
    /// The queues that a message for several was sent to.
    Copies(Vec<Address>),
    /// Which sites answered.
    Ping(#[serde(with = "growing::report")] Ping),
    /// A page of a stick.
    Exported {
        /// The page, sealed.
        #[serde(deserialize_with = "crate::wire::shared")]
        page: Bytes,
        /// How many parcels are on it.
        parcels: u64,
        /// Whether every site of the mesh can read it, because the key of the one that it is for is unknown.
        open_to_all: bool,
        /// Where to go on, unless it is the last.
        rest: Option<Bytes>,
    },
    /// What a page of a stick held is safe.
    Imported {
        /// The site that wrote it.
        from: SiteName,
        /// Its place on the stick, from 0.
        number: u64,
        /// Whether the stick ends with it.
        is_last: bool,
        /// The parcels that were taken.
        parcels: u64,
        /// Those that were not.
        no_room: u64,
    },
    /// So many messages were dealt with.
    Tended(u64, Rest),
    /// The message of a lease.
    Leased(Box<Message>),
    /// Some retained values, by topic and origin, and where to go on if there may be more.
    Retained(Vec<Message>, Option<(Topic, SiteName)>),
    /// Some dead letters, in the order of their ids.
    DeadLetters(#[serde(with = "growing::report")] Vec<DeadLetter>, Rest),
    /// A dead letter, and its message.
    DeadLetter(#[serde(with = "growing::report")] Box<DeadLetter>, Box<Message>),
    /// Some requests, in the order of their ids.
    Replies(#[serde(with = "growing::report")] Vec<KeptReply>, Rest),
    /// The site's lists.
    Lists(Vec<(ListName, Vec<SiteName>)>),
    /// Every site that it has heard of.
    Sites(#[serde(with = "growing::report")] Vec<KnownSite>),
    /// The site's links.
    Links(#[serde(with = "growing::report")] Vec<crate::LinkStatus>),
    /// How the site is doing.
    Checkup(#[serde(with = "growing::report")] Box<Checkup>),
    /// How every site was, when it was last asked.
    Fleet(#[serde(with = "growing::report")] Fleet),
    /// Every name whose certificate the site has seen.
    Roll(Vec<Enrolment>),
    /// The new config is in force, but for what has these names and takes a restart.
    Reloaded(Vec<String>),
    /// As `Delivered`, but the application may see a message only once it has been claimed. The agent takes back what is
    /// unclaimed when the consumer ends or is recalled, and when the connection is lost.
    Offered(#[serde(with = "crate::runs::deliveries")] Vec<(Lease, Message)>),
    /// The next so many offers are the consumer's. A timed lease runs from now.
    Claimed(u32),
    /// The consumer's unclaimed offers and its credit are gone. It is to answer with `Resume`.
    Recalled,
}

impl Answer {
    /// About the size of its encoding, if that is large.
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
