//! What admin sites send to other sites, and what a site knows about the members of its mesh.
//!
//! A command or a config travels as an ordinary request to one of two reserved queues. The core decides who may use those
//! queues, and a door at each site serves them.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use waypost_routing::{Epoch, SiteName};

use crate::access::CertificateId;
use crate::{Address, MessageId, QueueName};

/// Starts the names of the queues that are reserved for admin sites.
pub const QUEUES: &str = "waypost.admin.";

/// The low bits of a message id's counter, which count messages. The bits above them are the *mark* of whoever sent the
/// message, so a client can be confined to its own messages and replies without a row for each.
pub const COUNTING_BITS: u32 = 44;

/// The mark in the ids of the requests that an administrator makes. No limited client is given it.
pub const ADMINISTRATOR_MARK: u64 = u64::MAX >> COUNTING_BITS;

impl QueueName {
    /// Whether the queue is reserved for admin sites.
    #[doc(hidden)]
    pub fn is_for_admins(&self) -> bool {
        self.as_str().starts_with(QUEUES)
    }
}

impl MessageId {
    /// Whether the message is an [`Order`], whose reply only an administrator may read.
    #[doc(hidden)]
    pub fn is_of_order(&self) -> bool {
        self.counter() >> COUNTING_BITS == ADMINISTRATOR_MARK
    }
}

/// Something that an admin site can have another site do.
pub trait Task: Serialize {
    /// The end of the name of the queue for tasks of this kind.
    const QUEUE: &'static str;

    /// The reserved queue for tasks of this kind.
    fn queue() -> QueueName {
        format!("{QUEUES}{}", Self::QUEUE).parse().expect("the name is valid")
    }

    /// The address of that queue at a site.
    fn address(site: &SiteName) -> Address {
        Address::new(Self::queue(), Some(site.clone()))
    }

    /// The task as the audit logs of both sites record it.
    fn describe(&self) -> String;
}

/// The body of a request from an admin site. The core reads only the heading.
#[derive(Serialize, Deserialize)]
pub struct Order<T> {
    pub heading: Heading,
    pub task: T,
}

/// The start of every [`Order`].
#[derive(Serialize, Deserialize)]
pub struct Heading {
    /// The signed [appointment](crate::access::Revocation::appointment) of the sender, which may not have spread so far yet.
    pub appointment: Bytes,
    /// The site that is meant. No other carries the order out, even if the request has been redirected to it.
    pub site: SiteName,
    /// See [`Task::describe`].
    pub description: String,
}

/// What a member's certificate allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemberRole {
    Site,
    Leaf,
    RelayOnly,
    Inviter,
    Client,
}

/// How far a member has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MemberState {
    /// The member has a certificate, and has not been heard from.
    Invited,
    Joined,
    Revoked,
}

/// What a site knows about one name in its mesh.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub site: SiteName,
    /// The role, unless only a revocation or a chain of issuers has mentioned the name.
    pub role: Option<MemberRole>,
    /// Whether the member may administer other sites.
    pub admin: bool,
    pub state: MemberState,
    /// The release that the site last said that it runs.
    pub version: Option<String>,
    /// The seconds since the site was last known to be connected.
    pub last_heard_s: Option<u64>,
    /// Whether the site runs release 0.1.0, which cannot be administered.
    pub is_old: bool,
    /// The certificate that has the name, and the last rollback of the site's store. Either changes when the site may have
    /// lost what it had been sent.
    pub incarnation: (Option<CertificateId>, Option<Epoch>),
    /// The highest generation that a certificate or a revocation has mentioned for the name.
    pub last_generation: u64,
}

impl MemberStatus {
    /// Whether the member is a site that has, or will have, messages of its own.
    pub fn has_queues(&self) -> bool {
        self.state != MemberState::Revoked
            && !matches!(self.role, Some(MemberRole::Client | MemberRole::RelayOnly))
    }
}
