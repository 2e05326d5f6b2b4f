//! Helpers for tests that use the Rust client against a real agent.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use waypost_mcl::{Client, Consumer, Delivery};

use super::{Site, WAIT_LIMIT};

/// Runs `test` with a client connected to `site`. The runtime has one thread, so the client's background task makes
/// progress only while the test awaits.
pub(crate) fn with_client(mut site: Site, test: impl AsyncFnOnce(&mut Site, Client)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = Client::connect(&site.dir).await.unwrap();
        tokio::time::timeout(WAIT_LIMIT, test(&mut site, client)).await.expect("the test timed out");
    });
}

/// Waits for the consumer's next delivery.
pub(crate) async fn next(consumer: &mut Consumer) -> Delivery {
    consumer.try_next().await.unwrap().unwrap()
}

/// Yields the message bodies "0", "1" and so on, `count` in all.
pub(crate) fn numbers(count: usize) -> impl Stream<Item = String> {
    stream::iter(0..count).map(|number| number.to_string())
}
