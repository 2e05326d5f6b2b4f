//! Serves one connection. Each round handles the frames that have been read, commits what they have sent, and sends the
//! consumers what is ready. So whatever arrives during one commit shares the next.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fe2o3_amqp_types::definitions::{AmqpError, ConnectionError, Role};
use fe2o3_amqp_types::messaging::{Accepted, DeliveryState, Outcome, Rejected, Released};
use fe2o3_amqp_types::performatives::{
    Attach, Begin, Close, Detach, Disposition, End, Flow, Performative, Transfer,
};
use fe2o3_amqp_types::transaction::{Declared, TransactionalState};
use serde_amqp::primitives::Symbol;
use tokio::time::{Instant, sleep_until, timeout};

use super::attaching::{Termini, Terminus, mirror};
use super::broker::{Broker, Peer};
use super::committing::{Results, Step, Steps, Work};
use super::consumer::{FAILED, Unsettled};
use super::encoding::{Error, Result, error, unsupported};
use super::frames::{self, Frame, Layer, Writer};
use super::handshake::{HIGHEST_CHANNEL, SILENCE};
use super::message;
use super::session::{Arrival, Receipt, Session};
use super::transactions::{Control, LinkId, Transactions, rolled_back};
use crate::socket::Buffered;

/// The most links of a connection.
const LINKS: usize = 4096;

/// The bytes of messages that wait for space, beyond which a session's window is not opened again. The connection is still
/// read, since its consumers may be what frees that space.
const WAITING_IN_SESSION: usize = 16 << 20;

/// The bytes that may wait in all of a connection's sessions, besides one message.
const WAITING_BYTES: usize = 512 << 20;

/// How long the answer to `close` waits for space for the client's last messages.
const LAST_MESSAGES: Duration = Duration::from_secs(10);

const ACCEPTED: DeliveryState = DeliveryState::Accepted(Accepted {});

/// Why a connection ends.
enum Ending {
    /// The client has said goodbye.
    Closed,
    /// The client has gone, or is taken to have.
    Lost(Option<Error>),
    /// The broker closes the connection, whatever it was doing.
    Dismissed(Error),
}

/// A breach of the protocol ends the connection.
impl From<Error> for Ending {
    fn from(error: Error) -> Self {
        Self::Lost(Some(error))
    }
}

/// What becomes of a link's unsettled messages when the link ends.
#[derive(Clone, Copy, PartialEq)]
enum Parting {
    /// The client has ended the link.
    Orderly,
    /// The broker has ended the link.
    Interrupted,
    /// The connection is lost, perhaps because one of the messages has crashed the client.
    Lost,
}

/// A session, and what its links lead to.
struct Channel {
    session: Session<Unsettled>,
    termini: BTreeMap<u32, Terminus>,
    steps: Steps,
}

struct Connection<'a> {
    broker: &'a Broker,
    peer: Peer,
    socket: Buffered,
    channels: BTreeMap<u16, Channel>,
    termini: Termini<'a>,
    transactions: Transactions,
    /// The steps of sessions that have ended, which still wait for space.
    orphans: Vec<Steps>,
    heartbeat_at: Option<Instant>,
}

fn writer<'a>(socket: &'a mut Buffered, peer: &Peer) -> Writer<'a> {
    Writer { output: &mut socket.output, largest: peer.largest_frame }
}

fn channel(channels: &mut BTreeMap<u16, Channel>, number: u16) -> Result<&mut Channel> {
    let why = || error(AmqpError::IllegalState, format!("the channel {number} has no session"));
    channels.get_mut(&number).ok_or_else(why)
}

/// Serves a connection, which holds `place` among `max_connections`.
pub(super) async fn serve(broker: &Broker, socket: Buffered, peer: Peer, place: impl Send) {
    let (channels, transactions, orphans) = Default::default();
    let (token, heartbeat_at, termini) =
        (peer.token, peer.heartbeat.map(|it| Instant::now() + it), Termini::new(broker));
    let mut connection =
        Connection { broker, peer, socket, channels, termini, transactions, orphans, heartbeat_at };
    let ending = tokio::select! {
        Err(ending) = connection.run() => ending,
        () = broker.revocation(token) => Ending::Dismissed(error(AmqpError::UnauthorizedAccess, "the token has been revoked")),
        () = broker.closing.cancelled() => Ending::Dismissed(error(ConnectionError::ConnectionForced, "the broker is stopping or reloading")),
    };
    connection.close(ending, place).await;
}

