//! Access control: which requests a client may make, and which of them the audit log records.
//!
//! The owner of the site's folder may do anything. A token or a remote client's credentials carry a [`Grant`], which
//! may limit the client to `--send`, `--recv` or `--look`. A limited client is refused whatever is not listed here, so
//! a new kind of request is closed to it by default.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use waypost_mcl::access::{Grant, Limit, Lineage};
use waypost_mcl::administration::{ADMINISTRATOR_MARK, COUNTING_BITS, Heading};
use waypost_mcl::protocol::{Admin, Batch, Request, Selection};
use waypost_mcl::{
    Address, Lease, MessageId, Offset, Pattern, QueueName, Recipients, Refusal, ReplyTo, Subscription, wire,
};

use crate::mesh::Mesh;
use crate::model::{Rejection, Result, SENDER_BYTES};
use crate::store::{Store, Table};
use crate::txn::Txn;

/// The length of the name of a temporary queue that a client has drawn at random. Any client may read such a queue,
/// since only its creator can know the name.
const UNGUESSABLE: usize = 33;

/// Who is at the other end of a connection.
pub(crate) struct Identity {
    pub(super) grant: Grant,
    /// The name that the client's messages carry for the audit logs. The owner's carry none.
    pub(super) sender: Option<Arc<str>>,
    /// The lineage of a remote client's credentials.
    pub(super) lineage: Option<Lineage>,
    /// Whether the client is the folder's owner, rather than a remote client or a door that acts for a token.
    pub(super) is_owner: bool,
    /// The number that is added to the counter of each id that the client is given. It is zero unless the client is
    /// limited or an administrator. See [`COUNTING_BITS`].
    pub(super) mark: u64,
    /// Why the credentials were rejected when the client connected. Such a client has no mark, so the rejection stands
    /// for the whole connection, even if the credentials become valid.
    pub(super) rejection: Option<Rejection>,
}

/// A client of the local socket is the owner, until it says that it acts for a token.
impl Default for Identity {
    fn default() -> Self {
        let grant = Grant { who: "local".into(), limit: None };
        Self { grant, sender: None, lineage: None, is_owner: true, mark: 0, rejection: None }
    }
}

impl Identity {
    /// The identity of a remote client, or of a door that acts for a token if there is no `lineage`.
    pub(crate) fn new(tx: &mut Txn, mesh: &mut Mesh, grant: Grant, lineage: Option<Lineage>) -> Result<Self> {
        let rejection = lineage.as_ref().and_then(|lineage| mesh.admit(&mut tx.store, lineage).err());
        if let Some(lineage) = lineage.as_ref().filter(|_| rejection.is_none()) {
            mesh.membership.record_connection(&mut tx.store, &lineage.holder.name, tx.now);
        }
        let is_marked = grant.limit.is_some() && rejection.is_none();
        let mark = if is_marked { number_of(&mut tx.store, &grant.who)? << COUNTING_BITS } else { 0 };
        let sender = Some(sender_of(&grant));
        Ok(Self { grant, sender, lineage, is_owner: false, mark, rejection })
    }

    /// Makes the client an administrator, if it is the owner or has been appointed. No door does that for the messages which
    /// it passes on, so no address that a door's caller chooses can reach the queues for admin sites.
    pub(super) fn become_administrator(&mut self, mesh: &Mesh, who: String) {
        let is_appointed =
            self.lineage.as_ref().is_some_and(|it| mesh.membership.appointment(&it.holder.name).is_some());
        if self.is_owner {
            self.grant.who = who;
        }
        if self.is_owner || (is_appointed && self.grant.limit.is_none()) {
            self.mark = ADMINISTRATOR_MARK << COUNTING_BITS;
        }
    }

    fn is_administrator(&self) -> bool {
        self.mark >> COUNTING_BITS == ADMINISTRATOR_MARK
    }

    /// The grant under which a request is made: the client's own, or that of the caller for whom a door acts.
    pub(super) fn acting_in<'a>(&'a self, request: &'a Request) -> &'a Grant {
        match request {
            Request::DoorTransaction(it) if self.is_owner => it.sender.as_ref().unwrap_or(&self.grant),
            _ => &self.grant,
        }
    }

