//! Large bodies. Each has a [`Blob`] row, and a [`Part`] row for each part, which points to an ordinary stored body.
//!
//! A large body is owned by the stored bodies whose message refers to it, and by its upload or arrival while that
//! lasts. It is deleted after its last owner. Its parts travel as parcels of their own, behind the message's parcel:
//! `outbox/parts.rs` sends them, and `inbox/parts.rs` gathers them.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::{BATCH, PART};
use waypost_mcl::{Content, LargeBody, Refusal};
use waypost_routing::Epoch;

use crate::model::{BodyId, Refusable, Result, compression};
use crate::store::key::{Key, Table};
use crate::store::{Store, damaged};

/// The row of a large body.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) owners: u64,
    /// The reference that a client must give to use the body. An upload has none until it is first sent.
    pub(crate) reference: Option<LargeBody>,
    pub(crate) parts: u32,
    /// The total size of the parts, as they were uploaded or as they arrived.
    pub(crate) bytes: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) body: BodyId,
    /// The hash of the body as it is sent, if it is stored encrypted.
    pub(crate) hash: [u8; 32],
    pub(crate) size: usize,
}

fn part_key(blob: BodyId, index: u32) -> Key {
    blob.key(Table::Parts).number(index.into())
}

/// Creates a large body with no parts, of which the caller is the one owner.
pub(crate) fn create(store: &mut Store, epoch: Epoch) -> BodyId {
    let blob = store.new_handle(epoch);
    store.put(blob.key(Table::Blobs), &Blob { owners: 1, ..Blob::default() });
    blob
}

/// Adds a part, which replaces the caller as an owner of the part's body. Returns the size of all the parts so far.
pub(crate) fn add_part(store: &mut Store, blob: BodyId, index: u32, part: Part, bytes: usize) -> Result<u64> {
    let mut row: Blob = store.require(&blob.key(Table::Blobs))?;
    row.parts += 1;
    row.bytes += bytes as u64;
    store.put(blob.key(Table::Blobs), &row);
    store.put(part_key(blob, index), &part);
    Ok(row.bytes)
}

pub(crate) fn part(store: &Store, blob: BodyId, index: u32) -> Result<Part> {
    store.require(&part_key(blob, index))
}

/// Refuses a client's content if it refers to a large body that the site does not have in full.
pub(crate) fn check_complete(store: &Store, content: &Content) -> Refusable<()> {
    let Some(large) = content.large.as_deref() else { return Ok(()) };
    let row = store.get::<Blob>(&BodyId::of(large).key(Table::Blobs))?.filter(|row| row.parts == large.parts);
    let is_complete = row.is_some_and(|row| row.reference.map_or(row.bytes == large.size, |it| it == *large));
    if is_complete { Ok(()) } else { Err(Refusal::NoSuchBody.into()) }
}

/// Reads and unpacks one part, unless the site has no such body or part. A part that is malformed reads as empty.
pub(crate) fn read(store: &Store, large: &LargeBody, index: u32) -> Result<Option<Bytes>> {
    let blob = BodyId::of(large);
    if store.get::<Blob>(&blob.key(Table::Blobs))?.is_none_or(|row| row.reference.as_ref() != Some(large)) {
        return Ok(None);
    }
    let Some(part) = store.get::<Part>(&part_key(blob, index))? else { return Ok(None) };
    Ok(Some(compression::unpack(&store.plain_body(part.body)?, PART).unwrap_or_default()))
}

/// Gives a large body one more owner. The body may have had none for a moment, while its message was being moved.
pub(super) fn share(store: &mut Store, large: &LargeBody) -> Result<()> {
    let blob = BodyId::of(large);
    let mut row: Blob = store.require(&blob.key(Table::Blobs))?;
    if row.owners == 0 {
        store.delete(blob.key(Table::Garbage));
    }
    row.owners += 1;
    row.reference.get_or_insert_with(|| large.clone());
    store.put(blob.key(Table::Blobs), &row);
    Ok(())
}

/// Takes one owner from a large body. If that was the last, the body is left for [`collect`] to delete.
pub(crate) fn release(store: &mut Store, blob: BodyId) -> Result<()> {
    let key = blob.key(Table::Blobs);
    let mut row: Blob = store.require(&key)?;
    row.owners = row.owners.checked_sub(1).ok_or_else(|| damaged(&key, "has no owner"))?;
    store.put(key, &row);
    if row.owners == 0 {
        store.put(blob.key(Table::Garbage), &blob);
        store.bodies.is_collected = false;
    }
    Ok(())
}

/// Deletes a page of the parts of a large body that has no owner. Returns whether that body has more parts.
///
/// Call this only when no effect is waiting, since a message that has ended may still need its body.
pub(crate) fn collect(store: &mut Store) -> Result<bool> {
    let Some(blob) = store.lowest::<BodyId>(&Table::Garbage.key())? else {
        store.bodies.is_collected = true;
        return Ok(false);
    };
    store.delete(blob.key(Table::Blobs));
    let parts = store.page::<Part>(&blob.key(Table::Parts), blob.key(Table::Parts), BATCH)?;
    let has_more = parts.len() == BATCH;
    if !has_more {
        store.delete(blob.key(Table::Garbage));
    }
    for (key, part) in parts {
        store.delete(key);
        store.release_body(part.body)?;
    }
    Ok(has_more)
}
