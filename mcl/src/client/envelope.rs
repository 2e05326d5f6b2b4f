//! The recipients and options that all messages of one send share, and their validation.
//!
//! The [`Sending`](super::Sending) builder fills in an [`Envelope`]. Single sends, pipelines and transactions then use
//! it to build their batches.

use std::time::{Duration, Instant, SystemTime};

use super::confirm::Confirming;
use super::exchange::Exchange;
use super::state::OnNotice;
use super::{Client, Error, Result};
use crate::limits::LONGEST_TIME;
use crate::protocol::{Answer, Batch, Request};
use crate::{Ack, Content, Due, Invalid, MessageId, Options, Qos, Recipients, SiteName, check_key};

/// Where the dedup ids of a send come from.
pub(super) enum Dedup {
    /// The dedup id of a single message, or the prefix of the numbered ids in a pipeline.
    Id(String),
    /// A function that gives each message's dedup id.
    By(Box<dyn Fn(&Content) -> String + Send + Sync>),
}

/// Everything about a send except the content of its messages.
pub(super) struct Envelope {
    pub(super) client: Client,
    pub(super) to: Recipients,
    pub(super) options: Options,
    pub(super) headers: Vec<(String, String)>,
    pub(super) event_time: Option<SystemTime>,
    pub(super) dedup: Option<Dedup>,
    pub(super) ack: Ack,
    pub(super) timeout: Option<Duration>,
    pub(super) on_notice: Option<OnNotice>,
}

impl Envelope {
    pub(super) fn new(client: Client, to: Recipients, options: Options) -> Self {
        Self {
            client,
            to,
            options,
            headers: Vec::new(),
            event_time: None,
            dedup: None,
            ack: Ack::Stored,
            timeout: None,
            on_notice: None,
        }
    }

    /// Applies the connection's defaults, and validates the result.
    pub(super) fn validated(mut self) -> Result<Self> {
        self.client.apply_defaults(&self.to, &mut self.options);
        self.options.awaited |= self.ack == Ack::Delivered;
        check_send(&self.to, Some(&self.client.site()), &self.options, self.ack, self.dedup.is_some())?;
        if let Some(Dedup::Id(id)) = &self.dedup {
            check_key(id)?;
        }
        self.prepare(Content::default())?;
        Ok(self)
    }

    /// Adds the shared headers and event time to a message, and validates it.
    pub(super) fn prepare(&self, mut content: Content) -> Result<Content, Invalid> {
        content.headers.extend_from_slice(&self.headers);
        content.event_time = content.event_time.or(self.event_time);
        content.check().map(|()| content)
    }

    /// The dedup id of a message. `number` is the message's position in a pipeline, from 1.
    pub(super) fn dedup_id(&self, content: &Content, number: Option<u64>) -> Result<Option<String>, Invalid> {
        let id = match (&self.dedup, number) {
            (None, _) => return Ok(None),
            (Some(Dedup::Id(id)), None) => id.clone(),
            (Some(Dedup::Id(prefix)), Some(number)) => format!("{prefix}:{number}"),
            (Some(Dedup::By(id_of)), _) => id_of(content),
        };
        check_key(&id).map(|()| Some(id))
    }

    /// An empty batch with this envelope's recipients and options.
    pub(super) fn batch(&self, pipeline: Option<u64>) -> Batch {
        let (to, options) = (self.to.clone(), self.options.clone());
        Batch { to, options, pipeline, messages: Vec::new(), dedup_ids: Vec::new() }
    }

    pub(super) fn batch_of_one(&self, content: Content) -> Result<Batch, Invalid> {
        let content = self.prepare(content)?;
        let dedup_ids = Vec::from_iter(self.dedup_id(&content, None)?);
        Ok(Batch { messages: vec![content], dedup_ids, ..self.batch(None) })
    }

    pub(super) fn start(&self, batch: Batch) -> Result<Exchange> {
        Exchange::start_with_notices(
            &self.client,
            &Request::Send(batch),
            self.timeout,
            self.on_notice.clone(),
        )
    }

    /// Sends one message, and waits for its [`Ack`] level. One time-out covers both steps.
    pub(super) async fn send(&self, content: Content) -> Result<MessageId> {
        let start = Instant::now();
        let id = match self.start(self.batch_of_one(content)?)?.answer().await? {
            Answer::Accepted { first, .. } => first,
            other => return Err(Error::from_answer(other)),
        };
        let left = self.timeout.map(|limit| limit.saturating_sub(start.elapsed()));
        Confirming::start(&self.client, id, 1, self.ack, left).await
    }
}

/// Checks that the options of a send are consistent. `here` is the sender's site, if that is known.
#[doc(hidden)]
pub fn check_send(
    to: &Recipients,
    here: Option<&SiteName>,
    options: &Options,
    ack: Ack,
    has_dedup_id: bool,
) -> Result<(), Invalid> {
    options.check_for(to)?;
    if options.qos == Some(Qos::BestEffort) && (has_dedup_id || ack != Ack::Stored) {
        return Err(Invalid::BestEffort);
    }
    if ack == Ack::Copied && matches!(to, Recipients::One(to) if to.site().is_none() || to.site() == here) {
        return Err(Invalid::CopyOfLocal);
    }
    if let Some(Due::At(time)) = options.due {
        let wait = time.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        if wait > LONGEST_TIME {
            return Err(Invalid::Time);
        }
        if options.ttl.is_some_and(|ttl| wait >= ttl) {
            return Err(Invalid::DueAfterExpiry);
        }
    }
    Ok(())
}
