//! Best-effort parcels on their way. They have no number, ticket or receipt, and touch no disk.

use std::time::Duration;

use bytes::Bytes;
use waypost_mcl::Priority;
use waypost_routing::SiteName;

use super::{Contender, Relay};
use crate::core::context::Context;
use crate::core::frame::Frame;
use crate::core::io::LinkId;
use crate::core::links::Links;
use crate::core::outbox::Heading;
use crate::core::parcel::{Kind, LaneId, Letter, Life, Messages, Parcel, Standing};

impl Relay {
    pub(crate) fn send_fleeting(
        &mut self,
        cx: &mut Context,
        heading: &Heading,
        ttl: Option<Duration>,
        letters: &[Letter],
    ) {
        let body = Letter::write_all(letters);
        let standing = Standing { floor: 0, follows: None };
        let run = Messages {
            first: 0,
            count: letters.len() as u32,
            hash: blake3::hash(&body).into(),
            ttl,
            awaited: false,
            standing,
        };
        let label = heading.label(
            &cx.site,
            LaneId { epoch: cx.epoch, index: 0 },
            heading.priority,
            Kind::Fleeting(run),
        );
        let parcel =
            Parcel { signed: cx.sign(&label), label, journey: heading.journey(), body: Bytes::from(body) };
        self.carry_fleeting(cx, parcel);
    }

    /// Lines a parcel up for its next hop, or drops it.
    pub(crate) fn carry_fleeting(&mut self, cx: &mut Context, parcel: Parcel) {
        let way = cx.router.way(cx.now, &parcel.label.to, &parcel.journey.constraints);
        let Some(hop) = way.filter(|way| way.up).and_then(|way| way.sites.into_iter().next()) else { return };
        if parcel.journey.hops < cx.settings.limits.rushed_hops && cx.room.charge_memory(parcel.body.len()) {
            let (priority, life) = (parcel.label.priority, parcel.life(cx.now));
            self.lines.entry(hop.clone()).or_default().join(
                Contender::Fleeting(priority),
                priority,
                life.born,
            );
            self.fleeting.entry((hop, priority)).or_default().push_back((parcel, life));
        }
    }

    pub(super) fn dispatch_fleeting(
        &mut self,
        cx: &mut Context,
        links: &mut Links,
        hop: &SiteName,
        link: LinkId,
        priority: Priority,
    ) {
        let Some(waiting) = self.fleeting.get_mut(&(hop.clone(), priority)) else { return };
        let Some((Parcel { signed, mut journey, body, .. }, life)) = waiting.pop_front() else { return };
        if let Some((_, Life { born, .. })) = waiting.front() {
            self.lines.entry(hop.clone()).or_default().join(Contender::Fleeting(priority), priority, *born);
        }
        cx.room.refund_memory(body.len());
        if !life.is_over(cx.now) {
            journey.age = cx.now.since(life.born);
            cx.emit(links.frame(link, &Frame::Fleeting { label: signed, journey, body }));
        }
    }

    /// Drops what waits for links that have gone down.
    pub(super) fn drop_fleeting(&mut self, cx: &mut Context, links: &Links) {
        for (_, waiting) in
            self.fleeting.extract_if(.., |(hop, _), waiting| waiting.is_empty() || links.to(hop).is_none())
        {
            waiting.iter().for_each(|(parcel, _)| cx.room.refund_memory(parcel.body.len()));
        }
    }
}
