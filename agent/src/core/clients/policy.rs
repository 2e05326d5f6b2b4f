//! The conversion of what a client asks into what is sent: the site's rules, the checks, and contracts.

use waypost_mcl::limits::LONGEST_TIME;
use waypost_mcl::protocol::Batch;
use waypost_mcl::{
    Address, Content, Due, Invalid, Notice, Options, Qos, Refusal, ReplyTo, RoutePolicy, check_key,
};
use waypost_routing::Constraints;
use wildmatch::WildMatch;

use crate::core::context::Context;
use crate::core::contracts;
use crate::core::outbox::Heading;
use crate::core::parcel::{Letter, Mailbox};
use crate::core::post::{Post, Terms};

/// How the messages of a batch are sent.
pub(super) struct Plan {
    pub(super) heading: Heading,
    pub(super) terms: Terms,
    /// What each letter has beside its content.
    pub(super) letter: Letter,
    pub(super) best_effort: bool,
    pub(super) notices: Vec<Notice>,
}

/// The address with its site named.
pub(super) fn in_full(cx: &Context, address: &Address) -> Address {
    Address::new(address.queue().clone(), Some(address.site().unwrap_or(&cx.site).clone()))
}

impl Plan {
    pub(super) fn letter(&self, content: Content) -> Letter {
        Letter { content, ..self.letter.clone() }
    }

    /// Plans for `messages`, which are those of the batch that have still to be sent.
    pub(super) fn new(
        cx: &mut Context,
        post: &Post,
        batch: &Batch,
        messages: &[Content],
    ) -> Result<Self, Refusal> {
        messages.iter().try_for_each(Content::check)?;
        batch.dedup_ids.iter().try_for_each(|id| check_key(id))?;
        let (to, options) = apply_rules(cx, &batch.to, &batch.options);
        let site = to.site().expect("the rules name it").clone();
        check(cx, &to, &options)?;
        let best_effort = options.qos == Some(Qos::BestEffort);
        if best_effort && !batch.dedup_ids.is_empty() {
            return Err(Invalid::BestEffort.into());
        }

        let RoutePolicy { via, avoid, max_hops, .. } = options.route;
        let mut constraints = Constraints { via, avoid, max_hops, untimed: false };
        constraints.pass(&cx.site);
        // One policy is one lane, however it was written.
        constraints.avoid.sort();
        constraints.avoid.dedup();
        let reply_to = options.reply_to.map(|reply_to| match reply_to {
            // A bare reply address is the caller's, wherever the request is served.
            ReplyTo::Queue(address) => ReplyTo::Queue(in_full(cx, &address)),
            other => other,
        });

        let mut notices = Vec::new();
        let reply_site = if let Some(ReplyTo::Queue(to)) = &reply_to { to.site() } else { None };
        for site in [&site].into_iter().chain(&constraints.via).chain(reply_site) {
            if !cx.router.knows(site) {
                cx.router.refresh(Some(site));
                if options.strict {
                    return Err(Refusal::UnknownSite(site.clone()));
                }
                notices.push(Notice::UnknownSite(site.clone()));
            }
        }

        let priority = options.priority.unwrap_or_default();
        let mut heading =
            Heading { site, mailbox: Mailbox::Queue(to.queue().clone()), priority, constraints };
        let mut terms = Terms { ttl: options.ttl, awaited: options.awaited, ..Terms::plain(priority) };
        if let Some(Qos::Contract(name)) = &options.qos {
            let bytes = messages.iter().map(Content::size).sum();
            let predict = |cx: &mut Context, priority| {
                post.outbox.predict(cx, &Heading { priority, ..heading.clone() }, bytes)
            };
            let agreement = contracts::negotiate(cx, name, options.priority, messages.len() as u64, predict)?;
            (heading.priority, terms.priority, terms.contract) =
                (agreement.priority, agreement.priority, agreement.contract);
            notices.extend(agreement.notices);
        }
        let letter = Letter { reply_to, order_key: options.order_key, due: options.due, ..Letter::default() };
        Ok(Self { heading, terms, letter, best_effort, notices })
    }
}

/// The address, with its site named, and the options that the site's rules make of those asked for.
fn apply_rules(cx: &Context, asked_to: &Address, asked: &Options) -> (Address, Options) {
    let (mut options, mut queue, mut site) = (asked.clone(), None, None);
    let text = if cx.settings.rules.is_empty() { String::new() } else { in_full(cx, asked_to).to_string() };
    for rule in cx.settings.rules.iter().filter(|rule| WildMatch::new(&rule.pattern).matches(&text)) {
        options.or(&rule.options);
        queue = queue.or(rule.queue.as_ref());
        site = site.or(rule.site.as_ref());
    }
    let site = site.or(asked_to.site()).unwrap_or(&cx.site);
    // A rule is for many messages. What cannot apply to this one is no fault of its sender's.
    if *site == cx.site {
        options.route = asked.route.clone();
    }
    if asked.qos.is_none() && options.check(None) == Err(Invalid::BestEffort) {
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
