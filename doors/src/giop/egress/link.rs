//! Connections to servers. Each carries one call at a time, so a fault is the fault of one call.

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

/// The longest that a server may take to accept a connection, and again to hear of its code sets.
const OPENING: Duration = Duration::from_secs(10);

/// How long a new connection is watched for its end, if no question about code sets shows that the server is there.
const WATCHED_FOR: Duration = Duration::from_millis(100);

/// A connection that has rested longer may be dead without our knowing, and a call on it would be in doubt.
const REST: Duration = Duration::from_secs(5);

/// How often a call is sent to a server that closes the connection instead, before that counts as away.
const TRIES: usize = 3;

/// Why a call has no reply.
pub(super) enum Mishap {
    /// The server has not run it, and may later.
    Away(String),
    /// The server has not run it, and will not.
    Refused(String),
    /// The server may have run it.
    Broken(String),
    /// Likewise, and another attempt would end the same way.
    Spoilt(String),
}

/// What the calls on one connection have in common.
#[derive(Clone, PartialEq)]
pub(super) struct Manner {
    pub(super) address: HostPort,
    pub(super) version: Version,
    pub(super) code_sets: Option<CodeSets>,
}

pub(super) struct Links {
    /// The last one used is last.
    resting: Mutex<Vec<Link>>,
    most_resting: usize,
    time_limit: Duration,
    max_body: usize,
}

impl Links {
    pub(super) fn new(workers: usize, time_limit: Duration, max_body: usize) -> Self {
        // A worker whose calls are forwarded needs two, and clients differ in version and code sets.
        Self { resting: Mutex::default(), most_resting: 2 * workers + 8, time_limit, max_body }
    }

    /// The server's answer: a reply, or for a oneway a sign that the server has read it.
    pub(super) async fn call(&self, manner: &Manner, mut request: Request<'_>) -> Result<Frame, Mishap> {
        let address = &manner.address;
        for _ in 0..TRIES {
            let mut link = match self.take(manner) {
                Some(link) => link,
                None => self.open(manner, &request).await?,
            };
            request.id = link.next_id();
            let answer = timeout(self.time_limit, link.call(&request)).await.map_err(|_| {
                Mishap::Broken(format!(
                    "{address} took more than {}",
                    humantime::format_duration(self.time_limit)
                ))
            });
            if let Some(answer) = answer?? {
                self.put_back(link);
                return Ok(answer);
            }
        }
        Err(Mishap::Away(format!("{address} closes each connection without taking the call")))
    }

    fn take(&self, manner: &Manner) -> Option<Link> {
        let mut resting = self.resting.lock().expect("nothing panics under the lock");
        loop {
            let place = resting.iter().rposition(|link| link.manner == *manner)?;
            let link = resting.remove(place);
            if link.used.elapsed() < REST && link.is_quiet() {
                return Some(link);
            }
        }
    }

    fn put_back(&self, link: Link) {
        let mut resting = self.resting.lock().expect("nothing panics under the lock");
        if resting.len() == self.most_resting {
            resting.remove(0);
        }
        resting.push(Link { used: Instant::now(), ..link });
    }

    async fn open(&self, manner: &Manner, request: &Request<'_>) -> Result<Link, Mishap> {
        let address = &manner.address;
        let socket = connect(address)
            .await
            .map_err(|error| Mishap::Away(format!("cannot reach {address}: {error}")))?;
        // A port forwarder accepts a connection even when the server behind it is down. A call that was written before
        // it closed the connection would be in doubt.
        if manner.code_sets.is_none() && timeout(WATCHED_FOR, socket.peek(&mut [0])).await.is_ok() {
            return Err(Mishap::Away(format!("{address} accepts connections, and closes them at once")));
        }
        let mut link = Link {
            manner: manner.clone(),
            socket: BufReader::new(socket),
            assembler: Assembler::new(self.max_body),
            last_id: 0,
            used: Instant::now(),
        };
        let Some(code_sets) = manner.code_sets else { return Ok(link) };
        let id = link.next_id();
        let opener = Request::opener(request.dialect(), id, request.key, code_sets);
        let answer = match timeout(OPENING, link.exchange(opener.bytes(), Kind::Reply, id)).await {
            Ok(Ok(Some(answer))) => answer,
            Ok(Err(Mishap::Spoilt(why))) => return Err(Mishap::Refused(why)),
            _ => return Err(Mishap::Away(format!("{address} takes connections, and does not answer"))),
        };
        match Reply::read(&answer).ok().and_then(|reply| reply.system_exception()).as_deref() {
            Some(name @ ("CODESET_INCOMPATIBLE" | "DATA_CONVERSION" | "BAD_PARAM")) => {
                Err(Mishap::Refused(format!("{address} raised {name} at the code sets {code_sets}")))
            }
            _ => Ok(link),
        }
    }
}

