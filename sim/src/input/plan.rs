//! [`Plan`]: the contacts and ranges that the ION and HDTN readers find, and the links that they make.
//!
//! A contact is one-way, but a waypost link is a two-way connection. So a link is open only while there is a contact in
//! both directions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rangemap::{RangeMap, RangeSet};
use waypost_routing::CONTACTS;

use super::error::{Flaw, line_at};
use super::limits::{DELAY, SITES, TIME};
use super::remarks::Remarks;
use super::topology::{PlanFigures, Topology, too_many_sites};
use crate::experiment::Contact;
use crate::world::Line;

/// Milliseconds since the start of the plan.
pub(super) type Moment = i64;

/// The latest moment that can be simulated.
pub(super) const LAST: Moment = TIME.as_millis() as Moment;

/// A node's allocator number, if it has one, and its node number.
pub(super) type Number = (Option<u64>, u64);

/// A contact with its rate in bytes a second, or a range with its light time in seconds.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) at: usize,
    pub(super) to: Moment,
    pub(super) amount: f64,
    /// A contact's own light time in seconds, in a format that has no ranges.
    pub(super) light: Option<f64>,
    /// How many times the plan defined this entry.
    pub(super) copies: u64,
}

impl Entry {
    pub(super) fn new(at: usize, to: Moment, amount: f64) -> Self {
        Self { at, to, amount, light: None, copies: 1 }
    }
}

/// Entries keyed by sender and receiver, and then by start time, which is how ION's commands identify them.
pub(super) type Entries = BTreeMap<[Number; 2], BTreeMap<Moment, Entry>>;

#[derive(Default)]
pub(super) struct Plan {
    nodes: BTreeSet<Number>,
    pub(super) contacts: Entries,
    pub(super) ranges: Entries,
    pub(super) remarks: Remarks,
}

const CONTACTS_OVERLAP: &str = "contacts overlap an earlier one, and replace it while they last";
const RANGES_OVERLAP: &str =
    "ranges overlap an earlier one with another light time, and replace it while they last";

pub(super) fn amount(word: &str, what: &str, limit: f64) -> Result<f64, String> {
    let amount = word.parse().ok().filter(|amount| (0.0..=limit).contains(amount));
    amount.ok_or_else(|| format!("{word:?} is not {what}, from 0 to {limit}"))
}

pub(super) fn light_time(word: &str) -> Result<f64, String> {
    amount(word, "a light time in seconds", DELAY.as_secs_f64())
}

fn name((allocator, node): Number) -> String {
    allocator.map_or_else(|| node.to_string(), |allocator| format!("{allocator}.{node}"))
}

fn direction_name([a, b]: [Number; 2]) -> String {
    format!("{} to {}", name(a), name(b))
}

/// Adds an entry, and merges into it any that starts at the same time. Returns that earlier entry.
fn merge(entries: &mut Entries, ends: [Number; 2], from: Moment, mut entry: Entry) -> Option<Entry> {
    let entries = entries.entry(ends).or_default();
    if let Some(earlier) = entries.get(&from) {
        (entry.to, entry.copies) = (entry.to.max(earlier.to), earlier.copies + 1);
    }
    entries.insert(from, entry)
}

impl Plan {
    /// Makes a remark about the contact or range at the offset `at`.
    pub(super) fn note(&mut self, at: usize, what: &str, ends: [Number; 2]) {
        self.remarks.note(at, what, direction_name(ends));
    }

    pub(super) fn add_nodes(&mut self, nodes: [Number; 2]) -> Result<(), String> {
        self.nodes.extend(nodes);
        if self.nodes.len() > SITES { Err(too_many_sites()) } else { Ok(()) }
    }

    /// Adds a contact and its nodes. A contact that can carry nothing adds only its nodes.
    pub(super) fn add_contact(
        &mut self,
        ends: [Number; 2],
        from: Moment,
        entry: Entry,
    ) -> Result<(), String> {
        if ends[0] == ends[1] {
            self.note(entry.at, "loopback contacts were left out", ends);
        } else if from >= entry.to {
            self.note(entry.at, "contacts that do not end after they start were left out", ends);
        } else if merge(&mut self.contacts, ends, from, entry).is_some() {
            self.note(entry.at, CONTACTS_OVERLAP, ends);
        }
        self.add_nodes(ends)
    }

    pub(super) fn add_range(&mut self, ends: [Number; 2], from: Moment, entry: Entry) {
        if from >= entry.to {
            self.note(entry.at, "ranges that do not end after they start were left out", ends);
        } else if merge(&mut self.ranges, ends, from, entry).is_some_and(|it| it.amount != entry.amount) {
            self.note(entry.at, RANGES_OVERLAP, ends);
        }
    }

