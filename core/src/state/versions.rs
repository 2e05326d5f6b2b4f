//! Issues the versions of this site's publications, and indexes the parcels that a newer version may supersede.
//!
//! The outbox and the forwarder list here each parcel that carries a topic version. When they add a parcel that
//! supersedes, the index gives them the older parcels of the same topic, origin and flow.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Topic, wire};
use waypost_routing::SiteName;

use crate::model::{Flow, LaneId, Result, TopicVersion, Transfer, Version};
use crate::store::{Key, Store, Table};
use crate::txn::Txn;

impl Version {
    /// Issues a version that is newer than every other from this store.
    pub(crate) fn next(tx: &mut Txn) -> Result<Self> {
        let key = Table::Site.key().name("stamp");
        let last = tx.store.get(&key)?.unwrap_or(Self { store: tx.epoch.to_bits(), serial: 0 });
        // Following the date lets a site that was restored from a backup get past the versions that it has forgotten.
        let date = u64::try_from(tx.date().as_millis()).unwrap_or(0);
        let next = Self { serial: date.max(last.serial + 1), ..last };
        tx.store.put(key, &next);
        Ok(next)
    }

    /// The mark for a parcel that has this version of a topic.
    pub(crate) fn of_topic(self, store: &Store, topic: &Topic, supersedes: bool) -> TopicVersion {
        TopicVersion { topic: store.encryption.blind(topic.as_str().as_bytes()), version: self, supersedes }
    }
}

/// The row that keeps the body of a parcel with a topic version.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum BodyOwner {
    /// A parcel in the outbox, by its lane and first number.
    KeptParcel(LaneId, u64),
    /// A custody record of the forwarder.
    Custody(Transfer),
}

impl BodyOwner {
    /// The lane of a parcel that is in the outbox.
    fn lane(self) -> Option<LaneId> {
        match self {
            Self::KeptParcel(lane, _) => Some(lane),
            Self::Custody(_) => None,
        }
    }

    fn is_in_outbox(self) -> bool {
        self.lane().is_some()
    }
}

impl TopicVersion {
    /// The prefix of the keys of the topic's parcels from one store, for all flows.
    fn all_series(self, from: &SiteName, is_in_outbox: bool) -> Key {
        Table::TopicVersions
            .key()
            .fixed(&wire::encode(&(is_in_outbox, from, self.version.store)))
            .fixed(&self.topic)
    }

    /// The prefix of the keys of all the parcels that can supersede one another.
    fn series(self, from: &SiteName, to: &Flow, is_in_outbox: bool) -> Key {
        self.all_series(from, is_in_outbox).fixed(&wire::encode(&(&to.site, &to.mailbox)))
    }

    fn key(self, from: &SiteName, to: &Flow, holder: BodyOwner) -> Key {
        self.series(from, to, holder.is_in_outbox()).number(self.version.serial).fixed(&wire::encode(&holder))
    }

    /// Adds a parcel to the index. Returns the holders, of the same kind, of the older parcels that it supersedes.
    pub(crate) fn note(
        self,
        store: &mut Store,
        from: &SiteName,
        to: &Flow,
        holder: BodyOwner,
    ) -> Result<Vec<BodyOwner>> {
        store.put(self.key(from, to, holder), &(self.version.serial, holder));
        let series = self.series(from, to, holder.is_in_outbox());
        let (mut older, mut next) = (Vec::new(), series.clone());
        while self.supersedes
            && let Some((key, (serial, other))) = store.first::<(u64, BodyOwner)>(&series, next)?
            && serial < self.version.serial
        {
            older.push(other);
            next = key.next();
        }
        Ok(older)
    }

    /// Whether the outbox has an older version of the topic, which `to` has not yet confirmed.
    pub(crate) fn has_older_in_outbox(self, tx: &Txn, to: &Flow) -> Result<bool> {
        let series = self.series(&tx.site, to, true);
        let oldest = tx.store.first::<(u64, BodyOwner)>(&series, series.clone())?;
        Ok(oldest.is_some_and(|(_, (serial, _))| serial < self.version.serial))
    }

    /// A lane of the next flow, after `after`, for which the outbox has any version of the topic.
    pub(crate) fn next_lane_in_outbox(self, tx: &Txn, after: Option<&Flow>) -> Result<Option<LaneId>> {
        let all = self.all_series(&tx.site, true);
        let from = after.map_or(all.clone(), |flow| self.series(&tx.site, flow, true).past_prefix());
        Ok(tx.store.first::<(u64, BodyOwner)>(&all, from)?.and_then(|(_, (_, holder))| holder.lane()))
    }

    /// Removes the outbox's older versions for one flow from the index, and returns their lanes.
    pub(crate) fn forget_older_in_outbox(self, tx: &mut Txn, to: &Flow) -> Result<BTreeSet<LaneId>> {
        let (series, mut lanes) = (self.series(&tx.site, to, true), BTreeSet::new());
        let mut next = series.clone();
        while let Some((key, (serial, holder))) = tx.store.first::<(u64, BodyOwner)>(&series, next)?
            && serial < self.version.serial
        {
            lanes.extend(holder.lane());
            next = key.clone().next();
            tx.store.delete(key);
        }
        Ok(lanes)
    }

    /// Removes a parcel from the index.
    pub(crate) fn forget(self, store: &mut Store, from: &SiteName, to: &Flow, holder: BodyOwner) {
        store.delete(self.key(from, to, holder));
    }
}
