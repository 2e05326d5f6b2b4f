//! Why a connection between machines ended: the code that one end sends the other, and the reason that both log.
//!
//! A peer's text is untrusted, so it is truncated and escaped before it is shown.

use std::io;

use quinn::{
    Connection, ConnectionClose, ConnectionError, ReadError, TransportErrorCode as Code, VarInt, WriteError,
};

/// The most characters of a peer's reason that are logged.
const REASON: usize = 300;

/// The first byte of a close frame. Every other frame starts with an encoded number, and none of those starts with this
/// byte.
const CLOSE_FRAME: u8 = 0xff;

/// The code with which a connection is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseCode {
    /// The agent is stopping, or has finished with the connection. quinn also sends this code for a dropped connection.
    Stopping = 0,
    /// The two sites have another connection, and are keeping that one.
    Replaced = 1,
    /// The peer is rejected, and dialling again at once will not help. The reason says why.
    Refused = 2,
    /// The link's timetable has closed it.
    WindowClosed = 3,
    /// The agent has reached its limit of remote clients.
    TooManyClients = 4,
    /// Nothing has been received from the other end for too long.
    IdleTimeout = 5,
}

impl CloseCode {
    pub fn code(self) -> VarInt {
        (self as u32).into()
    }

    /// The last frame of a TCP connection. Unlike QUIC, TCP has no close code of its own.
    pub fn close_frame(self, reason: &str) -> Vec<u8> {
        [&[CLOSE_FRAME, self as u8], reason.as_bytes()].concat()
    }
}

/// Why a connection ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Disconnect {
    /// This end rejects the other. Both ends log the reason, so it must make sense at either.
    #[error("{0}")]
    Refusing(String),
    /// The other end rejected this one. Its reason is quoted and escaped when printed.
    #[error("refused by the other end: {0:?}")]
    Refused(String),
    /// The connection was lost, and neither end has rejected the other.
    #[error("{0}")]
    Lost(&'static str),
    /// The connection was closed deliberately, and there is nothing to report.
    #[error("the connection is no longer needed")]
    Unneeded,
}

impl Disconnect {
    pub const STOPPED: Self = Self::Lost("the other end has stopped");
    pub const SILENT: Self = Self::Lost("the other end does not answer");

    /// The other end's refusal, with its untrusted `reason` cut short.
    pub fn refused(reason: &str) -> Self {
        Self::Refused(truncated(reason))
    }

    pub(super) fn too_large() -> Self {
        Self::Refusing("protocol violation: a frame is too large".into())
    }

    /// Closes `connection`, unless it is closed already.
    pub fn close(&self, connection: &Connection) {
        // Closing again would overwrite the reason that quinn keeps.
        if connection.close_reason().is_none() {
            let (parting, reason) = self.close_code();
            connection.close(parting.code(), reason.as_bytes());
        }
    }

    /// The close code and reason to send to the other end.
    pub fn close_code(&self) -> (CloseCode, &str) {
        match self {
            Self::Refusing(reason) => (CloseCode::Refused, reason),
            _ if *self == Self::SILENT => (CloseCode::IdleTimeout, ""),
            _ => (CloseCode::Stopping, ""),
        }
    }

    /// The reason in `frame`, if it is a [close frame](CloseCode::farewell).
    pub fn from_close_frame(frame: &[u8]) -> Option<Self> {
        let [CLOSE_FRAME, code, reason @ ..] = frame else { return None };
        Some(Self::from_peer((*code).into(), reason))
    }

    fn from_peer(code: VarInt, reason: &[u8]) -> Self {
        match code {
            code if code == CloseCode::Stopping.code() => Self::STOPPED,
            code if code == CloseCode::Replaced.code() => Self::Unneeded,
            code if code == CloseCode::WindowClosed.code() => Self::Lost("the link's window has closed"),
            code if code == CloseCode::TooManyClients.code() => {
                Self::Lost("the agent has reached its limit of remote clients")
            }
            code if code == CloseCode::IdleTimeout.code() => {
                Self::Lost("the other end receives nothing from this one")
            }
            _ => Self::refused(&String::from_utf8_lossy(reason)),
        }
    }
}

fn truncated(reason: &str) -> String {
    reason.chars().take(REASON).collect()
}

impl From<ConnectionError> for Disconnect {
    fn from(error: ConnectionError) -> Self {
        match error {
            ConnectionError::ApplicationClosed(close) => Self::from_peer(close.error_code, &close.reason),
            ConnectionError::TimedOut => Self::SILENT,
            ConnectionError::Reset => Self::Lost("the other end has restarted"),
            ConnectionError::LocallyClosed => Self::Unneeded,
            // QUIC replaces the application's code when a connection is closed during the handshake. Neither that nor
            // an internal error is a rejection.
            ConnectionError::ConnectionClosed(ConnectionClose { error_code: code, .. })
                if [Code::NO_ERROR, Code::APPLICATION_ERROR, Code::INTERNAL_ERROR].contains(&code) =>
            {
                Self::Lost("QUIC has closed the connection")
            }
            ConnectionError::TransportError(error) if error.code == Code::INTERNAL_ERROR => {
                Self::Lost("QUIC has closed the connection")
            }
            ConnectionError::ConnectionClosed(close) => Self::refused(&close.to_string()),
            error => Self::Refusing(format!("QUIC failed: {:?}", truncated(&error.to_string()))),
        }
    }
}

/// Classifies an error from reading or writing frames.
impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Self {
        let cause = error.get_ref();
        if let Some(ReadError::ConnectionLost(error)) = cause.and_then(|cause| cause.downcast_ref()) {
            return error.clone().into();
        }
        if let Some(WriteError::ConnectionLost(error)) = cause.and_then(|cause| cause.downcast_ref()) {
            return error.clone().into();
        }
        match error.kind() {
            _ if cause.is_some_and(|cause| cause.is::<rustls::Error>()) => {
                Self::Lost("the data received was not valid TLS from the other end")
            }
            io::ErrorKind::InvalidData => Self::too_large(),
            io::ErrorKind::TimedOut => Self::SILENT,
            _ => Self::STOPPED,
        }
    }
}
