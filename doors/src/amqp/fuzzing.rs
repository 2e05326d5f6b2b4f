//! Opens the decoding of AMQP to the fuzz target.

use std::time::UNIX_EPOCH;

use bytes::{Bytes, BytesMut};
use fe2o3_amqp_types::performatives::Performative;
use fe2o3_amqp_types::sasl::SaslInit;
use waypost_mcl::{Content, Message, MessageId, Priority, SiteName};

use super::address::Destination;
use super::frames::{self, Frame, Layer, SMALLEST_LIMIT, Writer};
use super::message::{self, Reader};
use super::session::Session;
use super::transactions::Transactions;

/// Reads bytes as the broker reads a client's frames, all for one session. Returns how many frames were valid.
pub fn client_bytes(bytes: &[u8]) -> usize {
    let _ = frames::take::<SaslInit>(&mut bytes.into(), Layer::Sasl);
    let (mut input, mut output, mut session, mut count) =
        (BytesMut::from(bytes), Default::default(), None, 0);
    let out = &mut Writer { output: &mut output, largest: SMALLEST_LIMIT };
    while let Ok(Some(Frame { performative, payload, .. })) = frames::take(&mut input, Layer::Amqp) {
        count += 1;
        let _ = match (performative, &mut session) {
            (Performative::Begin(begin), _) => {
                Session::<()>::begin(0, &begin, out).map(|it| session = Some(it))
            }
            (Performative::Attach(attach), Some(session)) => {
                session.attach(&attach).and_then(|()| session.accept(&attach, out))
            }
            (Performative::Flow(flow), Some(session)) => session.flow(&flow, out).map(drop),
            (Performative::Detach(detach), Some(session)) => session.detach(&detach, out),
            (Performative::Transfer(transfer), Some(session)) => session
                .transfer(transfer, payload, 1 << 16, out)
                .map(|it| it.into_iter().for_each(|it| round_trip(&it.payload))),
            _ => Ok(()),
        };
    }
    count
}

/// Checks that a message which the broker accepts has the same body after it has been delivered and sent again.
fn round_trip(payload: &Bytes) {
    let _ = Transactions::default().control((0, 0), payload);
    let site: SiteName = "hq".parse().expect("that is a valid name");
    let target = Destination::parse("orders", false).ok();
    let read = |payload: &Bytes| message::read(payload, target.as_ref(), "client", UNIX_EPOCH);
    let Ok(post) = read(payload) else { return };
    let id = MessageId::new(site.clone(), waypost_routing::Epoch::from_bits(1), 1);
    let reader =
        Reader { site: &site, is_jms: false, earlier_deliveries: 0, reply_to: None, now: UNIX_EPOCH };
    let delivered = message::write(&Message::new(id, Priority::Normal, post.content.clone()), &reader);
    let body_of = |content: &Content| (content.header("amqp.body").map(String::from), content.body.clone());
    assert_eq!(read(&delivered).map(|again| body_of(&again.content)).ok(), Some(body_of(&post.content)));
}

/// The frames with which a client begins a session, attaches a producer, and sends a message with every section.
pub fn example() -> Vec<u8> {
    let frames: [&[u8]; 4] = [
        b"\0\x53\x11\xc0\x07\x04\x40\x43\x52\x09\x52\x09",
        b"\0\x53\x12\xc0\x24\x0a\xa1\x01l\x43\x42\x40\x40\x40\0\x53\x29\xc0\x13\x07\xa1\x01q\x40\x40\x40\x40\x40\
          \xe0\x08\x01\xa3\x05queue\x40\x40\x43",
        b"\0\x53\x13\xc0\x0b\x07\x43\x52\x09\x43\x52\x09\x43\x43\x52\x05",
        b"\0\x53\x14\xc0\x07\x04\x43\x43\xa0\x01t\x43\0\x53\x70\xc0\x04\x02\x41\x50\x07\0\x53\x72\xc1\x06\x02\xa3\x01k\x54\x01\
          \0\x53\x73\xc0\x09\x05\x53\x01\x40\x40\x40\xa1\x01r\0\x53\x74\xc1\x06\x02\xa1\x01n\x55\x07\0\x53\x77\xa1\x02hi\
          \0\x53\x78\xc1\x05\x02\xa3\x01f\x41",
    ];
    frames.map(|body| [&(body.len() as u32 + 8).to_be_bytes(), &[2, 0, 0, 0], body].concat()).concat()
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn damaged_frames_are_refused_or_keep_their_bodies() {
        assert_eq!(client_bytes(&example()), 4);
        let mut rng = rand::rngs::StdRng::seed_from_u64(1);
        let codes = [0, 0x40, 0x45, 0xa0, 0xa3, 0xb0, 0xc0, 0xc1, 0xd0, 0xe0, 0xf0, 1, 2, 0xff];
        for _ in 0..20_000 {
            let mut bytes = example();
            for _ in 0..rng.random_range(1..4) {
                let at = rng.random_range(0..bytes.len());
                bytes[at] = if rng.random() { rng.random() } else { codes[rng.random_range(0..codes.len())] };
            }
            client_bytes(&bytes);
        }
    }

    #[test]
    fn deep_nesting_is_refused() {
        let nested = [b"\0\x44".repeat(30_000), vec![0x40]].concat();
        let why = crate::amqp::encoding::decode::<serde_amqp::Value>(&nested).unwrap_err();
        assert!(why.description.unwrap().contains("nested"));
    }
}