    /// Checks that the client may make a request.
    pub(super) fn check(&self, tx: &Txn, mesh: &Mesh, request: &Request) -> Result<(), Refusal> {
        if mesh.is_relay_only(&tx.site) && goes_beyond_relaying(request) {
            return Err(Refusal::RelayOnly(tx.site.clone()));
        }
        let grant = self.acting_in(request);
        let allowed = match &grant.limit {
            _ if is_owner_only(request) && !self.is_owner => return Err(Refusal::NotLocal),
            _ if concerns_orders(request) && !self.is_administrator() => Err(
                "do that; only `waypost --on` may, as the site's owner or as a client invited with --admin"
                    .into(),
            ),
            Some(limit) if !limit.is_read_only() || matches!(request, Request::DoorTransaction(_)) => {
                Check { tx, limit, mark: self.mark }.request(request)
            }
            Some(_) if !is_read_only(request) => Err("do that, since it was created with --look".into()),
            _ => Ok(()),
        };
        allowed.map_err(|what| Refusal::Forbidden(format!("{} may not {what}", grant.who)))
    }
}

/// The name that messages carry when they are sent under a grant.
pub(super) fn sender_of(grant: &Grant) -> Arc<str> {
    grant.who[..grant.who.floor_char_boundary(SENDER_BYTES)].into()
}

/// Whether a request sends, receives or subscribes.
fn goes_beyond_relaying(request: &Request) -> bool {
    matches!(
        request,
        Request::Send(_)
            | Request::Upload { .. }
            | Request::Transaction { .. }
            | Request::DoorTransaction(_)
            | Request::Consume { .. }
            | Request::Admin(Admin::OpenQueue { .. } | Admin::Subscribe(_))
    )
}

/// Whether a request names one of the queues for admin sites, or an order that has been sent to one.
fn concerns_orders(request: &Request) -> bool {
    let names_queue = |Batch { to, options, .. }: &Batch| {
        let reply_queue =
            if let Some(ReplyTo::Queue(to)) = &options.reply_to { Some(to.queue()) } else { None };
        to.queue().into_iter().chain(reply_queue).any(QueueName::is_for_admins)
    };
    let are_on_orders =
        |verdicts: &[(Lease, _)]| verdicts.iter().any(|(lease, _)| lease.place().queue.is_for_admins());
    request.batches().iter().any(names_queue)
        || match request {
            Request::Consume { queue, .. } => queue.is_for_admins(),
            Request::Settle(verdicts) | Request::Transaction { verdicts, .. } => are_on_orders(verdicts),
            Request::Poll { request: id, .. } | Request::Cancel(id) => id.is_of_order(),
            Request::Admin(Admin::OpenQueue { queue, .. } | Admin::PurgeQueue { queue, .. }) => {
                queue.is_for_admins()
            }
            Request::Admin(Admin::Subscribe(it)) => it.queue.is_for_admins(),
            Request::Admin(Admin::ShowLeased(lease)) => lease.place().queue.is_for_admins(),
            Request::Admin(Admin::ForgetReplies(selection)) => {
                selection.ids.iter().any(MessageId::is_of_order)
            }
            _ => false,
        }
}

fn is_owner_only(request: &Request) -> bool {
    use Admin::{Backup, DoorRows, Drain, Enrol, Reload};
    matches!(
        request,
        Request::DoorTransaction(_)
            | Request::Admin(Enrol(_) | Drain(_) | Reload | Backup(_) | DoorRows { .. })
    )
}

/// Whether a request changes nothing and reveals no message's content, so that `--look` allows it.
fn is_read_only(request: &Request) -> bool {
    use Admin::{Checkup, Fleet, KnownSites, Links, Lists, Members, Sites};
    match request {
        Request::Hello { .. } | Request::ActFor(_) | Request::Administer(_) => true,
        Request::Forget(_) | Request::Withdraw => true,
        Request::Status | Request::Routes | Request::Ping(_) => true,
        Request::Admin(admin) => {
            matches!(admin, Checkup | Fleet(_) | Links | Lists | Members | Sites | KnownSites)
        }
        _ => false,
    }
}

/// The number in a limited client's mark. A name keeps its number, so a token that is created again can poll for the
/// replies to its predecessor's requests.
fn number_of(store: &mut Store, who: &str) -> Result<u64> {
    let (key, last_key) = (Table::ClientMarks.key().text(who), Table::Site.key().name("visitors"));
    if let Some(number) = store.get(&key)? {
        return Ok(number);
    }
    let last = match store.get(&last_key)? {
        Some(last) => last,
        None => store.all::<u64>(Table::ClientMarks)?.into_iter().max().unwrap_or(0),
    };
    let number = last % (ADMINISTRATOR_MARK - 1) + 1;
    store.put(last_key, &number);
    store.put(key, &number);
    Ok(number)
}

/// The result of a check. The error completes the sentence "NAME may not ...".
type Allowed = Result<(), String>;

