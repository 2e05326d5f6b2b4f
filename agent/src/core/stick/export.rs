//! Writing a stick: revocations, the map, then the site's own parcels, then the rest of its tickets. So a probe follows the
//! parcels that it asks about, as it does on a link.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_mcl::limits::BODY;
use waypost_mcl::protocol::Answer;
use waypost_mcl::trust::Purpose;
use waypost_mcl::{Refusal, wire};
use waypost_routing::{Constraints, RecordKey, SiteName};

use super::{ITEMS, Item, Items, Page};
use crate::core::context::Context;
use crate::core::parcel::{LaneId, Signed};
use crate::core::post::Post;
use crate::core::relay::Transfer;
use crate::core::store::Result;

/// How far an export has got. The client keeps it, so the agent need remember nothing.
#[derive(Serialize, Deserialize)]
enum Place {
    /// At this one.
    Revocations(usize),
    /// After this record.
    Records(Option<RecordKey>),
    /// At this number of this lane.
    Kept(Option<(LaneId, u64)>),
    /// After this ticket.
    Tickets(Option<Transfer>),
    End,
}

/// Writes the page for `site` that starts at `from`.
pub(crate) fn export(cx: &mut Context, post: &mut Post, site: &SiteName, from: &Bytes) -> Result<Answer> {
    if *site == cx.site {
        return Ok(Answer::Refused(Refusal::StickForSelf));
    }
    let (number, mut place) = wire::decode(from).unwrap_or((0_u64, Place::Revocations(0)));
    let (mut items, mut bytes) = (Vec::new(), 0);
    let goes = |cx: &mut Context, to: &SiteName, constraints: &Constraints| {
        to == site || cx.router.way(cx.now, to, constraints).is_some_and(|way| way.sites.contains(site))
    };
    for _ in 0..ITEMS {
        let item;
        (item, place) = match place {
            _ if bytes >= cx.settings.limits.page_bytes => break,
            Place::End => break,
            Place::Revocations(index) => match cx.roll.revocation(index) {
                Some(paper) => (Some(Item::Revocation(paper.clone())), Place::Revocations(index + 1)),
                None => (None, Place::Records(None)),
            },
            Place::Records(after) => match cx.router.record_after(after.as_ref()) {
                // Only a long timetable is too large, and a site with no link can do without it.
                Some(it) => (
                    (it.sealed.len() <= BODY).then(|| Item::Record(it.sealed.clone(), cx.now.since(it.born))),
                    Place::Records(Some(it.record.key())),
                ),
                None => (None, Place::Kept(None)),
            },
            Place::Kept(at) => match post.outbox.copy(cx, &mut post.relay, at, goes)? {
                Some((item, next)) => (item, Place::Kept(Some(next))),
                None => (None, Place::Tickets(None)),
            },
            Place::Tickets(after) => match post.relay.copy(cx, after, goes)? {
                Some((item, last)) => (item, Place::Tickets(Some(last))),
                None => (None, Place::End),
            },
        };
        bytes += item.as_ref().map_or(0, Item::size);
        items.extend(item);
    }
    let parcels = items.iter().filter(|item| matches!(item, Item::Parcel(..))).count() as u64;
    let (data, is_last) = (wire::encode(site), matches!(place, Place::End));
    let to = Signed { signature: cx.trust.sign(Purpose::Stick, &data), data };
    let date = cx.calendar.is_trusted().then(|| cx.router.date(cx.now));
    let reader = cx.roll.holder(site);
    let items = cx.trust.seal(reader, &wire::encode(&Items(items)));
    let page = cx.trust.seal(None, &wire::encode(&Page { to, date, number, is_last, items }));
    let rest = (!is_last).then(|| wire::encode(&(number.saturating_add(1), place)));
    Ok(Answer::Exported { page, parcels, open_to_all: reader.is_none(), rest })
}
