//! The bodies of parcels. Each is stored once, however many tickets, lanes and queues point to it.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::{Content, LargeBody};
use waypost_routing::Epoch;

use super::large;
use super::parcel::{Letter, Messages};
use super::salvage::Salvage;
use super::store::{Key, Result, Store, Table, damaged};

/// The bytes of bodies that are kept decoded. A queue reads each as it enters, is leased and is settled.
const DECODED_BYTES: usize = 6 << 20;
const DECODED_BODIES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BodyId(u64);

impl BodyId {
    pub(crate) fn of(large: &LargeBody) -> Self {
        Self(large.handle)
    }

    pub(crate) fn handle(self) -> u64 {
        self.0
    }

    pub(crate) fn key(self, table: Table) -> Key {
        table.key().number(self.0)
    }
}

/// How many owners a body has, and the large body that its letter names. With no row it has one, and none.
type Owners = (u64, Option<BodyId>);

type Letters = Rc<Vec<Letter>>;

pub(crate) struct Bodies {
    /// The id of the next body. It is stored with every commit.
    pub(crate) next: BodyId,
    pub(crate) may_have_garbage: bool,
    decoded: VecDeque<(BodyId, usize, Letters)>,
    /// The last body to come from another site, by its hash. A frame may have thousands of labels for it.
    opened: Option<([u8; 32], Option<Letters>)>,
}

impl Bodies {
    pub(crate) fn new(next: BodyId) -> Self {
        Self { next, may_have_garbage: true, decoded: VecDeque::new(), opened: None }
    }

    /// The id of a large body. Clients hold these, and may outlive the store, so no other epoch gives the same.
    pub(crate) fn new_handle(&mut self, epoch: Epoch) -> BodyId {
        BodyId(self.new_id().0.wrapping_add(epoch.to_bits()))
    }

    fn new_id(&mut self) -> BodyId {
        let id = self.next;
        self.next.0 += 1;
        id
    }

    /// Stores a body, with one owner.
    pub(crate) fn add(&mut self, store: &mut Store, body: &[u8]) -> BodyId {
        let id = self.new_id();
        // With room for the checksum, so that the bytes are copied once.
        let mut value = Vec::with_capacity(body.len() + 4);
        value.extend_from_slice(body);
        store.put_bytes(id.key(Table::Bodies), value);
        id
    }

    /// The same, for a body whose first letter or message has this content. It keeps any large body of that.
    pub(crate) fn add_for(&mut self, store: &mut Store, body: &[u8], content: &Content) -> Result<BodyId> {
        let id = self.add(store, body);
        if let Some(large) = &content.large {
            large::hold(store, large)?;
            set_owners(store, id, (1, Some(BodyId::of(large))));
        }
        Ok(id)
    }

    /// Gives a body one more owner.
    pub(crate) fn share(&mut self, store: &mut Store, id: BodyId) -> Result<()> {
        let (count, blob) = owners(store, id)?;
        set_owners(store, id, (count + 1, blob));
        Ok(())
    }

    /// Takes an owner from a body. It goes with the last.
    pub(crate) fn release(&mut self, store: &mut Store, id: BodyId) -> Result<()> {
        let (count, blob) = owners(store, id)?;
        if count > 1 {
            set_owners(store, id, (count - 1, blob));
            return Ok(());
        }
        store.delete(id.key(Table::Bodies));
        self.decoded.retain(|(kept, ..)| *kept != id);
        let Some(blob) = blob else { return Ok(()) };
        store.delete(id.key(Table::Owners));
        large::release(self, store, blob)
    }

    /// Whether a body has more than one owner.
    pub(crate) fn is_shared(&self, store: &Store, id: BodyId) -> Result<bool> {
        Ok(owners(store, id)?.0 > 1)
    }

    pub(crate) fn exists(&self, store: &Store, id: BodyId) -> Result<bool> {
        Ok(store.get_bytes(&id.key(Table::Bodies))?.is_some())
    }

    pub(crate) fn bytes(&self, store: &Store, id: BodyId) -> Result<Bytes> {
        let key = id.key(Table::Bodies);
        store.get_bytes(&key)?.ok_or_else(|| damaged(&key, "is missing"))
    }

    pub(crate) fn letters(&mut self, store: &Store, id: BodyId) -> Result<Letters> {
        if let Some((.., letters)) = self.decoded.iter().rev().find(|(kept, ..)| *kept == id) {
            return Ok(letters.clone());
        }
        let body = self.bytes(store, id)?;
        let mut letters =
            Letter::read_all(&body).ok_or_else(|| damaged(&id.key(Table::Bodies), "does not decode"))?;
        if let Some(large) = letters.first_mut().and_then(|letter| letter.content.large.as_mut()) {
            // The letter has its origin's name for it.
            large.handle = owners(store, id)?.1.unwrap_or(id).0;
        }
        Ok(self.remember(id, letters))
    }

    /// The letters of a parcel from another site, if they are what its label says and within the limits.
    pub(crate) fn open(&mut self, body: &Bytes, run: &Messages) -> Option<Letters> {
        self.opened.take_if(|(hash, _)| *hash != run.hash);
        let read = || Letter::read_all(body).filter(|it| it.iter().all(Letter::is_sound)).map(Rc::new);
        let (_, letters) = self.opened.get_or_insert_with(|| (run.hash, read()));
        letters.clone().filter(|letters| run.describes(letters))
    }

    /// Keeps the letters of a body at hand.
    pub(crate) fn remember(&mut self, id: BodyId, letters: impl Into<Letters>) -> Letters {
        let letters = letters.into();
        let size = letters.iter().map(|letter| letter.content.size()).sum();
        let mut bytes = size + self.decoded.iter().map(|(_, size, _)| size).sum::<usize>();
        while (bytes > DECODED_BYTES || self.decoded.len() == DECODED_BODIES)
            && let Some((_, size, _)) = self.decoded.pop_front()
        {
            bytes -= size;
        }
        self.decoded.push_back((id, size, letters.clone()));
        letters
    }
}

/// Takes a share in a body of a damaged store, with any large body that it names. Returns whether they are whole.
pub(crate) fn salvage(salvage: &mut Salvage<'_>, id: BodyId, is_large: bool) -> Result<bool> {
    let cx = &mut salvage.cx;
    if cx.bodies.exists(&cx.store, id)? {
        return cx.bodies.share(&mut cx.store, id).map(|()| true);
    }
    let Some(bytes) = salvage.old.bytes(&id.key(Table::Bodies)) else { return Ok(false) };
    let blob = salvage.old.get::<Owners>(&id.key(Table::Owners)).and_then(|(_, blob)| blob);
    if !blob.map_or(Ok(!is_large), |blob| large::salvage(salvage, blob))? {
        return Ok(false);
    }
    let cx = &mut salvage.cx;
    cx.store.put_bytes(id.key(Table::Bodies), bytes.into());
    set_owners(&mut cx.store, id, (1, blob));
    // The count may have been lost. What it reaches in no site's life is a handle.
    if id.0 < 1 << 48 {
        cx.bodies.next = cx.bodies.next.max(BodyId(id.0 + 1));
    }
    Ok(true)
}

fn owners(store: &Store, id: BodyId) -> Result<Owners> {
    Ok(store.get(&id.key(Table::Owners))?.unwrap_or((1, None)))
}

fn set_owners(store: &mut Store, id: BodyId, owners: Owners) {
    if owners == (1, None) {
        store.delete(id.key(Table::Owners))
    } else {
        store.put(id.key(Table::Owners), &owners)
    }
}
