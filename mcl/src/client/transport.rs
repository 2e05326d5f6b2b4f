//! The byte stream to an agent. Nothing else in the client knows what carries it.

use std::path::PathBuf;
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

use crate::socket::SocketPath;

pub(super) type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub(super) type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// Where an agent is.
#[derive(Debug)]
pub(super) enum Transport {
    /// On this machine, with this folder.
    Local(PathBuf),
}

impl Transport {
    pub(super) async fn open(&self) -> io::Result<(Reader, Writer)> {
        let Self::Local(dir) = self;
        let path = SocketPath::new(dir)?;
        let (reader, writer) = UnixStream::connect(&path).await?.into_split();
        Ok((Box::new(reader), Box::new(writer)))
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Local(dir) = self;
        dir.display().fmt(f)
    }
}
