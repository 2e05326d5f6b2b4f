//! What counts as trouble in a running agent.
//!
//! A new finding is a function in [`RULES`], a field of [`Facts`] if it needs one, and a row in `docs/monitoring.md`.
//! One about the site's folder goes in `site/checkup.rs`, where it is found with no agent running too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytesize::ByteSize;
use waypost_config::settings::Dial;
use waypost_mcl::health::{Finding, QueueFigures};
use waypost_mcl::{Destination, Priority, QueueName, Status};
use waypost_routing::{Constraints, Seen, SiteName};

use super::loss_rules::{dead_letters, losses};
use super::queue_rules::queues;
use super::{DialFault, roughly};
use crate::core::calendar::PLAUSIBLE;
use crate::core::context::Context;
use crate::core::directory::Offer;
use crate::core::links::{LinkFacts, Links};
use crate::core::parcel::Mailbox;
use crate::core::post::Post;
use crate::core::room::Flow;

/// Of findings that are equally bad, those of an earlier rule come first. So causes stand above their effects.
const RULES: &[fn(&Facts) -> Vec<Finding>] = &[
    stalled_disk,
    machine,
    clones,
    dials,
    held_links,
    no_links,
    clock,
    losses,
    subscribers,
    room,
    queues,
    stalls,
    dead_letters,
];

/// How long a dial may take before its peer counts as unreachable: enough to fall back to TCP.
const DIALLING: Duration = Duration::from_secs(5);

/// How long one commit may take before the disk counts as stalled.
const STALLED_COMMIT: Duration = Duration::from_secs(5);

/// How many times `trouble_after` may pass where nothing seems wrong but that it is slow.
pub(super) const BENEFIT_OF_DOUBT: u32 = 5;

/// The seconds by which two clocks may differ. Beyond them, windows open at different times.
const CLOCK_SLACK: u64 = 60;

/// What the rules go by.
pub(super) struct Facts<'a> {
    pub(super) cx: &'a Context,
    pub(super) post: &'a Post,
    all_links: &'a Links,
    pub(super) uptime: Duration,
    pub(super) status: Status,
    pub(super) links: Vec<LinkFacts>,
    pub(super) queues: Vec<QueueFigures>,
    /// For each destination that has stood still, the first link on its way that is not up.
    obstacles: BTreeMap<SiteName, (SiteName, SiteName, Seen)>,
    /// Whether no link is up, though one is due to be.
    is_alone: bool,
}

pub(super) fn apply(facts: &Facts) -> Vec<Finding> {
    RULES.iter().flat_map(|rule| rule(facts)).collect()
}

impl<'a> Facts<'a> {
    pub(super) fn gather(cx: &'a mut Context, all_links: &'a Links, post: &'a Post, status: Status) -> Self {
        let links = all_links.facts(cx);
        let mut is_alone = !links.iter().any(|link| link.figures.up);
        let patience = cx.settings.trouble_after.as_secs();
        let still = Vec::from_iter(status.destinations.iter().filter(|it| it.last_progress_s >= patience));
        let mut obstacles = BTreeMap::new();
        if is_alone || !still.is_empty() {
            let chart = cx.router.chart(cx.now);
            is_alone &= !links.iter().any(|link| chart.link(&cx.site, &link.figures.site) == Seen::Closed);
            for Destination { site, .. } in still {
                let Some(way) = cx.router.way(cx.now, site, &Constraints::default()) else { continue };
                // Beyond its own links, a leaf has only old news.
                let is_news = |near: &SiteName| *near == cx.site || cx.router.is_fresh(cx.now);
                if let Some((near, far, seen)) = chart.obstacle(&cx.site, &way).filter(|it| is_news(it.0)) {
                    obstacles.insert(site.clone(), (near.clone(), far.clone(), seen));
                }
            }
        }
        let (uptime, queues) =
            (cx.running_time().since(cx.vitals.started), post.mailboxes.queues.figures(cx));
        Self { cx, post, all_links, uptime, status, links, queues, obstacles, is_alone }
    }

    pub(super) fn patience(&self) -> Duration {
        self.cx.settings.trouble_after
    }

    fn link_of(&self, dial: &Dial) -> Option<&LinkFacts> {
        self.links
            .iter()
            .find(|link| link.figures.name == dial.policy.name && link.addresses.contains(&dial.address))
    }

