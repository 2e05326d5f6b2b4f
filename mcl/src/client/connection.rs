//! The client's background task, which keeps it connected and moves frames between its [`State`] and the agent.
//!
//! Awaiting a [`Connect`] makes the first connection and spawns the task. The task ends when the client is closed, or
//! on an error that reconnecting cannot fix.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::SinkExt;
use futures_util::future::BoxFuture;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::deadline::GRACE;
use super::dial::{Answers, Connection, Dialler, Requests, next_answer};
use super::state::State;
use super::transport::{ConnectError, Transport};
use super::{Client, Error, Result};
use crate::access::Grant;
use crate::protocol::{Answer, Request};
use crate::{Notice, SiteName};

/// How long an agent may take to answer a new connection, unless [`Connect::timeout`] says otherwise.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// Something that happened to a client which needs no action, but is worth logging. See [`Connect::on_event`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The agent has a warning about a send.
    Notice(Notice),
    /// The connection to the agent was lost. Operations in progress wait for the agent to return.
    Lost,
    /// The client has reconnected to the same site, and operations in progress continue.
    Regained,
    /// A remote client has failed over to the agent of this site, because an earlier agent in its credentials does not
    /// answer. From here on, this site is the origin of its messages, and a bare queue name means a queue at this site.
    FellOver(SiteName),
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Notice(notice) => notice.fmt(f),
            Self::Lost => f.write_str("lost the agent; waiting for it to return"),
            Self::Regained => f.write_str("the agent is back"),
            Self::FellOver(site) => {
                write!(
                    f,
                    "failed over to the agent of \"{site}\"; a queue name without a site now means a queue \
                     at that site"
                )
            }
        }
    }
}

/// A builder for a connection. Set its options, and await it for the [`Client`].
///
/// Awaiting it fails with [`NoAgent`](crate::ErrorKind::NoAgent) if no agent answers. Only this first connection fails
/// so: a client that loses its agent later waits for it to return.
#[must_use = "nothing happens until this is awaited"]
pub struct Connect {
    transport: Result<Transport>,
    hello_timeout: Duration,
    /// The request that follows the hello of each connection, and says who the client is.
    introduction: Option<Request>,
    loads_bodies: bool,
    on_event: Box<dyn FnMut(Event) + Send>,
}

impl Connect {
    pub(super) fn new(transport: Result<Transport>) -> Self {
        Self {
            transport,
            hello_timeout: HELLO_TIMEOUT,
            introduction: None,
            loads_bodies: true,
            on_event: Box::new(drop),
        }
    }

    /// Leaves every [large](crate::Content::large) body with the agent, for a program that reads them with
    /// [`Client::download`]. The [`body`](crate::Message::body) of such a message is then empty.
    pub fn streaming(mut self) -> Self {
        self.loads_bodies = false;
        self
    }

    /// Calls `handler` with each [`Event`]. The handler runs on the client's background task, so it must not block.
    pub fn on_event(mut self, handler: impl FnMut(Event) + Send + 'static) -> Self {
        self.on_event = Box::new(handler);
        self
    }

    /// Makes the agent apply the identity and permissions in `grant` to this connection. Doors use it for their
    /// callers.
    #[doc(hidden)]
    pub fn acting_for(mut self, grant: Grant) -> Self {
        self.introduction = Some(Request::ActFor(grant));
        self
    }

    /// Makes the client an administrator, whom the audit log calls `who`. See [`Request::Administer`].
    #[doc(hidden)]
    pub fn administering(mut self, who: impl Into<String>) -> Self {
        self.introduction = Some(Request::Administer(who.into()));
        self
    }

    /// Sets how long to wait for an agent that accepts the connection but does not answer. The default is ten seconds,
    /// and the minimum is three.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.hello_timeout = limit.into().map_or(HELLO_TIMEOUT, |limit| limit.max(GRACE));
        self
    }
}

/// The client's background task.
struct Task {
    dialler: Dialler,
    on_event: Box<dyn FnMut(Event) + Send>,
}

