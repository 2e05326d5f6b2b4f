//! Makes a request for each word, and handles each outcome in a callback as it arrives.
//!
//!     cargo run -p waypost-mcl --example callback -- shout@hq one two three

use waypost_mcl::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let to = arguments.next().ok_or("usage: callback ADDRESS WORD...")?;
    let client = Client::connect_local().await?;

    let mut handlers = Vec::new();
    for word in arguments {
        let poller = client.call(&to, word.as_str()).await?;
        handlers.push(poller.on_outcome(move |outcome| match outcome {
            Ok(reply) => println!("{word}: {}", String::from_utf8_lossy(reply.body())),
            Err(error) => eprintln!("{word}: {error}"),
        }));
    }
    for handler in handlers {
        handler.await?;
    }
    Ok(client.close().await?)
}
