//! The bodies and headers that a user gives a command.

mod lines;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, ensure};
use futures_util::{Stream, TryStreamExt};
use tokio::io::AsyncReadExt;
use tokio_util::codec::FramedRead;
use waypost_mcl::Content;
use waypost_mcl::limits::BODY;

use self::lines::Lines;
use crate::exit::Exit;
use crate::terminal::say;

#[derive(clap::Args)]
pub(crate) struct Input {
    /// The body, taken exactly [default: all of stdin]
    #[arg(allow_negative_numbers = true)]
    body: Option<OsString>,
    /// Add a header; may be repeated
    #[arg(long = "header", value_name = "NAME=VALUE", value_parser = header)]
    headers: Vec<(String, String)>,
    /// Accept an empty body, which is otherwise taken for a mistake
    #[arg(long)]
    allow_empty: bool,
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("a header reads NAME=VALUE, such as unit=celsius")?;
    Ok((name.to_owned(), value.to_owned()))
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

    /// The one message that the argument or stdin holds.
    pub(crate) async fn whole(&self) -> anyhow::Result<Content> {
        let body = match &self.body {
            Some(body) => body.clone().into_vec(),
            None => {
                let mut body = Vec::new();
                stdin().take(BODY as u64 + 1).read_to_end(&mut body).await.context("cannot read stdin")?;
                body
            }
        };
        ensure!(
            body.len() <= BODY,
            "the body is over the limit of {BODY} bytes; split it into several messages"
        );
        ensure!(
            self.allow_empty || !body.is_empty(),
            "the body is empty; give one as an argument or on stdin, or pass --allow-empty"
        );
        Ok(self.content(body))
    }

    /// A message for each line of stdin, as the lines come.
    pub(crate) fn lines(&self) -> impl Stream<Item = anyhow::Result<Content>> {
        FramedRead::new(stdin(), Lines::new(self.allow_empty)).map_ok(|line| self.content(line)).err_into()
    }
}

fn stdin() -> tokio::io::Stdin {
    if std::io::stdin().is_terminal() {
        say("reading from the terminal; end with Ctrl-D");
    }
    tokio::io::stdin()
}
