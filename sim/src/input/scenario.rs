//! The tables and keys of a scenario file, as serde types.
//!
//! Some values can be validated only against the topology. Those are [`Spanned`], so that a later error can give their
//! line.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer};
use toml::Spanned;
use waypost_config::{Period, Size, WhenFull};
use waypost_mcl::Priority;
use waypost_routing::Window;

use super::error::Flaw;
use super::generate::Shape;
use super::values::{
    Body, Count, Ends, Frequency, Links, Names, Opening, Parsed, Patterns, Rate, Share, Span, Step,
};

/// An optional value.
type Maybe<T> = Option<Parsed<T>>;

/// An optional value with its position in the text.
pub(super) type MaybeSpanned<T> = Option<Spanned<Parsed<T>>>;

/// The keys whose value is a list of tables. A single table is accepted as a list of one.
pub(super) const LISTS: [&str; 4] = ["site", "link", "event", "traffic"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Scenario {
    pub(super) name: Option<String>,
    pub(super) until: Maybe<Duration>,
    pub(super) timetable: Option<bool>,
    pub(super) topology: TopologyTable,
    pub(super) sites: Option<Spanned<SiteTable>>,
    pub(super) site: Vec<Spanned<SiteTable>>,
    pub(super) links: Option<Spanned<LinkTable>>,
    pub(super) link: Vec<Spanned<LinkTable>>,
    pub(super) dead: Option<DeadTable>,
    pub(super) event: Vec<Spanned<EventTable>>,
    pub(super) traffic: Vec<Spanned<TrafficTable>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [topology] table")]
pub(super) struct TopologyTable {
    pub(super) file: Option<Spanned<PathBuf>>,
    pub(super) generator: MaybeSpanned<Shape>,
    pub(super) size: MaybeSpanned<Span<Count>>,
    pub(super) degree: Option<Spanned<f64>>,
    pub(super) branches: MaybeSpanned<Count>,
    pub(super) columns: MaybeSpanned<Count>,
    pub(super) prefix: Option<Spanned<String>>,
    pub(super) hub: Option<Spanned<String>>,
    pub(super) sites: MaybeSpanned<Names>,
    pub(super) links: Vec<Spanned<Parsed<Ends>>>,
    pub(super) leaves: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [sites] or [[site]] table")]
pub(super) struct SiteTable {
    pub(super) name: MaybeSpanned<Names>,
    pub(super) label: Option<String>,
    pub(super) latitude: Option<f64>,
    pub(super) longitude: Option<f64>,
    pub(super) leaf: Option<bool>,
    pub(super) sync: Maybe<Duration>,
    pub(super) max_bytes: Option<Size>,
    pub(super) aging: Option<Period>,
    pub(super) aging_share: Option<waypost_config::Share>,
    pub(super) default_route: MaybeSpanned<Names>,
    pub(super) subscribe: MaybeSpanned<Patterns>,
    pub(super) queue: Option<Queues>,
}

/// The keys of a site's `[queue.NAME]` table that affect a run.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "limits such as queue.traffic.max_messages")]
pub(super) struct QueueLimits {
    pub(super) max_messages: Option<NonZeroU64>,
    pub(super) max_bytes: Option<Size>,
    #[serde(deserialize_with = "in_any_case")]
    pub(super) when_full: Option<WhenFull>,
    pub(super) max_attempts: Option<NonZeroU32>,
}

fn in_any_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<WhenFull>, D::Error> {
    WhenFull::deserialize(String::deserialize(deserializer)?.to_ascii_lowercase().into_deserializer())
        .map(Some)
}

/// The queues that a scenario can set limits on. All traffic goes to one queue, so a limit on any other would have no
/// effect.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "limits such as queue.traffic.max_messages")]
pub(super) struct Queues {
    pub(super) traffic: QueueLimits,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [links] or [[link]] table")]
pub(super) struct LinkTable {
    pub(super) between: MaybeSpanned<Links>,
    pub(super) delay: MaybeSpanned<Duration>,
    pub(super) rate: Maybe<Rate>,
    pub(super) loss: MaybeSpanned<Share>,
    pub(super) cost: Option<NonZeroU32>,
    pub(super) always: Option<Spanned<bool>>,
    pub(super) windows: Maybe<Vec<Window>>,
    pub(super) contacts: Option<Spanned<Vec<Parsed<Opening>>>>,
    pub(super) repeat: Option<Spanned<RepeatTable>>,
    pub(super) outages: Option<Spanned<OutageTable>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { period = \"2h\", open = \"10m\" }")]
pub(super) struct RepeatTable {
    pub(super) period: Parsed<Duration>,
    pub(super) open: Parsed<Duration>,
    pub(super) offset: Maybe<Duration>,
    pub(super) stagger: Maybe<Duration>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { up = \"1h\", down = \"5m\" }")]
pub(super) struct OutageTable {
    pub(super) up: Maybe<Duration>,
    pub(super) down: Maybe<Duration>,
    pub(super) availability: Maybe<Span<Share>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [dead] table")]
pub(super) struct DeadTable {
    pub(super) share: Parsed<Share>,
    pub(super) at: Maybe<Duration>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[event]] table")]
pub(super) struct EventTable {
    pub(super) at: Parsed<Duration>,
    #[serde(rename = "for")]
    pub(super) length: Maybe<Duration>,
    pub(super) crash: MaybeSpanned<Names>,
    pub(super) restart: MaybeSpanned<Names>,
    pub(super) wipe: MaybeSpanned<Names>,
    pub(super) cut: MaybeSpanned<Links>,
    pub(super) mend: MaybeSpanned<Links>,
    pub(super) partition: MaybeSpanned<Names>,
    #[serde(default)]
    pub(super) heal: bool,
    pub(super) clock: MaybeSpanned<Names>,
    pub(super) step: Maybe<Step>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[traffic]] table")]
pub(super) struct TrafficTable {
    pub(super) from: MaybeSpanned<Names>,
    pub(super) to: MaybeSpanned<Names>,
    #[serde(default)]
    pub(super) scatter: bool,
    pub(super) start: Maybe<Duration>,
    pub(super) end: Maybe<Duration>,
    pub(super) count: Option<NonZeroU64>,
    pub(super) every: Maybe<Duration>,
    pub(super) rate: Maybe<Frequency>,
    pub(super) size: Maybe<Span<Body>>,
    pub(super) priority: Maybe<Priority>,
    pub(super) reply: Maybe<Body>,
    pub(super) ttl: Option<Period>,
}

impl Flaw {
    /// An error in a value or table of a scenario.
    pub(super) fn of<T>(value: &Spanned<T>, message: impl ToString) -> Self {
        Self::new(value.span().start, message)
    }
}

/// An optional value, or the default of its type.
pub(super) fn or_default<T: Copy + Default>(value: Maybe<T>) -> T {
    value.map(|Parsed(value)| value).unwrap_or_default()
}
