//! Tests that the ledger detects the faults that it claims to detect.
//!
//! Each test runs one script twice. The first run is unaltered, and the ledger must find nothing. In the second,
//! requests or answers are altered between application and agent so that the agent appears to have a fault, and the
//! ledger must report that fault.

use std::time::Duration;

use waypost_core::{Input, QueueSettings};
use waypost_mcl::protocol::{Admin, Answer, Batch, Request, Verdict};
use waypost_mcl::{Cancelled, Due, Failure, Options, Priority, Refusal, ReplyTo};

use super::{Backup, Behaviour, Command, Cut, Line, LinkNo, LinkSpec, Node, SendSpec, SiteSpec, World};
use crate::ledger::Serial;

/// The alterations to make to each request, batch and answer.
#[derive(Clone, Copy, Default)]
pub(super) struct Tamper {
    request: Option<fn(&mut Request)>,
    batch: Option<fn(&mut Batch)>,
    answer: Option<fn(&mut Answer)>,
}

impl Tamper {
    pub(super) fn with_input(self, mut input: Input) -> Input {
        if let Input::Request(_, _, request) = &mut input {
            self.request.into_iter().for_each(|alter| alter(request));
            if let (Request::Send(batch), Some(alter)) = (request, self.batch) {
                alter(batch);
            }
        }
        input
    }

    pub(super) fn with_answer(self, mut answer: Answer) -> Answer {
        self.answer.into_iter().for_each(|alter| alter(&mut answer));
        answer
    }
}

fn requests(alter: fn(&mut Request)) -> Tamper {
    Tamper { request: Some(alter), ..Tamper::default() }
}

fn batches(alter: fn(&mut Batch)) -> Tamper {
    Tamper { batch: Some(alter), ..Tamper::default() }
}

fn answers(alter: fn(&mut Answer)) -> Tamper {
    Tamper { answer: Some(alter), ..Tamper::default() }
}

/// Two sites, `a` and `b`, with a link between them.
struct Pair {
    world: World,
    a: Node,
    b: Node,
    link: LinkNo,
}

impl Pair {
    fn new(tamper: Tamper) -> Self {
        let mut world = World { tamper, ..World::new(1) };
        world.check_priority_on_links();
        let [a, b] = ["a", "b"].map(|name| {
            let mut spec = SiteSpec::new(name.parse().unwrap());
            let jobs =
                QueueSettings { service: name == "b", max_attempts: Some(3), ..QueueSettings::default() };
            spec.settings.queues.insert("jobs".parse().unwrap(), jobs);
            world.add_site(spec)
        });
        let link = world.add_link(LinkSpec::new([a, b], 1));
        world.open(link, [Line::default(); 2]);
        world.run_for(Duration::from_secs(5));
        Self { world, a, b, link }
    }

    fn wait(&mut self, seconds: u64) {
        self.world.run_for(Duration::from_secs(seconds));
    }

    /// Sends messages from `a`, waits a second, and returns the first of them.
    fn send(&mut self, to: &str, count: usize, adjust: impl Fn(&mut Options)) -> Serial {
        let mut send_spec = SendSpec { count, ..SendSpec::plain(to.parse().unwrap()) };
        adjust(&mut send_spec.options);
        let first = self.world.send(self.a, &send_spec)[0];
        self.wait(1);
        first
    }

    fn consume(&mut self, node: Node, queue: &str, prefetch: u32) {
        self.world.consume(node, &queue.parse().unwrap(), Behaviour { prefetch, ..Behaviour::default() });
    }

    fn findings(mut self) -> Vec<String> {
        self.wait(100);
        self.world.audit();
        self.wait(20);
        let ledger = self.world.ledger();
        [
            ledger.violations().to_vec(),
            ledger.vanished(&Default::default()),
            ledger.unfinished(),
            ledger.unanswered(),
        ]
        .concat()
    }
}

#[track_caller]
fn finds(fault: &str, tamper: Tamper, script: impl Fn(&mut Pair)) {
    let [honest, tampered] = [Tamper::default(), tamper].map(|tamper| {
        let mut pair = Pair::new(tamper);
        script(&mut pair);
        pair.findings()
    });
    assert_eq!(honest, [""; 0]);
    assert!(tampered.iter().any(|finding| finding.contains(fault)), "{tampered:?}");
}

fn alter_verdicts(request: &mut Request, alter: fn(&mut Verdict)) {
    if let Request::Settle(verdicts) = request {
        verdicts.iter_mut().for_each(|(_, verdict)| alter(verdict));
    }
}

fn hide_dead_letters(answer: &mut Answer) {
    if let Answer::DeadLetters(letters, _) = answer {
        letters.clear();
    }
}

