//! Parks a connection while its link is paused at the listening end.
//!
//! A listener cannot dial, so it has no other way to say that the link has been resumed. The connection never reaches
//! the core, and carries only keep-alives, which the listener echoes. The listener closes it when the pause ends, and
//! the dialler then dials at once.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};
use waypost_mcl::quic::{CloseCode, Disconnect};

use super::Context;
use super::hello::Greeted;
use super::keepalive::EMPTY_FRAME;

/// The most connections that a listener parks. Further ones are refused, and their diallers back off.
pub(super) const MAX_PARKED: usize = 4096;

/// The time between keep-alives, unless the link's `keepalive` is longer. Most NATs remember a UDP flow for 30 s.
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(25);

/// How late a keep-alive or its echo may be.
const LATE: Duration = Duration::from_secs(30);

/// Runs the listener's end until the link is no longer paused, or the connection ends.
pub(super) async fn keep(mut link: Greeted, _slot: OwnedSemaphorePermit, context: Arc<Context>) {
    let (site, peer) = (&context.identity.member().name, link.peer.clone());
    let mut suspensions = context.suspensions.clone();
    let refusal = suspensions.borrow().refusal(site, &peer);
    let has_changed = async {
        // This also ends if the core has gone.
        let _ = suspensions.wait_for(|now| refusal.is_none() || now.refusal(site, &peer) != refusal).await;
    };
    let time_limit = interval(&link) + LATE;
    let echo = async {
        loop {
            receive(&mut link, time_limit).await?;
            send(&mut link).await?;
        }
    };
    let ended: Result<(), Disconnect> = tokio::select! {
        ended = echo => ended,
        () = has_changed => Ok(()),
    };
    match ended {
        Ok(()) => link.connection.close(CloseCode::Replaced, ""),
        Err(ending) => link.connection.end(&ending),
    }
    link.send.shut_down(link.frames.into_inner()).await;
}

/// Runs the dialler's end until the connection ends.
pub(super) async fn wait(mut link: Greeted) {
    let interval = interval(&link);
    let exchange = async {
        loop {
            tokio::select! {
                () = sleep(interval) => send(&mut link).await?,
                // The listener sends nothing unasked, except to close the connection.
                _ = link.frames.next() => return Ok::<_, Disconnect>(()),
            }
            receive(&mut link, LATE).await?;
        }
    };
    let ending = exchange.await.err().unwrap_or(Disconnect::Unneeded);
    link.connection.end(&ending);
}

fn interval(link: &Greeted) -> Duration {
    link.keepalive.configured.max(KEEP_ALIVE_EVERY)
}

async fn send(link: &mut Greeted) -> Result<(), Disconnect> {
    Ok(timeout(LATE, link.send.write(vec![EMPTY_FRAME])).await.map_err(|_| Disconnect::SILENT)??)
}

/// Waits for a keep-alive. Any other frame ends the connection.
async fn receive(link: &mut Greeted, time_limit: Duration) -> Result<(), Disconnect> {
    match timeout(time_limit, link.frames.next()).await.map_err(|_| Disconnect::SILENT)? {
        Some(Ok(frame)) if frame.is_empty() => Ok(()),
        _ => Err(Disconnect::STOPPED),
    }
}
