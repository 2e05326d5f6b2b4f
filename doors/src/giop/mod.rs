//! The `[[giop]]` door: an unmodified CORBA client calls an unmodified server at another site.
//!
//! Without the IDL, a call's arguments are opaque, so the door reads only the heads of messages. The version, byte
//! order, code sets and the offset of the arguments modulo 8 reach the server as the client chose them. The body of a
//! mesh message is one whole GIOP request or reply. Neither end trusts it, since any member can send one.

mod egress;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod ingress;
mod payload;
mod reference;
mod ticket;
mod wire;

use waypost_config::{GiopConfig, Size};
use waypost_site::{HostPort, Site};

pub use self::reference::{Reference, ReferenceError};
use crate::door::{Door, DoorError, Service};

/// The default for the largest request or reply, in bytes. Each is kept whole in memory.
const DEFAULT_MAX_BODY: u64 = 16 << 20;

impl Door for GiopConfig {
    fn name(&self) -> String {
        match (&self.listen, self.source()) {
            (Some(address), _) => format!("the CORBA port {address}"),
            (None, queue) => format!("the CORBA door of \"{}\"", queue.unwrap_or_default()),
        }
    }

    fn addresses(&self) -> Vec<&HostPort> {
        self.listen.iter().collect()
    }

    fn source(&self) -> Option<String> {
        self.queue.as_ref().map(ToString::to_string)
    }

    fn open(&self, _: &Site) -> Result<Service, DoorError> {
        let max_body = self.max_body.map_or(DEFAULT_MAX_BODY, Size::bytes) as usize;
        Ok(if self.listen.is_some() { ingress::open(self, max_body) } else { egress::open(self, max_body) })
    }
}
