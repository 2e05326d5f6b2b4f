//! The agent's side of the client protocol.

mod consumers;
mod memo;
mod polls;
mod sends;

use std::collections::BTreeMap;
use std::time::Duration;

use tracing::warn;
use waypost_mcl::limits::{LEASE_TIME, OPEN_REQUESTS, REASON};
use waypost_mcl::protocol::{Answer, Request, RequestId, Session, VERSION, Verdict};
use waypost_mcl::{Invalid, Lease, PeerStatus, QueueName, Refusal, Route, Status};

use super::context::Context;
use super::io::{ClientId, Output};
use super::post::Post;
use super::store::Result;
use consumers::Consumers;
pub(crate) use memo::Memo;
use polls::Polls;
use sends::Sends;

/// One request of one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Asker {
    client: ClientId,
    request: RequestId,
    session: Session,
}

impl Asker {
    fn answer(self, cx: &mut Context, answer: Answer) {
        cx.answer(self.client, self.request, answer);
    }
}

#[derive(Default)]
pub(crate) struct Clients {
    /// With `None`, a connection that has been told to close.
    sessions: BTreeMap<ClientId, Option<Session>>,
    connections: BTreeMap<Session, ClientId>,
    sends: Sends,
    consumers: Consumers,
    polls: Polls,
}

impl Clients {
    pub(crate) fn request(
        &mut self,
        cx: &mut Context,
        post: &mut Post,
        client: ClientId,
        id: RequestId,
        request: Request,
    ) -> Result<()> {
        let asker = match (self.sessions.get(&client), &request) {
            (Some(&Some(session)), _) => Asker { client, request: id, session },
            (Some(None), _) => return Ok(()),
            (None, &Request::Hello { version, session }) => {
                self.greet(cx, post, Asker { client, request: id, session }, version);
                return Ok(());
            }
            (None, _) => {
                self.expel(cx, post, client, "it did not start with a hello");
                return Ok(());
            }
        };
        let opens = matches!(request, Request::Send(_) | Request::Consume { .. } | Request::Poll { .. });
        if opens
            && (self.sends.is_waiting(asker) || self.consumers.contains(asker) || self.polls.contains(asker))
        {
            self.expel(cx, post, client, "it used a request id twice");
            return Ok(());
        }
        if opens
            && self.sends.waiting(client) + self.consumers.count(client) + self.polls.count(client)
                >= OPEN_REQUESTS
        {
            // A refusal here could leave a hole in a pipeline. The client's resending fills it in order.
            if matches!(&request, Request::Send(batch) if batch.pipeline.is_some()) {
                self.expel(cx, post, client, "it has too many requests open");
                return Ok(());
            }
            asker.answer(cx, Answer::Refused(Refusal::TooManyRequests));
            return Ok(());
        }
        match request {
            Request::Hello { .. } => self.expel(cx, post, client, "it said hello twice"),
            Request::Send(batch) if batch.messages.is_empty() => {
                self.expel(cx, post, client, "it sent an empty batch")
            }
            Request::Send(batch) => self.sends.send(cx, post, asker, batch)?,
            Request::Settle(verdicts) => settle(cx, post, asker, verdicts)?,
            Request::Consume { queue, lease, holding } => {
                self.consume(cx, post, asker, queue, lease, holding)?
            }
            Request::Credit(messages) => self.consumers.credit(&mut post.mailboxes.queues, asker, messages),
            Request::Poll { request, wait } => self.polls.poll(cx, asker, request, wait)?,
            Request::Withdraw if self.consumers.contains(asker) => self.consumers.withdraw(asker),
            Request::Withdraw if self.polls.remove(asker) => asker.answer(cx, Answer::Outcome(None)),
            Request::Withdraw => self.sends.withdraw(cx, asker),
            Request::Forget(requests) => {
                self.sends.forget(client, &requests);
                requests.into_iter().for_each(|request| cx.store.delete(memo::key(asker.session, request)));
            }
            Request::Commit { .. }
            | Request::Confirm { .. }
            | Request::Cancel(_)
            | Request::Trace(_)
            | Request::Ping(_)
            | Request::Tend(_) => self.expel(cx, post, client, "it asked for what this agent cannot do"),
            Request::Status => {
                let status = status(cx, post);
                asker.answer(cx, Answer::Status(status));
            }
            Request::Routes => {
                let routes = routes(cx);
                asker.answer(cx, Answer::Routes(routes));
            }
        }
        Ok(())
    }

    fn greet(&mut self, cx: &mut Context, post: &mut Post, asker: Asker, version: u32) {
        if version != VERSION {
            asker.answer(cx, Answer::Refused(Refusal::Version(VERSION)));
            return self.close(cx, post, asker.client);
        }
        if let Some(&old) = self.connections.get(&asker.session) {
            self.close(cx, post, old);
        }
        self.sessions.insert(asker.client, Some(asker.session));
        self.connections.insert(asker.session, asker.client);
        asker.answer(cx, Answer::Welcome { site: cx.site.clone() });
    }

