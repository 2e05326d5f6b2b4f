//! Opens a connection: TLS, the protocol headers, SASL and the exchange of `open`. A client that is refused is told why, and
//! the audit log records it.

use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use fe2o3_amqp_types::definitions::{AmqpError, Fields};
use fe2o3_amqp_types::performatives::{ChannelMax, Close, MaxFrameSize, Open};
use fe2o3_amqp_types::primitives::{Array, Symbol, Value};
use fe2o3_amqp_types::sasl::{SaslChallenge, SaslCode, SaslInit, SaslMechanisms, SaslOutcome, SaslResponse};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use waypost_mcl::access::Grant;

use super::address::has;
use super::broker::{Broker, Peer, digest};
use super::encoding::{Error, error};
use super::frames::{self, LARGEST_FRAME, Layer, SMALLEST_LIMIT, Writer};
use crate::socket::{Buffered, secure};
use crate::tokens::{self, TokenHash};

/// How long a client has for the whole handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a client may be silent. It is asked to send something in half that time.
pub(super) const SILENCE: Duration = Duration::from_secs(60);

/// The shortest idle time-out that a client may ask for.
const SHORTEST_IDLE_TIME: Duration = Duration::from_millis(100);

/// The highest channel of a session.
pub(super) const HIGHEST_CHANNEL: u16 = 2047;

const AMQP_HEADER: &[u8; 8] = b"AMQP\0\x01\0\0";
const SASL_HEADER: &[u8; 8] = b"AMQP\x03\x01\0\0";

const SOLE_CONNECTION: &str = "sole-connection-for-container";
const CAPABILITIES: [&str; 4] = [SOLE_CONNECTION, "ANONYMOUS-RELAY", "DELAYED_DELIVERY", "SHARED-SUBS"];

/// Why a handshake has failed.
enum Failure {
    Gone,
    Refused(String),
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Gone
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error.description.unwrap_or_default())
    }
}

pub(super) fn symbols(names: &[&str]) -> Array<Symbol> {
    Array(names.iter().copied().map(Symbol::from).collect())
}

pub(super) async fn greet(
    broker: &Broker,
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
) -> Option<(Buffered, Peer)> {
    let address = socket.peer_addr().ok()?.ip();
    let greeting = async {
        let mut handshake =
            Handshake { broker, socket: Buffered::new(secure(socket, tls).await.ok()?, BytesMut::new()) };
        Some((handshake.run().await, handshake.socket))
    };
    match timeout(HANDSHAKE_TIMEOUT, greeting).await.ok()?? {
        (Ok(peer), socket) => return Some((socket, peer)),
        (Err(Failure::Refused(why)), socket) => {
            broker.audit_refusal(&format!("an AMQP client at {address}"), &why);
            socket.close().await;
        }
        (Err(Failure::Gone), _) => {}
    }
    None
}

struct Handshake<'a> {
    broker: &'a Broker,
    socket: Buffered,
}

