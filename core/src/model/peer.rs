//! The site at the other end of a link, and the reasons for which a link is refused or closed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use waypost_config::settings::Dial;
use waypost_mcl::access::CertificateId;
use waypost_mcl::trust::Member;
use waypost_mcl::{Budget, LinkPolicy};
use waypost_routing::{Epoch, SiteName, Timetable};

use super::ids::LinkKey;

/// The site at the other end of a connection, once it has proved who it is.
#[derive(Clone, Debug)]
pub struct Peer {
    /// The contents of the peer's certificate.
    pub member: Member,
    /// The peer's present epoch.
    pub epoch: Epoch,
    /// Whether the peer runs a later release than 0.1.0, which cannot decrypt.
    pub can_decrypt: bool,
    /// Whether this end dialled.
    pub dialled: bool,
    /// The cost that the dialling end gives the link: at least 1.
    pub cost: u32,
    /// The link's timetable, if this end dialled. The core closes the connection outside its windows.
    pub timetable: Option<Arc<Timetable>>,
    /// What the dialling end allows to cross the link.
    pub policy: LinkPolicy,
    /// The [configured address](Dial::address), if this end dialled.
    pub address: Option<String>,
    /// The name of the transport that carries the connection.
    pub transport: &'static str,
}

impl Peer {
    /// The link that the connection belongs to.
    pub fn key(&self) -> LinkKey {
        (self.member.name.clone(), self.policy.name.clone())
    }
}

/// Why the core closes a connection to another site.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CloseReason {
    /// The two sites have another connection, which is the one to keep.
    #[error("another connection between the two sites is in use")]
    Replaced,
    /// The link has a timetable, and none of its windows is open.
    #[error("the link's window has closed")]
    WindowClosed,
    /// The other end has this site's own name.
    #[error("both ends are called \"{0}\"; a site cannot be its own peer")]
    SameName(SiteName),
    /// The site has as many neighbours as it may have.
    #[error("the site has reached its limit of neighbours; link to another site")]
    TooManyNeighbours,
    /// The two sites have as many links as they may have.
    #[error("the two sites have {0} links, which is the limit; use fewer link names")]
    TooManyLinks(usize),
    /// An operator has paused the link at this site.
    #[error("the link is paused at \"{0}\"; run `waypost link resume` there")]
    Paused(SiteName),
    /// This site has counted as many bytes as the link's budget allows.
    #[error("the link's budget is used up at \"{0}\"; wait, or raise `budget` at the end that dials")]
    BudgetSpent(SiteName),
    /// The peer's key is not accepted.
    #[error(transparent)]
    Rejected(Rejection),
    /// Another machine runs the same site as the peer, and can be reached.
    #[error(
        "\"{0}\" has a clone: it runs on two machines, and the one that started later gets no link; stop one, and \
         if it should be a site of its own, invite it under another name"
    )]
    Cloned(SiteName),
    /// The peer sent something that no correct agent sends.
    #[error("protocol violation: {0}")]
    Violation(String),
}

/// Why a key with a valid certificate is not accepted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    /// The key, or a key that certified it, has been revoked or replaced.
    #[error("the key of \"{0}\" has been revoked; a machine needs a new invitation to use that name")]
    Revoked(SiteName),
    /// The key's issuer has no authority over the name.
    #[error(
        "another key has the name \"{0}\"; invite this site under a new name, or with --replace at the site that \
         invited the other key"
    )]
    NameTaken(SiteName),
}

/// The links that a site keeps closed. The driver does not dial them, and refuses them in its hello.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Suspensions {
    /// The names of the links and sites that an operator has paused.
    pub(crate) paused: BTreeSet<SiteName>,
    /// The links that have used up their budget, with that budget.
    pub(crate) spent: BTreeMap<LinkKey, Budget>,
    /// The address and link name of each configured link that is paused or has used up its budget.
    pub(crate) dials: BTreeSet<(String, Option<SiteName>)>,
    /// The keys that have been rejected since the membership last changed.
    pub(crate) blocked: BTreeMap<CertificateId, Rejection>,
    /// The epoch of each clone that gets no link.
    pub(crate) clones: BTreeMap<SiteName, Epoch>,
}

impl Suspensions {
    /// Whether a configured link must not be dialled.
    pub fn blocks_dial(&self, dial: &Dial) -> bool {
        let name = &dial.policy.name;
        name.as_ref().is_some_and(|name| self.paused.contains(name))
            || self.dials.contains(&(dial.address.clone(), name.clone()))
    }

    /// Why the peer gets no link at all, whichever end dials: its key is rejected, or it is a clone.
    pub fn block_reason(&self, peer: &Peer) -> Option<CloseReason> {
        let Member { name, lineage, .. } = &peer.member;
        match self.blocked.get(&lineage.holder.id) {
            Some(rejection) => Some(CloseReason::Rejected(rejection.clone())),
            None => (self.clones.get(name) == Some(&peer.epoch)).then(|| CloseReason::Cloned(name.clone())),
        }
    }

    /// Why `site`, which has these suspensions, refuses a connection with the peer.
    pub fn refusal(&self, site: &SiteName, peer: &Peer) -> Option<CloseReason> {
        let key = peer.key();
        let paused = || self.pause(&key).map(|_| CloseReason::Paused(site.clone()));
        // A dialler that brings a different budget is not bound by the old one.
        let is_spent = self.spent.get(&key).is_some_and(|&budget| Some(budget) == peer.policy.budget);
        let spent = || is_spent.then(|| CloseReason::BudgetSpent(site.clone()));
        self.block_reason(peer).or_else(paused).or_else(spent)
    }

    /// The name under which a link is paused, if it is: the link's own, or the other site's.
    pub(crate) fn pause<'a>(&self, (site, name): &'a LinkKey) -> Option<&'a SiteName> {
        name.iter().chain([site]).find(|name| self.paused.contains(name))
    }
}
