//! The health rules: what `waypost doctor` reports about a running agent.
//!
//! A finding has a `kind`, which scripts and alerts match and which must not change. Its `problem` is also shown at
//! other sites, and its `remedy` tells an operator what to do next.
//!
//! A new finding needs a function in [`RULES`], perhaps a field in [`Facts`], and a row in
//! `docs/reference/monitoring.md`. A finding about the site's folder goes in `site/src/checkup.rs` instead, so that it
//! is reported even when no agent is running.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytesize::ByteSize;
use waypost_config::settings::Dial;
use waypost_mcl::health::Finding;
use waypost_mcl::{Destination, Priority, QueueName, Status};
use waypost_routing::{Seen, SiteName};

use super::facts::{DIAL_TIME, Facts, UNEXPLAINED_FACTOR, counted, stalled};
use super::loss_rules::{dead_letters, losses};
use super::queue_rules::queues;
use crate::admin::diagnostics::DialFault;
use crate::links::LinkFacts;
use crate::mesh::Advertisement;
use crate::model::{Flow, Mailbox};
use crate::time::{EARLIEST_DATE, roughly};

/// Findings of equal severity are listed in the order of their rules, so causes should come before their effects.
const RULES: &[fn(&Facts) -> Vec<Finding>] = &[
    stalled_disk,
    machine,
    clones,
    dials,
    suspended_links,
    no_links,
    clock,
    losses,
    subscribers,
    space,
    queues,
    stalls,
    dead_letters,
    old_sites,
];

/// How long one commit may take before the disk counts as stalled.
const STALLED_COMMIT: Duration = Duration::from_secs(5);

/// The seconds by which two sites' clocks may differ. Beyond that, the two ends of a link disagree on its windows.
const CLOCK_SLACK: u64 = 60;

/// The most sites that one finding names.
const NAMED_SITES: usize = 100;

pub(super) fn apply(facts: &Facts) -> Vec<Finding> {
    RULES.iter().flat_map(|rule| rule(facts)).collect()
}

fn stalled_disk(facts: &Facts) -> Vec<Finding> {
    let Some(time) = facts.tx.writing_for().filter(|&time| time >= STALLED_COMMIT) else { return Vec::new() };
    let problem = format!("the disk has not finished a write for {}, so no messages can move", roughly(time));
    let remedy = "check the disk, its cable or its file server, and the kernel log; the agent resumes by \
                  itself when the write finishes";
    vec![Finding::warning("disk-stalled", problem, remedy).critical_if(true)]
}

fn machine(facts: &Facts) -> Vec<Finding> {
    facts.diagnostics.host.iter().flat_map(|host| host.findings()).collect()
}

fn clones(facts: &Facts) -> Vec<Finding> {
    let finding = |site: &SiteName| {
        let problem = format!("{site} has a clone: it runs on two machines, and either may hold messages");
        let remedy = "empty the queues on both machines, give one machine a new name with `waypost invite`, \
                      and restart the agent on the other";
        Finding::warning("clone", problem, remedy).critical_if(*site == facts.tx.site)
    };
    facts.status.clones.iter().map(finding).collect()
}

/// Reports the sites that cannot decrypt, unless no message may be sent to them anyway.
fn old_sites(Facts { mesh, .. }: &Facts) -> Vec<Finding> {
    let old = mesh.membership.old_sites().filter(|site| !mesh.is_barred(site));
    let old = Vec::from_iter(old.map(SiteName::as_str));
    let (named, others) = old.split_at(old.len().min(NAMED_SITES));
    let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    let problem = format!(
        "relays can read the messages for sites that run release 0.1.0: {}{others}",
        named.join(", ")
    );
    let remedy =
        "upgrade waypost at each of those sites; its messages are then encrypted with no further step";
    Vec::from_iter((!old.is_empty()).then(|| Finding::warning("unencrypted", problem, remedy)))
}

