//! What a client may ask, and what of it goes in the audit log.

use waypost_mcl::access::{Grant, Limit, Lineage};
use waypost_mcl::protocol::{Batch, Request, Selection, Tend};
use waypost_mcl::{Lease, MessageId, QueueName, Recipients, Refusal, ReplyTo, Subscription};
use wildmatch::WildMatch;

use crate::core::context::Context;
use crate::core::plan::in_full;
use crate::core::roll::Unwelcome;
use crate::core::store::{Result, Table};

/// The bits of an id's counter that count. Those above them name the limited client that sent the message, so that
/// it can be kept to its own messages and replies without a row for each.
const COUNTING_BITS: u32 = 44;

/// The length of the name of a temporary queue that a client has drawn at random.
const UNGUESSABLE: usize = 33;

/// Who is at the other end of a connection.
pub(super) struct Visitor {
    pub(super) grant: Grant,
    /// That of its credentials, if it is on another machine.
    pub(super) lineage: Option<Lineage>,
    /// Whether it is the folder's owner, and not a door that acts for somebody.
    pub(super) is_owner: bool,
    /// What is added to the counters of its ids.
    pub(super) mark: u64,
    /// Why it was not welcome when it came. It has no mark, so that stands for as long as it is connected.
    pub(super) barred: Option<Unwelcome>,
}

impl Default for Visitor {
    fn default() -> Self {
        let grant = Grant { who: "local".into(), limit: None };
        Self { grant, lineage: None, is_owner: true, mark: 0, barred: None }
    }
}

impl Visitor {
    pub(super) fn new(cx: &mut Context, grant: Grant, lineage: Option<Lineage>) -> Result<Self> {
        let barred = lineage.as_ref().and_then(|lineage| cx.admit(lineage).err());
        let is_marked = grant.limit.is_some() && barred.is_none();
        let mark = if is_marked { number_of(cx, &grant.who)? << COUNTING_BITS } else { 0 };
        Ok(Self { grant, lineage, is_owner: false, mark, barred })
    }

    pub(super) fn check(&self, cx: &Context, request: &Request) -> std::result::Result<(), Refusal> {
        let lacks = match (&self.grant.limit, request) {
            (_, Request::Tend(tend)) if is_for_the_owner(tend) && !self.is_owner => {
                return Err(Refusal::NotLocal);
            }
            (Some(limit), _) if limit.only_looks() => is_a_look(request)
                .then_some(())
                .ok_or_else(|| "do that, since it was made with --look".into()),
            (Some(limit), _) => Check { cx, limit, mark: self.mark }.request(request),
            (None, _) => Ok(()),
        };
        lacks.map_err(|what: String| Refusal::Forbidden(format!("{} may not {what}", self.grant.who)))
    }
}

fn is_for_the_owner(tend: &Tend) -> bool {
    matches!(tend, Tend::Enrol(_) | Tend::Drain(_) | Tend::Reload | Tend::Backup(_))
}

/// Whether a request changes nothing, and shows nothing of what a message holds.
fn is_a_look(request: &Request) -> bool {
    use Tend::{Checkup, Fleet, Links, Lists, Sites};
    matches!(
        request,
        Request::Hello { .. }
            | Request::ActFor(_)
            | Request::Forget(_)
            | Request::Withdraw
            | Request::Status
            | Request::Routes
            | Request::Ping(_)
            | Request::Tend(Checkup | Fleet(_) | Links | Lists | Sites)
    )
}

/// A name keeps its number, so a token that is made again can poll what the last one asked.
fn number_of(cx: &mut Context, who: &str) -> Result<u64> {
    let (key, count) = (Table::Visitors.key().text(who), Table::Site.key().name("visitors"));
    if let Some(number) = cx.store.get(&key)? {
        return Ok(number);
    }
    let last = match cx.store.get(&count)? {
        Some(last) => last,
        None => cx.store.all::<u64>(Table::Visitors)?.into_iter().max().unwrap_or(0),
    };
    let number = last % (u64::MAX >> COUNTING_BITS) + 1;
    cx.store.put(count, &number);
    cx.store.put(key, &number);
    Ok(number)
}

