//! The `[http]` table, which turns on the HTTP API.

use std::num::NonZeroU16;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waypost_mcl::quic::HostPort;

use super::units::{Period, Size};
use crate::text::Fault;

/// The `[http]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [http]")]
pub struct HttpConfig {
    /// The address on which the API is served.
    pub listen: HostPort,
    /// A PEM file with the server's certificate, followed by its issuers. If this is set, the API is served over TLS.
    pub certificate_file: Option<PathBuf>,
    /// A PEM file with the certificate's key.
    pub key_file: Option<PathBuf>,
    /// The largest body of a request.
    #[serde(default = "Size::mebibytes::<16_384>")]
    pub max_body: Size,
    /// The most connections at once. Further ones wait to be accepted.
    #[serde(default = "default_max_connections")]
    pub max_connections: NonZeroU16,
    /// How long a client may keep the server waiting.
    #[serde(default = "Period::seconds::<30>")]
    pub client_timeout: Period,
}

fn default_max_connections() -> NonZeroU16 {
    const { NonZeroU16::new(1024).unwrap() }
}

impl HttpConfig {
    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.certificate_file.is_some() == self.key_file.is_some() {
            return Ok(());
        }
        Err(Fault::new("TLS needs both certificate_file and key_file; add the other"))
    }
}
