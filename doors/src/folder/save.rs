//! The receiving end of the folder door: each message becomes exactly one file, even across crashes.
//!
//! A message may be redelivered after its file was saved, and another program may have removed the file by then. So the
//! folder itself records each message's progress, in two hidden files, a draft and a marker:
//!
//! | Step | Draft | Marker | If the message is redelivered |
//! |---|---|---|---|
//! | 1. The body is written and synced | Exists | | Saving starts again. |
//! | 2. The marker is created and synced | Exists | Exists | Saving continues at step 3. |
//! | 3. The draft is renamed, and that is synced | | Exists | The message is only acknowledged. |
//! | 4. The acknowledgement is committed, and the marker is removed | | | This cannot happen. |

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use waypost_mcl::{Client, Content, Delivery, Error, MessageId, QueueName};

use super::DEPTH;
use super::placing::{Numbers, Placing};
use crate::body::{self, PreparedBody};
use crate::delivery::{Attempt, BatchHandler, Outage};
use crate::door::blocking;
use crate::file_name;

/// The prefix of the names of drafts and markers.
const HIDDEN: &str = ".waypost-";

/// How many drafts are written concurrently, so that their syncs share the file system's commits.
const DRAFTS_AT_ONCE: usize = 32;

/// The age at which a draft or marker is assumed to belong to a message that will never be redelivered.
const LEFT_OVER: Duration = Duration::from_secs(30 * 24 * 3600);

/// The names of the hidden files of one message.
#[derive(Clone)]
struct HiddenFiles {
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

    fn hidden_files(&self, id: &MessageId) -> HiddenFiles {
        let name = &blake3::hash(format!("{id} {}", self.queue).as_bytes()).to_hex()[..32];
        HiddenFiles { draft: format!("{HIDDEN}{name}.part"), marker: format!("{HIDDEN}{name}.saved") }
    }

    /// Step 1: writes the draft, unless the marker already exists. A failure removes the draft, to free its space.
    async fn draft(&self, delivery: &Delivery) -> Result<(), Error> {
        let (HiddenFiles { draft, marker }, content) =
            (self.hidden_files(&delivery.message().id), &delivery.message().content);
        let (draft, marker) = (self.root.join(draft), self.root.join(marker));
        let (path, Content { body, large, event_time, .. }) = (draft.clone(), content.clone());
        let is_small = large.is_none();
        let written = async {
            let begun = blocking(move || {
                if marker.try_exists()? {
                    return Ok(None);
                }
                let mut file = replace_file(&path)?;
                file.write_all(&body)?;
                if is_small { finish(&file, event_time).map(|()| None) } else { Ok(Some(file)) }
            });
            let Some(mut file) = begun.await.map_err(body::unreadable)? else { return Ok(()) };
            let mut pieces = delivery.download();
            while let Some(piece) = pieces.try_next().await? {
                file = body::append(file, piece).await.map_err(body::unreadable)?;
            }
            blocking(move || finish(&file, event_time)).await.map_err(body::unreadable)
        }
        .await;
        if written.is_err() {
            let marker = self.root.join(self.hidden_files(&delivery.message().id).marker);
            blocking(move || {
                if matches!(marker.try_exists(), Ok(false)) {
                    let _ = fs::remove_file(draft);
                }
            })
            .await;
        }
        written
    }

    /// Steps 2 and 3: creates the markers and renames the drafts, which must already be written.
    async fn publish(&self, batch: &[Delivery]) -> io::Result<()> {
        let files =
            Vec::from_iter(batch.iter().map(|it| (self.hidden_files(&it.message().id), paths_for(it))));
        let (root, numbers) = (self.root.clone(), self.numbers.clone());
        blocking(move || {
            let folder = File::open(&root)?;
            // A marker without a draft means that the file has been saved, so the drafts must be durable before the
            // markers.
            folder.sync_all()?;
            for (HiddenFiles { marker, .. }, _) in &files {
                match File::create_new(root.join(marker)) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                    _ => {}
                }
            }
            folder.sync_all()?;
            let mut numbers = numbers.lock().expect("a panic ends the door");
            let mut placing = Placing::new(folder, &mut numbers);
            for (HiddenFiles { draft, .. }, paths) in &files {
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
        // The batch ends before a large file, so that the small files do not wait for it.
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
            Error::Source(cause) if cause.kind() == io::ErrorKind::FileTooLarge => Attempt::Rejected(
                "the body is larger than the folder's file system allows for one file".into(),
            ),
            Error::Source(cause) => cannot_save(&cause),
            error => Attempt::Failed(error.to_string()),
        });
        (0..written).map(|_| Attempt::Done(PreparedBody::default())).chain(failure).collect()
    }

    async fn probe(&self) -> Result<(), Outage> {
        let root = self.root.clone();
        let opened = blocking(move || fs::read_dir(root).map(drop)).await;
        opened.map_err(|error| Outage::down(format!("no file can be saved: {error}")))
    }

    /// Step 4: removes the markers. A marker that is left behind is harmless, and [`sweep`] removes it eventually.
    async fn confirmed(&self, ids: Vec<MessageId>) {
        let markers = Vec::from_iter(ids.iter().map(|id| self.root.join(self.hidden_files(id).marker)));
        blocking(move || markers.into_iter().for_each(|marker| drop(fs::remove_file(marker)))).await;
    }
}

/// The paths to save a message under, best first. The last is the message's id, which every file system accepts.
fn paths_for(delivery: &Delivery) -> Vec<Vec<OsString>> {
    let message = delivery.message();
    let named = file_name::choices_with_folders(&message.content).filter(|parts| parts.len() <= DEPTH + 1);
    let origin = OsString::from(message.id.origin().as_str());
    named
        .chain([vec![message.id.to_string().into()]])
        .map(|parts| [vec![origin.clone()], parts].concat())
        .collect()
}

/// Creates a file, first removing anything that has its name, so that a write never follows a link.
fn replace_file(path: &Path) -> io::Result<File> {
    match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            fs::remove_file(path).and(File::create_new(path))
        }
        created => created,
    }
}

fn finish(file: &File, modified: Option<SystemTime>) -> io::Result<()> {
    // The file is saved even if the file system cannot store that time.
    let _ = modified.map(|time| file.set_modified(time));
    file.sync_all()
}

/// Removes old drafts and markers, left by messages that expired or were purged while they were being saved.
fn sweep(root: &Path) {
    use std::os::unix::fs::MetadataExt;

    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let is_old =
        |file: fs::Metadata| now.saturating_sub(Duration::from_secs(file.ctime().max(0) as u64)) > LEFT_OVER;
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let (is_ours, path) =
            (entry.file_name().as_encoded_bytes().starts_with(HIDDEN.as_bytes()), entry.path());
        if is_ours && entry.metadata().is_ok_and(is_old) {
            // The marker is removed first, because a marker without a draft means that the file has been saved.
            let _ = fs::remove_file(path.with_extension("saved"));
            let _ = fs::remove_file(path.with_extension("part"));
        }
    }
}
