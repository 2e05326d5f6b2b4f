//! Running a command for each message: `[[trigger]]`, and `waypost serve`.

mod environment;
mod output;
mod process;
mod program;

use waypost_config::TriggerConfig;
use waypost_site::{Site, SiteError};

pub use self::program::Program;
use crate::delivery::Terms;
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
        let words = self.command.iter().map(Into::into).collect();
        let terms = Terms { time_limit: Some(self.timeout.get()), ..Terms::default() };
        let workers = Workers { queue: self.queue.clone(), count: self.workers.get(), terms };
        Ok(Service::new(async move |context: Context| {
            workers.run(&Program::unattended(words, dir, context.host.open_files), &context).await;
        }))
    }
}
