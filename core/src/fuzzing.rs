//! Lets the targets in `fuzz/` mutate each of the nested encodings in a frame or a stick's page. After a mutation, the
//! enclosing lengths and hashes are corrected, so that the input gets past the outer checks.
//!
//! Each function returns how many of the encodings decode.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use waypost_mcl::wire;
use waypost_routing::Record;

use crate::model::{Frame, Item, Items, Kind, Page, ParcelHeader, Signed, StoredMessage};

/// A callback that may change each encoding. It gets an outer encoding before those within it.
pub type Visit<'a> = &'a mut dyn FnMut(&mut Bytes);

/// Visits `bytes`, lets `inner` visit the encodings within their decoded value, and encodes that value again.
fn within<T: Serialize + DeserializeOwned>(
    bytes: &mut Bytes,
    visit: Visit<'_>,
    inner: impl FnOnce(&mut T, Visit<'_>) -> usize,
) -> usize {
    visit(bytes);
    let Ok(mut value) = wire::decode(bytes) else { return 0 };
    let decoded = inner(&mut value, visit);
    *bytes = wire::encode(&value);
    1 + decoded
}

fn record(signed: &mut Bytes, visit: Visit<'_>) -> usize {
    within(signed, visit, |signed: &mut Signed, visit| within(&mut signed.data, visit, |_: &mut Record, _| 0))
}

fn parcels<'a>(headers: impl Iterator<Item = &'a mut Signed>, body: &mut Bytes, visit: Visit<'_>) -> usize {
    if !body.is_empty() {
        visit(body);
    }
    let set_hash = |header: &mut ParcelHeader, _: Visit<'_>| {
        if let Kind::Messages(run) | Kind::BestEffort(run) = &mut header.kind {
            run.hash = blake3::hash(body).into();
        }
        0
    };
    let headers: usize = headers.map(|signed| within(&mut signed.data, visit, set_hash)).sum();
    headers + usize::from(StoredMessage::read_all(body).is_some())
}

/// Visits the encodings in a frame from another site.
pub fn frame(bytes: &mut Bytes, visit: Visit<'_>) -> usize {
    within(bytes, visit, |frame, visit| match frame {
        Frame::Record { signed, .. } => record(signed, visit),
        Frame::Parcels { headers, body } => parcels(headers.iter_mut().map(|it| &mut it.1), body, visit),
        Frame::BestEffort { headers, body } => parcels(headers.iter_mut().map(|it| &mut it.0), body, visit),
        _ => 0,
    })
}

/// Visits the encodings in a page of a stick, which must not be encrypted.
pub fn page(bytes: &mut Bytes, visit: Visit<'_>) -> usize {
    within(bytes, visit, |page: &mut Page, visit| {
        within(&mut page.items, visit, |Items(items), visit| {
            let each = |item: &mut Item| match item {
                Item::Record(signed, _) => record(signed, visit),
                Item::Parcel(header, _, body) => parcels([header].into_iter(), body, visit),
                Item::Revocation(_) => 0,
            };
            items.iter_mut().map(each).sum()
        })
    })
}
