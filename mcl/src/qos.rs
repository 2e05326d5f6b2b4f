//! What a message asks of the sites that carry it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_routing::{NameError, SiteName, at_most};

use crate::limits::{KEY, LONGEST_TIME, ROUTE_SITES};
use crate::{Address, ContractName, Invalid, Recipients};

/// How urgent a message is. A more urgent one overtakes on every link and in the queue.
///
/// There will never be more than these five.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Priority {
    /// Bulk that can wait for everything else.
    VeryLow,
    /// Less urgent than usual.
    Low,
    /// The default.
    #[default]
    Normal,
    /// More urgent than usual.
    High,
    /// Goes first, and may use the room that full sites keep in reserve.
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

    /// The name that commands and JSON use.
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

/// Limits on the way that a message takes. The default has none: it follows the best path of the moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RoutePolicy {
    /// Sites to pass, in this order, by any path between them.
    #[serde(deserialize_with = "at_most::<_, _, ROUTE_SITES>")]
    pub via: Vec<SiteName>,
    /// Sites never to pass.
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
    /// To the caller's site, which keeps it to be polled by the request's id.
    Caller,
    /// To a queue, as a message.
    Queue(Address),
}

/// How hard the mesh tries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Qos {
    /// Kept in memory alone, and dropped wherever the way is down or there is no room.
    BestEffort,
    /// Stored, and delivered once and in order. The default.
    Assured,
    /// Assured, under the contract of this name in the site's config.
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

/// How far a message must have got before its sender is told that it is safe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Ack {
    /// Onto this site's disk.
    #[default]
    Stored,
    /// Onto a second site's disk too.
    Copied,
    /// Into its queue.
    Delivered,
}

/// When a message may first be given to a consumer. It travels at once, and is hidden in its queue until then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Due {
    /// When it is this old.
    After(Duration),
    /// At this time since 1970, by the destination's clock.
    At(Duration),
}

/// Everything about a send but its address and content. What is left unset may be set by the site's rules.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Options {
    /// How urgent the message is. Its reply is as urgent.
    pub priority: Option<Priority>,
    /// How hard the mesh tries.
    pub qos: Option<Qos>,
    /// Which ways it may take.
    pub route: RoutePolicy,
    /// The age after which no consumer starts on it.
    pub ttl: Option<Duration>,
    /// When a consumer may start on it.
    pub due: Option<Due>,
    /// Messages with one key keep their order whatever their priority, and are worked on one at a time.
    pub order_key: Option<String>,
    /// Whether to refuse it if it names a site that is not on the map, or if no queue would get it.
    pub strict: bool,
    /// Makes the message a request.
    pub reply_to: Option<ReplyTo>,
    /// Whether a publication is kept as its topic's value, for later subscriptions.
    pub retain: bool,
    /// Whether a publication drops the older values of its topic that still wait to travel.
    pub supersede: bool,
    /// Whether the sender is going to wait until it is [delivered](Ack::Delivered).
    #[doc(hidden)]
    pub awaited: bool,
    /// Whether a retained publication withdraws its topic's value, and is no message itself.
    #[serde(with = "crate::wire::in_spare")]
    pub clear: bool,
}

impl Options {
    /// Takes from `defaults` what is unset here. A route policy is taken whole, or not at all.
    pub fn or(&mut self, defaults: &Self) {
        self.priority = self.priority.or(defaults.priority);
        self.qos = self.qos.take().or_else(|| defaults.qos.clone());
        self.ttl = self.ttl.or(defaults.ttl);
        self.strict |= defaults.strict;
        if self.route == RoutePolicy::default() {
            self.route = defaults.route.clone();
        }
    }

    /// Checks that the options suit the kind of recipients.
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
        let needs_a_disk = self.due.is_some() || self.order_key.is_some() || self.reply_to.is_some();
        if self.qos == Some(Qos::BestEffort) && needs_a_disk {
            return Err(Invalid::BestEffort);
        }
        Ok(())
    }
}

/// Checks an order key or a dedup id.
#[doc(hidden)]
pub fn check_key(key: &str) -> Result<(), Invalid> {
    (1..=KEY).contains(&key.len()).then_some(()).ok_or(Invalid::Key)
}
