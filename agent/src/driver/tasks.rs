//! Driver tasks: the client requests that need I/O, which the core cannot do. These are reloading the config and
//! reading the store for a backup.
//!
//! The event loop starts a task when the core asks for one, and the answer returns to the core as an [`Input::Done`].

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::mpsc::{self, error::TrySendError};
use tokio::sync::oneshot;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use waypost_mcl::Refusal;
use waypost_mcl::protocol::{Answer, RequestId};

use super::control::ReloadRequest;
use super::events::{Event, Events};
use super::store::{Dump, Store};
use waypost_core::{ClientId, DriverTask, Input};

/// The most backups that may run at once. Further ones are refused.
const BACKUPS: usize = 4;

/// The most page requests that one backup may have outstanding. Further ones are refused.
const PAGES_AHEAD: usize = 64;

/// How long a backup may go without requesting a page. The store cannot reuse space while a backup is open.
const STALLED: Duration = Duration::from_secs(60);

struct Backup {
    /// Passes requests to the backup's task, which closes the channel when it ends.
    requests: mpsc::Sender<RequestId>,
    next_page: u64,
}

pub(super) struct DriverTasks {
    backups: BTreeMap<ClientId, Backup>,
    running: JoinSet<()>,
    reloads: mpsc::Sender<ReloadRequest>,
    events: Events,
}

impl DriverTasks {
    pub(super) fn new(reloads: mpsc::Sender<ReloadRequest>, events: Events) -> Self {
        Self { backups: BTreeMap::new(), running: JoinSet::new(), reloads, events }
    }

    pub(super) fn client_gone(&mut self, client: ClientId) {
        self.backups.remove(&client);
    }

    /// Starts a driver task. Its answer arrives later, as an event.
    pub(super) fn start(
        &mut self,
        store: &dyn Store,
        (client, request): (ClientId, RequestId),
        task: DriverTask,
    ) -> Result<(), Refusal> {
        while self.running.try_join_next().is_some() {}
        match task {
            DriverTask::Reload => {
                let ((answer, answered), events) = (oneshot::channel(), self.events.clone());
                self.reloads.try_send(ReloadRequest(answer)).map_err(|_| Refusal::TooManyRequests)?;
                self.running.spawn(async move {
                    if let Ok(answer) = answered.await {
                        events.input(Input::Done(client, request, Box::new(answer)), 0).await;
                    }
                });
                Ok(())
            }
            DriverTask::Backup(page) => self.back_up(store, (client, request), page),
        }
    }

    fn back_up(
        &mut self,
        store: &dyn Store,
        (client, request): (ClientId, RequestId),
        page: u64,
    ) -> Result<(), Refusal> {
        self.backups.retain(|_, backup| !backup.requests.is_closed());

        let requests = match self.backups.remove(&client) {
            _ if page == 0 && self.backups.len() >= BACKUPS => {
                return Err(Refusal::TooManyBackups(BACKUPS as u64));
            }
            _ if page == 0 => {
                let (requests, asked) = mpsc::channel(PAGES_AHEAD);
                self.running.spawn(read_pages(store.dump(), client, asked, self.events.clone()));
                requests
            }
            Some(backup) if backup.next_page == page => backup.requests,
            _ => return Err(Refusal::BackupInterrupted),
        };
        requests.try_send(request).map_err(|error| match error {
            TrySendError::Full(_) => Refusal::TooManyRequests,
            TrySendError::Closed(_) => Refusal::BackupInterrupted,
        })?;
        self.backups.insert(client, Backup { requests, next_page: page + 1 });
        Ok(())
    }
}

/// Answers each request with the next page of rows. Pages are read on a blocking thread, since few of them are cached.
async fn read_pages(
    mut dump: Dump,
    client: ClientId,
    mut requests: mpsc::Receiver<RequestId>,
    events: Events,
) {
    let answer =
        async |request, answer| events.input(Input::Done(client, request, Box::new(answer)), 0).await;
    while let Ok(Some(request)) = timeout(STALLED, requests.recv()).await {
        let page;
        (page, dump) =
            spawn_blocking(move || (dump.next_page(), dump)).await.expect("reading a page does not panic");
        match page {
            Ok(Some(rows)) => answer(request, Answer::Part(rows)).await,
            Ok(None) => {
                requests.close();
                answer(request, Answer::Part(Default::default())).await;
                break;
            }
            Err(error) => return events.send_urgent(Event::Failed(error)).await,
        }
    }
    requests.close();
    // The dump may hold the last handle to a store file that has been replaced, and freeing a large file is slow.
    spawn_blocking(move || drop(dump));
    while let Some(request) = requests.recv().await {
        answer(request, Answer::Refused(Refusal::BackupInterrupted)).await;
    }
}
