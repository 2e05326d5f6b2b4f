//! Stored bodies. Each is stored once, however many custody records, lanes and queues point to it.
//!
//! A body counts its owners, and is deleted with the last. The most recently decoded bodies are cached, since a queue
//! reads a body when its messages enter, when they are leased and when they are settled.

pub(crate) mod large;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use waypost_mcl::Content;
use waypost_routing::Epoch;

use super::key::{Key, Table};
use super::{Store, damaged, missing};
use crate::model::{BodyId, MessageRun, Parcel, Result, StoredMessage, compression};
pub(crate) use large::{Blob, Part};

/// The most bytes, and the most bodies, in the cache of decoded bodies.
const DECODED_BYTES: usize = 6 << 20;
const DECODED_BODIES: usize = 64;

/// The size from which a body that has arrived is not copied before it is committed.
const SHARED_BYTES: usize = 32 << 10;

/// How many owners a body has, and the large body that its first message refers to. A body with no such row has one
/// owner and no large body.
pub(crate) type Owners = (u64, Option<BodyId>);

/// The decoded messages of one body.
pub(crate) type StoredMessages = Rc<Vec<StoredMessage>>;

/// What is kept in memory about the stored bodies.
#[derive(Default)]
pub(crate) struct Bodies {
    /// The id of the next body, which is stored with every commit.
    pub(crate) next: BodyId,
    /// Whether [`large::collect`] has found nothing left to delete.
    pub(crate) is_collected: bool,
    /// The decoded bodies with their sizes, oldest first.
    decoded: RefCell<VecDeque<(BodyId, usize, StoredMessages)>>,
    /// The last body that arrived from another site, with its messages. One frame may have thousands of headers for a body.
    opened: Option<(Bytes, Option<StoredMessages>)>,
}

/// The key of the row that holds the range of the bodies which format 1 stored, and which are not encrypted yet.
pub(super) fn plain_bodies_key() -> Key {
    Table::Site.key().name("plain-bodies")
}

impl BodyId {
    pub(crate) fn key(self, table: Table) -> Key {
        table.key().number(self.0)
    }
}

impl Store {
    /// Makes an id for a large body. Clients keep these ids and may outlive the store, so the id depends on the epoch.
    pub(crate) fn new_handle(&mut self, epoch: Epoch) -> BodyId {
        BodyId(self.new_id().0.wrapping_add(epoch.to_bits()))
    }

    fn new_id(&mut self) -> BodyId {
        self.bodies.next.0 += 1;
        BodyId(self.bodies.next.0 - 1)
    }

    /// Stores a body, of which the caller is the one owner.
    pub(crate) fn add_body(&mut self, body: impl Into<Bytes>) -> BodyId {
        let id = self.new_id();
        self.put_bytes(id.key(Table::Bodies), body);
        id
    }

    /// As [`add_body`](Self::add_body), for a body in the form of a parcel's, whose tag says whether it is encrypted.
    pub(crate) fn add_parcel_body(&mut self, body: Bytes) -> BodyId {
        if !compression::is_encrypted(&body) {
            return self.add_body(body);
        }
        let id = self.new_id();
        self.put_ciphertext(id.key(Table::Bodies), body);
        id
    }

    /// Stores a body whose first message has this content. The new body becomes an owner of any large body.
    pub(crate) fn add_body_for(&mut self, body: impl Into<Bytes>, content: &Content) -> Result<BodyId> {
        let id = self.add_body(body);
        self.attach_large(id, content).map(|()| id)
    }

    /// Makes a new body an owner of the large body of its first message, if that has one.
    pub(crate) fn attach_large(&mut self, id: BodyId, content: &Content) -> Result<()> {
        if let Some(large) = &content.large {
            large::share(self, large)?;
            self.set_owners(id, (1, Some(BodyId::of(large))));
        }
        Ok(())
    }

    /// Makes the caller an owner of a parcel's body, and stores the body unless another parcel already has.
    pub(crate) fn add_body_of(&mut self, parcel: &Parcel) -> Result<BodyId> {
        match parcel.shared {
            Some(body) => self.share_body(body).map(|()| body),
            None => Ok(self.add_copy_of(parcel)),
        }
    }

    /// Stores a parcel's body, of which the caller is the one owner.
    pub(crate) fn add_copy_of(&mut self, parcel: &Parcel) -> BodyId {
        self.add_parcel_body(match &parcel.ciphertext {
            Some((on_wire, key)) => self.encryption.with_key(on_wire, key).0,
            // The body is a slice of the buffer that its frame was read into, which a small one must not keep in memory.
            None if parcel.body.len() < SHARED_BYTES => parcel.body.to_vec().into(),
            None => parcel.body.clone(),
        })
    }

    /// Gives a body one more owner.
    pub(crate) fn share_body(&mut self, id: BodyId) -> Result<()> {
        let (count, blob) = self.owners(id)?;
        self.set_owners(id, (count + 1, blob));
        Ok(())
    }

