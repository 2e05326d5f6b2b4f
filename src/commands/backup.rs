//! `backup` and `restore`: a whole site in one file.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use serde_json::{Value, json};
use waypost_agent::backup::{self, Contents};
use waypost_mcl::{Client, Error};
use waypost_site::Site;
use waypost_site::restored::{LOST, Revived};

use super::connection::Wait;
use crate::terminal::{Interrupt, print_line, say};

/// Write the whole site to one file, whether or not its agent runs
///
/// The file holds the site's keys, its config, the other files of its folder, and its messages as they were at one
/// moment. Traffic goes on meanwhile. Keep the file secret: whoever has it can be this site.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost backup /mnt/backups/shop-monday.backup")]
pub(crate) struct Backup {
    /// Where to write it. It must not exist
    file: PathBuf,
    /// Print what it holds as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    wait: Wait,
}

impl Backup {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let written = Interrupt::catch()?.unless(self.write(dir)).await;
        let contents = written.context("interrupted; no backup was written")??;
        if contents.has_mesh_key() {
            say("warning: the backup holds mesh.key, so whoever has it can be any site of the mesh");
        }
        show(&format!("wrote {}", self.file.display()), &contents, self.json.then(|| json!(contents))).await
    }

    async fn write(&self, dir: &Path) -> anyhow::Result<Contents> {
        let mut backup = backup::Backup::start(dir, &self.file).await?;
        match Client::connect(dir).timeout(self.wait.timeout).await {
            Ok(agent) => {
                for number in 0.. {
                    let page = agent.backup_page(number).timeout(self.wait.timeout).await?;
                    if page.is_empty() {
                        break;
                    }
                    backup.add_page(page).await?;
                }
            }
            Err(Error::NoAgent { .. }) => backup.add_store().await?,
            Err(error) => return Err(error.into()),
        }
        Ok(backup.finish().await?)
    }
}

/// Make a site's folder from a backup
///
/// The folder must hold no site, and the site must not run anywhere else. A file that is damaged or cut short is
/// refused, and leaves nothing behind. Messages that were consumed after the backup was made come again, and those
/// that were accepted after it are gone unless they had left. The tokens of the backup are valid again, and are listed.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost restore /mnt/backups/shop-monday.backup")]
pub(crate) struct Restore {
    /// A file from `waypost backup`
    file: PathBuf,
    /// Print what it held as JSON
    #[arg(long)]
    json: bool,
}

impl Restore {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let restored = Interrupt::catch()?.unless(backup::restore(dir, &self.file)).await;
        let contents = restored.context("interrupted; nothing was restored")??;
        if let Err(error) = Site::open(dir) {
            say(format!("warning: the agent will not start until this is mended: {error}"));
        }
        say(format!("warning: {LOST}"));
        let tokens = Revived::of(dir).unwrap_or_default();
        if let Some(problem) = tokens.problem(usize::MAX) {
            say(format!(
                "warning: {problem}\n  to do, before the agent starts: {}",
                tokens.remedies().join("; ")
            ));
        }
        let mut for_scripts = json!(contents);
        for_scripts["tokens"] = tokens.names().into();
        show(&format!("restored {}", dir.display()), &contents, self.json.then_some(for_scripts)).await
    }
}

async fn show(what: &str, contents: &Contents, json: Option<Value>) -> anyhow::Result<()> {
    let (files, store) = (contents.files.join(", "), ByteSize(contents.store_bytes));
    let line =
        json.map_or_else(|| format!("{what}: {files}, and a store of {store}"), |json| json.to_string());
    Ok(print_line(line).await?)
}
