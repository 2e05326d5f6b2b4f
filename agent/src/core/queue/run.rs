//! Runs: the rows of a queue. Each points to consecutive letters of a body, and says how far each has got.

use serde::{Deserialize, Serialize};
use waypost_mcl::{Message, Place, Priority, QueueName};
use waypost_routing::Epoch;

use crate::core::bodies::BodyId;
use crate::core::context::Context;
use crate::core::parcel::{Letter, Source};
use crate::core::store::{Key, Result, Store, Table, damaged};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum State {
    #[default]
    Ready,
    /// Its last lease has been neither settled nor timed out. If the holder's connection is gone the
    /// message may be leased again; until it is, the holder may still come back and settle it.
    Leased,
    Done,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) state: State,
    pub(super) attempts: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub(super) priority: Priority,
    /// The offset of its first message.
    pub(super) offset: u64,
    pub(super) source: Source,
    pub(super) entered: Epoch,
    pub(super) body: BodyId,
    /// The index, in the body, of its first message.
    pub(super) start: u32,
    pub(super) cost: u64,
    pub(super) progress: Vec<Progress>,
}

fn prefix(queue: &QueueName, priority: Priority) -> Key {
    Table::Runs.key().name(queue.as_str()).fixed(&[priority.level() as u8])
}

impl Run {
    /// The first run of a priority that has a message at `offset` or above.
    pub(super) fn at_or_above(
        store: &Store,
        queue: &QueueName,
        priority: Priority,
        offset: u64,
    ) -> Result<Option<Self>> {
        let prefix = prefix(queue, priority);
        Ok(store.first(&prefix, prefix.clone().number(offset))?.map(|(_, run)| run))
    }

    /// Keyed by its last offset, so that a search from any offset finds the run that holds it.
    pub(super) fn key(&self, queue: &QueueName) -> Key {
        prefix(queue, self.priority).number(self.end() - 1)
    }

    pub(super) fn end(&self) -> u64 {
        self.offset + self.progress.len() as u64
    }

    pub(super) fn holds(&self, place: &Place) -> bool {
        self.priority == place.priority && (self.offset..self.end()).contains(&place.offset)
    }

    pub(super) fn progress(&mut self, offset: u64) -> &mut Progress {
        &mut self.progress[(offset - self.offset) as usize]
    }

    pub(super) fn is_done(&self) -> bool {
        self.progress.iter().all(|progress| progress.state == State::Done)
    }

    /// Looks at the letter at `offset`.
    pub(super) fn read<T>(
        &self,
        cx: &mut Context,
        offset: u64,
        look: impl FnOnce(&Letter) -> T,
    ) -> Result<T> {
        let letters = cx.bodies.letters(&cx.store, self.body)?;
        let letter = letters.get(self.start as usize + (offset - self.offset) as usize);
        letter.map(look).ok_or_else(|| damaged(&Table::Runs.key(), "points past its body"))
    }

    pub(super) fn message(&self, cx: &mut Context, offset: u64) -> Result<Message> {
        self.read(cx, offset, |letter| letter.to_message(&self.source, self.priority))
    }
}
