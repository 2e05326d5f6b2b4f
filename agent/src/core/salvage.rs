//! Building a sound store from what is left of a damaged one.
//!
//! Rows point to each other, and totals count them, so those that survive cannot simply be copied. Each part of the
//! core takes its own up again, by the code that first stored them, and so every total, index, timer and share of a
//! body is worked out anew. A table that is not named here must stand alone, and is copied.

use std::collections::BTreeMap;
use std::rc::Rc;

use waypost_config::settings::Settings;
use waypost_mcl::trust::Trust;
use waypost_mcl::{Message, MessageId};
use waypost_routing::{Epoch, SiteName, Time};

use super::bodies::BodyId;
use super::context::Context;
use super::io::Output;
use super::parcel::Letter;
use super::store::{Remains, Result, Store, Table, Tables, WriteBatch};
use super::topics::retained;
use super::{bodies, dead, format, inbox, outbox, queue, register, relay, replies, roll, rollback};

/// The tables that the parts rebuild, or that they do without.
const REBUILT: &[Table] = {
    use Table::*;
    &[
        Meta,
        Lanes,
        Kept,
        Tracks,
        Tickets,
        Inboxes,
        OpenInboxes,
        Arrived,
        Queues,
        Runs,
        Holds,
        Replies,
        Dead,
        Totals,
        Alarms,
        Sent,
        Chains,
        Released,
        Retained,
        Siblings,
        Sharers,
        QueueSharers,
        Editions,
        Blobs,
        Parts,
        Garbage,
        Uploads,
        Feeds,
        Streams,
        Logs,
        Reclaimable,
        Owners,
        Bodies,
    ]
};

/// What a salvage has saved, and what not.
#[derive(Debug, Default)]
pub struct Findings {
    /// By where the messages were, in words.
    pub counts: BTreeMap<String, Count>,
    /// Runs of this site's own messages that it no longer holds, and that may not have arrived: the first id, how
    /// many they are, and the site that they were for.
    pub doubtful: Vec<(MessageId, u64, SiteName)>,
}

/// Messages in one place.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    /// Those that are in the new store.
    pub saved: u64,
    /// Those that are not, if the row that counted them has survived.
    pub lost: Option<u64>,
}

/// Writes what can be read of `old` to `new`, which is empty, and shows each batch once `commit` has returned.
pub fn salvage(
    old: Box<dyn Tables>,
    new: Box<dyn Tables>,
    trust: Box<dyn Trust>,
    seed: u64,
    commit: &mut dyn FnMut(WriteBatch) -> Result<()>,
) -> Result<Findings> {
    let old = Remains::new(format::migrated(old)?);
    if let Some(meta) = old.bytes(&Table::Meta.key()) {
        commit(Store::batch_of(Table::Meta.key(), meta.into()))?;
    }
    let cx = Context::recover(Settings::with_room(u64::MAX), Epoch::from_bits(seed), new, trust)?;
    let mut salvage = Salvage { old, cx, findings: Findings::default(), commit };
    for (key, value) in salvage.old.rows_outside(REBUILT) {
        salvage.cx.store.put_bytes(key, value.into());
        salvage.pace()?;
    }
    roll::salvage(&mut salvage)?;
    inbox::salvage(&mut salvage)?;
    queue::salvage(&mut salvage)?;
    let gaps = outbox::salvage(&mut salvage)?;
    let doubtful = register::salvage(&mut salvage, &gaps)?;
    replies::salvage(&mut salvage, &doubtful)?;
    dead::salvage(&mut salvage)?;
    retained::salvage(&mut salvage)?;
    // Last, since a ticket does not know whether its body has a large one behind it.
    relay::salvage(&mut salvage)?;
    rollback::mark(&mut salvage.cx.store);
    salvage.commit()?;
    Ok(salvage.findings)
}

pub(crate) struct Salvage<'a> {
    pub(crate) old: Remains,
    /// That of the new store.
    pub(crate) cx: Context,
    pub(crate) findings: Findings,
    commit: &'a mut dyn FnMut(WriteBatch) -> Result<()>,
}

impl Salvage<'_> {
    fn commit(&mut self) -> Result<()> {
        self.cx.begin_commit();
        while let Some(output) = self.cx.next_output() {
            if let Output::Write(batch) = output {
                (self.commit)(batch)?;
            }
        }
        self.cx.committed();
        Ok(())
    }

    /// Keeps memory flat. The new store counts only once it is whole, so it may be called at any point.
    pub(crate) fn pace(&mut self) -> Result<()> {
        if self.cx.is_congested() { self.commit() } else { Ok(()) }
    }

    /// The site's clock has been here. If its own row is lost, it goes on from the latest such time: too early a
    /// time only makes expiry late.
    pub(crate) fn saw(&mut self, time: Time) {
        self.cx.now = self.cx.now.max(time);
    }

    /// Notes that so many messages are saved, of so many.
    pub(crate) fn count(&mut self, place: String, saved: u64, were: Option<u64>) {
        let count = self.findings.counts.entry(place).or_insert(Count { saved: 0, lost: Some(0) });
        count.saved += saved;
        count.lost = count.lost.zip(were).map(|(lost, were)| lost + were.saturating_sub(saved));
    }

    /// Takes a share in a body of letters, if it is whole.
    pub(crate) fn letters(&mut self, body: BodyId) -> Result<Option<Rc<Vec<Letter>>>> {
        let letters = self.old.bytes(&body.key(Table::Bodies)).and_then(|bytes| Letter::read_all(&bytes));
        let Some(letters) = letters else { return Ok(None) };
        let is_large = letters.first().is_some_and(|letter| letter.content.large.is_some());
        bodies::salvage(self, body, is_large)?
            .then(|| self.cx.bodies.letters(&self.cx.store, body))
            .transpose()
    }

    /// The same for a body that is one message. Returns whether it is whole.
    pub(crate) fn message(&mut self, body: BodyId) -> Result<bool> {
        let Some(message) = self.old.get::<Message>(&body.key(Table::Bodies)) else { return Ok(false) };
        bodies::salvage(self, body, message.content.large.is_some())
    }
}
