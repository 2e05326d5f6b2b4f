//! The `[[mqtt_bridge]]` door: the agent as a client of another broker, with a session there that never expires.
//!
//! An imported publication is acknowledged once it is on this site's disk. An exported one stays in the bridge's queue
//! until the broker has acknowledged it. Marks prevent loops: a header names the bridge that imported a message, and user
//! properties, which other brokers pass on, name each mesh that has imported or exported it.

use std::convert::Infallible;
use std::io;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, TryStreamExt};
use rmqtt_codec::v5::{
    Connect, ConnectAck, ConnectAckReason, Disconnect, RetainHandling, Subscribe, SubscriptionOptions,
    Unsubscribe,
};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_rustls::TlsConnector;
use waypost_config::BridgeConfig;
use waypost_mcl::access::Grant;
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Client, Message, QueueName, wire};
use waypost_site::{Site, read_password};

use super::begun::Begun;
use super::codec::{ALIASES, Codec, Fault, Packet, Publish, QoS, is_refusal};
use super::exchange::Exchange;
use super::feed::{self, Feed, Held};
use super::filter::Filter;
use super::flows::RECEIVE_MAXIMUM;
use super::link::Link;
use super::publication::{BRIDGE, Publication, Refused, to_packet};
use super::retained;
use crate::budget::Budget;
use crate::door::{Context, Door, DoorError, Health, Service, pause};
use crate::web::server::Socket;
use waypost_site::tls;

/// The user properties that name a mesh which has imported or exported a publication.
const IMPORTED_BY: &str = "waypost-imported";
const EXPORTED_BY: &str = "waypost-exported";

/// The largest packet in either direction, in bytes.
const PACKET_BYTES: u32 = 64 << 20;

/// The most imports that the broker may have unfinished. A Mosquitto that restarts keeps the progress of only so many by
/// default, and publishes the rest again even if it has already released them, which would import them twice. Mosquitto
/// 2.0.11 does not keep to this limit.
const UNFINISHED_IMPORTS: NonZeroU16 = NonZeroU16::new(20).unwrap();

/// How long connecting may take, and the interval of keep-alives unless the broker asks for another.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const KEEPALIVE_SECONDS: u16 = 30;

