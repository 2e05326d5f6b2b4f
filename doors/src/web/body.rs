//! Converts between HTTP bodies and message bodies, with limits on the size and slowness of an incoming body.

use std::io;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::{StreamExt, stream};
use tokio::io::AsyncRead;
use tokio::time::{Instant, timeout};
use waypost_mcl::{Client, Content, Error};

use crate::body::{self, PreparedBody};

/// The extra time that each byte earns its sender, who must therefore sustain 1,000 bytes a second.
const PER_BYTE: Duration = Duration::from_millis(1);

/// The limits on one incoming body.
#[derive(Clone, Copy)]
pub(crate) struct BodyLimits {
    pub(crate) bytes: u64,
    /// How far the sender may fall behind the minimum rate.
    pub(crate) timeout: Duration,
}

impl BodyLimits {
    pub(crate) fn reader(self, body: Body) -> Result<impl AsyncRead + Send + Unpin, Error> {
        if body.size_hint().lower() > self.bytes {
            return Err(body::unreadable(body::too_large(self.bytes)));
        }
        // Only the time spent waiting for the sender counts against it.
        let next = move |(mut pieces, left): (axum::body::BodyDataStream, Duration)| async move {
            let (began, slow) = (Instant::now(), |_| {
                io::Error::new(io::ErrorKind::TimedOut, "the body is arriving too slowly")
            });
            let Some(piece) = timeout(left, pieces.next()).await.map_err(slow)? else { return Ok(None) };
            let piece = piece.map_err(io::Error::other)?;
            let left = left.saturating_sub(began.elapsed()).saturating_add(PER_BYTE * piece.len() as u32);
            Ok(Some((piece, (pieces, left.min(self.timeout)))))
        };
        Ok(body::at_most(
            self.bytes,
            stream::try_unfold((body.into_data_stream(), self.timeout), next).fuse(),
        ))
    }

    pub(crate) async fn take(self, client: &Client, body: Body) -> Result<PreparedBody, Error> {
        let size = body.size_hint().exact();
        body::take(client, self.reader(body)?, size).await
    }
}

/// A message's body as an HTTP body, and its length. A large body is streamed, and is cut short if it proves to be
/// damaged.
pub(crate) fn of(client: &Client, content: &Content) -> (Body, u64) {
    match &content.large {
        Some(large) => (Body::from_stream(client.download(content)), large.size),
        None => (Body::from(content.body.clone()), content.body.len() as u64),
    }
}
