//! Why a connection ends, as one end tells the other and as both log it.

use std::io;

use quinn::{Connection, ConnectionError, ReadError, VarInt, WriteError};

/// The most characters of a peer's reason that are logged.
const REASON: usize = 300;

/// The code with which a connection is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parting {
    /// The agent stops, or has no more use for the connection. It is also what dropping one says.
    Stopping = 0,
    /// The two sites keep another connection.
    Replaced = 1,
    /// Something is wrong that dialling again at once will not mend. The reason says what.
    Refused = 2,
    /// The link's timetable says so.
    WindowClosed = 3,
    /// The agent has as many remote clients as it may have.
    Crowded = 4,
}

impl Parting {
    pub fn code(self) -> VarInt {
        (self as u32).into()
    }
}

/// How a connection ended.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Ending {
    /// This end refuses the other, for a reason that reads true in the logs of both.
    #[error("{0}")]
    Refusing(String),
    /// The other end refuses this one. Its words are quoted and escaped when they are printed.
    #[error("refused by the other end: {0:?}")]
    Refused(String),
    /// Nothing is wrong with either end.
    #[error("{0}")]
    Lost(&'static str),
    /// Both ends know why, and neither has anything to report.
    #[error("it is no longer needed")]
    Unneeded,
}

impl Ending {
    pub const STOPPED: Self = Self::Lost("the other end has stopped");

    pub(super) fn too_large() -> Self {
        Self::Refusing("protocol violation: a frame is too large".into())
    }

    /// Closes `connection`, unless it is closed already.
    pub fn close(&self, connection: &Connection) {
        // Closing again would overwrite the reason that quinn keeps.
        if connection.close_reason().is_none() {
            match self {
                Self::Refusing(reason) => connection.close(Parting::Refused.code(), reason.as_bytes()),
                _ => connection.close(Parting::Stopping.code(), b""),
            }
        }
    }
}

impl From<ConnectionError> for Ending {
    fn from(error: ConnectionError) -> Self {
        let words = |reason: &str| reason.chars().take(REASON).collect();
        match error {
            ConnectionError::ApplicationClosed(close) => match close.error_code {
                code if code == Parting::Stopping.code() => Self::STOPPED,
                code if code == Parting::Replaced.code() => Self::Unneeded,
                code if code == Parting::WindowClosed.code() => Self::Lost("its window has closed"),
                code if code == Parting::Crowded.code() => {
                    Self::Lost("it has as many clients as it may have")
                }
                _ => Self::Refused(words(&String::from_utf8_lossy(&close.reason))),
            },
            ConnectionError::TimedOut => Self::Lost("the other end does not answer"),
            ConnectionError::Reset => Self::Lost("the other end has restarted"),
            ConnectionError::LocallyClosed => Self::Unneeded,
            ConnectionError::ConnectionClosed(close) => Self::Refused(words(&close.to_string())),
            error => Self::Refusing(format!("QUIC failed: {:?}", words(&error.to_string()))),
        }
    }
}

impl From<WriteError> for Ending {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::ConnectionLost(error) => error.into(),
            _ => Self::STOPPED,
        }
    }
}

/// An error from reading frames.
impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        match error.downcast::<ReadError>() {
            Ok(ReadError::ConnectionLost(error)) => error.into(),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Self::too_large(),
            _ => Self::STOPPED,
        }
    }
}
