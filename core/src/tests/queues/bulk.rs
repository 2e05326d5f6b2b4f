//! Bulk operations and timers do work in proportion to their messages, and in steps of bounded size.

use waypost_config::settings::{Limits, QueueSettings, Retention, Settings};
use waypost_mcl::limits::{BATCH, BODY};
use waypost_mcl::protocol::{Admin, Request, Verdict, View};
use waypost_mcl::{Content, Due, MessageId, Offset, Options, Recipients, Subscription};

use super::*;
use crate::model::Input;
use crate::state_machine::Core;
use crate::store::Table;

/// Enough messages for many steps.
const MANY: usize = 20 * BATCH;

/// Runs `operation`, and checks that it does at most `each` units of work for each of `messages`, in bounded steps.
#[track_caller]
fn bounded<T>(site: &mut Site, (each, messages): (u64, usize), operation: impl FnOnce(&mut Site) -> T) -> T {
    site.work = Work::default();
    let result = operation(site);
    let Work { total, longest_step } = site.work;
    assert!(total <= each * messages as u64, "{total} units of work for {messages} messages");
    // A step ends after the run in which its work is used up, and one call may give two tasks a step.
    assert!(longest_step <= 4 * Limits::default().step_work, "{longest_step} units of work in one step");
    result
}

/// A site with [`MANY`] messages in `q`, sent with the options that `change` sets.
fn backlog(in_each_run: usize, change: impl FnOnce(&mut Options)) -> Site {
    let (mut site, mut options) = (Site::new(QueueSettings::default()), Options::default());
    change(&mut options);
    site.send_numbers(MANY, in_each_run, &options);
    site
}

fn reload(site: &mut Site, change: impl FnOnce(&mut Settings)) {
    let mut settings = site.core.tx.settings.clone();
    change(&mut settings);
    site.feed(Input::Reconfigure(Box::new(settings)));
}

fn purge(queue: &str) -> Admin {
    Admin::PurgeQueue { queue: queue.parse().unwrap(), delete: true }
}

fn stream() -> QueueSettings {
    QueueSettings {
        retention: Some(Retention { time: Some(3600 * SECOND), bytes: None }),
        ..Default::default()
    }
}

#[test]
fn delayed_messages_become_due() {
    for key in [None, Some("key".to_owned())] {
        let mut site = backlog(BATCH, |it| (it.due, it.order_key) = (Some(Due::After(3 * SECOND)), key));
        bounded(&mut site, (2, MANY), |site| site.wait(4 * SECOND));
        assert_eq!(site.ready("q"), MANY as u64);
    }
}

#[test]
fn cancelling_delayed_messages_leaves_the_rest_due() {
    let (mut site, mut options) = (Site::new(QueueSettings::default()), Options::default());
    options.due = Some(Due::After(3 * SECOND));
    site.send_numbers(6, 6, &options);
    for counter in [3, 1, 2] {
        let id = MessageId::new("hq".parse().unwrap(), site.core.epoch(), counter);
        site.ask(operator(), Request::Cancel(id));
    }
    let client = site.consume(10, None);
    site.wait(2 * SECOND);
    assert!(site.received(client).is_empty());
    site.wait(2 * SECOND);
    assert_eq!(numbers(&site.received(client)), [3, 4, 5]);
}

#[test]
fn messages_expire() {
    let mut site = backlog(BATCH, |it| it.ttl = Some(3 * SECOND));
    bounded(&mut site, (30, MANY), |site| site.wait(4 * SECOND));
    assert_eq!(site.dead(), MANY as u64);
}

#[test]
fn timed_leases_lapse() {
    let mut site = backlog(BATCH, |_| {});
    bounded(&mut site, (3, MANY), |site| site.consume(MANY as u32, Some(3 * SECOND)));
    bounded(&mut site, (4, MANY), |site| site.wait(4 * SECOND));
    assert_eq!(site.ready("q"), MANY as u64);
}

#[test]
fn reconnected_client_reclaims_many_leases() {
    let mut site = backlog(1, |_| {});
    let client = bounded(&mut site, (6, MANY), |site| site.consume(MANY as u32, None));
    let mut leases: Vec<_> = site.received(client).into_iter().map(|(lease, _)| lease).collect();
    bounded(&mut site, (2, MANY), |site| site.feed(Input::ClientGone(client)));
    assert_eq!(site.ready("q"), MANY as u64);

    leases.pop();
    let client = bounded(&mut site, (2, MANY), |site| site.join("q", None, leases, View::default()));
    site.tell(client, Request::Credit { messages: 10, bytes: u32::MAX });
    assert_eq!(numbers(&site.received(client)), [MANY - 1]);
}

#[test]
fn long_order_key_chain_is_purged() {
    let mut site = backlog(BATCH, |it| it.order_key = Some("key".into()));
    assert_eq!(bounded(&mut site, (35, MANY), |site| site.admin(&purge("q"))), MANY as u64);
}

