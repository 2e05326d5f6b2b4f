//! The task that carries frames between the core and one connection to another site.
//!
//! The event loop spawns [`serve`] for each link. The task also checks the peer's liveness, and reports the link's
//! traffic and rate to the core.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytes::BytesMut;
use futures_util::StreamExt;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until, timeout_at};
use waypost_mcl::quic::Disconnect;
use waypost_mcl::survey::PathFigures;

use super::events::Events;
use super::hello::{Frames, Greeted, READ_BUFFER};
use super::keepalive::Keepalive;
use super::liveness::{CHECK_EVERY, Health, Liveness};
use super::transport::{ConnectionHandle, Writer};
use super::warnings::Warnings;
use super::write_buffer::{Closed, WriteBuffer};
use waypost_core::{Input, LinkId, PEER_FRAME};

/// When this many bytes of frames are waiting to be written, the link is closed. The core stops sending parcels long
/// before, so only a peer that keeps sending without reading the replies reaches the limit.
const UNWRITTEN_BYTES: usize = 8 * PEER_FRAME;

pub(super) fn write_buffer() -> WriteBuffer {
    WriteBuffer::new(PEER_FRAME, UNWRITTEN_BYTES)
}

/// What the reader and the writer of a link tell its liveness check.
#[derive(Default)]
struct Activity {
    /// Set while the reader waits for the core.
    is_blocked: AtomicBool,
    /// Set while the writer waits for the transport.
    is_writing: AtomicBool,
    /// Notified for each read and write.
    frames: Notify,
}

/// Serves one link until its connection ends. The last input to the core is always `LinkDown`.
pub(super) async fn serve(
    id: LinkId,
    mut link: Box<Greeted>,
    buffer: WriteBuffer,
    events: Events,
    warnings: Warnings,
) {
    let Greeted { connection, send, frames, peer, keepalive, health, .. } = &mut *link;
    let activity = Activity::default();
    let write = async {
        // Ignore a write error: the reader will see the same failure, after the frames that arrived before it.
        let _ = write(id, send, keepalive, &activity, &buffer, &events).await;
        pending::<Infallible>().await
    };
    let overflow = async {
        if buffer.closed().await == Closed::Finished {
            pending::<()>().await;
        }
        Disconnect::Refusing(
            "protocol violation: the peer does not read the frames that are sent to it".into(),
        )
    };
    let ending = tokio::select! {
        ending = read(id, frames, keepalive, &activity, &events) => ending,
        ending = watch(id, connection, keepalive, &activity, health, &events) => ending,
        () = connection.closed_here() => Disconnect::Unneeded,
        ending = overflow => ending,
        never = write => match never {},
    };
    connection.end(&ending);

    let report = format!("the connection with \"{}\" has ended: {ending}", peer.member.name);
    match ending {
        Disconnect::Refusing(_) | Disconnect::Refused(_) => {
            warnings.note_refusal(peer, &ending);
            warnings.warn(report);
        }
        Disconnect::Lost(_) if !buffer.is_finished() => tracing::info!("{report}"),
        Disconnect::Lost(_) | Disconnect::Unneeded => {}
    }
    // Dropping the sender of the link's health tells the dialling task that the connection has ended.
    let Greeted { connection, send, frames, .. } = { *link };
    events.input(Input::Wire(id, connection.read().wire), 0).await;
    events.input(Input::LinkDown(id), 0).await;
    // Boxed, because this runs once and would otherwise enlarge every link's task.
    Box::pin(send.shut_down(frames.into_inner())).await;
}

/// Passes frames to the core until the connection ends.
async fn read(
    id: LinkId,
    frames: &mut Frames,
    keepalive: &Keepalive,
    activity: &Activity,
    events: &Events,
) -> Disconnect {
    let mut has_grown = false;
    loop {
        let frame = match frames.next().await {
            Some(Ok(frame)) => frame.freeze(),
            Some(Err(error)) => return error.into(),
            None => return Disconnect::STOPPED,
        };
        activity.frames.notify_one();
        if frame.is_empty() {
            // A keep-alive shows that the link is idle, so free the space that a large frame has left behind.
            if frames.read_buffer().is_empty() && std::mem::take(&mut has_grown) {
                *frames.read_buffer_mut() = BytesMut::with_capacity(READ_BUFFER);
            }
        } else if let Some(ending) = Disconnect::from_close_frame(&frame) {
            return ending;
        } else if !keepalive.obey(&frame) {
            let bytes = frame.len();
            has_grown |= bytes > READ_BUFFER;
            activity.is_blocked.store(true, Relaxed);
            events.input(Input::Frame(id, frame), bytes).await;
            activity.is_blocked.store(false, Relaxed);
        }
    }
}

