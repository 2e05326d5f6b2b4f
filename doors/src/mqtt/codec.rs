//! Encodes and decodes the packets of one connection. The other modules see only MQTT 5, with no topic aliases.

use std::collections::HashMap;
use std::num::NonZeroU16;

use bytes::{Bytes, BytesMut};
use bytestring::ByteString;
use rmqtt_codec::error::DecodeError;
pub(super) use rmqtt_codec::types::{Publish, QoS};
pub(super) use rmqtt_codec::v5::Packet;
use rmqtt_codec::v5::{
    Connect, ConnectAckReason, Disconnect, DisconnectReasonCode as Reason, LastWill, PublishAck, PublishAck2,
    PublishAckReason, Subscribe, SubscriptionOptions, ToReasonCode, Unsubscribe,
};
use rmqtt_codec::version::{ProtocolVersion, VersionCodec};
use rmqtt_codec::{v3, v5};
use tokio_util::codec::{Decoder, Encoder};
use waypost_mcl::limits::BODY;

/// The most topic aliases in each direction.
pub(super) const ALIASES: u16 = 64;

/// A client that takes only packets smaller than this is sent no reasons as text.
const REASON_BYTES: usize = 4096;

/// Why a connection must be closed. A client of MQTT 5 is told both the code and the text.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub(super) struct Fault {
    pub(super) code: Reason,
    pub(super) text: String,
}

impl Fault {
    pub(super) fn new(code: Reason, text: impl ToString) -> Self {
        Self { code, text: text.to_string() }
    }

    pub(super) fn protocol(text: &str) -> Self {
        Self::new(Reason::ProtocolError, text)
    }

    pub(super) fn packet(&self) -> Packet {
        Packet::Disconnect(Disconnect {
            reason_string: Some(self.text.as_str().into()),
            ..Disconnect::new(self.code)
        })
    }
}

impl From<DecodeError> for Fault {
    fn from(error: DecodeError) -> Self {
        match error {
            DecodeError::MaxSizeExceeded { size, max } => Self::new(
                Reason::PacketTooLarge,
                format!("a packet has {size} bytes, and the limit is {max}"),
            ),
            DecodeError::UnsupportedPacketType | DecodeError::Utf8Error => {
                Self::new(Reason::MalformedPacket, format!("a packet is malformed ({error})"))
            }
            DecodeError::InvalidClientId => {
                Self::new(error.to_reason_code(), "a session that is to last needs a client id")
            }
            _ => Self::new(error.to_reason_code(), format!("a packet is malformed ({error})")),
        }
    }
}

/// Why a packet was not written.
#[derive(Debug, PartialEq)]
pub(super) enum Unsent {
    /// The packet is larger than the other end takes.
    TooLarge,
    /// The packet is a refusal, which MQTT 3 can express only by closing the connection.
    Refusal,
}

enum Version {
    Three(v3::Codec),
    Five(v5::Codec),
}

pub(super) struct Codec {
    version: Version,
    /// The largest packet that the other end takes.
    peer_max_bytes: usize,
    /// The most aliases that the other end takes.
    peer_aliases: u16,
    aliases_sent: HashMap<ByteString, NonZeroU16>,
    aliases_received: HashMap<NonZeroU16, ByteString>,
    /// Whether the other end speaks MQTT 3.1, and not 3.1.1.
    is_version_3_1: bool,
    /// Whether the library has taken the header of a packet, and waits for the rest.
    is_within_packet: bool,
}

impl Codec {
    fn new(version: Version) -> Self {
        let (aliases_sent, aliases_received) = Default::default();
        let (peer_aliases, is_version_3_1, is_within_packet) = Default::default();
        Self {
            version,
            peer_max_bytes: usize::MAX,
            peer_aliases,
            aliases_sent,
            aliases_received,
            is_version_3_1,
            is_within_packet,
        }
    }

    pub(super) fn version_5(max_bytes: u32) -> Self {
        Self::new(Version::Five(v5::Codec::new(max_bytes, 0)))
    }

    pub(super) fn version_3(max_bytes: u32) -> Self {
        Self::new(Version::Three(v3::Codec::new(max_bytes)))
    }

