//! Why an agent does not do what it is asked, and what it remarks when it does.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::VERSION;
use crate::{Address, ContractName, Failure, Invalid, ListName, MessageId, QueueName, SiteName, Topic};

/// Something about a send that is no error, but that a person would want to be told.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Notice {
    /// One that a later release has named, in words.
    #[doc(hidden)]
    #[error("{0}")]
    Later(String),
    /// The message names a site that the agent has not heard of.
    #[error(
        "site \"{0}\" is not on this site's map yet; the message is kept until it is, so check the spelling"
    )]
    UnknownSite(SiteName),
    /// The send waits for room.
    #[error("waiting for room: {0}")]
    Waiting(#[doc(hidden)] Full),
    /// The message's contract could not be met, and it goes under a fallback.
    #[error("{0}, so the message goes under \"{1}\" instead")]
    Degraded(#[doc(hidden)] Unmet, ContractName),
    /// The site knows of no subscription to the topic.
    #[error("this site knows of no subscription to {0}, so no queue gets the message; see `waypost sites`")]
    NoSubscribers(Topic),
    /// The site knows of none that offers the queue.
    #[error("no site is known to offer \"{0}\"; the message is kept until one sets queue.{0}.service = true")]
    NoService(QueueName),
    /// Messages repeat dedup ids that the site has seen, and are answered with the ids of the first ones.
    #[error("{}, so nothing new is stored for that", duplicates(first, *count))]
    Duplicate {
        /// The id of the earlier message, for the first of them.
        first: MessageId,
        /// How many they are.
        count: u32,
    },
    /// A subscription's filter could not judge a publication.
    #[error(
        "a publication on {0} is too large or too costly for a subscription's filter to judge, so that \
         subscription gets it unfiltered"
    )]
    Unfiltered(Topic),
    /// The message is for a site that has been revoked.
    #[error(
        "site \"{0}\" has been revoked; the message is kept until `waypost outbox redirect {0} SITE` moves it"
    )]
    RevokedSite(SiteName),
    /// A retained value has been cleared, and the site holds another publisher's value of the same topic.
    #[error("{1} has a retained value of its own for {0}, which stays; clear it at that site")]
    RetainedElsewhere(Topic, SiteName),
}

fn duplicates(first: &MessageId, count: u32) -> String {
    match count {
        1 => format!("this is a duplicate: its dedup id was already used for message {first}"),
        _ => {
            format!("these are duplicates: their dedup ids were already used, the first for message {first}")
        }
    }
}

/// A contract whose maximum delay a message would not meet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unmet {
    /// The contract.
    pub contract: ContractName,
    /// Its maximum delay.
    pub maximum: Duration,
    /// The delay that the agent predicts. With `None`, its map shows no way.
    pub predicted: Option<Duration>,
}

impl fmt::Display for Unmet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "contract \"{}\" allows {:.1?}, and the predicted delay is ", self.contract, self.maximum)?;
        match self.predicted {
            Some(predicted) => write!(f, "{predicted:.1?}"),
            None => f.write_str("unbounded, for the map shows no way there"),
        }
    }
}

/// A filter that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("the filter is wrong at character {position}: {why}")]
pub struct BadFilter {
    /// Where the fault is, in characters from 1.
    pub position: u32,
    /// What it is, and how to mend it.
    pub why: String,
}

