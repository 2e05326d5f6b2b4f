//! The requests that wait, at a leaf, for a relay to answer an interest.
//!
//! The first message for another leaf would otherwise be judged by an incomplete map: it would draw a false warning, and
//! a strict one would be refused. So would a publication that follows a change to `allow_to`. While a link to a relay
//! is up, such a request waits one round trip, and the client's later sends wait behind it to keep their order. No
//! promise depends on this wait, which ends early if the link goes down or the answer is late.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use waypost_mcl::limits::WAITING_BYTES;
use waypost_mcl::protocol::{Admin, Batch, Request, RequestId};
use waypost_mcl::{Content, Recipients, ReplyTo};
use waypost_routing::{Feed, Time};

use crate::mesh::Mesh;
use crate::model::ClientId;
use crate::state::Lists;
use crate::txn::Txn;

/// The longest time for which a send waits for a relay's answer.
const FOR_SEND: Duration = Duration::from_secs(2);

/// The same for a listing, whose answer may be every advertisement of the mesh.
const FOR_LISTING: Duration = Duration::from_secs(8);

/// The most requests that wait in one line. A further one ends the wait, as does more than [`WAITING_BYTES`].
const LINE_REQUESTS: usize = 1024;

/// Sends and listings wait apart, so that neither delays the other.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Send,
    Listing,
}

impl Kind {
    fn of(request: &Request) -> Option<Self> {
        match request {
            Request::Send(_) | Request::Transaction { .. } | Request::DoorTransaction(_) => Some(Self::Send),
            Request::Admin(Admin::Sites | Admin::Fleet(_)) => Some(Self::Listing),
            _ => None,
        }
    }
}

/// A request that has waited, and is now to be authorised again and served.
pub(crate) type Ready = (ClientId, RequestId, Request);

/// One client's waiting requests of one kind, oldest first.
#[derive(Default)]
struct Line {
    requests: VecDeque<Ready>,
    bytes: usize,
    /// When the first request stops waiting.
    until: Time,
}

#[derive(Default)]
pub(crate) struct Lookups(BTreeMap<(ClientId, Kind), Line>);

fn bytes(request: &Request) -> usize {
    let contents = request.batches().iter().flat_map(|batch| &batch.messages);
    contents.map(|content| content.size() + size_of::<Content>()).sum()
}

/// Takes the interests that a batch needs. Returns the time from which the last missing answer could be expected.
fn want(tx: &Txn, mesh: &mut Mesh, lists: &Lists, Batch { to, options, .. }: &Batch) -> Option<Time> {
    let mut sites = match to {
        Recipients::One(to) => Vec::from_iter(to.site()),
        Recipients::Sites(_, sites) => sites.iter().collect(),
        Recipients::List(_, list) => lists.get(list).into_iter().flatten().collect(),
        _ => Vec::new(),
    };
    let is_named = matches!(to, Recipients::One(_) | Recipients::Sites(..) | Recipients::List(..));
    let configured = if is_named { None } else { mesh.awaits_configured(tx.now, &tx.settings) };
    if let Some(ReplyTo::Queue(to)) = &options.reply_to {
        sites.extend(to.site());
    }
    sites.retain(|site| !mesh.knows_with_key(site));
    sites.into_iter().filter_map(|site| mesh.want_site(tx.now, site)).chain(configured).max()
}

/// Takes the interests that a request needs. Returns until when it should wait for their answers, if it should.
fn waits_until(tx: &Txn, mesh: &mut Mesh, lists: &Lists, request: &Request) -> Option<Time> {
    let until = match request {
        Request::Admin(Admin::Sites) => {
            mesh.want(tx.now, Feed::Names).max(mesh.want(tx.now, Feed::ALL_LEAVES))? + FOR_LISTING
        }
        Request::Admin(Admin::Fleet(_)) => mesh.want(tx.now, Feed::Names)? + FOR_LISTING,
        _ => request.batches().iter().filter_map(|batch| want(tx, mesh, lists, batch)).max()? + FOR_SEND,
    };
    (tx.now < until && mesh.can_ask()).then_some(until)
}

impl Lookups {
    /// Makes an authorised request wait, or returns it if it need not.
    pub(crate) fn hold(&mut self, tx: &Txn, mesh: &mut Mesh, lists: &Lists, ready: Ready) -> Option<Request> {
        let (client, _, request) = &ready;
        let Some(kind) = Kind::of(request).filter(|_| mesh.is_leaf()) else { return Some(ready.2) };
        let until = waits_until(tx, mesh, lists, request);
        if until.is_none() && !self.0.contains_key(&(*client, kind)) {
            return Some(ready.2);
        }
        let new = || Line { until: until.unwrap_or(tx.now), ..Line::default() };
        let line = self.0.entry((*client, kind)).or_insert_with(new);
        line.bytes += bytes(request);
        line.requests.push_back(ready);
        None
    }

    /// Takes a client's waiting requests if they must be served before its next one: because that one acts on them, or
    /// because no more may wait.
    pub(crate) fn take_before(&mut self, client: ClientId, id: RequestId, next: &Request) -> Vec<Ready> {
        let must_go_first = |line: &Line| match next {
            Request::Withdraw => line.requests.iter().any(|(_, waiting, _)| *waiting == id),
            Request::Discard(_) | Request::ActFor(_) => true,
            _ => line.requests.len() >= LINE_REQUESTS || line.bytes > WAITING_BYTES,
        };
        self.take(client, must_go_first)
    }

    /// Takes all of a client's waiting requests.
    pub(crate) fn take_all(&mut self, client: ClientId) -> Vec<Ready> {
        self.take(client, |_| true)
    }

    fn take(&mut self, client: ClientId, is_taken: impl Fn(&Line) -> bool) -> Vec<Ready> {
        let lines =
            self.0.extract_if((client, Kind::Send)..=(client, Kind::Listing), |_, line| is_taken(line));
        lines.flat_map(|(_, line)| line.requests).collect()
    }

    /// Takes the requests that need wait no longer.
    pub(crate) fn take_ready(&mut self, tx: &Txn, mesh: &mut Mesh, lists: &Lists) -> Vec<Ready> {
        let mut ready = Vec::new();
        self.0.retain(|_, line| {
            while let Some((.., request)) = line.requests.front() {
                if let Some(until) = waits_until(tx, mesh, lists, request) {
                    line.until = until;
                    return true;
                }
                line.bytes -= bytes(request);
                ready.extend(line.requests.pop_front());
            }
            false
        });
        ready
    }

    pub(super) fn next_wakeup(&self) -> Option<Time> {
        self.0.values().map(|line| line.until).min()
    }
}
