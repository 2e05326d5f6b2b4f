//! Small inputs that could make a site use much memory, or do or send much in return.

use waypost_mcl::Refusal;
use waypost_mcl::access::Revocation;
use waypost_mcl::limits::{BODY, WAITING_BYTES};

use super::*;
use crate::model::{CloseReason, RevocationSync};

/// Gives the victim a best-effort frame. Returns the frame's buffer, so that a test can see whether it is still shared.
fn send_best_effort(victim: &mut Victim, to: &str, (run, body): (MessageRun, Bytes)) -> Bytes {
    let headers = vec![(signed(&header(to, 0, Kind::BestEffort(run))), HopHeader::default())];
    let frame = wire::encode(&Frame::BestEffort { headers, body });
    victim.feed(Input::Frame(LinkId::new(Victim::LINK), frame.clone()));
    frame
}

#[test]
fn waiting_best_effort_does_not_pin_its_frame() {
    let mut victim = Victim::new(|_| {});
    let request = StoredMessage { reply_to: Some(waypost_mcl::ReplyTo::Caller), ..message(BODY) };
    let queued = send_best_effort(&mut victim, "q@victim", pack(0, &[message(1), request]));
    send_best_effort(&mut victim, "q@victim", pack(0, &[message(2)]));
    assert_eq!(victim.core.status().queues[0].ready, 2);
    assert!(queued.is_unique());

    let (run, body) = pack(0, &[message(1)]);
    let onward =
        ParcelHeader { from: "far".parse().unwrap(), ..header("q@liar", 0, Kind::BestEffort(run.clone())) };
    // These parcels have made too many hops and are dropped, so they only pad the frame.
    let mut headers = vec![(signed(&onward), HopHeader { hops: u32::MAX, ..HopHeader::default() }); 100];
    headers.push((signed(&onward), HopHeader::default()));
    let carried = wire::encode(&Frame::BestEffort { headers, body });
    victim.feed(Input::Frame(LinkId::new(Victim::LINK), carried.clone()));
    assert!(carried.is_unique());
}

#[test]
fn shared_body_is_decoded_once() {
    let (mut victim, (run, body)) = (Victim::new(|_| {}), pack(0, &[message(1)]));
    let mut open = |run: &MessageRun| victim.core.tx.store.open_body(&body, run);
    assert!(Rc::ptr_eq(&open(&run).unwrap(), &open(&run).unwrap()));
    assert!(open(&MessageRun { count: 2, ..run }).is_none());
}

#[test]
fn neighbour_that_does_not_read_is_disconnected() {
    let revocation =
        Revocation { name: "old".parse().unwrap(), below: 1, replaced: false, spared: Vec::new() };
    let statement = [&wire::encode(&revocation)[..], &vec![0; 1 << 20]].concat();
    let mut victim = Victim::new(|settings| settings.papers.push(statement.into()));
    (0..1024).for_each(|_| victim.hear(&Frame::Membership(RevocationSync::Held(Vec::new()))));
    let outputs = victim.settle();
    let large = outputs.iter().filter(|it| matches!(it, Output::Frame(_, frame) if frame.len() > 1 << 20));
    assert!((30..=32).contains(&large.count()));
    assert!(outputs.iter().any(|it| matches!(it, Output::CloseLink(_, CloseReason::Violation(_)))));
}

#[test]
fn client_waiting_bytes_are_limited_across_queues() {
    let mut victim = Victim::new(|_| {});
    let content = message(BODY).content;
    let answers = (0..40).map(|queue| victim.send(&format!("q{queue}@away"), content.clone()));
    let answers: Vec<_> = answers.collect();
    let waiting = answers.iter().filter(|it| matches!(it, Some(Answer::Notice(_)))).count();
    assert_eq!(waiting, WAITING_BYTES / BODY - 1);
    assert!(matches!(answers.last(), Some(Some(Answer::Refused(Refusal::Full(_))))));
}

#[test]
fn some_queues_are_reserved_for_local_clients() {
    let mut victim = Victim::new(|settings| settings.limits.queues = 20);
    let (run, body) = pack(0, &[message(1)]);
    for index in 0..30 {
        victim.offer(&header(&format!("a{index}@victim"), index, Kind::Messages(run.clone())), &body);
        send_best_effort(&mut victim, &format!("b{index}@victim"), (run.clone(), body.clone()));
    }
    assert_eq!(victim.rows(Table::Queues), 18);
    assert_eq!(["c", "d", "e"].map(|queue| victim.accepts(queue)), [true, true, false]);
}

#[test]
fn parcel_warnings_are_rate_limited() {
    let mut victim = Victim::new(|_| {});
    let (run, body) = pack(0, &[message(1)]);
    let bad = header("q@victim", 0, Kind::Messages(MessageRun { count: 2, ..run }));
    assert!((0..100).all(|_| victim.offer(&bad, &body)) && !victim.core.tx.may_warn());
    victim.now += Duration::from_secs(60);
    victim.settle();
    assert!(victim.core.tx.may_warn());
}
