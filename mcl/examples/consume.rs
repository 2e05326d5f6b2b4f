//! Prints the messages in a queue, until it has been empty for a second.
//!
//!     cargo run -p waypost-mcl --example consume -- readings

use std::time::Duration;

use futures_util::StreamExt;
use waypost_mcl::{Client, ErrorKind};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let queue = std::env::args().nth(1).ok_or("usage: consume QUEUE")?;
    let client = Client::connect_local().await?;

    let mut messages = client.consume(queue).prefetch(1000).timeout(Duration::from_secs(1)).await?;
    while let Some(next) = messages.next().await {
        let delivery = match next {
            Err(error) if error.kind() == ErrorKind::TimedOut => break,
            next => next?,
        };
        println!("{}", String::from_utf8_lossy(delivery.body()));
        // The ack is not awaited, so that many acks share a commit. `close` waits for them all.
        delivery.ack();
    }
    Ok(client.close().await?)
}
