//! Serves one connection of a session: takes its packets, has them committed, and sends it the session's publications.
//!
//! Each round handles all the packets that have been read, so whatever arrives during one commit shares the next.

use std::num::NonZeroU16;
use std::time::Duration;

use futures_util::{FutureExt, TryStreamExt};
use rmqtt_codec::v5::{ConnectAck, Disconnect, DisconnectReasonCode as Reason};
use tokio::time::{Instant, sleep_until, timeout};
use waypost_mcl::Topic;

use super::clients::Arrival;
use super::fan_out::GRACE;
use super::record::SessionId;
use super::session::Session;
use super::subscribing::agent_fault;
use crate::mqtt::codec::{self, ALIASES, Fault, Packet, Publish, QoS};
use crate::mqtt::feed::{self, Feed, Held};
use crate::mqtt::flows::RECEIVE_MAXIMUM;
use crate::mqtt::link::Link;
use crate::mqtt::publication::{BROKER_TOPICS, Publication, Refused, expiry_interval};
use crate::tokens::TokenHash;

/// How long a connection is still read once its client has connected again.
const LAST_PACKETS: Duration = Duration::from_secs(2);

/// Why a connection ends.
enum End {
    /// The client has said goodbye or gone.
    Left,
    /// The broker closes the connection, through no fault of the client.
    Dismissed(Fault),
    Fault(Fault),
}

impl From<Fault> for End {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// A publication that is next in line for the client.
struct Outgoing {
    publish: Publish,
    expires: Option<Instant>,
    held: Option<Held>,
}

struct Connection<'a> {
    session: &'a mut Session,
    id: SessionId,
    link: Link,
    token: Option<TokenHash>,
    /// How long the client may be silent, if there is a limit.
    silence: Option<Duration>,
    /// The most publications that the client takes without having answered them.
    window: usize,
    /// The consumer of the session's queue, once that has been needed.
    feed: Option<Feed>,
    next: Option<Box<Outgoing>>,
    /// The last packet id, in a session whose ids need not survive a crash.
    last_id: NonZeroU16,
}

pub(super) async fn serve(session: &mut Session, arrival: Box<Arrival>) {
    let Some((mut connection, place)) = Box::pin(Connection::open(session, arrival)).await else { return };
    let Err(end) = connection.run().await;
    let Connection { session, id, mut link, feed, next, .. } = connection;
    if let End::Fault(fault) = &end {
        session.broker.audit_refusal(
            &session.key.who,
            &format!("the connection of {:?}: {fault}", session.key.client_id),
        );
    }
    if let End::Fault(fault) | End::Dismissed(fault) = end {
        let _ = link.send(fault.packet());
    }
    session.broker.shared().subscribers.get(id).into_iter().for_each(|it| it.is_online = false);
    // The deliveries are returned before the consumer ends, since nothing may be taken from the queue in between.
    session.exchange.flows.disconnect();
    drop((next, feed));
    if session.broker.closing.is_cancelled() {
        Box::pin(link.socket.close()).await;
    } else {
        tokio::spawn(link.socket.close().map(|()| drop(place)));
    }
}

