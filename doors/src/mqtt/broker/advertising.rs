//! Keeps the door's queue subscribed to what the clients want, and damps the changes.
//!
//! A pattern is added at once, before its client is answered. It is removed only after two sweeps have found it unneeded,
//! so a client that comes and goes costs the mesh nothing.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use waypost_config::MqttConfig;
use waypost_mcl::{Client, Error, Pattern};

use super::clients::Broker;
use super::merging::{Advertised, Merged};
use crate::mqtt::feed;

const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// How long a new pattern waits for the retained values of other sites, so that its client gets only the newest.
const SETTLING: Duration = Duration::from_millis(500);

impl Advertised {
    pub(super) async fn load(&mut self, client: &Client) -> Result<(), Error> {
        feed::subscriptions(client, &MqttConfig::queue())
            .await?
            .into_iter()
            .for_each(|it| self.patterns.insert(it));
        Ok(())
    }

    /// Makes sure that some pattern covers this one. Returns when its retained values should be looked up.
    pub(super) async fn cover(&mut self, client: &Client, pattern: &Pattern) -> Result<Instant, Error> {
        let now = Instant::now();
        if let Some(time) =
            self.patterns.covering(pattern).map(|it| *self.settling.get(it).unwrap_or(&now)).min()
        {
            return Ok(time);
        }
        let wider = self.patterns.widened(pattern);
        self.add(client, wider.clone()).await?;
        let is_linked = client.links().await?.iter().any(|link| link.why.is_none());
        let settled = Instant::now() + if is_linked { SETTLING } else { Duration::ZERO };
        self.settling.insert(wider, settled);
        Ok(settled)
    }

    async fn add(&mut self, client: &Client, pattern: Pattern) -> Result<(), Error> {
        client.add_subscription(&pattern, MqttConfig::queue(), None).await?;
        self.patterns.insert(pattern);
        Ok(())
    }

    async fn sweep(&mut self, client: &Client, wanted: &Merged) -> Result<(), Error> {
        self.settling.retain(|_, time| *time > Instant::now());
        // An operator may have removed subscriptions, or deleted the queue.
        self.patterns = Merged::default();
        self.load(client).await?;
        for pattern in Vec::from_iter(wanted.all.difference(&self.patterns.all).cloned()) {
            self.add(client, pattern).await?;
        }
        let unneeded = BTreeSet::from_iter(self.patterns.all.difference(&wanted.all).cloned());
        for pattern in Vec::from_iter(unneeded.intersection(&self.unneeded).cloned()) {
            client.remove_subscription(&pattern, MqttConfig::queue(), None).await?;
            self.patterns.remove(&pattern);
        }
        self.unneeded = unneeded;
        Ok(())
    }
}

pub(super) async fn sweep(broker: &Broker) -> Infallible {
    let mut wanted = Merged::default();
    loop {
        sleep(SWEEP_INTERVAL).await;
        // A client holds this lock until its subscription is listed, so none is missed here.
        let mut advertised = broker.advertised.lock().await;
        if let Some(patterns) = broker.shared().subscribers.sweep() {
            wanted = Merged::of(patterns.into_iter());
        }
        if let Err(error) = advertised.sweep(&broker.client, &wanted).await {
            tracing::warn!("{} cannot update its subscriptions: {error}", broker.health.door());
        }
    }
}
