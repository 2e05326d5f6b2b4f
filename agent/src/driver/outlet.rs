//! The frames that wait to be written to one connection.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::{BufMut, Bytes, BytesMut};
use tokio::sync::Notify;

/// The size from which a frame is written from its own buffer. Smaller ones are gathered in one.
const LARGE_FRAME: usize = 16 << 10;

/// Why an outlet takes no more frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Closed {
    /// The connection is to end once the frames so far are written.
    Finished,
    /// The other end does not read, and the frames that waited for it are dropped.
    Overflowed,
}

/// All the frames that were waiting, ready for one write.
pub(super) struct Chunk {
    /// End to end, they are the frames in the form that `wire::framing` reads.
    pub(super) pieces: Vec<Bytes>,
    /// The bytes of the frames, without their framing.
    pub(super) payload: usize,
    /// Whether the core waits to hear that these frames have been written.
    pub(super) awaited: bool,
}

/// A bounded buffer between the core, which never waits, and the task that writes to a connection.
#[derive(Clone)]
pub(super) struct Outlet(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    frame: usize,
    limit: usize,
    pieces: Vec<Bytes>,
    /// What follows them.
    buffer: BytesMut,
    payload: usize,
    awaited: bool,
    closed: Option<Closed>,
}

impl Outlet {
    /// An outlet that overflows at a frame of more than `frame` bytes, or with more than `limit` waiting.
    pub(super) fn new(frame: usize, limit: usize) -> Self {
        let state = State {
            frame,
            limit,
            pieces: Vec::new(),
            buffer: BytesMut::new(),
            payload: 0,
            awaited: false,
            closed: None,
        };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Notify::new() }))
    }

    /// Adds a frame, unless the outlet is closed.
    pub(super) fn push(&self, frame: Bytes) {
        let state = &mut *self.state();
        if state.closed.is_some() {
            return;
        }
        state.payload += frame.len();
        if state.payload > state.limit || frame.len() > state.frame {
            (state.pieces, state.buffer, state.payload) = Default::default();
            state.closed = Some(Closed::Overflowed);
        } else {
            state.buffer.put_u32(frame.len() as u32);
            if frame.len() < LARGE_FRAME {
                state.buffer.put(frame);
            } else {
                state.pieces.extend([state.buffer.split().freeze(), frame]);
            }
        }
        self.0.changed.notify_waiters();
    }

    /// Makes the next chunk an [awaited](Chunk::awaited) one. It comes even if it is empty.
    pub(super) fn await_writing(&self) {
        self.state().awaited = true;
        self.0.changed.notify_waiters();
    }

    pub(super) fn finish(&self) {
        self.state().closed.get_or_insert(Closed::Finished);
        self.0.changed.notify_waiters();
    }

    pub(super) fn is_finished(&self) -> bool {
        self.state().closed == Some(Closed::Finished)
    }

    /// Waits for frames, and takes them all. `None` says that the outlet is finished and empty.
    pub(super) async fn take(&self) -> Option<Chunk> {
        let take = |state: &mut State| {
            if state.buffer.is_empty() && state.pieces.is_empty() && !state.awaited {
                return (state.closed == Some(Closed::Finished)).then_some(None);
            }
            // Taking the allocation too leaves an idle connection holding none.
            state.pieces.extend(Some(mem::take(&mut state.buffer).freeze()).filter(|rest| !rest.is_empty()));
            Some(Some(Chunk {
                pieces: mem::take(&mut state.pieces),
                payload: mem::take(&mut state.payload),
                awaited: mem::take(&mut state.awaited),
            }))
        };
        let chunk = self.wait(take).await;
        self.0.changed.notify_waiters();
        chunk
    }

    /// Waits until fewer than `bytes` are waiting.
    pub(super) async fn below(&self, bytes: usize) {
        self.wait(|state| (state.payload < bytes).then_some(())).await;
    }

    pub(super) async fn closed(&self) -> Closed {
        self.wait(|state| state.closed).await
    }

    async fn wait<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.0.changed.notified();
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
    async fn frames_before_the_finish_are_written_together() {
        let outlet = Outlet::new(10, 100);
        outlet.push("ab".into());
        outlet.push("c".into());
        outlet.finish();
        outlet.push("late".into());
        assert!(outlet.below(3).now_or_never().is_none());

        let chunk = outlet.take().await.unwrap();
        assert_eq!((&chunk.pieces.concat()[..], chunk.payload), (&b"\0\0\0\x02ab\0\0\0\x01c"[..], 3));
        assert!(outlet.below(3).now_or_never().is_some());
        assert!(outlet.take().await.is_none());
    }

    #[tokio::test]
    async fn an_outlet_that_nobody_empties_overflows() {
        let outlet = Outlet::new(10, 5);
        outlet.push("12345".into());
        assert!(outlet.closed().now_or_never().is_none());
        outlet.push("6".into());
        assert_eq!(outlet.closed().await, Closed::Overflowed);
        assert!(outlet.take().now_or_never().is_none());
    }
}
