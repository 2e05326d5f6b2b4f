//! Reads a command's stdout or stderr until the command exits.

use std::io;
use std::os::fd::AsFd;

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, stream};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::sync::CancellationToken;

/// The most bytes that are read at a time.
const PIECE: usize = 64 << 10;

/// Yields everything written to `pipe` until `exited` is cancelled. The stream does not wait for the pipe to close,
/// since a background process started by the command may keep it open for days.
pub(super) fn until_exit(
    pipe: impl AsyncRead + AsFd + Send + Unpin,
    exited: CancellationToken,
) -> impl Stream<Item = io::Result<Bytes>> + Send {
    stream::try_unfold(Some((pipe, exited)), async |state| {
        let Some((mut pipe, exited)) = state else { return Ok(None) };
        let mut piece = BytesMut::with_capacity(PIECE);
        tokio::select! {
            biased;
            () = exited.cancelled() => {}
            read = pipe.read_buf(&mut piece) => {
                return Ok((read? > 0).then(|| (piece.freeze(), Some((pipe, exited)))));
            }
        }
        piece.resize(rustix::io::ioctl_fionread(&pipe)? as usize, 0);
        pipe.read_exact(&mut piece).await?;
        Ok(Some((piece.freeze(), None)))
    })
}
