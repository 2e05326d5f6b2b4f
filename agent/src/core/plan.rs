//! The conversion of what a client asks into what is sent: the recipients, the site's rules, the checks, and
//! contracts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use waypost_config::filter::Subject;
use waypost_mcl::limits::LONGEST_TIME;
use waypost_mcl::protocol::Batch;
use waypost_mcl::{
    Address, Content, Due, Full, Invalid, MessageId, Notice, Options, Priority, Qos, Recipients, Refusal,
    ReplyTo, RoutePolicy, SiteName, check_key,
};
use waypost_routing::Constraints;

use super::context::Context;
use super::editions::{Edition, Retained, Stamp};
use super::mailboxes::note_dropped;
use super::outbox::Heading;
use super::parcel::{Letter, Mailbox};
use super::post::{Filing, Leg, Post, Terms};
use super::store;
use super::topics::{retained, withdrawing};
use super::{contracts, large, services};

/// How the messages of a batch are sent.
pub(crate) struct Plan {
    to: Recipients,
    options: Options,
    /// The queues that every message is for, unless its subscribers decide.
    addresses: BTreeSet<Address>,
    /// Worked out once for each queue, so that a contract counts the batch once. With `None`, it is left out.
    legs: BTreeMap<Address, Option<Leg>>,
    /// The number of messages, and their bytes.
    load: (u64, usize),
    begun: bool,
    /// Whether no rule may make it best effort.
    needs_a_disk: bool,
    /// For how much longer than usual the site must know where its messages went.
    pub(crate) remembered_for: Duration,
    /// What the sender has still to be told.
    pub(crate) notices: Vec<Notice>,
}

/// The address with its site named.
pub(crate) fn in_full(cx: &Context, address: &Address) -> Address {
    Address::new(address.queue().clone(), Some(address.site().unwrap_or(&cx.site).clone()))
}

impl Plan {
    /// Plans for `messages`, which are those of the batch that have still to be sent.
    pub(crate) fn new(
        cx: &mut Context,
        post: &Post,
        batch: &Batch,
        messages: &[Content],
    ) -> Result<Self, Refusal> {
        messages.iter().try_for_each(Content::check)?;
        batch.dedup_ids.iter().try_for_each(|id| check_key(id))?;
        let mut plan = Self::bare(cx, batch.to.clone(), batch.options.clone());
        plan.load = (messages.len() as u64, messages.iter().map(Content::full_size).sum());
        plan.options.check_for(&plan.to)?;
        if plan.options.clear && plan.load.1 > 0 {
            return Err(Invalid::Clear.into());
        }
        if messages.iter().any(|content| content.large.is_some()) {
            if plan.options.qos == Some(Qos::BestEffort) {
                return Err(Invalid::BestEffort.into());
            }
            plan.needs_a_disk = true;
        }
        let reply_site =
            if let Some(ReplyTo::Queue(to)) = &plan.options.reply_to { to.site().cloned() } else { None };
        reply_site.map_or(Ok(()), |site| plan.check_known(cx, &site, plan.options.strict))?;

        let (queue, sites) = match &batch.to {
            Recipients::One(to) => (to.queue(), vec![to.site().unwrap_or(&cx.site).clone()]),
            Recipients::Sites(queue, sites) => (queue, sites.clone()),
            Recipients::All(queue) => (queue, cx.router.sites().into_iter().cloned().collect()),
            Recipients::List(queue, list) => {
                (queue, post.lists.get(list).ok_or(Refusal::UnknownList(list.clone()))?.to_vec())
            }
            Recipients::Any(queue) => (queue, vec![SiteName::ANY]),
            Recipients::Subscribers(topic) if topic.is_of_events() => return Err(Refusal::ReservedTopic),
            Recipients::Subscribers(topic) if !cx.settings.topic_takes(topic, &cx.site) => {
                return Err(Refusal::NotAllowed(topic.to_string()));
            }
            _ => return plan.checked(batch),
        };
        plan.addresses = sites.into_iter().map(|site| Address::new(queue.clone(), Some(site))).collect();
        plan.legs_to(cx, post, &plan.addresses.clone())?;
        plan.checked(batch)
    }

    fn checked(self, batch: &Batch) -> Result<Self, Refusal> {
        if self.is_best_effort() && !batch.dedup_ids.is_empty() {
            Err(Invalid::BestEffort.into())
        } else {
            Ok(self)
        }
    }

    /// A plan with no queues yet.
    pub(crate) fn bare(cx: &Context, to: Recipients, mut options: Options) -> Self {
        if let Some(ReplyTo::Queue(address)) = &mut options.reply_to {
            // A bare reply address is the caller's, wherever the request is served.
            *address = in_full(cx, address);
        }
        Self {
            needs_a_disk: options.retain || options.supersede,
            to,
            options,
            addresses: BTreeSet::new(),
            legs: BTreeMap::new(),
            load: (0, 0),
            begun: false,
            remembered_for: Duration::ZERO,
            notices: Vec::new(),
        }
    }

