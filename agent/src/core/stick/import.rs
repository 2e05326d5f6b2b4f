//! Reading a stick. Its parcels are checked and taken as if they had crossed a link.

use std::time::Duration;

use waypost_mcl::protocol::Answer;
use waypost_mcl::trust::{Member, Purpose};
use waypost_mcl::{Refusal, wire};
use waypost_routing::SiteName;

use super::{Item, Items, Page};
use crate::core::arrivals::{self, Sorted};
use crate::core::calendar::Calendar;
use crate::core::context::Context;
use crate::core::frame;
use crate::core::parcel::{Journey, Kind};
use crate::core::post::Post;
use crate::core::store::Result;

fn open(cx: &mut Context, sealed: &[u8]) -> Option<(Page, Member, SiteName)> {
    let page: Page = wire::decode_known(&cx.trust.unseal(sealed)?).ok()?;
    let from = cx.trust.verify(Purpose::Stick, &page.to.data, &page.to.signature)?;
    let to = wire::decode_known(&page.to.data).ok().filter(|to| *to != from.name)?;
    Some((page, from, to))
}

/// Takes what there is room for of one page.
pub(crate) fn import(cx: &mut Context, post: &mut Post, sealed: &[u8]) -> Result<Answer> {
    let Some((Page { date, number, is_last, items, .. }, from, to)) = open(cx, sealed) else {
        return Ok(Answer::Refused(Refusal::UnreadableStick));
    };
    if to != cx.site {
        return Ok(Answer::Refused(Refusal::StickForOther(to)));
    }
    if let Err(why) = cx.admit(&from.lineage) {
        cx.audit_refusal(&from.name, format!("a stick: {why}"));
        return Ok(Answer::Refused(Refusal::Unwelcome(why.to_string())));
    }
    let Some(Items(items)) = cx.trust.unseal(&items).and_then(|items| wire::decode_known(&items).ok()) else {
        return Ok(Answer::Refused(Refusal::UnreadableStick));
    };
    cx.router.met(cx.now, &from.name, from.leaf);
    let carried_for = date
        .filter(|_| cx.calendar.is_trusted())
        .map_or(Duration::ZERO, |date| Calendar::surely_between(date, cx.router.date(cx.now)));
    let (mut parcels, mut no_room) = (0, 0);
    for item in items {
        match item {
            Item::Revocation(paper) if cx.enrol(&paper) => {}
            Item::Revocation(_) => return Ok(Answer::Refused(Refusal::UnreadableStick)),
            Item::Record(sealed, age) => {
                let born = cx.now - age.saturating_add(carried_for);
                let Ok(advert) = frame::open_record(cx, sealed, born) else {
                    return Ok(Answer::Refused(Refusal::UnreadableStick));
                };
                // Its writer is not spared the news, for it may have lost its store since.
                advert.into_iter().for_each(|advert| cx.router.receive(cx.now, &cx.site, advert));
            }
            Item::Parcel(label, journey, body) => {
                let journey = Journey { age: journey.age.saturating_add(carried_for), rushed: 0, ..journey };
                let Ok(parcel) = arrivals::open(cx, label, journey, &arrivals::hashed(body), false) else {
                    return Ok(Answer::Refused(Refusal::UnreadableStick));
                };
                if let (Kind::Receipt(receipt), None) = (&parcel.label.kind, &parcel.unwelcome) {
                    post.relay.settle(cx, &parcel.label, receipt)?;
                }
                match arrivals::sort(cx, post, parcel)? {
                    Sorted::NoRoom(_) => {
                        no_room += 1;
                        continue;
                    }
                    Sorted::Onward(parcel) => post.relay.carry(cx, parcel)?,
                    Sorted::Done => {}
                }
                parcels += 1;
            }
        }
    }
    Ok(Answer::Imported { from: from.name, number, is_last, parcels, no_room })
}