    /// The codec for the version that a client's first bytes name, once enough of them have arrived.
    pub(super) fn for_client(input: &mut BytesMut, max_bytes: u32) -> Result<Option<Self>, Fault> {
        Ok(VersionCodec.decode(input)?.map(|version| match version {
            ProtocolVersion::MQTT3 => Self::version_3(max_bytes),
            ProtocolVersion::MQTT5 => Self::version_5(max_bytes),
        }))
    }

    pub(super) fn is_version_5(&self) -> bool {
        matches!(self.version, Version::Five(_))
    }

    /// Sets the largest packet that this end takes.
    pub(super) fn set_max_bytes(&mut self, max_bytes: u32) {
        match &mut self.version {
            Version::Three(codec) => codec.set_max_size(max_bytes),
            Version::Five(codec) => codec.set_max_inbound_size(max_bytes),
        }
    }

    /// Sets what the other end has said that it takes.
    pub(super) fn set_peer_limits(&mut self, max_bytes: Option<u32>, aliases: u16) {
        self.peer_max_bytes = max_bytes.map_or(usize::MAX, |bytes| bytes as usize);
        self.peer_aliases = aliases.min(ALIASES);
    }

    /// Takes the next packet from `input`, if all of it has arrived.
    pub(super) fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Packet>, Fault> {
        if !self.is_within_packet && !self.amend(input) {
            return Ok(None);
        }
        let before = input.len();
        let mut packet = match &mut self.version {
            Version::Three(codec) => {
                let packet = codec.decode(input)?.map(|(packet, _)| packet);
                self.is_version_3_1 |=
                    matches!(&packet, Some(v3::Packet::Connect(it)) if it.protocol.level() == 3);
                packet.map(from_version_3).transpose()?
            }
            Version::Five(codec) => codec.decode(input)?.map(|(packet, _)| packet),
        };
        self.is_within_packet = packet.is_none() && (self.is_within_packet || input.len() < before);
        if let Some(Packet::Publish(publish)) = &mut packet {
            self.resolve_alias(publish)?;
        }
        Ok(packet)
    }

    /// Rewrites the two kinds of packet that real peers send and the library refuses. Returns `false` if more of the packet
    /// at the start of `input` must arrive first.
    fn amend(&self, input: &mut [u8]) -> bool {
        match input {
            // MQTT 3.1 sets the flag DUP on a repeated PUBREL, SUBSCRIBE or UNSUBSCRIBE.
            [first @ (0x6a | 0x8a | 0xaa), ..] if self.is_version_3_1 => *first &= !0x08,
            // Mosquitto refuses a large message with a reason that a PUBACK or a PUBREC may not have.
            [0x40 | 0x50, length @ (3..), rest @ ..] if self.is_version_5() => {
                let has_more = |byte: &u8| byte & 0x80 != 0;
                let further_digits =
                    [*length].iter().chain(rest.iter().take(2)).take_while(|it| has_more(it)).count();
                let Some(reason) = rest.get_mut(further_digits + 2) else { return false };
                if *reason > 0x80 && PublishAckReason::try_from(*reason).is_err() {
                    *reason = PublishAckReason::UnspecifiedError.into();
                }
            }
            _ => {}
        }
        true
    }

    fn resolve_alias(&mut self, publish: &mut Publish) -> Result<(), Fault> {
        let Some(alias) = publish.properties.as_mut().and_then(|it| it.topic_alias.take()) else {
            return Ok(());
        };
        if alias.get() > ALIASES {
            return Err(Fault::new(
                Reason::TopicAliasInvalid,
                format!("a topic alias may be at most {ALIASES}"),
            ));
        }
        if publish.topic.is_empty() {
            let topic = self.aliases_received.get(&alias);
            publish.topic =
                topic.ok_or_else(|| Fault::protocol("a topic alias was used before it was set"))?.clone();
        } else {
            // The topic is copied, so that it does not keep the whole input buffer in memory.
            self.aliases_received.insert(alias, publish.topic.to_string().into());
        }
        Ok(())
    }

