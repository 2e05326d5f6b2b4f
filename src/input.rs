//! The bodies and headers that a user gives a command.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncRead;
use tokio_util::codec::FramedRead;
use waypost_doors::lines::Lines;
use waypost_doors::words::header;
use waypost_mcl::limits::BODY;
use waypost_mcl::{Client, Content};

use crate::exit::Exit;
use crate::terminal::{bytes_bar, say};
use waypost_doors::file_name;

#[derive(clap::Args)]
pub(crate) struct Input {
    /// The body, taken exactly [default: all of stdin]
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    /// Send this file, of any size, with its name in the header "filename"; it is copied before the id prints
    #[arg(long, value_name = "PATH", conflicts_with = "body")]
    file: Option<PathBuf>,
    /// Add a header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = header)]
    headers: Vec<(String, String)>,
    /// Accept an empty body, which is otherwise taken for a mistake
    #[arg(long)]
    allow_empty: bool,
}

impl Input {
    /// Checks what can be checked before anything is read.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        self.content(Vec::new()).check().map_err(|invalid| Exit::Usage.because(invalid))
    }

    fn content(&self, body: impl Into<bytes::Bytes>) -> Content {
        let mut content = Content::new(body);
        content.headers.clone_from(&self.headers);
        content
    }

    /// The one message that the argument, the file or stdin holds. What is large is copied to the agent.
    pub(crate) async fn whole(&self, client: &Client, timeout: Option<Duration>) -> anyhow::Result<Content> {
        let mut content = match (&self.body, &self.file) {
            (Some(body), _) => Content::new(body.clone().into_vec()),
            (_, Some(path)) => {
                from_file(client, path, timeout).await.with_context(|| format!("cannot send {path:?}"))?
            }
            _ => from_stdin(client, timeout).await?,
        };
        ensure!(
            self.allow_empty || self.file.is_some() || content.full_size() > 0,
            "the body is empty; give one as an argument or on stdin, or pass --allow-empty"
        );
        content.headers.clone_from(&self.headers);
        Ok(self.file.as_deref().and_then(Path::file_name).into_iter().fold(content, file_name::attach))
    }

    /// A message for each line of stdin, as the lines come.
    pub(crate) fn lines(&self) -> impl Stream<Item = anyhow::Result<Content>> {
        FramedRead::new(stdin(), Lines::new(self.allow_empty)).map_ok(|line| self.content(line)).err_into()
    }
}

async fn from_file(client: &Client, path: &Path, timeout: Option<Duration>) -> anyhow::Result<Content> {
    let file = tokio::fs::File::open(path).await?;
    let metadata = file.metadata().await?;
    ensure!(!metadata.is_dir(), "it is a folder; pack it first, with tar for one");
    // Pipes, and the files of /proc, do not know their size.
    let size = Some(metadata.len()).filter(|&size| metadata.is_file() && size > BODY as u64);
    let original = Original::of(file.try_clone().await?.into_std().await)?;
    upload(client, file, size, original, timeout).await
}

async fn from_stdin(client: &Client, timeout: Option<Duration>) -> anyhow::Result<Content> {
    let read = async {
        let original = Original::of(std::io::stdin().as_fd().try_clone_to_owned()?.into())?;
        upload(client, stdin(), None, original, timeout).await
    };
    read.await.context("cannot send stdin")
}

async fn upload(
    client: &Client,
    source: impl AsyncRead + Send + Unpin + 'static,
    size: Option<u64>,
    original: Option<Original>,
    timeout: Option<Duration>,
) -> anyhow::Result<Content> {
    let source = bytes_bar("copying", size).wrap_async_read(source);
    let (content, upload) = client.upload_for_now(source, size).timeout(timeout).await?;
    if let Some(original) = original {
        let copy = content.clone();
        let is_intact = tokio::task::spawn_blocking(move || original.still_holds(&copy)).await??;
        ensure!(
            is_intact,
            "it changed while it was read, so nothing was sent; send it again once it is complete"
        );
    }
    upload.keep();
    Ok(content)
}

/// A regular file that is about to be read. Another program may write to it meanwhile.
struct Original {
    file: File,
    start: u64,
    before: Metadata,
}

impl Original {
    fn of(mut file: File) -> std::io::Result<Option<Self>> {
        let before = file.metadata()?;
        Ok(if before.is_file() { Some(Self { start: file.stream_position()?, file, before }) } else { None })
    }

    /// Whether the bytes that were read are those of one version of the file. A file that only grows passes.
    ///
    /// The file is read again, because its time of change is coarse, can be set back, and misses writes through a mapping.
    fn still_holds(mut self, copy: &Content) -> std::io::Result<bool> {
        let size = copy.large.as_ref().map_or(copy.body.len() as u64, |large| large.size);
        let after = self.file.metadata()?;
        if after.len() < self.before.len() {
            return Ok(false);
        }
        if after.len() == self.before.len() {
            if after.modified()? != self.before.modified()? {
                return Ok(false);
            }
            // The files of /proc and /sys state a size that is not theirs, and differ each time that they are read.
            if self.start + size != after.len() {
                return Ok(true);
            }
        }
        self.file.seek(SeekFrom::Start(self.start))?;
        let again = blake3::Hasher::new().update_reader(self.file.take(size))?.finalize();
        Ok(again == copy.large.as_ref().map_or_else(|| blake3::hash(&copy.body), |large| large.hash.into()))
    }
}

fn stdin() -> tokio::io::Stdin {
    if std::io::stdin().is_terminal() {
        say("reading from the terminal; end with Ctrl-D");
    }
    tokio::io::stdin()
}
