//! Checks that bulk work takes linear time, and is done in bounded steps so that the agent can serve others meanwhile.

use waypost_mcl::access::Revocation;
use waypost_mcl::protocol::Admin;
use waypost_mcl::{ReplyTo, Subscription};

use super::*;
use crate::model::{Receipt, ReceiptExtension, Retained, Version};
use crate::state::retained;

/// The work that one step may do.
const STEP: u64 = 256;

/// Builds a backlog of so many items, and triggers the bulk work on it.
type Scenario = fn(&mut Victim, u64);

/// Runs a scenario until `is_done`. Returns the total work after the trigger, and the most work in one poll.
fn measure(items: u64, scenario: Scenario, is_done: fn(&Victim) -> bool) -> (u64, u64) {
    let mut victim = Victim::new(|settings| {
        (settings.max_bytes, settings.limits.step_work, settings.limits.parcel_bytes) = (1 << 30, STEP, 100);
    });
    scenario(&mut victim, items);
    assert!(!is_done(&victim));
    let (began, mut largest) = (victim.core.tx.store.work(), 0);
    while !is_done(&victim) {
        let before = victim.core.tx.store.work();
        match victim.core.poll_output(victim.now).unwrap() {
            Some(Output::Write(batch)) => {
                victim.disk.apply(&batch);
                victim.feed(Input::Committed);
            }
            Some(_) => {}
            None => victim.now = victim.core.next_wakeup(),
        }
        largest = largest.max(victim.core.tx.store.work() - before);
        assert!(victim.now < Duration::from_secs(30), "the work does not end");
    }
    (victim.core.tx.store.work() - began, largest)
}

#[track_caller]
fn assert_linear_and_in_steps(scenario: Scenario, is_done: fn(&Victim) -> bool) {
    let [(small, _), (large, largest)] = [600, 2400].map(|items| measure(items, scenario, is_done));
    assert!(large < 5 * small, "four times the items raised the work from {small} to {large}");
    assert!(largest < 8 * STEP && largest < large / 4, "one poll took {largest} of {large}");
}

fn send(victim: &mut Victim, to: &str, items: u64, options: &Options) {
    for _ in 0..items / 100 {
        let (to, options, messages) =
            (to.parse().unwrap(), options.clone(), vec![Content::new("x".repeat(20)); 100]);
        victim.ask(Request::Send(Batch { to, options, pipeline: None, messages, dedup_ids: Vec::new() }));
    }
}

fn requests() -> Options {
    let mut options = Options::default();
    options.reply_to = Some(ReplyTo::Caller);
    options
}

/// Gives the core a parcel with no body, without polling for outputs.
fn send_control(victim: &mut Victim, header: &ParcelHeader) {
    let transfer = Transfer { queue: Default::default(), slot: Slot::of(&header.kind) };
    victim.hear(&Frame::Parcels {
        headers: vec![(transfer, signed(header), HopHeader::default())],
        body: Bytes::new(),
    });
}

#[test]
fn messages_expire_at_their_origin() {
    let expiring: Scenario = |victim, items| {
        let mut options = Options::default();
        options.ttl = Some(Duration::from_secs(1));
        send(victim, "q@any", items, &options);
    };
    assert_linear_and_in_steps(expiring, |victim| victim.core.status().outbox == 0);
}

#[test]
fn relay_releases_a_backlog() {
    let released: Scenario = |victim, items| {
        for first in 0..items {
            let (run, body) = pack(first, &[message(1)]);
            victim.offer(&header("q@away", 0, Kind::Messages(run)), &body);
        }
        send_control(
            victim,
            &header("q@victim", 0, Kind::Probe(Probe { releases: true, ..Probe::of_floor(items) })),
        );
    };
    assert_linear_and_in_steps(released, |victim| victim.core.status().in_transit == 0);
}

#[test]
fn requests_to_a_revoked_site_fail() {
    let revoked: Scenario = |victim, items| {
        send(victim, "q@liar", items, &requests());
        let revocation =
            Revocation { name: "liar".parse().unwrap(), below: 1, replaced: false, spared: Vec::new() };
        victim.core.mesh.enrol(&mut victim.core.tx.store, &wire::encode(&revocation));
        victim.feed(Input::Wire(LinkId::new(Victim::LINK), 0));
    };
    assert_linear_and_in_steps(revoked, |victim| victim.core.status().outbox == 0);
}

#[test]
fn lost_messages_are_looked_up() {
    let lost: Scenario = |victim, items| {
        send(victim, "q@liar", items, &requests());
        let lane = LaneId { epoch: victim.core.epoch(), index: 1 };
        let receipt = |serial, lost| {
            let extension = ReceiptExtension { lost, ..ReceiptExtension::default() };
            let receipt = Receipt { next: items, extension, ..Receipt::empty(lane.epoch, serial) };
            ParcelHeader { lane, ..header("q@victim", 0, Kind::Receipt(receipt)) }
        };
        send_control(victim, &receipt(1, Vec::new()));
        while victim.core.tx.quota.used() > 0 {
            victim.settle();
            victim.now += Duration::from_millis(1);
        }
        send_control(victim, &receipt(2, Vec::from_iter(std::iter::once(0..items))));
    };
    let has_marked_all = |victim: &Victim| {
        let loss = &victim.core.status().losses[0];
        loss.ids.last().is_some_and(|[_, last]| last.counter() == loss.messages)
    };
    assert_linear_and_in_steps(lost, has_marked_all);
}

#[test]
fn unsubscribing_deletes_retained_values() {
    let unsubscribed: Scenario = |victim, items| {
        let everything = Subscription::new("q".parse().unwrap(), "#".parse().unwrap(), None);
        victim.ask(Request::Admin(Admin::Subscribe(everything.clone())));
        for index in 0..items {
            let retained =
                Some(Retained { version: Version::next(&mut victim.core.tx).unwrap(), replayed: false });
            let (run, body) = pack(
                index,
                &[StoredMessage { topic: format!("t{index}").parse().ok(), retained, ..message(1) }],
            );
            victim.offer(&header("q@victim", 0, Kind::Messages(run)), &body);
        }
        let request = Request::Admin(Admin::Unsubscribe(everything));
        victim.feed(Input::Request(ClientId::new(Victim::CLIENT), RequestId(u64::MAX), request));
    };
    assert_linear_and_in_steps(unsubscribed, |victim| {
        retained::totals(&victim.core.tx.store).unwrap().values == 0
    });
}
