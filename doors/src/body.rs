//! Taking a body of any size from a program.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;
use waypost_mcl::{Client, Content, Error, Upload};

/// The largest reply from a command or a web service, in bytes. It keeps one that never ends from filling the site.
pub const REPLY: u64 = 64 << 20;

/// A body that is ready to be sent. If it is large and no message takes it, dropping this frees its room.
#[derive(Default)]
pub struct Taken {
    pub(crate) content: Content,
    pub(crate) upload: Option<Upload>,
}

impl From<Content> for Taken {
    fn from(content: Content) -> Self {
        Self { content, upload: None }
    }
}

/// Reads pieces, and fails once they are more than `limit` bytes.
pub(crate) fn at_most(
    limit: u64,
    pieces: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> impl AsyncRead + Send + Unpin {
    let mut read = 0;
    StreamReader::new(Box::pin(pieces.and_then(move |piece| {
        read += piece.len() as u64;
        std::future::ready(if read > limit { Err(too_large(limit)) } else { Ok(piece) })
    })))
}

pub(crate) fn too_large(limit: u64) -> io::Error {
    io::Error::new(io::ErrorKind::FileTooLarge, format!("it is over the limit of {limit} bytes"))
}

pub(crate) fn is_too_large(error: &Error) -> bool {
    matches!(error, Error::Source(cause) if cause.kind() == io::ErrorKind::FileTooLarge)
}

pub(crate) fn unreadable(cause: io::Error) -> Error {
    Error::Source(Arc::new(cause))
}

/// A body that a message can hold stays in it. A larger one is uploaded.
pub(crate) async fn take(
    client: &Client,
    source: impl AsyncRead + Send + Unpin + 'static,
    size: Option<u64>,
) -> Result<Taken, Error> {
    let (content, upload) = client.upload_for_now(source, size).await?;
    Ok(Taken { content, upload: Some(upload) })
}

/// Reads to the end what nobody wants.
pub(crate) async fn pass_over(mut source: impl AsyncRead + Unpin) -> Result<Taken, Error> {
    tokio::io::copy(&mut source, &mut tokio::io::sink()).await.map(|_| Taken::default()).map_err(unreadable)
}
