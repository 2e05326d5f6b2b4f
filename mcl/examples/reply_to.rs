//! Makes a request whose outcome goes to a third party: a queue at any site.
//!
//!     cargo run -p waypost-mcl --example reply_to -- shout@hq hello answers@depot

use waypost_mcl::Client;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [to, body, answers] = arguments.as_slice() else {
        return Err("usage: reply_to ADDRESS BODY REPLY_ADDRESS".into());
    };
    let client = Client::connect_local().await?;

    // The third party finds this id in the `outcome` of the message that it receives.
    let id = client.call(to, body.as_str()).reply_to(answers).await?;
    println!("{id}");
    Ok(client.close().await?)
}
