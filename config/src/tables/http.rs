//! The HTTP API.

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
    /// Where to serve it.
    pub listen: HostPort,
    /// A PEM file with the server's certificate and then its issuers. With one, the API is served over TLS.
    pub certificate_file: Option<PathBuf>,
    /// A PEM file with the certificate's key.
    pub key_file: Option<PathBuf>,
    /// The largest body.
    #[serde(default = "Size::mebibytes::<16_384>")]
    pub max_body: Size,
    /// The most connections. Further ones wait to be accepted.
    #[serde(default = "usual_connections")]
    pub max_connections: NonZeroU16,
    /// How long a client may keep the server waiting.
    #[serde(default = "Period::seconds::<30>")]
    pub client_timeout: Period,
}

fn usual_connections() -> NonZeroU16 {
    NonZeroU16::new(1024).expect("it is not zero")
}

impl HttpConfig {
    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.certificate_file.is_some() == self.key_file.is_some() {
            return Ok(());
        }
        Err(Fault::new("TLS needs both certificate_file and key_file; add the other"))
    }
}