/// Reports the configured peers that cannot be reached, or can be reached only over TCP.
fn dials(facts: &Facts) -> Vec<Finding> {
    let findings = facts.tx.settings.dials.iter().filter_map(|dial| failed_dial(facts, dial));
    findings.map(|finding| finding.critical_if(facts.is_alone)).collect()
}

fn failed_dial(facts: &Facts, dial: &Dial) -> Option<Finding> {
    let (link, address) = (facts.link_of(dial).map(|link| &link.figures), &dial.address);
    let peer = link.map_or_else(|| address.clone(), |link| format!("{} at {address}", link.site));
    match (facts.dialled_for(dial), facts.fault(dial)) {
        (None, Some(DialFault::NoUdp)) if link.is_some_and(|link| link.up) => {
            let problem = format!("UDP does not reach {peer}, so the link has fallen back to TCP");
            let remedy = "open that UDP port in the firewalls, or set transport = \"tcp\" in its [[peer]]";
            Some(Finding::warning("udp-blocked", problem, remedy))
        }
        (Some(_), Some(DialFault::Refused(reason))) => {
            let remedy = "fix that cause, or correct the address in its [[peer]]; the agent keeps dialling";
            Some(Finding::warning("peer-refuses", format!("cannot link to {peer}: {reason}"), remedy))
        }
        (Some(time), fault) if time >= DIAL_TIME => {
            let cause = if let Some(DialFault::Unreached(why)) = &fault { why } else { "nothing answers" };
            let down_for = link.map(|link| facts.mesh.router.down_for(facts.tx.now, &link.site));
            let time = roughly(time.max(down_for.unwrap_or_default()));
            let problem = format!("{peer} has been unreachable for {time}: {cause}");
            let remedy = "check that its agent is running, that the address is right, and that no firewall \
                          blocks its port for UDP and TCP";
            Some(Finding::warning("peer-unreachable", problem, remedy))
        }
        _ => None,
    }
}

fn suspended_links(facts: &Facts) -> Vec<Finding> {
    let finding = |link: &LinkFacts| {
        let named = link.figures.name.as_ref().map(|name| format!(" \"{name}\"")).unwrap_or_default();
        let subject = format!("the link{named} to {}", link.figures.site);
        if let Some(name) = &link.paused {
            let remedy = format!("to use the link again, run `waypost link resume {name}`");
            return Some(Finding::warning("link-paused", format!("{subject} is paused"), remedy));
        }
        let problem = format!("{subject} is closed, since its budget is used up");
        let remedy = "wait for the budget to refill, or raise `budget` at the site that dials and reload it; \
                      `waypost links` shows what used the budget";
        link.is_spent.then(|| Finding::warning("budget-spent", problem, remedy))
    };
    facts.links.iter().filter_map(finding).collect()
}

/// Reports a site that only listens, and that nobody has connected to for a while. Such a site is probably at fault
/// itself. In all other cases only the dialling end reports a link that is down, or a hub would never be healthy.
fn no_links(facts: &Facts) -> Vec<Finding> {
    let usable = facts.links.iter().filter(|link| link.paused.is_none() && !link.is_spent);
    let Some(last) = usable.max_by_key(|link| link.since) else { return Vec::new() };
    let site = &last.figures.site;
    let time = facts.tx.now.since(last.since).min(facts.uptime);
    if !facts.is_alone || !facts.tx.settings.dials.is_empty() || time < facts.tx.settings.trouble_after {
        return Vec::new();
    }
    let problem = format!("no neighbour has been connected for {}; the last was {site}", roughly(time));
    let remedy = "check that the other sites' agents run, and can reach this site's `listen` address";
    vec![Finding::warning("no-links", problem, remedy)]
}

