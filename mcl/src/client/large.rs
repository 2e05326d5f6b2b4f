//! Bodies of any size, handed in and taken out a part at a time.

use std::collections::VecDeque;
use std::io::{self, Cursor};
use std::pin::pin;
use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::{self, Stream};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::exchange::Exchange;
use super::{Client, Error, Query, Result};
use crate::limits::{BODY, PART};
use crate::protocol::{Answer, Request};
use crate::{Content, LargeBody};

/// The parts that are sent, or asked for, ahead: enough to fill the agent's next commit during the present one.
const AHEAD: usize = 16;

/// An upload, which is discarded when this is dropped unless a message has taken it.
pub struct Upload(Client, Option<u64>);

impl Upload {
    /// Leaves the upload with the agent, for a message to take.
    #[doc(hidden)]
    pub fn keep(mut self) {
        self.1 = None;
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|upload| self.0.with(|state| state.mention(&Request::Discard(upload))));
    }
}

impl Client {
    /// Copies a body of any size to the agent, in flat memory, and gives the content that stands for it. Add
    /// headers, and send, publish or reply with that once. A body of up to [`BODY`] bytes is simply held in the content,
    /// as if it had been given to [`Content::new`].
    ///
    /// With a `size`, a body that cannot fit is refused before it is read, and one of another size is an error.
    pub fn upload(&self, source: impl AsyncRead + Send + 'static, size: Option<u64>) -> Query<Content> {
        let uploading = self.upload_for_now(source, size);
        Query::of(async move |timeout| {
            let (content, upload) = uploading.timeout(timeout).await?;
            upload.keep();
            Ok(content)
        })
    }

    /// As [`upload`](Self::upload), for a client that lives long: a body that is never sent takes no room for good.
    #[doc(hidden)]
    pub fn upload_for_now(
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
                    return Ok((Content::new(start), Upload(client, None)));
                }
            }
            let (mut source, upload) =
                (Cursor::new(start).chain(source), client.with(|state| state.number()));
            let (mut hasher, mut parts, mut handle) = (blake3::Hasher::new(), 0, 0);
            let (mut flights, mut guard) = (VecDeque::new(), Upload(client.clone(), None));
            loop {
                let data = read_part(&mut source).await.map_err(unreadable)?;
                let (read, is_last) = (hasher.update(&data).count(), data.len() < PART);
                if size.is_some_and(|size| read > size || (is_last && read < size)) {
                    return Err(resized());
                }
                if !data.is_empty() {
                    flights.push_back(Exchange::start(
                        &client,
                        &Request::Upload { upload, size, index: parts, data },
                        timeout,
                    )?);
                    (guard.1, parts) = (Some(upload), parts + 1);
                }
                // The first answer says whether there is room.
                let ahead = if is_last || parts == 1 { 0 } else { AHEAD };
                while flights.len() > ahead
                    && let Some(oldest) = flights.pop_front()
                {
                    handle = match oldest.answer().await? {
                        Answer::Uploaded(handle) => handle,
                        other => return Err(Error::instead(other)),
                    };
                }
                if is_last {
                    let large = LargeBody { size: read, hash: hasher.finalize().into(), parts, handle };
                    return Ok((Content { large: Some(large.into()), ..Content::default() }, guard));
                }
            }
        })
    }

    /// The body of a message, large or not, in pieces. Read it before the message is acknowledged.
    ///
    /// A large one is checked against its sender's hash before the last piece is given.
    pub fn download(&self, content: &Content) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<> {
        let Some(large) = content.large.as_deref().cloned() else {
            return stream::iter([Ok(content.body.clone())]).boxed();
        };
        let (client, LargeBody { size, hash, parts, .. }) = (self.clone(), large.clone());
        let ask = move |index| {
            let (client, request) = (client.clone(), Request::Download(large.clone(), index));
            async move { (index, client.ask(&request, None).await) }
        };
        let (mut hasher, mut failed) = (blake3::Hasher::new(), false);
        let check = move |(index, answer): (u32, Result<Answer>)| match answer? {
            Answer::Part(data) => {
                let read = hasher.update(&data).count();
                let is_sound =
                    if index + 1 < parts { read < size } else { read == size && hasher.finalize() == hash };
                if is_sound { Ok(data) } else { Err(Error::Damaged) }
            }
            other => Err(Error::instead(other)),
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

/// A whole part, or what is left before the end.
async fn read_part(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Bytes> {
    let mut part = BytesMut::with_capacity(PART).limit(PART);
    while part.has_remaining_mut() && source.read_buf(&mut part).await? > 0 {}
    Ok(part.into_inner().freeze())
}
