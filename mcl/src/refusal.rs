//! The agent's reasons for refusing a request, and its warnings about a send that it accepts.
//!
//! Each text gives the cause and then the remedy. Variants are encoded by position, so add new ones at the end; an
//! older client shows the text of a variant that it does not know.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::VERSION;
use crate::{Address, ContractName, Failure, Invalid, ListName, MessageId, QueueName, SiteName, Topic};

/// A warning about a send that is not an error. See [`Sending::on_notice`](crate::Sending::on_notice).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Notice {
    /// The text of a notice that only a later release knows.
    #[doc(hidden)]
    #[error("{0}")]
    Later(String),
    /// The address names a site that is not on the map. The message is stored, and waits for that site to appear.
    #[error(
        "site \"{0}\" is not on this site's map yet; the message is kept until it is, so check the spelling"
    )]
    UnknownSite(SiteName),
    /// The site or queue is full, and the send is waiting for space.
    #[error("waiting for space: {0}")]
    Waiting(#[doc(hidden)] Full),
    /// The message's contract cannot be met, so it is sent under this fallback contract.
    #[error("{0}, so the message is sent under contract \"{1}\" instead")]
    Degraded(#[doc(hidden)] Unmet, ContractName),
    /// The site knows of no subscription to the topic, so no queue gets the message.
    #[error("this site knows of no subscription to {0}, so no queue gets the message; see `waypost sites`")]
    NoSubscribers(Topic),
    /// No site is known to offer this service. The message is stored, and waits for one.
    #[error("no site is known to offer \"{0}\"; the message is kept until one sets queue.{0}.service = true")]
    NoService(QueueName),
    /// Some messages have dedup ids that the site has already seen. They are not stored again, and the send returns the
    /// ids of the original messages.
    #[error("{}, so no second copy is stored", duplicates(first, *count))]
    Duplicate {
        /// The id of the original of the first duplicate.
        first: MessageId,
        /// The number of duplicates.
        count: u32,
    },
    /// A subscription's filter could not be evaluated on a publication, so the subscriber gets it unfiltered.
    #[error(
        "a publication on {0} is too large or too costly for a subscription's filter to evaluate, so that \
         subscription gets it unfiltered"
    )]
    Unfiltered(Topic),
    /// The message is for a site that has been revoked. It is stored, and waits to be redirected.
    #[error(
        "site \"{0}\" has been revoked; the message is kept until `waypost outbox redirect {0} SITE` moves it"
    )]
    RevokedSite(SiteName),
    /// This site's retained value was cleared, but another site also has a retained value for the topic.
    #[error("{1} has a retained value of its own for {0}, which stays; clear it at that site")]
    RetainedElsewhere(Topic, SiteName),
    /// This site is a leaf, and has found no subscriber or provider among the sites that it may use. The text is the
    /// name of the config's table for the topic or the service.
    #[error(
        "a leaf leaves other leaves out; to include one, list it and every other receiving site in allow_to under \
         [{0}] at this site"
    )]
    LeavesLeftOut(String),
    /// The agent is not active, and the request waits until it is. The text says why it is not.
    #[error("waiting until this machine is active: {0}")]
    Standby(String),
    /// A message for `@all` leaves out sites that have been invited, and have not joined yet.
    #[error(
        "{count} invited sites, such as \"{first}\", have not joined yet and are left out; QUEUE@* would include them"
    )]
    InvitedLeftOut {
        /// One of the sites.
        first: SiteName,
        /// The number of sites.
        count: u32,
    },
}

fn duplicates(first: &MessageId, count: u32) -> String {
    match count {
        1 => format!("this is a duplicate: its dedup id was already used for message {first}"),
        _ => {
            format!(
                "{count} messages are duplicates: their dedup ids were already used, the first for message {first}"
            )
        }
    }
}

/// Why a contract cannot be met: the predicted delay exceeds its maximum.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unmet {
    /// The name of the contract.
    pub contract: ContractName,
    /// The contract's maximum delay.
    pub maximum: Duration,
    /// The predicted delay, or `None` if the map has no path to the destination.
    pub predicted: Option<Duration>,
}

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "contract \"{}\" allows {:.1?}, and the predicted delay is ", self.contract, self.maximum)?;
        match self.predicted {
            Some(predicted) => write!(f, "{predicted:.1?}"),
            None => f.write_str("unbounded, because no route to the destination is known"),
        }
    }
}

