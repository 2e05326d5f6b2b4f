//! The requests that look after a site, and that are safe to send again.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::{SiteName, at_most};

use crate::health::Whom;
use crate::limits::{BATCH, SITES};
use crate::{Lease, ListName, MessageId, Offset, Pattern, QueueName, Subscription, Topic};

/// Each does a bounded amount of work and says where to go on, so that a million dead
/// letters hold nothing else up. All may end with `Refused`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tend {
    /// Makes a queue as a consumer would, for one that is about to join. Ends with `Tended`.
    OpenQueue {
        /// The queue, or the group.
        queue: QueueName,
        /// Where the group is to read from. The leases that it has out lapse.
        offset: Option<Offset>,
    },
    /// Ends with `Leased`, or is refused as lapsed.
    ShowLeased(Lease),
    /// Adds a subscription, unless it is there. Ends with `Tended`.
    Subscribe(Subscription),
    /// Removes it; with no filter, all of its queue and pattern. Ends with `Tended`.
    Unsubscribe(Subscription),
    /// Ends with `Retained`.
    Retained {
        /// The topics.
        pattern: Pattern,
        /// What else the values must meet.
        filter: Option<String>,
        /// Where the last answer said to go on.
        after: Option<(Topic, SiteName)>,
    },
    /// Ends with `DeadLetters`.
    ListDead(Selection),
    /// Ends with `DeadLetter`.
    ShowDead(MessageId),
    /// Sends dead letters again, under their own ids and with a fresh time to live. A request has had its one
    /// outcome, so it goes as a plain message. Ends with `Tended`, or is refused as full if none fits.
    RetryDead(Selection),
    /// Ends with `Tended`.
    PurgeDead(Selection),
    /// Ends with `Replies`. A selection by queue selects none.
    ListReplies(Selection),
    /// Forgets requests, and their outcomes if those have come. Ends with `Tended`.
    ForgetReplies(Selection),
    /// Removes messages, leased ones too; requests among them fail. Ends with `Tended`.
    PurgeQueue {
        /// The queue.
        queue: QueueName,
        /// Whether to remove the queue itself once it is empty.
        delete: bool,
    },
    /// Sends this site's unconfirmed messages for one site to another, under the same ids. Ends with `Tended`.
    Redirect {
        /// The site that they were for.
        from: SiteName,
        /// The site that they are for now.
        to: SiteName,
    },
    /// Sets a list, or with no sites deletes it. Ends with `Tended`, which counts the list if it was there.
    SetList(ListName, #[serde(deserialize_with = "at_most::<_, _, SITES>")] Vec<SiteName>),
    /// Ends with `Lists`.
    Lists,
    /// Ends with `Sites`.
    Sites,
    /// Ends with `Links`.
    Links,
    /// Ends with `Tended`, which counts the links.
    PauseLink {
        /// That of the links, or of the site that they lead to.
        name: SiteName,
        /// With `false`, they are resumed.
        paused: bool,
    },
    /// Ends with `Checkup`.
    Checkup,
    /// Has sites asked for their health. Ends at once with `Fleet`, which tells what is known so far.
    Fleet(Whom),
    /// Ends with `Roll`.
    Roll,
    /// Hands in certificates and revocations. Ends with `Tended`.
    Enrol(#[serde(deserialize_with = "at_most::<_, _, BATCH>")] Vec<Bytes>),
    /// Has the site take on nothing new, or go back to work. Ends with `Tended`, which counts all that it has yet to
    /// pass on or have consumed.
    Drain(bool),
    /// Has the agent read its config again. Ends with `Reloaded`.
    Reload,
    /// Asks for the page with this number of a copy of the store, as that was when page 0 was asked for on this
    /// connection. Ends with `Part`, which is empty after the last.
    Backup(u64),
    /// Forgets the losses that the site's status lists. Ends with `Tended`, which counts them.
    ForgetLosses,
}

/// Some dead letters or replies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    /// With any, just these. If one is unknown, the request is refused and nothing is done.
    #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
    pub ids: Vec<MessageId>,
    /// With one, just those that were sent to a queue of this name.
    pub queue: Option<QueueName>,
    /// Where the last answer said to go on.
    pub after: Option<MessageId>,
}

/// Whether a request of an operator has more to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rest {
    /// No.
    Done,
    /// Yes: ask again, with this as the selection's `after` if there is a selection.
    More(Option<MessageId>),
}
