//! The `[[subscription]]` table: a subscription that exists for as long as it is in the config.

use serde::{Deserialize, Serialize};
use waypost_mcl::{Pattern, QueueName, Subscription};

use super::queue::check_permanent;
use crate::filter::Filter;
use crate::settings::Settings;
use crate::text::Fault;

/// A `[[subscription]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[subscription]] table")]
pub struct SubscriptionConfig {
    /// The topics to subscribe to.
    pub pattern: Pattern,
    /// The queue that receives the publications.
    pub queue: QueueName,
    /// A filter that a publication must also match.
    #[serde(rename = "where")]
    pub filter: Option<String>,
}

impl SubscriptionConfig {
    pub(super) fn check(&self, settings: &Settings) -> Result<(), Fault> {
        check_permanent(&self.queue, settings)?;
        let filter = self.filter.as_deref().map(str::parse::<Filter>).transpose();
        filter.map(drop).map_err(|bad| Fault::new(bad).within("where"))
    }

    pub(super) fn settings(&self) -> Subscription {
        Subscription::new(self.queue.clone(), self.pattern.clone(), self.filter.clone())
    }
}
