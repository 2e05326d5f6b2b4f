//! A subscription that lasts as long as the config has it.

use serde::{Deserialize, Serialize};
use waypost_mcl::{Pattern, QueueName, Subscription};

use super::queue::check_lasting;
use crate::filter::Filter;
use crate::settings::Settings;
use crate::text::Fault;

/// A `[[subscription]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[subscription]] table")]
pub struct SubscriptionConfig {
    /// The topics.
    pub pattern: Pattern,
    /// The queue that their publications enter.
    pub queue: QueueName,
    /// What else a publication must meet.
    #[serde(rename = "where")]
    pub filter: Option<String>,
}

impl SubscriptionConfig {
    pub(super) fn check(&self, settings: &Settings) -> Result<(), Fault> {
        check_lasting(&self.queue, settings)?;
        let filter = self.filter.as_deref().map(str::parse::<Filter>).transpose();
        filter.map(drop).map_err(|bad| Fault::new(bad).within("where"))
    }

    pub(super) fn settings(&self) -> Subscription {
        Subscription::new(self.queue.clone(), self.pattern.clone(), self.filter.clone())
    }
}
