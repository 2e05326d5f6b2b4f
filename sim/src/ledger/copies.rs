//! Messages for several queues, and for services: which queues may get one, and which must.
//!
//! Each copy has an entry of its own, so every check on a message is made for each receiver.

use waypost_mcl::{Address, Lease, Recipients, SiteName};

use super::{Entry, Ledger, Serial};
use crate::world::Node;

impl Ledger {
    /// The sites that may serve a message, if it is for any.
    pub(super) fn providers<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a SiteName> {
        let offers = |service: &&Address| entry.is_for_any() && service.queue() == entry.to.queue();
        self.services.iter().filter(offers).filter_map(Address::site)
    }

    /// An entry, and those of its copies.
    pub(super) fn family(&self, serial: Serial) -> Vec<Serial> {
        [serial].into_iter().chain(self.entry(serial).copies.iter().copied()).collect()
    }

    /// Notes what holds for a message, and so for its copies.
    pub(super) fn update(&mut self, serial: Serial, change: impl Fn(&mut Entry)) {
        self.family(serial).into_iter().for_each(|serial| change(&mut self.entries[serial.0]));
    }

    /// Whether the message is one that this queue may be given.
    pub(super) fn may_enter(&self, entry: &Entry, to: &Address) -> bool {
        match &entry.ordered_to {
            Recipients::One(_) => *to == entry.to,
            Recipients::Sites(queue, sites) => {
                to.queue() == queue && to.site().is_some_and(|it| sites.contains(it))
            }
            Recipients::All(queue) => to.queue() == queue,
            Recipients::Any(queue) => to.queue() == queue && self.services.contains(to),
            _ => self.topics.has_asked_for(entry, to),
        }
    }

    /// The queues that what is said of an entry may be about.
    pub(super) fn destinations(&self, entry: &Entry) -> Vec<Address> {
        if *entry.destination() != SiteName::ANY {
            return vec![entry.to.clone()];
        }
        let named = self.sites.keys().map(|site| Address::new(entry.to.queue().clone(), Some(site.clone())));
        named.chain(self.topics.subscribers()).filter(|to| self.may_enter(entry, to)).collect()
    }

    /// Makes the copies that a new message will be owed to, for all that its site is known to know.
    pub(super) fn address(&mut self, mark: Serial) {
        let entry = self.entry(mark);
        let queues = match &entry.ordered_to {
            _ if entry.options.clear => Vec::new(),
            Recipients::Sites(queue, sites) => {
                sites.iter().map(|site| Address::new(queue.clone(), Some(site.clone()))).collect()
            }
            _ => self.known_queues(entry),
        };
        for to in queues {
            let copy = self.copy_for(mark, &to);
            self.entries[copy.0].foreseen = true;
        }
        self.topics.note(&self.entries[mark.0]);
    }

    /// The message is accepted. Its site may have learnt meanwhile that a subscription has ended, or lost its map.
    pub(super) fn promise_copies(&mut self, mark: Serial) {
        for copy in self.entry(mark).copies.clone() {
            let entry = self.entry(copy);
            let is_named = matches!(entry.ordered_to, Recipients::Sites(..));
            self.entries[copy.0].owed |= is_named || (entry.foreseen && self.is_still_known(entry));
        }
    }

    /// The origin has said which queues it sent a message to. Returns their copies.
    pub(crate) fn listed_copies(&mut self, mark: Serial, queues: &[Address]) -> Vec<Serial> {
        let entry = self.entry(mark);
        // A temporary subscriber for which the publisher has no room does not get the publication.
        let may_be_left_out = |copy: &Entry| copy.to.queue().is_temporary() && self.is_cramped(&entry.from);
        let missed = entry
            .copies
            .iter()
            .map(|&copy| self.entry(copy))
            .find(|copy| copy.owed && !queues.contains(&copy.to) && !may_be_left_out(copy));
        let reaches_none = entry.options.strict && queues.is_empty() && !self.is_cramped(&entry.from);
        let wrong = missed.map(|copy| &copy.to).or(queues.iter().find(|to| !self.may_enter(entry, to)));
        if let Some(to) = wrong.filter(|_| self.has_kept(&entry.from, entry)) {
            self.broken(format!("the copies of {mark:?} are {queues:?}, which is wrong about {to}"));
        }
        self.report(mark, [(reaches_none, "{} is strict, and was accepted though it reaches no queue")]);
        let copies: Vec<_> = queues.iter().map(|to| self.copy_for(mark, to)).collect();
        copies.iter().for_each(|copy| self.entries[copy.0].owed = true);
        copies
    }

    /// The entry of a message for one of its queues.
    pub(super) fn copy_for(&mut self, mark: Serial, to: &Address) -> Serial {
        let entry = self.entry(mark);
        if !entry.ordered_to.are_several() {
            return mark;
        }
        let known = entry.copies.iter().find(|&&copy| self.entry(copy).to == *to).copied();
        known.unwrap_or_else(|| self.add_copy(mark, to))
    }

    /// The same, for what a lease is on. A queue that has unsubscribed and subscribes again is sent retained values
    /// again, and each time counts as a copy.
    pub(super) fn copy_at(&mut self, mark: Serial, node: Node, to: &Address, lease: &Lease) -> Serial {
        let first = self.copy_for(mark, to);
        if !self.entry(mark).options.retain || self.entry(first).place.is_none() {
            return first;
        }
        let copies: Vec<_> =
            self.entry(mark).copies.iter().copied().filter(|&copy| self.entry(copy).to == *to).collect();
        let repeats = self.topics.departures(to) + self.repeats_allowed(self.entry(mark));
        match copies.iter().find(|&&copy| self.entry(copy).is_at(node, lease)) {
            Some(&copy) => copy,
            None if copies.len() <= repeats => self.add_copy(mark, to),
            None => first,
        }
    }

    /// A retained value may be sent again once a site's copy of it has expired, or been replaced by a late value from a
    /// store that its publisher has lost.
    pub(super) fn repeats_allowed(&self, Entry { from, options, .. }: &Entry) -> usize {
        if options.retain { self.topics.losses_of(from) + usize::from(options.ttl.is_some()) } else { 0 }
    }

    fn add_copy(&mut self, mark: Serial, to: &Address) -> Serial {
        let message = self.entry(mark);
        let mut copy = Entry { to: to.clone(), copies: Vec::new(), path: Vec::new(), ..message.clone() };
        copy.is_retried = false;
        // Nobody saw whether the store that was lost held it.
        copy.destroyed |= !self.has_kept(copy.destination(), &copy);
        let serial = Serial(self.entries.len());
        self.entries.push(copy);
        self.entries[mark.0].copies.push(serial);
        serial
    }
}
