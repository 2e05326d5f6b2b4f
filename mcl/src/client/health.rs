//! Requests for the health of this site and of the whole fleet. The commands and the HTTP door use them.

use super::{Client, Error, Query};
use crate::health::{Checkup, Fleet, FleetTargets};
use crate::protocol::{Admin, Answer};

#[doc(hidden)]
impl Client {
    /// The findings about this site, and the figures behind them.
    pub fn checkup(&self) -> Query<Checkup> {
        self.admin_once(Ok(Admin::Checkup), |answer| match answer {
            Answer::Checkup(checkup) => Ok(*checkup),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Asks other sites for their health, and returns what is already known. Their answers appear in later calls.
    pub fn fleet(&self, ask: FleetTargets) -> Query<Fleet> {
        self.admin_once(Ok(Admin::Fleet(ask)), |answer| match answer {
            Answer::Fleet(fleet) => Ok(fleet),
            other => Err(Error::from_answer(other)),
        })
    }
}
