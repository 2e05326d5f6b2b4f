//! TLS 1.3 with raw public keys (RFC 7250).
//!
//! The handshake proves only that each end has the private key for the public key that it shows. The
//! [introduction](super::Introduction) then checks that the key belongs to a member, because a rejection at that stage
//! can give a reason.

use std::sync::Arc;

use quinn::Connection;
use quinn::crypto::rustls::{HandshakeData, QuicClientConfig, QuicServerConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::kx_group::X25519;
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime, alg_id};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, public_key_to_spki};
use rustls::version::TLS13;
use rustls::{DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, SignatureScheme};

use crate::trust::{PublicKey, SecretKey};

/// The ALPN protocol name with which a site opens a link.
pub const LINK: &[u8] = b"waypost";

/// The ALPN protocol name with which a remote client connects.
pub const CLIENT: &[u8] = b"waypost-client";

const SUPPORTED: &str = "ring supports TLS 1.3 with Ed25519 and the cipher that QUIC starts with";

fn parts(
    provider: Arc<CryptoProvider>,
    key: &SecretKey,
) -> (Arc<CryptoProvider>, Arc<CertifiedKey>, Arc<AnyKey>) {
    let key = rustls::crypto::ring::sign::any_eddsa_type(&key.to_pkcs8().into()).expect(SUPPORTED);
    let public = key.public_key().expect(SUPPORTED).to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
    (provider.clone(), key, Arc::new(AnyKey(provider)))
}

/// The QUIC config for dialling with `key` and the ALPN name `protocol`.
pub fn dialler(key: &SecretKey, protocol: &[u8]) -> quinn::ClientConfig {
    quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(client(key, protocol)).expect(SUPPORTED)))
}

/// The QUIC config for listening with `key`, for both sites and clients.
pub fn listener(key: &SecretKey) -> quinn::ServerConfig {
    let server = QuicServerConfig::try_from(server(key, &[LINK, CLIENT])).expect(SUPPORTED);
    quinn::ServerConfig::with_crypto(Arc::new(server))
}

/// The TLS config of the dialling end, over QUIC or TCP.
pub fn client(key: &SecretKey, protocol: &[u8]) -> rustls::ClientConfig {
    // A listener chooses P-384 if that is offered, which would be the largest cost of a hub whose leaves are linking.
    // Every release accepts X25519, which is as strong as the Ed25519 keys.
    let only_x25519 = CryptoProvider { kx_groups: vec![X25519], ..Arc::unwrap_or_clone(provider()) };
    let (provider, key, verifier) = parts(only_x25519.into(), key);
    let mut client = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])
        .expect(SUPPORTED)
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
    client.alpn_protocols = vec![protocol.into()];
    client.enable_sni = false;
    client.resumption = Resumption::disabled();
    client
}

/// The TLS config of the listening end, over QUIC or TCP.
pub fn server(key: &SecretKey, protocols: &[&[u8]]) -> rustls::ServerConfig {
    let (provider, key, verifier) = parts(provider(), key);
    let mut server = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])
        .expect(SUPPORTED)
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    server.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    server.send_tls13_tickets = 0;
    server
}

/// Whether the dialling end of `connection` asked for the [`CLIENT`] protocol.
pub fn is_client(connection: &Connection) -> bool {
    let handshake = connection.handshake_data().and_then(|data| data.downcast::<HandshakeData>().ok());
    handshake.is_some_and(|handshake| handshake.protocol.as_deref() == Some(CLIENT))
}

/// The public key whose private key the other end proved to have in the TLS handshake.
pub struct Proof(Vec<CertificateDer<'static>>);

impl Proof {
    pub fn over_quic(connection: &Connection) -> Self {
        Self(connection.peer_identity().and_then(|keys| keys.downcast().ok()).map_or_else(Vec::new, |it| *it))
    }

    pub fn over_tcp(connection: &rustls::CommonState) -> Self {
        Self(connection.peer_certificates().unwrap_or_default().to_vec())
    }

    pub(super) fn proves(&self, key: &PublicKey) -> bool {
        let expected = public_key_to_spki(&alg_id::ED25519, key.as_bytes());
        matches!(&self.0[..], [shown] if **shown == *expected)
    }
}

/// Accepts any Ed25519 key whose holder has signed the handshake.
#[derive(Debug)]
struct AnyKey(Arc<CryptoProvider>);

/// The methods that the verifiers of both ends have in common.
macro_rules! verify_possession {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = SubjectPublicKeyInfoDer::from(&key[..]);
            verify_tls13_signature_with_raw_key(
                message,
                &key,
                signature,
                &self.0.signature_verification_algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for AnyKey {
    verify_possession!();

    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for AnyKey {
    verify_possession!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }
}

/// The cryptography provider for every TLS connection.
#[expect(
    deprecated,
    reason = "it lacks post-quantum key exchange, but builds with no more than a C compiler"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, HandshakeKind, NamedGroup, ServerConnection};

    use super::*;

    /// A second round trip is enough to keep a handshake from ever finishing on the slowest lines.
    #[test]
    fn listener_accepts_the_first_key_share_of_a_dialler() {
        let (key, name) = (SecretKey::from([1; 32]), "waypost".try_into().unwrap());
        let mut dialler = ClientConnection::new(client(&key, LINK).into(), name).unwrap();
        let mut listener = ServerConnection::new(server(&key, &[LINK]).into()).unwrap();
        let mut hello = Vec::new();
        dialler.write_tls(&mut hello).unwrap();
        listener.read_tls(&mut &hello[..]).unwrap();
        listener.process_new_packets().unwrap();
        let group = listener.negotiated_key_exchange_group().map(|group| group.name());
        assert_eq!((listener.handshake_kind(), group), (Some(HandshakeKind::Full), Some(NamedGroup::X25519)));
    }
}
