//! What carries a link: one QUIC stream, or TLS over TCP. The frames on it are the same.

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
use waypost_mcl::quic::{Ending, Parting, say};

use super::{congestion, tcp};

/// The bytes of IP header before each packet.
pub(super) fn ip_header(peer: SocketAddr) -> u64 {
    if peer.ip().to_canonical().is_ipv4() { 20 } else { 40 }
}

const UDP_HEADER: u64 = 8;

/// The inward half of the stream.
pub(super) type Reader = Box<dyn AsyncRead + Send + Unpin>;

/// A connection whose handshake is done.
pub enum Connected {
    /// Over UDP.
    Quic(Connection),
    /// Over TCP.
    Tcp(Box<tcp::Stream>),
}

impl Connected {
    pub(super) fn carrier(&self) -> Carrier {
        match self {
            Self::Quic(connection) => Carrier::Quic(connection.clone()),
            Self::Tcp(stream) => Carrier::Tcp(stream.line()),
        }
    }

    pub(super) fn proof(&self) -> Proof {
        match self {
            Self::Quic(connection) => Proof::over_quic(connection),
            Self::Tcp(stream) => stream.proof(),
        }
    }

    /// The one stream that carries all frames.
    pub(super) async fn open(self, dialled: bool) -> Result<(Writer, Reader), Ending> {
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

/// A handle to a connection, by which to watch and to close it.
#[derive(Clone)]
pub enum Carrier {
    /// Over UDP.
    Quic(Connection),
    /// Over TCP.
    Tcp(Arc<tcp::Line>),
}

/// A connection's counters, which only rise.
pub(super) struct Reading {
    /// Rises when something comes from the other end.
    pub(super) heard: u64,
    /// Rises when something is sent that the other end would be heard to acknowledge.
    pub(super) asked: u64,
    /// The bytes on the wire, both ways, with their headers.
    pub(super) wire: u64,
    pub(super) round_trip: Duration,
}

impl Carrier {
    pub(super) fn read(&self) -> Reading {
        let connection = match self {
            Self::Quic(connection) => connection,
            Self::Tcp(line) => return line.read(),
        };
        let stats = connection.stats();
        let (sent, came, frames) = (stats.udp_tx, stats.udp_rx, stats.frame_rx);
        let header = ip_header(connection.remote_address()) + UDP_HEADER;
        Reading {
            // Frames, since anyone can send a datagram.
            heard: frames.acks + frames.ping + frames.stream,
            asked: stats.frame_tx.stream,
            wire: sent.bytes + came.bytes + header * (sent.datagrams + came.datagrams),
            round_trip: stats.path.rtt,
        }
    }

    /// The bytes a second that it has been seen to carry outward.
    pub(super) fn rate(&self) -> Option<u64> {
        match self {
            Self::Quic(connection) => congestion::rate(connection),
            Self::Tcp(line) => line.rate(),
        }
    }

    /// Suits what the transport holds to what the line carries now. A writer that waits cannot.
    pub(super) fn refit(&self) {
        if let Self::Quic(connection) = self {
            congestion::fit_send_window(connection);
        }
    }

    /// Closes it, unless it is closed already. Over TCP, [`Writer::part`] tells the other end.
    pub(super) fn close(&self, parting: Parting, reason: &str) {
        match self {
            // Closing again would overwrite the reason that quinn keeps.
            Self::Quic(connection) if connection.close_reason().is_some() => {}
            Self::Quic(connection) => connection.close(parting.code(), reason.as_bytes()),
            Self::Tcp(line) => line.close(parting.farewell(reason)),
        }
    }

    pub(super) fn end(&self, ending: &Ending) {
        let (parting, reason) = ending.parting();
        self.close(parting, reason);
    }

    /// Completes when this end has closed it, unless reading would say so.
    pub(super) async fn closed_here(&self) {
        match self {
            Self::Quic(_) => pending().await,
            Self::Tcp(line) => line.closed().await,
        }
    }
}

/// The outward half of the stream.
pub enum Writer {
    /// Over UDP.
    Quic(Connection, SendStream),
    /// Over TCP.
    Tcp(tcp::Writer),
}

impl Writer {
    /// Completes once the transport, which holds little, has taken all the pieces.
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

    pub(super) async fn say(&mut self, first: &impl Serialize) -> Result<(), Ending> {
        match self {
            Self::Quic(_, send) => say(send, first).await,
            Self::Tcp(writer) => say(&mut writer.half, first).await,
        }
    }

    /// Shows the other end that this one is there. QUIC does that by itself.
    pub(super) async fn keep_alive(&mut self) -> io::Result<()> {
        match self {
            Self::Quic(..) => Ok(()),
            Self::Tcp(writer) => writer.write(vec![Bytes::from_static(&[0; 4])]).await,
        }
    }

    /// Ends the stream, which makes the other end close once it has read everything.
    pub(super) async fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Quic(_, send) => Ok(send.finish()?),
            Self::Tcp(writer) => writer.finish().await,
        }
    }

    /// Gives the other end a moment to learn why the connection was closed.
    pub(super) async fn part(self, reader: Reader) {
        if let Self::Tcp(writer) = self {
            writer.part(reader).await;
        }
    }
}
