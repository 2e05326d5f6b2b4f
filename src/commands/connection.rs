//! What every command that talks to the agent has in common.

use std::collections::HashSet;
use std::mem::discriminant;
use std::time::Duration;

use waypost_config::units::duration;
use waypost_mcl::{Client, Event};

use super::Target;
use crate::terminal::say;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Wait {
    /// Give up after waiting this long, such as 500ms, 30s or 2h
    #[arg(long, value_name = "D", value_parser = duration, display_order = 99)]
    pub(super) timeout: Option<Duration>,
}

impl Wait {
    /// Connects to the agent, does `work`, and closes the connection however that ends.
    pub(super) async fn connected<T>(
        self,
        target: &Target,
        work: impl AsyncFnOnce(&Client) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let mut noticed = HashSet::new();
        let report = move |event| match event {
            // The agent repeats a notice for each batch.
            Event::Notice(notice) if !noticed.insert(discriminant(&notice)) => {}
            event => say(event),
        };
        let client = target.connect().timeout(self.timeout).on_event(report).await?;
        let result = work(&client).await;
        // The work has awaited the verdicts that matter. The rest give back messages, as closing does anyway.
        let _ = client.close().await;
        result
    }
}
