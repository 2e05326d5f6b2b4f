//! Uploads and downloads of large bodies. They move one part at a time, so memory use does not grow with the size.

use std::collections::VecDeque;
use std::io::{self, Cursor};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::stream::{self, Stream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::exchange::Exchange;
use super::{Client, Error, Query, Result};
use crate::limits::{BODY, LOADED_BODY, PART};
use crate::protocol::{Answer, Request};
use crate::{Content, Invalid, LargeBody, Message};

/// How many parts may be in flight. This is enough to fill the agent's next commit during the current one.
const AHEAD: usize = 16;

/// A guard that discards an upload when it is dropped, unless a message has used the upload by then.
pub struct Upload {
    client: Client,
    /// The upload to discard, if the agent has one.
    number: Option<u64>,
}

impl Upload {
    /// Drops the guard without discarding the upload, so that a message can use it later.
    #[doc(hidden)]
    pub fn keep(mut self) {
        self.number = None;
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(number) = self.number {
            self.client.with(|state| state.notify(&Request::Discard(number)));
        }
    }
}

impl Client {
    /// Copies a body of any size to the agent, and returns a [`Content`] that refers to it. Memory use does not grow
    /// with the size.
    ///
    /// Add any headers to the content, and use it in one send, publication or reply. The agent discards an unused
    /// upload when this client has been disconnected for half a minute. A body of up to [`BODY`] bytes is not uploaded:
    /// the content contains it, as with [`Content::new`].
    ///
    /// If `size` is given, a body that cannot fit is refused with [`Full`](crate::ErrorKind::Full) before the rest of
    /// it is read, and a source of any other size is an error.
    pub fn upload(&self, source: impl AsyncRead + Send + 'static, size: Option<u64>) -> Query<Content> {
        let uploading = self.upload_with_guard(source, size);
        Query::of(async move |timeout| {
            let (content, upload) = uploading.timeout(timeout).await?;
            upload.keep();
            Ok(content)
        })
    }

    /// As [`upload`](Self::upload), and also returns a guard that discards the body if it is never sent. Without the
    /// guard, an unsent body uses space for as long as the client stays connected.
    #[doc(hidden)]
    pub fn upload_with_guard(
        &self,
        source: impl AsyncRead + Send + 'static,
        size: Option<u64>,
    ) -> Query<(Content, Upload)> {
        let client = self.clone();
        Query::of(async move |timeout| {
            let (mut source, mut start) = (pin!(source), Vec::new());
            if size.is_none_or(|size| size <= BODY as u64) {
                start.reserve(size.unwrap_or(0).min(64 << 10) as usize + 1);
                let read =
                    (&mut source).take(BODY as u64 + 1).read_to_end(&mut start).await.map_err(unreadable)?;
                if size.is_some_and(|size| size != read as u64) {
                    return Err(resized());
                }
                if read <= BODY {
                    return Ok((Content::new(start), Upload { client, number: None }));
                }
            }
            let mut source = Cursor::new(start).chain(source);
            let upload = client.with(|state| state.number());
            let (mut hasher, mut parts, mut handle) = (blake3::Hasher::new(), 0, 0);
            let mut in_flight = VecDeque::new();
            let mut guard = Upload { client: client.clone(), number: None };
            loop {
                let data = read_part(&mut source).await.map_err(unreadable)?;
                let (read, is_last) = (hasher.update(&data).count(), data.len() < PART);
                if size.is_some_and(|size| read > size || (is_last && read < size)) {
                    return Err(resized());
                }
                if !data.is_empty() {
                    in_flight.push_back(Exchange::start(
                        &client,
                        &Request::Upload { upload, size, index: parts, data },
                        timeout,
                    )?);
                    guard.number = Some(upload);
                    parts += 1;
                }
                // Wait for the first answer before sending more, because it says whether the agent has space.
                let ahead = if is_last || parts == 1 { 0 } else { AHEAD };
                while in_flight.len() > ahead
                    && let Some(oldest) = in_flight.pop_front()
                {
                    handle = match oldest.answer().await? {
                        Answer::Uploaded(handle) => handle,
                        other => return Err(Error::from_answer(other)),
                    };
                }
                if is_last {
                    let large = LargeBody { size: read, hash: hasher.finalize().into(), parts, handle };
                    return Ok((Content { large: Some(large.into()), ..Content::default() }, guard));
                }
            }
        })
    }

    /// Whether a message has a large body that this client reads into memory before the application gets it.
    pub(super) fn loads(&self, message: &Message) -> bool {
        self.0.loads_bodies && message.content.large.as_ref().is_some_and(|large| large.size <= LOADED_BODY)
    }

    /// Makes [`Message::body`] return a large body too, if this client [loads](Self::loads) it.
    pub(super) async fn load(&self, message: &mut Message) -> Result<()> {
        if self.loads(message) {
            let body: BytesMut = self.pieces(&message.content).try_collect().await?;
            message.loaded = Some(Box::new(body.freeze()));
        }
        Ok(())
    }

    /// Checks that the application can have read a message that it acknowledges. One that only calls `body()` would take a body
    /// that is too large to load for an empty one, and the acknowledgement would delete it.
    pub(super) fn check_read(&self, message: &Message) -> Result<(), Invalid> {
        let size = message.content.body_size();
        let is_unread = self.0.loads_bodies && size > LOADED_BODY && !self.0.has_downloaded.load(Relaxed);
        if is_unread { Err(Invalid::UnreadBody(size)) } else { Ok(()) }
    }

    /// Streams the body of a message in pieces, whether or not it is large. Read the body before acknowledging the
    /// message, because the agent then deletes it.
    ///
    /// A large body is checked against its sender's hash before the last piece is yielded. After
    /// [`Damaged`](crate::ErrorKind::Damaged), discard the earlier pieces too. The stream ends after any error.
    pub fn download(&self, content: &Content) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        self.0.has_downloaded.store(true, Relaxed);
        self.pieces(content)
    }

    fn pieces(&self, content: &Content) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        let Some(large) = content.large.as_deref().cloned() else {
            return stream::iter([Ok(content.body.clone())]).boxed();
        };
        let (client, LargeBody { size, hash, parts, .. }) = (self.clone(), large.clone());
        let (reporter, got_body) = (self.clone(), Request::GotBody(large.clone()));
        let ask = move |index| {
            let (client, request) = (client.clone(), Request::Download(large.clone(), index));
            async move { (index, client.ask(&request, None).await) }
        };
        let (mut hasher, mut failed) = (blake3::Hasher::new(), false);
        let check = move |(index, answer): (u32, Result<Answer>)| match answer? {
            Answer::Part(data) => {
                let read = hasher.update(&data).count();
                let is_intact =
                    if index + 1 < parts { read < size } else { read == size && hasher.finalize() == hash };
                if is_intact && index + 1 == parts {
                    reporter.with(|state| state.notify(&got_body));
                }
                if is_intact { Ok(data) } else { Err(Error::Damaged) }
            }
            other => Err(Error::from_answer(other)),
        };
        let until_error =
            move |piece: &Result<Bytes>| std::future::ready(!std::mem::replace(&mut failed, piece.is_err()));
        stream::iter(0..parts).map(ask).buffered(AHEAD).map(check).take_while(until_error).boxed()
    }
}

fn unreadable(cause: io::Error) -> Error {
    Error::Source(Arc::new(cause))
}

fn resized() -> Error {
    unreadable(io::Error::other("its size changed while it was read"))
}

/// Reads a whole part, or the rest of the source if that is shorter.
async fn read_part(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Bytes> {
    let mut part = BytesMut::with_capacity(PART).limit(PART);
    while part.has_remaining_mut() && source.read_buf(&mut part).await? > 0 {}
    Ok(part.into_inner().freeze())
}
