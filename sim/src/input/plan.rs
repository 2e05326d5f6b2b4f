//! Reads ION contact plans: the `ionadmin` commands that say when one node can send to another.
//!
//! An ION contact is one-way, but a waypost link is a two-way connection. So a link is open only while there is a
//! contact in both directions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::civil::DateTime;
use rangemap::RangeMap;
use waypost_routing::CONTACTS;

use super::error::Flaw;
use super::limits::{DELAY, SITES, TIME};
use super::topology::{PlanFigures, Topology, too_many_sites};
use crate::experiment::Contact;
use crate::world::Line;

/// Milliseconds since the start of the plan.
type Moment = i64;

const LAST: Moment = TIME.as_millis() as Moment;

/// A node's allocator number, if it has one, and its node number.
type Number = (Option<u64>, u64);

/// A contact with its rate in bytes a second, or a range with its light time in seconds.
#[derive(Clone, Copy)]
struct Entry {
    at: usize,
    to: Moment,
    amount: f64,
    /// How many lines of the plan defined this entry.
    lines: u64,
}

/// Entries keyed by sender and receiver, and then by start time, which is how commands identify them.
type Entries = BTreeMap<[Number; 2], BTreeMap<Moment, Entry>>;

#[derive(Default)]
struct Plan {
    /// The date at which the plan starts, if it has dates.
    start: DateTime,
    /// The moment that relative (`+`) times count from.
    reference: Moment,
    nodes: BTreeSet<Number>,
    contacts: Entries,
    ranges: Entries,
}

/// The offset of each line, and its first ten words in lower case. No command needs more.
fn commands(text: &str) -> impl Iterator<Item = (usize, Vec<String>)> {
    text.split_inclusive('\n').scan(0, |at, line| {
        let words = line.split('#').next().unwrap_or_default().split_whitespace();
        let start = std::mem::replace(at, *at + line.len());
        Some((start, words.take(10).map(str::to_ascii_lowercase).collect()))
    })
}

/// Whether `text` has an `a contact` or `a range` command, which only a contact plan has.
pub(super) fn is_plan(text: &str) -> bool {
    commands(text).any(|(_, words)| match &words[..] {
        [verb, kind, ..] => verb == "a" && (kind == "contact" || kind == "range"),
        _ => false,
    })
}

fn date(word: &str) -> Option<DateTime> {
    word.contains('/').then(|| DateTime::strptime("%Y/%m/%d-%H:%M:%S", word).ok())?
}

/// The earliest date in a reference time or at the start of a contact. Other dates count only if there is no such date,
/// because ranges often start long before the contacts.
fn first_date(text: &str) -> Option<DateTime> {
    let dates = commands(text).filter_map(|(_, words)| match &words[..] {
        [at, time, ..] if at == "@" => Some((false, date(time)?)),
        [a, kind, from, to, ..] if a == "a" => {
            Some((kind != "contact" || date(from).is_none(), date(from).or(date(to))?))
        }
        _ => None,
    });
    dates.min().map(|(_, date)| date)
}

fn number(word: &str) -> Result<Number, String> {
    let parsed = match word.split_once('.') {
        Some((allocator, node)) => allocator.parse().ok().map(Some).zip(node.parse().ok()),
        None => word.parse().ok().map(|node| (None, node)),
    };
    parsed.ok_or_else(|| format!("{word:?} is not a node number"))
}

fn amount(word: &str, what: &str, limit: f64) -> Result<f64, String> {
    let amount = word.parse().ok().filter(|amount| (0.0..=limit).contains(amount));
    amount.ok_or_else(|| format!("{word:?} is not {what}, from 0 to {limit}"))
}

fn rate(word: &str) -> Result<f64, String> {
    // Round up to a whole byte a second, so that the time to send a frame cannot overflow.
    amount(word, "a rate in bytes a second", 1e15).map(f64::ceil)
}

impl Plan {
    fn moment(&self, word: &str) -> Result<Moment, String> {
        let seconds = word.parse().ok().filter(|seconds: &f64| seconds.is_finite() && *seconds >= 0.0);
        let moment = match (seconds, date(word)) {
            (Some(seconds), _) => self.reference.saturating_add((seconds * 1e3).round() as Moment),
            (_, Some(date)) => date.duration_since(self.start).as_millis() as Moment,
            _ => return Err(format!("{word:?} is not a time; write +SECONDS or yyyy/mm/dd-hh:mm:ss")),
        };
        Ok(moment.min(LAST))
    }

    fn entries(&mut self, kind: &str, a: &str, b: &str) -> Result<&mut BTreeMap<Moment, Entry>, String> {
        let entries = if kind == "contact" { &mut self.contacts } else { &mut self.ranges };
        Ok(entries.entry([number(a)?, number(b)?]).or_default())
    }

