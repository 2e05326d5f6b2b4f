//! One CORBA client's connection: reads its messages, starts a task for each two-way call, and answers the requests
//! that need no server.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::{Mutex, OwnedSemaphorePermit, oneshot};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::call::{Call, Caller};
use super::policies::{CallPolicy, Ordering};
use super::reader::{Ending, LargePermit, MessageReader};
use super::{CLIENT_TIMEOUT, Ingress};
use crate::giop::wire::{
    Assembled, Awaits, CodeSets, Completed, Exception, Frame, Kind, Locate, Malformed, Reply, Request, Status,
};

/// The most calls that may wait for their replies on one connection. Further calls are refused.
const CALLS: usize = 1024;

/// A closing door keeps reading until the client pauses for this long, because the client counts any oneways in the
/// socket as sent.
const LAST_PAUSE: Duration = Duration::from_millis(50);

/// The idle time after which TCP keepalive checks that the client's machine is still there.
const KEEPALIVE: Duration = Duration::from_secs(120);

/// The repository id of the type that every CORBA object has.
const OBJECT: &[u8] = b"IDL:omg.org/CORBA/Object:1.0";

/// The writing half of a client's connection, which all its calls share.
pub(super) struct Responder {
    socket: Mutex<Option<OwnedWriteHalf>>,
    /// Cancelled once nothing more can be written.
    pub(super) gone: CancellationToken,
}

impl Responder {
    /// Writes a message, and returns whether that succeeded. `message` is awaited under the lock, so a connection has
    /// only one large reply in memory at a time.
    pub(super) async fn send(&self, message: impl Future<Output = Frame>) -> bool {
        let mut socket = self.socket.lock().await;
        let Some(open) = socket.as_mut() else { return false };
        for piece in message.await.bytes().chunks(1 << 20) {
            if !matches!(timeout(CLIENT_TIMEOUT, open.write_all(piece)).await, Ok(Ok(()))) {
                *socket = None;
                self.gone.cancel();
                return false;
            }
        }
        true
    }

    pub(super) async fn say(&self, message: Frame) -> bool {
        self.send(std::future::ready(message)).await
    }
}

struct Connection {
    door: Arc<Ingress>,
    responder: Arc<Responder>,
    code_sets: Option<CodeSets>,
    /// The order key of this connection's ordered calls.
    order_key: String,
    follows_oneway: bool,
    /// The tasks of the two-way calls in progress. Each returns its request id.
    calls: JoinSet<u32>,
    cancels: HashMap<u32, CancellationToken>,
}

pub(super) async fn serve(door: Arc<Ingress>, socket: TcpStream) {
    let _ = socket.set_nodelay(true);
    let _ = SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE));
    let (reading, writing) = socket.into_split();
    let mut reader = MessageReader::new(reading, door.max_body, door.large_requests.clone());
    let responder = Arc::new(Responder { socket: Mutex::new(Some(writing)), gone: CancellationToken::new() });
    let mut connection = Connection {
        door: door.clone(),
        responder: responder.clone(),
        code_sets: None,
        order_key: format!("giop:{:016x}", rand::random::<u64>()),
        follows_oneway: false,
        calls: JoinSet::new(),
        cancels: HashMap::new(),
    };
    let ending = connection.listen(&mut reader).await;
    let final_message = match &ending {
        None | Some(Ending::Gone) => None,
        // CloseConnection is never sent while a call is open, because it tells the client to repeat the call.
        Some(Ending::Silent) => Some(Kind::Close),
        Some(Ending::Malformed(malformed)) => {
            door.warn(format_args!("a client's message is not valid GIOP: {malformed}"));
            Some(Kind::Error)
        }
    };
    if ending.is_some() {
        responder.gone.cancel();
    }
    while connection.calls.join_next().await.is_some() {}
    if let Some(kind) = final_message {
        responder.say(Frame::of(reader.dialect().begin(kind))).await;
        responder.socket.lock().await.take();
        reader.linger().await;
    }
}

impl Connection {
    /// Handles messages until the connection ends. Returns `None` if it ends because the door is closing.
    async fn listen(&mut self, reader: &mut MessageReader) -> Option<Ending> {
        loop {
            let closing = async {
                self.door.stop.cancelled().await;
                sleep(LAST_PAUSE).await;
            };
            // A client that has sent its oneways and disconnected cannot be written to, but its oneways must still be
            // read.
            let gone = async {
                self.responder.gone.cancelled().await;
                sleep(LAST_PAUSE).await;
            };
            let next = tokio::select! {
                biased;
                next = reader.next() => next,
                () = gone => return Some(Ending::Gone),
                () = closing => return None,
            };
            let step = match next {
                Ok((message, permit)) => self.take(message, permit).await,
                Err(ending) => return Some(ending),
            };
            match step {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => return Some(Ending::Gone),
                Err(malformed) => return Some(Ending::Malformed(malformed)),
            }
        }
    }

