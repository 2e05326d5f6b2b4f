//! The sending end: each finished file becomes a message, and is removed once the agent has that on its disk.
//!
//! A file's dedup id follows from its name, its times and its content. So a file that a crash has left behind is sent
//! again under the same id, and the agent stores nothing more.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use futures_util::{TryStreamExt, stream};
use rustix::fs::Access;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use waypost_mcl::limits::BODY;
use waypost_mcl::{Client, Content, Error, ErrorKind, Recipients};

use super::BATCH;
use super::scan::{Found, Version, scan};
use super::writers::{Writers, open_for_writing};
use crate::delivery::Outage;
use crate::door::{Context, Health, Service, blocking};
use crate::{body, file_name};

/// The time between scans when no event comes, as none does on a network file system.
const SCAN_EVERY: Duration = Duration::from_secs(2);

/// The least time between scans, so that a burst of files is taken in batches.
const BETWEEN_SCANS: Duration = Duration::from_millis(50);

/// How long a file that could not be sent is passed over, unless it changes.
const PASSED_OVER_FOR: Duration = Duration::from_secs(60);

/// The bytes of small files at which a batch is closed.
const BATCH_BYTES: u64 = 8 << 20;

/// The bytes that are read from a large file at a time.
const READ_BYTES: usize = 1 << 20;

/// What is known of a file that is still in the folder.
struct Known {
    version: Version,
    /// When it may be sent, if it stays as it is.
    due: Instant,
    /// Why it has not been sent.
    problem: Option<String>,
    /// Whether it has been sent, and only its removal has failed.
    is_sent: bool,
}

pub(super) struct Sender {
    /// The watched folder as the config names it, and with links resolved.
    configured: PathBuf,
    root: PathBuf,
    site: PathBuf,
    to: Recipients,
    settle: Duration,
    known: HashMap<PathBuf, Known>,
    /// The watch, and the device and inode of the folder that it is on.
    writers: Option<((u64, u64), Writers)>,
}

impl Sender {
    pub(super) fn service(folder: PathBuf, site: PathBuf, to: Recipients, settle: Duration) -> Service {
        let (root, known) = (folder.clone(), HashMap::new());
        let mut sender = Self { configured: folder, root, site, to, settle, known, writers: None };
        // The work can be cut short at any point, as by a crash.
        Service::new(async move |Context { client, closing, health, .. }| {
            closing.begun.run_until_cancelled(sender.run(&client, &health)).await;
        })
    }

    async fn run(&mut self, client: &Client, health: &Health) {
        let mut outages = 0_u32;
        loop {
            match self.round(client, health).await {
                Ok(()) => outages = 0,
                Err(outage) => {
                    health.outage(&outage.cause);
                    sleep(outage.pause(outages)).await;
                    outages = outages.saturating_add(1);
                }
            }
        }
    }

    /// Sends the files that are ready, or else waits until some may be.
    async fn round(&mut self, client: &Client, health: &Health) -> Result<(), Outage> {
        let began = Instant::now();
        let (ready, problem) =
            self.look().await.map_err(|error| Outage::down(format!("it cannot be read: {error}")))?;
        let scanning = began.elapsed();
        let mut rest = &ready[..];
        while let [first, ..] = rest {
            let mut bytes = 0;
            let fits = |file: &&Found| {
                bytes += file.version.size;
                file.version.size <= BODY as u64 && bytes <= BATCH_BYTES
            };
            let count = rest.iter().take(BATCH).take_while(fits).count();
            match count {
                0 => self.send_large(client, first).await?,
                _ => self.send_small(client, &rest[..count]).await?,
            }
            rest = &rest[count.max(1)..];
        }
        match problem.as_ref().or_else(|| self.known.values().find_map(|known| known.problem.as_ref())) {
            Some(problem) => {
                let remedy = "correct that, or take the file out; the other files are sent meanwhile";
                health.report(
                    "file-unsent",
                    &format!("has something that it cannot send: {problem}"),
                    remedy,
                );
            }
            None => health.works(),
        }
        if ready.is_empty() {
            let now = Instant::now();
            let due = self.known.values().map(|known| known.due).filter(|&due| due > began).min();
            let wait = due.map_or(SCAN_EVERY, |due| (due - now).min(SCAN_EVERY));
            let (_, writers) = self.writers.as_ref().expect("the folder has just been looked at");
            let _ = timeout(wait, writers.changed()).await;
            // However many files wait, scanning takes only a part of the time.
            sleep_until(now + BETWEEN_SCANS.max(2 * scanning)).await;
        }
        Ok(())
    }

