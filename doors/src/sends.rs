//! Collects the messages that a door sends for its clients in one transaction.

use std::io::Cursor;
use std::time::Duration;

use waypost_mcl::limits::{BATCH, BODY};
use waypost_mcl::protocol::Batch;
use waypost_mcl::{Client, Content, Error, ErrorKind, Options, Recipients, Upload};

use crate::body;

/// The longest pause before a commit is tried again at a full site.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Sends {
    pub(crate) batches: Vec<Batch>,
    /// The uploads that the batches refer to, which are discarded if the transaction is refused.
    pub(crate) uploads: Vec<Upload>,
}

impl Sends {
    /// Uploads a body that is too large to send inline, and returns the content that refers to it.
    pub(crate) async fn prepare(&mut self, client: &Client, mut content: Content) -> Result<Content, Error> {
        if content.body.len() > BODY {
            let size = Some(content.body.len() as u64);
            let taken =
                Box::pin(body::take(client, Cursor::new(std::mem::take(&mut content.body)), size)).await?;
            content.large = taken.content.large;
            self.uploads.extend(taken.upload);
        }
        Ok(content)
    }

    /// Adds a message to the last batch, or to a new one.
    pub(crate) async fn add(
        &mut self,
        client: &Client,
        to: &Recipients,
        options: Options,
        content: Content,
    ) -> Result<(), Error> {
        let content = self.prepare(client, content).await?;
        let fits =
            |last: &&mut Batch| last.to == *to && last.options == options && last.messages.len() < BATCH;
        match self.batches.last_mut().filter(fits) {
            Some(last) => last.messages.push(content),
            None => {
                let (to, messages, dedup_ids) = (to.clone(), vec![content], Vec::new());
                self.batches.push(Batch { to, options, pipeline: None, messages, dedup_ids });
            }
        }
        Ok(())
    }
}

/// Whether a refusal is no fault of the messages, so that they wait.
pub(crate) fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Full | ErrorKind::Draining | ErrorKind::Busy | ErrorKind::Closed)
}