/// The longest pause between two tries to connect.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Why a connection to the broker has ended.
#[derive(Debug, thiserror::Error)]
enum Ended {
    #[error("the connection to the broker failed: {0}")]
    Io(#[from] io::Error),
    #[error("the connection to the broker was closed: {0}")]
    Fault(#[from] Fault),
    #[error("the broker refused {0}")]
    Refused(String),
    #[error(transparent)]
    Agent(#[from] waypost_mcl::Error),
}

impl Door for BridgeConfig {
    fn name(&self) -> String {
        format!("the MQTT bridge to {}", self.broker)
    }

    fn source(&self) -> Option<String> {
        Some(self.queue().to_string())
    }

    fn files(&self) -> Vec<PathBuf> {
        self.password_file.iter().chain(&self.ca_file).cloned().collect()
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let in_folder = |path: &PathBuf| site.dir().join(path);
        let from_file =
            self.password_file.as_ref().map(|path| read_password(&in_folder(path))).transpose()?;
        let tls = tls::client(self.broker.is_tls, self.ca_file.as_ref().map(in_folder).as_deref(), None)?;
        let parse = |text: &String| Filter::parse(text).expect("the config has been checked");
        let bridge = Bridge {
            queue: self.queue(),
            exports: self.export.iter().map(parse).collect(),
            client_id: self.client_id.clone().unwrap_or_else(|| format!("waypost-{}", site.name().ascii())),
            password: from_file.or(self.password.clone().map(|it| it.0)).map(Bytes::from),
            tls: self.broker.is_tls.then(|| std::sync::Arc::new(tls).into()),
            mesh: blake3::hash(&wire::encode(site.identity().mesh())).to_string()[..16].into(),
            table: self.clone(),
        };
        Ok(Service::new(async move |context: Context| bridge.run(context).await))
    }
}

struct Bridge {
    table: BridgeConfig,
    /// The queue in which the publications to export wait.
    queue: QueueName,
    exports: Vec<Filter>,
    client_id: String,
    password: Option<Bytes>,
    tls: Option<TlsConnector>,
    /// The value of this mesh's marks.
    mesh: String,
}

/// One connection to the broker.
struct Connection<'a> {
    bridge: &'a Bridge,
    client: &'a Client,
    health: &'a Health,
    exchange: &'a mut Exchange,
    link: Link,
    /// What the broker has said that it supports.
    limits: ConnectAck,
    feed: Feed,
    begun: Begun,
    /// The next publication to export, which waits for the broker's answers.
    next: Option<(Publish, Held)>,
}

impl Bridge {
    async fn run(self, Context { client, closing, health, .. }: Context) {
        let work = async {
            let mut failures = 0;
            loop {
                let began = Instant::now();
                let Err(ended) = self.connect_and_serve(&client, &health).await;
                health.outage(&ended.to_string());
                failures = if began.elapsed() > CONNECT_TIMEOUT { 0 } else { failures + 1 };
                sleep(pause(failures, LONGEST_PAUSE)).await;
            }
        };
        closing.begun.run_until_cancelled::<_>(work).await.unwrap_or(())
    }

    fn row(&self, what: &str) -> String {
        format!("{}/{what}", self.queue)
    }

    async fn load<T: serde::de::DeserializeOwned + Default>(
        &self,
        client: &Client,
        what: &str,
    ) -> Result<T, Ended> {
        let rows = client.door_rows(&self.row(what)).await?;
        Ok(rows.first().and_then(|(_, row)| wire::decode_known(row).ok()).unwrap_or_default())
    }

    async fn save(&self, client: &Client, what: &str, row: Option<Bytes>) -> Result<(), Ended> {
        let transaction = DoorTransaction { rows: vec![(self.row(what), row)], ..DoorTransaction::default() };
        Ok(client.commit_for_door(transaction).await.map(drop)?)
    }

    /// Subscribes the bridge's queue to exactly the topics that the config exports.
    async fn subscribe_queue(&self, client: &Client) -> Result<(), Ended> {
        for filter in &self.exports {
            client.add_subscription(&filter.pattern, &self.queue, None).await?;
        }
        for pattern in feed::subscriptions(client, &self.queue).await? {
            if self.exports.iter().all(|filter| filter.pattern != pattern) {
                client.remove_subscription(pattern, &self.queue, None).await?;
            }
        }
        Ok(())
    }

    async fn connect_and_serve(&self, client: &Client, health: &Health) -> Result<Infallible, Ended> {
        self.subscribe_queue(client).await?;
        let (link, limits) = timeout(CONNECT_TIMEOUT, self.connect()).await.map_err(io::Error::from)??;
        if !limits.session_present {
            self.save(client, "flows", None).await?;
        }
        let sender = Grant { who: format!("bridge {}", self.table.broker), limit: None };
        let exchange = &mut Exchange::new(
            client.clone(),
            sender,
            Some(self.row("flows")),
            self.load(client, "flows").await?,
        );
        exchange.flows.reconnect(true);
        let mut begun: Begun = self.load(client, "begun").await?;
        exchange.flows.output.extend(begun.release_abandoned(client, &self.queue).await?);
        let feed = self.feed(client);
        let mut connection =
            Connection { bridge: self, client, health, exchange, link, limits, feed, begun, next: None };
        health.clear();
        connection.subscribe().await?;
        connection.serve().await
    }

    /// The messages of the bridge's queue, without the replayed values that a newer one has replaced.
    fn feed(&self, client: &Client) -> Feed {
        let all = feed::open(
            client,
            &self.queue,
            RECEIVE_MAXIMUM.get().into(),
            PACKET_BYTES.into(),
            Budget::default(),
        );
        let client = client.clone();
        let unless_outdated = move |(held, body): feed::Item| {
            let client = client.clone();
            async move {
                if !retained::is_outdated(&client, held.message()).await? {
                    return Ok(Some((held, body)));
                }
                held.into_delivery().ack();
                Ok(None)
            }
        };
        Box::pin(all.try_filter_map(unless_outdated))
    }

    async fn connect(&self) -> Result<(Link, ConnectAck), Ended> {
        let broker = &self.table.broker;
        let socket = TcpStream::connect((broker.host.as_str(), broker.port)).await?;
        socket.set_nodelay(true)?;
        let socket: Box<dyn Socket> = match &self.tls {
            Some(tls) => Box::new(
                tls.connect(broker.host.clone().try_into().map_err(io::Error::other)?, socket).await?,
            ),
            None => Box::new(socket),
        };
        let mut link = Link::new(socket, Codec::version_5(PACKET_BYTES), BytesMut::new());
        link.answer([Connect {
            keep_alive: KEEPALIVE_SECONDS,
            session_expiry_interval_secs: u32::MAX,
            receive_max: Some(UNFINISHED_IMPORTS),
            max_packet_size: NonZeroU32::new(PACKET_BYTES),
            topic_alias_max: ALIASES,
            client_id: self.client_id.as_str().into(),
            username: self.table.username.as_deref().map(Into::into),
            password: self.password.clone(),
            ..Connect::default()
        }
        .into()])?;
        match link.receive().await? {
            Ok(Packet::ConnectAck(ack)) if ack.reason_code == ConnectAckReason::Success => {
                link.codec.set_peer_limits(ack.max_packet_size, ack.topic_alias_max);
                Ok((link, *ack))
            }
            Ok(Packet::ConnectAck(ack)) => {
                Err(Ended::Refused(format!("the connection ({:?})", ack.reason_code)))
            }
            _ => Err(Ended::Refused("the connection, and may lack MQTT 5".into())),
        }
    }

    /// Whether a message from the queue is for the broker, and has not come from there.
    fn exports(&self, message: &Message, client: &Client) -> bool {
        let is_imported = message.content.header(BRIDGE) == Some(self.queue.as_str())
            && *message.id.origin() == client.site();
        let is_wanted = |topic| self.exports.iter().any(|filter| filter.matches(topic));
        message.topic.as_ref().is_some_and(is_wanted) && !is_imported
    }

    fn has_mark(&self, publish: &Publish, mark: &str) -> bool {
        let mut properties = publish.properties.iter().flat_map(|it| &it.user_properties);
        properties.any(|(name, value)| name == mark && **value == self.mesh)
    }

    fn add_mark(&self, publish: &mut Publish, mark: &str) {
        publish
            .properties
            .get_or_insert_default()
            .user_properties
            .push((mark.into(), self.mesh.as_str().into()));
    }

    /// Converts a publication from the broker, unless it has been in this mesh before.
    fn import(&self, mut publish: Publish) -> Result<Publication, Refused> {
        if self.has_mark(&publish, IMPORTED_BY) || self.has_mark(&publish, EXPORTED_BY) {
            return Err(Refused::SKIPPED);
        }
        self.add_mark(&mut publish, IMPORTED_BY);
        Publication::new(publish, &[(BRIDGE, Some(self.queue.as_str()))])
    }
}

impl Connection<'_> {
    /// Brings the broker's subscriptions into line with the config. The list is stored, since the broker will not tell it.
    async fn subscribe(&mut self) -> Result<(), Ended> {
        let (bridge, imports) = (self.bridge, &self.bridge.table.import);
        let mut stale: Vec<String> = bridge.load(self.client, "imports").await?;
        stale.retain(|filter| !imports.contains(filter));
        bridge.save(self.client, "imports", Some(wire::encode(&[&stale[..], imports].concat()))).await?;
        let options = SubscriptionOptions {
            qos: QoS::ExactlyOnce,
            no_local: true,
            retain_as_published: true,
            retain_handling: RetainHandling::AtSubscribeNew,
        };
        let (packet_id, user_properties) = (NonZeroU16::MAX, Vec::new);
        // No publication is sent before the answer, so the packet id is free.
        if !imports.is_empty() {
            let topic_filters = imports.iter().map(|filter| (filter.as_str().into(), options)).collect();
            self.ask(
                Subscribe { packet_id, id: None, user_properties: user_properties(), topic_filters }.into(),
            )
            .await?;
        }
        // The old filters end last, so that nothing is missed when a filter has been widened.
        if !stale.is_empty() {
            let topic_filters = stale.into_iter().map(Into::into).collect();
            self.ask(Unsubscribe { packet_id, user_properties: user_properties(), topic_filters }.into())
                .await?;
            bridge.save(self.client, "imports", Some(wire::encode(imports))).await?;
        }
        Ok(())
    }

    /// Sends a SUBSCRIBE or an UNSUBSCRIBE, and imports until its answer comes.
    async fn ask(&mut self, request: Packet) -> Result<(), Ended> {
        self.link.answer([request])?;
        loop {
            match timeout(CONNECT_TIMEOUT, self.link.receive()).await.map_err(io::Error::from)??? {
                Packet::SubscribeAck(ack) => {
                    let mut answers = self.bridge.table.import.iter().zip(ack.status);
                    if let Some((filter, code)) = answers.find(|(_, code)| u8::from(*code) >= 0x80) {
                        let problem =
                            format!("cannot import {filter:?}, which the broker has refused ({code:?})");
                        let remedy =
                            "allow that filter at the broker, or remove it from `import`, and reload";
                        self.health.report("door-refused", &problem, remedy);
                    }
                    return Ok(());
                }
                Packet::UnsubscribeAck(_) => return Ok(()),
                other => self.handle(other)?,
            }
            if !self.exchange.flows.takes_packets() {
                self.exchange.commit().await?;
            }
        }
    }

    async fn serve(&mut self) -> Result<Infallible, Ended> {
        let seconds = self.limits.server_keepalive_sec.filter(|&it| it > 0).unwrap_or(KEEPALIVE_SECONDS);
        let interval = Duration::from_secs(seconds.into());
        let mut ping_at = Instant::now() + interval / 2;
        loop {
            while self.exchange.flows.takes_packets()
                && let Some(packet) = self.link.next_packet()?
            {
                self.handle(packet)?;
            }
            let was_full = !self.exchange.flows.takes_packets();
            self.exchange.commit().await?;
            if let Some(why) = std::mem::take(&mut self.exchange.flows.refusals).first() {
                let remedy = "narrow its import, or allow the topic at this site";
                self.health.report(
                    "door-refused",
                    &format!("has refused a publication from the broker: {why}"),
                    remedy,
                );
            }
            self.link.answer(std::mem::take(&mut self.exchange.flows.output))?;
            self.export()?;
            if let Some(row) = self.begun.take_changed() {
                self.bridge.save(self.client, "begun", Some(row)).await?;
            }
            let may_read = self.exchange.flows.takes_packets();
            if was_full && may_read {
                continue;
            }
            tokio::select! {
                biased;
                moved = self.link.socket.transfer(may_read) => moved?,
                item = self.feed.try_next(), if self.next.is_none() => self.take(item?),
                () = sleep_until(self.exchange.retry_at.map_or(ping_at, |it| it.min(ping_at))) => {}
            }
            // A ping that waits behind a large export cannot be answered yet.
            if self.link.socket.output.is_busy() {
                self.link.socket.heard_at = Instant::now();
            }
            let is_unread = self.link.socket.write_deadline().is_some_and(|it| it <= Instant::now());
            if is_unread || self.link.socket.heard_at.elapsed() > interval * 3 / 2 {
                return Err(io::Error::from(io::ErrorKind::TimedOut).into());
            }
            if ping_at <= Instant::now() {
                ping_at = Instant::now() + interval / 2;
                self.link.answer([Packet::PingRequest])?;
            }
        }
    }

    fn handle(&mut self, packet: Packet) -> Result<(), Ended> {
        self.begun.note_answer(&packet);
        match packet {
            Packet::Publish(publish) => {
                let id = publish.packet_id.zip(Some(publish.qos));
                self.exchange.flows.publish(id, self.bridge.import(*publish));
            }
            Packet::Disconnect(Disconnect { reason_code, .. }) => {
                return Err(Ended::Refused(format!("to go on ({reason_code:?})")));
            }
            other => match self.exchange.flows.acknowledge(other) {
                Some((Some(held), ack)) if is_refusal(&ack) => {
                    held.into_delivery().reject(format!("the broker refused it ({:?})", ack.reason_code));
                }
                Some((Some(held), _)) => drop(held.into_delivery().ack()),
                _ => {}
            },
        }
        Ok(())
    }

    /// Makes a message from the queue the next to export, or settles it if it is not for the broker.
    fn take(&mut self, item: Option<feed::Item>) {
        let Some((held, body)) = item else { return };
        let (message, bridge) = (held.message(), self.bridge);
        let topic = message.topic.as_ref().filter(|_| bridge.exports(message, self.client));
        match topic.map(|topic| body.map(|body| to_packet(message, topic, body))) {
            Some(Ok(mut publish)) if !bridge.has_mark(&publish, EXPORTED_BY) => {
                // The queue's copy is deleted only at an answer, which QoS 0 would not get.
                publish.qos = publish.qos.max(QoS::AtLeastOnce).min(self.limits.max_qos);
                publish.retain &= self.limits.retain_available;
                bridge.add_mark(&mut publish, EXPORTED_BY);
                self.next = Some((publish, held));
            }
            Some(Err(why)) => drop(held.into_delivery().reject(why)),
            _ => drop(held.into_delivery().ack()),
        }
    }

    /// Sends the publications that are ready, as far as the broker takes them.
    fn export(&mut self) -> Result<(), Ended> {
        let window = self.limits.receive_max.min(RECEIVE_MAXIMUM).get().into();
        while !self.link.socket.output.is_busy() && self.exchange.flows.in_flight() < window {
            if self.next.is_none() {
                let Some(item) = self.feed.try_next().now_or_never() else { break };
                self.take(item?);
                continue;
            }
            let Some((publish, held)) =
                self.next.take_if(|(_, it)| self.exchange.flows.is_free(feed::packet_id(it)))
            else {
                break;
            };
            self.begun.note_sent(&publish, &held);
            if let Err(Some(held)) =
                self.exchange.send(&mut self.link, publish, feed::packet_id(&held), Some(held))
            {
                held.into_delivery().reject("it is larger than the broker's maximum packet size");
            }
        }
        Ok(())
    }
}
