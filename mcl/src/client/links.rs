//! Looking at a site's links, and pausing them.

use super::topics::count;
use super::{Client, Error, Named, Query};
use crate::protocol::{Answer, Tend};
use crate::{LinkStatus, SiteName};

impl Client {
    /// Every link that this site has had or is configured to dial, by site and name.
    pub fn links(&self) -> Query<Vec<LinkStatus>> {
        self.tend_once(Ok(Tend::Links), |answer| match answer {
            Answer::Links(links) => Ok(links),
            other => Err(Error::instead(other)),
        })
    }

    /// Closes the links that have this name or lead to this site, and keeps them closed, through restarts too.
    /// Returns how many there are.
    pub fn pause_link(&self, name: impl Named<SiteName>) -> Query<u64> {
        self.tend_once(name.named().map(|name| Tend::PauseLink { name, paused: true }), count)
    }

    /// Ends a pause that was set at this site under this name. Returns how many links the name stands for.
    pub fn resume_link(&self, name: impl Named<SiteName>) -> Query<u64> {
        self.tend_once(name.named().map(|name| Tend::PauseLink { name, paused: false }), count)
    }
}
