//! The `[[trigger]]` door, which runs a command for each message in a queue. `waypost serve` uses the same [`Program`].

mod environment;
mod output;
mod process;
mod program;

use waypost_config::TriggerConfig;
use waypost_site::{Site, SiteError};

pub use self::program::Program;
use crate::delivery::WorkerOptions;
use crate::door::{Context, Door, DoorError, Service};
use crate::workers::Workers;

impl Door for TriggerConfig {
    fn name(&self) -> String {
        format!("the trigger of \"{}\"", self.queue)
    }

    fn source(&self) -> Option<String> {
        Some(self.queue.to_string())
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let dir = std::path::absolute(site.dir()).map_err(SiteError::io("find", site.dir()))?;
        let argv = self.command.iter().map(Into::into).collect();
        let options = WorkerOptions { time_limit: Some(self.timeout.get()), ..WorkerOptions::default() };
        let workers = Workers { queue: self.queue.clone(), count: self.workers.get(), options };
        Ok(Service::new(async move |context: Context| {
            workers.run(&Program::for_trigger(argv, dir, context.host.open_files), &context).await;
        }))
    }
}
