//! One interface to the two transports of a link: a QUIC stream, and TLS over TCP.
//!
//! Both carry the same frames. The hello exchange and the link's task use these types, and so need not know which
//! transport is in use.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quinn::{Connection, SendStream};
use serde::Serialize;
use tokio::io::AsyncRead;
use waypost_mcl::quic::tls::Proof;
use waypost_mcl::quic::{CloseCode, Disconnect, RECEIVE_WINDOW, write_hello};
use waypost_mcl::survey::PathFigures;

use super::{congestion, tcp};

/// The size of the IP header on each packet to or from `peer`, in bytes.
pub(super) fn ip_header(peer: SocketAddr) -> u64 {
    if peer.ip().to_canonical().is_ipv4() { 20 } else { 40 }
}

const UDP_HEADER: u64 = 8;

/// The receiving half of a link's stream.
pub(super) type Reader = Box<dyn AsyncRead + Send + Unpin>;

/// A connection whose handshake is done.
pub enum Connected {
    /// A QUIC connection.
    Quic(Connection),
    /// A TLS connection over TCP.
    Tcp(Box<tcp::Stream>),
}

impl Connected {
    pub(super) fn handle(&self) -> ConnectionHandle {
        match self {
            Self::Quic(connection) => ConnectionHandle::Quic(connection.clone()),
            Self::Tcp(stream) => ConnectionHandle::Tcp(stream.state()),
        }
    }

    pub(super) fn proof(&self) -> Proof {
        match self {
            Self::Quic(connection) => Proof::over_quic(connection),
            Self::Tcp(stream) => stream.proof(),
        }
    }

    /// Opens the single stream that carries all of the link's frames.
    pub(super) async fn open(self, dialled: bool) -> Result<(Writer, Reader), Disconnect> {
        match self {
            Self::Quic(connection) => {
                let (send, recv) =
                    if dialled { connection.open_bi().await? } else { connection.accept_bi().await? };
                Ok((Writer::Quic(connection, send), Box::new(recv)))
            }
            Self::Tcp(stream) => {
                let (send, recv) = stream.split();
                Ok((Writer::Tcp(send), recv))
            }
        }
    }
}

/// A cloneable handle that can monitor and close a connection.
#[derive(Clone)]
pub enum ConnectionHandle {
    /// A QUIC connection.
    Quic(Connection),
    /// A TLS connection over TCP.
    Tcp(Arc<tcp::ConnectionState>),
}

/// A connection's statistics. The counters only increase.
pub(super) struct LinkStats {
    /// Increases whenever anything arrives from the peer.
    pub(super) received: u64,
    /// Increases whenever data or a loss probe is sent, whose acknowledgement would increase `received`. Always zero over TCP.
    pub(super) sent: u64,
    /// The bytes on the wire in both directions, including packet headers.
    pub(super) wire: u64,
    pub(super) round_trip: Duration,
}

impl ConnectionHandle {
    pub(super) fn read(&self) -> LinkStats {
        let connection = match self {
            Self::Quic(connection) => connection,
            Self::Tcp(state) => return state.read(),
        };
        let stats = connection.stats();
        let (sent, received, frames) = (stats.udp_tx, stats.udp_rx, stats.frame_rx);
        let header = ip_header(connection.remote_address()) + UDP_HEADER;
        LinkStats {
            // Count authenticated frames and not datagrams, because anyone can send a datagram.
            received: frames.acks + frames.ping + frames.stream,
            sent: stats.frame_tx.stream + stats.frame_tx.ping + stats.frame_tx.immediate_ack,
            wire: sent.bytes + received.bytes + header * (sent.datagrams + received.datagrams),
            round_trip: stats.path.rtt,
        }
    }

    /// The measured sending rate, in bytes a second.
    pub(super) fn rate(&self) -> Option<u64> {
        match self {
            Self::Quic(connection) => congestion::rate(connection),
            Self::Tcp(state) => state.rate(),
        }
    }

    /// What has been measured of the path. Over TCP, the kernel does not say whether the path has been full.
    pub(super) fn path(&self) -> PathFigures {
        match self {
            Self::Quic(it) => congestion::path(it, ip_header(it.remote_address()) + UDP_HEADER),
            Self::Tcp(state) => PathFigures { round_trip: Some(state.read().round_trip), capacity: None },
        }
    }

    /// Resizes the transport's send buffer for the current rate. This is called on a timer, because a writer that is
    /// blocked on a full buffer cannot do it.
    pub(super) fn fit_send_buffer(&self) {
        if let Self::Quic(connection) = self {
            congestion::fit_send_window(connection);
        }
    }

    /// Makes a QUIC peer send an acknowledgement, even if the stream is blocked by flow control.
    ///
    /// quinn has no call that sends a ping. It does announce a receive window that has grown, and that announcement
    /// must be acknowledged.
    pub(super) fn probe(&self) {
        if let Self::Quic(connection) = self {
            connection.set_receive_window((RECEIVE_WINDOW - 1).into());
            connection.set_receive_window(RECEIVE_WINDOW.into());
        }
    }

    /// Closes the connection, unless it is already closed. Over TCP, [`Writer::shut_down`] then sends the reason.
    pub(super) fn close(&self, parting: CloseCode, reason: &str) {
        match self {
            // Closing again would overwrite the reason that quinn keeps.
            Self::Quic(connection) if connection.close_reason().is_some() => {}
            Self::Quic(connection) => connection.close(parting.code(), reason.as_bytes()),
            Self::Tcp(state) => state.close(parting.close_frame(reason)),
        }
    }

    pub(super) fn end(&self, ending: &Disconnect) {
        let (parting, reason) = ending.close_code();
        self.close(parting, reason);
    }

    /// Completes when this end closes a TCP connection. Never completes for QUIC, where the reader gets an error.
    pub(super) async fn closed_here(&self) {
        match self {
            Self::Quic(_) => pending().await,
            Self::Tcp(state) => state.closed().await,
        }
    }
}

/// The sending half of a link's stream.
pub enum Writer {
    /// A QUIC stream, with its connection.
    Quic(Connection, SendStream),
    /// A TLS connection over TCP.
    Tcp(tcp::Writer),
}

impl Writer {
    /// Completes once the transport has accepted all the pieces. Its buffer is small, so they will soon be on the wire.
    pub async fn write(&mut self, mut pieces: Vec<Bytes>) -> io::Result<()> {
        match self {
            Self::Quic(connection, send) => {
                let mut rest = &mut pieces[..];
                while !rest.is_empty() {
                    congestion::fit_send_window(connection);
                    let written = send.write_chunks(rest).await?;
                    rest = &mut rest[written.chunks..];
                }
                Ok(())
            }
            Self::Tcp(writer) => writer.write(pieces).await,
        }
    }

    pub(super) async fn write_hello(&mut self, first: &impl Serialize) -> Result<(), Disconnect> {
        match self {
            Self::Quic(_, send) => write_hello(send, first).await,
            Self::Tcp(writer) => write_hello(&mut writer.half, first).await,
        }
    }

    /// Ends the stream. The peer closes the connection once it has read everything.
    pub(super) async fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Quic(_, send) => Ok(send.finish()?),
            Self::Tcp(writer) => writer.finish().await,
        }
    }

    /// Over TCP, tells the peer why the connection was closed, and waits briefly for it to read that.
    pub(super) async fn shut_down(self, reader: Reader) {
        if let Self::Tcp(writer) = self {
            writer.shut_down(reader).await;
        }
    }
}