/// Reports a clock that is implausible, or that at least half of the neighbours disagree with. So a hub is not reported
/// for the wrong clock of one branch.
fn clock(facts: &Facts) -> Vec<Finding> {
    let finding = |problem: String, action: &str| {
        let harm = "messages are still delivered, but link windows, --at and timestamps may be wrong";
        vec![Finding::warning("clock", problem, format!("{action}, ideally with NTP; until then {harm}"))]
    };
    if facts.tx.date() < EARLIEST_DATE {
        return finding("this site's clock shows a date before 2025".into(), "set this machine's clock");
    }
    let skews = facts.links.iter().filter_map(|link| Some((&link.figures.site, link.figures.clock_ahead_s?)));
    let skews = BTreeMap::from_iter(skews);
    let off = Vec::from_iter(skews.iter().filter(|(_, ahead)| ahead.unsigned_abs() > CLOCK_SLACK));
    let is_widespread = 2 * off.len() >= skews.len();
    let Some(&(site, &ahead)) = off.first().filter(|_| is_widespread) else { return Vec::new() };
    let by = roughly(Duration::from_secs(ahead.unsigned_abs()));
    let (theirs, ours) = if ahead > 0 { ("ahead of", "behind") } else { ("behind", "ahead of") };
    if facts.tx.calendar.is_trusted() {
        let problem = format!("the clock of {site} is {by} {theirs} this site's");
        finding(problem, &format!("set the clock at {site}"))
    } else {
        finding(format!("this site's clock is {by} {ours} that of {site}"), "set whichever clock is wrong")
    }
}

/// Reports the subscribers that block publishers. A publication is accepted for all its subscribers or for none, so one
/// that has no space holds the others back too.
fn subscribers(facts: &Facts) -> Vec<Finding> {
    let Facts { tx, mesh, .. } = facts;
    let is_refused = |flow: &&Flow| !tx.quota.admits(flow, Priority::Normal, mesh.router.knows(&flow.site));
    let over_quota = tx.quota.flows().filter(is_refused);
    let over_quota = over_quota.filter_map(|flow| Some((&flow.site, flow.mailbox.as_queue()?)));
    let at_limit = facts.queues.iter().filter(|queue| queue.full).map(|queue| (&tx.site, &queue.name));
    let holds_back = |&(site, queue): &(&SiteName, &QueueName)| {
        !queue.is_temporary()
            && !mesh.directory.has(site, &Advertisement::DropsOldest(queue.clone()))
            && mesh.directory.is_subscriber(site, queue)
    };
    let finding = |(site, queue): (&SiteName, &QueueName)| {
        let flow = Flow { site: site.clone(), mailbox: Mailbox::Queue(queue.clone()) };
        let size = ByteSize(tx.quota.held(&flow));
        let problem = format!("the subscriber {queue}@{site} blocks publishers with a backlog of {size}");
        let remedy = format!(
            "have that backlog consumed; or at {site}, remove the subscription or set \
             when_full = \"drop-oldest\" in [queue.\"{queue}\"]"
        );
        Finding::warning("subscriber-backlog", problem, remedy)
    };
    BTreeSet::from_iter(over_quota.chain(at_limit)).into_iter().filter(holds_back).map(finding).collect()
}

/// Reports a site that is 90% full, or whose largest flow is near its quota. A flow is refused once it holds as much as
/// is free, which may be long before the site is full.
fn space(facts: &Facts) -> Vec<Finding> {
    let Status { stored_bytes, max_bytes, .. } = facts.status;
    let free = facts.tx.quota.free();
    let largest = facts.tx.quota.largest().filter(|&(_, held)| held >= free - free / 3);
    // The driver reports a disk that is nearly full, so only a large flow is reported here in that case.
    let is_disk_limited = facts.tx.quota.is_short_of_disk();
    if largest.is_none() && (is_disk_limited || free > max_bytes / 10) {
        return Vec::new();
    }
    let is_full = largest.map_or(0, |(_, held)| held) >= free;
    let total = if is_disk_limited { stored_bytes + free } else { max_bytes };
    let mut problem = format!("{} of the site's {} are in use", ByteSize(stored_bytes), ByteSize(total));
    if let Some((flow, held)) = largest {
        let what = match &flow.mailbox {
            Mailbox::Queue(queue) => format!("messages for {queue}@{}", flow.site),
            Mailbox::Replies => format!("replies for {}", flow.site),
        };
        let part = if is_full { "all of their quota, so new ones must wait" } else { "most of their quota" };
        problem += &format!("; {what} take {}, which is {part}", ByteSize(held));
    }
    let enlarge = if is_disk_limited { "free some disk space" } else { "raise `max_bytes`" };
    let remedy = format!("have the stored messages delivered or consumed, purge dead letters, or {enlarge}");
    vec![Finding::warning("site-full", problem, remedy).critical_if(is_full)]
}

