//! Works out which files in a watched folder are still being written, and in which order the others arrived.
//!
//! No single source is enough. The kernel's events cover every writer on this machine, but only since the watch began.
//! The open files in `/proc` cover earlier writers, but only in processes that the agent may inspect. Neither covers
//! another machine's writes to a network file system, so a file must also stay unchanged for the `settle` time.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use notify::event::{AccessKind, AccessMode, CreateKind, ModifyKind, RenameMode};
use notify::{Config, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::scan::Found;

/// How long after its last write an older file counts as open if no close is seen. Some writes, such as setting a file's time,
/// are not followed by a close.
const OPEN_FOR: Duration = Duration::from_secs(600);

/// The most files whose events are remembered. Beyond that, closed files are forgotten.
const MAX_REMEMBERED: usize = 500_000;

#[derive(Clone, Copy)]
enum Last {
    Created,
    /// The file has been written since it was created, so its writer is certain to close it.
    Filling,
    Written,
    Finished,
}

#[derive(Default)]
struct Events {
    /// For each file: its last event, that event's sequence number, and its time.
    files: HashMap<PathBuf, (Last, u64, Instant)>,
    count: u64,
}

/// A recursive watch on a folder.
pub(super) struct Writers {
    events: Arc<Mutex<Events>>,
    changed: Arc<Notify>,
    /// `None` if the system refused the watch. Periodic scans then find the files.
    _watcher: Option<RecommendedWatcher>,
}

fn lock(events: &Mutex<Events>) -> MutexGuard<'_, Events> {
    events.lock().expect("nothing panics while it holds this lock")
}

impl Writers {
    pub(super) fn watch(root: &Path) -> Self {
        let (events, changed) = (Arc::<Mutex<Events>>::default(), Arc::<Notify>::default());
        let (noted, wake) = (events.clone(), changed.clone());
        let handle = move |event: notify::Result<Event>| {
            if event.is_ok_and(|event| lock(&noted).note(event)) {
                wake.notify_one();
            }
        };
        let kinds = EventKindMask::CREATE
            | EventKindMask::REMOVE
            | EventKindMask::MODIFY_DATA
            | EventKindMask::MODIFY_NAME
            | EventKindMask::ACCESS_CLOSE;
        let config = Config::default().with_follow_symlinks(false).with_event_kinds(kinds);
        let watcher = RecommendedWatcher::new(handle, config)
            .and_then(|mut watcher| watcher.watch(root, RecursiveMode::Recursive).map(|()| watcher))
            .inspect_err(|error| {
                tracing::warn!(
                    "cannot watch {root:?} for events ({error}); it is scanned periodically instead"
                )
            });
        Self { events, changed, _watcher: watcher.ok() }
    }

    /// Waits until a file may have become ready.
    pub(super) async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Sorts files by arrival. A ctime is only as precise as the kernel's tick, so the order of events breaks ties.
    pub(super) fn sort(&self, files: &mut [Found]) {
        let events = lock(&self.events);
        let number = |file: &Found| events.files.get(&file.path).map_or(u64::MAX, |(_, number, _)| *number);
        files.sort_by_cached_key(|file| (file.version.changed, number(file), file.path.clone()));
    }

    /// The time of the file's last event.
    pub(super) fn last_event(&self, file: &Found) -> Option<Instant> {
        lock(&self.events).files.get(&file.path).map(|(.., at)| *at)
    }

    pub(super) fn is_open(&self, file: &Found) -> bool {
        match lock(&self.events).files.get(&file.path) {
            Some((Last::Filling, ..)) => true,
            Some((Last::Written, _, at)) => at.elapsed() < OPEN_FOR,
            // A hard link is created with its content and is never closed, so only an empty new file counts as open.
            Some((Last::Created, _, at)) => file.version.size == 0 && at.elapsed() < OPEN_FOR,
            Some((Last::Finished, ..)) | None => false,
        }
    }
}

impl Events {
    /// Records an event, and returns whether it may have made a file ready.
    fn note(&mut self, event: Event) -> bool {
        if event.need_rescan() {
            // Events were lost, and closes may have been among them.
            self.files.clear();
            return true;
        }
        let Some(path) = event.paths.last() else { return false };
        let last = match event.kind {
            EventKind::Create(CreateKind::Folder) => return true,
            EventKind::Create(_) => Last::Created,
            // Only Linux reports closes, so elsewhere a write counts as finished.
            EventKind::Modify(ModifyKind::Data(_)) if cfg!(target_os = "linux") => match self.files.get(path)
            {
                Some((Last::Created | Last::Filling, ..)) => Last::Filling,
                _ => Last::Written,
            },
            EventKind::Modify(ModifyKind::Name(RenameMode::From)) | EventKind::Remove(_) => {
                self.files.remove(path);
                return false;
            }
            EventKind::Access(AccessKind::Close(AccessMode::Write)) | EventKind::Modify(_) => Last::Finished,
            _ => return false,
        };
        if self.files.len() >= MAX_REMEMBERED {
            self.files.retain(|_, (last, _, at)| {
                matches!(last, Last::Filling) || (matches!(last, Last::Written) && at.elapsed() < OPEN_FOR)
            });
        }
        self.count += 1;
        self.files.insert(path.clone(), (last, self.count, Instant::now()));
        !matches!(last, Last::Filling | Last::Written)
    }
}

/// The files under `root` that a process has open for writing, as far as `/proc` shows.
pub(super) fn open_for_writing(root: &Path) -> HashSet<PathBuf> {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let descriptors = entries("/proc".into()).flat_map(|process| entries(process.path().join("fd")));
    // The permissions of the link in `/proc` show the mode in which the file was opened.
    let writes =
        |link: &fs::DirEntry| link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0);
    let paths = descriptors.filter(writes).filter_map(|link| fs::read_link(link.path()).ok());
    paths.filter(|path| path.starts_with(root)).collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use notify::event::DataChange;

    use super::*;
    use crate::folder::scan::Version;

    /// Whether a file counts as open long after these events.
    fn stays_open(kinds: &[EventKind]) -> bool {
        let version = Version { changed: (0, 0), modified: (0, 0), size: 1, inode: 1 };
        let (file, mut events) = (Found { version, path: "report".into() }, Events::default());
        for &kind in kinds {
            events.note(Event::new(kind).add_path(file.path.clone()));
        }
        events.files.values_mut().for_each(|(.., at)| *at -= OPEN_FOR);
        Writers { events: Arc::new(events.into()), changed: Arc::default(), _watcher: None }.is_open(&file)
    }

    #[test]
    fn new_file_is_open_until_it_is_closed_however_long_its_writer_pauses() {
        let (create, write) =
            (EventKind::Create(CreateKind::File), EventKind::Modify(ModifyKind::Data(DataChange::Any)));
        let close = EventKind::Access(AccessKind::Close(AccessMode::Write));
        assert!(stays_open(&[create, write, write]));
        assert!(!stays_open(&[create, write, close]));
        // Setting a closed file's time looks like a write, and no close follows.
        assert!(!stays_open(&[create, write, close, write]));
    }
}
