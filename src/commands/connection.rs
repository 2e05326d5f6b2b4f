//! The `--timeout` option and the connection handling shared by every command that talks to the agent.

use std::collections::HashSet;
use std::mem::discriminant;
use std::time::Duration;

use waypost_config::units::duration;
use waypost_mcl::{Client, Event};

use super::Target;
use crate::terminal::say;

/// The time that queries get even with a shorter `--timeout`, since they wait for nothing but the agent.
const LEAST_FOR_QUERIES: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Wait {
    /// Give up after waiting this long, such as 500ms, 30s or 2h
    #[arg(long, value_name = "D", value_parser = duration, display_order = 99)]
    pub(super) timeout: Option<Duration>,
}

impl Wait {
    /// Runs queries that together may take as long as the time limit.
    pub(super) async fn within<T>(
        self,
        queries: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let Some(limit) = self.timeout else { return queries.await };
        tokio::time::timeout(limit.max(LEAST_FOR_QUERIES), queries)
            .await
            .or(Err(waypost_mcl::Error::AgentAway))?
    }
    /// Connects to the agent, runs `work`, and closes the connection whether or not `work` succeeds.
    pub(super) async fn connected<T>(
        self,
        target: &Target,
        work: impl AsyncFnOnce(&Client) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut noticed = HashSet::new();
        let report = move |event| match event {
            // The agent repeats a notice for each batch of messages, so each kind is printed only once.
            Event::Notice(notice) if !noticed.insert(discriminant(&notice)) => {}
            event => say(event),
        };
        let client = target.connect().timeout(self.timeout).on_event(report).await?;
        let result = work(&client).await;
        // An error here is harmless. `work` has awaited the acknowledgements that matter, and any others only return
        // messages to their queues, as a closed connection does anyway.
        let _ = client.close().await;
        result
    }
}
