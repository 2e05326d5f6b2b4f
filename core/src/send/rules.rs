//! The site's `[[rule]]` tables, which give defaults to the messages for some addresses and may redirect them.
//!
//! The sender's own options come first, and then those of each matching rule in order. A plan applies the rules once
//! for each address.

use waypost_config::settings::Settings;
use waypost_mcl::limits::LONGEST_TIME;
use waypost_mcl::{Address, Due, Invalid, Options, Qos, RoutePolicy};
use wildmatch::WildMatch;

use crate::model::Result;
use crate::txn::Txn;

/// The compiled address pattern of each of the site's rules, in the order of the settings.
pub(crate) struct Rules(Vec<WildMatch>);

impl Rules {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self(settings.rule_patterns())
    }

    /// Applies the rules to the address and options that a sender asked for. The resulting address names its site.
    pub(super) fn apply(
        &self,
        tx: &Txn,
        to: &Address,
        asked: &Options,
        must_be_stored: bool,
    ) -> (Address, Options) {
        let (mut options, mut queue, mut site) = (asked.clone(), None, None);
        let text = if self.0.is_empty() { String::new() } else { to.to_string() };
        for (_, rule) in self.0.iter().zip(&tx.settings.rules).filter(|(pattern, _)| pattern.matches(&text)) {
            options.or(&rule.options);
            queue = queue.or(rule.queue.as_ref());
            site = site.or(rule.site.as_ref());
        }
        let site = site.or(to.site()).unwrap_or(&tx.site);
        // A rule is written for many messages, so a part of it that cannot apply to this one is left out, not refused.
        if *site == tx.site {
            options.route = asked.route.clone();
        }
        let must_be_stored = must_be_stored || options.check(None) == Err(Invalid::BestEffort);
        if asked.qos.is_none() && options.qos == Some(Qos::BestEffort) && must_be_stored {
            options.qos = None;
        }
        (Address::new(queue.unwrap_or(to.queue()).clone(), Some(site.clone())), options)
    }
}

/// Checks the options of a message, once the rules have been applied to them.
pub(super) fn check(tx: &Txn, to: &Address, options: &Options) -> Result<(), Invalid> {
    if to.site() == Some(&tx.site) && options.route != RoutePolicy::default() {
        return Err(Invalid::RouteToSelf);
    }
    options.check(to.site())?;
    if options.route.avoid.contains(&tx.site) {
        return Err(Invalid::AvoidsItsOwnRoute(tx.site.clone()));
    }
    let Some(Due::At(date)) = options.due else { return Ok(()) };
    match date.saturating_sub(tx.date()) {
        delay if delay > LONGEST_TIME => Err(Invalid::Time),
        delay if options.ttl.is_some_and(|ttl| delay >= ttl) => Err(Invalid::DueAfterExpiry),
        _ => Ok(()),
    }
}
