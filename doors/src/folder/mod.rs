//! The `[[folder]]` door. With `watch`, it sends each file that appears in a folder ([`send`]). With `save`, it saves
//! each message of a queue as a file ([`save`]).

mod placing;
mod save;
mod scan;
mod send;
mod writers;

use std::time::Duration;

use waypost_config::{FolderConfig, Period};
use waypost_site::{Site, SiteError};

use self::save::Saver;
use self::send::Sender;
use crate::delivery::WorkerOptions;
use crate::door::{Door, DoorError, Service};
use crate::workers::Workers;

const DEFAULT_SETTLE: Duration = Duration::from_secs(1);

/// The most files in a batch, which shares one commit of the agent and one sync of each folder.
const BATCH: usize = 512;

/// The deepest that a file may be nested in subfolders.
const DEPTH: usize = 64;

impl Door for FolderConfig {
    fn name(&self) -> String {
        format!(
            "the folder {:?}",
            self.watch.as_ref().or(self.save.as_ref()).expect("the config has been checked")
        )
    }

    fn source(&self) -> Option<String> {
        self.queue.as_ref().map(ToString::to_string).or_else(|| Some(self.name()))
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let own = site.dir().canonicalize().map_err(SiteError::io("find", site.dir()))?;
        match self.clone() {
            Self { watch: Some(watch), to: Some(to), settle, .. } => {
                let root = own.join(watch);
                if root.canonicalize().is_ok_and(|root| own.starts_with(root)) {
                    return Err(DoorError::WatchesSite(root));
                }
                Ok(Sender::service(root, own, to, settle.map_or(DEFAULT_SETTLE, Period::get)))
            }
            Self { queue: Some(queue), save: Some(save), .. } => {
                let saver = Saver::new(own.join(save), queue.clone());
                let options = WorkerOptions { batch: BATCH, ..WorkerOptions::default() };
                Ok(Workers { queue, count: 1, options }.service(saver))
            }
            _ => unreachable!("the config has been checked"),
        }
    }
}