    fn consume(
        &mut self,
        cx: &mut Context,
        post: &mut Post,
        asker: Asker,
        queue: QueueName,
        lease: Option<Duration>,
        mut holding: Vec<Lease>,
    ) -> Result<()> {
        let queues = &mut post.mailboxes.queues;
        let checked = lease.map_or(Ok(()), check_lease_time).map_err(Refusal::from);
        if let Err(refusal) = checked.and_then(|()| queues.check_exists(cx, &queue)) {
            asker.answer(cx, Answer::Refused(refusal));
            return Ok(());
        }
        queues.create(cx, &queue);
        holding.retain(|lease| lease.place().queue == queue);
        queues.reclaim(cx, asker.client, &holding)?;
        self.consumers.add(asker, queue, lease);
        Ok(())
    }

    fn expel(&mut self, cx: &mut Context, post: &mut Post, client: ClientId, why: &str) {
        warn!("closing a client's connection: {why}");
        self.close(cx, post, client);
    }

    fn close(&mut self, cx: &mut Context, post: &mut Post, client: ClientId) {
        self.gone(cx, post, client);
        self.sessions.insert(client, None);
        cx.after_commit(Output::CloseClient(client));
    }

    pub(crate) fn gone(&mut self, cx: &mut Context, post: &mut Post, client: ClientId) {
        if let Some(session) = self.sessions.remove(&client).flatten() {
            self.connections.remove(&session);
        }
        self.sends.client_gone(cx, client);
        self.consumers.client_gone(&mut post.mailboxes.queues, client);
        self.polls.client_gone(client);
    }

    pub(crate) fn drained(&mut self, post: &mut Post, client: ClientId) {
        self.consumers.drained(&mut post.mailboxes.queues, client);
    }

    /// Accepts the waiting sends that now have room. Returns how many were looked at.
    pub(crate) fn retry_sends(&mut self, cx: &mut Context, post: &mut Post) -> Result<usize> {
        self.sends.retry(cx, post)
    }

    /// Hands out the messages and outcomes that clients wait for.
    pub(crate) fn deliver(&mut self, cx: &mut Context, post: &mut Post) -> Result<()> {
        self.polls.wake(cx, &mut post.mailboxes.replies)?;
        self.consumers.deliver(cx, &mut post.mailboxes.queues)
    }
}

fn check_lease_time(time: Duration) -> std::result::Result<(), Invalid> {
    (!time.is_zero() && time <= LEASE_TIME).then_some(()).ok_or(Invalid::LeaseTime)
}

fn settle(
    cx: &mut Context,
    post: &mut Post,
    asker: Asker,
    mut verdicts: Vec<(Lease, Verdict)>,
) -> Result<()> {
    let checked = verdicts.iter_mut().try_for_each(|(_, verdict)| match verdict {
        Verdict::Reply(content) => content.check(),
        Verdict::Extend(time) => check_lease_time(*time),
        Verdict::Reject(reason) => {
            reason.truncate(reason.floor_char_boundary(REASON));
            Ok(())
        }
        Verdict::Ack | Verdict::Nack | Verdict::Release => Ok(()),
    });
    if let Err(invalid) = checked {
        asker.answer(cx, Answer::Refused(invalid.into()));
        return Ok(());
    }
    let key = memo::key(asker.session, asker.request);
    let memo = match Memo::recall(cx, &key)? {
        Some(memo) => memo,
        None => {
            let (lapsed, ended) = post.mailboxes.queues.settle(cx, verdicts)?;
            ended.into_iter().try_for_each(|ended| post.conclude(cx, ended))?;
            let mut memo = Memo::default();
            memo.lapsed = lapsed;
            memo.write(cx, key);
            memo
        }
    };
    asker.answer(cx, Answer::Settled { lapsed: memo.lapsed });
    Ok(())
}

pub(crate) fn status(cx: &Context, post: &Post) -> Status {
    Status {
        site: cx.site.clone(),
        peers: cx.router.neighbours().map(|(site, up)| PeerStatus { site: site.clone(), up }).collect(),
        queues: post.mailboxes.queues.statuses(),
        outbox: post.outbox.unconfirmed(),
        in_transit: post.relay.messages(|origin| *origin != cx.site),
        arriving: post.inbox.arriving(),
        dead: post.dead.count,
        stored_bytes: cx.room.used(),
        max_bytes: cx.settings.max_bytes,
        destinations: Vec::new(),
        contracts: Vec::new(),
    }
}

pub(crate) fn routes(cx: &mut Context) -> Vec<Route> {
    cx.router.refresh(None);
    let route = |path: waypost_routing::Path| {
        Some(Route { site: path.sites.last()?.clone(), path: path.sites, up: path.up })
    };
    cx.router.paths(cx.now).into_iter().filter_map(route).collect()
}
