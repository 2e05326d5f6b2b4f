//! The sending end of the folder door: each finished file becomes a message, and is removed once the agent has stored
//! that message.
//!
//! A file's dedup id is derived from its path, its ctime and its content. So a file that a crash leaves behind is sent
//! again with the same id, and the agent does not store it twice.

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

/// The time between scans when there are no events. A network file system produces none.
const SCAN_EVERY: Duration = Duration::from_secs(2);

/// The least time between scans, so that a burst of files is taken in batches.
const BETWEEN_SCANS: Duration = Duration::from_millis(50);

/// How long a file that could not be sent is skipped, unless it changes.
const SKIP_FOR: Duration = Duration::from_secs(60);

/// The most bytes in a batch of small files.
const BATCH_BYTES: u64 = 8 << 20;

/// The bytes that are read from a large file at a time.
const READ_BYTES: usize = 1 << 20;

/// The state of a file that is still in the folder.
struct FileState {
    version: Version,
    /// When the file may be sent, if it does not change again.
    due: Instant,
    /// Why the last try at sending or removing the file failed.
    problem: Option<String>,
    /// Whether the file has been sent, and only its removal has failed.
    is_sent: bool,
}

pub(super) struct Sender {
    /// The watched folder as the config names it. `root` is the same with symbolic links resolved.
    configured: PathBuf,
    root: PathBuf,
    site: PathBuf,
    to: Recipients,
    settle: Duration,
    known: HashMap<PathBuf, FileState>,
    /// The device and inode of the watched folder, and the watch on it.
    writers: Option<((u64, u64), Writers)>,
}

impl Sender {
    pub(super) fn service(folder: PathBuf, site: PathBuf, to: Recipients, settle: Duration) -> Service {
        let (root, known) = (folder.clone(), HashMap::new());
        let mut sender = Self { configured: folder, root, site, to, settle, known, writers: None };
        // The sender is safe against crashes, so it can be cancelled at any point.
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
            self.find_ready().await.map_err(|error| Outage::down(format!("it cannot be read: {error}")))?;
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
                let remedy = "fix that, or move the file out of the folder; other files are still being sent";
                health.report("file-unsent", &format!("has a file that it cannot send: {problem}"), remedy);
            }
            None => health.clear(),
        }
        if ready.is_empty() {
            let now = Instant::now();
            let due = self.known.values().map(|known| known.due).filter(|&due| due > began).min();
            let wait = due.map_or(SCAN_EVERY, |due| (due - now).min(SCAN_EVERY));
            let (_, writers) = self.writers.as_ref().expect("the scan has just set up the watch");
            let _ = timeout(wait, writers.changed()).await;
            // Sleeping for twice as long as the scan took keeps a large folder from using a whole core.
            sleep_until(now + BETWEEN_SCANS.max(2 * scanning)).await;
        }
        Ok(())
    }

    /// Scans the folder. Returns the files that are ready, in order, and the error from any subfolder that could not be
    /// read.
    async fn find_ready(&mut self) -> io::Result<(Vec<Found>, Option<String>)> {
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
            let new =
                || FileState { version: *version, due: now + self.settle, problem: None, is_sent: false };
            let mut known = old.remove(path).filter(|it| it.version == *version).unwrap_or_else(new);
            // Events can lag behind the scan, so the event that closes this file may not have arrived yet.
            known.due = watch.last_event(file).map_or(known.due, |at| known.due.max(at + self.settle));
            self.known.insert(path.clone(), known);
        }
        watch.sort(&mut files);
        files.retain(|file| self.known[&file.path].problem.is_none() || self.known[&file.path].due <= now);
        // To keep the order, a file waits for earlier files to settle. It does not wait for those that are still open
        // after that.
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
                Err(error) => self.skip(&file, &error),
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
            Ok(Some(body::PreparedBody { content, upload: _held })) => {
                self.send(client, vec![(file.clone(), content)]).await
            }
            Err(error) if error.kind() == ErrorKind::Full && can_never_fit(client, file).await => {
                self.skip(file, &error);
                Ok(())
            }
            Err(error) => self.skip_or_block(file, &error),
        }
    }

    /// Submits the files to the agent in order, and removes those that the agent has stored.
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
        sent.or_else(|error| unsent.first().map_or(Ok(()), |file| self.skip_or_block(file, &error)))
    }

    /// Handles a failure to send. If the file itself is at fault, it is skipped. Any other failure is an outage that
    /// blocks all files, so that they stay in order.
    fn skip_or_block(&mut self, file: &Found, error: &Error) -> Result<(), Outage> {
        if !matches!(error, Error::Source(_) | Error::Invalid(_)) && error.kind() != ErrorKind::TooLarge {
            return Err(Outage::down(error));
        }
        self.skip(file, error);
        Ok(())
    }

    fn skip(&mut self, file: &Found, error: &dyn std::error::Error) {
        if let Some(known) = self.known.get_mut(&file.path) {
            (known.due, known.problem) =
                (Instant::now() + SKIP_FOR, Some(format!("{:?}: {error}", file.path)));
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
                    self.skip(
                        &file,
                        &io::Error::other(format!("it was sent, but cannot be removed: {error}")),
                    );
                }
            }
        }
    }
}

