//! The one suite of HPKE (RFC 9180) that waypost uses: base mode, with DHKEM(X25519, HKDF-SHA256), HKDF-SHA256 and
//! ChaCha20-Poly1305. Signatures prove who wrote a text, so HPKE's own authentication is not needed.

use hpke::aead::{AeadCtxR, AeadCtxS, ChaCha20Poly1305};
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256;
use hpke::{Deserializable, OpModeR, OpModeS, Serializable};

/// The writer's end of an agreed key.
pub(super) struct Sender {
    /// What the reader needs in order to set up its own end.
    pub(super) encapsulated: [u8; 32],
    context: AeadCtxS<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>,
}

/// The reader's end of an agreed key.
pub(super) struct Receiver(AeadCtxR<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>);

impl Sender {
    /// Agrees on a new key with the holder of a public X25519 key, unless that is invalid.
    pub(super) fn new(reader: &[u8; 32], info: &[u8]) -> Option<Self> {
        let reader = Deserializable::from_bytes(reader).ok()?;
        let (encapsulated, context) =
            hpke::setup_sender::<_, _, X25519HkdfSha256>(&OpModeS::Base, &reader, info).ok()?;
        Some(Self { encapsulated: encapsulated.to_bytes().into(), context })
    }

    pub(super) fn export(&self, context: &[u8]) -> [u8; 32] {
        let mut secret = [0; 32];
        self.context.export(context, &mut secret).expect("HKDF can export 32 bytes");
        secret
    }

    pub(super) fn seal(&mut self, data: &[u8], associated: &[u8]) -> Vec<u8> {
        self.context.seal(data, associated).expect("a context seals only one text")
    }
}

impl Receiver {
    /// Sets up the reader's end with its private X25519 key, unless the encapsulated key is invalid.
    pub(super) fn new(own: &[u8; 32], encapsulated: &[u8; 32], info: &[u8]) -> Option<Self> {
        let own = Deserializable::from_bytes(own).ok()?;
        let encapsulated = Deserializable::from_bytes(encapsulated).ok()?;
        hpke::setup_receiver(&OpModeR::Base, &own, &encapsulated, info).ok().map(Self)
    }

    pub(super) fn export(&self, context: &[u8]) -> [u8; 32] {
        let mut secret = [0; 32];
        self.0.export(context, &mut secret).expect("HKDF can export 32 bytes");
        secret
    }

    pub(super) fn open(&mut self, sealed: &[u8], associated: &[u8]) -> Option<Vec<u8>> {
        self.0.open(sealed, associated).ok()
    }
}