/// Reports the destinations whose backlogs are not moving, the largest backlog first.
fn stalls(facts: &Facts) -> Vec<Finding> {
    let Facts { tx, mesh, broker, .. } = facts;
    let mut stalled = stalled(tx, &facts.status);
    if stalled.is_empty() {
        return Vec::new();
    }
    stalled.sort_by_key(|it| std::cmp::Reverse(it.outbox + it.in_transit));
    let (sites, statuses) = (mesh.router.sites(), broker.forwarder.statuses());
    let finding = |destination: &Destination| {
        let (site, time) = (&destination.site, Duration::from_secs(destination.last_progress_s));
        let (forwarding, limit) = (statuses.get(site), tx.settings.trouble_after);
        // A large body is confirmed only as a whole, so its parts may be moving although nothing has been confirmed.
        let is_moving = forwarding.is_some_and(|it| tx.now.since(it.last_progress) < limit);
        let redirect = format!("`waypost outbox redirect {site} SITE`");
        let (cause, remedy) = match facts.obstacles.get(site) {
            _ if *site == SiteName::ANY => (
                "no site that offers the service can be reached".into(),
                "set service = true for the queue at some site; `waypost sites` lists the services".into(),
            ),
            _ if mesh.membership.is_gone(site) => (
                "that site has been revoked".into(),
                format!("run {redirect} to send the messages to another site, or to this one"),
            ),
            _ if !sites.contains(site) => (
                "no such site is on the map".into(),
                format!("if the name is a mistake, run {redirect} at the site that sent the messages"),
            ),
            Some((.., Seen::Closed)) => return None,
            None if destination.outbox > 0 && mesh.membership.has_gone_back(site) => (
                "it has gone back to release 0.1.0, and cannot decrypt them".into(),
                format!("upgrade {site} again, or give it a new key with `waypost invite {site} --replace`"),
            ),
            None if destination.outbox > 0 && mesh.lacks_key(site) => (
                "it has not answered the request for its key".into(),
                format!("the messages move on once {site} has answered; check that its agent is running"),
            ),
            Some((near, far, _)) => (
                format!("the link from {near} to {far} is down"),
                format!("the messages are kept, and move on when it is back; run `waypost doctor` at {far}"),
            ),
            None if let Some(hop) = forwarding.and_then(|it| it.refused_by) => {
                (format!("{hop} has no space for more"), format!("run `waypost doctor` at {hop}"))
            }
            None if is_moving || time < limit * UNEXPLAINED_FACTOR => return None,
            None if let Some(hop) = forwarding.and_then(|it| it.unanswered_by) => (
                format!("{hop} has not confirmed that it has stored what it was sent"),
                format!("run `waypost doctor` at {hop}; its disk may have stalled, or the link may be slow"),
            ),
            None => (
                "no link is known to be down".into(),
                format!("run `waypost trace ID`; a queue at {site} may be full, or no route may be allowed"),
            ),
        };
        let messages = counted(destination.outbox + destination.in_transit, "message");
        let problem = format!("{messages} for {site} made no progress for {}: {cause}", roughly(time));
        Some(Finding::warning("stalled", problem, remedy))
    };
    stalled.into_iter().filter_map(finding).collect()
}