impl<'a> Connection<'a> {
    /// Starts or resumes the session, and answers the CONNECT.
    async fn open(
        session: &'a mut Session,
        mut arrival: Box<Arrival>,
    ) -> Option<(Self, tokio::sync::OwnedSemaphorePermit)> {
        let (table, is_version_5) = (&session.broker.table, arrival.link.codec.is_version_5());
        let (asked_expiry, asked_keepalive) =
            (arrival.connect.session_expiry_interval_secs, arrival.connect.keep_alive);
        let expiry = asked_expiry.min(table.max_expiry_seconds());
        // Only a client of MQTT 5 can be told to use another interval.
        let most = table.max_keepalive_seconds().filter(|_| is_version_5);
        let imposed = most.filter(|&most| asked_keepalive == 0 || asked_keepalive > most);
        let max_packet_size = Some(table.max_packet.bytes() as u32);
        let session_present = session.begin(&mut arrival, expiry).await.ok()?;

        session.exchange.flows.stops_at_refusal = !is_version_5;
        let Arrival { key, mut link, connect, token, place, .. } = *arrival;
        let ack = ConnectAck {
            session_present,
            session_expiry_interval_secs: (expiry != asked_expiry).then_some(expiry),
            receive_max: RECEIVE_MAXIMUM,
            max_packet_size,
            assigned_client_id: connect.client_id.is_empty().then(|| (*key.client_id).into()),
            topic_alias_max: ALIASES,
            server_keepalive_sec: imposed,
            ..ConnectAck::default()
        };
        link.send(ack.into()).ok()?;
        link.socket.heard_at = Instant::now();
        let id = session.id?;
        session.broker.shared().subscribers.get(id)?.is_online = true;
        let keepalive = Some(imposed.unwrap_or(asked_keepalive)).filter(|&seconds| seconds > 0);
        let connection = Self {
            silence: keepalive.map(|seconds| Duration::from_millis(u64::from(seconds) * 1500)),
            window: connect.receive_max.unwrap_or(RECEIVE_MAXIMUM).min(RECEIVE_MAXIMUM).get().into(),
            feed: None,
            next: None,
            last_id: NonZeroU16::MAX,
            session,
            id,
            link,
            token,
        };
        Some((connection, place))
    }

    async fn run(&mut self) -> Result<std::convert::Infallible, End> {
        loop {
            if self.is_taken_over() {
                return Box::pin(self.take_last_packets()).await;
            }
            self.check_standing()?;
            let taken = self.take_packets().await;
            let was_full = !self.session.exchange.flows.takes_packets();
            self.commit().await?;
            taken?;
            let is_waiting = self.send_publications()?;
            let may_read = self.session.exchange.flows.takes_packets();
            if was_full && may_read {
                continue;
            }
            let deadlines =
                [self.silent_until(), self.link.socket.write_deadline(), self.session.exchange.retry_at];
            let due = deadlines.into_iter().flatten().min();
            let (is_waiting, feed) = (is_waiting && self.feed.is_some(), self.feed.as_mut());
            tokio::select! {
                biased;
                moved = self.link.socket.transfer(may_read) => moved.map_err(|_| End::Left)?,
                () = self.session.wake.notified() => {}
                item = async { feed?.try_next().await.transpose() }, if is_waiting => self.take_stored(item)?,
                () = self.session.broker.closing.cancelled() => {}
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => self.check_deadlines()?,
            }
        }
    }

    fn silent_until(&self) -> Option<Instant> {
        self.silence.map(|silence| self.link.socket.heard_at + silence)
    }

    fn check_deadlines(&mut self) -> Result<(), End> {
        let is_late = [self.silent_until(), self.link.socket.write_deadline()]
            .into_iter()
            .flatten()
            .any(|it| it <= Instant::now());
        let fault =
            || End::Dismissed(Fault::new(Reason::KeepAliveTimeout, "the client was silent, or did not read"));
        if is_late { Err(fault()) } else { Ok(()) }
    }

    fn is_taken_over(&self) -> bool {
        self.session.broker.shared().slots.get(&self.session.key).is_some_and(|slot| slot.arrival.is_some())
    }

    /// Takes what the client sent before it connected again, which may end with its DISCONNECT.
    async fn take_last_packets(&mut self) -> Result<std::convert::Infallible, End> {
        let began = Instant::now();
        loop {
            self.check_standing()?;
            let taken = self.take_packets().await;
            let was_full = !self.session.exchange.flows.takes_packets();
            self.commit().await?;
            taken?;
            let may_read = self.session.exchange.flows.takes_packets() && began.elapsed() < LAST_PACKETS;
            // The pause lets the runtime notice bytes that have already arrived.
            let mut read =
                async || matches!(timeout(Duration::ZERO, self.link.socket.transfer(true)).await, Ok(Ok(())));
            if !(may_read && (was_full || read().await)) {
                return Err(End::Dismissed(Fault::new(
                    Reason::SessionTakenOver,
                    "the client has connected again",
                )));
            }
        }
    }

