//! A subscription that lasts as long as the config has it.

use serde::{Deserialize, Serialize};
use waypost_mcl::{Pattern, QueueName, Subscription};

use crate::core::Settings;
use crate::filter::Filter;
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
        let (queue, fault) =
            (settings.resolve(&self.queue), |why: String| Err(Fault::new(why).within("queue")));
        if queue.is_temporary() || queue.group().is_some() {
            return fault("only a consumer makes such a queue; name a plain queue or a stream".into());
        }
        if !settings.auto_create && settings.queue(queue).is_none() {
            return fault(format!(
                "with auto_create off there is no such queue; add a [queue.{queue}] table"
            ));
        }
        let filter = self.filter.as_deref().map(str::parse::<Filter>).transpose();
        filter.map(drop).map_err(|bad| Fault::new(bad).within("where"))
    }

    pub(super) fn settings(&self) -> Subscription {
        Subscription::new(self.queue.clone(), self.pattern.clone(), self.filter.clone())
    }
}
