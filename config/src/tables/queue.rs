//! The `[queue.NAME]` tables, which set a queue's limits and options or make its name an alias.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Serialize};
use waypost_mcl::{NameError, QueueName, SiteName};

use super::permission::{SitePattern, sites};
use super::units::Size;
use super::{Config, RetentionConfig};
use crate::settings::{QueueSettings, SESSION_QUEUES, Settings};
use crate::text::Fault;

/// The most queue patterns. The name of each new queue is matched against all of them.
const PATTERNS: usize = 1000;

const RESERVED: &str =
    "names that start with \"waypost.admin.\" are reserved for admin sites; use another name";

/// The name of a `[queue.NAME]` table: a queue's name, or a pattern in which `*` stands for any text and `?` for one
/// character.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct QueuePattern(String);

impl TryFrom<String> for QueuePattern {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        // A pattern is valid if replacing each wildcard with a digit gives a valid name.
        if text.replace(['*', '?'], "0").parse::<QueueName>()?.group().is_some() {
            return Err(NameError::Character('~'));
        }
        Ok(Self(
            text.parse().map_or_else(|_| waypost_routing::fold(&text), |name: QueueName| name.to_string()),
        ))
    }
}

impl QueuePattern {
    /// The queue's name, if this has no wildcards.
    fn exact(&self) -> Option<QueueName> {
        self.0.parse().ok()
    }
}

