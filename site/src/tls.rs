//! Reads PEM files, and builds the TLS settings with which the agent connects to other programs' servers.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use waypost_config::text;
use waypost_mcl::quic::tls::provider;

use crate::SiteError;

/// The largest PEM file, in bytes, which is enough for all the roots that a system trusts.
const PEM_BYTES: u64 = 4 << 20;

/// Returns a function that blames an error on the PEM file at `path`, for use with `map_err`.
pub fn unusable<E: ToString>(path: &Path) -> impl Fn(E) -> SiteError {
    |cause| SiteError::Pem(path.into(), cause.to_string())
}

fn read<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>, SiteError> {
    let text = text::read(path, PEM_BYTES).map_err(unusable(path))?;
    // The parser's error is discarded, because it could quote part of a private key.
    let items = T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    if items.is_empty() { Err(unusable(path)(format!("it holds no valid {what}"))) } else { Ok(items) }
}

/// Reads a certificate with its issuers, and its private key.
pub fn identity(
    certificate: &Path,
    key: &Path,
) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), SiteError> {
    Ok((read(certificate, "certificate")?, read(key, "key")?.remove(0)))
}

/// A client config that trusts the certificates in `ca_file`, or else the system's. The system's are read only if
/// `is_used` is set. `own` has the files of the client's certificate and key, if it has them.
pub fn client(
    is_used: bool,
    ca_file: Option<&Path>,
    own: Option<[&Path; 2]>,
) -> Result<ClientConfig, SiteError> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        read(path, "certificate")?.into_iter().try_for_each(|it| roots.add(it)).map_err(unusable(path))?;
    } else if is_used
        && roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs).0 == 0
    {
        return Err(SiteError::NoRoots);
    }
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("ring has cipher suites for every version").with_root_certificates(roots);
    let Some([certificate, key]) = own else { return Ok(builder.with_no_client_auth()) };
    let (chain, secret) = identity(certificate, key)?;
    builder.with_client_auth_cert(chain, secret).map_err(unusable(key))
}
