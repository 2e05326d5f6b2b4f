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

/// The sections of the index. Their numbers are part of the store's format.
#[derive(Clone, Copy)]
enum Section {
    Custody = 0,
    Outbox = 1,
    /// Parcels in the outbox that a withdrawal follows. They can still be superseded.
    Withdrawn = 2,
}

impl BodyOwner {
    /// The lane of a parcel that is in the outbox.
    fn lane(self) -> Option<LaneId> {
        match self {
            Self::KeptParcel(lane, _) => Some(lane),
            Self::Custody(_) => None,
        }
    }

    /// The sections of the index in which the parcel can be listed. It starts in the first.
    fn sections(self) -> &'static [Section] {
        match self {
            Self::KeptParcel(..) => &[Section::Outbox, Section::Withdrawn],
            Self::Custody(_) => &[Section::Custody],
        }
    }
}

/// A row of the index: the serial of a parcel's version, and the parcel.
type Row = (u64, BodyOwner);

fn row_key(series: Key, (serial, holder): Row) -> Key {
    series.number(serial).fixed(&wire::encode(&holder))
}

impl TopicVersion {
    /// The prefix of the keys of the topic's parcels from one store, for all flows.
    fn all_series(self, section: Section, from: &SiteName) -> Key {
        Table::TopicVersions
            .key()
            .fixed(&[section as u8])
            .fixed(&wire::encode(&(from, self.version.store)))
            .fixed(&self.topic)
    }

    /// The prefix of the keys of the topic's parcels for one flow.
    fn series(self, section: Section, from: &SiteName, to: &Flow) -> Key {
        self.all_series(section, from).fixed(&wire::encode(&(&to.site, &to.mailbox)))
    }

    /// The rows of a series that have older versions than this one.
    fn older(self, store: &Store, series: &Key) -> Result<Vec<Row>> {
        let (mut rows, mut next) = (Vec::new(), series.clone());
        while let Some((key, row @ (serial, _))) = store.first::<Row>(series, next)?
            && serial < self.version.serial
        {
            rows.push(row);
            next = key.next();
        }
        Ok(rows)
    }

    /// Adds a parcel to the index. Returns the holders, of the same kind, of the older parcels that it supersedes.
    pub(crate) fn note(
        self,
        store: &mut Store,
        from: &SiteName,
        to: &Flow,
        holder: BodyOwner,
    ) -> Result<Vec<BodyOwner>> {
        let row = (self.version.serial, holder);
        store.put(row_key(self.series(holder.sections()[0], from, to), row), &row);
        let mut superseded = Vec::new();
        for &section in holder.sections().iter().filter(|_| self.supersedes) {
            superseded.extend(
                self.older(store, &self.series(section, from, to))?.into_iter().map(|(_, older)| older),
            );
        }
        Ok(superseded)
    }

    /// Whether the outbox has an older version of the topic for `to`, which is neither confirmed nor withdrawn.
    pub(crate) fn has_older_in_outbox(self, tx: &Txn, to: &Flow) -> Result<bool> {
        let series = self.series(Section::Outbox, &tx.site, to);
        let oldest = tx.store.first::<Row>(&series, series.clone())?;
        Ok(oldest.is_some_and(|(_, (serial, _))| serial < self.version.serial))
    }

    /// A lane of the next flow, after `after`, for which the outbox has a version of the topic that is not withdrawn.
    pub(crate) fn next_lane_in_outbox(self, tx: &Txn, after: Option<&Flow>) -> Result<Option<LaneId>> {
        let all = self.all_series(Section::Outbox, &tx.site);
        let from =
            after.map_or(all.clone(), |flow| self.series(Section::Outbox, &tx.site, flow).past_prefix());
        Ok(tx.store.first::<Row>(&all, from)?.and_then(|(_, (_, holder))| holder.lane()))
    }

    /// Marks the outbox's older versions for one flow as withdrawn, and returns their lanes.
    pub(crate) fn mark_older_withdrawn(self, tx: &mut Txn, to: &Flow) -> Result<BTreeSet<LaneId>> {
        let [series, withdrawn] =
            [Section::Outbox, Section::Withdrawn].map(|section| self.series(section, &tx.site, to));
        let rows = self.older(&tx.store, &series)?;
        for &row in &rows {
            tx.store.delete(row_key(series.clone(), row));
            tx.store.put(row_key(withdrawn.clone(), row), &row);
        }
        Ok(rows.into_iter().filter_map(|(_, holder)| holder.lane()).collect())
    }

    /// Removes a parcel from the index.
    pub(crate) fn forget(self, store: &mut Store, from: &SiteName, to: &Flow, holder: BodyOwner) {
        for &section in holder.sections() {
            store.delete(row_key(self.series(section, from, to), (self.version.serial, holder)));
        }
    }
}
