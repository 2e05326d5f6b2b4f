//! Who pays when a consumer or its agent dies.

use waypost_mcl::Options;
use waypost_mcl::protocol::{Request, Verdict, View};

use super::{SECOND, Site, number, numbers};
use crate::core::{Input, QueueSettings, Retention};

const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Death {
    Consumer,
    Agent,
    /// The consumer has timed leases, which lapse.
    TimedConsumer,
}

/// Has consumers work through 300 messages, of which number 100 kills them. Returns how often it did.
fn survive_poison(settings: QueueSettings, death: Death, prefetch: u32, acks_get_out: bool) -> u32 {
    let mut site = Site::new(settings);
    site.send_numbers(300, 64, &Options::default());
    let (mut done, mut deaths, mut seen) = (Vec::new(), 0, [false; 300]);
    'life: loop {
        let client = site.consume(prefetch, (death == Death::TimedConsumer).then_some(HOUR));
        loop {
            let messages = site.received(client);
            if messages.is_empty() {
                break 'life;
            }
            let poison = messages.iter().position(|message| number(message) == 100);
            for message in &messages[..poison.map_or(messages.len(), |at| at + 1)] {
                let was_seen = std::mem::replace(&mut seen[number(message)], true);
                assert!(!was_seen || message.0.attempt() > 1, "a repeat must show");
            }
            let acked = &messages[..poison.map_or(messages.len(), |at| if acks_get_out { at } else { 0 })];
            site.settle(client, acked, &Verdict::Ack);
            done.extend(numbers(acked));
            if poison.is_some() {
                break;
            }
            site.tell(client, Request::Credit { messages: acked.len() as u32, bytes: 0 });
        }
        deaths += 1;
        match death {
            Death::Agent => site.crash(),
            _ => site.feed(Input::ClientGone(client)),
        }
        site.wait(if death == Death::TimedConsumer { HOUR } else { SECOND });
    }
    assert_eq!((done, site.dead()), ((0..300).filter(|&number| number != 100).collect(), 1), "{death:?}");
    deaths
}

fn attempts(max: u32) -> QueueSettings {
    QueueSettings { max_attempts: Some(max), ..QueueSettings::default() }
}

#[test]
fn a_poison_message_dies_alone_after_max_attempts() {
    let stream =
        QueueSettings { retention: Some(Retention { time: None, bytes: Some(1 << 20) }), ..attempts(3) };
    for settings in [attempts(3), stream] {
        for death in [Death::Consumer, Death::Agent, Death::TimedConsumer] {
            assert_eq!(survive_poison(settings.clone(), death, 1, true), 3, "{death:?}");
            // An agent that is killed cannot tell which of the prefetched messages was the first.
            let unblamed = u32::from(death == Death::Agent);
            assert_eq!(survive_poison(settings.clone(), death, 1000, true), 3 + unblamed, "{death:?}");
        }
    }
}

#[test]
fn messages_whose_acknowledgements_die_with_the_consumer_are_not_taken_for_poison() {
    for max in [1, 2, 25] {
        for death in [Death::Consumer, Death::Agent, Death::TimedConsumer] {
            let deaths = survive_poison(attempts(max), death, 1000, false);
            assert!((max..=max + 7).contains(&deaths), "{death:?}: {deaths} deaths for {max} attempts");
        }
    }
}

#[test]
fn a_consumer_that_gathers_messages_before_it_settles_any_gets_them_after_a_trial() {
    let mut site = Site::new(attempts(3));
    site.send_numbers(100, 64, &Options::default());
    let first = site.consume(100, None);
    site.feed(Input::ClientGone(first));

    let second = site.consume(100, None);
    assert_eq!(numbers(&site.received(second)), [0]);
    site.wait(2 * SECOND);
    assert_eq!(numbers(&site.received(second)), Vec::from_iter(1..100));
}

#[test]
fn leases_that_a_live_consumer_lets_lapse_end_as_dead_letters_one_by_one() {
    let mut site = Site::new(attempts(2));
    site.send_numbers(5, 1, &Options::default());
    site.consume(1000, Some(SECOND * 10));
    site.wait(SECOND * 25);
    assert_eq!(site.dead(), 1);
    site.wait(SECOND * 200);
    assert_eq!(site.dead(), 5);
}

#[test]
fn deliveries_that_were_only_prefetched_leave_a_message_all_its_attempts() {
    let mut site = Site::new(attempts(3));
    site.send_numbers(2, 2, &Options::default());
    let mut holding = Vec::new();
    for _ in 0..10 {
        let client = site.join("q", None, holding.clone(), View::default());
        site.tell(client, Request::Credit { messages: 2, bytes: u32::MAX });
        holding.extend(site.received(client).into_iter().filter(|it| number(it) == 0).map(|it| it.0));
        site.crash();
    }
    let client = site.join("q", None, holding, View::default());
    for attempt in 11..14 {
        site.tell(client, Request::Credit { messages: 1, bytes: u32::MAX });
        let messages = site.received(client);
        assert_eq!((numbers(&messages), messages[0].0.attempt(), site.dead()), (vec![1], attempt, 0));
        site.settle(client, &messages, &Verdict::Retry);
    }
    assert_eq!(site.dead(), 1);
}

#[test]
fn an_interrupted_attempt_shows_as_a_repeat_and_is_no_failure() {
    let mut site = Site::new(attempts(1));
    site.send_numbers(1, 1, &Options::default());
    let client = site.consume(0, None);
    for attempt in 1..5 {
        site.tell(client, Request::Credit { messages: 1, bytes: u32::MAX });
        let messages = site.received(client);
        assert_eq!((messages[0].0.attempt(), site.dead()), (attempt, 0));
        let fail = Verdict::Fail { reason: "no stock".into(), keeps_place: true };
        site.settle(client, &messages, if attempt < 4 { &Verdict::Interrupt } else { &fail });
    }
    assert_eq!(site.dead(), 1);
}

#[test]
fn a_message_keeps_its_attempts_when_its_queue_becomes_an_alias() {
    let mut site = Site::new(attempts(3));
    site.send_numbers(1, 1, &Options::default());
    let client = site.consume(1, None);
    site.feed(Input::ClientGone(client));
    let mut settings = site.core.cx.settings.clone();
    settings.queues.clear();
    settings.aliases.insert("q".parse().unwrap(), "new".parse().unwrap());
    site.feed(Input::Reconfigure(Box::new(settings)));

    let client = site.consume(1, None);
    assert_eq!(site.received(client)[0].0.attempt(), 2);
}
