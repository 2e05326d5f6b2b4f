//! The health rules about messages that will not be delivered unless an operator acts: lost messages, and dead letters.

use waypost_mcl::health::Finding;
use waypost_mcl::{Loss, MessageId};

use super::facts::{Facts, counted};

/// The most runs of ids that a finding names.
const NAMED_RUNS: usize = 3;

/// What the origin of lost messages should do.
const RESEND: &str = "`waypost losses list` shows the ids; send again any message that was not consumed \
                      before the loss, with the same dedup id if it had one";

/// Reports each loss record, until an operator forgets it.
pub(super) fn losses(facts: &Facts) -> Vec<Finding> {
    let finding = |Loss { from, to, queue, messages, ids }: &Loss| {
        let is_origin = *from == facts.tx.site;
        let what = match queue {
            Some(queue) => format!("{} from {from} for {queue}@{to}", counted(*messages, "message")),
            None => format!("{} from {from} for callers at {to}", counted(*messages, "outcome")),
        };
        let cause = if is_origin {
            format!("{to} confirmed delivery, but its store was then restored, damaged or replaced")
        } else {
            format!("the store of this site or of {from} was restored, damaged or replaced")
        };
        let action = match queue {
            None => format!("any request from {to} that was still waiting has failed as lost"),
            Some(_) if is_origin => RESEND.into(),
            Some(_) => format!("run `waypost losses list` at {from} for the ids to send again"),
        };
        let verb = if *messages == 1 { "is" } else { "are" };
        let problem = format!("up to {what} {verb} lost{}: {cause}", id_list(ids));
        let remedy = format!("{action}; to clear this finding, run `waypost losses forget`");
        Finding::warning("messages-lost", problem, remedy)
    };
    facts.status.losses.iter().map(finding).collect()
}

/// The first few runs of ids, in brackets after a space. The text is empty if there are no ids.
fn id_list(runs: &[[MessageId; 2]]) -> String {
    let run = |[a, b]: &[MessageId; 2]| if a == b { a.to_string() } else { format!("{a} to {b}") };
    let named = Vec::from_iter(runs.iter().take(NAMED_RUNS).map(run)).join(", ");
    let more = if runs.len() > NAMED_RUNS { ", and more" } else { "" };
    if runs.is_empty() { String::new() } else { format!(" ({named}{more})") }
}

/// Reports dead letters, and expired messages that were dropped without becoming dead letters.
pub(super) fn dead_letters(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    if facts.status.dead > 0 {
        let problem = format!("the site has {}", counted(facts.status.dead, "dead letter"));
        let remedy = "`waypost dead list` shows why; then run `waypost dead retry` or `waypost dead purge`";
        findings.push(Finding::warning("dead-letters", problem, remedy));
    }
    if facts.status.expired_dropped > 0 {
        let dropped = counted(facts.status.expired_dropped, "expired message");
        let problem = format!("the site was short of space, and dropped {dropped}");
        let remedy = "have messages consumed before they expire, or raise `max_bytes`; `waypost dead purge \
                      --all` clears this finding, but also deletes all dead letters";
        findings.push(Finding::warning("expired-dropped", problem, remedy));
    }
    findings
}
