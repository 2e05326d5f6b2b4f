//! The display: subscribes to every planet's position, and prints the planets as they join, move and leave.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::{MissedTickBehavior, interval};
use waypost_mcl::Client;

use crate::{PLANETS, Position, Result};

const FRAME: Duration = Duration::from_millis(250);

/// A planet that publishes nothing for this many frames is taken to have left. This also covers a program that crashed.
const SILENT_FRAMES: u32 = 6;

pub(crate) async fn follow(client: &Client) -> Result<()> {
    let mut positions = client.subscribe(format!("{PLANETS}.*")).prefetch(100).await?;
    let mut frames = interval(FRAME);
    frames.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut planets = BTreeMap::<String, (Position, u32)>::new();
    loop {
        tokio::select! {
            delivery = positions.try_next() => {
                let Some(delivery) = delivery? else { return Ok(()) };
                let message = delivery.message();
                if let Some(name) = message.topic.as_ref().and_then(|topic| topic.words().last())
                    && let Ok(position) = serde_json::from_slice(message.body())
                    && planets.insert(name.to_owned(), (position, 0)).is_none()
                {
                    println!("{name} joins from {}", message.id.origin());
                }
                delivery.ack();
            }
            _ = frames.tick() => {
                for (name, _) in planets.extract_if(.., |_, (_, silent)| *silent == SILENT_FRAMES) {
                    println!("{name} leaves");
                }
                for (name, (Position { x, y, period }, silent)) in &mut planets {
                    *silent += 1;
                    println!("{name}, with a year of {period:.2}, is at {x:+.2} {y:+.2}");
                }
            }
        }
    }
}