/// What has no room.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Full {
    /// A queue at this site has reached its `max_messages`.
    #[error("queue \"{0}\" is full ({1} messages); consume from it, or raise queue.{0}.max_messages")]
    QueueMessages(QueueName, u64),
    /// A queue at this site has reached its `max_bytes`.
    #[error("queue \"{0}\" is full ({1} bytes); consume from it, or raise queue.{0}.max_bytes")]
    QueueBytes(QueueName, u64),
    /// What this site holds for the address has reached its share of the site's room.
    #[error(
        "this site is full for {to} ({held} bytes wait for it, and {free} are free); let them be delivered, \
         or raise max_bytes"
    )]
    Share {
        /// The address.
        to: Address,
        /// The bytes held for it.
        held: u64,
        /// The bytes that the site has left.
        free: u64,
    },
    /// A large body does not fit in what is left of this site's room.
    #[error(
        "this site has no room for a body of {size} bytes or more ({free} are free for it); raise max_bytes, or try later"
    )]
    Large {
        /// Its size, as far as that is known.
        size: u64,
        /// The most that it may take.
        free: u64,
    },
    /// The outcomes that this site keeps for callers have reached their share of its room.
    #[error(
        "this site is full of replies that nobody has read ({held} bytes, and {free} are free); poll them, remove \
         them with `waypost replies forget`, or raise max_bytes"
    )]
    Replies {
        /// The bytes that they take.
        held: u64,
        /// The bytes that the site has left.
        free: u64,
    },
    /// The site's disk has less room than its `max_bytes`, and too little for this.
    #[error(
        "this site's disk is too full ({free} bytes are left for messages); free some of it, or let the backlog \
         be delivered"
    )]
    Disk {
        /// The bytes that the site has left.
        free: u64,
    },
    /// One subscriber has no room for a publication, which is accepted for all subscribers or for none.
    #[error(
        "the backlog of the subscriber {to} holds publishers back: {cause}; or else, at that subscriber's site, \
         remove its subscription or set when_full = \"drop-oldest\" in [queue.\"{}\"]", to.queue()
    )]
    Subscriber {
        /// The subscriber's queue.
        to: Address,
        /// The limit that its backlog has reached, in words.
        cause: String,
    },
    /// Dead letters take up most of this site's room.
    #[error(
        "this site is full of dead letters ({held} bytes); see `waypost dead list`, then retry or purge them, or \
         raise max_bytes"
    )]
    DeadLetters {
        /// The bytes that they take.
        held: u64,
    },
}

fn how_to_make(queue: &QueueName) -> String {
    if queue.is_temporary() {
        "a temporary queue exists only while it has a consumer, so start that first".into()
    } else if queue.group().is_some() {
        "check the spelling against `waypost status`; a group exists from its first consumer".into()
    } else {
        format!("check the spelling, or give it a [queue.{queue}] table")
    }
}

