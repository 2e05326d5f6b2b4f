//! Attempts by a relay to read messages: by replaying what a site signed before it could decrypt, or by having a site
//! decrypt for it.

use waypost_mcl::LargeBody;

use super::*;
use crate::model::{Echo, Receipt, Span, compression};

/// A site whose default route leads through `liar`.
fn victim() -> Victim {
    Victim::new(|settings| settings.default_route = Some("liar".parse().unwrap()))
}

/// The receipt with which `honest` answers the challenge with this epoch and number. It is signed as by release 0.1.0
/// unless it `can_decrypt`.
fn answer((epoch, number): (Epoch, u64), can_decrypt: bool) -> ParcelHeader {
    let receipt = Receipt { echo: Some(Echo { number, horizon: 0 }), ..Receipt::empty(lane(0).epoch, 1) };
    let header = honest(header("orders@victim", 0, Kind::Receipt(receipt)));
    ParcelHeader { lane: LaneId { epoch, index: 0 }, can_decrypt, ..header }
}

/// A victim that `honest` has told that it is old, and the challenge that `honest` has answered.
fn told_of_old_site() -> (Victim, (Epoch, u64)) {
    let mut victim = victim();
    let challenge = (victim.core.epoch(), 1);
    victim.sent_after(&answer((Epoch::from_bits(99), 1), false));
    victim.sent_after(&answer(challenge, false));
    assert_eq!(victim.send_to_honest(), [false]);
    (victim, challenge)
}

impl Victim {
    /// Gives the core a parcel with no body, and returns the parcels of messages that it sends as a result.
    fn sent_after(&mut self, header: &ParcelHeader) -> Vec<(ParcelHeader, Bytes)> {
        let transfer = Transfer { queue: Default::default(), slot: Slot::of(&header.kind) };
        self.hear(&Frame::Parcels {
            headers: vec![(transfer, signed(header), HopHeader::default())],
            body: Bytes::new(),
        });
        self.sent()
    }

    fn sent(&mut self) -> Vec<(ParcelHeader, Bytes)> {
        let parcel = |output| match output {
            Output::Frame(_, frame) => match wire::decode(&frame).unwrap() {
                Frame::Parcels { headers, body } if !body.is_empty() => {
                    Some((wire::decode(&headers[0].1.data).unwrap(), body))
                }
                _ => None,
            },
            _ => None,
        };
        self.settle().into_iter().filter_map(parcel).collect()
    }

    /// Sends a message to `honest`, and returns for each parcel that leaves whether it is encrypted.
    fn send_to_honest(&mut self) -> Vec<bool> {
        let (to, options, messages) =
            ("orders@honest".parse().unwrap(), Options::default(), vec!["pay".into()]);
        let batch = Batch { to, options, pipeline: None, messages, dedup_ids: Vec::new() };
        self.requests += 1;
        self.feed(Input::Request(
            ClientId::new(Self::CLIENT),
            RequestId(self.requests),
            Request::Send(batch),
        ));
        are_encrypted(self.sent())
    }
}

fn are_encrypted(parcels: Vec<(ParcelHeader, Bytes)>) -> Vec<bool> {
    parcels
        .iter()
        .map(|(header, body)| header.envelope.is_some() && compression::is_encrypted(body))
        .collect()
}

#[test]
fn replayed_word_of_an_old_release_gets_no_plain_body() {
    let (mut victim, earlier) = (victim(), (Epoch::from_bits(99), 1));
    assert!(victim.send_to_honest().is_empty(), "the key is unknown");
    assert!((0..2).all(|_| victim.sent_after(&answer(earlier, false)).is_empty()));
    assert_eq!(are_encrypted(victim.sent_after(&answer(earlier, true))), [true]);
}

#[test]
fn upgrade_cannot_be_rolled_back() {
    let (mut victim, challenge) = told_of_old_site();
    victim.sent_after(&answer(challenge, true));
    let mut victim = victim.restart();
    victim.sent_after(&answer(challenge, false));
    victim.sent_after(&answer((victim.core.epoch(), 1), false));
    let sent = victim.send_to_honest();
    assert!(!sent.is_empty() && !sent.contains(&false));
}

#[test]
fn withheld_upgrade_gets_plain_bodies_for_a_week_at_most() {
    let (mut victim, challenge) = told_of_old_site();
    victim.now += Duration::from_hours(7 * 24);
    victim.settle();
    victim.sent_after(&answer(challenge, false));
    assert!(victim.send_to_honest().is_empty());
    assert_eq!(are_encrypted(victim.sent_after(&answer((challenge.0, 2), false))), [false]);
}

#[test]
fn copied_hash_does_not_enter_the_messages_of_another_origin() {
    let mut victim = victim();
    let (run, body) = pack(0, &[message(1)]);
    victim.offer(&honest(header("payments@victim", 1, Kind::Messages(run.clone()))), &body);
    let copy = header("echo@victim", 0, Kind::BestEffort(MessageRun { ttl: Some(Duration::MAX), ..run }));
    let headers = vec![(signed(&copy), HopHeader { tombstone: true, ..HopHeader::default() })];
    victim.hear(&Frame::BestEffort { headers, body: Bytes::new() });
    assert!(victim.settle().iter().any(|output| matches!(output, Output::CloseLink(..))));
    assert_eq!(victim.core.status().queues.len(), 1);
}

#[test]
fn own_ciphertext_is_not_decrypted_for_a_relay_that_returns_it_as_a_part() {
    let mut victim = victim();
    let ciphertext = victim.core.tx.store.encryption.encrypt(b"\0a secret".to_vec()).0;
    let span = Span { first: 0, parts: 1, size: ciphertext.len() as u64 };
    let mut large = StoredMessage::default();
    large.content.large = Some(Box::new(LargeBody { size: span.size, hash: [0; 32], parts: 1, handle: 0 }));
    let (run, body) = pack(0, &[large]);
    let part = MessageRun { first: 1, hash: blake3::hash(&ciphertext).into(), ..run.clone() };
    for (run, body) in [(run, body), (part, ciphertext)] {
        victim
            .offer(&header("echo@victim", 1, Kind::Messages(MessageRun { span: Some(span), ..run })), &body);
    }
    let status = victim.core.status();
    assert_eq!((status.arriving, status.queues.len()), (1, 0));
}

#[test]
fn overstated_age_expires_only_a_message_with_a_time_to_live() {
    let mut victim = victim();
    for (first, ttl) in [(0, Some(Duration::from_secs(60))), (1, None)] {
        let (run, body) = pack(first, &[message(1)]);
        let header = honest(header("orders@victim", 1, Kind::Messages(MessageRun { ttl, ..run })));
        let hop_header = HopHeader { age: Duration::from_hours(1 << 20), ..HopHeader::default() };
        let transfer = Transfer { queue: Default::default(), slot: Slot::At(first) };
        victim.hear(&Frame::Parcels { headers: vec![(transfer, signed(&header), hop_header)], body });
    }
    // The receipt names the expired message, so its origin makes a dead letter of it.
    let skipped = victim.settle().into_iter().find_map(|output| {
        let Output::Frame(_, frame) = output else { return None };
        let Frame::Parcels { headers, .. } = wire::decode(&frame).unwrap() else { return None };
        let Kind::Receipt(receipt) = wire::decode::<ParcelHeader>(&headers[0].1.data).unwrap().kind else {
            return None;
        };
        Some(receipt.skipped)
    });
    assert_eq!(skipped, Some(vec![(0..1, waypost_mcl::Failure::Expired)]));
    assert_eq!(victim.core.status().queues[0].ready, 1);
}
