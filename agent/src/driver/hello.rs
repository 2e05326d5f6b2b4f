//! The hello exchange, which proves that the other end of a new connection is a site or a client of this mesh.
//!
//! The dialling and listening tasks run it after the TLS handshake. The dialler sends its hello first, and the listener
//! replies only to a member of the mesh, so a stranger does not learn the site's name.

use std::convert::Infallible;
use std::num::NonZeroU32;
use std::time::Duration;

use quinn::{Connection, RecvStream, SendStream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use waypost_config::{KEEPALIVES, PeerConfig};
use waypost_mcl::access::{Grant, Lineage};
use waypost_mcl::limits::REQUEST_FRAME;
use waypost_mcl::quic::tls::Proof;
use waypost_mcl::quic::{Disconnect, Introduction, KEEP_ALIVE, RECEIVE_WINDOW, read_hello, write_hello};
use waypost_mcl::trust::{Keyring, Role};
use waypost_mcl::{LinkPolicy, wire};
use waypost_routing::Epoch;
use waypost_site as site;

use super::Context;
use super::keepalive::{self, Keepalive};
use super::liveness::Health;
use super::transport::{Connected, ConnectionHandle, Reader, Writer};
use waypost_core::{PEER_FRAME, Peer};

/// The exchange may take this long, plus eight round trips.
const BASE_TIMEOUT: Duration = Duration::from_secs(20);

/// The longest that the exchange may take, whatever the round trip.
const MAX_TIMEOUT: Duration = Duration::from_secs(90);

/// The size of a link's read buffer, in bytes. It grows for a larger frame.
pub(super) const READ_BUFFER: usize = 8 << 10;

/// An authenticated connection to a site of the mesh, with the stream that carries its frames.
pub struct Greeted {
    /// A handle to the connection.
    pub connection: ConnectionHandle,
    /// The sending half of the stream.
    pub send: Writer,
    /// The receiving half of the stream, split into frames.
    pub frames: Frames,
    /// The site at the other end.
    pub peer: Peer,
    pub(super) keepalive: Keepalive,
    /// What the other end's hello has added to that of release 0.1.0.
    pub(super) extension: Option<Extension>,
    /// Reports the connection's health to the task that dialled it. Dropped when the link ends.
    pub(super) health: watch::Sender<Health>,
}

pub(super) type Frames = FramedRead<Reader, LengthDelimitedCodec>;

#[derive(Serialize, Deserialize)]
struct Hello {
    introduction: Introduction,
    epoch: Epoch,
    /// The link's cost. The dialler chooses it, and the listener echoes it.
    cost: NonZeroU32,
    /// The link's keepalive interval. The dialler chooses it, and the listener echoes it.
    keepalive: Duration,
    /// The link's policy. The dialler chooses it, and the listener echoes it.
    policy: LinkPolicy,
    #[serde(deserialize_with = "wire::or_default")]
    extension: Option<Extension>,
}

/// The tail of a hello. By sending it, a site says that it can decrypt, obeys stretch frames and can be parked.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Extension {
    /// Why the listener [parks](super::parking) the connection, and makes no link of it.
    pub(super) parked: Option<String>,
}

/// What one end decides about a peer that has proved who it is.
pub(super) enum Verdict {
    Link,
    /// Only a listener decides this, for a dialler whose hello has an [`Extension`].
    Park(String),
    Refuse(String),
}

/// Exchanges hellos with a site, and closes the connection if that fails. `dialled` is the link's `[[peer]]` table, if
/// this end dialled.
pub async fn greet(
    connected: Connected,
    keys: &Keyring,
    epoch: Epoch,
    dialled: Option<&PeerConfig>,
) -> Result<Greeted, Disconnect> {
    exchange_hellos(connected, keys, epoch, dialled, |_, _| Verdict::Link).await
}

/// Runs [`greet`] as the listener. `judge` is given the peer, and whether it can be parked.
pub(super) async fn greet_as_listener(
    connected: Connected,
    context: &Context,
    judge: impl FnOnce(&Peer, bool) -> Verdict,
) -> Result<Greeted, Disconnect> {
    exchange_hellos(connected, context.identity.keys(), context.epoch, None, judge).await
}

/// Runs [`greet`] as the dialler. A peer that this site does not allow to link is refused.
pub(super) async fn greet_as_dialler(
    connected: Connected,
    context: &Context,
    config: &PeerConfig,
) -> Result<Greeted, Disconnect> {
    let judge = |peer: &Peer, _| match context.suspensions.borrow().block_reason(peer) {
        Some(reason) => Verdict::Refuse(reason.to_string()),
        None => Verdict::Link,
    };
    exchange_hellos(connected, context.identity.keys(), context.epoch, Some(config), judge).await
}

