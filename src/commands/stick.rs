//! `waypost export` and `import`: carrying parcels between sites in a file, such as on a USB stick.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde_json::json;
use waypost_mcl::{Client, Exported, Imported, SiteName};
use waypost_site::files;

use super::Target;
use super::report::Report;
use crate::exit::Exit;
use crate::terminal::{bytes_bar, say};

const EXAMPLES: &str = "\
Examples:
  waypost export --for hq /media/stick/for-hq
  waypost import /media/stick/for-hq    # at hq";

/// Export the messages that are waiting for another site to a file, to be carried there by hand
///
/// The file is a copy, encrypted for that site. This site deletes each message when its receipt comes back, either in a
/// file or over a link.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Export {
    /// The site that will import the file; messages routed through that site are included
    #[arg(long = "for", value_name = "SITE")]
    site: SiteName,
    /// The file to write, which must not exist yet
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

impl Export {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let Self { site, file, report } = self;
        let cannot = || format!("cannot write {file:?}");
        ensure!(file.symlink_metadata().is_err(), "{file:?} exists; delete it, or give another name");
        let draft = tempfile::NamedTempFile::new_in(files::parent(&file)).with_context(cannot)?;
        let sink = tokio::fs::File::from_std(draft.as_file().try_clone().with_context(cannot)?);
        let sink = bytes_bar("writing", None).wrap_async_write(sink);
        let Exported { parcels, open_to_all, .. } =
            report.ask(target, |client: &Client| client.export(&site, sink)).await?;
        // A user on another machine must be able to read the file. Its content is encrypted.
        let _ = draft.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644));
        draft.as_file().sync_all().with_context(cannot)?;
        // Existence was checked above, because a stick's file system may not support an exclusive rename.
        draft.persist(&file).with_context(cannot)?;
        files::sync_name(&file).with_context(cannot)?;
        if open_to_all {
            say(format!(
                "warning: this site does not know the key of \"{site}\", so the file has no messages for that site; \
                 import a file from \"{site}\", and then export again"
            ));
        }
        let text = || format!("Exported {parcels} parcels and receipts for {site}.");
        report.show(&json!({ "for": site, "parcels": parcels }), text).await
    }
}

/// Import a file that another site exported for this one; importing it twice is harmless
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Import {
    /// A file from `waypost export`
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

impl Import {
    pub(crate) async fn run(self, target: &Target) -> anyhow::Result<()> {
        let Self { file, report } = self;
        let source = File::open(&file).with_context(|| format!("cannot read {file:?}"))?;
        let bar = bytes_bar("reading", source.metadata().ok().map(|it| it.len()).filter(|&size| size > 0));
        let source = bar.wrap_async_read(tokio::fs::File::from_std(source));
        let imported = report.ask(target, |client: &Client| client.import(source)).await?;
        let Imported { from, parcels, no_room, damaged, .. } = &imported;
        report.show(&imported, || format!("Imported {parcels} parcels and receipts from {from}.")).await?;
        ensure!(
            !damaged,
            "{file:?} is damaged, and the rest of it was imported; {from} still has every message, so export again"
        );
        if *no_room > 0 {
            let why = format!(
                "there was no space for {no_room} parcels; import the file again when the queues have drained"
            );
            return Err(Exit::Failed.because(why));
        }
        Ok(())
    }
}
