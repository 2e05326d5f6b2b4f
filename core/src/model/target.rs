//! Where messages go, and with which options. `send/plan.rs` works out a [`Target`] for each queue that a message is
//! for.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Address, ContractName, Priority, QueueName};
use waypost_routing::{Constraints, SiteName};

use super::version::TopicVersion;

/// Where a lane ends at its destination.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Mailbox {
    Queue(QueueName),
    /// The store of outcomes that callers poll.
    Replies,
}

impl Mailbox {
    /// The queue that a dead letter names, and to which a retry sends the message.
    pub(crate) fn queue(&self) -> QueueName {
        match self {
            Self::Queue(queue) => queue.clone(),
            Self::Replies => "replies".parse().expect("`replies` is a valid queue name"),
        }
    }

    /// The queue, unless this is the store of outcomes.
    pub(crate) fn as_queue(&self) -> Option<&QueueName> {
        if let Self::Queue(queue) = self { Some(queue) } else { None }
    }
}

/// Everything that a site stores for one mailbox, its own or another site's. Each flow has its own quota.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Flow {
    pub(crate) site: SiteName,
    pub(crate) mailbox: Mailbox,
}

/// Selects the lane for a message. Messages with the same key keep their order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LaneKey {
    pub(crate) site: SiteName,
    pub(crate) mailbox: Mailbox,
    pub(crate) priority: Priority,
    pub(crate) constraints: Constraints,
    /// Whether the messages are for any site that offers the queue. Until one is chosen, `site` is [`SiteName::ANY`].
    pub(crate) anywhere: bool,
    /// Whether the lane is for outcomes with large bodies. Outcomes are polled by id and have no order, so small ones
    /// need not wait behind large ones. Stores of format 1 also have such lanes for queues.
    pub(crate) large: bool,
}

impl LaneKey {
    /// The lane key for a site's mailbox, with no route policy.
    pub(crate) fn new(site: SiteName, mailbox: Mailbox, priority: Priority) -> Self {
        Self { site, mailbox, priority, constraints: Constraints::default(), anywhere: false, large: false }
    }

    /// Whether the messages wait for a site to be chosen. They have no custody records yet, and so cannot leave.
    pub(crate) fn is_unbound(&self) -> bool {
        self.site == SiteName::ANY
    }

    pub(crate) fn address(&self) -> Address {
        Address::new(self.mailbox.queue(), Some(self.site.clone()))
    }

    pub(crate) fn flow(&self) -> Flow {
        Flow { site: self.site.clone(), mailbox: self.mailbox.clone() }
    }

    pub(crate) fn retry(&self, options: &SendOptions) -> RetryInfo {
        RetryInfo { to: self.address(), constraints: self.constraints.clone(), ttl: options.ttl }
    }
}

/// The options that the messages of one parcel share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SendOptions {
    /// This differs from the lane's priority when the messages follow an earlier message with their order key.
    pub(crate) priority: Priority,
    pub(crate) ttl: Option<Duration>,
    pub(crate) contract: Option<ContractName>,
    /// Whether the sender waits to hear that the messages are delivered.
    pub(crate) awaited: bool,
    /// The age that redirected messages already have.
    pub(crate) age: Duration,
    pub(crate) topic_version: Option<TopicVersion>,
}

impl SendOptions {
    pub(crate) fn plain(priority: Priority) -> Self {
        Self { priority, ttl: None, contract: None, awaited: false, age: Duration::ZERO, topic_version: None }
    }
}

/// The lane and the options with which messages go to one queue.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub(crate) lane_key: LaneKey,
    pub(crate) options: SendOptions,
    pub(crate) best_effort: bool,
}

impl Target {
    pub(crate) fn assured(lane_key: LaneKey, options: SendOptions) -> Self {
        Self { lane_key, options, best_effort: false }
    }
}

/// How a message was sent, so that its dead letter can be sent again in the same way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RetryInfo {
    /// The address, which always names its site.
    pub(crate) to: Address,
    pub(crate) constraints: Constraints,
    pub(crate) ttl: Option<Duration>,
}

impl RetryInfo {
    /// For a message that has ended at a queue of `site`, and so has no route left to take.
    pub(crate) fn local(site: &SiteName, queue: &QueueName, ttl: Option<Duration>) -> Self {
        Self { to: Address::new(queue.clone(), Some(site.clone())), constraints: Constraints::default(), ttl }
    }
}
