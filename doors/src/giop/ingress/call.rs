//! The life of one CORBA call at the client's end: storing it, waiting for its outcome, and answering the client.
//!
//! An exception says COMPLETED_NO only if the call has certainly not run and never will.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;
use waypost_mcl::{Error, Failure, KnownSite, Message, MessageId, Recipients, Refusal, ReplyTo, Which};

use super::Ingress;
use super::connection::Responder;
use super::policies::CallPolicy;
use super::reader::LargePermit;
use crate::giop::payload::{self, NOT_RUN, Unreadable};
use crate::giop::ticket::Ticket;
use crate::giop::wire::{Awaits, CodeSets, Completed, Dialect, Exception, Frame, Reply, Request, Status};

/// How long a call waits for space at a full site before it is refused. A oneway cannot be refused, so it keeps
/// waiting.
const SPACE_TIMEOUT: Duration = Duration::from_secs(5);

/// A request that is ready to be stored as a message.
pub(super) struct Call {
    request: Bytes,
    call_policy: CallPolicy,
    /// The dedup id, if the object key has a ticket.
    dedup_id: Option<String>,
    _permit: LargePermit,
}

impl Call {
    pub(super) fn new(
        mut request: Request<'_>,
        call_policy: CallPolicy,
        permit: LargePermit,
    ) -> Result<Self, Exception> {
        let ticket;
        (ticket, request.key) = Ticket::split(request.key);
        if ticket.is_some_and(Ticket::is_too_old) {
            return Err(Exception::new("INV_OBJREF", Completed::Maybe, "its ticket is over a week old"));
        }
        // A client may call `_is_a` for several types before its real call, so the type is part of the dedup id.
        let asked = if request.operation == b"_is_a" { request.arguments().string().ok() } else { None };
        let dedup_id =
            ticket.map(|it| it.dedup_id(&[request.key, request.operation, asked.unwrap_or_default()]));
        Ok(Self { request: request.write().into_bytes().into(), call_policy, dedup_id, _permit: permit })
    }
}

/// The client that made a call, and everything needed to answer it.
pub(super) struct Caller {
    pub(super) door: Arc<Ingress>,
    pub(super) responder: Arc<Responder>,
    pub(super) dialect: Dialect,
    pub(super) code_sets: Option<CodeSets>,
    pub(super) id: u32,
    pub(super) awaits: Awaits,
    pub(super) operation: String,
}

impl Caller {
    pub(super) async fn answer(&self, reply: Frame) -> bool {
        self.awaits != Awaits::Nothing && self.responder.say(reply).await
    }

    pub(super) async fn refuse(&self, exception: &Exception) -> bool {
        self.answer(self.raise(exception)).await
    }

    fn raise(&self, exception: &Exception) -> Frame {
        let fate =
            if self.awaits == Awaits::Nothing { "is a oneway, and was dropped with" } else { "raises" };
        self.door.warn(format_args!("{:?} {fate} {exception}", self.operation));
        exception.reply(self.dialect, self.id)
    }

    pub(super) async fn oneway(&self, call: Call) {
        match self.store(call).await {
            Ok(_) => self.answer(Frame::of(Reply::begin(self.dialect, self.id, Status::Done))).await,
            Err(exception) => self.refuse(&exception).await,
        };
    }

    /// Stores a two-way call, and answers it when its outcome arrives. `is_stored` is dropped once the request is
    /// stored, which fixes its order.
    pub(super) async fn two_way(
        &self,
        call: Call,
        is_stored: oneshot::Sender<()>,
        cancel: CancellationToken,
    ) {
        let (CallPolicy { not_before, not_after, .. }, has_ticket) =
            (&call.call_policy, call.dedup_id.is_some());
        let (client, not_before, not_after) = (&self.door.client, *not_before, *not_after);
        let stored = self.store(call).await;
        drop(is_stored);
        let id = match stored {
            Ok(id) => id,
            Err(exception) => {
                self.refuse(&exception).await;
                return;
            }
        };
        let outcome = async {
            if let Some(time) = not_before {
                sleep_until(time).await;
            }
            client.poller(id.clone()).wait().await
        };
        let gives_up = async |why: &str| {
            self.refuse(&Exception::no_reply_yet(format!("{why}; the request is still pending as {id}")))
                .await;
            false
        };
        let is_done = tokio::select! {
            biased;
            () = cancel.cancelled() => has_ticket || client.cancel(&id).await.is_ok(),
            () = self.responder.gone.cancelled() => false,
            outcome = outcome => match outcome {
                Ok(reply) => self.pass_on(&reply).await,
                Err(error) => {
                    let has_ended = matches!(error, Error::Failed(_));
                    self.refuse(&self.explain(&id, error).await).await && has_ended
                }
            },
            () = wait_until(not_after) => gives_up("the wait for the reply timed out").await,
            () = self.door.stop.cancelled() => gives_up("the door is closing").await,
        };
        // Replies are normally kept for a day, which would fill the site of a busy door.
        if is_done && !has_ticket {
            let _ = client.forget_replies(Which::Ids(vec![id.clone()])).await;
        }
    }

