//! Keeps a token revoked on all the machines of a site whose store is in PostgreSQL.
//!
//! Each machine has its own file of tokens. The active one writes the hashes of those that it has revoked to the store, and
//! removes from its own file any token whose hash is there.

use std::collections::BTreeSet;

use tokio::time::sleep;
use waypost_mcl::protocol::DoorTransaction;
use waypost_mcl::{Client, wire};
use waypost_site::Site;

use crate::delivery::Outage;
use crate::door::{Context, Door, DoorError, Service, blocking};
use crate::tokens::{POLL_INTERVAL, TokenFiles, TokenHash};

/// Starts the name of the row of each revoked token.
const ROWS: &str = "revoked-token/";

#[derive(PartialEq)]
pub(crate) struct RevokedTokens;

impl Door for RevokedTokens {
    fn name(&self) -> String {
        "the sharing of revoked tokens".into()
    }

    fn open(&self, site: &Site) -> Result<Service, DoorError> {
        let site = site.clone();
        Ok(Service::new(async move |Context { client, closing, health, .. }| {
            let share = async {
                let mut files = TokenFiles::named(&site);
                loop {
                    if files.read_if_changed().is_some() {
                        while let Err(outage) = exchange(&site, &client).await {
                            health.outage(&outage.cause);
                            sleep(POLL_INTERVAL).await;
                        }
                        health.clear();
                    }
                    sleep(POLL_INTERVAL).await;
                }
            };
            closing.begun.run_until_cancelled(share).await;
        }))
    }
}

/// Adds this machine's revocations to the store, and applies all of the store's to this machine.
async fn exchange(site: &Site, client: &Client) -> Result<(), Outage> {
    let rows = client.door_rows(ROWS).await.map_err(Outage::down)?;
    let mut revoked: BTreeSet<TokenHash> =
        rows.iter().filter_map(|(_, row)| wire::decode_known(row).ok()).collect();
    for hash in site.revoked_tokens().map_err(Outage::down)? {
        if revoked.insert(hash) {
            let rows = vec![(format!("{ROWS}{}", blake3::Hash::from(hash)), Some(wire::encode(&hash)))];
            client
                .commit_for_door(DoorTransaction { rows, ..DoorTransaction::default() })
                .await
                .map_err(Outage::down)?;
        }
    }
    let site = site.clone();
    blocking(move || site.revoke_tokens_among(&revoked)).await.map_err(Outage::down)
}
