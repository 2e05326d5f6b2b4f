//! How the two ends of the CORBA door carry a GIOP request or reply in a message: the GIOP bytes are the body, and two
//! headers add what those lack.

use std::io::Cursor;

use bytes::Bytes;
use futures_util::TryStreamExt;
use waypost_mcl::limits::BODY;
use waypost_mcl::{Client, Content, Error};

use super::wire::{CodeSets, Frame, Malformed};
use crate::body::{self, PreparedBody};

/// The header with the operation's name, for filters, for readers of dead letters, and for deciding whether a call may
/// be repeated.
pub(super) const OPERATION: &str = "giop.operation";

/// The header with the code sets of the client's connection, which only its first request states.
const CODE_SETS: &str = "giop.code_sets";

/// The prefix of a rejection's reason when the server certainly has not run the call. The client's end matches on it,
/// so it must not change.
pub(super) const NOT_RUN: &str = "it was not carried out";

pub(super) async fn pack(
    client: &Client,
    bytes: Bytes,
    code_sets: Option<CodeSets>,
) -> Result<PreparedBody, Error> {
    let mut taken = match bytes.len() {
        ..=BODY => Content::new(bytes).into(),
        size => body::take(client, Cursor::new(bytes), Some(size as u64)).await?,
    };
    taken.content.headers.extend(code_sets.map(|sets| (CODE_SETS.into(), sets.to_string())));
    Ok(taken)
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("it is over the max_body of {0} bytes")]
    TooLarge(usize),
    #[error("it is not valid GIOP: {0}")]
    Malformed(#[from] Malformed),
    #[error(transparent)]
    Client(#[from] Error),
}

pub(super) async fn unpack(
    client: &Client,
    content: &Content,
    max_body: usize,
) -> Result<(Frame, Option<CodeSets>), Unreadable> {
    let size = content.body_size();
    if size > max_body as u64 {
        return Err(Unreadable::TooLarge(max_body));
    }
    let frame = match content.large {
        None => Frame::read(&content.body),
        Some(_) => Frame::read(&client.download(content).map_ok(Vec::from).try_concat().await?),
    };
    Ok((frame?, content.header(CODE_SETS).map(str::parse).transpose()?))
}
