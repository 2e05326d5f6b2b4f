//! What the dialling tasks need to know about the core: which links are up, and whether messages are waiting.
//!
//! The event loop reports both. A change to one link wakes only the tasks that dial that link.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::watch;
use waypost_core::{Core, LinkKey};

/// How often the core is asked for its backlog, which it sums over all its forward queues.
const ASK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Demand {
    state: Mutex<State>,
    has_backlog: watch::Sender<bool>,
}

#[derive(Default)]
struct State {
    linked: BTreeSet<LinkKey>,
    /// Whether each link that a task has dialled is up.
    watched: BTreeMap<LinkKey, watch::Sender<bool>>,
    /// When the core is next asked for its backlog, on the driver's clock.
    ask_at: Duration,
}

impl Demand {
    /// Records whether `link` is up.
    pub(super) fn report_link(&self, core: &Core, link: LinkKey) {
        let (is_up, mut state) = (core.is_linked(&link), self.state());
        match state.watched.get(&link) {
            Some(watched) if watched.is_closed() => drop(state.watched.remove(&link)),
            Some(watched) => {
                watched.send_if_modified(|was_up| std::mem::replace(was_up, is_up) != is_up);
            }
            None => {}
        }
        if is_up {
            state.linked.insert(link);
        } else {
            state.linked.remove(&link);
        }
    }

    /// Records whether messages are waiting, if any task is dialling and the core has not been asked just now.
    pub(super) fn report_backlog(&self, core: &Core, now: Duration) {
        if self.has_backlog.is_closed() || now < self.state().ask_at {
            return;
        }
        self.state().ask_at = now + ASK_EVERY;
        let has_backlog = core.backlog() > 0;
        self.has_backlog.send_if_modified(|had| std::mem::replace(had, has_backlog) != has_backlog);
    }

    /// Watches whether `link` is up, whichever end has dialled it.
    pub(super) fn watch_link(&self, link: LinkKey) -> watch::Receiver<bool> {
        let mut state = self.state();
        let is_up = state.linked.contains(&link);
        state.watched.entry(link).or_insert_with(|| watch::Sender::new(is_up)).subscribe()
    }

    /// Watches whether the site has messages to forward.
    pub(super) fn watch_backlog(&self) -> watch::Receiver<bool> {
        self.has_backlog.subscribe()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds this lock")
    }
}
