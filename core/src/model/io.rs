//! The interface between the core and its driver: the inputs that the driver gives, and the outputs that it carries
//! out.

use bytes::Bytes;
use serde::Serialize;
use waypost_config::settings::Settings;
use waypost_mcl::access::{AuditKind, AuditedMessage, Grant, Lineage};
use waypost_mcl::protocol::{Answer, Request, RequestId};
use waypost_mcl::survey::PathFigures;

use super::ids::{ClientId, LinkId};
use super::peer::{CloseReason, Peer, Suspensions};
use super::tables::WriteBatch;

/// Something that happened. Inputs about a link or client that the core has closed are ignored.
#[derive(Debug)]
pub enum Input {
    /// A connection to another site is ready. It carries frames in order, both ways.
    LinkUp(LinkId, Peer),
    /// A connection has ended, or gone silent.
    LinkDown(LinkId),
    /// A frame has arrived.
    Frame(LinkId, Bytes),
    /// The driver has sent this many bytes of the frames that it was given for a link. The core leaves few bytes
    /// waiting in the driver, so that urgent frames need not queue behind them.
    Flushed(LinkId, usize),
    /// A link sends about this many bytes a second, which sets the size of the pieces that large frames are split into.
    /// Without this input, the core assumes a slow link, and raises its estimate as the link delivers.
    Pace(LinkId, u64),
    /// The driver has measured this about a link's path. It is used only for reports.
    Path(LinkId, PathFigures),
    /// The bytes that have crossed the wire since the connection began, in both directions, with transport headers and
    /// keep-alives. A budget counts this figure where it exceeds the bytes of the frames.
    Wire(LinkId, u64),
    /// A client on another machine has proved who it is. This comes before its first request.
    RemoteClient(ClientId, Grant, Lineage),
    /// A client has made a request.
    Request(ClientId, RequestId, Request),
    /// The answers before the last [`Output::Drain`] have been written to the client.
    Drained(ClientId),
    /// A client's connection has ended.
    ClientGone(ClientId),
    /// The batch of the last [`Output::Write`] is durable, and [`Tables`](super::Tables) now shows it.
    Committed,
    /// The settings have changed. Connections stay open.
    Reconfigure(Box<Settings>),
    /// An [`Output::DriverTask`] is done, and this is its client's answer.
    Done(ClientId, RequestId, Box<Answer>),
}

/// Work that a client asks for and that only the driver can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DriverTask {
    /// Read the config again, and give [`Input::Reconfigure`] if it is valid.
    Reload,
    /// Read the page with this number from a snapshot of the store.
    Backup(u64),
}

/// Something for the driver to do. Outputs must be carried out in order.
#[derive(Debug)]
pub enum Output {
    /// Send a frame, unless the link has gone.
    Frame(LinkId, Bytes),
    /// Close a connection, and tell the other end why.
    CloseLink(LinkId, CloseReason),
    /// The set of suspended links has changed to this.
    Suspensions(Suspensions),
    /// Answer a client, unless it has gone.
    Answer(ClientId, RequestId, Answer),
    /// Give [`Input::Drained`] once the answers so far have been written to the client. The client gets no more
    /// messages until then, so a client that does not read costs little memory.
    Drain(ClientId),
    /// Close a client's connection, after the answers so far.
    CloseClient(ClientId),
    /// Do this task, and give [`Input::Done`]. Everything that was accepted before the request is already durable.
    DriverTask(ClientId, RequestId, DriverTask),
    /// Add this entry to the audit log.
    Audit(Audit),
    /// Apply the batch atomically, and give [`Input::Committed`] once it is durable. At most one batch is in flight. If
    /// the write fails, drop the core, close every connection and recover a new core from the store.
    Write(WriteBatch),
}

/// An entry of the audit log.
#[derive(Debug, Serialize)]
pub struct Audit {
    /// The kind of action.
    pub kind: AuditKind,
    /// The site or client that acted, or tried to.
    pub who: String,
    /// A description of the action.
    pub what: String,
    /// The message, if the entry is about one of an audited queue.
    pub message: Option<Box<AuditedMessage>>,
}