fn reverse_deliveries(answer: &mut Answer) {
    if let Answer::Delivered(messages) = answer {
        messages.reverse();
    }
}

fn fail_all(pair: &mut Pair) {
    pair.world.consume(pair.b, &"jobs".parse().unwrap(), Behaviour { failures: 1.0, ..Behaviour::default() });
    pair.send("jobs@b", 30, |_| {});
}

#[test]
fn detects_missing_dead_letter_after_origin_wipe() {
    finds("neither acknowledged nor a dead letter", answers(hide_dead_letters), |pair| {
        fail_all(pair);
        pair.world.restore(pair.a, &Backup::default());
        pair.world.start(pair.a);
    });
}

#[test]
fn detects_loss_after_late_cancel() {
    let swallow = |answer: &mut Answer| {
        if let Answer::Delivered(messages) = answer {
            messages.clear();
        }
    };
    finds("never arrived", answers(swallow), |pair| {
        pair.consume(pair.b, "orders", 0);
        let message = pair.send("orders@b", 1, |_| {});
        pair.world.command(pair.a, Command::Cancel(message));
        pair.consume(pair.b, "orders", 1);
    });
}

#[test]
fn detects_cancel_falsely_reported_too_late() {
    let deny = |answer: &mut Answer| {
        if let Answer::Cancelled(cancelled) = answer {
            *cancelled = Cancelled::TooLate;
        }
    };
    finds("never arrived", answers(deny), |pair| {
        pair.world.cut(pair.link, Cut::Announced);
        let message = pair.send("orders@b", 1, |_| {});
        pair.world.command(pair.a, Command::Cancel(message));
    });
}

#[test]
fn detects_invented_rejection() {
    let reject = |request: &mut Request| alter_verdicts(request, |it| *it = Verdict::Reject("no".into()));
    finds("unjustified reason: its consumer rejected it", requests(reject), |pair| {
        pair.send("orders@b", 1, |_| {});
    });
}

#[test]
fn detects_release_counted_as_attempt() {
    let charge = |request: &mut Request| {
        alter_verdicts(request, |verdict| {
            if *verdict == Verdict::Release {
                *verdict = Verdict::Nack;
            }
        })
    };
    finds("unjustified reason: it was not done in 3 attempts", requests(charge), fail_all);
}

#[test]
fn detects_unlimited_attempts() {
    let forgive = |request: &mut Request| {
        alter_verdicts(request, |verdict| {
            if *verdict == Verdict::Nack {
                *verdict = Verdict::Release;
            }
        })
    };
    finds("after its last attempt had failed", requests(forgive), fail_all);
}

#[test]
fn detects_unjustified_refusal() {
    let refuse = |answer: &mut Answer| {
        if let Answer::Accepted { .. } = answer {
            *answer = Answer::Refused(Refusal::Draining);
        }
    };
    for fault in ["refused m0 with an unjustified reason", "its sender was told that it never would be"] {
        finds(fault, answers(refuse), |pair| _ = pair.send("orders@b", 1, |_| {}));
    }
}

#[test]
fn detects_gap_in_pipeline() {
    finds("an earlier message of its pipeline was not", batches(|batch| batch.pipeline = None), |pair| {
        let send_spec = SendSpec { count: 6, ..SendSpec::plain("orders@b".parse().unwrap()) };
        pair.world.send_in_pipeline(pair.a, &send_spec, Some(1));
    });
}

#[test]
fn detects_delivery_before_due_date() {
    let by_age = |batch: &mut Batch| batch.options.due = Some(Due::After(Duration::from_secs(30)));
    finds("before it was due", batches(by_age), |pair| {
        pair.world.step_clock(pair.b, -20);
        pair.wait(1);
        let date = pair.world.true_date() + Duration::from_secs(30);
        pair.send("orders@b", 1, |options| options.due = Some(Due::At(date)));
    });
}

#[test]
fn detects_ttl_ignored_during_stop() {
    finds("after its time to live", batches(|batch| batch.options.ttl = None), |pair| {
        pair.consume(pair.a, "orders", 0);
        pair.send("orders@a", 1, |options| options.ttl = Some(Duration::from_secs(3)));
        pair.world.stop(pair.a);
        pair.wait(20);
        pair.world.start(pair.a);
        pair.consume(pair.a, "orders", 1);
    });
}

/// Fills a stalled queue at `a` with one low-priority message and then eight high-priority ones, and restarts its
/// consumer.
fn compete(pair: &mut Pair) {
    pair.consume(pair.a, "orders", 0);
    for (count, priority) in [(1, Priority::Low), (8, Priority::High)] {
        pair.send("orders@a", count, |options| options.priority = Some(priority));
    }
    pair.consume(pair.a, "orders", 100);
}