/// Whether the file is too large for the site even when that is empty. A large body may use nine tenths of `max_bytes`.
async fn can_never_fit(client: &Client, file: &Found) -> bool {
    client.status().await.is_ok_and(|status| file.version.size > status.max_bytes / 10 * 9)
}

/// Opens a file, unless it has changed since the scan. Fails for a file that could not be removed after sending.
fn open(file: &Found) -> io::Result<Option<File>> {
    let Some(open) = file.open()? else { return Ok(None) };
    let may_remove = rustix::fs::access(folder_of(file), Access::WRITE_OK);
    may_remove.map_err(|error| {
        io::Error::other(format!("the agent lacks permission to remove it after sending: {error}"))
    })?;
    Ok(Some(open))
}

fn read_small(file: &Found) -> io::Result<Option<Content>> {
    let Some(open) = open(file)? else { return Ok(None) };
    let mut body = Vec::with_capacity(file.version.size as usize + 1);
    (&open).take(BODY as u64).read_to_end(&mut body)?;
    Ok((Version::of(&open.metadata()?) == file.version).then(|| Content::new(body)))
}

/// Removes the files that are unchanged since they were sent. A changed file stays, and is sent again as a new message.
fn remove_all(files: Vec<Found>) -> Vec<(Found, io::Result<()>)> {
    let folders = BTreeSet::from_iter(files.iter().map(|file| folder_of(file).to_owned()));
    let remove = |file: Found| {
        let removed = if file.is_unchanged() { fs::remove_file(&file.path) } else { Ok(()) };
        (file, removed)
    };
    let removed = files.into_iter().map(remove).collect();
    // A failed sync is harmless: a file that reappears after a power cut is recognised by its dedup id.
    folders.iter().for_each(|folder| drop(File::open(folder).and_then(|folder| folder.sync_all())));
    removed
}

fn folder_of(file: &Found) -> &Path {
    file.path.parent().expect("a file is in a folder")
}

/// The file's modification time, if it is valid as a message's event time.
fn modified(version: &Version) -> Option<SystemTime> {
    let (seconds, nanoseconds) = version.modified;
    let time =
        SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds.try_into().ok()?, nanoseconds as u32))?;
    Content::default().with_event_time(time).check().ok().map(|()| time)
}

/// The dedup id of a file. The inode is left out, since some file systems renumber their files at each mount.
fn dedup_id(file: &Found, content: &Content) -> String {
    let body = content.large.as_ref().map_or_else(|| blake3::hash(&content.body).into(), |large| large.hash);
    let (seconds, nanoseconds) = file.version.changed;
    let mut hasher = blake3::Hasher::new_keyed(&body);
    hasher.update(&seconds.to_le_bytes()).update(&nanoseconds.to_le_bytes());
    format!("file:{}", hasher.update(file.path.as_os_str().as_encoded_bytes()).finalize())
}
