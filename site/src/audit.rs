//! The audit log: a line of JSON for each entry, in the site's folder. The agent and the commands both add to it.
//!
//! A thread writes the file, so that a disk which hangs does not stop the agent from saying so.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::time::Instant;
use waypost_mcl::access::AuditKind;

use crate::files;
use crate::spool::Spool;

/// The bytes at which the log gives way to a new one, and how many old ones are kept.
const ROTATION: (u64, u32) = (16 << 20, 7);

/// The most refusals in so long a time, so that whoever is refused cannot push the rest out of the log.
const REFUSALS: [(u32, Duration); 2] = [(60, Duration::from_secs(60)), (2000, Duration::from_secs(86_400))];

/// The bytes of a text that are kept, and of a refusal's, which a stranger may have chosen.
const TEXT: (usize, usize) = (4096, 256);

/// The most bytes of entries that wait for the disk. Beyond them the oldest are left out, and counted.
const WAITING_BYTES: usize = 8 << 20;

/// How long the agent waits for its entries to be written before it goes on, and how long a process that is ending.
const PATIENCE: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(5));

#[derive(Default)]
struct State {
    /// For each of those times: when it began, and the refusals written since.
    windows: [Option<(Instant, u32)>; 2],
    missed: u64,
}

impl State {
    fn may_write_refusal(&mut self) -> bool {
        self.windows.iter_mut().zip(REFUSALS).all(|(window, (most, length))| {
            window.take_if(|(began, _)| began.elapsed() > length);
            let (_, count) = window.get_or_insert((Instant::now(), 0));
            *count = count.saturating_add(1);
            *count <= most
        })
    }
}

#[derive(Serialize)]
struct Line {
    time: String,
    kind: AuditKind,
    who: String,
    what: String,
    /// The entries before it that were over the rate, or could not be written.
    #[serde(skip_serializing_if = "is_zero")]
    missed: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// A handle on a site's audit log. Dropping the last waits for the entries to be written.
#[derive(Clone)]
pub struct AuditLog(Arc<Shared>);

struct Shared {
    path: PathBuf,
    state: Mutex<State>,
    /// Started by the first entry, since most commands make none.
    spool: OnceLock<Spool<Line>>,
}

impl AuditLog {
    pub(crate) fn of(dir: &Path) -> Self {
        Self(Arc::new(Shared {
            path: dir.join(files::AUDIT),
            state: Mutex::default(),
            spool: OnceLock::new(),
        }))
    }

    /// Adds an entry, and does not wait for the disk. A log that cannot be written holds nothing up.
    pub fn write(&self, kind: AuditKind, who: &str, what: &str) {
        let mut state = self.0.state.lock().expect("nothing panics while it holds this lock");
        let is_refusal = kind == AuditKind::Refusal;
        let is_allowed = !is_refusal || state.may_write_refusal();
        let Some(spool) = is_allowed.then(|| self.spool()).flatten() else {
            state.missed += 1;
            return;
        };
        let kept = if is_refusal { TEXT.1 } else { TEXT.0 };
        let [who, what] = [who, what].map(|text| text[..text.floor_char_boundary(kept)].to_owned());
        let line = Line { time: now(), kind, who, what, missed: std::mem::take(&mut state.missed) };
        let bytes = size_of::<Line>() + line.time.len() + line.who.len() + line.what.len();
        spool.push(line, bytes);
    }

    /// Waits a moment for the entries so far to reach the file, unless the disk is already known to be slow.
    pub fn catch_up(&self) {
        self.0.flush(PATIENCE.0);
    }

    fn spool(&self) -> Option<&Spool<Line>> {
        if self.0.spool.get().is_none() {
            let (path, mut missed) = (self.0.path.clone(), 0);
            let write = move |lines, dropped| missed = write_lines(&path, lines, missed, dropped);
            let _ = self.0.spool.set(Spool::new("audit", WAITING_BYTES, write).ok()?);
        }
        self.0.spool.get()
    }
}

impl Shared {
    fn flush(&self, patience: Duration) {
        self.spool.get().filter(|spool| !spool.is_stuck_for(patience)).map(|spool| spool.flush(patience));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.flush(PATIENCE.1);
    }
}

/// `failed` entries could not be written last time, and `dropped` ones did not fit in memory since. Returns how many
/// are still to be told of.
fn write_lines(path: &Path, mut lines: Vec<Line>, failed: u64, dropped: u64) -> u64 {
    lines[0].missed += failed + dropped;
    let text = lines.iter().map(|line| serde_json::to_string(line).expect("a line is plain data") + "\n");
    let Err(error) = append(path, text.collect()) else { return 0 };
    if failed == 0 {
        tracing::warn!("cannot write {path:?}: {error}; entries are counted until it can be written again");
    }
    lines.iter().map(|line| 1 + line.missed).sum()
}

#[expect(clippy::disallowed_methods, reason = "an entry shows the system's date, right or wrong")]
fn now() -> String {
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(SystemTime::now().clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}

fn append(path: &Path, lines: String) -> io::Result<()> {
    let mut file = files::private().create(true).append(true).open(path)?;
    file.write_all(lines.as_bytes())?;
    if file.metadata()?.len() < ROTATION.0 {
        return Ok(());
    }
    let older = |number: u32| path.with_added_extension(number.to_string());
    (1..ROTATION.1).rev().for_each(|number| drop(fs::rename(older(number), older(number + 1))));
    fs::rename(path, older(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_refusals_is_counted_and_the_log_is_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let (log, path) = (AuditLog::of(dir.path()), dir.path().join(files::AUDIT));
        (0..100).for_each(|_| log.write(AuditKind::Refusal, "x", "a\nb"));
        log.write(AuditKind::Action, "local", "revoke x");
        log.0.flush(PATIENCE.1);
        let text = fs::read_to_string(&path).unwrap();
        assert!(
            text.lines().count() == 61 && text.ends_with("\"what\":\"revoke x\",\"missed\":40}\n"),
            "{text}"
        );

        for _ in 0..10 {
            files::private().create(true).open(&path).unwrap().set_len(ROTATION.0).unwrap();
            log.write(AuditKind::Action, "local", "more");
            log.0.flush(PATIENCE.1);
        }
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 7);
    }
}
