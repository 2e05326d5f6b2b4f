//! Reads and checks a new connection's CONNECT. A client that is refused is told why, and the audit log records it.

use std::io;
use std::time::Duration;

use rmqtt_codec::v5::{Connect, ConnectAck, ConnectAckReason as Reason, DisconnectReasonCode, Packet};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use waypost_mcl::access::Grant;
use waypost_mcl::is_unprintable;

use super::clients::{Arrival, Broker};
use super::record::{ClientKey, Will};
use super::transport::{self, Accepted};
use crate::mqtt::codec::{Codec, Fault};
use crate::mqtt::link::Link;
use crate::mqtt::publication::BROKER_TOPICS;
use crate::tokens::{self, TokenHash};

/// How long a client has for TLS, WebSocket and its CONNECT.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

/// The largest CONNECT, in bytes. It has space for the largest will.
const CONNECT_BYTES: u32 = 96 << 10;

/// The longest client id, in bytes.
const CLIENT_ID_BYTES: usize = 256;

/// The most sessions, with or without a connection.
const SESSIONS: usize = 50_000;

type Refusal = (Reason, String);

pub(super) async fn greet(
    broker: &Broker,
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    place: OwnedSemaphorePermit,
) -> Option<Box<Arrival>> {
    let address = socket.peer_addr().ok()?.ip();
    let opening = async {
        let Accepted { socket, input, is_foreign_page } =
            transport::accept(&broker.table, socket, tls).await?;
        let mut link = Link::new(socket, Codec::version_3(CONNECT_BYTES), input);
        read_connect(&mut link).await.map(|connect| (link, connect, is_foreign_page))
    };
    let (mut link, connect, is_foreign_page) = timeout(HANDSHAKE_TIMEOUT, opening).await.ok()?.ok()?;
    let admit = |mut connect: Connect| {
        let (grant, token) = authenticate(broker, &connect, is_foreign_page)?;
        let (key, will) = check(broker, &mut connect, &grant)?;
        Ok((key, will, grant, token, connect))
    };
    match connect.and_then(admit) {
        Ok((key, will, grant, token, connect)) => {
            link.codec.set_max_bytes(broker.table.max_packet.bytes() as u32);
            link.codec.set_peer_limits(connect.max_packet_size.map(Into::into), connect.topic_alias_max);
            Some(Box::new(Arrival { key, link, connect, will, grant, token, place }))
        }
        Err((reason_code, text)) => {
            broker.audit_refusal(&format!("an MQTT client at {address}"), &text);
            let _ = link.send(
                ConnectAck { reason_code, reason_string: Some(text.into()), ..Default::default() }.into(),
            );
            link.socket.close().await;
            None
        }
    }
}

async fn read_connect(link: &mut Link) -> io::Result<Result<Connect, Refusal>> {
    link.codec = loop {
        match Codec::for_client(&mut link.socket.input, CONNECT_BYTES) {
            Ok(Some(codec)) => break codec,
            Ok(None) => link.socket.transfer(true).await?,
            Err(_) if link.socket.input.get(2..8) == Some(b"\0\x04MQTT") && link.socket.input[0] == 0x10 => {
                return Ok(Err((
                    Reason::UnsupportedProtocolVersion,
                    "only MQTT 3.1, 3.1.1 and 5 are spoken".into(),
                )));
            }
            Err(_) => {
                return Ok(Err((
                    Reason::ProtocolError,
                    "the connection does not start with a CONNECT".into(),
                )));
            }
        }
    };
    Ok(match link.receive().await? {
        Ok(Packet::Connect(connect)) => Ok(*connect),
        Ok(_) => unreachable!("the version was read from a CONNECT"),
        Err(Fault { code: DisconnectReasonCode::NotAuthorized, text }) => {
            Err((Reason::ClientIdentifierNotValid, text))
        }
        Err(Fault { code: DisconnectReasonCode::PacketTooLarge, text }) => {
            Err((Reason::PacketTooLarge, text))
        }
        Err(fault) => Err((Reason::MalformedPacket, fault.text)),
    })
}

fn authenticate(
    broker: &Broker,
    connect: &Connect,
    is_foreign_page: bool,
) -> Result<(Grant, Option<TokenHash>), Refusal> {
    if connect.auth_method.is_some() {
        return Err((
            Reason::BadAuthenticationMethod,
            "no authentication method is supported; give a token as the password".into(),
        ));
    }
    let Some(password) = connect.password.as_ref().filter(|it| !it.is_empty()) else {
        let refusal = match broker.table.anonymous_grant() {
            Some(_) if is_foreign_page => "a web page needs a token, or its origin in allow_origins",
            Some(grant) => return Ok((grant, None)),
            None => {
                "a password is needed; give a token from `waypost token create`, and its name as the user name"
            }
        };
        return Err((Reason::NotAuthorized, refusal.into()));
    };
    let token = tokens::hash_of(password);
    let is_named =
        |grant: &&Grant| connect.username.as_ref().is_none_or(|name| tokens::is_named(grant, name));
    match broker.shared().current_grant(&token).filter(is_named) {
        Some(grant) => Ok((grant.clone(), Some(token))),
        None => Err((
            Reason::BadUserNameOrPassword,
            "the password is not the token that has the user's name".into(),
        )),
    }
}

/// Checks the client's id and its will, and takes the will out of the CONNECT.
fn check(
    broker: &Broker,
    connect: &mut Connect,
    grant: &Grant,
) -> Result<(ClientKey, Option<Will>), Refusal> {
    let client_id = match &*connect.client_id {
        "" => format!("auto-{:032x}", rand::random::<u128>()),
        id if id.len() <= CLIENT_ID_BYTES && !id.contains(is_unprintable) => id.to_owned(),
        _ => {
            let text =
                format!("a client id may have up to {CLIENT_ID_BYTES} bytes, and no control characters");
            return Err((Reason::ClientIdentifierNotValid, text));
        }
    };
    let key = ClientKey { who: grant.who.as_str().into(), client_id: client_id.into() };
    let shared = broker.shared();
    if shared.slots.len() >= SESSIONS && !shared.slots.contains_key(&key) {
        return Err((Reason::QuotaExceeded, format!("the site has its limit of {SESSIONS} sessions")));
    }
    let will = connect.last_will.take().filter(|will| !will.topic.starts_with(BROKER_TOPICS)).map(Will::new);
    match will.as_ref().map(|will| will.publication(&key)).transpose() {
        Ok(Some(it)) if grant.limit.as_ref().is_some_and(|limit| !limit.may_send(&it.topic.folded(), "")) => {
            Err((Reason::NotAuthorized, format!("{} may not send its will to {}", grant.who, it.topic)))
        }
        Err(refused) => Err((Reason::TopicNameInvalid, format!("the will is invalid: {}", refused.text))),
        Ok(_) => Ok((key, will)),
    }
}
