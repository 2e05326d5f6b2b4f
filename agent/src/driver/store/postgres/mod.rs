//! A store in PostgreSQL, which several machines take turns to run.
//!
//! The database holds a `log` of commits, and a `lease` that says which machine may add to it. Each machine replays the
//! log into a `cache` in its folder, which the core reads. A standby is a `follower` of the log, and claims the lease
//! when its holder has gone. The holder commits through `active`, and `trimming` keeps the log in proportion to the rows.
//! `transfer` moves a store into the database and out again.
//!
//! Safety rests on the database alone: every statement that changes the log checks the lease. Timers decide only how soon
//! a machine takes over or gives up. `docs/internals/postgres.md` has the reasons for this design.

mod active;
mod cache;
mod follower;
mod lease;
mod log;
mod session;
mod transfer;
mod trimming;

use waypost_core::StoreError;
use waypost_site::SiteError;
use waypost_site::postgres::DatabaseError;

pub(in crate::driver) use self::follower::{Claimed, Follower, Progress};
pub(in crate::driver) use self::session::Location;
pub(crate) use self::transfer::dump;
pub use self::transfer::{move_to_disk, move_to_postgres, prepare_move_to_postgres};

/// Why a store in PostgreSQL cannot be used. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's text says what it and its fields mean")]
pub enum PostgresError {
    #[error(transparent)]
    Database(#[from] DatabaseError),
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error("in this machine's folder, {0}")]
    Folder(#[from] StoreError),
    #[error("the server has {0} = off, so it could lose a commit; turn that setting on")]
    UnsafeSetting(&'static str),
    #[error("the table {0} is unlogged, so a crash would empty it; run ALTER TABLE {0} SET LOGGED")]
    Unlogged(String),
    #[error("the store's tables have format {0}, which is newer than this agent; upgrade waypost")]
    Newer(i32),
    #[error(
        "the site's store has been moved out of the database, to the folder of {0:?}; run the site there, and remove \
         this machine's copy of it"
    )]
    Moved(String),
    #[error("another machine has taken over, or the database has gone back in time")]
    Superseded,
    #[error("this machine's disk has stalled")]
    Stalled,
    #[error("entry {0} of the store's log is missing or damaged; restore the database from its backup")]
    Damaged(i64),
    #[error(
        "the database already holds a store that this site has used; to discard that one, drop the tables {0}_log \
         and {0}_lease"
    )]
    InUse(String),
    #[error("the site is running on {0:?}; stop its agent on every machine first")]
    Running(String),
    #[error("the database holds no store for this site; check its URL")]
    NoStore,
    #[error("the site's folder has another store, {0:?}; move that file away first")]
    InTheWay(std::path::PathBuf),
}

impl PostgresError {
    /// Whether the agent must end, since trying again cannot help.
    pub(in crate::driver) fn is_fatal(&self) -> bool {
        matches!(
            self,
            Self::Newer(_) | Self::Moved(_) | Self::Folder(StoreError::Newer(_) | StoreError::OtherKey)
        )
    }

    /// Whether the database is set up in a way that could lose a commit.
    pub(in crate::driver) fn is_unsafe(&self) -> bool {
        matches!(self, Self::UnsafeSetting(_) | Self::Unlogged(_))
    }
}

impl From<std::io::Error> for PostgresError {
    fn from(error: std::io::Error) -> Self {
        Self::Folder(error.into())
    }
}

/// The `Store` trait reports every failure as a [`StoreError`].
impl From<PostgresError> for StoreError {
    fn from(error: PostgresError) -> Self {
        match error {
            PostgresError::Folder(error) => error,
            error => Self::Disk(error.into()),
        }
    }
}

type Result<T, E = PostgresError> = std::result::Result<T, E>;
