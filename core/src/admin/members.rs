//! The report behind `waypost members`: every name that this site has a certificate or a revocation for.

use std::collections::BTreeMap;
use std::time::Duration;

use waypost_mcl::administration::{MemberState, MemberStatus};
use waypost_routing::SiteName;

use crate::mesh::Mesh;
use crate::txn::Txn;

/// Combines the membership with what the map says about each site.
pub(super) fn report(tx: &Txn, mesh: &mut Mesh) -> Vec<MemberStatus> {
    let (silences, mut members) = (silences(tx, mesh), mesh.membership.statuses(tx.now));
    for member in members.iter_mut().filter(|member| member.state != MemberState::Revoked) {
        member.incarnation.1 = mesh.directory.rollback(&member.site);
        if member.state == MemberState::Joined
            && let Some(silence) = silences.get(&member.site)
        {
            member.last_heard_s = Some(silence.as_secs());
        }
    }
    members
}

/// How long ago each site on the map was last known to have a link. Nothing new is known about a site that lies beyond an
/// unreachable one, so it counts as silent for as long as that one.
fn silences(tx: &Txn, mesh: &mut Mesh) -> BTreeMap<SiteName, Duration> {
    let chart = mesh.router.chart(tx.now);
    let mut silences = chart.unlinked_for.clone();
    for path in mesh.router.paths(tx.now).iter().filter(|path| !path.up) {
        let beyond = chart.obstacle(&tx.site, path).and_then(|(_, far, _)| chart.unlinked_for.get(far));
        if let Some((site, &silence)) = path.sites.last().zip(beyond) {
            silences.entry(site.clone()).or_insert(silence);
        }
    }
    silences.insert(tx.site.clone(), Duration::ZERO);
    silences
}
