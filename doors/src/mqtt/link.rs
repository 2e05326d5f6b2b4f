//! One MQTT connection: a socket with its codec.

use std::io;

use bytes::BytesMut;
use rmqtt_codec::v5::DisconnectReasonCode as Reason;

use super::codec::{Codec, Fault, Packet, Unsent};
use crate::socket::Buffered;
use crate::web::server::Socket;

pub(super) struct Link {
    pub(super) socket: Buffered,
    pub(super) codec: Codec,
}

impl Link {
    pub(super) fn new(socket: Box<dyn Socket>, codec: Codec, input: BytesMut) -> Self {
        Self { socket: Buffered::new(socket, input), codec }
    }

    /// The next packet that has been read.
    pub(super) fn next_packet(&mut self) -> Result<Option<Packet>, Fault> {
        self.codec.decode(&mut self.socket.input)
    }

    /// Waits for the next packet.
    pub(super) async fn receive(&mut self) -> io::Result<Result<Packet, Fault>> {
        loop {
            match self.next_packet().transpose() {
                Some(packet) => return Ok(packet),
                None => self.socket.transfer(true).await?,
            }
        }
    }

    pub(super) fn send(&mut self, packet: Packet) -> Result<(), Unsent> {
        let output = &mut self.socket.output;
        let payload =
            if let Packet::Publish(publish) = &packet { publish.payload.clone() } else { Default::default() };
        self.codec.encode(packet, &mut output.tail)?;
        // The codec's copy of the payload is replaced, since a thousand subscribers may be sent one large body.
        output.tail.truncate(output.tail.len() - payload.len());
        output.append(payload);
        Ok(())
    }

    /// Sends answers, and fails at one that the connection cannot carry.
    pub(super) fn answer(&mut self, packets: impl IntoIterator<Item = Packet>) -> Result<(), Fault> {
        packets.into_iter().try_for_each(|packet| self.send(packet)).map_err(|unsent| match unsent {
            Unsent::TooLarge => {
                Fault::new(Reason::PacketTooLarge, "an answer exceeds the maximum packet size")
            }
            Unsent::Refusal => Fault::new(Reason::NotAuthorized, "a publication was refused"),
        })
    }
}