/// Why an agent did not do what it was asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// One that a later release has named.
    #[error("{text}")]
    Later {
        /// The number of its [kind](crate::ErrorKind).
        kind: u8,
        /// Its cause and remedy.
        text: String,
    },
    /// The agent speaks another version of the protocol: this one.
    #[error("the agent speaks client protocol {0}, and this client {VERSION}; upgrade the older one")]
    Version(u32),
    /// The request breaks a limit, or contradicts itself.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// There was no room in time.
    #[error(transparent)]
    Full(Full),
    /// An earlier batch of the pipeline was refused.
    #[error("an earlier message of this pipeline was refused; send again from that one")]
    PipelineBroken,
    /// The site keeps no outcome for this request.
    #[error(
        "this site has no request {0} to poll; poll where the call was made, if it had no reply address and \
         its outcome was not read over a day ago"
    )]
    UnknownRequest(MessageId),
    /// The connection has too many requests open, or the site too many uploads or inquiries.
    #[error(
        "too many requests are open on this connection, or uploads or traces at this site; wait for some to end"
    )]
    TooManyRequests,
    /// The site has as many queues as it may have: this many.
    #[error("this site has {0} queues, which is its limit; use one of them")]
    TooManyQueues(u64),
    /// The site has no such queue, and is set to make none.
    #[error("this site has no queue \"{0}\"; {remedy}", remedy = how_to_make(.0))]
    NoSuchQueue(QueueName),
    /// A strict send, or a redirection, names a site that is not on the map.
    #[error("site \"{0}\" is not on this site's map; check the spelling against `waypost routes`")]
    UnknownSite(SiteName),
    /// The site has no such contract.
    #[error(
        "this site has no contract \"{0}\"; use best-effort, assured, or a [contract.NAME] of its config"
    )]
    UnknownContract(ContractName),
    /// A contract's maximum delay cannot be met.
    #[error("{0}; nothing is stored, so try again later or under a looser contract")]
    Unmet(Unmet),
    /// The dedup id was used for a message with other content: this one.
    #[error("the dedup id was already used for message {0}, whose content differs; use another id")]
    DedupConflict(MessageId),
    /// An earlier message with the order key is on its way under another route policy.
    #[error(
        "an earlier message with this order key is on its way by another route policy; use the same policy"
    )]
    KeyOnOtherRoute,
    /// A lease of a transaction is no longer good.
    #[error("a lease of the transaction has lapsed, so nothing was done; its message is delivered again")]
    Lapsed,
    /// A message that was to be confirmed has failed.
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
    /// The site does not have the large body, or the earlier parts of an upload.
    #[error(
        "this site no longer has that large body; its message has ended, or its uploader was away too long"
    )]
    NoSuchBody,
    /// No page of a stick can be unsealed.
    #[error(
        "the file is from another mesh, or too damaged to read; its writer still has all, so export again"
    )]
    UnreadableStick,
    /// A stick was written for another site: this one.
    #[error("the file is for site \"{0}\"; import it there")]
    StickForOther(SiteName),
    /// A site was asked to export for itself.
    #[error("that is this site's own name; export for another site")]
    StickForSelf,
    /// The site has no such list.
    #[error("this site has no list \"{0}\"; make it with `waypost list set {0} SITE...`")]
    UnknownList(ListName),
    /// The site has as many lists as it may have.
    #[error("this site has {} lists, which is its limit; delete one", crate::limits::LISTS)]
    TooManyLists,
    /// The site has as many subscriptions as it may have.
    #[error("this site has {} subscriptions, or {} MiB of them, which is its limit; remove some", crate::limits::SUBSCRIPTIONS, waypost_routing::NOTICE_BYTES >> 20)]
    TooManySubscriptions,
    /// The subscription comes from the site's config.
    #[error("that subscription is in waypost.toml; take it out there, and run `waypost reload`")]
    ConfiguredSubscription,
    /// The site can retain no further topic.
    #[error("this site has no room to retain another topic; give values a time to live, or raise max_bytes")]
    TooManyRetained,
    /// A filter cannot be used.
    #[error(transparent)]
    Filter(#[from] BadFilter),
    /// What a consumer was reading has been deleted.
    #[error("\"{0}\" was deleted while it was being read; consume from it again to make it anew")]
    Deleted(QueueName),
    /// A group or an offset was asked of a queue that has no retention.
    #[error("queue \"{0}\" is no stream, so it has no groups or offsets; set `retention` in [queue.\"{0}\"]")]
    NotAStream(QueueName),
    /// The stream has as many groups as it may have: this many.
    #[error("the stream has {0} groups, which is its limit; use one of them, or delete one")]
    TooManyGroups(u64),
    /// The offset is beyond the one that the stream's next message will have: this one.
    #[error("the stream has no such offset yet; give one up to {0}, which its next message will have")]
    OffsetAhead(u64),
    /// No link has this name, or leads to a site that has.
    #[error("no link is called \"{0}\" or leads to such a site; see `waypost links`")]
    UnknownLink(SiteName),
    /// The request is one that only a client on the agent's machine may make.
    #[error("only a client on the agent's own machine may ask that; run the command there")]
    NotLocal,
    /// The new config cannot be used, for this reason.
    #[error("the old config stays in force: {0}")]
    NotReloaded(String),
    /// The agent no longer has the copy that was being read.
    #[error("the backup was cut short, for the agent restarted or was kept waiting a minute; make it again")]
    BackupInterrupted,
    /// The agent is making as many backups as it may: this many.
    #[error("{0} backups are being made, which is the limit; wait for one to end")]
    TooManyBackups(u64),
    /// The token or the credentials do not allow it. The text says what they lack.
    #[error("{0}")]
    Forbidden(String),
    /// A queue or topic of this site takes nothing from the site itself.
    #[error("\"{0}\" takes no messages from this site; add the site's name to its allow_from")]
    NotAllowed(String),
    /// The topic is one of the agents' own.
    #[error("topics that start with \"waypost\" are for the agents' own events; use another")]
    ReservedTopic,
    /// The site's credentials, or the client's, are no longer good. The text says why.
    #[error("{0}")]
    Unwelcome(String),
    /// The site is being drained.
    #[error("this site is being drained, and takes no new messages; `waypost drain --cancel` ends that")]
    Draining,
    /// A strict send for several would enter no queue. The text is its topic or address.
    #[error(
        "no queue would get a message for {0}, so it is not stored; `waypost sites` shows who subscribes to what"
    )]
    ReachesNoQueue(String),
    /// A request, or a strict send, is for a site that has been revoked.
    #[error("site \"{0}\" has been revoked; send to another site, or invite one under that name again")]
    RevokedSite(SiteName),
}