    async fn store(&self, call: Call) -> Result<MessageId, Exception> {
        let Call { request, call_policy: CallPolicy { mut options, needs_route, .. }, dedup_id, _permit } =
            call;
        let Ingress { client, to, stop, .. } = &*self.door;
        if needs_route && !self.route_is_up(options.route.max_hops).await {
            return Err(Exception::new(
                "TRANSIENT",
                Completed::No,
                "its routing policy forbids store-and-forward, and the route is down",
            ));
        }
        options.reply_to = (self.awaits == Awaits::Reply).then_some(ReplyTo::Caller);
        let stored = async {
            let mut taken = loop {
                match payload::pack(client, request.clone(), self.code_sets).await {
                    Err(Error::Full(_)) if self.awaits == Awaits::Nothing && !stop.is_cancelled() => {
                        sleep(SPACE_TIMEOUT).await
                    }
                    packed => break packed?,
                }
            };
            taken.content.headers.push((payload::OPERATION.into(), self.operation.clone()));
            loop {
                let mut sending = client.send(to, taken.content.clone()).options(options.clone());
                if let Some(id) = &dedup_id {
                    sending = sending.dedup_id(id);
                }
                match sending.timeout((self.awaits != Awaits::Nothing).then_some(SPACE_TIMEOUT)).await {
                    // The agent refused at once, because too many requests are already waiting for space.
                    Err(Error::Full(_)) if self.awaits == Awaits::Nothing && !stop.is_cancelled() => {
                        sleep(SPACE_TIMEOUT).await
                    }
                    // This repeats a call with the same ticket. Only its padding or request id differs.
                    Err(Error::Refused(Refusal::DedupConflict(first))) => return Ok(first),
                    stored => return stored,
                }
            }
        };
        stored.await.map_err(|error| match error {
            Error::OutcomeUnknown | Error::Closed | Error::Protocol(_) => Exception::no_reply_yet(error),
            Error::Invalid(_) => Exception::new("INV_POLICY", Completed::No, error),
            _ => Exception::new("TRANSIENT", Completed::No, error),
        })
    }

    async fn route_is_up(&self, max_hops: Option<u8>) -> bool {
        let client = &self.door.client;
        let (Ok(sites), Ok(routes)) =
            tokio::join!(client.known_sites().into_future(), client.routes().into_future())
        else {
            return false;
        };
        let serves = |known: &&KnownSite| match &self.door.to {
            Recipients::One(to) => to.site() == Some(&known.site),
            Recipients::Any(queue) => known.services.contains(queue),
            _ => false,
        };
        let most = max_hops.map_or(usize::MAX, usize::from);
        let is_near =
            |site| routes.iter().any(|route| route.site == site && route.up && route.path.len() <= most);
        sites.iter().filter(serves).any(|known| known.site == client.site() || is_near(known.site.clone()))
    }

    /// Forwards the server's reply to the client. Returns whether the client got that reply, and not an exception
    /// instead.
    async fn pass_on(&self, reply: &Message) -> bool {
        let (mut is_true_reply, mut _permit) = (true, None);
        let frame = async {
            if reply.content.large.is_some() {
                _permit = self.door.large_replies.acquire().await.ok();
            }
            self.readdress(reply).await.unwrap_or_else(|exception| {
                is_true_reply = false;
                self.raise(&exception)
            })
        };
        self.responder.send(frame).await && is_true_reply
    }

    async fn readdress(&self, reply: &Message) -> Result<Frame, Exception> {
        let unusable = |why: Unreadable| {
            let name = if matches!(why, Unreadable::TooLarge(_)) { "IMP_LIMIT" } else { "UNKNOWN" };
            Exception::new(name, Completed::Maybe, format!("its reply is unusable: {why}"))
        };
        let unpacked = payload::unpack(&self.door.client, &reply.content, self.door.max_body).await;
        let (frame, code_sets) = unpacked.map_err(unusable)?;
        if (frame.dialect.version, code_sets) != (self.dialect.version, self.code_sets) {
            let why = "its ticket was first used with another version of GIOP, or other code sets";
            return Err(Exception::new("BAD_INV_ORDER", Completed::Maybe, why));
        }
        Reply::readdress(frame, self.id).map_err(|malformed| unusable(malformed.into()))
    }

    async fn explain(&self, id: &MessageId, error: Error) -> Exception {
        let failure = match error {
            Error::Failed(failure) => failure,
            Error::Refused(Refusal::UnknownRequest(_)) => return Exception::reply_expired(),
            other => return Exception::no_reply_yet(other),
        };
        let (name, completed) = match &failure {
            Failure::Expired if self.never_entered(id).await => {
                return Exception::request_expired(Completed::No);
            }
            Failure::Expired => return Exception::request_expired(Completed::Maybe),
            Failure::Rejected(why) if why.starts_with(NOT_RUN) => ("TRANSIENT", Completed::No),
            Failure::Cancelled | Failure::NoSuchQueue => ("TRANSIENT", Completed::No),
            Failure::TooLarge => ("IMP_LIMIT", Completed::No),
            Failure::ReplyTooLarge => ("IMP_LIMIT", Completed::Maybe),
            _ => (self.door.in_doubt, Completed::Maybe),
        };
        Exception::new(name, completed, failure)
    }

    /// Whether an expired request certainly never reached its queue. The failure does not say, and a request can expire
    /// in its queue after an attempt that a crash interrupted. But only one that expired in transit becomes a dead
    /// letter at this site.
    async fn never_entered(&self, id: &MessageId) -> bool {
        let client = &self.door.client;
        let letters = client.dead_letters(Which::Ids(vec![id.clone()])).await.unwrap_or_default();
        letters.iter().any(|letter| letter.to.site().is_some_and(|site| *site != client.site()))
    }
}

async fn wait_until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
