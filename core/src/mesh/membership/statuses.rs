//! What the membership records and reports for operators: roles, versions, and which members are admins.

use bytes::Bytes;
use std::time::Duration;

use waypost_mcl::administration::{MemberRole, MemberState, MemberStatus};
use waypost_routing::{SiteName, Time};

use super::{KeyStatus, Membership, Pin, Release};
use crate::model::ReleaseNumber;
use crate::store::Store;

/// How often the time of a remote client's last connection is stored.
const CONNECTIONS_SAVED_EVERY: Duration = Duration::from_secs(60);

impl Pin {
    fn state(&self) -> MemberState {
        match self.status {
            KeyStatus::Revoked | KeyStatus::Orphaned => MemberState::Revoked,
            KeyStatus::Valid if self.release() != Release::Unheard || self.last_connected.is_some() => {
                MemberState::Joined
            }
            KeyStatus::Valid | KeyStatus::Replaced => MemberState::Invited,
        }
    }
}

impl Membership {
    /// Records the role of a member whose certificate has just been admitted.
    pub(crate) fn record_role(&mut self, store: &mut Store, name: &SiteName, role: MemberRole) {
        if let Some(pin) = self.pins.get_mut(name).filter(|pin| pin.role.is_none()) {
            pin.role = Some(role);
            pin.save(store);
        }
    }

    /// Records the release that a site's newest link-state record names.
    pub(crate) fn record_version(
        &mut self,
        store: &mut Store,
        name: &SiteName,
        version: Option<ReleaseNumber>,
    ) {
        if let Some(pin) = self.pins.get_mut(name).filter(|pin| pin.version != version) {
            pin.version = version;
            pin.save(store);
        }
    }

    /// Records that a remote client has connected.
    pub(crate) fn record_connection(&mut self, store: &mut Store, name: &SiteName, now: Time) {
        let is_due =
            |pin: &&mut Pin| pin.last_connected.is_none_or(|last| now.since(last) >= CONNECTIONS_SAVED_EVERY);
        if let Some(pin) = self.pins.get_mut(name).filter(is_due) {
            (pin.role, pin.last_connected) = (Some(MemberRole::Client), Some(now));
            pin.save(store);
        }
    }

    /// The role of a member, if its own certificate has been seen.
    pub(crate) fn role(&self, name: &SiteName) -> Option<MemberRole> {
        self.pins.get(name)?.role
    }

    /// The statement by which the mesh key has made the valid key of a name an admin, if there is one.
    pub(crate) fn appointment(&self, name: &SiteName) -> Option<&Bytes> {
        self.revocations.appointment(self.holder(name)?)
    }

    /// The sites that this site has invited, and has not heard from.
    pub(crate) fn invited_sites(&self) -> impl Iterator<Item = &SiteName> {
        let is_site = |pin: &Pin| {
            pin.role.is_some_and(|role| !matches!(role, MemberRole::Client | MemberRole::RelayOnly))
        };
        let is_invited = move |pin: &Pin| {
            pin.status == KeyStatus::Valid && pin.state() == MemberState::Invited && is_site(pin)
        };
        self.pins.iter().filter(move |(_, pin)| is_invited(pin)).map(|(name, _)| name)
    }

    /// Every name that has a pin or that the mesh key has revoked, in order.
    pub(crate) fn statuses(&self, now: Time) -> Vec<MemberStatus> {
        let pinned = self.pins.iter().map(|(name, pin)| {
            let is_old = matches!(pin.release(), Release::PerhapsOld | Release::Old(_));
            let version = if is_old { Some([0, 1, 0]) } else { pin.version };
            MemberStatus {
                site: name.clone(),
                role: pin.role,
                admin: self.appointment(name).is_some(),
                state: pin.state(),
                version: version.map(|[major, minor, patch]| format!("{major}.{minor}.{patch}")),
                last_heard_s: pin.last_connected.map(|last| now.since(last).as_secs()),
                is_old,
                incarnation: (Some(pin.lineage.holder.id), None),
                last_generation: pin
                    .lineage
                    .holder
                    .generation
                    .max(self.revocations.last_generation(&pin.lineage)),
            }
        });
        let unseen = self.revocations.latest_by_mesh_key().filter(|it| !self.has_seen(&it.name));
        let unseen = unseen.map(|revocation| MemberStatus {
            site: revocation.name.clone(),
            role: None,
            admin: false,
            state: if revocation.replaced { MemberState::Invited } else { MemberState::Revoked },
            version: None,
            last_heard_s: None,
            is_old: false,
            incarnation: (None, None),
            last_generation: revocation.below,
        });
        let mut all = Vec::from_iter(pinned.chain(unseen));
        all.sort_by(|a, b| a.site.cmp(&b.site));
        all
    }
}
