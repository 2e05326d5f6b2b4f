//! Administration requests, all of which are safe to repeat. Variants are encoded by position, so add new ones at the
//! end.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::{SiteName, at_most};

use crate::health::FleetTargets;
use crate::limits::{BATCH, SITES};
use crate::{Address, Lease, ListName, MessageId, Offset, Pattern, QueueName, Subscription, Topic};

/// A request to inspect or administer a site. Any of them may end with `Refused`.
///
/// Each does a bounded amount of work and says where to continue, so that a million dead letters do not block other
/// work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Admin {
    /// Creates a queue as a consumer would, for a consumer that is about to join it. Ends with `Processed`.
    OpenQueue {
        /// The queue or consumer group.
        queue: QueueName,
        /// The position to move the group to. The group's outstanding leases lapse.
        offset: Option<Offset>,
    },
    /// Reads the message of a lease. Ends with `Leased`, or is refused as lapsed.
    ShowLeased(Lease),
    /// Adds a subscription, unless it exists. Ends with `Processed`.
    Subscribe(Subscription),
    /// Removes a subscription. With no filter, removes all that have the same queue and pattern. Ends with `Processed`.
    Unsubscribe(Subscription),
    /// Lists retained values. Ends with `Retained`.
    Retained {
        /// The pattern that the topics must match.
        pattern: Pattern,
        /// An expression that the values must match.
        filter: Option<String>,
        /// Where the previous answer said to continue.
        after: Option<(Topic, SiteName)>,
    },
    /// Ends with `DeadLetters`.
    ListDead(Selection),
    /// Ends with `DeadLetter`.
    ShowDead(MessageId),
    /// Sends dead letters again, with their original ids and a fresh time to live. A request has had its one outcome,
    /// so it is sent as a plain message. Ends with `Processed`, or is refused as full if none fits.
    RetryDead(Selection),
    /// Deletes dead letters. Ends with `Processed`.
    PurgeDead(Selection),
    /// Ends with `Replies`. A selection by queue matches nothing.
    ListReplies(Selection),
    /// Deletes the records of requests, with any outcomes. Ends with `Processed`.
    ForgetReplies(Selection),
    /// Deletes a queue's messages, including leased ones. Requests among them fail. Ends with `Processed`.
    PurgeQueue {
        /// The queue.
        queue: QueueName,
        /// Whether to delete the queue itself once it is empty.
        delete: bool,
    },
    /// Redirects this site's unconfirmed messages from one destination to another, with the same ids. Ends with
    /// `Processed`.
    Redirect {
        /// The old destination.
        from: SiteName,
        /// The new destination.
        to: SiteName,
    },
    /// Sets a list of sites, or deletes it if there are no sites. Ends with `Processed`, whose count is 1 if the list
    /// existed.
    SetList(ListName, #[serde(deserialize_with = "at_most::<_, _, SITES>")] Vec<SiteName>),
    /// Ends with `Lists`.
    Lists,
    /// Ends with `Sites`.
    Sites,
    /// Ends with `Links`.
    Links,
    /// Pauses or resumes links. Ends with `Processed`, which counts the links.
    PauseLink {
        /// The name of the links, or of the site that they lead to.
        name: SiteName,
        /// Whether to pause the links, or else to resume them.
        paused: bool,
    },
    /// Ends with `Checkup`.
    Checkup,
    /// Asks other sites for their health. Ends at once with `Fleet`, which holds what is already known.
    Fleet(FleetTargets),
    /// Ends with `Membership`.
    Membership,
    /// Submits certificates and revocations. Ends with `Processed`.
    Enrol(#[serde(deserialize_with = "at_most::<_, _, BATCH>")] Vec<Bytes>),
    /// Starts or cancels draining. Ends with `Processed`, which counts what the site has still to forward or deliver.
    Drain(bool),
    /// Reloads the agent's config. Ends with `Reloaded`.
    Reload,
    /// Reads the page with this number from a snapshot of the store. Asking for page 0 takes the snapshot, which
    /// belongs to this connection. Ends with `Part`, which is empty after the last page.
    Backup(u64),
    /// Clears the losses that the site's status lists. Ends with `Processed`, which counts them.
    ForgetLosses,
    /// As `Sites`, but a leaf lists only the other leaves that it knows already, and asks its relays for no more.
    KnownSites,
    /// Reads a page of the doors' rows. Ends with `DoorRows`.
    DoorRows {
        /// The text with which the names of the rows start.
        prefix: String,
        /// The name of the last row of the previous page.
        after: Option<String>,
    },
    /// Ends with `Members`.
    Members,
    /// Ends with `Part`, which holds this site's appointment as an admin site, or is refused if it has none.
    Appointment,
    /// As `ShowDead`, for the copy that was sent to one address.
    ShowDeadCopy(MessageId, Address),
    /// As `RetryDead`, for the copies that were sent to these addresses. Those that do not exist are ignored.
    RetryDeadCopies(#[serde(deserialize_with = "at_most::<_, _, BATCH>")] Vec<(MessageId, Address)>),
    /// As `PurgeDead`, likewise.
    PurgeDeadCopies(#[serde(deserialize_with = "at_most::<_, _, BATCH>")] Vec<(MessageId, Address)>),
    /// Ends with `Survey`.
    Survey,
}

/// Selects dead letters or stored replies. The default selects all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    /// If not empty, only these ids. If one is unknown, the request is refused and nothing is done.
    #[serde(deserialize_with = "at_most::<_, _, BATCH>")]
    pub ids: Vec<MessageId>,
    /// If set, only the messages that were sent to a queue of this name.
    pub queue: Option<QueueName>,
    /// Where the previous answer said to continue.
    pub after: Option<MessageId>,
}

/// Whether an administration request has more work to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Rest {
    /// The request is finished.
    Done,
    /// Send the request again. If it has a [`Selection`], set `after` to this id.
    More(Option<MessageId>),
}