/// Writes frames until the buffer is finished, and then ends the stream.
async fn write(
    id: LinkId,
    send: &mut Writer,
    keepalive: &Keepalive,
    activity: &Activity,
    buffer: &WriteBuffer,
    events: &Events,
) -> io::Result<()> {
    let mut announced = keepalive.configured;
    loop {
        let (pieces, payload) = tokio::select! {
            biased;
            chunk = buffer.take() => match chunk {
                Some(chunk) => (chunk.pieces, Some(chunk.payload)),
                None => return send.finish().await,
            },
            frame = keepalive.next_frame(&mut announced) => (vec![frame], None),
        };
        activity.frames.notify_one();
        activity.is_writing.store(true, Relaxed);
        send.write(pieces).await?;
        activity.is_writing.store(false, Relaxed);
        if let Some(payload) = payload {
            events.flushed(id, payload).await;
        }
    }
}

/// Reports the link's traffic and rate to the core. Completes when the peer has been silent for too long.
async fn watch(
    id: LinkId,
    connection: &ConnectionHandle,
    keepalive: &Keepalive,
    activity: &Activity,
    reported: &watch::Sender<Health>,
    events: &Events,
) -> Disconnect {
    let mut liveness = Liveness::new(Instant::now(), keepalive.interval());
    let (mut wire, mut reported_rate, mut reported_path) = (0, 0_u64, PathFigures::default());
    // On other connections, only the counters show that a keep-alive has arrived or that data is in flight.
    let may_rest = keepalive.stretched().is_some();
    loop {
        let (now, stats) = (Instant::now(), connection.read());
        liveness.set_keepalive(now, keepalive.interval());
        if activity.is_blocked.load(Relaxed) {
            liveness.restart_timer(now);
        }
        match liveness.check(now, &stats) {
            Health::Down => return Disconnect::SILENT,
            health => reported.send_if_modified(|reported| std::mem::replace(reported, health) != health),
        };
        let is_writing = activity.is_writing.load(Relaxed);
        if liveness.take_probe(now, is_writing) {
            connection.probe();
        }
        // Report only sizeable changes, so that keep-alives and jitter do not wake the core.
        if stats.wire >= wire + (2 << 10) {
            wire = stats.wire;
            events.input(Input::Wire(id, wire), 0).await;
        }
        if is_writing || liveness.is_sending(now) || matches!(connection, ConnectionHandle::Tcp(_)) {
            connection.fit_send_buffer();
            if let Some(rate) = connection.rate().filter(|it| it.abs_diff(reported_rate) > reported_rate / 8)
            {
                reported_rate = rate;
                events.input(Input::Pace(id, rate), 0).await;
            }
            let path = connection.path();
            if is_news(&path, &reported_path) {
                reported_path = path;
                events.input(Input::Path(id, path), 0).await;
            }
        }
        if let Some(until) = liveness.quiet_until(now).filter(|_| may_rest && !is_writing) {
            let _ = timeout_at(until, activity.frames.notified()).await;
        }
        sleep_until(next_check()).await;
    }
}

/// Whether the round trip has become shorter, or the capacity has changed, by more than a fiftieth.
fn is_news(new: &PathFigures, old: &PathFigures) -> bool {
    let is_shorter = |time| old.round_trip.is_none_or(|old| time < old - old / 50);
    let is_different = |rate: u64| old.capacity.is_none_or(|old| rate.abs_diff(old) > old / 50);
    new.round_trip.is_some_and(is_shorter) || new.capacity.is_some_and(is_different)
}

/// The time of the next liveness check. All links share the same times, so that a hub wakes once for all of them.
fn next_check() -> Instant {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    *FIRST + CHECK_EVERY.mul_f64(FIRST.elapsed().div_duration_f64(CHECK_EVERY).floor() + 1.0)
}
