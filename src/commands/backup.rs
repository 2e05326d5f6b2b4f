//! `waypost backup` and `restore`: copying a whole site to one file, and back. The file format belongs to
//! `waypost_agent::backup`.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use serde_json::{Value, json};
use waypost_agent::backup::{self, Contents};
use waypost_mcl::{Client, Error};
use waypost_site::Site;
use waypost_site::restored::{LOST, RESUME, describe_suspended, suspended_tokens};

use super::connection::Wait;
use crate::terminal::{Interrupt, print_line, say};

/// Back up the whole site to one file, whether or not its agent is running
///
/// The file holds the site's keys, its config, the other files in its folder, and a consistent snapshot of its
/// messages. Traffic continues during the backup. Keep the file secret: anyone who has it can impersonate this site.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost backup /mnt/backups/shop-monday.backup")]
pub(crate) struct Backup {
    /// The backup file to write, which must not exist yet
    file: PathBuf,
    /// Print a summary of the backup as JSON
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
            say(
                "warning: the backup holds mesh.key, so anyone who has the backup can impersonate any site of the mesh",
            );
        }
        if !contents.has_site_key() {
            say(
                "note: the site's key is not in the backup, and is needed to restore it; keep a copy elsewhere",
            );
        } else if !contents.has_mesh_key() {
            say(
                "note: the backup holds site.key, so anyone who has it can read its messages and act as this site",
            );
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

/// Restore a site's folder from a backup
///
/// The folder must not hold a site yet, and the site must not be running anywhere else. A damaged or truncated backup
/// is refused, and nothing is written. Messages that were consumed after the backup was made are delivered again.
/// Messages that were accepted after it are lost, unless they had already left the site. The backup's tokens are
/// suspended until you run `waypost token resume`.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost restore /mnt/backups/shop-monday.backup")]
pub(crate) struct Restore {
    /// A file from `waypost backup`
    file: PathBuf,
    /// Print a summary of the backup as JSON
    #[arg(long)]
    json: bool,
}

impl Restore {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let restored = Interrupt::catch()?.unless(backup::restore(dir, &self.file)).await;
        let contents = restored.context("interrupted; nothing was restored")??;
        if let Err(error) = Site::open_anyway(dir) {
            say(format!("warning: the agent will not start until this is fixed: {error}"));
        }
        say(format!("warning: {LOST}"));
        let tokens = suspended_tokens(dir)?;
        if let Some(suspended) = describe_suspended(&tokens, usize::MAX) {
            say(format!("warning: {suspended}\n  to do: {RESUME}"));
        }
        let mut for_scripts = json!(contents);
        for_scripts["tokens"] = tokens.into();
        show(&format!("restored {}", dir.display()), &contents, self.json.then_some(for_scripts)).await
    }
}

async fn show(what: &str, contents: &Contents, json: Option<Value>) -> anyhow::Result<()> {
    let (files, store) = (contents.files.join(", "), ByteSize(contents.store_bytes));
    let line =
        json.map_or_else(|| format!("{what}: {files}, and a store of {store}"), |json| json.to_string());
    Ok(print_line(line).await?)
}
