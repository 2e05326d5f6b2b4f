//! Builds the TLS settings of the doors' HTTP servers and clients from PEM files.

use std::path::Path;
use std::sync::Arc;

use hyper_rustls::ConfigBuilderExt;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;
use waypost_config::text;
use waypost_mcl::quic::tls::provider;

use crate::DoorError;

/// The largest PEM file, in bytes, which is enough for all the roots that a system trusts.
const PEM_BYTES: u64 = 4 << 20;

const HAS_VERSIONS: &str = "ring has cipher suites for every version";

fn unusable<E: ToString>(path: &Path) -> impl Fn(E) -> DoorError {
    |cause| DoorError::Pem(path.into(), cause.to_string())
}

fn read<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>, DoorError> {
    let text = text::read(path, PEM_BYTES).map_err(unusable(path))?;
    // The parser's error is discarded, because it could quote part of a private key.
    let items = T::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    if items.is_empty() { Err(unusable(path)(format!("it holds no valid {what}"))) } else { Ok(items) }
}

pub(crate) fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor, DoorError> {
    let (chain, secret) = (read(certificate, "certificate")?, read::<PrivateKeyDer>(key, "key")?.remove(0));
    let builder = ServerConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions().expect(HAS_VERSIONS).with_no_client_auth();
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

/// A client config that trusts the certificates in `ca_file`, or else the system's. The system's are read only if
/// `is_used` is set.
pub(crate) fn client(is_used: bool, ca_file: Option<&Path>) -> Result<ClientConfig, DoorError> {
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions().expect(HAS_VERSIONS);
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let certificates = read::<CertificateDer>(path, "certificate")?;
        certificates.into_iter().try_for_each(|it| roots.add(it)).map_err(unusable(path))?;
    } else if is_used {
        return Ok(builder.with_native_roots().map_err(DoorError::NoRoots)?.with_no_client_auth());
    }
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}
