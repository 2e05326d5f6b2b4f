//! Builds the TLS settings of the doors' servers from PEM files.

use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use tokio_rustls::TlsAcceptor;
use waypost_mcl::quic::tls::provider;
use waypost_site::tls::{identity, unusable};

use crate::DoorError;

pub(crate) fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor, DoorError> {
    let (chain, secret) = identity(certificate, key)?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("ring has cipher suites for every version").with_no_client_auth();
    Ok(Arc::new(builder.with_single_cert(chain, secret).map_err(unusable(key))?).into())
}

/// The acceptor for a table's `certificate_file` and `key_file`, if it has them.
pub(crate) fn site_acceptor(
    site: &waypost_site::Site,
    certificate: Option<&Path>,
    key: Option<&Path>,
) -> Result<Option<TlsAcceptor>, DoorError> {
    let files = certificate.zip(key);
    files.map(|(certificate, key)| acceptor(&site.dir().join(certificate), &site.dir().join(key))).transpose()
}