async fn exchange_hellos(
    connected: Connected,
    keys: &Keyring,
    epoch: Epoch,
    dialled: Option<&PeerConfig>,
    judge: impl FnOnce(&Peer, bool) -> Verdict,
) -> Result<Greeted, Disconnect> {
    let own = |cost, keepalive, policy, parked| Hello {
        introduction: Introduction::of(keys),
        epoch,
        cost,
        keepalive,
        policy,
        extension: Some(Extension { parked }),
    };
    let transport = if matches!(connected, Connected::Tcp(_)) { "tcp" } else { "quic" };
    let (connection, proof) = (connected.handle(), connected.proof());
    // Keep the streams beyond the exchange. Dropping them early would look like a clean close, and hide a refusal.
    let mut streams = None;
    let exchange = async {
        let (send, recv) = streams.insert(connected.open(dialled.is_some()).await?);
        if let Some(config) = dialled {
            send.write_hello(&own(config.cost, config.keepalive.get(), config.dial().policy, None)).await?;
        }
        let hello: Hello = read_hello(recv).await?;
        let certified = hello.introduction.check(&keys.mesh, &proof)?;
        let name = certified.name().clone();
        let member = site::member(certified).ok_or_else(|| {
            Disconnect::Refusing(format!(
                "\"{name}\" is a client, and only sites may link; invite a site without --client"
            ))
        })?;
        if !KEEPALIVES.contains(&hello.keepalive) {
            return Err(Disconnect::Refusing("protocol violation: the keepalive is out of range".into()));
        }
        let dial = dialled.map(PeerConfig::dial);
        let peer = Peer {
            member,
            epoch: hello.epoch,
            can_decrypt: hello.extension.is_some(),
            dialled: dialled.is_some(),
            cost: dial.as_ref().map_or(hello.cost.get(), |dial| dial.cost),
            timetable: None,
            policy: dial.as_ref().map_or(&hello.policy, |dial| &dial.policy).clone(),
            address: dial.map(|dial| dial.address),
            transport,
        };
        let parked = match judge(&peer, hello.extension.is_some()) {
            Verdict::Link => None,
            Verdict::Park(reason) => Some(reason),
            Verdict::Refuse(reason) => return Err(Disconnect::Refusing(reason)),
        };
        if dialled.is_none() {
            send.write_hello(&own(hello.cost, hello.keepalive, hello.policy, parked)).await?;
        }
        Ok((peer, dialled.map_or(hello.keepalive, |config| config.keepalive.get()), hello.extension))
    };
    let ended = tokio::select! {
        ended = run_exchange(&connection, exchange) => ended,
        never = keep_probing(&connection), if dialled.is_some() => match never {},
    };
    match (ended, streams) {
        (Ok((peer, configured, extension)), streams) => {
            let (send, recv) = streams.expect("a successful exchange has opened the streams");
            if let ConnectionHandle::Quic(connection) = &connection {
                connection.set_receive_window(RECEIVE_WINDOW.into());
            }
            let frames = FramedRead::with_capacity(recv, wire::framing(PEER_FRAME), READ_BUFFER);
            let role = match connection {
                ConnectionHandle::Tcp(_) => keepalive::Role::Tcp,
                ConnectionHandle::Quic(_) if peer.dialled => {
                    keepalive::Role::Dialler(watch::Sender::default())
                }
                ConnectionHandle::Quic(_) => keepalive::Role::Listener(None),
            };
            Ok(Greeted {
                connection,
                send,
                frames,
                peer,
                keepalive: Keepalive { configured, role },
                extension,
                health: watch::Sender::new(Health::Alive),
            })
        }
        (Err(ending), streams) => {
            if let Some((send, recv)) = streams {
                send.shut_down(recv).await;
            }
            Err(ending)
        }
    }
}

/// Draws an acknowledgement from the listener at short intervals, which reveals a lost hello. QUIC alone would wait for
/// three round trips or more, and on a slow line the exchange would time out.
async fn keep_probing(connection: &ConnectionHandle) -> Infallible {
    loop {
        sleep(KEEP_ALIVE).await;
        connection.probe();
    }
}

/// Exchanges introductions with a remote client, and closes the connection if that fails.
pub(super) async fn greet_client(
    connection: &Connection,
    keys: &Keyring,
) -> Result<((Grant, Lineage), SendStream, RecvStream), Disconnect> {
    let mut streams = None;
    let exchange = async {
        let (send, recv) = streams.insert(connection.accept_bi().await?);
        let certified =
            read_hello::<Introduction>(recv).await?.check(&keys.mesh, &Proof::over_quic(connection))?;
        let name = certified.name().clone();
        let Role::Client(limit) = certified.role else {
            return Err(Disconnect::Refusing(format!(
                "\"{name}\" is a site, and a site's key cannot be used by a client; make credentials with \
                 `waypost invite --client`"
            )));
        };
        write_hello(send, &Introduction::of(keys)).await?;
        Ok((Grant { who: format!("client {name}"), limit }, certified.lineage))
    };
    let credentials = run_exchange(&ConnectionHandle::Quic(connection.clone()), exchange).await?;
    let (send, recv) = streams.expect("a successful exchange has opened the streams");
    connection.set_receive_window((REQUEST_FRAME as u32).into());
    Ok((credentials, send, recv))
}

/// Runs `exchange` with a timeout, and closes the connection with the reason if it fails.
async fn run_exchange<T>(
    connection: &ConnectionHandle,
    exchange: impl Future<Output = Result<T, Disconnect>>,
) -> Result<T, Disconnect> {
    let time_limit = (BASE_TIMEOUT + 8 * connection.read().round_trip).min(MAX_TIMEOUT);
    let ended = timeout(time_limit, exchange).await.unwrap_or(Err(Disconnect::Lost("no hello came in time")));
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

    /// Runs the exchange over QUIC and over TCP, and checks that both give the same result. Each end is a pair: the
    /// identity whose key it holds, and the identity that it claims. Returns the peer that each end saw.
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
    async fn certificate_without_its_key_is_refused() {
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
    async fn client_credentials_are_refused_at_either_end_of_a_link() {
        let mesh = MeshKey::generate();
        let (hq, till) = (enrol(&mesh, "hq"), mesh.enrol("till".parse().unwrap(), Role::Client(None)));
        for end in meet([&till, &till], [&hq, &hq]).await {
            assert!(end.unwrap_err().contains("is a client, and only sites may link"));
        }
        let [dialler, _] = meet([&hq, &hq], [&till, &till]).await;
        assert!(dialler.unwrap_err().contains("is a client, and only sites may link"));
    }
}
