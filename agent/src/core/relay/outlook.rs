//! What health needs to know of tracks.

use std::collections::BTreeMap;

use waypost_routing::{SiteName, Time};

use super::{Relay, Track};

/// How the parcels that a site holds for one destination are getting on.
pub(crate) struct Outlook<'a> {
    /// When a next hop last took one, in the track that has stood still longest.
    pub(crate) last_progress: Time,
    /// A next hop that has no room for them.
    pub(crate) refused_by: Option<&'a SiteName>,
    /// A next hop that has been sent some of them, and has not answered yet.
    pub(crate) unanswered_by: Option<&'a SiteName>,
}

impl Relay {
    pub(crate) fn outlooks(&self) -> BTreeMap<&SiteName, Outlook<'_>> {
        let mut outlooks = BTreeMap::new();
        // A probe leaves again and again, and shows no progress.
        let has_parcels =
            |Track { row, .. }: &&Track| row.tickets.iter().sum::<u64>() > row.probe_end.is_some().into();
        for track in self.tracks.values().filter(has_parcels) {
            let last_progress = track.row.last_progress;
            let outlook = outlooks.entry(&track.row.id.to).or_insert(Outlook {
                last_progress,
                refused_by: None,
                unanswered_by: None,
            });
            outlook.unanswered_by =
                outlook.unanswered_by.or(track.next_hop.as_ref().filter(|_| !track.in_flight.is_empty()));
            outlook.last_progress = outlook.last_progress.min(last_progress);
            outlook.refused_by =
                outlook.refused_by.or(track.next_hop.as_ref().filter(|_| track.refused.is_some()));
        }
        outlooks
    }
}
