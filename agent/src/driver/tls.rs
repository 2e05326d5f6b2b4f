//! TLS 1.3 with raw public keys (RFC 7250).
//!
//! The handshake proves only that each end holds the key that it shows. Whether that key is a member's is
//! settled by the [hello](super::hello), where a refusal can say why.

use std::sync::Arc;

use quinn::Connection;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime, alg_id};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, public_key_to_spki};
use rustls::version::TLS13;
use rustls::{DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, SignatureScheme};

use crate::site::{Identity, PublicKey};

const ALPN: &[u8] = b"waypost";

/// The configs for dialling and for listening as `identity`.
pub(super) fn configs(identity: &Identity) -> (QuicClientConfig, QuicServerConfig) {
    const SUPPORTED: &str = "ring supports TLS 1.3 with Ed25519 and the cipher that QUIC starts with";
    #[expect(
        deprecated,
        reason = "it lacks post-quantum key exchange, but builds with no more than a C compiler"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let key = rustls::crypto::ring::sign::any_eddsa_type(&identity.key().to_pkcs8().into()).expect(SUPPORTED);
    let public = key.public_key().expect(SUPPORTED).to_vec();
    let key = Arc::new(CertifiedKey::new(vec![public.into()], key));
    let verifier = Arc::new(AnyKey(provider.clone()));

    let mut client = rustls::ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])
        .expect(SUPPORTED)
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
    client.alpn_protocols = vec![ALPN.into()];
    client.enable_sni = false;
    client.resumption = Resumption::disabled();

    let mut server = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])
        .expect(SUPPORTED)
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    server.alpn_protocols = vec![ALPN.into()];
    server.send_tls13_tickets = 0;

    (client.try_into().expect(SUPPORTED), server.try_into().expect(SUPPORTED))
}

/// Whether the other end of `connection` has proved that it holds `key`.
pub(super) fn peer_holds(connection: &Connection, key: &PublicKey) -> bool {
    let shown = connection.peer_identity().and_then(|keys| keys.downcast::<Vec<CertificateDer<'_>>>().ok());
    let expected = public_key_to_spki(&alg_id::ED25519, key.as_bytes());
    shown.is_some_and(|keys| matches!(&keys[..], [shown] if **shown == *expected))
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
