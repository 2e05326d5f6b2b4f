//! Turns a stream of bytes from a program into the body of a message. A small body stays in memory, and a large one is
//! uploaded to the agent. All doors use this for the bodies that they send. It also writes large bodies to files.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;
use waypost_mcl::{Client, Content, Error, Upload};
use waypost_site::files;

/// The largest reply from a command or a web service, in bytes. The limit stops an endless reply from filling the site.
pub const MAX_REPLY: u64 = 64 << 20;

/// While a file is saved, the system is asked to write it out after every so many bytes.
const WRITE_OUT_BYTES: u64 = 8 << 20;

/// A body that is ready to be sent. If the body was uploaded and is never sent, dropping this frees its space.
#[derive(Default)]
pub struct PreparedBody {
    pub(crate) content: Content,
    pub(crate) upload: Option<Upload>,
}

impl From<Content> for PreparedBody {
    fn from(content: Content) -> Self {
        Self { content, upload: None }
    }
}

/// A reader over `pieces` that fails once they total more than `limit` bytes.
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
    io::Error::new(io::ErrorKind::FileTooLarge, format!("the body is over the limit of {limit} bytes"))
}

pub(crate) fn is_too_large(error: &Error) -> bool {
    matches!(error, Error::Source(cause) if cause.kind() == io::ErrorKind::FileTooLarge)
}

pub(crate) fn unreadable(cause: io::Error) -> Error {
    Error::Source(Arc::new(cause))
}

/// Reads `source` to its end. A body that is too large to hold inline is uploaded to the agent.
pub(crate) async fn take(
    client: &Client,
    source: impl AsyncRead + Send + Unpin + 'static,
    size: Option<u64>,
) -> Result<PreparedBody, Error> {
    let (content, upload) = client.upload_with_guard(source, size).await?;
    Ok(PreparedBody { content, upload: Some(upload) })
}

/// Reads `source` to its end and discards it, returning an empty body.
pub(crate) async fn discard(mut source: impl AsyncRead + Unpin) -> Result<PreparedBody, Error> {
    tokio::io::copy(&mut source, &mut tokio::io::sink())
        .await
        .map(|_| PreparedBody::default())
        .map_err(unreadable)
}

/// Appends a piece of a large body to a file, and returns the file. The caller syncs it after the last piece.
///
/// The disk works while later pieces arrive, so little is left for that sync, and the file does not fill the page cache.
pub async fn append(mut file: File, piece: Bytes) -> io::Result<File> {
    let write = move || {
        file.write_all(&piece)?;
        let end = file.stream_position()?;
        if end % WRITE_OUT_BYTES < piece.len() as u64 {
            files::drop_cached(&file, 0..end);
        }
        Ok(file)
    };
    tokio::task::spawn_blocking(write).await?
}
