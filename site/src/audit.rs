//! The audit log: a file in the site's folder with one line of JSON for each entry. The agent and the commands both
//! append to it.
//!
//! A separate thread writes the file, so that a stalled disk cannot block the agent. Entries that are dropped are
//! counted in the `missed` field of a later entry.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::time::Instant;
use waypost_mcl::access::{AuditKind, AuditedMessage, Limit};
use waypost_mcl::trust::Role;

use crate::files;
use crate::spool::Spool;

/// The size at which the log is rotated, in bytes.
const ROTATE_BYTES: u64 = 16 << 20;

/// How many rotated logs are kept.
const KEPT_LOGS: u32 = 7;

/// The rate limits on refusal entries, each a count and a period. They stop a refused client from pushing everything
/// else out of the log.
const REFUSALS: [(u32, Duration); 2] = [(60, Duration::from_secs(60)), (2000, Duration::from_secs(86_400))];

/// The `who` and `what` of an entry are each cut to this many bytes.
const TEXT_BYTES: usize = 4096;

/// The lower limit for a refusal, whose text a stranger may have chosen.
const REFUSAL_TEXT_BYTES: usize = 256;

/// The most bytes of entries that may wait for the disk. Beyond this the oldest are dropped and counted.
const WAITING_BYTES: usize = 8 << 20;

/// About how much memory the fields about a message take.
const MESSAGE_BYTES: usize = 384;

/// How long a running agent waits for its entries to be written before it continues.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(50);

/// How long a process that is ending waits for its entries to be written.
const EXIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
struct State {
    /// For each limit in [`REFUSALS`], when its current period began and the refusals counted since.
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
    #[serde(flatten)]
    message: Option<Box<AuditedMessage>>,
    /// The date at which the message was sent, if the entry is about one.
    #[serde(skip_serializing_if = "Option::is_none")]
    sent: Option<String>,
    /// The number of earlier entries that exceeded a rate limit or could not be written.
    #[serde(skip_serializing_if = "is_zero")]
    missed: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// A handle to a site's audit log. Dropping the last handle waits for the entries to be written.
#[derive(Clone)]
pub struct AuditLog(Arc<Shared>);

struct Shared {
    path: PathBuf,
    state: Mutex<State>,
    /// The writing thread. The first entry starts it, since most commands write none.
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

    /// Adds an entry without waiting for the disk. A log that cannot be written never blocks the caller.
    pub fn write(&self, kind: AuditKind, who: &str, what: &str) {
        self.write_about(kind, who, what, None);
    }

    /// As [`write`](Self::write), for an entry that may be about a message.
    pub fn write_about(&self, kind: AuditKind, who: &str, what: &str, message: Option<Box<AuditedMessage>>) {
        let mut state = self.0.state.lock().expect("nothing panics while it holds this lock");
        let is_refusal = kind == AuditKind::Refusal;
        let is_allowed = !is_refusal || state.may_write_refusal();
        let Some(spool) = is_allowed.then(|| self.spool()).flatten() else {
            state.missed += 1;
            return;
        };
        let kept = if is_refusal { REFUSAL_TEXT_BYTES } else { TEXT_BYTES };
        let [who, what] = [who, what].map(|text| text[..text.floor_char_boundary(kept)].to_owned());
        let sent = message.as_ref().map(|message| date(message.sent));
        let bytes =
            size_of::<Line>() + who.len() + what.len() + message.as_ref().map_or(0, |_| MESSAGE_BYTES);
        let line =
            Line { time: now(), kind, who, what, message, sent, missed: std::mem::take(&mut state.missed) };
        spool.push(line, bytes);
    }

