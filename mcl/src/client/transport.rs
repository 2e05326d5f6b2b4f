//! Opens the byte stream to an agent: a Unix socket or a QUIC stream. The rest of the client does not know which.

use std::io;
use std::path::PathBuf;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

use super::Error;
use crate::SiteName;
use crate::socket::SocketPath;

pub(super) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(super) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

pub(super) struct Stream {
    pub(super) reader: Reader,
    pub(super) writer: Writer,
    /// Completes once the writer is dropped and everything written has reached the agent's machine.
    pub(super) delivered: BoxFuture<'static, ()>,
    /// The site that the agent's certificate names. A local agent shows no certificate.
    pub(super) certified: Option<SiteName>,
}

/// Why a connection to an agent could not be made or kept.
pub(super) enum ConnectError {
    /// The agent is unreachable, and may return at any moment.
    Unavailable(io::Error),
    /// One end rejected the other, which an operator has to fix.
    #[cfg_attr(
        not(feature = "remote"),
        expect(dead_code, reason = "only remote connections can be rejected")
    )]
    Refused(String),
    /// Neither waiting nor another agent would help.
    Fatal(Error),
}

impl From<io::Error> for ConnectError {
    fn from(cause: io::Error) -> Self {
        Self::Unavailable(cause)
    }
}

/// Where the agents are. Each agent is identified by its index in the list.
pub(super) enum Transport {
    /// One agent on this machine, in this folder.
    Local(PathBuf),
    #[cfg(feature = "remote")]
    Remote(Box<super::remote::Remote>),
}

impl Transport {
    /// The folder or address of each agent, for error messages.
    pub(super) fn places(&self) -> Vec<String> {
        match self {
            Self::Local(dir) => vec![dir.display().to_string()],
            #[cfg(feature = "remote")]
            Self::Remote(remote) => remote.agents().iter().map(ToString::to_string).collect(),
        }
    }

    #[cfg_attr(not(feature = "remote"), expect(unused_variables, reason = "a folder has one agent"))]
    pub(super) async fn open(&self, agent: usize) -> Result<Stream, ConnectError> {
        match self {
            Self::Local(dir) => {
                let path = SocketPath::new(dir)?;
                let (reader, writer) = UnixStream::connect(&path).await?.into_split();
                let delivered = async {}.boxed();
                Ok(Stream { reader: Box::new(reader), writer: Box::new(writer), delivered, certified: None })
            }
            #[cfg(feature = "remote")]
            Self::Remote(remote) => remote.open(agent).await,
        }
    }
}
