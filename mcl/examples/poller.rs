//! Makes a request, prints its id and exits. A second run, given that id, waits for the reply.
//!
//!     cargo run -p waypost-mcl --example poller -- shout@hq hello
//!     cargo run -p waypost-mcl --example poller -- ID

use waypost_mcl::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let client = Client::connect_local().await?;

    match arguments.as_slice() {
        [to, body] => println!("{}", client.call(to, body.as_str()).await?.id()),
        [id] => {
            let reply = client.poller(id.parse()?).wait().await?;
            println!("{}", String::from_utf8_lossy(reply.body()));
        }
        _ => return Err("usage: poller ADDRESS BODY, then poller ID".into()),
    }
    Ok(client.close().await?)
}