    /// How urgent its messages are, as far as that is known.
    pub(crate) fn priority(&self) -> Priority {
        let planned = self.legs.values().flatten().map(|leg| leg.terms.priority).max();
        planned.or(self.options.priority).unwrap_or_default()
    }

    /// Whether nothing of it is stored.
    pub(crate) fn is_best_effort(&self) -> bool {
        let mut legs = self.addresses.iter().filter_map(|to| self.legs[to].as_ref()).peekable();
        self.options.qos == Some(Qos::BestEffort)
            || (legs.peek().is_some() && legs.all(|leg| leg.best_effort))
    }

    /// The legs of the first of `messages` as things stand, and how many of them go the same way.
    pub(crate) fn next(
        &mut self,
        cx: &mut Context,
        post: &Post,
        messages: &[Content],
    ) -> Result<(Vec<Leg>, usize), Refusal> {
        if !large::is_here(cx, &messages[0]) {
            return Err(Refusal::NoSuchBody);
        }
        // A message with a large body goes alone.
        let messages =
            &messages[..messages.iter().take_while(|content| content.large.is_none()).count().max(1)];
        let Recipients::Subscribers(topic) = &self.to else {
            let mut legs = self.legs_to(cx, post, &self.addresses.clone())?;
            legs.iter_mut().for_each(|leg| services::bind_new(cx, post, &mut leg.heading));
            return self.check_reached(legs).map(|legs| (legs, messages.len()));
        };
        if self.options.clear {
            let (topic, watchers) = (topic.clone(), cx.directory.watchers(topic).collect());
            let mut legs = self.legs_to(cx, post, &watchers)?;
            withdrawing::adapt(cx, &mut legs);
            self.notices.extend(
                retained::other_publisher(cx, &topic).map(|site| Notice::RetainedElsewhere(topic, site)),
            );
            return Ok((legs, 1));
        }
        let priority = self.options.priority.unwrap_or_default();
        let mut was_unjudged = false;
        let mut wanted_by = |content| {
            let subject = Subject::new(content, priority, &cx.site, Some(topic));
            let subscribers = cx.directory.subscribers(topic, &subject);
            was_unjudged |= subject.was_unjudged();
            subscribers
        };
        let subscribers = wanted_by(&messages[0]);
        // A value has a parcel to itself, so that it can be superseded alone.
        let rest = if self.options.retain || self.options.supersede { &[] } else { &messages[1..] };
        let alike = if cx.directory.has_filters() {
            rest.iter().take_while(|content| wanted_by(content) == subscribers).count()
        } else {
            rest.len()
        };
        if self.options.retain && !retained::has_room(cx, topic) {
            return Err(Refusal::TooManyRetained);
        }
        if was_unjudged {
            self.notices.push(Notice::Unfiltered(topic.clone()));
        }
        let is_first = !std::mem::replace(&mut self.begun, true);
        // A filter that rejects a publication does as its subscriber wishes, which is no cause for a warning.
        let is_filtered_out = subscribers.is_empty() && cx.directory.watchers(topic).next().is_some();
        let topic = topic.clone();
        let legs = self.legs_to(cx, post, &subscribers).and_then(|legs| self.check_reached(legs))?;
        if is_first && legs.is_empty() && !self.options.retain && !is_filtered_out {
            self.notices.push(Notice::NoSubscribers(topic));
        }
        Ok((legs, 1 + alike))
    }

    /// Refuses a strict message that no queue would get, unless it is kept as a retained value.
    fn check_reached(&self, legs: Vec<Leg>) -> Result<Vec<Leg>, Refusal> {
        let is_lost = legs.is_empty() && !self.options.retain;
        if is_lost && self.options.strict {
            Err(Refusal::ReachesNoQueue(self.to.to_string()))
        } else {
            Ok(legs)
        }
    }

    fn is_publication(&self) -> bool {
        matches!(self.to, Recipients::Subscribers(_))
    }

    pub(crate) fn is_for_temporary_subscriber(&self, heading: &Heading) -> bool {
        self.is_publication() && heading.mailbox.as_queue().is_some_and(|queue| queue.is_temporary())
    }

