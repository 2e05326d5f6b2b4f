//! Requests that list, pause and resume a site's links.

use super::topics::count;
use super::{Client, Error, Named, Query};
use crate::protocol::{Admin, Answer};
use crate::{LinkStatus, SiteName};

impl Client {
    /// Lists every link that this site has had or is configured to dial, sorted by site and name.
    pub fn links(&self) -> Query<Vec<LinkStatus>> {
        self.admin_once(Ok(Admin::Links), |answer| match answer {
            Answer::Links(links) => Ok(links),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Closes the links that have this name or lead to the site of this name, and returns how many there are. They stay
    /// closed, across restarts too, until they are [resumed](Self::resume_link).
    ///
    /// Fails with [`NotFound`](crate::ErrorKind::NotFound) if no link matches.
    pub fn pause_link(&self, name: impl Named<SiteName>) -> Query<u64> {
        self.admin_once(name.named().map(|name| Admin::PauseLink { name, paused: true }), count)
    }

    /// Ends a pause that was set at this site with the same name, and returns how many links match the name.
    pub fn resume_link(&self, name: impl Named<SiteName>) -> Query<u64> {
        self.admin_once(name.named().map(|name| Admin::PauseLink { name, paused: false }), count)
    }
}
