//! The lease: the one row that says which machine may add to the log.
//!
//! Each claim writes a new random *term*, and a statement that changes the log does nothing unless the row still has its
//! term. The holder shows that it lives in two ways. Its session holds an advisory lock, which the server releases as soon
//! as the process ends. And it keeps counting renewals, which stop if it hangs or is cut off.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use tokio_postgres::types::Type;
use waypost_site::postgres::DatabaseError;

use super::session::{FORMAT, INCARNATION, Session, check_safeguards, safeguards};
use super::{PostgresError, Result};
use crate::driver::store::DiskActivity;

const RENEW_EVERY: Duration = Duration::from_millis(500);

/// A holder that cannot renew for this long gives up, so that it has closed its links before another machine takes over.
const GIVE_UP_AFTER: Duration = Duration::from_secs(3);

/// A standby claims a lease that it has seen unchanged for this long.
pub(super) const TAKE_OVER_AFTER: Duration = Duration::from_secs(4);

/// Identifies one claim of the lease.
pub(super) type Term = i64;

/// The term of a store that no machine has run yet.
pub(super) const UNCLAIMED: Term = 0;

/// The lease, as it was read.
#[derive(Clone, PartialEq)]
pub(super) struct Lease {
    pub(super) term: Term,
    renewals: i64,
    /// The host name of the machine that claimed it.
    pub(super) holder: String,
    /// Whether the holder's session still exists.
    pub(super) is_held: bool,
    /// Whether the database may have been restored since the last renewal.
    pub(super) may_be_restored: bool,
    /// Whether the holder has taken the store out of the database.
    pub(super) is_moved: bool,
}

impl Lease {
    pub(super) async fn read(session: &Session) -> Result<Self> {
        let sql = format!(
            "SELECT *, NOT pg_try_advisory_xact_lock_shared(term) AS is_held, \
             incarnation <> {INCARNATION} AS may_be_restored FROM {{site}}_lease"
        );
        let row = session.query(&sql, &[]).await?.pop().ok_or(PostgresError::NoStore)?;
        match row.get("format") {
            newer if newer > FORMAT => Err(PostgresError::Newer(newer)),
            _ => Ok(Self {
                term: row.get("term"),
                renewals: row.get("renewals"),
                holder: row.get("holder"),
                is_held: row.get("is_held"),
                may_be_restored: row.get("may_be_restored"),
                is_moved: row.get("is_moved"),
            }),
        }
    }

    /// Claims the lease, unless it has changed since it was read. The claim waits for any commit that the last holder has
    /// under way, so afterwards the log has all that it will ever get from that holder.
    pub(super) async fn claim(&self, session: &Session) -> Result<Option<Term>> {
        let term = rand::random_range(1..Term::MAX);
        let holder = host_name();
        session.end_stuck_sessions().await?;
        let sql = "UPDATE {site}_lease SET term = $1, renewals = 0, holder = $2 WHERE term = $3 AND renewals = $4 \
                   RETURNING pg_advisory_lock($1)::text, set_config('synchronous_commit', 'on', true)";
        let parameters: [(&(dyn tokio_postgres::types::ToSql + Sync), _); 4] = [
            (&term, Type::INT8),
            (&holder, Type::TEXT),
            (&self.term, Type::INT8),
            (&self.renewals, Type::INT8),
        ];
        Ok(session.query(sql, &parameters).await?.pop().map(|_| term))
    }
}

/// The name under which this machine holds a lease.
pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Keeps renewing the lease, and returns why it has had to stop. This runs on the core's thread, so that the renewals stop
/// if the core hangs.
pub(super) async fn hold(session: Session, term: Term, disk: DiskActivity) -> PostgresError {
    // A renewal that is lost in a crash does no harm, so it does not wait for the disk or a replica.
    let sql = format!(
        "UPDATE {{site}}_lease SET renewals = renewals + 1, incarnation = {INCARNATION} WHERE term = $1 \
         RETURNING {}, set_config('synchronous_commit', 'off', true)",
        safeguards()
    );
    let renew = async || {
        if disk.stalled_for().is_some() {
            return Err(PostgresError::Stalled);
        }
        check_safeguards(
            session.query(&sql, &[(&term, Type::INT8)]).await?.first().ok_or(PostgresError::Superseded)?,
        )
    };
    let mut deadline = Instant::now() + GIVE_UP_AFTER;
    loop {
        let began = Instant::now();
        match timeout_at(deadline, renew()).await {
            Ok(Ok(())) => deadline = began + GIVE_UP_AFTER,
            Ok(Err(error)) => return error,
            Err(_) => return DatabaseError::Silent(GIVE_UP_AFTER).into(),
        }
        sleep(RENEW_EVERY).await;
    }
}
