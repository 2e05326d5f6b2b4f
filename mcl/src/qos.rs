//! The options of a send: priority, quality of service, route, timing and reply address.
//!
//! The client and the agent validate them with the same functions. The agent's core is what honours them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_routing::{NameError, SiteName, at_most};

use crate::limits::{KEY, LONGEST_TIME, ROUTE_SITES};
use crate::{Address, ContractName, Invalid, Recipients};

/// How urgent a message is.
///
/// A more urgent message overtakes others on every link and in its queue, but never an earlier message with the same
/// order key. Waiting messages age, so no priority starves.
///
/// There will never be more than these five priorities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Priority {
    /// For bulk traffic that can wait for everything else.
    VeryLow,
    /// Less urgent than usual.
    Low,
    /// The default.
    #[default]
    Normal,
    /// More urgent than usual.
    High,
    /// The most urgent. It may also use the space that a full site keeps in reserve.
    VeryHigh,
}

impl Priority {
    /// Every priority, the least urgent first.
    pub const ALL: [Self; 5] = [Self::VeryLow, Self::Low, Self::Normal, Self::High, Self::VeryHigh];

    /// This priority's index in [`ALL`](Self::ALL).
    #[doc(hidden)]
    pub fn level(self) -> usize {
        self as usize
    }

    /// The priority as it is written in commands and JSON, such as `very-high`.
    pub fn as_str(self) -> &'static str {
        ["very-low", "low", "normal", "high", "very-high"][self.level()]
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Priority {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let named = |priority: &Self| priority.as_str().eq_ignore_ascii_case(text);
        Self::ALL.into_iter().find(named).ok_or(Invalid::Priority)
    }
}

/// Constraints on a message's path. By default there are none, and the message follows the current best path.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoutePolicy {
    /// Sites that the message must pass, in this order, by any path between them.
    #[serde(deserialize_with = "at_most::<_, _, ROUTE_SITES>")]
    pub via: Vec<SiteName>,
    /// Sites that the message must not pass.
    #[serde(deserialize_with = "at_most::<_, _, ROUTE_SITES>")]
    pub avoid: Vec<SiteName>,
    /// The most links to cross. The message waits for a path that is short enough.
    pub max_hops: Option<u8>,
}

impl RoutePolicy {
    /// Checks that some path to `destination` could obey this policy.
    pub fn check(&self, destination: Option<&SiteName>) -> Result<(), Invalid> {
        if self.via.len().max(self.avoid.len()) > ROUTE_SITES {
            return Err(Invalid::RouteTooLong);
        }
        if let Some(site) = self.via.iter().chain(destination).find(|site| self.avoid.contains(site)) {
            return Err(Invalid::AvoidsItsOwnRoute(site.clone()));
        }
        let mut stops: Vec<_> = self.via.iter().chain(destination).collect();
        stops.dedup();
        match self.max_hops {
            Some(hops) if usize::from(hops) < stops.len() => Err(Invalid::TooFewHops { needed: stops.len() }),
            _ => Ok(()),
        }
    }
}

/// Where the outcome of a request goes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReplyTo {
    /// To the caller's site, which stores the outcome until it is [polled](crate::Poller).
    Caller,
    /// To this queue, as a message with an [`Outcome`](crate::Outcome).
    Queue(Address),
}

/// The quality of service: what the mesh guarantees about a message's delivery.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Qos {
    /// Delivered at most once. The message is kept only in memory, and is dropped wherever the path is down or there is
    /// no space.
    ///
    /// It cannot be a request, be delayed or confirmed, be part of a transaction, or have an order key, a dedup id or a
    /// large body.
    BestEffort,
    /// Stored on disk, and delivered to its queue once and in order. This is the default.
    Assured,
    /// Assured, and subject to the delay targets of the contract with this name in the site's config.
    Contract(ContractName),
}

impl FromStr for Qos {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let name: ContractName = text.parse()?;
        Ok(match name.as_str() {
            "best-effort" => Self::BestEffort,
            "assured" => Self::Assured,
            _ => Self::Contract(name),
        })
    }
}

/// How far a message must get before its send returns. See [`Sending::ack`](crate::Sending::ack).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ack {
    /// The message is on this site's disk. This is the default, and needs no link.
    #[default]
    Stored,
    /// The message is also on a second site's disk. This is invalid for a message to a local queue.
    Copied,
    /// The message has entered its queue. A consumer may not have received it yet.
    Delivered,
}