    fn note_overlaps(&mut self) {
        for (&ends, contacts) in &self.contacts {
            let mut open_until = Moment::MIN;
            for (&from, contact) in contacts {
                if from < open_until {
                    self.remarks.note(contact.at, CONTACTS_OVERLAP, direction_name(ends));
                }
                open_until = open_until.max(contact.to);
            }
        }
        for (&ends, ranges) in &self.ranges {
            let mut light = RangeMap::new();
            for (&from, range) in ranges {
                if light.get(&from).is_some_and(|&earlier| earlier != range.amount) {
                    self.remarks.note(range.at, RANGES_OVERLAP, direction_name(ends));
                }
                light.insert(from..range.to, range.amount);
            }
        }
    }

    /// The line from one node to another, for each period in which it is open. Where two entries overlap, the one that
    /// starts later applies.
    fn direction(&mut self, ends @ [a, b]: [Number; 2]) -> RangeMap<Moment, Line> {
        // A range from the lower node number to the higher also applies in reverse, unless the reverse has its own.
        let ranges = [self.ranges.get(&[b, a]).filter(|_| b < a), self.ranges.get(&ends)];
        let ranges: RangeMap<_, _> = ranges
            .into_iter()
            .flatten()
            .flatten()
            .map(|(&from, range)| (from..range.to, range.amount))
            .collect();
        let are_apart = ranges.iter().any(|(_, &light)| light > 0.0);
        let mut lines = RangeMap::new();
        for (&from, contact) in self.contacts.get(&ends).into_iter().flatten() {
            if contact.amount == 0.0 {
                self.remarks.note(
                    contact.at,
                    "contacts with a rate of 0 were left out",
                    direction_name(ends),
                );
                continue;
            }
            let light = contact.light.or(ranges.get(&from).copied());
            if light.is_none() && are_apart {
                let what = "contacts that open outside their nodes' ranges got a light time of 0";
                self.remarks.note(contact.at, what, direction_name(ends));
            }
            let delay = Duration::from_secs_f64(light.unwrap_or_default());
            // Round up to a whole byte a second, so that the time to send a frame cannot overflow.
            lines.insert(from..contact.to, Line { delay, rate: contact.amount.ceil(), loss: 0.0 });
        }
        lines
    }

    /// Makes the sites and links of the plan that was read from `text`.
    pub(super) fn into_topology(mut self, text: &str) -> Result<Topology, Flaw> {
        self.note_overlaps();
        let (mut topology, mut figures) = (Topology::default(), PlanFigures::default());
        let nodes: Vec<_> = self.nodes.iter().copied().collect();
        for &node in &nodes {
            let name = name(node).parse().expect("a node number is a valid site name");
            topology.add_site(name).map_err(|cause| Flaw::new(0, cause))?;
        }
        let mut one_way = Vec::new();
        let pairs: BTreeSet<_> = self.contacts.keys().map(|&[a, b]| [a.min(b), a.max(b)]).collect();
        for [a, b] in pairs {
            let contacts = both_ways(&self.direction([a, b]), &self.direction([b, a]));
            let open: RangeSet<_> = contacts.iter().map(|contact| contact.from..contact.to).collect();
            let mut last_line = 0;
            for ends in [[a, b], [b, a]] {
                for (&from, entry) in self.contacts.get(&ends).into_iter().flatten() {
                    figures.contacts += entry.copies;
                    last_line = last_line.max(entry.at);
                    let times = since_start(from)..since_start(entry.to);
                    let is_whole = open.get(&times.start).is_some_and(|open| open.end >= times.end);
                    if is_whole || entry.amount == 0.0 {
                        continue;
                    }
                    if open.overlaps(&times) {
                        let what = "contacts were shortened to the times when the reverse direction is open";
                        self.remarks.note(entry.at, what, direction_name(ends));
                    } else {
                        figures.one_way_contacts += entry.copies;
                        one_way.push((entry.at, ends));
                    }
                }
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
        let one_way = one_way.into_iter().min().map(|(at, ends)| {
            let PlanFigures { contacts, one_way_contacts } = figures;
            format!(
                "{one_way_contacts} of {contacts} contacts are one-way and were left out: \
                 a link needs both directions open at once (the first is {} on line {})",
                direction_name(ends),
                line_at(text, at)
            )
        });
        let remarks = one_way.into_iter().chain(self.remarks.into_sentences(text)).collect();
        Ok(Topology { plan: Some(figures), remarks, ..topology })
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
