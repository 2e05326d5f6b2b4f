//! Which message a full queue drops, and what the site still says of a message long after it has ended.

use waypost_mcl::{Priority, Qos, State};

use super::*;

#[test]
fn full_queue_drops_an_older_best_effort_message_before_a_stored_one() {
    let mut site =
        Site::new(QueueSettings { max_messages: Some(2), drops_oldest: true, ..QueueSettings::default() });
    let mut best_effort = Options::default();
    (best_effort.qos, best_effort.priority) = (Some(Qos::BestEffort), Some(Priority::Low));
    for (body, options) in [("0", &best_effort), ("1", &Options::default()), ("2", &Options::default())] {
        site.send(&"q".parse().unwrap(), options, [&[Content::from(body)][..]]);
    }
    let client = site.consume(10, None);
    assert_eq!(numbers(&site.received(client)), [1, 2]);
}

#[test]
fn failed_copy_is_traced_as_failed_for_as_long_as_another_copy_waits() {
    let mut site = Site::new(QueueSettings::default());
    let here = site.core.tx.site.clone();
    let (to, messages) = (format!("q@{here},away").parse().unwrap(), vec![Content::from("0")]);
    let batch = Batch { to, options: Options::default(), pipeline: None, messages, dedup_ids: Vec::new() };
    site.ask(operator(), Request::Send(batch));
    let Some(Answer::Accepted { first, .. }) = site.answers(operator()).pop() else {
        panic!("it was refused")
    };
    site.admin(&Admin::PurgeQueue { queue: "q".parse().unwrap(), delete: false });

    site.wait(4 * 24 * 3600 * SECOND);
    site.ask(operator(), Request::Trace(first, Some(format!("q@{here}").parse().unwrap())));
    let Some(Answer::Trace(trace)) = site.answers(operator()).pop() else { panic!("there is no trace") };
    assert_eq!(trace.state, State::Failed);
}