/// The error says what is not allowed.
type Allowed = std::result::Result<(), String>;

struct Check<'a> {
    cx: &'a Context,
    limit: &'a Limit,
    mark: u64,
}

impl Check<'_> {
    /// Whatever is not listed here is refused.
    fn request(&self, request: &Request) -> Allowed {
        let leases = |verdicts: &[(Lease, _)]| {
            verdicts.iter().try_for_each(|(lease, _)| self.queue(&lease.place().queue))
        };
        match request {
            Request::Send(batch) => self.send(batch),
            Request::Settle(verdicts) => leases(verdicts),
            Request::Transaction { verdicts, sends } => {
                leases(verdicts).and(sends.iter().try_for_each(|it| self.send(it)))
            }
            Request::Consume { queue, .. } | Request::Tend(Tend::OpenQueue { queue, .. }) => {
                self.queue(queue)
            }
            Request::Tend(Tend::ShowLeased(lease)) => self.queue(&lease.place().queue),
            Request::Tend(Tend::Subscribe(it) | Tend::Unsubscribe(it)) => self.subscription(it),
            Request::Tend(Tend::Retained { pattern, .. }) => self.receive(pattern.as_str()),
            Request::Poll { request: id, .. } | Request::Cancel(id) | Request::Trace(id, _) => self.own(id),
            Request::Confirm { first, .. } => self.own(first),
            Request::Tend(Tend::ForgetReplies(Selection { ids, .. })) if !ids.is_empty() => {
                ids.iter().try_for_each(|id| self.own(id))
            }
            // A large body is asked for by its hash, which only its message tells.
            Request::Upload { .. } | Request::Discard(_) | Request::Download(..) => Ok(()),
            Request::Hello { .. } | Request::ActFor(_) | Request::Hurry | Request::Forget(_) => Ok(()),
            Request::Credit { .. } | Request::Pause | Request::Withdraw => Ok(()),
            Request::Prefetch { .. } | Request::Claim(_) | Request::Resume => Ok(()),
            _ => Err("look at or tend the site; that needs one with no --send or --recv".into()),
        }
    }

    fn own(&self, id: &MessageId) -> Allowed {
        let is_own = id.counter() >> COUNTING_BITS == self.mark >> COUNTING_BITS;
        is_own.then_some(()).ok_or_else(|| format!("ask about {id}, which it did not send"))
    }

    /// The wildcards of a subscription match only a `*` of the limit's, so it gets no more than that allows.
    fn receive(&self, name: &str) -> Allowed {
        let is_allowed = self.limit.recv.iter().any(|pattern| WildMatch::new(pattern).matches(name));
        is_allowed.then_some(()).ok_or_else(|| format!("receive from {name}; its --recv does not cover that"))
    }

    /// A lease names its queue by the name that an alias stands for.
    fn queue(&self, queue: &QueueName) -> Allowed {
        let stream = queue.without_group();
        let mut aliases = self.cx.settings.aliases.iter().filter(|(_, target)| **target == stream);
        if (queue.is_temporary() && queue.as_str().len() == UNGUESSABLE)
            || self.receive(stream.as_str()).is_ok()
            || aliases.any(|(alias, _)| self.receive(alias.as_str()).is_ok())
        {
            return Ok(());
        }
        self.receive(queue.as_str())
    }

    fn subscription(&self, subscription: &Subscription) -> Allowed {
        self.receive(subscription.pattern.as_str()).and(self.queue(&subscription.queue))
    }

    fn send(&self, batch: &Batch) -> Allowed {
        match &batch.to {
            Recipients::One(to) => {
                self.address(to.queue().as_str(), to.site().unwrap_or(&self.cx.site).as_str())
            }
            Recipients::Sites(queue, sites) => {
                sites.iter().try_for_each(|site| self.address(queue.as_str(), site.as_str()))
            }
            Recipients::Subscribers(topic) => self.address(topic.as_str(), ""),
            // These may be any site at all, unless the limit names them just so.
            to @ (Recipients::All(queue) | Recipients::Any(queue) | Recipients::List(queue, _)) => self
                .address(queue.as_str(), "*")
                .or_else(|no| self.limit.send.contains(&to.to_string()).then_some(()).ok_or(no)),
            _ => Err("send to such an address".into()),
        }?;
        let Some(ReplyTo::Queue(to)) = &batch.options.reply_to else { return Ok(()) };
        let site = in_full(self.cx, to).site().cloned().expect("it is in full");
        if site == self.cx.site && self.queue(to.queue()).is_ok() {
            Ok(())
        } else {
            self.address(to.queue().as_str(), site.as_str())
        }
    }

    /// A topic has no site.
    fn address(&self, name: &str, site: &str) -> Allowed {
        let covers = |pattern: &String| match pattern.split_once('@') {
            Some((names, sites)) => {
                !site.is_empty() && WildMatch::new(names).matches(name) && WildMatch::new(sites).matches(site)
            }
            None => WildMatch::new(pattern).matches(name),
        };
        let at = if site.is_empty() { "" } else { "@" };
        self.limit
            .send
            .iter()
            .any(covers)
            .then_some(())
            .ok_or_else(|| format!("send to {name}{at}{site}; its --send does not cover that"))
    }
}

