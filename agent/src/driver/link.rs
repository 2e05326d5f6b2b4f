//! Carrying the core's frames over one connection to another site.

use std::convert::Infallible;
use std::future::pending;

use futures_util::StreamExt;
use quinn::{Connection, SendStream};
use waypost_mcl::quic::Ending;

use super::events::Events;
use super::hello::Greeted;
use super::outlet::{Closed, Outlet};
use super::warnings::Warnings;
use crate::core::{Input, LinkId, PEER_FRAME};

/// The bytes of unwritten frames at which a link is closed. The core holds parcels back long before, so
/// only a peer that keeps sending without reading the answers gets here.
const UNWRITTEN_BYTES: usize = 8 * PEER_FRAME;

/// The least and the most bytes that quinn may hold for a link, sent or not.
const SEND_WINDOW: (u64, u64) = (16 << 10, 16 << 20);

pub(super) fn outlet() -> Outlet {
    Outlet::new(PEER_FRAME, UNWRITTEN_BYTES)
}

/// Carries one link's frames. Its last input to the core is `LinkDown`.
pub(super) async fn carry(id: LinkId, link: Greeted, outlet: Outlet, events: Events, warnings: Warnings) {
    let Greeted { connection, mut send, mut frames, peer } = link;
    let read = async {
        loop {
            match frames.next().await {
                Some(Ok(frame)) => {
                    let bytes = frame.len();
                    events.input(Input::Frame(id, frame.freeze()), bytes).await;
                }
                Some(Err(error)) => break error.into(),
                None => break Ending::STOPPED,
            }
        }
    };
    let write = async {
        // The reader meets the same end, after the frames that came before it.
        let _ = write(id, &connection, &mut send, &outlet, &events).await;
        pending::<Infallible>().await
    };
    let overflow = async {
        if outlet.closed().await == Closed::Finished {
            pending::<()>().await;
        }
        Ending::Refusing("protocol violation: frames are sent to one end and not read".into())
    };
    let ending = tokio::select! {
        ending = read => ending,
        ending = overflow => ending,
        never = write => match never {},
    };
    ending.close(&connection);

    let report = format!("the connection with \"{}\" has ended: {ending}", peer.member.name);
    match ending {
        Ending::Refusing(_) | Ending::Refused(_) => warnings.warn(report),
        Ending::Lost(_) if !outlet.is_finished() => tracing::info!("{report}"),
        Ending::Lost(_) | Ending::Unneeded => {}
    }
    events.input(Input::LinkDown(id), 0).await;
}

/// Writes until the outlet is finished, and then ends the stream, which makes the other end close.
async fn write(
    id: LinkId,
    connection: &Connection,
    send: &mut SendStream,
    outlet: &Outlet,
    events: &Events,
) -> Result<(), quinn::WriteError> {
    while let Some(mut chunk) = outlet.take().await {
        let mut rest = &mut chunk.pieces[..];
        while !rest.is_empty() {
            // One congestion window in flight and one ready keep the line full. Any more would only be
            // bulk for an urgent parcel to wait behind.
            let window = connection.stats().path.cwnd.saturating_mul(2);
            connection.set_send_window(window.clamp(SEND_WINDOW.0, SEND_WINDOW.1));
            let written = send.write_chunks(rest).await?;
            rest = &mut rest[written.chunks..];
        }
        events.flushed(id, chunk.payload).await;
    }
    Ok(send.finish()?)
}