impl fmt::Display for QueuePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A `[queue.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [queue.NAME] table")]
pub struct QueueConfig {
    /// The most messages in the queue.
    pub max_messages: Option<NonZeroU64>,
    /// The most bytes in the queue.
    pub max_bytes: Option<Size>,
    /// What happens at either limit, and when the queue has used up its quota of the site's space.
    pub when_full: Option<WhenFull>,
    /// The number of failed deliveries after which a message becomes a dead letter.
    pub max_attempts: Option<NonZeroU32>,
    /// If set, the queue is a stream: it keeps its messages, and each consumer group reads all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention: Option<RetentionConfig>,
    /// Whether the site offers the queue to the mesh as a service.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub service: bool,
    /// The sites whose messages the queue accepts. This site is included only if a pattern matches it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_from: Option<Vec<SitePattern>>,
    /// The other sites to whose queue of this name this site may send.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_to: Option<Vec<SitePattern>>,
    /// Whether each delivery goes in the audit log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit: Option<bool>,
    /// The queue at this site of which the table's name is an alias.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<QueueName>,
}

/// What a full queue does with a new message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenFull {
    /// Refuse the new message, which pushes back on its sender.
    Refuse,
    /// Drop the oldest message to make space.
    DropOldest,
}

impl QueueConfig {
    pub(super) fn check(&self, name: &QueuePattern, config: &Config) -> Result<(), Fault> {
        if name.exact().iter().chain(&self.alias).any(QueueName::is_for_admins) {
            return Err(Fault::new(RESERVED));
        }
        if self.when_full == Some(WhenFull::Refuse) && self.max_messages.is_none() && self.max_bytes.is_none()
        {
            let message = "when_full has no effect on a queue without a limit; add max_messages or max_bytes";
            return Err(Fault::new(message).within("when_full"));
        }
        self.check_retention(name, config).map_err(|message| Fault::new(message).within("retention"))?;
        let is_permanent = name.exact().is_some_and(|name| !name.is_temporary());
        if self.service && !is_permanent {
            let message = "a service must be a single permanent queue; use a name with no *, ? or leading _";
            return Err(Fault::new(message).within("service"));
        }
        let Some(target) = &self.alias else { return Ok(()) };
        let message = if !is_permanent || target.is_temporary() || target.group().is_some() {
            "an alias and its target must each be a single permanent queue; use no *, ?, ~ or leading _"
                .to_owned()
        } else if config.queues.get(&QueuePattern(target.to_string())).is_some_and(|it| it.alias.is_some()) {
            format!("\"{target}\" is an alias itself; name a queue")
        } else if *self != (Self { alias: self.alias.clone(), ..Self::default() }) {
            format!("an alias has no settings of its own; move them to [queue.{target}]")
        } else {
            return Ok(());
        };
        Err(Fault::new(message).within("alias"))
    }

    fn check_retention(&self, name: &QueuePattern, config: &Config) -> Result<(), &'static str> {
        let Some(retention) = self.retention.map(RetentionConfig::get) else { return Ok(()) };
        if name.0.starts_with('_') {
            Err(
                "a temporary queue ends with its consumer, and cannot be a stream; use a name with no leading _",
            )
        } else if self.max_messages.is_some() || self.max_bytes.is_some() || self.when_full.is_some() {
            Err("a stream is limited by its retention alone; remove max_messages, max_bytes and when_full")
        } else if retention
            .bytes
            .zip(config.max_bytes)
            .is_some_and(|(kept, max_bytes)| kept >= max_bytes.bytes() / 2)
        {
            Err(
                "a queue may use at most half of max_bytes, so this stream would fill up; lower its retention",
            )
        } else {
            Ok(())
        }
    }

    fn settings(&self) -> QueueSettings {
        QueueSettings {
            max_messages: self.max_messages.map(NonZeroU64::get),
            max_bytes: self.max_bytes.map(Size::bytes),
            drops_oldest: self.when_full == Some(WhenFull::DropOldest),
            max_attempts: self.max_attempts.map(NonZeroU32::get),
            service: self.service,
            allow_from: sites(self.allow_from.as_ref()),
            allow_to: sites(self.allow_to.as_ref()),
            audit: self.audit,
            retention: self.retention.map(RetentionConfig::get),
        }
    }
}

/// Checks that the `queue` key of a subscription or a door names a permanent queue that exists or can be created.
pub(super) fn check_permanent(queue: &QueueName, settings: &Settings) -> Result<(), Fault> {
    let queue = settings.resolve(queue);
    let why = if queue.is_for_admins() {
        RESERVED.into()
    } else if queue.is_temporary() || queue.group().is_some() {
        "temporary queues and consumer groups are created only by consumers; name a plain queue or a stream"
            .into()
    } else if !settings.auto_create && settings.queue(queue).is_none() {
        format!("with auto_create off there is no such queue; add a [queue.{queue}] table")
    } else {
        return Ok(());
    };
    Err(Fault::new(why).within("queue"))
}

pub(super) fn check_count(tables: &BTreeMap<QueuePattern, QueueConfig>) -> Result<(), Fault> {
    tables.keys().filter(|name| name.exact().is_none()).nth(PATTERNS).map_or(Ok(()), |name| {
        Err(Fault::new(format!("a site may have at most {PATTERNS} queue patterns; merge some")).within(name))
    })
}

/// The table for the queues whose names begin with `start`, which is added if it is missing.
pub(super) fn add_pattern<'a>(
    tables: &'a mut BTreeMap<QueuePattern, QueueConfig>,
    start: &str,
) -> &'a mut QueueConfig {
    tables.entry(QueuePattern(format!("{start}*"))).or_default()
}

/// Adds the tables for a door's own queues, whose names begin with `start`, and for the queues of its sessions. They exist
/// whatever `auto_create` says, and a lost connection is never their messages' fault.
pub(super) fn add_for_doors(tables: &mut BTreeMap<QueuePattern, QueueConfig>, start: &str, site: &SiteName) {
    for start in [start, SESSION_QUEUES] {
        let table = add_pattern(tables, start);
        table.max_attempts.get_or_insert(NonZeroU32::MAX);
        if start == SESSION_QUEUES {
            table.allow_from = Some(vec![SitePattern(site.to_string())]);
        }
    }
}

/// Copies the queues, patterns and aliases of `tables` into `settings`.
pub(super) fn apply(tables: &BTreeMap<QueuePattern, QueueConfig>, settings: &mut Settings) {
    for (name, table) in tables {
        match (name.exact(), &table.alias) {
            (Some(name), Some(target)) => drop(settings.aliases.insert(name, target.clone())),
            (Some(name), None) => drop(settings.queues.insert(name, table.settings())),
            (None, _) => settings.queue_patterns.push((name.to_string(), table.settings())),
        }
    }
    // Put the most specific pattern first: the one with the most literal characters, and then the fewest stars.
    settings.queue_patterns.sort_by_key(|(pattern, _)| {
        (Reverse(pattern.len() - pattern.matches(['*', '?']).count()), pattern.matches('*').count())
    });
    // The target of an alias exists even without a table of its own, which matters when `auto_create` is off.
    for target in tables.values().filter_map(|table| table.alias.as_ref()) {
        if settings.queue(target).is_none() {
            settings.queues.insert(target.clone(), QueueSettings::default());
        }
    }
}
