//! The byte stream to an agent. Nothing else in the client knows what carries it.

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
    /// Ends once the writer is dropped and all that was written has reached the agent's machine.
    pub(super) delivered: BoxFuture<'static, ()>,
    /// The site that the agent has proved to be, if it had to.
    pub(super) certified: Option<SiteName>,
}

/// Why an agent is of no use now.
pub(super) enum Unreached {
    /// It may be back at any moment.
    Away(io::Error),
    /// One end will not have the other, which a person has to mend.
    #[cfg_attr(not(feature = "remote"), expect(dead_code, reason = "a socket refuses nobody"))]
    Refused(String),
    /// Neither waiting nor another agent would help.
    Fatal(Error),
}

impl From<io::Error> for Unreached {
    fn from(cause: io::Error) -> Self {
        Self::Away(cause)
    }
}

/// Where the agents are. Each goes by its index in the list.
pub(super) enum Transport {
    /// There is one, on this machine, with this folder.
    Local(PathBuf),
    #[cfg(feature = "remote")]
    Remote(Box<super::remote::Remote>),
}

impl Transport {
    /// What an error calls each agent.
    pub(super) fn places(&self) -> Vec<String> {
        match self {
            Self::Local(dir) => vec![dir.display().to_string()],
            #[cfg(feature = "remote")]
            Self::Remote(remote) => remote.agents().iter().map(ToString::to_string).collect(),
        }
    }

    #[cfg_attr(not(feature = "remote"), expect(unused_variables, reason = "a folder has one agent"))]
    pub(super) async fn open(&self, agent: usize) -> Result<Stream, Unreached> {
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
