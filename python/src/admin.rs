//! The requests that follow a message or administer the site. Their arguments and results are plain data, so they cross
//! to and from Python as JSON.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::fs::File;
use waypost_mcl::{Client, DeadLetter, Query, Which};

use crate::error::{Error, Result};
use crate::values::parse;

/// Each variant is named after the method of the Python client that makes it.
#[derive(Deserialize)]
#[serde(tag = "method", rename_all = "snake_case")]
pub(crate) enum Admin {
    Confirm { id: String, ack: String },
    Trace { id: String },
    Cancel { id: String },
    Status,
    Routes,
    Sites,
    Links,
    Ping { site: String },
    PauseLink { name: String },
    ResumeLink { name: String },
    AddSubscription { pattern: String, queue: String, filter: Option<String> },
    RemoveSubscription { pattern: String, queue: String, filter: Option<String> },
    Lists,
    SetList { name: String, sites: Vec<String> },
    DeleteList { name: String },
    DeadLetters { queue: Option<String> },
    RetryDead { letters: Vec<DeadLetter> },
    PurgeDead { letters: Vec<DeadLetter> },
    Replies,
    ForgetReplies { ids: Vec<String> },
    ForgetLosses,
    PurgeQueue { queue: String },
    DeleteQueue { queue: String },
    Redirect { old: String, new: String },
    ExportFile { site: String, path: PathBuf },
    ImportFile { path: PathBuf },
}

impl Admin {
    pub(crate) async fn run(self, client: Client, timeout: Option<Duration>) -> Result<String> {
        match self {
            Self::Confirm { id, ack } => answer(client.confirm(&parse(&id)?, parse(&ack)?), timeout).await,
            Self::Trace { id } => answer(client.trace(&parse(&id)?), timeout).await,
            Self::Cancel { id } => answer(client.cancel(&parse(&id)?), timeout).await,
            Self::Status => answer(client.status(), timeout).await,
            Self::Routes => answer(client.routes(), timeout).await,
            Self::Sites => answer(client.sites(), timeout).await,
            Self::Links => answer(client.links(), timeout).await,
            Self::Ping { site } => answer(client.ping(site), timeout).await,
            Self::PauseLink { name } => answer(client.pause_link(name), timeout).await,
            Self::ResumeLink { name } => answer(client.resume_link(name), timeout).await,
            Self::AddSubscription { pattern, queue, filter } => {
                answer(client.add_subscription(pattern, queue, filter.as_deref()), timeout).await
            }
            Self::RemoveSubscription { pattern, queue, filter } => {
                answer(client.remove_subscription(pattern, queue, filter.as_deref()), timeout).await
            }
            Self::Lists => answer(client.lists(), timeout).await,
            Self::SetList { name, sites } => answer(client.set_list(name, sites), timeout).await,
            Self::DeleteList { name } => answer(client.delete_list(name), timeout).await,
            Self::DeadLetters { queue } => {
                let which = queue.as_deref().map(parse).transpose()?.map_or(Which::All, Which::Queue);
                answer(client.dead_letters(which), timeout).await
            }
            Self::RetryDead { letters } => answer(client.retry_dead_copies(&letters), timeout).await,
            Self::PurgeDead { letters } => answer(client.purge_dead_copies(&letters), timeout).await,
            Self::Replies => answer(client.replies(), timeout).await,
            Self::ForgetReplies { ids } => {
                let ids = ids.iter().map(|id| parse(id)).collect::<Result<_>>()?;
                answer(client.forget_replies(Which::Ids(ids)), timeout).await
            }
            Self::ForgetLosses => answer(client.forget_losses(), timeout).await,
            Self::PurgeQueue { queue } => answer(client.purge_queue(queue), timeout).await,
            Self::DeleteQueue { queue } => answer(client.delete_queue(queue), timeout).await,
            Self::Redirect { old, new } => answer(client.redirect(old, new), timeout).await,
            Self::ExportFile { site, path } => {
                let file = File::create_new(&path).await?;
                let export = async {
                    let exported = client.export(site, file.try_clone().await?).timeout(timeout).await?;
                    file.sync_all().await?;
                    File::open(std::path::absolute(&path)?.with_file_name(".")).await?.sync_all().await?;
                    Ok::<_, Error>(exported)
                };
                // Part of a stick is of no use, and its name would be in the way of another try.
                let exported = export.await.inspect_err(|_| _ = std::fs::remove_file(&path))?;
                Ok(json!({ "parcels": exported.parcels, "open_to_all": exported.open_to_all }).to_string())
            }
            Self::ImportFile { path } => answer(client.import(File::open(path).await?), timeout).await,
        }
    }
}

async fn answer<T: Serialize + 'static>(query: Query<T>, timeout: Option<Duration>) -> Result<String> {
    serde_json::to_string(&query.timeout(timeout).await?).map_err(Error::invalid)
}
