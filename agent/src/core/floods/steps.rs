//! Bulk work is linear, and comes in steps between which the agent serves others.

use waypost_mcl::access::Revocation;
use waypost_mcl::protocol::Tend;
use waypost_mcl::{ReplyTo, Subscription};

use super::*;
use crate::core::editions::{Retained, Stamp};
use crate::core::parcel::{Receipt, Remarks};

const STEP: u64 = 256;

/// Sets up a backlog of so many items, and does what starts the work on it.
type Scenario = fn(&mut Victim, u64);

/// Runs a scenario until `is_done`. Returns all the work that followed its start, and the most in one poll.
fn measure(items: u64, scenario: Scenario, is_done: fn(&Victim) -> bool) -> (u64, u64) {
    let mut victim = Victim::new(|settings| {
        (settings.max_bytes, settings.limits.step_work, settings.limits.parcel_bytes) = (1 << 30, STEP, 100);
    });
    scenario(&mut victim, items);
    assert!(!is_done(&victim));
    let (began, mut largest) = (victim.core.cx.store.work(), 0);
    while !is_done(&victim) {
        let before = victim.core.cx.store.work();
        match victim.core.poll_output(victim.now).unwrap() {
            Some(Output::Write(batch)) => {
                victim.disk.apply(&batch);
                victim.feed(Input::Committed);
            }
            Some(_) => {}
            None => victim.now = victim.core.next_wakeup(),
        }
        largest = largest.max(victim.core.cx.store.work() - before);
        assert!(victim.now < Duration::from_secs(30), "the work does not end");
    }
    (victim.core.cx.store.work() - began, largest)
}

#[track_caller]
fn is_linear_and_in_steps(scenario: Scenario, is_done: fn(&Victim) -> bool) {
    let [(small, _), (large, largest)] = [600, 2400].map(|items| measure(items, scenario, is_done));
    assert!(large < 5 * small, "four times the items took {large} for {small}");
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

/// Hands the core a parcel with no body, and does not poll it.
fn tell(victim: &mut Victim, label: &Label) {
    let transfer = Transfer { track: Default::default(), slot: Slot::of(&label.kind) };
    victim.hear(&Frame::Parcels {
        labels: vec![(transfer, signed(label), Journey::default())],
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
    is_linear_and_in_steps(expiring, |victim| victim.core.status().outbox == 0);
}

#[test]
fn a_relay_lets_go_of_a_backlog() {
    let released: Scenario = |victim, items| {
        for first in 0..items {
            let (run, body) = pack(first, &[letter(1)]);
            victim.offer(&label("q@away", 0, Kind::Messages(run)), &body);
        }
        tell(victim, &label("q@victim", 0, Kind::Probe(Probe { releases: true, ..Probe::of_floor(items) })));
    };
    is_linear_and_in_steps(released, |victim| victim.core.status().in_transit == 0);
}

#[test]
fn the_requests_to_a_revoked_site_fail() {
    let revoked: Scenario = |victim, items| {
        send(victim, "q@liar", items, &requests());
        let revocation =
            Revocation { name: "liar".parse().unwrap(), below: 1, replaced: false, spared: Vec::new() };
        victim.core.cx.enrol(&wire::encode(&revocation));
        victim.feed(Input::Wire(LinkId::new(Victim::LINK), 0));
    };
    is_linear_and_in_steps(revoked, |victim| victim.core.status().outbox == 0);
}

#[test]
fn lost_messages_are_looked_up() {
    let lost: Scenario = |victim, items| {
        send(victim, "q@liar", items, &requests());
        let lane = LaneId { epoch: victim.core.epoch(), index: 1 };
        let receipt = |serial, lost| {
            let (void, held, remarks) = (Vec::new(), Vec::new(), Remarks { lost, ..Remarks::default() });
            let receipt = Receipt {
                epoch: lane.epoch,
                serial,
                next: items,
                void,
                held,
                stuck: None,
                echo: None,
                remarks,
            };
            Label { lane, ..label("q@victim", 0, Kind::Receipt(receipt)) }
        };
        tell(victim, &receipt(1, Vec::new()));
        while victim.core.cx.room.used() > 0 {
            victim.settle();
            victim.now += Duration::from_millis(1);
        }
        tell(victim, &receipt(2, Vec::from_iter(std::iter::once(0..items))));
    };
    let has_marked_all = |victim: &Victim| {
        let loss = victim.core.cx.losses.all().next().unwrap();
        loss.ids.last().is_some_and(|[_, last]| last.counter() == loss.messages)
    };
    is_linear_and_in_steps(lost, has_marked_all);
}

#[test]
fn the_values_of_an_ended_subscription_are_forgotten() {
    let unsubscribed: Scenario = |victim, items| {
        let everything = Subscription::new("q".parse().unwrap(), "#".parse().unwrap(), None);
        victim.ask(Request::Tend(Tend::Subscribe(everything.clone())));
        for index in 0..items {
            let retained =
                Some(Retained { stamp: Stamp::next(&mut victim.core.cx).unwrap(), replayed: false });
            let (run, body) =
                pack(index, &[Letter { topic: format!("t{index}").parse().ok(), retained, ..letter(1) }]);
            victim.offer(&label("q@victim", 0, Kind::Messages(run)), &body);
        }
        let request = Request::Tend(Tend::Unsubscribe(everything));
        victim.feed(Input::Request(ClientId::new(Victim::CLIENT), RequestId(u64::MAX), request));
    };
    is_linear_and_in_steps(unsubscribed, |victim| victim.core.cx.retained.values == 0);
}
