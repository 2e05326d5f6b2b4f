//! Publishes this site's events on the `waypost.*` topics, if any site subscribes to them.
//!
//! An event never waits: a subscriber that has no space misses it, and each kind of event has a limited rate.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use waypost_mcl::{Content, Options};
use waypost_routing::Time;

use super::broker::Broker;
use super::plan::Plan;
use crate::mesh::Mesh;
use crate::model::{Event, Result};
use crate::txn::Txn;

/// The most events of one kind in a period. The next event that is published says how many were left out.
const MAX_PER_PERIOD: u32 = 1000;
const PERIOD: Duration = Duration::from_secs(60);

/// The events of one kind in the present period.
#[derive(Default)]
struct Rate {
    /// When the period ends.
    until: Time,
    used: u32,
    /// How many events have been left out since the last one that was published.
    missed: u64,
    /// The full queues that have been reported. Each is reported once, though it fills again after every message.
    reported: Vec<Value>,
}

/// The rate limits of the kinds of event.
#[derive(Default)]
pub(crate) struct Events(BTreeMap<Event, Rate>);

impl Events {
    /// Publishes an event to the subscribers that have space for it. `details` is a JSON object.
    pub(crate) fn publish(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &mut Broker,
        event: Event,
        mut details: Value,
    ) -> Result<()> {
        let topic = format!("waypost.{}", name(event)).parse().expect("every event has a valid topic");
        if mesh.directory.watchers(&topic).next().is_none() || !self.allow(tx.now, event, &mut details) {
            return Ok(());
        }
        (details["event"], details["site"]) = (name(event).into(), json!(tx.site));
        let content = [Content::new(details.to_string()).with_header("content-type", "application/json")];
        let mut plan = Plan::assured(tx, topic, Options::default());
        let Ok((mut targets, _)) = plan.next(tx, mesh, broker, &content) else { return Ok(()) };
        let sizes = [content[0].full_size()];
        targets.retain(|target| broker.space_for(tx, &mesh.router, &target.lane_key, &sizes).is_ok());
        if !targets.is_empty() {
            let id = broker.issue(tx, 1);
            plan.carry_out(tx, mesh, broker, targets, &id, &content)?;
            tx.request_commit();
        }
        Ok(())
    }

    /// Whether an event is within its rate. If so, the number that were missed before it is added to its details.
    fn allow(&mut self, now: Time, event: Event, details: &mut Value) -> bool {
        let rate = self.0.entry(event).or_default();
        if now >= rate.until {
            *rate = Rate { until: now + PERIOD, missed: rate.missed, ..Rate::default() };
        }
        if rate.reported.contains(details) {
            return false;
        }
        if rate.used == MAX_PER_PERIOD {
            rate.missed += 1;
            return false;
        }
        rate.used += 1;
        rate.reported.extend((event == Event::QueueFull).then(|| details.clone()));
        details["missed"] = std::mem::take(&mut rate.missed).into();
        true
    }
}

fn name(event: Event) -> &'static str {
    match event {
        Event::LinkUp => "link.up",
        Event::LinkDown => "link.down",
        Event::QueueFull => "queue.full",
        Event::DeadLetter => "dead-letter",
        Event::Gap => "gap",
        Event::Cloned => "clone",
        Event::Revoked => "revoked",
    }
}
