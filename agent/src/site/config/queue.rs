//! The settings of one queue.

use std::num::{NonZeroU32, NonZeroU64};

use serde::{Deserialize, Serialize};

use super::units::{Size, some_word};
use crate::core::QueueSettings;
use crate::text::Fault;

/// A `[queue.NAME]` table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [queue.NAME] table")]
pub struct QueueConfig {
    /// The most messages in the queue.
    pub max_messages: Option<NonZeroU64>,
    /// The most bytes in the queue.
    pub max_bytes: Option<Size>,
    /// What happens at either limit.
    #[serde(deserialize_with = "some_word")]
    pub when_full: Option<WhenFull>,
    /// The deliveries after which a message that is not done becomes a dead letter.
    pub max_attempts: Option<NonZeroU32>,
}

/// What a full queue does with a new message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenFull {
    /// It pushes back on the sender.
    Refuse,
    /// It drops its oldest to make room.
    DropOldest,
}

impl QueueConfig {
    pub(super) fn check(&self) -> Result<(), Fault> {
        if self.when_full.is_some() && self.max_messages.is_none() && self.max_bytes.is_none() {
            let message = "the queue has no limit to be full at; add max_messages or max_bytes";
            return Err(Fault::new(message).within("when_full"));
        }
        Ok(())
    }

    pub(super) fn settings(&self) -> QueueSettings {
        QueueSettings {
            max_messages: self.max_messages.map(NonZeroU64::get),
            max_bytes: self.max_bytes.map(Size::bytes),
            drops_oldest: self.when_full == Some(WhenFull::DropOldest),
            max_attempts: self.max_attempts.map(NonZeroU32::get),
        }
    }
}
