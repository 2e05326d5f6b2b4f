//! Writes the pages of a stick.
//!
//! A stick holds the revocations, the map, this site's own parcels, and then the other parcels in its custody. In that
//! order, a probe follows the parcels that it asks about, as it does on a link.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::BODY;
use waypost_mcl::protocol::Answer;
use waypost_mcl::trust::{Purpose, StickFormat};
use waypost_mcl::{Refusal, wire};
use waypost_routing::{Constraints, RecordKey, SiteName};

use crate::mesh::{Mesh, Release};
use crate::model::{
    Item, Items, LaneId, PAGE_ITEMS, Page, Refusable, Signed, Transfer, compression, encode_stating_release,
};
use crate::send::Broker;
use crate::txn::Txn;

/// How far an export has got. The client keeps this between pages, so the agent remembers nothing.
#[derive(Serialize, Deserialize)]
enum Cursor {
    /// At the revocation with this index.
    Revocations(usize),
    /// After this link-state record.
    Records(Option<RecordKey>),
    /// At this number of this lane of the outbox.
    Outbox(Option<(LaneId, u64)>),
    /// After this custody record.
    Custody(Option<Transfer>),
    End,
}

/// Writes one page of a stick for `site`. `from` is the `rest` of the previous page's answer, or empty for the first
/// page.
pub(crate) fn export(
    tx: &mut Txn,
    mesh: &mut Mesh,
    broker: &mut Broker,
    site: &SiteName,
    from: &Bytes,
) -> Refusable<Answer> {
    if *site == tx.site {
        return Err(Refusal::StickForSelf.into());
    }
    let (number, mut cursor) = wire::decode(from).unwrap_or((0_u64, Cursor::Revocations(0)));
    let (mut items, mut bytes) = (Vec::new(), 0);
    let (now, reader) = (tx.now, mesh.membership.holder(site).cloned());
    // If any site of the mesh can read the stick, it must have no plain body.
    let is_private = |item: &Item| match item {
        Item::Parcel(.., body) => reader.is_some() || body.is_empty() || compression::is_encrypted(body),
        Item::Record(..) | Item::Revocation(_) => true,
    };
    // A parcel belongs on the stick if its route leads to the stick's site or through it.
    let belongs = |mesh: &mut Mesh, to: &SiteName, constraints: &Constraints| {
        to == site || mesh.router.route(now, to, constraints).is_some_and(|path| path.sites.contains(site))
    };
    for _ in 0..PAGE_ITEMS {
        let item;
        (item, cursor) = match cursor {
            _ if bytes >= tx.settings.limits.page_bytes => break,
            Cursor::End => break,
            Cursor::Revocations(index) => match mesh.membership.revocation(index).cloned() {
                Some(statement) => (Some(Item::Revocation(statement)), Cursor::Revocations(index + 1)),
                None => (None, Cursor::Records(None)),
            },
            Cursor::Records(after) => match mesh.router.record_after(after.as_ref()) {
                // Only a record with long timetables is too large, and a site with no link can do without that.
                Some(it) => {
                    let item = Item::Record(it.bytes.clone(), now.since(it.born));
                    ((it.bytes.len() <= BODY).then_some(item), Cursor::Records(Some(it.record.key())))
                }
                None => (None, Cursor::Outbox(None)),
            },
            Cursor::Outbox(at) => {
                match broker.outbox.copy(tx, mesh, &mut broker.forwarder, (site, at), belongs)? {
                    Some((item, next)) => (item, Cursor::Outbox(Some(next))),
                    None => (None, Cursor::Custody(None)),
                }
            }
            Cursor::Custody(after) => match broker.forwarder.copy(tx, mesh, after, belongs)? {
                Some((item, last)) => (item, Cursor::Custody(Some(last))),
                None => (None, Cursor::End),
            },
        };
        bytes += item.as_ref().map_or(0, Item::size);
        items.extend(item.filter(is_private));
    }
    let parcels = items.iter().filter(|item| matches!(item, Item::Parcel(..))).count() as u64;
    let (data, is_last) = (encode_stating_release(site), matches!(cursor, Cursor::End));
    let to = Signed { signature: mesh.trust.sign(Purpose::Stick, &data), data };
    let date = tx.calendar.is_trusted().then(|| tx.date());
    // Any site of the mesh can read whom a page is for. Only that site can read the items, if its key is known here.
    let is_current = mesh.membership.release(site) == Some(Release::Current);
    let (cipher, format) =
        (&tx.store.encryption.cipher, if is_current { StickFormat::V2 } else { StickFormat::V1 });
    let items = cipher.encrypt_page(format, reader.as_ref(), &wire::encode(&Items(items)));
    let page = cipher.encrypt_page(format, None, &wire::encode(&Page { to, date, number, is_last, items }));
    let rest = (!is_last).then(|| wire::encode(&(number.saturating_add(1), cursor)));
    Ok(Answer::Exported { page, parcels, open_to_all: reader.is_none(), rest })
}
