//! Sends one urgent message, then a thousand through a pipeline.
//!
//!     cargo run -p waypost-mcl --example send -- readings@hq

use futures_util::{StreamExt, TryStreamExt, stream};
use waypost_mcl::{Client, Priority};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let to = std::env::args().nth(1).ok_or("usage: send ADDRESS")?;
    let client = Client::connect_local().on_event(|event| eprintln!("{event}")).await?;

    let id = client.send(&to, "door open").priority(Priority::High).header("sensor", "door").await?;
    println!("{id}");

    let readings = stream::iter(1..=1000).map(|number| format!("reading {number}"));
    let mut ids = client.send_all(&to, readings).await?;
    while let Some(id) = ids.try_next().await? {
        println!("{id}");
    }
    Ok(client.close().await?)
}
