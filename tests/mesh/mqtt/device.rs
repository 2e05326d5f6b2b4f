//! A blocking client of MQTT 5 that sends exactly the packets which a test gives it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroU16;

use bytes::BytesMut;
pub(super) use rmqtt_codec::types::{Publish, QoS};
pub(super) use rmqtt_codec::v5::*;
use tokio_util::codec::{Decoder, Encoder};

use crate::harness::{Port, Site, WAIT_LIMIT, wait_until};

/// The MQTT port of a site.
pub(crate) struct Broker(pub(super) Port);

impl Broker {
    /// Configures a site as a broker for anonymous clients, and reloads it.
    pub(crate) fn at(site: &Site) -> Self {
        Self::with(site, "anonymous = true")
    }

    pub(crate) fn with(site: &Site, keys: &str) -> Self {
        let port = Port::reserve();
        site.configure(&format!("[mqtt]\nlisten = '{}'\n{keys}", port.address()));
        site.ok("reload");
        Self(port)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.0.address()
    }

    /// Sends a CONNECT, and returns the answer too.
    pub(crate) fn greet(&self, connect: Connect) -> (Device, ConnectAck) {
        self.try_greet(connect).expect("the broker sends a CONNACK")
    }

    /// As [`resume`](Self::resume), at a site that may be killed meanwhile.
    pub(crate) fn try_resume(&self, id: &str) -> Option<Device> {
        self.try_greet(lasting(id)).map(|(device, _)| device)
    }

    fn try_greet(&self, connect: Connect) -> Option<(Device, ConnectAck)> {
        let mut socket = None;
        wait_until("the broker listens", || {
            socket = TcpStream::connect(self.address()).ok();
            socket.is_some()
        });
        let socket = socket.unwrap();
        socket.set_read_timeout(Some(WAIT_LIMIT)).and(socket.set_nodelay(true)).unwrap();
        let mut device = Device { socket, codec: Codec::default(), input: BytesMut::new() };
        device.send(connect);
        if let Packet::ConnectAck(ack) = device.next()? { Some((device, *ack)) } else { None }
    }

    pub(crate) fn connect(&self, connect: Connect) -> Device {
        let (device, ack) = self.greet(connect);
        assert_eq!(ack.reason_code, ConnectAckReason::Success, "{ack:?}");
        device
    }

    /// A client whose session ends with its connection.
    pub(crate) fn client(&self, id: &str) -> Device {
        self.connect(Connect { clean_start: true, ..Connect::default().client_id(id) })
    }

    /// A client whose session lasts.
    pub(crate) fn resume(&self, id: &str) -> Device {
        self.connect(lasting(id))
    }
}

pub(crate) fn lasting(id: &str) -> Connect {
    Connect { session_expiry_interval_secs: u32::MAX, ..Connect::default().client_id(id) }
}

pub(crate) fn id(number: usize) -> NonZeroU16 {
    NonZeroU16::new(number as u16 + 1).unwrap()
}

/// A publication of QoS 1.
pub(crate) fn message(topic: &str, payload: impl AsRef<[u8]>) -> Publish {
    let (topic, payload, packet_id) = (topic.into(), payload.as_ref().to_vec().into(), Some(id(0)));
    Publish { dup: false, retain: false, qos: QoS::AtLeastOnce, topic, packet_id, payload, properties: None }
}

pub(crate) fn retained(topic: &str, payload: &str) -> Publish {
    Publish { retain: true, ..message(topic, payload) }
}

pub(crate) fn ack(packet_id: NonZeroU16) -> PublishAck {
    PublishAck { packet_id, ..PublishAck::default() }
}

pub(crate) fn second_ack(packet_id: NonZeroU16) -> PublishAck2 {
    PublishAck2 { packet_id, ..PublishAck2::default() }
}

pub(crate) struct Device {
    pub(super) socket: TcpStream,
    codec: Codec,
    input: BytesMut,
}

impl Device {
    /// Sends a packet. A closed connection shows at the next read.
    pub(crate) fn send(&mut self, packet: impl Into<Packet>) {
        let mut bytes = BytesMut::new();
        self.codec.encode(packet.into(), &mut bytes).unwrap();
        let _ = self.socket.write_all(&bytes);
    }

    /// The next packet, or `None` once the connection is closed.
    pub(crate) fn next(&mut self) -> Option<Packet> {
        loop {
            if let Some((packet, _)) = self.codec.decode(&mut self.input).unwrap() {
                return Some(packet);
            }
            let mut buffer = [0; 16 << 10];
            match self.socket.read(&mut buffer) {
                Ok(read @ 1..) => self.input.extend_from_slice(&buffer[..read]),
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => panic!("no packet came"),
                _ => return None,
            }
        }
    }

    /// Sends a publication of QoS 1, and returns the reason in its PUBACK.
    #[track_caller]
    pub(crate) fn try_publish(&mut self, publish: Publish) -> PublishAckReason {
        self.send(publish);
        match self.next() {
            Some(Packet::PublishAck(ack)) => ack.reason_code,
            other => panic!("expected a PUBACK, got {other:?}"),
        }
    }

    #[track_caller]
    pub(crate) fn publish(&mut self, publish: Publish) {
        assert_eq!(self.try_publish(publish), PublishAckReason::Success);
    }

    #[track_caller]
    pub(crate) fn try_subscribe(&mut self, filter: &str, qos: QoS) -> SubscribeAckReason {
        let topic_filters = vec![(filter.into(), SubscriptionOptions { qos, ..Default::default() })];
        self.send(Subscribe { packet_id: id(0), id: None, user_properties: Vec::new(), topic_filters });
        match self.next() {
            Some(Packet::SubscribeAck(ack)) => ack.status[0],
            other => panic!("expected a SUBACK, got {other:?}"),
        }
    }

    #[track_caller]
    pub(crate) fn subscribed(mut self, filter: &str) -> Self {
        assert_eq!(self.try_subscribe(filter, QoS::AtLeastOnce), SubscribeAckReason::GrantedQos1);
        self
    }

    /// The next publication, which is not acknowledged.
    #[track_caller]
    pub(crate) fn peek(&mut self) -> Publish {
        match self.next() {
            Some(Packet::Publish(publish)) => *publish,
            other => panic!("expected a PUBLISH, got {other:?}"),
        }
    }

    #[track_caller]
    pub(crate) fn receive(&mut self) -> Publish {
        let publish = self.peek();
        publish.packet_id.into_iter().for_each(|id| self.send(Packet::PublishAck(ack(id))));
        publish
    }

    /// The next publication, as its topic and payload with `=` between them.
    #[track_caller]
    pub(crate) fn text(&mut self) -> String {
        let publish = self.receive();
        format!("{}={}", publish.topic, String::from_utf8_lossy(&publish.payload))
    }

    /// Waits for the broker to close the connection, and returns its reason.
    #[track_caller]
    pub(crate) fn dismissal(&mut self) -> DisconnectReasonCode {
        match (self.next(), self.next()) {
            (Some(Packet::Disconnect(disconnect)), None) => disconnect.reason_code,
            other => panic!("expected a DISCONNECT, got {other:?}"),
        }
    }

    /// Says goodbye, and waits until the broker has closed the connection.
    pub(crate) fn leave(mut self) {
        self.send(Disconnect::default());
        while self.next().is_some() {}
    }
}
