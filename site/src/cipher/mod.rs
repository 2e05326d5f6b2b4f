//! Implements [`Cipher`] with a site's real key. `docs/internals/formats/keys.md` specifies the constructions.
//!
//! Rows and bodies are encrypted with AES-256-GCM. Everything that involves another site's key is HPKE, whose contexts
//! are kept, so that only the first parcel between two sites costs a key agreement.

mod hpke_suite;
mod stick_v1;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use waypost_mcl::access::Holder;
use waypost_mcl::trust::{Cipher, ContentKey, PublicKey, StickFormat, WrappedKey, random};
use waypost_routing::SiteName;

use crate::Identity;
use hpke_suite::{Receiver, Sender};

/// The most HPKE contexts that are kept for each direction. Beyond that, each new one evicts another.
const CONTEXTS: usize = 32_768;

/// HPKE's `info` for the pages of a stick.
const STICK_INFO: &[u8] = b"waypost 2 stick";

/// The last byte of a page that any site of the mesh can read, and of one that only one site can.
const FOR_ALL: u8 = 2;
const FOR_ONE: u8 = 3;

pub(crate) struct SiteCipher {
    identity: Arc<Identity>,
    row_key: LessSafeKey,
    /// The nonce of the last row. It counts up from a random start, since a site writes too many rows for random nonces.
    row_nonce: Cell<u128>,
    /// The context for each reader, by its name and key. A reader whose key is invalid has none.
    senders: Contexts<Option<Sender>>,
    /// The context for each writer, by its name and encapsulated key.
    receivers: Contexts<Option<Receiver>>,
}

struct Contexts<T>(RefCell<BTreeMap<(SiteName, [u8; 32]), T>>);

impl<T> Contexts<T> {
    /// Calls `apply` with the context for a name and a key, after `set_up` has made it if there is none.
    fn with<R>(
        &self,
        id: (SiteName, [u8; 32]),
        set_up: impl FnOnce() -> T,
        apply: impl FnOnce(&T) -> R,
    ) -> R {
        let mut contexts = self.0.borrow_mut();
        if contexts.len() == CONTEXTS && !contexts.contains_key(&id) {
            contexts.pop_first();
        }
        apply(contexts.entry(id).or_insert_with(set_up))
    }
}

fn aes(key: &[u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has the right length"))
}

/// The nonce for a key that encrypts only one text.
fn single_use_nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; NONCE_LEN])
}

/// HPKE's `info` for content keys. It names the writer, so that a member cannot sign another's body and wrapped key as its
/// own, and have the reader decrypt that into a queue which answers.
fn parcel_info(writer: &SiteName, reader: &SiteName) -> Vec<u8> {
    ["waypost 2 parcels", writer.ascii(), reader.ascii()].join("\0").into_bytes()
}

fn start_of(key: &[u8; 32]) -> [u8; 4] {
    std::array::from_fn(|index| key[index])
}

fn xor(key: &[u8; 32], mask: [u8; 32]) -> [u8; 32] {
    std::array::from_fn(|index| key[index] ^ mask[index])
}

impl SiteCipher {
    pub(crate) fn new(identity: Arc<Identity>) -> Self {
        Self {
            row_key: aes(&identity.store_key().derive("waypost 2 rows", &[])),
            row_nonce: u128::from_le_bytes(random()).into(),
            senders: Contexts(RefCell::default()),
            receivers: Contexts(RefCell::default()),
            identity,
        }
    }
}

impl Cipher for SiteCipher {
    fn secret(&self, purpose: &'static str) -> [u8; 32] {
        self.identity.store_key().derive(purpose, &[])
    }

    fn salt(&self) -> [u8; 16] {
        random()
    }

