//! `waypost store`: moves a site's store into PostgreSQL or back into its folder, and changes its config to match.

use std::path::Path;

use anyhow::{Context, bail};
use bytesize::ByteSize;
use toml_edit::DocumentMut;
use waypost_agent::driver::{move_to_disk, move_to_postgres, prepare_move_to_postgres};
use waypost_config::{CONFIG_BYTES, Config, PostgresUrl, text};
use waypost_site::postgres::Database;
use waypost_site::{Site, files};

use crate::exit::Exit;
use crate::terminal::say;

/// Move this site's store into PostgreSQL, or back into the site's folder
///
/// Stop the site's agent first, on every machine. Both commands change waypost.toml to match. If one is interrupted, the
/// agent does not start until it has been run again.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  waypost store to-postgres postgresql://waypost@db.example.com/waypost
  waypost store to-disk")]
pub(crate) struct Store {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Move the store from the site's folder into a database, so that other machines can stand by
    #[command(after_help = "\
Examples:
  waypost store to-postgres postgresql://waypost@db.example.com/waypost
  waypost store to-postgres      if waypost.toml has [store] already")]
    ToPostgres {
        /// The database; to keep a password off the command line, write `[store]` in waypost.toml instead
        url: Option<String>,
    },
    /// Move the store from its database into this machine's folder; the site's other machines then refuse to start
    #[command(after_help = "Examples:\n  waypost store to-disk")]
    ToDisk,
}

impl Store {
    pub(crate) async fn run(self, dir: &Path) -> anyhow::Result<()> {
        let site = Site::open(dir)?;
        let _lock = site.lock().await?;
        match self.action {
            Action::ToPostgres { url } => to_postgres(&site, url).await,
            Action::ToDisk => to_disk(&site).await,
        }
    }
}

async fn to_postgres(site: &Site, text: Option<String>) -> anyhow::Result<()> {
    let url =
        text.as_deref().map(str::parse::<PostgresUrl>).transpose().map_err(|why| Exit::Usage.because(why))?;
    let database = match (site.store_database()?, &site.config().store) {
        (_, Some(store)) if url.is_some() && store.postgres != url => {
            bail!("waypost.toml names another database in [store]; leave the URL out, or correct that table")
        }
        (Some(database), _) if !site.store_path().exists() => {
            bail!("the site's store is already in {database}")
        }
        (Some(database), _) => database,
        (None, _) if url.is_none() => return Err(Exit::Usage.because("give the database's URL")),
        (None, _) => Database::new(site.dir(), url.as_ref(), None)?,
    };
    let cannot = || format!("cannot move the store to {database}");
    prepare_move_to_postgres(site, &database).await.with_context(cannot)?;
    if let (None, Some(text)) = (&site.config().store, text) {
        let store = toml_edit::Table::from_iter([("postgres", text)]);
        edit_config(site, |config| drop(config.insert("store", store.into())))?;
    }
    let size = ByteSize(move_to_postgres(site, &database).await.with_context(cannot)?);
    say(format!("The store ({size}) is now in {database}. Start the site with `waypost agent`."));
    Ok(())
}

async fn to_disk(site: &Site) -> anyhow::Result<()> {
    let database = site
        .store_database()?
        .context("waypost.toml has no [store] table, so it names no database to move from")?;
    let size = move_to_disk(site, &database)
        .await
        .with_context(|| format!("cannot move the store from {database}"))?;
    edit_config(site, |config| config.retain(|key, _| !key.eq_ignore_ascii_case("store")))?;
    say(format!(
        "The store ({}) is now in {:?}. Start the site with `waypost agent`.",
        ByteSize(size),
        site.dir()
    ));
    Ok(())
}

/// Changes the site's config, and keeps its comments and its layout.
fn edit_config(site: &Site, edit: impl FnOnce(&mut DocumentMut)) -> anyhow::Result<()> {
    let path = site.dir().join(files::CONFIG).canonicalize()?;
    let change = || -> anyhow::Result<()> {
        let mut config: DocumentMut =
            text::read(&path, CONFIG_BYTES)?.parse().ok().context("it is not plain TOML")?;
        edit(&mut config);
        let text = config.to_string();
        Config::parse(&text)?;
        Ok(files::replace(&path, text.as_bytes())?)
    };
    change().with_context(|| format!("cannot change {path:?}; add or remove its [store] table yourself"))
}
