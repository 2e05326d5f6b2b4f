//! The set of doors that a config asks for: opening them at the start, changing them at a reload, and closing them.
//!
//! `waypost agent` owns one [`Doors`]. A reload has two steps, so that a bad config changes nothing: [`Doors::prepare`]
//! does everything that can fail, and [`Doors::change`] applies the result.

use std::any::Any;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use waypost_site::{HostPort, Site, Troubles};

use crate::admin::{AdminDoor, Administration};
use crate::door::{Closing, Door, DoorError, Service};
use crate::revoked_tokens::RevokedTokens;
use crate::supervisor::{Port, Supervisor};
use crate::webhook;

/// How long a start or a reload waits for the doors to change, and how long repeatable work may continue during a stop.
const GRACE: Duration = Duration::from_secs(3);

/// What the doors need from the process that they run in.
#[derive(Clone)]
pub struct Host {
    /// Where the doors report problems, for `waypost doctor`.
    pub troubles: Troubles,
    /// The limit on open files that the process started with. Triggers run their commands with this limit.
    pub open_files: Option<u64>,
    /// Gives the calling thread's unused memory back to the system.
    pub trim_memory: fn(),
    /// The means to carry out what admin sites order.
    pub administration: Administration,
}

impl Host {
    /// Calls `trim_memory` periodically. The allocator returns memory to the system only as a side effect of more
    /// work, and an idle thread does none.
    pub async fn trim_memory_periodically(self) -> Infallible {
        loop {
            sleep(Duration::from_secs(2)).await;
            (self.trim_memory)();
        }
    }
}

/// A door's table in the config, which can be compared with a table of any other kind.
trait Table: Door + Any {
    fn is(&self, other: &dyn Table) -> bool;
}

impl<T: Door + PartialEq> Table for T {
    fn is(&self, other: &dyn Table) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}

/// Every door of a site. To add a kind of door, add a line here.
fn tables(site: &Site) -> Vec<Arc<dyn Table>> {
    fn each<T: Table>(tables: impl IntoIterator<Item = T>) -> impl Iterator<Item = Arc<dyn Table>> {
        tables.into_iter().map(|table| Arc::new(table) as _)
    }
    let config = site.config().clone();
    each(config.http)
        .chain(each(webhook::tables(config.webhooks)))
        .chain(each(config.mqtt))
        .chain(each(config.mqtt_bridges))
        .chain(each(config.amqp))
        .chain(each(config.triggers))
        .chain(each(config.deferred_http))
        .chain(each(config.giop))
        .chain(each(config.folders))
        .chain(each(config.postgres))
        .chain(each(config.kafka))
        .chain(each(
            config.store.map(|_| RevokedTokens).filter(|_| !site.identity().member().is_relay_only()),
        ))
        .chain(each((!site.identity().member().is_relay_only()).then_some(AdminDoor)))
        .collect()
}

/// Hashes the files that a door reads when it opens, so that a reload can tell whether they have changed.
async fn hash_files(table: &Arc<dyn Table>, site: &Site) -> Option<blake3::Hash> {
    let paths = Vec::from_iter(table.files().into_iter().map(|path| site.dir().join(path)));
    let hash = move || {
        let mut hasher = blake3::Hasher::new();
        for path in paths {
            // Only regular files are hashed, since a device or a pipe may never end.
            let file = path.is_file().then(|| std::fs::File::open(path).ok()).flatten();
            file.and_then(|file| hasher.update_reader(file).ok());
            hasher.update(&[0]);
        }
        hasher.finalize()
    };
    spawn_blocking(hash).await.ok()
}

/// A door whose supervisor has been started.
struct Running {
    table: Arc<dyn Table>,
    files: Option<blake3::Hash>,
    ports: Vec<Port>,
    closing: Closing,
    ended: CancellationToken,
}

/// A door whose supervisor is about to be started.
struct Planned {
    table: Arc<dyn Table>,
    supervisor: Supervisor,
    opened: Option<Service>,
}

/// The change from the open doors to those of a new config. Every step that could fail has already been done.
pub struct Plan {
    /// The indices, among the open doors, of those that stay unchanged.
    kept: Vec<usize>,
    new: Vec<Planned>,
}

/// The doors of a running agent.
pub struct Doors {
    host: Host,
    open: Vec<Running>,
    /// The doors that a reload has closed, and that may still be finishing their work.
    closing: Vec<Running>,
}

