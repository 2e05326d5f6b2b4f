//! How an agent learns that the other end of a connection is a site, or a client, of its mesh.
//!
//! The dialler speaks first. The listener answers only those, so a stranger does not learn its name.

use std::num::NonZeroU32;
use std::time::Duration;

use quinn::{Connection, RecvStream, SendStream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use waypost_config::{KEEPALIVES, PeerConfig};
use waypost_mcl::access::{Grant, Lineage};
use waypost_mcl::limits::REQUEST_FRAME;
use waypost_mcl::quic::tls::Proof;
use waypost_mcl::quic::{Ending, Introduction, RECEIVE_WINDOW, hear, say};
use waypost_mcl::trust::{Keyring, Role};
use waypost_mcl::{LinkPolicy, wire};
use waypost_routing::{Epoch, SiteName};
use waypost_site as site;

use super::Context;
use super::carrier::{Carrier, Connected, Reader, Writer};
use super::pulse::Health;
use crate::core::{Holds, PEER_FRAME, Peer};

/// How long the exchange may take: eight round trips more than the first of these, and at most the second.
const HELLO_TIME: (Duration, Duration) = (Duration::from_secs(20), Duration::from_secs(90));

/// A connection to a member of the mesh, with the one stream that carries all its frames.
pub struct Greeted {
    /// The connection.
    pub connection: Carrier,
    /// The stream, outward.
    pub send: Writer,
    /// The stream, inward.
    pub frames: Frames,
    /// Who is at the other end.
    pub peer: Peer,
    pub(super) keepalive: Duration,
    /// For its dialler. It is dropped when the link ends.
    pub(super) health: watch::Sender<Health>,
}

pub(super) type Frames = FramedRead<Reader, LengthDelimitedCodec>;

#[derive(Serialize, Deserialize)]
struct Hello {
    introduction: Introduction,
    epoch: Epoch,
    /// The dialler's choice, which the listener repeats.
    cost: NonZeroU32,
    /// The same.
    keepalive: Duration,
    /// The same.
    policy: LinkPolicy,
}

/// Exchanges hellos with a site, or closes the connection. `dialled` is the link's table, if this end dialled.
pub async fn greet(
    connected: Connected,
    keys: &Keyring,
    epoch: Epoch,
    dialled: Option<&PeerConfig>,
) -> Result<Greeted, Ending> {
    greet_unless(connected, keys, epoch, dialled, |_| None).await
}

/// As [`greet`] at the end that listens, which refuses a link that `site` holds closed before it is ever up.
pub(super) async fn admit(
    connected: Connected,
    keys: &Keyring,
    epoch: Epoch,
    (site, holds): (&SiteName, &watch::Receiver<Holds>),
) -> Result<Greeted, Ending> {
    let objection = |peer: &Peer| holds.borrow().refusal(site, peer).map(|reason| reason.to_string());
    greet_unless(connected, keys, epoch, None, objection).await
}

/// As [`greet`] at the end that dials, which refuses a machine that may have no link.
pub(super) async fn approach(
    connected: Connected,
    context: &Context,
    config: &PeerConfig,
) -> Result<Greeted, Ending> {
    let objection = |peer: &Peer| context.holds.borrow().objection(peer).map(|reason| reason.to_string());
    greet_unless(connected, context.identity.keys(), context.epoch, Some(config), objection).await
}

async fn greet_unless(
    connected: Connected,
    keys: &Keyring,
    epoch: Epoch,
    dialled: Option<&PeerConfig>,
    objection: impl Fn(&Peer) -> Option<String>,
) -> Result<Greeted, Ending> {
    let own = |cost, keepalive, policy| Hello {
        introduction: Introduction::of(keys),
        epoch,
        cost,
        keepalive,
        policy,
    };
    let transport = if matches!(connected, Connected::Tcp(_)) { "tcp" } else { "quic" };
    let (connection, proof) = (connected.carrier(), connected.proof());
    // The streams outlive the exchange: dropping them would look like a clean end, ahead of any refusal.
    let mut streams = None;
    let exchange = async {
        let (send, recv) = streams.insert(connected.open(dialled.is_some()).await?);
        if let Some(config) = dialled {
            send.say(&own(config.cost, config.keepalive.get(), config.dial().policy)).await?;
        }
        let hello: Hello = hear(recv).await?;
        let certified = hello.introduction.check(&keys.mesh, &proof)?;
        let name = certified.name().clone();
        let member = site::member(certified).ok_or_else(|| {
            Ending::Refusing(format!(
                "\"{name}\" is a client, and only sites may link; invite a site without --client"
            ))
        })?;
        if !KEEPALIVES.contains(&hello.keepalive) {
            return Err(Ending::Refusing("protocol violation: the keepalive is out of range".into()));
        }
        let dial = dialled.map(PeerConfig::dial);
        let peer = Peer {
            member,
            epoch: hello.epoch,
            dialled: dialled.is_some(),
            cost: dial.as_ref().map_or(hello.cost.get(), |dial| dial.cost),
            timetable: None,
            policy: dial.as_ref().map_or(&hello.policy, |dial| &dial.policy).clone(),
            address: dial.map(|dial| dial.address),
            transport,
        };
        if let Some(reason) = objection(&peer) {
            return Err(Ending::Refusing(reason));
        }
        if dialled.is_none() {
            send.say(&own(hello.cost, hello.keepalive, hello.policy)).await?;
        }
        Ok((peer, dialled.map_or(hello.keepalive, |config| config.keepalive.get())))
    };
    match (conclude(&connection, exchange).await, streams) {
        (Ok((peer, keepalive)), streams) => {
            let (send, recv) = streams.expect("the hellos went over the streams");
            if let Carrier::Quic(connection) = &connection {
                connection.set_receive_window(RECEIVE_WINDOW.into());
            }
            let frames = FramedRead::new(recv, wire::framing(PEER_FRAME));
            Ok(Greeted {
                connection,
                send,
                frames,
                peer,
                keepalive,
                health: watch::Sender::new(Health::Heard),
            })
        }
        (Err(ending), streams) => {
            if let Some((send, recv)) = streams {
                send.part(recv).await;
            }
            Err(ending)
        }
    }
}

/// Exchanges introductions with a client that has dialled, or closes the connection.
pub(super) async fn greet_client(
    connection: &Connection,
    keys: &Keyring,
) -> Result<((Grant, Lineage), SendStream, RecvStream), Ending> {
    let mut streams = None;
    let exchange = async {
        let (send, recv) = streams.insert(connection.accept_bi().await?);
        let certified = hear::<Introduction>(recv).await?.check(&keys.mesh, &Proof::over_quic(connection))?;
        let name = certified.name().clone();
        let Role::Client(limit) = certified.role else {
            return Err(Ending::Refusing(format!(
                "\"{name}\" is a site, and its key is no client's; make credentials with `waypost invite --client`"
            )));
        };
        say(send, &Introduction::of(keys)).await?;
        Ok((Grant { who: format!("client {name}"), limit }, certified.lineage))
    };
    let visitor = conclude(&Carrier::Quic(connection.clone()), exchange).await?;
    let (send, recv) = streams.expect("the introductions went over the streams");
    connection.set_receive_window((REQUEST_FRAME as u32).into());
    Ok((visitor, send, recv))
}

async fn conclude<T>(
    connection: &Carrier,
    exchange: impl Future<Output = Result<T, Ending>>,
) -> Result<T, Ending> {
    let patience = (HELLO_TIME.0 + 8 * connection.read().round_trip).min(HELLO_TIME.1);
    let ended = timeout(patience, exchange).await.unwrap_or(Err(Ending::Lost("no hello came in time")));
    ended.inspect_err(|ending| connection.end(ending))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::quic::{Dialling, Network};
    use crate::driver::tcp::Tcp;
    use waypost_site::MeshKey;

    fn enrol(mesh: &MeshKey, name: &str) -> Keyring {
        mesh.enrol(name.parse().unwrap(), Role::Site)
    }

    /// Each end is the identity whose key it holds, and the one that it claims. Returns whom each end met,
    /// which must be the same over QUIC and TCP.
    async fn meet(dialler: [&Keyring; 2], listener: [&Keyring; 2]) -> [Result<String, String>; 2] {
        let config: PeerConfig = toml::from_str("address = 'hq:1'\ncost = 7").unwrap();
        let exchange = async |(here, there)| {
            let epoch = Epoch::from_bits(1);
            let ends = tokio::join!(
                greet(here, dialler[1], epoch, Some(&config)),
                greet(there, listener[1], epoch, None)
            );
            <[_; 2]>::from(ends).map(|greeted| match greeted {
                Ok(Greeted { peer, .. }) => Ok(format!("{} at {}", peer.member.name, peer.cost)),
                Err(ending) => Err(ending.to_string()),
            })
        };

        let there = Network::new(listener[0]);
        there.listen(&"127.0.0.1:0".parse().unwrap()).await.unwrap();
        let here = Network::new(dialler[0]);
        let over_quic = exchange(tokio::join!(
            async {
                Connected::Quic(here.connect(there.address().unwrap(), Dialling::default()).await.unwrap())
            },
            async { Connected::Quic(there.listener().await.accept().await.unwrap().await.unwrap()) },
        ))
        .await;

        let (here, there) = (Tcp::new(dialler[0]), Tcp::new(listener[0]));
        there.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let port = there.listener().await;
        let over_tcp = exchange(tokio::join!(
            async { here.connect(port.local_addr().unwrap(), None, None).await.unwrap() },
            async { there.accept(port.accept().await.unwrap().0).await.unwrap() },
        ))
        .await;
        assert_eq!(over_quic, over_tcp);
        over_quic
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
        let (hq, till) = (enrol(&mesh, "hq"), mesh.enrol("till".parse().unwrap(), Role::Client(None)));
        for end in meet([&till, &till], [&hq, &hq]).await {
            assert!(end.unwrap_err().contains("is a client, and only sites may link"));
        }
        let [dialler, _] = meet([&hq, &hq], [&till, &till]).await;
        assert!(dialler.unwrap_err().contains("is a client, and only sites may link"));
    }
}
