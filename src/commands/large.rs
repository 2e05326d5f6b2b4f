//! Output of message bodies that may be too large for memory: streaming them to stdout or a file, with a progress bar.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::future::pending;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use indicatif::ProgressBar;
use tempfile::{NamedTempFile, PersistError};
use waypost_doors::{body, file_name};
use waypost_mcl::{Client, Content, Delivery};

use crate::terminal::{bytes_bar, print};

/// How often a progress bar asks the agent how much of a body has been transferred.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

fn bar(what: &'static str, content: &Content) -> ProgressBar {
    content.large.as_ref().map_or_else(ProgressBar::hidden, |large| bytes_bar(what, Some(large.size)))
}

/// Streams a body of any size to stdout.
pub(super) async fn print_body(client: &Client, content: &Content) -> anyhow::Result<()> {
    let bar = if io::stdout().is_terminal() { ProgressBar::hidden() } else { bar("printing", content) };
    let mut pieces = client.download(content);
    while let Some(piece) = pieces.try_next().await? {
        bar.inc(piece.len() as u64);
        print(piece).await?;
    }
    Ok(())
}

/// Prints `object` as a line of JSON. A large body is not in `object`, so it is streamed into a last field, in base64.
pub(super) async fn print_json(
    client: &Client,
    mut object: Vec<u8>,
    content: &Content,
) -> anyhow::Result<()> {
    if content.large.is_some() {
        object.pop();
        print([&object[..], br#","body":""#].concat()).await?;
        let (mut pieces, mut rest) = (client.download(content), Vec::new());
        while let Some(piece) = pieces.try_next().await? {
            rest.extend_from_slice(&piece);
            let whole = rest.len() - rest.len() % 3;
            print(BASE64_STANDARD.encode(rest.drain(..whole))).await?;
        }
        object = format!("{}\"}}", BASE64_STANDARD.encode(rest)).into();
    }
    object.push(b'\n');
    Ok(print(object).await?)
}

/// Writes a body to a new file in `dir`, durably, and returns its path.
pub(super) async fn save(delivery: &Delivery, dir: &Path) -> anyhow::Result<PathBuf> {
    let message = delivery.message();
    // The temporary name depends only on the message, so the next attempt removes any file that a crash leaves behind.
    let draft = format!(
        ".{}.{}.part",
        message.id,
        delivery.lease().to_string().split('.').next().unwrap_or_default()
    );
    let _ = fs::remove_file(dir.join(&draft));
    let mut builder = tempfile::Builder::new();
    builder.prefix(&draft).rand_bytes(0).permissions(Permissions::from_mode(0o666));
    let cannot = || format!("cannot save a file in {dir:?}");
    let mut draft = builder.tempfile_in(dir).with_context(cannot)?;

    let mut file = draft.as_file().try_clone().with_context(cannot)?;
    let (mut pieces, bar) = (delivery.download(), bar("saving", &message.content));
    while let Some(piece) = pieces.try_next().await? {
        bar.inc(piece.len() as u64);
        file = body::append(file, piece).await.with_context(cannot)?;
    }
    tokio::fs::File::from_std(file).sync_all().await.with_context(cannot)?;
    for name in file_name::choices(&message.content) {
        match rename_to_free_name(draft, dir, &name) {
            Err(refused) if file_name::is_refused(&refused.error) => draft = refused.file,
            named => return sync_name(named).with_context(cannot),
        }
    }
    sync_name(rename_to_free_name(draft, dir, message.id.to_string().as_ref())).with_context(cannot)
}

/// Renames a file to the first free name among `name.ext`, `name.1.ext`, `name.2.ext` and so on.
fn rename_to_free_name(mut draft: NamedTempFile, dir: &Path, name: &OsStr) -> Result<PathBuf, PersistError> {
    for number in 0_u64.. {
        let path = dir.join(file_name::numbered(name, number));
        match waypost_site::persist_new(draft, &path) {
            Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => draft = taken.file,
            named => return named.map(|_| path),
        }
    }
    unreachable!("no folder holds a file for every number")
}

fn sync_name(named: Result<PathBuf, PersistError>) -> io::Result<PathBuf> {
    let path = named?;
    waypost_site::files::sync_name(&path).map(|()| path)
}

/// Runs `work`. If stderr is a terminal, shows a progress bar meanwhile. `progress_of` returns the bytes done, and
/// the bytes in total.
pub(super) async fn with_progress<T>(
    what: &'static str,
    progress_of: impl AsyncFn() -> Option<(u64, u64)>,
    work: impl Future<Output = T>,
) -> T {
    let watch = async {
        let mut shown = None;
        while io::stderr().is_terminal() {
            tokio::time::sleep(POLL_INTERVAL).await;
            shown = progress_of().await.map(|(done, size)| {
                let bar = shown.take().unwrap_or_else(|| bytes_bar(what, Some(size)).with_position(done));
                bar.set_length(size);
                bar.set_position(done);
                bar
            });
        }
        pending::<Infallible>().await
    };
    tokio::select! {
        done = work => done,
        never = watch => match never {},
    }
}