    /// Scans the folder. Returns the files that are ready, in order, and why a part of it could not be read.
    async fn look(&mut self) -> io::Result<(Vec<Found>, Option<String>)> {
        let (configured, site, watched) = (self.configured.clone(), self.site.clone(), self.writers.take());
        let (root, writers, scanned) = blocking(move || {
            let root = configured.canonicalize()?;
            // A folder that has been replaced or mounted over needs a new watch.
            let identity = root.metadata().map(|folder| (folder.dev(), folder.ino()))?;
            let writers = watched.filter(|(old, _)| *old == identity);
            let writers = writers.unwrap_or_else(|| (identity, Writers::watch(&root)));
            scan(&root, &site).map(|scanned| (root, writers, scanned))
        })
        .await?;
        let (now, mut files, mut old) = (Instant::now(), scanned.files, std::mem::take(&mut self.known));
        let (_, watch) = &writers;
        for file @ Found { version, path } in &files {
            let new = || Known { version: *version, due: now + self.settle, problem: None, is_sent: false };
            let mut known = old.remove(path).filter(|it| it.version == *version).unwrap_or_else(new);
            // Events may lag behind the scan, and the close of this file may be among those still to come.
            known.due = watch.last_event(file).map_or(known.due, |at| known.due.max(at + self.settle));
            self.known.insert(path.clone(), known);
        }
        watch.sort(&mut files);
        files.retain(|file| self.known[&file.path].problem.is_none() || self.known[&file.path].due <= now);
        // A file waits for those that came before it to settle, but not for those that are still open after that.
        files.truncate(files.iter().take_while(|file| self.known[&file.path].due <= now).count());
        files.retain(|file| !watch.is_open(file));
        (self.root, self.writers) = (root.clone(), Some(writers));
        if !files.is_empty() {
            let open = blocking(move || open_for_writing(&root)).await;
            files.retain(|file| !open.contains(&file.path));
        }
        let (sent, ready): (Vec<_>, _) = files.into_iter().partition(|file| self.known[&file.path].is_sent);
        self.remove(sent).await;
        Ok((ready, scanned.problem))
    }

    async fn send_small(&mut self, client: &Client, files: &[Found]) -> Result<(), Outage> {
        let read = |file: Found| {
            let content = read_small(&file);
            (file, content)
        };
        let (files, mut contents) = (files.to_vec(), Vec::new());
        for (file, content) in blocking(move || Vec::from_iter(files.into_iter().map(read))).await {
            match content {
                Ok(content) => contents.extend(content.map(|content| (file, content))),
                Err(error) => self.pass_over(&file, &error),
            }
        }
        self.send(client, contents).await
    }

    async fn send_large(&mut self, client: &Client, file: &Found) -> Result<(), Outage> {
        let found = file.clone();
        let upload = async {
            let Some(open) = blocking(move || open(&found)).await.map_err(body::unreadable)? else {
                return Ok(None);
            };
            let source = tokio::io::BufReader::with_capacity(READ_BYTES, tokio::fs::File::from_std(open));
            body::take(client, source, Some(file.version.size)).await.map(Some)
        };
        let (uploaded, found) = (upload.await, file.clone());
        if !blocking(move || found.is_unchanged()).await {
            return Ok(());
        }
        match uploaded {
            Ok(None) => Ok(()),
            Ok(Some(body::Taken { content, upload: _held })) => {
                self.send(client, vec![(file.clone(), content)]).await
            }
            Err(error) if error.kind() == ErrorKind::Full && can_never_fit(client, file).await => {
                self.pass_over(file, &error);
                Ok(())
            }
            Err(error) => self.blame(file, &error),
        }
    }

    /// Hands the files to the agent in order, and removes those that it has stored.
    async fn send(&mut self, client: &Client, files: Vec<(Found, Content)>) -> Result<(), Outage> {
        let (mut found, mut contents, mut ids) = (Vec::new(), Vec::new(), HashMap::new());
        for (file, content) in files {
            let name = file.path.strip_prefix(&self.root).expect("a scan stays in its folder");
            let mut content = file_name::attach(content, name.as_os_str());
            content.event_time = modified(&file.version);
            ids.insert(content.headers.clone(), dedup_id(&file, &content));
            contents.push(content);
            found.push(file);
        }
        let sending = client.send_all(&self.to, stream::iter(contents));
        let mut count = 0;
        let sent = async {
            let mut stored = sending.dedup_by(move |content| ids[&content.headers].clone()).await?;
            while stored.try_next().await?.is_some() {
                count += 1;
            }
            Ok(())
        }
        .await;
        let unsent = found.split_off(count);
        self.remove(found).await;
        sent.or_else(|error| unsent.first().map_or(Ok(()), |file| self.blame(file, &error)))
    }

