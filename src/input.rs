//! Reads the body and headers of a message from the command line, a file or stdin, for `send`, `publish`, `call` and
//! `reply`.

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
use waypost_doors::parse::header;
use waypost_mcl::limits::BODY;
use waypost_mcl::{Client, Content};

use crate::exit::Exit;
use crate::terminal::{bytes_bar, say};
use waypost_doors::file_name;

#[derive(clap::Args)]
pub(crate) struct Input {
    /// The message body, exactly as given [default: all of stdin]
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    /// Send this file, of any size, with its name in the header "filename"; the agent has its own copy once the id is
    /// printed
    #[arg(long, value_name = "PATH", conflicts_with = "body")]
    file: Option<PathBuf>,
    /// Add a header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = header)]
    headers: Vec<(String, String)>,
    /// Allow an empty body, which is otherwise refused as a likely mistake
    #[arg(long)]
    allow_empty: bool,
}

impl Input {
    /// Checks the headers, before any input is read.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        self.content(Vec::new()).check().map_err(|invalid| Exit::Usage.because(invalid))
    }

    fn content(&self, body: impl Into<bytes::Bytes>) -> Content {
        let mut content = Content::new(body);
        content.headers.clone_from(&self.headers);
        content
    }

    /// Reads one message from the argument, the file or stdin. A large body is uploaded to the agent.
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
        Ok(match self.file.as_deref().and_then(Path::file_name) {
            Some(name) => file_name::attach(content, name),
            None => content,
        })
    }

    /// Yields a message for each line of stdin, as soon as the line is read.
    pub(crate) fn lines(&self) -> impl Stream<Item = anyhow::Result<Content>> {
        FramedRead::new(stdin(), Lines::new(self.allow_empty)).map_ok(|line| self.content(line)).err_into()
    }
}

async fn from_file(client: &Client, path: &Path, timeout: Option<Duration>) -> anyhow::Result<Content> {
    let file = tokio::fs::File::open(path).await?;
    let metadata = file.metadata().await?;
    ensure!(!metadata.is_dir(), "it is a folder; pack it into one file first, for example with tar");
    // Pipes and the files in /proc do not report a true size.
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
    let (content, upload) = client.upload_with_guard(source, size).timeout(timeout).await?;
    if let Some(original) = original {
        let copy = content.clone();
        let is_intact = tokio::task::spawn_blocking(move || original.matches(&copy)).await??;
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

    /// Whether `copy` is a consistent snapshot of the file. A file that was only appended to passes.
    ///
    /// The file is read again, because its modification time is coarse, can be set back, and misses writes through a
    /// memory mapping.
    fn matches(mut self, copy: &Content) -> std::io::Result<bool> {
        let size = copy.body_size();
        let after = self.file.metadata()?;
        if after.len() < self.before.len() {
            return Ok(false);
        }
        if after.len() == self.before.len() {
            if after.modified()? != self.before.modified()? {
                return Ok(false);
            }
            // Files in /proc and /sys report a false size, and differ on every read, so they cannot be checked.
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
