//! Moves a site's store between its folder and its database, for `waypost store`, and reads it for a backup.
//!
//! The caller holds the folder's lock. It adds `[store]` to the config before a move into the database, and removes it after
//! a move out. So an agent refuses to start
//! while a move is half done, and running the same move again finishes it.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use waypost_site::postgres::Database;
use waypost_site::{Site, files};

use super::cache::Cache;
use super::follower::Follower;
use super::lease::{Lease, UNCLAIMED, host_name};
use super::log::{self, Appender, Header, Writes};
use super::session::{Location, Session};
use super::{PostgresError, Result};
use crate::driver::store::dump::rows_of;
use crate::driver::store::file::draft;
use crate::driver::store::{Dump, Load};

/// Checks that the site's store can be moved to `database`, and changes nothing.
pub async fn prepare_move_to_postgres(site: &Site, database: &Database) -> Result<(), PostgresError> {
    let location = Location::new(database.clone(), site);
    Dump::of(&site.store_path())?;
    check_unused(&location, &location.connect().await?).await
}

/// Fails if the database has a store whose loss would matter. One that was never run, or has been moved out, has no news.
async fn check_unused(location: &Location, session: &Session) -> Result<()> {
    let lease = if session.has_tables().await? { Some(Lease::read(session).await?) } else { None };
    if lease.is_some_and(|lease| lease.term != UNCLAIMED && !lease.is_moved) {
        return Err(PostgresError::InUse(location.prefix.clone()));
    }
    Ok(())
}

/// Copies the store to `database` in one transaction, and then deletes it from the folder. Returns its size in bytes.
pub async fn move_to_postgres(site: &Site, database: &Database) -> Result<u64, PostgresError> {
    let (location, path) = (Location::new(database.clone(), site), site.store_path());
    let Some(mut dump) = Dump::of(&path)? else { return Ok(0) };
    let session = location.connect().await?;
    session.create_tables().await?;
    session.run("BEGIN; LOCK {site}_lease").await?;
    check_unused(&location, &session).await?;
    session.run("DROP TABLE {site}_lease, {site}_log").await?;
    session.create_tables().await?;
    let (appender, mut last, mut bytes) = (Appender::prepare(&session).await?, Header::EMPTY, 0);
    while let Some(page) = dump.next_page()? {
        let rows = Writes::from_iter(rows_of(&page)?.into_iter().map(|[key, value]| (key, Some(value))));
        last = appender.append(&session, last.next(UNCLAIMED), &Writes::new(), &rows).await?;
        bytes += page.len() as u64;
    }
    session.run("COMMIT").await?;
    Cache::discard(site.dir())?;
    fs::remove_file(&path)?;
    remove_companions(&path)?;
    Ok(bytes)
}

/// Takes the store from `database`, so that no machine can run it there again, and moves it to the folder. Returns its
/// size in bytes. The lease stays behind, to stop any other machine.
pub async fn move_to_disk(site: &Site, database: &Database) -> Result<u64, PostgresError> {
    let (session, path) = (connect_to_store(site, database).await?, site.store_path());
    let lease = Lease::read(&session).await?;
    // Only the machine that began a move may finish it.
    match (lease.is_moved, path.try_exists()?) {
        (true, _) if lease.holder != host_name() => return Err(PostgresError::Moved(lease.holder)),
        (true, false) if log::last(&session).await? == Header::EMPTY => {
            return Err(PostgresError::Moved(lease.holder));
        }
        (false, true) => return Err(PostgresError::InTheWay(path)),
        (true, true) => {}
        (_, false) => copy_to_disk(site, database, &session, lease).await?,
    }
    session.run("TRUNCATE {site}_log").await?;
    Cache::discard(site.dir())?;
    Ok(files::store_size(&path))
}

async fn copy_to_disk(site: &Site, database: &Database, session: &Session, lease: Lease) -> Result<()> {
    let path = site.store_path();
    let term = if lease.is_held { None } else { lease.claim(session).await? };
    let term = term.ok_or(PostgresError::Running(lease.holder))?;
    let mark = format!("UPDATE {{site}}_lease SET is_moved = true WHERE term = {term} RETURNING true");
    session.query(&mark, &[]).await?.pop().ok_or(PostgresError::Superseded)?;

    let (mut dump, mut copy) = (read(site, database, session).await?, Load::create(&draft(&path))?);
    while let Some(page) = dump.next_page()? {
        copy.add(&page)?;
    }
    copy.commit()?;
    drop(copy);
    remove_companions(&path)?;
    fs::rename(draft(&path), &path)?;
    Ok(files::sync_name(&path)?)
}

/// Starts a dump of the store in `database`. The site may be running on another machine.
pub(crate) async fn dump(site: &Site, database: &Database) -> Result<Dump> {
    let session = connect_to_store(site, database).await?;
    match Lease::read(&session).await? {
        Lease { is_moved: true, holder, .. } => Err(PostgresError::Moved(holder)),
        _ => read(site, database, &session).await,
    }
}

async fn connect_to_store(site: &Site, database: &Database) -> Result<Session> {
    let session = Location::new(database.clone(), site).connect().await?;
    if session.has_tables().await? { Ok(session) } else { Err(PostgresError::NoStore) }
}

async fn read(site: &Site, database: &Database, session: &Session) -> Result<Dump> {
    let mut follower =
        Follower::new(Location::new(database.clone(), site), site.dir().into(), Arc::default());
    let view = follower.replay_all(session).await?.view().read().clone();
    Ok(Dump::new(Box::new(view)))
}

/// Removes the files that go with a store on disk, and would make the next store there seem to have lost commits.
fn remove_companions(store: &Path) -> io::Result<()> {
    let _ = fs::remove_file(files::data_file(store));
    files::remove_sync_marker(files::parent(store));
    files::sync_name(store)
}
