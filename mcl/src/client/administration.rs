//! The requests with which an admin site administers others. The commands and the doors use them.

use std::time::Duration;

use bytes::Bytes;

use super::{Call, Client, Error, Query, Sending};
use crate::administration::{Heading, MemberStatus, Order, Task};
use crate::protocol::{Admin, Answer};
use crate::survey::Survey;
use crate::{Priority, SiteName, wire};

#[doc(hidden)]
impl Client {
    /// Lists every name that the site knows to be invited, joined or revoked.
    pub fn members(&self) -> Query<Vec<MemberStatus>> {
        self.admin_once(Ok(Admin::Members), |answer| match answer {
            Answer::Members(members) => Ok(members),
            other => Err(Error::from_answer(other)),
        })
    }

    /// What the site has measured of its links and its traffic.
    pub fn survey(&self) -> Query<Survey> {
        self.admin_once(Ok(Admin::Survey), |answer| match answer {
            Answer::Survey(survey) => Ok(*survey),
            other => Err(Error::from_answer(other)),
        })
    }

    /// The statement that makes this site an admin site. Fails if it is none.
    pub fn appointment(&self) -> Query<Bytes> {
        self.admin_once(Ok(Admin::Appointment), |answer| match answer {
            Answer::Part(appointment) => Ok(appointment),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Sends a site a task. The client must be an [administrator](super::Connect::administering).
    ///
    /// The request has the highest priority, so that no link's `min_priority` can put a site out of reach.
    pub fn order<T: Task>(
        &self,
        appointment: &Bytes,
        site: &SiteName,
        task: T,
        ttl: Option<Duration>,
    ) -> Sending<Call> {
        let heading =
            Heading { appointment: appointment.clone(), site: site.clone(), description: task.describe() };
        let sending =
            self.call(T::address(site), wire::encode(&Order { heading, task })).priority(Priority::VeryHigh);
        match ttl {
            Some(ttl) => sending.ttl(ttl),
            None => sending,
        }
    }
}
