//! The asynchronous client.
//!
//! All the handles that an application has (clients, consumers, deliveries, pipelines) act on one [`State`]. The state
//! does no I/O. It tracks which requests are unanswered, and so what to repeat on a new connection. One background
//! task, in [`connection`], moves frames between the state and the agent.

mod admin;
mod administration;
mod confirm;
mod connection;
mod consume;
mod deadline;
mod defaults;
mod dial;
mod door;
mod envelope;
mod error;
mod exchange;
mod health;
mod large;
mod links;
mod maintenance;
mod membership;
mod named;
mod pipeline;
mod poller;
#[cfg(feature = "remote")]
mod remote;
mod send;
mod settle;
mod state;
mod stick;
mod topics;
mod trace;
mod transaction;
mod transport;

use std::fmt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, RwLock};
use std::time::Duration;

use futures_util::Stream;

pub use self::admin::Which;
use self::connection::Shared;
pub use self::connection::{Connect, Event};
pub use self::consume::{Consumer, Consuming};
pub use self::defaults::Defaults;
pub use self::envelope::check_send;
pub use self::error::{Error, Result};
pub use self::exchange::Query;
pub use self::large::Upload;
pub use self::named::Named;
pub use self::pipeline::Pipeline;
pub use self::poller::Poller;
pub use self::send::{Call, Many, One, Sending};
pub use self::settle::{Delivery, Settling};
use self::state::State;
pub use self::stick::{Exported, Imported};
pub use self::transaction::Transaction;
use self::transport::Transport;
use crate::protocol::{Admin, Answer, Request, Verdict};
use crate::{
    Content, Lease, Message, MessageId, QueueName, Recipients, ReplyTo, Route, SiteName, Status, socket,
};

/// A connection to the agent of a site. Clones share the connection, and may be used from any task.
///
/// If the agent stops or crashes, operations in progress wait for it to return and then continue, and nothing is stored
/// twice. No operation times out unless it is given a time-out. Call [`close`](Self::close) before the process exits,
/// so that acknowledgements which were not awaited reach the agent.
///
/// The client needs a tokio runtime.
#[derive(Clone)]
pub struct Client(Arc<Handle>);

/// What all clones of a [`Client`] share. Dropping it closes the connection.
struct Handle {
    shared: Arc<Shared>,
    defaults: RwLock<Vec<Defaults>>,
    loads_bodies: bool,
    /// Whether the application has ever called [`Client::download`], and so knows that `body()` may be empty.
    has_downloaded: AtomicBool,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.begin_closing();
    }
}

impl Client {
    /// Connects to the local agent that the `waypost` command would use.
    ///
    /// The site's folder is the one named by `WAYPOST_DIR`. Without that variable it is `waypost` in the user's data
    /// folder, or `/var/lib/waypost` if only that one exists.
    pub fn connect_local() -> Connect {
        Self::connect(socket::default_dir())
    }

    /// Connects to the agent of the site whose folder is `dir`. Fails at once with
    /// [`NoAgent`](crate::ErrorKind::NoAgent) if the agent is not running.
    pub fn connect(dir: impl Into<PathBuf>) -> Connect {
        Connect::new(Ok(Transport::Local(dir.into())))
    }

    /// Connects to an agent on another machine, with a credentials file from `waypost invite --client`. The client uses
    /// the first agent in the file that answers.
    ///
    /// If that agent is lost and does not return within seconds, the client [fails over](Event::FellOver) to the next.
    /// The next agent is another site, which does not know what the first one did. Therefore:
    ///
    /// - An unanswered send or acknowledgement is not repeated, and fails with
    ///   [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown).
    /// - A query that only the first site can answer fails with [`NoAgent`](crate::ErrorKind::NoAgent).
    /// - Consumers continue with the queues of the same names at the new site.
    #[cfg(feature = "remote")]
    pub fn connect_remote(credentials: impl AsRef<std::path::Path>) -> Connect {
        let remote = crate::trust::Credentials::load(credentials.as_ref()).map(remote::Remote::new);
        Connect::new(remote.map(|remote| Transport::Remote(Box::new(remote))))
    }

    fn new(shared: Arc<Shared>, loads_bodies: bool) -> Self {
        Self(Arc::new(Handle {
            shared,
            defaults: RwLock::default(),
            loads_bodies,
            has_downloaded: false.into(),
        }))
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        self.0.shared.with(act)
    }

    /// The name of the agent's site. It changes when a remote client [fails over](Event::FellOver).
    pub fn site(&self) -> SiteName {
        self.0.shared.site()
    }

    /// Sends a message to a queue, such as `orders@hq`, or to [several](Recipients).
    ///
    /// Awaiting the result gives the message's id once the message is on the agent's disk. The destination need not be
    /// reachable. If the local site is full, the send waits for space. See [`Sending`] for the options and errors.
    pub fn send(&self, to: impl Named<Recipients>, content: impl Into<Content>) -> Sending<One> {
        Sending::new(self, to.named(), None, One(content.into()))
    }

