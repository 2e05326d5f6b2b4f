//! Keeps the log in proportion to the store's rows.
//!
//! When one half of the log has grown to twice the size of the rows, new entries go to the other half. Each then carries
//! copies of the next rows in key order, beside its own writes. Once every row has been copied, the first half is not
//! needed any more, and is truncated. The copies are at most half of what is written, and nothing is left to vacuum.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use waypost_core::{StoreError, Tables};

use super::log::{Header, Writes};
use crate::driver::store::overlay::{PAST_CORE_KEYS, after};

/// By how many bytes a half may exceed twice the rows, at a busy site and at an idle one.
const BUSY_SLACK: u64 = 64 << 20;
const IDLE_SLACK: u64 = 2 << 20;

/// A commit carries twice its own size in copies, so that they overtake a growing backlog, and at least this many bytes.
const LEAST_COPIES: usize = 16 << 10;

/// The bytes of copies in an entry that an idle site adds only for their sake.
const IDLE_COPIES: usize = 1 << 20;

/// How long a half is kept when it is not needed any more, so that the standbys can finish reading it. This is also the
/// pause before truncating is tried again.
const KEEP_FOR: Duration = Duration::from_secs(2);

const ROWS_PER_READ: usize = 8;

/// The state of the half that new entries do not go to.
pub(super) enum OtherHalf {
    /// It has rows that are yet to be copied, from this key on.
    Needed(Bytes),
    /// It can be truncated from this moment on.
    Unneeded(Instant),
    Empty,
}

impl OtherHalf {
    /// The state that a machine takes over. If the last holder was copying, the copying starts again from the first key.
    pub(super) fn after(last: Header) -> Self {
        if last.base < last.half_start { Self::needed() } else { Self::unneeded() }
    }

    fn needed() -> Self {
        Self::Needed(after(&[]))
    }

    pub(super) fn unneeded() -> Self {
        Self::Unneeded(Instant::now() + KEEP_FOR)
    }

    /// Decides the half, the base and the copies of the next entry. `rows` must be the store before that entry, and
    /// `live` their size in bytes. `writes` is the size of the entry's writes, or `None` if the site is idle.
    pub(super) fn plan(
        &mut self,
        header: &mut Header,
        (rows, live): (&impl Tables, u64),
        writes: Option<usize>,
    ) -> Result<Option<Writes>, StoreError> {
        let (slack, wanted) =
            writes.map_or((IDLE_SLACK, IDLE_COPIES), |bytes| (BUSY_SLACK, LEAST_COPIES.max(2 * bytes)));
        if matches!(self, Self::Empty) && header.half_bytes as u64 > 2 * live + slack {
            *header = Header { half: 1 - header.half, half_start: header.number, half_bytes: 0, ..*header };
            *self = Self::needed();
        }
        let Self::Needed(next) = self else { return Ok(None) };
        let (mut copies, mut bytes) = (Writes::new(), 0);
        while bytes < wanted {
            let found = rows.scan(next, PAST_CORE_KEYS, ROWS_PER_READ)?;
            if found.is_empty() {
                (header.base, *self) = (header.half_start, Self::unneeded());
                break;
            }
            for (key, value) in found {
                if bytes < wanted {
                    (*next, bytes) = (after(&key), bytes + key.len() + value.len());
                    copies.insert(key, Some(value));
                }
            }
        }
        Ok(Some(copies))
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;
    use waypost_core::{MemoryDisk, WriteBatch};

    use super::*;

    fn all(disk: &MemoryDisk) -> Vec<(Bytes, Bytes)> {
        disk.scan(&[0], PAST_CORE_KEYS, usize::MAX).unwrap()
    }

    #[test]
    fn entries_from_the_base_on_rebuild_the_store_and_stay_in_proportion_to_it() {
        let value = Bytes::from(vec![0; 400_000]);
        for seed in 0..20 {
            let (mut rng, store) = (ChaCha8Rng::seed_from_u64(seed), MemoryDisk::new());
            let (mut last, mut other, mut log) = (Header::EMPTY, OtherHalf::Empty, Vec::new());
            for _ in 0..400 {
                let write = |_| {
                    let value = rng.random_bool(0.7).then(|| value.slice(..rng.random_range(0..value.len())));
                    (Bytes::from(vec![rng.random_range(0..40)]), value)
                };
                let writes = Writes::from_iter([(); 3].map(write));
                let size = |rows: &Writes| rows.values().flatten().map(Bytes::len).sum::<usize>();
                let live = all(&store).iter().map(|(_, value)| value.len() as u64).sum();
                last = last.next(1);
                let mut rows =
                    other.plan(&mut last, (&store, live), Some(size(&writes))).unwrap().unwrap_or_default();
                last.half_bytes += (size(&rows) + size(&writes)) as i64;
                rows.extend(writes.clone());
                store.apply(&WriteBatch::new(writes));
                log.push((last, WriteBatch::new(rows)));

                // Now and then another machine takes over.
                other = if rng.random_bool(0.05) { OtherHalf::after(last) } else { other };
                if matches!(other, OtherHalf::Unneeded(_)) {
                    log.retain(|(header, _)| header.half == last.half);
                    other = OtherHalf::Empty;
                }
                let rebuilt = MemoryDisk::new();
                log.iter()
                    .filter(|(header, _)| header.number >= last.base)
                    .for_each(|(_, rows)| rebuilt.apply(rows));
                let lengths =
                    |disk| Vec::from_iter(all(disk).into_iter().map(|(key, value)| (key, value.len())));
                assert_eq!(lengths(&rebuilt), lengths(&store), "seed {seed}");
                assert!(last.half_bytes as u64 <= 2 * 40 * value.len() as u64 + BUSY_SLACK, "seed {seed}");
            }
            assert!(last.base > 1, "seed {seed}");
        }
    }
}
