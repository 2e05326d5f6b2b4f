//! The receiving end: each message becomes one file, whatever crashes when.
//!
//! A message may be delivered again after its file has been saved, and by then another program may have taken that file
//! away. So the folder itself records how far each message has got, in two hidden files:
//!
//! | Step | Draft | Marker | If the message comes again |
//! |---|---|---|---|
//! | 1. The body is written and synced | There | | It starts over. |
//! | 2. The marker is made and synced | There | There | It goes on with step 3. |
//! | 3. The draft is renamed, and that is synced | | There | It is only acknowledged. |
//! | 4. The acknowledgement is committed, and the marker is removed | | | It does not come again. |

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::AsyncWriteExt;
use waypost_mcl::{Client, Content, Delivery, Error, MessageId, QueueName};

use super::DEPTH;
use super::placing::{Numbers, Placing};
use crate::body::{self, Taken};
use crate::delivery::{Attempt, BatchHandler, Outage};
use crate::door::blocking;
use crate::file_name;

/// What the names of drafts and markers start with.
const HIDDEN: &str = ".waypost-";

/// How many drafts are written at once. Their syncs then share the file system's commits.
const DRAFTS_AT_ONCE: usize = 32;

/// The age at which a draft or a marker is taken to be left over from a message that will not come again.
const LEFT_OVER: Duration = Duration::from_secs(30 * 24 * 3600);

/// The hidden files of one message.
#[derive(Clone)]
struct Record {
    draft: String,
    marker: String,
}

pub(super) struct Saver {
    root: PathBuf,
    queue: QueueName,
    numbers: Arc<Mutex<Numbers>>,
    has_swept: AtomicBool,
}

impl Saver {
    pub(super) fn new(root: PathBuf, queue: QueueName) -> Self {
        Self { root, queue, numbers: Arc::default(), has_swept: AtomicBool::new(false) }
    }

    fn record(&self, id: &MessageId) -> Record {
        let name = &blake3::hash(format!("{id} {}", self.queue).as_bytes()).to_hex()[..32];
        Record { draft: format!("{HIDDEN}{name}.part"), marker: format!("{HIDDEN}{name}.saved") }
    }

    /// Step 1, unless the message is past it. If it fails, no draft is left to take up room.
    async fn draft(&self, delivery: &Delivery) -> Result<(), Error> {
        let (Record { draft, marker }, content) =
            (self.record(&delivery.message().id), &delivery.message().content);
        let (draft, marker) = (self.root.join(draft), self.root.join(marker));
        let (path, Content { body, large, event_time, .. }) = (draft.clone(), content.clone());
        let is_small = large.is_none();
        let written = async {
            let begun = blocking(move || {
                if marker.try_exists()? {
                    return Ok(None);
                }
                let mut file = create_anew(&path)?;
                file.write_all(&body)?;
                if is_small { finish(&file, event_time).map(|()| None) } else { Ok(Some(file)) }
            });
            let Some(file) = begun.await.map_err(body::unreadable)? else { return Ok(()) };
            let (mut file, mut pieces) = (tokio::fs::File::from_std(file), delivery.download());
            while let Some(piece) = pieces.try_next().await? {
                file.write_all(&piece).await.map_err(body::unreadable)?;
            }
            file.flush().await.map_err(body::unreadable)?;
            let file = file.into_std().await;
            blocking(move || finish(&file, event_time)).await.map_err(body::unreadable)
        }
        .await;
        if written.is_err() {
            let marker = self.root.join(self.record(&delivery.message().id).marker);
            blocking(move || {
                marker.try_exists().is_ok_and(|is_there| !is_there).then(|| fs::remove_file(draft))
            })
            .await;
        }
        written
    }