    /// Ends the connection if the door is closing, or the client's token has been revoked.
    fn check_standing(&mut self) -> Result<(), End> {
        let broker = &self.session.broker;
        let shared = broker.shared();
        if self.token.is_some_and(|token| shared.is_revoked(&token)) {
            (self.session.will, self.session.has_changed) = (None, true);
            Err(Fault::new(Reason::NotAuthorized, "the token has been revoked").into())
        } else if broker.closing.is_cancelled() {
            Err(End::Dismissed(Fault::new(Reason::ServerShuttingDown, "the broker is stopping or reloading")))
        } else {
            Ok(())
        }
    }

    async fn commit(&mut self) -> Result<(), Fault> {
        self.session.commit().await?;
        self.link.answer(std::mem::take(&mut self.session.exchange.flows.output))
    }

    async fn take_packets(&mut self) -> Result<(), End> {
        while self.session.exchange.flows.takes_packets()
            && let Some(packet) = self.link.next_packet()?
        {
            match packet {
                Packet::Publish(publish) => self.take_publication(*publish)?,
                Packet::PublishAck(_)
                | Packet::PublishReceived(_)
                | Packet::PublishRelease(_)
                | Packet::PublishComplete(_) => {
                    let ended = self.session.exchange.flows.acknowledge(packet);
                    drop(ended.and_then(|(held, _)| held).map(|held| held.into_delivery().ack()));
                }
                Packet::PingRequest => self.link.answer([Packet::PingResponse])?,
                Packet::Subscribe(_) | Packet::Unsubscribe(_) => {
                    Box::pin(self.change_subscriptions(packet)).await?
                }
                Packet::Disconnect(disconnect) => return Err(self.take_goodbye(&disconnect)),
                _ => {
                    return Err(
                        Fault::protocol("the packet is not one that a connected client may send").into()
                    );
                }
            }
        }
        Ok(())
    }

    async fn change_subscriptions(&mut self, packet: Packet) -> Result<(), Fault> {
        self.commit().await?;
        let answer = match packet {
            Packet::Subscribe(request) => self.session.subscribe(self.id, request).await?,
            Packet::Unsubscribe(request) => self.session.unsubscribe(self.id, request).await?,
            _ => return Ok(()),
        };
        self.link.answer([answer])
    }

    fn take_publication(&mut self, publish: Publish) -> Result<(), Fault> {
        let properties = publish.properties.as_ref();
        let is_name = |text: &str| !text.is_empty() && !text.contains(['+', '#', '\0']);
        if !is_name(&publish.topic)
            || properties.and_then(|it| it.response_topic.as_ref()).is_some_and(|it| !is_name(it))
        {
            return Err(Fault::new(
                Reason::TopicNameInvalid,
                "a topic must not be empty, or have '+', '#' or a zero byte",
            ));
        }
        if properties.is_some_and(|it| !it.subscription_ids.is_empty())
            || (publish.dup && publish.qos == QoS::AtMostOnce)
        {
            return Err(Fault::protocol("a publication has a subscription id, or is a repeat at QoS 0"));
        }
        let (id, Session { exchange, key, .. }) =
            (publish.packet_id.zip(Some(publish.qos)), &mut *self.session);
        let is_dropped = publish.topic.starts_with(BROKER_TOPICS);
        exchange.flows.publish(
            id,
            if is_dropped { Err(Refused::SKIPPED) } else { Publication::new(publish, &key.headers()) },
        );
        if self.link.codec.is_version_5() && exchange.flows.unanswered() > RECEIVE_MAXIMUM.get().into() {
            let text = format!("at most {RECEIVE_MAXIMUM} publications may be unanswered");
            return Err(Fault::new(Reason::ReceiveMaximumExceeded, text));
        }
        Ok(())
    }

    fn take_goodbye(&mut self, disconnect: &Disconnect) -> End {
        let session = &mut *self.session;
        match disconnect.session_expiry_interval_secs {
            Some(1..) if session.expiry_seconds == 0 => {
                return Fault::protocol("a session that was to end with its connection cannot be kept")
                    .into();
            }
            Some(seconds) => {
                (session.expiry_seconds, session.has_changed) =
                    (seconds.min(session.broker.table.max_expiry_seconds()), true);
            }
            None => {}
        }
        if disconnect.reason_code == Reason::NormalDisconnection {
            session.has_changed |= session.will.take().is_some();
        }
        End::Left
    }

