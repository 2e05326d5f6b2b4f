//! Answers each request in a queue with its text in capitals.
//!
//!     cargo run -p waypost-mcl --example serve -- shout

use futures_util::TryStreamExt;
use waypost_mcl::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let queue = std::env::args().nth(1).ok_or("usage: serve QUEUE")?;
    let client = Client::connect_local().await?;

    let mut requests = client.consume(queue).await?;
    while let Some(request) = requests.try_next().await? {
        match str::from_utf8(request.body()).map(str::to_uppercase) {
            Ok(answer) => request.reply(answer).await?,
            Err(error) => request.reject(error.to_string()).await?,
        }
    }
    Ok(())
}
