//! Works out the targets of a batch of messages from what a client has asked for.
//!
//! A [`Plan`] expands the recipients into queues, applies the site's rules to each, checks the options and negotiates
//! any contract. It stores no messages. `submitting.rs` finds space for them and submits them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use waypost_config::filter::Subject;
use waypost_mcl::limits::BODY;
use waypost_mcl::protocol::Batch;
use waypost_mcl::{
    Address, Content, Invalid, Notice, Options, Priority, Qos, QueueName, Recipients, Refusal, ReplyTo,
    RoutePolicy, SiteName, Topic, check_key,
};
use waypost_routing::Constraints;
use wildmatch::WildMatch;

use super::broker::Broker;
use super::{rules, services};
use crate::mesh::Mesh;
use crate::model::{LaneKey, Mailbox, Refusable, Result, SendOptions, Target};
use crate::state::{contracts, permissions, retained};
use crate::store::bodies::large;
use crate::txn::Txn;

/// How the messages of a batch are sent.
pub(crate) struct Plan {
    pub(super) to: Recipients,
    pub(super) options: Options,
    /// The queues that every message is for. This is empty for a publication, whose queues depend on the message.
    addresses: Rc<BTreeSet<Address>>,
    /// The target for each address, or `None` if it is left out. Caching makes a contract count the batch only once.
    targets: BTreeMap<Address, Option<Target>>,
    /// How many messages the plan is for.
    messages: u64,
    /// The total size of those messages.
    bytes: u64,
    /// Whether subscribers have been looked up yet. Only the first lookup may warn that there are none.
    has_begun: bool,
    /// Whether the messages must be stored, even if a rule says best effort.
    must_be_stored: bool,
    /// How much longer than usual the site must remember where the messages went.
    pub(crate) remembered_for: Duration,
    /// The token or remote client that sends the messages.
    pub(crate) sender: Option<Arc<str>>,
    /// The warnings that the sender has still to be given.
    pub(crate) notices: Vec<Notice>,
}

/// An upper bound on what a stored message has besides its content and its topic: an order key, an address for replies, the
/// name of its sender, and some numbers.
const ENVELOPE_BYTES: usize = 768;

/// Turns a publication's targets into those of a withdrawal, which never expires and is not sent to this site's queues.
pub(super) fn adapt_for_withdrawal(tx: &Txn, targets: &mut Vec<Target>) {
    targets.retain(|target| target.lane_key.site != tx.site);
    targets.iter_mut().for_each(|target| target.options.ttl = None);
}

/// The queues that some recipients stand for. Subscribers yield none here, because they are found for each message.
fn expand(tx: &Txn, mesh: &Mesh, broker: &Broker, to: &Recipients) -> Result<BTreeSet<Address>, Refusal> {
    let (queue, sites) = match to {
        Recipients::One(to) => (to.queue(), vec![tx.site_of(to)]),
        Recipients::Sites(queue, sites) => (queue, sites.clone()),
        Recipients::All(queue) => (queue, mesh.router.sites().into_iter().cloned().collect()),
        Recipients::Matching(queue, patterns) => {
            let patterns = Vec::from_iter(patterns.iter().map(|pattern| WildMatch::new(pattern)));
            let known = mesh.router.sites().into_iter().chain(mesh.membership.invited_sites());
            let sites = Vec::from_iter(
                known.filter(|site| patterns.iter().any(|it| it.matches(site.as_str()))).cloned(),
            );
            if sites.is_empty() {
                return Err(Refusal::NoSiteMatches(to.to_string()));
            }
            (queue, sites)
        }
        Recipients::List(queue, list) => {
            (queue, broker.lists.get(list).ok_or(Refusal::UnknownList(list.clone()))?.to_vec())
        }
        Recipients::Any(queue) => (queue, vec![SiteName::ANY]),
        Recipients::Subscribers(topic) if topic.is_for_events() => return Err(Refusal::ReservedTopic),
        Recipients::Subscribers(topic) if !tx.settings.topic_allows_from(topic, &tx.site).or(true) => {
            return Err(Refusal::NotAllowed(topic.to_string()));
        }
        _ => return Ok(BTreeSet::new()),
    };
    Ok(sites.into_iter().map(|site| Address::new(queue.clone(), Some(site))).collect())
}

