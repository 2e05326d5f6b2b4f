//! The task that keeps a client connected, and moves frames between its [`State`] and the agent.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};
use tokio_util::sync::CancellationToken;

use super::deadline::GRACE;
use super::state::State;
use super::transport::{Reader, Transport, Writer};
use super::{Client, Error, Result};
use crate::limits::{ANSWER_FRAME, REQUEST_FRAME};
use crate::protocol::{Answer, Request, RequestId, Session, VERSION};
use crate::{Notice, SiteName, wire};

/// How long an agent may take to answer a new connection, unless [`Connect::timeout`] says otherwise.
const GREETING: Duration = Duration::from_secs(10);

/// The pause before each attempt to reach a lost agent. An attempt costs one system call.
const RETRY: Duration = Duration::from_millis(50);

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
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Notice(notice) => notice.fmt(f),
            Self::Lost => f.write_str("lost the agent; waiting for it to return"),
            Self::Regained => f.write_str("the agent is back"),
        }
    }
}

/// A connection about to be made. Await it for the [`Client`].
#[must_use = "nothing happens until this is awaited"]
pub struct Connect {
    transport: Transport,
    session: Session,
    greeting: Duration,
    on_event: Box<dyn FnMut(Event) + Send>,
}

impl Connect {
    pub(super) fn new(transport: Transport) -> Self {
        Self { transport, session: Session(rand::random()), greeting: GREETING, on_event: Box::new(drop) }
    }

    /// Calls `handler` with each [`Event`]. It runs on the client's own task, so it should not block.
    pub fn on_event(mut self, handler: impl FnMut(Event) + Send + 'static) -> Self {
        self.on_event = Box::new(handler);
        self
    }

    /// How long to wait for an agent that is there but silent: ten seconds by default, and three at least.
    pub fn timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.greeting = limit.into().map_or(GREETING, |limit| limit.max(GRACE));
        self
    }

    /// Keeps the client connected until it is closed, or meets an error that waiting would not cure.
    async fn sustain(&mut self, shared: &Shared, mut connection: Connection) -> Result<()> {
        loop {
            let Connection { answers, requests } = connection;
            let ended = tokio::select! {
                ended = read(answers, shared, &mut self.on_event) => ended,
                written = write(requests, shared) => written.map_err(Break::Lost),
            };
            match ended {
                Ok(()) => return Ok(()),
                Err(Break::Fatal(error)) => return Err(error),
                Err(Break::Lost(_)) => shared.with(State::lost),
            }
            (self.on_event)(Event::Lost);
            connection = loop {
                sleep(RETRY).await;
                match Connection::open(&self.transport, self.session, self.greeting).await {
                    Ok((connection, _)) => break connection,
                    Err(Break::Fatal(error)) => return Err(error),
                    Err(Break::Lost(_)) => {}
                }
            };
            shared.with(State::regained);
            (self.on_event)(Event::Regained);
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
            let opened = Connection::open(&self.transport, self.session, self.greeting).await;
            let (connection, site) = opened.map_err(|cause| match cause {
                Break::Lost(cause) => {
                    Error::NoAgent { place: self.transport.to_string(), cause: cause.into() }
                }
                Break::Fatal(error) => error,
            })?;
            let shared = Arc::new(Shared::default());
            tokio::spawn(self.run(Ending { shared: shared.clone(), cause: Error::Closed }, connection));
            Ok(Client::new(site, shared))
        })
    }
}

/// What the application's handles and the task have in common.
///
/// It is a lock and not a channel so that a handle can act when it is dropped, where nothing can be awaited.
#[derive(Default)]
pub(super) struct Shared {
    state: Mutex<State>,
    to_write: Notify,
    closing: CancellationToken,
    ended: CancellationToken,
}

impl Shared {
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

/// Why a connection is of no more use.
enum Break {
    /// Another may do better.
    Lost(io::Error),
    Fatal(Error),
}

impl From<io::Error> for Break {
    fn from(cause: io::Error) -> Self {
        Self::Lost(cause)
    }
}

type Answers = FramedRead<Reader, LengthDelimitedCodec>;
type Requests = FramedWrite<Writer, LengthDelimitedCodec>;

struct Connection {
    answers: Answers,
    requests: Requests,
}

impl Connection {
    async fn open(
        transport: &Transport,
        session: Session,
        limit: Duration,
    ) -> Result<(Self, SiteName), Break> {
        let greet = async {
            let (reader, writer) = transport.open().await?;
            let mut answers = FramedRead::new(reader, wire::framing(ANSWER_FRAME));
            let mut requests = FramedWrite::new(writer, wire::framing(REQUEST_FRAME));
            requests
                .send(wire::encode(&(RequestId(0), Request::Hello { version: VERSION, session })))
                .await?;
            match next_answer(&mut answers).await? {
                (_, Answer::Welcome { site }) => Ok((Self { answers, requests }, site)),
                (_, other) => Err(Break::Fatal(Error::instead(other))),
            }
        };
        timeout(limit, greet).await.map_err(io::Error::from)?
    }
}

async fn next_answer(answers: &mut Answers) -> Result<(RequestId, Answer), Break> {
    let frame = answers.next().await.ok_or_else(|| io::Error::other("it closed the connection"))??;
    wire::decode(&frame).map_err(|error| Break::Fatal(Error::Protocol(error.to_string())))
}

async fn read(mut answers: Answers, shared: &Shared, mut on_event: impl FnMut(Event)) -> Result<(), Break> {
    loop {
        match next_answer(&mut answers).await? {
            (_, Answer::Notice(notice)) => on_event(Event::Notice(notice)),
            (id, answer) => shared.with(|state| state.answer(id, answer)).map_err(Break::Fatal)?,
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
        if finished {
            return Ok(());
        }
        shared.to_write.notified().await;
    }
}
