//! Finds the queues that have been sent one of this site's retained values, including those that subscribed later.
//!
//! A value may be retained for years, and each subscription gets it, so no list of its receivers is stored. They follow
//! from the subscriptions: a queue that wants the current value has been sent it, or is about to be. The rows of the
//! [index of sent messages](super::Sent) add how far each recent copy has got.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use waypost_mcl::{Address, MessageId, SiteName, Topic};

use super::{Sent, permissions, retained};
use crate::mesh::Mesh;
use crate::model::{Result, Version};
use crate::store::{Key, Store, Table};
use crate::txn::Txn;

/// The row that leads from the id of a retained value to its topic.
#[derive(Serialize, Deserialize)]
pub(crate) struct RetainedId {
    id: MessageId,
    topic: Topic,
    version: Version,
    /// The sites that the value's route policy leaves out.
    avoid: Vec<SiteName>,
}

fn key(id: &MessageId) -> Key {
    Table::RetainedIds.key().epoch(id.epoch()).number(id.counter())
}

impl RetainedId {
    pub(crate) fn add(
        store: &mut Store,
        id: &MessageId,
        (topic, version): (&Topic, Version),
        avoid: &[SiteName],
    ) {
        store.put(key(id), &Self { id: id.clone(), topic: topic.clone(), version, avoid: avoid.into() });
    }

    pub(crate) fn find(tx: &Txn, id: &MessageId) -> Result<Option<Self>> {
        Ok(tx.store.get::<Self>(&key(id))?.filter(|row| row.id == *id))
    }

    /// The subscribed queues that have been sent the value, or are to be.
    pub(crate) fn audience(&self, tx: &mut Txn, mesh: &Mesh) -> Result<BTreeSet<Address>> {
        let current = retained::current_value(tx, &mesh.directory, &self.topic)?;
        let mut queues =
            current.filter(|(version, _)| *version == self.version).map(|it| it.1).unwrap_or_default();
        let is_allowed = |site: &SiteName| {
            *site == tx.site
                || permissions::may_publish_to(&tx.settings, mesh, &self.topic, site)
                    && !self.avoid.contains(site)
        };
        queues.retain(|queue| queue.site().is_some_and(is_allowed));
        for queue in mesh.directory.watchers(&self.topic) {
            if !queues.contains(&queue) && Sent::find(tx, &self.id, Some(&queue))?.is_some() {
                queues.insert(queue);
            }
        }
        Ok(queues)
    }

    /// Deletes the row once the value has been replaced, and could not be traced as an ordinary message either.
    pub(crate) fn sweep(self, tx: &mut Txn) -> Result<()> {
        let is_current = retained::own_version(tx, &self.topic)? == Some(self.version);
        if !is_current && Sent::find(tx, &self.id, None)?.is_none() {
            tx.store.delete(key(&self.id));
        }
        Ok(())
    }
}
