//! Letting go of carried parcels that no longer need to travel.
//!
//! A parcel may reach its destination by a stick or by another path, or be cancelled, while this site waits for a link
//! that never returns. So a relay that has no link for a track tells the parcels' origin, which answers once it has let
//! go of them itself (`outbox/settled.rs`). Dropping a carried copy too soon would only cost time, since the origin keeps
//! its own until the destination's receipt.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use waypost_mcl::Priority;
use waypost_routing::{SiteName, Time};

use super::{Relay, Slot, TrackId, TrackNo, Transfer};
use crate::core::context::Context;
use crate::core::deadlines::{Backoff, Deadlines};
use crate::core::parcel::{Journey, Kind, Label, Receipt, Remarks, Stranded};
use crate::core::store::Result;

/// The pauses before a track with no link is reported. Its origin remembers a report, so the repeats only make good one
/// that was lost.
const REPORTING: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(3600) };

#[derive(Default)]
pub(super) struct Releasing {
    /// When to report each track that has no link.
    pub(super) reports: Deadlines<TrackNo>,
    reports_sent: u64,
    /// The tickets that have still to be ended, when there were too many for one step.
    unfinished: VecDeque<(TrackNo, Range<u64>)>,
    /// The tracks for revoked sites, all of whose tickets are to be ended.
    abandoned: BTreeSet<TrackNo>,
}

impl Relay {
    /// When [`advance`](Self::advance) has work, if the next commit has room for it.
    pub(crate) fn next_report(&self) -> Option<Time> {
        let Releasing { reports, unfinished, abandoned, .. } = &self.releasing;
        if unfinished.is_empty() && abandoned.is_empty() { reports.next() } else { Some(Time::ZERO) }
    }

    /// Ends released tickets, and sends the reports that are due.
    pub(crate) fn advance(&mut self, cx: &mut Context) -> Result<()> {
        while !cx.should_pause()
            && let Some(track) = self.releasing.abandoned.pop_first()
        {
            self.end(cx, Transfer { track, slot: Slot::Probe })?;
            self.release(cx, track, 0..u64::MAX)?;
        }
        while !cx.should_pause()
            && let Some((track, numbers)) = self.releasing.unfinished.pop_front()
        {
            self.release(cx, track, numbers)?;
        }
        while !cx.should_pause()
            && let Some(track) = self.releasing.reports.pop_due(cx.now)
        {
            self.report(cx, track)?;
        }
        Ok(())
    }

    /// A track has been steered. If it is stranded it will be reported, and if its destination is revoked it is dropped.
    pub(super) fn watch(&mut self, cx: &Context, number: TrackNo) {
        let track = self.tracks.get_mut(&number).expect("it has just been steered");
        let id = &track.row.id;
        // This site's own messages stay, for `waypost outbox redirect`.
        let has_own_messages = id.from == cx.site && track.parcels > 0 && !id.recalls;
        if track.link.is_none() && !has_own_messages && cx.roll.is_gone(&id.to) {
            self.releasing.abandoned.insert(number);
        } else if track.link.is_some() || track.parcels == 0 || id.from == cx.site || id.to == cx.site {
            track.reports = 0;
            self.releasing.reports.clear(&number);
        } else if !self.releasing.reports.contains(&number) {
            self.releasing.reports.set(number, cx.now + REPORTING.after(track.reports));
        }
    }

    /// The report is a receipt that confirms nothing, since every release carries those.
    fn report(&mut self, cx: &mut Context, number: TrackNo) -> Result<()> {
        let track = self.tracks.get_mut(&number).expect("a track's timer ends with it");
        let Some(lowest) = track.lowest(&cx.store)? else { return Ok(()) };
        track.reports += 1;
        self.releasing.reports_sent += 1;
        let stranded = Some(Stranded { to: track.row.id.to.clone(), lowest });
        let receipt = Receipt {
            epoch: cx.epoch,
            serial: self.releasing.reports_sent,
            next: 0,
            void: Vec::new(),
            held: Vec::new(),
            stuck: None,
            echo: None,
            remarks: Remarks { stranded, ..Remarks::default() },
        };
        let label = Label {
            from: cx.site.clone(),
            to: track.row.id.from.clone(),
            lane: track.row.id.lane,
            mailbox: track.row.mailbox.clone(),
            priority: Priority::default(),
            kind: Kind::Receipt(receipt),
            given_up: 0..0,
        };
        self.watch(cx, number);
        self.send_control(cx, &label, Journey::default())
    }

    /// The origin of a lane, which signed `label`, has let go of all below `floor`.
    pub(crate) fn release_below(&mut self, cx: &mut Context, label: &Label, floor: u64) -> Result<()> {
        for number in self.tracks_of(label.lane, &label.from) {
            let track = self.tracks.get_mut(&number).expect("it was just listed");
            track.reports = 0;
            self.releasing.reports.clear(&number);
            if track.row.probe_end.is_some_and(|end| (1..=floor).contains(&end)) {
                self.end(cx, Transfer { track: number, slot: Slot::Probe })?;
            }
            self.release(cx, number, 0..floor)?;
        }
        Ok(())
    }

    /// This site's messages for `site` have been redirected. A salvage may have left tickets whose lane has lost its copy.
    pub(crate) fn release_own_to(&mut self, cx: &Context, site: &SiteName) {
        let is_own = |id: &TrackId| id.from == cx.site && id.to == *site && !id.recalls;
        let tracks = self.tracks.iter().filter(|(_, track)| is_own(&track.row.id));
        self.releasing.unfinished.extend(tracks.map(|(&number, _)| (number, 0..u64::MAX)));
    }

    /// The origin of a lane, which signed `label`, has cancelled all the messages with these numbers.
    pub(super) fn release_cancelled(
        &mut self,
        cx: &mut Context,
        label: &Label,
        numbers: &Range<u64>,
    ) -> Result<()> {
        for track in self.tracks_of(label.lane, &label.from) {
            if !self.tracks[&track].row.id.recalls {
                self.release(cx, track, numbers.clone())?;
            }
        }
        Ok(())
    }

    /// Ends a track's tickets for some numbers: now, as far as the step allows, and the rest soon.
    pub(super) fn release(
        &mut self,
        cx: &mut Context,
        track: TrackNo,
        mut numbers: Range<u64>,
    ) -> Result<()> {
        while let Some(tickets) = self.tracks.get(&track)
            && let Some((number, _)) = tickets.at_or_above(&cx.store, numbers.start)?
            && number < numbers.end
        {
            self.end(cx, Transfer { track, slot: Slot::At(number) })?;
            numbers.start = number + 1;
            if cx.should_pause() {
                self.releasing.unfinished.push_front((track, numbers));
                break;
            }
        }
        self.review(track);
        Ok(())
    }
}
