//! The encryption of sticks in format 1, which are exchanged with sites of release 0.1.0.

use bytes::Bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, UnboundKey};
use waypost_mcl::access::Holder;
use waypost_mcl::trust::{SecretKey, random};

use super::single_use_nonce;
use crate::Identity;

/// Derives the key for one text. The salt is the public half of an ephemeral key. For a single reader, `agreed` is the
/// secret that the ephemeral key and the reader's key agree on.
fn key(identity: &Identity, salt: &[u8; 32], agreed: Option<[u8; 32]>) -> LessSafeKey {
    let key = identity.shared.derive("waypost 1 seal", &[*salt, agreed.unwrap_or_default()].concat());
    LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).expect("the key has the right length"))
}

pub(super) fn encrypt(identity: &Identity, reader: Option<&Holder>, data: &[u8]) -> Bytes {
    let (ephemeral, mut sealed) = (SecretKey::from(random()), data.to_vec());
    // If the reader's key is invalid, use a random secret, so that nobody can decrypt the data.
    let agreed = reader.map(|reader| ephemeral.agree(&reader.key.into()).unwrap_or_else(random));
    let key = key(identity, &ephemeral.public().into(), agreed);
    key.seal_in_place_append_tag(single_use_nonce(), Aad::empty(), &mut sealed)
        .expect("a page is not too long");
    [&sealed, ephemeral.public().as_bytes(), &[u8::from(agreed.is_some())]].concat().into()
}

pub(super) fn decrypt(identity: &Identity, page: &[u8]) -> Option<Bytes> {
    let (sealed, [salt @ .., for_one]) = page.split_last_chunk::<33>()?;
    let agreed = if *for_one == 0 { None } else { Some(identity.keys().key.agree(&(*salt).into())?) };
    let mut data = sealed.to_vec();
    let length =
        key(identity, salt, agreed).open_in_place(single_use_nonce(), Aad::empty(), &mut data).ok()?.len();
    Some(Bytes::from(data).split_to(length))
}
