//! The `[[webhook]]` table, for the door that posts a queue's messages to a URL.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use waypost_mcl::QueueName;

use super::doors::{HIDDEN, Url, Workers, check_ca};
use super::proxy::{self, Proxy};
use super::queue::check_permanent;
use super::units::Period;
use crate::settings::Settings;
use crate::text::Fault;

/// The most headers that a table may add.
const MOST_HEADERS: usize = 32;

/// Prefixes of the header names that the door sets itself.
const OWN_HEADERS: [&str; 6] =
    ["connection", "content-length", "idempotency-key", "transfer-encoding", "waypost-", "webhook-"];

/// A `[[webhook]]` table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table headed [[webhook]], with two brackets")]
pub struct WebhookConfig {
    /// The queue whose messages are posted.
    pub queue: QueueName,
    /// The URL to which the messages are posted.
    pub url: Option<Url>,
    /// A file that holds the URL, as an alternative to `url` when the URL is a secret.
    pub url_file: Option<PathBuf>,
    /// How many messages are posted at once. With more than one, only order keys keep messages in order.
    #[serde(default)]
    pub workers: Workers,
    /// The longest that one attempt may take.
    #[serde(default = "Period::seconds::<30>")]
    pub timeout: Period,
    /// Extra headers for every post.
    pub headers: Option<Headers>,
    /// A file of further extra headers, one `Name: value` on each line.
    pub headers_file: Option<PathBuf>,
    /// The file with the keys that sign the posts, in place of the one that the agent makes.
    pub secret_file: Option<PathBuf>,
    /// A PEM file with the certificates to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The proxy to go through, in place of the environment's.
    pub proxy: Option<Proxy>,
    /// A file that holds the proxy's URL, as an alternative to `proxy`.
    pub proxy_file: Option<PathBuf>,
}

impl WebhookConfig {
    pub(super) fn check(&self, settings: &Settings) -> Result<(), Fault> {
        if self.url.is_some() == self.url_file.is_some() {
            return Err(Fault::new("a webhook posts to one URL; give either url or url_file"));
        }
        check_permanent(&self.queue.without_group(), settings)?;
        proxy::check(self.proxy.as_ref(), self.proxy_file.as_ref())?;
        self.url.iter().try_for_each(|url| check_ca(url, self.ca_file.as_ref()))
    }
}

/// HTTP headers from a config. Their values may be secrets, so they are never printed or quoted in an error.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "toml::Value", into = "BTreeMap<String, &'static str>")]
pub struct Headers(pub HeaderMap);

impl Headers {
    fn from_pairs<'a>(
        pairs: impl Iterator<Item = Option<(&'a str, &'a str)>>,
        form: &str,
    ) -> Result<Self, String> {
        let mut headers = HeaderMap::new();
        for pair in pairs {
            let (name, value) = pair.ok_or(form)?;
            let name: HeaderName = name.trim().parse().map_err(|_| form)?;
            if OWN_HEADERS.iter().any(|own| name.as_str().starts_with(own)) {
                return Err(format!("{name} is a header that the webhook sets itself; leave it out"));
            }
            if headers.len() == MOST_HEADERS {
                return Err(format!("a webhook may add at most {MOST_HEADERS} headers; leave some out"));
            }
            let mut value: HeaderValue = value
                .trim()
                .parse()
                .map_err(|_| format!("the value of {name} has a control character; remove it"))?;
            value.set_sensitive(true);
            headers.append(name, value);
        }
        Ok(Self(headers))
    }
}

impl TryFrom<toml::Value> for Headers {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        const FORM: &str =
            "headers must be a table with text values; write them like { Authorization = \"Bearer TOKEN\" }";
        let table = value.as_table().ok_or(FORM)?;
        Self::from_pairs(table.iter().map(|(name, value)| Some((name.as_str(), value.as_str()?))), FORM)
    }
}

impl FromStr for Headers {
    type Err = String;

    /// Reads the text of a `headers_file`.
    fn from_str(text: &str) -> Result<Self, String> {
        let lines = text.lines().filter(|line| !line.trim().is_empty());
        Self::from_pairs(
            lines.map(|line| line.split_once(':')),
            "write each header on a line, as Name: value",
        )
    }
}

impl From<Headers> for BTreeMap<String, &'static str> {
    fn from(headers: Headers) -> Self {
        headers.0.keys().map(|name| (name.to_string(), HIDDEN)).collect()
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}
