//! The lists of sites that `QUEUE@list:NAME` stands for. Administrators set them, and senders look them up.

use std::collections::BTreeMap;

use waypost_mcl::limits::LISTS;
use waypost_mcl::{ListName, Refusal};
use waypost_routing::SiteName;

use crate::model::Result;
use crate::store::{Store, Table};

pub(crate) struct Lists(BTreeMap<ListName, Vec<SiteName>>);

impl Lists {
    pub(crate) fn recover(store: &Store) -> Result<Self> {
        Ok(Self(store.all(Table::Lists)?.into_iter().collect()))
    }

    pub(crate) fn get(&self, name: &ListName) -> Option<&[SiteName]> {
        self.0.get(name).map(Vec::as_slice)
    }

    pub(crate) fn all(&self) -> Vec<(ListName, Vec<SiteName>)> {
        self.0.clone().into_iter().collect()
    }

    /// Sets the sites of a list, or deletes the list if there are none. Returns whether the list existed before.
    pub(crate) fn set(
        &mut self,
        store: &mut Store,
        name: ListName,
        mut sites: Vec<SiteName>,
    ) -> Result<bool, Refusal> {
        let key = Table::Lists.key().name(name.ascii());
        if sites.is_empty() {
            store.delete(key);
            return Ok(self.0.remove(&name).is_some());
        }
        if self.0.len() >= LISTS && !self.0.contains_key(&name) {
            return Err(Refusal::TooManyLists);
        }
        sites.sort();
        sites.dedup();
        store.put(key, &(&name, &sites));
        Ok(self.0.insert(name, sites).is_some())
    }
}