    /// Takes one owner from a body, and deletes the body if that was the last.
    pub(crate) fn release_body(&mut self, id: BodyId) -> Result<()> {
        let (count, blob) = self.owners(id)?;
        if count > 1 {
            self.set_owners(id, (count - 1, blob));
            return Ok(());
        }
        self.delete(id.key(Table::Bodies));
        self.bodies.decoded.get_mut().retain(|entry| entry.0 != id);
        let Some(blob) = blob else { return Ok(()) };
        self.delete(id.key(Table::Owners));
        large::release(self, blob)
    }

    pub(crate) fn is_body_shared(&self, id: BodyId) -> Result<bool> {
        Ok(self.owners(id)?.0 > 1)
    }

    pub(crate) fn has_body(&self, id: BodyId) -> Result<bool> {
        Ok(self.get_bytes(&id.key(Table::Bodies))?.is_some())
    }

    /// The packed form of a body that this site has made, or that has arrived for it. A part is not decrypted when it
    /// arrives, so a hostile origin can send one that never decrypts. That is no damage, and it reads as empty.
    pub(crate) fn plain_body(&self, id: BodyId) -> Result<Bytes> {
        Ok(self.encryption.plain(self.body(id)?).unwrap_or(Bytes::from_static(&[compression::PLAIN])))
    }

    /// A body as it is stored, which may be encrypted.
    pub(crate) fn body(&self, id: BodyId) -> Result<Bytes> {
        let key = id.key(Table::Bodies);
        self.get_bytes(&key)?.ok_or_else(|| missing(&key))
    }

    /// Has one more of the bodies that format 1 stored plain written again, which encrypts it. Returns whether there was one.
    pub(crate) fn encrypt_old_body(&mut self) -> Result<bool> {
        let Some(Range { start, end }) = self.get::<Range<u64>>(&plain_bodies_key())? else {
            return Ok(false);
        };
        let mut next =
            self.page_with(&Table::Bodies.key(), BodyId(start).key(Table::Bodies), 1, |_, body| {
                Ok(body.to_vec())
            })?;
        let Some((key, body)) = next.pop().filter(|(key, _)| *key < BodyId(end).key(Table::Bodies)) else {
            self.delete(plain_bodies_key());
            return Ok(false);
        };
        let id =
            u64::from_be_bytes(*key.as_slice().last_chunk().expect("the key of a body ends with its id"));
        self.put(plain_bodies_key(), &(id + 1..end));
        self.put_bytes(key, body);
        Ok(true)
    }

    /// The decoded messages of a stored body.
    pub(crate) fn messages_of(&self, id: BodyId) -> Result<StoredMessages> {
        if let Some((.., messages)) = self.bodies.decoded.borrow().iter().rfind(|entry| entry.0 == id) {
            return Ok(messages.clone());
        }
        let undecodable = || damaged(&id.key(Table::Bodies), "does not decode");
        let mut messages = StoredMessage::read_all(&self.plain_body(id)?).ok_or_else(undecodable)?;
        if let Some(large) = messages.first_mut().and_then(|message| message.content.large.as_mut()) {
            // The message has the id that its origin gave to the large body, which must be replaced by this site's.
            large.handle = self.owners(id)?.1.unwrap_or(id).0;
        }
        Ok(self.cache_messages(id, messages))
    }

    /// The messages of a parcel from another site, if they agree with its header and are within the limits.
    pub(crate) fn open_body(&mut self, body: &Bytes, run: &MessageRun) -> Option<StoredMessages> {
        // The very bytes are compared, and not a hash from a header, which another origin could copy.
        self.bodies.opened.take_if(|(last, _)| !std::ptr::eq(&last[..], &body[..]));
        let is_valid = |messages: &Vec<StoredMessage>| messages.iter().all(StoredMessage::is_valid);
        let read = || StoredMessage::read_all(body).filter(is_valid).map(Rc::new);
        let (_, messages) = self.bodies.opened.get_or_insert_with(|| (body.clone(), read()));
        messages.clone().filter(|messages| run.describes(messages))
    }

    /// Caches the decoded messages of a body, and evicts the oldest entries to make space.
    pub(crate) fn cache_messages(&self, id: BodyId, messages: impl Into<StoredMessages>) -> StoredMessages {
        let (messages, mut decoded) = (messages.into(), self.bodies.decoded.borrow_mut());
        let size = messages.iter().map(|message| message.content.size()).sum();
        let mut bytes = size + decoded.iter().map(|(_, size, _)| size).sum::<usize>();
        while (bytes > DECODED_BYTES || decoded.len() == DECODED_BODIES)
            && let Some((_, size, _)) = decoded.pop_front()
        {
            bytes -= size;
        }
        decoded.push_back((id, size, messages.clone()));
        messages
    }

    fn owners(&self, id: BodyId) -> Result<Owners> {
        Ok(self.get(&id.key(Table::Owners))?.unwrap_or((1, None)))
    }

    pub(crate) fn set_owners(&mut self, id: BodyId, owners: Owners) {
        let key = id.key(Table::Owners);
        if owners == (1, None) { self.delete(key) } else { self.put(key, &owners) }
    }
}