impl Plan {
    /// Checks a batch and plans for `messages`, which are those of its messages that have still to be sent.
    pub(crate) fn new(
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &Broker,
        batch: &Batch,
        messages: &[Content],
    ) -> Result<Self, Refusal> {
        messages.iter().try_for_each(Content::check)?;
        batch.dedup_ids.iter().try_for_each(|id| check_key(id))?;
        let mut plan = Self::bare(tx, batch.to.clone(), batch.options.clone());
        (plan.messages, plan.bytes) = (messages.len() as u64, messages.iter().map(Content::full_size).sum());
        plan.options.check_for(&plan.to)?;
        if plan.options.clear && plan.bytes > 0 {
            return Err(Invalid::Clear.into());
        }
        if messages.iter().any(|content| content.large.is_some()) {
            if plan.options.qos == Some(Qos::BestEffort) {
                return Err(Invalid::BestEffort.into());
            }
            plan.must_be_stored = true;
        }
        if let Some(ReplyTo::Queue(to)) = &plan.options.reply_to {
            let site = tx.site_of(to);
            if mesh.is_relay_only(&site) {
                return Err(Refusal::RelayOnly(site));
            }
            plan.check_known(mesh, &site, plan.options.strict)?;
        }
        plan.addresses = expand(tx, mesh, broker, &batch.to)?.into();
        if matches!(plan.to, Recipients::All(_)) {
            let mut left_out = mesh
                .membership
                .invited_sites()
                .filter(|site| !mesh.router.knows(site) && !mesh.is_kept_apart(site));
            let first = left_out.next().cloned();
            plan.notices.extend(
                first.map(|first| Notice::InvitedLeftOut { first, count: 1 + left_out.count() as u32 }),
            );
        }
        plan.targets_for(tx, mesh, broker, &plan.addresses.clone())?;
        if plan.is_best_effort() && !batch.dedup_ids.is_empty() {
            return Err(Invalid::BestEffort.into());
        }
        Ok(plan)
    }

    /// A plan for a publication that the agent makes itself, which is stored whatever the site's rules say.
    pub(crate) fn assured(tx: &Txn, topic: Topic, mut options: Options) -> Self {
        options.qos = Some(Qos::Assured);
        Self::bare(tx, Recipients::Subscribers(topic), options)
    }

    /// A plan with no queues yet.
    fn bare(tx: &Txn, to: Recipients, mut options: Options) -> Self {
        if let Some(ReplyTo::Queue(address)) = &mut options.reply_to {
            // A reply address with no site means the caller's site, wherever the request is served.
            *address = tx.with_site(address);
        }
        Self {
            must_be_stored: options.retain || options.supersede,
            to,
            options,
            addresses: Rc::default(),
            targets: BTreeMap::new(),
            messages: 0,
            bytes: 0,
            has_begun: false,
            remembered_for: Duration::ZERO,
            sender: None,
            notices: Vec::new(),
        }
    }

    /// The highest priority among the targets that are known so far, or else the one that the sender asked for.
    pub(crate) fn priority(&self) -> Priority {
        let planned = self.targets.values().flatten().map(|target| target.options.priority).max();
        planned.or(self.options.priority).unwrap_or_default()
    }

    /// Whether the messages are best effort for every target, so that nothing is stored.
    pub(crate) fn is_best_effort(&self) -> bool {
        let mut targets = self.addresses.iter().filter_map(|to| self.targets[to].as_ref()).peekable();
        self.options.qos == Some(Qos::BestEffort)
            || (targets.peek().is_some() && targets.all(|target| target.best_effort))
    }

    /// The present targets of the first of `messages`, and how many consecutive messages have those same targets.
    pub(crate) fn next(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &Broker,
        messages: &[Content],
    ) -> Refusable<(Vec<Target>, usize)> {
        large::check_complete(&tx.store, &messages[0])?;
        // A message with a large body goes alone. The others may share one stored body, whose size has a limit.
        let (of_each, mut bytes) = (self.topic().map_or(0, |topic| topic.ascii().len()) + ENVELOPE_BYTES, 0);
        let fits = |content: &&Content| {
            bytes += content.size() + 6 * content.headers.len() + of_each;
            content.large.is_none() && bytes <= BODY
        };
        let small = messages.iter().take_while(fits).count();
        let messages = &messages[..small.max(1)];
        let Recipients::Subscribers(topic) = &self.to else {
            let mut targets = self.targets_for(tx, mesh, broker, &self.addresses.clone())?;
            targets.iter_mut().for_each(|target| services::bind_new(tx, mesh, broker, &mut target.lane_key));
            self.check_reached(&targets)?;
            return Ok((targets, messages.len()));
        };
        if self.options.clear {
            let (topic, watchers) = (topic.clone(), mesh.directory.watchers(topic).collect());
            let mut targets = self.targets_for(tx, mesh, broker, &watchers)?;
            adapt_for_withdrawal(tx, &mut targets);
            let other = retained::other_publisher(tx, &topic)?;
            self.notices.extend(other.map(|site| Notice::RetainedElsewhere(topic, site)));
            return Ok((targets, 1));
        }
        let priority = self.options.priority.unwrap_or_default();
        let mut was_unjudged = false;
        let mut wanted_by = |content| {
            let subject = Subject::new(content, priority, &tx.site, Some(topic));
            let subscribers = mesh.directory.subscribers(topic, &subject);
            was_unjudged |= subject.was_unjudged();
            subscribers
        };
        let subscribers = wanted_by(&messages[0]);
        // A topic value has a parcel to itself, so that it can be superseded alone.
        let rest = if self.options.retain || self.options.supersede { &[] } else { &messages[1..] };
        let alike = if mesh.directory.has_filters() {
            rest.iter().take_while(|content| wanted_by(content) == subscribers).count()
        } else {
            rest.len()
        };
        if self.options.retain && !retained::has_space(tx, topic)? {
            return Err(Refusal::TooManyRetained.into());
        }
        if was_unjudged {
            self.notices.push(Notice::Unfiltered(topic.clone()));
        }
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        // There is no warning if the topic has subscribers, and their filters have rejected the publication.
        let is_filtered_out = subscribers.is_empty() && mesh.directory.watchers(topic).next().is_some();
        let topic = topic.clone();
        let targets = self.targets_for(tx, mesh, broker, &subscribers)?;
        self.check_reached(&targets)?;
        if is_first && targets.is_empty() && !self.options.retain && !is_filtered_out {
            let table = format!("topic.\"{topic}\"");
            self.notices.push(Notice::NoSubscribers(topic));
            self.notices.extend(mesh.is_leaf().then_some(Notice::LeavesLeftOut(table)));
        }
        Ok((targets, 1 + alike))
    }