impl Doors {
    /// Starts the doors of a site. A door that cannot open is reported, and keeps retrying.
    pub async fn start(site: &Site, host: Host) -> Self {
        let mut doors = Self { host, open: Vec::new(), closing: Vec::new() };
        let new = tables(site).into_iter().map(|table| doors.plan_for(table, site, &mut Vec::new()));
        let plan = Plan { kept: Vec::new(), new: new.collect() };
        doors.change(plan).await;
        doors
    }

    /// Plans a door, which takes over those of the `free` ports that have its addresses.
    fn plan_for(&self, table: Arc<dyn Table>, site: &Site, free: &mut Vec<(&HostPort, &Port)>) -> Planned {
        let take =
            |address| free.iter().position(|(old, _)| *old == address).map(|at| free.remove(at).1.clone());
        let ports = table.addresses().into_iter().map(take).map(Option::unwrap_or_default).collect();
        let supervisor = Supervisor {
            door: table.clone(),
            site: site.clone(),
            host: self.host.clone(),
            ports,
            closing: Closing::default(),
            tried: CancellationToken::new(),
        };
        Planned { table, supervisor, opened: None }
    }

    /// Binds the ports and reads the files of the doors that are new or have changed. The running doors are not
    /// affected. Unless `must_open` is set, that is left to each door, which keeps trying.
    pub async fn prepare(&self, site: &Site, must_open: bool) -> Result<Plan, DoorError> {
        let mut plan = Plan { kept: Vec::new(), new: Vec::new() };
        let (mut unclaimed, mut changed) = (Vec::from_iter(self.open.iter().enumerate()), Vec::new());
        for table in tables(site) {
            let files = hash_files(&table, site).await;
            match unclaimed.iter().position(|(_, old)| old.table.is(&*table) && old.files == files) {
                Some(at) => plan.kept.push(unclaimed.remove(at).0),
                None => changed.push(table),
            }
        }
        let free = unclaimed.iter().flat_map(|(_, old)| old.table.addresses().into_iter().zip(&old.ports));
        let mut free = Vec::from_iter(free);
        for table in changed {
            let planned = self.plan_for(table, site, &mut free);
            let opened = if must_open { Some(planned.supervisor.open().await?) } else { None };
            plan.new.push(Planned { opened, ..planned });
        }
        Ok(plan)
    }

    /// Applies the most recent plan. A door that is closed finishes its work in progress, within its own time limit.
    pub async fn change(&mut self, Plan { kept, new }: Plan) {
        self.closing.retain(|door| !door.ended.is_cancelled());
        let mut awaited = Vec::new();
        for (index, mut door) in std::mem::take(&mut self.open).into_iter().enumerate() {
            if kept.contains(&index) {
                self.open.push(door);
                continue;
            }
            door.closing.begun.cancel();
            door.ports.clear();
            awaited.push(door.ended.clone());
            self.closing.push(door);
        }
        for Planned { table, supervisor, opened } in new {
            let source = table.source();
            let before = self.closing.iter().filter(|old| source.is_some() && old.table.source() == source);
            let before = Vec::from_iter(before.map(|old| old.ended.clone().cancelled_owned()));
            let (ended, Supervisor { ports, closing, tried, site, .. }) =
                (CancellationToken::new(), &supervisor);
            let files = hash_files(&table, site).await;
            awaited.push(tried.clone());
            self.open.push(Running {
                table,
                files,
                ports: ports.clone(),
                closing: closing.clone(),
                ended: ended.clone(),
            });
            tokio::spawn(async move {
                join_all(before).await;
                supervisor.run(opened).await;
                ended.cancel();
            });
        }
        let _ = timeout(GRACE, join_all(awaited.iter().map(CancellationToken::cancelled))).await;
    }

    /// Closes every door. Repeatable work is interrupted after a few seconds, without counting an attempt. Other work
    /// continues until it ends or reaches its time limit.
    pub async fn close(self) {
        let all = || self.open.iter().chain(&self.closing);
        let ended = || join_all(all().map(|door| door.ended.cancelled()));
        all().for_each(|door| door.closing.begun.cancel());
        let _ = timeout(GRACE, ended()).await;
        all().for_each(|door| door.closing.abort.cancel());
        ended().await;
    }
}
