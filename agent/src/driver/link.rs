//! The task that carries frames between the core and one connection to another site.
//!
//! The event loop spawns [`serve`] for each link. The task also checks the peer's liveness, and reports the link's
//! traffic and rate to the core.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use waypost_mcl::quic::Disconnect;

use super::events::Events;
use super::hello::{Frames, Greeted};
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

/// Serves one link until its connection ends. The last input to the core is always `LinkDown`.
pub(super) async fn serve(
    id: LinkId,
    link: Greeted,
    buffer: WriteBuffer,
    events: Events,
    warnings: Warnings,
) {
    let Greeted { connection, mut send, mut frames, peer, keepalive, health } = link;
    let is_blocked = AtomicBool::new(false);
    let write = async {
        // Ignore a write error: the reader will see the same failure, after the frames that arrived before it.
        let _ = write(id, &mut send, keepalive, &buffer, &events).await;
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
        ending = read(id, &mut frames, &is_blocked, &events) => ending,
        ending = watch(id, &connection, keepalive, &is_blocked, health, &events) => ending,
        () = connection.closed_here() => Disconnect::Unneeded,
        ending = overflow => ending,
        never = write => match never {},
    };
    connection.end(&ending);

    let report = format!("the connection with \"{}\" has ended: {ending}", peer.member.name);
    match ending {
        Disconnect::Refusing(_) | Disconnect::Refused(_) => {
            warnings.note_refusal(&peer, &ending);
            warnings.warn(report);
        }
        Disconnect::Lost(_) if !buffer.is_finished() => tracing::info!("{report}"),
        Disconnect::Lost(_) | Disconnect::Unneeded => {}
    }
    events.input(Input::Wire(id, connection.read().wire), 0).await;
    events.input(Input::LinkDown(id), 0).await;
    send.shut_down(frames.into_inner()).await;
}

/// Passes frames to the core until the connection ends. `is_blocked` is set while the reader waits for the core.
async fn read(id: LinkId, frames: &mut Frames, is_blocked: &AtomicBool, events: &Events) -> Disconnect {
    loop {
        let frame = match frames.next().await {
            Some(Ok(keep_alive)) if keep_alive.is_empty() => continue,
            Some(Ok(frame)) => frame.freeze(),
            Some(Err(error)) => return error.into(),
            None => return Disconnect::STOPPED,
        };
        if let Some(ending) = Disconnect::from_close_frame(&frame) {
            return ending;
        }
        let bytes = frame.len();
        is_blocked.store(true, Relaxed);
        events.input(Input::Frame(id, frame), bytes).await;
        is_blocked.store(false, Relaxed);
    }
}

/// Writes frames until the buffer is finished, and then ends the stream.
async fn write(
    id: LinkId,
    send: &mut Writer,
    keepalive: Duration,
    buffer: &WriteBuffer,
    events: &Events,
) -> io::Result<()> {
    loop {
        match timeout(keepalive, buffer.take()).await {
            Ok(Some(chunk)) => {
                send.write(chunk.pieces).await?;
                events.flushed(id, chunk.payload).await;
            }
            Ok(None) => return send.finish().await,
            Err(_) => send.keep_alive().await?,
        }
    }
}

/// Reports the link's traffic and rate to the core. Completes when the peer has been silent for too long.
async fn watch(
    id: LinkId,
    connection: &ConnectionHandle,
    keepalive: Duration,
    is_blocked: &AtomicBool,
    reported: watch::Sender<Health>,
    events: &Events,
) -> Disconnect {
    let mut liveness = Liveness::new(Instant::now(), keepalive);
    let (mut wire, mut reported_rate) = (0, 0_u64);
    loop {
        let stats = connection.read();
        if is_blocked.load(Relaxed) {
            liveness.restart_timer(Instant::now());
        }
        match liveness.check(Instant::now(), &stats) {
            Health::Down => return Disconnect::SILENT,
            health => reported.send_if_modified(|reported| std::mem::replace(reported, health) != health),
        };
        // Report only sizeable changes, so that keep-alives and jitter do not wake the core.
        if stats.wire >= wire + (2 << 10) {
            wire = stats.wire;
            events.input(Input::Wire(id, wire), 0).await;
        }
        sleep_until(next_check()).await;
        connection.fit_send_buffer();
        if let Some(rate) = connection.rate().filter(|rate| rate.abs_diff(reported_rate) > reported_rate / 8)
        {
            reported_rate = rate;
            events.input(Input::Pace(id, rate), 0).await;
        }
    }
}

/// The time of the next liveness check. All links share the same times, so that a hub wakes once for all of them.
fn next_check() -> Instant {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    *FIRST + CHECK_EVERY.mul_f64(FIRST.elapsed().div_duration_f64(CHECK_EVERY).floor() + 1.0)
}