    /// Refuses a strict message that no queue would get, unless it is kept as a retained value.
    fn check_reached(&self, targets: &[Target]) -> Result<(), Refusal> {
        if self.options.strict && targets.is_empty() && !self.options.retain {
            return Err(Refusal::ReachesNoQueue(self.to.to_string()));
        }
        Ok(())
    }

    /// The targets for some addresses: one for each queue, even if rules or aliases lead several addresses to it.
    pub(crate) fn targets_for(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &Broker,
        addresses: &BTreeSet<Address>,
    ) -> Result<Vec<Target>, Refusal> {
        let mut targets = Vec::with_capacity(addresses.len());
        for to in addresses {
            if !self.targets.contains_key(to) {
                let target = self.target(tx, mesh, broker, to)?;
                self.targets.insert(to.clone(), target);
            }
            targets.extend(self.targets[to].clone());
        }
        targets.sort_by_cached_key(|target| target.lane_key.flow());
        targets.dedup_by_key(|target| target.lane_key.flow());
        Ok(targets)
    }

    /// Works out the target for one address, or `None` if the address is left out.
    fn target(
        &mut self,
        tx: &mut Txn,
        mesh: &mut Mesh,
        broker: &Broker,
        asked: &Address,
    ) -> Result<Option<Target>, Refusal> {
        if asked.queue().is_for_admins() {
            return self.target_of_order(tx, mesh, asked);
        }
        let (to, mut options) = broker.rules.apply(tx, asked, &self.options, self.must_be_stored);
        if to.queue().is_for_admins() {
            return Err(Refusal::NotAllowed(to.queue().to_string()));
        }
        let site = to.site().expect("the rules return an address with a site").clone();
        let is_local = site == tx.site;
        let queue = if is_local { tx.settings.resolve(to.queue()) } else { to.queue() }.clone();
        if is_local && self.to.are_several() {
            options.route = RoutePolicy::default();
        }
        let is_missing = is_local && broker.mailboxes.queues.check_exists(&tx.settings, &queue).is_err();
        let is_closed = is_local && !tx.settings.allow_from_of(&queue).judge(&site).or(true);
        let is_withheld = !is_local && site != SiteName::ANY && !self.may_send_to(tx, mesh, &queue, &site);
        let is_avoided = self.options.route.avoid.contains(&site);
        // A queue that the sender did not name itself is left out, and causes no error, if it cannot have the message.
        let is_named = matches!(self.to, Recipients::One(_) | Recipients::Sites(..));
        if !is_named && self.to.are_several() && (is_missing || is_closed || is_withheld || is_avoided) {
            return Ok(None);
        }
        if is_closed {
            tx.audit_not_allowed(&Mailbox::Queue(queue.clone()), &site, self.messages as usize);
            return Err(Refusal::NotAllowed(queue.to_string()));
        }
        if mesh.is_relay_only(&site) {
            return Err(Refusal::RelayOnly(site));
        }
        if is_withheld {
            return Err(Refusal::NotAllowedTo(queue, site));
        }
        rules::check(tx, &to, &options)?;

        let RoutePolicy { via, avoid, max_hops, .. } = options.route;
        let mut constraints = Constraints { via, avoid, max_hops, untimed: false };
        constraints.pass(&tx.site);
        // Equal route policies must share a lane, however they were written.
        constraints.avoid.sort();
        constraints.avoid.dedup();
        let anywhere = site == SiteName::ANY;
        if anywhere && services::providers(tx, mesh, &queue).is_empty() {
            if options.strict {
                return Err(Refusal::NoService(queue));
            }
            self.notices.push(Notice::NoService(queue.clone()));
            self.notices.extend(mesh.is_leaf().then(|| Notice::LeavesLeftOut(format!("queue.\"{queue}\""))));
        }
        let is_explicit = !anywhere
            && !matches!(self.to, Recipients::All(_) | Recipients::Matching(..) | Recipients::Subscribers(_));
        for site in is_explicit.then_some(&site).into_iter().chain(&constraints.via) {
            self.check_known(mesh, site, options.strict)?;
        }

        let priority = options.priority.unwrap_or_default();
        let mailbox = Mailbox::Queue(queue);
        let mut lane_key = LaneKey { site, mailbox, priority, constraints, anywhere, large: false };
        let Options { ttl, awaited, .. } = options;
        let mut sending = SendOptions { ttl, awaited, ..SendOptions::plain(priority) };
        if let Some(Qos::Contract(name)) = &options.qos {
            let mut bound = lane_key.clone();
            services::bind_new(tx, mesh, broker, &mut bound);
            let predict = |tx: &Txn, priority| {
                broker.outbox.predict(tx, mesh, &LaneKey { priority, ..bound.clone() }, self.bytes)
            };
            let agreement = contracts::negotiate(tx, name, options.priority, self.messages, predict)?;
            lane_key.priority = agreement.priority;
            (sending.priority, sending.contract) = (agreement.priority, agreement.contract);
            self.notices.extend(agreement.notices);
        }
        Ok(Some(Target { lane_key, options: sending, best_effort: options.qos == Some(Qos::BestEffort) }))
    }

