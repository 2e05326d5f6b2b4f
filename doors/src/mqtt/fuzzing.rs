//! Opens the decoding of MQTT to the fuzz target.

use bytes::BytesMut;
use waypost_mcl::{Message, MessageId, Priority};

use super::codec::{self, Codec, Packet};
use super::filter::Filter;
use super::publication::{CLIENT, Publication, to_packet};

/// Reads bytes as the broker reads a client's. Each publication must come back from the mesh with its topic and body.
/// Returns how many packets were valid.
pub fn client_bytes(bytes: &[u8]) -> usize {
    let mut packets = 0;
    let mut input = BytesMut::from(bytes);
    let Ok(Some(mut codec)) = Codec::for_client(&mut input, 1 << 16) else { return 0 };
    while let Ok(Some(packet)) = codec.decode(&mut input) {
        packets += 1;
        match packet {
            Packet::Subscribe(it) => it.topic_filters.iter().for_each(|(text, _)| drop(Filter::parse(text))),
            Packet::Publish(sent) => {
                let Ok(it) = Publication::new(*sent.clone(), &[(CLIENT, Some("fuzz"))]) else { continue };
                let id =
                    MessageId::new("hq".parse().expect("a name"), waypost_routing::Epoch::from_bits(1), 1);
                let message = Message::new(id, Priority::Normal, it.content);
                let stored = codec::store(to_packet(&message, &it.topic, message.body().clone()));
                let back = codec::load(stored).expect("a stored packet decodes");
                assert_eq!((back.topic, back.qos, back.payload), (sent.topic, sent.qos, sent.payload));
            }
            _ => {}
        }
    }
    packets
}
