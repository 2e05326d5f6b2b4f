//! A client that sends through the site and watches the sizes of its parcels must learn nothing of other clients' messages.

use waypost_mcl::access::Grant;
use waypost_mcl::protocol::DoorTransaction;

use super::*;

/// How many parcels the site makes of one message from each of these senders, when all share a commit.
fn parcels_for(senders: &[&str]) -> usize {
    let mut victim = Victim::new(|settings| settings.limits.compresses = true);
    for (number, who) in (100..).zip(senders) {
        let (to, messages) = ("q@liar".parse().unwrap(), vec![Content::new("the secret is 1234")]);
        let batch =
            Batch { to, options: Options::default(), pipeline: None, messages, dedup_ids: Vec::new() };
        let sender = Some(Grant { who: who.to_string(), limit: None });
        let request = Request::DoorTransaction(Box::new(DoorTransaction {
            sends: vec![batch],
            sender,
            ..DoorTransaction::default()
        }));
        victim.feed(Input::Request(ClientId::new(Victim::CLIENT), RequestId(number), request));
    }
    victim.settle();
    victim.rows(Table::KeptParcels)
}

#[test]
fn messages_of_different_senders_are_not_compressed_together() {
    assert_eq!(parcels_for(&["token till", "token till", "token till"]), 1);
    assert_eq!(parcels_for(&["token till", "token till", "token spy"]), 2);
}
