//! The first frame each way on a connection, by which two sites learn that they are of one mesh.
//!
//! The dialler speaks first. The listener answers only a member, so a stranger does not learn its name.

use std::num::NonZeroU32;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use quinn::{Connection, RecvStream, SendStream};
use serde::{Deserialize, Serialize};
use tokio_util::codec::{Encoder, FramedRead, LengthDelimitedCodec};
use waypost_mcl::wire;
use waypost_routing::Epoch;

use super::parting::Ending;
use super::quic::RECEIVE_WINDOW;
use super::tls;
use crate::core::{Member, PEER_FRAME, Peer};
use crate::site::{Identity, PublicKey, check_certificate};

/// The version of the protocol between sites. Every version's hello starts with its number.
const VERSION: u32 = 1;

/// The largest hello, in bytes. A larger one is refused.
const HELLO_FRAME: usize = 4096;

/// How long the exchange may take: several round trips of the slowest link that is of any use.
const HELLO_TIME: Duration = Duration::from_secs(20);

/// A connection to a member of the mesh, with the one stream that carries all its frames.
pub struct Greeted {
    /// The connection.
    pub connection: Connection,
    /// The stream, outward.
    pub send: SendStream,
    /// The stream, inward.
    pub frames: Frames,
    /// Who is at the other end.
    pub peer: Peer,
}

type Frames = FramedRead<RecvStream, LengthDelimitedCodec>;

#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    mesh: PublicKey,
    certificate: Bytes,
    epoch: Epoch,
    /// The dialler's choice, which the listener repeats.
    cost: NonZeroU32,
}

/// Exchanges hellos, or closes the connection. `dialled` is the link's cost, if this end dialled.
pub async fn greet(
    connection: Connection,
    identity: &Identity,
    epoch: Epoch,
    dialled: Option<NonZeroU32>,
) -> Result<Greeted, Ending> {
    let own = |cost| Hello {
        version: VERSION,
        mesh: *identity.mesh(),
        certificate: identity.certificate().clone(),
        epoch,
        cost,
    };
    // The streams outlive the exchange: dropping them would look like a clean end, ahead of any refusal.
    let mut streams = None;
    let exchange = async {
        let (send, recv) =
            if dialled.is_some() { connection.open_bi().await? } else { connection.accept_bi().await? };
        let (send, frames) = streams.insert((send, FramedRead::new(recv, wire::framing(HELLO_FRAME))));
        if let Some(cost) = dialled {
            write(send, &own(cost)).await?;
        }
        let hello = parse(&frames.next().await.ok_or(Ending::STOPPED)??)?;
        let member = check(&hello, identity, |key| tls::peer_holds(&connection, key))?;
        if dialled.is_none() {
            write(send, &own(hello.cost)).await?;
        }
        let cost = dialled.unwrap_or(hello.cost).get();
        Ok(Peer { member, epoch: hello.epoch, dialled: dialled.is_some(), cost, timetable: None })
    };
    let peer = tokio::time::timeout(HELLO_TIME, exchange)
        .await
        .unwrap_or(Err(Ending::Lost("no hello came in time")));
    let peer = peer.inspect_err(|ending| ending.close(&connection))?;

    let (send, mut frames) = streams.expect("the hellos went over the streams");
    frames.decoder_mut().set_max_frame_length(PEER_FRAME);
    connection.set_receive_window(RECEIVE_WINDOW.into());
    Ok(Greeted { connection, send, frames, peer })
}

async fn write(send: &mut SendStream, hello: &Hello) -> Result<(), Ending> {
    let mut frame = BytesMut::new();
    wire::framing(HELLO_FRAME)
        .encode(wire::encode(hello), &mut frame)
        .expect("our hello is far below the limit");
    Ok(send.write_all(&frame).await?)
}

