//! The bodies of parcels. Each is stored once, however many tickets, lanes and queues point to it.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::parcel::Letter;
use super::store::{Key, Result, Store, Table, damaged};

/// The bytes of bodies that are kept decoded. A queue reads each as it enters, is leased and is settled.
const DECODED_BYTES: usize = 6 << 20;
const DECODED_BODIES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BodyId(u64);

impl BodyId {
    pub(crate) fn key(self, table: Table) -> Key {
        table.key().number(self.0)
    }
}

pub(crate) struct Bodies {
    /// The id of the next body. It is stored with every commit.
    pub(crate) next: BodyId,
    decoded: VecDeque<(BodyId, usize, Rc<Vec<Letter>>)>,
}

impl Bodies {
    pub(crate) fn new(next: BodyId) -> Self {
        Self { next, decoded: VecDeque::new() }
    }

    /// Stores a body, with one owner.
    pub(crate) fn add(&mut self, store: &mut Store, body: &[u8]) -> BodyId {
        let id = self.next;
        self.next.0 += 1;
        // With room for the checksum, so that the bytes are copied once.
        let mut value = Vec::with_capacity(body.len() + 4);
        value.extend_from_slice(body);
        store.put_bytes(id.key(Table::Bodies), value);
        id
    }

    /// Gives a body one more owner.
    pub(crate) fn share(&mut self, store: &mut Store, id: BodyId) -> Result<()> {
        let owners: u64 = store.get(&id.key(Table::Owners))?.unwrap_or(1);
        store.put(id.key(Table::Owners), &(owners + 1));
        Ok(())
    }

    /// Takes an owner from a body. It goes with the last.
    pub(crate) fn release(&mut self, store: &mut Store, id: BodyId) -> Result<()> {
        match store.get::<u64>(&id.key(Table::Owners))? {
            None => {
                store.delete(id.key(Table::Bodies));
                self.decoded.retain(|(kept, ..)| *kept != id);
            }
            Some(..=2) => store.delete(id.key(Table::Owners)),
            Some(owners) => store.put(id.key(Table::Owners), &(owners - 1)),
        }
        Ok(())
    }

    pub(crate) fn exists(&self, store: &Store, id: BodyId) -> Result<bool> {
        Ok(store.get_bytes(&id.key(Table::Bodies))?.is_some())
    }

    pub(crate) fn bytes(&self, store: &Store, id: BodyId) -> Result<Bytes> {
        let key = id.key(Table::Bodies);
        store.get_bytes(&key)?.ok_or_else(|| damaged(&key, "is missing"))
    }

    pub(crate) fn letters(&mut self, store: &Store, id: BodyId) -> Result<Rc<Vec<Letter>>> {
        if let Some((.., letters)) = self.decoded.iter().rev().find(|(kept, ..)| *kept == id) {
            return Ok(letters.clone());
        }
        let body = self.bytes(store, id)?;
        let letters =
            Letter::read_all(&body).ok_or_else(|| damaged(&id.key(Table::Bodies), "does not decode"))?;
        Ok(self.remember(id, body.len(), letters))
    }

    /// Keeps the letters of a body of `size` bytes at hand.
    pub(crate) fn remember(&mut self, id: BodyId, size: usize, letters: Vec<Letter>) -> Rc<Vec<Letter>> {
        let mut bytes = size + self.decoded.iter().map(|(_, size, _)| size).sum::<usize>();
        while (bytes > DECODED_BYTES || self.decoded.len() == DECODED_BODIES)
            && let Some((_, size, _)) = self.decoded.pop_front()
        {
            bytes -= size;
        }
        let letters = Rc::new(letters);
        self.decoded.push_back((id, size, letters.clone()));
        letters
    }
}