/// Checks the requests of a client that is limited by `--send` and `--recv`.
struct Check<'a> {
    tx: &'a Txn,
    limit: &'a Limit,
    mark: u64,
}

impl Check<'_> {
    fn request(&self, request: &Request) -> Allowed {
        match request {
            Request::Send(batch) => self.send(batch),
            Request::Settle(verdicts) => verdicts.iter().try_for_each(|(lease, _)| self.lease(lease)),
            Request::Transaction { verdicts, sends } => {
                verdicts.iter().try_for_each(|(lease, _)| self.lease(lease))?;
                sends.iter().try_for_each(|batch| self.send(batch))
            }
            // The leases are the door's own.
            Request::DoorTransaction(it) => it.sends.iter().try_for_each(|batch| self.send(batch)),
            Request::Consume { queue, .. } => self.queue(queue),
            Request::Admin(Admin::OpenQueue { queue, .. }) => self.queue(queue),
            Request::Admin(Admin::ShowLeased(lease)) => self.lease(lease),
            Request::Admin(Admin::Subscribe(it) | Admin::Unsubscribe(it)) => self.subscription(it),
            Request::Admin(Admin::Retained { pattern, .. }) => self.topics(pattern),
            Request::Poll { request: id, .. } | Request::Cancel(id) | Request::Trace(id, _) => self.own(id),
            Request::Confirm { first: id, .. } | Request::GotOutcome(id) => self.own(id),
            Request::Admin(Admin::ForgetReplies(Selection { ids, .. })) if !ids.is_empty() => {
                ids.iter().try_for_each(|id| self.own(id))
            }
            // A large body is requested by its hash, which a client can learn only from the body's message.
            Request::Upload { .. } | Request::Discard(_) | Request::Download(..) | Request::GotBody(_) => {
                Ok(())
            }
            Request::Hello { .. } | Request::ActFor(_) | Request::Hurry | Request::Forget(_) => Ok(()),
            Request::Administer(_) | Request::Credit { .. } | Request::Pause | Request::Withdraw => Ok(()),
            Request::Prefetch { .. } | Request::Claim(_) | Request::Resume | Request::Waiting => Ok(()),
            _ => Err("inspect or administer the site, since it is limited by --send or --recv".into()),
        }
    }

    fn lease(&self, lease: &Lease) -> Allowed {
        self.queue(&lease.place().queue)
    }

    /// Checks that the client sent the message with this id.
    fn own(&self, id: &MessageId) -> Allowed {
        let is_own = id.counter() >> COUNTING_BITS == self.mark >> COUNTING_BITS;
        is_own.then_some(()).ok_or_else(|| format!("ask about {id}, which it did not send"))
    }

    fn topics(&self, pattern: &Pattern) -> Allowed {
        if self.limit.may_subscribe(&pattern.folded()) { Ok(()) } else { self.receive(&pattern.folded()) }
    }

    /// Checks a name against `--recv`.
    fn receive(&self, name: &str) -> Allowed {
        let is_allowed = self.limit.may_receive(name);
        is_allowed.then_some(()).ok_or_else(|| format!("receive from {name}; its --recv does not cover that"))
    }

    /// Checks that the client may read a queue. A lease names the real queue, so a right to any of its aliases counts
    /// too. A right to a stream covers its consumer groups.
    fn queue(&self, queue: &QueueName) -> Allowed {
        let stream = queue.without_group();
        let mut aliases = self.tx.settings.aliases.iter().filter(|(_, target)| **target == stream);
        if (queue.is_temporary() && queue.ascii().len() == UNGUESSABLE && queue.as_str().is_ascii())
            || self.receive(stream.as_str()).is_ok()
            || aliases.any(|(alias, _)| self.receive(alias.as_str()).is_ok())
        {
            return Ok(());
        }
        self.receive(queue.as_str())
    }

    fn subscription(&self, subscription: &Subscription) -> Allowed {
        self.topics(&subscription.pattern).and(self.queue(&subscription.queue))
    }

    /// Checks a batch's recipients, and the queue that it names for replies.
    fn send(&self, batch: &Batch) -> Allowed {
        match &batch.to {
            Recipients::One(to) => self.address(to.queue().as_str(), self.tx.site_of(to).as_str()),
            Recipients::Sites(queue, sites) => {
                sites.iter().try_for_each(|site| self.address(queue.as_str(), site.as_str()))
            }
            Recipients::Subscribers(topic) => self.address(&topic.folded(), ""),
            // These recipients may be at any site, so `--send` must cover every site or name them exactly.
            to @ (Recipients::All(queue)
            | Recipients::Any(queue)
            | Recipients::List(queue, _)
            | Recipients::Matching(queue, _)) => self
                .address(queue.as_str(), "*")
                .or_else(|error| self.limit.send.contains(&to.to_string()).then_some(()).ok_or(error)),
            _ => Err("send to this kind of address".into()),
        }?;
        let Some(ReplyTo::Queue(to)) = &batch.options.reply_to else { return Ok(()) };
        let site = self.tx.site_of(to);
        let can_read = site == self.tx.site && self.queue(to.queue()).is_ok();
        if can_read { Ok(()) } else { self.address(to.queue().as_str(), site.as_str()) }
    }

    /// Checks a queue or topic against `--send`. For a topic, `site` is empty.
    fn address(&self, name: &str, site: &str) -> Allowed {
        let at = if site.is_empty() { "" } else { "@" };
        let error = || format!("send to {name}{at}{site}; its --send does not cover that");
        self.limit.may_send(name, site).then_some(()).ok_or_else(error)
    }
}

