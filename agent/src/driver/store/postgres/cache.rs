//! This machine's copy of the store: an ordinary store on disk, with one more row that says how far it has replayed the log.
//!
//! Only entries that the database has committed are put in it. It may be lost or damaged at any time, and is then rebuilt.
//! Every function here blocks on the disk.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use waypost_core::{StoreError, Tables, WriteBatch};
use waypost_mcl::wire;
use waypost_site::files;

use super::log::{Header, Writes};
use crate::driver::store::overlay::PAST_CORE_KEYS;
use crate::driver::store::view::SharedView;
use crate::driver::store::writer::Writer;
use crate::driver::store::{Dump, Volume};

const ROLLED_BACK: &str = "\
The store's database has gone back in time.

This machine had seen commits that the database no longer has. The database was restored from a backup, a replica that
was not synchronous was promoted, or the URL leads to another database than before.

The site carries on from what the database has. What it had accepted since then is gone, unless it had already left for
another site. What was consumed since then is delivered again. `waypost losses list` shows what other sites know to be
lost, once they have been met.

This machine's newer copy of the store is kept in the folder store.newer.N with the highest number. To read its messages, put its two files in a
copy of the site's folder, remove [store], `listen` and every [[peer]] and door from that copy's waypost.toml, and run an
agent there.

`waypost doctor` reports this until this file is deleted. Delete that folder too when you are done.
";

/// The entries that a cache has replayed.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) first: i64,
    pub(super) last: Header,
}

impl Position {
    /// Whether the cache has every row. One that is being rebuilt has them only once it has replayed all the copies.
    pub(super) fn is_whole(self) -> bool {
        self.first <= self.last.base
    }
}

pub(super) struct Cache {
    writer: Writer,
    /// This is `None` for an empty cache.
    pub(super) position: Option<Position>,
}

impl Cache {
    /// Opens the cache of the site in `dir`. If that is missing or damaged, an empty one takes its place.
    pub(super) fn open(dir: &Path, volume: &Arc<Volume>) -> Result<Self, StoreError> {
        let path = dir.join(files::CACHE).join(files::STORE);
        let open = || {
            let writer = Writer::open(&path, volume)?;
            let position = writer.view().get(PAST_CORE_KEYS)?.map(|row| wire::decode(&row)).transpose();
            Ok(Self { writer, position: position.map_err(|error| StoreError::Damaged(error.to_string()))? })
        };
        files::create_folder(files::parent(&path))?;
        // A dump fails if the store has lost commits, which a writer would report as a loss of messages.
        match Dump::of(&path).map(|dump| dump.is_some()).and_then(|exists| exists.then(open).transpose()) {
            Ok(Some(cache @ Self { position: Some(_), .. })) => return Ok(cache),
            Ok(_) => {}
            Err(StoreError::Disk(cause)) => return Err(StoreError::Disk(cause)),
            Err(error) => tracing::warn!(
                "this machine's copy of the store is rebuilt from the database, because {error}"
            ),
        }
        volume.take_damage();
        Self::discard(dir)?;
        files::create_folder(files::parent(&path))?;
        open()
    }

    /// Deletes the cache, which must not be open.
    pub(super) fn discard(dir: &Path) -> io::Result<()> {
        match fs::remove_dir_all(dir.join(files::CACHE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    /// Reports that the database has gone back in time, and keeps the cache for the operator. It must not be open.
    pub(super) fn set_aside(dir: &Path) -> io::Result<()> {
        let report = dir.join(files::ROLLED_BACK);
        files::replace(&report, ROLLED_BACK.as_bytes())?;
        tracing::error!(
            "the store's database has gone back in time, so it lacks confirmed messages; see {report:?}"
        );
        // An earlier copy may be the only one that has some messages, so none is ever replaced.
        let number_of = |entry: fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(files::NEWER_CACHE)?.parse::<u32>().ok()
        };
        let last = fs::read_dir(dir)?.flatten().filter_map(number_of).max().unwrap_or(0);
        fs::rename(dir.join(files::CACHE), dir.join(format!("{}{}", files::NEWER_CACHE, u64::from(last) + 1)))
    }

    /// The header of the last entry that has been replayed.
    pub(super) fn last(&self) -> Header {
        self.position.map_or(Header::EMPTY, |position| position.last)
    }

    pub(super) fn view(&self) -> &SharedView {
        self.writer.view()
    }

    /// Applies the rows of the entries from `first` to `last`. After an error the cache must be dropped.
    pub(super) fn apply(&mut self, first: i64, last: Header, mut rows: Writes) -> Result<(), StoreError> {
        let position = Position { first: self.position.map_or(first, |position| position.first), last };
        rows.insert(PAST_CORE_KEYS.into(), Some(wire::encode(&position)));
        self.writer.commit(&WriteBatch::new(rows))?;
        self.position = Some(position);
        Ok(())
    }

    /// Makes a checkpoint or frees unused space, if either is due.
    pub(super) fn maintain(&mut self) -> Result<(), StoreError> {
        self.writer.maintain()
    }

    pub(super) fn next_maintenance(&self) -> Option<tokio::time::Instant> {
        self.writer.next_maintenance()
    }
}