    /// Applies one command, which is at the offset `at`. Commands that do not affect contacts or ranges are ignored.
    fn apply(&mut self, at: usize, words: &[&str]) -> Result<(), String> {
        match *words {
            ["@", "0"] => self.reference = 0,
            ["@", time] => self.reference = self.moment(time)?,
            ["a", kind @ ("contact" | "range"), from, to, a, b, value, ..] => {
                let amount = if kind == "contact" {
                    self.nodes.extend([number(a)?, number(b)?]);
                    rate(value)?
                } else {
                    amount(value, "a light time in seconds", DELAY.as_secs_f64())?
                };
                // Skip registration contacts, which start at -1, and hypothetical contacts, which end at 0.
                if from != "-1" && to != "0" {
                    let (from, to) = (self.moment(from)?, self.moment(to)?);
                    if from < to && number(a) != number(b) {
                        let entry = self.entries(kind, a, b)?.entry(from).or_insert(Entry {
                            at,
                            to,
                            amount,
                            lines: 0,
                        });
                        *entry = Entry { at, to: to.max(entry.to), amount, lines: entry.lines + 1 };
                    }
                }
            }
            ["a", "contact", "-1", _, a, b] => self.nodes.extend([number(a)?, number(b)?]),
            ["c" | "d", "contact", "-1", ..] => {}
            ["c", "contact", from, a, b, value, ..] => {
                let (from, amount) = (self.moment(from)?, rate(value)?);
                self.entries("contact", a, b)?.entry(from).and_modify(|entry| entry.amount = amount);
            }
            ["d", kind @ ("contact" | "range"), "*", a, b, ..] => self.entries(kind, a, b)?.clear(),
            ["d", kind @ ("contact" | "range"), from, a, b, ..] => {
                let from = self.moment(from)?;
                self.entries(kind, a, b)?.remove(&from);
            }
            ["@", ..] => return Err("write @ +SECONDS, or @ yyyy/mm/dd-hh:mm:ss".into()),
            [verb @ ("a" | "d"), kind @ ("contact" | "range"), ..] | [verb @ "c", kind @ "contact", ..] => {
                let fields = match (verb, kind) {
                    ("a", "contact") => "FROM TO SENDER RECEIVER BYTES_PER_SECOND",
                    ("a", _) => "FROM TO NODE NODE SECONDS",
                    ("c", _) => "FROM SENDER RECEIVER BYTES_PER_SECOND",
                    _ => "FROM NODE NODE",
                };
                return Err(format!("a field is missing; write {verb} {kind} {fields}"));
            }
            _ => {}
        }
        if self.nodes.len() > SITES { Err(too_many_sites()) } else { Ok(()) }
    }

    /// The line from one node to another, for each period in which it is open. Where two entries overlap, the one that
    /// starts later applies.
    fn direction(&self, [a, b]: [Number; 2]) -> RangeMap<Moment, Line> {
        // A range from the lower node number to the higher also applies in reverse, unless the reverse has its own.
        let ranges = [self.ranges.get(&[b, a]).filter(|_| b < a), self.ranges.get(&[a, b])];
        let light: RangeMap<_, _> = ranges
            .into_iter()
            .flatten()
            .flatten()
            .map(|(&from, range)| (from..range.to, range.amount))
            .collect();
        let contacts = self.contacts.get(&[a, b]).into_iter().flatten();
        let lines = contacts.filter(|(_, contact)| contact.amount > 0.0).map(|(&from, contact)| {
            let delay = Duration::from_secs_f64(light.get(&from).copied().unwrap_or_default());
            (from..contact.to, Line { delay, rate: contact.amount, loss: 0.0 })
        });
        lines.collect()
    }

    fn topology(&self) -> Result<Topology, Flaw> {
        let (mut topology, mut figures) = (Topology::default(), PlanFigures::default());
        let nodes: Vec<_> = self.nodes.iter().copied().collect();
        for &(allocator, node) in &nodes {
            let name = allocator.map_or_else(|| node.to_string(), |allocator| format!("{allocator}.{node}"));
            topology
                .add_site(name.parse().expect("a node number is a valid site name"))
                .map_err(|cause| Flaw::new(0, cause))?;
        }
        let pairs: BTreeSet<_> = self.contacts.keys().map(|&[a, b]| [a.min(b), a.max(b)]).collect();
        for [a, b] in pairs {
            let (out, back) = (self.direction([a, b]), self.direction([b, a]));
            let contacts = both_ways(&out, &back);
            let mut last_line = 0;
            for (&from, entry) in [[a, b], [b, a]].iter().filter_map(|ends| self.contacts.get(ends)).flatten()
            {
                let next = contacts.get(contacts.partition_point(|contact| contact.to <= since_start(from)));
                figures.contacts += entry.lines;
                if next.is_none_or(|contact| contact.from >= since_start(entry.to)) {
                    figures.one_way_contacts += entry.lines;
                }
                last_line = last_line.max(entry.at);
            }
            if contacts.len() > CONTACTS {
                let cause = format!(
                    "these two nodes meet more than {CONTACTS} times, which is the limit; shorten the plan"
                );
                return Err(Flaw::new(last_line, cause));
            }
            if !contacts.is_empty() {
                let ends = [a, b].map(|end| nodes.partition_point(|&node| node < end));
                topology.join(ends[0], ends[1]).map_err(|cause| Flaw::new(last_line, cause))?;
                topology.links.insert(ends, Some(contacts));
            }
        }
        Ok(Topology { plan: Some(figures), ..topology })
    }
}