/// An error in a filter expression.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the filter is wrong at character {position}: {why}")]
pub struct BadFilter {
    /// The position of the error, in characters from 1.
    pub position: u32,
    /// What is wrong, and how to fix it.
    pub why: String,
}

/// Which limit a message has run into, when there is no space for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Full {
    /// A queue at this site has reached its `max_messages`.
    #[error("queue \"{0}\" is full ({1} messages); consume from it, or raise queue.{0}.max_messages")]
    QueueMessages(QueueName, u64),
    /// A queue at this site has reached its `max_bytes`.
    #[error("queue \"{0}\" is full ({1} bytes); consume from it, or raise queue.{0}.max_bytes")]
    QueueBytes(QueueName, u64),
    /// The messages that this site stores for one address have used up their quota.
    #[error(
        "this site is full for {to}: its backlog of {held} bytes has used up its quota, with {free} bytes \
         free; wait for the backlog to be delivered, or raise max_bytes"
    )]
    Quota {
        /// The address whose quota is used up.
        to: Address,
        /// The bytes stored for that address.
        held: u64,
        /// The site's free space, in bytes.
        free: u64,
    },
    /// A large body does not fit in this site's free space.
    #[error(
        "this site has no space for a body of {size} bytes or more ({free} bytes are available); raise \
         max_bytes, or try later"
    )]
    Large {
        /// The size of the body, or of as much as has been uploaded.
        size: u64,
        /// The most bytes that the body may use.
        free: u64,
    },
    /// The outcomes that this site stores for callers have used up their quota.
    #[error(
        "this site is full of replies that nobody has read ({held} bytes, with {free} bytes free); poll \
         them, remove them with `waypost replies forget`, or raise max_bytes"
    )]
    Replies {
        /// The bytes of stored outcomes.
        held: u64,
        /// The site's free space, in bytes.
        free: u64,
    },
    /// The site's disk has less space than `max_bytes` allows, and too little for this message.
    #[error(
        "this site's disk is too full ({free} bytes are left for messages); free some disk space, or wait \
         for the backlog to be delivered"
    )]
    Disk {
        /// The site's free space, in bytes.
        free: u64,
    },
    /// One subscriber has no space for a publication. A publication is accepted for all subscribers or for none.
    #[error(
        "the backlog of the subscriber {to} is blocking publishers: {cause}; alternatively, at that \
         subscriber's site, remove its subscription or set when_full = \"drop-oldest\" in [queue.\"{}\"]",
        to.queue()
    )]
    Subscriber {
        /// The subscriber's queue.
        to: Address,
        /// A description of the limit that the subscriber's backlog has reached.
        cause: String,
    },
    /// Dead letters use most of this site's space.
    #[error(
        "this site is full of dead letters ({held} bytes); see `waypost dead list`, then retry or purge them, or \
         raise max_bytes"
    )]
    DeadLetters {
        /// The bytes of dead letters.
        held: u64,
    },
}

fn missing_queue_remedy(queue: &QueueName) -> String {
    if queue.is_temporary() {
        "a temporary queue exists only while it has a consumer, so start the consumer first".into()
    } else if queue.group().is_some() {
        "check the spelling against `waypost status`; a group is created by its first consumer".into()
    } else {
        format!("check the spelling, or add a [queue.{queue}] table to waypost.toml")
    }
}