    /// Appends a packet to `output`.
    pub(super) fn encode(&mut self, mut packet: Packet, output: &mut BytesMut) -> Result<(), Unsent> {
        let start = output.len();
        if self.peer_max_bytes < REASON_BYTES {
            drop_reason(&mut packet);
        }
        let new_alias =
            if let Packet::Publish(publish) = &mut packet { self.apply_alias(publish) } else { None };
        let encoded = match &mut self.version {
            Version::Three(codec) => {
                to_version_3(packet)?.map_or(Ok(()), |packet| codec.encode(packet, output))
            }
            Version::Five(codec) => codec.encode(packet, output),
        };
        if encoded.is_err() || output.len() - start > self.peer_max_bytes {
            output.truncate(start);
            return Err(Unsent::TooLarge);
        }
        self.aliases_sent.extend(new_alias);
        Ok(())
    }

    /// Replaces a topic by its alias. Returns a new alias, which counts only once the packet has been written.
    fn apply_alias(&self, publish: &mut Publish) -> Option<(ByteString, NonZeroU16)> {
        let next =
            NonZeroU16::new(self.aliases_sent.len() as u16 + 1).filter(|it| it.get() <= self.peer_aliases);
        let known = self.aliases_sent.get(&publish.topic).copied();
        let alias = known.or(next)?;
        publish.properties.get_or_insert_default().topic_alias = Some(alias);
        if known.is_some() {
            publish.topic = ByteString::new();
        }
        known.is_none().then(|| (publish.topic.to_string().into(), alias))
    }
}

fn drop_reason(packet: &mut Packet) {
    match packet {
        Packet::PublishAck(ack) | Packet::PublishReceived(ack) => ack.reason_string = None,
        Packet::SubscribeAck(ack) => ack.reason_string = None,
        Packet::Disconnect(disconnect) => disconnect.reason_string = None,
        _ => {}
    }
}

/// Encodes a publication for the store, as a packet of MQTT 5.
pub(super) fn store(mut publish: Publish) -> Bytes {
    publish.packet_id = (publish.qos != QoS::AtMostOnce).then_some(NonZeroU16::MIN);
    let mut output = BytesMut::new();
    v5::Codec::default()
        .encode(publish.into(), &mut output)
        .expect("the publication is within MQTT's limits");
    output.freeze()
}

/// An upper bound on the size of a stored publication, apart from its subscription ids.
pub(super) fn size(publish: &Publish) -> usize {
    let of_properties = publish.properties.as_ref().map_or(0, |it| {
        let texts = it.user_properties.iter().flat_map(|(name, value)| [name, value]);
        let texts = texts.chain(&it.content_type).chain(&it.response_topic);
        texts.map(|text| text.len() + 3).sum::<usize>() + it.correlation_data.as_ref().map_or(0, Bytes::len)
    });
    32 + publish.topic.len() + publish.payload.len() + of_properties
}

/// Reverses [`store`]. The payload is a part of `stored`, and not a copy.
pub(super) fn load(stored: Bytes) -> Option<Publish> {
    match v5::Codec::new(stored.len() as u32, 0).decode(&mut stored[..].into()) {
        Ok(Some((Packet::Publish(publish), _))) => {
            // The topic and properties are copied too, or they would keep the decoder's copy of the payload in memory.
            let (payload, head) = (stored.slice(stored.len() - publish.payload.len()..), Bytes::new());
            let publish = Publish { payload: head, ..*publish };
            Some(Publish { payload, ..if stored.len() > BODY { load(store(publish))? } else { publish } })
        }
        _ => None,
    }
}

