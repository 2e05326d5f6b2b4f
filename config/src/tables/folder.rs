//! The `[[folder]]` table, for the door that sends a folder's files or saves messages as files.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use waypost_mcl::{QueueName, Recipients};

use super::doors::recipients;
use super::queue::check_permanent;
use super::units::Period;
use crate::settings::Settings;
use crate::text::Fault;

/// A `[[folder]]` table. It has `watch` and `to` at the sending site, and `queue` and `save` at the receiving one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table headed [[folder]], with two brackets")]
pub struct FolderConfig {
    /// The folder whose files are sent and then removed.
    pub watch: Option<PathBuf>,
    /// Where the files are sent.
    #[serde(serialize_with = "recipients::serialize", deserialize_with = "recipients::any")]
    pub to: Option<Recipients>,
    /// How long a file must have stayed unchanged before it is sent.
    pub settle: Option<Period>,
    /// The queue whose messages are saved.
    pub queue: Option<QueueName>,
    /// The folder in which the messages are saved.
    pub save: Option<PathBuf>,
}

impl FolderConfig {
    /// Checks the table. `all` holds every `[[folder]]` table of the site, including this one.
    pub(super) fn check(&self, all: &[Self], settings: &Settings) -> Result<(), Fault> {
        match self {
            Self { watch: Some(watch), to: Some(_), queue: None, save: None, .. } => {
                let others = all.iter().filter(|other| !std::ptr::eq(*other, self));
                match others.filter_map(|other| other.watch.as_ref()).find(|other| other.starts_with(watch)) {
                    Some(other) => Err(Fault::new(format!(
                        "another table watches {other:?}, whose files would be sent twice; keep one, and name all \
                         the sites in its `to`"
                    ))
                    .within("watch")),
                    None => Ok(()),
                }
            }
            Self { watch: None, to: None, settle: None, queue: Some(queue), save: Some(_) } => {
                check_permanent(&queue.without_group(), settings)
            }
            _ => Err(Fault::new(
                "a table configures one end; at the sending site give watch and to (and optionally settle), and at the \
                 receiving site give queue and save",
            )),
        }
    }
}
