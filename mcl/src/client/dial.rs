//! Chooses an agent and opens a connection to it: at the start, and again whenever the connection is lost. Every
//! connection uses the same session, by which the agent recognises repeated requests.

use std::io;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use super::transport::{ConnectError, Reader, Stream, Transport, Writer};
use super::{Error, Result};
use crate::limits::{ANSWER_FRAME, LOCAL_FRAME};
use crate::protocol::{Answer, Request, RequestId, Session, VERSION};
use crate::{SiteName, wire};

/// The pause before each attempt to reconnect. It need not grow: a local attempt costs one system call, and a remote
/// one waits for its own handshake.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// How long to retry a lost agent before trying the others. Only that agent knows what became of the unanswered
/// requests, so it is worth waiting for one that is just restarting.
const FAILOVER_DELAY: Duration = Duration::from_secs(3);

pub(super) type Answers = FramedRead<Reader, LengthDelimitedCodec>;
pub(super) type Requests = FramedWrite<Writer, LengthDelimitedCodec>;

/// A connection on which the agent has answered the hello.
pub(super) struct Connection {
    /// The agent's index in the transport's list.
    pub(super) agent: usize,
    pub(super) site: SiteName,
    pub(super) answers: Answers,
    pub(super) requests: Requests,
    /// See [`Stream::delivered`].
    pub(super) delivered: BoxFuture<'static, ()>,
}

/// Opens the connections of one client.
pub(super) struct Dialler {
    transport: Transport,
    places: Vec<String>,
    session: Session,
    /// How long an agent may take to answer a new connection.
    hello_timeout: Duration,
    introduction: Option<Request>,
}

impl Dialler {
    pub(super) fn new(transport: Transport, hello_timeout: Duration, introduction: Option<Request>) -> Self {
        Self {
            places: transport.places(),
            transport,
            session: Session(rand::random()),
            hello_timeout,
            introduction,
        }
    }

    /// Tries each agent once, in order. An agent closes its connections when it takes over from another machine or reopens
    /// its store, so one that does that during the hello gets a second try.
    pub(super) async fn connect(&self) -> Result<Connection> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match self.try_each(0).await {
            Err(Error::NoAgent { cause, .. }) if matches!(cause.kind(), BrokenPipe | ConnectionReset) => {
                self.try_each(0).await
            }
            tried => tried,
        }
    }

    /// Retries the lost agent, and then tries all agents in turn, until one answers or all reject the client.
    pub(super) async fn reconnect(&self, lost: usize) -> Result<Connection> {
        let began = Instant::now();
        while began.elapsed() < FAILOVER_DELAY {
            sleep(RETRY_PAUSE).await;
            match self.open(lost).await {
                Ok(connection) => return Ok(connection),
                Err(ConnectError::Unavailable(_)) => {}
                Err(ConnectError::Refused(_)) => break,
                Err(ConnectError::Fatal(error)) => return Err(error),
            }
        }
        loop {
            match self.try_each(lost + 1).await {
                Err(Error::NoAgent { .. } | Error::NoRemoteAgent(_)) => sleep(RETRY_PAUSE).await,
                ended => return ended,
            }
        }
    }

    /// Tries each agent once, beginning at the index `start`.
    async fn try_each(&self, start: usize) -> Result<Connection> {
        let (mut causes, mut all_refuse) = (Vec::new(), true);
        for agent in (0..self.places.len()).map(|step| (start + step) % self.places.len()) {
            let place = &self.places[agent];
            let cause = match self.open(agent).await {
                Ok(connection) => return Ok(connection),
                Err(ConnectError::Fatal(error)) => return Err(error),
                Err(ConnectError::Refused(why)) => why,
                Err(ConnectError::Unavailable(cause)) if matches!(self.transport, Transport::Local(_)) => {
                    return Err(Error::NoAgent { place: place.clone(), cause: cause.into() });
                }
                Err(ConnectError::Unavailable(cause)) => {
                    all_refuse = false;
                    cause.to_string()
                }
            };
            causes.push(format!("{place} ({cause})"));
        }
        let causes = causes.join(", ");
        Err(if all_refuse { Error::Denied(causes) } else { Error::NoRemoteAgent(causes) })
    }

    async fn open(&self, agent: usize) -> Result<Connection, ConnectError> {
        let handshake = async {
            let Stream { reader, writer, delivered, certified } = self.transport.open(agent).await?;
            let mut answers = FramedRead::new(reader, wire::framing(ANSWER_FRAME));
            let mut requests = FramedWrite::new(writer, wire::framing(LOCAL_FRAME));
            let hello = Request::Hello { version: VERSION, session: self.session };
            requests.send(wire::encode(&(RequestId(0), hello))).await?;
            if let Some(introduction) = &self.introduction {
                requests.send(wire::encode(&(RequestId(0), introduction))).await?;
            }
            match next_answer(&mut answers).await? {
                (_, Answer::Welcome { site }) => {
                    Ok(Connection { agent, site: certified.unwrap_or(site), answers, requests, delivered })
                }
                (_, other) => Err(ConnectError::Fatal(Error::from_answer(other))),
            }
        };
        timeout(self.hello_timeout, handshake).await.map_err(io::Error::from)?
    }
}

pub(super) async fn next_answer(answers: &mut Answers) -> Result<(RequestId, Answer), ConnectError> {
    let closed = || io::Error::new(io::ErrorKind::ConnectionReset, "it closed the connection");
    let frame = answers.next().await.ok_or_else(closed)??;
    wire::sharing(&frame.freeze(), wire::decode)
        .map_err(|error| ConnectError::Fatal(Error::Protocol(error.to_string())))
}