impl FromStr for Ack {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.to_ascii_lowercase().as_str() {
            "stored" => Ok(Self::Stored),
            "copied" => Ok(Self::Copied),
            "delivered" => Ok(Self::Delivered),
            _ => Err(Invalid::AckLevel),
        }
    }
}

/// When a message may first be given to a consumer. The message travels at once, and is hidden in its queue until then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Due {
    /// When the message is this old.
    After(Duration),
    /// At this time since 1970, by the destination's clock.
    At(Duration),
}

/// Everything about a send except its recipients and content. The site's rules may fill in what is unset.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// The priority of the message, and of its reply.
    pub priority: Option<Priority>,
    /// The quality of service.
    pub qos: Option<Qos>,
    /// Constraints on the path.
    pub route: RoutePolicy,
    /// The time to live: the age after which no consumer may start on the message.
    pub ttl: Option<Duration>,
    /// When a consumer may first receive the message.
    pub due: Option<Due>,
    /// Messages with the same key stay in order whatever their priorities, and are delivered one at a time.
    pub order_key: Option<String>,
    /// Whether to refuse the message if it names a site that is not on the map, or if no queue would get it.
    pub strict: bool,
    /// Where the outcome goes. Setting this makes the message a request.
    pub reply_to: Option<ReplyTo>,
    /// Whether a publication is retained as its topic's value, for later subscribers.
    pub retain: bool,
    /// Whether a publication drops the older values of its topic that are still waiting to be forwarded.
    pub supersede: bool,
    /// Whether the sender will wait until the message is [delivered](Ack::Delivered), so the receipt should come at
    /// once.
    #[doc(hidden)]
    pub awaited: bool,
    /// Whether this retained publication clears its topic's value, instead of being delivered.
    #[serde(with = "crate::wire::in_spare")]
    pub clear: bool,
}

impl Options {
    /// Fills in the unset options from `defaults`. The route policy is copied whole, and only if this one is empty.
    pub fn or(&mut self, defaults: &Self) {
        self.priority = self.priority.or(defaults.priority);
        self.qos = self.qos.take().or_else(|| defaults.qos.clone());
        self.ttl = self.ttl.or(defaults.ttl);
        self.strict |= defaults.strict;
        if self.route == RoutePolicy::default() {
            self.route = defaults.route.clone();
        }
    }

    /// As [`check`](Self::check), and also checks that the options suit this kind of recipients.
    #[doc(hidden)]
    pub fn check_for(&self, to: &Recipients) -> Result<(), Invalid> {
        let is_plain = self.reply_to.is_none() && self.qos != Some(Qos::BestEffort);
        if (self.retain || self.supersede) && !(is_plain && matches!(to, Recipients::Subscribers(_))) {
            return Err(Invalid::NotAValue);
        }
        let is_for_a_message = self.ttl.is_some() || self.due.is_some() || self.order_key.is_some();
        if self.clear && (!self.retain || is_for_a_message) {
            return Err(Invalid::Clear);
        }
        if self.reply_to == Some(ReplyTo::Caller) && to.are_several() {
            return Err(Invalid::CallToSeveral);
        }
        self.check(if let Recipients::One(address) = to { address.site() } else { None })
    }

    /// Checks that the options are within their limits, and do not contradict each other.
    pub fn check(&self, destination: Option<&SiteName>) -> Result<(), Invalid> {
        self.route.check(destination)?;
        let delay = if let Some(Due::After(delay)) = self.due { Some(delay) } else { None };
        if self.ttl == Some(Duration::ZERO) || self.ttl.max(delay) > Some(LONGEST_TIME) {
            return Err(Invalid::Time);
        }
        if delay.is_some() && self.ttl.is_some() && delay >= self.ttl {
            return Err(Invalid::DueAfterExpiry);
        }
        self.order_key.as_deref().map_or(Ok(()), check_key)?;
        let needs_storing = self.due.is_some() || self.order_key.is_some() || self.reply_to.is_some();
        if self.qos == Some(Qos::BestEffort) && needs_storing {
            return Err(Invalid::BestEffort);
        }
        Ok(())
    }
}

/// Checks the length of an order key or a dedup id.
#[doc(hidden)]
pub fn check_key(key: &str) -> Result<(), Invalid> {
    (1..=KEY).contains(&key.len()).then_some(()).ok_or(Invalid::Key)
}
