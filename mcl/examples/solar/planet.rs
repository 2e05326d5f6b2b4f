//! A planet: reads the sun's mass from a retained value, and publishes its own position at each step.

use std::f64::consts::TAU;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::{MissedTickBehavior, interval};
use waypost_mcl::{Client, Qos};

use crate::{PLANETS, Position, Result, SUN, Sun};

const STEP: Duration = Duration::from_millis(100);
const STEPS_IN_A_YEAR: f64 = 100.0;

pub(crate) async fn orbit(client: &Client, name: &str, radius: f64) -> Result<()> {
    // While this subscription lasts, the local site keeps a copy of the sun's retained value.
    let mut changes = client.subscribe(SUN).await?;
    let mut steps = interval(STEP);
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut mass, mut angle) = (0.0, 0.0_f64);
    loop {
        tokio::select! {
            change = changes.try_next() => {
                let Some(change) = change? else { return Ok(()) };
                change.ack().await?;
                mass = weigh(client).await?;
            }
            _ = steps.tick(), if mass > 0.0 => {
                let period = (radius.powi(3) / mass).sqrt();
                angle += TAU / period / STEPS_IN_A_YEAR;
                let position = Position { x: radius * angle.cos(), y: radius * angle.sin(), period };
                // The next position follows soon, so best effort is enough.
                let topic = format!("{PLANETS}.{name}");
                client.publish(&topic, serde_json::to_vec(&position)?).qos(Qos::BestEffort).await?;
            }
        }
    }
}

/// The total mass of all suns. Each site that publishes a sun has its own retained value.
async fn weigh(client: &Client) -> Result<f64> {
    let suns = client.retained(SUN, Some("body.mass > 0")).await?;
    suns.iter().map(|sun| Ok(serde_json::from_slice::<Sun>(sun.body())?.mass)).sum()
}
