//! A small solar system. Run each part as a program of its own, at any site and in any order.
//!
//!     cargo run -p waypost-mcl --example solar -- sun 1
//!     cargo run -p waypost-mcl --example solar -- planet earth 1
//!     cargo run -p waypost-mcl --example solar -- display
//!
//! The parts know only topics, not each other. The sun is a retained value, so it outlives the program that published
//! it.

mod display;
mod planet;

use serde::{Deserialize, Serialize};
use waypost_mcl::Client;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const SUN: &str = "solar.sun";

/// The prefix of the planets' topics. Each planet adds its name as the last word.
const PLANETS: &str = "solar.planet";

#[derive(Serialize, Deserialize)]
struct Sun {
    /// The mass, in solar masses.
    mass: f64,
}

/// A planet's position in astronomical units from the sun, and its orbital period in Earth years.
#[derive(Serialize, Deserialize)]
struct Position {
    x: f64,
    y: f64,
    period: f64,
}

fn positive(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    Ok(number.ok_or_else(|| format!("{text:?} is not a number above 0"))?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let client = Client::connect_local().await?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["sun", mass] => {
            client
                .publish(SUN, serde_json::to_vec(&Sun { mass: positive(mass)? })?)
                .retain()
                .supersede()
                .await?;
        }
        ["planet", name, radius] => planet::orbit(&client, name, positive(radius)?).await?,
        ["display"] => display::follow(&client).await?,
        _ => return Err("usage: solar sun MASS | planet NAME RADIUS | display".into()),
    }
    Ok(client.close().await?)
}
