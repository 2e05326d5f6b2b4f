//! What the broker's connections share: the agent, the tokens, and the names that are in use.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use waypost_config::AmqpConfig;
use waypost_mcl::Client;
use waypost_mcl::access::{AuditKind, Grant};
use waypost_site::Site;

use super::requests::Requests;
use super::subscriptions::Subscriptions;
use crate::budget::Budget;
use crate::tokens::{POLL_INTERVAL, TokenFiles, TokenHash};

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends all of the door's tasks")
}

/// A container id that some connections have. It is free again once they have all dropped this.
pub(super) struct Container {
    /// Whether one connection has asked to be the only one, as JMS does for its client id.
    is_sole: bool,
}

/// Who is at the other end of a connection.
pub(super) struct Peer {
    pub(super) grant: Grant,
    /// The token, unless the client is anonymous.
    pub(super) token: Option<TokenHash>,
    /// A hash of the token's name and the container id. Each token has container ids of its own.
    pub(super) id: String,
    pub(super) container: Option<Arc<Container>>,
    pub(super) is_jms: bool,
    /// The largest frame that the client takes, in bytes.
    pub(super) largest_frame: usize,
    /// How often the client must be sent a frame, if it asks for that.
    pub(super) heartbeat: Option<std::time::Duration>,
}

/// A short hash of some names, in hexadecimal.
pub(super) fn digest(names: &[&str]) -> String {
    blake3::hash(&waypost_mcl::wire::encode(&names)).to_hex()[..24].into()
}

pub(super) struct Broker {
    pub(super) table: AmqpConfig,
    pub(super) site: Site,
    /// The door's own client, which makes all commits.
    pub(super) client: Client,
    pub(super) closing: CancellationToken,
    pub(super) requests: Requests,
    pub(super) subscriptions: Subscriptions,
    /// The memory for the large bodies that consumers are being sent.
    pub(super) downloads: Budget,
    /// The memory for the messages that wait for space after their connections have ended.
    pub(super) orphans: Budget,
    containers: Mutex<HashMap<String, Weak<Container>>>,
    token_files: Mutex<TokenFiles>,
    tokens: watch::Sender<HashMap<TokenHash, Grant>>,
}

impl Broker {
    pub(super) fn new(table: AmqpConfig, site: Site, client: Client, closing: CancellationToken) -> Self {
        let (requests, token_files) =
            (Requests::new(table.reply_timeout.get()), TokenFiles::named(&site).into());
        let (subscriptions, downloads, orphans, containers, tokens) = Default::default();
        Self {
            table,
            site,
            client,
            closing,
            requests,
            subscriptions,
            downloads,
            orphans,
            containers,
            token_files,
            tokens,
        }
    }

    pub(super) fn audit_refusal(&self, who: &str, what: &str) {
        self.site.audit().write(AuditKind::Refusal, who, what);
    }

    /// Takes a container id for a connection, unless it is in use and either connection must be its only one.
    pub(super) fn claim(&self, id: &str, is_sole: bool) -> Option<Arc<Container>> {
        let mut containers = lock(&self.containers);
        containers.retain(|_, container| container.strong_count() > 0);
        if let Some(container) = containers.get(id).and_then(Weak::upgrade) {
            return (!container.is_sole && !is_sole).then_some(container);
        }
        let container = Arc::new(Container { is_sole });
        containers.insert(id.into(), Arc::downgrade(&container));
        Some(container)
    }

    /// What a token allows, if it is valid.
    pub(super) fn grant_of(&self, token: &TokenHash) -> Option<Grant> {
        self.read_tokens();
        self.tokens.borrow().get(token).cloned()
    }

    /// Waits until a token is no longer valid.
    pub(super) async fn revocation(&self, token: Option<TokenHash>) {
        let _ = self
            .tokens
            .subscribe()
            .wait_for(|tokens| token.is_some_and(|it| !tokens.contains_key(&it)))
            .await;
    }

    fn read_tokens(&self) {
        if let Some(tokens) = lock(&self.token_files).read_if_changed() {
            self.tokens.send_replace(tokens);
        }
    }

    pub(super) async fn watch_tokens(&self) -> Infallible {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            self.read_tokens();
        }
    }
}
