//! The buffer of frames that are waiting to be written to one link or client.
//!
//! The event loop pushes frames and never waits. The connection's task takes them in batches. If the buffer exceeds its
//! limit, it is emptied and closed, and the task ends the connection.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::{BufMut, Bytes, BytesMut};
use tokio::sync::Notify;

/// A frame of at least this size is written without copying. Smaller frames are copied into one shared piece.
const LARGE_FRAME: usize = 16 << 10;

/// Why a buffer accepts no more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Closed {
    /// The connection should end once the queued frames have been written.
    Finished,
    /// The other end is not reading, so the queued frames have been dropped.
    Overflowed,
}

/// All the frames that were waiting, ready for one write.
pub(super) struct Chunk {
    /// The frames with their length prefixes. Concatenated, the pieces are in the form that `wire::framing` reads.
    pub(super) pieces: Vec<Bytes>,
    /// The bytes of the frames, without their framing.
    pub(super) payload: usize,
    /// Whether the core wants to be told when these frames have been written.
    pub(super) awaited: bool,
}

/// A bounded buffer between the core, which never waits, and the task that writes to a connection.
#[derive(Clone)]
pub(super) struct WriteBuffer(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Each of these wakes a different wait, since most frames concern only one of them.
    filled: Notify,
    emptied: Notify,
    closed: Notify,
}

struct State {
    frame: usize,
    limit: usize,
    pieces: Vec<Bytes>,
    /// The small frames that follow `pieces`.
    small_frames: BytesMut,
    payload: usize,
    awaited: bool,
    closed: Option<Closed>,
}

impl WriteBuffer {
    /// Makes a buffer that overflows if one frame exceeds `frame` bytes, or if more than `limit` bytes are queued.
    pub(super) fn new(frame: usize, limit: usize) -> Self {
        let state = State {
            frame,
            limit,
            pieces: Vec::new(),
            small_frames: BytesMut::new(),
            payload: 0,
            awaited: false,
            closed: None,
        };
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            filled: Notify::new(),
            emptied: Notify::new(),
            closed: Notify::new(),
        }))
    }

    /// Queues a frame, unless the buffer is closed.
    pub(super) fn push(&self, frame: Bytes) {
        let state = &mut *self.state();
        if state.closed.is_some() {
            return;
        }
        state.payload += frame.len();
        if state.payload > state.limit || frame.len() > state.frame {
            (state.pieces, state.small_frames, state.payload) = Default::default();
            state.closed = Some(Closed::Overflowed);
            self.0.closed.notify_waiters();
        } else {
            state.small_frames.put_u32(frame.len() as u32);
            if frame.len() < LARGE_FRAME {
                state.small_frames.put(frame);
            } else {
                state.pieces.extend([state.small_frames.split().freeze(), frame]);
            }
        }
        self.0.filled.notify_waiters();
    }

    /// Marks the next chunk as [awaited](Chunk::awaited). That chunk is returned even if it is empty.
    pub(super) fn await_writing(&self) {
        self.state().awaited = true;
        self.0.filled.notify_waiters();
    }

    pub(super) fn finish(&self) {
        self.state().closed.get_or_insert(Closed::Finished);
        self.0.filled.notify_waiters();
        self.0.closed.notify_waiters();
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state().closed == Some(Closed::Finished)
    }

    /// Waits for frames, and takes all of them. Returns `None` once the buffer is finished and empty.
    pub(super) async fn take(&self) -> Option<Chunk> {
        let take = |state: &mut State| {
            if state.small_frames.is_empty() && state.pieces.is_empty() && !state.awaited {
                return (state.closed == Some(Closed::Finished)).then_some(None);
            }
            // Take the allocation too, so that an idle connection uses no buffer memory.
            state
                .pieces
                .extend(Some(mem::take(&mut state.small_frames).freeze()).filter(|rest| !rest.is_empty()));
            Some(Some(Chunk {
                pieces: mem::take(&mut state.pieces),
                payload: mem::take(&mut state.payload),
                awaited: mem::take(&mut state.awaited),
            }))
        };
        let chunk = self.wait(&self.0.filled, take).await;
        self.0.emptied.notify_waiters();
        chunk
    }

    /// Waits until fewer than `bytes` bytes are queued.
    pub(super) async fn below(&self, bytes: usize) {
        self.wait(&self.0.emptied, |state| (state.payload < bytes).then_some(())).await;
    }

    pub(super) async fn closed(&self) -> Closed {
        self.wait(&self.0.closed, |state| state.closed).await
    }

    async fn wait<T>(&self, change: &Notify, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = change.notified();
            if let Some(value) = ready(&mut self.state()) {
                return value;
            }
            changed.await;
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("nothing panics while it holds this lock")
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn frames_pushed_before_finish_are_taken_as_one_chunk() {
        let buffer = WriteBuffer::new(10, 100);
        buffer.push("ab".into());
        buffer.push("c".into());
        buffer.finish();
        buffer.push("late".into());
        assert!(buffer.below(3).now_or_never().is_none());

        let chunk = buffer.take().await.unwrap();
        assert_eq!((&chunk.pieces.concat()[..], chunk.payload), (&b"\0\0\0\x02ab\0\0\0\x01c"[..], 3));
        assert!(buffer.below(3).now_or_never().is_some());
        assert!(buffer.take().await.is_none());
    }

    #[tokio::test]
    async fn buffer_overflows_if_it_is_not_drained() {
        let buffer = WriteBuffer::new(10, 5);
        buffer.push("12345".into());
        assert!(buffer.closed().now_or_never().is_none());
        buffer.push("6".into());
        assert_eq!(buffer.closed().await, Closed::Overflowed);
        assert!(buffer.take().now_or_never().is_none());
    }
}
