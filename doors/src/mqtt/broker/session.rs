//! The task of one client, which lives as long as the client has a connection or a session.
//!
//! The task serves the client's connections one after another, so a takeover, a will and a session's end can never race
//! with each other. A will's delay and a session's expiry count from the end of the connection, or from the door's start.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};
use waypost_mcl::access::Grant;
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Error, wire};

use super::clients::{Arrival, Broker, Slot};
use super::connection;
use super::record::{ClientKey, Record, SessionId, Will, Wishes};
use crate::mqtt::codec::Fault;
use crate::mqtt::exchange::Exchange;
use crate::mqtt::filter::Filter;
use crate::mqtt::flows::Unfinished;

/// How long a session outlasts its token. A token that is created again within that time finds its sessions.
const AFTER_REVOCATION: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Session {
    pub(super) broker: Arc<Broker>,
    pub(super) key: ClientKey,
    pub(super) wake: Arc<Notify>,
    pub(super) exchange: Exchange,
    /// The id of the session, unless the last one has ended.
    pub(super) id: Option<SessionId>,
    pub(super) expiry_seconds: u32,
    pub(super) will: Option<Will>,
    /// Whether the session has a record in the store, and whether that lacks a change.
    is_stored: bool,
    pub(super) has_changed: bool,
    disconnected_at: Instant,
    /// Since when the session's token has been missing.
    revoked_at: Option<Instant>,
}

impl Session {
    fn new(broker: Arc<Broker>, key: ClientKey, wake: Arc<Notify>, unfinished: Unfinished) -> Self {
        // A stored will was allowed when its client connected.
        let sender = Grant { who: key.who.to_string(), limit: None };
        Self {
            exchange: Exchange::new(broker.client.clone(), sender, None, unfinished),
            id: None,
            expiry_seconds: 0,
            will: None,
            is_stored: false,
            has_changed: false,
            disconnected_at: Instant::now(),
            revoked_at: None,
            broker,
            key,
            wake,
        }
    }

    /// Passes a connection to its client's task. Returns that task's state if the caller must run it.
    pub(super) fn welcome(broker: Arc<Broker>, arrival: Box<Arrival>) -> Option<Box<Self>> {
        let (key, wake) = (arrival.key.clone(), Arc::new(Notify::new()));
        match broker.shared().slots.entry(key.clone()) {
            Entry::Occupied(mut slot) => {
                slot.get_mut().arrival = Some(arrival);
                slot.get().wake.notify_one();
                return None;
            }
            Entry::Vacant(slot) => slot.insert(Slot { wake: wake.clone(), arrival: Some(arrival) }),
        };
        Some(Box::new(Self::new(broker, key, wake, Unfinished::default())))
    }

    pub(super) fn restore(broker: Arc<Broker>, record: Record, unfinished: Unfinished) -> Self {
        let (Record { id, key, expiry_seconds, will, subscriptions }, wake) =
            (record, Arc::new(Notify::new()));
        {
            let shared = &mut *broker.shared();
            shared.slots.insert(key.clone(), Slot { wake: wake.clone(), arrival: None });
            shared.subscribers.insert(id, &key, true, wake.clone());
            shared.subscribers.get(id).into_iter().for_each(|it| it.has_queue = true);
            for (filter, wishes) in
                subscriptions.iter().filter_map(|(text, it)| Some((Filter::parse(text).ok()?, *it)))
            {
                shared.subscribers.subscribe(id, &filter, Wishes { awaits_retained: false, ..wishes }, None);
                if wishes.awaits_retained {
                    shared.subscribers.ask_for_retained(id, filter, Instant::now());
                }
            }
        }
        let expiry_seconds = expiry_seconds.min(broker.table.max_expiry_seconds());
        let mut session = Self::new(broker, key, wake, unfinished);
        session.exchange.row = Some(id.flows_row());
        Self { id: Some(id), expiry_seconds, will, is_stored: true, ..session }
    }

    pub(super) async fn run(mut self: Box<Self>) {
        while !self.broker.closing.is_cancelled() {
            let is_over = self.id.is_none() && self.exchange.flows.is_idle();
            let arrival = {
                let slots = &mut self.broker.shared().slots;
                let arrival = slots.get_mut(&self.key).and_then(|slot| slot.arrival.take());
                if arrival.is_none() && is_over {
                    slots.remove(&self.key);
                    return;
                }
                arrival
            };
            match arrival {
                Some(arrival) => {
                    connection::serve(&mut self, arrival).await;
                    (self.disconnected_at, self.revoked_at) = (Instant::now(), None);
                }
                None => Box::pin(self.wait_offline()).await,
            }
        }
    }

    /// Does what is due without a connection, and waits until more is, or the client comes back.
    async fn wait_offline(&mut self) {
        self.check_token();
        let after = |seconds: u32| self.disconnected_at + Duration::from_secs(seconds.into());
        let expires = self.id.filter(|_| self.expiry_seconds < u32::MAX).map(|_| after(self.expiry_seconds));
        let expires =
            expires.into_iter().chain(self.id.and(self.revoked_at).map(|it| it + AFTER_REVOCATION)).min();
        let will_due = self.will.as_ref().map(|will| after(will.delay_seconds.min(self.expiry_seconds)));
        let now = Instant::now();
        if will_due.is_some_and(|due| due <= now) {
            self.publish_will();
        }
        let _ = self.commit().await;
        self.exchange.flows.output.clear();
        // The record keeps the will until that is stored. A failure here only means that the client is closed.
        if self.exchange.flows.is_idle() {
            if expires.is_some_and(|time| time <= now) {
                return drop(self.end().await);
            }
            let _ = self.save_changes().await;
        }
        let due = [expires, will_due]
            .into_iter()
            .flatten()
            .filter(|time| *time > now)
            .chain(self.exchange.retry_at)
            .min();
        if self.id.is_some() || due.is_some() {
            tokio::select! {
                () = self.wake.notified() => {}
                () = self.broker.closing.cancelled() => {}
                () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
            }
        }
    }

