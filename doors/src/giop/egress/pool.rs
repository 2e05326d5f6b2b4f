//! A pool of connections to CORBA servers. Each connection carries one call at a time, so a failure affects only that
//! call.

use std::io;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use waypost_site::HostPort;

use crate::giop::wire::{
    Assembled, Assembler, Awaits, CodeSets, Frame, Kind, Locate, Reply, Request, Version,
};

/// The time limit for a server to accept a connection, and again for it to answer the call that sets the code sets.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a new connection is watched for an immediate close, when no exchange of code sets shows that the server is
/// up.
const WATCHED_FOR: Duration = Duration::from_millis(100);

/// How long an idle connection is reused. An older one may have died unnoticed, which would put a call in doubt.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// How many times a call is sent to a server that answers with CloseConnection, before the server counts as
/// unavailable.
const TRIES: usize = 3;

/// Why a call has no reply.
pub(super) enum CallError {
    /// The server has not run the call, and may run it later.
    Unavailable(String),
    /// The server has not run the call, and never will.
    Refused(String),
    /// The server may have run the call.
    InDoubt(String),
    /// The server may have run the call, and another attempt would fail in the same way.
    Fatal(String),
}

/// The properties that all calls on one connection must share.
#[derive(Clone, PartialEq)]
pub(super) struct PoolKey {
    pub(super) address: HostPort,
    pub(super) version: Version,
    pub(super) code_sets: Option<CodeSets>,
}

pub(super) struct Pool {
    /// The idle connections, with the most recently used last.
    idle: Mutex<Vec<Connection>>,
    max_idle: usize,
    time_limit: Duration,
    max_body: usize,
}

impl Pool {
    pub(super) fn new(workers: usize, time_limit: Duration, max_body: usize) -> Self {
        // A worker whose calls are forwarded needs two connections, and clients differ in version and code sets.
        Self { idle: Mutex::default(), max_idle: 2 * workers + 8, time_limit, max_body }
    }

    /// Makes a call, and returns the server's reply. For an unconfirmed oneway, the result is the LocateReply that
    /// proves that the server has read it.
    pub(super) async fn call(
        &self,
        pool_key: &PoolKey,
        mut request: Request<'_>,
    ) -> Result<Frame, CallError> {
        let address = &pool_key.address;
        for _ in 0..TRIES {
            let mut connection = match self.take(pool_key) {
                Some(connection) => connection,
                None => self.open(pool_key, &request).await?,
            };
            request.id = connection.next_id();
            let answer = timeout(self.time_limit, connection.call(&request)).await.map_err(|_| {
                CallError::InDoubt(format!(
                    "{address} took more than {}",
                    humantime::format_duration(self.time_limit)
                ))
            });
            if let Some(answer) = answer?? {
                self.put_back(connection);
                return Ok(answer);
            }
        }
        Err(CallError::Unavailable(format!("{address} closes each connection without accepting the call")))
    }

    fn take(&self, pool_key: &PoolKey) -> Option<Connection> {
        let mut idle = self.idle.lock().expect("nothing panics under the lock");
        loop {
            let place = idle.iter().rposition(|connection| connection.pool_key == *pool_key)?;
            let connection = idle.remove(place);
            if connection.used.elapsed() < IDLE_TIMEOUT && connection.is_quiet() {
                return Some(connection);
            }
        }
    }

    fn put_back(&self, connection: Connection) {
        let mut idle = self.idle.lock().expect("nothing panics under the lock");
        if idle.len() == self.max_idle {
            idle.remove(0);
        }
        idle.push(Connection { used: Instant::now(), ..connection });
    }

    async fn open(&self, pool_key: &PoolKey, request: &Request<'_>) -> Result<Connection, CallError> {
        let address = &pool_key.address;
        let socket = connect(address)
            .await
            .map_err(|error| CallError::Unavailable(format!("cannot reach {address}: {error}")))?;
        // A port forwarder accepts a connection even when the server behind it is down, and then closes it. A call
        // written in between would be in doubt.
        if pool_key.code_sets.is_none() && timeout(WATCHED_FOR, socket.peek(&mut [0])).await.is_ok() {
            return Err(CallError::Unavailable(format!(
                "{address} accepts connections, and closes them at once"
            )));
        }
        let mut connection = Connection {
            pool_key: pool_key.clone(),
            socket: BufReader::new(socket),
            assembler: Assembler::new(self.max_body),
            last_id: 0,
            used: Instant::now(),
        };
        let Some(code_sets) = pool_key.code_sets else { return Ok(connection) };
        let id = connection.next_id();
        let opener = Request::opener(request.dialect(), id, request.key, code_sets);
        let answer = match timeout(OPEN_TIMEOUT, connection.exchange(opener.bytes(), Kind::Reply, id)).await {
            Ok(Ok(Some(answer))) => answer,
            Ok(Err(CallError::Fatal(why))) => return Err(CallError::Refused(why)),
            _ => {
                return Err(CallError::Unavailable(format!(
                    "{address} accepts connections, but does not answer"
                )));
            }
        };
        match Reply::read(&answer).ok().and_then(|reply| reply.system_exception()).as_deref() {
            Some(name @ ("CODESET_INCOMPATIBLE" | "DATA_CONVERSION" | "BAD_PARAM")) => {
                Err(CallError::Refused(format!("{address} rejected the code sets {code_sets} with {name}")))
            }
            _ => Ok(connection),
        }
    }
}

