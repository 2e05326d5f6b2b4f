//! The large bodies that clients are uploading, a part at a time.
//!
//! An upload is stored and charged to the site, so it survives a restart. No part of it leaves the site until a message
//! has taken over the whole body. An upload is deleted if its client stays away for too long.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use waypost_mcl::limits::{PART, UPLOADS};
use waypost_mcl::protocol::{Answer, Session};
use waypost_mcl::{Full, LargeBody, Refusal};
use waypost_routing::Time;

use crate::model::{BodyId, Refusable, Result, compression};
use crate::store::bodies::large;
use crate::store::{BODY_OVERHEAD, Part, Table};
use crate::time::Deadlines;
use crate::txn::Txn;

/// How long an upload is kept while its client is disconnected.
const GRACE: Duration = Duration::from_secs(30);

/// A client's session, and the number that the client has given the upload.
type Name = (Session, u64);

#[derive(Serialize, Deserialize)]
struct Upload {
    name: Name,
    blob: BodyId,
    parts: u32,
    /// The bytes that have arrived so far.
    bytes: u64,
    /// The bytes that the site is charged, which cover the whole body if the client has declared its size.
    cost: u64,
}

#[derive(Default)]
pub(crate) struct Uploads {
    uploads: BTreeMap<Name, Upload>,
    /// When each disconnected client's uploads are deleted, on the site's running time.
    away: Deadlines<Session>,
}

impl Uploads {
    pub(crate) fn recover(tx: &mut Txn) -> Result<Self> {
        let mut this = Self::default();
        for upload in tx.store.all::<Upload>(Table::Uploads)? {
            tx.quota.charge_site(upload.cost);
            this.away.set(upload.name.0, tx.running_time() + GRACE);
            this.uploads.insert(upload.name, upload);
        }
        Ok(this)
    }

    /// Stores the next part of an upload, whose whole `size` the client may declare. A repeated part changes nothing.
    /// If a part is refused, the whole upload is discarded.
    pub(crate) fn add_part(
        &mut self,
        tx: &mut Txn,
        name: Name,
        size: Option<u64>,
        index: u32,
        data: &[u8],
    ) -> Refusable<Answer> {
        let upload = self.uploads.get(&name);
        let (parts, bytes, cost) = upload.map_or((0, 0, 0), |it| (it.parts, it.bytes, it.cost));
        let size = size.unwrap_or(0).max(bytes + data.len() as u64);
        let is_valid_part = index == parts && index < u32::MAX && (1..=PART).contains(&data.len());
        let free = || tx.quota.space_for_large(self.uploads.values().map(|upload| upload.cost).sum());
        let refusal = match upload {
            Some(upload) if index < parts => return Ok(Answer::Uploaded(upload.blob.0)),
            _ if !is_valid_part => Some(Refusal::NoSuchBody),
            None if self.uploads.len() >= UPLOADS => Some(Refusal::TooManyRequests),
            _ if !tx.quota.is_disk_full() && (size <= cost || size - cost < free()) => None,
            _ if tx.quota.is_short_of_disk() => Some(Refusal::Full(Full::Disk { free: tx.quota.free() })),
            _ => Some(Refusal::Full(Full::Large { size, free: cost + free() })),
        };
        if let Some(refusal) = refusal {
            self.discard(tx, name)?;
            return Err(refusal.into());
        }
        let upload = self.uploads.entry(name).or_insert_with(|| {
            let blob = large::create(&mut tx.store, tx.epoch);
            Upload { name, blob, parts: 0, bytes: 0, cost: 0 }
        });
        let mut plain = Vec::with_capacity(1 + data.len() + BODY_OVERHEAD);
        plain.push(compression::PLAIN);
        plain.extend_from_slice(data);
        let own = tx.store.encryption.encrypt(compression::pack(plain, tx.settings.limits.compresses));
        let part = Part { hash: own.hash(), size: own.0.len(), body: tx.store.add_parcel_body(own.0) };
        tx.quota.charge_site(size.saturating_sub(cost));
        upload.bytes = large::add_part(&mut tx.store, upload.blob, index, part, data.len())?;
        upload.parts += 1;
        upload.cost = cost.max(size);
        tx.store.put(upload.blob.key(Table::Uploads), upload);
        Ok(Answer::Uploaded(upload.blob.0))
    }

    pub(crate) fn discard(&mut self, tx: &mut Txn, name: Name) -> Result<()> {
        let Some(upload) = self.uploads.remove(&name) else { return Ok(()) };
        tx.store.delete(upload.blob.key(Table::Uploads));
        tx.quota.refund_site(upload.cost);
        large::release(&mut tx.store, upload.blob)
    }

    /// Ends the upload of a body that a message has taken over. The message is charged for the body from then on.
    pub(crate) fn finish(&mut self, tx: &mut Txn, large: &LargeBody) -> Result<()> {
        let upload = tx.store.get::<Upload>(&BodyId::of(large).key(Table::Uploads))?;
        upload.map_or(Ok(()), |upload| self.discard(tx, upload.name))
    }

    fn of(&self, session: Session) -> impl Iterator<Item = Name> {
        self.uploads.range((session, 0)..=(session, u64::MAX)).map(|(&name, _)| name)
    }

    /// Keeps the uploads of a client that has connected again.
    pub(crate) fn client_returned(&mut self, session: Session) {
        self.away.clear(&session);
    }

    /// Starts the grace period for the uploads of a client that has disconnected.
    pub(crate) fn client_gone(&mut self, tx: &Txn, session: Session) {
        if self.of(session).next().is_some() {
            self.away.set(session, tx.running_time() + GRACE);
        }
    }

    pub(crate) fn next_wakeup(&self, tx: &Txn) -> Option<Time> {
        self.away.next().map(|at| at + tx.calendar.time_off)
    }

    /// Deletes the uploads of clients that have not come back in time.
    pub(crate) fn advance(&mut self, tx: &mut Txn) -> Result<()> {
        while let Some(session) = self.away.pop_due(tx.running_time()) {
            self.of(session).collect::<Vec<_>>().into_iter().try_for_each(|name| self.discard(tx, name))?;
        }
        Ok(())
    }
}