    /// A file that is itself at fault is passed over. Any other failure holds up all the files, so that they stay in order.
    fn blame(&mut self, file: &Found, error: &Error) -> Result<(), Outage> {
        if !matches!(error, Error::Source(_) | Error::Invalid(_)) && error.kind() != ErrorKind::TooLarge {
            return Err(Outage::down(error));
        }
        self.pass_over(file, error);
        Ok(())
    }

    fn pass_over(&mut self, file: &Found, error: &dyn std::error::Error) {
        if let Some(known) = self.known.get_mut(&file.path) {
            (known.due, known.problem) =
                (Instant::now() + PASSED_OVER_FOR, Some(format!("{:?}: {error}", file.path)));
        }
    }

    async fn remove(&mut self, files: Vec<Found>) {
        if files.is_empty() {
            return;
        }
        for (file, removed) in blocking(move || remove_all(files)).await {
            match removed {
                Ok(()) => drop(self.known.remove(&file.path)),
                Err(error) => {
                    self.known.entry(file.path.clone()).and_modify(|known| known.is_sent = true);
                    self.pass_over(
                        &file,
                        &io::Error::other(format!("it is sent, and cannot be removed: {error}")),
                    );
                }
            }
        }
    }
}

/// A large body may take nine tenths of a site's room.
async fn can_never_fit(client: &Client, file: &Found) -> bool {
    client.status().await.is_ok_and(|status| file.version.size > status.max_bytes / 10 * 9)
}

/// Opens a file, unless it has changed since the scan. One that could never be removed is not sent at all.
fn open(file: &Found) -> io::Result<Option<File>> {
    let Some(open) = file.open()? else { return Ok(None) };
    let may_remove = rustix::fs::access(folder_of(file), Access::WRITE_OK);
    may_remove
        .map_err(|error| io::Error::other(format!("the agent may not remove it once it is sent: {error}")))?;
    Ok(Some(open))
}

fn read_small(file: &Found) -> io::Result<Option<Content>> {
    let Some(open) = open(file)? else { return Ok(None) };
    let mut body = Vec::with_capacity(file.version.size as usize + 1);
    (&open).take(BODY as u64).read_to_end(&mut body)?;
    Ok((Version::of(&open.metadata()?) == file.version).then(|| Content::new(body)))
}

/// Removes the files that are still as they were sent. One that has changed meanwhile stays, and is sent anew.
fn remove_all(files: Vec<Found>) -> Vec<(Found, io::Result<()>)> {
    let folders = BTreeSet::from_iter(files.iter().map(|file| folder_of(file).to_owned()));
    let remove = |file: Found| {
        let removed = if file.is_unchanged() { fs::remove_file(&file.path) } else { Ok(()) };
        (file, removed)
    };
    let removed = files.into_iter().map(remove).collect();
    // A file that a power cut brings back is known by its dedup id, so a sync that fails does no harm.
    folders.iter().for_each(|folder| drop(File::open(folder).and_then(|folder| folder.sync_all())));
    removed
}

fn folder_of(file: &Found) -> &Path {
    file.path.parent().expect("a file is in a folder")
}

/// The time of a file's last write, if a message can hold it.
fn modified(version: &Version) -> Option<SystemTime> {
    let (seconds, nanoseconds) = version.modified;
    let time =
        SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds.try_into().ok()?, nanoseconds as u32))?;
    Content::default().with_event_time(time).check().ok().map(|()| time)
}

/// It leaves the inode out, since some file systems number their files anew at each mount.
fn dedup_id(file: &Found, content: &Content) -> String {
    let body = content.large.as_ref().map_or_else(|| blake3::hash(&content.body).into(), |large| large.hash);
    let (seconds, nanoseconds) = file.version.changed;
    let mut hasher = blake3::Hasher::new_keyed(&body);
    hasher.update(&seconds.to_le_bytes()).update(&nanoseconds.to_le_bytes());
    format!("file:{}", hasher.update(file.path.as_os_str().as_encoded_bytes()).finalize())
}