pub(super) async fn connect(address: &HostPort) -> io::Result<TcpStream> {
    let socket = timeout(OPENING, async { TcpStream::connect(&*address.resolve().await?).await }).await??;
    socket.set_nodelay(true)?;
    Ok(socket)
}

struct Link {
    manner: Manner,
    socket: BufReader<TcpStream>,
    assembler: Assembler,
    last_id: u32,
    used: Instant,
}

impl Link {
    /// Whoever opens a connection uses the even ids.
    fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(2);
        self.last_id
    }

    /// Whatever a server says unasked is a farewell.
    fn is_quiet(&self) -> bool {
        let unasked = self.socket.get_ref().try_read(&mut [0]);
        self.socket.buffer().is_empty()
            && unasked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    async fn call(&mut self, request: &Request<'_>) -> Result<Option<Frame>, Mishap> {
        let mut bytes = request.write().into_bytes();
        if request.awaits == Awaits::Reply {
            return self.exchange(&bytes, Kind::Reply, request.id).await;
        }
        let behind = Locate { dialect: request.dialect(), id: self.next_id(), key: Some(request.key) };
        bytes.extend(behind.write().into_bytes());
        let answer = self.exchange(&bytes, Kind::LocateReply, behind.id).await?;
        // The promise of a server that closes does not cover oneways.
        answer
            .map(Some)
            .ok_or_else(|| Mishap::Broken(format!("{} closed the connection", self.manner.address)))
    }

    /// None if the server closes the connection, and so promises that it has not run the call.
    async fn exchange(&mut self, question: &[u8], kind: Kind, id: u32) -> Result<Option<Frame>, Mishap> {
        // A server that stops reading may have said why, and if not then the read fails too.
        let _ = self.socket.write_all(question).await;
        let answer = self.read().await?;
        let answered = match answer.kind {
            Kind::Close => return Ok(None),
            Kind::Error => {
                return Err(self
                    .spoilt("answered MessageError; see that it takes a message of this size and version"));
            }
            Kind::Reply => Reply::read(&answer).map(|reply| reply.id),
            _ => answer.reader().u32(),
        };
        let fits = (answer.kind, answer.dialect.version, answered) == (kind, self.manner.version, Ok(id));
        if fits { Ok(Some(answer)) } else { Err(self.spoilt("gave an answer that does not fit the call")) }
    }

    async fn read(&mut self) -> Result<Frame, Mishap> {
        loop {
            let mut input = match self.socket.fill_buf().await {
                Ok([]) => {
                    return Err(Mishap::Broken(format!("{} hung up during the call", self.manner.address)));
                }
                Ok(input) => input,
                Err(error) => {
                    return Err(Mishap::Broken(format!(
                        "{} was lost during the call: {error}",
                        self.manner.address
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
                    return Err(self.spoilt("gave a reply that is over max_body"));
                }
                Err(malformed) => {
                    return Err(self.spoilt(&format!("gave an answer that is no sound GIOP: {malformed}")));
                }
            }
        }
    }

    fn spoilt(&self, deed: &str) -> Mishap {
        Mishap::Spoilt(format!("{} {deed}", self.manner.address))
    }
}