    /// Sends the publications that are ready, as far as the client takes them. Returns whether it would take another.
    fn send_publications(&mut self) -> Result<bool, Fault> {
        let window = self.window.min(self.session.broker.shared().subscribers.share_of_memory());
        while !self.link.socket.output.is_busy() {
            if self.next.is_none() && !self.fetch(window)? {
                return Ok(true);
            }
            let Some(next) = &self.next else { continue };
            let flows = &self.session.exchange.flows;
            let id = match &next.held {
                Some(held) if self.session.exchange.row.is_some() => feed::packet_id(held),
                _ => self.last_id.checked_add(1).unwrap_or(NonZeroU16::MIN),
            };
            if next.publish.qos != QoS::AtMostOnce && (flows.in_flight() >= window || !flows.is_free(id)) {
                break;
            }
            self.last_id = id;
            self.next.take().into_iter().for_each(|next| self.send(*next, id));
        }
        Ok(false)
    }

    fn send(&mut self, Outgoing { mut publish, expires, held }: Outgoing, id: NonZeroU16) {
        let Session { exchange, broker, key, .. } = &mut *self.session;
        let left = expires.map(|time| time.saturating_duration_since(Instant::now()));
        publish.properties.get_or_insert_default().message_expiry_interval = left.map(expiry_interval);
        // A flow of QoS 2 that may have begun must be finished, or its packet id would stay in use at the client.
        let may_have_begun =
            publish.qos == QoS::ExactlyOnce && held.as_ref().is_some_and(|held| held.attempt() > 1);
        // The token may have been created again, with fewer rights, since the copy was stored.
        let is_forbidden = exchange.sender.limit.as_ref().filter(|_| held.is_some()).is_some_and(|limit| {
            !Topic::from_levels(&publish.topic).is_ok_and(|topic| limit.may_subscribe(&topic.folded()))
        });
        let unsent = if is_forbidden || (left == Some(Duration::ZERO) && !may_have_begun) {
            held
        } else if let Err(held) = exchange.send(&mut self.link, publish, id, held) {
            broker.audit_refusal(
                &key.who,
                &format!("{:?} takes no packet as large as one of its messages", key.client_id),
            );
            held
        } else {
            None
        };
        drop(unsent.map(|held| held.into_delivery().ack()));
    }

    /// Takes the session's next publication, from memory or else from its queue. Returns whether there was one.
    fn fetch(&mut self, prefetch: usize) -> Result<bool, Fault> {
        {
            let broker = &self.session.broker;
            let mut shared = broker.shared();
            let subscriber = shared.subscribers.get(self.id).expect("a session outlasts its connection");
            if let Some((publish, expires)) = subscriber.take_direct() {
                self.next = Some(Box::new(Outgoing { publish, expires, held: None }));
                return Ok(true);
            }
            if subscriber.has_queue && self.feed.is_none() {
                self.feed = Some(feed::open(
                    &broker.client,
                    &subscriber.queue,
                    2 * prefetch,
                    u64::MAX,
                    broker.budget.clone(),
                ));
            }
        }
        let Some(item) = self.feed.as_mut().and_then(|feed| feed.try_next().now_or_never()) else {
            return Ok(false);
        };
        self.take_stored(item.transpose()).map(|()| true)
    }

    fn take_stored(&mut self, item: Option<Result<feed::Item, waypost_mcl::Error>>) -> Result<(), Fault> {
        let (held, body) = item.unwrap_or(Err(waypost_mcl::Error::Closed)).map_err(agent_fault)?;
        let mut shared = self.session.broker.shared();
        shared.subscribers.get(self.id).into_iter().for_each(|it| it.queued = it.queued.saturating_sub(1));
        match body.ok().and_then(codec::load) {
            Some(publish) => {
                let has_expiry =
                    publish.properties.as_ref().is_some_and(|it| it.message_expiry_interval.is_some());
                let left = held
                    .message()
                    .extra
                    .time_left
                    .filter(|_| has_expiry)
                    .map(|left| left.saturating_sub(GRACE));
                self.next = Some(Box::new(Outgoing {
                    publish,
                    expires: left.map(|left| Instant::now() + left),
                    held: Some(held),
                }));
            }
            None => drop(held.into_delivery().reject("it was not put in this queue by the MQTT broker")),
        }
        Ok(())
    }
}