/// Stores the messages that still waited for space when their connection ended.
async fn store_last(broker: &Broker, peer: &Peer, orphans: Vec<Steps>) {
    for mut steps in orphans {
        while !steps.is_empty() && !broker.closing.is_cancelled() {
            steps.commit(broker, &peer.grant).await;
            if let Some(time) = steps.retry_at() {
                broker.closing.run_until_cancelled(sleep_until(time)).await;
            }
        }
        if !steps.is_empty() {
            tracing::warn!(
                "the AMQP broker is closing, and drops messages that {} sent to a full destination",
                peer.grant.who
            );
        }
    }
}

impl Connection<'_> {
    async fn run(&mut self) -> Result<Infallible, Ending> {
        loop {
            while let Some(frame) = frames::take(&mut self.socket.input, Layer::Amqp)? {
                self.handle(frame).await?;
            }
            self.commit().await?;
            self.open_windows()?;
            let retry_at = self.all_steps().filter_map(Steps::retry_at).min();
            let due = retry_at.into_iter().chain(self.heartbeat_at).fold(self.deadline(), Instant::min);
            let mut failed = Vec::new();
            let mut timer = std::pin::pin!(sleep_until(due));
            poll_fn(|cx| {
                let has_more = self.poll_consumers(cx, &mut failed);
                let has_moved =
                    self.socket.poll_transfer(cx, true).map_err(|_| Ending::Lost(None))?.is_ready();
                let is_ready =
                    has_more || has_moved || !failed.is_empty() || timer.as_mut().poll(cx).is_ready();
                if is_ready { Poll::Ready(Ok::<_, Ending>(())) } else { Poll::Pending }
            })
            .await?;
            for (link, why) in failed {
                self.fail_link(link, why).await?;
            }
            self.check_time()?;
            tokio::task::consume_budget().await;
        }
    }

    fn all_steps(&self) -> impl Iterator<Item = &Steps> {
        self.channels.values().map(|it| &it.steps).chain(&self.orphans)
    }

    fn open_windows(&mut self) -> Result<()> {
        if self.all_steps().map(|steps| steps.bytes as u64).sum::<u64>()
            > WAITING_BYTES as u64 + self.broker.table.max_message.bytes()
        {
            return Err(error(
                AmqpError::ResourceLimitExceeded,
                "too many of the connection's messages wait for space",
            ));
        }
        let out = &mut writer(&mut self.socket, &self.peer);
        let mut unblocked = self.channels.values_mut().filter(|it| it.steps.bytes < WAITING_IN_SESSION);
        unblocked.try_for_each(|it| it.session.open_window(out))
    }

    /// When the connection is taken to be lost, unless the client sends and reads.
    fn deadline(&mut self) -> Instant {
        self.socket.write_deadline().into_iter().fold(self.socket.heard_at + SILENCE, Instant::min)
    }

    fn check_time(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.heartbeat_at.is_some_and(|time| time <= now) {
            writer(&mut self.socket, &self.peer).heartbeat();
            self.heartbeat_at = self.peer.heartbeat.map(|interval| now + interval);
        }
        let silence = || error(AmqpError::ResourceLimitExceeded, "the client was silent, or did not read");
        if self.deadline() <= now { Err(silence()) } else { Ok(()) }
    }

    /// Gives each consumer a turn, unless the client has still to read the last. Returns whether more may be ready.
    fn poll_consumers(&mut self, cx: &mut Context<'_>, failed: &mut Vec<(LinkId, Error)>) -> bool {
        if self.socket.output.is_busy() {
            return false;
        }
        let (mut out, mut has_more) = (writer(&mut self.socket, &self.peer), false);
        for (&number, Channel { session, termini, .. }) in &mut self.channels {
            for (&handle, consumer) in
                termini.iter_mut().filter_map(|(handle, it)| Some((handle, it.consumer.as_mut()?)))
            {
                match consumer.poll_send(cx, (self.broker, &self.peer), (session, handle), &mut out) {
                    Ok(more) => has_more |= more,
                    Err(why) => failed.push(((number, handle), why)),
                }
            }
        }
        has_more
    }

    async fn handle(
        &mut self,
        Frame { channel: number, performative, payload }: Frame<Performative>,
    ) -> Result<(), Ending> {
        // Whatever was sent before a link or a session begins or ends is stored first, if there is space.
        if !matches!(
            performative,
            Performative::Transfer(_) | Performative::Flow(_) | Performative::Disposition(_)
        ) {
            self.commit().await?;
        }
        Ok(match performative {
            Performative::Transfer(transfer) => self.transfer(number, transfer, payload).await,
            Performative::Disposition(disposition) => self.dispose(number, disposition).await,
            Performative::Flow(flow) => self.flow(number, &flow).await,
            Performative::Attach(attach) => Box::pin(self.attach(number, attach)).await,
            Performative::Detach(detach) => Box::pin(self.detach(number, detach)).await,
            Performative::Begin(begin) => self.begin(number, &begin),
            Performative::End(_) => {
                channel(&mut self.channels, number)?;
                self.end_session(number, Parting::Orderly).await;
                writer(&mut self.socket, &self.peer).send(number, &End { error: None })
            }
            Performative::Close(_) => return Err(Ending::Closed),
            Performative::Open(_) => Err(error(AmqpError::IllegalState, "the connection is open already")),
        }?)
    }

    fn begin(&mut self, number: u16, begin: &Begin) -> Result<()> {
        if number > HIGHEST_CHANNEL || self.channels.contains_key(&number) || begin.remote_channel.is_some() {
            let why = format!("the channel {number} is in use, or above {HIGHEST_CHANNEL}");
            return Err(error(ConnectionError::FramingError, why));
        }
        let session = Session::begin(number, begin, &mut writer(&mut self.socket, &self.peer))?;
        self.channels.insert(number, Channel { session, termini: BTreeMap::new(), steps: Steps::default() });
        Ok(())
    }

    async fn attach(&mut self, number: u16, attach: Attach) -> Result<()> {
        if self.channels.values().map(|it| it.session.link_count()).sum::<usize>() >= LINKS {
            return Err(error(
                AmqpError::ResourceLimitExceeded,
                format!("a connection may have {LINKS} links"),
            ));
        }
        let Channel { session, termini, .. } = channel(&mut self.channels, number)?;
        session.attach(&attach)?;
        let mut answer = mirror(attach, self.broker);
        let opened = self.termini.open(&mut answer, &self.peer).await;
        let out = &mut writer(&mut self.socket, &self.peer);
        match opened {
            Ok(terminus) => {
                termini.insert(answer.handle.0, terminus);
                session.accept(&answer, out)
            }
            Err(why) => {
                self.broker.audit_refusal(
                    &self.peer.grant.who,
                    &format!("an AMQP link: {}", why.description.as_deref().unwrap_or_default()),
                );
                session.refuse(answer, why, out)
            }
        }
    }

    async fn detach(&mut self, number: u16, Detach { handle, closed, .. }: Detach) -> Result<()> {
        let mut error = None;
        if let Some(queue) = self.end_link((number, handle.0), Parting::Orderly).await.filter(|_| closed) {
            let reader = self.termini.reader(&self.peer).await?;
            error = self.broker.subscriptions.unsubscribe((&self.broker.client, &reader), &queue).await.err();
        }
        let out = &mut writer(&mut self.socket, &self.peer);
        channel(&mut self.channels, number)?.session.detach(&Detach { handle, closed, error }, out)
    }

    async fn fail_link(&mut self, link @ (number, handle): LinkId, why: Error) -> Result<()> {
        self.end_link(link, Parting::Interrupted).await;
        channel(&mut self.channels, number)?.session.fail(
            handle,
            why,
            &mut writer(&mut self.socket, &self.peer),
        )
    }

    /// Closes a link's terminus, and returns its messages. Yields the queue of its durable subscription, if it has one.
    async fn end_link(
        &mut self,
        link @ (number, handle): LinkId,
        parting: Parting,
    ) -> Option<waypost_mcl::QueueName> {
        let Channel { session, termini, .. } = self.channels.get_mut(&number)?;
        let mut terminus = termini.remove(&handle)?;
        let (durable, had_consumer) = (terminus.durable.take(), terminus.consumer.is_some());
        self.termini.close(terminus);
        for work in self.transactions.end_with(link) {
            match parting {
                Parting::Lost => work.accepted.into_iter().for_each(Unsettled::abandon),
                Parting::Orderly | Parting::Interrupted => drop(work),
            }
        }
        let unsettled = session.take_of_link(handle);
        // The consumer must be gone before its messages return, or it would be offered them again.
        if had_consumer && parting == Parting::Orderly {
            self.flush().await;
        }
        match parting {
            // Qpid JMS settles every message that it has shown to its application, so the others were only prefetched.
            Parting::Orderly if self.peer.is_jms => {
                unsettled.into_iter().for_each(|it| it.settle(&Outcome::Released(Released {})))
            }
            Parting::Orderly | Parting::Interrupted => drop(unsettled),
            Parting::Lost => unsettled.into_iter().for_each(Unsettled::abandon),
        }
        if parting == Parting::Orderly {
            self.flush().await;
        }
        durable
    }

    /// Waits until the agent has stored the outcomes so far.
    async fn flush(&mut self) {
        if let Some(reader) = &self.termini.reader {
            let _ = reader.flush().await;
        }
    }

    async fn end_session(&mut self, number: u16, parting: Parting) {
        for handle in Vec::from_iter(self.channels[&number].termini.keys().copied()) {
            self.end_link((number, handle), parting).await;
        }
        self.orphans
            .extend(self.channels.remove(&number).map(|it| it.steps).filter(|steps| !steps.is_empty()));
    }

    async fn flow(&mut self, number: u16, flow: &Flow) -> Result<()> {
        let Channel { session, termini, .. } = channel(&mut self.channels, number)?;
        let is_reduced = session.flow(flow, &mut writer(&mut self.socket, &self.peer))?;
        let Some(handle) = flow.handle.as_ref().map(|it| it.0) else { return Ok(()) };
        let lacks_source =
            termini.get(&handle).is_some_and(|it| it.durable.is_some() && it.consumer.is_none());
        let consumer = termini.get_mut(&handle).and_then(|it| it.consumer.as_mut());
        let result = match consumer.zip(self.termini.reader.as_ref()) {
            _ if flow.properties.as_ref().is_some_and(|it| it.contains_key(&Symbol::from("txn-id"))) => {
                Err(unsupported("acquiring messages in a transaction"))
            }
            _ if lacks_source && flow.link_credit > Some(0) => {
                Err(unsupported("receiving on a link that names no source"))
            }
            Some((consumer, reader)) if is_reduced => Box::pin(consumer.return_fetched(reader)).await,
            _ => Ok(()),
        };
        match result {
            Err(why) => Box::pin(self.fail_link((number, handle), why)).await,
            done => done,
        }
    }

    async fn transfer(&mut self, number: u16, transfer: Transfer, payload: Bytes) -> Result<()> {
        let (largest, is_partial) = (self.broker.table.max_message.bytes() as usize, transfer.more);
        if is_partial
            && self.channels.values().map(|it| it.session.partial_bytes()).sum::<usize>() > 2 * largest
        {
            return Err(error(
                AmqpError::ResourceLimitExceeded,
                "too many large messages are arriving at once",
            ));
        }
        let Channel { session, termini, steps } = channel(&mut self.channels, number)?;
        let arrival =
            session.transfer(transfer, payload, largest, &mut writer(&mut self.socket, &self.peer))?;
        let Some(Arrival { receipt, state, payload }) = arrival else { return Ok(()) };
        let Terminus { target, is_coordinator, .. } = &termini[&receipt.handle];
        let read = || message::read(&payload, target.as_ref(), &self.peer.id, SystemTime::now());
        let mut push = |work, is_transaction| {
            steps.push(Step { work, receipt: Some(receipt), is_transaction });
            None
        };
        let answer = match state {
            _ if *is_coordinator => {
                self.transactions.control((number, receipt.handle), &payload).and_then(|it| match it {
                    Control::Declared(txn_id) => Ok(Some(DeliveryState::Declared(Declared { txn_id }))),
                    Control::Commit(work) => Ok(push(work, true)),
                    Control::Rollback(work, why) => {
                        work.roll_back(why.as_ref());
                        why.map(rolled_back).map_or(Ok(Some(ACCEPTED)), Err)
                    }
                })
            }
            Some(DeliveryState::TransactionalState(TransactionalState { txn_id, .. })) => {
                let post = read();
                let outcome = match self.transactions.send(&txn_id, post, &self.broker.client).await {
                    Ok(()) => Outcome::Accepted(Accepted {}),
                    Err(why) => Outcome::Rejected(Rejected { error: Some(why) }),
                };
                Ok(Some(DeliveryState::TransactionalState(TransactionalState {
                    txn_id,
                    outcome: Some(outcome),
                })))
            }
            _ => read().map(|post| push(Work::of(post), false)),
        };
        match answer {
            Ok(Some(state)) => session.answer(&[receipt], &state, &mut writer(&mut self.socket, &self.peer)),
            Ok(None) => Ok(()),
            Err(why) => Box::pin(self.reject(number, receipt, why)).await,
        }
    }

    /// Rejects a transfer. If its sender waits for no answer, its link fails instead, so that the refusal is seen.
    async fn reject(&mut self, number: u16, receipt: Receipt, why: Error) -> Result<()> {
        let session = &mut channel(&mut self.channels, number)?.session;
        let state = DeliveryState::Rejected(Rejected { error: Some(why.clone()) });
        session.answer(&[receipt], &state, &mut writer(&mut self.socket, &self.peer))?;
        if receipt.is_settled && session.has_link_of(&receipt) {
            self.fail_link((number, receipt.handle), why).await?;
        }
        Ok(())
    }

    /// Applies a consumer's outcome to its messages.
    async fn dispose(
        &mut self,
        number: u16,
        Disposition { role, first, last, settled, state, .. }: Disposition,
    ) -> Result<()> {
        let Channel { session, termini, steps } = channel(&mut self.channels, number)?;
        let (transaction, outcome) = match state.clone() {
            Some(DeliveryState::TransactionalState(it)) => (Some(it.txn_id), it.outcome),
            Some(DeliveryState::Accepted(it)) => (None, Some(Outcome::Accepted(it))),
            Some(DeliveryState::Rejected(it)) => (None, Some(Outcome::Rejected(it))),
            // Qpid JMS releases the message of a listener that has thrown. It releases prefetched messages only in a transacted
            // session, or behind messages that it has not settled.
            Some(DeliveryState::Released(_))
                if self.peer.is_jms
                    && session.is_oldest(first)
                    && !termini.values().any(|it| it.is_coordinator) =>
            {
                (None, Some(FAILED))
            }
            Some(DeliveryState::Released(it)) => (None, Some(Outcome::Released(it))),
            Some(DeliveryState::Modified(it))
                if it.message_annotations.as_ref().is_some_and(|all| !all.is_empty()) =>
            {
                return Err(unsupported("changing the annotations of a message"));
            }
            Some(DeliveryState::Modified(it)) => (None, Some(Outcome::Modified(it))),
            _ => (None, None),
        };
        if role == Role::Sender || (outcome.is_none() && !settled) {
            return Ok(());
        }
        let range = (first, last.unwrap_or(first));
        match (transaction, &outcome) {
            (Some(id), Some(Outcome::Accepted(_))) => {
                self.transactions
                    .accept(&id, session.take_range(range).into_iter().map(|(_, it)| it).collect())?;
            }
            (Some(_), _) => return Err(unsupported("any outcome but accepted in a transaction")),
            (None, _) => {
                for (handle, message) in session.take_range(range) {
                    match outcome
                        .as_ref()
                        .or_else(|| Some(&termini.get(&handle)?.consumer.as_ref()?.default_outcome))
                    {
                        Some(Outcome::Accepted(_)) if message.request.is_some() => {
                            let work = Work { accepted: vec![message], ..Work::default() };
                            steps.push(Step { work, receipt: None, is_transaction: false });
                        }
                        Some(outcome) => message.settle(outcome),
                        None => drop(message),
                    }
                }
            }
        }
        if !settled {
            self.commit().await?;
            self.flush().await;
            self.channels[&number].session.settle(
                Role::Sender,
                range,
                state,
                &mut writer(&mut self.socket, &self.peer),
            )?;
        }
        Ok(())
    }

    /// Commits each session's steps, and answers their transfers.
    async fn commit(&mut self) -> Result<()> {
        for steps in &mut self.orphans {
            Box::pin(steps.commit(self.broker, &self.peer.grant)).await;
        }
        self.orphans.retain(|steps| !steps.is_empty());
        for number in Vec::from_iter(
            self.channels.iter().filter(|(_, it)| !it.steps.is_empty()).map(|(number, _)| *number),
        ) {
            let Channel { session, steps, .. } = channel(&mut self.channels, number)?;
            let Results { accepted, refused } = Box::pin(steps.commit(self.broker, &self.peer.grant)).await;
            session.answer(&accepted, &ACCEPTED, &mut writer(&mut self.socket, &self.peer))?;
            for (receipt, why) in refused {
                Box::pin(self.reject(number, receipt, why)).await?;
            }
        }
        Ok(())
    }

    async fn close(mut self, ending: Ending, place: impl Send) {
        let (parting, mut error) = match ending {
            Ending::Closed => (Parting::Orderly, None),
            Ending::Lost(error) => (Parting::Lost, error),
            Ending::Dismissed(error) => (Parting::Interrupted, Some(error)),
        };
        if let Some(why) = error
            .as_ref()
            .and_then(|it| it.description.as_ref())
            .filter(|_| !self.broker.closing.is_cancelled())
        {
            self.broker.audit_refusal(&self.peer.grant.who, &format!("an AMQP connection: {why}"));
        }
        for number in Vec::from_iter(self.channels.keys().copied()) {
            self.end_session(number, parting).await;
        }
        match parting {
            Parting::Orderly => {}
            Parting::Lost => self.orphans.iter_mut().for_each(Steps::drop_unanswered),
            // A commit may have been under way, so no step can safely be repeated.
            Parting::Interrupted => self.orphans.clear(),
        }
        let Self { broker, mut peer, mut socket, termini, orphans, .. } = self;
        if let Some(reader) = termini.reader {
            let _ = reader.close().await;
        }
        peer.container = None;
        let bytes = orphans.iter().map(|steps| steps.bytes as u64).sum();
        let mut storing = std::pin::pin!(store_last(broker, &peer, orphans));
        let is_stored =
            timeout(if parting == Parting::Orderly { LAST_MESSAGES } else { Duration::ZERO }, &mut storing)
                .await
                .is_ok();
        if !is_stored {
            let why = "some messages are not stored yet, because their destination is full; they are lost if the agent stops first";
            error.get_or_insert(super::encoding::error(AmqpError::ResourceLimitExceeded, why));
        }
        let _ = writer(&mut socket, &peer).send(0, &Close { error });
        socket.close().await;
        if !is_stored {
            // The place is freed, since it may be needed by the consumer that would make space.
            let leaving = async {
                let _share = broker.orphans.clone().take(bytes).await;
                drop(place);
                std::future::pending::<()>().await;
            };
            tokio::select! { () = storing => {} () = leaving => {} }
        }
    }
}
