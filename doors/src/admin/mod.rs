//! The door through which admin sites run a mesh. Every site that may have messages opens it, without a table in the config.
//!
//! At each site, it serves the two reserved queues: [`command`] runs commands, and `part.rs` takes the site's part of the
//! fleet config. At an admin site, `sender.rs` also sends every site its part, and keeps the record in [`rollout`]. The core
//! has already refused any order that is not from an admin site.

pub mod command;
mod part;
pub mod rollout;
mod sender;
mod trial;

use std::path::Path;
use std::sync::Arc;

use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use tokio::sync::{mpsc, oneshot};
use waypost_mcl::administration::{Order, Task};
use waypost_mcl::{Client, Connect, Content, Delivery, Error, wire};
use waypost_site::Site;
use waypost_site::fleet_state::FleetState;

use self::command::{Actor, Command, Commands, Output};
use self::part::{Part, Parts};
use crate::delivery::WorkerOptions;
use crate::door::{Context, Door, DoorError, Service};
use crate::workers::Workers;

/// What the door needs from the `waypost` command, which has the commands and applies the config.
#[derive(Clone)]
pub struct Administration {
    /// Runs a command at the site in a folder, and blocks until it has ended.
    pub run_command: fn(&Path, Actor, &[String]) -> Output,
    /// Where to ask for another part of the fleet config to be put in force.
    pub reconfigure: mpsc::Sender<Reconfiguration>,
}

/// A request to put a part of the fleet config in force, and to save it.
pub struct Reconfiguration {
    /// The state to save, which holds the part.
    pub state: Arc<FleetState>,
    /// Whether the request fails if a door of the new config cannot open. Otherwise that door keeps trying.
    pub must_open: bool,
    /// Where to say whether the part is in force, or why nothing has changed.
    pub answer: oneshot::Sender<Result<(), String>>,
}

#[derive(PartialEq)]
pub(crate) struct AdminDoor;

impl Door for AdminDoor {
    fn name(&self) -> String {
        "remote administration".into()
    }

    fn connect(&self, dir: &Path) -> Connect {
        Client::connect(dir).streaming().administering("fleet config")
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let site = site.clone();
        Ok(Service::new(async move |context: Context| {
            let worker = |queue| Workers { queue, count: 1, options: WorkerOptions::default() };
            let (commands, parts) = (Commands::new(&site, &context), Parts::new(&site, &context));
            let closing = &context.closing.begun;
            tokio::join!(
                worker(Command::queue()).run(&commands, &context),
                async {
                    closing.run_until_cancelled(parts.resume()).await;
                    worker(Part::queue()).run(&parts, &context).await;
                },
                closing.run_until_cancelled(sender::keep_sites_up_to_date(&context.client)),
            );
        }))
    }
}

/// The task in an order, if the order is meant for this site. The error is the reason for rejecting it.
fn task_in<T: DeserializeOwned>(client: &Client, delivery: &Delivery) -> Result<T, String> {
    let Order { heading, task } =
        wire::decode_known(delivery.body()).map_err(|_| "this release cannot read the order")?;
    if heading.site == client.site() {
        Ok(task)
    } else {
        Err(format!("the order was meant for \"{}\"", heading.site))
    }
}

/// Reads the reply to an order.
async fn read_reply<T: DeserializeOwned>(client: &Client, reply: &Content) -> Result<T, Error> {
    // The reply comes from another site, and is read into memory.
    if reply.large.as_ref().is_some_and(|large| large.size > command::OUTPUT_BYTES as u64 + (1 << 20)) {
        return Err(crate::body::unreadable(crate::body::too_large(command::OUTPUT_BYTES as u64)));
    }
    let pieces: Vec<_> = client.download(reply).try_collect().await?;
    wire::decode_known(&pieces.concat())
        .map_err(|error| crate::body::unreadable(std::io::Error::other(error)))
}