    /// Has the queues that would rather lose their oldest messages make room for some of these sizes. A temporary
    /// subscriber that still has none is left out, so that it never holds a publisher back.
    pub(crate) fn make_room(
        &self,
        cx: &mut Context,
        post: &mut Post,
        legs: &mut Vec<Leg>,
        sizes: &[usize],
    ) -> store::Result<()> {
        for leg in legs.iter().filter(|leg| !leg.best_effort) {
            post.make_room(cx, &leg.heading, self.is_publication())?;
        }
        let must_miss_it = |leg: &mut Leg| {
            let is_full = || matches!(post.room_for(cx, &leg.heading, None, sizes), Err(Refusal::Full(_)));
            !leg.best_effort && self.is_for_temporary_subscriber(&leg.heading) && is_full()
        };
        for leg in legs.extract_if(.., must_miss_it).collect::<Vec<_>>() {
            note_dropped(cx, &leg.heading.address(), sizes.len() as u64);
        }
        Ok(())
    }

    /// How many messages of these sizes there is room for on one leg: at least one, or else why none.
    pub(crate) fn room_for(
        &self,
        cx: &Context,
        post: &Post,
        heading: &Heading,
        sizes: &[usize],
    ) -> Result<usize, Refusal> {
        let is_its_backlog = |full: &Full| match full {
            Full::QueueMessages(..) | Full::QueueBytes(..) => true,
            Full::Share { held, .. } => *held > 0,
            _ => false,
        };
        post.room_for(cx, heading, self.options.reply_to.as_ref(), sizes).map_err(|refusal| match refusal {
            Refusal::Full(full) if self.is_publication() && is_its_backlog(&full) => {
                Refusal::Full(Full::Subscriber { to: heading.address(), cause: full.to_string() })
            }
            other => other,
        })
    }

    /// Sends messages that go the same way. Their ids follow `first`.
    pub(crate) fn carry_out(
        &self,
        cx: &mut Context,
        post: &mut Post,
        mut legs: Vec<Leg>,
        first: &MessageId,
        messages: &[Content],
    ) -> store::Result<()> {
        let Options { reply_to, order_key, due, retain, supersede, clear, .. } = self.options.clone();
        let mut letter = Letter { reply_to, order_key, due, ..Letter::dated(cx) };
        if let Recipients::Subscribers(topic) = &self.to {
            letter.topic = Some(topic.clone());
            if retain || supersede {
                let stamp = Stamp::next(cx)?;
                legs.iter_mut()
                    .for_each(|leg| leg.terms.edition = Some(Edition::new(topic, stamp, supersede)));
                letter.retained = retain.then_some(Retained { stamp, replayed: false });
                if clear {
                    letter.blank = true;
                    retained::expire(cx, topic, &cx.site.clone())?;
                } else if retain {
                    withdrawing::from_those_left_out(cx, post, (topic, stamp), first, &legs)?;
                }
            }
        }
        let letters: Vec<_> =
            messages.iter().map(|content| Letter { content: content.clone(), ..letter.clone() }).collect();
        if retain && !clear {
            retained::publish(cx, first, &letters[0], &self.options)?;
        }
        let is_stored = !self.is_best_effort();
        if is_stored {
            cx.calendar.note_use_of_clock();
        }
        let filing = Filing {
            for_several: self.to.are_several() && is_stored,
            kept_from: cx.now + self.remembered_for,
        };
        post.send(cx, &legs, filing, first, letters)
    }

    /// One leg for each queue, though rules or aliases lead several addresses to it.
    pub(crate) fn legs_to(
        &mut self,
        cx: &mut Context,
        post: &Post,
        addresses: &BTreeSet<Address>,
    ) -> Result<Vec<Leg>, Refusal> {
        let mut legs = BTreeMap::new();
        for to in addresses {
            if !self.legs.contains_key(to) {
                let leg = self.leg(cx, post, to)?;
                self.legs.insert(to.clone(), leg);
            }
            if let Some(leg) = &self.legs[to] {
                legs.entry(leg.heading.flow()).or_insert_with(|| leg.clone());
            }
        }
        Ok(legs.into_values().collect())
    }

