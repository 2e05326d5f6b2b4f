//! Moves each message of a queue to several addresses. Even if this process or its agent crashes, each message is
//! either still in the queue, or has been sent exactly once to every address.
//!
//!     cargo run -p waypost-mcl --example transaction -- orders picking@depot billing@hq

use std::time::Duration;

use futures_util::StreamExt;
use waypost_mcl::{Client, ErrorKind};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [queue, addresses @ ..] = &arguments[..] else {
        return Err("usage: transaction QUEUE ADDRESS...".into());
    };
    if addresses.is_empty() {
        return Err("name at least one address to move the messages to".into());
    }
    let client = Client::connect_local().await?;

    let mut orders = client.consume(queue).timeout(Duration::ZERO).await?;
    while let Some(order) = orders.next().await {
        let order = match order {
            Err(error) if error.kind() == ErrorKind::TimedOut => break,
            order => order?,
        };
        let mut transaction = client.transaction();
        for address in addresses {
            transaction.add(client.send(address, order.message().content.clone()));
        }
        transaction.ack(order);
        println!("sent {} copies", transaction.commit().await?.len());
    }
    Ok(client.close().await?)
}
