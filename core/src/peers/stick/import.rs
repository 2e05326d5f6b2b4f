//! Reads the pages of a stick. Their records and parcels are checked and taken as if they had crossed a link.

use waypost_mcl::protocol::Answer;
use waypost_mcl::trust::{Member, Purpose};
use waypost_mcl::{Refusal, wire};
use waypost_routing::SiteName;

use crate::mesh::{HashedBody, Mesh, open_parcel, open_record};
use crate::model::{Effect, Item, Items, Kind, Page, Refusable, decode_with_release};
use crate::peers::arrivals::{self, Verdict};
use crate::send::Broker;
use crate::time::Calendar;
use crate::txn::Txn;

/// Decrypts a page and checks its signature. Returns the page, its writer, the site that it is for, and whether the
/// writer can decrypt.
fn open_page(tx: &Txn, mesh: &mut Mesh, bytes: &[u8]) -> Option<(Page, Member, SiteName, bool)> {
    let page: Page = wire::decode_known(&tx.store.encryption.cipher.decrypt_page(bytes)?).ok()?;
    let from = mesh.trust.verify(Purpose::Stick, &page.to.data, &page.to.signature)?;
    let (to, release) = decode_with_release(&page.to.data).ok().filter(|(to, _)| *to != from.name)?;
    let can_decrypt = release.is_some();
    Some((page, from, to, can_decrypt))
}

/// Imports one page. Parcels for which there is no space are left out, and counted in the answer.
pub(crate) fn import(tx: &mut Txn, mesh: &mut Mesh, broker: &mut Broker, bytes: &[u8]) -> Refusable<Answer> {
    const UNREADABLE: Refusal = Refusal::UnreadableStick;
    let (Page { date, number, is_last, items, .. }, from, to, can_decrypt) =
        open_page(tx, mesh, bytes).ok_or(UNREADABLE)?;
    if to != tx.site {
        return Err(Refusal::StickForOther(to).into());
    }
    if let Err(why) = mesh.admit_site(&mut tx.store, &from, can_decrypt) {
        tx.audit_refusal(&from.name, format!("a stick: {why}"));
        return Err(Refusal::Rejected(why.to_string()).into());
    }
    let items = tx.store.encryption.cipher.decrypt_page(&items).ok_or(UNREADABLE)?;
    let Items(items) = wire::decode_known(&items).or(Err(UNREADABLE))?;
    mesh.router.add_stick_link(tx.now, &from.name, from.is_leaf());
    if mesh.is_leaf() {
        tx.raise(Effect::MapImported);
    }
    // The time on the stick adds to each item's age, but only if both sites trust their dates.
    let written = date.filter(|_| tx.calendar.is_trusted());
    let carried_for = written.map(|written| Calendar::least_between(written, tx.date())).unwrap_or_default();
    let (mut parcels, mut refused) = (0, 0);
    for item in items {
        match item {
            Item::Revocation(statement) if mesh.enrol(&mut tx.store, &statement) => {}
            Item::Revocation(_) => return Err(UNREADABLE.into()),
            Item::Record(bytes, age) => {
                let born = tx.now - age.saturating_add(carried_for);
                let record = open_record(&mut tx.store, mesh, bytes, born).or(Err(UNREADABLE))?;
                // The router is not told who sent the record, so it floods it to the writer too, whose store may be
                // lost.
                record.into_iter().for_each(|record| mesh.router.receive(tx.now, &tx.site, record));
            }
            Item::Parcel(header, mut hop_header, body) => {
                hop_header.age = hop_header.age.saturating_add(carried_for);
                hop_header.hops_without_wait = 0;
                let body = HashedBody::new(body);
                let parcel = open_parcel(tx, mesh, header, hop_header, &body, false).or(Err(UNREADABLE))?;
                // Nothing acknowledges an exported parcel, so this site's custody of it ends when its receipt comes
                // through.
                if let (Kind::Receipt(receipt), None) = (&parcel.header.kind, &parcel.rejection) {
                    broker.forwarder.settle(tx, &parcel.header, receipt)?;
                }
                match arrivals::receive(tx, mesh, broker, parcel)? {
                    Verdict::NoSpace(_) => refused += 1,
                    Verdict::Done => parcels += 1,
                    Verdict::Onward(parcel) => {
                        broker.forwarder.carry(tx, &mut mesh.router, parcel)?;
                        parcels += 1;
                    }
                }
            }
        }
    }
    Ok(Answer::Imported { from: from.name, number, is_last, parcels, no_room: refused })
}
