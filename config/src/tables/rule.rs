//! The `[[rule]]` table, which sets options on the messages for some addresses or redirects them.

use std::fmt;
use std::num::NonZeroU8;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use waypost_mcl::limits::QUEUE_NAME;
use waypost_mcl::{ContractName, Invalid, NameError, Options, Priority, Qos, QueueName, SiteName};

use super::contract::{Contracts, check_known};
use super::units::Period;
use crate::settings::Rule;
use crate::text::Fault;

/// A `[[rule]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [[rule]], with two brackets")]
pub struct RuleConfig {
    /// The addresses that the rule applies to.
    #[serde(rename = "match")]
    pub pattern: Pattern,
    /// The priority of the messages.
    pub priority: Option<Priority>,
    /// The time to live of the messages.
    pub ttl: Option<Period>,
    /// `best-effort`, `assured`, or the name of a contract.
    pub qos: Option<ContractName>,
    /// The sites that the messages must pass through, in this order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub via: Vec<SiteName>,
    /// The sites that the messages must not pass through.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub avoid: Vec<SiteName>,
    /// The most links that a message may cross.
    pub max_hops: Option<NonZeroU8>,
    /// The address to which the messages are redirected.
    pub to: Option<NewAddress>,
}

impl RuleConfig {
    fn options(&self) -> Options {
        let mut options = Options::default();
        options.priority = self.priority;
        options.ttl = self.ttl.map(Period::get);
        options.qos = self.qos.as_ref().map(|name| name.as_str().parse().expect("every name is a QoS"));
        options.route.via.clone_from(&self.via);
        options.route.avoid.clone_from(&self.avoid);
        options.route.max_hops = self.max_hops.map(NonZeroU8::get);
        options
    }

    /// Checks the rule. `here` is the site that the config is for, if that is known.
    pub(super) fn check(&self, here: Option<&SiteName>, contracts: &Contracts) -> Result<(), Fault> {
        let options = self.options();
        if options == Options::default() && self.to.is_none() {
            return Err(Fault::new(
                "the rule sets nothing; add priority, ttl, qos, via, avoid, max_hops or to",
            ));
        }
        if let Some(Qos::Contract(name)) = &options.qos {
            check_known(name, contracts).map_err(|message| Fault::new(message).within("qos"))?;
        }
        if options.route == Default::default() {
            return Ok(());
        }
        let destination = match self.to.as_ref().map_or(&NewSite::Same, |to| &to.site) {
            NewSite::Same => self.pattern.site.parse().ok(),
            NewSite::Named(site) => Some(site.clone()),
            NewSite::This => return Err(Fault::new(Invalid::RouteToSelf).within("to")),
        };
        if let Some(here) = here {
            if destination.as_ref() == Some(here) {
                return Err(Fault::new(Invalid::RouteToSelf));
            }
            if self.avoid.contains(here) {
                return Err(Fault::new(Invalid::AvoidsItsOwnRoute(here.clone())).within("avoid"));
            }
        }
        options.route.check(destination.as_ref()).map_err(|invalid| match invalid {
            Invalid::AvoidsItsOwnRoute(_) => Fault::new(invalid).within("avoid"),
            Invalid::TooFewHops { .. } => Fault::new(invalid).within("max_hops"),
            _ => Fault::new(invalid),
        })
    }

    pub(super) fn settings(&self, here: &SiteName) -> Rule {
        let site = self.to.as_ref().and_then(|to| match &to.site {
            NewSite::Same => None,
            NewSite::This => Some(here.clone()),
            NewSite::Named(site) => Some(site.clone()),
        });
        let queue = self.to.as_ref().and_then(|to| to.queue.clone());
        Rule { pattern: self.pattern.clone().into(), options: self.options(), queue, site }
    }
}

/// A rule's `match`: `QUEUE@SITE`, in which `*` stands for any text and `?` for one character. A bare `QUEUE` matches
/// at any site.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    queue: String,
    site: String,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = waypost_routing::fold(&text);
        let (queue, site) = lower.split_once('@').unwrap_or((&lower, "*"));
        // A part is valid if replacing each wildcard with a digit gives a valid name.
        let check =
            |part: &str, limit| waypost_routing::canonical_name(&part.replace(['*', '?'], "0"), limit);
        let checked = check(queue, QUEUE_NAME).and(check(site, SiteName::MAX_LEN));
        checked.map_err(|cause| {
            format!("{text:?} is not a pattern such as \"orders-*@hq\", because one part is not a valid name: {cause}")
        })?;
        Ok(Self { queue: queue.to_owned(), site: site.to_owned() })
    }
}

impl From<Pattern> for String {
    fn from(Pattern { queue, site }: Pattern) -> Self {
        format!("{queue}@{site}")
    }
}

/// A rule's `to`: `QUEUE@SITE`, or `QUEUE` at this site. A `*` keeps that part of the sender's address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NewAddress {
    queue: Option<QueueName>,
    site: NewSite,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum NewSite {
    Same,
    This,
    Named(SiteName),
}

impl TryFrom<String> for NewAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        fn part<T: FromStr<Err = NameError>>(part: &str) -> Result<Option<T>, String> {
            (part != "*").then(|| part.parse()).transpose().map_err(|cause| {
                format!(
                    "{part:?} is not a valid name: {cause}; write QUEUE@SITE, with * for a part that stays"
                )
            })
        }
        let (queue, site) = match text.split_once('@') {
            Some(("*", "*")) => return Err("\"*@*\" changes nothing; name a queue or a site".into()),
            Some((queue, site)) => (queue, part(site)?.map_or(NewSite::Same, NewSite::Named)),
            None => (&*text, NewSite::This),
        };
        Ok(Self { queue: part(queue)?, site })
    }
}

impl fmt::Display for NewAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.queue.as_ref().map_or("*", QueueName::as_str))?;
        match &self.site {
            NewSite::Same => f.write_str("@*"),
            NewSite::This => Ok(()),
            NewSite::Named(site) => write!(f, "@{site}"),
        }
    }
}

impl From<NewAddress> for String {
    fn from(address: NewAddress) -> Self {
        address.to_string()
    }
}
