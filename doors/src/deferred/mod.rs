//! The `[[deferred_http]]` door: an ordinary HTTP request is stored at one site, and replayed to an unmodified service
//! at another.
//!
//! A table with `listen` is the caller's end ([`ingress`]). A table with `queue` is the service's end ([`egress`]).

mod browsers;
mod egress;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod head;
mod ingress;

use std::path::PathBuf;

use waypost_config::{DeferredConfig, Size};
use waypost_site::{HostPort, Site};

use crate::body::MAX_REPLY;
use crate::door::{Door, DoorError, Service};

impl Door for DeferredConfig {
    fn name(&self) -> String {
        match (&self.listen, self.source()) {
            (Some(address), _) => format!("the deferred HTTP port {address}"),
            (None, queue) => format!("the deferred HTTP door of \"{}\"", queue.unwrap_or_default()),
        }
    }

    fn addresses(&self) -> Vec<&HostPort> {
        self.listen.iter().collect()
    }

    fn source(&self) -> Option<String> {
        self.queue.as_ref().map(ToString::to_string)
    }

    fn files(&self) -> Vec<PathBuf> {
        self.ca_file.iter().chain(&self.proxy_file).cloned().collect()
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let max_body = self.max_body.map_or(MAX_REPLY, Size::bytes);
        match self.listen {
            Some(_) => Ok(ingress::open(site, self, max_body)),
            None => egress::open(site, self, max_body),
        }
    }
}