    async fn take(&mut self, message: Assembled, permit: LargePermit) -> Result<ControlFlow<()>, Malformed> {
        while let Some(ended) = self.calls.try_join_next() {
            self.cancels.remove(&ended.expect("a call does not panic"));
        }
        match message {
            Assembled::TooLarge(start) => {
                let request = Request::read(&start).map_err(|_| Malformed("it is over max_body"))?;
                self.code_sets = self.code_sets.or(request.code_sets()?);
                let why = format!("it is over the max_body of {} bytes", self.door.max_body);
                self.caller(&request).refuse(&Exception::new("IMP_LIMIT", Completed::No, why)).await;
            }
            Assembled::Whole(frame) => match frame.kind {
                Kind::Request => self.request(frame, permit).await?,
                Kind::Locate => drop(self.responder.say(Locate::read(&frame)?.answer()).await),
                Kind::Cancel => {
                    self.cancels.get(&frame.reader().u32()?).into_iter().for_each(CancellationToken::cancel)
                }
                Kind::Close | Kind::Error => return Ok(ControlFlow::Break(())),
                Kind::Reply | Kind::LocateReply | Kind::Fragment => {
                    return Err(Malformed("it is a reply or a fragment that was not expected"));
                }
            },
        }
        Ok(ControlFlow::Continue(()))
    }

    fn caller(&self, request: &Request<'_>) -> Caller {
        Caller {
            door: self.door.clone(),
            responder: self.responder.clone(),
            dialect: request.dialect(),
            code_sets: self.code_sets,
            id: request.id,
            awaits: request.awaits,
            operation: String::from_utf8_lossy(request.operation).into_owned(),
        }
    }

    async fn request(&mut self, frame: Frame, permit: LargePermit) -> Result<(), Malformed> {
        let request = Request::read(&frame)?;
        // A client states its code sets only once, perhaps in a call that the door answers itself.
        self.code_sets = self.code_sets.or(request.code_sets()?);
        let (caller, id) = (self.caller(&request), request.id);
        if let Some(answer) = self.own_answer(&request) {
            caller.answer(answer).await;
            return Ok(());
        }
        let prepared = CallPolicy::of(&self.door, &request).and_then(|mut call_policy| {
            let is_ordered = self.is_ordered(request.awaits, call_policy.ordering);
            call_policy.options.order_key = is_ordered.then(|| self.order_key.clone());
            Ok((Call::new(request, call_policy, permit)?, is_ordered))
        });
        drop(frame);
        let (call, is_ordered) = match prepared {
            Ok(prepared) => prepared,
            Err(exception) => {
                caller.refuse(&exception).await;
                return Ok(());
            }
        };
        if caller.awaits != Awaits::Reply {
            // Nothing more is read until the oneway is stored. That keeps the order, and gives the client backpressure.
            caller.oneway(call).await;
            return Ok(());
        }
        let call_permit = match self.call_permit() {
            Ok(call_permit) => call_permit,
            Err(why) => {
                caller.refuse(&Exception::new("TRANSIENT", Completed::No, why)).await;
                return Ok(());
            }
        };
        let (cancel, (is_stored, storing)) = (CancellationToken::new(), oneshot::channel());
        self.cancels.insert(id, cancel.clone());
        self.calls.spawn(async move {
            caller.two_way(call, is_stored, cancel).await;
            drop(call_permit);
            id
        });
        if is_ordered {
            let _ = storing.await;
        }
        Ok(())
    }

    /// Takes a permit for one more call to wait for its reply.
    fn call_permit(&self) -> Result<OwnedSemaphorePermit, &'static str> {
        if self.door.stop.is_cancelled() {
            return Err("the door is closing");
        }
        let call_permit = self.door.calls.clone().try_acquire_owned().ok();
        call_permit.filter(|_| self.calls.len() < CALLS).ok_or("too many calls are waiting for their replies")
    }

    /// Whether a call must keep its order. By default oneways do, and so does the call after them, whose reply a client
    /// takes as proof that they are done. Other calls on one connection come from different threads, and ordering them
    /// could deadlock.
    fn is_ordered(&mut self, awaits: Awaits, ordering: Ordering) -> bool {
        let is_oneway = awaits != Awaits::Reply;
        match ordering {
            Ordering::Default => std::mem::replace(&mut self.follows_oneway, is_oneway) || is_oneway,
            Ordering::Strict => true,
            Ordering::Any => false,
        }
    }

    /// The door's own answer to a request, if it has one. Clients make these requests before their real call, and would
    /// stall on them while the server is unreachable.
    fn own_answer(&self, request: &Request<'_>) -> Option<Frame> {
        let begin = |status| Reply::begin(request.dialect(), request.id, status);
        let is_known =
            |id: &[u8]| id == OBJECT || self.door.type_ids.iter().any(|known| known.as_bytes() == id);
        Some(Frame::of(match request.operation {
            _ if !request.has_key => begin(Status::NeedsAddressing).u16(0),
            // An unreachable object still exists. "Non-existent" would tell the client to discard its reference.
            b"_non_existent" | b"_not_existent" => begin(Status::Done).raw(&[0]),
            b"_is_a" if request.arguments().string().is_ok_and(is_known) => begin(Status::Done).raw(&[1]),
            _ => return None,
        }))
    }
}
