//! Where a message is, whether a site answers, and calling a message back.

use super::{Client, Error, Named, Query};
use crate::protocol::{Answer, Request};
use crate::{Cancelled, MessageId, Ping, SiteName, Trace};

impl Client {
    /// Keeps a message that was sent from this site from its consumers, if there is still time.
    pub fn cancel(&self, id: &MessageId) -> Query<Cancelled> {
        Query::new(self, Request::Cancel(id.clone()), |answer| match answer {
            Answer::Cancelled(result) => Ok(result),
            other => Err(Error::instead(other)),
        })
    }

    /// Where a message that was sent from this site is, and why. The sites on its way are asked, as far as they
    /// can be reached, and have ten seconds to answer.
    pub fn trace(&self, id: &MessageId) -> Query<Trace> {
        Query::new(self, Request::Trace(id.clone()), |answer| match answer {
            Answer::Trace(trace) => Ok(trace),
            other => Err(Error::instead(other)),
        })
    }

    /// Asks each site on the way to `site` to answer, within ten seconds.
    pub fn ping(&self, site: impl Named<SiteName>) -> Query<Ping> {
        let (client, site) = (self.clone(), site.named());
        Query::of(async move |timeout| match client.ask(&Request::Ping(site?), timeout).await? {
            Answer::Ping(ping) => Ok(ping),
            other => Err(Error::instead(other)),
        })
    }
}
