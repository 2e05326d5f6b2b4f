//! Dead letters: messages that cannot be done, kept so that nothing vanishes.

use serde::{Deserialize, Serialize};
use tracing::warn;
use waypost_mcl::{Failure, Message, QueueName};

use super::context::Context;
use super::room;
use super::store::{Key, Result, Table};

#[derive(Serialize, Deserialize)]
struct DeadLetter {
    message: Message,
    queue: QueueName,
    cause: Failure,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DeadLetters {
    pub(crate) count: u64,
    cost: u64,
}

fn totals_key() -> Key {
    Table::Totals.key().name("dead")
}

impl DeadLetters {
    pub(crate) fn recover(cx: &mut Context) -> Result<Self> {
        let dead: Self = cx.store.get(&totals_key())?.unwrap_or_default();
        cx.room.charge_site(dead.cost);
        Ok(dead)
    }

    pub(crate) fn add(&mut self, cx: &mut Context, queue: QueueName, message: Message, cause: Failure) {
        warn!(id = %message.id, %queue, %cause, "dead letter");
        let cost = room::cost(message.content.size());
        cx.room.charge_site(cost);
        self.count += 1;
        self.cost += cost;
        cx.store.put(totals_key(), self);
        cx.store.put(Table::Dead.key().message(&message.id), &DeadLetter { message, queue, cause });
    }
}
