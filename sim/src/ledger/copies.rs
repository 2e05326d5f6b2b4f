//! The ledger's model of messages for several queues or for a service: which queues may receive one, and which must.
//!
//! Each queue's copy of a message has its own entry, so every other check runs once for each receiver.

use waypost_mcl::{Address, Lease, Recipients, SiteName};

use super::{Entry, Ledger, Serial};
use crate::model::Node;

impl Ledger {
    /// The sites that offer the service that a message is for. There are none unless it was sent to `@any`.
    pub(super) fn providers<'a>(&'a self, entry: &'a Entry) -> impl Iterator<Item = &'a SiteName> {
        let offers = |service: &&Address| entry.is_for_any() && service.queue() == entry.to.queue();
        self.services.iter().filter(offers).filter_map(Address::site)
    }

    /// An entry's serial, followed by the serials of its copies.
    pub(super) fn with_copies(&self, serial: Serial) -> Vec<Serial> {
        [serial].into_iter().chain(self.entry(serial).copies.iter().copied()).collect()
    }

    /// Applies a change to a message's entry and to the entries of its copies.
    pub(super) fn update(&mut self, serial: Serial, change: impl Fn(&mut Entry)) {
        self.with_copies(serial).into_iter().for_each(|serial| change(&mut self.entries[serial.0]));
    }

    /// Whether the queue `to` is a legitimate recipient of the message.
    pub(super) fn may_enter(&self, entry: &Entry, to: &Address) -> bool {
        match &entry.recipients {
            Recipients::One(_) => *to == entry.to,
            Recipients::Sites(queue, sites) => {
                to.queue() == queue && to.site().is_some_and(|it| sites.contains(it))
            }
            Recipients::All(queue) => to.queue() == queue,
            Recipients::Any(queue) => to.queue() == queue && self.services.contains(to),
            _ => self.topics.has_asked_for(entry, to),
        }
    }

    /// The queues that an entry may refer to: its own queue, or every legitimate recipient if it names no site.
    pub(super) fn destinations(&self, entry: &Entry) -> Vec<Address> {
        if *entry.destination() != SiteName::ANY {
            return vec![entry.to.clone()];
        }
        let named = self.sites.keys().map(|site| Address::new(entry.to.queue().clone(), Some(site.clone())));
        named.chain(self.topics.subscribers()).filter(|to| self.may_enter(entry, to)).collect()
    }

    /// Creates a copy of a new message for each recipient that its origin certainly knows of.
    pub(super) fn add_known_copies(&mut self, mark: Serial) {
        let entry = self.entry(mark);
        let queues = match &entry.recipients {
            _ if entry.options.clear => Vec::new(),
            Recipients::Sites(queue, sites) => {
                sites.iter().map(|site| Address::new(queue.clone(), Some(site.clone()))).collect()
            }
            _ => self.known_queues(entry),
        };
        for to in queues {
            let copy = self.copy_for(mark, &to);
            self.entries[copy.0].was_known = true;
        }
        self.topics.note(&self.entries[mark.0]);
    }

    /// Marks which copies of an accepted message must arrive. Since the message was submitted, its origin may have
    /// learnt that a subscription ended, or may have lost its map.
    pub(super) fn promise_copies(&mut self, mark: Serial) {
        for copy in self.entry(mark).copies.clone() {
            let entry = self.entry(copy);
            let is_named = matches!(entry.recipients, Recipients::Sites(..));
            self.entries[copy.0].owed |= is_named || (entry.was_known && self.is_still_known(entry));
        }
    }

    /// Checks the origin's list of the queues that it sent a message to. Returns the copies for those queues.
    pub(crate) fn listed_copies(&mut self, mark: Serial, queues: &[Address]) -> Vec<Serial> {
        let entry = self.entry(mark);
        // A publisher that is short of space may leave out a temporary subscriber.
        let may_be_left_out =
            |copy: &Entry| copy.to.queue().is_temporary() && self.is_short_of_space(&entry.from);
        let missed = entry
            .copies
            .iter()
            .map(|&copy| self.entry(copy))
            .find(|copy| copy.owed && !queues.contains(&copy.to) && !may_be_left_out(copy));
        let reaches_none = entry.options.strict && queues.is_empty() && !self.is_short_of_space(&entry.from);
        let wrong = missed.map(|copy| &copy.to).or(queues.iter().find(|to| !self.may_enter(entry, to)));
        if let Some(to) = wrong.filter(|_| self.has_kept_store(&entry.from, entry)) {
            self.broken(format!(
                "the origin lists the copies of {mark:?} as {queues:?}, which wrongly includes or omits {to}"
            ));
        }
        self.report(mark, [(reaches_none, "{} is strict, and was accepted though it reaches no queue")]);
        let copies: Vec<_> = queues.iter().map(|to| self.copy_for(mark, to)).collect();
        copies.iter().for_each(|copy| self.entries[copy.0].owed = true);
        copies
    }

    /// The entry of a message's copy for the queue `to`, which is created if necessary.
    pub(super) fn copy_for(&mut self, mark: Serial, to: &Address) -> Serial {
        let entry = self.entry(mark);
        if !entry.recipients.are_several() {
            return mark;
        }
        let known = entry.copies.iter().find(|&&copy| self.entry(copy).to == *to).copied();
        known.unwrap_or_else(|| self.add_copy(mark, to))
    }

    /// The entry of the copy that a lease refers to. Unlike [`copy_for`](Self::copy_for), this allows for retained
    /// values: a queue that subscribes again is sent them again, and each time counts as a new copy.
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

    /// How many extra times a retained value may be sent to one queue. That can happen once a site's copy has expired,
    /// or has been replaced by a late value from a store that the publisher lost.
    pub(super) fn repeats_allowed(&self, Entry { from, options, .. }: &Entry) -> usize {
        if options.retain { self.topics.losses_of(from) + usize::from(options.ttl.is_some()) } else { 0 }
    }

    fn add_copy(&mut self, mark: Serial, to: &Address) -> Serial {
        let message = self.entry(mark);
        let mut copy = Entry { to: to.clone(), copies: Vec::new(), path: Vec::new(), ..message.clone() };
        copy.is_retried = false;
        // If the destination has lost a store, the ledger cannot know whether this copy was in it.
        copy.destroyed |= !self.has_kept_store(copy.destination(), &copy);
        let serial = Serial(self.entries.len());
        self.entries.push(copy);
        self.entries[mark.0].copies.push(serial);
        serial
    }
}
