//! What this site knows of the mesh: the map, the subscriptions and services of other sites, and which keys are valid.
//!
//! The layers above ask [`Mesh`] for routes and subscribers, and have it sign and encrypt what they send.

mod asking;
mod directory;
mod gossip;
mod interests;
mod membership;
pub(crate) mod rollback;
pub(crate) mod sealing;
mod signatures;

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use tracing::warn;
use waypost_mcl::access::Lineage;
use waypost_mcl::administration::MemberRole;
use waypost_mcl::trust::{Member, Purpose, Trust};
use waypost_mcl::wire;
use waypost_routing::{Identity, Path, Record, RecordKey, Router, SiteName, Time};

use crate::model::{
    LaneKey, ParcelHeader, Rejection, Result, Signed, decode_record, decode_with_release,
    encode_stating_release, this_release,
};
use crate::store::{Key, Store, Table, damaged};
use crate::txn::{Salvage, Txn};
pub(crate) use directory::{Advertisement, Directory};
use interests::Interests;
pub(crate) use membership::{Challenge, KeyStatus, Membership, Release, checksum_frame};
pub(crate) use sealing::WireBody;
pub(crate) use signatures::{HashedBody, open_parcel, open_record};

/// The work of making a signature, as the number of bytes that take about as long to store.
const SIGNATURE_WORK: usize = 16 << 10;

pub(crate) struct Mesh {
    pub(crate) router: Router,
    pub(crate) directory: Directory,
    pub(crate) membership: Membership,
    /// This site's own key, and the mesh key against which others are checked.
    pub(crate) trust: Box<dyn Trust>,
    /// The sites, including this one, that are known to run on two machines.
    pub(crate) cloned: BTreeSet<SiteName>,
    /// At a leaf, what it asks about other leaves.
    interests: Interests,
    /// At a relay, the serial of each leaf's last `Ask`, until it has been answered.
    unanswered: BTreeMap<SiteName, u64>,
}

fn draining_key() -> Key {
    Table::Site.key().name("draining")
}

impl Mesh {
    /// Loads the stored map and membership, and changes nothing.
    pub(crate) fn recover(tx: &Txn, trust: Box<dyn Trust>) -> Result<Self> {
        let undecodable = |_| damaged(&Table::Records.key(), "is not a link-state record");
        let rows = tx.store.all(Table::Records)?.into_iter();
        let records = rows.map(|(bytes, born)| decode_record(bytes, born).map_err(undecodable));
        let (leaf, generation) = (trust.member().is_leaf(), trust.member().lineage.holder.generation);
        let default_route = tx.settings.default_route.clone();
        let identity = Identity { site: tx.site.clone(), leaf, generation, epoch: tx.epoch, default_route };
        let router = Router::new(tx.now, identity, records.collect::<Result<Vec<_>>>()?);
        let membership = Membership::recover(&tx.store)?;
        let (directory, cloned, interests, unanswered) = Default::default();
        Ok(Self { router, directory, membership, trust, cloned, interests, unanswered })
    }

    /// Restores what this site says about itself, and fills the directory from the stored map.
    pub(crate) fn start(&mut self, tx: &mut Txn) -> Result<()> {
        let first = self.router.record_after(None);
        let records = std::iter::successors(first, |last| self.router.record_after(Some(&last.record.key())));
        let releases = records.filter_map(|it| {
            let (record, release) =
                decode_with_release::<Record>(&wire::decode::<Signed>(&it.bytes).ok()?.data).ok()?;
            Some((record.site.clone(), record.generation(), release.is_some()))
        });
        self.membership.migrate_releases(&mut tx.store, tx.now, releases);
        self.follow_settings(tx);
        self.router.set_draining(tx.store.get(&draining_key())?.unwrap_or(false));
        rollback::recover(tx, self)?;
        self.membership.review_releases(&mut tx.store, tx.now, false);
        self.router.remote_advertisements().for_each(|added| drop(self.directory.apply_change(added)));
        Ok(())
    }

    /// Applies the default route, the `allow_to` lists, this site's own certificate, and the certificates and
    /// revocations in its folder.
    pub(crate) fn follow_settings(&mut self, tx: &mut Txn) {
        self.router.set_default_route(tx.settings.default_route.clone());
        self.want_configured(tx.now, &tx.settings);
        // A site that has been revoked still starts, and learns of it from every neighbour that refuses it.
        let _ = self.admit_site(&mut tx.store, &self.trust.member().clone(), true);
        self.membership.record_version(&mut tx.store, &tx.site, Some(this_release()));
        for statement in &tx.settings.papers {
            self.enrol(&mut tx.store, statement);
        }
    }

    /// Pins each name to the key that signed its record, if the name's own row was lost with a damaged store. Otherwise
    /// any inviter could claim the name.
    pub(crate) fn salvage(&mut self, salvage: &mut Salvage<'_>) -> Result<()> {
        self.membership = Membership::recover(&salvage.tx.store)?;
        for (_, (bytes, _)) in salvage.old.rows::<(Bytes, Time)>(Table::Records.key()) {
            let _ = open_record(&mut salvage.tx.store, self, bytes, Time::ZERO);
            salvage.pace()?;
        }
        Ok(())
    }

    pub(crate) fn site(&self) -> &SiteName {
        &self.trust.member().name
    }

