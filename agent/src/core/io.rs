//! What goes into the core, and what comes out.

use std::sync::Arc;

use bytes::Bytes;
use serde::Serialize;
use waypost_config::settings::Settings;
use waypost_mcl::LinkPolicy;
pub use waypost_mcl::access::AuditKind;
use waypost_mcl::access::{Grant, Lineage};
use waypost_mcl::protocol::{Answer, Request, RequestId};
use waypost_mcl::trust::Member;
use waypost_routing::{Epoch, SiteName, Timetable};

use super::links::{Holds, LinkKey};
use super::roll::Unwelcome;
use super::store::WriteBatch;

/// Names one connection to another site. The driver never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(u64);

impl LinkId {
    /// The link with this number.
    pub fn new(number: u64) -> Self {
        Self(number)
    }

    /// Its number.
    pub fn number(self) -> u64 {
        self.0
    }
}

/// Names one connection from a client. The driver never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(u64);

impl ClientId {
    /// The client with this number.
    pub fn new(number: u64) -> Self {
        Self(number)
    }
}

/// The site at the other end of a connection, once it has proved who it is.
#[derive(Clone, Debug)]
pub struct Peer {
    /// What its certificate says.
    pub member: Member,
    /// The epoch that it is in.
    pub epoch: Epoch,
    /// Whether this end dialled.
    pub dialled: bool,
    /// The cost that the dialling end gives the link: at least 1.
    pub cost: u32,
    /// The times to which this end keeps the link, if it dialled. The core closes it at any other.
    pub timetable: Option<Arc<Timetable>>,
    /// What the dialling end lets cross the link.
    pub policy: LinkPolicy,
    /// The [configured address](super::Dial::address), if this end dialled.
    pub address: Option<String>,
    /// What carries the connection, in a word.
    pub transport: &'static str,
}

impl Peer {
    /// The link that the connection is on.
    pub fn key(&self) -> LinkKey {
        (self.member.name.clone(), self.policy.name.clone())
    }
}

/// Something that happened. Inputs about a link or client that the core has closed are ignored.
#[derive(Debug)]
pub enum Input {
    /// A connection to another site is ready. It carries frames in order, both ways.
    LinkUp(LinkId, Peer),
    /// A connection has ended, or gone silent.
    LinkDown(LinkId),
    /// A frame has arrived.
    Frame(LinkId, Bytes),
    /// So many bytes of the frames given to a link have left the driver's hands. The core keeps little
    /// there, so that what is urgent need not wait behind it.
    Flushed(LinkId, usize),
    /// A link sends about so many bytes a second. Large frames are cut into pieces to suit. Until it is told, the
    /// core takes a link for slow, and for faster as it delivers.
    Pace(LinkId, u64),
    /// So many bytes have been on the wire since the connection began, both ways, with headers and keep-alives.
    /// Where that is more than its frames, it is what a budget counts.
    Wire(LinkId, u64),
    /// A client on another machine has proved who it is. This comes before its first request.
    Visitor(ClientId, Grant, Lineage),
    /// A client has asked something.
    Request(ClientId, RequestId, Request),
    /// The answers before the last [`Output::Drain`] have been written to the client.
    Drained(ClientId),
    /// A client's connection has ended.
    ClientGone(ClientId),
    /// The batch of the last [`Output::Write`] is durable, and [`Tables`](super::Tables) now shows it.
    Committed,
    /// These are the settings from now on. No connection ends for them.
    Reconfigure(Box<Settings>),
    /// An [`Output::Chore`] is done, and this is its client's answer.
    Done(ClientId, RequestId, Box<Answer>),
}

/// What a client asks that only the driver can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    /// Read the config again, and give [`Input::Reconfigure`] if it is sound.
    Reload,
    /// Read the page with this number of a copy of the store.
    Backup(u64),
}

/// Something to do. Outputs are to be carried out in order.
#[derive(Debug)]
pub enum Output {
    /// Send a frame, unless the link has gone.
    Frame(LinkId, Bytes),
    /// Close a connection, and tell the other end why.
    CloseLink(LinkId, CloseReason),
    /// These are now the links to hold closed.
    Holds(Holds),
    /// Answer a client, unless it has gone.
    Answer(ClientId, RequestId, Answer),
    /// Give [`Input::Drained`] once the answers so far have been written to the client. It is delivered no
    /// more messages until then, so one that does not read costs little memory.
    Drain(ClientId),
    /// Close a client's connection, after the answers so far.
    CloseClient(ClientId),
    /// Do this, and give [`Input::Done`]. All that was accepted before it is durable.
    Chore(ClientId, RequestId, Chore),
    /// Add this to the audit log.
    Audit(Audit),
    /// Apply the batch atomically, and give [`Input::Committed`] once it is durable. Only one is out at a
    /// time. If it fails, drop the core, close every connection and recover a new core from the store.
    Write(WriteBatch),
}

/// An entry of the audit log.
#[derive(Debug, Serialize)]
pub struct Audit {
    /// What sort of thing happened.
    pub kind: AuditKind,
    /// Who did it, or tried to.
    pub who: String,
    /// What it was, in words.
    pub what: String,
}

/// Why the core closes a connection to another site.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CloseReason {
    /// The two sites have another connection, which is the one to keep.
    #[error("another connection between the two sites is in use")]
    Replaced,
    /// The link has a timetable, and is not open.
    #[error("the link's window has closed")]
    WindowClosed,
    /// The other end has this site's own name.
    #[error("both ends are called \"{0}\"; a site cannot be its own peer")]
    SameName(SiteName),
    /// The site has as many neighbours as it may have.
    #[error("the site has reached its limit of neighbours; link to another")]
    TooManyNeighbours,
    /// The two sites have as many links as they may have.
    #[error("the two sites have {0} links, which is the limit; give fewer names")]
    TooManyLinks(usize),
    /// An operator has paused the link at this site.
    #[error("the link is paused at \"{0}\"; `waypost link resume` there ends that")]
    Paused(SiteName),
    /// This site has counted as many bytes as the link's budget allows.
    #[error(
        "the link's budget is used up, as \"{0}\" counts it; wait, or raise `budget` at the end that dials"
    )]
    BudgetSpent(SiteName),
    /// Its key does not count.
    #[error(transparent)]
    Unwelcome(Unwelcome),
    /// Another machine runs the same site, and can be reached.
    #[error(
        "\"{0}\" has a clone: it runs on two machines, and the one that started later gets no link; stop one, and \
         if it should be a site of its own, invite it under another name"
    )]
    Cloned(SiteName),
    /// The other end sent something that no honest agent sends.
    #[error("protocol violation: {0}")]
    Violation(String),
}
