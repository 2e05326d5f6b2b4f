//! Default send options for a connection, chosen by address. They are applied just before each send is validated.

use std::sync::PoisonError;
use std::time::Duration;

use wildmatch::WildMatch;

use super::Client;
use crate::{Options, Priority, Qos, Recipients, SiteName};

/// Default options for sends to matching addresses. See [`Client::add_defaults`].
#[derive(Clone, Debug)]
#[must_use = "nothing changes until this is given to `Client::add_defaults`"]
pub struct Defaults {
    pattern: WildMatch,
    options: Options,
}

impl Defaults {
    /// Starts a set of defaults for every address and topic.
    pub fn all() -> Self {
        Self::to("*")
    }

    /// Starts a set of defaults for the addresses that match a `QUEUE@SITE` pattern.
    ///
    /// `*` matches any text and `?` matches one character. A pattern with no `@` matches queues at every site, and
    /// topics too. An address with several sites is matched as text, such as `orders@east,west` or `orders@all`.
    pub fn to(pattern: &str) -> Self {
        let any_site = if pattern.contains('@') { "" } else { "@*" };
        Self {
            pattern: WildMatch::new(&(waypost_routing::fold(pattern) + any_site)),
            options: Options::default(),
        }
    }

    /// Sets the default for [`Sending::priority`](crate::Sending::priority).
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = Some(priority);
        self
    }

    /// Sets the default for [`Sending::qos`](crate::Sending::qos).
    pub fn qos(mut self, qos: Qos) -> Self {
        self.options.qos = Some(qos);
        self
    }

    /// Sets the default for [`Sending::ttl`](crate::Sending::ttl).
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.options.ttl = Some(ttl);
        self
    }

    /// Makes matching sends [strict](crate::Sending::strict).
    pub fn strict(mut self) -> Self {
        self.options.strict = true;
        self
    }

    /// Sets the default for [`Sending::via`](crate::Sending::via).
    ///
    /// The three route options (`via`, `avoid` and `max_hops`) apply as a unit: a send that sets any of them takes none
    /// from its defaults.
    pub fn via(mut self, sites: impl IntoIterator<Item = SiteName>) -> Self {
        self.options.route.via = sites.into_iter().collect();
        self
    }

    /// Sets the default for [`Sending::avoid`](crate::Sending::avoid).
    pub fn avoid(mut self, sites: impl IntoIterator<Item = SiteName>) -> Self {
        self.options.route.avoid = sites.into_iter().collect();
        self
    }

    /// Sets the default for [`Sending::max_hops`](crate::Sending::max_hops).
    pub fn max_hops(mut self, hops: u8) -> Self {
        self.options.route.max_hops = Some(hops);
        self
    }

    /// Replaces all the options.
    #[doc(hidden)]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }
}

impl Client {
    /// Adds default options for later sends on this client and all its clones.
    ///
    /// A send's own options take precedence, then the defaults in the order in which they were added, and last the
    /// rules in the site's config. A send cannot turn off a default that is strict.
    pub fn add_defaults(&self, defaults: Defaults) {
        self.0.defaults.write().unwrap_or_else(PoisonError::into_inner).push(defaults);
    }

    pub(super) fn apply_defaults(&self, to: &Recipients, options: &mut Options) {
        let here = self.site();
        let is_here = matches!(to, Recipients::One(to) if to.site().is_none_or(|site| *site == here));
        let text = || match to {
            Recipients::One(to) if is_here => format!("{}@{here}", to.queue()),
            Recipients::Subscribers(topic) => format!("{topic}@"),
            _ => to.to_string(),
        };
        let (own_route, own_ttl, own_qos) = (options.route.clone(), options.ttl, options.qos.clone());
        for defaults in self.0.defaults.read().unwrap_or_else(PoisonError::into_inner).iter() {
            if defaults.pattern.matches(&text()) {
                options.or(&defaults.options);
            }
        }
        // The agent refuses route options on a message for its own site, so such a message takes no default route.
        if is_here {
            options.route = own_route;
        }
        // Clearing a retained value never expires, and is always assured.
        if options.clear {
            (options.ttl, options.qos) = (own_ttl, own_qos);
        }
    }
}