    pub(crate) fn is_leaf(&self) -> bool {
        self.trust.member().is_leaf()
    }

    /// Whether a site is a leaf other than this one. A site of which nothing is known counts as one.
    pub(crate) fn is_other_leaf(&self, site: &SiteName) -> bool {
        let by_role = self.membership.role(site).map(|role| role == MemberRole::Leaf);
        site != self.site() && by_role.unwrap_or_else(|| !self.router.is_relay(site))
    }

    /// Whether this site and another are both leaves, which deal with each other only where their configs say so.
    pub(crate) fn is_kept_apart(&self, site: &SiteName) -> bool {
        self.is_leaf() && self.is_other_leaf(site)
    }

    /// Whether a site, which may be this one, is known to be one that may only relay.
    pub(crate) fn is_relay_only(&self, site: &SiteName) -> bool {
        if site == self.site() {
            self.trust.member().is_relay_only()
        } else {
            self.membership.role(site) == Some(MemberRole::RelayOnly)
        }
    }

    /// Whether no message may pass between this site and another, because one of the two may only relay.
    pub(crate) fn is_barred(&self, site: &SiteName) -> bool {
        self.is_relay_only(self.site()) || self.is_relay_only(site)
    }

    /// The route that a lane takes, which may be the default route or have links that are down.
    pub(crate) fn route(&mut self, now: Time, lane_key: &LaneKey) -> Option<Path> {
        self.router.route_at(now, lane_key.priority.level(), &lane_key.site, &lane_key.constraints)
    }

    /// Lets the router do what is due, and stores the records that have changed.
    pub(crate) fn tick(&mut self, tx: &mut Txn) {
        // If the mesh has a newer record of this site than the site itself had, its store has lost writes.
        if self.router.take_overruled() {
            rollback::announce(tx, self);
        }
        self.router.tick(tx.now, |record| {
            let data = encode_stating_release(record);
            wire::encode(&Signed { signature: self.trust.sign(Purpose::Record, &data), data })
        });
        let key = |(site, page): RecordKey| {
            Table::Records.key().name(site.ascii()).fixed(&page.number().to_be_bytes())
        };
        self.router.take_removed().into_iter().for_each(|record| tx.store.delete(key(record)));
        for signed in self.router.take_unsaved() {
            tx.store.put(key(signed.record.key()), &(&signed.bytes, signed.born));
        }
    }

    /// Starts or stops draining the site, which then takes no new messages. Returns whether that is a change.
    pub(crate) fn set_draining(&mut self, tx: &mut Txn, is_draining: bool) -> bool {
        let changes = self.router.is_draining() != is_draining;
        if changes {
            tx.store.put(draining_key(), &is_draining);
            self.router.set_draining(is_draining);
            // Neighbours whose parcels were refused meanwhile are told to send them again.
            tx.quota.freed = true;
        }
        changes
    }

    /// Checks that a certified key is not revoked and may use its name. If so, the name is pinned to that key.
    pub(crate) fn admit(&mut self, store: &mut Store, lineage: &Lineage) -> Result<(), Rejection> {
        self.membership.admit(store, lineage)
    }

    /// As [`admit`](Self::admit), for a site, whose role is recorded too, and whether it says that it can decrypt.
    pub(crate) fn admit_site(
        &mut self,
        store: &mut Store,
        member: &Member,
        can_decrypt: bool,
    ) -> Result<(), Rejection> {
        self.membership.admit(store, &member.lineage)?;
        self.membership.record_role(store, &member.name, member.role);
        self.membership.record_release(store, &member.name, can_decrypt);
        Ok(())
    }

    /// Whether a site is on the map, and its key is known too. A leaf may know another leaf by name alone.
    pub(crate) fn knows_with_key(&self, site: &SiteName) -> bool {
        self.router.knows(site) && self.membership.holder(site).is_some()
    }

    /// Applies a certificate or a revocation. Returns whether it belongs to this mesh.
    pub(crate) fn enrol(&mut self, store: &mut Store, statement: &Bytes) -> bool {
        self.membership.apply(store, &*self.trust, statement)
    }

    /// Signs the header of a parcel, and counts that toward the work of the present step.
    pub(crate) fn sign(&self, store: &Store, header: &ParcelHeader) -> Signed {
        store.count_work(SIGNATURE_WORK);
        let data = wire::encode(header);
        Signed { signature: self.trust.sign(Purpose::ParcelHeader, &data), data }
    }

    /// Starts or stops advertising something for this site, unless that is so already.
    pub(crate) fn set_advertised(&mut self, advertisement: Advertisement, is_wanted: bool) {
        let site = &self.trust.member().name;
        let is_advertised = self.directory.has(site, &advertisement);
        if is_wanted && !is_advertised {
            self.router.advertise(advertisement.encode());
            self.directory.add(site, advertisement);
        } else if is_advertised && !is_wanted {
            self.router.withdraw_advertisement(advertisement.encode());
            self.directory.remove(site, &advertisement);
        }
    }

    /// Records that another machine runs this site too, and logs it the first time.
    pub(crate) fn note_own_clone(&mut self) {
        if self.cloned.insert(self.site().clone()) {
            warn!(
                "this site has a clone: another machine runs with its key; stop one, and restart the other's agent"
            );
        }
    }
}