    fn leg(&mut self, cx: &mut Context, post: &Post, asked: &Address) -> Result<Option<Leg>, Refusal> {
        let (to, mut options) = apply_rules(cx, asked, &self.options, self.needs_a_disk);
        let site = to.site().expect("the rules name it").clone();
        let is_named = matches!(self.to, Recipients::One(_) | Recipients::Sites(..));
        let queue = if site == cx.site { cx.settings.resolve(to.queue()) } else { to.queue() }.clone();
        if site == cx.site && self.to.are_several() {
            options.route = RoutePolicy::default();
        }
        // Of those that the sender did not name, it has ruled out what it avoids, and this site need not have the queue.
        let is_missing = site == cx.site && post.mailboxes.queues.check_exists(cx, &queue).is_err();
        let is_closed = site == cx.site && !cx.settings.queue_takes(&queue, &site);
        let is_withheld = matches!(&self.to, Recipients::Subscribers(topic) if site != cx.site && !cx.settings.topic_goes(topic, &site));
        if !is_named
            && self.to.are_several()
            && (is_missing || is_closed || is_withheld || self.options.route.avoid.contains(&site))
        {
            return Ok(None);
        }
        if is_closed {
            cx.audit_turning_away(&Mailbox::Queue(queue.clone()), &site, self.load.0 as usize);
            return Err(Refusal::NotAllowed(queue.to_string()));
        }
        check(cx, &to, &options)?;

        let RoutePolicy { via, avoid, max_hops, .. } = options.route;
        let mut constraints = Constraints { via, avoid, max_hops, untimed: false };
        constraints.pass(&cx.site);
        // One policy is one lane, however it was written.
        constraints.avoid.sort();
        constraints.avoid.dedup();
        let anywhere = site == SiteName::ANY;
        if anywhere && cx.directory.providers(&queue).next().is_none() {
            if options.strict {
                return Err(Refusal::NoService(queue));
            }
            self.notices.push(Notice::NoService(queue.clone()));
        }
        let is_given = !anywhere && !matches!(self.to, Recipients::All(_) | Recipients::Subscribers(_));
        for site in is_given.then_some(&site).into_iter().chain(&constraints.via) {
            self.check_known(cx, site, options.strict)?;
        }

        let priority = options.priority.unwrap_or_default();
        let mut heading =
            Heading { site, mailbox: Mailbox::Queue(queue), priority, constraints, anywhere, large: false };
        let mut terms = Terms { ttl: options.ttl, awaited: options.awaited, ..Terms::plain(priority) };
        if let Some(Qos::Contract(name)) = &options.qos {
            let mut bound = heading.clone();
            services::bind_new(cx, post, &mut bound);
            let (messages, bytes) = self.load;
            let predict = |cx: &mut Context, priority| {
                post.outbox.predict(cx, &Heading { priority, ..bound.clone() }, bytes)
            };
            let agreement = contracts::negotiate(cx, name, options.priority, messages, predict)?;
            (heading.priority, terms.priority, terms.contract) =
                (agreement.priority, agreement.priority, agreement.contract);
            self.notices.extend(agreement.notices);
        }
        Ok(Some(Leg { heading, terms, best_effort: options.qos == Some(Qos::BestEffort) }))
    }

    fn check_known(&mut self, cx: &mut Context, site: &SiteName, strict: bool) -> Result<(), Refusal> {
        let is_revoked = cx.roll.is_gone(site);
        if is_revoked && (strict || self.options.reply_to.is_some()) {
            return Err(Refusal::RevokedSite(site.clone()));
        }
        let notice =
            if is_revoked { Notice::RevokedSite(site.clone()) } else { Notice::UnknownSite(site.clone()) };
        if !cx.router.knows(site) && !self.notices.contains(&notice) {
            cx.router.refresh(Some(site));
            if strict {
                return Err(Refusal::UnknownSite(site.clone()));
            }
            self.notices.push(notice);
        }
        Ok(())
    }
}

/// The address and the options that the site's rules make of those asked for. The address names its site.
fn apply_rules(cx: &Context, asked_to: &Address, asked: &Options, needs_a_disk: bool) -> (Address, Options) {
    let (mut options, mut queue, mut site) = (asked.clone(), None, None);
    let text = if cx.rules.is_empty() { String::new() } else { asked_to.to_string() };
    for (_, rule) in cx.rules.iter().zip(&cx.settings.rules).filter(|(pattern, _)| pattern.matches(&text)) {
        options.or(&rule.options);
        queue = queue.or(rule.queue.as_ref());
        site = site.or(rule.site.as_ref());
    }
    let site = site.or(asked_to.site()).unwrap_or(&cx.site);
    // A rule is for many messages. What cannot apply to this one is no fault of its sender's.
    if *site == cx.site {
        options.route = asked.route.clone();
    }
    let needs_a_disk = needs_a_disk || options.check(None) == Err(Invalid::BestEffort);
    if asked.qos.is_none() && options.qos == Some(Qos::BestEffort) && needs_a_disk {
        options.qos = None;
    }
    (Address::new(queue.unwrap_or(asked_to.queue()).clone(), Some(site.clone())), options)
}

fn check(cx: &Context, to: &Address, options: &Options) -> Result<(), Invalid> {
    if to.site() == Some(&cx.site) && options.route != RoutePolicy::default() {
        return Err(Invalid::RouteToSelf);
    }
    options.check(to.site())?;
    if options.route.avoid.contains(&cx.site) {
        return Err(Invalid::AvoidsItsOwnRoute(cx.site.clone()));
    }
    if let Some(Due::At(date)) = options.due {
        let delay = date.saturating_sub(cx.router.date(cx.now));
        if delay > LONGEST_TIME {
            return Err(Invalid::Time);
        }
        if options.ttl.is_some_and(|ttl| delay >= ttl) {
            return Err(Invalid::DueAfterExpiry);
        }
    }
    Ok(())
}