impl Handshake<'_> {
    async fn run(&mut self) -> Result<Peer, Failure> {
        let first = self.header().await?;
        let (grant, token) = match self.broker.table.anonymous_grant().filter(|_| first == *AMQP_HEADER) {
            Some(grant) => (grant, None),
            None => {
                self.answer_header(
                    first,
                    SASL_HEADER,
                    "the client does not start with AMQP 1.0's SASL layer",
                )?;
                self.authenticate().await?
            }
        };
        let second = if first == *AMQP_HEADER { first } else { self.header().await? };
        self.answer_header(second, AMQP_HEADER, "the client does not speak AMQP 1.0")?;
        let open = self.receive(Layer::Amqp).await?;
        let admitted = self.admit(&open, grant, token);
        self.open(admitted.is_err())?;
        admitted.map_err(|why| {
            let _ = self.send(Layer::Amqp, &Close { error: Some(why.clone()) });
            why.into()
        })
    }

    async fn header(&mut self) -> io::Result<[u8; 8]> {
        let mut header = [0; 8];
        while self.socket.input.try_copy_to_slice(&mut header).is_err() {
            self.socket.transfer(true).await?;
        }
        Ok(header)
    }

    /// Sends the header that the broker wants, whether or not the client has sent the same (section 2.2).
    fn answer_header(&mut self, sent: [u8; 8], wanted: &[u8; 8], otherwise: &str) -> Result<(), Failure> {
        self.socket.output.tail.extend_from_slice(wanted);
        if sent == *wanted { Ok(()) } else { Err(Failure::Refused(otherwise.into())) }
    }

    async fn receive<T: DeserializeOwned>(&mut self, layer: Layer) -> Result<T, Failure> {
        loop {
            match frames::take(&mut self.socket.input, layer)? {
                Some(frame) => return Ok(frame.performative),
                None => self.socket.transfer(true).await?,
            }
        }
    }

    fn send(&mut self, layer: Layer, body: &impl Serialize) -> Result<(), Error> {
        Writer { output: &mut self.socket.output, largest: SMALLEST_LIMIT }.send_in(
            layer,
            0,
            body,
            Bytes::new(),
        )
    }

    async fn authenticate(&mut self) -> Result<(Grant, Option<TokenHash>), Failure> {
        let anonymous = self.broker.table.anonymous_grant();
        let offered = if anonymous.is_some() { &["PLAIN", "ANONYMOUS"][..] } else { &["PLAIN"] };
        self.send(Layer::Sasl, &SaslMechanisms { sasl_server_mechanisms: symbols(offered) })?;
        let init: SaslInit = self.receive(Layer::Sasl).await?;
        let result = match (init.mechanism.as_str(), init.initial_response) {
            ("ANONYMOUS", _) => {
                anonymous.map(|grant| (grant, None)).ok_or("a password is needed; give a token")
            }
            ("PLAIN", Some(response)) => self.check_password(&response),
            ("PLAIN", None) => {
                self.send(Layer::Sasl, &SaslChallenge { challenge: Vec::new().into() })?;
                let SaslResponse { response } = self.receive(Layer::Sasl).await?;
                self.check_password(&response)
            }
            _ => Err("the client chose a SASL mechanism that was not offered"),
        };
        let code = if result.is_ok() { SaslCode::Ok } else { SaslCode::Auth };
        self.send(Layer::Sasl, &SaslOutcome { code, additional_data: None })?;
        result.map_err(|why| Failure::Refused(why.into()))
    }

    /// Checks the response of SASL PLAIN (RFC 4616).
    fn check_password(&self, response: &[u8]) -> Result<(Grant, Option<TokenHash>), &'static str> {
        let wrong = "the password is not the token that has the user's name";
        let [acting_as, user, password] = Vec::from_iter(response.splitn(3, |byte| *byte == 0))[..] else {
            return Err(wrong);
        };
        let token = tokens::hash_of(password);
        let is_named = |grant: &Grant| str::from_utf8(user).is_ok_and(|user| tokens::is_named(grant, user));
        let grant = self
            .broker
            .grant_of(&token)
            .filter(|it| is_named(it) && (acting_as.is_empty() || acting_as == user));
        Ok((grant.ok_or(wrong)?, Some(token)))
    }

    fn admit(&self, open: &Open, grant: Grant, token: Option<TokenHash>) -> Result<Peer, Error> {
        let idle_time = open.idle_time_out.filter(|it| *it > 0).map(|it| Duration::from_millis(it.into()));
        if idle_time.is_some_and(|time| time < SHORTEST_IDLE_TIME)
            || (open.max_frame_size.0 as usize) < SMALLEST_LIMIT
        {
            return Err(error(
                AmqpError::InvalidField,
                "the idle time-out must be at least 100 ms, and a frame 512 bytes",
            ));
        }
        let id = digest(&[&grant.who, &open.container_id]);
        let Some(container) =
            self.broker.claim(&id, has(open.desired_capabilities.as_ref(), SOLE_CONNECTION))
        else {
            let field = Fields::from_iter([("invalid-field".into(), Value::Symbol("container-id".into()))]);
            let why =
                error(AmqpError::InvalidField, format!("the client id {:?} is in use", open.container_id));
            return Err(Error { info: Some(field.into()), ..why });
        };
        let product = open.properties.as_ref().and_then(|all| all.get(&Symbol::from("product")));
        Ok(Peer {
            is_jms: matches!(product, Some(Value::String(name)) if name == "QpidJMS"),
            largest_frame: LARGEST_FRAME.min(open.max_frame_size.0 as usize),
            heartbeat: idle_time.map(|time| time / 2),
            container: Some(container),
            grant,
            token,
            id,
        })
    }

    fn open(&mut self, is_refused: bool) -> Result<(), Error> {
        let names = [("product", "waypost"), ("version", env!("CARGO_PKG_VERSION"))];
        let names = names.map(|(key, name)| (key.into(), Value::String(name.into())));
        let refusal = is_refused.then(|| ("amqp:connection-establishment-failed".into(), Value::Bool(true)));
        let open = Open {
            container_id: self.broker.site.name().to_string(),
            hostname: None,
            max_frame_size: MaxFrameSize(LARGEST_FRAME as u32),
            channel_max: ChannelMax(HIGHEST_CHANNEL),
            idle_time_out: Some(SILENCE.as_millis() as u32 / 2),
            outgoing_locales: None,
            incoming_locales: None,
            offered_capabilities: Some(symbols(&CAPABILITIES)),
            desired_capabilities: None,
            properties: Some(names.into_iter().chain(refusal).collect()),
        };
        self.send(Layer::Amqp, &open)
    }
}
