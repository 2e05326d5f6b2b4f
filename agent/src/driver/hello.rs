//! How an agent learns that the other end of a connection is a site, or a client, of its mesh.
//!
//! The dialler speaks first. The listener answers only those, so a stranger does not learn its name.

use std::num::NonZeroU32;
use std::time::Duration;

use quinn::{Connection, RecvStream, SendStream};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use waypost_mcl::limits::REQUEST_FRAME;
use waypost_mcl::quic::{Ending, Introduction, RECEIVE_WINDOW, hear, say};
use waypost_mcl::trust::{Claims, Keyring};
use waypost_mcl::wire;
use waypost_routing::{Epoch, SiteName};

use crate::core::{Member, PEER_FRAME, Peer};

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
    introduction: Introduction,
    epoch: Epoch,
    /// The dialler's choice, which the listener repeats.
    cost: NonZeroU32,
}

/// Exchanges hellos with a site, or closes the connection. `dialled` is the link's cost, if this end dialled.
pub async fn greet(
    connection: Connection,
    keys: &Keyring,
    epoch: Epoch,
    dialled: Option<NonZeroU32>,
) -> Result<Greeted, Ending> {
    let own = |cost| Hello { introduction: Introduction::of(keys), epoch, cost };
    // The streams outlive the exchange: dropping them would look like a clean end, ahead of any refusal.
    let mut streams = None;
    let exchange = async {
        let opened =
            if dialled.is_some() { connection.open_bi().await? } else { connection.accept_bi().await? };
        let (send, recv) = streams.insert(opened);
        if let Some(cost) = dialled {
            say(send, &own(cost)).await?;
        }
        let hello: Hello = hear(recv).await?;
        let member = match hello.introduction.check(&keys.mesh, &connection)? {
            Claims::Site { name, leaf, .. } => Member { name, leaf },
            Claims::Client { name, .. } => {
                return Err(Ending::Refusing(format!(
                    "\"{name}\" is a client, and only sites may link; invite a site without --client"
                )));
            }
        };
        if dialled.is_none() {
            say(send, &own(hello.cost)).await?;
        }
        let cost = dialled.unwrap_or(hello.cost).get();
        Ok(Peer { member, epoch: hello.epoch, dialled: dialled.is_some(), cost, timetable: None })
    };
    let peer = conclude(&connection, exchange).await?;
    let (send, recv) = streams.expect("the hellos went over the streams");
    connection.set_receive_window(RECEIVE_WINDOW.into());
    Ok(Greeted { connection, send, frames: FramedRead::new(recv, wire::framing(PEER_FRAME)), peer })
}

/// Exchanges introductions with a client that has dialled, or closes the connection.
pub(super) async fn greet_client(
    connection: &Connection,
    keys: &Keyring,
) -> Result<(SiteName, SendStream, RecvStream), Ending> {
    let mut streams = None;
    let exchange = async {
        let (send, recv) = streams.insert(connection.accept_bi().await?);
        match hear::<Introduction>(recv).await?.check(&keys.mesh, connection)? {
            Claims::Client { name, .. } => say(send, &Introduction::of(keys)).await.map(|()| name),
            Claims::Site { name, .. } => Err(Ending::Refusing(format!(
                "\"{name}\" is a site, and its key is no client's; make credentials with `waypost invite --client`"
            ))),
        }
    };
    let name = conclude(connection, exchange).await?;
    let (send, recv) = streams.expect("the introductions went over the streams");
    connection.set_receive_window((REQUEST_FRAME as u32).into());
    Ok((name, send, recv))
}

async fn conclude<T>(
    connection: &Connection,
    exchange: impl Future<Output = Result<T, Ending>>,
) -> Result<T, Ending> {
    let ended = timeout(HELLO_TIME, exchange).await.unwrap_or(Err(Ending::Lost("no hello came in time")));
    ended.inspect_err(|ending| ending.close(connection))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::quic::Network;
    use crate::site::MeshKey;

    fn enrol(mesh: &MeshKey, name: &str) -> Keyring {
        let identity = mesh.enrol(Member { name: name.parse().unwrap(), leaf: false });
        wire::decode(&wire::encode(identity.keys())).unwrap()
    }

    /// Each end is the identity whose key it holds, and the one that it claims. Returns whom each end met.
    async fn meet(dialler: [&Keyring; 2], listener: [&Keyring; 2]) -> [Result<String, String>; 2] {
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

    #[tokio::test]
    async fn a_client_is_no_site_at_either_end_of_a_link() {
        let mesh = MeshKey::generate();
        let (hq, till) = (enrol(&mesh, "hq"), mesh.enrol_client("till".parse().unwrap()));
        for end in meet([&till, &till], [&hq, &hq]).await {
            assert!(end.unwrap_err().contains("is a client, and only sites may link"));
        }
        let [dialler, _] = meet([&hq, &hq], [&till, &till]).await;
        assert!(dialler.unwrap_err().contains("is a client, and only sites may link"));
    }
}