    /// Sends every message of a stream, in order, without waiting for each to be stored. This is much faster than
    /// awaiting one [`send`](Self::send) after another. See [`Pipeline`].
    pub fn send_all<S>(&self, to: impl Named<Recipients>, messages: S) -> Sending<Many<S>>
    where
        S: Stream<Item: Into<Content>>,
    {
        Sending::new(self, to.named(), None, Many(messages))
    }

    /// Sends a request, and gives a [`Poller`] for its outcome once the request is on the agent's disk.
    ///
    /// A request gets exactly one outcome: a reply or a [`Failure`](crate::Failure). This site stores the outcome even
    /// if the caller has exited.
    pub fn call(&self, to: impl Named<Recipients>, content: impl Into<Content>) -> Sending<Call> {
        Sending::new(self, to.named(), Some(ReplyTo::Caller), Call(content.into()))
    }

    /// As [`send_all`](Self::send_all), but each message is a request. Pass each id to [`poller`](Self::poller) to get
    /// its outcome.
    pub fn call_all<S>(&self, to: impl Named<Recipients>, requests: S) -> Sending<Many<S>>
    where
        S: Stream<Item: Into<Content>>,
    {
        Sending::new(self, to.named(), Some(ReplyTo::Caller), Many(requests))
    }

    /// Makes a poller for a request that any process made at this site. An unknown id is reported when the poller is
    /// used.
    pub fn poller(&self, request: MessageId) -> Poller {
        Poller::new(self.clone(), request)
    }

    /// Receives messages from a queue at this site. See [`Consuming`] for the options, and [`Consumer`] for the stream.
    pub fn consume(&self, queue: impl Named<QueueName>) -> Consuming {
        Consuming::new(self.clone(), queue.named())
    }

    /// Receives messages from a new [temporary](QueueName::is_temporary) queue with a random name, which
    /// [`Consumer::queue`] returns. The queue exists once the builder has been awaited.
    pub fn consume_temporary(&self) -> Consuming {
        self.consume(format!("_{:032x}", rand::random::<u128>()))
    }

    /// As [`Delivery::ack`], for a [timed lease](Consuming::lease) that any process at this site took.
    pub fn ack(&self, lease: &Lease) -> Settling {
        Settling::start(self, lease, Verdict::Ack)
    }

    /// As [`Delivery::reply`], for a [timed lease](Consuming::lease) that any process at this site took.
    pub fn reply(&self, lease: &Lease, content: impl Into<Content>) -> Settling {
        Settling::start(self, lease, Verdict::Reply(content.into()))
    }

    /// As [`Delivery::nack`], for a [timed lease](Consuming::lease) that any process at this site took.
    pub fn nack(&self, lease: &Lease) -> Settling {
        Settling::start(self, lease, Verdict::Nack)
    }

    /// As [`Delivery::reject`], for a [timed lease](Consuming::lease) that any process at this site took.
    pub fn reject(&self, lease: &Lease, reason: impl Into<String>) -> Settling {
        Settling::start(self, lease, Verdict::Reject(reason.into()))
    }

    /// As [`Delivery::extend`], for a [timed lease](Consuming::lease) that any process at this site took.
    pub fn extend(&self, lease: &Lease, time: Duration) -> Settling {
        Settling::start(self, lease, Verdict::Extend(time))
    }

    /// Reads the message of a [timed lease](Consuming::lease) that any process at this site took. Fails with
    /// [`Lapsed`](crate::ErrorKind::Lapsed) if the lease has ended.
    pub fn leased(&self, lease: &Lease) -> Query<Message> {
        Query::new(self, Request::Admin(Admin::ShowLeased(lease.clone())), |answer| match answer {
            Answer::Leased(message) => Ok(*message),
            other => Err(Error::from_answer(other)),
        })
    }

    /// The site's neighbours, queues, backlog and use of space.
    pub fn status(&self) -> Query<Status> {
        Query::new(self, Request::Status, |answer| match answer {
            Answer::Status(status) => Ok(status),
            other => Err(Error::from_answer(other)),
        })
    }

    /// The current route to every site that this site's map has a path to.
    pub fn routes(&self) -> Query<Vec<Route>> {
        Query::new(self, Request::Routes, |answer| match answer {
            Answer::Routes(routes) => Ok(routes),
            other => Err(Error::from_answer(other)),
        })
    }

    /// Closes the connection, for every clone of this client.
    ///
    /// The call waits until the agent has committed all acknowledgements and other verdicts, and consumers have
    /// returned their prefetched messages. If some verdicts are still unconfirmed after three seconds, it fails with
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown), and their messages may be delivered again.
    ///
    /// Dropping the last handle does the same in the background, but a process that exits may not let it finish.
    pub async fn close(self) -> Result<()> {
        self.0.shared.begin_closing();
        self.0.shared.ended().await;
        if self.with(|state| state.left_unconfirmed()) { Err(Error::OutcomeUnknown) } else { Ok(()) }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("site", &self.site()).finish_non_exhaustive()
    }
}