/// The request as an operator would type it, if it is an action to record.
pub(super) fn action(request: &Request) -> Option<String> {
    let chosen = |Selection { ids, queue, .. }: &Selection| match queue {
        Some(queue) => format!("--queue {queue}"),
        None if ids.is_empty() => "--all".into(),
        None => Vec::from_iter(ids.iter().map(ToString::to_string)).join(" "),
    };
    let subscription = |verb, it: &Subscription| {
        (!it.queue.is_temporary()).then(|| format!("subscription {verb} {} --queue {}", it.pattern, it.queue))
    };
    let tend = match request {
        Request::Cancel(id) => return Some(format!("cancel {id}")),
        Request::Export { site, from } if from.is_empty() => return Some(format!("export --for {site}")),
        Request::Tend(tend) => tend,
        _ => return None,
    };
    Some(match tend {
        Tend::RetryDead(it) if it.after.is_none() => format!("dead retry {}", chosen(it)),
        Tend::PurgeDead(it) if it.after.is_none() => format!("dead purge {}", chosen(it)),
        // Applications forget their own replies all the time.
        Tend::ForgetReplies(it) if it.after.is_none() && it.ids.is_empty() => "replies forget --all".into(),
        Tend::PurgeQueue { queue, delete } => {
            format!("queue {} {queue}", if *delete { "delete" } else { "purge" })
        }
        Tend::OpenQueue { queue, offset: Some(offset) } => format!("recv {queue} --offset {offset:?}"),
        Tend::ForgetLosses => "losses forget".into(),
        Tend::Reload => "reload".into(),
        Tend::Backup(0) => "backup".into(),
        Tend::Redirect { from, to } => format!("outbox redirect {from} {to}"),
        Tend::Subscribe(it) => subscription("add", it)?,
        Tend::Unsubscribe(it) => subscription("remove", it)?,
        Tend::SetList(name, sites) if sites.is_empty() => format!("list delete {name}"),
        Tend::SetList(name, sites) => {
            format!("list set {name} {}", Vec::from_iter(sites.iter().map(|it| it.as_str())).join(","))
        }
        Tend::PauseLink { name, paused } => {
            format!("link {} {name}", if *paused { "pause" } else { "resume" })
        }
        _ => return None,
    })
}
