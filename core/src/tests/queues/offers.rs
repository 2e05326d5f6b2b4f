//! Offers are taken back from a consumer that stalls, but messages that it has claimed stay with it.

use waypost_config::settings::QueueSettings;
use waypost_mcl::Options;
use waypost_mcl::protocol::{Answer, Request, Verdict, View};

use super::*;
use crate::model::{ClientId, Input};

const PREFETCH: Request = Request::Prefetch { messages: 100, bytes: u32::MAX };

fn with_ten_offers() -> (Site, ClientId) {
    let mut site = Site::new(QueueSettings::default());
    site.send_numbers(10, 10, &Options::default());
    let client = site.join("q", None, Vec::new(), View::default());
    site.tell(client, PREFETCH);
    (site, client)
}

#[test]
fn suspended_consumer_loses_offers_but_keeps_claims() {
    let (mut site, suspended) = with_ten_offers();
    let offers = site.received(suspended);
    site.tell(suspended, Request::Claim(2));
    let other = site.consume(100, None);
    site.wait(7 * SECOND);

    let taken = site.received(other);
    assert_eq!(numbers(&taken), Vec::from_iter(2..10));
    assert!(taken.iter().all(|(lease, _)| lease.attempt() == 1));
    assert_eq!(site.findings(), ["consumer-stalled"]);

    // The suspended consumer wakes, and has not yet read the reset.
    site.settle(other, &taken[1..], &Verdict::Ack);
    site.tell(suspended, Request::Claim(8));
    site.tell(suspended, PREFETCH);
    site.wait(3600 * SECOND);
    site.settle(suspended, &offers[..2], &Verdict::Ack);
    let settled = Answer::Settled { lapsed: Vec::new() };
    assert_eq!(site.answers(suspended), [Answer::Claimed(2), Answer::Reset, settled]);
    site.tell(suspended, Request::Resume);
    assert_eq!((site.findings(), site.received(suspended)), (Vec::new(), Vec::new()));
}

#[test]
fn only_a_lone_message_for_a_waiting_application_needs_no_claim() {
    let is_claim_needed = |says_waiting: bool, pause, count| {
        let mut site = Site::new(QueueSettings::default());
        let client = site.join("q", None, Vec::new(), View::default());
        site.tell(client, PREFETCH);
        if says_waiting {
            site.tell(client, Request::Waiting);
        }
        site.wait(pause);
        site.send_numbers(count, count, &Options::default());
        site.send_numbers(1, 1, &Options::default());
        Vec::from_iter(site.answers(client).iter().map(|answer| matches!(answer, Answer::Offered(_))))
    };
    assert_eq!(is_claim_needed(true, SECOND / 1000, 1), [false, true]);
    assert_eq!(is_claim_needed(true, SECOND / 1000, 2), [true, true]);
    assert_eq!(is_claim_needed(true, SECOND, 1), [true, true]);
    assert_eq!(is_claim_needed(false, SECOND / 1000, 1), [true, true]);
}

#[test]
fn slow_consumer_that_claims_keeps_its_offers() {
    let (mut site, slow) = with_ten_offers();
    for offer in site.received(slow) {
        site.tell(slow, Request::Claim(1));
        site.wait(4 * SECOND);
        site.settle(slow, &[offer], &Verdict::Ack);
        assert_eq!(site.answers(slow), [Answer::Claimed(1), Answer::Settled { lapsed: Vec::new() }]);
    }
}

#[test]
fn unclaimed_offers_do_not_count_as_attempts() {
    let (mut site, client) = with_ten_offers();
    site.tell(client, Request::Claim(1));
    site.feed(Input::ClientGone(client));
    let next = site.consume(100, None);
    site.wait(2 * SECOND);
    let attempts: Vec<_> = site.received(next).iter().map(|(lease, _)| lease.attempt()).collect();
    assert_eq!(attempts, [2, 1, 1, 1, 1, 1, 1, 1, 1, 1]);
}

#[test]
fn stalled_client_without_offers_keeps_prefetch_and_is_reported() {
    let mut site = Site::new(QueueSettings::default());
    site.send_numbers(10, 10, &Options::default());
    site.consume(100, None);
    site.wait(30 * SECOND);
    assert!(site.findings().is_empty());
    site.wait(40 * SECOND);
    assert_eq!((site.findings(), site.ready("q")), (vec!["consumer-stalled".into()], 0));
}
