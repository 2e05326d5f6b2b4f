//! What the broker's tasks share: which clients there are, what they subscribe to, and which tokens are valid.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};

use rmqtt_codec::v5::Connect;
use tokio::sync::{Notify, OwnedSemaphorePermit};
use tokio_util::sync::CancellationToken;
use waypost_config::MqttConfig;
use waypost_mcl::access::{AuditKind, Grant};
use waypost_mcl::{Client, MessageId};
use waypost_site::{AuditLog, Site};

use super::merging::Advertised;
use super::record::{ClientKey, Will};
use super::subscribers::Subscribers;
use crate::budget::Budget;
use crate::door::Health;
use crate::mqtt::link::Link;
use crate::tokens::{POLL_INTERVAL, TokenFiles, TokenHash};

/// A connection whose CONNECT has been accepted, on its way to its client's task.
pub(super) struct Arrival {
    pub(super) key: ClientKey,
    pub(super) link: Link,
    /// The CONNECT, without its will. Its client id is empty if the broker has chosen one.
    pub(super) connect: Connect,
    pub(super) will: Option<Will>,
    pub(super) grant: Grant,
    /// The token, unless the client is anonymous.
    pub(super) token: Option<TokenHash>,
    /// The connection's place among `max_connections`.
    pub(super) place: OwnedSemaphorePermit,
}

/// How other tasks reach a client's task.
pub(super) struct Slot {
    pub(super) wake: Arc<Notify>,
    /// A newer connection of the client, which takes over from any that it has.
    pub(super) arrival: Option<Box<Arrival>>,
}

pub(super) struct Shared {
    pub(super) slots: HashMap<ClientKey, Slot>,
    pub(super) subscribers: Subscribers,
    /// The id of the last publication that any client has stored.
    pub(super) last_id: Option<MessageId>,
    token_files: TokenFiles,
    tokens: HashMap<TokenHash, Grant>,
}

impl Shared {
    /// What a token allows, if it is valid. If the tokens have changed, every client is woken to check its own.
    pub(super) fn current_grant(&mut self, token: &TokenHash) -> Option<&Grant> {
        if let Some(tokens) = self.token_files.read_if_changed() {
            self.tokens = tokens;
            self.slots.values().for_each(|slot| slot.wake.notify_one());
        }
        self.tokens.get(token)
    }

    /// Whether a token has this name in the audit log.
    pub(super) fn has_token(&mut self, who: &str) -> bool {
        self.current_grant(&TokenHash::default());
        self.tokens.values().any(|grant| grant.who == who)
    }

    pub(super) fn is_revoked(&self, token: &TokenHash) -> bool {
        !self.tokens.contains_key(token)
    }
}

pub(super) struct Broker {
    pub(super) table: MqttConfig,
    pub(super) client: Client,
    pub(super) health: Health,
    pub(super) closing: CancellationToken,
    /// Wakes the fan-out when a subscription wants its retained values, or a session has ended.
    pub(super) fan_out: Notify,
    /// This lock is held while the agent is asked to change a subscription.
    pub(super) advertised: tokio::sync::Mutex<Advertised>,
    /// The memory for the large bodies that sessions read from their queues.
    pub(super) budget: Budget,
    shared: Mutex<Shared>,
    audit: AuditLog,
}

impl Broker {
    pub(super) fn new(
        table: MqttConfig,
        site: &Site,
        client: Client,
        health: Health,
        closing: CancellationToken,
    ) -> Self {
        let (slots, last_id, tokens, fan_out, advertised) = Default::default();
        let subscribers = Subscribers::new(site.name().clone());
        let shared = Shared { slots, subscribers, last_id, token_files: TokenFiles::named(site), tokens };
        Self {
            table,
            client,
            health,
            closing,
            fan_out,
            advertised,
            budget: Budget::default(),
            shared: shared.into(),
            audit: site.audit().clone(),
        }
    }

    pub(super) fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().expect("a panic ends all of the door's tasks")
    }

    pub(super) fn audit_refusal(&self, who: &str, what: &str) {
        self.audit.write(AuditKind::Refusal, who, what);
    }

    pub(super) async fn watch_tokens(&self) -> Infallible {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            self.shared().current_grant(&TokenHash::default());
        }
    }
}