fn parse(frame: &[u8]) -> Result<Hello, Ending> {
    match wire::decode_first::<u32>(frame) {
        Ok((version, _)) if version != VERSION => Err(Ending::Refusing(format!(
            "the two sites speak versions {VERSION} and {version} of the protocol; upgrade the older"
        ))),
        _ => wire::decode(frame)
            .map_err(|_| Ending::Refusing("protocol violation: the hello is malformed".into())),
    }
}

fn check(hello: &Hello, own: &Identity, holds: impl Fn(&PublicKey) -> bool) -> Result<Member, Ending> {
    if hello.mesh != *own.mesh() {
        return Err(Ending::Refusing(format!(
            "the two sites belong to different meshes ({} and {}); check the peer's address, or join with an \
             invitation from the right mesh",
            own.mesh(),
            hello.mesh,
        )));
    }
    match check_certificate(own.mesh(), &hello.certificate) {
        Some((member, key)) if holds(&key) => Ok(member),
        Some(_) => Err(Ending::Refusing("a certificate was shown without its key".into())),
        None => Err(Ending::Refusing("a certificate was shown that the mesh key has not signed".into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::quic::Network;
    use crate::site::MeshKey;

    fn enrol(mesh: &MeshKey, name: &str) -> Identity {
        mesh.enrol(Member { name: name.parse().unwrap(), leaf: false })
    }

    /// Each end is the identity whose key it holds, and the one that it claims. Returns whom each end met.
    async fn meet(dialler: [&Identity; 2], listener: [&Identity; 2]) -> [Result<String, String>; 2] {
        let there = Network::new(listener[0], Some(&"127.0.0.1:0".parse().unwrap())).await.unwrap();
        let here = Network::new(dialler[0], None).await.unwrap();
        let (endpoint, epoch) = (there.listener().unwrap(), Epoch::from_bits(1));
        let dial = async {
            let connection = here.connect(endpoint.local_addr().unwrap()).await.unwrap();
            greet(connection, dialler[1], epoch, NonZeroU32::new(7)).await
        };
        let listen =
            async { greet(endpoint.accept().await.unwrap().await.unwrap(), listener[1], epoch, None).await };
        <[_; 2]>::from(tokio::join!(dial, listen)).map(|greeted| match greeted {
            Ok(Greeted { peer, .. }) => Ok(format!("{} at {}", peer.member.name, peer.cost)),
            Err(ending) => Err(ending.to_string()),
        })
    }

    #[tokio::test]
    async fn a_certificate_counts_only_with_its_key() {
        let mesh = MeshKey::generate();
        let [shop, hq, thief] = ["shop", "hq", "thief"].map(|name| enrol(&mesh, name));
        assert_eq!(meet([&shop, &shop], [&hq, &hq]).await, [Ok("hq at 7".into()), Ok("shop at 7".into())]);

        for end in meet([&thief, &shop], [&hq, &hq]).await {
            assert!(end.unwrap_err().contains("without its key"));
        }
        let [dialler, _] = meet([&shop, &shop], [&thief, &hq]).await;
        assert!(dialler.unwrap_err().contains("without its key"));
    }

    #[test]
    fn naming_the_mesh_does_not_make_a_member() {
        let (hq, stranger) = (enrol(&MeshKey::generate(), "hq"), enrol(&MeshKey::generate(), "shop"));
        let (mesh, certificate) = (*hq.mesh(), stranger.certificate().clone());
        let hello =
            Hello { version: VERSION, mesh, certificate, epoch: Epoch::from_bits(1), cost: NonZeroU32::MIN };
        assert!(check(&hello, &hq, |_| true).unwrap_err().to_string().contains("has not signed"));
    }

    #[test]
    fn another_version_is_told_from_garbage() {
        let error = |frame: &[u8]| parse(frame).err().unwrap().to_string();
        assert!(error(&wire::encode(&(2_u32, "anything"))).contains("versions 1 and 2"));
        assert!(error(&[1, 2, 3]).contains("malformed"));
    }
}