    /// The target for one of the queues for admin sites. No rule or list of the config applies to those, and a
    /// subscription by one is ignored.
    fn target_of_order(
        &mut self,
        tx: &Txn,
        mesh: &mut Mesh,
        to: &Address,
    ) -> Result<Option<Target>, Refusal> {
        let site = tx.site_of(to);
        if !matches!(self.to, Recipients::One(_)) {
            return Ok(None);
        } else if mesh.is_relay_only(&site) {
            return Err(Refusal::RelayOnly(site));
        } else if site == tx.site && !permissions::takes_orders_from(&tx.settings, mesh, &site) {
            return Err(Refusal::Forbidden(format!("\"{site}\" has remote_admin = false in its config")));
        }
        self.check_known(mesh, &site, false)?;
        let priority = self.options.priority.unwrap_or_default();
        let options = SendOptions { ttl: self.options.ttl, ..SendOptions::plain(priority) };
        Ok(Some(Target::assured(LaneKey::new(site, Mailbox::Queue(to.queue().clone()), priority), options)))
    }

    /// Whether the messages may go to a queue at another site. A sender that names a leaf needs no `allow_to` for it.
    fn may_send_to(&self, tx: &Txn, mesh: &Mesh, queue: &QueueName, site: &SiteName) -> bool {
        match &self.to {
            Recipients::Subscribers(topic) => permissions::may_publish_to(&tx.settings, mesh, topic, site),
            Recipients::All(_) | Recipients::Matching(..) => {
                permissions::may_choose(&tx.settings, mesh, queue, site)
            }
            _ => !mesh.is_barred(site) && tx.settings.queue_allows_to(queue, site).or(true),
        }
    }

    /// The topic, if the messages are publications.
    pub(super) fn topic(&self) -> Option<&Topic> {
        if let Recipients::Subscribers(topic) = &self.to { Some(topic) } else { None }
    }

    /// Warns the sender about a site that is not on the map, or refuses the message if it is `strict`. A request that
    /// names a revoked site is always refused.
    fn check_known(&mut self, mesh: &mut Mesh, site: &SiteName, strict: bool) -> Result<(), Refusal> {
        let is_revoked = mesh.membership.is_gone(site);
        if is_revoked && (strict || self.options.reply_to.is_some()) {
            return Err(Refusal::RevokedSite(site.clone()));
        }
        let kind = if is_revoked { Notice::RevokedSite } else { Notice::UnknownSite };
        let notice = kind(site.clone());
        if !mesh.router.knows(site) && !self.notices.contains(&notice) {
            mesh.router.refresh(Some(site));
            if strict {
                return Err(Refusal::UnknownSite(site.clone()));
            }
            self.notices.push(notice);
        }
        Ok(())
    }
}