#[test]
fn big_bodies_are_acked_unread_and_purged_in_steps() {
    let mut site = Site::new(QueueSettings::default());
    site.send(&"q".parse().unwrap(), &Options::default(), [&[Content::new(vec![0; BODY])][..]; 100]);
    let client = site.consume(40, None);
    let messages = site.received(client);
    bounded(&mut site, (20, 40), |site| site.settle(client, &messages, &Verdict::Ack));
    assert_eq!(bounded(&mut site, (2100, 60), |site| site.admin(&purge("q"))), 60);
    assert_eq!(site.core.tx.quota.used(), 0);
}

#[test]
fn reload_with_lower_limit_drops_oldest() {
    let mut site = backlog(BATCH, |_| {});
    let small = QueueSettings { max_messages: Some(3), drops_oldest: true, ..QueueSettings::default() };
    bounded(&mut site, (20, MANY), |site| {
        reload(site, |it| it.queues = [("q".parse().unwrap(), small)].into())
    });
    let client = site.consume(10, None);
    assert_eq!(numbers(&site.received(client)), [MANY - 3, MANY - 2, MANY - 1]);
}

#[test]
fn renamed_queue_with_gaps_is_handed_over() {
    let mut site = backlog(BATCH, |_| {});
    let client = site.consume(MANY as u32, None);
    let even: Vec<_> = site.received(client).into_iter().step_by(2).collect();
    site.settle(client, &even, &Verdict::Ack);
    let rename = |settings: &mut Settings| {
        settings.queues.clear();
        settings.aliases.insert("q".parse().unwrap(), "new".parse().unwrap());
    };
    bounded(&mut site, (5, MANY), |site| reload(site, rename));
    assert_eq!(site.ready("new"), MANY as u64 / 2);
}

#[test]
fn consumer_finds_message_behind_delayed_backlog() {
    let mut site = backlog(1, |it| it.due = Some(Due::After(3600 * SECOND)));
    site.send_numbers(1, 1, &Options::default());
    let client = bounded(&mut site, (2, MANY), |site| site.consume(1, None));
    assert_eq!(numbers(&site.received(client)), [0]);

    let view = View { filter: Some("body < 0".into()), peek: None };
    let client = site.join("q", None, Vec::new(), view);
    bounded(&mut site, (2, MANY), |site| site.tell(client, Request::Credit { messages: 1, bytes: 100 }));
}

#[test]
fn group_is_rewound_and_stream_is_trimmed() {
    let mut site = Site::new(stream());
    site.send_numbers(MANY, 2, &Options::default());
    let client = bounded(&mut site, (10, MANY), |site| site.consume(MANY as u32, None));
    assert_eq!(site.received(client).len(), MANY);
    let rewind = Admin::OpenQueue { queue: "q".parse().unwrap(), offset: Some(Offset::Start) };
    bounded(&mut site, (5, MANY), |site| site.admin(&rewind));
    bounded(&mut site, (5, MANY), |site| site.wait(3601 * SECOND));
    assert_eq!(site.core.tx.quota.used(), 0);
}

#[test]
fn costly_filter_ends_turn_early() {
    let mut site = Site::new(QueueSettings::default());
    let messages = vec![Content::from(format!("\"{}\"", "a".repeat(1000))); 30];
    site.send(&"q".parse().unwrap(), &Options::default(), [&messages[..]]);
    let view = View { filter: Some(format!("body LIKE '%{}b'", "a".repeat(500))), peek: None };
    let client = site.join("q", None, Vec::new(), view);
    site.give(Input::Request(client, CONSUMER, Request::Credit { messages: 1, bytes: 100 }));
    site.step(Core::poll_output).unwrap();
    assert!(site.core.broker.mailboxes.queues.is_searching(&"q".parse().unwrap()));

    site.wait(SECOND);
    assert_eq!((site.ready("q"), site.findings()), (30, vec!["filter-unjudged".into()]));
}

#[test]
fn publication_to_many_queues_takes_space_once() {
    let mut site = Site::new(stream());
    reload(&mut site, |settings| settings.max_bytes = 8 * BODY as u64);
    let queues: Vec<_> = (1..90).map(|number| format!("s{number}")).chain(["q".into()]).collect();
    for queue in &queues {
        let subscription = Subscription::new(queue.parse().unwrap(), "news".parse().unwrap(), None);
        site.admin(&Admin::Subscribe(subscription));
    }
    let news = Recipients::Subscribers("news".parse().unwrap());
    site.send(&news, &Options::default(), [&[Content::new(vec![0; BODY])][..]; 2]);
    assert!(queues.iter().all(|queue| site.ready(queue) == 2));
    let used = site.core.tx.quota.used();
    assert!((2 * BODY as u64..3 * BODY as u64).contains(&used), "{used}");
    site.crash();
    assert_eq!(site.core.tx.quota.used(), used);

    for queue in &queues {
        assert!(site.core.tx.quota.used() > 2 * BODY as u64);
        site.admin(&purge(queue));
    }
    assert_eq!(site.core.tx.quota.used(), 0);
    assert!(site.disk.rows().iter().all(|(key, _)| key[0] != Table::Sharers as u8));
}