impl Task {
    /// Keeps the client connected until it is closed, or until an error that reconnecting cannot fix.
    async fn keep_connected(&mut self, shared: &Shared, mut connection: Connection) -> Result<()> {
        loop {
            let Connection { agent, site, answers, requests, delivered } = connection;
            let ended = tokio::select! {
                ended = read(answers, shared, &mut self.on_event) => ended,
                written = write(requests, shared) => written.map_err(ConnectError::Unavailable),
            };
            match ended {
                Ok(()) => {
                    delivered.await;
                    return Ok(());
                }
                Err(ConnectError::Fatal(error)) => return Err(error),
                Err(_) => drop(delivered),
            }
            shared.with(State::lost);
            (self.on_event)(Event::Lost);
            connection = self.dialler.reconnect(agent).await?;
            // Compare sites, not addresses: two addresses may lead to one site, and an address may lead to a new site.
            if connection.site == site {
                shared.with(State::reconnected);
                (self.on_event)(Event::Regained);
            } else {
                shared.site.send_replace(connection.site.clone());
                (self.on_event)(Event::FellOver(connection.site.clone()));
                shared.with(State::failed_over);
            }
        }
    }

    /// Runs until the client has closed. A closing client gets [`GRACE`] for its last frames, if it has any to send.
    async fn run(mut self, mut guard: EndGuard, connection: Connection) {
        let shared = &*guard.shared;
        let close_timeout = async {
            shared.closing.cancelled().await;
            if shared.with(|state| state.is_connected() || state.has_verdicts()) {
                sleep(GRACE).await;
            }
        };
        let ended = tokio::select! {
            ended = self.keep_connected(shared, connection) => ended,
            () = close_timeout => Ok(()),
        };
        if let Err(error) = ended {
            guard.cause = error;
        }
    }
}

impl IntoFuture for Connect {
    type Output = Result<Client>;
    type IntoFuture = BoxFuture<'static, Result<Client>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let dialler = Dialler::new(self.transport?, self.hello_timeout, self.introduction);
            let connection = dialler.connect().await?;
            let mut task = Task { dialler, on_event: self.on_event };
            if connection.agent > 0 {
                (task.on_event)(Event::FellOver(connection.site.clone()));
            }
            let shared = Arc::new(Shared::new(connection.site.clone()));
            tokio::spawn(task.run(EndGuard { shared: shared.clone(), cause: Error::Closed }, connection));
            Ok(Client::new(shared, self.loads_bodies))
        })
    }
}

/// The state that the application's handles share with the background task.
///
/// A lock is used instead of a channel so that a handle can act in `drop`, where it cannot await.
pub(super) struct Shared {
    site: watch::Sender<SiteName>,
    state: Mutex<State>,
    to_write: Notify,
    closing: CancellationToken,
    ended: CancellationToken,
}

impl Shared {
    fn new(site: SiteName) -> Self {
        let (state, to_write, closing, ended) = Default::default();
        Self { site: watch::Sender::new(site), state, to_write, closing, ended }
    }

    pub(super) fn site(&self) -> SiteName {
        self.site.borrow().clone()
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `act` on the state, and wakes the background task if there is then something to write.
    pub(super) fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = act(&mut state);
        if state.has_frames() || state.is_finished() {
            self.to_write.notify_one();
        }
        result
    }

    pub(super) fn begin_closing(&self) {
        self.with(State::close);
        self.closing.cancel();
    }

    pub(super) async fn ended(&self) {
        self.ended.cancelled().await;
    }
}

/// Fails all waiting operations when the background task ends, even if the runtime drops the task.
struct EndGuard {
    shared: Arc<Shared>,
    cause: Error,
}

impl Drop for EndGuard {
    fn drop(&mut self) {
        self.shared.lock().end(self.cause.clone());
        self.shared.ended.cancel();
    }
}

/// Passes answers to the state until the connection fails.
async fn read(
    mut answers: Answers,
    shared: &Shared,
    mut on_event: impl FnMut(Event),
) -> Result<(), ConnectError> {
    loop {
        match next_answer(&mut answers).await? {
            (id, Answer::Notice(notice)) => {
                if let Some(on_notice) = shared.with(|state| state.on_notice(id)?.clone()) {
                    on_notice(&notice);
                }
                on_event(Event::Notice(notice));
            }
            (id, answer) => shared.with(|state| state.answer(id, answer)).map_err(ConnectError::Fatal)?,
        }
    }
}

/// Writes frames until the client has closed.
async fn write(mut requests: Requests, shared: &Shared) -> io::Result<()> {
    loop {
        let (finished, frames) = {
            let mut state = shared.lock();
            (state.is_finished(), state.take_frames())
        };
        for frame in frames {
            requests.feed(frame).await?;
        }
        SinkExt::<Bytes>::flush(&mut requests).await?;
        shared.lock().frames_written();
        if finished {
            return Ok(());
        }
        shared.to_write.notified().await;
    }
}