fn from_version_3(packet: v3::Packet) -> Result<Packet, Fault> {
    let ack = |packet_id| PublishAck { packet_id, ..PublishAck::default() };
    let second_ack = |packet_id| PublishAck2 { packet_id, ..PublishAck2::default() };
    Ok(match packet {
        v3::Packet::Connect(connect) if connect.username.is_none() && connect.password.is_some() => {
            return Err(Fault::protocol("in MQTT 3 a password needs a user name"));
        }
        v3::Packet::Connect(connect) => connect_from_version_3(*connect).into(),
        v3::Packet::Publish(publish) => Packet::Publish(publish),
        v3::Packet::PublishAck { packet_id } => Packet::PublishAck(ack(packet_id)),
        v3::Packet::PublishReceived { packet_id } => Packet::PublishReceived(ack(packet_id)),
        v3::Packet::PublishRelease { packet_id } => Packet::PublishRelease(second_ack(packet_id)),
        v3::Packet::PublishComplete { packet_id } => Packet::PublishComplete(second_ack(packet_id)),
        v3::Packet::Subscribe { packet_id, topic_filters } => {
            let with_options = |(filter, qos)| (filter, SubscriptionOptions { qos, ..Default::default() });
            let topic_filters = topic_filters.into_iter().map(with_options).collect();
            Subscribe { packet_id, id: None, user_properties: Vec::new(), topic_filters }.into()
        }
        v3::Packet::Unsubscribe { packet_id, topic_filters } => {
            Unsubscribe { packet_id, user_properties: Vec::new(), topic_filters }.into()
        }
        v3::Packet::PingRequest => Packet::PingRequest,
        v3::Packet::Disconnect => Disconnect::default().into(),
        _ => return Err(Fault::protocol("a client sent a packet that only a server may send")),
    })
}

fn connect_from_version_3(connect: v3::Connect) -> Connect {
    let v3::Connect { clean_session, keep_alive, last_will, client_id, username, password, .. } = connect;
    let last_will = last_will.map(|v3::LastWill { qos, retain, topic, message }| LastWill {
        qos,
        retain,
        topic,
        message,
        will_delay_interval_sec: None,
        correlation_data: None,
        message_expiry_interval: None,
        content_type: None,
        user_properties: Vec::new(),
        is_utf8_payload: None,
        response_topic: None,
    });
    Connect {
        clean_start: clean_session,
        session_expiry_interval_secs: if clean_session { 0 } else { u32::MAX },
        keep_alive,
        last_will,
        client_id,
        username,
        password,
        ..Connect::default()
    }
}

/// Translates what a server sends. MQTT 3 has no packet with which a server disconnects.
fn to_version_3(packet: Packet) -> Result<Option<v3::Packet>, Unsent> {
    Ok(Some(match packet {
        Packet::ConnectAck(ack) => {
            let return_code = match ack.reason_code {
                ConnectAckReason::Success => v3::ConnectAckReason::ConnectionAccepted,
                ConnectAckReason::UnsupportedProtocolVersion => {
                    v3::ConnectAckReason::UnacceptableProtocolVersion
                }
                ConnectAckReason::ClientIdentifierNotValid => v3::ConnectAckReason::IdentifierRejected,
                ConnectAckReason::BadUserNameOrPassword => v3::ConnectAckReason::BadUserNameOrPassword,
                ConnectAckReason::NotAuthorized => v3::ConnectAckReason::NotAuthorized,
                ConnectAckReason::QuotaExceeded => v3::ConnectAckReason::ServiceUnavailable,
                _ => return Ok(None),
            };
            v3::Packet::ConnectAck(v3::ConnectAck { return_code, session_present: ack.session_present })
        }
        Packet::Publish(publish) => v3::Packet::Publish(publish),
        Packet::PublishAck(ack) | Packet::PublishReceived(ack) if is_refusal(&ack) => {
            return Err(Unsent::Refusal);
        }
        Packet::PublishAck(ack) => v3::Packet::PublishAck { packet_id: ack.packet_id },
        Packet::PublishReceived(ack) => v3::Packet::PublishReceived { packet_id: ack.packet_id },
        Packet::PublishRelease(ack) => v3::Packet::PublishRelease { packet_id: ack.packet_id },
        Packet::PublishComplete(ack) => v3::Packet::PublishComplete { packet_id: ack.packet_id },
        Packet::SubscribeAck(ack) => {
            let code = |reason| QoS::try_from(u8::from(reason)).map(v3::SubscribeReturnCode::Success);
            let status =
                ack.status.into_iter().map(|it| code(it).unwrap_or(v3::SubscribeReturnCode::Failure));
            v3::Packet::SubscribeAck { packet_id: ack.packet_id, status: status.collect() }
        }
        Packet::UnsubscribeAck(ack) => v3::Packet::UnsubscribeAck { packet_id: ack.packet_id },
        Packet::PingResponse => v3::Packet::PingResponse,
        _ => return Ok(None),
    }))
}

pub(super) fn is_refusal(ack: &PublishAck) -> bool {
    u8::from(ack.reason_code) >= 0x80
}
