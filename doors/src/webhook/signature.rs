//! Signing posts as the Standard Webhooks specification has it.

use std::str::FromStr;
use std::time::SystemTime;

use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use ring::hmac;
use waypost_mcl::{Delivery, Error, Message};

use crate::web::headers;

/// What the text of a key starts with. Its bytes follow, in base64.
const PREFIX: &str = "whsec_";

/// The fewest bytes in a key, and the most keys that sign one post.
const SHORTEST_KEY: usize = 16;
const MOST_KEYS: usize = 4;

/// The keys in a secret file, one on each line. Each signs every post, so that a receiver can move from one to the next.
pub(super) struct Keys(Vec<hmac::Key>);

impl FromStr for Keys {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |line: &str| {
            let key =
                line.strip_prefix(PREFIX).map_or(Ok(line.into()), |encoded| BASE64_STANDARD.decode(encoded));
            let key =
                key.map_err(|_| format!("what follows {PREFIX} is not base64; copy the key again whole"))?;
            if key.len() < SHORTEST_KEY {
                return Err(format!(
                    "its secret is short enough to be guessed; give at least {SHORTEST_KEY} bytes"
                ));
            }
            Ok(hmac::Key::new(hmac::HMAC_SHA256, &key))
        };
        let keys: Vec<_> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .map(read)
            .collect::<Result<_, _>>()?;
        match keys.len() {
            1..=MOST_KEYS => Ok(Self(keys)),
            _ => Err(format!("it must hold from 1 to {MOST_KEYS} secrets, one on each line")),
        }
    }
}

impl Keys {
    /// The text of a file with one new key.
    pub(super) fn generate() -> String {
        format!("{PREFIX}{}\n", BASE64_STANDARD.encode(waypost_mcl::trust::random::<32>()))
    }

    /// Adds the three headers of the specification.
    pub(super) async fn sign(&self, head: &mut HeaderMap, delivery: &Delivery) -> Result<(), Error> {
        let (id, time) =
            (id_of(delivery.message()), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        let mut signatures = Vec::from_iter(self.0.iter().map(hmac::Context::with_key));
        let mut add = |bytes: &[u8]| signatures.iter_mut().for_each(|signature| signature.update(bytes));
        add(format!("{id}.{time}.").as_bytes());
        let mut pieces = delivery.download();
        while let Some(piece) = pieces.try_next().await? {
            add(&piece);
        }
        let signatures = signatures.into_iter().map(|it| format!("v1,{}", BASE64_STANDARD.encode(it.sign())));
        head.insert("webhook-id", headers::value(id));
        head.insert("webhook-timestamp", time.into());
        head.insert("webhook-signature", headers::value(Vec::from_iter(signatures).join(" ")));
        Ok(())
    }
}

/// The signature covers no header but this id, so the id of an outcome says which request it ends, and how. A dot in a
/// site's name is written `~`, since dots part the fields that are signed.
fn id_of(message: &Message) -> String {
    let id = match &message.outcome {
        Some(outcome) => {
            let end = outcome.failure.as_ref().map_or("replied", |failure| failure.kind());
            format!("{}:{}:{end}", message.id, outcome.request)
        }
        None => message.id.to_string(),
    };
    id.replace('.', "~")
}