    /// Notes whether the session's token still exists. A revoked token's will is not published.
    fn check_token(&mut self) {
        let is_revoked = match crate::tokens::name_in(&self.key.who) {
            Some(_) => !self.broker.shared().has_token(&self.key.who),
            None => !self.broker.table.anonymous,
        };
        self.revoked_at = is_revoked.then(|| self.revoked_at.unwrap_or_else(Instant::now));
        self.has_changed |= self.will.take_if(|_| is_revoked).is_some();
    }

    fn publish_will(&mut self) {
        if let Some(will) = self.will.take() {
            self.exchange.flows.publish(None, will.publication(&self.key));
            self.has_changed = true;
        }
    }

    pub(super) async fn commit(&mut self) -> Result<(), Fault> {
        let result = self.exchange.commit().await;
        let take_flag = |id| {
            self.broker.shared().subscribers.get(id).is_some_and(|it| std::mem::take(&mut it.has_looked_up))
        };
        if self.expiry_seconds > 0 && self.id.is_some_and(take_flag) {
            self.has_changed = true;
            let _ = Box::pin(self.save_changes()).await;
        }
        if let Some(id) = self.exchange.last_id.take() {
            let last = &mut self.broker.shared().last_id;
            *last = last.take().filter(|last| last.epoch() == id.epoch() && *last > id).or(Some(id));
        }
        for refused in std::mem::take(&mut self.exchange.flows.refusals) {
            self.broker.audit_refusal(
                &self.key.who,
                &format!("a publication by {:?}: {refused}", self.key.client_id),
            );
        }
        result
    }

    /// Resumes the session for a new connection, or starts another. Returns whether it was resumed.
    pub(super) async fn begin(&mut self, arrival: &mut Arrival, expiry_seconds: u32) -> Result<bool, Error> {
        let is_expired = self.disconnected_at.elapsed().as_secs() >= self.expiry_seconds.into();
        let is_resumed = self.id.is_some() && !arrival.connect.clean_start && !is_expired;
        if !is_resumed || self.will.as_ref().is_some_and(|will| will.delay_seconds == 0) {
            self.publish_will();
        }
        let _ = self.commit().await;
        if !is_resumed {
            self.end().await?;
            let id = SessionId(rand::random());
            self.broker.shared().subscribers.insert(id, &self.key, expiry_seconds > 0, self.wake.clone());
            (self.id, self.exchange.row) = (Some(id), (expiry_seconds > 0).then(|| id.flows_row()));
        }
        self.exchange.flows.reconnect(is_resumed);
        (self.exchange.sender, self.will, self.expiry_seconds) =
            (arrival.grant.clone(), arrival.will.take(), expiry_seconds);
        self.has_changed = true;
        self.drop_forbidden_subscriptions();
        // The commit also follows the return of the last connection's deliveries, so that they come first again.
        self.save_changes().await.map(|()| is_resumed)
    }

    /// Ends the subscriptions that the client's token no longer allows.
    fn drop_forbidden_subscriptions(&self) {
        let Some((id, limit)) = self.id.zip(self.exchange.sender.limit.as_ref()) else { return };
        let subscribers = &mut self.broker.shared().subscribers;
        let filters = subscribers
            .get(id)
            .into_iter()
            .flat_map(|it| it.subscriptions())
            .map(|(filter, _)| filter.clone());
        for filter in Vec::from_iter(filters.filter(|filter| !limit.may_subscribe(&filter.pattern.folded())))
        {
            subscribers.unsubscribe(id, &filter);
        }
    }

    /// Writes the session's record, if it has changed and there is something to keep through a crash.
    pub(super) async fn save_changes(&mut self) -> Result<(), Error> {
        let is_needed = self.is_stored || self.expiry_seconds > 0 || self.will.is_some();
        let Some(id) = self.id.filter(|_| std::mem::take(&mut self.has_changed) && is_needed) else {
            return Ok(());
        };
        let subscriptions = {
            let subscribers = &mut self.broker.shared().subscribers;
            let all = subscribers
                .get(id)
                .filter(|_| self.expiry_seconds > 0)
                .into_iter()
                .flat_map(|it| it.subscriptions());
            all.map(|(filter, wishes)| (filter.as_str().to_owned(), wishes)).collect()
        };
        let (key, will) = (self.key.clone(), self.will.clone());
        let record =
            wire::encode(&Record { id, key, expiry_seconds: self.expiry_seconds, will, subscriptions });
        self.is_stored = true;
        self.write(vec![(id.record_row(), Some(record))]).await
    }

    async fn write(&self, rows: Vec<(String, Option<bytes::Bytes>)>) -> Result<(), Error> {
        self.broker
            .client
            .commit_for_door(DoorTransaction { rows, ..DoorTransaction::default() })
            .await
            .map(drop)
    }

    /// Ends the session, if there is one, and deletes its rows and its queue.
    async fn end(&mut self) -> Result<(), Error> {
        let Some(id) = self.id.take() else { return Ok(()) };
        let queue = self.broker.shared().subscribers.end(id);
        self.broker.fan_out.notify_one();
        self.exchange.row = None;
        if std::mem::take(&mut self.is_stored) {
            self.write(vec![(id.record_row(), None), (id.flows_row(), None)]).await?;
        }
        if let Some(queue) = queue {
            // The queue may never have been created. If it is not deleted now, it is when the door next opens.
            let _ = self.broker.client.delete_queue(queue).await;
        }
        Ok(())
    }
}
