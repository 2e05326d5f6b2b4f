//! The task that keeps a client connected, and moves frames between its [`State`] and the agent.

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
use super::search::{Answers, Connection, Requests, Search, next_answer};
use super::state::State;
use super::transport::{Transport, Unreached};
use super::{Client, Error, Result};
use crate::access::Grant;
use crate::protocol::Answer;
use crate::{Notice, SiteName};

/// How long an agent may take to answer a new connection, unless [`Connect::timeout`] says otherwise.
const GREETING: Duration = Duration::from_secs(10);

/// Something that needs no action, but that a person would want to be told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The agent has a remark about a send.
    Notice(Notice),
    /// The connection is lost. Whatever is under way waits for the agent to return.
    Lost,
    /// The agent is back, and everything carries on.
    Regained,
    /// The client uses the agent of this site, since an earlier one in its credentials does not answer. From
    /// now on a bare queue name means a queue of this site, and messages start from it.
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
                    "fell over to the agent of \"{site}\"; a queue named without a site is now that site's"
                )
            }
        }
    }
}

/// A connection about to be made. Await it for the [`Client`].
#[must_use = "nothing happens until this is awaited"]
pub struct Connect {
    transport: Result<Transport>,
    greeting: Duration,
    grant: Option<Grant>,
    on_event: Box<dyn FnMut(Event) + Send>,
}

impl Connect {
    pub(super) fn new(transport: Result<Transport>) -> Self {
        Self { transport, greeting: GREETING, grant: None, on_event: Box::new(drop) }
    }

    /// Calls `handler` with each [`Event`]. It runs on the client's own task, so it should not block.
    pub fn on_event(mut self, handler: impl FnMut(Event) + Send + 'static) -> Self {
        self.on_event = Box::new(handler);
        self
    }

    /// Has the agent treat the connection as somebody else's.
    #[doc(hidden)]
    pub fn acting_for(mut self, grant: Grant) -> Self {
        self.grant = Some(grant);
        self
    }

    /// How long to wait for an agent that is there but silent: ten seconds by default, and three at least.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.greeting = limit.into().map_or(GREETING, |limit| limit.max(GRACE));
        self
    }
}

/// The client's own task.
struct Task {
    search: Search,
    on_event: Box<dyn FnMut(Event) + Send>,
}

impl Task {
    /// Keeps the client connected until it is closed, or meets an error that waiting would not cure.
    async fn sustain(&mut self, shared: &Shared, mut connection: Connection) -> Result<()> {
        loop {
            let Connection { agent, site, answers, requests, delivered } = connection;
            let ended = tokio::select! {
                ended = read(answers, shared, &mut self.on_event) => ended,
                written = write(requests, shared) => written.map_err(Unreached::Away),
            };
            match ended {
                Ok(()) => {
                    delivered.await;
                    return Ok(());
                }
                Err(Unreached::Fatal(error)) => return Err(error),
                Err(_) => drop(delivered),
            }
            shared.with(State::lost);
            (self.on_event)(Event::Lost);
            connection = self.search.again(agent).await?;
            // Two addresses may lead to one site, and one address to another site than before.
            if connection.site == site {
                shared.with(State::regained);
                (self.on_event)(Event::Regained);
            } else {
                shared.site.send_replace(connection.site.clone());
                (self.on_event)(Event::FellOver(connection.site.clone()));
                shared.with(State::fell_over);
            }
        }
    }

    async fn run(mut self, mut ending: Ending, connection: Connection) {
        let shared = &*ending.shared;
        let overdue = async {
            shared.closing.cancelled().await;
            if shared.with(|state| state.is_connected() || state.has_verdicts()) {
                sleep(GRACE).await;
            }
        };
        let ended = tokio::select! {
            ended = self.sustain(shared, connection) => ended,
            () = overdue => Ok(()),
        };
        if let Err(error) = ended {
            ending.cause = error;
        }
    }
}

impl IntoFuture for Connect {
    type Output = Result<Client>;
    type IntoFuture = BoxFuture<'static, Result<Client>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let search = Search::new(self.transport?, self.greeting, self.grant);
            let connection = search.first().await?;
            let mut task = Task { search, on_event: self.on_event };
            if connection.agent > 0 {
                (task.on_event)(Event::FellOver(connection.site.clone()));
            }
            let shared = Arc::new(Shared::new(connection.site.clone()));
            tokio::spawn(task.run(Ending { shared: shared.clone(), cause: Error::Closed }, connection));
            Ok(Client::new(shared))
        })
    }
}

/// What the application's handles and the task have in common.
///
/// It is a lock and not a channel so that a handle can act when it is dropped, where nothing can be awaited.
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

    /// Acts on the state, and has the task write whatever that calls for.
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

/// Tells every handle that the task is over, also if its runtime drops it.
struct Ending {
    shared: Arc<Shared>,
    cause: Error,
}

impl Drop for Ending {
    fn drop(&mut self) {
        self.shared.lock().end(self.cause.clone());
        self.shared.ended.cancel();
    }
}

async fn read(
    mut answers: Answers,
    shared: &Shared,
    mut on_event: impl FnMut(Event),
) -> Result<(), Unreached> {
    loop {
        match next_answer(&mut answers).await? {
            (id, Answer::Notice(notice)) => {
                let sender = shared.with(|state| state.on_notice(id)?.clone());
                sender.inspect(|tell| tell(&notice));
                on_event(Event::Notice(notice));
            }
            (id, answer) => shared.with(|state| state.answer(id, answer)).map_err(Unreached::Fatal)?,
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
