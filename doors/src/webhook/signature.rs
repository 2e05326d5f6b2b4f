//! Signs webhook posts according to the Standard Webhooks specification.

use std::str::FromStr;
use std::time::SystemTime;

use axum::http::HeaderMap;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use ring::hmac;
use waypost_mcl::{Delivery, Error, Message};

use crate::web::headers;

/// The prefix of a key whose bytes follow in base64. A key without it is used as written.
const PREFIX: &str = "whsec_";

/// The fewest bytes in a key, and the most keys that sign one post.
const SHORTEST_KEY: usize = 16;
const MOST_KEYS: usize = 4;

/// The keys in a secret file, one on each line. Every key signs every post, so that keys can be rotated.
pub(super) struct Keys(Vec<hmac::Key>);

impl FromStr for Keys {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |line: &str| {
            let key = match line.strip_prefix(PREFIX) {
                Some(encoded) => BASE64_STANDARD.decode(encoded).map_err(|_| {
                    format!("the text after {PREFIX} is not base64; copy the whole key again")
                })?,
                None => line.into(),
            };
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

    /// Adds `webhook-id`, `webhook-timestamp` and `webhook-signature`.
    pub(super) async fn sign(&self, head: &mut HeaderMap, delivery: &Delivery) -> Result<(), Error> {
        let id = headers::value(id_of(delivery.message()));
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut signatures = Vec::from_iter(self.0.iter().map(hmac::Context::with_key));
        let mut add = |bytes: &[u8]| signatures.iter_mut().for_each(|signature| signature.update(bytes));
        add(&[id.as_bytes(), format!(".{time}.").as_bytes()].concat());
        let mut pieces = delivery.download();
        while let Some(piece) = pieces.try_next().await? {
            add(&piece);
        }
        let signatures = signatures.into_iter().map(|it| format!("v1,{}", BASE64_STANDARD.encode(it.sign())));
        head.insert("webhook-id", id);
        head.insert("webhook-timestamp", time.into());
        head.insert("webhook-signature", headers::value(Vec::from_iter(signatures).join(" ")));
        Ok(())
    }
}

/// The `webhook-id` of a message. The signature covers no other field of the message but its body, so the id of an
/// outcome also names its request and result. Dots become `~`, since dots separate the signed fields.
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