fn since_start(moment: Moment) -> Duration {
    Duration::from_millis(moment.max(0).unsigned_abs())
}

fn both_ways(out: &RangeMap<Moment, Line>, back: &RangeMap<Moment, Line>) -> Vec<Contact> {
    let overlaps = out.iter().flat_map(|(times, &out)| {
        back.overlapping(times).map(move |(others, &back)| Contact {
            from: since_start(times.start.max(others.start)),
            to: since_start(times.end.min(others.end)),
            lines: [out, back],
        })
    });
    overlaps.filter(|contact| contact.from < contact.to).collect()
}

pub(super) fn read(text: &str) -> Result<Topology, Flaw> {
    let mut plan = Plan { start: first_date(text).unwrap_or_default(), ..Plan::default() };
    for (at, words) in commands(text) {
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        plan.apply(at, &words).map_err(|cause| Flaw::new(at, cause))?;
    }
    plan.topology()
}

#[cfg(test)]
mod tests {
    use super::super::error::assert_refused;
    use super::*;

    /// The contacts of the first link, each with the rate and light time of both directions.
    fn contacts(text: &str) -> Vec<String> {
        let show = |Contact { from, to, lines: [out, back] }| {
            format!("{from:?}-{to:?} {} {:?}, {} {:?}", out.rate, out.delay, back.rate, back.delay)
        };
        read(text).unwrap().links.into_values().next().flatten().unwrap().into_iter().map(show).collect()
    }

    #[test]
    fn link_is_open_only_while_both_directions_are() {
        let text = "a contact +50 +200 10 2 7\nA  Contact\t+0 +100 2 10 5 0.5 # out\na contact +300 +400 2 10 5\n\
                    a contact +0 +9 3 3 1\na contact -1 -1 4 4 0\na contact +0 0 2 5 1\na contact +9 +9 2 5 1\n\
                    a range +0 +9 6 7 1\nm horizon +0\na span 1 2";
        assert_eq!(contacts(text), ["50s-100s 5 0ns, 7 0ns"]);
        let topology = read(text).unwrap();
        assert_eq!(topology.outline(), "2=2, 3=3, 4=4, 5=5, 10=10, 0-4");
        assert_eq!(topology.plan, Some(PlanFigures { contacts: 3, one_way_contacts: 1 }));
    }

    #[test]
    fn delay_comes_from_range_at_contact_start() {
        let meeting = "a contact +0 +10 1 2 1\na contact +0 +10 2 1 1\n@ +100\n";
        let text = format!("a range +0 +105 1 2 3\na range +100 +205 2 1 8\n{}", meeting.repeat(4));
        let expected =
            ["0ns-10s 1 3s, 1 3s", "100s-110s 1 3s, 1 8s", "200s-210s 1 0ns, 1 8s", "300s-310s 1 0ns, 1 0ns"];
        assert_eq!(contacts(&text), expected);
    }

    #[test]
    fn contacts_may_touch_and_overlap() {
        let text = "a contact +0 +99 2 1 1\na contact +0 +10 1 2 5\na contact +10 +30 1 2 5\na contact +20 +40 1 2 6";
        assert_eq!(contacts(text), ["0ns-20s 5 0ns, 1 0ns", "20s-40s 6 0ns, 1 0ns"]);
    }

    #[test]
    fn absolute_dates_and_later_edits_apply() {
        let text = "a range 2000/01/01-00:00:00 2040/01/01-00:00:00 1 2 2\n\
                    a contact 2024/02/28-23:59:00 2024/03/01-00:00:00 1 2 5\n\
                    @ 2024/02/29-00:00:00\na contact +0 +10 2 1 5\na contact +20 +30 2 1 5\n\
                    c contact +0 2 1 9\nd contact 2024/02/29-00:00:20 2 1\n\
                    a contact +0 +10 1 3 5\na contact +0 +10 3 1 5\nd contact * 3 1";
        assert_eq!(contacts(text), ["60s-70s 5 2s, 9 2s"]);
        assert_eq!(read(text).unwrap().plan, Some(PlanFigures { contacts: 3, one_way_contacts: 1 }));
    }

    #[test]
    fn errors_give_the_line() {
        assert_refused(
            read,
            &[
                ("\na contact +0 +10 1 2", 2, "a field is missing"),
                ("a contact +0 soon 1 2 5", 1, "\"soon\" is not a time"),
                ("a contact 2024/02/30-00:00:00 +9 1 2 5", 1, "is not a time"),
                ("a contact +0 +10 1 b 5", 1, "not a node number"),
                ("a contact +0 +10 1 2 nan", 1, "not a rate"),
                ("a range +0 +10 1 2 -1", 1, "not a light time"),
                (
                    &"a contact +0 +1 1 2 5\na contact +0 +1 2 1 5\n@ +2\n".repeat(2049),
                    6146,
                    "more than 2048 times",
                ),
            ],
        );
    }
}
