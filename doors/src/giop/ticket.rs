//! Tickets, which `waypost ior --ticket` puts at the start of an object key. A ticket makes each call idempotent, so a
//! later run of a client can collect the reply to an earlier run's call.

use std::time::{Duration, SystemTime};

const MARK: &[u8; 8] = b"waypost:";

/// The length of a ticket: the mark, its creation time in seconds since 1970, and 16 random bytes.
const LENGTH: usize = 32;

/// A ticket is valid for as long as a dedup id is remembered. After that, a repeated call would look like a new one.
const GOOD_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Copy)]
pub(super) struct Ticket([u8; LENGTH]);

impl Ticket {
    pub(super) fn mint() -> Self {
        let bytes = [&MARK[..], &since_1970().as_secs().to_be_bytes(), &rand::random::<[u8; 16]>()].concat();
        Self(bytes.try_into().expect("the parts of a ticket total LENGTH bytes"))
    }

    /// Splits an object key into its ticket, if it has one, and the key that the server knows.
    pub(super) fn split(key: &[u8]) -> (Option<Self>, &[u8]) {
        match key.split_first_chunk().filter(|_| key.starts_with(MARK)) {
            Some((ticket, key)) => (Some(Self(*ticket)), key),
            None => (None, key),
        }
    }

    pub(super) fn before(self, key: &[u8]) -> Vec<u8> {
        [&self.0, key].concat()
    }

    pub(super) fn is_too_old(self) -> bool {
        let minted = u64::from_be_bytes(*self.0[MARK.len()..].first_chunk().expect("the time is there"));
        since_1970().saturating_sub(Duration::from_secs(minted)) >= GOOD_FOR
    }

    /// The dedup id of a call with this ticket. The arguments are left out, because their padding differs from run to
    /// run.
    pub(super) fn dedup_id(self, call: &[&[u8]]) -> String {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for part in call {
            hasher.update(&(part.len() as u64).to_be_bytes()).update(part);
        }
        format!("giop:{}", hasher.finalize())
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