/// Why an agent refused a request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// A refusal that only a later release knows.
    #[error("{text}")]
    Later {
        /// The number of its [`ErrorKind`](crate::ErrorKind).
        kind: u8,
        /// The cause and the remedy.
        text: String,
    },
    /// The agent does not support the client's protocol version. The number is the agent's version.
    #[error(
        "the agent speaks client protocol {0}, but this client speaks {VERSION}; upgrade the older of the \
         two"
    )]
    Version(u32),
    /// The request exceeds a limit, or contradicts itself.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// No space became free in time.
    #[error(transparent)]
    Full(Full),
    /// An earlier batch of the pipeline was refused.
    #[error("an earlier message in this pipeline was refused; send again, starting with that message")]
    PipelineBroken,
    /// The site has no record of this request, and so no outcome to poll.
    #[error(
        "this site has no request {0} to poll; poll where the call was made (a call with a reply address \
         cannot be polled, and an outcome is deleted within a day of being read)"
    )]
    UnknownRequest(MessageId),
    /// The connection has too many open requests, or the site has too many uploads or traces in progress.
    #[error(
        "too many requests are open on this connection, or too many uploads or traces at this site; wait \
         for some to finish"
    )]
    TooManyRequests,
    /// The site has reached its limit of this many queues.
    #[error("this site has reached its limit of {0} queues; use an existing queue, or delete one")]
    TooManyQueues(u64),
    /// The site has no such queue, and does not create it automatically.
    #[error("this site has no queue \"{0}\"; {remedy}", remedy = missing_queue_remedy(.0))]
    NoSuchQueue(QueueName),
    /// A strict send, or a redirection, names a site that is not on the map.
    #[error("site \"{0}\" is not on this site's map; check the spelling against `waypost routes`")]
    UnknownSite(SiteName),
    /// The site has no such contract.
    #[error(
        "this site has no contract \"{0}\"; use best-effort, assured, or a [contract.NAME] from \
         waypost.toml"
    )]
    UnknownContract(ContractName),
    /// A contract's maximum delay cannot be met.
    #[error("{0}; the message is not stored, so try again later or use a contract that allows more time")]
    Unmet(Unmet),
    /// The dedup id was already used for this message, whose content is different.
    #[error("the dedup id was already used for message {0}, whose content differs; use another id")]
    DedupConflict(MessageId),
    /// An earlier message with the same order key is still on its way, with a different route policy.
    #[error(
        "an earlier message with this order key is still on its way with different route options; use the \
         same options, or wait until it is delivered"
    )]
    KeyOnOtherRoute,
    /// A lease that the request depends on has ended.
    #[error(
        "a lease in the transaction has lapsed, so nothing was done; its message will be delivered again"
    )]
    Lapsed,
    /// A message failed before it reached its ack level.
    #[error("message {0} failed: {1}")]
    Failed(MessageId, Failure),
    /// The site has no record of having sent this message.
    #[error(
        "this site has no record of {0}; ask the site that it was sent from, within a day of its delivery"
    )]
    UnknownMessage(MessageId),
    /// The site has no such dead letter.
    #[error("this site has no dead letter {0}; `waypost dead list` shows those that it has")]
    UnknownDeadLetter(MessageId),
    /// A strict send is for a service that no site is known to offer.
    #[error("no site is known to offer \"{0}\"; set queue.{0}.service = true where it is served")]
    NoService(QueueName),
    /// The site does not have the large body, or lacks the earlier parts of an upload.
    #[error(
        "this site no longer has that large body: its message has been settled or removed, or the client \
         that uploaded it was disconnected for too long"
    )]
    NoSuchBody,
    /// No page of a stick can be decrypted.
    #[error(
        "the file is from another mesh, or too damaged to read; the site that wrote it still has the \
         messages, so export them again"
    )]
    UnreadableStick,
    /// The stick was exported for this other site.
    #[error("the file is for site \"{0}\"; import it there")]
    StickForOther(SiteName),
    /// A site was asked to export for itself.
    #[error("that is this site's own name; export for another site, which will import the file")]
    StickForSelf,
    /// The site has no such list.
    #[error("this site has no list \"{0}\"; make it with `waypost list set {0} SITE...`")]
    UnknownList(ListName),
    /// The site has reached its limit of lists.
    #[error("this site has reached its limit of {} lists; delete one", crate::limits::LISTS)]
    TooManyLists,
    /// The site has reached its limit of subscriptions.
    #[error(
        "this site has reached its limit of {} subscriptions, or {} MiB of them; remove some",
        crate::limits::SUBSCRIPTIONS,
        waypost_routing::ADVERTISEMENT_BYTES >> 20
    )]
    TooManySubscriptions,
    /// The subscription is defined in the site's config, so a client cannot remove it.
    #[error("that subscription is in waypost.toml; remove it there, and run `waypost reload`")]
    ConfiguredSubscription,
    /// The site cannot retain a value for another topic.
    #[error(
        "this site has no space to retain another topic; clear some retained values, give them a time to \
         live, or raise max_bytes"
    )]
    TooManyRetained,
    /// A filter is invalid.
    #[error(transparent)]
    Filter(#[from] BadFilter),
    /// The queue or group that a consumer was reading has been deleted.
    #[error("\"{0}\" was deleted while it was being read; consume from it again to recreate it")]
    Deleted(QueueName),
    /// A consumer asked for a group or an offset in a queue that is not a stream.
    #[error(
        "queue \"{0}\" is not a stream, so it has no groups or offsets; set `retention` in [queue.\"{0}\"] \
         to make it one"
    )]
    NotAStream(QueueName),
    /// The stream has reached its limit of this many groups.
    #[error("the stream has reached its limit of {0} groups; use an existing group, or delete one")]
    TooManyGroups(u64),
    /// The offset is beyond the end of the stream. The number is the offset of the stream's next message.
    #[error("the stream has no such offset yet; give one up to {0}, the offset of its next message")]
    OffsetAhead(u64),
    /// No link has this name, or leads to a site of this name.
    #[error("no link is called \"{0}\" or leads to a site of that name; see `waypost links`")]
    UnknownLink(SiteName),
    /// Only a client on the agent's machine may make this request.
    #[error("only a client on the agent's own machine may do that; run the command there")]
    NotLocal,
    /// The new config is invalid, for this reason.
    #[error("the old config stays in force: {0}")]
    NotReloaded(String),
    /// The agent has lost the snapshot from which a backup was being read.
    #[error(
        "the backup was interrupted, because the agent restarted or no data was read for a minute; run the \
         backup again"
    )]
    BackupInterrupted,
    /// The agent has reached its limit of this many simultaneous backups.
    #[error("{0} backups are in progress, which is the limit; wait for one to finish")]
    TooManyBackups(u64),
    /// The token or credentials do not permit the request. The text says which permission is missing.
    #[error("{0}")]
    Forbidden(String),
    /// The `allow_from` of a local queue or topic does not include this site.
    #[error("\"{0}\" does not accept messages from this site; add the site's name to its allow_from")]
    NotAllowed(String),
    /// The topic is reserved for the events that agents publish.
    #[error("topics that start with \"waypost\" are reserved for the agents' own events; use another topic")]
    ReservedTopic,
    /// The site's or the client's credentials are not valid any more. The text says why.
    #[error("{0}")]
    Rejected(String),
    /// The site is being drained.
    #[error(
        "this site is being drained, and accepts no new messages; use another site, or cancel with \
         `waypost drain --cancel`"
    )]
    Draining,
    /// A strict send to several recipients would reach no queue. The text is its topic or address.
    #[error(
        "no queue would get a message for {0}, so it is not stored; `waypost sites` shows who subscribes to what"
    )]
    ReachesNoQueue(String),
    /// A request, or a strict send, is for a site that has been revoked.
    #[error("site \"{0}\" has been revoked; send to another site, or invite one under that name again")]
    RevokedSite(SiteName),
    /// The `allow_to` that this site has for the queue does not include the destination.
    #[error("this site may not send to {0}@{1}; add \"{1}\" to allow_to under [queue.\"{0}\"]")]
    NotAllowedTo(QueueName, SiteName),
    /// This site, or the site that a message is for, may only relay.
    #[error(
        "site \"{0}\" was invited with --relay-only, so it only carries messages for other sites; use another site"
    )]
    RelayOnly(SiteName),
    /// The request is about the site's store, which another machine has at present.
    #[error("this machine is a standby; run the command on the site's active machine")]
    Standby,
    /// This site has not been appointed to administer others.
    #[error(
        "\"{0}\" is not an admin site; use one that is, or run `waypost appoint {0}` at the site that has the mesh key"
    )]
    NotAdminSite(SiteName),
    /// No site's name matches the patterns in this address.
    #[error("no site that this one knows of matches {0}; check the pattern against `waypost members`")]
    NoSiteMatches(String),
}