    fn encrypt_row(&self, key: &[u8], value: &mut Vec<u8>) {
        self.row_nonce.update(|last| last.wrapping_add(1));
        let nonce =
            *self.row_nonce.get().to_le_bytes().first_chunk().expect("a nonce is shorter than the counter");
        let sealed =
            self.row_key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(key), value);
        sealed.expect("a row is not too long");
        value.extend_from_slice(&nonce);
    }

    fn decrypt_row(&self, key: &[u8], value: &mut Vec<u8>) -> bool {
        let Some((sealed, nonce)) = value.split_last_chunk_mut() else { return false };
        let opened = self.row_key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(key), sealed);
        opened.map(|plain| plain.len()).map(|length| value.truncate(length)).is_ok()
    }

    fn encrypt_body(&self, key: &ContentKey, body: &mut Vec<u8>) {
        let (first, data) = body.split_at_mut(1);
        let tag = aes(key).seal_in_place_separate_tag(single_use_nonce(), Aad::from(first), data);
        body.extend_from_slice(tag.expect("a body is not too long").as_ref());
    }

    fn decrypt_body(&self, key: &ContentKey, body: &mut Vec<u8>) -> bool {
        let Some((first, sealed)) = body.split_at_mut_checked(1) else { return false };
        let opened = aes(key).open_in_place(single_use_nonce(), Aad::from(first), sealed);
        opened.map(|plain| plain.len()).map(|length| body.truncate(1 + length)).is_ok()
    }

    fn wrap(&self, reader: &Holder, key: &ContentKey, context: &[u8; 32]) -> WrappedKey {
        let set_up = || {
            let info = parcel_info(&self.identity.member().name, &reader.name);
            Sender::new(&PublicKey::from(reader.key).to_x25519()?, &info)
        };
        let wrap = |sender: &Sender| WrappedKey {
            encapsulated: sender.encapsulated,
            reader: start_of(&reader.key),
            masked: xor(key, sender.export(context)),
        };
        // For an invalid key nothing is wrapped, so nobody can decrypt the body.
        self.senders
            .with((reader.name.clone(), reader.key), set_up, |it| it.as_ref().map(wrap).unwrap_or_default())
    }

    fn unwrap(&self, writer: &SiteName, wrapped: &WrappedKey, context: &[u8; 32]) -> Option<ContentKey> {
        (wrapped.reader == start_of(&self.identity.member().lineage.holder.key)).then_some(())?;
        let set_up = || {
            let info = parcel_info(writer, &self.identity.member().name);
            Receiver::new(&self.identity.keys().key.to_x25519(), &wrapped.encapsulated, &info)
        };
        let unwrap = |receiver: &Receiver| xor(&wrapped.masked, receiver.export(context));
        self.receivers.with((writer.clone(), wrapped.encapsulated), set_up, |it| it.as_ref().map(unwrap))
    }

    fn encrypt_page(&self, format: StickFormat, reader: Option<&Holder>, data: &[u8]) -> Bytes {
        if format == StickFormat::V1 {
            return stick_v1::encrypt(&self.identity, reader, data);
        }
        let (key, audience) = match reader {
            Some(reader) => (reader.key.into(), FOR_ONE),
            None => (self.identity.shared.public(), FOR_ALL),
        };
        let sender = key.to_x25519().and_then(|key| Sender::new(&key, STICK_INFO));
        let sealed = sender.map(|mut sender| [&sender.seal(data, &[])[..], &sender.encapsulated].concat());
        // For an invalid key the page stays empty.
        [&sealed.unwrap_or_default()[..], &[audience]].concat().into()
    }

    fn decrypt_page(&self, page: &[u8]) -> Option<Bytes> {
        let (sealed, [encapsulated @ .., audience]) = page.split_last_chunk::<33>()?;
        let key = match *audience {
            FOR_ONE => &self.identity.keys().key,
            FOR_ALL => &self.identity.shared,
            _ => return stick_v1::decrypt(&self.identity, page),
        };
        Receiver::new(&key.to_x25519(), encapsulated, STICK_INFO)?.open(sealed, &[]).map(Bytes::from)
    }
}
