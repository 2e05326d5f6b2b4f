//! Reading what a command prints, up to its exit.

use std::io;
use std::os::fd::AsFd;

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, stream};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::sync::CancellationToken;

/// The most bytes that are read at a time.
const PIECE: usize = 64 << 10;

/// All that was written to a pipe until the command has `exited`. It does not wait for the pipe to close, since a
/// process that the command has left in the background may hold that open for days.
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