    fn fault(&self, dial: &Dial) -> Option<DialFault> {
        self.cx.vitals.surroundings.as_ref()?.dial_fault(dial)
    }

    /// How long a link that is due to be up has been dialled in vain.
    fn dialled_for(&self, dial: &Dial) -> Option<Duration> {
        let (link, date) = (self.link_of(dial), self.cx.router.date(self.cx.now));
        let is_open = |date| dial.timetable.as_ref().is_none_or(|it| it.open_at(date).is_some());
        if link.is_some_and(|link| link.figures.up) || self.all_links.holds().bars(dial) || !is_open(date) {
            None
        } else if is_open(date.saturating_sub(DIALLING)) {
            let longest = self.cx.running_time().since(self.cx.vitals.dialling_since);
            Some(link.map_or(longest, |link| self.cx.now.since(link.since).min(longest)))
        } else {
            Some(Duration::ZERO)
        }
    }

    pub(super) fn is_dialling(&self) -> bool {
        self.cx.settings.dials.iter().any(|dial| {
            self.dialled_for(dial).is_some_and(|time| time < DIALLING)
                && !matches!(self.fault(dial), Some(DialFault::Refused(_)))
        })
    }
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn stalled_disk(facts: &Facts) -> Vec<Finding> {
    let stalled = facts.cx.writing_for().filter(|&time| time >= STALLED_COMMIT);
    Vec::from_iter(stalled.map(|time| {
        let problem = format!(
            "the disk has not finished a write for {}, so this site can accept and deliver nothing",
            roughly(time)
        );
        let remedy = "check the disk, its cable or its file server, and the kernel's log; the agent carries on by \
                      itself when the write ends";
        Finding::warning("disk-stalled", problem, remedy).critical_if(true)
    }))
}

fn machine(facts: &Facts) -> Vec<Finding> {
    facts.cx.vitals.surroundings.iter().flat_map(|machine| machine.findings()).collect()
}

fn clones(facts: &Facts) -> Vec<Finding> {
    let finding = |site: &SiteName| {
        Finding::warning(
            "clone",
            format!("{site} has a clone: it runs on two machines, and either may hold messages"),
            "empty both, give one a name of its own with `waypost invite`, and restart the other",
        )
        .critical_if(*site == facts.cx.site)
    };
    facts.status.clones.iter().map(finding).collect()
}

fn dials(facts: &Facts) -> Vec<Finding> {
    let finding = |dial: &Dial| {
        let (link, address) = (facts.link_of(dial), &dial.address);
        let peer = link.map_or_else(|| address.clone(), |link| format!("{} at {address}", link.figures.site));
        let finding = match (facts.dialled_for(dial), facts.fault(dial)) {
            (None, Some(DialFault::NoUdp)) if link.is_some_and(|link| link.figures.up) => Finding::warning(
                "udp-blocked",
                format!("UDP does not reach {peer}, so the link has fallen back to TCP"),
                "open that UDP port in the firewalls on the way, or set transport = \"tcp\" in its [[peer]]",
            ),
            (None, _) => return None,
            (Some(_), Some(DialFault::Refused(reason))) => Finding::warning(
                "peer-refuses",
                format!("cannot link to {peer}: {reason}"),
                "do as that reason says, or correct the address in its [[peer]]; it is dialled again by itself",
            ),
            (Some(time), _) if time < DIALLING => return None,
            (Some(time), fault) => {
                let cause = if let Some(DialFault::Unreached(cause)) = fault {
                    cause
                } else {
                    "nothing answers".into()
                };
                let time = link.map_or(time, |link| {
                    time.max(facts.cx.router.down_for(facts.cx.now, &link.figures.site))
                });
                Finding::warning(
                    "peer-unreachable",
                    format!("{peer} has been unreachable for {}: {cause}", roughly(time)),
                    "check that its agent runs, that the address is right, and that UDP or TCP gets through to it",
                )
            }
        };
        Some(finding.critical_if(facts.is_alone))
    };
    facts.cx.settings.dials.iter().filter_map(finding).collect()
}

fn held_links(facts: &Facts) -> Vec<Finding> {
    let finding = |link: &LinkFacts| {
        let named = link.figures.name.as_ref().map(|name| format!(" \"{name}\"")).unwrap_or_default();
        let subject = format!("the link{named} to {}", link.figures.site);
        match &link.paused {
            Some(name) => {
                let remedy = format!("`waypost link resume {name}` ends that");
                Some(Finding::warning("link-paused", format!("{subject} is paused"), remedy))
            }
            None if link.is_spent => Some(Finding::warning(
                "budget-spent",
                format!("{subject} is closed, since its budget is used up"),
                "wait for it to come back, or raise `budget` at the end that dials; `waypost links` shows what used it",
            )),
            None => None,
        }
    };
    facts.links.iter().filter_map(finding).collect()
}

/// It is for the end that dials to tell of a link that is down, or a hub would never be well. But a site that only
/// listens, and hears nobody, is likely at fault itself.
fn no_links(facts: &Facts) -> Vec<Finding> {
    let due = Vec::from_iter(facts.links.iter().filter(|link| link.paused.is_none() && !link.is_spent));
    let last = due
        .iter()
        .max_by_key(|link| link.since)
        .filter(|_| facts.is_alone && facts.cx.settings.dials.is_empty());
    let Some(last) = last else { return Vec::new() };
    let time = facts.cx.now.since(last.since).min(facts.uptime);
    Vec::from_iter((time >= facts.patience()).then(|| {
        Finding::warning(
            "no-links",
            format!(
                "no site has linked to this one for {}; the last was {}",
                roughly(time),
                last.figures.site
            ),
            "check that their agents run, and that they can reach this site's `listen` address",
        )
    }))
}

/// A hub does not answer for the clock of each spoke: it takes half of the neighbours to disagree.
fn clock(facts: &Facts) -> Vec<Finding> {
    const HARM: &str = "delivery does not depend on it, but windows, --at and the times on messages do";
    let here = format!("set this machine's clock, or have NTP keep it; {HARM}");
    if facts.cx.router.date(facts.cx.now) < PLAUSIBLE {
        return vec![Finding::warning("clock", "this site's clock shows a date before 2025", here)];
    }
    let dated = facts.links.iter().filter_map(|link| Some((&link.figures.site, link.figures.clock_ahead_s?)));
    let dated = BTreeMap::from_iter(dated);
    let off = Vec::from_iter(dated.iter().filter(|(_, ahead)| ahead.unsigned_abs() > CLOCK_SLACK));
    let Some(&(site, &ahead)) = off.first().filter(|_| 2 * off.len() >= dated.len()) else {
        return Vec::new();
    };
    let by = roughly(Duration::from_secs(ahead.unsigned_abs()));
    let way = |is_ahead| if is_ahead { "ahead of" } else { "behind" };
    vec![if facts.cx.calendar.is_trusted() {
        let problem = format!("the clock of {site} is {by} {} this site's", way(ahead > 0));
        Finding::warning("clock", problem, format!("set the clock at {site}, or have NTP keep it; {HARM}"))
    } else {
        let problem = format!("this site's clock is {by} {} that of {site}", way(ahead < 0));
        Finding::warning("clock", problem, format!("set whichever is wrong, or have NTP keep both; {HARM}"))
    }]
}

/// A publication is accepted for all its subscribers or for none, so one that has no room holds the others back too.
fn subscribers(facts: &Facts) -> Vec<Finding> {
    let cx = facts.cx;
    let over_share = cx.room.flows().filter(|flow| !cx.admits(flow, Priority::Normal));
    let over_share = over_share.filter_map(|flow| Some((&flow.site, flow.mailbox.as_queue()?)));
    let at_limit = facts.queues.iter().filter(|queue| queue.full).map(|queue| (&cx.site, &queue.name));
    let holds_back = |&(site, queue): &(&SiteName, &QueueName)| {
        !queue.is_temporary()
            && !cx.directory.has(site, &Offer::DropsOldest(queue.clone()))
            && cx.directory.is_subscriber(site, queue)
    };
    let finding = |(site, queue): (&SiteName, &QueueName)| {
        let held =
            ByteSize(cx.room.held(&Flow { site: site.clone(), mailbox: Mailbox::Queue(queue.clone()) }));
        Finding::warning(
            "subscriber-backlog",
            format!(
                "the subscriber {queue}@{site} has a backlog of {held} and no more room, so its publishers must wait"
            ),
            format!(
                "have that backlog consumed; or at {site} remove the subscription, or set when_full = \"drop-oldest\" in \
                 [queue.\"{queue}\"]"
            ),
        )
    };
    BTreeSet::from_iter(over_share.chain(at_limit)).into_iter().filter(holds_back).map(finding).collect()
}

/// A flow is refused once it holds as much as is free, which may be long before the site is full.
fn room(facts: &Facts) -> Vec<Finding> {
    let Status { stored_bytes, max_bytes, .. } = facts.status;
    let free = facts.cx.room.free();
    let largest = facts.cx.room.largest().filter(|&(_, held)| held >= free - free / 3);
    // A disk that is simply full has a rule of its own.
    let is_for_the_disk = facts.cx.room.is_short_of_disk();
    if largest.is_none() && (is_for_the_disk || free > max_bytes / 10) {
        return Vec::new();
    }
    let is_full = largest.map_or(0, |(_, held)| held) >= free;
    let room = if is_for_the_disk { stored_bytes + free } else { max_bytes };
    let mut problem = format!("{} of the site's {} are in use", ByteSize(stored_bytes), ByteSize(room));
    if let Some((flow, held)) = largest {
        let to = match &flow.mailbox {
            Mailbox::Queue(queue) => format!("messages for {queue}@{}", flow.site),
            Mailbox::Replies => format!("replies for {}", flow.site),
        };
        let share = if is_full { "all their share, so more must wait" } else { "most of their share" };
        problem += &format!(", and {to} hold {}: {share}", ByteSize(held));
    }
    let more = if is_for_the_disk { "free some of the disk" } else { "raise `max_bytes`" };
    let remedy = format!("have them delivered or read, purge dead letters, or {more}");
    vec![Finding::warning("site-full", problem, remedy).critical_if(is_full)]
}

fn stalls(facts: &Facts) -> Vec<Finding> {
    let Facts { cx, post, .. } = facts;
    let mut still = Vec::from_iter(
        facts.status.destinations.iter().filter(|it| it.last_progress_s >= facts.patience().as_secs()),
    );
    if still.is_empty() {
        return Vec::new();
    }
    still.sort_by_key(|it| std::cmp::Reverse(it.outbox + it.in_transit));
    let (sites, outlooks) = (cx.router.sites(), post.relay.outlooks());
    let finding = |destination: &Destination| {
        let (site, time) = (&destination.site, Duration::from_secs(destination.last_progress_s));
        let outlook = outlooks.get(site);
        // A large body is confirmed only as a whole, however well its parts get on.
        let is_moving = outlook.is_some_and(|it| cx.now.since(it.last_progress) < facts.patience());
        let refuser = outlook.and_then(|it| it.refused_by);
        let (cause, remedy) = match (facts.obstacles.get(site), refuser) {
            _ if *site == SiteName::ANY => (
                "no site that offers their queue can be reached".into(),
                "set service = true on that queue at some site; `waypost sites` shows what is offered".into(),
            ),
            _ if cx.roll.is_gone(site) => (
                "that site has been revoked".into(),
                format!("`waypost outbox redirect {site} SITE` sends them to another, which may be this one"),
            ),
            _ if !sites.contains(site) => (
                "no such site is on the map".into(),
                format!(
                    "if the name is a mistake, `waypost outbox redirect {site} SITE` at their origin mends it"
                ),
            ),
            (Some((.., Seen::Closed)), _) => return None,
            (Some((near, far, _)), _) => (
                format!("the link from {near} to {far} is down"),
                format!("they are kept, and go on when it is back; run `waypost doctor` at {far}"),
            ),
            (None, Some(hop)) => {
                (format!("{hop} has no room for them"), format!("run `waypost doctor` at {hop}"))
            }
            (None, None) if is_moving || time < facts.patience() * BENEFIT_OF_DOUBT => return None,
            (None, None) if let Some(hop) = outlook.and_then(|it| it.unanswered_by) => (
                format!("{hop} has been sent them, and has not said that they are stored"),
                format!(
                    "run `waypost doctor` at {hop}, whose disk may have stalled; or else the link is very slow"
                ),
            ),
            (None, None) => (
                "no link is known to be down".into(),
                format!(
                    "`waypost trace ID` says where one waits; a queue at {site} may be full, or a policy bar the way"
                ),
            ),
        };
        let messages = counted(destination.outbox + destination.in_transit, "message");
        let problem = format!("{messages} for {site} stalled for {}: {cause}", roughly(time));
        Some(Finding::warning("stalled", problem, remedy))
    };
    still.into_iter().filter_map(finding).collect()
}
