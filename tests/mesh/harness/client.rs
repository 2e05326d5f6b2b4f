//! Tests that use the Rust client.

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use waypost_mcl::{Client, Consumer, Delivery};

use super::{PATIENCE, Site};

/// Runs a test with a client of `site`. The client's task runs only while the test awaits.
pub(crate) fn with_client(mut site: Site, test: impl AsyncFnOnce(&mut Site, Client)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = Client::connect(&site.dir).await.unwrap();
        tokio::time::timeout(PATIENCE, test(&mut site, client)).await.expect("the test ends in time");
    });
}

pub(crate) async fn next(consumer: &mut Consumer) -> Delivery {
    consumer.try_next().await.unwrap().unwrap()
}

pub(crate) fn numbers(count: usize) -> impl Stream<Item = String> {
    stream::iter(0..count).map(|number| number.to_string())
}
