//! Requests about the mesh's membership, and for draining a site. Only the commands use them.

use bytes::Bytes;

use super::topics::count;
use super::{Client, Error, Query};
use crate::access::Enrolment;
use crate::protocol::{Admin, Answer};

#[doc(hidden)]
impl Client {
    /// Lists every name for which the site has seen a certificate.
    pub fn membership(&self) -> Query<Vec<Enrolment>> {
        self.admin_once(Ok(Admin::Membership), |answer| match answer {
            Answer::Membership(roll) => Ok(roll),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Gives the site certificates and revocations to apply.
    pub fn enrol(&self, papers: Vec<Bytes>) -> Query<u64> {
        self.admin_once(Ok(Admin::Enrol(papers)), count)
    }

    /// Starts or cancels draining. Returns how much the site has still to forward or deliver.
    pub fn drain(&self, is_draining: bool) -> Query<u64> {
        self.admin_once(Ok(Admin::Drain(is_draining)), count)
    }
}
