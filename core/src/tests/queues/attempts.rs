//! Which messages are charged with a failed attempt when a consumer or its agent dies.

use waypost_config::settings::{QueueSettings, Retention};
use waypost_mcl::Options;
use waypost_mcl::protocol::{Request, Verdict, View};

use super::*;
use crate::model::Input;

const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

/// What a poison message kills.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Death {
    Consumer,
    Agent,
    /// The consumer has timed leases, which lapse.
    TimedConsumer,
}

/// Runs consumers through 300 messages, of which number 100 is poison. Returns how many deaths it caused. With
/// `acks_get_out`, the acknowledgements of the earlier messages in a batch reach the agent before each death.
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
                assert!(
                    !was_seen || message.0.attempt() > 1,
                    "a repeated delivery has a higher attempt number"
                );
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
fn only_the_poison_message_becomes_a_dead_letter() {
    let stream =
        QueueSettings { retention: Some(Retention { time: None, bytes: Some(1 << 20) }), ..attempts(3) };
    for settings in [attempts(3), stream] {
        for death in [Death::Consumer, Death::Agent, Death::TimedConsumer] {
            assert_eq!(survive_poison(settings.clone(), death, 1, true), 3, "{death:?}");
            // After a crash, the agent cannot tell which of the prefetched messages was the oldest lease.
            let unblamed = u32::from(death == Death::Agent);
            assert_eq!(survive_poison(settings.clone(), death, 1000, true), 3 + unblamed, "{death:?}");
        }
    }
}

#[test]
fn lost_acks_do_not_make_messages_poison() {
    for max in [1, 2, 25] {
        for death in [Death::Consumer, Death::Agent, Death::TimedConsumer] {
            let deaths = survive_poison(attempts(max), death, 1000, false);
            assert!((max..=max + 7).contains(&deaths), "{death:?}: {deaths} deaths for {max} attempts");
        }
    }
}

#[test]
fn batching_consumer_gets_the_rest_when_its_trial_ends() {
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
fn lapsed_leases_become_dead_letters_one_by_one() {
    let mut site = Site::new(attempts(2));
    site.send_numbers(5, 1, &Options::default());
    site.consume(1000, Some(SECOND * 10));
    site.wait(SECOND * 25);
    assert_eq!(site.dead(), 1);
    site.wait(SECOND * 200);
    assert_eq!(site.dead(), 5);
}

#[test]
fn prefetched_deliveries_are_not_failures() {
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
fn interrupted_attempt_is_a_repeat_but_not_a_failure() {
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
fn attempts_survive_renaming_the_queue() {
    let mut site = Site::new(attempts(3));
    site.send_numbers(1, 1, &Options::default());
    let client = site.consume(1, None);
    site.feed(Input::ClientGone(client));
    let mut settings = site.core.tx.settings.clone();
    settings.queues.clear();
    settings.aliases.insert("q".parse().unwrap(), "new".parse().unwrap());
    site.feed(Input::Reconfigure(Box::new(settings)));

    let client = site.consume(1, None);
    assert_eq!(site.received(client)[0].0.attempt(), 2);
}