    /// Waits briefly for the entries so far to reach the file, unless the disk is already known to be slow.
    pub fn catch_up(&self) {
        self.0.flush(FLUSH_TIMEOUT);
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
    fn flush(&self, timeout: Duration) {
        self.spool.get().filter(|spool| !spool.is_stuck_for(timeout)).map(|spool| spool.flush(timeout));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.flush(EXIT_FLUSH_TIMEOUT);
    }
}

/// Appends `lines`. The first line's `missed` count gains the `failed` entries that could not be written last time, and
/// the `dropped` ones that did not fit in memory. Returns the number of entries that are still to be reported.
fn write_lines(path: &Path, mut lines: Vec<Line>, failed: u64, dropped: u64) -> u64 {
    lines[0].missed += failed + dropped;
    let text = lines.iter().map(|line| serde_json::to_string(line).expect("a line is plain data") + "\n");
    let Err(error) = append(path, text.collect()) else { return 0 };
    if failed == 0 {
        tracing::warn!(
            "cannot write {path:?}: {error}; entries are dropped and counted until it can be written again"
        );
    }
    lines.iter().map(|line| 1 + line.missed).sum()
}

#[expect(clippy::disallowed_methods, reason = "an entry shows the system's date, right or wrong")]
fn now() -> String {
    date(SystemTime::now())
}

fn date(time: SystemTime) -> String {
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(SystemTime::UNIX_EPOCH, last)).to_string()
}

fn append(path: &Path, lines: String) -> io::Result<()> {
    let mut file = files::private().create(true).append(true).open(path)?;
    file.write_all(lines.as_bytes())?;
    if file.metadata()?.len() < ROTATE_BYTES {
        return Ok(());
    }
    let older = |number: u32| path.with_added_extension(number.to_string());
    (1..KEPT_LOGS).rev().for_each(|number| drop(fs::rename(older(number), older(number + 1))));
    fs::rename(path, older(1))
}

/// The flags of `waypost invite` that give `role`, each after a space, for an audit entry.
pub(crate) fn role_flags(role: &Role) -> String {
    match role {
        Role::Site => String::new(),
        Role::Leaf => " --leaf".into(),
        Role::RelayOnly => " --relay-only".into(),
        Role::Inviter => " --can-invite".into(),
        Role::Client(limit) => format!(" --client{}", limit_flags(limit.as_ref())),
    }
}

/// The command-line flags that give a token or a client `limit`, each after a space, for an audit entry.
pub(crate) fn limit_flags(limit: Option<&Limit>) -> String {
    let Some(limit) = limit else { return String::new() };
    if limit.is_read_only() {
        return " --look".into();
    }
    let send = limit.send.iter().map(|pattern| format!(" --send {pattern}"));
    let recv = limit.recv.iter().map(|pattern| format!(" --recv {pattern}"));
    send.chain(recv).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roles_and_limits_are_written_as_their_flags() {
        let limit = Limit { send: vec!["sales@hq".into()], recv: vec!["prices.*".into()] };
        assert_eq!(role_flags(&Role::Site), "");
        assert_eq!(role_flags(&Role::Client(None)), " --client");
        assert_eq!(role_flags(&Role::Client(Some(limit))), " --client --send sales@hq --recv prices.*");
        assert_eq!(limit_flags(Some(&Limit::default())), " --look");
    }

    #[test]
    fn a_flood_of_refusals_is_counted_and_the_log_is_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let (log, path) = (AuditLog::of(dir.path()), dir.path().join(files::AUDIT));
        (0..100).for_each(|_| log.write(AuditKind::Refusal, "x", "a\nb"));
        log.write(AuditKind::Action, "local", "revoke x");
        log.0.flush(EXIT_FLUSH_TIMEOUT);
        let text = fs::read_to_string(&path).unwrap();
        assert!(
            text.lines().count() == 61 && text.ends_with("\"what\":\"revoke x\",\"missed\":40}\n"),
            "{text}"
        );

        for _ in 0..10 {
            files::private().create(true).open(&path).unwrap().set_len(ROTATE_BYTES).unwrap();
            log.write(AuditKind::Action, "local", "more");
            log.0.flush(EXIT_FLUSH_TIMEOUT);
        }
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 7);
    }
}