    /// Steps 2 and 3, for messages whose drafts are written.
    async fn publish(&self, batch: &[Delivery]) -> io::Result<()> {
        let files = Vec::from_iter(batch.iter().map(|it| (self.record(&it.message().id), paths_for(it))));
        let (root, numbers) = (self.root.clone(), self.numbers.clone());
        blocking(move || {
            let folder = File::open(&root)?;
            // A marker without its draft would say that the file has been saved, so the drafts' names come first.
            folder.sync_all()?;
            for (Record { marker, .. }, _) in &files {
                match File::create_new(root.join(marker)) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
            folder.sync_all()?;
            let mut numbers = numbers.lock().expect("a panic ends the door");
            let mut placing = Placing::new(folder, &mut numbers);
            for (Record { draft, .. }, paths) in &files {
                if root.join(draft).try_exists()? {
                    placing.place(draft, paths)?;
                }
            }
            placing.sync()
        })
        .await
    }
}

impl BatchHandler for Saver {
    async fn attempt_batch(&self, _: &Client, batch: &[Delivery]) -> Vec<Attempt> {
        // The files before a large one do not wait for it.
        let small = batch.iter().take_while(|delivery| delivery.message().content.large.is_none()).count();
        let batch = &batch[..small.max(1)];
        let drafts = Vec::from_iter(batch.iter().map(|delivery| self.draft(delivery)));
        let drafts: Vec<_> = stream::iter(drafts).buffered(DRAFTS_AT_ONCE).collect().await;
        let written = drafts.iter().take_while(|draft| draft.is_ok()).count();
        let cannot_save =
            |error: &io::Error| Attempt::Outage(Outage::down(format!("no file can be saved: {error}")));
        if let Err(error) = self.publish(&batch[..written]).await {
            return vec![cannot_save(&error)];
        }
        if !self.has_swept.swap(true, Relaxed) {
            let root = self.root.clone();
            blocking(move || sweep(&root)).await;
        }
        let failure = drafts.into_iter().find_map(Result::err).map(|error| match error {
            Error::Source(cause) if cause.kind() == io::ErrorKind::FileTooLarge => {
                Attempt::Wrong("it is larger than a file of the folder's file system can be".into())
            }
            Error::Source(cause) => cannot_save(&cause),
            error => Attempt::Failed(error.to_string()),
        });
        (0..written).map(|_| Attempt::Done(Taken::default())).chain(failure).collect()
    }

    async fn probe(&self) -> Result<(), Outage> {
        let root = self.root.clone();
        let opened = blocking(move || fs::read_dir(root).map(drop)).await;
        opened.map_err(|error| Outage::down(format!("no file can be saved: {error}")))
    }

    /// Step 4. A marker that stays does no harm, and is swept away in the end.
    async fn confirmed(&self, ids: Vec<MessageId>) {
        let markers = Vec::from_iter(ids.iter().map(|id| self.root.join(self.record(id).marker)));
        blocking(move || markers.into_iter().for_each(|marker| drop(fs::remove_file(marker)))).await;
    }
}

/// The paths to save a message under, the best first. The last is one that every file system takes.
fn paths_for(delivery: &Delivery) -> Vec<Vec<OsString>> {
    let message = delivery.message();
    let named = file_name::choices_with_folders(&message.content).filter(|parts| parts.len() <= DEPTH + 1);
    let origin = OsString::from(message.id.origin().as_str());
    named
        .chain([vec![message.id.to_string().into()]])
        .map(|parts| [vec![origin.clone()], parts].concat())
        .collect()
}

/// Makes a new file in place of whatever has the name, so that no link is written through.
fn create_anew(path: &Path) -> io::Result<File> {
    match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::remove_file(path).and(File::create_new(path))
        }
        created => created,
    }
}

fn finish(file: &File, modified: Option<SystemTime>) -> io::Result<()> {
    // A file system that keeps no such time takes the file all the same.
    let _ = modified.map(|time| file.set_modified(time));
    file.sync_all()
}

/// Removes what is left of messages that expired or were purged half way.
fn sweep(root: &Path) {
    use std::os::unix::fs::MetadataExt;

    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let is_old =
        |file: fs::Metadata| now.saturating_sub(Duration::from_secs(file.ctime().max(0) as u64)) > LEFT_OVER;
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let (is_ours, path) =
            (entry.file_name().as_encoded_bytes().starts_with(HIDDEN.as_bytes()), entry.path());
        if is_ours && entry.metadata().is_ok_and(is_old) {
            // The marker goes first, for without its draft it would say that the file has been saved.
            let _ = fs::remove_file(path.with_extension("saved"));
            let _ = fs::remove_file(path.with_extension("part"));
        }
    }
}