/// An offset as it is written after `--offset`.
fn offset_as_typed(offset: Offset) -> String {
    match offset {
        Offset::At(number) => number.to_string(),
        // The formatter takes no date before 1970 or after 9999.
        Offset::Time(time) => {
            let last = UNIX_EPOCH + Duration::from_secs(253_402_300_799);
            humantime::format_rfc3339_seconds(time.clamp(UNIX_EPOCH, last)).to_string()
        }
        Offset::End => "end".into(),
        _ => "start".into(),
    }
}

/// The request as an operator would type it, if the audit log records such requests. Of a request that works in pages,
/// only the first page is recorded where it can be told apart.
pub(super) fn action(request: &Request) -> Option<String> {
    let chosen = |Selection { ids, queue, .. }: &Selection| match queue {
        Some(queue) => format!("--queue {queue}"),
        None if ids.is_empty() => "--all".into(),
        None => Vec::from_iter(ids.iter().map(ToString::to_string)).join(" "),
    };
    let listed = |copies: &[(MessageId, Address)]| {
        Vec::from_iter(copies.iter().map(|(id, to)| format!("{id} --to {to}"))).join(", ")
    };
    let subscription = |verb, it: &Subscription| {
        (!it.queue.is_temporary()).then(|| format!("subscription {verb} {} --queue {}", it.pattern, it.queue))
    };
    let admin = match request {
        Request::Cancel(id) => return Some(format!("cancel {id}")),
        Request::Export { site, from } if from.is_empty() => return Some(format!("export --for {site}")),
        Request::Send(Batch { to: Recipients::One(to), messages, .. }) if to.queue().is_for_admins() => {
            let Heading { site, description, .. } = wire::decode_known(&messages.first()?.body).ok()?;
            return Some(format!("--on {site} {description}"));
        }
        Request::Admin(admin) => admin,
        _ => return None,
    };
    Some(match admin {
        Admin::RetryDead(it) if it.after.is_none() => format!("dead retry {}", chosen(it)),
        Admin::PurgeDead(it) if it.after.is_none() => format!("dead purge {}", chosen(it)),
        Admin::RetryDeadCopies(copies) => format!("dead retry {}", listed(copies)),
        Admin::PurgeDeadCopies(copies) => format!("dead purge {}", listed(copies)),
        // Applications forget replies by id all the time, so that is not recorded.
        Admin::ForgetReplies(it) if it.after.is_none() && it.ids.is_empty() => "replies forget --all".into(),
        Admin::PurgeQueue { queue, delete: true } => format!("queue delete {queue}"),
        Admin::PurgeQueue { queue, delete: false } => format!("queue purge {queue}"),
        Admin::OpenQueue { queue, offset: Some(offset) } => {
            format!("recv {queue} --offset {}", offset_as_typed(*offset))
        }
        Admin::ForgetLosses => "losses forget".into(),
        Admin::Reload => "reload".into(),
        Admin::Backup(0) => "backup".into(),
        Admin::Redirect { from, to } => format!("outbox redirect {from} {to}"),
        Admin::Subscribe(it) => subscription("add", it)?,
        Admin::Unsubscribe(it) => subscription("remove", it)?,
        Admin::SetList(name, sites) if sites.is_empty() => format!("list delete {name}"),
        Admin::SetList(name, sites) => {
            format!("list set {name} {}", Vec::from_iter(sites.iter().map(|it| it.as_str())).join(","))
        }
        Admin::PauseLink { name, paused: true } => format!("link pause {name}"),
        Admin::PauseLink { name, paused: false } => format!("link resume {name}"),
        _ => return None,
    })
}