pub(super) async fn connect(address: &HostPort) -> io::Result<TcpStream> {
    let socket =
        timeout(OPEN_TIMEOUT, async { TcpStream::connect(&*address.resolve().await?).await }).await??;
    socket.set_nodelay(true)?;
    Ok(socket)
}

struct Connection {
    pool_key: PoolKey,
    socket: BufReader<TcpStream>,
    assembler: Assembler,
    last_id: u32,
    used: Instant,
}

impl Connection {
    /// The next request id. In GIOP, the side that opens a connection uses even ids.
    fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(2);
        self.last_id
    }

    /// Whether the server has sent nothing since the last call. Anything that it sends unprompted means that it is
    /// closing.
    fn is_quiet(&self) -> bool {
        let unasked = self.socket.get_ref().try_read(&mut [0]);
        self.socket.buffer().is_empty()
            && unasked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    async fn call(&mut self, request: &Request<'_>) -> Result<Option<Frame>, CallError> {
        let mut bytes = request.write().into_bytes();
        if request.awaits == Awaits::Reply {
            return self.exchange(&bytes, Kind::Reply, request.id).await;
        }
        let behind = Locate { dialect: request.dialect(), id: self.next_id(), key: Some(request.key) };
        bytes.extend(behind.write().into_bytes());
        let answer = self.exchange(&bytes, Kind::LocateReply, behind.id).await?;
        // CloseConnection promises that unanswered requests were not run, but that does not cover oneways.
        answer
            .map(Some)
            .ok_or_else(|| CallError::InDoubt(format!("{} closed the connection", self.pool_key.address)))
    }

    /// Sends a message and reads its answer. Returns `None` for CloseConnection, which promises that the call was not
    /// run.
    async fn exchange(&mut self, question: &[u8], kind: Kind, id: u32) -> Result<Option<Frame>, CallError> {
        // A write error is ignored. The server may have sent its reason first, and otherwise the read fails too.
        let _ = self.socket.write_all(question).await;
        let answer = self.read().await?;
        let answered = match answer.kind {
            Kind::Close => return Ok(None),
            Kind::Error => {
                return Err(self.fatal(
                    "answered MessageError; check that it accepts messages of this size and GIOP version",
                ));
            }
            Kind::Reply => Reply::read(&answer).map(|reply| reply.id),
            _ => answer.reader().u32(),
        };
        let fits = (answer.kind, answer.dialect.version, answered) == (kind, self.pool_key.version, Ok(id));
        if fits { Ok(Some(answer)) } else { Err(self.fatal("sent an answer that does not match the call")) }
    }

    async fn read(&mut self) -> Result<Frame, CallError> {
        loop {
            let mut input = match self.socket.fill_buf().await {
                Ok([]) => {
                    return Err(CallError::InDoubt(format!(
                        "{} closed the connection during the call",
                        self.pool_key.address
                    )));
                }
                Ok(input) => input,
                Err(error) => {
                    return Err(CallError::InDoubt(format!(
                        "the connection to {} failed during the call: {error}",
                        self.pool_key.address
                    )));
                }
            };
            let (offered, assembled) = (input.len(), self.assembler.feed(&mut input));
            let taken = offered - input.len();
            self.socket.consume(taken);
            match assembled {
                Ok(None) => {}
                Ok(Some(Assembled::Whole(frame))) => return Ok(frame),
                Ok(Some(Assembled::TooLarge(_))) => {
                    return Err(self.fatal("sent a reply that is larger than max_body"));
                }
                Err(malformed) => {
                    return Err(self.fatal(&format!("sent an answer that is not valid GIOP: {malformed}")));
                }
            }
        }
    }

    fn fatal(&self, problem: &str) -> CallError {
        CallError::Fatal(format!("{} {problem}", self.pool_key.address))
    }
}