#[test]
fn detects_priority_ignored_in_queue() {
    finds("waited in its queue while a less urgent", answers(reverse_deliveries), compete);
}

#[test]
fn detects_starved_aged_message() {
    let most_urgent_first = |answer: &mut Answer| {
        if let Answer::Delivered(messages) = answer {
            messages.sort_by_key(|(_, message)| std::cmp::Reverse(message.priority));
        }
    };
    finds("did not get its share", answers(most_urgent_first), |pair| {
        pair.consume(pair.a, "orders", 0);
        pair.send("orders@a", 1, |options| options.priority = Some(Priority::Low));
        pair.wait(300);
        pair.send("orders@a", 8, |options| options.priority = Some(Priority::High));
        pair.consume(pair.a, "orders", 100);
    });
}

#[test]
fn detects_priority_ignored_on_link() {
    finds("waited for a link while a less urgent", batches(|batch| batch.options.priority = None), |pair| {
        pair.world.cut(pair.link, Cut::Announced);
        for priority in [Priority::Low, Priority::High] {
            pair.send("orders@b", 1, |options| options.priority = Some(priority));
        }
        pair.world.open(pair.link, [Line::default(); 2]);
    });
}

#[test]
fn detects_concurrent_leases_on_one_order_key() {
    let restore_key = |answer: &mut Answer| {
        if let Answer::Delivered(messages) = answer {
            messages.iter_mut().for_each(|(_, message)| message.order_key = Some("k".into()));
        }
    };
    let tamper = Tamper { answer: Some(restore_key), ..batches(|batch| batch.options.order_key = None) };
    finds("while another with its order key was leased", tamper, |pair| {
        pair.send("orders@b", 2, |options| options.order_key = Some("k".into()));
    });
}

#[test]
fn detects_reordered_service_messages() {
    finds("P4: m1 entered jobs@b before m0", batches(|batch| batch.messages.reverse()), |pair| {
        pair.world.cut(pair.link, Cut::Announced);
        pair.send("jobs@any", 2, |_| {});
        pair.world.open(pair.link, [Line::default(); 2]);
    });
}

#[test]
fn detects_temporary_queue_purged_early() {
    let purge = |request: &mut Request| {
        if *request == Request::Withdraw {
            *request = Request::Admin(Admin::PurgeQueue { queue: "_watch".parse().unwrap(), delete: false });
        }
    };
    finds("unjustified reason: its queue was purged", requests(purge), |pair| {
        pair.consume(pair.b, "_watch", 0);
        pair.send("_watch@b", 1, |options| options.reply_to = Some(ReplyTo::Caller));
        pair.world.withdraw(pair.b, &"_watch".parse().unwrap());
        pair.wait(2);
        pair.consume(pair.b, "_watch", 1);
    });
}

#[test]
fn detects_retry_that_loses_dead_letter() {
    let purge = |request: &mut Request| {
        if let Request::Admin(Admin::RetryDead(selection)) = request {
            *request = Request::Admin(Admin::PurgeDead(selection.clone()));
        }
    };
    finds("never arrived", requests(purge), |pair| {
        fail_all(pair);
        pair.wait(10);
        pair.consume(pair.b, "jobs", 10);
        pair.world.command(pair.b, Command::RetryDead);
    });
}

#[test]
fn detects_corrupt_large_reply() {
    let spoil = |request: &mut Request| {
        if let Request::Upload { index: 2, data, .. } = request {
            *data = vec![0; data.len()].into();
        }
    };
    finds("wrong bytes for part 2", requests(spoil), |pair| {
        let mut send_spec = SendSpec {
            part_size: Some(16),
            reply_size: 1000,
            ..SendSpec::plain("orders@b".parse().unwrap())
        };
        send_spec.options.reply_to = Some(ReplyTo::Caller);
        pair.world.send(pair.a, &send_spec);
    });
}

#[test]
fn detects_missing_outcome_from_one_queue() {
    let only_b = |batch: &mut Batch| batch.to = "orders@b".parse().unwrap();
    finds("got no outcome", batches(only_b), |pair| {
        pair.send("orders@a,b", 1, |it| it.reply_to = Some(ReplyTo::Queue("answers@a".parse().unwrap())));
    });
}

#[test]
fn detects_invented_revocation() {
    let blame = |answer: &mut Answer| {
        if let Answer::DeadLetters(letters, _) = answer {
            letters.iter_mut().for_each(|letter| letter.failure = Failure::Revoked);
        }
    };
    finds("unjustified reason: its site's key was revoked", answers(blame), fail_all);
}
